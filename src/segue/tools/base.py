"""The base class, argument type and output type of all tools."""

import functools
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

import msgspec

from segue.config.settings import ToolLimits
from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import ToolError
from segue.core.messages import ImagePart, Json, ToolSpec
from segue.providers.json_schema import simplify_derived_schema
from segue.tools.context import ToolContext
from segue.tools.normalization import normalize_arguments


class RawToolOutput(msgspec.Struct, frozen=True):
    """The return value of `Tool.run`, before secret masking, formatting and truncation."""

    value: str | Json | list[Any]  # A dict or list is serialized in `tool_output_format`.
    images: tuple[ImagePart, ...] = ()
    diff: str = ""  # Displayed to the user, not sent to the model.
    is_bounded: bool = False  # The tool applied its limits and reported any truncation.
    is_polling: bool = False  # A repeated polling call does not count as a loop.
    # The status of a command, copied into the `tool_result` event.
    exit_code: int | None = None
    has_timed_out: bool = False
    is_truncated: bool = False


class ToolArguments(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base class of tool arguments. The tool's JSON schema is derived from the fields."""


A = TypeVar("A", bound=ToolArguments)


class Tool(Generic[A]):
    """Base class of tools. Each instance belongs to one session.

    A failure that the model can correct is raised as `ToolError`.
    """

    name: str
    description: str
    arguments: type[A]
    is_optional = False  # Its absence from a session's stored specs does not invalidate them.
    edits_files = False  # Triggers the check hook. --no-edit excludes the tool.
    changes_repository = False  # Modifies the git repository. --no-edit excludes the tool.

    def __init__(self, context: ToolContext) -> None:
        self.context = context

    @property
    def limits(self) -> ToolLimits:
        limits = self.context.settings.get_tool_limits(self.name)
        max_result_bytes = self.context.max_result_bytes
        if max_result_bytes and max_result_bytes < limits.max_bytes:
            return msgspec.structs.replace(limits, max_bytes=max_result_bytes)
        return limits

    @property
    def spec(self) -> ToolSpec:
        schema = msgspec.json.schema(self.arguments)
        return ToolSpec(
            self.name, self.description, simplify_derived_schema(schema, schema.get("$defs", {}))
        )

    @functools.cached_property
    def _parameters(self) -> Json:
        return self.spec.parameters

    def normalize_arguments(self, arguments: Json) -> Json:
        """Return `arguments` with unambiguous name and type errors corrected."""
        return normalize_arguments(arguments, self._parameters, self.context.workspace.directory)

    def parse_arguments(self, arguments: Json) -> A:
        # Models send null for omitted arguments, and numbers as strings.
        provided_arguments = {name: value for name, value in arguments.items() if value is not None}
        try:
            return msgspec.convert(provided_arguments, self.arguments, strict=False)
        except msgspec.ValidationError as error:
            field_list = ", ".join(self.arguments.__struct_fields__) or "no arguments"
            raise ToolError(f"Bad arguments: {error}. {self.name} takes {field_list}.") from None

    def is_selected(self) -> bool:
        patterns = self.context.settings.defaults.tools
        return (
            patterns is None
            or self.name in patterns
            or any(fnmatchcase(self.name, pattern) for pattern in patterns)
        )

    def find_undeclared_tool(self, name: str) -> "Tool[Any] | None":
        """Return the undeclared tool `name` if it is callable through this tool."""
        return None

    def route_call(self, arguments: Json) -> "tuple[Tool[Any], Json]":
        """Return the tool and arguments that a call with `arguments` delegates to.

        Permission rules, hooks and the frontend receive the returned call.
        """
        return self, arguments

    def get_unavailable_reason(self) -> str | None:
        """Return why the tool is unavailable in this session, or None. Must not block."""
        return None

    def create_action(self, args: A) -> ToolAction:
        """Describe the effects of a call with `args`.

        This runs before the permission check, so it must have no side effects.
        """
        return ToolAction(summary="")

    async def run(self, args: A, grant: SandboxGrant) -> RawToolOutput:
        raise NotImplementedError
