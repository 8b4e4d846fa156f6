"""Deletes sessions so that their text remains in no database, log or archive file."""

from collections.abc import Sequence

from segue.core.errors import StoreError
from segue.store import archive, search_index
from segue.store.entry_writer import get_damage_prefix
from segue.store.sessions import SessionInfo, SessionStore


def delete_sessions(store: SessionStore, infos: Sequence[SessionInfo]) -> None:
    """Delete the sessions in `infos`, whose locks the caller must hold.

    The `sessions` rows are deleted last, so that the deletion can be repeated after a failure.
    """
    try:
        with store.database.begin_transaction():
            search_index.remove_from_index(store, infos)
            _delete_entries(store, infos)
    except (StoreError, MemoryError):  # If the database is full or locked, the retry also fails.
        with store.database.begin_transaction():
            search_index.recreate_index(store)
            _delete_entries(store, infos)
    archive.remove_from_archives(store, infos)
    store.database.purge_deleted_data()
    with store.database.begin_transaction() as sql:
        sql.executemany("DELETE FROM sessions WHERE id = ?", [(info.id,) for info in infos])


def _delete_entries(store: SessionStore, infos: Sequence[SessionInfo]) -> None:
    database = store.database
    for info in infos:
        database.run_query("DELETE FROM entries WHERE session = ?", info.id)
        database.run_query("DELETE FROM facts WHERE instr(name, ?) = 1", get_damage_prefix(info))
        database.run_query(
            "UPDATE sessions SET title = '(partly deleted; delete it again)', source = NULL,"
            " archive = NULL, messages = 0, last_seq = 0, setup_seq = 0, live_from = 0, indexed = 0"
            " WHERE id = ?",
            info.id,
        )
