"""Stores a stream of entries as a new session, atomically and in bounded memory."""

import contextlib
import hashlib
import time
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from segue.core.entries import Entry
from segue.core.errors import UsageError
from segue.core.json_limits import exceeds_max_depth
from segue.store import entry_writer
from segue.store.damage import MAX_ENTRY_DEPTH, decode_entry, validate_entry
from segue.store.sessions import SessionInfo, SessionStore


class StagedSession:
    """A validated session in a temporary database, so that building it holds no lock on the
    destination store.
    """

    def __init__(self, staging_store: SessionStore, info: SessionInfo) -> None:
        self._staging_store, self.info = staging_store, info

    def find_duplicate(
        self, store: SessionStore, created: float, name: str | None = None
    ) -> SessionInfo | None:
        """Return a session in `store` whose log starts with the staged entries, or `None`.

        The session's creation time must equal `created`, and its name must equal `name` unless
        `name` is None.
        """
        last_seq = self.info.last_seq
        clause = "WHERE created = ? AND last_seq >= ? AND name = coalesce(?, name)"
        for candidate in store.select_sessions(clause, created, last_seq, name):
            expected_digest = _compute_digest(self._staging_store, self.info, last_seq)
            if _compute_digest(store, candidate, last_seq) == expected_digest:
                return candidate
        return None

    def save_to_store(
        self,
        store: SessionStore,
        *,
        project: str,
        directory: str,
        name: str | None = None,
        source: str | None = None,
        created: float | None = None,
        updated: float | None = None,
    ) -> SessionInfo:
        """Copy the staged session into `store` in one transaction and return its `SessionInfo`.

        `created` defaults to the current time, and `updated` to the time of the last entry.
        """
        with store.database.begin_transaction() as sql:
            new_info = store.insert_session(
                project, directory, name, created or time.time(), source=source
            )
            sql.executemany(
                entry_writer.INSERT_ROW,
                ((new_info.id, *row) for row in self._staging_store.read_rows(self.info)),
            )
            entry_writer.save_info(
                sql, replace(self.info, id=new_info.id, updated=updated or self.info.updated)
            )
        return store.find_session_by_key(new_info.key)


@contextlib.contextmanager
def stage_entries(entries: Iterable[Entry | str]) -> Iterator[StagedSession]:
    """Validate `entries`, write them to a temporary database and yield the staged session.

    An `Entry` is assigned its `seq`, and the current time if its `time` is unset. JSON text is
    stored verbatim.
    """
    with contextlib.closing(SessionStore(None, use_temporary_file=True)) as staging_store:
        with staging_store.database.begin_transaction() as sql:
            info = entry_writer.write_entries(
                sql, staging_store.insert_session("", "", None, 0), _validate_entries(entries)
            )
        yield StagedSession(staging_store, info)


def _validate_entries(entries: Iterable[Entry | str]) -> Iterator[tuple[Entry, str]]:
    now = time.time()
    for seq, source_entry in enumerate(entries, 1):
        try:
            if not isinstance(source_entry, str):
                stamped_entry = replace(source_entry, seq=seq, time=source_entry.time or now)
                source_entry = msgspec.json.encode(stamped_entry).decode()
            if exceeds_max_depth(msgspec.json.decode(source_entry), MAX_ENTRY_DEPTH):
                raise RecursionError
            entry = decode_entry(source_entry)
            validate_entry(entry, seq)
        except RecursionError:
            raise UsageError(
                f"Entry {seq} exceeds the nesting limit of {MAX_ENTRY_DEPTH}."
            ) from None
        except ValueError as error:
            raise UsageError(f"Entry {seq} is not valid: {str(error)[:200]}.") from None
        yield entry, source_entry


def _compute_digest(store: SessionStore, info: SessionInfo, end_seq: int) -> bytes:
    digest = hashlib.sha256()
    for body in store.read_json(info, end_seq):
        digest.update(body.encode())
    return digest.digest()
