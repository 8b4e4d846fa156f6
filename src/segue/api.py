"""The Python API, documented in docs/python-api.md."""

import asyncio
import contextlib
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec

from segue.config.credentials import get_credential_store
from segue.controller import AgentOptions, SessionClient, SessionController, events
from segue.core.errors import UsageError
from segue.core.events import Answer, Event, Question, Result
from segue.core.handoff import Handoff
from segue.core.messages import Json, TextPart
from segue.core.text import replace_surrogates
from segue.tools.custom.python_tool import create_python_tools

Approver = Callable[[Question], bool | Awaitable[bool]]
Path = str | os.PathLike[str]


class _CallbackClient(SessionClient):
    """A client that forwards turn events to a listener and approvals to the `approve` callback."""

    can_ask = False

    def __init__(self, approve: Approver | None) -> None:
        self.approve = approve
        self.callback_error: Exception | None = None  # The exception raised by `approve`.
        self.listener: Callable[[Event], None] | None = None

    def handle_event(self, event: events.SessionEvent) -> None:
        if self.listener and not isinstance(event, events.ControllerEvent):
            self.listener(event)

    async def get_reply(self, request: events.UserRequest) -> Answer | None:
        if self.approve is None or not isinstance(request, events.QuestionAsked):
            return None
        try:
            decision = self.approve(request.question)
            is_approved = await decision if inspect.isawaitable(decision) else decision
        except Exception as error:  # Re-raised to the caller instead of being sent to the model.
            self.callback_error = error
            raise asyncio.CancelledError from error
        return Answer("y" if is_approved is True else "n")


class Session:
    """An open session, which runs one turn at a time."""

    def __init__(self, controller: SessionController, client: _CallbackClient) -> None:
        self._controller, self._client = controller, client

    @property
    def id(self) -> str:
        return self._controller.session_log.info.name

    @property
    def target(self) -> str:
        """The target of the next request, as `server:model`."""
        return str(self._controller.target)

    async def send(
        self, prompt: str, *, files: Sequence[Path] = (), schema: Json | None = None
    ) -> Result:
        """Run one turn and return its result. `@path` in `prompt` is not expanded; use `files`."""
        if not self._controller.is_open:
            raise UsageError(f"Session '{self.id}' is closed. Reopen it with `resume=`.")
        if not isinstance(prompt, str) or not (prompt.strip() or files):
            raise UsageError(
                f"`prompt` must be a string, and non-empty unless `files` is set; got {prompt!r}."
            )
        if isinstance(files, str):
            raise UsageError(f"`files` must be a sequence of paths; got the string {files!r}.")
        attachments = (self._controller.read_attachment(os.fspath(path)) for path in files)
        parts = [TextPart(replace_surrogates(prompt)), *attachments]
        result = await self._controller.send_prompt(parts, schema)
        callback_error, self._client.callback_error = self._client.callback_error, None
        if callback_error:
            raise callback_error
        return result

    @contextlib.asynccontextmanager
    async def stream(
        self, prompt: str, *, files: Sequence[Path] = (), schema: Json | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Run one turn for `prompt` and yield an iterator of its events, ending with `Result`.

        `files` and `schema` are passed to `send`. Leaving the block early cancels the turn.
        """
        queue: asyncio.Queue[Event | None] = asyncio.Queue()

        async def run_turn() -> None:
            previous_listener, self._client.listener = self._client.listener, queue.put_nowait
            try:
                await self.send(prompt, files=files, schema=schema)
            finally:
                self._client.listener = previous_listener
                queue.put_nowait(None)

        async def iter_events() -> AsyncIterator[Event]:
            while event := await queue.get():
                yield event
            await turn_task

        turn_task = asyncio.create_task(run_turn())
        try:
            yield iter_events()
        finally:
            turn_task.cancel()
            await asyncio.gather(turn_task, return_exceptions=True)

    async def preview(self, target: str) -> Handoff:
        """Return the handoff report for `target` without switching. Needs no key or network."""
        return await self._controller.preview_handoff(target)

    async def switch(self, target: str) -> Handoff:
        """Switch the session to `target` and return the handoff report."""
        return await self._controller.switch_target(target)


@contextlib.asynccontextmanager
async def open_session(
    folder: Path | None = None,
    *,
    on: str | None = None,
    resume: str | None = None,
    name: str | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    approve: Approver | None = None,
    settings: Mapping[str, Any] | None = None,
) -> AsyncIterator[Session]:
    """Open a new session, or the session whose id is `resume`.

    `approve` is called for each action that needs approval; only `True` approves. `settings`
    accepts the keys of `[defaults]`, and `fallback`.
    """
    if not all(map(callable, tools)):
        raise UsageError(
            f"`tools` must contain functions; got {tools!r}. "
            'Select built-in tools with settings={"tools": …}.'
        )
    if not (approve is None or callable(approve)):
        raise UsageError(
            f"`approve` must be a function or None; got {approve!r}. "
            'To allow edits, use settings={"yes": True}.'
        )
    options = AgentOptions(
        directory=None if folder is None else os.fspath(folder),
        on=on,
        resume=resume,
        name=name,
        flags=msgspec.to_builtins(settings or {}, enc_hook=os.fspath),
        tools=lambda context: create_python_tools(context, tools),
    )
    credentials = get_credential_store()
    credentials.reload_keys()
    credentials.export_saved_keys()  # for the host program's child processes
    client = _CallbackClient(approve)
    controller = SessionController(options, client)
    await controller.open_session()
    # Set after tool selection, so that `ask_user`, which `approve` cannot answer, is excluded.
    client.can_ask = approve is not None
    try:
        yield Session(controller, client)
    finally:
        await controller.close()
