"""Validated edits of the user's config.toml that preserve its comments and layout."""

import os
import tomllib
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from segue.config.loader import (
    get_user_config_path,
    parse_config,
    read_config_file,
    validate_tables,
)
from segue.core.errors import UsageError
from segue.core.messages import Json
from segue.host.files import write_atomically
from segue.host.locks import lock_directory
from segue.host.paths import create_private_directory, get_segue_home


def set_value(table: str, key: str, value: object) -> None:
    """Set `table.key` to `value` in the user's config.toml. A dict is written as `[table.key]`."""

    def apply_change(tables: Any) -> None:
        tables.setdefault(table, {})[key] = value

    _edit_user_config(apply_change)


def remove_value(table: str, key: str) -> None:
    def apply_change(tables: Any) -> None:
        if key not in tables.get(table, ()):
            raise UsageError(f"{get_user_config_path()} does not set {table}.{key}.")
        del tables[table][key]
        if not tables[table]:
            del tables[table]

    _edit_user_config(apply_change)


def _edit_user_config(apply_change: Callable[[Any], None]) -> None:
    path = get_user_config_path()
    with lock_directory(create_private_directory(get_segue_home())):
        content = read_config_file(path) if os.path.exists(path) else b""
        expected_tables = parse_config(path, content)
        validate_tables(path, expected_tables)
        apply_change(expected_tables)
        validate_tables(path, expected_tables)
        old_text = content.decode("utf-8-sig").replace("\r\n", "\n")
        if (new_text := _rewrite_toml(old_text, apply_change, expected_tables)) is None:
            raise UsageError(
                f"Cannot apply the change without altering other keys in {path}. "
                "Edit the file manually."
            )
        newline = "\r\n" if b"\r\n" in content else "\n"
        write_atomically(path, new_text.replace("\n", newline).encode(), mode=0o600)


def _rewrite_toml(
    old_text: str, apply_change: Callable[[Any], None], expected_tables: Json
) -> str | None:
    """Return `old_text` edited by `apply_change` if it parses to `expected_tables`, else None."""
    try:
        document = tomlkit.parse(old_text)
        apply_change(document)
        new_text = _restore_comments(old_text, tomlkit.dumps(document))
        return new_text if tomllib.loads(new_text) == expected_tables else None
    except (TOMLKitError, ValueError):
        return None


def _restore_comments(old_text: str, new_text: str) -> str:
    """Return `new_text` with the comment lines of `old_text` that the edit removed.

    tomlkit deletes the comments after a removed table, although they describe the next table.
    """
    old_lines, new_lines = old_text.splitlines(), new_text.splitlines()
    lines = []
    for opcode, start, end, new_start, new_end in SequenceMatcher(
        None, old_lines, new_lines
    ).get_opcodes():
        if opcode != "equal":
            lines += [line for line in old_lines[start:end] if line.lstrip().startswith("#")]
        lines += new_lines[new_start:new_end]
    return "".join(f"{line}\n" for line in lines)
