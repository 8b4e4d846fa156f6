"""Distinguishing files that a turn created from files moved in from unsaved locations."""

import os
import sys

from segue.checkpoints.file_state import (
    ABSENT,
    SECOND,
    FileState,
    SnapshotEntry,
    create_unknown_state,
    round_up_timestamp,
)
from segue.checkpoints.snapshot import WorkspaceSnapshot, iter_ancestors

_MOVED_STATE = create_unknown_state("moved here from a place that is not covered")
_PREDATES_TURN_STATE = create_unknown_state("dated before the turn, so perhaps moved here")

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800


class MoveDetector:
    """Detects files whose only copy was moved in between `old_snapshot` and `new_snapshot`.

    `initial_states` maps each path changed before `old_snapshot` to its state at turn start.
    """

    def __init__(
        self,
        old_snapshot: WorkspaceSnapshot,
        new_snapshot: WorkspaceSnapshot,
        initial_states: dict[str, FileState],
        turn_start_time: int,
    ) -> None:
        self._old_snapshot, self._new_snapshot, self._turn_start_time = (
            old_snapshot,
            new_snapshot,
            turn_start_time,
        )
        self._saved_digests = {state.digest for state in initial_states.values()}
        self._saved_inodes: set[int] = set()
        self._unsaved_digests: set[bytes] = set()
        # A rename keeps the inode and the mtime; a new file that reuses the inode has a new mtime.
        self._unsaved_signatures: set[tuple[int, float]] = set()
        for path, entry in old_snapshot.entries.items():
            if path not in initial_states:
                self._saved_digests.add(entry.state.digest)
            if initial_states.get(path, entry.state).reason:
                self._unsaved_digests.add(entry.state.digest)
                if entry.signature:
                    self._unsaved_signatures.add(entry.signature[:2])
            elif entry.signature:
                self._saved_inodes.add(entry.signature[0])

    def get_initial_state(self, path: str) -> FileState:
        """Return the state to restore at `path`, or an unknown state if undo would lose data."""
        old_entry, new_entry = (
            self._old_snapshot.get_entry(path),
            self._new_snapshot.get_entry(path),
        )
        if old_entry.state.reason:
            return old_entry.state
        if self._is_moved_from_unsaved_path(path):
            return _MOVED_STATE
        if not new_entry.state.digest or new_entry.state.digest in self._saved_digests:
            return old_entry.state
        return self._infer_state_from_content(path, old_entry, new_entry)

    def _is_moved_from_unsaved_path(self, path: str) -> bool:
        for ancestor in iter_ancestors(path):
            if self._old_snapshot.get_entry(ancestor).state != ABSENT:
                break
            if (signature := self._new_snapshot.get_entry(ancestor).signature) and signature[
                :2
            ] in self._unsaved_signatures:
                return True
        return False

    def _infer_state_from_content(
        self, path: str, old_entry: SnapshotEntry, new_entry: SnapshotEntry
    ) -> FileState:
        if new_entry.state.digest in self._unsaved_digests:
            return _MOVED_STATE
        try:
            stat_result = os.lstat(path)
        except OSError:
            return old_entry.state
        is_new_name = old_entry.state == ABSENT
        if (is_new_name or old_entry.signature) and self._is_before_turn(
            _get_birth_time(path, stat_result)
        ):
            return old_entry.state if stat_result.st_ino in self._saved_inodes else _MOVED_STATE
        # A move across file systems creates a new inode and preserves only the mtime.
        return (
            _PREDATES_TURN_STATE
            if is_new_name and self._is_before_turn(stat_result.st_mtime_ns)
            else old_entry.state
        )

    def _is_before_turn(self, timestamp: int | None) -> bool:
        return timestamp is not None and round_up_timestamp(timestamp) < self._turn_start_time


def _get_birth_time(path: str, stat_result: os.stat_result) -> int | None:
    """Return the birth time of `path` in nanoseconds, or None if the file system has none.

    On Linux, `os.stat` omits the birth time, so this function calls `statx`.
    """
    if sys.platform != "linux":
        return round(stat_result.st_birthtime * SECOND)
    import ctypes

    buffer = (ctypes.c_int64 * 32)()  # `struct statx`: mask at byte 0, btime at byte 80.
    if statx := getattr(ctypes.CDLL(None), "statx", None):
        statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, buffer)
    return int(buffer[10] * SECOND + buffer[11]) if buffer[0] & _STATX_BTIME else None
