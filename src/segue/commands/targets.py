"""Commands that list models and switch the session to another target."""

from collections.abc import Iterator

from segue.agent.target_selection import ensure_target_ready, list_local_targets
from segue.commands.base import CommandContext, Completion, SlashCommand
from segue.commands.formatting import format_handoff_report, format_switch_report
from segue.commands.provider_setup import add_server, prompt_for_key, select_model
from segue.commands.reports import models
from segue.commands.user_input import request_confirmation, select_value
from segue.config.settings import Settings
from segue.core.errors import UsageError
from segue.core.events import Notice
from segue.providers.model_list import is_chat_model, read_cached_models
from segue.providers.targets import Target, get_readiness_error, resolve_target

_ADD_SERVER_OPTION = " add"  # The leading space prevents a collision with a target name.


async def _switch_target(context: CommandContext, name: str) -> None:
    settings = context.project.settings
    if not (name := name or await _select_target(context, "Switch to") or ""):
        return
    target = resolve_target(settings, name)
    if _is_key_missing(settings, target) and not await prompt_for_key(
        context.console, settings, target.origin.server
    ):
        return
    if not target.model and not get_readiness_error(settings, target):
        if not (model := await select_model(context.console, settings, target)):
            return
        target = resolve_target(settings, name, model)
    await _confirm_and_switch_target(context, target)


async def _switch_model(context: CommandContext, model: str) -> None:
    settings, current_target = context.project.settings, context.agent.target
    if model := model or await select_model(context.console, settings, current_target) or "":
        await _confirm_and_switch_target(
            context, resolve_target(settings, current_target.origin.server, model)
        )


async def _preview_handoff(context: CommandContext, name: str) -> None:
    if name := name or await _select_target(context, "Preview a handoff to") or "":
        handoff = await context.agent.preview_handoff(
            resolve_target(context.project.settings, name)
        )
        context.console.print_output("\n".join(format_handoff_report(handoff)))


async def _list_models(context: CommandContext, server: str) -> None:
    for model_list in await models.fetch_model_lists(context.project.settings, server):
        context.print_output(*models.format_model_list(model_list))


async def _confirm_and_switch_target(context: CommandContext, target: Target) -> None:
    agent, console = context.agent, context.console
    target = await ensure_target_ready(context.project.settings, target)
    if target == agent.target:
        console.print_output(f"Already on {target}.")
        return
    lost_capabilities = sorted(agent.target.capabilities - target.capabilities)
    if agent.session.info.messages:
        lost_capabilities = []  # The switch report already lists them.
        handoff = await agent.preview_handoff(target)
        console.print_output("\n".join(format_switch_report(handoff)))
        is_loss_unacceptable = handoff.is_worse_than(agent.settings.defaults.accept_loss)
        should_confirm = handoff.is_worse_than("compensated") and not is_loss_unacceptable
        if should_confirm and not await request_confirmation(
            console, f"Switch to {target} despite the losses?"
        ):
            console.print_output(f"Staying on {agent.target}.")
            return
    await agent.switch_target(target)
    console.print_output(
        f"Now on {target}."
        + f" It lacks {' and '.join(lost_capabilities)}." * bool(lost_capabilities)
    )
    model_ids = [model.id for model in read_cached_models(target)]
    if model_ids and not any(name.startswith(target.model) for name in model_ids):
        console.show_event(
            Notice(f"{target.origin.server} has not listed that model; see /models.")
        )


async def _select_target(context: CommandContext, title: str) -> str | None:
    """Prompt with `title` for a target, and return its name, or None if the prompt is dismissed.

    Installed agents are not probed, since that can take seconds.
    """
    settings = context.project.settings
    all_targets = (
        resolve_target(settings, target_name)
        for target_name in (*settings.deployments, *settings.servers)
    )
    candidates = [
        candidate
        for candidate in all_targets
        if candidate.origin.deployment or not candidate.server.local
    ]
    ready_targets = [
        candidate for candidate in candidates if not get_readiness_error(settings, candidate)
    ]
    ready_targets += await list_local_targets(settings)
    ready_names = [
        candidate.name.rstrip(":")
        for candidate in ready_targets
        if candidate != context.agent.target
    ]
    names_without_key = [
        candidate.name.rstrip(":")
        for candidate in candidates
        if _is_key_missing(settings, candidate)
    ]
    running_servers = {target.origin.server for target in ready_targets}
    local_servers = (name for name, server in settings.servers.items() if server.local)
    stopped_servers = [name for name in local_servers if name not in running_servers]
    options = [
        *((name, name) for name in ready_names),
        *((f"{name} (needs a key)", name) for name in names_without_key),
        *((f"{name} (local, not running)", name) for name in stopped_servers),
        ("Add a server by its address", _ADD_SERVER_OPTION),
    ]
    selection = await select_value(context.console, title, options)
    if selection in stopped_servers:
        raise UsageError(
            f"Local server '{selection}' is not running or has no model. Start it, then try again."
        )
    if selection == _ADD_SERVER_OPTION:
        return await add_server(context.console, context.project)
    return selection


def _is_key_missing(settings: Settings, target: Target) -> bool:
    server = target.server
    return bool(
        target.url
        and server.key_variables
        and not server.local
        and not settings.credentials.find_credential(server.key_variables)
    )


def _iter_target_completions(context: CommandContext) -> Iterator[Completion]:
    settings = context.project.settings
    for name, deployment in settings.deployments.items():
        yield name, f"{deployment.server}:{deployment.model}".rstrip(":")
    yield from list_server_names(context)
    for name in settings.servers:
        yield from (
            (f"{name}:{model}", "")
            for model in _list_known_models(context, resolve_target(settings, name))
        )


def list_server_names(context: CommandContext) -> list[Completion]:
    return [
        (name, server.default_model) for name, server in context.project.settings.servers.items()
    ]


def _list_current_server_models(context: CommandContext) -> list[Completion]:
    return [(model, "") for model in _list_known_models(context, context.agent.target)]


def _list_known_models(context: CommandContext, target: Target) -> list[str]:
    model_ids = [model.id for model in read_cached_models(target)]
    return model_ids or [
        *filter(is_chat_model, context.model_catalog.get(target.server.prices, ()))
    ]


COMMANDS = (
    SlashCommand(
        "switch",
        "[TARGET]",
        "Continue with another provider or model",
        _switch_target,
        "s",
        _iter_target_completions,
    ),
    SlashCommand(
        "handoff",
        "[TARGET]",
        "Preview what a switch would cost",
        _preview_handoff,
        complete=_iter_target_completions,
    ),
    SlashCommand(
        "model",
        "[MODEL]",
        "Use another model of this server",
        _switch_model,
        "m",
        _list_current_server_models,
    ),
    SlashCommand(
        "models",
        "[SERVER]",
        "List models, with context sizes and prices",
        _list_models,
        complete=list_server_names,
        is_read_only=True,
    ),
)
