"""The `permit` subcommand, which prints the permission verdict for a command without running it."""

import contextlib
import shlex

import click

from segue.agent.project import open_project
from segue.cli import options
from segue.cli.output import print_lines
from segue.core.actions import ToolAction
from segue.core.errors import CallDeniedError, PermissionDeniedError
from segue.permissions.gate import PermissionGate
from segue.store.sessions import SessionStore
from segue.tools.context import ToolContext
from segue.tools.executor import create_permission_gate
from segue.tools.registry import validate_permission_rules
from segue.ui.oneshot import OneShotFrontend


@click.command("permit")
@click.argument("words", metavar="-- COMMAND", nargs=-1, required=True)
@click.option("-y", "--yes/--no-yes", default=None, help="Evaluate it as with --yes.")
@click.option("--edit/--no-edit", default=None, help="Evaluate it as with --no-edit.")
@click.option("--sandbox/--no-sandbox", default=None, help="Evaluate it as with --no-sandbox.")
@options.project
@options.diagnostics
def check_permission(words: tuple[str, ...], directory: str | None, **flags: bool | None) -> None:
    """Show whether a command would run, need approval or be denied.

    Nothing is run, and the sandbox is assumed to work. Quote a command that has shell syntax.
    """
    command = words[0] if len(words) == 1 else shlex.join(words)
    # No tool runs, so the in-memory store stays empty and nothing is written under `session_key`.
    with open_project(directory, flags) as project, contextlib.closing(SessionStore(None)) as store:
        context = ToolContext(
            workspace=project.workspace,
            session_key="permit",
            store=store,
            settings=project.settings,
            frontend=OneShotFrontend(should_buffer_answer=True),
        )
        validate_permission_rules(context)
        gate = create_permission_gate(context)
        print_lines([_get_verdict(gate, command, is_sandboxed=project.settings.defaults.sandbox)])


def _get_verdict(gate: PermissionGate, command: str, *, is_sandboxed: bool) -> str:
    try:
        check = gate.check_call("bash", ToolAction(summary="", command=command), is_sandboxed)
    except PermissionDeniedError as denial:
        return f"refuse: {denial.reason if isinstance(denial, CallDeniedError) else denial}"
    if reasons := dict.fromkeys(requirement.reason for requirement in check.requirements):
        return f"ask: {'; '.join(reasons)}"
    if not is_sandboxed:
        return "run: unconfined"
    return "run: in the read-only sandbox" if check.is_read_only else "run: in the sandbox"
