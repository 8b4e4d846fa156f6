"""Scratch files that store truncated tool output in full, so the model can read it in ranges."""

import hashlib
import os
import time
from contextlib import suppress

from segue.host.paths import create_private_directory

MAX_FILE_BYTES = 16 * 2**20
MAX_TOTAL_BYTES = 256 * 2**20  # Across all sessions.
MAX_AGE_SECONDS = 7 * 24 * 3600


def save_output(scratch_directory: str, content: bytes, *, stem: str, suffix: str = "txt") -> str:
    """Write up to `MAX_FILE_BYTES` of `content` to a scratch file and return its path."""
    content = content[:MAX_FILE_BYTES]
    evict_files(scratch_directory, len(content))
    name = f"{stem}-{hashlib.sha256(content).hexdigest()[:10]}.{suffix}"
    path = os.path.join(create_private_directory(scratch_directory), name)
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(os.open(path, flags, 0o600), "wb") as file:
        file.write(content)
    return path


def evict_files(scratch_directory: str, required_bytes: int) -> None:
    """Delete files older than `MAX_AGE_SECONDS`, and free `required_bytes`, oldest file first.

    The total size, including `required_bytes`, is limited to `MAX_TOTAL_BYTES`.
    """
    expiry_time = time.time() - MAX_AGE_SECONDS
    files = []
    for directory, _, names in os.walk(os.path.dirname(scratch_directory)):
        with suppress(OSError):  # Another session may be evicting concurrently.
            if (
                not names
                and directory != scratch_directory
                and os.stat(directory).st_mtime < expiry_time
            ):
                os.rmdir(directory)
            for path in (os.path.join(directory, name) for name in names):
                file_stat = os.lstat(path)
                files.append((file_stat.st_mtime, file_stat.st_size, path))
    for modified_time, size, path in sorted(files, reverse=True):
        required_bytes += size
        if required_bytes > MAX_TOTAL_BYTES or modified_time < expiry_time:
            with suppress(OSError):
                os.unlink(path)
