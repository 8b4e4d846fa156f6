"""The Landlock and seccomp backend. It has no dependencies, but supports only allow rules.

A right on a directory applies to all its descendants. A directory that contains a hidden path
therefore gets no rule, and each of its other entries gets one instead.
"""

import os
import socket
import stat
from collections.abc import Hashable, Iterator
from contextlib import suppress

from segue.host import linux_syscalls
from segue.sandbox.policy import (
    AccessLevel,
    SandboxBackend,
    SandboxError,
    SandboxLaunchSpec,
    SandboxPolicy,
)

_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_CONNECT = 1 << 16  # Connect to a pathname Unix socket.
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _CONNECT
_BASIC_RIGHTS = (1 << 15) - 1
_RIGHTS = {"read": _EXECUTE | _READ_FILE, "write": _BASIC_RIGHTS & ~_MAKE_DEVICES | _CONNECT}

_MIN_ABI_VERSION = 3  # Earlier versions cannot restrict truncation.
_CONNECT_ABI_VERSION = 9

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
_SHARED_DEVICES = ("/dev/ptmx", "/dev/pts", "/dev/shm")  # For terminals and semaphores.


class LandlockBackend(SandboxBackend):
    name = "landlock"
    can_protect_existing_files = False

    async def prepare_sandbox(self, workspace_directory: str) -> None:
        self._abi_version = linux_syscalls.get_landlock_version()
        if not self._abi_version:
            raise SandboxError("the kernel does not support Landlock, or it is disabled")
        if self._abi_version < _MIN_ABI_VERSION:
            raise SandboxError(
                f"Landlock ABI version {self._abi_version} is below the minimum of "
                f"{_MIN_ABI_VERSION}; Linux 6.2 or newer is required"
            )

    def get_reuse_key(self, policy: SandboxPolicy) -> Hashable:
        return tuple(_iter_allowed_paths(policy))

    def list_exposed_credentials(self, policy: SandboxPolicy) -> list[str]:
        return [path for path in policy.credential_paths if policy.get_access(path) == "write"]

    def build_launch_spec(self, policy: SandboxPolicy, pipe_directory: str) -> SandboxLaunchSpec:
        can_restrict_sockets = self._abi_version >= _CONNECT_ABI_VERSION
        families: list[int] = [socket.AF_UNIX] if can_restrict_sockets else []
        if policy.has_network_access:
            families += [socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK]
        seccomp = linux_syscalls.build_seccomp_filter(
            families, should_deny_attribute_changes=policy.is_read_only
        )

        handled_rights = _BASIC_RIGHTS | (_CONNECT if can_restrict_sockets else 0)
        scopes = linux_syscalls.SCOPE_ABSTRACT_SOCKETS | linux_syscalls.SCOPE_SIGNALS
        supports_scopes = self._abi_version >= linux_syscalls.SCOPES_ABI_VERSION
        ruleset = linux_syscalls.create_ruleset(
            file_rights=handled_rights, scopes=scopes if supports_scopes else 0
        )
        _allow_path(ruleset, os.sep, _LIST)
        _allow_path(ruleset, pipe_directory, _WRITE_FILE | _TRUNCATE)
        for path, access, _ in _iter_allowed_paths(policy):
            _allow_path(ruleset, path, _RIGHTS[access] & handled_rights)
        prefix = linux_syscalls.build_launcher_argv(
            ruleset=ruleset, seccomp=seccomp, should_drop_capabilities=True
        )
        return SandboxLaunchSpec(prefix, policy.command_temp_directory, descriptors=(ruleset,))


def _iter_allowed_paths(policy: SandboxPolicy) -> Iterator[tuple[str, AccessLevel, int]]:
    """Yield each path that `policy` allows, its access level, and the inode the rule binds to."""
    rules: dict[str, AccessLevel] = {os.sep: "read", "/dev": "hidden", **dict(policy.rules)}
    rules |= dict.fromkeys(_DEVICES + (() if policy.is_read_only else _SHARED_DEVICES), "write")
    rules |= {policy.session_temp_directory: "read", policy.command_temp_directory: "write"}
    # Hiding a file makes its directory immutable, which is unacceptable in a writable workspace.
    rules |= {
        path: "hidden" for path in policy.credential_paths if policy.get_access(path) == "read"
    }

    split_directories = set()
    for path in (path for path, access in rules.items() if access == "hidden"):
        while path != os.sep:
            path = os.path.dirname(path)
            split_directories.add(path)

    pending_rules = [(path, access) for path, access in rules.items() if access != "hidden"]
    for path, access in pending_rules:
        with suppress(OSError):
            if path not in split_directories:
                yield path, access, os.lstat(path).st_ino
                continue
            with os.scandir(path) as entries:
                for entry in entries:
                    if entry.path in rules or entry.is_symlink():
                        continue
                    if entry.path in split_directories:
                        pending_rules.append((entry.path, access))
                    else:
                        yield entry.path, access, entry.inode()


def _allow_path(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):  # A missing or inaccessible path stays denied.
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            is_directory = stat.S_ISDIR(os.fstat(descriptor).st_mode)
            linux_syscalls.add_rule(
                ruleset, descriptor, rights if is_directory else rights & _FILE_RIGHTS
            )
        finally:
            os.close(descriptor)
