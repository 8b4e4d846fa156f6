"""Resolution of targets. A target is one model on one server, with its request settings."""

import hashlib
import os
import re

from msgspec import Struct
from msgspec.structs import replace

from segue.config.settings import (
    DeploymentConfig,
    ReasoningSetting,
    Retention,
    ServerConfig,
    Settings,
)
from segue.core.errors import UsageError
from segue.core.messages import ModelOrigin
from segue.core.text import suggest_closest_match
from segue.host.paths import find_project_root, is_within
from segue.providers.model_profiles import ModelProfile, get_model_profile

AGENT_DEFAULT_MODEL = "default"  # selects the model in an installed agent's own configuration
_HEADER_LINE = r"[\w!#$%&'*+.^`|~-]+[ \t]*:[\t -~]*"


class Target(Struct, frozen=True, kw_only=True):
    """One model on one server, with its request settings. It contains no credentials."""

    origin: ModelOrigin
    server: ServerConfig
    url: str
    profile: ModelProfile
    reasoning: ReasoningSetting | None
    retention: Retention
    max_tokens: int | None  # None: the server's default
    context_window: int | None  # None: not configured; the model catalog is used
    supports_images: bool
    prices: tuple[float, float] | None = None  # configured (input, output) USD per million tokens
    has_explicit_max_tokens: bool = False
    omitted_parameters: frozenset[str] = frozenset()  # dotted paths that the provider rejected

    @property
    def model(self) -> str:
        return self.origin.model

    @property
    def name(self) -> str:
        """The value of `--on` that selects this target."""
        return self.origin.deployment or str(self.origin)

    @property
    def is_local(self) -> bool:
        """Whether the model runs on the user's hardware, based on `server`, `model` and `url`."""
        is_hosted = self.server.ollama_api and (
            self.model.endswith("cloud") or "ollama.com" in self.url
        )
        return self.server.local and not is_hosted

    @property
    def capabilities(self) -> frozenset[str]:
        support_by_capability = {
            "images": self.supports_images,
            "reasoning": self.profile.reasoning_control != "absent"
            or self.profile.has_default_reasoning,
            "structured output": self.server.structured_output != "never"
            and not self.server.is_agent,
        }
        return frozenset(
            name for name, is_supported in support_by_capability.items() if is_supported
        )

    def __str__(self) -> str:
        return str(self.origin)


def resolve_target(settings: Settings, name: str, model: str | None = None) -> Target:
    """Resolve `name`, a deployment, a server or `server:model`, to a target.

    `model` overrides the configured model. The model of the result may be empty.
    """
    if (deployment := _find_table_key(name, settings.deployments)) is not None:
        config = settings.deployments[deployment]
        if _find_table_key(config.server, settings.servers) is None:
            hint = suggest_closest_match(config.server, [*settings.servers])
            raise UsageError(
                f"Deployment '{name}' names an unknown server '{config.server}'. {hint}"
            )
    else:
        server_name, _, model_name = name.partition(":")
        config = DeploymentConfig(server=server_name, model=model_name)
    if (key := _find_table_key(config.server, settings.servers)) is None:
        hint = suggest_closest_match(config.server, [*settings.deployments, *settings.servers])
        raise UsageError(f"Unknown server or deployment '{config.server}'. {hint}")

    server = settings.servers[key]
    model = (
        model
        or config.model
        or server.default_model
        or (AGENT_DEFAULT_MODEL if server.is_agent else "")
    )
    url = resolve_base_url(key, server)
    model_profile = get_model_profile(model, server.reasoning_knob)
    if url != server.url.rstrip("/"):
        server = replace(server, eager_tool_streaming=False)
    endpoint = hashlib.sha256(url.encode()).hexdigest()[:12]
    explicit_max_tokens = config.max_tokens or settings.defaults.max_tokens
    return Target(
        origin=ModelOrigin(key, server.protocol, model, endpoint, deployment or ""),
        server=server,
        url=url,
        profile=model_profile,
        reasoning=config.reasoning or settings.defaults.reasoning,
        retention=config.reasoning_retention,
        max_tokens=explicit_max_tokens or _get_default_max_tokens(server, model_profile, config),
        has_explicit_max_tokens=bool(explicit_max_tokens),
        context_window=config.context_window,
        supports_images=server.images and model_profile.supports_images
        if config.images is None
        else config.images,
        prices=None
        if config.input_price is None
        else (config.input_price, config.output_price or 0),
    )


def _get_default_max_tokens(
    server: ServerConfig, model_profile: ModelProfile, config: DeploymentConfig
) -> int | None:
    """Return the default `max_tokens` of `model_profile`, capped by `config.context_window` / 4.

    Return None if `server` needs no value and no limit is known: an arbitrary default could
    truncate a reply or exceed the context window.
    """
    max_tokens = None if server.local else model_profile.max_output_tokens
    if server.protocol == "anthropic" and not max_tokens:  # the Messages API requires it
        max_tokens = model_profile.max_output_tokens or (8192 if server.local else 32000)
    return min(max_tokens, (config.context_window or 2**30) // 4) if max_tokens else None


def resolve_origin(settings: Settings, origin: ModelOrigin) -> Target:
    """Resolve `origin` to a target, using `origin.deployment` if `settings` still defines it."""
    config = settings.deployments.get(origin.deployment)
    if config and config.server.lower() == origin.server.lower():
        return resolve_target(settings, origin.deployment, origin.model)
    return resolve_target(settings, str(origin))


def get_url_variable(server_name: str) -> str:
    return f"SEGUE_{re.sub('[^A-Z0-9]', '_', server_name.upper())}_BASE_URL"


def resolve_base_url(name: str, server: ServerConfig) -> str:
    if url := os.environ.get(get_url_variable(name), "").strip():
        return url.rstrip("/")
    if not (url := os.environ.get(server.url_env, "").strip().rstrip("/")):
        return server.url.rstrip("/")
    if server.ollama_api and "://" not in url:
        url = f"http://{url}" if re.search(r":\d+$", url) else f"http://{url}:11434"
    return url.removesuffix(server.url_env_path) + server.url_env_path


def get_readiness_error(settings: Settings, target: Target) -> str | None:
    """Return an error message if `target` lacks a program, URL or valid key, else None."""
    server, name = target.server, target.origin.server
    if server.is_agent:
        return None if find_agent_program(server, os.curdir) else format_not_installed_error(target)
    if not _is_valid_url(target.url):
        reason = f"'{target.url}' is not an http(s) URL" if target.url else "none is set"
        setting_name = server.url_env or f"url under [servers.{name}]"
        hint = f"Set {setting_name} or {get_url_variable(name)}."
        return f"{name} needs a base URL, but {reason}. {hint}"
    credentials = settings.credentials
    credential = credentials.find_credential(server.key_variables)
    if server.key_variables and not server.local and not credential:
        return f"{name} needs a key. Set {server.key_variables[0]}, or run `segue key {name}`."
    for variable in (*server.key_variables, *server.header_env.values()):
        value = credentials.get_value(variable)
        if not (value.isascii() and value.isprintable()):
            return (
                f"{variable} contains a character that is not printable ASCII. Copy the key again."
            )
    for line_number, line in enumerate(os.environ.get(server.headers_env, "").split("\n"), 1):
        if line.strip() and not re.fullmatch(_HEADER_LINE, line.strip(), re.ASCII):
            location = f"Line {line_number} of {server.headers_env}"
            return f"{location} is not `Name: value` in printable ASCII."
    return None


def find_agent_program(server: ServerConfig, directory: str) -> str | None:
    """Return the path of the agent program of `server`, or None if it is not installed.

    The PATH search skips the project that contains `directory`.
    """
    from segue.host.processes import find_program

    name = os.path.expanduser(server.command[0]) if server.command else ""
    if os.path.isabs(name):
        return name if os.path.isfile(name) and os.access(name, os.X_OK) else None
    project_root = find_project_root(os.path.realpath(directory))
    # Agents are usually installed below the home directory, so it is not treated as a project.
    is_home_in_project = is_within(os.path.realpath(os.path.expanduser("~")), project_root)
    return find_program(name, excluded_directory=os.devnull if is_home_in_project else project_root)


def format_not_installed_error(target: Target) -> str:
    name, command = target.origin.server, target.server.command
    if not command:
        return f'{name} needs a program. Set command = ["PROGRAM"] under [servers.{name}].'
    return (
        f"{name} needs the program `{command[0]}`, which was not found outside the project. "
        f"Install it, or set command to its absolute path under [servers.{name}]."
    )


def _is_valid_url(url: str) -> bool:
    match = re.fullmatch(
        r"https?://(?:[^/@\s]*@)?(?:[\w.-]+|\[[\da-fA-F:.]+])(?::(\d{1,5}))?(?:/\S*)?", url
    )
    return bool(match and int(match[1] or 0) < 2**16)


def _find_table_key(
    name: str, table: dict[str, ServerConfig] | dict[str, DeploymentConfig]
) -> str | None:
    return name if name in table else next((k for k in table if k.lower() == name.lower()), None)
