"""Reads a session's rows of `entries`, tolerating missing rows and corrupt database pages."""

import itertools
import sqlite3
from collections.abc import Iterator

from segue.core.errors import StoreError
from segue.store.database import Database, get_error_code
from segue.store.entry_writer import EntryRow, SessionInfo

_BATCH_SIZE = 100  # No lock is held between batches, so a slow reader blocks no other process.


def read_rows(database: Database, info: SessionInfo, start: int, end: int) -> Iterator[EntryRow]:
    """Lazily yield exactly one row for each `seq` from `start` to `end`, inclusive."""

    def read_complete_batch(first_seq: int) -> list[EntryRow]:
        last_seq = min(first_seq + _BATCH_SIZE - 1, end)
        batch = _read_batch(database, info, first_seq, last_seq)
        return (
            batch
            if len(batch) == last_seq - first_seq + 1
            else _fill_gaps(database, info, first_seq, last_seq)
        )

    batches = map(read_complete_batch, range(start, end + 1, _BATCH_SIZE))
    return itertools.chain.from_iterable(batches)


def _read_batch(
    database: Database, info: SessionInfo, first_seq: int, last_seq: int
) -> list[EntryRow]:
    """Return the rows from `first_seq` to `last_seq`, or [] if any is on a corrupt page."""
    try:
        return database.run_query(
            "SELECT seq, CAST(number AS INTEGER), body FROM entries"
            " WHERE session = ? AND seq BETWEEN ? AND ? AND typeof(seq) = 'integer' ORDER BY seq",
            *(info.id, first_seq, last_seq),
        )
    except StoreError as error:
        if get_error_code(error) != sqlite3.SQLITE_CORRUPT:
            raise
        return []


def _fill_gaps(
    database: Database, info: SessionInfo, first_seq: int, last_seq: int
) -> list[EntryRow]:
    """Read the rows from `first_seq` to `last_seq` individually.

    An unreadable row gets an empty `body` and the `number` of the previous row.
    """
    _require_in_database(database, info)
    rows: list[EntryRow] = []
    number: int | None = 0
    for seq in range(max(first_seq - 1, 1), last_seq + 1):
        [(_, number, body)] = _read_batch(database, info, seq, seq) or [(seq, number, "")]
        if seq >= first_seq:
            rows.append((seq, number, body))
    _require_in_database(database, info)
    return rows


def _require_in_database(database: Database, info: SessionInfo) -> None:
    statement = "SELECT 1 FROM sessions WHERE id = ? AND archive IS NULL AND last_seq >= ?"
    if not database.run_query(statement, info.id, info.last_seq):
        raise StoreError(f"Session '{info.name}' was archived or deleted while it was being read.")
