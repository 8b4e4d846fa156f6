"""The lock that a session holds while it changes files. Its mtime records the holder's exit."""

import os
import subprocess
import sys
import time

from segue.core.errors import SegueError
from segue.host.locks import acquire_lock, is_locked
from segue.host.paths import create_private_directory
from segue.host.processes import build_python_environment

_LOCK_TIMEOUT_SECONDS = 3

# `read` returns when segue exits and its end of the pipe closes.
_WATCHDOG_SCRIPT = 'read -r _; echo; exec "$@"'
_RECOVERY_CODE = (
    "import sys; from segue.checkpoints import recorder; recorder.recover_session(*sys.argv[1:])"
)


def _get_lock_path(home_directory: str, session_key: str) -> str:
    return os.path.join(home_directory, "state", session_key, "undo.lock")


def has_lock_file(home_directory: str, session_key: str) -> bool:
    return os.path.exists(_get_lock_path(home_directory, session_key))


def is_lock_held(home_directory: str, session_key: str) -> bool:
    return is_locked(_get_lock_path(home_directory, session_key))


def get_holder_exit_time(home_directory: str, session_key: str) -> int:
    """Return the time, in nanoseconds, at which the last lock holder of `session_key` was killed.

    If no watchdog recorded the exit, the result is an earlier time.
    """
    return os.stat(_get_lock_path(home_directory, session_key)).st_mtime_ns


class SessionLock:
    """An exclusive lock on the checkpoints of one session, held until `close`."""

    def __init__(self, home_directory: str, session_key: str) -> None:
        self._recovery_argv = [
            sys.executable,
            "-P",
            "-c",
            _RECOVERY_CODE,
            home_directory,
            session_key,
        ]
        self._watchdog: subprocess.Popen[bytes] | None = None
        path = _get_lock_path(home_directory, session_key)
        create_private_directory(os.path.dirname(path))
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            try:
                self._descriptor = acquire_lock(path, os.O_WRONLY | os.O_CREAT)
                return
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise SegueError(
                        f"Session {session_key} is changing files: its lock was still held after "
                        f"{_LOCK_TIMEOUT_SECONDS} seconds. Retry when its turn has ended."
                    ) from None
            time.sleep(0.01)

    def start_watchdog(self) -> None:
        """Start a process that finishes the open turn's checkpoint if segue is killed.

        Deferred to the next undo, recovery could not distinguish the agent's deletions from later
        ones by the user. The watchdog inherits the lock and writes to the lock file, which sets
        its mtime to the exit time.
        """
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "segue-undo", *self._recovery_argv],
            stdin=subprocess.PIPE,
            stdout=self._descriptor,
            stderr=subprocess.DEVNULL,
            cwd=os.sep,
            env=build_python_environment(),
            start_new_session=True,
        )

    def close(self) -> None:
        if self._watchdog:
            with self._watchdog:
                self._watchdog.kill()
        os.close(self._descriptor)
