"""The `acp` subcommand, which serves the Agent Client Protocol on stdin and stdout."""

from typing import Any

import click

from segue.acp.server import AcpServer
from segue.acp.stdio import open_stdio_streams
from segue.cli import options
from segue.cli.event_loop import add_stop_signal_handler, run_coroutine
from segue.controller import AgentOptions


@click.command("acp")
@options.agent
def serve_acp(**values: Any) -> None:
    """Serve an editor over the Agent Client Protocol.

    The editor starts this command. The options apply to every session that it opens.
    """
    run_coroutine(_serve_stdio(options.build_agent_options(values)))


async def _serve_stdio(agent_options: AgentOptions) -> None:
    async with open_stdio_streams() as (reader, writer, close_input):
        add_stop_signal_handler(close_input)
        await AcpServer(agent_options, reader, writer).serve_requests()
