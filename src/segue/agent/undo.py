"""Undo, redo and diff for a session. Undo and redo are recorded in the session log."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Awaitable

from segue.agent.project import ProjectContext
from segue.checkpoints import CheckpointHistory, RestoreReport
from segue.checkpoints.database import get_database_path
from segue.checkpoints.history import NoTurnError, RestoreOperation, find_next_session
from segue.core.entries import ContextEntry, MessageEntry
from segue.core.errors import StoreError
from segue.core.messages import ToolResult
from segue.host.paths import get_segue_home
from segue.store.sessions import SessionInfo, SessionLog, SessionStore

_MAX_REPORTED_FILES, _MAX_REPORT_LINE_LENGTH = 40, 200


def open_checkpoint_history(info: SessionInfo) -> CheckpointHistory:
    return CheckpointHistory(get_segue_home(), info.key, info.directory)


def find_session_with_changes(project: ProjectContext, operation: RestoreOperation) -> SessionInfo:
    """Return the session in `project` that has the most recent changes to undo or redo."""
    sessions_by_key = {
        info.key: info for info in project.store.list_recent_sessions(project.project_root)
    }
    if key := find_next_session(get_segue_home(), project.project_root, sessions_by_key, operation):
        return sessions_by_key[key]
    sessions_without_checkpoints = (
        info
        for info in sessions_by_key.values()
        if open_checkpoint_history(info).count_lost_turns()
    )
    return next(sessions_without_checkpoints, None) or project.find_session(None)


async def undo_turn(session: SessionLog, *, dry_run: bool = False) -> RestoreReport:
    return await _record_file_changes(
        session, open_checkpoint_history(session.info).undo_turn(dry_run)
    )


async def redo_turn(session: SessionLog) -> RestoreReport:
    return await _record_file_changes(session, open_checkpoint_history(session.info).redo_turn())


async def get_session_diff(store: SessionStore, info: SessionInfo) -> str:
    patch = await open_checkpoint_history(info).get_diff()
    if warning := _describe_missing_checkpoints(store, info):
        if not patch:
            raise StoreError(warning)
        return f"{warning}\n{patch}"
    return patch


async def delete_session_files(info: SessionInfo) -> None:
    """Delete the checkpoints, state directory and scratch directory of the session `info`."""
    await open_checkpoint_history(info).delete_checkpoints()
    for subdirectory in ("state", "scratch"):
        with contextlib.suppress(FileNotFoundError):
            await asyncio.to_thread(
                shutil.rmtree, os.path.join(get_segue_home(), subdirectory, info.key)
            )


async def _record_file_changes(
    session: SessionLog, operation: Awaitable[RestoreReport]
) -> RestoreReport:
    try:
        report = await operation
    except NoTurnError:
        if warning := _describe_missing_checkpoints(session.store, session.info):
            raise StoreError(warning) from None
        raise
    if not report.is_dry_run:
        lines = [f"The user ran {report.verb}, which changed files on disk."]
        lines += (
            line[:_MAX_REPORT_LINE_LENGTH] for line in report.format_lines(_MAX_REPORTED_FILES)
        )
        session.append(ContextEntry(report.verb, "\n".join(lines)))
    return report


def _describe_missing_checkpoints(store: SessionStore, info: SessionInfo) -> str | None:
    """Return a warning if the session `info` changed files but has no checkpoints, else None."""
    missing_turn_count = open_checkpoint_history(info).count_lost_turns()
    if not (
        _has_logged_file_changes(store, info) if missing_turn_count is None else missing_turn_count
    ):
        return None
    return (
        f"Session '{info.name}' changed files, but its checkpoints are missing from"
        f" {get_database_path(get_segue_home())}, so those changes cannot be shown or undone."
        " If that file was moved, restore it. A fork or an import starts with no checkpoints."
    )


def _has_logged_file_changes(store: SessionStore, info: SessionInfo) -> bool:
    # Imported here because undo and diff otherwise need no tools.
    from segue.tools.registry import BUILTIN_TOOLS

    editing_tool_names = {tool.name for tool in BUILTIN_TOOLS if tool.edits_files}
    parts = (
        part for e in store.read_entries(info) if isinstance(e, MessageEntry) for part in e.parts
    )
    return any(
        isinstance(p, ToolResult) and p.name in editing_tool_names and not p.is_error for p in parts
    )
