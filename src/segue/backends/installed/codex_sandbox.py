"""The access rules of the Codex sandbox, and the cleanup of the files that it leaves."""

import os
import sys
from contextlib import suppress

from segue.backends.installed.actions import resolve_paths
from segue.backends.installed.driver import LaunchConfig
from segue.config.settings import DefaultsConfig
from segue.host.paths import get_segue_home, is_within
from segue.host.protected_paths import list_protected_paths
from segue.sandbox.policy import SandboxPolicy
from segue.sandbox.protected_files import ProtectedFileSnapshot

# Codex requests approval for a patch unless its path literally matches a writable root, but its
# sandbox resolves symlinks. With this prefix, commands can write while patches reach the gate.
ROOT_ALIAS = "/proc/self/root" if sys.platform == "linux" else ""
# Codex protects these in each writable root, with an empty placeholder during a command.
_CODEX_PROTECTED_NAMES = (".git", ".agents", ".codex", ".aws")


class CodexSandbox:
    def __init__(
        self,
        launch_config: LaunchConfig,
        defaults: DefaultsConfig,
        program: str,
        *,
        is_writable: bool,
    ) -> None:
        directory = launch_config.directory
        # Codex starts commands through a helper binary, which npm installs in another package.
        program_path = os.path.realpath(program)
        install_prefix, modules_segment, _ = program_path.rpartition("/node_modules/")
        install_directory = (
            install_prefix + modules_segment.rstrip("/")
            if modules_segment
            else os.path.dirname(program_path)
        )
        roots = (directory, *resolve_paths(directory, defaults.allow_write_paths))
        writable_roots = roots if is_writable else ()
        protected_paths = (
            [p for p in list_protected_paths(directory) if is_within(p, directory)]
            if is_writable
            else []
        )
        # For a missing path, Codex would create a file, or fail to and run no command.
        existing_paths = list(filter(os.path.exists, protected_paths))
        readable_paths = (
            ":minimal",
            install_directory,
            *resolve_paths(directory, defaults.allow_read_paths),
            *roots,
        )

        self.access_rules = {path: "read" for path in readable_paths if path not in writable_roots}
        self.access_rules |= {ROOT_ALIAS + root: "write" for root in writable_roots}
        # A rule matches only its literal path, so it is repeated for the alias.
        for prefix in ("", ROOT_ALIAS) if is_writable else ("",):
            self.access_rules |= {prefix + path: "read" for path in existing_paths}
        # With ROOT_ALIAS, Codex rejects a hidden path and then starts no command.
        self.access_rules |= dict.fromkeys(launch_config.hidden_paths, "none")
        self.backup_directory = os.path.join(get_segue_home(), "reverted")
        missing_paths = tuple(path for path in protected_paths if path not in existing_paths)
        self._policy = SandboxPolicy(rules=((directory, "write"),), protected_paths=missing_paths)
        self._snapshot: ProtectedFileSnapshot | None = None
        codex_protected_paths = (
            os.path.join(root, name) for root in writable_roots for name in _CODEX_PROTECTED_NAMES
        )
        self._placeholder_paths = [
            path for path in codex_protected_paths if not os.path.lexists(path)
        ]

    def snapshot_protected_files(self) -> None:
        """Record the state of the protected paths that the sandbox has no rule for."""
        self._snapshot = ProtectedFileSnapshot(
            self._policy, self.backup_directory, [], should_skip_existing=False
        )

    def restore_protected_files(self) -> list[str]:
        """Restore the protected paths, discard the snapshot and return the restored paths."""
        snapshot, self._snapshot = self._snapshot, None
        return snapshot.restore_files(allow_safe_changes=False).reverted_paths if snapshot else []

    def remove_placeholders(self) -> None:
        """Remove the placeholder directories that an interrupted command leaves behind."""
        placeholder_paths, self._placeholder_paths = self._placeholder_paths, []
        for path in placeholder_paths:
            with suppress(OSError):  # rmdir removes only an empty directory
                os.rmdir(path)
