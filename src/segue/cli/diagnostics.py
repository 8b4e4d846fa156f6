"""The diagnostic subcommands `models`, `tools`, `trace` and `doctor`.

A slow import that only some of these subcommands need is deferred to the function that uses it.
"""

import os
from collections.abc import Iterable
from typing import Any

import click

from segue.agent.project import open_project
from segue.cli import options
from segue.cli.output import format_stdout_table, print_json, print_lines
from segue.core.errors import UsageError
from segue.core.events import TableOutput


@click.command("models")
@click.argument("server", required=False)
@options.as_json
@options.project
@options.diagnostics
def list_models(server: str | None, as_json: bool, directory: str | None) -> None:
    """List models, with context sizes and prices.

    With no SERVER, those of every server that is ready.
    """
    from segue.cli.event_loop import run_coroutine
    from segue.commands.reports.models import fetch_model_lists, format_model_list

    with open_project(directory) as project:
        model_listings = run_coroutine(fetch_model_lists(project.settings, server))
    _print_report(
        model_listings,
        (section for listing in model_listings for section in format_model_list(listing)),
        as_json,
    )


@click.command("tools")
@options.as_json
@options.tool_choice
@options.project
@options.diagnostics
def list_tools(as_json: bool, directory: str | None, **values: Any) -> None:
    """List the tools that are offered, and why the rest are not."""
    from segue.cli.event_loop import run_coroutine
    from segue.commands.reports.tools import format_tools, list_project_tools
    from segue.ui.oneshot import OneShotFrontend

    with open_project(directory, options.get_settings_flags(values)) as project:
        availabilities = run_coroutine(
            list_project_tools(project, OneShotFrontend(should_buffer_answer=True))
        )
    _print_report(availabilities, format_tools(availabilities), as_json)


@click.command("trace")
@click.argument("count", metavar="[N]", type=click.IntRange(0), required=False)
@options.as_json
@options.project
@options.diagnostics
def show_traces(count: int | None, as_json: bool, directory: str | None) -> None:
    """Show the last N requests, and totals for each provider and day."""
    from segue.commands.reports.traces import (
        DEFAULT_TRACE_COUNT,
        build_trace_report,
        format_trace_report,
    )

    with open_project(directory) as project:
        trace_report = build_trace_report(
            project.metrics_database, DEFAULT_TRACE_COUNT if count is None else count
        )
    _print_report(trace_report, format_trace_report(trace_report), as_json)


@click.command("doctor")
@options.as_json
@options.project
@options.diagnostics
def run_doctor(as_json: bool, directory: str | None) -> int:
    """Check the installation, and report problems.

    The exit status is 1 if a problem is found.
    """
    from segue.cli.event_loop import run_coroutine
    from segue.commands.reports.doctor import format_diagnostics, run_diagnostics

    if not os.path.isdir(path := os.path.realpath(os.path.expanduser(directory or os.curdir))):
        raise UsageError(f"--project {directory} is not a directory.")
    report = run_coroutine(run_diagnostics(path))
    _print_report(report, format_diagnostics(report), as_json)
    return int(any(finding.state == "problem" for finding in report.findings))


def _print_report(data: object, sections: Iterable[str | TableOutput], as_json: bool) -> None:
    if as_json:
        print_json(data)
        return
    for index, section in enumerate(sections):
        lines = (
            [section]
            if isinstance(section, str)
            else [section.title, *format_stdout_table(section.columns, section.rows)]
        )
        print_lines([""] * bool(index) + lines)
