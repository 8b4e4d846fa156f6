import contextlib
import itertools
import os
import shutil
import signal
import stat
import sys

import pytest

from segue.core.errors import StoreError
from segue.store.archive import archive_sessions, reclaim_space
from segue.store.deletion import delete_sessions
from segue.store.operations import fork_session
from segue.store.search import search_messages
from segue.store.sessions import SessionStore
from support.session_store import (
    add_session,
    append_entries,
    create_two_turns,
    create_user_message,
    find_files_containing,
    read_entry_bodies,
)

MARCH_TIMESTAMP, APRIL_TIMESTAMP = 1741000000.0, 1744000000.0


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(SessionStore(str(tmp_path / "store"))) as store:
        yield store


def test_sessions_round_trip_through_monthly_archive_files(store, tmp_path):
    session_infos = [
        add_session(
            store, name, *create_two_turns(), create_user_message(f"{name}word", time=timestamp)
        )
        for name, timestamp in [
            ("a", MARCH_TIMESTAMP),
            ("b", MARCH_TIMESTAMP),
            ("c", APRIL_TIMESTAMP),
        ]
    ]
    original_bodies = {name: read_entry_bodies(store, name) for name in "abc"}
    archive_sessions(store, session_infos[:1])
    archive_sessions(store, session_infos[1:])
    archive_paths = sorted((tmp_path / "store" / "sessions.archive").iterdir())
    assert [(f.name, stat.S_IMODE(f.stat().st_mode)) for f in archive_paths] == [
        ("2025-03.zip", 0o600),
        ("2025-04.zip", 0o600),
    ]
    assert store.database.run_query("SELECT count(*) FROM entries") == [(0,)]
    assert {name: read_entry_bodies(store, name) for name in "abc"} == original_bodies
    assert [(hit.session.name, hit.number) for hit in search_messages(store, "bword")] == [("b", 6)]
    assert (
        read_entry_bodies(store, fork_session(store, store.find_session_by_name("a")).name)
        == original_bodies["a"]
    )
    store.restore_sessions(session_infos)
    assert [store.find_session_by_name(name) for name in "abc"] == session_infos
    assert {name: read_entry_bodies(store, name) for name in "abc"} == original_bodies
    assert not any(file.exists() for file in archive_paths)


def test_opening_an_archived_session_restores_its_subagent_sessions(store):
    info = add_session(store, "one", *create_two_turns())
    add_session(store, "child", create_user_message("Look."), parent=info.key)
    archive_sessions(store, store.list_session_tree(info))
    assert append_entries(store, "one", create_user_message("More.")).messages == 6
    assert store.select_sessions("WHERE archive NOTNULL") == []


@pytest.mark.slow
def test_reclaim_space_shrinks_the_database_after_archiving(store, tmp_path):
    archive_sessions(store, [add_session(store, "one", create_user_message("word " * 10**6))])
    reclaim_space(store)
    assert sum(f.stat().st_size for f in (tmp_path / "store").rglob("*")) < 2.5 * 10**6


def test_missing_archive_file_fails_only_opening_its_sessions(store, tmp_path):
    add_session(store, "hot", create_user_message("apple"))
    archive_sessions(
        store,
        [add_session(store, "cold", create_user_message("apple zanzibar", time=MARCH_TIMESTAMP))],
    )
    shutil.rmtree(tmp_path / "store" / "sessions.archive")
    with pytest.raises(StoreError, match=r"2025-03\.zip"):
        store.open_session(store.find_session_by_name("cold"))
    assert [hit.session.name for hit in search_messages(store, "apple")] == ["hot"]
    delete_sessions(store, [store.find_session_by_name("cold")])
    assert find_files_containing(tmp_path, "zanzibar") == []
    assert len(search_messages(store, "apple")) == 1


def test_damaged_archive_file_is_not_overwritten(store, tmp_path):
    archive_sessions(
        store, [add_session(store, "one", create_user_message("hi", time=MARCH_TIMESTAMP))]
    )
    file = tmp_path / "store" / "sessions.archive" / "2025-03.zip"
    file.write_bytes(damaged_bytes := file.read_bytes()[:-30])
    with pytest.raises(StoreError, match="damaged"):
        archive_sessions(
            store, [add_session(store, "two", create_user_message("hi", time=MARCH_TIMESTAMP))]
        )
    assert file.read_bytes() == damaged_bytes
    assert store.find_session_by_name("two").archive is None


def run_until_killed(write_index, directory, operation):
    """Run `operation` in a child process and kill the child before write `write_index`.

    Return `False` if the operation finished first.
    """
    if (child_pid := os.fork()) == 0:
        exit_code = 1
        try:
            store, write_counter = SessionStore(directory), itertools.count()
            session_infos = [store.find_session_by_name("moved")]

            def count_write():
                if next(write_counter) == write_index:
                    os.kill(os.getpid(), signal.SIGKILL)

            write_functions = ("write", "replace", "remove", "fsync", "sendfile")
            store.database.sql.set_trace_callback(
                lambda sql: sql[:2] in ("CO", "VA") and count_write()
            )
            sys.setprofile(
                lambda _, event, function: (
                    event == "c_call" and function.__name__ in write_functions and count_write()
                )
            )
            operation(store, session_infos)
            exit_code = 0
        finally:
            os._exit(exit_code)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


@pytest.mark.parametrize(
    "operation", [archive_sessions, SessionStore.restore_sessions, delete_sessions]
)
@pytest.mark.slow
def test_store_is_consistent_after_sigkill_at_any_write(tmp_path, operation):
    with contextlib.closing(SessionStore(str(tmp_path / "start"))) as store:
        archive_sessions(
            store,
            [add_session(store, "other", create_user_message("neighbour", time=MARCH_TIMESTAMP))],
        )
        moved_session = add_session(
            store, "moved", create_user_message("zanzibar", time=MARCH_TIMESTAMP)
        )
        archive_sessions(store, [] if operation is archive_sessions else [moved_session])
        original_bodies = {name: read_entry_bodies(store, name) for name in ("other", "moved")}
    for write_index in itertools.count():
        directory = shutil.copytree(tmp_path / "start", tmp_path / str(write_index))
        if not run_until_killed(write_index, str(directory), operation):
            break
        with contextlib.closing(SessionStore(str(directory))) as store:
            if operation is not delete_sessions:
                assert read_entry_bodies(store, "moved") == original_bodies["moved"]
                append_entries(
                    store,
                    "moved",
                    create_user_message(
                        "later", time=MARCH_TIMESTAMP if write_index % 2 else APRIL_TIMESTAMP
                    ),
                )
                archive_sessions(store, [store.find_session_by_name("moved")])
                assert read_entry_bodies(store, "moved")[:-1] == original_bodies["moved"]
            delete_sessions(store, [store.find_session_by_name("moved")])
            assert read_entry_bodies(store, "other") == original_bodies["other"]
            assert find_files_containing(directory, "zanzibar") == []
    assert write_index > 8
