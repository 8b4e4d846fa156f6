import asyncio
import copy

from segue.core.actions import ToolAction
from segue.core.errors import PermissionDeniedError
from segue.core.events import Answer
from segue.host.workspace import Workspace
from segue.permissions import PermissionGate
from support.tools import ScriptedFrontend, create_tool_context


class GateDriver:
    """Drives a permission gate with scripted answers. Authorized calls are never executed."""

    def __init__(self, directory, *answers, confined=True, allow=(), ask=(), deny=(), **defaults):
        async def is_sandbox_available():
            return confined

        self.user = ScriptedFrontend(*(Answer(a) if isinstance(a, str) else a for a in answers))
        permissions = {"allow": allow, "ask": ask, "deny": deny}
        self.context = create_tool_context(
            directory, frontend=self.user, defaults=defaults, permissions=permissions
        )
        self.gate = PermissionGate(
            workspace=self.context.workspace,
            settings=self.context.settings,
            frontend=self.user,
            rules=self.context.permission_rules,
            scratch_directory=self.context.scratch_directory,
            is_sandboxed=is_sandbox_available,
        )

    def create_child(self, directory, *, can_edit=True):
        """Return a driver for the gate of a subagent whose workspace is `directory`."""
        home_directory = self.context.workspace.home_directory
        workspace = Workspace(str(directory), str(directory), home_directory)
        child = copy.copy(self)
        child.gate = self.gate.create_child(workspace, can_edit)
        return child

    def authorize_call(self, call):
        return asyncio.run(self.gate.authorize_call(*call))

    def get_verdict(self, call):
        """Return "allow", "deny", or "ask" if `call` needs approval and no answer is left."""
        try:
            self.authorize_call(call)
        except PermissionDeniedError as error:
            return "ask" if error.needs_approval else "deny"
        return "allow"

    def get_choice_labels(self):
        return {choice.key: choice.label for choice in self.user.questions[-1].choices}


def make_command_call(command, *, tool="bash", reads=(), writes=(), network=False):
    reads, writes = tuple(map(str, reads)), tuple(map(str, writes))
    return tool, ToolAction(
        summary=command,
        command=command,
        read_paths=reads,
        write_paths=writes,
        needs_network=network,
    )


def make_read_call(path, tool="read_file"):
    return tool, ToolAction(summary=str(path), read_paths=(str(path),), has_side_effects=False)


def make_write_call(path, tool="write_file", diff=""):
    return tool, ToolAction(summary=str(path), write_paths=(str(path),), diff=diff)


def make_fetch_call(url):
    return "fetch", ToolAction(summary=url, fetch_url=url, has_side_effects=False)
