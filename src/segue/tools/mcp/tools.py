"""MCP tools, and the gateway tools `mcp_find` and `mcp_call` that invoke undeclared MCP tools."""

import asyncio
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import ToolError
from segue.core.json_limits import exceeds_max_depth
from segue.core.messages import Json, ToolSpec
from segue.permissions.rules import UndeclaredPathAction
from segue.providers.identifiers import sanitize_tool_name
from segue.tools.base import RawToolOutput, Tool, ToolArguments
from segue.tools.context import ToolContext
from segue.tools.custom.base import CustomTool, CustomToolArguments, format_arguments
from segue.tools.custom.declarations import McpServerConfig
from segue.tools.custom.path_arguments import find_path_arguments
from segue.tools.mcp.server import McpServerHandle

MAX_DECLARED_BYTES = 16 * 1024  # Total for MCP specs in a request; `mcp_call` reaches the others.

_MAX_DETAILED_MATCHES = 5
_FIND_TIMEOUT_SECONDS = 10


def create_mcp_tools(
    context: ToolContext, servers: Mapping[str, McpServerHandle]
) -> Iterator[Tool[Any]]:
    """Yield the gateway tools, then the cached tools of `servers`.

    The gateway tools are always included, so a change in a server needs no new tool list.
    """
    yield McpFindTool(context, servers)
    yield McpCallTool(context, servers)
    remaining_bytes = MAX_DECLARED_BYTES
    for server in servers.values():
        tools = [McpTool(context, server, remote_spec) for remote_spec in server.tools]
        spec_bytes = len(msgspec.json.encode([tool.spec for tool in tools if tool.is_selected()]))
        remaining_bytes -= spec_bytes * (is_within_limit := spec_bytes <= remaining_bytes)
        for tool in tools:
            tool.is_declared = is_within_limit
        yield from tools


def register_editor_servers(
    context: ToolContext, servers: Iterable[McpServerConfig]
) -> list[Tool[Any]]:
    """Add an editor's MCP `servers` to `context`, and return no extra tools.

    Tool discovery creates their tools together with those of the other servers.
    """
    for server in servers:
        context.custom_tools.add_server(server, "editor")
    return []


class McpTool(CustomTool):
    """One tool of an MCP server, named `SERVER.TOOL`."""

    is_optional = True
    is_declared = False

    def __init__(
        self, context: ToolContext, server: McpServerHandle, remote_spec: ToolSpec
    ) -> None:
        name = f"{server.name}.{remote_spec.name}"
        super().__init__(context, name, remote_spec.description, remote_spec.parameters)
        self._server, self._remote_name = server, remote_spec.name

    def is_selected(self) -> bool:
        return super().is_selected() or McpCallTool.name in (
            self.context.settings.defaults.tools or ()
        )

    def get_unavailable_reason(self) -> str | None:
        return None if self.is_declared else "reached through mcp_call, to keep requests small"

    def parse_arguments(self, arguments: Json) -> CustomToolArguments:
        required_names = self._schema.get("required", ())
        return CustomToolArguments(
            values={
                name: value
                for name, value in arguments.items()
                if value is not None or name in required_names
            }
        )

    def create_action(self, args: CustomToolArguments) -> ToolAction:
        has_side_effects = not self._server.is_read_only(self._remote_name)
        server_directory = os.path.join(
            self._server.spec.base_directory, os.path.expanduser(self._server.declaration.cwd)
        )
        paths = find_path_arguments(
            args.values, (self.context.workspace.directory, server_directory)
        )
        return UndeclaredPathAction(
            summary=format_arguments(args.values), has_side_effects=has_side_effects, paths=paths
        )

    async def run(self, args: CustomToolArguments, grant: SandboxGrant) -> RawToolOutput:
        result = await self._server.call_tool(
            self._remote_name, args.values, self.limits.timeout_seconds
        )
        return RawToolOutput(result.value, result.images)


class McpFindArguments(ToolArguments, frozen=True):
    query: Annotated[str, Meta(description="Keywords or a tool's name; empty lists all")] = ""


class _McpGatewayTool(Tool[Any]):
    def __init__(self, context: ToolContext, servers: Mapping[str, McpServerHandle]) -> None:
        super().__init__(context)
        self._servers = servers

    def is_selected(self) -> bool:
        prefixes = (McpCallTool.name, *(f"{name}." for name in self._servers))
        names = self.context.settings.defaults.tools or ()
        return super().is_selected() or any(name.startswith(prefixes) for name in names)

    def _create_server_tools(self) -> list[McpTool]:
        servers = self._servers.values()
        return [McpTool(self.context, server, tool) for server in servers for tool in server.tools]


class McpFindTool(_McpGatewayTool):
    name = "mcp_find"
    arguments = McpFindArguments

    def __init__(self, context: ToolContext, servers: Mapping[str, McpServerHandle]) -> None:
        super().__init__(context, servers)
        self.description = (
            f"Find tools of the MCP servers {', '.join(servers)}, with their schemas."
        )

    def create_action(self, args: McpFindArguments) -> ToolAction:
        return ToolAction(summary=args.query, has_side_effects=False)

    async def run(self, args: McpFindArguments, grant: SandboxGrant) -> RawToolOutput:
        unlisted_servers = [server for server in self._servers.values() if not server.tools]
        timeout_notes = await asyncio.gather(*map(_refresh_server, unlisted_servers))
        failed_servers = [server for server in self._servers.values() if server.connection_error]
        notes = [
            *filter(None, timeout_notes),
            *(
                f"{server.name} is not available: {server.connection_error}"
                for server in failed_servers
            ),
        ]
        tools = [tool for tool in self._create_server_tools() if tool.is_selected()]
        scores = {tool: _score_tool(args.query.lower(), tool) for tool in tools}
        matches = sorted(filter(scores.get, tools), key=lambda tool: -scores[tool])[
            :_MAX_DETAILED_MATCHES
        ]
        lines = [_format_tool_details(tool) for tool in matches]
        if other_names := ", ".join(tool.name for tool in tools if tool not in matches):
            lines.append(f"{'Other tools' if matches else 'Tools'}: {other_names}")
        return RawToolOutput("\n".join([*notes, *lines]) or "There are no tools.")


class McpCallTool(_McpGatewayTool):
    name = "mcp_call"
    description = "Call a tool that mcp_find has shown."

    @property
    def spec(self) -> ToolSpec:
        # A string, because some providers send an empty object if its properties are undeclared.
        arguments = {"type": "string", "description": "A JSON object"}
        properties = {"tool": {"type": "string"}, "arguments": arguments}
        schema = {"type": "object", "properties": properties, "required": ["tool"]}
        return ToolSpec(self.name, self.description, schema)

    def route_call(self, arguments: Json) -> tuple[Tool[Any], Json]:
        name, inner_arguments = arguments.get("tool"), arguments.get("arguments") or {}
        try:
            inner_arguments = (
                msgspec.json.decode(inner_arguments)
                if isinstance(inner_arguments, str)
                else inner_arguments
            )
        except (ValueError, RecursionError) as error:
            raise ToolError(f"Bad arguments: `arguments` is not JSON: {error}.") from None
        unknown_keys = arguments.keys() - {"tool", "arguments"}
        if (
            unknown_keys
            or not (isinstance(name, str) and isinstance(inner_arguments, dict))
            or exceeds_max_depth(inner_arguments)
        ):
            raise ToolError(
                "Bad arguments: expected `tool` and one JSON object as `arguments`. "
                f"Received the keys {[*arguments]}."
            )
        if not (tool := self.find_undeclared_tool(name)):
            raise ToolError(f"There is no tool '{name}' in this run. Search with mcp_find.")
        return tool, inner_arguments

    def find_undeclared_tool(self, name: str) -> McpTool | None:
        """Return the MCP tool `name`. Any name with a server's prefix matches, listed or not."""
        tools = [
            tool
            for tool in self._create_server_tools()
            if name in (tool.name, sanitize_tool_name(tool.name))
        ]
        if server_name := max(
            (server for server in self._servers if name.startswith(f"{server}.")), default=None
        ):
            remote_spec = ToolSpec(name.removeprefix(f"{server_name}."), "", {})
            tools.append(McpTool(self.context, self._servers[server_name], remote_spec))
        return tools[0] if tools and tools[0].is_selected() else None


async def _refresh_server(server: McpServerHandle) -> str | None:
    try:
        async with asyncio.timeout(_FIND_TIMEOUT_SECONDS):
            await server.refresh_tools()
    except TimeoutError:
        return f"{server.name} is still starting after {_FIND_TIMEOUT_SECONDS} seconds."
    except ToolError:
        pass  # Reported through `connection_error`.
    return None


def _score_tool(query: str, tool: McpTool) -> int:
    name, description = tool.name.lower(), tool.description.lower()
    terms = set(re.findall(r"[^\W_]{2,}", query))
    return 100 * (name in query) + sum(3 * (term in name) + (term in description) for term in terms)


def _format_tool_details(tool: McpTool) -> str:
    details = {
        "tool": tool.name,
        "description": tool.description,
        "arguments": tool.spec.parameters,
    }
    return msgspec.json.encode(details).decode()
