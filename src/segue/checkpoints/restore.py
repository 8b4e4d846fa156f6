"""Restoration of paths to a recorded state.

A path is modified only if it exactly matches its recorded state, so every replacement is
reversible and an interrupted run can be repeated.
"""

import os
from collections.abc import Callable, Iterable

from segue.checkpoints.changes import FileChange
from segue.checkpoints.file_state import (
    ABSENT,
    UNREADABLE,
    FileState,
    is_real_directory,
    read_entry,
)
from segue.host.files import write_atomically

_CHANGED_SINCE = "changed since"


class FileRestorer:
    """Restores each changed path from `change.after` to `change.before`."""

    def __init__(
        self,
        changes: list[FileChange],
        read_content: Callable[[bytes], bytes | None],
        *,
        is_resumed: bool,
    ) -> None:
        self._read_content = read_content
        self._is_resumed = is_resumed
        # Sorted by path, so that a directory precedes its entries.
        self._pending_changes = {
            change.path: change for change in sorted(changes, key=lambda change: change.raw_path)
        }
        self.skip_reasons: dict[str, str] = {}  # Maps each path to the reason.
        self.is_incomplete = False  # True after an error that the user can fix before a retry.
        self._has_missing_content = False
        for change in reversed(list(self._pending_changes.values())):
            self._skip_change(change, self._get_skip_reason(change))
        for change in list(self._pending_changes.values()):
            if change.before != ABSENT and not self._will_be_directory(
                os.path.dirname(change.path)
            ):
                self._skip_change(change, "its parent directory is missing")

    @property
    def problem(self) -> str:
        if self.is_incomplete:
            return "Restore is incomplete. Fix the reported errors and rerun the command."
        return "Some checkpoint content is missing." if self._has_missing_content else ""

    def _record_failure(self, cause: str) -> str:
        """Mark the restore as incomplete, and return the skip reason for `cause`."""
        self.is_incomplete = True
        return f"failed: {cause}"

    def _record_missing_content(self) -> str:
        """Record that stored content is unavailable, and return the skip reason."""
        self._has_missing_content = True
        return "its checkpoint is missing or damaged"

    def _skip_change(self, change: FileChange, reason: str) -> None:
        if reason:
            self.skip_reasons[change.path] = reason
            del self._pending_changes[change.path]

    def _get_skip_reason(self, change: FileChange) -> str:
        current_state = read_entry(change.path).state
        if current_state == UNREADABLE:
            return self._record_failure(current_state.reason)
        if not self._is_expected_state(change, current_state):
            return _CHANGED_SINCE
        if change.before.digest and self._read_content(change.before.digest) is None:
            return self._record_missing_content()
        if current_state.kind == "folder" != change.before.kind and not self._will_be_empty(
            change.path
        ):
            return "not empty"
        return ""

    def _is_expected_state(self, change: FileChange, current_state: FileState) -> bool:
        if current_state in (change.after, change.before):
            return True
        if not self._is_resumed:
            return False
        # An interrupted `run` can leave the path absent, or either content with another mode.
        intermediate_states = (ABSENT, change.after, change.before)
        return any(
            (current_state.kind, current_state.digest) == (state.kind, state.digest)
            for state in intermediate_states
        )

    def _will_be_empty(self, directory: str) -> bool:
        try:
            child_changes = [
                self._pending_changes.get(os.path.join(directory, name))
                for name in os.listdir(directory)
            ]
        except OSError:
            return False
        return all(change and change.before == ABSENT for change in child_changes)

    def _will_be_directory(self, path: str) -> bool:
        change = self._pending_changes.get(path)
        return change.before.kind == "folder" if change else is_real_directory(path)

    def run(self) -> None:
        changes = list(self._pending_changes.values())
        directory_changes = [
            change for change in changes if "folder" in (change.before.kind, change.after.kind)
        ]
        self._apply_step(self._make_directory_writable, directory_changes)
        self._apply_step(self._remove_conflicting_entry, reversed(changes))
        self._apply_step(self._restore_entry, changes)
        self._apply_step(self._restore_directory_mode, reversed(directory_changes))

    def _apply_step(
        self, step: Callable[[FileChange, FileState], str], changes: Iterable[FileChange]
    ) -> None:
        for change in changes:
            if change.path in self.skip_reasons:
                continue
            try:
                self._skip_change(change, step(change, read_entry(change.path).state))
            except OSError as error:
                self._skip_change(change, self._record_failure(error.strerror or str(error)))

    def _make_directory_writable(self, change: FileChange, current_state: FileState) -> str:
        if current_state.kind == "folder" and current_state.mode & 0o700 != 0o700:
            os.chmod(change.path, current_state.mode | 0o700)
        return ""

    def _remove_conflicting_entry(self, change: FileChange, current_state: FileState) -> str:
        """Remove the entry at `change.path` if it cannot be restored in place."""
        if (
            current_state in (ABSENT, change.before)
            or current_state.kind == change.before.kind == "folder"
        ):
            return ""
        if current_state.kind == "folder" == change.after.kind:
            os.rmdir(change.path)
        elif not self._is_expected_state(change, current_state):
            return _CHANGED_SINCE
        elif not current_state.kind == change.before.kind == "file" or _is_newly_linked(change):
            os.unlink(change.path)
        return ""

    def _restore_entry(self, change: FileChange, current_state: FileState) -> str:
        path, target_state = change.path, change.before
        if (
            target_state in (ABSENT, current_state)
            or current_state.kind == target_state.kind == "folder"
        ):
            return ""
        is_replaceable = current_state == ABSENT or self._is_expected_state(change, current_state)
        if not is_replaceable or not is_real_directory(os.path.dirname(path)):
            return _CHANGED_SINCE
        if target_state.kind == "folder":
            os.mkdir(path, 0o700)
        elif (content := self._read_content(target_state.digest)) is None:
            return self._record_missing_content()
        elif target_state.kind == "link":
            os.symlink(content, path)
        else:
            _write_file(path, content, target_state.mode, is_existing_file=current_state != ABSENT)
        return ""

    def _restore_directory_mode(self, change: FileChange, current_state: FileState) -> str:
        if current_state.kind == change.before.kind == "folder" and current_state != change.before:
            os.chmod(change.path, change.before.mode)
        return ""


def _write_file(path: str, content: bytes, mode: int, *, is_existing_file: bool) -> None:
    if is_existing_file:  # Set the mode first, so that private content never has wider permissions.
        os.chmod(path, mode | 0o600)
    write_atomically(path, content, mode=mode)
    os.chmod(path, mode)


def _is_newly_linked(change: FileChange) -> bool:
    """Return whether `change.path` gained hard links, which an in-place write would also modify."""
    stat_result = os.lstat(change.path)
    return stat_result.st_nlink > 1 and stat_result.st_ino != change.shared_inode
