"""Base class and path resolution for the tools that take a `path` argument."""

import os
from typing import TypeVar

import msgspec

from segue.core.actions import ToolAction
from segue.core.errors import ToolError
from segue.core.messages import Json
from segue.host.lookalikes import match_lookalike_path
from segue.tools.base import Tool, ToolArguments
from segue.tools.context import ToolContext


# `FileChangingTool` keys its plans by the identity of the arguments, through weak references.
class PathArguments(ToolArguments, frozen=True, eq=False, weakref=True):
    path: str


P = TypeVar("P", bound=PathArguments)


class PathTool(Tool[P]):
    """Base of tools with a `path`, which is resolved once so that the gate checks the path used."""

    def parse_arguments(self, arguments: Json) -> P:
        args = super().parse_arguments(arguments)
        path = match_lookalike_path(self.context.workspace.directory, args.path)
        return msgspec.structs.replace(args, path=self.resolve_path(path))

    def resolve_path(self, path: str) -> str:
        return self.context.workspace.resolve_path(path)

    def create_action(self, args: P) -> ToolAction:
        return ToolAction(
            summary=self.context.workspace.format_path(args.path),
            read_paths=(args.path,),
            has_side_effects=False,
        )

    def get_approved_path(self, args: P) -> str:
        if self.resolve_path(args.path) != args.path:
            name = self.context.workspace.format_path(args.path)
            raise ToolError(f"{name} now resolves to a different path. Repeat the call.")
        return args.path


def resolve_parent_only(context: ToolContext, path: str) -> str:
    """Resolve every component of `path` except the last, so that a symlink is not followed."""
    resolved_path = context.workspace.resolve_path(path)
    parent_path, name = os.path.split(path.rstrip(os.sep))
    if name in ("", os.curdir, os.pardir, "~"):
        return resolved_path
    return os.path.join(context.workspace.resolve_path(parent_path or os.curdir), name)


def validate_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ToolError(
            f"encoding={encoding!r} is not a text encoding. Try utf-16 or latin-1."
        ) from None
