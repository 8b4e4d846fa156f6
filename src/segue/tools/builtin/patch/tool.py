"""The `apply_patch` tool.

Rules, hooks and `--tools` treat each operation as a call of the equivalent single-file tool.
"""

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from segue.core.actions import ToolAction
from segue.core.messages import Json
from segue.tools.base import ToolArguments
from segue.tools.builtin.write import FileChangingTool
from segue.tools.context import ToolContext

if TYPE_CHECKING:
    from segue.tools.builtin.file_changes import FileChange
    from segue.tools.builtin.patch.planner import PatchPlanner


class ApplyPatchArguments(ToolArguments, frozen=True, eq=False, weakref=True):
    input: str


class ApplyPatchTool(FileChangingTool[ApplyPatchArguments]):
    name = "apply_patch"
    description = (
        "Add, update, move or delete files, all or none. Paths are relative. Format:\n"
        "*** Begin Patch\n*** Add File: a.txt\n+new line\n*** Update File: b.py\n"
        "*** Move to: c.py\n@@ def enclosing():\n context\n-removed\n+added\n"
        "*** Delete File: d.txt\n*** End Patch"
    )
    arguments = ApplyPatchArguments

    def __init__(self, context: ToolContext) -> None:
        super().__init__(context)
        self._planners: WeakKeyDictionary[ApplyPatchArguments, PatchPlanner] = WeakKeyDictionary()

    def parse_arguments(self, arguments: Json) -> ApplyPatchArguments:
        """Parse `arguments`, resolving paths once so that the gate checks the paths written."""
        from segue.tools.builtin.patch.planner import PatchPlanner

        args = super().parse_arguments(arguments)
        self._planners[args] = PatchPlanner(
            self.context, args.input, is_apply_patch_selected=self.is_selected()
        )
        return args

    def plan_changes(self, args: ApplyPatchArguments) -> "list[FileChange]":
        return self._planners[args].plan_changes()

    def describe_action(
        self, args: ApplyPatchArguments, changes: "list[FileChange] | None"
    ) -> ToolAction:
        return self._planners[args].describe_action(changes)
