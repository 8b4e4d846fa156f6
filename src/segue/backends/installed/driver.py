"""Base classes of the installed agents' drivers: process management and error translation."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, ClassVar

from msgspec import Struct

from segue.backends.installed.environment import build_agent_environment, list_withheld_keys
from segue.backends.installed.event_adapter import EventAdapter, mask_secrets
from segue.config.settings import Settings
from segue.core.actions import PermissionMode
from segue.core.errors import FailureKind, ProviderError
from segue.core.messages import Json, Part, StopReason
from segue.core.text import truncate_to_line
from segue.core.traces import RateLimitWindow
from segue.host.child_process import ChildProcess
from segue.host.jsonrpc import METHOD_NOT_FOUND, DisconnectedError, JsonRpcConnection, RpcError
from segue.providers.model_list import ListedModel
from segue.providers.request_view import ProjectedMessage
from segue.providers.targets import (
    AGENT_DEFAULT_MODEL,
    Target,
    find_agent_program,
    format_not_installed_error,
)

REQUEST_TIMEOUT_SECONDS = 60  # for requests that do not call a model
_TOOL_CALL_TIMEOUT_FACTOR = 4  # multiplies the idle timeout; a build can run long without output
_MALFORMED_MESSAGE_ERRORS = (LookupError, TypeError, AttributeError, ValueError, OverflowError)


class LaunchConfig(Struct, frozen=True, kw_only=True):
    """The configuration of an agent process. A different configuration needs a new process."""

    directory: str
    mode: PermissionMode = "default"
    system_prompt: str = ""
    tool_names: frozenset[str] = frozenset()  # the segue tools whose equivalents the agent may use
    hidden_paths: tuple[str, ...] = ()  # credential files inside `directory`

    @property
    def is_read_only(self) -> bool:
        return self.mode in ("no_edit", "plan") or not self.tool_names


class AgentDriver:
    """Controls one agent process, which holds one conversation."""

    supports_history_injection: ClassVar[bool] = True  # such an agent also retains a failed prompt
    supports_ephemeral_sessions: ClassVar[bool] = True  # it can run without saving the conversation
    capabilities: ClassVar[tuple[str, ...]]
    ungated_actions: ClassVar[str]  # describes what the permission gate cannot check
    tested_versions: ClassVar[tuple[str, ...]] = ()  # oldest first; any other is verified once

    def __init__(self, target: Target, settings: Settings, launch_config: LaunchConfig) -> None:
        self.target, self.settings, self.launch_config = target, settings, launch_config
        self.model = None if target.model == AGENT_DEFAULT_MODEL else target.model
        self.native_id = ""
        self.version = ""  # set after startup, if the program reports a version
        self.pending_notices: list[str] = []  # shown before the next prompt
        self.context_window: int | None = None
        self.usage_windows: list[RateLimitWindow] = []
        self.is_resumable = settings.defaults.auto_save or not self.supports_ephemeral_sessions
        # The secret variables that the agent's configuration names.
        self.required_variables: tuple[str, ...] = ()
        self._process: ChildProcess | None = None
        self._warned_windows: set[str] = set()

    async def is_signed_in(self) -> bool:
        """Start the agent process and return whether the agent is signed in.

        Call only one of `is_signed_in`, `list_models` and `open_conversation` on a driver, because
        each starts a process.
        """
        raise NotImplementedError

    async def list_models(self) -> list[ListedModel]:
        raise NotImplementedError

    async def open_conversation(self, native_id: str | None) -> None:
        """Resume the conversation `native_id`, or start a new one if `native_id` is None."""
        raise NotImplementedError

    async def inject_history(self, messages: Sequence[ProjectedMessage]) -> None:
        raise NotImplementedError

    def send_prompt(self, parts: Sequence[Part]) -> None:
        raise NotImplementedError

    async def handle_next_message(self, adapter: EventAdapter) -> StopReason | None:
        """Pass the next message to `adapter`. Return the stop reason if the prompt ended."""
        raise NotImplementedError

    def interrupt_prompt(self) -> None:
        raise NotImplementedError

    @property
    def can_edit_without_approval(self) -> bool:
        """Whether the agent can change files without a call through the permission gate."""
        return False

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.exit_code is None

    async def close(self, *, is_graceful: bool = True) -> None:
        if self._process:
            await self._process.close(is_graceful=is_graceful)

    async def run_until_stop(self, adapter: EventAdapter) -> StopReason:
        async with self.translate_errors(None):
            while (stop_reason := await self.handle_next_message(adapter)) is None:
                if adapter.call_count:
                    self._warn_if_near_limit(adapter)
            return stop_reason

    def _warn_if_near_limit(self, adapter: EventAdapter) -> None:
        """Warn through `adapter` once for each usage window that reaches `quota_warn_percent`.

        The check runs during a prompt, because a long prompt can exhaust the limit.
        """
        for window in self.usage_windows:
            is_near_limit = self.settings.defaults.quota_warn_percent <= window.used_percent < 100
            if is_near_limit and window.name not in self._warned_windows:
                self._warned_windows.add(window.name)
                adapter.emit_notice(
                    f"{window.used_percent:.0f}% of its {window.name} usage limit is used."
                )

    @contextlib.asynccontextmanager
    async def translate_errors(
        self, timeout_seconds: float | None = REQUEST_TIMEOUT_SECONDS
    ) -> AsyncIterator[None]:
        """Limit the block to `timeout_seconds`, and convert its failures to `ProviderError`.

        A timeout, a disconnect or a malformed message also closes the process.
        """
        try:
            async with asyncio.timeout(timeout_seconds):
                yield
        except RpcError as error:
            raise self.convert_rpc_error(error) from None
        except TimeoutError:
            await self.close(is_graceful=False)
            idle_seconds = self.settings.defaults.idle_timeout_seconds
            timeout_text = (
                f"{timeout_seconds:g} s"
                if timeout_seconds
                else f"idle_timeout_seconds={idle_seconds:g}"
            )
            cause = f"no message from the agent within {timeout_text}; the process was terminated"
            raise self.create_error("transient", cause) from None
        except DisconnectedError as error:
            await self.close()
            assert self._process
            reason = self._process.stderr_tail[-300:] or str(error)
            raise self.create_error(
                "transient", f"the process exited ({self._process.exit_code}): {reason}"
            ) from None
        except _MALFORMED_MESSAGE_ERRORS as error:
            await self.close(is_graceful=False)
            message = f"the agent sent a malformed message ({error!r}); try another agent version"
            raise self.create_error("transient", message) from error

    def convert_rpc_error(self, error: RpcError) -> ProviderError:
        return self.create_error("rejected", str(error))

    def create_error(self, kind: FailureKind, message: str, resets_at: float = 0) -> ProviderError:
        message = truncate_to_line(mask_secrets(message, self.settings), 400).rstrip(".")
        if kind == "auth":
            message += f". Run `{self.target.server.command[0]}` and sign in there"
            if keys_text := ", ".join(list_withheld_keys(self.target.server, self.settings)):
                table_header = f"[servers.{self.target.origin.server}]"
                message += (
                    f". segue withheld {keys_text}; pass_env under {table_header} forwards a key"
                )
        reset_times = (
            window.resets_at for window in self.usage_windows if window.used_percent >= 100
        )
        wait_seconds = max([resets_at, *reset_times]) - time.time() if kind == "quota" else 0
        if wait_seconds > 0:
            # The agent's message would duplicate the reset time in the recovery hint.
            message = "the usage limit is reached"
        return ProviderError(
            kind,
            message,
            retry_after_seconds=wait_seconds if wait_seconds > 0 else None,
            is_retryable=False,
        )

    def create_idle_timeout(self, adapter: EventAdapter) -> asyncio.Timeout:
        idle_seconds = self.settings.defaults.idle_timeout_seconds
        return asyncio.timeout(
            idle_seconds * _TOOL_CALL_TIMEOUT_FACTOR if adapter.has_running_calls else idle_seconds
        )

    async def spawn_process(self, *arguments: str, **variables: str) -> ChildProcess:
        server = self.target.server
        if (path := find_agent_program(server, self.launch_config.directory)) is None:
            raise self.create_error("rejected", format_not_installed_error(self.target))
        if settings_path := next(
            _find_project_files(self.launch_config.directory, server.project_settings), None
        ):
            raise self.create_error(
                "rejected",
                f"the agent was not started, because it would execute {settings_path} without "
                "approval. To allow that, set project_settings = [] under "
                f"[servers.{self.target.origin.server}]",
            )
        env = build_agent_environment(server, self.settings, self.required_variables)
        env |= {"PWD": self.launch_config.directory} | variables | server.env
        argv = [path, *server.command[1:], *arguments]
        self._process = await ChildProcess.start_process(argv, self.launch_config.directory, env)
        return self._process


def parse_version(text: object) -> str:
    """Return the first version number in `text`, or "". The result is safe in a file name."""
    match = re.search(r"\d+\.\d+\.\d+[\w.+-]*", str(text)[:100], re.ASCII)
    return match[0] if match else ""


def _find_project_files(directory: str, names: Sequence[str]) -> Iterator[str]:
    """Yield the existing `names` in `directory` and its parents, excluding the home directory."""
    home_directory = os.path.realpath(os.path.expanduser("~"))
    while directory not in (home_directory, os.sep):
        yield from filter(os.path.lexists, (os.path.join(directory, name) for name in names))
        directory = os.path.dirname(directory)


class RpcMessage(Struct):
    """An agent's notification or request, or a response labelled with its request's method."""

    method: str
    params: Json
    reply: asyncio.Future[Any] | None = None


class RpcAgentDriver(AgentDriver):
    """A JSON-RPC driver that handles the agent's messages sequentially, in arrival order."""

    connection: JsonRpcConnection

    def __init__(self, target: Target, settings: Settings, launch_config: LaunchConfig) -> None:
        super().__init__(target, settings, launch_config)
        self._message_queue: asyncio.Queue[RpcMessage | Exception] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def handle_notification(
        self, message: RpcMessage, adapter: EventAdapter
    ) -> StopReason | None:
        raise NotImplementedError

    async def handle_request(self, message: RpcMessage, adapter: EventAdapter) -> Json | None:
        """Return the result of the request `message`, or None if its method is unsupported."""
        raise NotImplementedError

    async def handle_next_message(self, adapter: EventAdapter) -> StopReason | None:
        assert self._message_queue
        async with self.create_idle_timeout(adapter):
            message = await self._message_queue.get()
        if isinstance(message, Exception):
            raise message
        if message.reply is None:
            if stop_reason := await self.handle_notification(message, adapter):
                self._message_queue = None
            return stop_reason
        result = None
        try:
            result = await self.handle_request(message, adapter)
        finally:
            if not message.reply.done():
                message.reply.set_result(result)
        return None

    async def open_connection(self) -> None:
        self.connection = JsonRpcConnection(
            (await self.spawn_process()).stream, self._on_request, self._on_notification
        )
        self._tasks.add(asyncio.create_task(self._read_messages()))

    def start_prompt(self, method: str, params: Json) -> None:
        """Start a prompt by sending `method` with `params`, and discard all queued messages."""
        self._message_queue = asyncio.Queue()
        self.send_request(method, params)

    def send_request(self, method: str, params: Json) -> None:
        """Send the request `method` with `params`, and enqueue its response or error on arrival."""

        async def await_response() -> None:
            try:
                self._enqueue_message(
                    RpcMessage(method, await self.connection.send_request(method, params))
                )
            except (RpcError, DisconnectedError) as error:
                self._enqueue_message(error)

        self._tasks.add(task := asyncio.create_task(await_response()))
        task.add_done_callback(self._tasks.discard)

    async def _read_messages(self) -> None:
        try:
            await self.connection.dispatch_messages()
            self._enqueue_message(
                DisconnectedError("the connection closed without an error message")
            )
        except DisconnectedError as error:
            self._enqueue_message(error)

    def _enqueue_message(self, item: RpcMessage | Exception) -> None:
        if self._message_queue:
            self._message_queue.put_nowait(item)

    def _on_notification(self, method: str, params: Json) -> None:
        self._enqueue_message(RpcMessage(method, params))

    async def _on_request(self, method: str, params: Json) -> Any:
        self._enqueue_message(
            RpcMessage(method, params, reply := asyncio.get_running_loop().create_future())
        )
        if self._message_queue is None or (result := await reply) is None:
            raise RpcError(METHOD_NOT_FOUND, f"segue does not support the method {method}")
        return result
