"""The `chat` and `tui` subcommands. They defer imports so that the prompt appears first."""

import os
from typing import Any

import click

from segue.cli import options
from segue.core.errors import UsageError
from segue.ui.terminal import AlternateScreenTerminal, RawTerminal


@click.command("chat")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@click.option(
    "-r",
    "--resume",
    metavar="[ID]",
    is_flag=False,
    flag_value="",
    help="Reopen a session; without an id, pick one.",
)
@click.option(
    "-c", "--continue", "latest", is_flag=True, help="Resume this project's latest session."
)
@click.option("--id", "name", metavar="NAME", help="Name the new session.")
@options.agent
def run_chat(**values: Any) -> int:
    """Start an interactive session. This is the default subcommand."""
    return _run_interactive("chat", values)


@click.command("tui", params=run_chat.params)
def run_tui(**values: Any) -> int:
    """Start the full-screen app, with concurrent sessions."""
    return _run_interactive("tui", values)


def _run_interactive(subcommand: str, values: dict[str, Any]) -> int:
    """Run the frontend of `subcommand` with the parsed click `values`, and return the exit status.

    Keyboard input is buffered while the frontend is being imported.
    """
    if not (os.isatty(0) and os.isatty(1)) or os.environ.get("TERM") == "dumb":
        raise UsageError(
            f"`segue {subcommand}` requires a terminal on stdin and stdout, with a TERM other than "
            "'dumb'. For pipes and scripts, use `segue ask`."
        )
    prompt = " ".join(values.pop("words"))
    session_options = {name: values.pop(name) for name in ("resume", "latest", "name")}
    directory = os.path.abspath(os.path.expanduser(values["directory"] or os.curdir))
    with AlternateScreenTerminal() if subcommand == "tui" else RawTerminal() as terminal:
        with terminal.show_startup_prompt(directory):
            from segue.cli.event_loop import run_coroutine

            if subcommand == "tui":
                from segue.ui.tui.app import run_full_screen_app as run_app
            else:
                from segue.ui.chat.app import run_chat_app as run_app

            agent_options = options.build_agent_options(values, **session_options)
        return run_coroutine(run_app(agent_options, terminal, prompt))
