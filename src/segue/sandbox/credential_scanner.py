"""A background scan for a project's credential files, so that large trees do not delay commands."""

import asyncio
import hashlib
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from segue.host.files import open_regular_file
from segue.host.git import objects
from segue.host.git.repository import find_work_tree
from segue.host.paths import find_project_root, is_within
from segue.host.protected_paths import CREDENTIAL_NAMES, NPMRC, is_credential_file

# Installed packages contain certificates and test keys that they need and that are not secret.
_SKIPPED_DIRECTORIES = {".git", "node_modules", "site-packages", "__pycache__"}

_SCAN_WAIT_SECONDS = 0.05
_MIN_RESCAN_SECONDS = 1.0


class CredentialScanner:
    """Scans breadth-first on a worker thread, and rescans when the result may be stale."""

    def __init__(self, workspace_directory: str, excluded_paths: list[str]) -> None:
        """`excluded_paths` are hidden entirely by the sandbox, and are therefore not scanned."""
        self.root = _find_scan_root(workspace_directory)
        self._start_directories = list(dict.fromkeys((workspace_directory, self.root)))
        self._excluded_paths = {workspace_directory, *excluded_paths}
        self._inodes_by_path: dict[
            str, int
        ] = {}  # The worker replaces this dict, never mutates it.
        self._committed_paths: set[str] = set()
        self._scan_future: asyncio.Future[None] | None = None
        self._start_ctimes: list[int] = []  # The ctimes of `_start_directories`.
        self._scan_seconds = 0.0
        self._next_scan_time = 0.0
        self._is_closed = False

    async def get_credential_files(self) -> list[str]:
        if self._scan_future and self._find_missing_inodes():
            await asyncio.shield(self._scan_future)
        # A missing file may have been moved, so in that case wait for the scan to complete.
        missing_inodes = self._find_missing_inodes()
        ctimes = [os.stat(directory).st_ctime_ns for directory in self._start_directories]
        is_stale = (
            missing_inodes
            or ctimes != self._start_ctimes
            or time.monotonic() > self._next_scan_time
        )
        if is_stale and (not self._scan_future or self._scan_future.done()):
            self._start_ctimes = ctimes
            self._scan_future = asyncio.get_running_loop().run_in_executor(
                None, self._update_results, missing_inodes
            )
            # For a tree known to be large, wait only long enough to scan its top levels.
            timeout = _SCAN_WAIT_SECONDS / (10 if self._scan_seconds > _SCAN_WAIT_SECONDS else 1)
            await asyncio.wait([self._scan_future], timeout=None if missing_inodes else timeout)
        return sorted(self._inodes_by_path)

    def close(self) -> None:
        self._is_closed = True

    def _find_missing_inodes(self) -> set[int]:
        return {
            inode for path, inode in self._inodes_by_path.items() if not find_path_to_hide(path)
        }

    def _update_results(self, missing_inodes: set[int]) -> None:
        start_time = time.monotonic()
        inodes_by_path = {
            path: inode for path, inode in self._inodes_by_path.items() if find_path_to_hide(path)
        }
        for entry in self._walk_tree(missing_inodes):
            inodes_by_path[path := os.path.realpath(entry.path)] = entry.inode()
            if path not in self._committed_paths and path not in self._inodes_by_path:
                self._inodes_by_path = self._inodes_by_path | {path: entry.inode()}
        self._committed_paths = (
            _filter_committed_paths(self.root, set(inodes_by_path)) if inodes_by_path else set()
        )
        self._inodes_by_path = {
            path: inode
            for path, inode in inodes_by_path.items()
            if path not in self._committed_paths
        }
        self._scan_seconds = time.monotonic() - start_time
        self._next_scan_time = time.monotonic() + max(_MIN_RESCAN_SECONDS, 20 * self._scan_seconds)

    def _walk_tree(self, missing_inodes: set[int]) -> Iterator[os.DirEntry[str]]:
        """Yield credential files, entering skipped directories only to find `missing_inodes`."""
        pending_directories = deque((directory, False) for directory in self._start_directories)
        while pending_directories and not self._is_closed:
            directory, is_skipped = pending_directories.popleft()
            with suppress(OSError), os.scandir(directory) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        should_skip = is_skipped or entry.name in _SKIPPED_DIRECTORIES
                        if entry.path not in self._excluded_paths and (
                            missing_inodes or not should_skip
                        ):
                            pending_directories.append((entry.path, should_skip))
                    elif not is_credential_file(entry.path) or not os.path.isfile(entry):
                        continue
                    elif not is_skipped or entry.inode() in missing_inodes:
                        yield entry


def find_path_to_hide(path: str) -> str | None:
    """Return the path to hide in order to hide `path`, or None if `path` does not exist.

    If an ancestor is inaccessible, the result is that ancestor, since a command could chmod it.
    """
    try:
        os.lstat(path)
    except PermissionError:
        return find_path_to_hide(os.path.dirname(path))
    except OSError:
        return None
    return path


def _find_scan_root(workspace_directory: str) -> str:
    """Return the git work tree that contains `workspace_directory`, else its project root.

    `git diff` exposes the whole work tree. One that contains the home directory is not used.
    """
    work_tree, home = find_work_tree(workspace_directory), os.path.realpath(os.path.expanduser("~"))
    return (
        work_tree
        if work_tree and not is_within(home, work_tree)
        else find_project_root(workspace_directory)
    )


def _filter_committed_paths(root: str, paths: set[str]) -> set[str]:
    """Return the subset of `paths` whose content is in the git index of `root`.

    git can print them regardless, and would report them as modified if they were hidden.
    """
    globs = (f":(glob,icase)**/{glob}" for glob in (*CREDENTIAL_NAMES, NPMRC))
    committed_paths = set()
    for row in objects.list_files(root, "--stage", "--", *globs):
        details, _, name = row.partition("\t")
        if (path := os.path.join(root, name)) in paths and _has_object_id(path, details.split()[1]):
            committed_paths.add(path)
    return committed_paths


def _has_object_id(path: str, object_id: str) -> bool:
    with suppress(OSError), open_regular_file(path) as file:
        content = file.read(2**24)
        hash_function = hashlib.sha1 if len(object_id) == 40 else hashlib.sha256
        return hash_function(b"blob %d\0%b" % (len(content), content)).hexdigest() == object_id
    return False
