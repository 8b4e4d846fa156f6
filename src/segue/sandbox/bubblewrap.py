"""The bubblewrap backend: bind mounts restrict files; namespaces isolate processes and network."""

import asyncio
import os
import re
import socket
import stat
import subprocess
from collections.abc import Hashable
from contextlib import suppress

from segue.host import linux_syscalls
from segue.host.paths import is_within
from segue.host.processes import find_program
from segue.sandbox.policy import (
    AccessLevel,
    SandboxBackend,
    SandboxError,
    SandboxLaunchSpec,
    SandboxPolicy,
)

_REPLACED_DIRECTORIES = ("/tmp", "/run")  # These contain the sockets of host services.
_PIPE_DIRECTORY = "/run/segue/pipes"
_COMMAND_TEMP_DIRECTORY = "/run/segue/tmp"
_MAX_HIDDEN_FILES = 1000  # Each needs a mount; bwrap's startup time is quadratic in mounts.
# To access files that other users own.
_ROOT_CAPABILITIES = ("CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER")


class BubblewrapBackend(SandboxBackend):
    name = "bubblewrap"
    has_pid_namespace = True

    def __init__(self) -> None:
        self._namespace_descriptors: dict[str, int] = {}
        # In a user namespace, root would lose access to the files of other users.
        self._is_root = os.geteuid() == 0

    async def prepare_sandbox(self, workspace_directory: str) -> None:
        self._bwrap_path = _require_program("bwrap", "bubblewrap", workspace_directory)
        self._nsenter_path = _require_program("nsenter", "util-linux", workspace_directory)
        await self._create_network_namespace()

    def get_reuse_key(self, policy: SandboxPolicy) -> Hashable:
        return tuple(_list_host_sockets(policy))

    def build_launch_spec(self, policy: SandboxPolicy, pipe_directory: str) -> SandboxLaunchSpec:
        if len(policy.credential_paths) > _MAX_HIDDEN_FILES:
            raise SandboxError(
                f"the project has {len(policy.credential_paths)} credential files to hide, over "
                f"the limit of {_MAX_HIDDEN_FILES}, such as "
                f"{policy.credential_paths[_MAX_HIDDEN_FILES // 2]}; move them out of the project"
            )
        options = ["--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
        options += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--chdir", os.sep]
        if self._is_root:
            options += [word for name in _ROOT_CAPABILITIES for word in ("--cap-add", name)]
        else:
            options.append("--unshare-user")
        options += _build_mount_options(policy, pipe_directory)
        prefix, descriptors = (
            _build_host_network_prefix()
            if policy.has_network_access
            else (self._build_nsenter_prefix(), ())
        )
        temp_directory = (
            _COMMAND_TEMP_DIRECTORY
            if policy.is_read_only or "/tmp" in dict(policy.rules)
            else "/tmp"
        )
        return SandboxLaunchSpec(
            [*prefix, self._bwrap_path, *options, "--"],
            temp_directory,
            _PIPE_DIRECTORY,
            descriptors,
        )

    def close(self) -> None:
        while self._namespace_descriptors:
            os.close(self._namespace_descriptors.popitem()[1])

    async def _create_network_namespace(self) -> None:
        """Create a loopback-only network namespace, kept alive by open file descriptors."""
        namespace_types = ["net"] if self._is_root else ["user", "net"]
        options = [*(f"--unshare-{kind}" for kind in namespace_types), "--ro-bind", os.sep, os.sep]
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            process = subprocess.Popen(  # noqa: ASYNC220 - does not block
                [self._bwrap_path, *options, "/bin/sh", "-c", "echo $$; read _"],
                stdin=child_socket.fileno(),
                stdout=child_socket.fileno(),
                stderr=child_socket.fileno(),
                env={},
                start_new_session=True,
            )
        with process, parent_socket:
            parent_socket.setblocking(False)
            output = (await asyncio.get_running_loop().sock_recv(parent_socket, 4096)).strip()
            if not output.isdigit():
                process.wait()
                with suppress(OSError):
                    output += b" " + parent_socket.recv(4096)
                raise SandboxError(" ".join(output.decode(errors="replace").split()))
            for kind in namespace_types:
                self._namespace_descriptors[kind] = os.open(
                    f"/proc/{int(output)}/ns/{kind}", os.O_RDONLY
                )

    def _build_nsenter_prefix(self) -> list[str]:
        fd_directory = f"/proc/{os.getpid()}/fd"
        options = [
            f"--{kind}={fd_directory}/{fd}" for kind, fd in self._namespace_descriptors.items()
        ]
        return [self._nsenter_path, "--preserve-credentials", *options]


def _require_program(program: str, package: str, workspace_directory: str) -> str:
    if path := find_program(program, excluded_directory=workspace_directory):
        return path
    raise SandboxError(f"{program} is not on PATH; install the package {package}")


def _build_host_network_prefix() -> tuple[list[str], tuple[int, ...]]:
    """Return a launcher prefix and its descriptors that block the host's abstract Unix sockets.

    Sharing the host's network would otherwise expose services such as X11 and D-Bus.
    """
    if linux_syscalls.get_landlock_version() >= linux_syscalls.SCOPES_ABI_VERSION:
        ruleset = linux_syscalls.create_ruleset(scopes=linux_syscalls.SCOPE_ABSTRACT_SOCKETS)
        return linux_syscalls.build_launcher_argv(ruleset=ruleset), (ruleset,)
    families: list[int] = [socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK]
    return linux_syscalls.build_launcher_argv(
        seccomp=linux_syscalls.build_seccomp_filter(families)
    ), ()


def _build_mount_options(policy: SandboxPolicy, pipe_directory: str) -> list[str]:
    mounts = _plan_mounts(policy)
    options = ["--bind" if mounts.pop(os.sep, None) == "write" else "--ro-bind", os.sep, os.sep]
    options += ["--dev", "/dev", "--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys"]
    options += ["--tmpfs", "/run", "--ro-bind", pipe_directory, _PIPE_DIRECTORY]
    options += ["--bind", policy.command_temp_directory, _COMMAND_TEMP_DIRECTORY]
    options += ["--bind", policy.session_temp_directory, "/tmp"]
    # These are remounted read-only last, after the mount points in them are created.
    read_only_mounts = ["/run", "/tmp"] if policy.is_read_only else ["/run"]
    for path, access in sorted(mounts.items()):
        _remove_mount_point_symlinks(path, policy.session_temp_directory)
        if access != "hidden":
            options += ["--bind-try" if access == "write" else "--ro-bind-try", path, path]
        elif os.path.isdir(path):
            options += ["--tmpfs", path]
            read_only_mounts.append(path)
        elif os.path.exists(path):
            options += ["--ro-bind", os.devnull, path]  # Opening a device on such a mount fails.
    return options + [word for path in read_only_mounts for word in ("--remount-ro", path)]


def _plan_mounts(policy: SandboxPolicy) -> dict[str, AccessLevel]:
    mounts: dict[str, AccessLevel] = dict.fromkeys(_list_required_host_paths(policy), "read")
    mounts |= {
        path: level
        for path, level in policy.rules
        if level != "hidden" or _is_visible(path, policy)
    }
    protected_paths = [path for path in policy.protected_paths if os.path.exists(path)]
    # A mount point cannot be renamed, so mounting the ancestors prevents replacing these paths.
    for path in [*protected_paths, *(path for path, access in policy.rules if access == "hidden")]:
        while path != os.sep and policy.get_access(path := os.path.dirname(path)) == "write":
            mounts[path] = "write"
    mounts |= dict.fromkeys(protected_paths, "read")
    mounts |= dict.fromkeys([*policy.credential_paths, *_list_host_sockets(policy)], "hidden")
    # The sandbox requires its private mounts at these paths.
    reserved_prefixes = ("/dev/", "/proc/", "/run/segue/")
    return {
        path: level
        for path, level in mounts.items()
        if path != "/run" and not f"{path}/".startswith(reserved_prefixes)
    }


def _is_visible(path: str, policy: SandboxPolicy) -> bool:
    """Return whether the host's `path` is visible in the sandbox unless explicitly hidden."""
    if not any(is_within(path, directory) for directory in _REPLACED_DIRECTORIES):
        return True
    return any(
        access != "hidden" and is_within(path, rule_path) for rule_path, access in policy.rules
    )


def _list_required_host_paths(policy: SandboxPolicy) -> list[str]:
    """Return the resolver configuration and `PATH` entries that need a mount under `policy`.

    These are the paths inside `_REPLACED_DIRECTORIES` that `policy` does not hide.
    """
    required_paths = [
        os.path.realpath("/etc/resolv.conf"),
        "/run/current-system",
        *os.get_exec_path(),
    ]
    return [
        path
        for path in map(os.path.normpath, required_paths)
        if path not in _REPLACED_DIRECTORIES
        and not _is_visible(path, policy)
        and policy.get_access(os.path.realpath(path)) != "hidden"
    ]


def _list_host_sockets(policy: SandboxPolicy) -> list[str]:
    """Return the paths of the host's Unix sockets that `policy` exposes without granting them.

    These must be hidden, because a read-only mount does not block `connect`.
    """
    with open("/proc/net/unix", "rb", buffering=0) as table:
        bound_paths = set(re.findall(rb"\d (/.*)", table.readall()))
    # A socket that is bind-mounted into the enclosing container is not in the table.
    configured_addresses = (os.environ.get(name, "") for name in ("SSH_AUTH_SOCK", "DOCKER_HOST"))
    paths = {
        *map(os.fsdecode, bound_paths),
        *(value.removeprefix("unix://") for value in configured_addresses if value),
    }
    access_by_path = dict(policy.rules)
    sockets = []
    for path in sorted(path for path in paths if _is_visible(path, policy)):
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(path).st_mode):
                path = os.path.realpath(path)
                if access_by_path.get(path) != "write" and policy.get_access(path) != "hidden":
                    sockets.append(path)
    return [path for path in sockets if _is_visible(path, policy)]


def _remove_mount_point_symlinks(path: str, temp_directory: str) -> None:
    """Delete symbolic links in the sandbox's /tmp that would redirect the mount at `path`."""
    if is_within(path, "/tmp"):
        for name in path.split(os.sep)[2:]:
            temp_directory = os.path.join(temp_directory, name)
            if os.path.islink(temp_directory):
                os.unlink(temp_directory)
