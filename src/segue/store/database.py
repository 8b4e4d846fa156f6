"""The SQLite session database: schema migrations, queries and error translation."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from segue.core.errors import StoreError
from segue.host.paths import create_private_directory
from segue.store.connection import open_database

FILE_NAME = "segue.db"
MISSING_FTS5_MESSAGE = "no such module: fts5"
_BUSY_TIMEOUT_SECONDS = 120  # Another process may be vacuuming a large file after a deletion.

CREATE_INDEX = "CREATE VIRTUAL TABLE words USING fts5 (text, content='', tokenize='porter ascii')"

# Migration N upgrades the schema from version N to N + 1. A released migration must not change.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE sessions (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            key TEXT NOT NULL UNIQUE,
            name TEXT NOT NULL UNIQUE COLLATE NOCASE,
            project TEXT NOT NULL,
            folder TEXT NOT NULL,
            created REAL NOT NULL,
            updated REAL NOT NULL,
            parent TEXT,
            source TEXT,
            archive TEXT,
            title TEXT NOT NULL DEFAULT '',
            origin TEXT,
            messages INTEGER NOT NULL DEFAULT 0,
            cost_usd REAL NOT NULL DEFAULT 0,
            unpriced INTEGER NOT NULL DEFAULT 0,
            last_seq INTEGER NOT NULL DEFAULT 0,
            setup_seq INTEGER NOT NULL DEFAULT 0,
            live_from INTEGER NOT NULL DEFAULT 0,
            indexed INTEGER NOT NULL DEFAULT 0 -- the last entry that is in `words`
        )""",
        "CREATE INDEX sessions_by_project ON sessions (project, updated)",
        "CREATE INDEX sessions_by_parent ON sessions (parent) WHERE parent IS NOT NULL",
        """CREATE TABLE entries (
            session INTEGER NOT NULL,
            seq INTEGER NOT NULL,
            number INTEGER, -- of the message that it is or follows; NULL once it is rewound
            body TEXT NOT NULL,
            UNIQUE (session, seq)
        )""",
        CREATE_INDEX,
        "CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
        "CREATE TABLE traces (id INTEGER PRIMARY KEY, time REAL NOT NULL, body TEXT NOT NULL)",
        "CREATE TABLE deadlines (name TEXT PRIMARY KEY, until REAL NOT NULL) WITHOUT ROWID",
    ),
)


class Database:
    def __init__(
        self,
        directory: str | None,
        migrations: Sequence[Sequence[str]] = MIGRATIONS,
        *,
        use_temporary_file: bool = False,
    ) -> None:
        """Open the database in `directory` and apply the pending `migrations`.

        If `directory` is `None`, the database is in memory or, with `use_temporary_file`, in an
        anonymous temporary file.
        """
        if directory:
            self.path = os.path.join(directory, FILE_NAME)
        else:
            self.path = "" if use_temporary_file else ":memory:"
        with self.translate_errors():
            if directory:
                create_private_directory(directory)
                self.sql = open_database(self.path, timeout=_BUSY_TIMEOUT_SECONDS)
            else:
                self.sql = sqlite3.connect(self.path, isolation_level=None)
            if self._get_schema_version() != len(migrations):
                self._apply_migrations(migrations)

    @contextlib.contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        with self.translate_errors():
            self.sql.execute("BEGIN IMMEDIATE")
            with self.sql:
                yield self.sql

    @contextlib.contextmanager
    def begin_durable_transaction(self) -> Iterator[sqlite3.Connection]:
        """Run a transaction whose commit is synced to disk, even in WAL mode."""
        [(sync_level,)] = self.run_query("PRAGMA synchronous")
        self.run_query("PRAGMA synchronous = FULL")
        try:
            with self.begin_transaction() as sql:
                yield sql
        finally:
            self.run_query(f"PRAGMA synchronous = {sync_level}")

    def run_query(self, statement: str, *values: object) -> list[Any]:
        """Return all rows of `statement`, with TEXT values that are invalid UTF-8 as bytes."""
        with self.translate_errors():
            try:
                return self.sql.execute(statement, values).fetchall()
            except sqlite3.OperationalError as error:
                # An error without a SQLite code is Python's UTF-8 decoding error.
                if hasattr(error, "sqlite_errorcode"):
                    raise
            self.sql.text_factory = decode_text  # Slower than `str`, so used only on retry.
            try:
                return self.sql.execute(statement, values).fetchall()
            finally:
                self.sql.text_factory = str

    def get_metadata(self, name: str) -> str | None:
        rows = self.run_query("SELECT value FROM facts WHERE name = ?", name)
        return rows[0][0] if rows and isinstance(rows[0][0], str) else None

    def set_metadata(self, name: str, value: str) -> None:
        self.run_query("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, value)

    def purge_deleted_data(self) -> None:
        """Remove deleted data from the free pages and from the write-ahead log."""
        self.run_query("VACUUM")
        with self.translate_errors():
            if self.sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise sqlite3.OperationalError("database is locked")

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            path = self.path or "a temporary file"
            raise StoreError(f"Cannot use {path}: {reason}. {get_error_hint(reason)}") from error

    def close(self) -> None:
        self.sql.close()

    def _get_schema_version(self) -> int:
        return int(self.sql.execute("PRAGMA user_version").fetchone()[0])

    def _apply_migrations(self, migrations: Sequence[Sequence[str]]) -> None:
        with self.begin_transaction() as sql:
            if (version := self._get_schema_version()) > len(migrations):
                raise StoreError(
                    f"{self.path} has schema version {version}, written by a newer segue; this "
                    f"version supports {len(migrations)}. Upgrade segue to open it."
                )
            for migration in migrations[version:]:
                for statement in migration:
                    sql.execute(statement)
            sql.execute(f"PRAGMA user_version = {len(migrations)}")


def decode_text(data: bytes) -> str | bytes:
    """Decode `data` as UTF-8, or return it unchanged if it is invalid."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def get_error_code(error: StoreError) -> int:
    """Return the primary SQLite result code of `error`, or 0 if SQLite did not cause it."""
    return getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF


def get_error_hint(reason: str) -> str:
    if MISSING_FTS5_MESSAGE in reason:
        return (
            f"This Python's SQLite {sqlite3.sqlite_version} was built without FTS5, which segue "
            "needs for search. Install segue with a Python whose SQLite has FTS5."
        )
    if any(word in reason.lower() for word in ("full", "no space", "i/o", "quota", "too large")):
        return "Free some disk space, then retry; the stored data is intact."
    if "locked" in reason:
        return "Another process holds the database lock; stop that process or retry."
    if "malformed" in reason or "not a database" in reason:
        return "Rename the file to start a new database; `sqlite3 FILE .recover` can recover data."
    return "Check the directory's permissions, or set SEGUE_HOME to another directory."
