"""The paths that tools can access without approval."""

from collections.abc import Callable

from segue.config.settings import Settings
from segue.core.errors import UsageError
from segue.host import protected_paths
from segue.host.paths import is_within
from segue.host.workspace import Workspace
from segue.permissions.approvals import ApprovalStore


class CredentialPathMatcher:
    """Identifies the paths that can contain credentials, for an agent in one workspace."""

    def __init__(self, workspace: Workspace, scratch_directory: str) -> None:
        self._directory = workspace.directory
        self._scratch_directory = scratch_directory
        self._credential_paths = protected_paths.list_credential_paths(workspace.home_directory)
        # A workspace inside a credential directory is accessible; its siblings are not.
        self._workspace_credential_paths = [
            root for root in self._credential_paths if is_within(root, workspace.directory)
        ]

    def is_credential(self, path: str) -> bool:
        if is_within(path, self._scratch_directory):
            return False
        is_in_workspace = is_within(path, self._directory)
        return protected_paths.is_credential(
            path, self._workspace_credential_paths if is_in_workspace else self._credential_paths
        )


class AccessScope:
    """The workspace of one agent, plus the paths granted by settings and approvals."""

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        scratch_directory: str,
        approvals: ApprovalStore,
        *,
        parent: "AccessScope | None" = None,
    ) -> None:
        """A subagent's scope inherits the configured paths of `parent`, but not its workspace."""
        self.workspace = workspace
        self._scratch_directory = scratch_directory
        self._approvals = approvals
        self._parent = parent
        # Resolved once, so that a later symbolic link cannot redirect a grant.
        self._configured_paths: dict[str, list[str]] = (
            parent._configured_paths
            if parent
            else {
                "read": list(map(self._resolve_allowed_path, settings.defaults.allow_read_paths)),
                "write": list(map(self._resolve_allowed_path, settings.defaults.allow_write_paths)),
            }
        )
        self.is_credential = CredentialPathMatcher(workspace, scratch_directory).is_credential

    def _resolve_allowed_path(self, path: str) -> str:
        if not path or "\0" in path:
            raise UsageError(f"{path!r} in allow_read_paths or allow_write_paths is not a path.")
        return self.workspace.resolve_path(path)

    def get_granted_paths(self, kind: str) -> list[str]:
        return self._configured_paths[kind] + [
            approval.subject[0] for approval in self._approvals.get_approvals_by_kind(kind)
        ]

    def contains_path(self, path: str, *, is_write: bool) -> bool:
        if is_within(path, self.workspace.directory):
            return True
        if not is_write and is_within(path, self._scratch_directory):
            return True
        return any(is_within(path, root) for root in self._get_accessible_paths(is_write=is_write))

    def needs_sandbox_grant(self, path: str) -> bool:
        """Return whether `path` must be listed in the sandbox grant.

        The workspace itself is not listed, since that would expose the sensitive files in it.
        """
        is_in_workspace = is_within(path, self.workspace.directory)
        return not is_in_workspace or self.is_credential(path) or self.is_protected(path)

    def is_explicitly_granted(
        self, path: str, is_sensitive: Callable[[str], bool], *, is_write: bool
    ) -> bool:
        """Return whether a granted path that satisfies `is_sensitive` contains `path`.

        For example, granting `~/.aws` exposes its files, but granting `~` does not.
        """
        grants = self._get_accessible_paths(is_write=is_write)
        return any(is_within(path, root) and is_sensitive(root) for root in grants)

    def _get_accessible_paths(self, *, is_write: bool) -> list[str]:
        return self.get_granted_paths("write") + (
            [] if is_write else self.get_granted_paths("read")
        )

    def is_protected(self, path: str) -> bool:
        """Return whether `path` is protected in `workspace` or, if outside, in the parent scope."""
        directory = self.workspace.directory
        if self._parent and not is_within(path, directory) and self._parent.is_protected(path):
            return True
        return protected_paths.is_protected(path, directory, self.workspace.project_root)
