"""Program lookup, secret-free environments, and process tree inspection and signalling."""

import os
import signal
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase

from segue.host.paths import is_within
from segue.host.secrets import get_secret_values, is_secret_name, mask_values


def find_program(name: str, *, excluded_directory: str) -> str | None:
    """Search PATH for `name`, except in `excluded_directory`, which commands can write to."""
    for directory in os.get_exec_path():
        path = os.path.join(directory, name)
        if not (os.path.isabs(path) and os.access(path, os.X_OK) and os.path.isfile(path)):
            continue
        real_paths = (os.path.realpath(directory), os.path.realpath(path))
        if directory in os.defpath.split(os.pathsep) or not any(
            is_within(path, excluded_directory) for path in real_paths
        ):
            return path
    return None


def build_environment_without(
    environment: Mapping[str, str], variables: Collection[str]
) -> dict[str, str]:
    """Return `environment` without `variables` and any variable that contains their values."""
    values = [environment.get(name, "").strip() for name in variables]
    return {
        name: value
        for name, value in environment.items()
        if name not in variables and mask_values(value, values) == value
    }


def build_python_environment() -> dict[str, str]:
    """Return the minimal environment in which a Python subprocess can import segue."""
    return {name: os.environ[name] for name in ("HOME", "PYTHONPATH") if name in os.environ}


def build_command_environment(
    environment: Mapping[str, str], key_variables: Collection[str], passthrough: Collection[str]
) -> dict[str, str]:
    """Return `environment` without secrets, except for the variables in `passthrough`.

    A glob in `passthrough` never matches one of `key_variables`; only its exact name does.
    """
    keyless_environment = build_environment_without(environment, key_variables)
    secrets = get_secret_values(())

    def should_include(name: str, value: str) -> bool:
        is_non_secret = not is_secret_name(name) and mask_values(value, secrets) == value
        return name in keyless_environment and (
            is_non_secret or any(fnmatchcase(name, glob) for glob in passthrough)
        )

    return {
        name: value
        for name, value in environment.items()
        if name in passthrough or should_include(name, value)
    }


def erase_initial_environment(variables: Collection[str]) -> None:
    """Zero `variables` in the initial environment block, which /proc/PID/environ exposes."""
    if not variables:
        return
    with suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        start, end = map(int, _read_process_stat(os.getpid())[47:49])
        for entry in os.pread(memory.fileno(), end - start, start).split(b"\0"):
            name = os.fsdecode(entry.partition(b"=")[0])
            if name in variables:
                os.putenv(name, os.environ[name])  # Makes libc copy the value out of the block.
                os.pwrite(memory.fileno(), bytes(len(entry)), start)
            start += len(entry) + 1


def list_children(pid: int) -> list[int]:
    """Return the ids of the running children of `pid`, or an empty list without /proc."""
    pids: list[int] = []
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{task}/children", "rb", buffering=0) as file:
                pids += map(int, file.readall().split())
    return [child for child in pids if _is_alive(child)]


def list_descendants(pid: int) -> list[int]:
    pids = list_children(pid)
    for child in pids:  # The list is extended during iteration.
        pids += list_children(child)
    return pids


def send_signal(pids: Collection[int], signal_number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal_number)


def _is_alive(pid: int) -> bool:
    try:
        fields = _read_process_stat(pid)
    except OSError:
        return False
    # A zombie main thread can have running threads.
    return fields[0] != b"Z" or int(fields[17]) > 1


def _read_process_stat(pid: int) -> list[bytes]:
    """Return the fields of /proc/`pid`/stat that follow the command name."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.readall().rpartition(b")")[2].split()
