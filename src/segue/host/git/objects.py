"""Queries of git's index and commits that execute no program configured by the repository."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from segue.host.git.config import (
    LIST_CONFIG_ARGUMENTS,
    build_filter_overrides,
    build_restricted_environment,
)
from segue.host.git.repository import find_work_tree
from segue.host.processes import find_program

_TIMEOUT_SECONDS = 2
# `git status` delays the first request, and hashes every file if the index is outdated.
STATUS_TIMEOUT_SECONDS = 0.025
_MAX_INDEX_BYTES = 2**20  # about 10,000 files, each of which `git status` has to stat


def list_files(directory: str, *options: str) -> list[str]:
    """Return the records that `git ls-files` prints for `options` in `directory`."""
    return _read_records(directory, "ls-files", "-z", *options) or []


def list_changed_paths(root: str, comparison: Sequence[str], paths: Sequence[str]) -> list[str]:
    """Return the files at or below `paths` that `git diff-tree` reports for `comparison`.

    As in `git switch`, a last argument that is not a commit is retried as a branch of `origin`.
    """
    *leading_arguments, revision = comparison
    if revision.startswith("-"):
        return []
    for commit in (revision, f"origin/{revision}"):
        arguments = (
            "diff-tree",
            "-r",
            "-z",
            "--name-only",
            "--no-commit-id",
            *leading_arguments,
            commit,
            "--",
        )
        if (names := _read_records(root, "--literal-pathspecs", *arguments, *paths)) is not None:
            return [os.path.join(root, name) for name in names]
    return []


def has_uncommitted_changes(directory: str) -> bool | None:
    """Return whether a tracked file in the repository of `directory` differs from HEAD.

    Returns None if git fails, exceeds `STATUS_TIMEOUT_SECONDS`, or the index exceeds
    `_MAX_INDEX_BYTES`.
    """
    with suppress(OSError):  # A new repository has no index, and a worktree's is elsewhere.
        if os.path.getsize(f"{find_work_tree(directory)}/.git/index") > _MAX_INDEX_BYTES:
            return None
    if (setting_names := _read_records(directory, *LIST_CONFIG_ARGUMENTS)) is None:
        return None
    command = ("status", "--porcelain", "-z", "-uno", "--no-renames", "--ignore-submodules=all")
    settings = build_filter_overrides(setting_names)
    changes = _read_records(
        directory, *command, settings=settings, timeout_seconds=STATUS_TIMEOUT_SECONDS
    )
    return None if changes is None else bool(changes)


def _read_records(
    directory: str,
    *arguments: str,
    settings: Mapping[str, str] = {},
    timeout_seconds: float = _TIMEOUT_SECONDS,
) -> list[str] | None:
    """Run git with `arguments` in `directory` and return its NUL-separated records.

    Returns None if git fails or exceeds `timeout_seconds`.
    """
    if not (git_path := find_program("git", excluded_directory=directory)):
        return None
    try:
        result = subprocess.run(
            [git_path, "--no-optional-locks", *arguments],
            cwd=directory,
            env=build_restricted_environment(settings),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_seconds,
        )
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else os.fsdecode(result.stdout).split("\0")[:-1]
