"""Summarises the workspace's files and git state for the first prompt of a session."""

import os
from collections.abc import Callable
from itertools import islice

import msgspec

from segue.core.text import escape_control_characters, replace_surrogates
from segue.host.git.objects import has_uncommitted_changes
from segue.host.git.repository import read_branch

TOPIC = "workspace"
MAX_ENTRIES = 40

_MAX_SCANNED_ENTRIES = 2000
_GENERATED_DIRECTORIES = frozenset(("__pycache__", "node_modules"))


def summarize_workspace(directory: str, is_hidden: Callable[[str], bool]) -> str:
    """Describe `directory`, without the paths for which `is_hidden` is true."""
    entries = _list_entries(directory, is_hidden)
    listing = " ".join(map(_quote_name, entries[:MAX_ENTRIES])) or "none"
    lines = [f"Files: {listing}{' and more' if len(entries) > MAX_ENTRIES else ''}"]
    if branch := read_branch(directory):
        states = {True: ", with uncommitted changes", False: ", no tracked file changed", None: ""}
        state = states[has_uncommitted_changes(directory)]
        lines.append(f"Git branch: {_quote_name(branch)}{state}")
    return "\n".join(lines)


def _list_entries(directory: str, is_hidden: Callable[[str], bool]) -> list[str]:
    """List `directory` to the greatest depth (at least 1) that yields at most `MAX_ENTRIES`
    entries.
    """
    entries = _list_children(directory, "", is_hidden)
    while len(entries) <= MAX_ENTRIES:
        expanded_entries: list[str] = []
        for entry in entries:
            children = _list_children(directory, entry, is_hidden) if entry.endswith("/") else []
            expanded_entries += children or [entry]
            if len(expanded_entries) > MAX_ENTRIES:
                return entries
        if expanded_entries == entries:
            break
        entries = expanded_entries
    return entries


def _list_children(directory: str, prefix: str, is_hidden: Callable[[str], bool]) -> list[str]:
    try:
        with os.scandir(os.path.join(directory, prefix)) as scan:
            return sorted(
                prefix + entry.name + "/" * entry.is_dir(follow_symlinks=False)
                for entry in islice(scan, _MAX_SCANNED_ENTRIES)
                if not (entry.name.startswith(".") or entry.name in _GENERATED_DIRECTORIES)
                and not is_hidden(entry.path)
            )
    except OSError:
        return []


def _quote_name(name: str) -> str:
    name = replace_surrogates(name)
    if name.isprintable() and " " not in name and '"' not in name:
        return name
    return escape_control_characters(msgspec.json.encode(name).decode())
