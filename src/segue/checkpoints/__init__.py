"""Checkpoints of each turn's file changes, for undo and redo. See docs/undo.md."""

from segue.checkpoints.history import CheckpointHistory
from segue.checkpoints.manager import CheckpointManager
from segue.checkpoints.report import RestoreReport

__all__ = ["CheckpointHistory", "CheckpointManager", "RestoreReport"]
