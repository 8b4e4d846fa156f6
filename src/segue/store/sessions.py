"""Finds, reads and appends to stored sessions."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

import msgspec
from msgspec.structs import replace

from segue.core.entries import (
    CompactionEntry,
    Entry,
    MessageEntry,
    RewindEntry,
    find_latest_entry,
    get_active_entries,
)
from segue.core.errors import StoreError, UsageError
from segue.core.text import replace_surrogates
from segue.host.locks import LockFile
from segue.host.paths import create_private_directory, get_segue_home
from segue.store import entry_writer, project_store, session_names
from segue.store.damage import EntryBody, create_placeholder_entry, try_decode_entry
from segue.store.database import Database
from segue.store.entry_writer import EntryRow, SessionInfo
from segue.store.rows import read_rows

__all__ = ["SessionInfo", "SessionLog", "SessionStore"]


class SessionStore:
    def __init__(self, directory: str | None, *, use_temporary_file: bool = False) -> None:
        """Open the store in `directory`, or in memory if that is `None`.

        With `use_temporary_file`, an in-memory store overflows into an anonymous temporary file.
        """
        self.directory = directory
        self.on_damage: Callable[[str], None] | None = None  # Receives user-facing warnings.
        self.database = Database(directory, use_temporary_file=use_temporary_file)
        if directory and directory != get_segue_home():
            project_store.register_store_location(self.database, directory)

    def create_session(
        self,
        *,
        project: str,
        directory: str,
        name: str | None = None,
        parent: str | None = None,
        source: str | None = None,
    ) -> "SessionLog":
        with self.database.begin_transaction():
            info = self.insert_session(project, directory, name, time.time(), parent, source)
        return self.open_session(info)

    def insert_session(
        self,
        project: str,
        directory: str,
        name: str | None,
        creation_time: float,
        parent: str | None = None,
        source: str | None = None,
    ) -> SessionInfo:
        """Insert an empty session for `project` and `directory`, and return its `SessionInfo`.

        Runs in the caller's transaction. If `name` is None, an unused name is generated.
        """
        candidates = (
            map(session_names.generate_name, itertools.count())
            if name is None
            else [session_names.validate_name(name)]
        )
        unused_names = (
            candidate
            for candidate in candidates
            if not self.select_sessions("WHERE name = ?", candidate)
        )
        available_name = next(unused_names, None)
        if available_name is None:
            raise UsageError(
                f"Session '{name}' exists. Use `segue continue {name}`, or pass a different --id."
            )
        key = os.urandom(8).hex()
        paths = replace_surrogates(project), replace_surrogates(directory)
        self.database.run_query(
            "INSERT INTO sessions (key, name, project, folder, created, updated, parent, source)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(key, available_name, *paths, creation_time, creation_time, parent, source),
        )
        return self.find_session_by_key(key)

    def open_session(self, info: SessionInfo) -> "SessionLog":
        """Lock session `info` for exclusive writing and open it, restoring it if it is archived."""
        lock = self.acquire_lock(info)
        try:
            # Reload the row, which the previous lock holder may have changed.
            if (info := self.find_session_by_key(info.key)).archive:
                self.restore_sessions(self.list_session_tree(info))
                info = self.find_session_by_key(info.key)
            return SessionLog(self, info, lock)
        except BaseException:
            if lock:
                lock.release_lock()
            raise

    def restore_sessions(self, infos: Iterable[SessionInfo]) -> None:
        """Move the archived sessions in `infos`, which the caller has locked, to the database."""
        from segue.store import archive_file  # Imports `zipfile`, which slows start-up.

        with archive_file.lock_archive_directory(self.directory) as archive_directory:
            current_infos = (self.find_session_by_key(info.key) for info in infos)
            archived_infos = [info for info in current_infos if info.archive]
            # The archived copy is removed after this commit, so it must survive a power failure.
            with self.database.begin_durable_transaction() as sql:
                for info in archived_infos:
                    # Not `read_rows`, which stops at a `last_seq` that may be damaged.
                    rows = archive_file.read_session_rows(os.path.dirname(archive_directory), info)
                    sql.executemany(entry_writer.INSERT_ROW, ((info.id, *row) for row in rows))
                    sql.execute("UPDATE sessions SET archive = NULL WHERE id = ?", (info.id,))
            keys = {info.key for info in archived_infos}
            for file_name in {info.archive for info in archived_infos if info.archive}:
                archive_file.remove_sessions(os.path.join(archive_directory, file_name), keys)

    def acquire_lock(self, info: SessionInfo) -> LockFile | None:
        if self.directory is None:
            return None
        with self.database.translate_errors():
            try:
                lock_directory = create_private_directory(
                    self.directory, project_store.LOCK_DIRECTORY_NAME
                )
                return LockFile(os.path.join(lock_directory, info.key))
            except BlockingIOError:
                raise StoreError(
                    f"Session '{info.name}' is in use by another segue process. "
                    f"Wait for it to exit, or copy the session with `segue fork {info.name}`."
                ) from None

    @contextlib.contextmanager
    def lock_sessions(self, infos: Iterable[SessionInfo]) -> Iterator[list[SessionInfo]]:
        """Lock the sessions in `infos` and their descendants, and yield their reloaded rows."""
        with contextlib.ExitStack() as stack:
            members = {
                member.key: member for info in infos for member in self.list_session_tree(info)
            }
            for member in members.values():
                if lock := self.acquire_lock(member):
                    stack.callback(lock.release_lock)
            yield [self.find_session_by_key(key) for key in members]

    def list_session_tree(self, info: SessionInfo) -> list[SessionInfo]:
        """Return session `info` followed by its subagent sessions, recursively."""
        children = self.select_sessions("WHERE parent = ?", info.key)
        return [
            info,
            *(member for child in children for member in self.list_session_tree(child)),
        ]

    def find_session_by_name(self, name: str) -> SessionInfo:
        """Return the session whose id equals `name`, else the only one whose id starts with it."""
        name = replace_surrogates(name)
        matches = self.select_sessions(
            "WHERE name >= ? AND name < ? ORDER BY name LIMIT 6",
            *(name, name + "\U0010ffff"),
            is_strict=True,
        )
        if not matches or not name:
            raise UsageError(f"There is no session '{name}'. `segue list --all` lists the ids.")
        if len(matches) > 1 and matches[0].name.lower() != name.lower():
            matching_names = ", ".join(info.name for info in matches[:5])
            matching_names += ", …" if matches[5:] else ""
            raise UsageError(
                f"Several session ids begin with '{name}': {matching_names}. Use a longer prefix."
            )
        return self._verify_last_seq(matches[0])

    def find_session_by_key(self, key: str) -> SessionInfo:
        if not (matches := self.select_sessions("WHERE key = ?", key)):
            raise StoreError(f"The session with key {key} was deleted by another process.")
        return self._verify_last_seq(matches[0])

    def list_recent_sessions(self, project: str | None, limit: int = -1) -> list[SessionInfo]:
        """Return up to `limit` top-level sessions of `project` (all if `None`), newest first."""
        condition = "parent IS NULL AND (messages > 0 OR title != '')"
        condition += " AND project = ?" if project else ""
        values = [replace_surrogates(project)] if project else []
        return self.select_sessions(
            f"WHERE {condition} ORDER BY updated DESC LIMIT ?", *values, limit
        )

    def find_latest_session(self, project: str) -> SessionInfo:
        if not (matches := self.list_recent_sessions(project, 1)):
            raise UsageError(
                f"There is no session in {project} yet. Start one with `segue ask`, "
                "or list the sessions of other directories with `segue list --all`."
            )
        return self._verify_last_seq(matches[0])

    def select_sessions(
        self, clause: str, *values: object, is_strict: bool = False
    ) -> list[SessionInfo]:
        """Return the sessions that match the SQL `clause`, repairing damaged rows.

        An irreparable row is skipped, or raises `UnusableSessionError` if `is_strict` is set.
        """
        matches, has_repaired_rows = [], False
        for row in self.database.run_query(f"{entry_writer.SELECT_INFO} {clause}", *values):
            try:
                if info := entry_writer.parse_info(row):
                    matches.append(info)
                else:
                    self._repair_session(row[0])
                    has_repaired_rows = True
            except entry_writer.UnusableSessionError as error:
                if is_strict:
                    raise
                self._report_damage_once(f"unusable {row[0]}", str(error))
        # A repair can change both which rows match and their order.
        return (
            self.select_sessions(clause, *values, is_strict=is_strict)
            if has_repaired_rows
            else matches
        )

    def read_rows(
        self, info: SessionInfo, start: int = 0, end: int | None = None
    ) -> Iterator[EntryRow]:
        """Lazily yield the raw, possibly damaged, rows of `info` from `start` through `end`."""
        start, end = max(start, 1), info.last_seq if end is None else min(end, info.last_seq)
        if info.archive and self.directory:
            from segue.store import archive_file

            return itertools.islice(
                archive_file.read_session_rows(self.directory, info), start - 1, end
            )
        return read_rows(self.database, info, start, end)

    def decode_rows(
        self, info: SessionInfo, start: int = 0, end: int | None = None
    ) -> Iterator[tuple[int | None, Entry, str | None]]:
        """Yield (message number, entry, JSON) for each row of `info` from `start` through `end`.

        For a damaged row, the entry is a placeholder and the JSON is None.
        """
        last_retained_seq, last_number = max(start - 1, 0), 0
        for seq, number, body in self.read_rows(info, start, end):
            entry, stored_json = try_decode_entry(seq, body), body if type(body) is str else None
            if entry is None:
                self._report_damaged_entry(info, seq, body)
                rewind_to = last_retained_seq if number is None else None
                entry = create_placeholder_entry(seq, body, info.created or 1, rewind_to)
                stored_json = None
            if number is not None:
                if not 0 < number <= seq:  # The row precedes the first message, or is damaged.
                    number = last_number + (
                        isinstance(entry, MessageEntry) and entry.role != "tool"
                    )
                last_retained_seq, last_number = seq, number
            yield number, entry, stored_json

    def read_entries(
        self, info: SessionInfo, start: int = 0, end: int | None = None
    ) -> Iterator[Entry]:
        return map(itemgetter(1), self.decode_rows(info, start, end))

    def read_json(self, info: SessionInfo, end: int | None = None) -> Iterator[str]:
        """Yield the stored JSON of each entry up to `end`, or a placeholder's if it is damaged."""
        for _, entry, body in self.decode_rows(info, end=end):
            yield body or msgspec.json.encode(entry).decode()

    def read_numbered_entries(
        self, info: SessionInfo, start: int = 0, end: int | None = None
    ) -> Iterator[tuple[int, Entry]]:
        """Yield (message number, entry) for the entries from `start` to `end` that are not rewound.

        Only user and assistant messages are numbered. Any other entry, such as a tool result, has
        the number of the preceding message.
        """
        for number, entry, _ in self.decode_rows(info, start, end):
            if number is not None:
                yield number, entry

    def read_live_entries(self, info: SessionInfo) -> list[Entry]:
        setup_seq = info.setup_seq
        setup_entries = (
            self.read_entries(info, setup_seq, setup_seq) if setup_seq < info.live_from else ()
        )
        entries = get_active_entries([*setup_entries, *self.read_entries(info, info.live_from)])
        if info.live_from:
            compaction = find_latest_entry(entries, CompactionEntry)
            if compaction is None or entry_writer.get_live_from(compaction) != info.live_from:
                # The compaction entry is damaged, so load the entries that it summarized.
                return get_active_entries(self.read_entries(info))
        return entries

    def report_damage(self, message: str) -> None:
        if self.on_damage:
            self.on_damage(message)

    def close(self) -> None:
        self.database.close()

    def _verify_last_seq(self, info: SessionInfo) -> SessionInfo:
        """Return `info`, repaired if a wrong `last_seq` would hide entries or break appends."""
        is_inconsistent = self.database.run_query(
            "SELECT 1 FROM sessions WHERE id = ? AND archive IS NULL AND ("
            " EXISTS (SELECT 1 FROM entries WHERE session = id AND seq = last_seq + 1) OR last_seq"
            " AND NOT EXISTS (SELECT 1 FROM entries WHERE session = id AND seq = last_seq))",
            info.id,
        )
        return (self._repair_session(info.id) or info) if is_inconsistent else info

    def _repair_session(self, session_id: int) -> SessionInfo | None:
        from segue.store.repair import repair_session  # Rarely needed, so not loaded at start-up.

        if info := repair_session(self.database, session_id, self.decode_rows):
            self.report_damage(
                f"The record of session '{info.name}' was damaged and is rebuilt from its entries."
            )
        return info

    def _report_damaged_entry(self, info: SessionInfo, seq: int, body: EntryBody) -> None:
        problem = "is damaged, or from a newer segue," if body else "is missing"
        recovery = f" `segue export {info.name}` includes its bytes." if body else ""
        self._report_damage_once(
            f"{entry_writer.get_damage_prefix(info)}{seq}",
            f"Entry {seq} of session '{info.name}' {problem} and is skipped.{recovery}",
        )

    def _report_damage_once(self, metadata_name: str, message: str) -> None:
        if self.on_damage and not self.database.get_metadata(metadata_name):
            self.on_damage(message)
            with contextlib.suppress(StoreError):  # Reading must also work on a full disk.
                self.database.set_metadata(metadata_name, "reported")


class SessionLog:
    """A session that is open for writing. Only its live entries are held in memory."""

    def __init__(self, store: SessionStore, info: SessionInfo, lock: LockFile | None) -> None:
        self.store, self.info, self._lock = store, info, lock
        # Extended in place by an append, and replaced by a new list after a compaction or rewind.
        self.entries = store.read_live_entries(info)

    def append(self, *entries: Entry) -> None:
        """Assign each of `entries` its `seq` and time, and store them in one transaction."""
        info, now = self.info, time.time()
        new_entries = [
            replace(entry, seq=seq, time=entry.time or now)
            for seq, entry in enumerate(entries, info.last_seq + 1)
        ]
        with self.store.database.begin_transaction() as sql:
            info = entry_writer.write_entries(
                sql,
                info,
                [(new_entry, msgspec.json.encode(new_entry).decode()) for new_entry in new_entries],
            )
        self.info = info
        if any(isinstance(entry, CompactionEntry | RewindEntry) for entry in new_entries):
            self.entries = self.store.read_live_entries(info)
        else:
            self.entries += new_entries

    def set_location(self, project: str, directory: str) -> None:
        info = replace(
            self.info, project=replace_surrogates(project), directory=replace_surrogates(directory)
        )
        statement = "UPDATE sessions SET project = ?, folder = ? WHERE id = ?"
        self.store.database.run_query(statement, info.project, info.directory, info.id)
        self.info = info

    def close(self) -> None:
        """Release the session's lock, and delete the session if it has no entries."""
        try:
            if not self.info.last_seq:
                self.store.database.run_query("DELETE FROM sessions WHERE id = ?", self.info.id)
        finally:
            if self._lock:
                self._lock.release_lock()
                self._lock = None
