"""The /native command: export the session and resume it in another agent's CLI."""

import os

from segue.commands.base import CommandContext, Completion, SlashCommand
from segue.commands.user_input import select_value
from segue.core.errors import UsageError
from segue.core.text import suggest_closest_match
from segue.providers.targets import find_agent_program, format_not_installed_error, resolve_target

_AGENT_LABELS = {"claude-code": "Claude Code", "codex": "Codex"}


async def _run_native_agent(context: CommandContext, name: str) -> None:
    from segue.transcripts.exporter import export_transcript

    options = [(label, key) for key, label in _AGENT_LABELS.items()]
    if not (
        name := name.lower() or await select_value(context.console, "Continue in", options) or ""
    ):
        return
    if name not in _AGENT_LABELS:
        raise UsageError(
            f"Unknown export target '{name}'. {suggest_closest_match(name, [*_AGENT_LABELS])}"
        )
    settings, directory = context.project.settings, context.project.directory
    target = resolve_target(settings, name)
    if (path := find_agent_program(target.server, directory)) is None:
        raise UsageError(format_not_installed_error(target))
    exported_file = await export_transcript(
        name, context.agent.session.entries, directory, settings
    )
    context.print_output(f"Exported. Resume it with: {exported_file.command}")
    if settings.credentials.variables.intersection(target.server.pass_env):
        settings.credentials.export_saved_keys()  # In argv, a key would be visible to other users.
    # With a provider API key set, the program would bill that key instead of the subscription.
    key_variables = settings.secret_variables.difference(target.server.pass_env).intersection(
        os.environ
    )
    unset_arguments = [argument for key in sorted(key_variables) for argument in ("-u", key)]
    await context.console.run_program(
        ["/usr/bin/env", *unset_arguments, path, *exported_file.argv[1:]]
    )
    context.print_output(
        f"To import the result: segue import --from {name} {exported_file.argv[-1]}"
    )


def _list_agent_names(context: CommandContext) -> list[Completion]:
    return list(_AGENT_LABELS.items())


COMMANDS = (
    SlashCommand(
        "native",
        "[AGENT]",
        "Continue in the Claude Code or Codex CLI",
        _run_native_agent,
        complete=_list_agent_names,
    ),
)
