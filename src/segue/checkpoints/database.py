"""The checkpoint database. Sessions share it, so that each can detect concurrent activity."""

import os
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec import DecodeError, Struct, convert, msgpack

from segue.checkpoints.changes import ActivitySpan, FileChange
from segue.checkpoints.file_state import MIB, SECOND, compute_digest, read_file_clock
from segue.checkpoints.snapshot import WorkspaceSnapshot
from segue.core.errors import StoreError
from segue.core.text import replace_surrogates
from segue.host.locks import lock_directory
from segue.host.paths import create_private_directory
from segue.store.connection import open_database

STORAGE_ERRORS = (OSError, sqlite3.Error, DecodeError)

_BATCH_BYTES = 4 * MIB  # Other sessions are blocked while a batch is written.
_SAMPLE_BYTES = 4096
_IDLE_SNAPSHOT_TTL = 30 * 24 * 3600 * SECOND

_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE turns (
    id INTEGER PRIMARY KEY AUTOINCREMENT, session TEXT, number INTEGER, label TEXT,
    folder BLOB, project BLOB, began INTEGER, open INTEGER DEFAULT 1,
    undone INTEGER DEFAULT 0, moving INTEGER DEFAULT 0, gap TEXT DEFAULT '',
    ran_commands INTEGER DEFAULT 0, looked INTEGER DEFAULT 0,
    rank INTEGER  -- highest for the turn that was last made, undone or redone
);
CREATE INDEX turns_of_session ON turns (session);
CREATE INDEX turns_by_rank ON turns (rank);
-- `seen` rows are accounted for in the turn's snapshot.
CREATE TABLE changes (
    id INTEGER PRIMARY KEY, turn INTEGER REFERENCES turns ON DELETE CASCADE,
    change BLOB, seen INTEGER DEFAULT 0
);
CREATE INDEX changes_of_turn ON changes (turn, seen);
CREATE TABLE spans (
    session TEXT, scope BLOB, began INTEGER, ended INTEGER, turn INTEGER, seen INTEGER DEFAULT 0
);
-- The baseline of an open turn. It is retained afterwards, with turn 0, so that the next turn
-- in that directory need not read every file.
CREATE TABLE snapshots (folder BLOB, turn INTEGER, taken INTEGER, data BLOB, UNIQUE (folder, turn));
CREATE TABLE contents (digest BLOB PRIMARY KEY, data BLOB);
-- Content that an open turn has stored and may not refer to yet.
CREATE TABLE pins (turn INTEGER, digest BLOB);
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_NEXT_RANK = "(SELECT coalesce(max(rank), 0) + 1 FROM turns)"
_DROP_OLD_SPANS = (
    "DELETE FROM spans WHERE ended <= coalesce((SELECT min(began) FROM turns WHERE open), ended)"
)


class TurnRecord(Struct, frozen=True, array_like=True):
    """A row of the `turns` table, with the fields in column order."""

    id: int
    session: str
    number: int
    label: str
    directory: str
    project: str
    start_time: int
    is_open: bool
    is_undone: bool
    is_restoring: bool  # True if an undo or redo has started and not finished.
    coverage_gap: str  # A description of the changes that the turn's checkpoints do not cover.
    has_run_commands: bool
    scan_time: int  # When the turn's snapshot was last verified against the workspace.
    rank: int


def get_database_path(home_directory: str) -> str:
    return os.path.join(home_directory, "undo", "checkpoints.db")


class CheckpointDatabase:
    def __init__(self, home_directory: str) -> None:
        self.stored_bytes = 0
        self._batch: list[tuple[int, bytes, bytes]] = []
        self._batch_bytes = 0
        create_private_directory(os.path.dirname(get_database_path(home_directory)))
        self._db = _open_connection(get_database_path(home_directory))

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    # Turns

    def open_turn(
        self, session_key: str, number: int, label: str, directory: str, project_root: str
    ) -> TurnRecord:
        self._db.execute(
            "INSERT INTO turns (session, number, label, folder, project, began, rank)"
            f" VALUES (?, ?, ?, ?, ?, ?, {_NEXT_RANK})",
            (
                session_key,
                number,
                replace_surrogates(label),
                *map(os.fsencode, (directory, project_root)),
                read_file_clock(),
            ),
        )
        return self.list_turns(session_key)[-1]

    def list_turns(self, session_key: str) -> list[TurnRecord]:
        return self._query_turns("session = ?", session_key)

    def list_project_turns(self, project_root: str) -> list[TurnRecord]:
        return self._query_turns("project = ?", os.fsencode(project_root))

    def _query_turns(self, where_clause: str, value: object) -> list[TurnRecord]:
        rows = self._db.execute(f"SELECT * FROM turns WHERE {where_clause} ORDER BY rank", (value,))
        decoded_rows = [
            [os.fsdecode(column) if type(column) is bytes else column for column in row]
            for row in rows
        ]
        return convert(decoded_rows, list[TurnRecord], strict=False)

    def record_coverage_gap(self, turn: TurnRecord, coverage_gap: str) -> None:
        self._db.execute(
            "UPDATE turns SET gap = ? WHERE id = ?", (replace_surrogates(coverage_gap), turn.id)
        )

    def close_turn(self, turn: TurnRecord) -> int:
        """Close `turn` and return 1; delete an empty `turn` (no change, no gap) and return 0."""
        with self.open_transaction():
            for statement in (
                "UPDATE turns SET open = 0, ran_commands = EXISTS"
                " (SELECT 1 FROM spans WHERE turn = :id) WHERE id = :id",
                "UPDATE OR REPLACE snapshots SET turn = 0 WHERE turn = :id",
                "DELETE FROM pins WHERE turn = :id",
                "DELETE FROM turns WHERE id = :id AND gap = ''"
                " AND NOT EXISTS (SELECT 1 FROM changes WHERE turn = :id)",
                _DROP_OLD_SPANS,
            ):
                self._db.execute(statement, {"id": turn.id})
            return len(self._query_turns("id = ?", turn.id))

    def begin_restore(self, turn: TurnRecord) -> None:
        self._db.execute(
            f"UPDATE turns SET moving = 1, rank = {_NEXT_RANK} WHERE id = ?", (turn.id,)
        )

    def end_restore(self, turn: TurnRecord, *, is_undone: bool) -> None:
        self._db.execute(
            "UPDATE turns SET moving = 0, undone = ? WHERE id = ?", (is_undone, turn.id)
        )

    def relocate_turn(self, turn: TurnRecord, project_root: str, directory: str) -> None:
        row = (os.fsencode(project_root), os.fsencode(directory), turn.id)
        self._db.execute("UPDATE turns SET project = ?, folder = ? WHERE id = ?", row)

    def drop_turns(self, turns: Iterable[TurnRecord]) -> None:
        with self.open_transaction():
            self._db.executemany("DELETE FROM turns WHERE id = ?", [(turn.id,) for turn in turns])

    # Changes

    def add_changes(self, turn: TurnRecord, changes: Iterable[FileChange]) -> None:
        self._flush_batch()
        rows = [(turn.id, msgpack.encode(change)) for change in changes]
        self._db.executemany("INSERT INTO changes (turn, change) VALUES (?, ?)", rows)

    def load_changes(
        self, turn: TurnRecord, *, should_skip_scanned: bool = False
    ) -> dict[int, FileChange]:
        query = "SELECT id, CAST(change AS BLOB) FROM changes WHERE turn = ?"
        query += " AND seen = 0" * should_skip_scanned
        rows = self._db.execute(f"{query} ORDER BY id", (turn.id,))
        return {row_id: msgpack.decode(change, type=FileChange) for row_id, change in rows}

    def replace_change(self, row_id: int, change: FileChange | None) -> None:
        self._flush_batch()
        if change:
            row = (msgpack.encode(change), row_id)
            self._db.execute("UPDATE changes SET change = ? WHERE id = ?", row)
        else:
            self._db.execute("DELETE FROM changes WHERE id = ?", (row_id,))

    # Spans

    def open_span(
        self, session_key: str, scope: str, command_turn: TurnRecord | None = None
    ) -> None:
        self._db.execute(
            "INSERT INTO spans (session, scope, began, turn) VALUES (?, ?, ?, ?)",
            (session_key, os.fsencode(scope), read_file_clock(), command_turn and command_turn.id),
        )

    def close_spans(self, session_key: str, end_time: int) -> None:
        self._db.execute(
            "UPDATE spans SET ended = max(began, ?) WHERE session = ? AND ended IS NULL",
            (end_time, session_key),
        )

    def list_unscanned_command_spans(self, turn: TurnRecord) -> list[ActivitySpan]:
        return self._query_spans("turn = ? AND seen = 0", turn.id)

    def list_foreign_spans(self, session_key: str, start_time: int) -> list[ActivitySpan]:
        return self._query_spans(
            "session != ? AND (ended IS NULL OR ended >= ?)", session_key, start_time
        )

    def _query_spans(self, where_clause: str, *values: object) -> list[ActivitySpan]:
        query = f"SELECT session, scope, began, ended FROM spans WHERE {where_clause}"
        rows = self._db.execute(query, values)
        return [
            ActivitySpan(session_key, os.fsdecode(scope), *times)
            for session_key, scope, *times in rows
        ]

    # Snapshots

    def load_snapshot(self, turn: TurnRecord) -> WorkspaceSnapshot | None:
        row = self._db.execute("SELECT data FROM snapshots WHERE turn = ?", (turn.id,)).fetchone()
        return WorkspaceSnapshot.decode(row[0], turn.scan_time) if row else None

    def copy_cached_snapshot(self, turn: TurnRecord) -> WorkspaceSnapshot | None:
        """Copy the cached snapshot of `turn.directory` to pin its content; return the copy."""
        self._db.execute(
            "INSERT INTO snapshots SELECT folder, ?, taken, data FROM snapshots"
            " WHERE folder = ? AND turn = 0",
            (turn.id, os.fsencode(turn.directory)),
        )
        return self.load_snapshot(turn)

    def save_snapshot(self, turn: TurnRecord, snapshot: WorkspaceSnapshot) -> None:
        self._flush_batch()
        row = (os.fsencode(turn.directory), turn.id, snapshot.timestamp, snapshot.encode())
        self._db.execute("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?, ?)", row)

    def mark_turn_scanned(self, turn: TurnRecord, scan_time: int) -> None:
        self._db.execute("UPDATE turns SET looked = ? WHERE id = ?", (scan_time, turn.id))
        self._db.execute("UPDATE changes SET seen = 1 WHERE turn = ? AND seen = 0", (turn.id,))
        self._db.execute("UPDATE spans SET seen = 1 WHERE turn = ? AND seen = 0", (turn.id,))

    def drop_snapshot(self, directory: str, turn: TurnRecord | None = None) -> None:
        row = (os.fsencode(directory), turn.id if turn else 0)
        self._db.execute("DELETE FROM snapshots WHERE folder = ? AND turn = ?", row)

    # Content

    def store_content(self, turn: TurnRecord, content: bytes) -> bytes:
        """Queue `content` for storage and return its digest.

        The queue is flushed before any change or snapshot that references the digest is written.
        """
        digest = compute_digest(content)
        self._batch.append((turn.id, digest, _compress_content(content)))
        self._batch_bytes += len(content)
        self.stored_bytes += len(content)
        if self._batch_bytes > _BATCH_BYTES:
            with self.open_transaction():
                self._flush_batch()
        return digest

    def _flush_batch(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        self._db.executemany("INSERT INTO pins VALUES (?, ?)", [row[:2] for row in batch])
        self._db.executemany(
            "INSERT OR IGNORE INTO contents VALUES (?, ?)", [row[1:] for row in batch]
        )

    def read_content(self, digest: bytes) -> bytes | None:
        """Return the content for `digest`, or None if the content is missing or corrupt."""
        row = self._db.execute("SELECT data FROM contents WHERE digest = ?", (digest,)).fetchone()
        with suppress(zlib.error):
            if row and compute_digest(content := zlib.decompress(row[0])) == digest:
                return content
        return None

    def collect_garbage(self) -> None:
        """Delete expired spans and snapshots, and all unreferenced content."""
        with self.open_transaction():
            self._db.execute(_DROP_OLD_SPANS)
            expiry_time = time.time_ns() - _IDLE_SNAPSHOT_TTL
            self._db.execute("DELETE FROM snapshots WHERE turn = 0 AND taken < ?", (expiry_time,))
            unused_digests = {
                digest for (digest,) in self._db.execute("SELECT digest FROM contents")
            }
            unused_digests.difference_update(self._iter_referenced_digests())
            self._db.executemany(
                "DELETE FROM contents WHERE digest = ?", [(digest,) for digest in unused_digests]
            )
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _iter_referenced_digests(self) -> Iterator[bytes]:
        yield from (digest for (digest,) in self._db.execute("SELECT digest FROM pins"))
        # Skip corrupt rows: they cannot be restored and must not block garbage collection.
        for (data,) in self._db.execute("SELECT CAST(change AS BLOB) FROM changes"):
            with suppress(ValueError, TypeError):
                change = msgpack.decode(data, type=FileChange)
                yield from (change.before.digest, change.after.digest)
        for (data,) in self._db.execute("SELECT CAST(data AS BLOB) FROM snapshots"):
            with suppress(ValueError, TypeError):
                yield from (
                    entry.state.digest
                    for entry in WorkspaceSnapshot.decode(data, 0).entries.values()
                )


def _compress_content(content: bytes) -> bytes:
    """Compress `content`, unless a sample of `_SAMPLE_BYTES` is incompressible.

    Compressing images and archives would dominate the time of the first snapshot.
    """
    middle_offset = len(content) // 2
    sample = content[middle_offset : middle_offset + _SAMPLE_BYTES]
    is_incompressible = (
        middle_offset > 4 * _SAMPLE_BYTES and len(zlib.compress(sample, 1)) >= _SAMPLE_BYTES
    )
    return zlib.compress(content, 0 if is_incompressible else 1)


def _open_connection(path: str) -> sqlite3.Connection:
    try:
        with ExitStack() as cleanup_stack:
            db = open_database(
                path, timeout=30, creation_pragmas=["auto_vacuum = FULL"], check_same_thread=False
            )
            cleanup_stack.callback(db.close)
            with lock_directory(os.path.dirname(path)):  # Only one process may create the schema.
                version = db.execute("PRAGMA user_version").fetchone()[0]
                if not version:
                    db.executescript(_SCHEMA)
            if version > _VERSION:
                raise StoreError(
                    f"{path} has schema version {version} and was written by a newer segue; the "
                    f"highest supported version is {_VERSION}. Upgrade segue."
                )
            db.execute("PRAGMA foreign_keys = ON")
            cleanup_stack.pop_all()
    except sqlite3.Error as error:
        raise StoreError(
            f"Cannot open checkpoint database {path}: {error}."
            " If the file is corrupt, delete it; earlier turns then cannot be undone."
        ) from error
    return db
