"""The recorded state of a path, and the stat signature that detects changes to the path."""

import errno
import hashlib
import os
import stat
import sys
import time
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

MIB = 2**20
MAX_FILE_BYTES = 100 * MIB
SECOND = 10**9

_LINUX_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, for which `time` has no constant.

StatSignature = tuple[int, float, int, int]  # inode, mtime, size, ctime in nanoseconds
ContentWriter = Callable[[bytes], bytes]  # Stores content and returns its digest.


class FileState(Struct, frozen=True, array_like=True, gc=False):
    """The attributes of a path that undo restores. Nothing is saved for the kind "unknown"."""

    kind: Literal["file", "link", "folder", "absent", "unknown"]
    mode: int = 0
    digest: bytes = b""  # The hash of a file's content or of a symbolic link's target.
    reason: str = ""  # Why the kind is "unknown". Stored, and compared with stored values.


ABSENT = FileState("absent")
UNREADABLE = FileState("unknown", reason="unreadable")


class SnapshotEntry(Struct, frozen=True, array_like=True, gc=False):
    state: FileState
    signature: StatSignature | None = None
    is_stable: bool = False  # True if any further change is guaranteed to alter `signature`.
    is_hard_linked: bool = False

    @property
    def shared_inode(self) -> int:
        return self.signature[0] if self.signature and self.is_hard_linked else 0


def create_unknown_state(reason: str) -> FileState:
    return FileState("unknown", reason=reason)


def compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def read_file_clock() -> int:
    """Return the time of the coarse clock for file timestamps, a lower bound for later ctimes."""
    if sys.platform == "linux":
        return time.clock_gettime_ns(_LINUX_COARSE_CLOCK)
    return time.time_ns()


def round_up_timestamp(ctime: int) -> int:
    """Return the latest time that `ctime` can represent on a one-second resolution file system."""
    return ctime if ctime % SECOND else ctime + SECOND


def get_signature(stat_result: os.stat_result) -> StatSignature:
    return stat_result.st_ino, stat_result.st_mtime, stat_result.st_size, stat_result.st_ctime_ns


def read_signature(path: str) -> StatSignature | None:
    try:
        return get_signature(os.lstat(path))
    except OSError:
        return None


def is_real_directory(path: str) -> bool:
    """Return whether `path` is a directory and none of its components is a symbolic link."""
    return os.path.isdir(path) and os.path.realpath(path) == path


def read_entry(path: str, store_content: ContentWriter = compute_digest) -> SnapshotEntry:
    """Read the entry at `path` without following symbolic links; a path below a link is absent."""
    parent, now = os.path.dirname(path), read_file_clock()
    try:
        if os.path.realpath(parent) != parent:
            return SnapshotEntry(ABSENT, is_stable=True)
        stat_result = os.lstat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return SnapshotEntry(ABSENT, is_stable=True)
        return SnapshotEntry(UNREADABLE)
    return create_entry(
        read_state(path, stat_result, store_content, MAX_FILE_BYTES), stat_result, now
    )


def create_entry(state: FileState, stat_result: os.stat_result, now: int) -> SnapshotEntry:
    """Create the entry for `state`. `now` is the file clock time before `stat_result` was read."""
    return SnapshotEntry(
        state,
        get_signature(stat_result),
        is_stable=round_up_timestamp(stat_result.st_ctime_ns) < now,
        is_hard_linked=state.kind == "file" and stat_result.st_nlink > 1,
    )


def read_state(
    path: str, stat_result: os.stat_result, store_content: ContentWriter, max_bytes: int
) -> FileState:
    mode = stat.S_IMODE(stat_result.st_mode)
    if stat.S_ISDIR(stat_result.st_mode):
        return FileState("folder", mode)
    is_link = stat.S_ISLNK(stat_result.st_mode)
    if not is_link and not stat.S_ISREG(stat_result.st_mode):
        return create_unknown_state("not a regular file")
    if stat_result.st_size > max_bytes:
        return create_unknown_state(f"over {max_bytes // MIB} MiB")
    try:
        content = (
            os.fsencode(os.readlink(path)) if is_link else _read_content(path, stat_result.st_size)
        )
    except OSError:
        return UNREADABLE
    if is_link:
        return FileState("link", digest=store_content(content))
    if len(content) > stat_result.st_size:
        return create_unknown_state("being written")
    return FileState("file", mode, store_content(content))


def _read_content(path: str, size: int) -> bytes:
    # The flags protect against a concurrent replacement by a symbolic link or a pipe.
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read(size + 1) or b""
