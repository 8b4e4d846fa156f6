"""Selects the secret variables of an agent process. Its commands and model can read them all."""

import os
from collections.abc import Iterable

from msgspec import Struct

from segue.config.settings import ServerConfig, Settings
from segue.host.processes import build_command_environment

AWS_VARIABLES = ("AWS_*",)
_GOOGLE_VARIABLES = ("GOOGLE_APPLICATION_CREDENTIALS",)


class _AuthVariables(Struct, frozen=True):
    agent_variables: tuple[str, ...] = ()
    # Keyed by the variable that enables the cloud provider.
    cloud_variables: dict[str, tuple[str, ...]] = {}
    vendor_prefixes: tuple[str, ...] = ("",)  # name prefixes of other keys that the agent accepts


# By protocol, or for an ACP agent by the name of its program.
_AUTH_VARIABLES = {
    "claude-code": _AuthVariables(
        ("CLAUDE_CODE_*",),
        {
            "CLAUDE_CODE_USE_BEDROCK": AWS_VARIABLES,
            "CLAUDE_CODE_USE_VERTEX": _GOOGLE_VARIABLES,
            "CLAUDE_CODE_USE_FOUNDRY": ("ANTHROPIC_FOUNDRY_*", "AZURE_CLIENT_*"),
        },
        ("ANTHROPIC_", "AWS_", "GOOGLE_APPLICATION_"),
    ),
    "codex": _AuthVariables(("CODEX_*",), vendor_prefixes=("OPENAI_",)),
    "gemini": _AuthVariables(
        cloud_variables={"GOOGLE_GENAI_USE_VERTEXAI": (*_GOOGLE_VARIABLES, "GOOGLE_API_KEY")},
        vendor_prefixes=("GEMINI_", "GOOGLE_"),
    ),
    "opencode": _AuthVariables(("OPENCODE_*",)),
}


def build_agent_environment(
    server: ServerConfig, settings: Settings, required_variables: Iterable[str] = ()
) -> dict[str, str]:
    """Return the environment of `server`'s process, with only the secrets that the agent needs.

    `required_variables` are the provider variables that the agent's configuration names.
    """
    auth_variables, variables = _get_auth_variables(server), os.environ | server.env
    allowed_names = [*auth_variables.agent_variables, *required_variables, *server.pass_env]
    for flag_variable, names in auth_variables.cloud_variables.items():
        if variables.get(flag_variable, "").lower() in ("1", "true", "yes", "on"):
            allowed_names += names
    # A provider key passed for commands would be billed instead of the subscription.
    allowed_names += set(settings.defaults.pass_env) - settings.secret_variables
    environment = settings.credentials.build_environment()
    return (
        build_command_environment(environment, settings.secret_variables, allowed_names)
        | server.env
    )


def list_withheld_keys(server: ServerConfig, settings: Settings) -> list[str]:
    """Return the names of the withheld variables that `server` could authenticate with."""
    withheld_names = settings.credentials.build_environment().keys() - build_agent_environment(
        server, settings
    )
    return sorted(
        name
        for name in withheld_names
        if name.startswith(_get_auth_variables(server).vendor_prefixes)
    )


def _get_auth_variables(server: ServerConfig) -> _AuthVariables:
    name = os.path.basename(server.command[0]) if server.protocol == "acp" else server.protocol
    return _AUTH_VARIABLES.get(name, _AuthVariables())
