"""Reader for JSON Lines files that may be very large, corrupt or still being written."""

import io
import json
import os
from collections.abc import Callable, Iterator

import msgspec

from segue.core.errors import UsageError
from segue.core.messages import Json
from segue.core.text import replace_surrogates
from segue.formats.json_document import MAX_BYTES
from segue.host.files import open_regular_file

MAX_LINE_BYTES = 32 * 2**20
MAX_SKIPPED_LINES = 10_000

ProgressCallback = Callable[[int, int], None]  # (bytes_read, total_bytes)

_decode_object = msgspec.json.Decoder(dict).decode


class JsonLinesReader:
    """Reads records, and counts bytes and skipped lines across the files of one transcript."""

    def __init__(self, progress: ProgressCallback | None = None) -> None:
        self.skipped_line_count = 0
        self.bytes_read = self._total_bytes = 0
        self._on_progress = progress

    def register_file(self, path: str, pass_count: int = 1) -> None:
        if (size := os.path.getsize(path)) > MAX_BYTES:
            raise UsageError(
                f"{path} has {size:,} bytes; the import limit is {MAX_BYTES >> 30} GiB."
            )
        self._total_bytes += size * pass_count

    def read_records(self, path: str) -> Iterator[tuple[int, Json]]:
        """Yield `(offset, record)` for each JSON object in `path`, and skip other lines."""
        with open_transcript(path) as file:
            offset = 0
            while line := self._read_line(file):
                if (record := _parse_record(line)) is not None:
                    yield offset, record
                elif not line.isspace():
                    self._count_skipped_line(path)
                    while len(line) > MAX_LINE_BYTES and not line.endswith(b"\n"):
                        line = self._read_line(file)
                offset = file.tell()

    def read_record_at(self, file: io.BufferedReader, offset: int) -> Json:
        file.seek(offset)
        if (record := _parse_record(self._read_line(file))) is None:
            raise UsageError(
                f"The transcript changed at offset {offset} during the import. Retry the import."
            )
        return record

    def _read_line(self, file: io.BufferedReader) -> bytes:
        line = file.readline(MAX_LINE_BYTES + 1)
        self.bytes_read += len(line)
        if self._on_progress and self._total_bytes:
            self._on_progress(min(self.bytes_read, self._total_bytes), self._total_bytes)
        return line

    def _count_skipped_line(self, path: str) -> None:
        self.skipped_line_count += 1
        if self.skipped_line_count > MAX_SKIPPED_LINES:
            raise UsageError(
                f"{path} is not a transcript: over {MAX_SKIPPED_LINES:,} lines are not JSON "
                "objects."
            )


def open_transcript(path: str) -> io.BufferedReader:
    return io.BufferedReader(open_regular_file(os.path.realpath(path)))


def _parse_record(line: bytes) -> Json | None:
    if len(line) > MAX_LINE_BYTES:
        return None
    text = line.decode("utf-8-sig", "replace")
    try:
        try:
            return _decode_object(text)
        except msgspec.DecodeError:
            # JavaScript writes an unpaired surrogate when it truncates a string inside a pair.
            return _decode_object(
                replace_surrogates(json.dumps(json.loads(text), ensure_ascii=False))
            )
    except (ValueError, RecursionError):
        return None
