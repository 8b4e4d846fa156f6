"""Parsing of input lines that may be slash commands."""

import difflib
import os
import re
from collections.abc import Iterable

from segue.core.errors import UsageError
from segue.core.text import replace_surrogates, suggest_closest_match

_KEY_COMMAND_NAMES = ("key", "k")


def parse_command(line: str) -> tuple[str, str] | None:
    """Return the command name and the arguments of `line`, or None if `line` is a prompt."""
    pattern = r"/([\w:-]*)(?:\s+(.*))?"
    if not (match := re.fullmatch(pattern, replace_surrogates(line).strip(), re.DOTALL)):
        return None
    name = match[1].lower()
    return "quit" if name == "exit" else name, match[2] or ""


def get_command_name(line: str) -> str | None:
    parsed_command = parse_command(line)
    return parsed_command[0] if parsed_command else None


def may_contain_key(line: str) -> bool:
    """Return whether `line` is a /key command, whose arguments may be a pasted API key."""
    return get_command_name(line) in _KEY_COMMAND_NAMES


def starts_with_path(line: str) -> bool:
    """Return whether the first word of `line` is an existing path, as in "/tmp is full"."""
    return os.path.exists(line.split()[0])


def create_unknown_command_error(
    name: str, known_names: Iterable[str], default_hint: str
) -> UsageError:
    """Return an error that suggests the closest of `known_names`, or else `default_hint`."""
    candidates = [f"/{known_name}" for known_name in known_names]
    if difflib.get_close_matches(f"/{name}", candidates, 1):
        default_hint = suggest_closest_match(f"/{name}", candidates)
    return UsageError(f"Unknown command /{name}. {default_hint}")
