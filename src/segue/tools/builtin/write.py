"""The `write_file`, `edit_file` and `delete_file` tools.

Each plans its change in `create_action`, for approval, and `run` commits only that change.
"""

import os
from functools import partial
from typing import TYPE_CHECKING, Annotated
from weakref import WeakKeyDictionary

from msgspec import Meta

from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import ToolError
from segue.core.text import format_count
from segue.tools.base import A, RawToolOutput, Tool, ToolArguments
from segue.tools.builtin.path_tool import P, PathArguments, PathTool, resolve_parent_only
from segue.tools.context import ToolContext
from segue.tools.output import sanitize_text

if TYPE_CHECKING:
    from segue.tools.builtin.file_changes import FileChange
    from segue.tools.builtin.file_planning import FilePlanner


class FileChangingTool(Tool[A]):
    """Base of tools that modify files. Arguments must be weak keys that hash by identity."""

    edits_files = True

    def __init__(self, context: ToolContext) -> None:
        super().__init__(context)
        self._plans: WeakKeyDictionary[A, list[FileChange] | Exception] = WeakKeyDictionary()

    def plan_changes(self, args: A) -> "list[FileChange]":
        raise NotImplementedError

    def describe_action(self, args: A, changes: "list[FileChange] | None") -> ToolAction:
        """Return the action for `changes`, which is None if planning failed.

        A planning error may quote the file, so the gate checks a failed plan as a read. The user
        is not asked to approve a change that will not be made.
        """
        raise NotImplementedError

    def create_action(self, args: A) -> ToolAction:
        try:
            changes = self._plans[args] = self.plan_changes(args)
        except (ToolError, OSError) as error:
            self._plans[args] = error.with_traceback(None)
            return self.describe_action(args, None)
        return self.describe_action(args, changes)

    async def run(self, args: A, grant: SandboxGrant) -> RawToolOutput:
        from segue.tools.builtin.syntax_check import describe_new_syntax_errors
        from segue.tools.builtin.transaction import commit_changes

        approved_changes = self._plans.pop(args)
        if isinstance(approved_changes, Exception):
            raise approved_changes
        changes = await commit_changes(
            self.context, approved_changes, partial(self.plan_changes, args)
        )
        # No await follows the commit: a cancellation must not hide that the files were written.
        reports = [change.report for change in changes if change.report]
        reports += describe_new_syntax_errors(self.context, changes)
        return RawToolOutput("\n".join(reports), diff="".join(change.diff for change in changes))

    def create_planner(self, path: str, encoding: str | None = None) -> "FilePlanner":
        from segue.tools.builtin.file_planning import FilePlanner

        return FilePlanner(self.context, path, encoding)


class _SingleFileTool(FileChangingTool[P], PathTool[P]):
    def describe_action(self, args: P, changes: "list[FileChange] | None") -> ToolAction:
        if changes is None:
            return PathTool.create_action(self, args)
        summary = self.context.workspace.format_path(args.path)
        return ToolAction(summary=summary, write_paths=(args.path,), diff=changes[0].diff)


class WriteFileArguments(PathArguments, frozen=True):
    content: str
    append: bool = False
    encoding: str | None = None


class WriteFileTool(_SingleFileTool[WriteFileArguments]):
    name = "write_file"
    description = "Create or overwrite a file, or append to it."
    arguments = WriteFileArguments

    def resolve_path(self, path: str) -> str:
        if path.endswith(os.sep):
            raise ToolError(f"path={path!r} is a directory. Name a file; its parents are created.")
        return super().resolve_path(path)

    def plan_changes(self, args: WriteFileArguments) -> "list[FileChange]":
        planner = self.create_planner(args.path, args.encoding)
        return [(planner.plan_append if args.append else planner.plan_write)(args.content)]


class TextEdit(ToolArguments, frozen=True):
    old_string: str
    new_string: str
    replace_all: bool = False


class EditFileArguments(PathArguments, frozen=True):
    old_string: str = ""
    new_string: str | None = None
    replace_all: bool = False
    edits: Annotated[
        tuple[TextEdit, ...], Meta(description="Instead: several edits, in order, all or none")
    ] = ()
    encoding: str | None = None

    def get_edits(self) -> tuple[TextEdit, ...]:
        """Return the edits to apply. Top-level arguments may only repeat an entry of `edits`."""
        old_string, new_string, replace_all = self.old_string, self.new_string, self.replace_all
        if not self.edits:
            if new_string is None:
                raise ToolError(
                    "new_string is missing. Set either old_string and new_string, or edits."
                )
            return (
                TextEdit(old_string=old_string, new_string=new_string, replace_all=replace_all),
            )
        if not (old_string or new_string):
            return self.edits
        repeated_edits = [
            edit
            for edit in self.edits
            if old_string in ("", edit.old_string) and new_string in (None, edit.new_string)
        ]
        if not repeated_edits:
            raise ToolError(
                "old_string and new_string match no entry of edits. Set either old_string and"
                " new_string, or edits with every change."
            )
        return tuple(
            TextEdit(old_string=edit.old_string, new_string=edit.new_string, replace_all=True)
            if replace_all and edit in repeated_edits
            else edit
            for edit in self.edits
        )


class EditFileTool(_SingleFileTool[EditFileArguments]):
    name = "edit_file"
    description = "Replace exact text in a file that you have read."
    arguments = EditFileArguments

    def plan_changes(self, args: EditFileArguments) -> "list[FileChange]":
        from segue.tools.builtin.text_replacement import replace_text

        edits = args.get_edits()
        planner = self.create_planner(args.path, args.encoding)
        planner.require_existing_file("\nTo create a file, use write_file.")
        original_text = text = planner.read_text()
        mask_secrets = partial(sanitize_text, self.context)
        line_numbers, is_exact = [], True
        for edit_number, edit in enumerate(edits, 1):
            try:
                result = replace_text(
                    text,
                    edit.old_string,
                    edit.new_string,
                    replace_all=edit.replace_all,
                    mask_secrets=mask_secrets,
                )
            except ToolError as error:
                prefix = f"No edit was made. In edit {edit_number}, " if len(edits) > 1 else ""
                raise ToolError(f"{prefix}{error}") from None
            text, is_exact = result.text, is_exact and result.is_exact
            line_numbers += result.line_numbers
        if text == original_text:
            raise ToolError(
                "The edit would change nothing: new_string equals the existing text"
                f" in {planner.name}."
            )
        line_list = ", ".join(map(str, line_numbers[:10])) + ", …" * (len(line_numbers) > 10)
        summary = format_count(len(line_numbers), "replacement")
        report = f"Edited {planner.name}: {summary}, at line {line_list}."
        if not is_exact:
            report += " The file's whitespace or punctuation differs from old_string, and was kept."
        return [planner.plan_edit(text, report)]


class DeleteFileTool(_SingleFileTool[PathArguments]):
    name = "delete_file"
    description = "Delete a file."
    arguments = PathArguments

    def resolve_path(self, path: str) -> str:
        return resolve_parent_only(self.context, path)

    def plan_changes(self, args: PathArguments) -> "list[FileChange]":
        return [self.create_planner(args.path).plan_delete()]
