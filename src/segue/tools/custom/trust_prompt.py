"""The trust prompt, which lists the commands and settings that trusting a project enables."""

import re
from collections.abc import Iterator

import msgspec

from segue.config import loader, trust
from segue.config.file_bundle import PROJECT_CONFIG_PATH, FileBundle, read_project_bundle
from segue.core.events import Choice, Frontend, Question
from segue.core.text import escape_control_characters
from segue.tools.custom.declarations import FileDeclarations, McpServerConfig
from segue.tools.custom.loader import iter_tool_files


def is_trust_required(bundle: FileBundle) -> bool:
    """Return whether `bundle` is untrusted and has tools or settings that require trust."""
    if not bundle.files or trust.is_trusted(bundle):
        return False
    return any(iter_tool_files(bundle)) or bool(loader.load_settings(bundle.root).untrusted_keys)


async def prompt_for_trust(project_root: str, frontend: Frontend) -> bool:
    """Ask whether to trust `project_root`, and return True if the user grants trust.

    Call this before loading the settings.
    """
    bundle = read_project_bundle(project_root)
    if not (frontend.can_ask and is_trust_required(bundle)):
        return False
    choices = (Choice("y", "Yes, until any of it changes"), Choice("n", "No, continue without it"))
    detail = "\n".join(describe_bundle(bundle))
    answer = await frontend.ask_question(Question(f"Trust {project_root}?", choices, detail))
    if is_approved := bool(answer and answer.key == "y"):
        trust.grant_trust(bundle)
    return is_approved


def describe_bundle(bundle: FileBundle) -> Iterator[str]:
    """Yield lines that describe each file of `bundle`, without importing or running any."""
    from segue.tools.custom.declaration_parser import parse_tool_file

    approved_digests = trust.read_trusted_digests(bundle.root)
    active_files = set(iter_tool_files(bundle))
    for file, content in bundle.files.items():
        is_unchanged = not approved_digests or approved_digests.get(file) == bundle.digests[file]
        yield _escape_line(file) + (
            "" if is_unchanged else " (changed)" if file in approved_digests else " (new)"
        )
        if file == PROJECT_CONFIG_PATH:
            lines = [*_describe_settings(loader.parse_config(bundle.get_path(file), content))]
        elif file not in active_files:
            lines = ["a file that the tools may use"]
        elif file.endswith(".py"):
            lines = ["Python that runs in segue's process, with your keys and no sandbox"]
        else:
            lines = [*_describe_declarations(parse_tool_file(file, content))]
        yield from (f"    {_escape_line(line)}" for line in lines)
    yield from (
        f"{_escape_line(file)} (removed)" for file in approved_digests if file not in bundle.files
    )
    yield from map(_escape_line, bundle.errors)


def _describe_settings(table: dict[str, object], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _describe_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} = {msgspec.json.encode(value).decode()}"


def _describe_declarations(declarations: FileDeclarations) -> Iterator[str]:
    for command in declarations.commands:
        approval_note = " without approval" * command.read_only
        shell_note = f" with {command.shell}" if command.shell else ""
        yield f"tool {command.name} runs{approval_note}{shell_note}: {command.source.strip()}"
    for server in declarations.servers:
        yield from _describe_server(server)
    yield from (
        f"line {line_number}: {message}" for line_number, message in declarations.diagnostics
    )


def _describe_server(server: McpServerConfig) -> Iterator[str]:
    """Yield lines that describe `server`, omitting the possibly secret env and header values."""
    if server.type == "stdio":
        location = f" in {server.cwd}" if server.cwd else ""
        command_line = " ".join([server.command, *server.args])
        yield f"MCP server {server.name} runs with no sandbox{location}: {command_line}"
    else:
        yield f"MCP server {server.name} at {server.display_address}"
    if name_list := ", ".join([*server.env, *server.headers]):
        yield f"  sets {name_list}"
    config_text = " ".join(
        [server.url, *server.args, *server.env.values(), *server.headers.values()]
    )
    if variables := sorted(set(re.findall(r"\$(?:\{(?:env:)?)?(\w+)", config_text))):
        yield f"  receives your variables {', '.join(variables)}"
    if read_only := server.read_only:
        tool_list = "all its tools" if read_only is True else ", ".join(read_only)
        yield f"  runs without approval: {tool_list}"


def _escape_line(text: str) -> str:
    """Escape `text` to one line, so a file cannot forge lines or scroll them off the screen."""
    return re.sub(r"\s{3,}", " ", escape_control_characters(text).replace("\n", "\\n"))
