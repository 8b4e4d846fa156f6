"""The list of built-in slash commands, and its combination with user-defined commands."""

from segue.commands import (
    history,
    memory,
    native,
    permissions,
    prompt,
    providers,
    sessions,
    skills,
    targets,
    undo,
    usage,
)
from segue.commands.base import CommandContext, SlashCommand
from segue.commands.help import print_help


async def _show_help(context: CommandContext, _: str) -> None:
    print_help(context, _COMMANDS_BY_HEADING | {"Your own": _list_user_commands(context)})


async def _quit_session(context: CommandContext, _: str) -> None:
    try:
        await memory.offer_memory_update(context)
    finally:
        context.is_finished = True


_COMMANDS_BY_HEADING: dict[str, list[SlashCommand]] = {
    "Models and providers": [*targets.COMMANDS, *providers.COMMANDS],
    "Tools and permissions": [*permissions.COMMANDS],
    "Use and cost": [*usage.COMMANDS],
    "Sessions": [*sessions.COMMANDS, *history.COMMANDS, *native.COMMANDS],
    "Files": [*undo.COMMANDS],
    "The rest": [
        *prompt.COMMANDS,
        *skills.COMMANDS,
        *memory.COMMANDS,
        SlashCommand("help", "", "List the commands and keys", _show_help, is_read_only=True),
        SlashCommand("quit", "", "Leave", _quit_session, "exit"),
    ],
}


def list_builtin_commands() -> list[SlashCommand]:
    return [command for commands in _COMMANDS_BY_HEADING.values() for command in commands]


def get_reserved_names() -> set[str]:
    """Return the names and aliases of the built-in commands."""
    return {name for command in list_builtin_commands() for name in (command.name, command.alias)}


def list_commands(context: CommandContext) -> list[SlashCommand]:
    """Return the built-in commands, followed by the user-defined commands of `context`."""
    return [*list_builtin_commands(), *_list_user_commands(context)]


def _list_user_commands(context: CommandContext) -> list[SlashCommand]:
    return skills.discover_user_commands(context, get_reserved_names())
