"""The /undo, /redo and /diff commands."""

from segue.agent import undo
from segue.commands.base import CommandContext, SlashCommand
from segue.commands.user_input import parse_flag
from segue.core.events import DiffOutput


async def _undo_changes(context: CommandContext, argument: str) -> None:
    report = await undo.undo_turn(context.agent.session, dry_run=parse_flag(argument, "dry-run"))
    context.print_output("\n".join(report.format_lines()))


async def _redo_changes(context: CommandContext, _: str) -> None:
    context.print_output("\n".join((await undo.redo_turn(context.agent.session)).format_lines()))


async def _show_diff(context: CommandContext, _: str) -> None:
    patch = await undo.get_session_diff(context.agent.session.store, context.agent.session.info)
    context.print_output(DiffOutput(patch) if patch else "This session has changed no file.")


COMMANDS = (
    SlashCommand("undo", "[--dry-run]", "Revert the last turn's file changes", _undo_changes),
    SlashCommand("redo", "", "Reapply the changes that were last undone", _redo_changes),
    SlashCommand("diff", "", "Show what this session has changed in files", _show_diff),
)
