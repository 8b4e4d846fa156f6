"""The `todo` tool. Each call contains the complete list, so only the session log stores it."""

from typing import Annotated, Literal

from msgspec import Meta

from segue.core.actions import SandboxGrant, ToolAction
from segue.tools.base import RawToolOutput, Tool, ToolArguments

_STATUS_MARKERS = {"pending": "[ ]", "in_progress": "[>]", "done": "[x]"}


class TodoItem(ToolArguments, frozen=True):
    text: Annotated[str, Meta(min_length=1, max_length=500)]
    status: Literal["pending", "in_progress", "done"] = "pending"


class TodoArguments(ToolArguments, frozen=True):
    tasks: Annotated[tuple[TodoItem, ...], Meta(max_length=100)]


class TodoTool(Tool[TodoArguments]):
    name = "todo"
    description = "Keep a task list for work of several steps. Send the whole list each time."
    arguments = TodoArguments

    def create_action(self, args: TodoArguments) -> ToolAction:
        done_count = sum(task.status == "done" for task in args.tasks)
        return ToolAction(summary=f"{done_count} of {len(args.tasks)} done", has_side_effects=False)

    async def run(self, args: TodoArguments, grant: SandboxGrant) -> RawToolOutput:
        lines = [
            f"{_STATUS_MARKERS[task.status]} {' '.join(task.text.split())}" for task in args.tasks
        ]
        return RawToolOutput("\n".join(lines) or "The list is empty.", is_bounded=True)
