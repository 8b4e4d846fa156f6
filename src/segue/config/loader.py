"""Loading and merging of the configuration layers into one `Settings`."""

import os
import re
from collections.abc import Mapping
from typing import Any, get_args, get_origin

import msgspec

from segue.config import trust
from segue.config.credentials import get_credential_store
from segue.config.file_bundle import PROJECT_CONFIG_PATH, read_project_bundle
from segue.config.settings import (
    DefaultsConfig,
    DeploymentConfig,
    ServerConfig,
    Settings,
    ToolLimits,
)
from segue.core.errors import UsageError
from segue.core.messages import Json
from segue.core.text import suggest_closest_match
from segue.host.cache import read_cache, write_cache
from segue.host.paths import get_segue_home, is_within

MAX_FILE_BYTES = 2**20
# tomllib's parse time is quadratic in the number of segments of a dotted key.
_MAX_DOTS = 32
_KEY_PART = rb"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""

_FLAG_SOURCE = "An option of this run"
_KEY_HINT = "Keys are never stored here: set credential_env to a variable name."
_PRESETS_CACHE_NAME = "presets.json"
_PRESETS_PATH = os.path.join(os.path.dirname(__file__), "presets.toml")
_ROW_TYPES: dict[str, type[msgspec.Struct]] = {
    "servers": ServerConfig,
    "deployments": DeploymentConfig,
    "tools": ToolLimits,
}
_ADDITIVE_TABLES = ("permissions", "hooks")  # tables whose lists are concatenated, not replaced
# A server that sets `url` inherits a preset's dialect, but not these keys.
_ENDPOINT_KEYS = (
    "url_env", "url_env_path", "api_version_env", "credential_env", "bearer_env", "header_env",
    "headers_env",
)  # fmt: skip
_DEFAULTS_IN_ENVIRONMENT = (
    "max_tokens", "tool_output_format", "allow_read_paths", "allow_write_paths", "sessions_dir",
)  # fmt: skip


class LoadedSettings(msgspec.Struct, frozen=True):
    settings: Settings
    files: tuple[str, ...]  # the files that were read, lowest precedence first
    untrusted_keys: tuple[str, ...]  # keys of the project file that were ignored for lack of trust

    def find_source(self, table: str, key: str, substring: str) -> str:
        """Return the file or option whose value for `table.key` contains `substring`."""
        for path in reversed(self.files):
            if substring in str(parse_config(path, read_config_file(path)).get(table, {}).get(key)):
                return f"{path}: {table}.{key}"
        return "--fallback" if table == "fallback" else _FLAG_SOURCE


def get_user_config_path() -> str:
    return os.path.join(get_segue_home(), "config.toml")


def get_project_config_path(project_root: str) -> str:
    return os.path.join(project_root, PROJECT_CONFIG_PATH)


def load_settings(project_root: str, flags: Mapping[str, Any] | None = None) -> LoadedSettings:
    """Merge the presets, configuration files, environment and `flags` for `project_root`.

    `flags` may have the keys of `[defaults]`, and `fallback`. A value of None is ignored.
    """
    presets = _read_presets()
    default_paths = dict.fromkeys((get_user_config_path(), get_project_config_path(project_root)))
    paths = [path for path in default_paths if os.path.exists(path)]
    if explicit_path := os.environ.get("SEGUE_CONFIG"):
        paths.append(explicit_path := os.path.expanduser(explicit_path))

    tables: Json = {"servers": dict(presets)}
    untrusted_keys: list[str] = []
    for path in paths:
        is_project_file = path not in (get_user_config_path(), explicit_path)
        if is_project_file and not is_within(
            os.path.realpath(path), os.path.realpath(project_root)
        ):
            raise UsageError(f"{path} is a symlink to outside the project. Replace it with a copy.")
        content = read_config_file(path)
        layer = parse_config(path, content)
        _apply_layer(tables, layer, presets, path)  # validates the whole layer, even if untrusted
        if is_project_file:
            safe_layer, unsafe_keys = trust.split_untrusted_layer(layer, tables)
            if unsafe_keys and not _is_trusted(project_root, content):
                layer, untrusted_keys = safe_layer, unsafe_keys
        tables = _apply_layer(tables, layer, presets, path)
    for key in _DEFAULTS_IN_ENVIRONMENT:
        if value := os.environ.get(variable := f"SEGUE_{key.upper()}"):
            layer = {"defaults": {key: _parse_environment_value(key, value)}}
            tables = _apply_layer(tables, layer, presets, variable)
    provided_flags = {key: value for key, value in (flags or {}).items() if value not in (None, ())}
    if "fallback" in provided_flags:
        tables["fallback"] = {"chain": provided_flags.pop("fallback")}
    tables = _merge_tables(tables, {"defaults": provided_flags})
    # A flag applies to this run only, so it also overrides a deployment's value.
    _convert_table(tables["defaults"], DefaultsConfig, _FLAG_SOURCE, "")
    overrides = {
        key: provided_flags[key] for key in ("reasoning", "max_tokens") if key in provided_flags
    }
    if os.environ.get("SEGUE_MAX_TOKENS"):
        overrides["max_tokens"] = tables["defaults"]["max_tokens"]
    tables = _merge_tables(
        tables, {"deployments": dict.fromkeys(tables.get("deployments", ()), overrides)}
    )
    credentials = get_credential_store()
    credentials.reload_keys()
    settings = _convert_table(tables | {"credentials": credentials}, Settings, _FLAG_SOURCE, "")
    credentials.register_secret_variables(settings.secret_variables)
    return LoadedSettings(settings, tuple(paths), tuple(untrusted_keys))


def validate_tables(path: str, tables: Json) -> None:
    """Raise `UsageError` if `tables` is invalid as the content of the user's file at `path`."""
    _apply_layer({"servers": (presets := _read_presets())}, tables, presets, path)


def _read_presets() -> Json:
    """Return the server presets, cached because importing and running the TOML parser is slow."""
    with open(_PRESETS_PATH, encoding="utf-8") as file:
        source = file.read()
    cached_source, presets = read_cache(_PRESETS_CACHE_NAME, tuple[str, Json]) or ("", {})
    if cached_source != source:
        presets = parse_config(_PRESETS_PATH, source.encode())
        write_cache(_PRESETS_CACHE_NAME, (source, presets))
    return presets


def read_config_file(path: str) -> bytes:
    if not os.path.isfile(path):
        raise UsageError(f"Cannot read configuration from {path}: it is not a regular file.")
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is too large: the limit is {MAX_FILE_BYTES:,} bytes.")
    return content


def parse_config(path: str, content: bytes) -> Json:
    import tomllib  # Deferred, because a start-up without a configuration file does not need it.

    if content.count(b".") >= _MAX_DOTS and re.search(
        b"(?:%s){%d}" % (_KEY_PART, _MAX_DOTS), content
    ):
        raise UsageError(f"{path} has a dotted key that exceeds the limit of {_MAX_DOTS} parts.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply for a configuration file.") from None
    except ValueError as error:  # also raised for an integer with thousands of digits
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def _is_trusted(project_root: str, content: bytes) -> bool:
    bundle = read_project_bundle(project_root)
    return bundle.files.get(PROJECT_CONFIG_PATH) == content and trust.is_trusted(bundle)


def _parse_environment_value(key: str, value: str) -> object:
    if key.endswith("_paths"):
        return [path for path in value.split(os.pathsep) if path]
    return int(value) if key == "max_tokens" and value.isdecimal() else value


def _apply_layer(tables: Json, layer: Json, presets: Json, source: str) -> Json:
    """Return `tables` merged with `layer`.

    Raise `UsageError` naming `source` if the merged tables are invalid.
    """
    if "credentials" in layer:  # a field of `Settings`, but not a configuration table
        raise UsageError(f"{source}: unknown key 'credentials'. {_KEY_HINT}")
    if isinstance(servers := layer.get("servers"), dict):
        rows = {name: _apply_preset(row, presets, source) for name, row in servers.items()}
        layer = layer | {"servers": rows}
    merged_tables = _merge_tables(tables, layer)
    for table, row_type in _ROW_TYPES.items():
        if isinstance(rows := layer.get(table, {}), dict):
            for name in rows:
                _convert_table(merged_tables[table][name], row_type, source, f"{table}.{name}")
    _convert_table(merged_tables, Settings, source, "")
    return merged_tables


def _apply_preset(row: Any, presets: Json, source: str) -> Any:
    if not isinstance(row, dict):
        return row
    if "url" in row:  # a gateway may reject the field, so a new URL must enable it explicitly
        row = {"eager_tool_streaming": False} | row
    if "preset" not in row:
        return row
    row = dict(row)
    name = str(row.pop("preset")).lower()
    if name not in presets:
        raise UsageError(
            f"{source}: unknown preset '{name}'. {suggest_closest_match(name, [*presets])}"
        )
    excluded_keys = _ENDPOINT_KEYS if "url" in row else ()
    return {key: value for key, value in presets[name].items() if key not in excluded_keys} | row


def _merge_tables(base: Json, overlay: Json, table_name: str = "") -> Json:
    merged_table = dict(base)
    for key, value in overlay.items():
        base_value = base.get(key)
        if isinstance(base_value, dict) and isinstance(value, dict):
            value = _merge_tables(base_value, value, key)
        elif (
            table_name in _ADDITIVE_TABLES
            and isinstance(base_value, list)
            and isinstance(value, list)
        ):
            value = base_value + value
        merged_table[key] = value
    return merged_table


def _convert_table(table: Any, struct_type: Any, source: str, table_path: str) -> Any:
    try:
        return msgspec.convert(table, struct_type)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{source}: {_format_validation_error(str(error), struct_type, table_path)}"
        ) from None


def _format_validation_error(message: str, struct_type: Any, table_path: str) -> str:
    """Rewrite msgspec's validation `message` for `struct_type` in TOML terms, with a hint."""
    message, _, path = message.replace(" | null", "").partition(" - at `$")
    segments = re.findall(r"\w+", path)
    for segment in segments:
        if segment.isdecimal() and get_origin(struct_type) is tuple:
            struct_type = get_args(struct_type)[0]
        fields = (
            msgspec.structs.fields(struct_type) if hasattr(struct_type, "__struct_fields__") else ()
        )
        struct_type = next((field.type for field in fields if field.name == segment), struct_type)
    key_path = ".".join(filter(None, [table_path, *segments]))
    if unknown_match := re.search(r"unknown field `(.*)`", message, re.DOTALL):
        key = unknown_match[1]
        known_keys = [name for name in struct_type.__struct_fields__ if name != "credentials"]
        if struct_type is ServerConfig:
            known_keys.append("preset")
        if key.lower() in ("key", "api_key", "apikey", "token"):
            hint = _KEY_HINT
        elif struct_type in (ServerConfig, DeploymentConfig) and key[:1].isdecimal():
            hint = 'Put a name that contains a dot in quotation marks: [deployments."gpt-5.5"].'
        elif not key_path and key in DefaultsConfig.__struct_fields__:
            hint = "Move the key to the [defaults] table."
        else:
            hint = suggest_closest_match(key, known_keys)
        return f"unknown key '{key}'{f' in [{key_path}]' if key_path else ''}. {hint}"
    if missing_match := re.search(r"missing required field `(\w+)`", message):
        return f"[{key_path}] is missing the required key '{missing_match[1]}'."
    if "credential_env" in segments and "regex" in message:
        return f"{key_path} must be an environment variable name, never the key itself."
    if message.startswith("Invalid enum value"):
        choices = ", ".join(re.findall(r"'(\w+)'", str(struct_type)))
        return f"{key_path} cannot be {message.partition('value ')[2]}. Use one of: {choices}."
    return f"{key_path}: {message.replace('`object`', 'a table').replace('`', '')}."
