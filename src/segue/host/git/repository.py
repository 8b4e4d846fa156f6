"""Location of a repository's git directory, current branch and protected paths."""

import os
import re
from contextlib import suppress

from segue.host.files import open_regular_file
from segue.host.protected_paths import GIT_SETTINGS, PROTECTED_PROJECT_PATHS, list_protected_paths


def find_work_tree(directory: str) -> str | None:
    """Return the nearest ancestor of `directory`, inclusive, that contains `.git`, or None."""
    while not os.path.exists(os.path.join(directory, ".git")):
        if directory == os.sep:
            return None
        directory = os.path.dirname(directory)
    return directory


def find_git_directory(root: str) -> str | None:
    """Return the git directory that a commit in the working tree `root` writes to, or None.

    A `.git` file can name any path, so its target must have a back-reference to `root`.
    """
    dot_git_path = os.path.join(root, ".git")
    if os.path.islink(dot_git_path):
        return None
    if os.path.isdir(dot_git_path):
        return dot_git_path
    target = _resolve_path(root, _read_text(dot_git_path).removeprefix("gitdir:"))
    back_reference = _resolve_path(target, _read_text(os.path.join(target, "gitdir")))
    if back_reference == dot_git_path:  # `root` is a linked worktree.
        common_directory, name = os.path.split(os.path.dirname(target))
        return (
            common_directory
            if name == "worktrees" and os.path.isfile(f"{common_directory}/HEAD")
            else None
        )
    work_trees = re.findall(r"(?m)^\s*worktree = (.*)", _read_text(os.path.join(target, "config")))
    is_submodule = any(_resolve_path(target, work_tree) == root for work_tree in work_trees)
    return target if is_submodule else None


def read_branch(directory: str) -> str:
    """Return the current branch of the repository that contains `directory`.

    Returns the abbreviated commit for a detached HEAD, and an empty string outside a repository.
    """
    if not (root := find_work_tree(directory)):
        return ""
    dot_git_path = os.path.join(root, ".git")
    git_directory = _resolve_path(
        root, _read_text(dot_git_path).removeprefix("gitdir:") or dot_git_path
    )
    head = _read_text(os.path.join(git_directory, "HEAD"))[:255].partition("\n")[0].strip()
    return head.removeprefix("ref: refs/heads/") if head.startswith("ref: ") else head[:7]


class RepositoryLayout:
    """The git directories of a workspace, determined when the session's first command runs."""

    def __init__(self, workspace_directory: str, project_root: str) -> None:
        root = find_work_tree(workspace_directory) or workspace_directory
        self._git_directory = find_git_directory(root)
        # A dotfiles repository in the home directory is not writable from its subdirectories.
        self.writable_directory = (
            self._git_directory if root != os.path.realpath(os.path.expanduser("~")) else None
        )
        self._roots = {workspace_directory, project_root, root}
        self._git_directories = {
            self._git_directory or f"{root}/.git",
            *(f"{root}/.git" for root in self._roots),
        }
        self._ctimes: list[int] = []
        self._protected_paths: set[str] = set()

    def get_protected_paths(self) -> set[str]:
        """Return the protected paths and the symbolic links to them, including missing ones."""
        watched_paths = [
            f"{git_directory}/{name}"
            for git_directory in self._git_directories
            for name in ("", "config", "worktrees")
        ]
        # Creating a submodule's `.git` does not change the ctime of any path above.
        watched_paths += sorted(
            os.path.dirname(path) for path in self._protected_paths if path.endswith("/.git/config")
        )
        ctimes = [_get_ctime(path) for path in (*self._roots, *watched_paths)]
        if ctimes != self._ctimes:
            self._ctimes, self._protected_paths = ctimes, self._find_protected_paths()
        return self._protected_paths

    def _find_protected_paths(self) -> set[str]:
        paths = {path for root in self._roots for path in list_protected_paths(root)}
        candidates = [
            f"{root}/{relative_path}"
            for root in self._roots
            for relative_path in (".git", *PROTECTED_PROJECT_PATHS)
        ]
        paths |= set(filter(os.path.islink, candidates))
        for git_directory in self._git_directories:
            paths |= {
                f"{nested_directory}/{name}"
                for nested_directory in _list_nested_git_directories(git_directory)
                for name in GIT_SETTINGS
            }
        return paths


def _list_nested_git_directories(git_directory: str) -> list[str]:
    """Return the directories of linked worktrees and submodules within `git_directory`."""
    directories = []
    pending_directories = [
        os.path.join(git_directory, "worktrees"),
        os.path.join(git_directory, "modules"),
    ]
    for parent in pending_directories:
        with suppress(OSError), os.scandir(parent) as entries:
            for entry in (entry for entry in entries if entry.is_dir(follow_symlinks=False)):
                if any(os.path.exists(f"{entry.path}/{name}") for name in ("HEAD", *GIT_SETTINGS)):
                    directories += [entry.path, *_list_nested_git_directories(entry.path)]
                else:
                    pending_directories.append(entry.path)  # A submodule name can contain slashes.
    return directories


def _get_ctime(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


def _resolve_path(directory: str, path: str) -> str:
    return os.path.realpath(os.path.join(directory, path.strip()))


def _read_text(path: str) -> str:
    with suppress(OSError), open_regular_file(path) as file:
        return os.fsdecode(file.read(2**20)).replace("\0", "")
    return ""
