"""Parsing of YAML tool files and `.mcp.json`. Imported only on a cache miss."""

import os
import re
import sys
import unicodedata
from difflib import get_close_matches
from typing import Any

from msgspec.structs import replace

from segue.config.settings import ConfigSection
from segue.core.messages import Json
from segue.tools.custom.declarations import (
    ARGUMENT_TYPES,
    ArgumentDeclaration,
    CommandDeclaration,
    FileDeclarations,
    McpServerConfig,
    Placeholder,
)
from segue.tools.custom.placeholders import analyze_placeholders, split_template
from segue.tools.custom.yaml_document import ToolFileError, YamlDocument

_TRANSPORTS = {"mcp.stdio": "stdio", "mcp.http": "http", "mcp.sse": "sse"}
# Keys that other programs store in `.mcp.json`. Their approval settings are not applied.
_IGNORED_KEYS = ("description", "timeout", "trust", "autoApprove", "alwaysAllow", "oauth")


class _PlatformVariantConfig(ConfigSection, frozen=True):
    command: str | list[str] | None = None
    shell: str | None = None
    args: list[Any] = []


class _YamlToolConfig(_PlatformVariantConfig, frozen=True, kw_only=True):
    name: str
    description: str = ""
    platforms: Json = {}
    read_only: bool = False
    network: bool = False


class _PlatformsConfig(ConfigSection, frozen=True):
    linux: Any = None
    macos: Any = None
    unix: Any = None
    windows: Any = None


class _ToolListConfig(ConfigSection, frozen=True):
    tools: list[Any]


def parse_tool_file(name: str, content: bytes) -> FileDeclarations:
    """Parse the `content` of the tool file `name`, and report errors as diagnostics.

    An error discards the whole file, or in `.mcp.json` only the affected server.
    """
    is_json = name.endswith(".json")
    try:
        document = YamlDocument(content, is_json=is_json)
        if document.value is None:
            return FileDeclarations(diagnostics=[] if is_json else [(1, "the file is empty.")])
        root = document.convert_value(document.value, dict, "$")
        if is_json:
            return _parse_mcp_json(document, root)
        if "type" in root:
            return FileDeclarations(servers=[_parse_yaml_server(document, root, name)])
        return _parse_commands(document, root)
    except ToolFileError as error:
        return FileDeclarations(diagnostics=[(error.line, str(error))])


def _parse_yaml_server(document: YamlDocument, root: Json, file_name: str) -> McpServerConfig:
    if not (transport := _TRANSPORTS.get(str(root["type"]))):
        raise document.create_error(
            "$.type", f"type must be mcp.stdio or mcp.http, or be omitted; got {root['type']!r}."
        )
    stem = os.path.splitext(os.path.basename(file_name))[0]
    return _parse_server(document, {"name": stem} | root | {"type": transport}, "$")


def _parse_mcp_json(document: YamlDocument, root: Json) -> FileDeclarations:
    key = "servers" if "servers" in root and "mcpServers" not in root else "mcpServers"
    if root and key not in root:
        raise document.create_error(
            "$", f"the top-level key 'mcpServers' is missing. Found the keys {[*root][:5]}."
        )
    declarations = FileDeclarations()
    for name, entry in document.convert_value(root.get(key, {}), dict, f"$.{key}").items():
        path = f"$.{key}.{name}"
        try:
            entry = document.convert_value(entry, dict, path)
            is_disabled = document.convert_value(
                entry.pop("disabled", False), bool, f"{path}.disabled"
            )
            if not is_disabled and "false" not in (entry.get("enabled"), entry.get("isActive")):
                transport = re.sub("streamable.?", "", str(entry.get("type", "")).lower())
                overrides = {
                    "name": name,
                    "type": transport or ("http" if "url" in entry else "stdio"),
                }
                entry = _drop_unknown_keys(declarations, document, entry, path)
                declarations.servers.append(_parse_server(document, entry | overrides, path))
        except ToolFileError as error:
            declarations.diagnostics.append((error.line, f"server '{name}': {error}"))
    return declarations


def _drop_unknown_keys(
    declarations: FileDeclarations, document: YamlDocument, entry: Json, path: str
) -> Json:
    """Return `entry` without other programs' keys, adding a diagnostic for each.

    A key that resembles a known key is retained, so that validation reports the typo.
    """
    known_keys = [*McpServerConfig.__struct_fields__, *_IGNORED_KEYS, "disabled"]
    unknown_keys = [
        key
        for key in entry
        if not get_close_matches(key.lower(), map(str.lower, known_keys), 1, 0.8)
    ]
    for key in unknown_keys:
        warning = document.create_error(f"{path}.{key}", f"the key '{key}' is ignored.")
        declarations.diagnostics.append((warning.line, str(warning)))
    return {key: value for key, value in entry.items() if key not in unknown_keys}


def _parse_server(document: YamlDocument, entry: Json, path: str) -> McpServerConfig:
    entry = {key: value for key, value in entry.items() if key not in _IGNORED_KEYS}
    stdio_keys, http_keys = ("command", "args", "env", "cwd"), ("url", "headers")
    if isinstance(entry["name"], str):
        entry["name"] = _sanitize_name(entry["name"])
    server = document.convert_value(entry, McpServerConfig, path)
    valid_keys, invalid_keys = (
        (stdio_keys, http_keys) if server.type == "stdio" else (http_keys, stdio_keys)
    )
    if not entry.get(valid_keys[0]):
        raise document.create_error(path, f"the key '{valid_keys[0]}' is missing.")
    for key in invalid_keys:
        if entry.get(key):
            raise document.create_error(
                f"{path}.{key}", f"'{key}' is invalid for {server.type} servers."
            )
    return server


def _parse_commands(document: YamlDocument, root: Json) -> FileDeclarations:
    entries = {"$": root}
    if "tools" in root:
        if other_key := next((key for key in root if key != "tools"), None):
            raise document.create_error(
                f"$.{other_key}", f"'{other_key}' cannot be combined with 'tools'."
            )
        tool_entries = document.convert_value(root, _ToolListConfig, "$").tools
        entries = {f"$.tools[{index}]": entry for index, entry in enumerate(tool_entries)}
    declarations, names = FileDeclarations(), list[str]()
    for path, entry in entries.items():
        tool = document.convert_value(entry, _YamlToolConfig, path)
        if not (name := _sanitize_name(tool.name)):
            raise document.create_error(
                f"{path}.name", f"name {tool.name!r} has no letter or digit."
            )
        if name in names:
            entry_numbers = f"entries {names.index(name) + 1} and {len(names) + 1}"
            raise document.create_error(
                f"{path}.name", f"{entry_numbers} are both named '{name}'. Rename one."
            )
        names.append(name)
        _add_command(declarations, document, tool, path)
    return declarations


def _add_command(
    declarations: FileDeclarations, document: YamlDocument, tool: _YamlToolConfig, path: str
) -> None:
    variant, variant_path = _select_variant(document, tool, path)
    key_path = f"{variant_path if variant.command else path}.command"
    if not (template := variant.command or tool.command):
        if tool.platforms and template is None:
            return  # The tool is only for other platforms.
        raise document.create_error(
            key_path, f"the key 'command' is missing or empty in the tool {tool.name!r}."
        )
    if isinstance(template, list) and (variant.shell or (tool.shell and not variant.command)):
        raise document.create_error(
            key_path,
            f"a list command runs without a shell, but the tool {tool.name!r} sets 'shell'. "
            "Remove 'shell' or use a string.",
        )
    if "\xa0" in "".join(template):
        raise document.create_error(
            key_path,
            f"the command of {tool.name!r} contains a no-break space (U+00A0). Use a plain space.",
        )
    shell = (variant.shell or tool.shell or "sh") if isinstance(template, str) else None
    if re.fullmatch(r"(?i)(.*[/\\])?cmd(\.exe)?", shell or ""):
        message = "'shell: cmd' cannot quote argument values safely. Use pwsh or a list command."
        raise document.create_error(f"{variant_path if variant.shell else path}.shell", message)
    arguments = _parse_arguments(document, tool, path) | _parse_arguments(
        document, variant, variant_path
    )
    try:
        words = [
            split_template(word, arguments)
            for word in ([template] if isinstance(template, str) else template)
        ]
        used_names = {
            fragment.name
            for word in words
            for fragment in word
            if isinstance(fragment, Placeholder)
        }
        command = CommandDeclaration(
            name=_sanitize_name(tool.name),
            description=tool.description.strip(),
            source=template if isinstance(template, str) else " ".join(template),
            shell=shell,
            words=words,
            arguments=[argument for name, argument in arguments.items() if name in used_names],
            read_only=tool.read_only,
            network=tool.network,
        )
        declarations.commands.append(analyze_placeholders(command))
    except ValueError as error:
        raise document.create_error(key_path, str(error)) from None
    if unused_name_list := ", ".join(name for name in arguments if name not in used_names):
        warning = document.create_error(
            key_path, f"ignored arguments that the command does not use: {unused_name_list}."
        )
        declarations.diagnostics.append((warning.line, str(warning)))


def _select_variant(
    document: YamlDocument, tool: _YamlToolConfig, path: str
) -> tuple[_PlatformVariantConfig, str]:
    path += ".platforms"
    document.convert_value(tool.platforms, _PlatformsConfig, path)
    variants = {
        key: document.convert_value(entry, _PlatformVariantConfig, f"{path}.{key}")
        for key, entry in tool.platforms.items()
    }
    key = "macos" if sys.platform == "darwin" else "linux"
    key = key if key in variants else "unix"
    return variants.get(key, _PlatformVariantConfig()), f"{path}.{key}"


def _parse_arguments(
    document: YamlDocument, variant: _PlatformVariantConfig, path: str
) -> dict[str, ArgumentDeclaration]:
    arguments: dict[str, ArgumentDeclaration] = {}
    for index, entry in enumerate(variant.args):
        argument = document.convert_value(
            entry, ArgumentDeclaration, key_path := f"{path}.args[{index}]"
        )
        if argument.name in arguments:
            raise document.create_error(key_path, f"duplicate argument '{argument.name}'.")
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", argument.name):
            raise document.create_error(
                key_path,
                f"argument name {argument.name!r} must be 1 to 64 letters, digits, _ or -.",
            )
        if argument.default is not None:
            default_value = document.convert_value(
                argument.default, ARGUMENT_TYPES[argument.type], f"{key_path}.default"
            )
            argument = replace(argument, default=default_value, required=False)
        arguments[argument.name] = argument
    return arguments


def _sanitize_name(name: str) -> str:
    """Return `name` reduced to the characters that a permission rule can contain."""
    return re.sub(
        r"[^\w.-]", "", re.sub(r"[\s/:]", "-", unicodedata.normalize("NFC", name).strip())
    )
