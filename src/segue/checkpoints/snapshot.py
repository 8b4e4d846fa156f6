"""Snapshots of the state of every path in a workspace."""

import os
import re
import stat
import time
from collections.abc import Callable, Iterator

import msgspec

from segue.checkpoints.file_state import (
    ABSENT,
    MIB,
    UNREADABLE,
    ContentWriter,
    SnapshotEntry,
    create_entry,
    create_unknown_state,
    get_signature,
    is_real_directory,
    read_file_clock,
    read_signature,
    read_state,
)
from segue.core.errors import SegueError
from segue.core.text import replace_surrogates
from segue.host.git import objects
from segue.host.git.repository import find_work_tree
from segue.host.paths import is_within

MAX_ENTRIES = 50_000
MAX_SNAPSHOT_BYTES = 512 * MIB
SCAN_TIMEOUT_SECONDS = 20
MAX_SNAPSHOT_FILE_BYTES = 10 * MIB

# The contents of these directories are not tracked, so their signatures are not compared.
IGNORED_DIRECTORY = create_unknown_state("an ignored folder")
_GIT_DATA = create_unknown_state("git's own data")


class SnapshotLimitError(SegueError):
    """The workspace exceeds the snapshot limit that the message names."""

    @property
    def coverage_gap(self) -> str:
        return f"what commands did while the workspace was too big ({self})"


class WorkspaceSnapshot:
    """The entries of every covered directory.

    Ignored entries are included, so that a path without an entry is known to be absent.
    """

    def __init__(self, entries: dict[str, SnapshotEntry], timestamp: int) -> None:
        self.entries = entries
        self.timestamp = timestamp  # File clock time at the start of the scan.

    def get_entry(self, path: str) -> SnapshotEntry:
        if entry := self.entries.get(path):
            return entry
        while path != os.sep:
            path = os.path.dirname(path)
            if ancestor := self.entries.get(path):
                return SnapshotEntry(ancestor.state if ancestor.state.kind == "unknown" else ABSENT)
        return SnapshotEntry(create_unknown_state("outside the workspace"))

    def is_current(self) -> bool:
        return all(
            (entry.is_stable and entry.signature == read_signature(path))
            or entry.state in (IGNORED_DIRECTORY, _GIT_DATA)
            for path, entry in self.entries.items()
        )

    def encode(self) -> bytes:
        paths = os.fsencode("\0".join(self.entries))
        return msgspec.msgpack.encode((paths, list(self.entries.values())))

    @classmethod
    def decode(cls, data: bytes, timestamp: int) -> "WorkspaceSnapshot":
        paths, entries = msgspec.msgpack.decode(data, type=tuple[bytes, list[SnapshotEntry]])
        return cls(dict(zip(os.fsdecode(paths).split("\0"), entries, strict=True)), timestamp)


def iter_ancestors(path: str) -> Iterator[str]:
    while path != os.sep:
        yield path
        path = os.path.dirname(path)


def list_tracked_ignored_paths(directory: str) -> set[str]:
    """Return the paths in `directory` that git tracks although they match an ignore rule.

    If git fails, the result is empty and the undo report lists such paths as ignored.
    """
    options = ("--cached", "--ignored", "--exclude-per-directory=.gitignore")
    names = objects.list_files(directory, *options) if find_work_tree(directory) else []
    return {os.path.normpath(f"{directory}/{name}") for name in names}


class WorkspaceScanner:
    """Takes one snapshot. `check_cancellation` is called per entry and can raise to abort."""

    def __init__(
        self,
        directory: str,
        project_root: str,
        home_directory: str,
        check_cancellation: Callable[[], None],
    ) -> None:
        self._directory = directory
        self._project_root = project_root
        self._home_directory = home_directory
        self._check_cancellation = check_cancellation
        self._deadline = time.monotonic() + SCAN_TIMEOUT_SECONDS
        self._start_time = read_file_clock()
        self._entries: dict[str, SnapshotEntry] = {}
        self._directories: set[str] = set()
        self._listings: dict[str, list[str]] = {}
        self._entry_count = 0

    def take_snapshot(
        self,
        previous_snapshot: WorkspaceSnapshot | None,
        tracked_paths: set[str],
        store_content: ContentWriter,
    ) -> WorkspaceSnapshot:
        """Scan the workspace, reusing the unchanged entries of `previous_snapshot`.

        `tracked_paths` are covered even if they are ignored.
        """
        snapshot, included_paths = (
            WorkspaceSnapshot(self._entries, self._start_time),
            self._list_unignored_paths() | tracked_paths,
        )
        stats_by_path = dict(self._walk_tree(self._directory, included_paths))
        for path in sorted(tracked_paths - stats_by_path.keys()):
            if snapshot.get_entry(path).state == IGNORED_DIRECTORY and is_real_directory(
                os.path.dirname(path)
            ):
                self._entry_count += 1
                stats_by_path.update(self._walk_tree(path, included_paths))
        sizes = (stat_result.st_size for stat_result in stats_by_path.values())
        if sum(size for size in sizes if size <= MAX_SNAPSHOT_FILE_BYTES) > MAX_SNAPSHOT_BYTES:
            raise SnapshotLimitError(f"the workspace contains over {MAX_SNAPSHOT_BYTES // MIB} MiB")
        cached_entries = previous_snapshot.entries if previous_snapshot else {}
        for path, stat_result in stats_by_path.items():
            entry = cached_entries.get(path)
            if not (
                entry
                and entry.is_stable
                and entry.state.digest
                and entry.signature == get_signature(stat_result)
            ):
                self._check_limits()
                state = read_state(path, stat_result, store_content, MAX_SNAPSHOT_FILE_BYTES)
                entry = create_entry(state, stat_result, self._start_time)
            self._entries[path] = entry
        return snapshot

    def _check_limits(self) -> None:
        self._check_cancellation()
        if self._entry_count > MAX_ENTRIES:
            raise SnapshotLimitError(
                f"the workspace contains over {MAX_ENTRIES:,} files and directories"
            )
        if time.monotonic() > self._deadline:
            raise SnapshotLimitError(
                f"the workspace scan timed out after {SCAN_TIMEOUT_SECONDS} seconds"
            )

    def _list_unignored_paths(self) -> set[str]:
        from pathlib import Path

        import rignore

        exclusion_globs = ["!.git"]
        if is_within(self._home_directory, self._directory):
            relative_home = replace_surrogates(
                os.path.relpath(self._home_directory, self._directory)
            )
            exclusion_globs.append("!/" + re.sub(r"[^\w/]", r"\\\g<0>", relative_home))
        self._register_directory(self._project_root)
        self._register_directory(self._directory)
        is_in_repository = os.path.exists(os.path.join(self._project_root, ".git"))
        walker = rignore.walk(
            Path(self._directory),
            ignore_hidden=False,
            read_ignore_files=False,
            read_global_git_ignore=False,
            read_git_exclude=False,
            read_parents_ignores=is_in_repository,
            require_git=is_in_repository,
            overrides=exclusion_globs,
        )
        paths: set[str] = set()
        while True:
            try:
                paths.add(path := str(next(walker)))
                if path in self._directories:
                    self._list_children(path)
            except StopIteration:
                return paths
            except (OSError, ValueError):
                continue  # `_walk_tree` handles unreadable directories and non-UTF-8 names.

    def _walk_tree(
        self, root: str, included_paths: set[str]
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each covered path under `root` with its stat result; record others as unknown."""
        pending_paths = [root]
        while pending_paths:
            self._check_limits()
            path = pending_paths.pop()
            try:
                stat_result = os.lstat(path)
            except FileNotFoundError:
                self._entries[path] = SnapshotEntry(ABSENT, is_stable=True)
                continue
            except OSError:
                self._entries[path] = SnapshotEntry(UNREADABLE, is_stable=True)
                continue
            is_directory = stat.S_ISDIR(stat_result.st_mode)
            if path not in included_paths and replace_surrogates(path) == path:
                state = IGNORED_DIRECTORY if is_directory else create_unknown_state("ignored")
                state = _GIT_DATA if os.path.basename(path) == ".git" else state
                self._entries[path] = create_entry(state, stat_result, self._start_time)
                continue
            try:
                pending_paths += self._list_children(path) if is_directory else []
            except OSError:
                self._entries[path] = create_entry(UNREADABLE, stat_result, self._start_time)
                continue
            yield path, stat_result

    def _list_children(self, directory: str) -> list[str]:
        if directory not in self._listings:
            paths = []
            with os.scandir(directory) as listing:
                for directory_entry in listing:
                    self._entry_count += 1
                    self._check_limits()
                    if directory_entry.is_dir(follow_symlinks=False):
                        self._register_directory(directory_entry.path)
                    if directory_entry.path != self._home_directory:
                        paths.append(directory_entry.path)
            self._listings[directory] = paths
        return self._listings[directory]

    def _register_directory(self, directory: str) -> None:
        """Record `directory` and reject a `.gitignore` in it that is a pipe or a device.

        This must run before the `rignore` walker, which would block on reading such a file.
        """
        self._directories.add(directory)
        ignore_file = os.path.join(directory, ".gitignore")
        if os.path.exists(ignore_file) and not (
            os.path.isfile(ignore_file) or os.path.isdir(ignore_file)
        ):
            raise SegueError(f"{ignore_file} is not a regular file")
