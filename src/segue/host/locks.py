"""Inter-process file locks. The kernel releases them when the holder exits or is killed."""

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Iterable, Iterator


@contextlib.contextmanager
def lock_directory(directory: str) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, blocking until the lock is available."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def acquire_lock(path: str, flags: int = os.O_RDONLY) -> int:
    """Open `path` with `flags` and lock it exclusively until the returned descriptor is closed.

    Raises `BlockingIOError` if `path` is already locked. A file that `flags` create has mode 0o600.
    """
    descriptor = os.open(path, flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_locked(path: str) -> bool:
    """Return whether the file at `path` exists and is locked exclusively."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def try_lock_all(paths: Iterable[str]) -> contextlib.ExitStack:
    """Lock all existing `paths`, or none of them, until the returned stack is closed.

    Raises `BlockingIOError`, with the path as `filename`, if one is already locked.
    """
    with contextlib.ExitStack() as stack:
        inodes = set()
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            if (inode := (status.st_dev, status.st_ino)) in inodes:
                continue
            inodes.add(inode)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise BlockingIOError(error.errno, error.strerror, path) from None
            except OSError:  # The file system has no locks; callers still verify before writing.
                continue
        return stack.pop_all()


def wait_for_writers(descriptor: int, timeout_seconds: float) -> bool:
    """Return False if the file of `descriptor` still has a writer after `timeout_seconds`.

    `descriptor` must be read-only. Only Linux reports writers, and only to the file's owner.
    """
    if sys.platform == "linux":
        import signal

        deadline = time.monotonic() + timeout_seconds
        while True:
            try:
                # A broken lease sends SIGIO by default, which is fatal; SIGURG is ignored.
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
            except OSError:
                break
    return True


class LockFile:
    """A lock file that exists only while held. Raises `BlockingIOError` if `path` is locked."""

    def __init__(self, path: str) -> None:
        self._path = path
        while True:
            self._descriptor = acquire_lock(path, os.O_CREAT | os.O_RDWR)
            if os.fstat(self._descriptor).st_nlink:
                return
            # The previous holder unlinked `path` after this process opened the file; retry.
            os.close(self._descriptor)

    def release_lock(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._path)
        os.close(self._descriptor)
