"""Conversion of a sandbox grant to a policy for the current state of the workspace."""

import os
from collections.abc import Iterable

from segue.core.actions import SandboxGrant
from segue.host.git.repository import RepositoryLayout
from segue.host.paths import create_private_directory
from segue.host.protected_paths import list_credential_paths
from segue.host.workspace import Workspace
from segue.sandbox.credential_scanner import CredentialScanner, find_path_to_hide
from segue.sandbox.policy import AccessLevel, SandboxPolicy


class SandboxPolicyBuilder:
    """Builds the `SandboxPolicy` of each command in one workspace."""

    def __init__(
        self, workspace: Workspace, *, scratch_directory: str, runtime_directory: str
    ) -> None:
        """`scratch_directory` is readable by commands; `runtime_directory` is hidden from them."""
        self._directory = workspace.directory
        self._scratch_directory = scratch_directory
        self._runtime_directory = runtime_directory
        self._credential_paths = list_credential_paths(workspace.home_directory)
        self._repository = RepositoryLayout(workspace.directory, workspace.project_root)
        self._scanner = CredentialScanner(workspace.directory, self._credential_paths)
        user_home = os.path.realpath(os.path.expanduser("~"))
        # These get explicit rules, so that they stay visible where a backend replaces /tmp.
        self._visible_roots = (user_home, self._scanner.root, *_list_tmp_installations())
        self._temp_directory = create_private_directory(runtime_directory, "tmp")
        self._read_only_temp_directory = create_private_directory(runtime_directory, "ro")

    async def build_policy(self, grant: SandboxGrant) -> SandboxPolicy:
        credential_files = await self._scanner.get_credential_files()
        hidden_paths = {
            credential_path: find_path_to_hide(credential_path)
            for credential_path in self._credential_paths
        }
        rules = self._build_rules(grant, filter(None, hidden_paths.values()))
        granted_paths = {*grant.read_paths, *grant.write_paths}
        files_to_hide = [
            path
            for path in credential_files
            if path not in granted_paths and _get_access(rules, path) != "hidden"
        ]
        protected_paths: set[str] = set()
        if not grant.is_read_only:
            # A missing credential path cannot be hidden, so prevent its creation instead.
            missing_paths = [
                credential_path
                for credential_path in self._credential_paths
                if not hidden_paths[credential_path]
            ]
            writable_prefixes = tuple(
                f"{path.rstrip('/')}/" for path, level in rules.items() if level == "write"
            )
            protected_paths = {
                path
                for path in (*self._repository.get_protected_paths(), *missing_paths)
                if path.startswith(writable_prefixes) and _get_access(rules, path) == "write"
            }
        return SandboxPolicy(
            rules=tuple(sorted(rules.items())),
            credential_paths=tuple(filter(None, map(find_path_to_hide, files_to_hide))),
            protected_paths=tuple(sorted(protected_paths.difference(grant.write_paths))),
            is_read_only=grant.is_read_only,
            has_network_access=grant.has_network,
            session_temp_directory=self._temp_directory,
            # Separate, so that a read-only command cannot create files that affect later ones.
            command_temp_directory=self._read_only_temp_directory
            if grant.is_read_only
            else self._temp_directory,
        )

    def close(self) -> None:
        self._scanner.close()

    def _build_rules(
        self, grant: SandboxGrant, hidden_paths: Iterable[str]
    ) -> dict[str, AccessLevel]:
        workspace_access: AccessLevel = "read" if grant.is_read_only else "write"
        rules = dict.fromkeys(
            filter(None, (self._directory, self._repository.writable_directory)), workspace_access
        )
        rules |= dict.fromkeys(hidden_paths, "hidden")
        for path in self._visible_roots:
            if _get_access(rules, path) == "read" and os.path.isdir(path):
                rules[path] = "read"
        granted_rules: dict[str, AccessLevel] = dict.fromkeys(
            (self._scratch_directory, *grant.read_paths), "read"
        )
        granted_rules |= dict.fromkeys(grant.write_paths, workspace_access)
        for path, access in sorted(granted_rules.items()):
            # In a writable directory, a separate rule would only prevent replacing the file.
            is_writable = _get_access(rules, path) == "write"
            if is_writable and (access == "read" or os.path.isfile(path)):
                continue
            if os.path.exists(path):
                rules[path] = access
        return rules | {self._runtime_directory: "hidden"}


def _list_tmp_installations() -> list[str]:
    """Return the installation prefixes under /tmp on PATH, whose programs need their `lib`."""
    directories = (
        os.path.realpath(f"{path}/..") for path in os.get_exec_path() if path.startswith("/tmp/")
    )
    return [
        path for path in directories if path.startswith("/tmp/") and os.path.isdir(f"{path}/lib")
    ]


def _get_access(rules: dict[str, AccessLevel], path: str) -> AccessLevel:
    while path not in rules and path != os.sep:
        path = os.path.dirname(path)
    return rules.get(path, "read")
