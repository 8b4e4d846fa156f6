"""Linux system calls that Python does not wrap, and a launcher that applies them before exec."""

import errno
import os
import struct
import sys

# Runs in a new interpreter, because forking segue is slower and unsafe with threads. It is a string
# and not a file, so that a command with write access to segue's installation cannot modify it.
_LAUNCHER = """
import _signal, ctypes, os, sys
libc = ctypes.CDLL(None, use_errno=True)
def call(function, *arguments):
    if function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)) < 0:
        sys.exit(f"{function.__name__}({arguments[0]}): {os.strerror(ctypes.get_errno())}")
class Filter(ctypes.Structure):
    _fields_ = [("length", ctypes.c_ushort), ("code", ctypes.c_char_p)]
ruleset, code, drop = int(sys.argv[1]), bytes.fromhex(sys.argv[2]), int(sys.argv[3])
call(libc.prctl, 36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: daemons stay our descendants
if ruleset >= 0 or code:
    call(libc.prctl, 38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS
if ruleset >= 0:
    call(libc.syscall, 446, ruleset, 0)  # landlock_restrict_self
    os.close(ruleset)
if code:
    call(libc.prctl, 22, 2, ctypes.byref(Filter(len(code) // 8, code)), 0, 0)  # PR_SET_SECCOMP
if drop:
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    call(libc.capget, header, sets)
    retained = sets[1] & 0b1011  # CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER
    call(libc.capset, header, (ctypes.c_uint32 * 6)(retained, retained))
for number in _signal.SIGPIPE, _signal.SIGXFSZ:  # Python ignores them, and that is inherited
    _signal.signal(number, _signal.SIG_DFL)
os.execv(sys.argv[4], sys.argv[4:])
"""

SCOPE_ABSTRACT_SOCKETS, SCOPE_SIGNALS = 1, 2
SCOPES_ABI_VERSION = 6  # The first Landlock ABI version that supports scopes.

_CREATE_RULESET, _ADD_RULE = 444, 445

# Per architecture: the audit code, the number of socket(), and the attribute-changing calls.
_SYSCALLS_BY_ARCHITECTURE = {
    "x86_64": (
        0xC000003E,
        41,
        (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280),
    ),
    "aarch64": (0xC00000B7, 198, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88)),
}
_NEWER_ATTRIBUTE_CALLS = (452, 463, 466, 469)
_IO_URING_SETUP = 425  # io_uring operations bypass seccomp filters.


def build_launcher_argv(
    *, ruleset: int = -1, seccomp: bytes = b"", should_drop_capabilities: bool = False
) -> list[str]:
    """Return the argv prefix that applies `ruleset` and `seccomp`, or [] except on Linux."""
    if sys.platform != "linux":
        return []
    python_path = os.path.realpath(sys.executable)  # Avoids a symbolic link in the project's venv.
    return [
        python_path,
        "-IS",
        "-c",
        _LAUNCHER,
        str(ruleset),
        seccomp.hex(),
        str(int(should_drop_capabilities)),
    ]


def get_landlock_version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if Landlock is unavailable."""
    try:
        return _invoke_syscall(_CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def create_ruleset(*, file_rights: int = 0, scopes: int = 0) -> int:
    return _invoke_syscall(_CREATE_RULESET, struct.pack("QQQ", file_rights, 0, scopes), 24, 0)


def add_rule(ruleset: int, path_fd: int, rights: int) -> None:
    _invoke_syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, path_fd), 0)


def build_seccomp_filter(
    families: list[int], *, should_deny_attribute_changes: bool = False
) -> bytes:
    """Return a BPF program that allows creating sockets only of the address `families`."""
    machine = os.uname().machine
    if machine not in _SYSCALLS_BY_ARCHITECTURE:
        raise OSError(f"no seccomp filter is available for architecture {machine}")
    audit_code, socket_call, attribute_calls = _SYSCALLS_BY_ARCHITECTURE[machine]
    denied_syscalls = [_IO_URING_SETUP]
    if should_deny_attribute_changes:
        denied_syscalls += [*attribute_calls, *_NEWER_ATTRIBUTE_CALLS]

    load_opcode, jeq_opcode, jge_opcode, return_opcode = 0x20, 0x15, 0x35, 0x06
    return_allow = (return_opcode, 0, 0, 0x7FFF0000)
    return_eperm, return_enetunreach = (
        (return_opcode, 0, 0, 0x50000 | error_number)
        for error_number in (errno.EPERM, errno.ENETUNREACH)
    )
    # Other ABIs (32-bit, x32) use different system call numbers, so deny all their calls.
    instructions = [(load_opcode, 0, 0, 4), (jeq_opcode, 1, 0, audit_code), return_eperm]
    instructions += [(load_opcode, 0, 0, 0), (jge_opcode, 0, 1, 0x40000000), return_eperm]
    for number in denied_syscalls:
        instructions += [(jeq_opcode, 0, 1, number), return_eperm]
    instructions += [(jeq_opcode, 1, 0, socket_call), return_allow, (load_opcode, 0, 0, 16)]
    for family in families:
        instructions += [(jeq_opcode, 0, 1, family), return_allow]
    return b"".join(
        struct.pack("HBBI", *instruction) for instruction in [*instructions, return_enetunreach]
    )


def _invoke_syscall(*arguments: int | bytes) -> int:
    import ctypes

    c_arguments = (
        ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments
    )
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*c_arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
