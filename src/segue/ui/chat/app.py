"""Lifecycle of the inline chat's prompt_toolkit application."""

import asyncio
import signal
from collections.abc import Sequence

from prompt_toolkit.application import Application, in_terminal
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.search import stop_search

from segue.controller import AgentOptions
from segue.ui import os_integration
from segue.ui.chat.console import ChatConsole
from segue.ui.chat.key_bindings import create_key_bindings
from segue.ui.chat.renderer import ChatRenderer
from segue.ui.chat.terminal_io import FrameBufferedOutput, TerminalInput
from segue.ui.frame_scheduler import FrameScheduler
from segue.ui.terminal import RawTerminal
from segue.ui.theme import has_true_color


async def run_chat_app(options: AgentOptions, terminal: RawTerminal, prompt: str) -> int:
    """Run the inline chat with the initial `prompt`, and return the exit status."""
    return await ChatApp(options, terminal).run_chat(prompt)


class ChatApp:
    """Connects a `ChatConsole`, its renderer and its key bindings to prompt_toolkit."""

    def __init__(self, options: AgentOptions, terminal: RawTerminal) -> None:
        self._exit_status: int | None = None
        self._session_task: asyncio.Task[None] | None = None
        scheduler = FrameScheduler(lambda: self._app.invalidate())
        self._console = ChatConsole(
            options,
            terminal,
            on_change=scheduler.request_frame,
            on_dialog_change=self._focus_input,
            run_in_terminal=self._run_in_terminal,
        )
        self._input, output = TerminalInput(terminal), FrameBufferedOutput(terminal)
        self._renderer = ChatRenderer(self._console, output, scheduler)
        self._app: Application[None] = Application(
            self._renderer.layout,
            key_bindings=create_key_bindings(self._console, self._request_exit),
            color_depth=ColorDepth.DEPTH_24_BIT if has_true_color() else ColorDepth.DEPTH_8_BIT,
            erase_when_done=True,
            terminal_size_polling_interval=None,
            max_render_postpone_time=None,
            before_render=self._renderer.on_before_frame,
            after_render=self._renderer.on_after_frame,
            input=self._input,
            output=output,
        )
        self._app.ttimeoutlen = 0.03

    async def run_chat(self, prompt: str) -> int:
        """Submit `prompt`, run until the user quits, and return the exit status."""
        console, presenter = self._console, self._console.presenter
        os_integration.install_signal_handlers(
            console.terminal, console.cancel_current_operation, self._request_exit
        )
        os_integration.install_exception_handler(presenter.report_error)
        presenter.submit_line(prompt)
        self._session_task = session_task = asyncio.create_task(self._run_session())
        try:
            with os_integration.redirect_logging(presenter.add_blocks):
                await self._app.run_async(
                    self._feed_startup_keys, set_exception_handler=False, handle_sigint=False
                )
        except EOFError:
            self._request_exit(128 + signal.SIGHUP)
        finally:
            self._request_exit(1)
            await asyncio.wait([session_task])
        if not session_task.cancelled():
            session_task.result()
        return self._exit_status or 0

    def _request_exit(self, exit_status: int) -> None:
        if self._session_task and self._exit_status is None:
            self._exit_status = exit_status
            # Defer the cancellation: a task that is cancelled before it starts runs no cleanup.
            asyncio.get_running_loop().call_soon(self._session_task.cancel)

    async def _run_in_terminal(self, argv: Sequence[str], directory: str | None) -> int:
        self._renderer.print_finished_blocks(self._app, should_ignore_budget=True)
        async with in_terminal():
            return await os_integration.run_program(argv, directory)

    async def _run_session(self) -> None:
        try:
            await self._console.presenter.run()
        finally:
            self._exit_status = self._exit_status or 0
            if self._app.is_running and not self._app.is_done:
                self._app.exit()

    def _focus_input(self) -> None:
        dialog = self._console.dialog
        if dialog and self._app.layout.is_searching:
            stop_search()
        self._app.layout.focus(self._console.active_buffer)
        if dialog:
            self._app.invalidate()

    def _feed_startup_keys(self) -> None:
        self._app.key_processor.feed_multiple(self._input.take_startup_keys())
