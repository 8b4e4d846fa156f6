from pathlib import Path

import pytest

from segue.core.errors import UsageError
from segue.host.git.worktrees import Worktree, add_worktree, list_worktrees
from support.fullscreen import create_repository, run_git


@pytest.fixture
def repo(workspace):
    return create_repository(workspace)


def test_worktrees_are_created_next_to_repository(repo):
    run_git(repo, "branch", "old")
    new_branch_worktree = add_worktree(str(repo), "fix/login")
    old_branch_worktree = add_worktree(new_branch_worktree.directory, "old")
    assert new_branch_worktree == Worktree(f"{repo}.worktrees/fix-login", "fix/login")
    assert old_branch_worktree.directory == f"{repo}.worktrees/old"
    assert Path(new_branch_worktree.directory, "kept.txt").read_text() == "kept\n"
    assert run_git(new_branch_worktree.directory, "status", "--porcelain") == ""
    assert run_git(repo, "status", "--porcelain") == ""
    assert list_worktrees(old_branch_worktree.directory) == [
        Worktree(str(repo), "main"),
        new_branch_worktree,
        old_branch_worktree,
    ]


@pytest.mark.parametrize(
    "name", ["", "--detach", "-f", "../up", "/root", "a b", "$(x)", "a..b", "a.lock", "main", "a\0"]
)
def test_invalid_name_is_rejected_without_side_effects(repo, name):
    with pytest.raises(UsageError):
        add_worktree(str(repo), name)
    assert list_worktrees(str(repo)) == [Worktree(str(repo), "main")]
    assert run_git(repo, "branch") == "* main\n"


def test_add_worktree_runs_no_hooks_or_filters(repo, tmp_path):
    (program := tmp_path / "program").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    program.chmod(0o755)
    for hook in ("post-checkout", "reference-transaction", "post-index-change"):
        (repo / ".git" / "hooks" / hook).symlink_to(program)
    (repo / ".git" / "info" / "attributes").write_text("* filter=late\n")
    (repo / ".git" / "more").write_text(f'[filter "late"]\nsmudge = {program}\nrequired = true\n')
    run_git(repo, "config", "includeIf.onbranch:new.path", "more")
    run_git(repo, "config", "core.fsmonitor", str(program))
    assert Path(add_worktree(str(repo), "new").directory, "kept.txt").read_text() == "kept\n"
    assert not (tmp_path / "ran").exists()
    run_git(repo, "worktree", "add", tmp_path / "plain")
    assert (tmp_path / "ran").exists()


def test_directory_outside_repository_has_no_worktrees(workspace):
    assert list_worktrees(str(workspace)) == []


def test_add_worktree_requires_repository(workspace):
    with pytest.raises(UsageError, match="not in a git repository"):
        add_worktree(str(workspace), "new")


def test_add_worktree_requires_commit(workspace):
    run_git(workspace, "init")
    with pytest.raises(UsageError, match="needs a commit"):
        add_worktree(str(workspace), "new")


def test_add_worktree_rejects_existing_path(repo):
    add_worktree(str(repo), "a/b")
    with pytest.raises(UsageError, match="exists"):
        add_worktree(str(repo), "a-b")
