"""Subcommands that modify sessions: `fork`, `rewind`, `rename`, `delete`, `archive` and `restore`.

A slow import that only some of these subcommands need is deferred to the function that uses it.
"""

import contextlib
import sys
import time

import click

from segue.agent.project import open_project
from segue.cli import options
from segue.cli.output import print_lines, print_notice
from segue.core.entries import MessageEntry
from segue.core.errors import SegueError, StoreError, UsageError
from segue.core.messages import TextPart
from segue.core.text import format_count
from segue.store.operations import fork_session, rename_session, rewind_session
from segue.store.sessions import SessionInfo, SessionStore
from segue.ui import input_history

_LOCK_BATCH_SIZE = 50  # each session and each of its subagents holds an open lock file

_session_argument = click.argument("session", metavar="ID")
_sessions_argument = click.argument("sessions", metavar="ID...", nargs=-1, required=True)


@click.command("fork")
@_session_argument
@click.option("--at", type=click.IntRange(1), metavar="N", help="Copy only up to message N.")
@click.option("--id", "name", metavar="NAME", help="Name the copy.")
@options.project
@options.diagnostics
def run_fork(session: str, at: int | None, name: str | None, directory: str | None) -> None:
    """Copy a session, and print the id of the copy."""
    with open_project(directory) as project:
        fork_info = fork_session(project.store, project.find_session(session), at, name)
    print_notice(f"Session '{fork_info.name}' is a {fork_info.source}.")
    print_lines([fork_info.name])


@click.command("rewind")
@_session_argument
@click.option("--to", type=click.IntRange(0), metavar="N", help="Keep the messages up to N.")
@options.project
@options.diagnostics
def run_rewind(session: str, to: int | None, directory: str | None) -> None:
    """Rewind a session by one turn, or to a message.

    Files are not changed; `segue undo` reverts file changes.
    """
    with (
        open_project(directory) as project,
        contextlib.closing(
            project.store.open_session(project.find_session(session))
        ) as session_log,
    ):
        removed_count = rewind_session(session_log, to)
        info = session_log.info
    summary = f"Removed {format_count(removed_count, 'message')}"
    print_lines([f"{summary}; '{info.name}' now has {info.messages}. No file was changed."])


@click.command("rename")
@_session_argument
@click.argument("name", metavar="NEW_ID")
@options.project
@options.diagnostics
def run_rename(session: str, name: str, directory: str | None) -> None:
    """Change the id of a session."""
    with (
        open_project(directory) as project,
        project.store.lock_sessions([project.find_session(session)]) as (info, *_),
    ):
        rename_session(project.store, info, name)
    print_lines([f"Renamed '{info.name}' to '{name}'."])


@click.command("delete")
@_sessions_argument
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--force", is_flag=True, help="Delete even if the archive file is missing.")
@options.project
@options.diagnostics
def run_delete(sessions: tuple[str, ...], yes: bool, force: bool, directory: str | None) -> None:
    """Delete sessions and their checkpoints permanently."""
    from segue.agent.undo import delete_session_files
    from segue.cli.event_loop import run_coroutine
    from segue.store.deletion import delete_sessions

    with open_project(directory) as project:
        selected_sessions = list(dict.fromkeys(map(project.find_session, sessions)))
        should_confirm = not yes and bool(sys.stdin) and sys.stdin.isatty()
        for requested_id in () if should_confirm else sessions:
            if (name := project.find_session(requested_id).name).lower() != requested_id.lower():
                raise UsageError(
                    f"No session has the id '{requested_id}'. To delete '{name}', pass its full id."
                )
        for info in selected_sessions if not force else ():
            try:
                next(project.store.read_rows(info), None)
            except StoreError as error:
                # The archive file would keep text that could no longer be deleted.
                raise StoreError(f"{error} If the archive file is lost, add --force.") from None
        if should_confirm:
            _confirm_deletion(selected_sessions)
        with project.store.lock_sessions(selected_sessions) as locked_sessions:
            for locked_session in locked_sessions:
                run_coroutine(delete_session_files(locked_session))
                _remove_prompts_from_history(project.store, locked_session)
            delete_sessions(project.store, locked_sessions)
    print_lines(f"Deleted '{info.name}'." for info in selected_sessions)


@click.command("archive")
@click.argument("sessions", metavar="[ID]...", nargs=-1)
@click.option(
    "--older-than",
    "days",
    type=click.IntRange(0, 10**6),
    metavar="DAYS",
    help="Archive this project's sessions that were unused for DAYS.",
)
@options.project
@options.diagnostics
def run_archive(sessions: tuple[str, ...], days: int | None, directory: str | None) -> None:
    """Move sessions to compressed monthly files."""
    from segue.store.archive import archive_sessions, reclaim_space

    if bool(sessions) == (days is not None):
        raise click.UsageError(
            f"Pass exactly one of ID and --older-than; got {'both' if sessions else 'neither'}."
        )
    with open_project(directory) as project:
        store, selected_sessions = (
            project.store,
            list(dict.fromkeys(map(project.find_session, sessions))),
        )
        if days is not None:
            cutoff_time = time.time() - days * 24 * 3600
            selected_sessions = [
                info
                for info in store.list_recent_sessions(project.project_root)
                if info.updated < cutoff_time and not info.archive
            ]
        for start in range(0, len(selected_sessions), _LOCK_BATCH_SIZE):
            with store.lock_sessions(
                selected_sessions[start : start + _LOCK_BATCH_SIZE]
            ) as locked_sessions:
                archive_sessions(store, locked_sessions)
        print_lines(
            [f"Archived '{info.name}'." for info in selected_sessions]
            or [f"No session matches --older-than {days}."]
        )
        reclaim_space(store)


@click.command("restore")
@_sessions_argument
@options.project
@options.diagnostics
def run_restore(sessions: tuple[str, ...], directory: str | None) -> None:
    """Restore sessions from the archive."""
    with open_project(directory) as project:
        selected_sessions = list(dict.fromkeys(map(project.find_session, sessions)))
        with project.store.lock_sessions(selected_sessions) as locked_sessions:
            project.store.restore_sessions(locked_sessions)
    print_lines(
        f"Restored '{info.name}'." if info.archive else f"'{info.name}' is not archived."
        for info in selected_sessions
    )


def _confirm_deletion(selected_sessions: list[SessionInfo]) -> None:
    for info in selected_sessions:
        print_notice(f"{info.name} ({format_count(info.messages, 'message')}): {info.title}")
    if not click.confirm(
        f"Permanently delete {format_count(len(selected_sessions), 'session')}?", err=True
    ):
        names_text = ", ".join(info.name for info in selected_sessions)
        raise SegueError(f"Deletion of {names_text} was not confirmed; no session was deleted.")


def _remove_prompts_from_history(store: SessionStore, info: SessionInfo) -> None:
    with contextlib.suppress(StoreError):  # an unreadable session can still be deleted
        prompts = (
            entry
            for entry in store.read_entries(info)
            if isinstance(entry, MessageEntry) and entry.role == "user"
        )
        input_history.remove_from_history(
            {
                part.text
                for entry in prompts
                for part in entry.parts[:1]
                if isinstance(part, TextPart)
            }
        )
