import contextlib
import os
import sqlite3

import pytest

from segue.checkpoints.database import CheckpointDatabase, get_database_path
from segue.core.errors import StoreError
from segue.host import mounts
from segue.store.database import MIGRATIONS, Database
from segue.store.sessions import SessionStore
from support.session_store import add_session, create_user_message


def get_journal_mode(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


def write_to_both_databases(directory, name):
    """Add a session and a checkpoint turn called `name`; return the resulting row counts."""
    with contextlib.closing(SessionStore(str(directory))) as store:
        add_session(store, name, create_user_message("Hello."))
        session_count = len(store.list_recent_sessions(None))
    with contextlib.closing(CheckpointDatabase(str(directory))) as checkpoint_database:
        checkpoint_database.open_turn("key", 1, name, "/p", "/p")
        return session_count, len(checkpoint_database.list_turns("key"))


def get_database_paths(directory):
    return [str(directory / "segue.db"), get_database_path(str(directory))]


def break_shared_mappings(directory, monkeypatch):
    """Replace each `-shm` file in `directory` with a FIFO, which SQLite cannot resize or map."""
    (directory / "undo").mkdir(exist_ok=True)
    for path in get_database_paths(directory):
        os.mkfifo(f"{path}-shm")


def mount_as_nfs(directory, monkeypatch):
    device = directory.stat().st_dev
    (mount_table_path := directory / "mountinfo").write_text(
        "1 0 999:999 / / rw - ext4 /dev/root rw\n"
        f"2 1 {os.major(device)}:{os.minor(device)} / /home rw shared:1 - nfs4 server:/home rw\n"
    )
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", str(mount_table_path))


def test_a_local_file_system_uses_wal(tmp_path):
    write_to_both_databases(tmp_path, "one")

    assert list(map(get_journal_mode, get_database_paths(tmp_path))) == ["wal", "wal"]


@pytest.mark.parametrize("disable_wal", [break_shared_mappings, mount_as_nfs])
@pytest.mark.parametrize("existing_count", [0, 1])
def test_a_rollback_journal_is_used_where_wal_cannot_work(
    tmp_path, monkeypatch, disable_wal, existing_count
):
    if existing_count:
        write_to_both_databases(tmp_path, "existing")
    disable_wal(tmp_path, monkeypatch)

    write_to_both_databases(tmp_path, "one")

    assert write_to_both_databases(tmp_path, "two") == (existing_count + 2,) * 2
    assert list(map(get_journal_mode, get_database_paths(tmp_path))) == ["delete", "delete"]


def test_a_wal_database_that_is_in_use_is_converted_later(tmp_path, monkeypatch):
    with contextlib.closing(SessionStore(str(tmp_path))):
        mount_as_nfs(tmp_path, monkeypatch)
        write_to_both_databases(tmp_path, "one")

    assert write_to_both_databases(tmp_path, "two") == (2, 2)
    assert get_journal_mode(tmp_path / "segue.db") == "delete"


def test_missing_fts5_is_named_as_the_cause(tmp_path):
    # This triggers SQLite's real error for a missing module whose name starts with "fts5".
    migration = [statement.replace("fts5", "fts5_absent") for statement in MIGRATIONS[0]]

    with pytest.raises(StoreError, match="built without FTS5"):
        Database(str(tmp_path), [migration])
