"""The root command: the subcommand table, lazy subcommand loading and top-level error handling."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import click

from segue.cli.options import diagnostics
from segue.core.errors import SegueError
from segue.core.text import escape_control_characters
from segue.ui import wrap_for_stderr
from segue.version import __version__

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Maps each help heading to its subcommands, and each subcommand to its module in `segue.cli` and
# its summary. The summary repeats the start of the docstring, so that `--help` imports no
# subcommand module.
SUBCOMMAND_GROUPS = {
    "Work": {
        "ask": ("ask", "Send one prompt and print the answer."),
        "continue": ("ask", "Resume a session, on the same target or another."),
        "chat": ("chat", "Start an interactive session."),
        "tui": ("chat", "Start the full-screen app, with concurrent sessions."),
        "acp": ("acp", "Serve an editor over the Agent Client Protocol."),
        "demo": ("demo", "See a failing test fixed across two providers."),
    },
    "Sessions": {
        "list": ("session_queries", "List this project's sessions, newest first."),
        "show": ("session_queries", "Print a session, with its messages numbered."),
        "search": ("session_queries", "Find messages in all sessions, best match first."),
        "handoff": ("handoff", "Preview the losses of a handoff to another target."),
        "compact": ("compact", "Replace a session's older messages by a summary."),
        "fork": ("session_edits", "Copy a session, and print the id of the copy."),
        "rewind": ("session_edits", "Rewind a session by one turn, or to a message."),
        "rename": ("session_edits", "Change the id of a session."),
        "delete": ("session_edits", "Delete sessions and their checkpoints permanently."),
        "archive": ("session_edits", "Move sessions to compressed monthly files."),
        "restore": ("session_edits", "Restore sessions from the archive."),
        "export": ("session_export", "Write a session as JSON, Markdown or HTML, or for an agent."),
        "import": ("session_import", "Add a session from a file or from another agent."),
    },
    "Files": {
        "undo": ("undo", "Revert the last turn's file changes, including those of commands."),
        "redo": ("undo", "Reapply the changes that were last undone."),
        "diff": ("undo", "Show what a session has changed in files."),
        "prune": ("undo", "Delete a session's older checkpoints, but not its messages."),
    },
    "Setup": {
        "models": ("diagnostics", "List models, with context sizes and prices."),
        "tools": ("diagnostics", "List the tools that are offered, and why the rest are not."),
        "permit": ("permit", "Show whether a command would run, need approval or be denied."),
        "trace": ("diagnostics", "Show the last N requests, and totals for each provider and day."),
        "doctor": ("diagnostics", "Check the installation, and report problems."),
        "agents": ("agents", "List installed agents, and which of them segue can drive."),
        "eval": ("eval", "Score models on tasks, or check segue itself offline."),
        "mcp": ("mcp", "List the MCP servers' tools, or sign in to a server."),
        "skills": ("skills", "List the skills, or print one."),
        "memory": ("memory", "Show or update the project's memory and the vault."),
        "key": ("key", "Save a server's API key in a file that only you can read."),
        "trust": (
            "trust",
            "Let this project's tools, MCP servers, hooks and settings take effect.",
        ),
    },
    "Help": {
        "man": ("man_page", "Show the manual page; into a pipe, print its source."),
        "install-man": (
            "man_page",
            "Install the manual page, by default in ~/.local/share/man/man1.",
        ),
        "completion": ("man_page", "Print the completion script for a shell."),
    },
}
_SUBCOMMANDS = {
    name: subcommand
    for subcommands in SUBCOMMAND_GROUPS.values()
    for name, subcommand in subcommands.items()
}


class _SubcommandGroup(click.Group):
    """A click group that imports the module of a subcommand only when the subcommand is invoked."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUBCOMMANDS:
            return None
        module_name, _ = _SUBCOMMANDS[cmd_name]
        members = vars(import_module(f"segue.cli.{module_name}")).values()
        return next(
            member
            for member in members
            if isinstance(member, click.Command) and member.name == cmd_name
        )

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _SUBCOMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. {_get_unknown_subcommand_hint(args[0])}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, subcommands in SUBCOMMAND_GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{name:12}", text) for name, (_, text) in subcommands.items()]
                )

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        """Return the subcommands and options that start with `incomplete`.

        The implementation in `click.Group` would import every matching subcommand.
        """
        from click.shell_completion import CompletionItem

        subcommands = [
            CompletionItem(name, help=summary)
            for name, (_, summary) in _SUBCOMMANDS.items()
            if name.startswith(incomplete)
        ]
        return [*subcommands, *click.Command.shell_complete(self, ctx, incomplete)]

    def main(self, args: Sequence[str] | None = None, **extra: Any) -> NoReturn:  # type: ignore[override]
        try:
            exit_status = super().main(
                _insert_default_subcommand(sys.argv[1:] if args is None else args),
                standalone_mode=False,
                **extra,
            )
        except click.UsageError as error:
            command = error.ctx.command_path if error.ctx else "segue"
            _exit_with_error(f"{error.format_message()} See `{command} --help`.", 2)
        except click.Abort:
            exit_status = 130
        except SegueError as error:
            _exit_with_error(str(error), error.exit_status)
        except OSError as error:
            _exit_with_error(
                f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.", 1
            )
        except Exception as error:
            _exit_with_error(
                f"Internal error: {error!r}. Run with --debug, and please report the bug.", 1
            )
        sys.exit(exit_status if isinstance(exit_status, int) else 0)


def _get_unknown_subcommand_hint(name: str) -> str:
    from difflib import get_close_matches

    if " " not in name and (matches := get_close_matches(name.lower(), _SUBCOMMANDS, n=1)):
        return f"Did you mean '{matches[0]}'?"
    return 'To send a prompt, use `segue ask "..."` or `segue chat "..."`.'


def _insert_default_subcommand(args: Sequence[str]) -> list[str]:
    """Return `args` with `help` replaced by `--help`, or with the default subcommand if needed."""
    if args and args[0] == "help":
        return [*args[1:], "--help"]
    first_argument = next((arg for arg in args if arg not in ("-v", "--verbose", "--debug")), "-")
    if first_argument.startswith("-") and first_argument not in ("-h", "--help", "--version"):
        return [_get_interactive_subcommand(), *args]
    return list(args)


def _get_interactive_subcommand() -> str:
    from segue.config.loader import load_settings
    from segue.host.paths import find_project_root

    return load_settings(find_project_root(os.path.realpath(os.curdir))).settings.defaults.interface


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    import logging

    logging.getLogger("segue").debug("Traceback of the error below", exc_info=True)
    print(wrap_for_stderr(f"Error: {escape_control_characters(message)}"), file=sys.stderr)
    try:
        sys.stdout.flush()
    except OSError:  # Python would flush again at exit and change the exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(exit_status)


@click.group(
    cls=_SubcommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="segue %(version)s")
@diagnostics
def root_group() -> None:
    """A coding agent whose sessions move between model providers.

    With no command, segue opens the chat in the current directory.
    """
