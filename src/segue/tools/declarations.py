"""Selection of the declared tools and parameters, and `call_tool`, which invokes deferred tools.

Each declaration adds tokens to every request, and small models misuse rare parameters.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from segue.config.settings import SubagentsConfig
from segue.core.actions import SandboxGrant, ToolAction
from segue.core.arguments import parse_arguments
from segue.core.errors import ToolError
from segue.core.messages import Json, ToolSpec
from segue.core.text import suggest_closest_match, truncate_to_line
from segue.providers.identifiers import sanitize_tool_name
from segue.tools.base import RawToolOutput, Tool, ToolArguments
from segue.tools.builtin.git import GIT_TOOLS
from segue.tools.context import ToolContext
from segue.tools.normalization import match_tool_name

_DEFERRED_TOOLS = (
    "delete_file", "file_info", "list_dir", "find_files", "jobs", "todo", "search_history", "task",
)  # fmt: skip
_DEFERRED_PARAMETERS = {
    "read_file": ("line_numbers", "start_byte", "max_bytes", "encoding"),
    "write_file": ("encoding",),
    "edit_file": ("replace_all", "edits", "encoding"),
    "search_files": ("context", "ignore_case"),
    "bash": ("background", "network", "read_paths", "write_paths"),
}

# Parameters that become required because their alternative is deferred.
_REQUIRED_PARAMETERS = {"edit_file": ["path", "old_string", "new_string"]}


def is_deferred(tool: Tool[Any]) -> bool:
    """Return whether requests omit `tool`. `task` is declared if subagents are configured."""
    if tool.name == "task" and tool.context.settings.subagents != SubagentsConfig():
        return False
    return tool.name in _DEFERRED_TOOLS or isinstance(tool, GIT_TOOLS)


def get_declaration(tool: Tool[Any]) -> ToolSpec:
    """Return the spec of `tool` without its deferred parameters."""
    spec = tool.spec
    if not (deferred_names := _DEFERRED_PARAMETERS.get(tool.name)):
        return spec
    properties = spec.parameters["properties"]
    declared_properties = {
        name: schema for name, schema in properties.items() if name not in deferred_names
    }
    required_names = _REQUIRED_PARAMETERS.get(tool.name, spec.parameters["required"])
    return replace(
        spec,
        parameters={
            "type": "object",
            "required": required_names,
            "properties": declared_properties,
        },
    )


def find_tool(tools: Mapping[str, Tool[Any]], name: str) -> Tool[Any]:
    """Return the member of `tools` whose name, provider-safe name or alias is `name`."""
    if tool := tools.get(name):
        return tool
    tools = {sanitize_tool_name(tool.name): tool for tool in tools.values()}
    undeclared_tools = filter(None, (tool.find_undeclared_tool(name) for tool in tools.values()))
    tool = tools.get(name) or next(undeclared_tools, None)
    if tool := tool or tools.get(match_tool_name(name, tools) or ""):
        return tool
    hint = suggest_closest_match(name, [*tools]) if tools else "Answer without tools."
    raise ToolError(f"There is no tool '{truncate_to_line(name)}' in this run. {hint}")


class CallToolArguments(ToolArguments, frozen=True):
    name: str = ""
    # A string, because some providers send an empty object if its properties are undeclared.
    arguments: str = ""


class CallTool(Tool[CallToolArguments]):
    """Invokes deferred tools for models and providers that call only what is declared."""

    name = "call_tool"
    # Listing more names would cause direct calls, which some servers discard as undeclared.
    description = (
        "Call an extra tool (jobs, todo, task) with JSON arguments. Omit name to list all."
    )
    arguments = CallToolArguments
    is_optional = True

    def __init__(self, context: ToolContext, tools: Mapping[str, Tool[Any]]) -> None:
        super().__init__(context)
        self._tools = tools

    def normalize_arguments(self, arguments: Json) -> Json:
        return arguments  # The target tool normalizes them after routing.

    def route_call(self, arguments: Json) -> tuple[Tool[Any], Json]:
        extra_arguments = dict(arguments)
        name, inner_arguments = (
            extra_arguments.pop("name", None),
            extra_arguments.pop("arguments", None),
        )
        if not (name and isinstance(name, str)) or (tool := find_tool(self._tools, name)) is self:
            return self, {}
        try:
            inner_arguments = (
                parse_arguments(inner_arguments)
                if isinstance(inner_arguments, str)
                else inner_arguments or {}
            )
        except ValueError as error:
            raise ToolError(f"Bad arguments: `arguments` is not a JSON object: {error}.") from None
        if not isinstance(inner_arguments, dict) or (inner_arguments and extra_arguments):
            raise ToolError(
                "Bad arguments: expected `name` and one JSON object as `arguments`. "
                f"Received the keys {[*arguments]}."
            )
        return tool, inner_arguments or extra_arguments

    def create_action(self, args: CallToolArguments) -> ToolAction:
        return ToolAction(summary="list tools", has_side_effects=False)

    async def run(self, args: CallToolArguments, grant: SandboxGrant) -> RawToolOutput:
        lines = (
            f"{name}({_format_parameters(tool.spec.parameters)})"
            + (f": {tool.description}" if is_deferred(tool) else "")
            for name, tool in self._tools.items()
            if is_deferred(tool) or name in _DEFERRED_PARAMETERS
        )
        return RawToolOutput("\n".join(lines))


def _format_parameters(schema: Json) -> str:
    """Return the properties of the object `schema` as a signature; `?` marks optional ones."""
    return ", ".join(
        f"{name}{'' if name in schema.get('required', ()) else '?'}: {_format_type(parameter)}"
        for name, parameter in schema.get("properties", {}).items()
    )


def _format_type(schema: Json) -> str:
    if "enum" in schema:
        return "|".join(schema["enum"])
    if "items" in schema:
        return f"[{_format_type(schema['items'])}]"
    return f"{{{_format_parameters(schema)}}}" if "properties" in schema else str(schema["type"])
