"""Delivery of events to a client, and matching of its replies to requests by id."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from segue.controller import events
from segue.controller.events import SessionEvent, UserReply, UserRequest
from segue.core.errors import UsageError
from segue.core.events import Answer, CommandOutput, Event, Frontend, Question

if TYPE_CHECKING:
    from segue.commands.base import Prompter


class SessionClient:
    """Base class of the receivers of a controller's events."""

    can_ask = True

    def handle_event(self, event: SessionEvent) -> None:
        raise NotImplementedError

    async def get_reply(self, request: UserRequest) -> UserReply:
        """Return the user's reply to `request`, which `handle_event` has already received.

        This call is cancelled if `SessionController.answer_request` supplies the reply first. If
        `can_ask`, the default waits for that cancellation, so a message-based client needs no
        override.
        """
        return await asyncio.Future[UserReply]() if self.can_ask else None


class FrontendClient(SessionClient):
    """A client that passes only turn events and questions to `frontend`."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self.can_ask = frontend, frontend.can_ask

    def handle_event(self, event: SessionEvent) -> None:
        if not isinstance(event, events.ControllerEvent):
            self._frontend.show_event(event)

    async def get_reply(self, request: UserRequest) -> UserReply:
        if isinstance(request, events.QuestionAsked):
            return await self._frontend.ask_question(request.question)
        return None


async def prompt_user(prompter: "Prompter", request: UserRequest) -> UserReply:
    """Call the method of `prompter` that corresponds to `request` and return its result."""
    match request:
        case events.QuestionAsked():
            return await prompter.ask_question(request.question)
        case events.SelectionRequested():
            return await prompter.select_option(request.title, request.options)
        case events.TextRequested():
            return await prompter.read_text(
                request.title, is_secret=request.is_secret, default=request.default
            )
        case events.ProgramRequested():
            return await prompter.run_program(request.argv)


class EventChannel:
    """The `Console` of the agent and the commands, which converts each call to an event."""

    def __init__(self, client: SessionClient) -> None:
        self.emit = client.handle_event
        self.before_turn_event: Callable[[], None] | None = None
        self._client = client
        self._request_ids = map(str, itertools.count(1))
        self._pending_requests: dict[str, tuple[UserRequest, asyncio.Timeout]] = {}
        self._replies: dict[str, UserReply] = {}

    @property
    def can_ask(self) -> bool:
        return self._client.can_ask

    @can_ask.setter
    def can_ask(self, can_ask: bool) -> None:
        self._client.can_ask = can_ask

    def show_event(self, event: Event) -> None:
        if self.before_turn_event:
            self.before_turn_event()
        self.emit(event)

    def print_output(self, output: CommandOutput) -> None:
        self.emit(events.OutputPrinted(output))

    def copy_text(self, text: str) -> None:
        self.emit(events.TextCopied(text))

    def set_input(self, text: str) -> None:
        self.emit(events.InputReturned(text))

    def on_session_changed(self) -> None:
        self.emit(events.SessionChanged())

    async def ask_question(self, question: Question) -> Answer | None:
        reply = await self._send_request(events.QuestionAsked(next(self._request_ids), question))
        return reply if isinstance(reply, Answer) else None

    async def select_option(self, title: str, options: Sequence[str]) -> int | None:
        request = events.SelectionRequested(next(self._request_ids), title, tuple(options))
        reply = await self._send_request(request)
        return reply if isinstance(reply, int) else None

    async def read_text(
        self, title: str, *, is_secret: bool = False, default: str = ""
    ) -> str | None:
        request = events.TextRequested(next(self._request_ids), title, is_secret, default)
        reply = await self._send_request(request)
        return reply if isinstance(reply, str) else None

    async def run_program(self, argv: Sequence[str]) -> int:
        request = events.ProgramRequested(next(self._request_ids), tuple(argv))
        if not isinstance(exit_code := await self._send_request(request), int):
            raise UsageError(f"Cannot run {argv[0]}: the frontend provided no terminal.")
        return exit_code

    def resolve_request(self, request_id: str, reply: UserReply) -> None:
        """Complete the pending request `request_id` with `reply`."""
        if request_id not in self._pending_requests:
            raise UsageError(f"Request {request_id!r} is unknown or already closed.")
        request, cancel_scope = self._pending_requests[request_id]
        _validate_reply(request, reply)
        del self._pending_requests[request_id]
        self._replies[request_id] = reply
        cancel_scope.reschedule(0)

    async def _send_request(self, request: UserRequest) -> UserReply:
        """Emit `request` and return the first reply, from the client or from `resolve_request`.

        `get_reply` runs in the caller's task, so that consecutive dialogs open without a gap in
        which typed keys could reach the input field. The timeout serves only as a cancel scope.
        """
        try:
            async with asyncio.timeout(None) as cancel_scope:
                self._pending_requests[request.id] = (request, cancel_scope)
                self.emit(request)
                return await self._client.get_reply(request)
        except TimeoutError:
            if request.id not in self._replies:
                raise
            return self._replies[request.id]
        finally:
            self._pending_requests.pop(request.id, None)
            self._replies.pop(request.id, None)
            self.emit(events.RequestClosed(request.id))


def _validate_reply(request: UserRequest, reply: UserReply) -> None:
    """Raise `UsageError` unless `reply` is valid for `request`.

    The message omits `reply`, which may be an API key.
    """
    match request:
        case events.QuestionAsked():
            keys = [choice.key for choice in request.question.choices]
            expected_reply = f"an Answer with a key in {keys}"
            is_valid = isinstance(reply, Answer) and reply.key in keys
        case events.SelectionRequested():
            expected_reply = f"an index from 0 to {len(request.options) - 1}"
            is_valid = isinstance(reply, int) and 0 <= reply < len(request.options)
        case events.TextRequested():
            expected_reply, is_valid = "a string", isinstance(reply, str)
        case events.ProgramRequested():
            expected_reply, is_valid = "an exit code", isinstance(reply, int)
    if reply is not None and not is_valid:
        raise UsageError(f"Invalid reply to request {request.id!r}: expected {expected_reply}.")
