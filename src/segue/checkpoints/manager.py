"""Tracking of a session's tool calls, so that each turn can be undone."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, suppress

from segue.checkpoints.database import STORAGE_ERRORS, CheckpointDatabase
from segue.checkpoints.recorder import TurnRecorder, finish_open_turns
from segue.checkpoints.session_lock import SessionLock
from segue.checkpoints.snapshot import SnapshotLimitError
from segue.core.actions import SandboxGrant, ToolAction, WriteLog
from segue.core.errors import SegueError
from segue.core.events import Frontend, Notice
from segue.host.workspace import Workspace

_RECOVERABLE_ERRORS = (*STORAGE_ERRORS, SegueError)

# A workspace scan separates the user's edits between calls from the changes of the calls. It costs
# about 4 µs per entry, so it is deferred until that is small relative to the idle time.
_ALWAYS_SCAN_MAX_ENTRIES = 32
_ENTRIES_PER_IDLE_SECOND = 4_000
_MAX_IDLE_SECONDS = 0.25
_BACKGROUND_SCAN_DELAY_SECONDS = 0.02


class _ScanCancelledError(Exception):
    """The tool call was cancelled while its initial snapshot was being taken."""


class CheckpointManager:
    """Records checkpoints from the event loop.

    Steps run sequentially, slow ones on a worker thread, and are shielded from cancellation.
    """

    def __init__(
        self, workspace: Workspace, session_key: str, frontend: Frontend, write_log: WriteLog
    ) -> None:
        self._workspace = workspace
        self._session_key = session_key
        self._frontend = frontend
        self._write_log = write_log
        self._turn_number_and_label = (0, "")
        self._tracker: _TurnTracker | None = None
        self._executor = ThreadPoolExecutor(1, "checkpoints")
        self._job: Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        # Retained, so that later turns do not scan again.
        self._limit_error: SnapshotLimitError | None = None

    def begin_turn(self, turn_number: int, label: str) -> None:
        self._turn_number_and_label = (turn_number, label)

    @asynccontextmanager
    async def track_call(self, action: ToolAction, grant: SandboxGrant) -> AsyncIterator[None]:
        self._cancel_timer()
        tracker = self._tracker = self._tracker or _TurnTracker(
            self._workspace,
            self._session_key,
            self._write_log,
            *self._turn_number_and_label,
            self._limit_error,
        )
        tracker.is_cancelled = False
        should_run_inline = action.command is not None and tracker.can_skip_scan()
        try:
            await self._run_step(
                tracker,
                lambda: tracker.begin_call(action, should_skip_scan=should_run_inline),
                should_run_inline=should_run_inline,
            )
            yield
        except asyncio.CancelledError:
            tracker.is_cancelled = True
            raise
        finally:
            await self._run_step(tracker, tracker.end_call, should_run_inline=should_run_inline)
            self._timer = asyncio.get_running_loop().call_later(
                _BACKGROUND_SCAN_DELAY_SECONDS, self._submit_step, tracker, tracker.run_pending_scan
            )

    async def end_turn(self) -> None:
        self._cancel_timer()
        tracker, self._tracker = self._tracker, None
        if tracker:
            await self._run_step(tracker, tracker.close)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _submit_step(self, tracker: "_TurnTracker", step: Callable[[], None]) -> Future[None]:
        self._job = self._executor.submit(tracker.run_step, step)
        return self._job

    async def _run_step(
        self, tracker: "_TurnTracker", step: Callable[[], None], *, should_run_inline: bool = False
    ) -> None:
        if should_run_inline and self._job and self._job.done():
            tracker.run_step(step)  # One small write is cheaper than a thread switch.
        else:
            await asyncio.shield(asyncio.wrap_future(self._submit_step(tracker, step)))
        self._limit_error = tracker.limit_error
        while tracker.warnings:
            self._frontend.show_event(Notice(tracker.warnings.pop(0)))


class _TurnTracker:
    """Schedules the workspace scans of one turn and converts failures to warnings."""

    def __init__(
        self,
        workspace: Workspace,
        session_key: str,
        write_log: WriteLog,
        turn_number: int,
        label: str,
        limit_error: SnapshotLimitError | None,
    ) -> None:
        self.limit_error = limit_error
        self.is_cancelled = False
        self.warnings: list[str] = []
        self._workspace = workspace
        self._session_key = session_key
        self._write_log = write_log
        self._turn_number = turn_number
        self._label = label
        self._resources = ExitStack()
        self._recorder: TurnRecorder | None = None
        self._reported_warnings: set[str] = set()
        self._end_call_callback: Callable[[int], None] | None = None
        self._is_scan_pending = False  # True if a call has run since the last scan.
        self._idle_since = time.monotonic()
        self._idle_seconds = 0.0  # Time between calls since the last scan.

    def run_step(self, step: Callable[[], None]) -> None:
        try:
            step()
        except _ScanCancelledError:
            pass
        except _RECOVERABLE_ERRORS as error:
            self._add_warning(
                f"A checkpoint failed, so this turn may not be undone in full: {error}"
            )
            self._record_coverage_gap(f"part of the turn, because a checkpoint failed ({error})")

    def _add_warning(self, text: str) -> None:
        if text not in self._reported_warnings:
            self._reported_warnings.add(text)
            self.warnings.append(text)

    def _record_coverage_gap(self, coverage_gap: str) -> None:
        if self._recorder:
            with suppress(*STORAGE_ERRORS):  # The user has already been warned.
                self._recorder.record_coverage_gap(coverage_gap)

    def _open_recorder(self) -> TurnRecorder:
        workspace, session_key = self._workspace, self._session_key
        with ExitStack() as resources:
            lock = resources.enter_context(
                closing(SessionLock(workspace.home_directory, session_key))
            )
            database = resources.enter_context(
                closing(CheckpointDatabase(workspace.home_directory))
            )
            finish_open_turns(workspace.home_directory, database, session_key)
            lock.start_watchdog()
            turn = database.open_turn(
                session_key,
                self._turn_number,
                self._label,
                workspace.directory,
                workspace.project_root,
            )
            self._resources = resources.pop_all()
        return TurnRecorder(workspace.home_directory, database, turn)

    def begin_call(self, action: ToolAction, *, should_skip_scan: bool) -> None:
        self._idle_seconds += time.monotonic() - self._idle_since
        recorder = self._recorder = self._recorder or self._open_recorder()
        if (
            action.command is None
            and action.write_paths
            and not any(map(_is_non_empty_directory, action.write_paths))
        ):
            if recorder.has_unscanned_commands:
                self.run_pending_scan()
            write_log = self._write_log
            write_log.take_writes()  # Discard the writes of calls that were tracked as commands.
            self._end_call_callback = lambda end_time: recorder.end_writes(
                end_time, write_log.take_writes()
            )
            for change in recorder.begin_writes(action.write_paths):
                if reason := change.before.reason:
                    self._add_warning(
                        f"Undo cannot cover {self._workspace.format_path(change.path)}: {reason}."
                    )
        else:
            if not recorder.snapshot:
                self._scan_workspace(recorder, self._raise_if_cancelled)
            elif not should_skip_scan:
                self._scan_workspace(recorder)
            self._end_call_callback = recorder.end_command
            recorder.begin_command()

    def end_call(self) -> None:
        callback, self._end_call_callback = self._end_call_callback, None
        if callback and self._recorder:
            self._is_scan_pending = True
            callback(time.time_ns())
            if (
                self._recorder.snapshot
                and len(self._recorder.snapshot.entries) <= _ALWAYS_SCAN_MAX_ENTRIES
            ):
                self.run_pending_scan()
        self._idle_since = time.monotonic()

    def run_pending_scan(self) -> None:
        if self._is_scan_pending and self._recorder and self._recorder.snapshot:
            self._scan_workspace(self._recorder)

    def close(self) -> None:
        with self._resources:
            if self._recorder:
                if self._recorder.has_unscanned_commands:
                    self.run_pending_scan()
                self._recorder.close()

    def can_skip_scan(self) -> bool:
        snapshot = self._recorder.snapshot if self._recorder else None
        entry_count = len(snapshot.entries) if snapshot else 0
        idle_seconds = self._idle_seconds + time.monotonic() - self._idle_since
        max_entries = _ALWAYS_SCAN_MAX_ENTRIES + idle_seconds * _ENTRIES_PER_IDLE_SECOND
        return entry_count > max_entries and idle_seconds < _MAX_IDLE_SECONDS

    def _scan_workspace(
        self, recorder: TurnRecorder, check_cancellation: Callable[[], None] = lambda: None
    ) -> None:
        self._is_scan_pending, self._idle_seconds, self._idle_since = False, 0.0, time.monotonic()
        try:
            if not self.limit_error:
                recorder.update_snapshot(check_cancellation)
        except SnapshotLimitError as error:
            self.limit_error = error.with_traceback(None)
            self._add_warning(
                f"Undo does not cover commands in {self._workspace.directory}: {error}."
                " File tools are still covered. Start in a smaller directory, or add the large"
                " paths to .gitignore and restart."
            )
        if self.limit_error:
            recorder.record_coverage_gap(self.limit_error.coverage_gap)

    def _raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise _ScanCancelledError


def _is_non_empty_directory(path: str) -> bool:
    """Return whether `path` has entries; a write to such a path is tracked like a command."""
    if os.path.islink(path):
        return False
    with suppress(OSError), os.scandir(path) as entries:
        return any(entries)
    return False
