import contextlib
import os
import resource
import sqlite3
import stat
import subprocess
import sys

import pytest

from segue.core.errors import StoreError
from segue.store.database import MIGRATIONS, Database
from segue.store.search import search_messages
from segue.store.sessions import SessionStore
from support.session_store import add_session, append_entries, create_user_message

FIRST_MIGRATION = ("CREATE TABLE notes (text)", "INSERT INTO notes VALUES ('first')")
SECOND_MIGRATION = ("ALTER TABLE notes ADD COLUMN more DEFAULT 'second'",)


def migrate_and_read_notes(directory, migrations):
    with contextlib.closing(Database(str(directory), migrations)) as database:
        return database.run_query("PRAGMA user_version")[0][0], database.run_query(
            "SELECT * FROM notes"
        )


def test_each_migration_is_applied_once(tmp_path):
    assert migrate_and_read_notes(tmp_path, [FIRST_MIGRATION]) == (1, [("first",)])
    assert migrate_and_read_notes(tmp_path, [FIRST_MIGRATION, SECOND_MIGRATION]) == (
        2,
        [("first", "second")],
    )
    assert migrate_and_read_notes(tmp_path, [FIRST_MIGRATION, SECOND_MIGRATION]) == (
        2,
        [("first", "second")],
    )


def test_failed_migration_is_rolled_back(tmp_path):
    migrate_and_read_notes(tmp_path, [FIRST_MIGRATION])
    with pytest.raises(StoreError, match="no such table"):
        migrate_and_read_notes(
            tmp_path,
            [FIRST_MIGRATION, SECOND_MIGRATION, ("DELETE FROM notes", "DELETE FROM absent")],
        )
    assert migrate_and_read_notes(tmp_path, [FIRST_MIGRATION]) == (1, [("first",)])


def test_newer_schema_version_is_rejected_without_modification(tmp_path):
    Database(str(tmp_path), [*MIGRATIONS, FIRST_MIGRATION]).close()
    original_bytes = (tmp_path / "segue.db").read_bytes()
    with pytest.raises(StoreError, match="newer segue"):
        SessionStore(str(tmp_path))
    assert (tmp_path / "segue.db").read_bytes() == original_bytes


def test_invalid_database_file_error_includes_a_hint(tmp_path):
    (tmp_path / "segue.db").write_text("not a database " * 100)
    with pytest.raises(StoreError, match="Rename the file"):
        SessionStore(str(tmp_path))


def test_store_files_are_accessible_only_to_the_owner(tmp_path):
    with contextlib.closing(SessionStore(str(directory := tmp_path / "new"))) as store:
        add_session(store, "one", create_user_message("hello"))
        paths = [directory, *directory.glob("se*")]
        assert len(paths) == 5
        assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


WRITER_PROGRAM = """
import sys
from segue.core.entries import MessageEntry
from segue.core.messages import TextPart
from segue.store import search_index
from segue.store.sessions import SessionStore
directory, name = sys.argv[1:]
sys.stdin.read()
store = SessionStore(directory)
session = store.create_session(project="/p", directory="/p", name=name)
for number in range(40):
    session.append(MessageEntry("user", (TextPart(f"shared {name} {number}"),)))
    if number % 10 == 0:
        search_index.update_index(store)
"""


@pytest.mark.slow
def test_concurrent_writer_processes_lose_no_entries(tmp_path):
    names, directory = [f"writer{n}" for n in range(16)], str(tmp_path / "store")
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER_PROGRAM, directory, name], stdin=subprocess.PIPE
        )
        for name in names
    ]
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(120) for writer in writers] == [0] * 16
    with contextlib.closing(SessionStore(directory)) as store:
        for name in names:
            texts = [entry.text for entry in store.read_entries(store.find_session_by_name(name))]
            assert texts == [f"shared {name} {n}" for n in range(40)]
        assert len(search_messages(store, "shared", limit=None)) == 16 * 40


@contextlib.contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_full_disk_error_leaves_the_store_intact(tmp_path):
    with contextlib.closing(SessionStore(str(tmp_path))) as store:
        session = store.create_session(project="/p", directory="/p", name="one")

        def fill_disk():
            for _ in range(1000):
                session.append(
                    create_user_message("a"), create_user_message(os.urandom(50_000).hex())
                )

        with limit_file_size(2**21), pytest.raises(StoreError, match="Free some disk space"):
            fill_disk()
        stored_entries = list(session.entries)
        session.close()
    assert len(stored_entries) > 2
    with contextlib.closing(sqlite3.connect(tmp_path / "segue.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    with contextlib.closing(SessionStore(str(tmp_path))) as store:
        assert list(store.read_entries(store.find_session_by_name("one"))) == stored_entries
        assert (
            append_entries(store, "one", create_user_message("again")).messages
            == len(stored_entries) + 1
        )
