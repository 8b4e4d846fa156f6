"""Atomic file replacement, and reads that do not block on special files."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO

from segue.host.locks import wait_for_writers

_WRITER_PROBE_SECONDS = 0.05  # A writer still open after this timeout is persistent.
_WRITER_DRAIN_SECONDS = 0.25

_FILE_TYPES = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "pipe",
    stat.S_IFSOCK: "socket",
}


def get_file_type(status: os.stat_result) -> str:
    return _FILE_TYPES.get(stat.S_IFMT(status.st_mode), "device")


def open_regular_file(path: str) -> FileIO:
    """Open the resolved `path` for reading. Raises `OSError` if `path` is not a regular file."""
    _require_regular_file(path, os.lstat(path))
    # The flags protect against a replacement between the two calls.
    return FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))


def write_atomically(path: str, content: bytes, *, mode: int | None = None) -> None:
    """Write `content` to `path`, which is unchanged on failure. The parent directory must exist.

    Links to an existing file are preserved, as are its mode and, where permitted, its owner and
    extended attributes. A new file gets exactly `mode`, or the umask default if `mode` is None.
    """
    path = os.path.realpath(path)
    old_status = None
    with suppress(FileNotFoundError):
        old_status = os.stat(path)
    if old_status:
        _require_regular_file(path, old_status)
        if old_status.st_nlink > 1:
            while True:
                with open_regular_file(path) as file:
                    if _write_in_place(path, file.readall(), content):
                        return
    with _stage_sibling(path, content, old_status, mode) as sibling_path:
        os.replace(sibling_path, path)


def write_if_unchanged(
    path: str, expected: bytes | None, content: bytes, *, mode: int | None = None
) -> bool:
    """Like `write_atomically`, but return False unless the resolved `path` contains `expected`.

    `expected=None` requires that `path` does not exist. Bytes that another process appends to
    `expected` are not a conflict: they are preserved after `content`.
    """
    if expected is None:
        with _stage_sibling(path, content, None, mode) as sibling_path:
            if os.path.lexists(path):
                return False
            os.replace(sibling_path, path)
        return True
    with open_regular_file(path) as file:
        status = os.fstat(file.fileno())
        if status.st_nlink > 1:
            return _write_in_place(path, expected, content)
        with _stage_sibling(path, content, status, None) as sibling_path:
            if _has_persistent_writer(file, sibling_path):
                return _write_in_place(path, expected, content)
            current_content = _read_all(file)
            if not current_content.startswith(expected):
                return False
            content += _append_bytes(sibling_path, current_content[len(expected) :])
            if not os.path.samestat(os.lstat(path), status):
                return False
            os.replace(sibling_path, path)
        # A process that opened the file before the rename still writes to the old inode.
        wait_for_writers(file.fileno(), _WRITER_DRAIN_SECONDS)
        final_content = _read_all(file)
    if final_content.startswith(current_content):
        _append_bytes(path, final_content[len(current_content) :])
        return True
    write_if_unchanged(path, content, final_content)
    return False


def get_sibling_path(path: str, suffix: str) -> str:
    """Return a random hidden path that ends in `suffix`, in the directory of `path`."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name[:40]}.{os.urandom(4).hex()}.{suffix}")


def _read_all(file: FileIO) -> bytes:
    file.seek(0)
    return file.readall()


def _append_bytes(path: str, content: bytes) -> bytes:
    if content:
        with open(path, "ab") as file:
            file.write(content)
    return content


def _has_persistent_writer(file: FileIO, sibling_path: str) -> bool:
    # `sibling_path` has no writer, which exposes a file system that always reports one (NFS).
    with open_regular_file(sibling_path) as control_file:
        is_reliable = wait_for_writers(control_file.fileno(), 0)
    return is_reliable and not wait_for_writers(file.fileno(), _WRITER_PROBE_SECONDS)


@contextmanager
def _stage_sibling(
    path: str, content: bytes, old_status: os.stat_result | None, mode: int | None
) -> Iterator[str]:
    """Yield the path of a synced temporary file with `content`; delete the file unless renamed."""
    sibling_path = _write_sibling(
        path, content, is_private=old_status is not None or mode is not None
    )
    try:
        if old_status:
            _copy_attributes(path, old_status, sibling_path)
        elif mode is not None:
            os.chmod(sibling_path, mode)
        yield sibling_path
    finally:
        with suppress(FileNotFoundError):
            os.unlink(sibling_path)


def _require_regular_file(path: str, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, f"Is a {get_file_type(status)}, not a file", path)


def _write_sibling(path: str, content: bytes, *, is_private: bool, suffix: str = "tmp") -> str:
    sibling_path = get_sibling_path(path, suffix)
    try:
        fd = os.open(
            sibling_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if is_private else 0o666
        )
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.path.dirname(path)) from None
    try:
        _write_and_sync(fd, content)
    except BaseException:
        os.unlink(sibling_path)
        raise
    return sibling_path


def _write_and_sync(fd: int, content: bytes) -> None:
    with open(fd, "wb") as file:
        file.write(content)
        file.truncate()
        os.fsync(fd)


def _write_in_place(path: str, expected_content: bytes, content: bytes) -> bool:
    """Replace `expected_content` with `content` in the same inode; return False on a mismatch.

    This preserves hard links and open writers. The backup file remains only after a crash.
    """
    with open(path, "r+b", buffering=0) as file:
        backup_path = _write_sibling(path, expected_content, is_private=True, suffix="bak")
        current_content = _read_all(file)
        is_unchanged = current_content.startswith(expected_content) and os.path.samestat(
            os.fstat(file.fileno()), os.lstat(path)
        )
        try:
            if is_unchanged:
                _replace_prefix(path, file, len(expected_content), content)
        except BaseException:
            _write_and_sync(os.open(path, os.O_WRONLY), current_content)
            os.unlink(backup_path)
            raise
    os.unlink(backup_path)
    return is_unchanged


def _replace_prefix(path: str, file: FileIO, length: int, content: bytes) -> None:
    """Replace the first `length` bytes of `file` with `content`, preserving concurrent appends."""
    descriptor, size_delta = file.fileno(), len(content) - length
    if size_delta > 0:
        # An append reserves the extra bytes atomically; concurrent appends follow them.
        with open(path, "ab") as appender:
            appender.write(content[length:])
            appender.flush()
            content += os.pread(descriptor, appender.tell() - size_delta - length, length)
    with open(descriptor, "wb", closefd=False) as writer:
        writer.seek(0)
        writer.write(content)
        writer.flush()
        if size_delta < 0:
            end = len(content)
            while tail := os.pread(descriptor, 2**16, end - size_delta):
                end += os.pwrite(descriptor, tail, end)
            os.ftruncate(descriptor, end)
    os.fsync(descriptor)


def _copy_attributes(source_path: str, status: os.stat_result, target_path: str) -> None:
    # Two calls, because a user who cannot change the owner may still change the group.
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(target_path, owner, group)
    if hasattr(os, "listxattr"):  # Linux only
        with suppress(OSError):
            for name in os.listxattr(source_path):
                with suppress(OSError):
                    os.setxattr(target_path, name, os.getxattr(source_path, name))
    os.chmod(
        target_path, stat.S_IMODE(status.st_mode)
    )  # Last, because chown clears the set-id bits.
