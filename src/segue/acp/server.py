"""Dispatch of ACP requests and notifications."""

import asyncio
import os
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from segue.acp.frontend import AcpFrontend
from segue.acp.prompts import parse_prompt
from segue.acp.session import AcpSession
from segue.controller import AgentOptions, open_project
from segue.controller.tool_access import McpServerConfig, add_mcp_servers
from segue.core.messages import Json
from segue.host.jsonrpc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    JsonLineStream,
    JsonRpcConnection,
    RpcError,
)
from segue.version import __version__

T = TypeVar("T")

_RESOURCE_NOT_FOUND = -32002
_MAX_LISTED_SESSIONS = 500
_INITIALIZE_RESULT = {
    "protocolVersion": 1,
    "agentInfo": {"name": "segue", "version": __version__},
    "authMethods": [],
    "agentCapabilities": {
        "loadSession": True,
        "promptCapabilities": {"image": True, "embeddedContext": True},
        "mcpCapabilities": {"http": True, "sse": True},
        "sessionCapabilities": {"list": {}, "close": {}},
    },
}


class AcpServer:
    """Serves the sessions of one ACP client over a JSON-RPC connection."""

    def __init__(
        self, options: AgentOptions, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._options, self._writer = options, writer
        self._connection = JsonRpcConnection(
            JsonLineStream(reader, writer), self._on_request, self._on_notification
        )
        self._sessions: dict[str, AcpSession] = {}
        self._close_tasks: set[asyncio.Task[None]] = set()

    async def serve_requests(self) -> None:
        """Serve until the client disconnects, then cancel all turns and close all sessions."""
        try:
            await self._connection.dispatch_messages(should_report_parse_errors=True)
        finally:
            await asyncio.gather(
                *self._close_tasks, *map(self._close_session, list(self._sessions))
            )

    async def _on_request(self, method: str, params: Json) -> Any:
        match method:
            case "initialize":
                return _INITIALIZE_RESULT
            case "session/new":
                return await self._create_session(params)
            case "session/load":
                return await self._load_session(params)
            case "session/list":
                return {"sessions": self._list_sessions(params)}
            case "session/prompt":
                acp_session = self._get_session(params)
                parsed_prompt = parse_prompt(
                    _parse_field(params, "prompt", list[Json]), acp_session.authorize_attachment
                )
                return {"stopReason": await acp_session.run_prompt(*parsed_prompt)}
            case "session/set_mode":
                self._get_session(params).set_mode(_parse_field(params, "modeId", str))
                return {}
            case "session/set_config_option":
                return await self._set_config_option(params)
            case "session/close":
                await self._close_session(self._get_session(params).frontend.session_id)
                return {}
        raise RpcError(METHOD_NOT_FOUND, f"Unknown method '{method}'.")

    def _on_notification(self, method: str, params: Json) -> None:
        acp_session = self._sessions.get(str(params.get("sessionId")))
        if method == "session/cancel" and acp_session:
            # Deferred, because the task of a prompt received just before has not started yet.
            asyncio.get_running_loop().call_soon(acp_session.controller.interrupt_job)

    async def _create_session(self, params: Json) -> Json:
        acp_session = await self._open_session(self._build_options(params), None)
        # Runs after the response is sent.
        asyncio.get_running_loop().call_soon(acp_session.start_updates)
        return {"sessionId": acp_session.frontend.session_id} | acp_session.get_config_state()

    async def _load_session(self, params: Json) -> Json:
        options, session_id = self._build_options(params), _parse_field(params, "sessionId", str)
        await self._close_session(session_id)
        with open_project(options.directory, options.flags) as project:
            matching_sessions = project.store.select_sessions("WHERE ? IN (key, name)", session_id)
        if not matching_sessions:
            raise RpcError(
                _RESOURCE_NOT_FOUND, f"Unknown `sessionId` '{session_id}'. Start a new thread."
            )
        acp_session = await self._open_session(
            replace(options, resume=matching_sessions[0].name), session_id
        )
        acp_session.start_updates()
        session = acp_session.controller.session_log
        for _, entry in session.store.read_numbered_entries(session.info):
            acp_session.frontend.replay_entry(entry)
            await self._writer.drain()
        acp_session.frontend.fail_running_calls()
        return acp_session.get_config_state()

    async def _open_session(self, options: AgentOptions, session_id: str | None) -> AcpSession:
        acp_session = AcpSession(options, AcpFrontend(self._connection))
        await acp_session.open(session_id)
        self._sessions[acp_session.frontend.session_id] = acp_session
        return acp_session

    async def _close_session(self, session_id: str) -> None:
        if acp_session := self._sessions.pop(session_id, None):
            self._close_tasks.add(task := asyncio.create_task(acp_session.close()))
            task.add_done_callback(self._close_tasks.discard)
            await asyncio.shield(task)

    async def _set_config_option(self, params: Json) -> Json:
        acp_session, value = self._get_session(params), _parse_field(params, "value", str)
        match params.get("configId"):
            case "mode":
                acp_session.set_mode(value)
            case "model":
                await acp_session.controller.switch_target(value)
            case _:
                raise RpcError(
                    INVALID_PARAMS,
                    f"Invalid `configId` {params.get('configId')!r}: expected 'mode' or 'model'.",
                )
        return {"configOptions": acp_session.get_config_state()["configOptions"]}

    def _list_sessions(self, params: Json) -> list[Json]:
        directory = _parse_cwd(params) if params.get("cwd") else None
        with open_project(directory or self._options.directory, self._options.flags) as project:
            recent_sessions = project.store.list_recent_sessions(
                project.project_root if directory else None, _MAX_LISTED_SESSIONS
            )
        return [
            {
                "sessionId": info.key,
                "cwd": directory or info.directory,
                "title": info.title,
                "updatedAt": datetime.fromtimestamp(info.updated, UTC).isoformat(),
            }
            for info in recent_sessions
            if not directory or info.directory == project.directory
        ]

    def _build_options(self, params: Json) -> AgentOptions:
        servers = [
            _parse_mcp_server(declaration)
            for declaration in _parse_field(params, "mcpServers", list[Json])
        ]
        return add_mcp_servers(replace(self._options, directory=_parse_cwd(params)), servers)

    def _get_session(self, params: Json) -> AcpSession:
        if (session_id := _parse_field(params, "sessionId", str)) not in self._sessions:
            raise RpcError(
                _RESOURCE_NOT_FOUND, f"Session '{session_id}' is not open. Load it first."
            )
        return self._sessions[session_id]


def _parse_mcp_server(declaration: Json) -> McpServerConfig:
    fields: Json = {"type": "stdio"} | {
        name: declaration[name]
        for name in ("name", "type", "command", "args", "url")
        if declaration.get(name)
    }
    for name in ("env", "headers"):
        pairs = _parse_field(declaration, name, list[Json]) if declaration.get(name) else []
        fields[name] = {_parse_field(pair, "name", str): pair.get("value") for pair in pairs}
    return _parse_field({"mcpServers": fields}, "mcpServers", McpServerConfig)


def _parse_cwd(params: Json) -> str:
    directory = _parse_field(params, "cwd", str)
    if not (os.path.isabs(directory) and os.path.isdir(directory)):
        raise RpcError(
            INVALID_PARAMS, f"`cwd` must be the absolute path of a directory: {directory!r}."
        )
    return directory


def _parse_field(params: Json, name: str, expected_type: type[T]) -> T:
    try:
        return msgspec.convert(params.get(name), expected_type)
    except msgspec.ValidationError as error:
        raise RpcError(INVALID_PARAMS, f"Invalid `{name}`: {error}.") from None
