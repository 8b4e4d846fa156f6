"""`SessionController`, the object through which every frontend drives a session."""

import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from segue.agent.factory import AgentOptions
from segue.agent.target_selection import ensure_target_ready, list_models
from segue.config.settings import Settings
from segue.controller.active_session import BUSY_MESSAGE, ActiveSession
from segue.controller.channel import EventChannel, FrontendClient, SessionClient
from segue.controller.events import UserReply
from segue.core.actions import PermissionMode
from segue.core.errors import SegueError, UsageError
from segue.core.events import Frontend, Result, TurnStop
from segue.core.handoff import Handoff
from segue.core.messages import Json, Part, TextPart
from segue.host.workspace import Workspace
from segue.providers.targets import Target, resolve_target
from segue.store.sessions import SessionLog

if TYPE_CHECKING:
    from segue.commands.base import Completion, SlashCommand
    from segue.controller.dispatch import CommandDispatcher
    from segue.controller.input_queue import InputQueue
    from segue.controller.tool_access import ToolAccess


class SessionStatus(Struct, frozen=True):
    """The target, mode and context usage of a session."""

    server: str
    model: str
    mode: PermissionMode
    context_tokens: int
    context_window: int


class SessionController:
    """Runs the operations of a frontend on one session and emits the events to `client`.

    A turn can be run in three ways. `send_prompt` runs one turn in the caller's task.
    `execute_line` also accepts a slash command. `submit_line` and `process_lines` add a queue,
    steering and plan approval.
    """

    def __init__(self, options: AgentOptions, client: SessionClient) -> None:
        self.options = options
        self.is_open = False
        self._channel = EventChannel(client)
        self._session = ActiveSession(options, self._channel)
        self._has_input_queue = False
        self._deferred_mode_cycles = 0

    @property
    def is_busy(self) -> bool:
        """Whether a turn, a command or a target switch is running."""
        return self._session.has_job or self.is_turn_running

    @property
    def is_turn_running(self) -> bool:
        return self.is_open and self._session.agent.is_busy

    @property
    def is_finished(self) -> bool:
        """Whether the user has run /quit."""
        return self._session.is_finished

    @property
    def settings(self) -> Settings:
        return self._session.agent.settings

    @property
    def workspace(self) -> Workspace:
        return self._session.agent.workspace

    @property
    def session_log(self) -> SessionLog:
        return self._session.agent.session

    @property
    def target(self) -> Target:
        return self._session.agent.target

    @property
    def mode(self) -> PermissionMode:
        return self._session.agent.mode

    @property
    def available_modes(self) -> tuple[PermissionMode, ...]:
        return self._session.available_modes

    @property
    def last_result(self) -> Result | None:
        return self._session.agent.last_result

    @property
    def tools(self) -> "ToolAccess":
        from segue.controller.tool_access import ToolAccess

        return ToolAccess(self._session.agent.executor)

    def get_status(self) -> SessionStatus:
        status = self._session.agent.get_status()
        server, model = status.target.origin.server, status.target.model
        return SessionStatus(
            server, model, status.mode, status.context_tokens, status.context_window
        )

    async def open_session(self) -> None:
        await self._session.open_session()
        self.is_open = True
        for _ in range(self._deferred_mode_cycles):
            self.cycle_mode()

    async def close(self) -> None:
        """Interrupt the running job, end all processes and close the session."""
        try:
            await self._session.stop_job()
        finally:
            self.is_open = False
            await self._session.close()

    async def send_prompt(self, parts: Sequence[Part], schema: Json | None = None) -> Result:
        """Run one turn with the prompt `parts`. The answer must match `schema`, if provided."""
        if self._session.has_job:
            raise UsageError(BUSY_MESSAGE)
        return await self._session.agent.send(parts, schema)

    async def execute_line(self, line: str, attachments: Sequence[Part] = ()) -> TurnStop:
        """Run `line`, a prompt or a slash command, and return the stop reason.

        `@path` is not expanded. Raises `UsageError` if the session is busy.
        """
        return await self._session.run_job(self._execute_line(line, attachments)) or "cancelled"

    async def process_lines(self) -> None:
        """Run submitted lines until /quit. Their errors are emitted as `InputFailed`."""
        await self._input_queue.process_lines()

    def submit_line(self, line: str) -> None:
        """Queue `line` for `process_lines`. During a turn, a prompt is sent as steering instead.

        A read-only command runs immediately during a turn. `!command` runs a shell command.
        """
        self._input_queue.submit_line(line, is_turn_running=self.is_turn_running)

    def submit_steering(self, text: str) -> None:
        """Deliver the prompt `text` before the next request of the running turn."""
        if not self.is_turn_running:
            raise UsageError("Cannot steer: no turn is running. Submit the prompt instead.")
        self._input_queue.submit_steering(text)

    def get_pending_lines(self) -> list[str]:
        """Return the submitted lines that have not been delivered or run yet."""
        return self._input_queue.get_pending_lines()

    def interrupt_job(self) -> bool:
        """Cancel the running turn or command, and return whether one was running.

        Pending lines are emitted as `InputReturned`.
        """
        if self._session.cancel_job():
            if self._has_input_queue:
                self._input_queue.return_pending_lines()
        elif self.is_turn_running and not self._session.has_job:
            self._session.agent.interrupt_turn()
        return self.is_busy

    def answer_request(self, request_id: str, reply: UserReply) -> None:
        """Complete the pending request `request_id` with `reply`. None dismisses the request."""
        self._channel.resolve_request(request_id, reply)

    def set_mode(self, mode: PermissionMode) -> None:
        """Set the permission mode. Raises `UsageError` unless `mode` is in `available_modes`."""
        self._session.set_mode(mode)

    def cycle_mode(self) -> None:
        """Advance to the next mode. A call before the session is open is applied on opening."""
        if self.is_open:
            self._session.cycle_mode()
        else:
            self._deferred_mode_cycles += 1

    async def preview_handoff(self, target_name: str) -> Handoff:
        """Return the handoff report for `target_name`, without a key or a network request."""
        return await self._session.agent.preview_handoff(resolve_target(self.settings, target_name))

    async def switch_target(self, target_name: str) -> Handoff:
        """Continue the session on `target_name` and return the handoff report."""
        if (handoff := await self._session.run_job(self._run_handoff(target_name))) is None:
            raise SegueError(f"The switch to {target_name!r} was interrupted.")
        return handoff

    async def list_model_ids(self) -> list[str]:
        """Fetch the ids of the models of the current server."""
        return [model.id for model in await list_models(self.settings, self.target)]

    async def compact_history(self) -> bool:
        """Replace the older messages by a summary. Return False if no message can be compacted."""
        return await self._session.agent.compact_session()

    async def undo_last_turn(self) -> None:
        """Revert the file changes of the last turn."""
        from segue.agent.undo import undo_turn

        await undo_turn(self.session_log)

    def authorize_and_record_attachment(self, path: str) -> None:
        """Raise `UsageError` if the file at `path` may not be sent; otherwise record it as read."""
        self._session.authorize_and_record_attachment(path)

    def read_attachment(self, path: str) -> Part:
        """Return the file at `path`, relative to the workspace, as a part of a prompt."""
        return self._session.read_attachment(path)

    async def run_command(self, line: str) -> str | None:
        """Run the slash command in `line` and return the prompt that it produces, if any."""
        return await self._dispatcher.run_command(line)

    def list_commands(self) -> "list[SlashCommand]":
        return self._dispatcher.list_commands()

    def get_completions(self, line: str) -> "list[Completion]":
        """Return the candidates for the last word of `line`: a command or its first argument."""
        return self._dispatcher.get_completions(line)

    async def load_model_catalog(self) -> None:
        """Load the bundled catalog, so that model names can be completed without a request."""
        await self._dispatcher.load_model_catalog()

    # These properties are lazy, so that `segue ask` does not import `segue.commands`.

    @functools.cached_property
    def _dispatcher(self) -> "CommandDispatcher":
        from segue.controller.dispatch import CommandDispatcher

        return CommandDispatcher(self._session, self._channel)

    @functools.cached_property
    def _input_queue(self) -> "InputQueue":
        from segue.controller.input_queue import InputQueue

        self._has_input_queue = True
        return InputQueue(self._session, self._channel, self._dispatcher)

    async def _execute_line(self, line: str, attachments: Sequence[Part]) -> TurnStop:
        if (prompt := await self.run_command(line)) is None:
            return "end"
        parts = [TextPart(prompt), *attachments] if prompt.strip() else attachments
        return (await self._session.agent.send(parts)).stop if parts else "end"

    async def _run_handoff(self, target_name: str) -> Handoff:
        agent = self._session.agent
        target = await ensure_target_ready(
            agent.settings, resolve_target(agent.settings, target_name)
        )
        handoff = await agent.preview_handoff(target)
        await agent.switch_target(target)
        return handoff


@contextlib.asynccontextmanager
async def open_controller(
    options: AgentOptions, frontend: Frontend
) -> AsyncIterator[SessionController]:
    """Yield an open controller whose turn events and questions go to `frontend`."""
    controller = SessionController(options, FrontendClient(frontend))
    await controller.open_session()
    try:
        yield controller
    finally:
        await controller.close()
