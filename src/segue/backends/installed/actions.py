"""Converts the tool calls of installed agents to actions that the permission gate can check."""

import os
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from segue.core.actions import ToolAction
from segue.core.diffs import format_unified_diff
from segue.core.text import replace_surrogates, truncate_to_line
from segue.host.files import open_regular_file
from segue.host.paths import MAX_PATH, is_valid_path, is_within

_MAX_DIFF_INPUT_BYTES = 2**20


class ExternalToolAction(Struct, frozen=True):
    equivalent_tool: str | None  # the segue tool whose rules apply; None if there is no equivalent
    action: ToolAction


def create_command_action(command: str) -> ExternalToolAction:
    return ExternalToolAction(
        "bash", ToolAction(summary=truncate_to_line(command), command=command, is_unsandboxed=True)
    )


def create_read_action(
    equivalent_tool: str, directory: str, paths: Iterable[str]
) -> ExternalToolAction:
    read_paths = resolve_paths(directory, paths)
    return ExternalToolAction(
        equivalent_tool,
        ToolAction(
            summary=format_paths(directory, read_paths),
            read_paths=read_paths,
            has_side_effects=False,
        ),
    )


def create_search_action(
    equivalent_tool: str, directory: str, path: str, pattern: str
) -> ExternalToolAction:
    read_paths = resolve_paths(directory, [path])
    summary = truncate_to_line(pattern) + (
        "" if read_paths == (directory,) else f" in {format_paths(directory, read_paths)}"
    )
    return ExternalToolAction(
        equivalent_tool, ToolAction(summary=summary, read_paths=read_paths, has_side_effects=False)
    )


def create_write_action(
    equivalent_tool: str, directory: str, paths: Iterable[str], diff: str = ""
) -> ExternalToolAction:
    write_paths = resolve_paths(directory, paths)
    return ExternalToolAction(
        equivalent_tool,
        ToolAction(
            summary=format_paths(directory, write_paths), write_paths=write_paths, diff=diff
        ),
    )


def create_fetch_action(url: str) -> ExternalToolAction:
    return ExternalToolAction(
        "fetch", ToolAction(summary=truncate_to_line(url), fetch_url=url, has_side_effects=False)
    )


def create_undeclared_action(summary: str = "") -> ExternalToolAction:
    return ExternalToolAction(None, ToolAction(summary=truncate_to_line(summary)))


def create_diff(directory: str, path: str, old_text: str | None, new_text: str) -> str:
    """Return a unified diff from `old_text` (if None, the content of `path`) to `new_text`."""
    (path,) = resolve_paths(directory, [path])
    if old_text is None:
        with suppress(OSError), open_regular_file(path) as file:
            old_text = file.read(_MAX_DIFF_INPUT_BYTES).decode(errors="replace")
    return format_unified_diff(
        format_paths(directory, [path]),
        _ensure_trailing_newline(old_text),
        _ensure_trailing_newline(new_text),
    )


def _ensure_trailing_newline(text: str | None) -> str | None:
    """Terminate `text` with a newline, so that a fragment's diff has no end-of-file marker."""
    return text and text.removesuffix("\n") + "\n"


def resolve_paths(directory: str, paths: Iterable[str]) -> tuple[str, ...]:
    joined_paths = [os.path.join(directory, os.path.expanduser(path)) for path in paths]
    if not all(map(is_valid_path, joined_paths)):
        raise ValueError(f"an entry of `paths` exceeds {MAX_PATH:,} characters or contains NUL")
    return tuple(dict.fromkeys(map(os.path.realpath, joined_paths)))


def format_paths(directory: str, paths: Iterable[str]) -> str:
    names = (
        os.path.relpath(path, directory) if is_within(path, directory) else path for path in paths
    )
    return replace_surrogates(", ".join(names))
