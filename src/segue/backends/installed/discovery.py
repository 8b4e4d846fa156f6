"""Detects installed coding agents and their sign-in state."""

import asyncio
import os
from typing import Literal

from msgspec import Struct, field

from segue.backends.installed.backend import DRIVERS, InstalledAgentBackend
from segue.config.settings import ServerConfig, Settings
from segue.core.errors import ProviderError
from segue.providers.targets import Target, find_agent_program, resolve_target

# Program names of the agents that segue detects but has no driver for.
_DETECTED_ONLY_PROGRAMS = {
    "aider": ("aider",),
    "copilot": ("copilot",),
    "cursor": ("cursor-agent", "cursor"),
    "windsurf": ("windsurf",),
    "cline": ("cline",),
    "ollama": ("ollama",),
}


class InstalledAgentInfo(Struct, frozen=True):
    name: str
    state: Literal["not installed", "installed", "signed out", "signed in", "failed"]
    program: str | None
    is_supported: bool = field(name="drivable")  # whether `--on NAME` accepts it
    capabilities: tuple[str, ...] = ()
    note: str = ""


async def discover_agents(settings: Settings) -> list[InstalledAgentInfo]:
    """Return the state of each agent in `settings`, and of each known agent without a driver.

    Installed agents are started, but no model is called.
    """
    names = [name for name, server in settings.servers.items() if server.is_agent]
    agents = await asyncio.gather(
        *(inspect_agent(settings, resolve_target(settings, name)) for name in names)
    )
    return [
        *agents,
        *(_detect_program(name) for name in _DETECTED_ONLY_PROGRAMS if name not in names),
    ]


async def inspect_agent(settings: Settings, target: Target) -> InstalledAgentInfo:
    name, driver_class = target.origin.server, DRIVERS[target.server.protocol]
    if (path := find_agent_program(target.server, os.curdir)) is None:
        return InstalledAgentInfo(name, "not installed", None, True, driver_class.capabilities)
    if not target.server.needs_sign_in:
        return InstalledAgentInfo(
            name, "installed", path, True, driver_class.capabilities, "sign-in unknown"
        )
    try:
        is_signed_in = await InstalledAgentBackend(target, settings).is_signed_in()
    except ProviderError as error:
        return InstalledAgentInfo(name, "failed", path, True, driver_class.capabilities, str(error))
    return InstalledAgentInfo(
        name, "signed in" if is_signed_in else "signed out", path, True, driver_class.capabilities
    )


def _detect_program(name: str) -> InstalledAgentInfo:
    paths = (
        find_agent_program(ServerConfig(protocol="acp", command=(p,)), os.curdir)
        for p in _DETECTED_ONLY_PROGRAMS[name]
    )
    path, is_server = next(filter(None, paths), None), name == "ollama"
    note = "a model server, used through its API" if is_server else ""
    return InstalledAgentInfo(
        name, "installed" if path else "not installed", path, is_server, note=note
    )
