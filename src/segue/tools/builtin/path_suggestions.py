"""Builds the error message for a missing path, suggesting files with the same base name."""

import asyncio
import os
import time
from itertools import takewhile

from segue.core.errors import ToolError
from segue.host.lookalikes import normalize_name
from segue.tools.builtin.path_tool import P, PathTool
from segue.tools.context import ToolContext

_TIMEOUT_SECONDS = 0.5
_MAX_CANDIDATES = 200
_MAX_SUGGESTIONS = 5


async def require_existing_path(tool: PathTool[P], args: P) -> str:
    """Return the approved path of `args`, or raise `ToolError` if it does not exist."""
    path = tool.get_approved_path(args)
    try:
        os.lstat(path)
    except FileNotFoundError:
        raise ToolError(
            await asyncio.to_thread(describe_missing_path, tool.context, path)
        ) from None
    return path


def describe_missing_path(context: ToolContext, path: str) -> str:
    """Return the error message for the absolute `path`. Blocks for up to `_TIMEOUT_SECONDS`."""
    message = f"No such file or directory: {context.workspace.format_path(path)}"
    candidates = _find_paths_by_base_name(context, path)
    if not candidates:
        return message
    path_list = ", ".join(map(context.workspace.format_path, candidates[:_MAX_SUGGESTIONS]))
    suffix = " and others" if len(candidates) > _MAX_SUGGESTIONS else ""
    return f"{message}. The same name exists at: {path_list}{suffix}"


def _find_paths_by_base_name(context: ToolContext, path: str) -> list[str]:
    """Return workspace paths with the base name of `path`, longest common path suffix first."""
    from segue.tools.builtin.search_backends import walk_directory

    base_name = _fold_name(os.path.basename(path))
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    candidates: list[str] = []
    for entry in walk_directory(context.workspace.directory):
        if time.monotonic() > deadline or len(candidates) == _MAX_CANDIDATES:
            break
        if _fold_name(entry.name) == base_name and _is_disclosable(context, str(entry)):
            candidates.append(str(entry))

    def get_sort_key(candidate: str) -> tuple[int, int, str]:
        component_pairs = zip(path.split(os.sep)[::-1], candidate.split(os.sep)[::-1], strict=False)
        common_suffix = list(takewhile(lambda pair: pair[0] == pair[1], component_pairs))
        return -len(common_suffix), candidate.count(os.sep), candidate

    return sorted(candidates, key=get_sort_key)


def _fold_name(name: str) -> str:
    return normalize_name(name).casefold()


def _is_disclosable(context: ToolContext, path: str) -> bool:
    """Return whether `path` exists, is not a credential file, and matches no deny or ask rule."""
    from segue.tools.attachments import create_attachment_policy

    is_restricted = any(
        rule.matches_tool(tool) or rule.matches_path(tool, path, is_write=False)
        for rule in context.permission_rules
        if rule.effect != "allow"
        for tool in ("find_files", "list_dir")
    )
    return (
        os.path.exists(path)
        and not is_restricted
        and not create_attachment_policy(context).find_restriction(path)
    )
