"""Project trust records, and the settings that apply without trust."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from typing import Any

import msgspec

from segue.config.file_bundle import PROJECT_CONFIG_PATH, FileBundle, read_project_bundle
from segue.config.settings import DefaultsConfig
from segue.core.errors import UsageError
from segue.core.handoff import GRADES
from segue.core.messages import Json
from segue.host.files import write_atomically
from segue.host.paths import create_private_directory, get_segue_home

# The suffix of a marker file, which records that the trusted configuration had before_tool hooks.
_BLOCKING_HOOKS_SUFFIX = ".guarded"

# These keys affect a reply or its display. They neither widen a permission nor select a provider.
_SAFE_DEFAULTS = frozenset({
    "reasoning", "max_tokens", "retries", "idle_timeout_seconds", "stream",
    "show_reasoning", "tool_output_format", "reproducible_tools",
    "theme", "interface", "quota_warn_percent",
    "compact_at_percent", "keep_recent_messages", "assumed_context_tokens",
})  # fmt: skip
# Each of these keys is safe with the listed value, which only restricts permissions.
_STRICT_DEFAULTS = {
    "yes": False,
    "edit": False,
    "web": False,
    "allow_network": False,
    "sandbox": True,
}
# Each of these keys is safe unless its value exceeds the user's value; lower is stricter.
_LIMITS: dict[str, Callable[[Any], float]] = {
    "max_tool_calls": float,
    "max_cost": float,
    "accept_loss": GRADES.index,
}


def is_trusted(bundle: FileBundle) -> bool:
    return read_trusted_digests(bundle.root) == bundle.digests


def read_trusted_digests(project_root: str) -> dict[str, str]:
    """Return the file digests recorded when the user last trusted `project_root`."""
    try:
        with open(_get_record_path(project_root), "rb") as file:
            return msgspec.json.decode(file.read(), type=dict[str, str])
    except (OSError, ValueError):
        return {}


def grant_trust(bundle: FileBundle) -> None:
    """Record the digests of `bundle` as trusted. Any change to its files invalidates the trust."""
    revoke_trust(bundle.root)
    create_private_directory(os.path.dirname(record_path := _get_record_path(bundle.root)))
    if _has_blocking_hooks(bundle):
        write_atomically(record_path + _BLOCKING_HOOKS_SUFFIX, b"", mode=0o600)
    write_atomically(record_path, msgspec.json.encode(bundle.digests), mode=0o600)


def revoke_trust(project_root: str) -> None:
    record_path = _get_record_path(project_root)
    for path in (record_path, record_path + _BLOCKING_HOOKS_SUFFIX):
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def check_blocking_hooks(project_root: str) -> None:
    """Raise `UsageError` if `project_root` had trusted before_tool hooks and its files changed.

    Hooks of an untrusted project are not loaded, and a blocking hook must not fail open.
    """
    has_hooks_marker = os.path.exists(_get_record_path(project_root) + _BLOCKING_HOOKS_SUFFIX)
    if has_hooks_marker and not is_trusted(read_project_bundle(project_root)):
        raise UsageError(
            f"The trusted files in {project_root} have changed, so its before_tool hooks would "
            "not run. Run `segue trust`, or `segue trust --revoke` to disable them."
        )


def _has_blocking_hooks(bundle: FileBundle) -> bool:
    import tomllib  # Deferred, to shorten start-up.

    try:
        tables = tomllib.loads(bundle.files.get(PROJECT_CONFIG_PATH, b"").decode("utf-8-sig"))
        return bool(tables["hooks"]["before_tool"])
    except (ValueError, LookupError, TypeError):
        return False


def split_untrusted_layer(layer: Json, base: Json) -> tuple[Json, list[str]]:
    """Split the validated project `layer` into its safe settings and the names of its other keys.

    `base` contains the merged layers of lower precedence.
    """
    safe_layer: Json = {}
    unsafe_keys = []
    for table, rows in layer.items():
        for key, value in rows.items():
            if _is_safe_setting(table, key, value, base):
                safe_layer.setdefault(table, {})[key] = value
            else:
                unsafe_keys.append(f"{table}.{key}")
    return safe_layer, unsafe_keys


def _is_safe_setting(table: str, key: str, value: object, base: Json) -> bool:
    match table:
        case "defaults" if key in _LIMITS:
            limit = base.get("defaults", {}).get(key, getattr(DefaultsConfig(), key))
            return limit is None or _LIMITS[key](value) <= _LIMITS[key](limit)
        case "defaults":
            return key in _SAFE_DEFAULTS or _STRICT_DEFAULTS.get(key) is value
        case "permissions":
            return key != "allow"
        case "tools":
            return key != "fetch"  # its host lists are permissions
        case "deployments":
            # A new name has no effect until it is selected; an existing one would be redirected.
            known_names = (*base["servers"], *base.get("deployments", {}))
            return ":" not in key and key.lower() not in map(str.lower, known_names)
    return False


def _get_record_path(project_root: str) -> str:
    name = hashlib.sha256(os.fsencode(project_root)).hexdigest()
    return os.path.join(get_segue_home(), "trust", f"{name}.json")
