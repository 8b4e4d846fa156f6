"""Opens a SQLite database in the journal mode that its file system supports."""

import contextlib
import os
import sqlite3
from collections.abc import Sequence

from segue.host.locks import lock_directory
from segue.host.mounts import is_network_file_system

# WAL keeps its index in a shared mapping of the `-shm` file. SQLITE_IOERR_SHMSIZE is not among
# these, since it means a full disk.
_SHARED_MEMORY_ERROR_CODES = (sqlite3.SQLITE_IOERR_SHMOPEN, sqlite3.SQLITE_IOERR_SHMMAP)


def open_database(
    path: str,
    *,
    timeout: float,
    creation_pragmas: Sequence[str] = (),
    check_same_thread: bool = True,
) -> sqlite3.Connection:
    """Open `path` in autocommit mode, creating it with mode 0600 if it does not exist.

    A new database uses WAL. Where WAL cannot work (no shared mappings) or is unsafe (a network
    file system), the database is permanently converted to a rollback journal.
    """
    # O_EXCL: closing a descriptor of an existing file would drop this process's locks on it.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    directory = os.path.dirname(path)
    can_use_wal = not is_network_file_system(directory)

    def create_connection() -> sqlite3.Connection:
        with contextlib.ExitStack() as cleanup_stack:
            connection = sqlite3.connect(
                path, timeout=timeout, isolation_level=None, check_same_thread=check_same_thread
            )
            cleanup_stack.callback(connection.close)
            if not _get_pragma(connection, "page_count"):
                with lock_directory(directory):  # a change of journal mode ignores the busy timeout
                    _initialize_database(connection, creation_pragmas, use_wal=can_use_wal)
            # With WAL, NORMAL survives any process crash, and a power failure loses only the last
            # commits. A rollback journal needs FULL to prevent corruption.
            uses_wal = _get_pragma(connection, "journal_mode") == "wal"
            connection.execute(f"PRAGMA synchronous = {'NORMAL' if uses_wal else 'FULL'}")
            connection.execute("PRAGMA secure_delete = ON")
            cleanup_stack.pop_all()
        return connection

    if can_use_wal:
        try:
            return create_connection()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode not in _SHARED_MEMORY_ERROR_CODES:
                raise
    # On a network file system WAL still works for one host, so do not wait for its other users.
    _convert_to_rollback_journal(path, timeout if can_use_wal else 0)
    return create_connection()


def _get_pragma(connection: sqlite3.Connection, name: str) -> object:
    return connection.execute(f"PRAGMA {name}").fetchone()[0]


def _initialize_database(
    connection: sqlite3.Connection, pragmas: Sequence[str], *, use_wal: bool
) -> None:
    if _get_pragma(connection, "page_count"):  # Another process has initialized it.
        return
    for pragma in pragmas:
        connection.execute(f"PRAGMA {pragma}")
    if use_wal:
        connection.execute("PRAGMA journal_mode = WAL")
    _get_pragma(connection, "user_version")  # the first read creates the shared mapping


def _convert_to_rollback_journal(path: str, timeout: float) -> None:
    """Convert the database at `path` from WAL to a rollback journal.

    A database that is still locked after `timeout` seconds is left for a later call to convert.
    """
    with (
        lock_directory(os.path.dirname(path)),
        contextlib.closing(
            sqlite3.connect(path, timeout=timeout, isolation_level=None)
        ) as connection,
    ):
        try:
            # In exclusive mode SQLite keeps the WAL index on the heap, and needs no mapping.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
