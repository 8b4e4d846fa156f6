"""Recording of each turn's file changes, for undo."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from segue.core.actions import SandboxGrant, ToolAction
from segue.tools.context import ToolContext

if TYPE_CHECKING:
    from segue.checkpoints import CheckpointManager


class CheckpointScope:
    """Records the changes that one turn makes in one workspace.

    The checkpoint subsystem is imported and opened only when a turn first changes something.
    """

    def __init__(self, context: ToolContext) -> None:
        self._context = context
        self._turn_number, self._turn_label = 0, ""
        self._manager: CheckpointManager | None = None
        self._is_tracking = False
        self._child_lock = asyncio.Lock()

    def begin_turn(self, turn_number: int, label: str) -> None:
        self._turn_number, self._turn_label = turn_number, label

    async def end_turn(self) -> None:
        manager, self._manager = self._manager, None
        if manager:
            await manager.end_turn()

    @contextlib.asynccontextmanager
    async def track_changes(self, action: ToolAction, grant: SandboxGrant) -> AsyncIterator[None]:
        """Record the file changes that `action` makes inside the block.

        A nested block does nothing, because the enclosing block records its changes.
        """
        if self._is_tracking or not _can_modify_files(action, grant):
            yield
            return
        manager = self._manager = self._manager or self._create_manager()
        self._is_tracking = True
        try:
            async with manager.track_call(action, grant):
                yield
        finally:
            self._is_tracking = False

    @contextlib.asynccontextmanager
    async def track_child_changes(
        self, action: ToolAction, grant: SandboxGrant
    ) -> AsyncIterator[None]:
        """Record the file changes of a subagent's `action`, serialized with other subagents."""
        if not _can_modify_files(action, grant):
            yield
            return
        async with self._child_lock, self.track_changes(action, grant):
            yield

    def _create_manager(self) -> "CheckpointManager":
        from segue.checkpoints import CheckpointManager

        context = self._context
        manager = CheckpointManager(
            context.workspace, context.session_key, context.frontend, context.write_log
        )
        manager.begin_turn(self._turn_number, self._turn_label)
        return manager


def _can_modify_files(action: ToolAction, grant: SandboxGrant) -> bool:
    return action.has_side_effects and not grant.is_read_only
