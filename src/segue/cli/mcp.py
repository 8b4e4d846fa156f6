"""The `mcp` subcommand, which lists MCP servers and manages their OAuth tokens."""

import asyncio
import contextlib

import click

from segue.agent.project import open_project
from segue.cli import options
from segue.cli.event_loop import run_coroutine
from segue.cli.output import print_lines
from segue.core.errors import ToolError, UsageError
from segue.core.text import format_count, suggest_closest_match, truncate_to_line
from segue.tools.custom.loader import CustomToolLoader
from segue.tools.mcp.server import McpServerHandle
from segue.ui.oneshot import OneShotFrontend

_SIGN_IN_TIMEOUT_SECONDS = 330


@click.command("mcp")
@click.argument("action", type=click.Choice(["list", "login", "logout"]), default="list")
@click.argument("name", required=False)
@options.project
@options.diagnostics
def manage_mcp_servers(action: str, name: str | None, directory: str | None) -> int:
    """List the MCP servers' tools, or sign in to a server.

    The exit status is 1 if a server cannot be reached.
    """
    with open_project(directory) as project:
        frontend = OneShotFrontend(should_buffer_answer=True)
        loader = CustomToolLoader(project.workspace, project.settings, frontend)
        return run_coroutine(_run_action(loader, action, name))


async def _run_action(loader: CustomToolLoader, action: str, name: str | None) -> int:
    async with contextlib.aclosing(loader):
        servers = loader.servers
        if name and name not in servers:
            hint = suggest_closest_match(name, [*servers]) if servers else ""
            raise UsageError(f"Unknown MCP server '{name}'. {hint}".strip())
        if action == "list":
            return await _list_servers([servers[name]] if name else [*servers.values()])
        if not name or servers[name].declaration.type == "stdio":
            raise UsageError(f"`segue mcp {action} NAME` requires the name of a remote server.")
        return await (_sign_in if action == "login" else _sign_out)(servers[name])


async def _list_servers(servers: list[McpServerHandle]) -> int:
    """Print the tools of `servers`. Return exit status 1 if a server is unreachable, else 0."""
    if not servers:
        print_lines(["No MCP server is in use."])
    for lines in await asyncio.gather(*map(_describe_server, servers)):
        print_lines(lines)
    return int(any(server.connection_error for server in servers))


async def _describe_server(server: McpServerHandle) -> list[str]:
    try:
        await server.refresh_tools()
    except ToolError:
        return [f"{server.name}: not available"]
    rows = [
        f"  {server.name}.{tool.name}  {truncate_to_line(tool.description, 70)}"
        for tool in server.tools
    ]
    rows += [f"  {reason}" for reason in server.schema_errors]
    return [f"{server.name}: {format_count(len(server.tools), 'tool')}", *rows]


async def _sign_in(server: McpServerHandle) -> int:
    from segue.tools.mcp.connection import connect_server, create_oauth_auth

    async with connect_server(
        server.spec, _SIGN_IN_TIMEOUT_SECONDS, can_sign_in=True
    ) as connection:
        await connection.list_tools()
        # Some servers send the authentication challenge only on a tool call.
        if not await create_oauth_auth(server.spec).get_tokens():
            await create_oauth_auth(server.spec, can_sign_in=True).authorize()
    print_lines([f"Signed in to {server.name}."])
    return await _list_servers([server])


async def _sign_out(server: McpServerHandle) -> int:
    from segue.tools.mcp.connection import create_oauth_auth

    await create_oauth_auth(server.spec).delete_tokens()
    print_lines([f"Signed out of {server.name}."])
    return 0
