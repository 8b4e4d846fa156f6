"""The permission gate, which authorizes every tool call. See docs/permissions.md."""

from segue.permissions.gate import PermissionGate
from segue.permissions.policy import GateMode

__all__ = ["GateMode", "PermissionGate"]
