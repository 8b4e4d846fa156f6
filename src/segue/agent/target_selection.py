"""Selection of a target when the user specifies none, or only a server or a model."""

import asyncio
import contextlib
import os
from collections.abc import Sequence

from segue.backends import create_backend
from segue.config.loader import get_user_config_path
from segue.config.settings import Settings
from segue.core.entries import Entry
from segue.core.errors import ProviderError, UsageError
from segue.core.handoff import Handoff
from segue.core.messages import ModelOrigin
from segue.providers.model_list import ListedModel
from segue.providers.targets import (
    Target,
    get_readiness_error,
    resolve_origin,
    resolve_target,
)

_PROBE_TIMEOUT_SECONDS = 1.5
_MODEL_LIST_TIMEOUT_SECONDS = 10


class NoTargetError(UsageError):
    """No target was specified and no usable target was detected."""


async def select_target(
    settings: Settings,
    name: str | None,
    model: str | None = None,
    last_origin: ModelOrigin | None = None,
) -> Target:
    """Return a target that is ready for a request.

    `name` and `model` are the user's selection, if any. `last_origin` is the origin of the
    session's most recent reply, which is the default for a resumed session.
    """
    # An imported reply has no endpoint, and its server may be an agent without a driver.
    if (
        last_origin
        and not name
        and (last_origin.endpoint or last_origin.server in settings.servers)
    ):
        target = (
            resolve_target(settings, last_origin.server, model)
            if model
            else resolve_origin(settings, last_origin)
        )
        return await ensure_target_ready(settings, target)
    if not name:
        model = model or os.environ.get("SEGUE_MODEL")
        name = os.environ.get("SEGUE_PROVIDER") or settings.defaults.target
    if name := name or next(iter(list_servers_with_keys(settings)), None):
        return await ensure_target_ready(settings, resolve_target(settings, name, model))
    if agent_target := await find_signed_in_agent(settings):
        return resolve_target(settings, agent_target.origin.server, model)
    if local_targets := await list_local_targets(settings):
        return resolve_target(
            settings, local_targets[0].origin.server, model or local_targets[0].model
        )
    raise NoTargetError(_format_no_target_message(settings))


async def ensure_target_ready(settings: Settings, target: Target) -> Target:
    """Validate and return `target`. An empty `target.model` becomes the first listed model."""
    if reason := get_readiness_error(settings, target):
        raise UsageError(reason)
    if target.model:
        return target
    server_name = target.origin.server
    if target.server.azure:
        raise UsageError(
            f"Azure server {server_name} needs a deployment name. Use --on {server_name}:NAME."
        )
    try:
        models = await list_models(settings, target)
    except ProviderError as error:
        raise ProviderError(
            error.kind,
            f"Cannot list the models of {server_name}: {error}. "
            f"Start the server, or use --on {server_name}:MODEL.",
        ) from None
    if not models:
        raise UsageError(
            f"Server {server_name} lists no models. Load one, or use --on {server_name}:MODEL."
        )
    return resolve_target(settings, target.origin.deployment or server_name, models[0].id)


async def require_known_price(settings: Settings, target: Target) -> None:
    """Raise `UsageError` if `max_cost` is set and the price of `target` is unknown."""
    if settings.defaults.max_cost is None or await create_backend(target, settings).has_price():
        return
    alternative_hint = "" if target.server.is_agent else ", or set its prices in a deployment"
    raise UsageError(
        f"--max-cost cannot be enforced: the price of {target} is unknown. "
        f"Remove --max-cost{alternative_hint}."
    )


async def list_models(
    settings: Settings, target: Target, timeout_seconds: float = _MODEL_LIST_TIMEOUT_SECONDS
) -> list[ListedModel]:
    backend = create_backend(target, settings)
    try:
        # An installed agent's startup can exceed `timeout_seconds`; its driver has its own timeout.
        async with asyncio.timeout(None if target.server.is_agent else timeout_seconds):
            return await backend.list_models()
    except TimeoutError:
        raise ProviderError("transient", f"no response within {timeout_seconds:g} s") from None
    finally:
        await backend.close()


async def preview_handoff(
    settings: Settings, entries: Sequence[Entry], last_origin: ModelOrigin | None, target: Target
) -> Handoff:
    """Return the handoff report for moving `entries` to `target`, without network access."""
    source = None
    with contextlib.suppress(UsageError):  # the server may no longer be configured
        source = resolve_origin(settings, last_origin) if last_origin else None
    return await create_backend(target, settings).preview_handoff(entries, source)


def list_servers_with_keys(settings: Settings) -> list[str]:
    """Return the names of the remote servers in `settings` that have an API key."""
    return [
        name
        for name, server in settings.servers.items()
        if not server.local and settings.credentials.find_credential(server.key_variables)
    ]


async def find_signed_in_agent(settings: Settings) -> Target | None:
    """Return the target of the first installed agent in `settings` that is signed in, or None.

    The checks are sequential because each starts a process, which can take seconds.
    """
    for target in _list_installed_agents(settings):
        if await _is_signed_in(settings, target):
            return target
    return None


async def list_signed_in_agents(settings: Settings) -> list[Target]:
    targets = _list_installed_agents(settings)
    sign_in_states = await asyncio.gather(*(_is_signed_in(settings, target) for target in targets))
    return [
        target for target, is_signed_in in zip(targets, sign_in_states, strict=True) if is_signed_in
    ]


def _list_installed_agents(settings: Settings) -> list[Target]:
    targets = (resolve_target(settings, name) for name, s in settings.servers.items() if s.is_agent)
    return [target for target in targets if not get_readiness_error(settings, target)]


async def _is_signed_in(settings: Settings, target: Target) -> bool:
    from segue.backends.installed.discovery import inspect_agent

    return (await inspect_agent(settings, target)).state == "signed in"


async def list_local_targets(settings: Settings) -> list[Target]:
    """Return a target for each local server in `settings` that responds to a model list request.

    Each target uses the server's default model, or else its first listed model.
    """

    async def probe_server(name: str) -> Target | None:
        with contextlib.suppress(ProviderError):
            target = resolve_target(settings, name)
            if models := await list_models(settings, target, _PROBE_TIMEOUT_SECONDS):
                return resolve_target(settings, name, target.model or models[0].id)
        return None

    local_server_names = [name for name, server in settings.servers.items() if server.local]
    return [
        target for target in await asyncio.gather(*map(probe_server, local_server_names)) if target
    ]


def list_configured_targets(settings: Settings) -> list[Target]:
    """Return the fully configured deployments and servers in `settings`, without network access."""
    targets = (
        resolve_target(settings, name)
        for name in (*settings.deployments, *list_servers_with_keys(settings))
    )
    return [
        target for target in targets if target.model and not get_readiness_error(settings, target)
    ]


async def list_ready_targets(settings: Settings) -> list[Target]:
    """Return the configured targets, signed-in agents and running local servers in `settings`."""
    agent_targets, local_targets = await asyncio.gather(
        list_signed_in_agents(settings), list_local_targets(settings)
    )
    return [*list_configured_targets(settings), *agent_targets, *local_targets]


def _format_no_target_message(settings: Settings) -> str:
    servers = settings.servers
    key_variables = [
        s.key_variables[0] for s in servers.values() if s.key_variables and not s.local
    ]
    local_server_names = [name for name, server in servers.items() if server.local]
    agent_names = [name for name, s in servers.items() if s.is_agent and s.needs_sign_in]
    return (
        "No model is available. segue looked for:\n"
        f"  a target in --on, SEGUE_PROVIDER or {get_user_config_path()}\n"
        f"  a key in {', '.join(key_variables)}\n"
        f"  a signed-in agent: {', '.join(agent_names)}\n"
        f"  a local server: {', '.join(local_server_names)}\n"
        "Set a key (or run `segue key anthropic`), start a local server, or try `segue demo`."
    )
