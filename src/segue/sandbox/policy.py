"""The backend-independent access policy of a command, and the base class of sandbox backends."""

from collections.abc import Hashable
from typing import ClassVar, Literal

from msgspec import Struct

from segue.core.errors import ToolError
from segue.host.linux_syscalls import build_launcher_argv
from segue.host.paths import is_within

AccessLevel = Literal["hidden", "read", "write"]


class SandboxError(ToolError):
    """A sandbox failed to start or failed its self-test."""


class SandboxPolicy(Struct, frozen=True, kw_only=True):
    """The access rules of one command. A path that no rule matches is readable.

    All paths are resolved, and existed when the policy was built.
    """

    rules: tuple[tuple[str, AccessLevel], ...]  # Sorted, so that deeper rules take precedence.
    credential_paths: tuple[str, ...] = ()  # Files to hide, detected by name.
    protected_paths: tuple[str, ...] = ()  # Read-only regardless of `rules`; they need not exist.
    is_read_only: bool = False
    has_network_access: bool = False
    session_temp_directory: str = ""
    command_temp_directory: str = ""  # The command's TMPDIR, which is separate if it is read-only.

    def get_access(self, path: str) -> AccessLevel:
        """Return the access level that `rules` assign to `path`."""
        for rule_path, access in reversed(self.rules):
            if is_within(path, rule_path):
                return access
        return "read"


UNCONFINED_POLICY = SandboxPolicy(rules=(("/", "write"),), has_network_access=True)


class SandboxLaunchSpec(Struct, frozen=True):
    """The parameters for starting a sandboxed program, whose arguments follow `prefix`."""

    prefix: list[str]
    temp_directory: str | None = None  # The program's TMPDIR.
    pipe_directory: str | None = None  # The pipe directory's path in the sandbox, if different.
    descriptors: tuple[int, ...] = ()  # Inherited by the new process.


class SandboxBackend:
    """A sandbox mechanism, instantiated once per session. The base class applies no restriction."""

    name: ClassVar[str] = "none"
    # True if the program is PID 1 of a namespace, so that its exit kills all its descendants.
    has_pid_namespace: ClassVar[bool] = False
    shares_localhost: ClassVar[bool] = False  # The host's servers are reachable without a grant.
    can_protect_existing_files: ClassVar[bool] = (
        True  # Existing protected files cannot be modified.
    )

    async def prepare_sandbox(self, workspace_directory: str) -> None:
        """Initialize the backend for `workspace_directory`. Raises `SandboxError` on failure."""

    def get_reuse_key(self, policy: SandboxPolicy) -> Hashable:
        """Return a key for the host state that `policy` depends on; a change prevents reuse."""
        return None

    def list_exposed_credentials(self, policy: SandboxPolicy) -> list[str]:
        """Return the credential files in `policy` that this backend cannot hide."""
        return []

    def build_launch_spec(self, policy: SandboxPolicy, pipe_directory: str) -> SandboxLaunchSpec:
        return SandboxLaunchSpec(build_launcher_argv())

    def close(self) -> None:
        pass
