"""Lifecycle of the Textual application, which shares one terminal among its sessions."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any, cast

from textual import constants, events
from textual.app import App, ComposeResult

from segue.controller import AgentOptions, ProjectContext, open_project
from segue.ui import os_integration
from segue.ui.blocks import NoticeBlock
from segue.ui.dialogs import ChoiceDialog, TextInputDialog
from segue.ui.frame_scheduler import FrameScheduler
from segue.ui.terminal import RawTerminal
from segue.ui.theme import has_true_color
from segue.ui.tui import renderer
from segue.ui.tui.actions import ActionRunner
from segue.ui.tui.driver import TerminalDriver
from segue.ui.tui.key_dispatcher import KeyDispatcher
from segue.ui.tui.session_manager import SessionManager
from segue.ui.tui.session_view import SessionView
from segue.ui.tui.state import AppState

_WHEEL_ROWS = 3


async def run_full_screen_app(options: AgentOptions, terminal: RawTerminal, prompt: str) -> int:
    """Run the full-screen app with the initial `prompt`, and return the exit status."""
    with open_project(options.directory, options.flags) as project:
        return await FullScreenApp(options, project, terminal, prompt).run_until_exit()


class FullScreenApp(App[int], inherit_bindings=False):
    """Connects the sessions, the renderer and the key dispatcher to Textual's event loop.

    `tests/ui/tui/test_textual_internals.py` tests each use of Textual outside its public API.
    """

    CSS = renderer.CSS
    AUTO_FOCUS = "InputEditor"
    ALLOW_SELECT = ENABLE_COMMAND_PALETTE = False

    def __init__(
        self, options: AgentOptions, project: ProjectContext, terminal: RawTerminal, prompt: str
    ) -> None:
        # The public alternative, TEXTUAL_COLOR_SYSTEM, would be inherited by child processes.
        constants.COLOR_SYSTEM = "truecolor" if has_true_color() else "256"  # type: ignore[misc]
        super().__init__(cast(type[TerminalDriver], self._create_driver), ansi_color=True)
        self._terminal, self._options, self._initial_prompt = terminal, options, prompt
        self._scheduler = FrameScheduler(self._draw_frame)
        self._session_manager = SessionManager(
            options,
            project,
            terminal,
            on_change=self._scheduler.request_frame,
            run_in_terminal=self._run_in_terminal,
            on_session_end=self._handle_session_end,
        )
        self._state = AppState(self._session_manager, self._scheduler.request_frame)
        self._renderer = renderer.FrameRenderer(self._state, terminal, self._scheduler)
        actions = ActionRunner(
            self._state,
            self._renderer,
            spawn_task=self._spawn_task,
            request_exit=self.exit,
            suspend_process=self._suspend_process,
        )
        self._key_dispatcher = KeyDispatcher(self._state, self._renderer, actions, self._spawn_task)
        self._tasks: set[asyncio.Task[None]] = set()
        self._exit_error: Exception | None = None
        self._last_reported_error = ""

    async def run_until_exit(self) -> int:
        """Run the app until the user quits, and return the exit status."""
        manager = self._session_manager
        with os_integration.redirect_logging(self._add_notice):
            try:
                exit_status = await self.run_async()
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(
                    manager.close_all_sessions(), *self._tasks, return_exceptions=True
                )
                self._scheduler.cancel_frame()
                resume_hints = (session.presenter.resume_hint for session in manager.sessions)
                self._terminal.exit_messages += filter(None, resume_hints)
        if self._exit_error:
            raise self._exit_error
        return exit_status or 0

    def compose(self) -> ComposeResult:
        return self._renderer.compose_widgets()

    def on_load(self) -> None:
        manager = self._session_manager
        os_integration.install_signal_handlers(
            self._terminal, lambda: manager.current_session.cancel_current_operation(), self.exit
        )
        os_integration.install_exception_handler(
            lambda error: manager.current_session.presenter.report_error(error)
        )
        # Textual enables eager tasks, which would start before `create_task` returns them.
        asyncio.get_running_loop().set_task_factory(None)
        manager.open_session(self._options)
        self._first_session = manager.current_session
        self._first_session.presenter.submit_line(self._initial_prompt)
        self._spawn_task(manager.refresh_listings())

    def on_resize(self) -> None:
        self._scheduler.request_frame()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste | events.MouseEvent):
            with self._report_errors():
                await self._handle_input_event(event)
            self._scheduler.request_frame(0)
        else:
            await super().on_event(event)

    def _create_driver(self, app: App[Any], **options: Any) -> TerminalDriver:
        """Return a new driver for `app`, and store it because Textual has no public accessor."""
        self._terminal_driver = TerminalDriver(app, terminal=self._terminal, **options)
        return self._terminal_driver

    def _spawn_task(self, awaitable: Awaitable[None]) -> asyncio.Task[None]:
        """Run `awaitable` in a task that reports its error and then requests a frame."""

        async def run_and_report() -> None:
            with self._report_errors():
                await awaitable
            self._scheduler.request_frame()

        self._tasks.add(task := asyncio.create_task(run_and_report()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run_in_terminal(self, argv: Sequence[str], directory: str | None) -> int:
        with self._terminal_driver.release_terminal():
            return await os_integration.run_program(argv, directory)

    def _suspend_process(self) -> None:
        with self._terminal_driver.release_terminal():
            os.kill(0, signal.SIGTSTP)

    async def _handle_input_event(
        self, event: events.Key | events.Paste | events.MouseEvent
    ) -> None:
        self._attach_editor()
        if isinstance(event, events.Key):
            await self._key_dispatcher.handle_key(event)
        elif isinstance(event, events.Paste):
            self._key_dispatcher.handle_paste(event.text)
        elif isinstance(event, events.MouseScrollUp | events.MouseScrollDown):
            is_down = isinstance(event, events.MouseScrollDown)
            self._renderer.handle_wheel(event.y, _WHEEL_ROWS if is_down else -_WHEEL_ROWS)
        elif isinstance(event, events.MouseDown) and event.button == 1:
            self._handle_click(event.x, event.y)
        await asyncio.sleep(0)  # tasks started by this key may change the target of the next

    def _handle_click(self, x: int, y: int) -> None:
        if self._state.dialog_manager.dialog:
            return
        target = self._renderer.handle_click(x, y)
        if isinstance(target, SessionView):
            self._session_manager.select_session(target)
        elif target:
            self._session_manager.resume_session(target)

    def _attach_editor(self) -> None:
        dialog, editor = self._state.dialog, self._state.editor
        line = dialog.line if isinstance(dialog, TextInputDialog) else self._state.session.draft
        if line is not editor.line or line.text != editor.text:
            self._key_dispatcher.reset_state()
            editor.attach_line(line)

    def _draw_frame(self) -> None:
        if not self._state.editor.is_mounted or not self.is_running:
            return
        visible_dialog = None if self._terminal.is_suspended else self._state.dialog
        for session in self._session_manager.sessions:
            session.update_busy_since()
            # The arming delay of a question starts only when the question is visible.
            if isinstance(session.dialog, ChoiceDialog) and session.dialog is not visible_dialog:
                session.dialog.reset_armed_state()
        self._renderer.size = self.size
        with self._report_errors(should_skip_duplicates=True):
            self._renderer.draw_sidebar()
        with self._report_errors(should_skip_duplicates=True):
            self._attach_editor()
            self._renderer.draw_session()

    def _handle_session_end(self, session: SessionView) -> None:
        """Exit after /quit, or if the initial `session`, from the command line, failed to open."""
        is_only_session = self._session_manager.sessions == [session]
        if session.open_error is None or (is_only_session and session is self._first_session):
            self._exit_error = session.open_error
            self.exit(0)

    def _add_notice(self, notice: NoticeBlock) -> None:
        if self._session_manager.sessions:
            self._state.session.presenter.add_blocks(notice)

    def _handle_exception(self, error: Exception) -> None:
        """Exit with `error`. This overrides a private method of Textual's `App`.

        Textual's handler prints a traceback with local variables, which include API keys.
        """
        self._exit_error = self._exit_error or error
        self.exit(1)

    @contextlib.contextmanager
    def _report_errors(self, *, should_skip_duplicates: bool = False) -> Iterator[None]:
        """Catch an exception from the block and report it in the session selected on entry.

        Drawing code sets `should_skip_duplicates`, because each report triggers another frame.
        """
        presenter = self._state.session.presenter
        try:
            yield
        except Exception as error:
            if not (should_skip_duplicates and repr(error) == self._last_reported_error):
                self._last_reported_error = repr(error)
                presenter.report_error(error)
