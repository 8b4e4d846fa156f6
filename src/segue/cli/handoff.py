"""The `handoff` subcommand, which previews the conversion of a session for another target."""

import click

from segue.agent.project import open_project
from segue.agent.target_selection import preview_handoff
from segue.cli import options
from segue.cli.event_loop import run_coroutine
from segue.cli.output import print_json, print_lines
from segue.commands.formatting import format_handoff_report
from segue.core.errors import SegueError, UsageError
from segue.providers.targets import resolve_target


@click.command("handoff")
@click.argument("session", metavar="[ID]", required=False)
@options.target
@options.as_json
@options.accept_loss
@options.project
@options.diagnostics
def run_handoff(
    session: str | None,
    on: str | None,
    provider: str | None,
    model: str | None,
    as_json: bool,
    accept_loss: str | None,
    directory: str | None,
) -> None:
    """Preview the losses of a handoff to another target.

    It needs no key and no network, and changes nothing.
    """
    if not (name := options.get_target_name(on, provider)):
        raise UsageError("Missing --on: pass the target to preview, as in --on google.")
    with open_project(directory, {"accept_loss": accept_loss}) as project:
        info, settings = project.find_session(session), project.settings
        entries = project.store.read_live_entries(info)
        report = run_coroutine(
            preview_handoff(settings, entries, info.origin, resolve_target(settings, name, model))
        )
    if as_json:
        print_json(report)
    else:
        print_lines(format_handoff_report(report))
    if accept_loss and report.is_worse_than(settings.defaults.accept_loss):
        raise SegueError(f"Handoff grade {report.grade} is worse than --accept-loss {accept_loss}.")
