"""The tables that /help prints."""

from collections.abc import Iterable, Mapping, Sequence

from segue.commands.base import CommandContext, SlashCommand
from segue.core.events import TableOutput

_USAGE_COLUMN_WIDTH = 20


def create_help_table(heading: str, rows: Iterable[tuple[str, str]]) -> TableOutput:
    """Return a table of (usage, description) `rows`, padded so that all help tables align."""
    padded_rows = [(usage.ljust(_USAGE_COLUMN_WIDTH), description) for usage, description in rows]
    return TableOutput(heading, ("", ""), padded_rows)


def print_help(
    context: CommandContext, commands_by_heading: Mapping[str, Sequence[SlashCommand]]
) -> None:
    for heading, commands in commands_by_heading.items():
        if commands:
            context.print_output(create_help_table(heading, map(_format_help_row, commands)))


def _format_help_row(command: SlashCommand) -> tuple[str, str]:
    alias_suffix = f" (/{command.alias})" if command.alias else ""
    return f"/{command.name} {command.usage}".rstrip(), command.help + alias_suffix
