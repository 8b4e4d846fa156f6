"""Configuration overrides that stop git from executing programs configured by a repository."""

import os
from collections.abc import Mapping, Sequence

LIST_CONFIG_ARGUMENTS = ("config", "--list", "--show-scope", "--name-only", "-z")

_NO_HOOK_SETTINGS = {"core.fsmonitor": "false", "core.hooksPath": os.devnull}
_NO_FETCH_VARIABLES = {
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",  # Has the same effect in older versions of git.
}
_NO_FILTER_SETTINGS = {"clean": "", "smudge": "", "process": "", "required": "false"}


def build_filter_overrides(config_fields: Sequence[str]) -> dict[str, str]:
    """Return settings that disable the repository's filters.

    `config_fields` is the output of `LIST_CONFIG_ARGUMENTS`. git has no option that disables all
    filters, so each is cleared by name. Global and system filters, such as Git LFS, stay enabled.
    """
    return {
        f"{key.rpartition('.')[0]}.{name}": value
        for scope, key in zip(config_fields[::2], config_fields[1::2], strict=True)
        if key.startswith("filter.") and scope not in ("system", "global")
        for name, value in _NO_FILTER_SETTINGS.items()
    }


def build_restricted_environment(settings: Mapping[str, str]) -> dict[str, str]:
    """Return environment variables that apply `settings` and disable hooks, fsmonitor and fetches.

    Unlike `git -c`, they can set a key that contains `=`.
    """
    settings = {**_NO_HOOK_SETTINGS, **settings}
    env = _NO_FETCH_VARIABLES | {"GIT_CONFIG_COUNT": str(len(settings))}
    for index, (key, value) in enumerate(settings.items()):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return env
