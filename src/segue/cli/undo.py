"""The checkpoint subcommands `undo`, `redo`, `diff` and `prune`."""

import contextlib
import sys

import click

from segue.agent import undo
from segue.agent.project import ProjectContext, open_project
from segue.agent.undo import find_session_with_changes, open_checkpoint_history
from segue.checkpoints.history import RestoreOperation
from segue.cli import options
from segue.cli.event_loop import run_coroutine
from segue.cli.output import print_lines, print_notice
from segue.core.text import format_count
from segue.store.sessions import SessionInfo

_session_argument = click.argument("session", metavar="[ID]", required=False)


@click.command("undo")
@_session_argument
@click.option("--dry-run", is_flag=True, help="Only list what would be done.")
@options.project
@options.diagnostics
def run_undo(session: str | None, dry_run: bool, directory: str | None) -> int:
    """Revert the last turn's file changes, including those of commands."""
    return _run_undo_or_redo("undo", session, directory, dry_run=dry_run)


@click.command("redo")
@_session_argument
@options.project
@options.diagnostics
def run_redo(session: str | None, directory: str | None) -> int:
    """Reapply the changes that were last undone."""
    return _run_undo_or_redo("redo", session, directory)


def _run_undo_or_redo(
    subcommand: RestoreOperation,
    session: str | None,
    directory: str | None,
    *,
    dry_run: bool = False,
) -> int:
    with (
        open_project(directory) as project,
        contextlib.closing(
            project.store.open_session(_select_session(project, session, subcommand))
        ) as session_log,
    ):
        operation = (
            undo.undo_turn(session_log, dry_run=dry_run)
            if subcommand == "undo"
            else undo.redo_turn(session_log)
        )
        report = run_coroutine(operation)
    print_lines(report.format_lines())
    return 1 if report.problem else 0


@click.command("diff")
@_session_argument
@options.project
@options.diagnostics
def run_diff(session: str | None, directory: str | None) -> None:
    """Show what a session has changed in files."""
    with open_project(directory) as project:
        patch = run_coroutine(
            undo.get_session_diff(project.store, _select_session(project, session, "undo"))
        )
    if not patch:
        print_notice("The session has changed no file.")
    elif sys.stdout.isatty():
        print_lines([patch.removesuffix("\n")])
    else:
        sys.stdout.write(patch)  # unescaped, so that the patch can be applied


@click.command("prune")
@click.argument("session", metavar="ID")
@click.option(
    "--keep", type=click.IntRange(0), required=True, metavar="N", help="Turns that stay undoable."
)
@options.project
@options.diagnostics
def run_prune(session: str, keep: int, directory: str | None) -> None:
    """Delete a session's older checkpoints, but not its messages."""
    with open_project(directory) as project:
        pruned_count = run_coroutine(
            open_checkpoint_history(project.find_session(session)).prune_turns(keep)
        )
    print_lines([f"Deleted the checkpoints of {format_count(pruned_count, 'turn')}."])


def _select_session(
    project: ProjectContext, name: str | None, subcommand: RestoreOperation
) -> SessionInfo:
    if name is not None:
        return project.find_session(name)
    info = find_session_with_changes(project, subcommand)
    print_notice(f"Session '{info.name}':")
    return info
