"""Converts a patch to file changes, and to the equivalent calls of the single-file tools."""

import os
import stat
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from segue.core.actions import ToolAction, ToolSubcall
from segue.core.errors import ToolError
from segue.core.messages import Json
from segue.host.lookalikes import match_lookalike_path
from segue.tools.builtin.file_changes import FileChange
from segue.tools.builtin.file_planning import FilePlanner
from segue.tools.builtin.patch.hunks import apply_hunks
from segue.tools.builtin.patch.invocation import parse_patch_command
from segue.tools.builtin.patch.parser import PatchOperation, parse_patch, prefix_patch_paths
from segue.tools.builtin.path_tool import resolve_parent_only
from segue.tools.builtin.write import DeleteFileTool, EditFileTool, WriteFileTool
from segue.tools.context import ToolContext
from segue.tools.output import sanitize_text


class PatchPlanner:
    """Plans the changes of a patch. A malformed patch or a disabled tool raises `ToolError`."""

    def __init__(self, context: ToolContext, text: str, *, is_apply_patch_selected: bool) -> None:
        self._context = context
        if invocation := parse_patch_command(text):  # the shell form, passed as the argument
            text = prefix_patch_paths(invocation.patch, invocation.directory or "")
        self._operations: dict[str, list[PatchOperation]] = {}  # by resolved path
        for operation in map(self._resolve_paths, parse_patch(text)):
            self._operations.setdefault(operation.path, []).append(operation)
        self._require_compatible_operations()
        self._require_enabled_tools(is_apply_patch_selected)

    def plan_changes(self) -> list[FileChange]:
        changes: list[FileChange] = []
        for path, operations in self._operations.items():
            try:
                changes += self._plan_file(FilePlanner(self._context, path), operations)
            except ToolError as error:
                display_path = self._context.workspace.format_path(path)
                raise ToolError(f"No file was changed. In {display_path}: {error}") from None
        if all(change.before and change.before.content == change.after for change in changes):
            raise ToolError("The patch would change nothing: every file already has that content.")
        return changes

    def describe_action(self, changes: list[FileChange] | None) -> ToolAction:
        """Return the action for `changes`, or a read-only one if planning failed (None)."""
        subcalls = []
        created_files = {change.path: change for change in changes or () if not change.before}
        for tool_name, path, arguments in self._list_equivalent_calls():
            display_path = self._context.workspace.format_path(path)
            action = ToolAction(summary=display_path, read_paths=(path,), has_side_effects=False)
            if changes and tool_name != "read_file":
                action = ToolAction(summary=display_path, write_paths=(path,))
            if (
                tool_name == WriteFileTool.name
                and not arguments
                and (created_file := created_files.get(path))
            ):
                arguments["content"] = (created_file.after or b"").decode(
                    created_file.encoding, "replace"
                )
            subcalls.append(ToolSubcall(tool_name, {"path": display_path} | arguments, action))
        paths = tuple(dict.fromkeys(path for _, path, _ in self._list_equivalent_calls()))
        return ToolAction(
            summary=", ".join(map(self._context.workspace.format_path, paths)),
            read_paths=() if changes else paths,
            write_paths=paths if changes else (),
            has_side_effects=bool(changes),
            diff="".join(change.diff for change in changes or ()),
            subcalls=tuple(subcalls),
        )

    def _resolve_paths(self, operation: PatchOperation) -> PatchOperation:
        context = self._context
        for name in filter(None, (operation.path, operation.destination)):
            if name.endswith(os.sep):
                raise ToolError(f"{name} names a directory; a patch applies to files.")
        name = match_lookalike_path(context.workspace.directory, operation.path)
        if not operation.destination:
            path = (
                resolve_parent_only(context, name)
                if operation.kind == "delete"
                else context.workspace.resolve_path(name)
            )
            return replace(operation, path=path)
        path = resolve_parent_only(context, name)
        destination = resolve_parent_only(
            context, match_lookalike_path(context.workspace.directory, operation.destination)
        )
        if destination == path:  # a rename to a lookalike name, or no move
            literal_path = resolve_parent_only(context, operation.destination)
            if literal_path in (path, resolve_parent_only(context, operation.path)):
                return replace(
                    operation, path=context.workspace.resolve_path(name), destination=None
                )
            destination = literal_path
        return replace(operation, path=path, destination=destination)

    def _require_compatible_operations(self) -> None:
        """Raise `ToolError` unless a repeated path is only updated, or deleted and then added."""
        used_paths = set(self._operations)
        for path, operations in self._operations.items():
            *earlier_operations, last_operation = operations
            kinds = [operation.kind for operation in operations]
            is_valid = (
                not earlier_operations or kinds == ["delete", "add"] or set(kinds) == {"update"}
            )
            if not is_valid or any(operation.destination for operation in earlier_operations):
                raise self._create_conflict_error(path)
            if last_operation.destination:
                if last_operation.destination in used_paths:
                    raise self._create_conflict_error(last_operation.destination)
                used_paths.add(last_operation.destination)

    def _create_conflict_error(self, path: str) -> ToolError:
        display_path = self._context.workspace.format_path(path)
        return ToolError(
            f"The patch has conflicting operations on {display_path}. Send separate patches."
        )

    def _require_enabled_tools(self, is_apply_patch_selected: bool) -> None:
        """Raise `ToolError` if an operation needs a single-file tool that `--tools` omits.

        If `is_apply_patch_selected` and no single-file tool is selected, all operations are valid.
        """
        tools = [tool(self._context) for tool in (WriteFileTool, EditFileTool, DeleteFileTool)]
        disabled_names = [tool.name for tool in tools if not tool.is_selected()]
        if len(disabled_names) == len(tools) and is_apply_patch_selected:
            return
        for tool, path, _ in self._list_equivalent_calls():
            if tool in disabled_names:
                display_path = self._context.workspace.format_path(path)
                raise ToolError(
                    f"No file was changed. The operation on {display_path} needs {tool},"
                    " which --tools omits in this run."
                )

    def _list_equivalent_calls(self) -> Iterator[tuple[str, str, Json]]:
        """Yield `(tool_name, resolved_path, other_arguments)` for each equivalent call."""
        for path, operations in self._operations.items():
            for operation in operations:
                if operation.kind == "add":
                    yield WriteFileTool.name, path, {"content": operation.content}
                elif operation.kind == "delete":
                    yield DeleteFileTool.name, path, {}
                if edits := [
                    {
                        "old_string": "\n".join(hunk.old_lines),
                        "new_string": "\n".join(hunk.new_lines),
                    }
                    for hunk in operation.hunks
                ]:
                    yield EditFileTool.name, path, edits[0] if len(edits) == 1 else {"edits": edits}
                if operation.destination:
                    yield "read_file", path, {}  # its content becomes readable under another name
                    yield WriteFileTool.name, operation.destination, {}
                    yield DeleteFileTool.name, path, {}

    def _plan_file(
        self, planner: FilePlanner, operations: list[PatchOperation]
    ) -> list[FileChange]:
        last_operation = operations[-1]
        if last_operation.kind == "delete":
            return [planner.plan_delete()]
        if planner.snapshot and planner.snapshot.is_link:
            raise ToolError(f"{planner.name} is a symbolic link. Move or replace it with bash.")
        if last_operation.kind == "add":
            return [planner.plan_write(last_operation.content, require_read=len(operations) == 1)]
        planner.require_existing_file()
        if any(operation.hunks for operation in operations):
            text = planner.read_text()
            for operation in operations:
                text = apply_hunks(text, operation.hunks, partial(sanitize_text, self._context))
            change = planner.plan_edit(text, f"Edited {planner.name}.")
        else:
            change = planner.plan_unchanged_content()
        return (
            self._plan_move(change, last_operation.destination)
            if last_operation.destination
            else [change]
        )

    def _plan_move(self, edit: FileChange, destination: str) -> list[FileChange]:
        old_name, new_name = map(self._context.workspace.format_path, (edit.path, destination))
        if os.path.lexists(destination):
            raise ToolError(f"the destination {new_name} already exists. Delete it first.")
        hunk_text = "".join(edit.diff.split("\n", 2)[2:])
        creation = replace(
            edit,
            path=destination,
            before=None,
            diff=f"--- a/{old_name}\n+++ b/{new_name}\n{hunk_text}",
            report=f"{'Edited and moved' if hunk_text else 'Moved'} {old_name} to {new_name}.",
            mode=stat.S_IMODE(os.stat(edit.path).st_mode),
            is_partial=False,
            moved_content=edit.before.content if edit.before else b"",
        )
        removal = FileChange(path=edit.path, before=edit.before, after=None, diff="", report="")
        return [creation, removal]
