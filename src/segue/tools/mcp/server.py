"""The cached tool list and connection lifecycle of an MCP server."""

import asyncio
import contextlib
import importlib
import os
import time
from collections.abc import AsyncIterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import msgspec
from msgspec import field

from segue.core.errors import ToolError
from segue.core.events import Frontend, Notice
from segue.core.messages import Json, ToolSpec
from segue.host.cache import read_cache, write_cache
from segue.tools.custom.declarations import get_cache_name
from segue.tools.mcp.spec import McpServerSpec

if TYPE_CHECKING:
    from segue.tools.mcp.connection import McpConnection
    from segue.tools.mcp.results import McpResult


_CACHE_TTL_SECONDS = 24 * 3600  # A cached tool list within this TTL needs no connection.
_STARTUP_NOTICE_DELAY_SECONDS = 3
_PROBE_TIMEOUT_SECONDS = 5


class _CachedToolList(msgspec.Struct, frozen=True):
    timestamp: float = field(name="time")
    tools: list[ToolSpec]  # With the server's unprefixed names.
    schema_errors: list[str] = field(name="dropped")  # One per tool without a portable schema.


class _ConnectionState:
    """The state of one connection, whose task must both open and close the SDK client."""

    def __init__(self) -> None:
        self.connection: McpConnection | None = None
        self.attempt_finished_event = asyncio.Event()  # Set when connecting succeeds or fails.
        self.close_requested_event = asyncio.Event()


class McpServerHandle:
    """Connects to one MCP server on demand, and disconnects after its `keepalive` period."""

    def __init__(self, spec: McpServerSpec, frontend: Frontend) -> None:
        self.spec = spec
        self.declaration = spec.declaration
        self.name = spec.declaration.name
        self._frontend = frontend
        self.connection_error: str | None = None  # From the most recent connection attempt.
        project_key = os.fsencode(spec.workspace.project_root) if spec.origin == "project" else b""
        self._cache_name = get_cache_name(msgspec.json.encode(spec.declaration) + project_key)
        self._tool_list = read_cache(self._cache_name, _CachedToolList)
        self._state: _ConnectionState | None = None
        self._tasks: dict[_ConnectionState, asyncio.Task[None]] = {}
        self._reference_count = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    @property
    def tools(self) -> list[ToolSpec]:
        """The most recently listed tools, possibly from the cache of an earlier run."""
        return self._tool_list.tools if self._tool_list else []

    @property
    def schema_errors(self) -> list[str]:
        return self._tool_list.schema_errors if self._tool_list else []

    def is_read_only(self, tool_name: str) -> bool:
        """Return whether the user marked `tool_name` read-only. Server hints are untrusted."""
        read_only = self.declaration.read_only
        return (
            read_only
            if isinstance(read_only, bool)
            else any(fnmatchcase(tool_name, pattern) for pattern in read_only)
        )

    def preconnect_server(self) -> None:
        """Connect in the background if the server is pinned or its tool list is stale."""
        is_stale = (
            not self._tool_list or time.time() - self._tool_list.timestamp > _CACHE_TTL_SECONDS
        )
        if not (self._state or self.connection_error) and (is_stale or self.declaration.pin):
            self._start_connection()

    async def refresh_tools(self) -> None:
        async with self._acquire_connection():
            pass

    async def call_tool(
        self, tool_name: str, arguments: Json, timeout_seconds: float
    ) -> "McpResult":
        async with self._acquire_connection() as connection:
            if all(tool_name != spec.name for spec in self.tools):
                raise ToolError(f"{self.name} has no tool '{tool_name}'. Search with mcp_find.")
            return await connection.call_tool(tool_name, arguments, timeout_seconds)

    async def close(self) -> None:
        self._close_connection()
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    @contextlib.asynccontextmanager
    async def _acquire_connection(self) -> AsyncIterator["McpConnection"]:
        self._reference_count += 1
        try:
            if (
                self._reference_count == 1
                and self._state
                and (existing_connection := self._state.connection)
            ):
                await self._probe_connection(existing_connection)
            state = self._state or self._start_connection()
            notice = Notice(f"Waiting for the MCP server {self.name} to start.")
            loop = asyncio.get_running_loop()
            timer = loop.call_later(
                _STARTUP_NOTICE_DELAY_SECONDS, self._frontend.show_event, notice
            )
            try:
                await state.attempt_finished_event.wait()
            finally:
                timer.cancel()
            if not state.connection:
                raise ToolError(
                    f"The MCP server {self.name} is not available: {self.connection_error}"
                )
            yield state.connection
        finally:
            self._reference_count -= 1
            self._reset_idle_timer()

    async def _probe_connection(self, connection: "McpConnection") -> None:
        """Disconnect if `connection` fails to list tools within `_PROBE_TIMEOUT_SECONDS`.

        The probe precedes a call because calls are never retried.
        """
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                await self._update_tool_list(connection)
        except (ToolError, TimeoutError):
            self._close_connection()

    def _start_connection(self) -> _ConnectionState:
        state = self._state = _ConnectionState()
        self._tasks[state] = asyncio.create_task(self._run_connection(state))
        self._tasks[state].add_done_callback(lambda _: self._tasks.pop(state))
        return state

    async def _run_connection(self, state: _ConnectionState) -> None:
        try:
            await asyncio.to_thread(importlib.import_module, f"{__package__}.connection")
            from segue.tools.mcp.connection import connect_server

            async with connect_server(self.spec, self.declaration.startup_timeout) as connection:
                await self._update_tool_list(connection)
                connection.mark_connection_established()
                state.connection, self.connection_error = connection, None
                state.attempt_finished_event.set()
                self._reset_idle_timer()
                await state.close_requested_event.wait()
        except ToolError as error:
            if not state.connection and self.connection_error != str(error):
                self.connection_error = str(error)
                label = f"{self.name} ({self.declaration.display_address})"
                self._frontend.show_event(Notice(f"The MCP server {label} is skipped: {error}"))
        finally:
            state.attempt_finished_event.set()
            if self._state is state:
                self._state = None

    async def _update_tool_list(self, connection: "McpConnection") -> None:
        old_list, new_list = (
            self._tool_list,
            _CachedToolList(time.time(), *await connection.list_tools()),
        )
        for reason in new_list.schema_errors:
            if reason not in self.schema_errors:
                self._frontend.show_event(Notice(reason))
        is_unchanged = old_list and (old_list.tools, old_list.schema_errors) == (
            new_list.tools,
            new_list.schema_errors,
        )
        if not (
            old_list
            and is_unchanged
            and new_list.timestamp - old_list.timestamp < _CACHE_TTL_SECONDS
        ):
            self._tool_list = new_list
            write_cache(self._cache_name, new_list)

    def _reset_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._state and self._state.connection and not self.declaration.pin:
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self.declaration.keepalive, self._disconnect_if_idle)

    def _disconnect_if_idle(self) -> None:
        if not self._reference_count:
            self._close_connection()

    def _close_connection(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        state, self._state = self._state, None
        if state and state.connection:
            state.close_requested_event.set()
        elif state:
            self._tasks[state].cancel()
