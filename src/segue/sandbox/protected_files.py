"""Reverting changes to protected paths that the sandbox backend could not prevent.

No backend can forbid creating one name in a writable directory without leaving a placeholder file,
and Landlock cannot protect any path in such a directory.
"""

import os
import re
import stat
from contextlib import suppress

from msgspec import Struct

from segue.host.files import open_regular_file, write_atomically
from segue.host.git.repository import find_git_directory
from segue.host.paths import create_private_directory, is_within
from segue.host.protected_paths import GIT_SETTINGS
from segue.sandbox.policy import SandboxPolicy

# The config lines written by `git init`, `git clone` and setting the author.
_PLAIN_CONFIG_LINE = (
    rb'\[(core|user|extensions|remote "[\w.-]+"|branch "[\w./-]+")\]'
    rb"|(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode"
    rb"|symlinks|objectformat|refstorage|name|email|fetch|remote|merge) = [^\\\r]*"
    rb"|url = (https://|git@|/)[^\\\r]*|"
)
_SUBMODULE_CONFIG_LINE = rb"worktree = [^\\\r]*|" + _PLAIN_CONFIG_LINE
# The sections that `git remote add` and `git push -u` append to a config.
_NEW_SECTIONS = (
    rb'(\[remote "([\w.-]+)"\]\n\turl = (https://|ssh://\w|git@|/)[\w.:/@~+-]+\n'
    rb"\tfetch = \+refs/heads/\*:refs/remotes/\2/\*\n"
    rb'|\[branch "[\w./-]+"\]\n\tremote = [\w.-]+\n\tmerge = refs/heads/[\w./-]+\n)+'
)
_MAX_COPY_BYTES = 2**20  # ~/.local/bin can be too large to read before each command.


class ProtectedFileChanges(Struct):
    reverted_paths: list[str] = []
    accepted_paths: list[str] = []


class _FileNode(Struct, frozen=True):
    mode: int = 0  # 0 if the path does not exist.
    content: bytes = b""  # File content or symbolic link target.
    ctime: int = 0  # Replaces `content` for a large file.


class ProtectedFileSnapshot:
    """A snapshot of the protected paths, from which `restore_files` reverts later changes."""

    def __init__(
        self,
        policy: SandboxPolicy,
        quarantine_directory: str,
        trust_gated_paths: list[str],
        *,
        should_skip_existing: bool,
    ) -> None:
        """A new file in `trust_gated_paths` has no effect until the user trusts the project."""
        self._quarantine_directory = quarantine_directory
        self._trust_gated_paths = trust_gated_paths
        self._accepted_paths: set[str] = set()
        self._nodes: dict[str, _FileNode] = {}
        self._parent_modes: dict[str, int] = {}  # A symbolic link here would redirect the restore.
        for path in policy.protected_paths:
            if should_skip_existing and os.path.exists(path) and not os.path.islink(path):
                continue
            self._record_path(path)
            while (path := os.path.dirname(path)) not in self._parent_modes:
                if path == os.sep or policy.get_access(path) != "write":
                    break
                self._parent_modes[path] = _get_mode(path)

    def restore_files(self, *, allow_safe_changes: bool) -> ProtectedFileChanges:
        """Revert changed paths and quarantine their new content.

        With `allow_safe_changes`, changes that cannot execute code are accepted: a background job
        can run for hours, and the user's changes are indistinguishable from the job's.
        """
        changes = ProtectedFileChanges()
        for path, old_mode in sorted(self._parent_modes.items()):
            current_mode = _get_mode(path)
            if (
                current_mode
                and not stat.S_ISDIR(current_mode)
                and stat.S_IFMT(current_mode) != stat.S_IFMT(old_mode)
            ):
                if not _is_default_submodule_link(path):
                    self._quarantine_path(path)
                    changes.reverted_paths.append(path)
            elif (
                stat.S_ISDIR(current_mode)
                and current_mode != old_mode
                and current_mode & 0o700 != 0o700
            ):
                os.chmod(path, stat.S_IMODE(current_mode) | 0o700)
        for path, node in sorted(self._nodes.items()):
            for changed_path, old_node in self._find_differences(path, node):
                if allow_safe_changes and self._accept_change(changed_path, old_node):
                    changes.accepted_paths.append(changed_path)
                else:
                    self._revert_path(changed_path, old_node)
                    changes.reverted_paths.append(changed_path)
        return changes

    def _record_path(self, path: str) -> None:
        with suppress(PermissionError):
            self._nodes[path] = node = _read_node(path)
            if stat.S_ISDIR(node.mode):
                for child in _list_entries(path):
                    self._record_path(child)

    def _find_differences(self, path: str, node: _FileNode) -> list[tuple[str, _FileNode]]:
        """Return (`path`, `node`) if `path` changed, else (child, empty node) per new child."""
        if path in self._accepted_paths:
            return []
        if not _matches_node(path, node):
            return [] if not node.mode and _is_default_git_file(path) else [(path, node)]
        children = _list_entries(path) if _is_directory(node) else []
        return [
            (path, _FileNode())
            for path in children
            if path not in self._nodes and path not in self._accepted_paths
        ]

    def _accept_change(self, path: str, old_node: _FileNode) -> bool:
        if not old_node.mode and any(is_within(path, root) for root in self._trust_gated_paths):
            self._accepted_paths.add(path)
            return True
        if path.endswith("/.git/config") and _has_only_added_remotes(
            old_node, new_node := _read_node(path)
        ):
            self._nodes[path] = new_node
            return True
        return False

    def _revert_path(self, path: str, old_node: _FileNode) -> None:
        if _get_mode(path):
            self._quarantine_path(path)
        if old_node.ctime:
            self._nodes[path] = _FileNode()
        else:
            _create_node(path, old_node)

    def _quarantine_path(self, path: str) -> None:
        import shutil

        name = f"{os.path.basename(path)}-{os.urandom(4).hex()}"
        if stat.S_ISDIR(_get_mode(path)):
            os.chmod(path, 0o700)
        try:
            shutil.move(
                path, os.path.join(create_private_directory(self._quarantine_directory), name)
            )
        except OSError:  # Moving across file systems failed; renaming also deactivates it.
            os.rename(path, os.path.join(os.path.dirname(path), name))


def _is_directory(node: _FileNode) -> bool:
    return stat.S_ISDIR(node.mode)


def _list_entries(directory: str) -> list[str]:
    """Return the paths in `directory`, except git's sample hooks, which are never executed."""
    return [
        os.path.join(directory, name)
        for name in os.listdir(directory)
        if not name.endswith(".sample")
    ]


def _get_mode(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except OSError:
        return 0


def _read_node(path: str) -> _FileNode:
    mode = _get_mode(path)
    if stat.S_ISREG(mode):
        with open_regular_file(path) as file:
            status = os.fstat(file.fileno())
            if status.st_size > _MAX_COPY_BYTES:
                return _FileNode(mode, ctime=status.st_ctime_ns)
            return _FileNode(mode, file.readall())
    return _FileNode(mode, os.readlink(os.fsencode(path)) if stat.S_ISLNK(mode) else b"")


def _matches_node(path: str, node: _FileNode) -> bool:
    if _get_mode(path) != node.mode:
        return False
    if not node.mode or _is_directory(node):
        return True
    return _read_node(path) == node


def _create_node(path: str, node: _FileNode) -> None:
    if not node.mode:
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if _is_directory(node):
        os.mkdir(path)
        os.chmod(path, stat.S_IMODE(node.mode))
    elif stat.S_ISLNK(node.mode):
        os.symlink(node.content, os.fsencode(path))
    elif stat.S_ISREG(node.mode):
        write_atomically(path, node.content, mode=stat.S_IMODE(node.mode))


def _has_only_added_remotes(old_node: _FileNode, new_node: _FileNode) -> bool:
    """Return whether `new_node` only adds remotes and upstream branches to config `old_node`."""
    added_content = new_node.content.removeprefix(old_node.content)
    return (
        new_node.mode == old_node.mode
        and old_node.content.endswith(b"\n")
        and added_content != new_node.content
        and bool(re.fullmatch(_NEW_SECTIONS, added_content))
        and not any(header in old_node.content for header in re.findall(rb"\[.*\]", added_content))
    )


def _is_default_git_file(path: str) -> bool:
    """Return whether `path` is a hooks directory or config file as `git init` creates it."""
    return path.endswith(("/.git/hooks", "/.git/config")) and _is_non_executing(path)


def _is_non_executing(path: str, line_pattern: bytes = _PLAIN_CONFIG_LINE) -> bool:
    with suppress(OSError):
        status = os.lstat(path)
        if path.endswith("/hooks") and stat.S_ISDIR(status.st_mode):
            return not _list_entries(path)
        if path.endswith("/config") and stat.S_ISREG(status.st_mode) and status.st_size < 8192:
            lines = _read_node(path).content.split(b"\n")
            return all(re.fullmatch(line_pattern, line.strip()) for line in lines)
    return False


def _is_default_submodule_link(path: str) -> bool:
    """Return whether `path` is a `.git` file as `git submodule update` creates it."""
    work_tree, name = os.path.split(path)
    if name != ".git" or "/.git/modules/" not in (directory := find_git_directory(work_tree) or ""):
        return False
    settings_paths = (os.path.join(directory, setting) for setting in GIT_SETTINGS)
    return all(
        not _get_mode(path) or _is_non_executing(path, _SUBMODULE_CONFIG_LINE)
        for path in settings_paths
    )
