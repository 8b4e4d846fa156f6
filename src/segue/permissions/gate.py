"""Authorization of tool calls, with an approval prompt where the settings do not decide."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from segue.config.settings import Settings
from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import (
    CallDeniedError,
    UsageError,
    format_user_denial,
)
from segue.core.events import Choice, Frontend, Notice, Question
from segue.core.text import truncate_to_line
from segue.host.workspace import Workspace
from segue.permissions.approvals import Approval, ApprovalStore
from segue.permissions.policy import ApprovalRequirement, GateMode, PermissionCheck
from segue.permissions.rules import PermissionRule, rebase_rules
from segue.permissions.scope import AccessScope


class PermissionGate:
    """Authorizes the tool calls of one agent from its mode, rules, approvals and workspace."""

    def __init__(
        self,
        *,
        workspace: Workspace,
        settings: Settings,
        frontend: Frontend,
        rules: Sequence[PermissionRule],
        scratch_directory: str,
        is_sandboxed: Callable[[], Awaitable[bool]],
        parent: "PermissionGate | None" = None,
    ) -> None:
        """`is_sandboxed` reports whether commands are confined. `create_child` sets `parent`."""
        if os.environ.get("SEGUE_SANDBOX"):
            from segue.sandbox.registry import list_backend_names

            list_backend_names()  # Validate SEGUE_SANDBOX at startup, not at the first command.
        self._settings = settings
        self._frontend = frontend
        self._rules = rules
        self._scratch_directory = scratch_directory
        self._is_sandboxed = is_sandboxed
        self._parent = parent
        edit_mode: GateMode = "yes" if settings.defaults.yes else "default"
        self._mode: GateMode = edit_mode if settings.defaults.edit else "no_edit"
        self.approvals: ApprovalStore = (
            parent.approvals
            if parent
            else ApprovalStore(workspace.home_directory, workspace.project_root)
        )
        self._scope: AccessScope = AccessScope(
            workspace,
            settings,
            scratch_directory,
            self.approvals,
            parent=parent._scope if parent else None,
        )
        self._prompt_lock: asyncio.Lock = parent._prompt_lock if parent else asyncio.Lock()

    @property
    def mode(self) -> GateMode:
        """The active mode. A child gate that is not restricted to "no_edit" uses its parent's."""
        return self._parent.mode if self._parent and self._mode != "no_edit" else self._mode

    @mode.setter
    def mode(self, mode: GateMode) -> None:
        # A child gate can be restricted, but the restriction cannot be removed.
        if not self._parent or mode == "no_edit":
            self._mode = mode

    def create_child(
        self,
        workspace: Workspace,
        can_edit: bool,
        *,
        frontend: Frontend | None = None,
        is_sandboxed: Callable[[], Awaitable[bool]] | None = None,
    ) -> "PermissionGate":
        """Create the gate of a subagent, whose scope is `workspace`.

        The child shares this gate's rules, approvals and current mode, and is read-only unless
        `can_edit`. `frontend` and `is_sandboxed` default to those of this gate.
        """
        is_same_workspace = workspace == self._scope.workspace
        child = PermissionGate(
            workspace=workspace,
            settings=self._settings,
            frontend=frontend or self._frontend,
            rules=self._rules if is_same_workspace else rebase_rules(self._rules, workspace),
            scratch_directory=self._scratch_directory,
            is_sandboxed=is_sandboxed or self._is_sandboxed,
            parent=self,
        )
        child._mode = "default" if can_edit else "no_edit"
        return child

    async def authorize_call(
        self, tool_name: str, action: ToolAction, call_id: str = ""
    ) -> SandboxGrant:
        """Return the sandbox grant for `action`, prompting for approval if required.

        The prompt carries `call_id`. Raises `PermissionDeniedError` if the call is denied.
        """
        is_confined = (
            action.command is not None
            and not action.is_unsandboxed
            and self._settings.defaults.sandbox
            and await self._is_sandboxed()
        )
        self.approvals.drop_revoked_approvals()
        check = self.check_call(tool_name, action, is_confined)
        if not check.requirements:
            return check.build_grant()
        async with self._prompt_lock:
            # Check again under the lock: the previous answer may cover this call, and the mode can
            # change while a prompt is open.
            satisfied_requirements: set[ApprovalRequirement] = set()
            while True:
                check = self.check_call(tool_name, action, is_confined)
                pending_requirements = [
                    requirement
                    for requirement in dict.fromkeys(check.requirements)
                    if requirement not in satisfied_requirements
                ]
                if not pending_requirements:
                    return check.build_grant()
                await self._request_approval(tool_name, action, pending_requirements, call_id)
                satisfied_requirements.update(pending_requirements)

    def list_permissions(self) -> list[tuple[str, str]]:
        """Return the source and the description of every active rule and approval."""
        defaults = self._settings.defaults
        configured_approvals = [
            *([Approval("network")] if defaults.allow_network else []),
            *(Approval("read", (path,)) for path in defaults.allow_read_paths),
            *(Approval("write", (path,)) for path in defaults.allow_write_paths),
        ]
        sources = {
            "settings": configured_approvals,
            "always": self.approvals.saved_approvals,
            "session": self.approvals.session_approvals,
        }
        return [(rule.effect, rule.text) for rule in self._rules] + [
            (source, str(approval))
            for source, approvals in sources.items()
            for approval in approvals
        ]

    def check_call(self, tool: str, action: ToolAction, is_confined: bool) -> PermissionCheck:
        """Return the approval requirements of `action` without prompting.

        Raises `PermissionDeniedError` if a rule or the mode denies the call.
        """
        check = self._create_check(tool)
        check.check_tool(action)
        if action.subcalls:
            for call in action.subcalls:
                subcall_check = self._create_check(call.tool)
                subcall_check.is_tool_allowed |= check.is_tool_allowed
                subcall_check.check_tool(call.action)
                subcall_check.check_files(call.action)
                check.requirements += subcall_check.requirements
        elif action.command is None:
            check.check_files(action)
        else:
            from segue.permissions.command_policy import check_command

            check_command(check, action, action.command, is_confined=is_confined)
        return check

    def _create_check(self, tool: str) -> PermissionCheck:
        return PermissionCheck(
            tool, self.mode, self._settings, self._rules, self._scope, self.approvals
        )

    async def _request_approval(
        self, tool: str, action: ToolAction, requirements: list[ApprovalRequirement], call_id: str
    ) -> None:
        call_summary = f"{tool} {truncate_to_line(action.summary)}".strip()
        reasons = "; ".join(dict.fromkeys(requirement.reason for requirement in requirements))
        approvals = []
        if all(requirement.approvals for requirement in requirements):
            approvals = list(
                dict.fromkeys(
                    approval for requirement in requirements for approval in requirement.approvals
                )
            )
        question = _build_question(f"Allow {call_summary}? ({reasons})", action, approvals, call_id)
        is_summary_command = call_summary == f"{tool} {truncate_to_line(action.command or '')}"
        short_title = f"Allow {tool if is_summary_command else call_summary}?"
        question = replace(question, short_title=short_title, reason=reasons)
        answer = await self._frontend.ask_question(question) if self._frontend.can_ask else None
        if answer is None:
            hints = " and ".join(dict.fromkeys(requirement.hint for requirement in requirements))
            self._frontend.show_event(
                Notice(f"Refused {call_summary}: {reasons}. To allow it, use {hints}.")
            )
            raise CallDeniedError(
                f"this needs approval ({reasons}), and no user is available.", needs_approval=True
            )
        if answer.key == "n" or all(answer.key != choice.key for choice in question.choices):
            raise CallDeniedError(format_user_denial(answer.text))
        if answer.key in ("s", "a"):
            self._add_approvals(approvals, should_persist=answer.key == "a")

    def _add_approvals(self, approvals: list[Approval], *, should_persist: bool) -> None:
        is_saved = should_persist and self._save_approvals(approvals)
        if not is_saved:
            self.approvals.session_approvals += approvals
        duration = "from now on in this project" if is_saved else "for this session"
        text = (
            f"Allowed {duration}: {' and '.join(map(str, approvals))}. "
            "To revoke the approval, use /permissions revoke in the chat."
        )
        self._frontend.show_event(Notice(text, warning=False))

    def _save_approvals(self, approvals: list[Approval]) -> bool:
        try:
            self.approvals.save_approvals(approvals)
        except (OSError, UnicodeError, UsageError) as error:
            text = f"The approval could not be saved and applies to this session only: {error}"
            self._frontend.show_event(Notice(text))
            return False
        return True


def _build_question(
    title: str, action: ToolAction, approvals: list[Approval], call_id: str
) -> Question:
    choices = [Choice("y", "Yes, once")]
    if approvals:
        scope_text = " and ".join(map(str, approvals))
        choices.append(Choice("s", f"For this session, allow {scope_text}", is_persistent=True))
        choices.append(
            Choice("a", f"Always in this project, allow {scope_text}", is_persistent=True)
        )
    choices.append(Choice("n", "No, with a reason if you like", takes_text=True))
    if action.command is not None:
        return Question(title, tuple(choices), action.command, "command", call_id=call_id)
    if action.diff:
        return Question(title, tuple(choices), action.diff, "diff", call_id=call_id)
    return Question(title, tuple(choices), action.fetch_url or action.summary, call_id=call_id)
