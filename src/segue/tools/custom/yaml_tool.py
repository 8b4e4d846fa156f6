"""Tools declared in YAML files, whose commands pass the permission gate and run sandboxed."""

import os
import re

from msgspec.structs import replace

from segue.core.actions import SandboxGrant, ToolAction
from segue.core.messages import Json
from segue.core.text import truncate_to_line
from segue.tools.base import RawToolOutput
from segue.tools.builtin.bash import CommandTool, create_output
from segue.tools.context import ToolContext
from segue.tools.custom.base import CustomTool, CustomToolArguments, validate_arguments
from segue.tools.custom.declarations import (
    ARGUMENT_TYPES,
    ArgumentDeclaration,
    CommandDeclaration,
    Placeholder,
)

_TYPE_SCHEMAS: dict[str, Json] = {
    "str": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "list": {"type": "array", "items": {"type": "string"}},
}


class YamlTool(CustomTool, CommandTool[CustomToolArguments]):
    """A tool that renders its arguments into a declared command and runs it."""

    def __init__(self, context: ToolContext, command: CommandDeclaration) -> None:
        self._command = (
            command
            if context.workspace.directory == context.workspace.project_root
            else _resolve_project_paths(command, context.workspace.project_root)
        )
        self._required_names = [
            argument.name for argument in command.arguments if argument.required
        ]
        properties = {
            argument.name: _create_property_schema(argument) for argument in command.arguments
        }
        schema = {"type": "object", "properties": properties, "required": self._required_names}
        super().__init__(context, command.name, command.description, schema)

    def get_unavailable_reason(self) -> str | None:
        program = self._command.shell or "".join(map(str, self._command.words[0]))
        installed_programs = self.context.installed_programs
        if program not in installed_programs:
            directories = [""] if "/" in program else os.get_exec_path()
            paths = (
                os.path.join(self.context.workspace.directory, directory, program)
                for directory in directories
            )
            installed_programs[program] = any(
                os.access(path, os.X_OK) and os.path.isfile(path) for path in paths
            )
        return (
            None
            if installed_programs[program]
            else f"{program} is not installed, or not executable"
        )

    def parse_arguments(self, arguments: Json) -> CustomToolArguments:
        types = {
            argument.name: ARGUMENT_TYPES[argument.type] for argument in self._command.arguments
        }
        defaults = {argument.name: argument.default for argument in self._command.arguments}
        provided_values = validate_arguments(arguments, types, self._required_names).values
        return CustomToolArguments(
            values=defaults
            | {
                name: value
                for name, value in provided_values.items()
                if value not in ("", []) or defaults[name] is None
            }
        )

    def create_action(self, args: CustomToolArguments) -> ToolAction:
        from segue.tools.custom.command_rendering import render_for_review, validate_values
        from segue.tools.custom.omitted_arguments import remove_omitted_arguments

        command = remove_omitted_arguments(self._command, args.values)
        validate_values(command, args.values)
        command_text = render_for_review(command, args.values)
        return ToolAction(
            summary=truncate_to_line(command_text),
            command=command_text,
            needs_network=command.network,
            has_side_effects=not command.read_only,
        )

    async def run(self, args: CustomToolArguments, grant: SandboxGrant) -> RawToolOutput:
        from segue.tools.custom.command_rendering import render_for_execution
        from segue.tools.custom.omitted_arguments import remove_omitted_arguments

        argv, env = render_for_execution(
            remove_omitted_arguments(self._command, args.values), args.values
        )
        env["SEGUE_PROJECT"] = self.context.workspace.project_root
        result = await self.runner.run(argv, grant, self.limits, env=env, label=self.name)
        return create_output(result)


def _resolve_project_paths(command: CommandDeclaration, project_root: str) -> CommandDeclaration:
    """Return `command` with its `.agents/tools/` paths made absolute under `project_root`.

    Commands run in the workspace, which may be a subdirectory of the project.
    """
    if command.shell and not re.fullmatch(r"[\w@%+=:,./-]+", project_root):
        return command  # The path would need shell quoting.

    def resolve_fragment(fragment: str | Placeholder) -> str | Placeholder:
        if isinstance(fragment, Placeholder):
            return fragment
        pattern = r"""(?<![^\s"'=(;|&])(\./)?(?=\.agents/tools/)"""
        return re.sub(pattern, lambda _: f"{project_root}/", fragment)

    return replace(command, words=[[*map(resolve_fragment, word)] for word in command.words])


def _create_property_schema(argument: ArgumentDeclaration) -> Json:
    default_note = "" if argument.default is None else f" (default: {argument.default!r})"
    description = f"{argument.description.strip()}{default_note}".strip()
    return _TYPE_SCHEMAS[argument.type] | ({"description": description} if description else {})
