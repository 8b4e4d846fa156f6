"""The `compact` subcommand, which replaces a session's older messages with a summary."""

from typing import Any

import click

from segue.cli import options
from segue.cli.event_loop import run_coroutine
from segue.cli.output import print_lines
from segue.controller import open_controller
from segue.ui.oneshot import OneShotFrontend


@click.command("compact")
@click.argument("session", metavar="[ID]", required=False)
@options.agent
def compact_session(session: str | None, **values: Any) -> None:
    """Replace a session's older messages by a summary.

    They are only omitted from requests: `segue show` and `segue search` still include them.
    """

    async def run_compaction() -> bool:
        agent_options = options.build_agent_options(values, resume=session, latest=True)
        frontend = OneShotFrontend(should_buffer_answer=True)
        async with open_controller(agent_options, frontend) as controller:
            return await controller.compact_history()

    if not run_coroutine(run_compaction()):
        print_lines(["The session is too short to compact."])
