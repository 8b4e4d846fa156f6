"""The /providers, /key and /agents commands."""

import re

from segue.commands.base import CommandContext, Completion, SlashCommand
from segue.commands.provider_setup import add_server, prompt_for_key, reload_servers
from segue.commands.user_input import request_confirmation, select_value
from segue.config import writer
from segue.config.loader import get_user_config_path
from segue.config.settings import Settings
from segue.core.errors import UsageError
from segue.core.events import TableOutput
from segue.providers.targets import Target, get_readiness_error, resolve_target


async def _manage_providers(context: CommandContext, argument: str) -> None:
    action, *names = argument.split() or [""]
    match action.lower(), names:
        case "", []:
            context.print_output(_create_servers_table(context))
        case "add", [] | [_]:
            if name := await add_server(context.console, context.project, *names):
                context.print_output(f"/switch {name} moves this conversation there.")
        case "remove", [name]:
            await _remove_server(
                context, resolve_target(context.project.settings, name).origin.server
            )
        case "default", []:
            writer.set_value("defaults", "target", context.agent.target.name)
            context.print_output(
                f"{context.agent.target.name} is now your default, in {get_user_config_path()}."
            )
        case _:
            raise UsageError(
                f"Invalid arguments {argument!r}. "
                "Usage: /providers [add [NAME] | remove NAME | default]."
            )


async def _manage_key(context: CommandContext, argument: str) -> None:
    settings = context.project.settings
    if argument.lower().endswith(" --forget"):
        context.print_output(
            settings.credentials.delete_key(settings.get_key_variable(argument.split()[0]))
        )
        return
    options = [(f"{name}  {state}", name) for name, state in _list_servers_with_keys(context)]
    if server := argument or await select_value(context.console, "Enter a key for", options):
        await prompt_for_key(context.console, settings, server)


async def _list_agents(context: CommandContext, _: str) -> None:
    from segue.backends.installed import discovery
    from segue.commands.reports import agents

    context.print_output(
        agents.format_agents(await discovery.discover_agents(context.project.settings))
    )


def _create_servers_table(context: CommandContext) -> TableOutput:
    settings = context.project.settings
    targets = [
        resolve_target(settings, name)
        for name, server in settings.servers.items()
        if not server.is_agent
    ]
    # The URL's userinfo and query string may contain secrets.
    rows = [
        (
            target.origin.server,
            target.server.protocol,
            re.sub(r"(?<=//)[^/]*@|\?.*", "", target.url),
            _describe_key_state(settings, target),
        )
        for target in targets
    ]
    return TableOutput("Servers", ("Server", "Protocol", "Address", "State"), rows)


def _describe_key_state(settings: Settings, target: Target) -> str:
    if not target.url:
        return "needs an address"
    if credential := settings.credentials.find_credential(target.server.key_variables):
        return "saved key" if credential.is_saved else f"key in {credential.variable}"
    return "needs a key" if get_readiness_error(settings, target) else "needs no key"


async def _remove_server(context: CommandContext, name: str) -> None:
    settings = context.project.settings
    references = {
        "this conversation": [context.agent.target.origin.server],
        "defaults.target": [settings.defaults.target],
        "fallback.chain": settings.fallback.chain,
        "compaction.target": [settings.compaction.target],
        "subagents.targets": settings.subagents.targets,
        **{
            f"deployments.{key}": [deployment.server]
            for key, deployment in settings.deployments.items()
        },
    }
    for referrer, targets in references.items():
        if name.lower() in (target.partition(":")[0].lower() for target in targets):
            raise UsageError(
                f"Cannot remove server '{name}': it is used by {referrer}. Change that first."
            )
    variables = set(settings.servers[name].key_variables)
    if await request_confirmation(
        context.console, f"Remove {name} from {get_user_config_path()}, with any saved key?"
    ):
        writer.remove_value("servers", name)
        reload_servers(context.project)
        variables -= {
            key_variable
            for server in settings.servers.values()
            for key_variable in server.key_variables
        }
        for variable in variables & settings.credentials.saved_keys.keys():
            settings.credentials.delete_key(variable)
        context.print_output(f"Removed {name}.")


def _list_servers_with_keys(context: CommandContext) -> list[Completion]:
    settings = context.project.settings
    names = (name for name, server in settings.servers.items() if server.key_variables)
    return [(name, _describe_key_state(settings, resolve_target(settings, name))) for name in names]


def _list_provider_actions(context: CommandContext) -> list[Completion]:
    return [
        ("add", "Add a server by its address"),
        ("remove", "Remove a server that you added"),
        ("default", "Start new sessions on the current target"),
    ]


COMMANDS = (
    SlashCommand(
        "agents", "", "List the coding agents installed here", _list_agents, "a", is_read_only=True
    ),
    SlashCommand(
        "providers",
        "[ACTION]",
        "List, add or remove servers",
        _manage_providers,
        complete=_list_provider_actions,
    ),
    SlashCommand(
        "key",
        "[SERVER]",
        "Enter a server's API key, or --forget it",
        _manage_key,
        "k",
        _list_servers_with_keys,
    ),
)
