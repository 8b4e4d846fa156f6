"""The state and services that the tools of one agent share."""

import contextlib
import functools
import os
from contextvars import ContextVar
from typing import TYPE_CHECKING

from segue.config.settings import Settings
from segue.core.actions import WriteLog
from segue.core.events import Frontend
from segue.host.secrets import SecretMasker
from segue.host.workspace import Workspace
from segue.permissions.rules import PermissionRule, parse_rules, rebase_rules
from segue.store.sessions import SessionStore
from segue.tools.custom.loader import CustomToolLoader
from segue.tools.file_versions import FileVersionTracker

if TYPE_CHECKING:
    from segue.tools.command_runner import CommandRunner

# A context variable, because read-only calls run concurrently in separate tasks.
current_call_id: ContextVar[str] = ContextVar("current_call_id", default="")


class ToolContext:
    """The workspace, settings and services of one agent's tools.

    Services that read files or import the sandbox are created on first use.
    """

    def __init__(
        self,
        *,
        workspace: Workspace,
        session_key: str,
        store: SessionStore,
        settings: Settings,
        frontend: Frontend,
        parent: "ToolContext | None" = None,
    ) -> None:
        """Create the context of a top-level agent, or of a subagent of `parent`.

        A subagent shares its parent's scratch directory, secret masker, permission rules, custom
        tools and MCP connections. It has its own command runner and file versions.
        """
        self.workspace = workspace
        self.session_key = session_key  # Unique, valid as a file name, and unchanged by a rename.
        self.store = store
        self.settings = settings
        self.frontend = frontend
        self.is_child = parent is not None
        # The only part of SEGUE_HOME that the model may read. Created on first use.
        self.scratch_directory = os.path.join(workspace.home_directory, "scratch", session_key)
        # Tool state that persists between runs; deleted with the session.
        self.state_directory = os.path.join(workspace.home_directory, "state", session_key)
        # Set by `ToolExecutor.run`, so that one result cannot fill a small context window.
        self.max_result_bytes: int | None = None
        self.write_log = WriteLog()
        self.installed_programs: dict[str, bool] = {}  # Caches PATH lookups for YAML tools.
        self._command_runner: CommandRunner | None = None
        if parent:
            self._inherit_services(parent)

    @property
    def call_id(self) -> str:
        """The id of the tool call that the current task is running, or "" outside a call."""
        return current_call_id.get()

    @functools.cached_property
    def secret_masker(self) -> SecretMasker:
        return self.settings.create_secret_masker()

    @functools.cached_property
    def permission_rules(self) -> list[PermissionRule]:
        """The permission rules, parsed once so that a later symlink cannot redirect their paths."""
        return parse_rules(self.settings, self.workspace)

    @functools.cached_property
    def file_versions(self) -> FileVersionTracker:
        return FileVersionTracker(self.state_directory)

    @functools.cached_property
    def custom_tools(self) -> CustomToolLoader:
        return CustomToolLoader(self.workspace, self.settings, self.frontend)

    @property
    def command_runner(self) -> "CommandRunner":
        """The runner that all command tools share, with its sandbox and background jobs."""
        self._command_runner = self._command_runner or self.create_command_runner()
        return self._command_runner

    def create_command_runner(self, *, should_sandbox: bool = True) -> "CommandRunner":
        """Return a new runner, which the caller must close.

        The runner is sandboxed if both `should_sandbox` and the `sandbox` setting are true.
        """
        from segue.tools.command_runner import CommandRunner

        return CommandRunner(
            self.workspace,
            self.settings,
            self.frontend,
            secret_masker=self.secret_masker,
            scratch_directory=self.scratch_directory,
            get_call_id=current_call_id.get,
            should_sandbox=should_sandbox and self.settings.defaults.sandbox,
        )

    async def is_sandboxed(self) -> bool:
        """Return whether commands are sandboxed. The first call starts and verifies the sandbox."""
        return self.settings.defaults.sandbox and await self.command_runner.is_sandboxed()

    async def aclose(self) -> None:
        """Stop running commands and, in a top-level context, close the MCP connections."""
        async with contextlib.AsyncExitStack() as stack:
            if not self.is_child and "custom_tools" in vars(self):  # Skipped if never loaded.
                stack.push_async_callback(self.custom_tools.aclose)
            if self._command_runner:
                stack.push_async_callback(self._command_runner.close)

    def _inherit_services(self, parent: "ToolContext") -> None:
        self.scratch_directory = parent.scratch_directory
        self.secret_masker = parent.secret_masker
        self.custom_tools = parent.custom_tools
        if self.workspace == parent.workspace:
            self.permission_rules = parent.permission_rules
            self.write_log = parent.write_log  # The parent's checkpoints record these writes.
        else:
            self.permission_rules = rebase_rules(parent.permission_rules, self.workspace)
