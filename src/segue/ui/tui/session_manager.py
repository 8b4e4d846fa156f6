"""Manages the open sessions of the full-screen app and lists the project's stored sessions."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from msgspec.structs import replace

from segue.controller import AgentOptions, ProjectContext
from segue.core.errors import SegueError
from segue.host.git.worktrees import Worktree, list_worktrees
from segue.store.sessions import SessionInfo
from segue.ui.console import ProgramRunner
from segue.ui.dialogs import ChoiceDialog
from segue.ui.terminal import RawTerminal
from segue.ui.tui.session_view import SessionView

_MAX_STORED_SESSIONS = 200


class SessionManager:
    """Opens, selects and closes sessions, each of which runs in its own asyncio task."""

    current_session: SessionView

    def __init__(
        self,
        options: AgentOptions,
        project: ProjectContext,
        terminal: RawTerminal,
        *,
        on_change: Callable[[], None],
        run_in_terminal: ProgramRunner,
        on_session_end: Callable[[SessionView], None],
    ) -> None:
        """Call `on_session_end` for each session that fails to open or ends with /quit."""
        self.project, self.sessions = project, list[SessionView]()
        self.worktrees: list[Worktree] = []
        self._options, self._terminal, self._run_in_terminal = options, terminal, run_in_terminal
        self._on_change, self._on_session_end = on_change, on_session_end
        self._tasks: dict[SessionView, asyncio.Task[None]] = {}
        self._stored_session_cache: tuple[object, list[SessionInfo]] = (None, [])

    def open_session(self, options: AgentOptions) -> None:
        session = SessionView(options, self._terminal, self._on_change, self._run_in_terminal)
        self.sessions.append(session)
        self.select_session(session)
        self.run_session(session)

    def start_session(self, directory: str) -> None:
        self.open_session(
            replace(self._options, directory=directory, resume=None, latest=False, name=None)
        )

    def resume_session(self, info: SessionInfo) -> None:
        directory = info.directory if os.path.isdir(info.directory) else self.project.directory
        options = replace(
            self._options, directory=directory, resume=info.name, latest=False, name=None
        )
        self.open_session(replace(options, on=None, model=None) if info.origin else options)

    def run_session(self, session: SessionView) -> None:
        session.open_error = None
        self._tasks[session] = asyncio.create_task(self._serve_session(session))

    def select_session(self, session: SessionView) -> None:
        self.current_session = session
        for view in self.sessions:
            view.is_selected = view is session
        if isinstance(session.dialog, ChoiceDialog):
            session.dialog.reset_armed_state()
        self._on_change()

    def cycle_session(self, offset: int) -> None:
        self.select_session(
            self.sessions[(self.sessions.index(self.current_session) + offset) % len(self.sessions)]
        )

    def close_session(self, session: SessionView) -> None:
        if len(self.sessions) == 1:
            self.start_session(self.project.directory)
        elif session is self.current_session:
            self.cycle_session(-1 if session is self.sessions[-1] else 1)
        self.sessions.remove(session)
        self._tasks[session].cancel()
        self._tasks[session].add_done_callback(lambda _: self._remove_task(session))

    async def close_all_sessions(self) -> None:
        for session in self.sessions:
            self._tasks[session].cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def refresh_listings(self) -> None:
        """Reload the worktrees and stored sessions, which other processes may have changed."""
        self._stored_session_cache = (None, [])
        with contextlib.suppress(SegueError, OSError):  # `add_worktree` reports the same error
            self.worktrees = await asyncio.to_thread(list_worktrees, self.project.directory)

    def list_stored_sessions(self) -> list[SessionInfo]:
        """Return the sessions that are not open, newest first, cached per set of open sessions."""
        controllers = (session.presenter.controller for session in self._tasks)
        open_keys = {c.session_log.info.key for c in controllers if c.is_open}
        project_roots = {
            self.project.project_root,
            *(worktree.directory for worktree in self.worktrees),
        }
        if self._stored_session_cache[0] != (open_keys, project_roots):
            self._stored_session_cache = ((open_keys, project_roots), [])
            recent_sessions = [
                info
                for root in project_roots
                for info in self.project.store.list_recent_sessions(root, _MAX_STORED_SESSIONS)
            ]
            self._stored_session_cache[1].extend(
                info for info in recent_sessions if info.key not in open_keys
            )
            self._stored_session_cache[1].sort(key=lambda info: -info.updated)
        return self._stored_session_cache[1]

    def _remove_task(self, session: SessionView) -> None:
        del self._tasks[session]
        self._on_change()

    async def _serve_session(self, session: SessionView) -> None:
        try:
            await session.presenter.run()
        except Exception as error:
            session.open_error = error
            session.presenter.report_error(error)
        self._on_session_end(session)
