import contextlib
import os
import subprocess

import pytest

from segue.store.search import search_messages
from segue.testing import Call, Reply
from segue.ui import input_history
from support.cli import SEGUE_EXECUTABLE, run_prompts
from support.session_store import (
    add_session,
    create_two_turns,
    create_user_message,
    find_files_containing,
    open_home_store,
)


@pytest.mark.slow
def test_fork_and_rewind_exclude_later_messages_from_requests(segue, fake, workspace):
    fake.script(*[Reply("Yes.")] * 4)
    run_prompts(workspace, "First.", "Second.", name="one", on="anthropic")
    fork_name = segue("fork", "one", "--at", 2).stdout.strip()
    assert "Removed 2 messages" in segue("rewind", "one").stdout
    segue("rename", "one", "uno")
    for name in (fork_name, "uno"):
        run_prompts(workspace, "Third.", resume=name)
        assert fake.requests[-1].texts[-3:] == ["First.", "Yes.", "Third."]


@pytest.mark.parametrize("subcommand", ["rewind", "rename", "delete", "archive"])
def test_locked_session_is_not_modified(segue, subcommand):
    with open_home_store() as store:
        with contextlib.closing(
            store.open_session(info := add_session(store, "one", *create_two_turns()))
        ):
            assert (
                "in use"
                in segue(subcommand, "one", *["two"] * (subcommand == "rename"), status=1).stderr
            )
        assert store.find_session_by_name("one") == info


@pytest.mark.slow
def test_archive_and_restore_include_subagent_sessions(segue, workspace):
    with open_home_store() as store:
        old_session = add_session(
            store, "old", create_user_message("Long ago.", time=1741000000.0), project=workspace
        )
        add_session(
            store, "child", create_user_message("Look."), project=workspace, parent=old_session.key
        )
        add_session(store, "new", create_user_message("Today."), project=workspace)
        assert segue("archive", "--older-than", 30).stdout == "Archived 'old'.\n"
        assert [info.name for info in store.select_sessions("WHERE archive NOTNULL")] == [
            "old",
            "child",
        ]
        assert "(archived) Long ago." in segue("list").stdout
        segue("restore", "old")
        assert store.select_sessions("WHERE archive NOTNULL") == []


@pytest.mark.slow
def test_delete_removes_session_text_from_all_files(segue, fake, workspace, home):
    (workspace / "a.txt").write_text("Old ZANZIBAR\n")
    write_arguments = {"path": "a.txt", "content": "New ZANZIBAR\n"}
    calls = [Call("read_file", {"path": "a.txt"}), Call("write_file", write_arguments)]
    fake.script(*(Reply(calls=[call]) for call in calls), Reply("Zanzibar it is."))
    run_prompts(workspace, "Go to Zanzibar.", name="one", flags={"yes": True}, on="anthropic")
    with open_home_store() as store:
        child_session = add_session(
            store,
            "child",
            create_user_message("Zanzibar?"),
            parent=store.find_session_by_name("one").key,
        )
        add_session(store, "kept", create_user_message("Tangier."))
        for directory_name in ("state", "scratch"):
            (directory := home / ".segue" / directory_name / child_session.key).mkdir(parents=True)
            (directory / "output.txt").write_text("Zanzibar")
        keys = [info.key for info in store.list_session_tree(store.find_session_by_name("one"))]
        assert search_messages(store, "zanzibar")
        segue("archive", "child")
        segue("delete", "one")
        assert find_files_containing(home, "zanzibar") == []
        assert [path for key in keys for path in home.rglob(key)] == []
        assert [info.name for info in store.select_sessions("")] == ["kept"]
    assert (workspace / "a.txt").read_text() == "New ZANZIBAR\n"


@pytest.mark.parametrize(
    ("user_input", "expected_status", "expected_session_count"), [("\n", 1, 1), ("y\n", 0, 0)]
)
def test_delete_requires_confirmation_on_terminal(
    workspace, user_input, expected_status, expected_session_count
):
    master_fd, slave_fd = os.openpty()
    with (
        open_home_store() as store,
        open(master_fd, "wb", 0) as master_file,
        open(slave_fd, "rb") as slave_file,
    ):
        add_session(store, "one", create_user_message("Precious."))
        master_file.write(user_input.encode())
        result = subprocess.run(
            [SEGUE_EXECUTABLE, "delete", "o"],
            cwd=workspace,
            stdin=slave_file,
            capture_output=True,
            timeout=60,
        )
        assert b"one (1 message): Precious." in result.stderr
        assert result.returncode == expected_status
        assert len(store.select_sessions("")) == expected_session_count


@pytest.mark.slow
def test_unconfirmed_delete_rejects_id_prefix(segue):
    with open_home_store() as store:
        for name in ("job", "job-2"):
            add_session(store, name, create_user_message("Precious."))
        segue("delete", "--yes", "JOB")
        assert "pass its full id" in segue("delete", "--yes", "job", status=2).stderr
        assert [info.name for info in store.select_sessions("")] == ["job-2"]


@pytest.mark.slow
def test_delete_removes_prompts_from_input_history(fake, segue):
    fake.script(Reply("Yes."))
    segue("ask", "A private prompt", "--id", "s")
    for line in ("A private prompt", "Another"):
        input_history.append_to_history(line)

    segue("delete", "s")

    assert input_history.load_history() == ["Another"]


@pytest.mark.slow
def test_delete_with_missing_archive_requires_force(fake, segue, home):
    fake.script(Reply("Yes."))
    segue("ask", "Go", "--id", "s")
    segue("archive", "s")
    (home / ".segue/sessions.archive").rename(home / "away")

    assert "Restore the file from a backup" in segue("delete", "s", status=1).stderr
    assert "Deleted" in segue("delete", "s", "--force").stdout
