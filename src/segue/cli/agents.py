"""The `agents` subcommand, which lists the installed coding agents."""

import click

from segue.agent.project import open_project
from segue.backends.installed.discovery import discover_agents
from segue.cli import options
from segue.cli.event_loop import run_coroutine
from segue.cli.output import format_stdout_table, print_json, print_lines
from segue.commands.reports.agents import format_agents


@click.command("agents")
@options.as_json
@options.project
@options.diagnostics
def list_agents(as_json: bool, directory: str | None) -> None:
    """List installed agents, and which of them segue can drive.

    Each is started to ask whether it is signed in. No model is called.
    """
    with open_project(directory) as project:
        rows = run_coroutine(discover_agents(project.settings))
    if as_json:
        print_json(rows)
    else:
        table = format_agents(rows)
        print_lines(format_stdout_table(table.columns, table.rows))
