import contextlib
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue.core.entries import (
    CompactionEntry,
    MessageEntry,
    RewindEntry,
    SetupEntry,
    apply_rewinds,
    get_active_entries,
)
from segue.core.errors import StoreError, UsageError
from segue.store.sessions import SessionStore
from segue.store.staging import stage_entries
from support.session_store import (
    add_session,
    create_reply,
    create_tool_result,
    create_user_message,
    open_home_store,
)


def test_find_by_name_accepts_a_unique_case_insensitive_prefix():
    store = SessionStore(None)
    for name in ("amber", "amber-heron", "bold-fox", "bold-yak"):
        add_session(store, name, create_user_message("hi"))
    assert [store.find_session_by_name(n).name for n in ("amber", "AMBER-", "bold-f")] == [
        "amber",
        "amber-heron",
        "bold-fox",
    ]
    with pytest.raises(UsageError, match="bold-fox, bold-yak"):
        store.find_session_by_name("bold")
    with pytest.raises(UsageError, match="no session '%'"):
        store.find_session_by_name("%")


def test_second_writer_is_rejected_until_the_first_closes():
    with open_home_store() as store:
        info = add_session(store, "one", create_user_message("hi"))
        with (
            contextlib.closing(store.open_session(info)),
            pytest.raises(StoreError, match="in use"),
        ):
            store.open_session(info)
        store.open_session(info).close()


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 5), st.floats(0, 1)), min_size=1, max_size=25))
def test_message_numbers_and_live_entries_match_the_log(steps):
    store = SessionStore(None)
    session = store.create_session(project="/p", directory="/p")
    for entry_index, fraction in steps:
        earlier_seq = int(fraction * session.info.last_seq)
        candidate_entries = [
            create_user_message("u"),
            create_reply("r"),
            create_tool_result("a", "t"),
            SetupEntry("s"),
            RewindEntry(earlier_seq),
        ]
        session.append(
            [*candidate_entries, CompactionEntry(earlier_seq + 1, "summary")][entry_index]
        )
    log_entries = list(store.read_entries(session.info))
    expected, message_count = [], 0
    for entry in apply_rewinds(log_entries):
        message_count += isinstance(entry, MessageEntry) and entry.role != "tool"
        expected.append((message_count, entry))
    with stage_entries(log_entries) as staged_session:  # Writes all entries in one transaction.
        copied_session = staged_session.save_to_store(store, project="/p", directory="/p")
    for info in (session.info, copied_session):
        assert list(store.read_numbered_entries(info)) == expected
        assert info.messages == message_count
        assert store.read_live_entries(info) == get_active_entries(log_entries)


def test_closing_an_empty_session_deletes_it():
    store = SessionStore(None)
    store.create_session(project="/p", directory="/p", name="empty").close()
    assert store.database.run_query("SELECT name FROM sessions") == []


def test_staging_propagates_an_error_from_the_entry_stream():
    def generate_entries():
        yield create_user_message("hi")
        raise UsageError("truncated input")

    with pytest.raises(UsageError, match="truncated input"), stage_entries(generate_entries()):
        pass


def test_staged_session_with_duplicate_name_writes_no_entries():
    store = SessionStore(None)
    add_session(store, "taken", create_user_message("hi"))
    with (
        stage_entries([create_user_message("hi")]) as staged_session,
        pytest.raises(UsageError, match="exists"),
    ):
        staged_session.save_to_store(store, project="/p", directory="/p", name="TAKEN")
    assert store.database.run_query("SELECT count(*) FROM entries") == [(1,)]


@pytest.mark.parametrize("store_path", ["app/.segue/sessions", "app", "sessions"])
def test_session_paths_are_updated_when_project_and_store_move_together(tmp_path, store_path):
    old_root, new_root = tmp_path.resolve() / "old", tmp_path.resolve() / "deeper" / "new"
    (old_root / "app").mkdir(parents=True)
    with contextlib.closing(SessionStore(str(old_root / store_path))) as store:
        session = store.create_session(
            project=f"{old_root}/app", directory=f"{old_root}/app/src", name="ours"
        )
        session.append(create_user_message("hi"))
        session.close()
        add_session(
            store, "theirs", create_user_message("hi"), project=tmp_path.resolve() / "other"
        )
    shutil.move(old_root, new_root)
    with contextlib.closing(SessionStore(str(new_root / store_path))) as store:
        assert store.find_latest_session(f"{new_root}/app").directory == f"{new_root}/app/src"
        assert store.find_session_by_name("theirs").project == str(tmp_path.resolve() / "other")


@pytest.mark.parametrize("store_path", [".", "notes"])
def test_project_store_adds_only_its_own_files_to_gitignore(workspace, store_path):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (workspace / "notes").mkdir()
    (workspace / "notes" / "sessions.md").write_text("mine")
    (workspace / "build.log").write_text("")
    (workspace / ".gitignore").write_text("*.log")
    with contextlib.closing(SessionStore(str(workspace / store_path))) as store:
        session = store.create_session(project=str(workspace), directory=str(workspace))
        git_status = subprocess.check_output(
            ["git", "status", "-s", "-uall"], cwd=workspace, text=True
        )
        session.close()
    assert git_status.split() == ["??", ".gitignore", "??", "notes/sessions.md"]


def test_symlinked_gitignore_is_not_written(workspace, tmp_path):
    (target := tmp_path / "elsewhere").write_text("mine")
    (workspace / ".gitignore").symlink_to(target)
    with pytest.raises(StoreError, match="symbolic link"):
        SessionStore(str(workspace))
    assert target.read_text() == "mine"
