"""Evaluation of one tool action: it is denied, requires approvals, or is allowed."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from segue.config.settings import Settings
from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import (
    CallDeniedError,
    PermissionDeniedError,
)
from segue.host.paths import is_within
from segue.host.protected_paths import is_device
from segue.permissions.approvals import Approval, ApprovalStore
from segue.permissions.rules import FilteredReadAction, PermissionRule, UndeclaredPathAction
from segue.permissions.scope import AccessScope

GateMode = Literal["no_edit", "default", "yes"]  # The gate treats plan mode as "no_edit".

_METADATA_TOOLS = ("list_dir", "find_files", "file_info")


class ApprovalRequirement(Struct, frozen=True):
    """One reason why a call requires the user's approval."""

    reason: str
    hint: str  # The flag or change that would allow the call without a prompt.
    # The approvals that "session" and "always" store. If empty, every call prompts.
    approvals: tuple[Approval, ...] = ()


class PermissionCheck:
    """Checks common to all actions. Each one raises, adds a requirement, or has no effect."""

    def __init__(
        self,
        tool: str,
        mode: GateMode,
        settings: Settings,
        rules: Sequence[PermissionRule],
        scope: AccessScope,
        approvals: ApprovalStore,
    ) -> None:
        self.tool = tool
        self.mode = mode
        self.settings = settings
        self.workspace = scope.workspace
        self.scope = scope
        self.approvals = approvals
        self.allow_rules = [rule for rule in rules if rule.effect == "allow"]
        self.restrictive_rules = [rule for rule in rules if rule.effect != "allow"]
        self.is_tool_allowed = any(rule.matches_tool(tool) for rule in self.allow_rules)
        self.requirements: list[ApprovalRequirement] = []
        # Access added to the persistent grants once all requirements are satisfied.
        self.is_read_only = mode == "no_edit"
        self.needs_network = False
        self.read_paths: list[str] = []
        self.write_paths: list[str] = []

    def build_grant(self) -> SandboxGrant:
        return SandboxGrant(
            is_read_only=self.is_read_only,
            has_network=self.needs_network or self.has_network(),
            read_paths=tuple(dict.fromkeys(self.scope.get_granted_paths("read") + self.read_paths)),
            write_paths=()
            if self.is_read_only
            else tuple(dict.fromkeys(self.scope.get_granted_paths("write") + self.write_paths)),
        )

    def has_network(self) -> bool:
        return self.settings.defaults.allow_network or Approval("network") in self.approvals

    def require_approval(self, reason: str, hint: str, *approvals: Approval) -> None:
        self.requirements.append(ApprovalRequirement(reason, hint, approvals))

    def enforce_rules(self, rules: Iterable[PermissionRule]) -> None:
        for rule in rules:
            if rule.effect == "deny":
                raise CallDeniedError(f"the user's {rule} forbids this call.")
            self.require_approval(f"the {rule} covers it", f"a change to the {rule}")

    def require_rule_approval(self, rules: Iterable[PermissionRule], reason: str) -> None:
        for rule in rules:
            self.require_approval(
                f"the {rule} may cover it, as {reason}", f"a call that the {rule} cannot cover"
            )

    def check_tool(self, action: ToolAction) -> None:
        self.enforce_rules(rule for rule in self.restrictive_rules if rule.matches_tool(self.tool))
        self.is_read_only |= not action.has_side_effects
        if action.fetch_url is not None:
            self._check_fetch(action.fetch_url)

    def check_files(self, action: ToolAction) -> None:
        """Check an `action` that has no command and accesses only the paths it declares."""
        if self.mode == "no_edit" and (action.has_side_effects or action.write_paths):
            raise CallDeniedError(
                "the session is read-only (plan or no-edit mode), "
                f"and this call to {self.tool} makes changes."
            )
        for path in action.paths if isinstance(action, UndeclaredPathAction) else ():
            self.check_path_rules(path, is_write=action.has_side_effects)
            self.check_sensitive_path(path, is_write=action.has_side_effects)
        for path in action.read_paths:
            if path not in action.write_paths:
                self.check_access(
                    path, is_write=False, is_filtered=isinstance(action, FilteredReadAction)
                )
        for path in action.write_paths:
            self.check_access(path, is_write=True)
            self._check_edit(path)
        if action.needs_network:
            self.check_network()
        approval = Approval("tool", (self.tool,))
        has_undeclared_effects = (
            action.has_side_effects and not action.write_paths and self.mode == "default"
        )
        if has_undeclared_effects and not (self.is_tool_allowed or approval in self.approvals):
            self.require_approval("it does not declare what it changes", "--yes", approval)

    def check_network(self) -> None:
        self.needs_network = True
        if not self.has_network():
            self.require_approval(
                "it requires network access", "--allow-network", Approval("network")
            )

    def check_access(self, path: str, *, is_write: bool, is_filtered: bool = False) -> None:
        self.check_path_rules(path, is_write=is_write)
        if self.restrictive_rules and self.tool not in _METADATA_TOOLS and os.path.isdir(path):
            applicable_rules = (
                rule
                for rule in self.restrictive_rules
                if not (is_filtered and rule.effect == "deny")
            )
            rules = (
                rule
                for rule in applicable_rules
                if rule.can_match_within(self.tool, path, is_write=is_write)
            )
            self.require_rule_approval(rules, f"{self.workspace.format_path(path)} is a directory")
        if not self.check_sensitive_path(path, is_write=is_write) and not self.is_in_scope(
            path, is_write=is_write
        ):
            self._require_path_approval(path, "is outside the workspace", is_write=is_write)

    def check_path_rules(self, path: str, *, is_write: bool) -> None:
        self.enforce_rules(
            rule
            for rule in self.restrictive_rules
            if rule.matches_path(self.tool, path, is_write=is_write)
        )

    def check_sensitive_path(self, path: str, *, is_write: bool) -> bool:
        """Return whether `path` is protected or a credential, and enforce approval if so.

        Only a grant that explicitly names a sensitive path exempts `path` from approval.
        """
        if is_write and is_device(path):
            raise CallDeniedError(
                f"{path} is a device; writing to a device is denied in every mode."
            )
        if is_write and self.scope.is_protected(path):
            if not self.scope.is_explicitly_granted(path, self.scope.is_protected, is_write=True):
                formatted_path = self.workspace.format_path(path)
                reason = f"{formatted_path} is protected: its content can run outside the sandbox"
                self.require_approval(reason, _format_path_flag(path, is_write=True))
            return True
        if self.scope.is_credential(path):
            if not self.scope.is_explicitly_granted(
                path, self.scope.is_credential, is_write=is_write
            ):
                self._require_path_approval(path, "may hold credentials", is_write=is_write)
            return True
        return False

    def is_in_scope(self, path: str, *, is_write: bool) -> bool:
        return self.scope.contains_path(path, is_write=is_write) or self.is_allowed_by_rule(
            path, is_write=is_write
        )

    def is_allowed_by_rule(self, path: str, *, is_write: bool) -> bool:
        return any(
            rule.matches_path(self.tool, path, is_write=is_write) for rule in self.allow_rules
        )

    def _require_path_approval(self, path: str, reason: str, *, is_write: bool) -> None:
        approval = Approval("write" if is_write else "read", (path,))
        self.require_approval(
            f"{self.workspace.format_path(path)} {reason}",
            _format_path_flag(path, is_write=is_write),
            approval,
        )

    def _check_edit(self, path: str) -> None:
        if (
            self.mode == "yes"
            or self.is_tool_allowed
            or self.is_allowed_by_rule(path, is_write=True)
        ):
            return
        approved_path = (
            self.workspace.directory if is_within(path, self.workspace.directory) else path
        )
        if (approval := Approval("edit", (self.tool, approved_path))) not in self.approvals:
            self.require_approval("it changes files", "--yes", approval)

    def _check_fetch(self, url: str) -> None:
        host = _parse_host(url)
        self.enforce_rules(rule for rule in self.restrictive_rules if rule.matches_host(host))
        approval = Approval("fetch", (host,))
        if not (self.settings.defaults.web or approval in self.approvals):
            self.require_approval(f"it fetches from {host}", "--web", approval)


def _format_path_flag(path: str, *, is_write: bool) -> str:
    import shlex

    return f"--allow-{'write' if is_write else 'read'}-path {shlex.quote(path)}"


def _parse_host(url: str) -> str:
    from urllib.parse import unquote, urlsplit

    try:
        # HTTP clients treat a backslash as the end of the host, like a slash.
        name = urlsplit(url.strip().replace("\\", "/")).hostname or ""
        host = unquote(name).encode("idna").decode().lower().rstrip(".")
    except ValueError:
        host = ""
    if not host:
        raise PermissionDeniedError(
            f"URL {url!r} has no host. Use an absolute URL, such as https://example.com/."
        )
    return host
