"""The `export` subcommand, which writes a session to a file, to stdout or to another agent."""

import os
import sys

import click

from segue.agent.project import ProjectContext, open_project
from segue.cli import options
from segue.cli.output import print_lines, print_notice
from segue.formats.export import export_session, infer_format, write_export
from segue.store.sessions import SessionInfo, SessionStore


@click.command("export")
@click.argument("session", metavar="[ID]", required=False)
@click.option(
    "--format",
    "export_format",
    type=click.Choice(["json", "markdown", "html"], case_sensitive=False),
    help="By default what the name of FILE suggests, or json.",
)
@click.option("-o", "--output", metavar="FILE", help="Write a file that only you can read.")
@click.option(
    "--to",
    "agent",
    type=click.Choice(["claude-code", "codex"], case_sensitive=False),
    help="Make it a new session of that agent, and print the command that resumes it.",
)
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@options.project
@options.diagnostics
def run_export(
    session: str | None,
    export_format: str | None,
    output: str | None,
    agent: str | None,
    force: bool,
    directory: str | None,
) -> None:
    """Write a session as JSON, Markdown or HTML, or for an agent."""
    if agent and (export_format or output or force):
        raise click.UsageError(
            f"--to {agent} cannot be combined with --format, --output or --force."
        )
    with open_project(directory) as project:
        store, info = project.store, project.find_session(session)
        export_format = export_format or infer_format(output or "")
        if agent:
            _export_to_agent(agent, project, info)
        elif output is None or output == "-":
            print_export(store, info, export_format)
        else:
            write_export(export_session(store, info, export_format), output, should_overwrite=force)


def print_export(store: SessionStore, info: SessionInfo, export_format: str) -> None:
    sys.stdout.buffer.writelines(
        chunk.encode() for chunk in export_session(store, info, export_format)
    )
    sys.stdout.flush()


def _export_to_agent(agent: str, project: ProjectContext, info: SessionInfo) -> None:
    from segue.cli.event_loop import run_coroutine
    from segue.transcripts.exporter import export_transcript

    directory = info.directory if os.path.isdir(info.directory) else project.directory
    exported_file = run_coroutine(
        export_transcript(agent, project.store.read_live_entries(info), directory, project.settings)
    )
    print_notice(f"Wrote {exported_file.path}. Resume the session with:")
    print_lines([exported_file.command])
