"""Tracking of the file versions that the model has read, to detect stale writes."""

import codecs
import hashlib
import os
from contextlib import suppress
from typing import NamedTuple

from segue.host.files import open_regular_file
from segue.host.paths import create_private_directory

# Files up to this size are versioned by content alone, so `touch` is not a change. Hashing
# larger files would make each partial read as expensive as a full one.
HASHED_BYTES = 64 * 1024


def compute_version(stat_result: os.stat_result, head: bytes) -> str:
    """Return a file's version from `stat_result` and `head`, its first `HASHED_BYTES` or more."""
    digest = hashlib.sha256(head[:HASHED_BYTES]).hexdigest()[:24]
    if stat_result.st_size <= HASHED_BYTES:
        return digest
    return f"{digest}-{stat_result.st_size}-{stat_result.st_mtime_ns}"


class _FileVersionRecord(NamedTuple):
    version: str
    encoding: str
    unread_offset: int | None  # The first byte that the model has not read, if any.


class FileVersionTracker:
    """Maps each path to the version that the model last read or wrote.

    The map persists as a journal of NUL-separated `version[:encoding[:partial[:offset]]] path`
    records. `partial` is non-zero if the file is unread from byte `offset`, which defaults to 0.
    """

    def __init__(self, state_directory: str) -> None:
        self._journal_path = os.path.join(state_directory, "seen")
        self._records: dict[str, _FileVersionRecord] = {}
        with suppress(OSError), open(self._journal_path, "rb") as file:
            for record in os.fsdecode(file.read()).split("\0"):
                fields, _, path = record.partition(" ")
                recorded_version, encoding, partial_flag, offset, *_ = (
                    *fields.split(":"),
                    "",
                    "",
                    "",
                )
                unread_offset = int(offset) if offset.isdecimal() else 0
                self._records[path] = _FileVersionRecord(
                    recorded_version,
                    encoding or "utf-8",
                    None if partial_flag in ("", "0") else unread_offset,
                )

    def __contains__(self, path: str) -> bool:
        return path in self._records

    def is_stale(self, path: str, current_version: str) -> bool:
        return path in self._records and self._records[path].version != current_version

    def get_encoding(self, path: str, current_version: str) -> str:
        """Return the encoding recorded for `path` at `current_version`, or UTF-8."""
        record = self._records.get(path)
        return record.encoding if record and record.version == current_version else "utf-8"

    def get_unread_offset(self, path: str, current_version: str) -> int | None:
        """Return the first unread byte of `path` at `current_version`, or None if there is none."""
        record = self._records.get(path)
        return record.unread_offset if record and record.version == current_version else 0

    def record_read(
        self,
        path: str,
        current_version: str,
        encoding: str,
        start_offset: int,
        end_offset: int | None,
    ) -> None:
        """Record a read of `path` from `start_offset` to `end_offset` (None for end of file).

        The read prefix grows only if no unread byte precedes `start_offset`.
        """
        offset = self.get_unread_offset(path, current_version)
        if offset is not None and start_offset <= offset:
            offset = None if end_offset is None else max(offset, end_offset)
        self.record_version(path, current_version, encoding, offset)

    def record_version(
        self,
        path: str,
        current_version: str,
        encoding: str = "utf-8",
        unread_offset: int | None = None,
    ) -> None:
        # A byte-order mark is detected from the content, so "-sig" carries no information.
        encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        if self._records.get(path) == (
            record := _FileVersionRecord(current_version, encoding, unread_offset)
        ):
            return
        self._records[path] = record
        read_state = "0" if unread_offset is None else f"1:{unread_offset}"
        with suppress(OSError):  # A full disk must not make the read fail.
            create_private_directory(os.path.dirname(self._journal_path))
            with open(self._journal_path, "ab", buffering=0) as file:
                file.write(os.fsencode(f"\0{current_version}:{encoding}:{read_state} {path}"))

    def record_attachment(self, path: str) -> None:
        """Record the current version of `path`, a file that is attached to a prompt."""
        path = os.path.realpath(path)
        with suppress(OSError), open_regular_file(path) as file:
            self.record_version(
                path, compute_version(os.fstat(file.fileno()), file.read(HASHED_BYTES))
            )
