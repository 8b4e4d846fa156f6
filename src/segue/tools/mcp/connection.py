"""Connections to MCP servers through the official SDK."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx2
import mcp_types
from mcp import Client
from mcp.client import oauth
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage

from segue.core.errors import ToolError
from segue.core.messages import Json, ToolSpec
from segue.core.text import replace_surrogates, truncate_to_line
from segue.host.child_process import ChildProcess
from segue.host.jsonrpc import MAX_LINE_BYTES
from segue.host.paths import create_private_directory
from segue.host.secrets import MASK
from segue.providers.json_schema import make_schema_portable
from segue.tools.mcp import launcher, results
from segue.tools.mcp.http_client import create_http_client
from segue.tools.mcp.spec import McpServerSpec
from segue.version import __version__

_MAX_PAGES = 100

# The SDK's log records contain URLs and raw messages. This module reports errors itself, masked.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class McpConnection:
    """An SDK client for one server. Failures are raised as `ToolError`, with secrets masked."""

    def __init__(self, server: McpServerSpec, deadline: asyncio.Timeout) -> None:
        self._server, self._deadline = server, deadline
        self._config = launcher.expand_config(server)
        self._secrets = {
            is_definite_only: launcher.collect_config_secrets(
                server, is_definite_only=is_definite_only
            )
            for is_definite_only in (True, False)
        }
        self._secret_masker = server.settings.create_secret_masker()
        self._child: ChildProcess | None = None
        self._schemas: Json = {}  # Unmodified input schemas by tool name.
        # Includes the handshake. A server with a pending request gets no graceful shutdown.
        self._pending_request_count = 1

    def mark_connection_established(self) -> None:
        self._deadline.reschedule(None)
        self._pending_request_count = 0

    async def list_tools(self) -> tuple[list[ToolSpec], list[str]]:
        """Return `(specs, schema_errors)`, with one error per tool without a portable schema."""
        tools: dict[str, ToolSpec] = {}
        schema_errors, cursor = [], None
        for _ in range(_MAX_PAGES if self._client.server_capabilities.tools else 0):
            try:
                page = await self._client.list_tools(cursor=cursor)
            except Exception as error:
                raise self.convert_error(error) from None
            for tool in page.tools:
                try:
                    schema = results.map_string_values(
                        make_schema_portable(self._schemas[tool.name]), self._mask_definite_secrets
                    )
                    description = self._mask_definite_secrets(tool.description or "")
                    tools[tool.name] = ToolSpec(tool.name, description, schema)
                except ValueError as error:
                    name = f"{self._config.name}.{tool.name}"
                    reason = self._mask_secrets(str(error))
                    schema_errors.append(f"Skipped the tool {name}: {reason}.")
            if not (cursor := page.next_cursor):
                break
        return [tools[name] for name in sorted(tools)], schema_errors

    async def call_tool(
        self, tool_name: str, arguments: Json, timeout_seconds: float
    ) -> results.McpResult:
        self._pending_request_count += 1
        try:
            async with asyncio.timeout(timeout_seconds):
                result = await self._client.call_tool(tool_name, arguments)
        except TimeoutError:
            raise ToolError(
                f"{tool_name} timed out after timeout_seconds={timeout_seconds:g}; "
                "the outcome is unknown."
            ) from None
        except Exception as error:
            message = str(self.convert_error(error))
            if isinstance(error, ConnectionClosedError):
                message = f"The connection closed, so the outcome is unknown: {message}"
            raise ToolError(message) from None
        self._pending_request_count -= 1
        return results.convert_result(result, self._mask_definite_secrets)

    def convert_error(self, error: BaseException) -> ToolError:
        error = _unwrap_exception_group(error)
        if isinstance(error, oauth.AuthorizationRequiredError):
            return ToolError(f"sign-in is required. Run `segue mcp login {self._config.name}`.")
        text = str(error.__cause__ or error) or type(error).__name__
        if self._deadline.expired():
            text = f"no response within startup_timeout={self._config.startup_timeout:g} seconds"
        stderr_tail = self._mask_secrets(self._child.stderr_tail) if self._child else ""
        stderr_note = (
            f" Last stderr output: {truncate_to_line(stderr_tail[-300:], 300)}"
            if stderr_tail
            else ""
        )
        return ToolError(
            f"{truncate_to_line(self._mask_secrets(text), 500).rstrip('.')}.{stderr_note}"
        )

    async def open_session(self, stack: contextlib.AsyncExitStack, *, can_sign_in: bool) -> None:
        # Some older servers exit or hang on the newer handshake, so the legacy one is tried first.
        try:
            await self._open_client(stack, "legacy", can_sign_in=can_sign_in)
        except Exception as error:
            cause = _unwrap_exception_group(error)
            if not isinstance(cause, MCPError) or isinstance(cause, ConnectionClosedError):
                raise
            await self._open_client(stack, "auto", can_sign_in=can_sign_in)

    async def _open_client(
        self, stack: contextlib.AsyncExitStack, mode: str, *, can_sign_in: bool
    ) -> None:
        config = self._config
        transport = (
            self._open_stdio_transport()
            if config.type == "stdio"
            else self._open_http_transport(can_sign_in=can_sign_in)
        )
        client = Client(
            transport,
            mode=mode,
            cache=None,
            middleware=[self._capture_schemas],
            validate_tool_results=False,
            client_info=mcp_types.Implementation(name="segue", version=__version__),
        )
        self._client = await stack.enter_async_context(client)

    async def _capture_schemas(self, message: Any, call_next: Any) -> Any:
        """Return the result of `call_next(message)`, recording the input schemas in a tool list.

        Invalid schemas are replaced, because one would make the SDK reject the whole list.
        """
        result = await call_next(message)
        for tool in result.get("tools", ()) if message.method == "tools/list" else ():
            tool.pop("outputSchema", None)
            schema = self._schemas[tool["name"]] = tool.get("inputSchema") or {}
            if not _is_object_schema(schema):
                tool["inputSchema"] = {"type": "object"}
        return result

    @contextlib.asynccontextmanager
    async def _open_http_transport(self, *, can_sign_in: bool) -> AsyncIterator[Any]:
        url, headers = self._config.url, self._config.headers
        has_token = "authorization" in map(str.lower, headers)
        auth = None if has_token else create_oauth_auth(self._server, can_sign_in=can_sign_in)
        if self._config.type == "sse":
            async with sse_client(
                url,
                headers,
                auth=auth,
                httpx_client_factory=create_http_client,
                max_sse_event_size=MAX_LINE_BYTES,
            ) as streams:
                yield streams
            return
        timeout = httpx2.Timeout(30, read=None)  # `call_tool` applies its own timeout.
        http_client = create_http_client(headers, timeout, auth)
        http_client.event_hooks["response"].append(_limit_response_size)
        async with (
            http_client,
            streamable_http_client(
                url, http_client=http_client, max_sse_event_size=MAX_LINE_BYTES
            ) as streams,
        ):
            yield streams

    @contextlib.asynccontextmanager
    async def _open_stdio_transport(self) -> AsyncIterator[Any]:
        """Start the server process and yield its message streams.

        The SDK's stdio transport would leave the server running if segue were killed.
        """
        child = self._child = await launcher.start_server_process(self._server, self._config)
        incoming_writer, incoming_reader = anyio.create_memory_object_stream[SessionMessage](0)
        outgoing_writer, outgoing_reader = anyio.create_memory_object_stream[SessionMessage](0)

        async def receive_messages() -> None:
            with incoming_writer:
                while (raw_message := await child.stream.receive_message()) is not None:
                    with contextlib.suppress(ValueError):  # Servers also write JSON log lines.
                        message = mcp_types.jsonrpc_message_adapter.validate_python(raw_message)
                        await incoming_writer.send(SessionMessage(message))

        async def send_messages() -> None:
            with outgoing_reader:
                async for outgoing_message in outgoing_reader:
                    child.stream.send_message(
                        outgoing_message.message.model_dump(
                            mode="json", by_alias=True, exclude_unset=True
                        )
                    )

        tasks = [asyncio.create_task(receive_messages()), asyncio.create_task(send_messages())]
        try:
            with incoming_reader, outgoing_writer:
                yield incoming_reader, outgoing_writer
        finally:
            for task in tasks:
                task.cancel()
            await child.close(is_graceful=not self._pending_request_count)
            await asyncio.gather(*tasks, return_exceptions=True)

    def _mask_definite_secrets(self, text: str) -> str:
        return self._mask_secrets(text, is_definite_only=True)

    def _mask_secrets(self, text: str, *, is_definite_only: bool = False) -> str:
        for secret in self._secrets[is_definite_only]:
            text = text.replace(secret, MASK)
        return replace_surrogates(self._secret_masker.redact_text(text))


@contextlib.asynccontextmanager
async def connect_server(
    server: McpServerSpec, timeout_seconds: float, *, can_sign_in: bool = False
) -> AsyncIterator[McpConnection]:
    """Yield a connection to `server`. If `can_sign_in`, OAuth may open a browser.

    `timeout_seconds` applies until `mark_connection_established` is called.
    """
    connection = McpConnection(server, deadline := asyncio.timeout(timeout_seconds))
    try:
        async with deadline, contextlib.AsyncExitStack() as stack:
            await connection.open_session(stack, can_sign_in=can_sign_in)
            yield connection
    except Exception as error:
        cause = _unwrap_exception_group(error)
        raise (cause if isinstance(cause, ToolError) else connection.convert_error(error)) from None


def create_oauth_auth(server: McpServerSpec, *, can_sign_in: bool = False) -> oauth.UserAuth:
    """Return the OAuth handler that holds the user's tokens for the URL of `server`."""
    store = oauth.FileOAuthStore(
        os.path.join(create_private_directory(server.workspace.home_directory), "oauth"),
        encryption_key=None,
    )
    handler = oauth.authorize_in_browser if can_sign_in else None
    app = oauth.OAuthApp(
        "segue", store=store, authorization_handler=handler, http_client_factory=create_http_client
    )
    return app.auth(launcher.expand_config(server).url, user_id="local")


class _SizeLimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        remaining_bytes = MAX_LINE_BYTES
        async for chunk in self._stream:
            if (remaining_bytes := remaining_bytes - len(chunk)) < 0:
                raise httpx2.ReadError(
                    f"the response exceeds the limit of {MAX_LINE_BYTES >> 20} MiB"
                )
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _limit_response_size(response: httpx2.Response) -> None:
    """Limit the body size of a non-SSE `response`, which the SDK would read without a limit."""
    is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
    if not is_stream and isinstance(response.stream, httpx2.AsyncByteStream):
        response.stream = _SizeLimitedStream(response.stream)


def _is_object_schema(schema: object) -> bool:
    match schema:
        case {"type": "object", "properties": dict(properties), **keywords}:
            has_object_properties = all(
                isinstance(subschema, dict) for subschema in properties.values()
            )
            return has_object_properties and isinstance(keywords.get("required", []), list)
    return False


def _unwrap_exception_group(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
