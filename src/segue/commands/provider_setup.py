"""Interactive provider setup, used on the first run and by /key and /providers."""

import re

from msgspec.structs import replace

from segue.agent.project import ProjectContext
from segue.agent.target_selection import list_local_targets, list_models
from segue.commands.base import Console
from segue.commands.reports import models
from segue.commands.user_input import request_confirmation, select_value
from segue.config import writer
from segue.config.credentials import normalize_key
from segue.config.loader import get_user_config_path, load_settings
from segue.config.settings import Settings
from segue.core.errors import ProviderError, SegueError, UsageError
from segue.core.events import Notice
from segue.providers.targets import Target, get_readiness_error, get_url_variable, resolve_target

_SERVER_TYPES = (
    ("OpenAI-compatible: Chat Completions", {"protocol": "chat"}),
    ("OpenAI-compatible: Responses", {"protocol": "responses"}),
    ("Anthropic-compatible: Messages", {"protocol": "anthropic"}),
    ("Gemini-compatible", {"protocol": "gemini"}),
    ("Ollama, on your own hardware", {"preset": "ollama"}),
    ("llama.cpp, on your own hardware", {"preset": "llamacpp"}),
    ("LM Studio, on your own hardware", {"preset": "lmstudio"}),
    ("vLLM, on your own hardware", {"preset": "vllm"}),
)
# The leading space prevents a collision with a server name.
_LOCAL_SERVER_OPTION = " local"
_CUSTOM_SERVER_OPTION = " other"


async def run_initial_setup(console: Console, project: ProjectContext) -> str | None:
    """Prompt on `console` for a target for `project`, and save the target as the default.

    Returns the target's name, or None if the user cancels.
    """
    console.print_output(
        "No model is configured. For a demo that needs no model, run `segue demo`."
    )
    while selection := await select_value(
        console, "Connect a model", _list_connection_options(project.settings)
    ):
        try:
            if name := await _connect_server(console, project, selection):
                writer.set_value("defaults", "target", name)
                console.print_output(f"{name} is now your default, in {get_user_config_path()}.")
                return name
        except SegueError as error:
            console.show_event(Notice(str(error)))
    return None


async def prompt_for_key(console: Console, settings: Settings, server: str) -> bool:
    """Prompt for, validate and save the API key of `server`. Return False if cancelled."""
    variable, target = settings.get_key_variable(server), resolve_target(settings, server)
    name = target.origin.server
    rejected_key = ""
    # No other prompt is shown between attempts: the next key would be pasted into it unmasked.
    while key := await console.read_text(f"API key for {name}", is_secret=True):
        key = normalize_key(key)
        error = None if key == rejected_key else await _validate_key(settings, target, key)
        if error and error.kind == "auth":
            hint = "Enter another, or the same one again to save it anyway."
            console.show_event(Notice(f"{name} rejected the key: {str(error).rstrip('.')}. {hint}"))
            rejected_key = key
            continue
        if error:
            console.show_event(Notice(f"Cannot validate the key for {name}: {error}"))
        console.print_output(settings.credentials.save_key(variable, key))
        return True
    return False


async def add_server(console: Console, project: ProjectContext, name: str = "") -> str | None:
    """Prompt on `console` for the server `name`, save it and return its name (None if cancelled).

    A server written to the user configuration remains there if the key or model prompt is
    cancelled.
    """
    if not (name := (name or await console.read_text("A name for the server") or "").strip()):
        return None
    settings = project.settings
    _validate_server_name(settings, name)
    if not (server_config := await _prompt_for_server_config(console, name)):
        return None
    _save_server(project, name, server_config)
    console.print_output(f"Added {name} to {get_user_config_path()}.")
    if "credential_env" in server_config and not await prompt_for_key(console, settings, name):
        return None
    if not (model := await select_model(console, settings, resolve_target(settings, name))):
        return None
    _save_server(project, name, server_config | {"default_model": model})
    return name


async def select_model(console: Console, settings: Settings, target: Target) -> str | None:
    model_list = await models.fetch_model_list(settings, target)
    if model_list.problem:
        console.show_event(
            Notice(f"{model_list.problem} Any list below is from the cache or catalog.")
        )
    if not model_list.models:
        model_name = await console.read_text(f"The name of a model on {model_list.server}")
        return (model_name or "").strip() or None
    width = max(len(model.id) for model in model_list.models)
    options = [
        (f"{model.id:{width}}  {_describe_model(model)}".rstrip(), model.id)
        for model in model_list.models
    ]
    return await select_value(console, f"Models of {model_list.server}", options)


def reload_servers(project: ProjectContext) -> None:
    """Reload `project.settings.servers` in place, so that new keys are masked everywhere."""
    servers = load_settings(project.project_root).settings.servers
    project.settings.servers.clear()
    project.settings.servers.update(servers)


def _validate_server_name(settings: Settings, name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name):
        raise UsageError(
            f"Invalid server name {name!r}: expected at most 40 letters, digits, hyphens "
            "and underscores."
        )
    # Names that map to the same environment variables would share an API key.
    if get_url_variable(name) in map(get_url_variable, (*settings.servers, *settings.deployments)):
        raise UsageError(f"Server name '{name}' is already in use. Choose another name.")


async def _prompt_for_server_config(console: Console, name: str) -> dict[str, str] | None:
    """Prompt for the `[servers]` table of the server `name`. Return None if cancelled."""
    server_type = await select_value(console, "What kind of server is it?", _SERVER_TYPES)
    if server_type is None:
        return None
    url_suffix = "" if server_type.get("protocol") in ("anthropic", "gemini") else "/v1"
    if not (url := await console.read_text(f"Its base URL, such as https://HOST{url_suffix}")):
        return None
    if not re.fullmatch(r"https?://[^/\s@]+(/\S*)?", url := url.strip()):
        raise UsageError(
            f"Invalid base URL for '{name}': expected an http(s) URL without credentials."
        )
    server_config = server_type | {"url": url}
    if await request_confirmation(console, "Does it need a key?"):
        variable_prefix = get_url_variable(name).removesuffix("BASE_URL")
        server_config["credential_env"] = f"{variable_prefix}API_KEY"
    return server_config


def _list_connection_options(settings: Settings) -> list[tuple[str, str]]:
    targets = {name: resolve_target(settings, name) for name in settings.servers}
    hosted_targets = {
        name: hosted_target
        for name, hosted_target in targets.items()
        if hosted_target.url and not hosted_target.server.local
    }
    local_names = ", ".join(name for name, target in targets.items() if target.server.local)
    return [
        *(
            (f"{name}: installed here, with its own sign-in", name)
            for name, target in targets.items()
            if target.server.is_agent and not get_readiness_error(settings, target)
        ),
        *(
            (name + ": enter an API key" * bool(hosted_target.server.key_variables), name)
            for name, hosted_target in hosted_targets.items()
        ),
        (f"A local server that is running now ({local_names})", _LOCAL_SERVER_OPTION),
        ("Another server, by its address", _CUSTOM_SERVER_OPTION),
    ]


async def _connect_server(console: Console, project: ProjectContext, selection: str) -> str | None:
    settings = project.settings
    if selection == _CUSTOM_SERVER_OPTION:
        return await add_server(console, project)
    if selection == _LOCAL_SERVER_OPTION:
        if not (running_targets := await list_local_targets(settings)):
            local_names = ", ".join(name for name, s in settings.servers.items() if s.local)
            raise UsageError(
                f"No local server is running with a model (probed: {local_names}). "
                "Start one, then try again."
            )
        selection = running_targets[0].origin.server
    elif settings.servers[selection].is_agent:
        from segue.backends.installed.discovery import inspect_agent

        agent_status = await inspect_agent(settings, resolve_target(settings, selection))
        if agent_status.state in ("signed out", "failed"):
            raise UsageError(
                agent_status.note or f"Run {agent_status.program} and sign in, then try again."
            )
    else:
        readiness_error = get_readiness_error(settings, resolve_target(settings, selection))
        if readiness_error and not await prompt_for_key(console, settings, selection):
            return None
    if (target := resolve_target(settings, selection)).model:
        return selection
    model = await select_model(console, settings, target)
    return model and f"{selection}:{model}"


async def _validate_key(settings: Settings, target: Target, key: str) -> ProviderError | None:
    """List the models of `target` with `key`; return the error, or None if `key` is accepted.

    Only this request uses `key`, which is set in a copy of the credential store.
    """
    credentials = settings.credentials.copy_with_key(target.server.key_variables[0], key)
    settings = replace(settings, credentials=credentials)
    if reason := get_readiness_error(settings, target):
        return ProviderError("rejected", reason)
    try:
        await list_models(settings, target)
    except ProviderError as error:
        return error
    return None


def _save_server(project: ProjectContext, name: str, server_config: dict[str, str]) -> None:
    writer.set_value("servers", name, server_config)
    reload_servers(project)


def _describe_model(model: models.ModelSummary) -> str:
    _, context_window, input_price, output_price = models.format_model_cells(model)
    details = [f"{context_window} tokens"] if model.context_window else []
    if model.output_price:
        details.append(f"${input_price} in, ${output_price} out")
    return " · ".join(details)
