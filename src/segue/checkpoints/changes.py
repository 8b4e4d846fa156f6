"""Comparison of two snapshots and attribution of each change. The only I/O is `lstat`."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from msgspec import Struct, structs

from segue.checkpoints.file_state import (
    ABSENT,
    SECOND,
    FileState,
    SnapshotEntry,
    create_unknown_state,
    read_signature,
    round_up_timestamp,
)
from segue.checkpoints.snapshot import IGNORED_DIRECTORY, WorkspaceSnapshot, iter_ancestors
from segue.host.paths import is_within

ChangeAuthor = Literal[
    "tool",  # A file tool, which declares its paths.
    "command",  # A command, inferred from timestamps.
    "other",  # The user or another session made the last write.
]

UNFINISHED = create_unknown_state("the call did not finish")


class FileChange(Struct, frozen=True, array_like=True):
    raw_path: bytes  # Bytes, because a file name need not be valid UTF-8.
    before: FileState
    after: FileState
    author: ChangeAuthor
    shared_inode: int = 0  # The inode, if the file had other hard links before the change.
    is_partial: bool = False  # True if a foreign change separates this change from earlier ones.

    @property
    def path(self) -> str:
        return os.fsdecode(self.raw_path)

    @property
    def uncovered_reason(self) -> str:
        """The reason why `before` or `after` was not saved, or an empty string."""
        return self.before.reason or self.after.reason

    @property
    def is_reportable(self) -> bool:
        return self.before != self.after or self.is_partial or bool(self.uncovered_reason)


class ActivitySpan(Struct, frozen=True):
    """A time interval in which `session` may have changed paths at or below `scope`."""

    session: str
    scope: str
    start_time: int
    end_time: int | None

    def contains_change(self, path: str, ctime: int) -> bool:
        return (
            self.start_time <= round_up_timestamp(ctime)
            and (self.end_time is None or ctime <= self.end_time)
            and is_within(path, self.scope)
        )


class SnapshotComparison:
    """Finds and attributes the changes from `old_snapshot` to `new_snapshot`.

    `command_spans` are this session's commands since `old_snapshot`; `foreign_spans` belong to
    other sessions.
    """

    def __init__(
        self,
        old_snapshot: WorkspaceSnapshot,
        new_snapshot: WorkspaceSnapshot,
        command_spans: list[ActivitySpan],
        foreign_spans: list[ActivitySpan],
    ) -> None:
        self._old_snapshot = old_snapshot
        self._new_snapshot = new_snapshot
        self._command_spans = command_spans
        self._foreign_spans = foreign_spans
        self._new_paths_by_inode = {
            entry.signature[:2]: path
            for path, entry in new_snapshot.entries.items()
            if entry.signature and path not in old_snapshot.entries
        }

    def iter_changes(self, get_initial_state: Callable[[str], FileState]) -> Iterator[FileChange]:
        for path in self._old_snapshot.entries.keys() | self._new_snapshot.entries.keys():
            old_entry, new_entry = (
                self._old_snapshot.get_entry(path),
                self._new_snapshot.get_entry(path),
            )
            if self._has_changed(path, old_entry, new_entry):
                author = self._infer_author(path)
                yield FileChange(
                    os.fsencode(path),
                    get_initial_state(path),
                    new_entry.state,
                    author,
                    old_entry.shared_inode,
                )

    def _has_changed(self, path: str, old_entry: SnapshotEntry, new_entry: SnapshotEntry) -> bool:
        states = (old_entry.state, new_entry.state)
        if not (old_entry.state.reason or new_entry.state.reason) or ABSENT in states:
            return old_entry.state != new_entry.state
        if IGNORED_DIRECTORY in (old_entry.state, new_entry.state) and all(
            state == IGNORED_DIRECTORY or state.kind == "folder" for state in states
        ):
            return False
        if os.path.basename(path) == ".git":
            return False
        # One state was not saved, possibly only because the ignore rules changed.
        signature = read_signature(path)
        if old_entry.signature or not signature:
            return signature != old_entry.signature
        return self._is_recent(signature[3])

    def _is_recent(self, ctime: int) -> bool:
        return round_up_timestamp(ctime) >= self._old_snapshot.timestamp

    def _infer_author(self, path: str) -> ChangeAuthor:
        # Undoing a change that follows another session's write would also undo that write.
        if any(span.scope == path for span in self._foreign_spans):
            return "other"
        if self._new_snapshot.get_entry(path).state == ABSENT:
            signature = self._old_snapshot.get_entry(path).signature
            renamed_path = self._new_paths_by_inode.get(signature[:2]) if signature else None
            return (
                self._infer_author(renamed_path)
                if renamed_path
                else self._infer_deletion_author(path)
            )
        ctime = self._get_change_time(path)
        is_in_command_span = any(span.contains_change(path, ctime) for span in self._command_spans)
        is_in_foreign_span = any(span.contains_change(path, ctime) for span in self._foreign_spans)
        return "command" if is_in_command_span and not is_in_foreign_span else "other"

    def _infer_deletion_author(self, path: str) -> ChangeAuthor:
        """Attribute the deletion of `path` by its parent's ctime, which any later write updates."""
        if any(is_within(path, span.scope) for span in self._foreign_spans):
            return "other"
        ctime = self._get_change_time(path)
        # Within one second of a command, attribute the deletion to it: a restore loses no data.
        is_recent_command = any(
            self._new_snapshot.timestamp - (span.end_time or 0) < SECOND
            for span in self._command_spans
        )
        is_in_command_span = is_recent_command or any(
            span.contains_change(path, ctime) for span in self._command_spans
        )
        return "command" if is_in_command_span else "other"

    def _get_change_time(self, path: str) -> int:
        """Return the ctime of `path`, or of an ancestor if `path` was deleted or moved with it."""
        start_time = min(span.start_time for span in self._command_spans)
        for ancestor in iter_ancestors(path):
            signature = self._new_snapshot.get_entry(ancestor).signature or read_signature(ancestor)
            if signature and round_up_timestamp(signature[3]) >= start_time:
                return signature[3]
            if (
                signature
                and self._is_recent(signature[3])
                and not self._has_new_directory(ancestor)
            ):
                break  # Modified in place before the commands started.
        return 0

    def _has_new_directory(self, path: str) -> bool:
        directory = os.path.dirname(path)
        old_signature, new_signature = (
            self._old_snapshot.get_entry(directory).signature,
            self._new_snapshot.get_entry(directory).signature,
        )
        return not old_signature or not new_signature or old_signature[0] != new_signature[0]


def merge_consecutive_changes(changes: Iterable[FileChange]) -> list[FileChange]:
    """Return the agent's entries of `changes` in path order, merging consecutive ones.

    Two changes of a path are consecutive if no foreign change lies between them.
    """
    return [
        merged_change
        for path_changes in _merge_changes_by_path(changes).values()
        for merged_change in path_changes
        if merged_change.is_reportable
    ]


def compute_net_changes(changes: Iterable[FileChange]) -> list[FileChange]:
    """Reduce `changes` to one per path: the agent's last merged change, else a foreign change."""
    changes = list(changes)
    net_changes = {change.raw_path: change for change in changes}
    for path, (*earlier_changes, last_change) in _merge_changes_by_path(changes).items():
        net_changes[path] = structs.replace(last_change, is_partial=bool(earlier_changes))
    return [change for _, change in sorted(net_changes.items()) if change.is_reportable]


def _merge_changes_by_path(changes: Iterable[FileChange]) -> dict[bytes, list[FileChange]]:
    changes_by_path: dict[bytes, list[FileChange]] = {}
    for change in sorted(changes, key=lambda change: change.raw_path):
        if change.author == "other":
            continue
        path_changes = changes_by_path.setdefault(change.raw_path, [])
        if path_changes and (last_change := path_changes[-1]).after == change.before:
            author = "command" if last_change.author != change.author else last_change.author
            path_changes[-1] = structs.replace(last_change, after=change.after, author=author)
        else:
            path_changes.append(change)
    return changes_by_path
