"""The tool facilities that frontends need outside a turn."""

import contextlib

from msgspec.structs import replace

from segue.agent.factory import AgentOptions
from segue.config.settings import ToolLimits
from segue.core.actions import SandboxGrant
from segue.core.command_result import CommandResult
from segue.core.errors import SegueError, ToolError
from segue.core.messages import Json, ToolCall
from segue.tools.builtin.search_backends import SearchScope, list_files
from segue.tools.custom.declarations import McpServerConfig as McpServerConfig
from segue.tools.executor import ToolExecutor
from segue.tools.mcp.tools import register_editor_servers


def add_mcp_servers(options: AgentOptions, servers: list[McpServerConfig]) -> AgentOptions:
    """Return `options` with the tools of the MCP `servers` that an editor supplied."""
    return replace(options, tools=lambda context: register_editor_servers(context, servers))


class ToolAccess:
    """Inspects the tools of a session, and searches or runs commands in its workspace."""

    def __init__(self, executor: ToolExecutor) -> None:
        self._tools, self._context = executor.tools, executor.context

    def get_schemas(self) -> dict[str, Json]:
        """Return the JSON Schema of each tool's arguments, by tool name."""
        return {name: tool.spec.parameters for name, tool in self._tools.items()}

    def is_valid_call(self, call: ToolCall) -> bool:
        """Return whether `call` names an available tool and has arguments that it accepts."""
        if call.malformed is not None or not (tool := self._tools.get(call.name)):
            return False
        try:
            tool.parse_arguments(call.arguments)
        except ToolError:
            return False
        return True

    async def list_files(self, max_count: int) -> list[str]:
        """Return the relative paths of at most `max_count` workspace files, in any order."""
        paths: list[str] = []

        def add_path(path: str) -> bool:
            paths.append(path.removeprefix("./"))
            return len(paths) < max_count

        workspace = self._context.workspace
        scope = SearchScope(
            directory=workspace.directory,
            file_name="",
            name_patterns=[],
            max_depth=0,
            is_sorted=False,
            project_root=workspace.project_root,
        )
        with contextlib.suppress(SegueError, OSError):
            await list_files(scope, add_path)
        return paths

    async def has_sandbox(self) -> bool:
        return await self._context.is_sandboxed()

    async def run_sandboxed(
        self, argv: list[str], read_paths: tuple[str, ...], timeout_seconds: float
    ) -> CommandResult:
        """Run `argv` in a new sandbox that can also read `read_paths`.

        This works after the session has closed. Raises `SegueError` if no sandbox starts.
        """
        runner = self._context.create_command_runner()
        try:
            if not await runner.is_sandboxed():
                raise SegueError(f"Cannot run {argv[0]}: the sandbox did not start.")
            grant = SandboxGrant(read_paths=read_paths)
            return await runner.run(argv, grant, ToolLimits(), timeout_seconds=timeout_seconds)
        finally:
            await runner.close()
