"""Listing and creation of git worktrees, without executing the repository's hooks or filters."""

import os
import re
import subprocess
from collections.abc import Mapping

from msgspec import Struct

from segue.core.errors import UsageError
from segue.host.git.config import (
    LIST_CONFIG_ARGUMENTS,
    build_filter_overrides,
    build_restricted_environment,
)
from segue.host.git.repository import find_work_tree
from segue.host.processes import find_program

_BRANCH_PATTERN = r"\w[\w.-]{0,63}(/\w[\w.-]{0,63}){0,3}"


class Worktree(Struct, frozen=True):
    directory: str
    branch: str  # Empty for a detached HEAD.


def list_worktrees(directory: str) -> list[Worktree]:
    """Return the worktrees of the repository that contains `directory`, the main one first."""
    if not find_work_tree(directory):
        return []
    records = _run_git(directory, "worktree", "list", "--porcelain", "-z").split("\0\0")[:-1]
    entries = (dict(line.partition(" ")[::2] for line in record.split("\0")) for record in records)
    return [
        Worktree(entry["worktree"], entry.get("branch", "").removeprefix("refs/heads/"))
        for entry in entries
        if "bare" not in entry and os.path.isdir(entry["worktree"])
    ]


def add_worktree(directory: str, branch: str) -> Worktree:
    """Check out `branch` in a new worktree next to the repository.

    A nonexistent `branch` is created at the HEAD of `directory`.
    """
    if not re.fullmatch(_BRANCH_PATTERN, branch):
        raise UsageError(f"Invalid worktree name {branch!r}. Use a name like fix-login.")
    if not (worktrees := list_worktrees(directory)):
        raise UsageError(f"Cannot create a worktree: {directory} is not in a git repository.")
    if not _run_git(directory, "rev-list", "--max-count=1", "--ignore-missing", "HEAD", "--"):
        raise UsageError(f"A worktree needs a commit, and {directory} has none. Commit first.")
    worktree_path = os.path.join(f"{worktrees[0].directory}.worktrees", branch.replace("/", "-"))
    if os.path.lexists(worktree_path):
        raise UsageError(f"The worktree path {worktree_path} already exists. Choose another name.")
    branch_listing = _run_git(directory, "branch", "--list", "--", branch)
    target_arguments = (
        ("--", worktree_path, branch) if branch_listing else ("-b", branch, "--", worktree_path)
    )
    # Check out in a second step: the active filters can depend on the new path and branch.
    _run_git(directory, "worktree", "add", "--quiet", "--no-checkout", *target_arguments)
    try:
        settings = build_filter_overrides(
            _run_git(worktree_path, *LIST_CONFIG_ARGUMENTS).split("\0")[:-1]
        )
        _run_git(worktree_path, "reset", "--hard", "--no-recurse-submodules", settings=settings)
    except UsageError:
        _run_git(directory, "worktree", "remove", "--force", "--force", "--", worktree_path)
        raise
    return Worktree(worktree_path, branch)


def _run_git(directory: str, *arguments: str, settings: Mapping[str, str] = {}) -> str:
    if not (
        git_path := find_program("git", excluded_directory=find_work_tree(directory) or directory)
    ):
        raise UsageError(f"Cannot run `git {arguments[0]}` in {directory}: git is not on PATH.")
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= build_restricted_environment(settings)
    result = subprocess.run(
        [git_path, *arguments],
        cwd=directory,
        env=env,
        input=b"",
        capture_output=True,
        start_new_session=True,
    )
    if result.returncode:
        raise UsageError(f"git {arguments[0]} failed: {os.fsdecode(result.stderr).strip()}")
    return os.fsdecode(result.stdout)
