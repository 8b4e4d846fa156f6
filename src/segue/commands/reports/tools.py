"""The tools available to a session, and the reason for each unavailable tool."""

from msgspec import Struct, field

from segue.agent.factory import open_inspection_executor
from segue.agent.project import ProjectContext
from segue.core.events import Frontend, TableOutput
from segue.core.text import truncate_to_line
from segue.tools.declarations import CallTool, is_deferred
from segue.tools.executor import ToolExecutor


class ToolAvailability(Struct, frozen=True):
    name: str
    is_offered: bool = field(name="offered")
    unavailable_reason: str | None = field(name="why_not")
    description: str
    is_deferred: bool = field(
        name="deferred"
    )  # Callable through `call_tool`, but not declared in requests.


def list_tool_availability(executor: ToolExecutor) -> list[ToolAvailability]:
    can_defer = CallTool.name in executor.tools
    return [
        ToolAvailability(
            tool.name, not reason, reason, tool.spec.description, can_defer and is_deferred(tool)
        )
        for tool, reason in executor.tool_availability
    ]


async def list_project_tools(project: ProjectContext, frontend: Frontend) -> list[ToolAvailability]:
    """Return the tools that a new session in `project` would have. No API key is required."""
    async with open_inspection_executor(project, frontend) as executor:
        return list_tool_availability(executor)


def format_tools(tools: list[ToolAvailability]) -> list[TableOutput]:
    def list_rows(*, should_list_deferred: bool) -> list[tuple[str, str]]:
        return [
            (tool.name, truncate_to_line(tool.description.partition(". ")[0], 200).rstrip("."))
            for tool in tools
            if tool.is_offered and tool.is_deferred == should_list_deferred
        ]

    unavailable_rows = [
        (tool.name, tool.unavailable_reason) for tool in tools if tool.unavailable_reason
    ]
    header = ("Tool", "What it does")
    tables = (
        TableOutput("Offered", header, list_rows(should_list_deferred=False)),
        TableOutput("Offered through call_tool", header, list_rows(should_list_deferred=True)),
        TableOutput("Not offered", ("Tool", "Why"), unavailable_rows),
    )
    return [table for table in tables if table.rows]
