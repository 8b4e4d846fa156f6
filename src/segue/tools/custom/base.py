"""The base class and argument validation of YAML, Python and MCP tools."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from segue.core.errors import ToolError
from segue.core.messages import Json, ToolSpec
from segue.core.text import truncate_to_line
from segue.providers.identifiers import sanitize_tool_name
from segue.tools.base import Tool, ToolArguments
from segue.tools.context import ToolContext
from segue.tools.normalization import decode_containers


class CustomToolArguments(ToolArguments, frozen=True):
    values: Json


class CustomTool(Tool[CustomToolArguments]):
    """A user-defined tool. `name` is as declared; `spec.name` is its provider-safe form."""

    def __init__(self, context: ToolContext, name: str, description: str, schema: Json) -> None:
        super().__init__(context)
        self.name, self.description, self._schema = name, description, schema

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(sanitize_tool_name(self.name), self.description or self.name, self._schema)

    def normalize_arguments(self, arguments: Json) -> Json:
        return decode_containers(arguments, self._schema)


def validate_arguments(
    arguments: Json, types: Mapping[str, Any], required_names: Iterable[str]
) -> CustomToolArguments:
    """Convert `arguments` to `types`. An unknown, invalid or missing argument raises `ToolError`.

    A null optional argument counts as omitted, and numeric strings are coerced.
    """
    values = {}
    usage = f"It takes {', '.join(types) or 'no arguments'}."
    for name, value in arguments.items():
        if name not in types:
            raise ToolError(f"Bad arguments: unknown parameter `{name}`. {usage}")
        if value is None and name not in required_names:
            continue
        if types[name] is str and type(value) in (int, float):
            value = str(value)
        try:
            values[name] = msgspec.convert(
                value, types[name], strict=False, dec_hook=_construct_value
            )
        except msgspec.ValidationError as error:
            raise ToolError(f"Bad arguments: `{name}`: {error}.") from None
    if missing_names := [name for name in required_names if name not in values]:
        raise ToolError(f"Bad arguments: `{missing_names[0]}` is missing. {usage}")
    return CustomToolArguments(values=values)


def format_arguments(values: Json) -> str:
    """Format `values` without truncation, since the text is shown in approval prompts."""
    return " ".join(f"{truncate_to_line(name)}={value!r}" for name, value in values.items())


def _construct_value(value_type: type, value: object) -> object:
    return value_type(value)
