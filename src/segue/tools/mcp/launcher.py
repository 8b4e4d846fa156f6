"""Variable expansion in MCP server configurations, and launching of stdio server processes."""

import json
import os
import re
import shutil
from urllib.parse import quote

from msgspec.structs import replace

from segue.config.file_bundle import read_project_bundle
from segue.config.trust import is_trusted
from segue.core.errors import ToolError
from segue.host.child_process import ChildProcess
from segue.host.paths import create_private_directory
from segue.host.processes import build_command_environment, erase_initial_environment
from segue.tools.custom.declarations import McpServerConfig
from segue.tools.mcp.spec import McpServerSpec

_VARIABLE = r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}|\$(\w+)"
_SECRET_NAME = r"(?i)key|token|secret|passw|auth|cookie|credential"


def expand_config(server: McpServerSpec) -> McpServerConfig:
    """Return the configuration of `server` with environment variables expanded.

    A configuration that comes from an editor is already expanded.
    """
    config = server.declaration
    if server.origin == "editor":
        return config
    environment = server.settings.credentials.build_environment()
    return replace(
        config,
        command=_expand_variables(config.command, environment),
        args=tuple(_expand_variables(argument, environment) for argument in config.args),
        cwd=_expand_variables(config.cwd, environment),
        url=_expand_variables(config.url, environment),
        env={
            name: _expand_variables(value, environment, can_omit_braces=True)
            for name, value in config.env.items()
        },
        headers={
            name: _expand_variables(value, environment, can_omit_braces=True).strip()
            for name, value in config.headers.items()
        },
    )


def collect_config_secrets(server: McpServerSpec, *, is_definite_only: bool) -> list[str]:
    """Return the configuration values to mask, longest first.

    Unless `is_definite_only` is set, values that may be ordinary paths or settings are included.
    """
    declaration, config = server.declaration, expand_config(server)
    named_values = [*config.env.items(), *config.headers.items(), ("url", config.url)]
    environment = server.settings.credentials.build_environment()
    named_values += _find_variables(
        environment, *declaration.env.values(), *declaration.headers.values()
    )
    values = [
        value
        for name, value in named_values
        if not is_definite_only or re.search(_SECRET_NAME, name)
    ]
    # Values in the URL and arguments have no name, so all but existing paths are masked.
    values += [
        value
        for _, value in _find_variables(environment, declaration.url, *declaration.args)
        if not os.path.exists(value)
    ]
    values += [value.rpartition(" ")[2] for value in values]  # The token of `Bearer TOKEN`.
    values += re.findall(r"://[^/:@\s]*:([^/@\s]+)@", " ".join(values))  # URL passwords.
    encoded_values = {
        encoded_value
        for value in values
        if len(value) > 5
        for encoded_value in (
            value,
            quote(value, safe="", errors="replace"),
            json.dumps(value)[1:-1],
        )
    }
    return sorted(encoded_values, key=len, reverse=True)


async def start_server_process(server: McpServerSpec, config: McpServerConfig) -> ChildProcess:
    if server.origin == "project" and not is_trusted(
        read_project_bundle(server.workspace.project_root)
    ):
        raise ToolError(
            f"the files of {server.workspace.project_root} have changed since they were trusted. "
            "Run `segue trust`."
        )
    base_directory = server.base_directory
    directory = os.path.join(base_directory, os.path.expanduser(config.cwd))
    argv = [config.command, *config.args]
    if server.origin == "user" and not config.cwd:
        # `npx` and `python -m` load code from the working directory, and the workspace is
        # untrusted.
        directory = create_private_directory(server.workspace.home_directory, "mcp")
        argv = [
            os.path.normpath(f"{base_directory}/{argument}")
            if re.match(r"\.\.?(/|$)", argument)
            else argument
            for argument in argv
        ]
    base_env = build_command_environment(
        server.settings.credentials.build_environment(),
        server.settings.secret_variables,
        passthrough=(),
    )
    erase_initial_environment(os.environ.keys() - base_env.keys())
    env, program = base_env | config.env, os.path.expanduser(argv[0])
    program = os.path.join(directory, program) if "/" in program else program
    if not (path := shutil.which(program, path=env.get("PATH"))):
        hint = " `command` is only the program; its arguments go in `args`." * (" " in argv[0])
        raise ToolError(f"the program in `command` is not installed, or not on PATH.{hint}")
    return await ChildProcess.start_process([path, *argv[1:]], directory, env)


def _find_variables(environment: dict[str, str], *texts: str) -> list[tuple[str, str]]:
    """Return `(name, value)` for each variable in `environment` that `texts` reference."""
    names = (match[1] or match[3] for text in texts for match in re.finditer(_VARIABLE, text))
    return [(name, environment[name]) for name in names if name in environment]


def _expand_variables(
    text: str, environment: dict[str, str], *, can_omit_braces: bool = False
) -> str:
    """Expand `${NAME}` in `text`, and if `can_omit_braces` also `$NAME`.

    An unset `$NAME` is left unchanged, since it may be part of a password.
    """

    def substitute_variable(match: re.Match[str]) -> str:
        name, default_value, unbraced_name = match.groups()
        if unbraced_name:
            return environment.get(unbraced_name, match[0]) if can_omit_braces else match[0]
        if default_value is None and name not in environment:
            raise ToolError(f"the environment variable {name} is required but not set.")
        return environment.get(name) or default_value or ""

    return re.sub(_VARIABLE, substitute_variable, text)
