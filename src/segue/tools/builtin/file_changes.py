"""Types for planned file changes."""

import os

from msgspec import Struct

from segue.host.files import open_regular_file
from segue.tools.file_versions import compute_version

MAX_FILE_BYTES = 8 * 2**20


class FileSnapshot(Struct, frozen=True):
    version: str
    content: bytes  # truncated to MAX_FILE_BYTES + 1; for a symbolic link, its target
    is_link: bool = False


class FileChange(Struct, frozen=True, kw_only=True):
    path: str
    before: FileSnapshot | None  # None: the file does not exist
    after: bytes | None  # None: the file is deleted
    diff: str
    report: str
    encoding: str = "utf-8"
    mode: int | None = None  # for a new file
    moved_content: bytes = b""  # for the destination of a move, the source's content
    is_partial: bool = False  # the change preserves the remaining content, so it can be replanned
    is_content_known: bool = False  # nothing in `after` has changed since the model read the file


def read_snapshot(path: str) -> FileSnapshot | None:
    if os.path.islink(path):
        return FileSnapshot("", os.fsencode(os.readlink(path)), is_link=True)
    try:
        with open_regular_file(path) as file:
            stat_result = os.fstat(file.fileno())
            content = os.pread(file.fileno(), min(stat_result.st_size, MAX_FILE_BYTES + 1), 0)
    except FileNotFoundError:
        return None
    return FileSnapshot(compute_version(stat_result, content), content)
