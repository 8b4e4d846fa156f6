"""The macOS `sandbox-exec` backend. In its profile, the last matching rule takes precedence."""

import os

from segue.sandbox.policy import SandboxBackend, SandboxError, SandboxLaunchSpec, SandboxPolicy

_PROGRAM = "/usr/bin/sandbox-exec"

_BASE_PROFILE = """(version 1)
(deny default)
(allow process-exec process-fork sysctl-read file-read* pseudo-tty ipc-posix-sem ipc-posix-shm)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-write-data file-ioctl (literal "/dev/null" "/dev/zero" "/dev/ptmx") (subpath "/dev/fd"))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))"""

_NETWORK_RULES = """(allow network-bind network-inbound (local ip))
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow system-socket)
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SystemConfiguration.configd"
  "com.apple.SystemConfiguration.DNSConfiguration" "com.apple.networkd"))"""

_RULE_TEMPLATES = {
    "hidden": "(deny file-read-data file-write* {0})",
    "read": "(allow file-read-data {0}) (deny file-write* {0})",
    "write": "(allow file-read-data file-write* {0})",
    "sockets": "(allow network-bind network-inbound network-outbound {0})",
    "protected": "(deny file-write* {0})",
}


class SeatbeltBackend(SandboxBackend):
    name = "sandbox-exec"
    shares_localhost = True
    can_protect_existing_files = False  # An ancestor of a protected path can be replaced.

    async def prepare_sandbox(self, workspace_directory: str) -> None:
        if not os.access(_PROGRAM, os.X_OK):
            raise SandboxError(f"{_PROGRAM} is missing or not executable")

    def build_launch_spec(self, policy: SandboxPolicy, pipe_directory: str) -> SandboxLaunchSpec:
        rules: list[tuple[str, str]] = [*policy.rules, (policy.session_temp_directory, "read")]
        rules += [
            (policy.command_temp_directory, "write"),
            (policy.command_temp_directory, "sockets"),
        ]
        rules += [(path, "protected") for path in policy.protected_paths]
        rules += [(path, "hidden") for path in policy.credential_paths]
        # Paths are passed as parameters, so that a file name cannot inject profile rules.
        lines = [_BASE_PROFILE, *([_NETWORK_RULES] if policy.has_network_access else [])]
        lines += [
            _RULE_TEMPLATES[rule_type].format(f'(subpath (param "P{index}"))')
            for index, (_, rule_type) in enumerate(rules)
        ]
        lines.append('(allow file-write-data (subpath (param "PIPES")))')
        parameters = [f"-DP{index}={path}" for index, (path, _) in enumerate(rules)]
        prefix = [_PROGRAM, "-p", "\n".join(lines), *parameters, f"-DPIPES={pipe_directory}", "--"]
        return SandboxLaunchSpec(prefix, policy.command_temp_directory)
