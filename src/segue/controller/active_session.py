"""The agent that a controller currently drives, and the rules for its mode and attachments."""

import asyncio
import contextlib
import os
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from segue.agent.agent import Agent
from segue.agent.factory import AgentOptions, open_agent
from segue.agent.project import ProjectContext, open_project
from segue.agent.target_selection import NoTargetError
from segue.context.attachments import build_prompt_parts, read_attachment
from segue.controller.channel import EventChannel
from segue.controller.events import JobEnded, JobStarted, ModeChanged
from segue.core.actions import PermissionMode
from segue.core.errors import UsageError
from segue.core.events import CommandOutput, Notice
from segue.core.messages import Part
from segue.host.paths import find_project_root

if TYPE_CHECKING:
    from segue.commands.base import Console

T = TypeVar("T")

BUSY_MESSAGE = "The session is busy. Wait for the current operation, or interrupt it."

_READ_ONLY_MODES: tuple[PermissionMode, ...] = ("no_edit", "plan")
_ALL_MODES: tuple[PermissionMode, ...] = ("default", "yes", *_READ_ONLY_MODES)
# Plan mode precedes "yes", so that cycling to it never passes through automatic approval.
_NEXT_MODE: dict[PermissionMode, PermissionMode] = {"default": "plan", "plan": "yes"}


class ActiveSession:
    """The state behind a `SessionController`, and the `CommandContext` of slash commands."""

    agent: Agent  # Set by `open_session`.

    def __init__(self, options: AgentOptions, channel: EventChannel) -> None:
        self.options, self._channel = options, channel
        self.is_finished = False
        self.model_catalog: dict[str, list[str]] = {}
        self._project: ProjectContext | None = None
        self._job: asyncio.Task[Any] | None = None
        self._job_ended_event = asyncio.Event()
        self._trust_prompted_roots: set[str] = set()
        self._exit_stack = contextlib.AsyncExitStack()

    @property
    def console(self) -> "Console":
        return self._channel

    @property
    def project(self) -> ProjectContext:
        """The project of the agent. A non-interactive session opens it only on first use."""
        if self._project is None:
            self._project = _open_agent_project(self.agent, self.options, self._exit_stack)
        return self._project

    @property
    def new_session_options(self) -> AgentOptions:
        """The options of a new session with the same directory and target."""
        target = self.agent.target
        return replace(
            self.options,
            resume=None,
            latest=False,
            name=None,
            skills=(),
            directory=self.agent.workspace.directory,
            on=target.name,
            model=target.model,
        )

    @property
    def available_modes(self) -> tuple[PermissionMode, ...]:
        """The modes that the settings permit. Leaving plan mode returns to the first."""
        return _ALL_MODES if self.agent.settings.defaults.edit else _READ_ONLY_MODES

    @property
    def has_job(self) -> bool:
        return self._job is not None

    async def open_session(self) -> None:
        """Open the agent. An interactive session prompts for a missing session id or target."""
        options = self.options
        if options.interactive and options.resume == "":
            from segue.commands.sessions import select_session

            with open_project(options.directory, options.flags) as project:
                info = await select_session(self._channel, project)
            options = replace(options, resume=info.name if info else None)
        try:
            await self._replace_agent(options)
        except NoTargetError:
            if not options.interactive:
                raise
            from segue.commands.provider_setup import run_initial_setup

            with open_project(options.directory, options.flags) as project:
                if not (target_name := await run_initial_setup(self._channel, project)):
                    raise
            await self._replace_agent(replace(options, on=target_name))

    async def reopen_session(self, options: AgentOptions) -> None:
        """Open the session that `options` describe. On failure the current session stays open."""
        previous_agent = self.agent
        await self._replace_agent(options)
        is_same_project = previous_agent.workspace.project_root == self.agent.workspace.project_root
        if is_same_project and previous_agent.settings.defaults == self.agent.settings.defaults:
            self.agent.mode = previous_agent.mode
        self._channel.on_session_changed()

    async def close(self) -> None:
        await self._exit_stack.aclose()

    def set_mode(self, mode: PermissionMode) -> None:
        if mode not in self.available_modes:
            cause = ": editing is disabled (--no-edit, or edit = false)" * (mode in _ALL_MODES)
            modes = ", ".join(self.available_modes)
            raise UsageError(f"Cannot set mode {mode!r}{cause}. Available modes: {modes}.")
        self.agent.mode = mode
        self._channel.emit(ModeChanged(mode))

    def cycle_mode(self) -> None:
        mode = self.agent.mode
        if self.available_modes == _READ_ONLY_MODES:
            self.set_mode("no_edit" if mode == "plan" else "plan")
        else:
            self.set_mode(_NEXT_MODE.get(mode, "default"))

    async def run_job(self, operation: Coroutine[Any, Any, T]) -> T | None:
        """Run `operation` exclusively and return its result, or None if it was cancelled."""
        if self._job or self.agent.is_busy:
            operation.close()
            raise UsageError(BUSY_MESSAGE)
        self._job = job = asyncio.create_task(operation)
        try:
            self._channel.emit(JobStarted())
            await asyncio.wait([job])
        finally:
            self.cancel_job()  # The job is still running only if the caller was cancelled.
            await asyncio.wait([job])
            self._job = None
            self._job_ended_event.set()
            self._channel.emit(JobEnded())
        return None if job.cancelled() else job.result()

    async def wait_for_job_end(self) -> None:
        """Wait until the running job has ended and `run_job` accepts another."""
        while self._job:
            self._job_ended_event.clear()
            await self._job_ended_event.wait()

    def cancel_job(self) -> bool:
        """Cancel the running job. Return False if no job is running or cancellation is pending."""
        return bool(self._job and not self._job.cancelling() and self._job.cancel())

    async def stop_job(self) -> None:
        """Cancel the running job, if any, and wait until it has ended."""
        if job := self._job:
            self.cancel_job()
            await asyncio.wait([job])

    def print_output(self, *outputs: CommandOutput) -> None:
        for output in outputs:
            self._channel.print_output(output)

    def authorize_and_record_attachment(self, path: str) -> None:
        """Raise `UsageError` if the file at `path` may not be sent; otherwise record it as read."""
        from segue.tools.attachments import authorize_and_record_attachment

        authorize_and_record_attachment(self.agent.executor.context, path)

    def read_attachment(self, path: str) -> Part:
        directory = self.agent.workspace.directory
        return read_attachment(
            path, directory, self._show_warning, self.authorize_and_record_attachment
        )

    def build_prompt(self, text: str) -> tuple[Part, ...]:
        """Return `text` followed by the files that it mentions as `@path`."""
        directory = self.agent.workspace.directory
        return tuple(
            build_prompt_parts(
                [text], directory, self._show_warning, self.authorize_and_record_attachment
            )
        )

    def _show_warning(self, text: str) -> None:
        self._channel.show_event(Notice(text))

    async def _replace_agent(self, options: AgentOptions) -> None:
        if options.interactive:
            await self._prompt_for_trust(options.directory or os.curdir)
        async with contextlib.AsyncExitStack() as stack:
            agent = await stack.enter_async_context(open_agent(options, self._channel))
            project = _open_agent_project(agent, options, stack) if options.interactive else None
            self.agent, self._project = agent, project
            previous_stack, self._exit_stack = self._exit_stack, stack.pop_all()
        await previous_stack.aclose()

    async def _prompt_for_trust(self, directory: str) -> None:
        from segue.tools.custom.trust_prompt import prompt_for_trust

        root = find_project_root(os.path.realpath(os.path.expanduser(directory)))
        if root not in self._trust_prompted_roots:
            self._trust_prompted_roots.add(root)
            await prompt_for_trust(root, self._channel)


def _open_agent_project(
    agent: Agent, options: AgentOptions, stack: contextlib.AsyncExitStack
) -> ProjectContext:
    project = stack.enter_context(open_project(agent.workspace.directory, options.flags))
    project.settings = agent.settings  # Shared, so that a server added later is visible to both.
    return project
