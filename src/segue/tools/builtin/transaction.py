"""Commits approved file changes atomically, serialized across processes. Imported lazily."""

import asyncio
import os
import stat
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress

from segue.core.actions import FileWrite, WriteLog
from segue.core.errors import ToolError
from segue.host.files import get_sibling_path, write_if_unchanged
from segue.host.locks import try_lock_all
from segue.tools.builtin.file_changes import FileChange, read_snapshot
from segue.tools.context import ToolContext
from segue.tools.file_versions import FileVersionTracker, compute_version

LOCK_TIMEOUT_SECONDS = 20.0
_RETRY_DELAY_SECONDS = 0.003

ChangePlanner = Callable[[], list[FileChange]]


async def commit_changes(
    context: ToolContext, approved_changes: list[FileChange], replan_changes: ChangePlanner
) -> list[FileChange]:
    """Write `approved_changes` and return the changes written.

    If a file changed after approval, an equivalent result of `replan_changes` is written instead.
    """
    write_log = context.write_log
    write_log.writes.update(dict.fromkeys(change.path for change in approved_changes))
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            return _try_commit_changes(context, write_log, approved_changes, replan_changes)
        except BlockingIOError as error:
            if time.monotonic() >= deadline:
                name = context.workspace.format_path(error.filename)
                raise ToolError(
                    f"Another process locked or modified {name} until the"
                    f" {LOCK_TIMEOUT_SECONDS:g} s timeout. Nothing was changed. Repeat the call."
                ) from None
        await asyncio.sleep(_RETRY_DELAY_SECONDS)


def _try_commit_changes(
    context: ToolContext,
    write_log: WriteLog,
    approved_changes: list[FileChange],
    replan_changes: ChangePlanner,
) -> list[FileChange]:
    """Make one attempt to write `approved_changes`. Raises `BlockingIOError` to request a retry.

    The function is synchronous, so that a cancellation cannot interrupt it.
    """
    if not os.path.isdir(context.workspace.directory):  # for example, its worktree was removed
        raise ToolError(
            f"The workspace {context.workspace.directory} no longer exists. Tell the user."
        )
    for change in approved_changes:
        if os.path.realpath(directory := os.path.dirname(change.path)) != directory:
            name = context.workspace.format_path(change.path)
            raise ToolError(f"{name} now resolves to a different path. Repeat the call.")
    backup_paths: list[str] = []
    with ExitStack() as lock_stack, ExitStack() as rollback_stack:
        for change in approved_changes:
            _create_directory(os.path.dirname(change.path), rollback_stack)
        lock_stack.enter_context(try_lock_all(_get_lock_paths(approved_changes)))
        changes = _revalidate_changes(context, approved_changes, replan_changes)
        # Deletions come last, so that a crash during a move leaves both files instead of none.
        ordered_changes = sorted(changes, key=lambda change: change.after is None)
        for change in ordered_changes:
            if change.after is not None:
                _write_file(change, change.after, write_log, rollback_stack)
            elif read_snapshot(change.path) != change.before:  # during the preceding writes
                raise BlockingIOError(0, "File was modified before its deletion", change.path)
            elif change is ordered_changes[-1]:
                os.unlink(change.path)
            else:
                os.rename(change.path, backup_path := get_sibling_path(change.path, "bak"))
                rollback_stack.callback(os.rename, backup_path, change.path)
                backup_paths.append(backup_path)
        rollback_stack.pop_all()
        for backup_path in backup_paths:
            os.unlink(backup_path)
        for change in changes:
            if change.after is None:
                # The checkpoint's snapshot has the complete content.
                del write_log.writes[change.path]
            elif change.is_content_known:
                _record_written_version(context.file_versions, change, change.after)
    return changes


def _record_written_version(
    file_versions: FileVersionTracker, change: FileChange, content: bytes
) -> None:
    """Record `content` in `file_versions` as the version of `change.path`.

    An edit shifts offsets, so a partially read file then counts as unread from its start.
    """
    unread_offset = None
    if change.is_partial and change.before and change.before.content:
        is_fully_read = file_versions.get_unread_offset(change.path, change.before.version) is None
        unread_offset = None if is_fully_read else 0
    version = compute_version(os.stat(change.path), content)
    file_versions.record_version(change.path, version, change.encoding, unread_offset)


def _get_lock_paths(changes: list[FileChange]) -> list[str]:
    """Return the parent directories of `changes`, and the files that have several hard links.

    A directory lock survives the rename and needs no lock file. Hard links share only their inode.
    """
    paths = {os.path.dirname(change.path) for change in changes}
    for change in changes:
        with suppress(FileNotFoundError):
            stat_result = os.lstat(change.path)
            if stat.S_ISREG(stat_result.st_mode) and stat_result.st_nlink > 1:
                paths.add(change.path)
    return sorted(paths)


def _create_directory(path: str, rollback_stack: ExitStack) -> None:
    missing_directories = []
    while not os.path.lexists(path):
        missing_directories.append(path)
        path = os.path.dirname(path)
    for directory in reversed(missing_directories):
        with suppress(FileExistsError):
            os.mkdir(directory)
            rollback_stack.callback(_remove_empty_directory, directory)


def _remove_empty_directory(directory: str) -> None:
    with suppress(OSError):
        os.rmdir(directory)


def _revalidate_changes(
    context: ToolContext, approved_changes: list[FileChange], replan_changes: ChangePlanner
) -> list[FileChange]:
    outdated_changes = [
        change for change in approved_changes if read_snapshot(change.path) != change.before
    ]
    if not outdated_changes:
        return approved_changes
    with suppress(ToolError, OSError):
        changes = replan_changes()
        if len(changes) == len(approved_changes) and all(
            map(_is_equivalent_change, approved_changes, changes)
        ):
            return changes
    path_list = ", ".join(context.workspace.format_path(change.path) for change in outdated_changes)
    raise ToolError(
        f"{path_list} changed after the call was planned; nothing was written. Call read_file."
    )


def _is_equivalent_change(approved_change: FileChange, change: FileChange) -> bool:
    if change.path != approved_change.path or (change.before and change.before.is_link):
        return change == approved_change
    if (change.before, change.after) == (approved_change.before, approved_change.after):
        return True
    return change.is_partial and _count_changed_lines(change) == _count_changed_lines(
        approved_change
    )


def _count_changed_lines(change: FileChange) -> Counter[str]:
    """Count the added and removed lines of `change`, which concurrent edits do not affect."""
    return Counter(line for line in change.diff.split("\n")[2:] if line.startswith(("+", "-")))


def _write_file(
    change: FileChange, content: bytes, write_log: WriteLog, rollback_stack: ExitStack
) -> None:
    path, old_content = change.path, change.before.content if change.before else None
    if not write_if_unchanged(path, old_content, content, mode=change.mode):
        raise BlockingIOError(0, "File was modified before the write", path)

    def restore_file() -> None:
        if old_content is None:
            os.unlink(path)
        elif not write_if_unchanged(path, content, old_content):
            raise ToolError(
                f"Rollback of {path} failed: another process modified it after the write."
            )
        write_log.writes[path] = None

    rollback_stack.callback(restore_file)
    write_log.writes[path] = FileWrite(old_content, content, stat.S_IMODE(os.stat(path).st_mode))
