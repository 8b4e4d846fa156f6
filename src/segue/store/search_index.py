"""The FTS5 search index, which is derived from the entries and updated lazily, outside turns.

The index is contentless. A row id combines the session id and the entry's `seq`, so each session
occupies one contiguous range, and newer sessions have higher ranges.
"""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from segue.core.errors import StoreError
from segue.store import tokenizer
from segue.store.damage import is_placeholder_entry
from segue.store.database import CREATE_INDEX, MISSING_FTS5_MESSAGE, get_error_code
from segue.store.sessions import SessionInfo, SessionStore

ROW_IDS_PER_SESSION = 2**32
_BATCH_CHARACTERS = 2**16  # Small enough that a batch does not delay keyboard input.
_MAX_CHECKED_BLOCKS = 1000  # Blocks are about 4 KB, and the integrity check reads all of them.
# Row 10 is the FTS5 structure record. If it is zeroed, it describes a valid empty index.
_ZEROED_STRUCTURE_QUERY = (
    "SELECT 1 FROM words_data, words_docsize"
    " WHERE words_data.id = 10 AND block = zeroblob(length(block)) LIMIT 1"
)
_TABLES = ("words", "words_data", "words_idx", "words_docsize", "words_config")
# The FTS5 result codes for damaged or missing tables. A busy or full database has other codes.
_CORRUPTION_ERROR_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)


def get_row_id(info: SessionInfo, seq: int) -> int:
    return info.id * ROW_IDS_PER_SESSION + seq


def count_unindexed_entries(store: SessionStore) -> int:
    return int(store.database.run_query("SELECT total(last_seq - indexed) FROM sessions")[0][0])


def update_index(store: SessionStore, session_filter: SessionInfo | None = None) -> None:
    for _ in update_index_in_batches(store, session_filter):
        pass


def update_index_in_batches(
    store: SessionStore, session_filter: SessionInfo | None = None
) -> Iterator[None]:
    """Index the pending entries of `session_filter` or all sessions, yielding after each batch."""
    try:
        yield from _index_pending_entries(store, session_filter)
    except (StoreError, MemoryError) as error:
        _recover_from_corruption(store, error)
        yield from _index_pending_entries(store, session_filter)


def query_index(
    store: SessionStore, session_id: int | None, statement: str, *values: object
) -> list[Any]:
    """Run `statement` on the `words` table and return its rows.

    If the index is corrupt, reindex `session_id` (all sessions if `None`) and retry once.
    """
    try:
        return store.database.run_query(statement, *values)
    except (StoreError, MemoryError) as error:
        _recover_from_corruption(store, error)
    update_index(store, next(iter(store.select_sessions("WHERE id = ?", session_id)), None))
    return store.database.run_query(statement, *values)


def rebuild_index_if_inconsistent(store: SessionStore) -> bool:
    """Rebuild the index of `store` if undetected corruption makes queries return no rows.

    An index over `_MAX_CHECKED_BLOCKS` is not checked. Return whether the index was rebuilt.
    """
    database = store.database
    if database.run_query("SELECT 1 FROM words_data LIMIT 1 OFFSET ?", _MAX_CHECKED_BLOCKS):
        return False
    try:
        database.run_query("INSERT INTO words (words) VALUES ('integrity-check')")
        if not database.run_query(_ZEROED_STRUCTURE_QUERY):
            return False
    except (StoreError, MemoryError) as error:
        if isinstance(error, StoreError) and get_error_code(error) not in _CORRUPTION_ERROR_CODES:
            return False  # The check needs the write lock; a search must work without it.
    _rebuild_index(store)
    return True


@contextlib.contextmanager
def skip_unavailable_session(store: SessionStore, info: SessionInfo) -> Iterator[None]:
    """Suppress read errors of session `info` if it is archived or was concurrently deleted."""
    try:
        yield
    except StoreError as error:
        if get_error_code(error):
            raise
        where_clause = "WHERE id = ? AND archive IS NULL AND last_seq > 0"
        if not info.archive and store.select_sessions(where_clause, info.id):
            raise


def remove_from_index(store: SessionStore, infos: Sequence[SessionInfo]) -> None:
    """Remove the tokens of the sessions in `infos` from the index, in the caller's transaction.

    Raises `StoreError` or `MemoryError` if the index or an indexed entry is damaged or outdated.
    The caller must then roll back and call `recreate_index` instead.
    """
    database = store.database
    if database.get_metadata("index") != tokenizer.VERSION:
        raise StoreError(f"The search index does not have tokenizer version {tokenizer.VERSION!r}.")
    for info in infos:
        # A contentless index needs the original text to delete a row.
        for entry in store.read_entries(info, 1, _get_last_indexed_seq(store, info)):
            if is_placeholder_entry(entry):
                raise StoreError(f"Cannot remove the damaged entry {entry.seq} from the index.")
            if text := tokenizer.extract_searchable_text(entry):
                database.run_query(
                    "INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)",
                    *(get_row_id(info, entry.seq), tokenizer.normalize_for_index(text)),
                )
    # A deletion only adds tombstones, which repeat the tokens. Merging segments drops both.
    database.run_query("INSERT INTO words (words) VALUES ('optimize')")


def _recover_from_corruption(store: SessionStore, error: StoreError | MemoryError) -> None:
    """Replace the index with an empty one if `error` indicates corruption; else raise `error`.

    A damaged length makes FTS5 request an impossible allocation, which is the `MemoryError`.
    """
    if isinstance(error, StoreError) and (
        get_error_code(error) not in _CORRUPTION_ERROR_CODES or MISSING_FTS5_MESSAGE in str(error)
    ):
        raise error
    _rebuild_index(store)


def _rebuild_index(store: SessionStore) -> None:
    with store.database.begin_transaction():
        recreate_index(store)
    store.report_damage("The search index was damaged and is rebuilt from the stored sessions.")
    with contextlib.suppress(StoreError):  # On failure, the next VACUUM frees the old pages.
        store.database.run_query("VACUUM")


def recreate_index(store: SessionStore) -> None:
    """Replace the index of `store` with an empty one, in a transaction that has not accessed it.

    The tables are unlinked, because DROP TABLE reads them and fails on damage. Their pages stay in
    the file until the next VACUUM.
    """
    database = store.database
    database.run_query("PRAGMA writable_schema = ON")
    try:
        database.run_query(f"DELETE FROM sqlite_master WHERE tbl_name IN {_TABLES}")
    finally:
        database.run_query("PRAGMA writable_schema = RESET")
    database.run_query(CREATE_INDEX)
    _mark_index_empty(store)


def _mark_index_empty(store: SessionStore) -> None:
    store.database.run_query("UPDATE sessions SET indexed = 0")
    store.database.set_metadata("index", tokenizer.VERSION)


def _index_pending_entries(
    store: SessionStore, session_filter: SessionInfo | None
) -> Iterator[None]:
    session_clause, values = (" AND id = ?", [session_filter.id]) if session_filter else ("", [])
    if store.database.get_metadata("index") != tokenizer.VERSION:
        _clear_index(store)
    pending_sessions = store.select_sessions(f"WHERE indexed != last_seq{session_clause}", *values)
    invalid_condition = "typeof(indexed) != 'integer' OR indexed NOT BETWEEN 0 AND last_seq"
    validation_query = f"SELECT 1 FROM sessions WHERE id = ? AND ({invalid_condition})"
    if any(store.database.run_query(validation_query, info.id) for info in pending_sessions):
        _clear_index(store)
        pending_sessions = store.select_sessions(
            f"WHERE indexed != last_seq{session_clause}", *values
        )
    for info in pending_sessions:
        with skip_unavailable_session(store, info):
            info = store.find_session_by_key(info.key)
            while (last_indexed_seq := _get_last_indexed_seq(store, info)) < info.last_seq:
                _index_batch(store, info, last_indexed_seq)
                yield


def _clear_index(store: SessionStore) -> None:
    with store.database.begin_transaction() as sql:
        sql.execute("INSERT INTO words (words) VALUES ('delete-all')")
        _mark_index_empty(store)


def _index_batch(store: SessionStore, info: SessionInfo, last_indexed_seq: int) -> None:
    batch, character_count, batch_end_seq = [], 0, info.last_seq
    for row in _read_index_rows(store, info, last_indexed_seq + 1, info.last_seq):
        batch.append(row)
        if (character_count := character_count + len(row[1])) > _BATCH_CHARACTERS:
            batch_end_seq = row[0] % ROW_IDS_PER_SESSION
            break
    with store.database.begin_transaction() as sql:
        # No row matches if another process has indexed the batch or deleted the session.
        if sql.execute(
            "UPDATE sessions SET indexed = ? WHERE id = ? AND indexed = ? AND last_seq >= ?",
            (batch_end_seq, info.id, last_indexed_seq, batch_end_seq),
        ).rowcount:
            sql.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", batch)


def _get_last_indexed_seq(store: SessionStore, info: SessionInfo) -> int:
    """Return the `seq` of the last entry of session `info` that needs no indexing."""
    statement = "SELECT CAST(indexed AS INTEGER) FROM sessions WHERE id = ? AND last_seq >= ?"
    rows = store.database.run_query(statement, info.id, info.last_seq)
    return int(rows[0][0]) if rows else info.last_seq


def _read_index_rows(
    store: SessionStore, info: SessionInfo, start: int, end: int
) -> Iterator[tuple[int, str]]:
    for entry in store.read_entries(info, start, end):
        if text := tokenizer.extract_searchable_text(entry):
            yield get_row_id(info, entry.seq), tokenizer.normalize_for_index(text)
