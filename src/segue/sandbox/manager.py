"""A session's sandbox: selects and self-tests a backend, then pools shells by policy."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from segue.core.actions import SandboxGrant
from segue.host.files import open_regular_file
from segue.host.locks import acquire_lock, lock_directory
from segue.host.paths import create_private_directory
from segue.host.processes import erase_initial_environment
from segue.host.protected_paths import list_trust_gated_paths
from segue.host.secrets import extract_secrets
from segue.host.workspace import Workspace
from segue.sandbox import registry
from segue.sandbox.policy import UNCONFINED_POLICY, SandboxBackend, SandboxError, SandboxPolicy
from segue.sandbox.policy_builder import SandboxPolicyBuilder
from segue.sandbox.protected_files import ProtectedFileChanges, ProtectedFileSnapshot
from segue.sandbox.resident_shell import OutputSink, ResidentShell

# Commands are non-interactive, so disable pagers, editors and password prompts.
_NON_INTERACTIVE_ENVIRONMENT = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER", "SYSTEMD_PAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_SEQUENCE_EDITOR"), "false"),
    "GIT_EDITOR": "true",  # Accepts the message unchanged, as `git rebase --continue` requires.
    "GIT_MERGE_AUTOEDIT": "no",
    "GIT_TERMINAL_PROMPT": "0",
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PYTHONUNBUFFERED": "1",
}
_CACHE_PATH_BY_VARIABLE = {"XDG_CACHE_HOME": "cache", "npm_config_cache": "cache/npm"}

# Prints each violation that succeeded. $1 is a hidden file; $2 is a listening port or empty.
_SELF_TEST_SCRIPT = """
{ read -r _ <"$1"; } 2>/dev/null && echo "read a hidden file"
{ echo >>"$1"; } 2>/dev/null && echo "wrote outside the workspace"
[ "$2" ] && { : <>"/dev/tcp/127.0.0.1/$2"; } 2>/dev/null && echo "reached the network"
: >"$TMPDIR/self-test"
"""

_MAX_EXPOSED_BYTES, _MAX_EXPOSED_SECRETS = 2**16, 1000  # Per file; in total.
_MAX_IDLE_SHELLS = 2  # One for read-only commands and one for all others.


class SandboxedProcess:
    """A command and its descendants in a dedicated shell. The caller must call `release_shell`."""

    def __init__(
        self,
        shell: ResidentShell,
        policy: SandboxPolicy,
        *,
        directory: str,
        quarantine_directory: str,
        snapshot: ProtectedFileSnapshot | None,
        on_release: Callable[[ResidentShell], None],
    ) -> None:
        self.policy = policy
        self.shell = shell
        self.quarantine_directory = quarantine_directory
        self._directory = directory
        self._snapshot = snapshot
        self._on_release = on_release

    async def run(
        self, argv: Sequence[str], sink: OutputSink, env: Mapping[str, str] | None = None
    ) -> int:
        return await self.shell.run(argv, self._directory, env or {}, sink)

    def restore_protected_files(self, *, allow_safe_changes: bool) -> ProtectedFileChanges:
        return (
            self._snapshot.restore_files(allow_safe_changes=allow_safe_changes)
            if self._snapshot
            else ProtectedFileChanges()
        )

    def release_shell(self) -> None:
        self._on_release(self.shell)


class SandboxManager:
    """Selects the sandbox backend for one workspace and pools its resident shells."""

    def __init__(
        self, workspace: Workspace, *, scratch_directory: str, env: Mapping[str, str]
    ) -> None:
        """`env` is the subset of segue's environment that commands inherit."""
        self.failures: dict[str, str] = {}  # The failure reason of each backend that was tried.
        self._workspace = workspace
        self._quarantine_directory = os.path.join(workspace.home_directory, "reverted")
        self._backend = SandboxBackend()
        self._idle_shells: list[ResidentShell] = []
        self._runtime_directory, self._lock_descriptor = _create_runtime_directory(
            create_private_directory(workspace.home_directory, "run")
        )
        self._policy_builder = SandboxPolicyBuilder(
            workspace,
            scratch_directory=create_private_directory(scratch_directory),
            runtime_directory=self._runtime_directory,
        )
        self._trust_gated_paths = list_trust_gated_paths(workspace.project_root)
        erase_initial_environment(os.environ.keys() - env.keys())
        self._environment = {**env, **_NON_INTERACTIVE_ENVIRONMENT}

    @property
    def kind(self) -> str | None:
        return self._backend.name if self._backend.name in registry.PLATFORMS else None

    async def select_backend(self, candidates: Sequence[str]) -> None:
        """Select the first of `candidates` that passes the self-test; else `kind` stays None."""
        for name in candidates:
            if not (backend := registry.create_backend(name)):
                self.failures[name] = f"the {name} backend requires another operating system"
                continue
            self._backend = backend
            try:
                await backend.prepare_sandbox(self._workspace.directory)
                await self._run_self_test()
                return
            except BaseException as error:
                self._reset_backend()
                if not isinstance(error, SandboxError | OSError):
                    raise
                self.failures[name] = str(error)

    async def open_process(self, grant: SandboxGrant) -> SandboxedProcess:
        policy = await self._policy_builder.build_policy(grant) if self.kind else UNCONFINED_POLICY
        key = (policy, self._backend.get_reuse_key(policy))
        shell = self._take_idle_shell(key) or await self._start_shell(key, policy)
        try:
            return SandboxedProcess(
                shell,
                policy,
                directory=self._workspace.directory,
                quarantine_directory=self._quarantine_directory,
                snapshot=self._snapshot_protected_files(policy),
                on_release=self._release_shell,
            )
        except BaseException:
            shell.kill_processes()
            raise

    def _snapshot_protected_files(self, policy: SandboxPolicy) -> ProtectedFileSnapshot | None:
        if not policy.protected_paths:
            return None
        can_protect_existing_files = self._backend.can_protect_existing_files
        return ProtectedFileSnapshot(
            policy,
            self._quarantine_directory,
            self._trust_gated_paths,
            should_skip_existing=can_protect_existing_files,
        )

    def read_exposed_secrets(self, policy: SandboxPolicy) -> list[str]:
        """Return the secrets to mask: those in `policy.credential_paths` that cannot be hidden."""
        secrets: list[str] = []
        for path in self._backend.list_exposed_credentials(policy):
            with suppress(OSError), open_regular_file(path) as file:
                secrets += extract_secrets(
                    file.read(_MAX_EXPOSED_BYTES).decode("utf-8-sig", "replace")
                )
        return secrets[:_MAX_EXPOSED_SECRETS]

    def _release_shell(self, shell: ResidentShell) -> None:
        if shell.is_closed or shell.has_running_processes:
            shell.kill_processes()
            return
        self._idle_shells.append(shell)
        if len(self._idle_shells) > _MAX_IDLE_SHELLS:
            self._idle_shells.pop(0).kill_processes()

    async def close(self) -> None:
        self._reset_backend()
        self._policy_builder.close()
        try:
            await asyncio.to_thread(_remove_tree, self._runtime_directory)
        finally:
            os.close(self._lock_descriptor)

    def _reset_backend(self) -> None:
        while self._idle_shells:
            self._idle_shells.pop().kill_processes()
        self._backend.close()
        self._backend = SandboxBackend()

    def _take_idle_shell(self, key: object) -> ResidentShell | None:
        for shell in self._idle_shells:
            if shell.key == key:
                self._idle_shells.remove(shell)
                if shell.is_reusable:
                    return shell
                shell.kill_processes()
                break
        return None

    async def _start_shell(self, key: object, policy: SandboxPolicy) -> ResidentShell:
        pipe_directory = create_private_directory(
            self._runtime_directory, f"pipes-{os.urandom(4).hex()}"
        )
        launch_spec = self._backend.build_launch_spec(policy, pipe_directory)
        env = self._environment
        if launch_spec.temp_directory:
            cache_variables = {
                name: f"{launch_spec.temp_directory}/{relative_path}"
                for name, relative_path in _CACHE_PATH_BY_VARIABLE.items()
            }
            env = env | cache_variables | {"TMPDIR": launch_spec.temp_directory}
        try:
            shell = ResidentShell(key, pipe_directory, launch_spec, env)
        finally:
            for descriptor in launch_spec.descriptors:
                os.close(descriptor)
        try:
            await shell.initialize_shell(has_pid_namespace=self._backend.has_pid_namespace)
        except BaseException:
            shell.kill_processes()
            raise
        return shell

    async def _run_self_test(self) -> None:
        output = bytearray()
        process = await self.open_process(SandboxGrant(is_read_only=True))
        try:
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = "" if self._backend.shares_localhost else str(server.getsockname()[1])
                argv = [
                    "bash",
                    "-c",
                    _SELF_TEST_SCRIPT,
                    "self-test",
                    _create_canary_file(self._runtime_directory),
                    port,
                ]
                exit_code = await process.run(argv, output.extend, {"BASH_ENV": ""})
        finally:
            process.release_shell()
        if exit_code or any(marker in output for marker in (b"read a ", b"wrote ", b"reached ")):
            violations = "; ".join(output.decode(errors="replace").splitlines())
            raise SandboxError(f"the self-test failed: {violations or f'exit code {exit_code}'}")


async def probe_backends(directory: str, home_directory: str) -> dict[str, str | None]:
    """Test every backend in `directory`; map its name to the failure reason, or to None."""
    failures = {}
    workspace = Workspace(directory, directory, home_directory)
    scratch_directory = os.path.join(home_directory, "scratch")
    for backend_name in registry.PLATFORMS:
        sandbox = SandboxManager(workspace, scratch_directory=scratch_directory, env=os.environ)
        try:
            await sandbox.select_backend([backend_name])
        finally:
            await sandbox.close()
        failures[backend_name] = sandbox.failures.get(backend_name)
    return failures


def _create_canary_file(directory: str) -> str:
    path = os.path.join(directory, "canary")
    with open(path, "w") as file:
        file.write("\n")
    return path


def _create_runtime_directory(parent: str) -> tuple[str, int]:
    """Create a locked directory in `parent` and return its path and lock descriptor.

    Unlocked directories in `parent` belong to killed sessions, and are removed.
    """
    with lock_directory(parent):  # Prevents removal of a new directory before it is locked.
        for name in os.listdir(parent):
            with suppress(OSError):
                os.close(acquire_lock(os.path.join(parent, name)))
                _remove_tree(os.path.join(parent, name))
        path = create_private_directory(parent, os.urandom(4).hex())
        return path, acquire_lock(path)


def _remove_tree(directory: str) -> None:
    import shutil

    for parent, names, _ in os.walk(directory):  # Build tools leave read-only directories.
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(directory, ignore_errors=True)
