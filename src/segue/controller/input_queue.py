"""The queue of submitted lines, with steering of a running turn and plan approval."""

import asyncio
import logging
from collections import deque

from segue.commands.parsing import get_command_name, may_contain_key
from segue.controller.active_session import ActiveSession
from segue.controller.channel import EventChannel
from segue.controller.dispatch import CommandDispatcher
from segue.controller.events import InputEchoed, InputFailed, InputRecorded
from segue.core.errors import SegueError
from segue.core.events import Choice, Question

_PLAN_QUESTION = Question(
    "Carry out this plan?",
    (
        Choice("y", "Yes, and ask before each change"),
        Choice("a", "Yes, and approve changes and sandboxed commands", is_persistent=True),
        Choice("n", "No, keep planning", takes_text=True),
    ),
)
_PLAN_APPROVED_PROMPT = "The plan is approved. Carry it out."
_KEY_PROMPT_PENDING_MESSAGE = (
    "Not sent: /key is queued, and this line may be the key. Wait for the hidden key prompt."
)

_logger = logging.getLogger("segue.controller")


class InputQueue:
    """Runs submitted lines one at a time, in the order of submission."""

    def __init__(
        self, session: ActiveSession, channel: EventChannel, dispatcher: CommandDispatcher
    ) -> None:
        self._session, self._channel, self._dispatcher = session, channel, dispatcher
        self._queued_lines: deque[str] = deque()
        self._line_queued_event = asyncio.Event()
        self._steering_lines: deque[str] = deque()  # The text of each item of `Agent.steering`.
        self._concurrent_commands: set[asyncio.Task[None]] = set()
        channel.before_turn_event = self._echo_delivered_steering

    async def process_lines(self) -> None:
        while not self._session.is_finished:
            await self._session.wait_for_job_end()  # A target switch runs outside this loop.
            if self._queued_lines:
                self._accept_line(line := self._queued_lines.popleft())
                await self._session.run_job(self._run_line(line))
            else:
                self._line_queued_event.clear()
                await self._line_queued_event.wait()

    def submit_line(self, line: str, *, is_turn_running: bool) -> None:
        if not (line := line.rstrip()):
            return
        name = get_command_name(line)
        is_prompt = name is None and not line.startswith("!")
        if is_prompt and any(map(may_contain_key, self._queued_lines)):
            # The line is probably the key, typed before the hidden prompt has opened.
            self._channel.emit(InputFailed(_KEY_PROMPT_PENDING_MESSAGE))
            self._channel.set_input(line)
        elif is_turn_running and is_prompt:
            self.submit_steering(line)
        elif is_turn_running and name and self._is_read_only_command(name):
            self._accept_line(line)
            self._concurrent_commands.add(task := asyncio.create_task(self._run_line(line)))
            task.add_done_callback(self._concurrent_commands.discard)
        else:
            if name == "quit" and self._session.cancel_job():
                self.return_pending_lines()
            self._queued_lines.append(line)
            self._line_queued_event.set()

    def submit_steering(self, text: str) -> None:
        try:
            parts = self._session.build_prompt(text)
        except SegueError as error:
            self._channel.emit(InputFailed(describe_error(error)))
            self._channel.set_input(text)
        else:
            self._echo_delivered_steering()
            self._session.agent.steering.append(parts)
            self._steering_lines.append(text)
            self._record_line(text)

    def get_pending_lines(self) -> list[str]:
        self._echo_delivered_steering()
        return [_hide_key(line) for line in (*self._steering_lines, *self._queued_lines)]

    def return_pending_lines(self) -> None:
        """Return the pending lines except /quit to the input field, since they may be obsolete."""
        quit_lines = [line for line in self._queued_lines if get_command_name(line) == "quit"]
        lines = self._take_steering_lines()
        lines += (line for line in self._queued_lines if line not in quit_lines)
        self._queued_lines = deque(quit_lines)
        if lines:
            self._channel.set_input("\n".join(lines))

    async def _run_line(self, line: str) -> None:
        try:
            if line.startswith("!"):
                await self._dispatcher.run_shell_command(line[1:].strip())
                return
            prompt = await self._dispatcher.run_command(line)
            while prompt:
                prompt = await self._run_turn(prompt)
        except Exception as error:
            self._channel.emit(InputFailed(describe_error(error)))

    async def _run_turn(self, prompt: str) -> str | None:
        """Run a turn for `prompt` and return the prompt that follows immediately, if any."""
        agent = self._session.agent
        is_planning_turn = agent.mode == "plan"
        try:
            result = await agent.send(self._session.build_prompt(prompt))
        except BaseException:
            self.return_pending_lines()
            raise
        if result.stop != "end":
            self.return_pending_lines()
        elif undelivered_lines := self._take_steering_lines():  # Submitted after the last request.
            self._channel.emit(InputEchoed(next_prompt := "\n".join(undelivered_lines)))
            return next_prompt
        elif is_planning_turn and agent.mode == "plan":
            return await self._request_plan_approval()
        return None

    async def _request_plan_approval(self) -> str | None:
        """Ask whether to execute the plan, set the mode accordingly and return the next prompt."""
        if "default" not in self._session.available_modes:
            return None
        if (answer := await self._channel.ask_question(_PLAN_QUESTION)) is None:
            return None
        if answer.key != "n":
            self._session.set_mode("yes" if answer.key == "a" else "default")
        if prompt := answer.text if answer.key == "n" else _PLAN_APPROVED_PROMPT:
            self._channel.emit(InputEchoed(prompt))
        return prompt

    def _is_read_only_command(self, name: str) -> bool:
        command = self._dispatcher.find_command(name)
        return command is not None and command.is_read_only

    def _echo_delivered_steering(self) -> None:
        lines = self._steering_lines
        while lines and len(lines) > len(self._session.agent.steering):
            self._channel.emit(InputEchoed(lines.popleft()))

    def _take_steering_lines(self) -> list[str]:
        """Withdraw the steering prompts that have not been delivered and return their text."""
        self._echo_delivered_steering()
        lines = list(self._steering_lines)
        self._steering_lines.clear()
        self._session.agent.steering.clear()
        return lines

    def _accept_line(self, line: str) -> None:
        self._channel.emit(InputEchoed(_hide_key(line)))
        self._record_line(line)

    def _record_line(self, line: str) -> None:
        settings = self._session.agent.settings
        if settings.defaults.auto_save and not may_contain_key(line):
            self._channel.emit(InputRecorded(settings.create_secret_masker().redact_text(line)))


def describe_error(error: BaseException) -> str:
    """Return the message for `error`, and log its traceback at debug level."""
    _logger.debug("Traceback of the following error", exc_info=error)
    if isinstance(error, SegueError | OSError):
        return str(error)
    return f"Internal error: {error!r}. Run with --debug, and please report this bug."


def _hide_key(line: str) -> str:
    """Return `line` without its arguments if they may contain an API key."""
    return f"/{get_command_name(line)}" if may_contain_key(line) else line
