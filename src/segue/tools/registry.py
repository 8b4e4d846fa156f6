"""Discovery of a session's tools, and validation of the tool names in its configuration."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from segue.config.settings import matches_tool_name
from segue.core.errors import UsageError
from segue.core.events import Notice
from segue.core.text import suggest_closest_match
from segue.tools.base import Tool
from segue.tools.builtin.ask_user import AskUserTool
from segue.tools.builtin.bash import BashTool, JobsTool
from segue.tools.builtin.fetch import FetchTool
from segue.tools.builtin.git import GIT_TOOLS
from segue.tools.builtin.load_skill import LoadSkillTool
from segue.tools.builtin.patch.tool import ApplyPatchTool
from segue.tools.builtin.read import FileInfoTool, ListDirTool, ReadFileTool
from segue.tools.builtin.search import FindFilesTool, SearchFilesTool
from segue.tools.builtin.search_history import SearchHistoryTool
from segue.tools.builtin.todo import TodoTool
from segue.tools.builtin.write import DeleteFileTool, EditFileTool, WriteFileTool
from segue.tools.context import ToolContext
from segue.tools.normalization import TOOL_ALIASES

BUILTIN_TOOLS: tuple[type[Tool[Any]], ...] = (
    ReadFileTool, WriteFileTool, EditFileTool, ApplyPatchTool, DeleteFileTool, FileInfoTool,
    ListDirTool, FindFilesTool, SearchFilesTool, BashTool, JobsTool, *GIT_TOOLS, TodoTool,
    AskUserTool, FetchTool, SearchHistoryTool, LoadSkillTool,
)  # fmt: skip

# The availability of these tools can differ between runs with identical settings.
ENVIRONMENT_DEPENDENT_TOOLS = frozenset(tool.name for tool in (AskUserTool, *GIT_TOOLS))


def discover_tools(
    context: ToolContext, extra_tools: Sequence[Tool[Any]] = ()
) -> list[tuple[Tool[Any], str | None]]:
    """Return `(tool, exclusion_reason)` for the tools of `context` and for `extra_tools`.

    The list is in request order. `exclusion_reason` is None for an available tool.
    """
    loader = context.custom_tools
    tools: dict[str, Tool[Any]] = {}
    for tool in (
        *(tool_class(context) for tool_class in BUILTIN_TOOLS),
        *extra_tools,
        *_create_custom_tools(context),
    ):
        if tools.setdefault(tool.name, tool) is not tool and not context.is_child:
            context.frontend.show_event(
                Notice(f"Skipped a tool with the duplicate name '{tool.name}'.")
            )
    if not context.is_child and (message := _find_misspelled_rule(context, [*tools])):
        raise UsageError(message)
    if not context.is_child and loader.is_complete:
        _validate_tool_names(context, [*tools], tuple(f"{server}." for server in loader.servers))
    return [(tool, _get_exclusion_reason(tool)) for tool in tools.values()]


def validate_permission_rules(context: ToolContext) -> None:
    """Raise `UsageError` if a deny or ask rule in `context` has a misspelled tool name.

    Custom tools are loaded only if a rule's tool name resembles a built-in name.
    """
    if _find_misspelled_rule(context, [tool_class.name for tool_class in BUILTIN_TOOLS]):
        discover_tools(context)


def _create_custom_tools(context: ToolContext) -> Iterator[Tool[Any]]:
    """Yield the Python, YAML and MCP tools of `context`, importing their modules on demand."""
    loader = context.custom_tools
    for _, definition in sorted(loader.definitions.items()):
        if callable(definition):
            from segue.tools.custom.python_tool import PythonTool

            yield PythonTool(context, definition)
        else:
            from segue.tools.custom.yaml_tool import YamlTool

            yield YamlTool(context, definition)
    if loader.servers:
        from segue.tools.mcp.tools import create_mcp_tools

        yield from create_mcp_tools(context, dict(sorted(loader.servers.items())))


def _find_misspelled_rule(context: ToolContext, tool_names: list[str]) -> str | None:
    for rule in context.permission_rules:
        if rule.effect != "allow" and (suggestion := _suggest_tool_name(rule.tool, tool_names)):
            return f"The {rule} names no tool. Did you mean '{suggestion}'?"
    return None


def _validate_tool_names(
    context: ToolContext, tool_names: list[str], server_prefixes: tuple[str, ...]
) -> None:
    # A dotted name cannot be a misspelled built-in name, and may belong to another project.
    configured_names = (name for name in context.settings.tools if "." not in name)
    for name in (*(context.settings.defaults.tools or ()), *configured_names):
        if not (
            name.startswith(server_prefixes)
            or any(fnmatchcase(tool_name, name) for tool_name in tool_names)
        ):
            raise UsageError(
                f"There is no tool '{name}'. {suggest_closest_match(name, tool_names)}"
            )
    hooks = context.settings.hooks
    tool_hooks = (*hooks.before_tool, *hooks.after_tool)
    for glob in dict.fromkeys(glob for hook in tool_hooks for glob in hook.tools):
        if not (
            glob.startswith(server_prefixes)
            or any(matches_tool_name(glob, tool_name) for tool_name in tool_names)
        ):
            hint = suggest_closest_match(glob, tool_names)
            context.frontend.show_event(
                Notice(f"The hook pattern '{glob}' matches no tool. {hint}")
            )


def _suggest_tool_name(name: str, tool_names: list[str]) -> str | None:
    """Return the built-in tool name that `name` probably misspells, or None.

    Only a close match is returned, since any other name may belong to another project's tool.
    """
    if not name.isidentifier() or name in ("read", "write", *map(str.lower, tool_names)):
        return None
    from difflib import get_close_matches

    spellings = TOOL_ALIASES | {tool_class.name: tool_class.name for tool_class in BUILTIN_TOOLS}
    matches = get_close_matches(name, spellings, n=1, cutoff=0.85)
    return spellings[matches[0]] if matches else None


def _get_exclusion_reason(tool: Tool[Any]) -> str | None:
    defaults = tool.context.settings.defaults
    if defaults.max_tool_calls == 0:
        return "--max-tool-calls is 0"
    if not tool.is_selected():
        return "not named by --tools"
    if not defaults.edit and (tool.edits_files or tool.changes_repository):
        return "--no-edit"
    return tool.get_unavailable_reason()
