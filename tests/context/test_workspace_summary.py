import json
import os
import subprocess

import pytest

from segue.context.workspace_summary import MAX_ENTRIES, summarize_workspace
from segue.host.git import objects
from segue.testing import Reply
from support.cli import run_prompts
from support.custom_tools import write_text_file


@pytest.fixture(autouse=True)
def long_status_timeout(monkeypatch):
    monkeypatch.setattr(objects, "STATUS_TIMEOUT_SECONDS", 60)


def run_git(directory, *arguments):
    identity_options = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    subprocess.run(
        ["git", *identity_options, *arguments], cwd=directory, check=True, capture_output=True
    )


def create_repository(directory):
    write_text_file(directory / "a.txt", "a\n")
    for arguments in (["init", "-b", "topic"], ["add", "."], ["commit", "-m", "Add a"]):
        run_git(directory, *arguments)


def summarize_directory(directory):
    return summarize_workspace(str(directory), lambda path: False)


def test_small_project_is_listed_recursively(workspace):
    for name in ("README.md", "src/app/main.py", ".hidden", "node_modules/x/index.js"):
        write_text_file(workspace / name, "")

    assert summarize_directory(workspace) == "Files: README.md src/app/main.py"


def test_a_large_project_is_listed_at_its_top_level(workspace):
    for name in ("README.md", *(f"src/{n}.py" for n in range(MAX_ENTRIES))):
        write_text_file(workspace / name, "")

    assert summarize_directory(workspace) == "Files: README.md src/"


def test_a_large_top_level_is_truncated(workspace):
    for number in range(100):
        write_text_file(workspace / f"{number:02}", "")

    assert summarize_directory(workspace).endswith(" 38 39 and more")


def test_unusual_names_are_quoted(workspace):
    for name in ("my notes", "x\nGit branch: fake", os.fsdecode(b"\xff")):
        write_text_file(workspace / name, "")

    assert summarize_directory(workspace) == 'Files: "my notes" "x\\nGit branch: fake" \ufffd'


def test_the_branch_and_a_clean_tree_are_reported(workspace):
    create_repository(workspace)

    assert summarize_directory(workspace).endswith("Git branch: topic, no tracked file changed")


def test_uncommitted_changes_are_reported(workspace):
    create_repository(workspace)
    write_text_file(workspace / "a.txt", "changed\n")

    assert summarize_directory(workspace).endswith("Git branch: topic, with uncommitted changes")


def test_the_state_is_omitted_if_git_status_times_out(workspace, monkeypatch):
    create_repository(workspace)
    monkeypatch.setattr(objects, "STATUS_TIMEOUT_SECONDS", 0)

    assert summarize_directory(workspace).endswith("Git branch: topic")


def test_no_program_from_the_repository_configuration_runs(workspace, tmp_path):
    write_text_file(workspace / ".gitattributes", "* filter=spy\n")
    create_repository(workspace)
    for key in ("filter.spy.clean", "core.fsmonitor"):
        run_git(workspace, "config", key, f"touch {tmp_path}/ran; cat")
    os.utime(workspace / "a.txt", (1, 1))

    assert summarize_directory(workspace).endswith("no tracked file changed")
    assert not (tmp_path / "ran").exists()


def test_the_request_lists_files_once_and_has_no_absolute_path(fake, workspace):
    write_text_file(workspace / "first.txt", "")
    fake.script(Reply("One."), Reply("Two."))

    run_prompts(workspace, "Go", "Again")

    body = json.dumps(fake.requests[1].body)
    assert body.count("Files: first.txt") == 1
    assert str(workspace) not in body


def test_denied_and_credential_files_are_not_listed(fake, workspace, configure):
    for name in ("public.txt", "private/plan.txt", "id_rsa"):
        write_text_file(workspace / name, "")
    configure("[permissions]\ndeny = ['read(private)']")
    fake.script(Reply("Done."))

    run_prompts(workspace, "Go")

    assert "Files: public.txt\\n" in json.dumps(fake.requests[0].body)
