"""Reading line ranges and byte ranges of a file, with memory use independent of its size."""

import asyncio
import codecs
import os
import sys
from io import FileIO
from typing import NamedTuple

from segue.config.settings import ToolLimits
from segue.core.errors import ToolError
from segue.core.text import format_count
from segue.host.secret_formats import MAX_SECRET_LENGTH
from segue.host.secrets import redact_secrets
from segue.tools.truncation import find_truncation_offset

BLOCK_BYTES = 64 * 1024
_MAX_COUNTED_BYTES = 32 * 2**20  # a longer remainder is stated in bytes instead of lines


class FileExcerpt(NamedTuple):
    """The result text of a read, and the byte range of the file that it contains."""

    text: str
    start_offset: int = 0
    end_offset: int | None = None  # None if the range extends to the end of the file
    next_line: int | None = None  # set only if the range ends at a line break and more follows


class LineOutOfRangeError(Exception):
    """The requested first line is past the end of the file."""

    def __init__(self, line_count: int) -> None:
        self.line_count = line_count


class FileRangeReader:
    def __init__(self, file: FileIO, encoding: str, limits: ToolLimits, secrets: list[str]) -> None:
        self._fd = file.fileno()
        self._encoding = encoding
        self._limits = limits
        self._secrets = secrets
        self._decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
        self._offset = 0
        self._is_at_eof = False

    async def read_lines(
        self, first_line: int, line_count: int | None, *, has_line_numbers: bool
    ) -> FileExcerpt:
        """Read up to `line_count` lines from `first_line`, and append a notice if more remain."""
        line_count = min(line_count or sys.maxsize, self._limits.max_lines or sys.maxsize)
        max_bytes = self._limits.max_bytes or sys.maxsize
        text = await self._buffer_lines(
            await self._skip_lines(first_line - 1), line_count, max_bytes
        )
        if not text:
            return FileExcerpt("[The file is empty.]")
        *lines, unread_text = text.split("\n", line_count)
        if unread_text and len(lines) < line_count and self._is_at_eof:  # no final line break
            lines.append(unread_text)
            unread_text = ""
        joined_lines, offset = "\n".join(lines), self._get_byte_offset(text)
        start_offset = offset if first_line > 1 else 0  # line 1 includes the byte-order mark
        masked_text = self._mask_secrets(
            joined_lines, offset, offset + self._get_encoded_size(joined_lines)
        )
        prefix_template = "{}\t" if has_line_numbers else ""
        rows = [line.removesuffix("\r") for line in masked_text.split("\n")]
        if has_line_numbers:
            rows = [
                prefix_template.format(number) + row for number, row in enumerate(rows, first_line)
            ]
        row_count = _count_fitting_lines(rows, max_bytes) if lines else 0
        if not row_count:  # the first line alone exceeds max_bytes
            partial_line = self.read_bytes(offset, self._get_encoded_size(text.partition("\n")[0]))
            return FileExcerpt(
                prefix_template.format(first_line) + partial_line.text,
                start_offset,
                partial_line.end_offset,
            )
        if row_count < len(rows):
            unread_text = text.split("\n", row_count)[-1]
        body, next_line = "\n".join(rows[:row_count]), first_line + row_count
        line_range = f"Lines {first_line}-{next_line - 1}"
        if not unread_text and self._is_at_eof:
            if not body.strip():
                body += f"\n[{line_range} are blank and end the file.]"
            elif text.endswith("\n"):
                body += "\n"
            return FileExcerpt(body, start_offset)
        end_offset = self._get_byte_offset(unread_text)
        remainder = await self._describe_remainder(unread_text)
        notice = f"[{line_range}; {remainder}. Continue with start_line={next_line}]"
        return FileExcerpt(f"{body}\n{notice}", start_offset, end_offset, next_line)

    def read_bytes(self, start: int, length: int | None) -> FileExcerpt:
        """Return up to `length` bytes from offset `start` as text, and a notice if more remain."""
        size = self._get_file_size()
        if start > size:
            raise ToolError(
                f"start_byte={start} is past the end: the file has {format_count(size, 'byte')}."
            )
        length = min(length or size, size - start)
        # One extra byte reveals whether the limit falls inside a multi-byte character.
        read_size = min(length, (self._limits.max_bytes or length) + 1)
        end = start + find_truncation_offset(os.pread(self._fd, read_size, start), self._limits)
        if (code_unit_size := self._get_encoded_size(" ")) > 1 and end - start > code_unit_size:
            end -= (end - start) % code_unit_size
        text = self._mask_secrets(self._read_range(start, end), start, end)
        if end >= size:
            return FileExcerpt(text, start)
        notice = f"[{format_count(size - end, 'more byte')}. Continue with start_byte={end}]"
        return FileExcerpt(f"{text}\n{notice}", start, end)

    async def _describe_remainder(self, text: str) -> str:
        """Format the size of the range from the last-decoded `text` to the end of the file."""
        byte_count = self._get_file_size() - self._get_byte_offset(text)
        if byte_count > _MAX_COUNTED_BYTES:
            return format_count(byte_count, "more byte")
        # The remainder is not returned, so a decoding error in it must not fail the call.
        self._decoder.errors = "replace"
        line_count, end_offset = text.count("\n"), self._offset + _MAX_COUNTED_BYTES
        while not self._is_at_eof and self._offset < end_offset:
            await asyncio.sleep(0)
            block = self._read_block()
            line_count += block.count("\n")
            text = block or text
        return format_count(line_count + (not text.endswith("\n")), "more line")

    async def _skip_lines(self, line_count: int) -> str:
        """Skip `line_count` lines, and return the remaining decoded text of the last block read."""
        text = self._read_block().removeprefix("\ufeff")
        skipped_count, has_unterminated_line = 0, False
        while (newline_count := text.count("\n")) < line_count - skipped_count:
            skipped_count += newline_count
            has_unterminated_line = not text.endswith("\n") if text else has_unterminated_line
            if self._is_at_eof:
                raise LineOutOfRangeError(skipped_count + has_unterminated_line)
            await asyncio.sleep(0)
            text = self._read_block()
        text = text.split("\n", line_count - skipped_count)[-1]
        if line_count and not text and self._is_at_eof:
            raise LineOutOfRangeError(line_count)
        return text

    async def _buffer_lines(self, text: str, line_count: int, max_bytes: int) -> str:
        """Extend `text` until it has `line_count` lines, exceeds `max_bytes`, or reaches EOF."""
        chunks, newline_count, length = [text], text.count("\n"), len(text)
        while newline_count < line_count and length <= max_bytes and not self._is_at_eof:
            await asyncio.sleep(0)
            chunks.append(self._read_block())
            newline_count += chunks[-1].count("\n")
            length += len(chunks[-1])
        return "".join(chunks)

    def _read_block(self) -> str:
        block = os.pread(self._fd, BLOCK_BYTES, self._offset)
        self._offset += len(block)
        self._is_at_eof = not os.pread(self._fd, 1, self._offset)
        return self._decoder.decode(block, self._is_at_eof)

    def _get_file_size(self) -> int:
        return max(os.fstat(self._fd).st_size, self._offset)  # files in /proc report size 0

    def _get_byte_offset(self, tail: str) -> int:
        """Return the file offset of `tail`, which is a suffix of the text decoded so far."""
        return self._offset - len(self._decoder.getstate()[0]) - self._get_encoded_size(tail)

    def _get_encoded_size(self, text: str) -> int:
        bom = "".encode(self._encoding)
        return len(text.encode(self._encoding, "surrogateescape")) - len(bom)

    def _read_range(self, start: int, end: int) -> str:
        return os.pread(self._fd, end - start, start).decode(self._encoding, "replace")

    def _mask_secrets(self, text: str, start: int, end: int) -> str:
        """Mask secrets in `text` (bytes `start` to `end`), including those that cross its ends."""
        preceding_text = (
            self._read_range(max(start - MAX_SECRET_LENGTH, 0), start) if start > 0 else ""
        )
        following_text = self._read_range(end, end + MAX_SECRET_LENGTH) if end > 0 else ""
        return redact_secrets(text, self._secrets, before=preceding_text, after=following_text)


def _count_fitting_lines(lines: list[str], max_bytes: int) -> int:
    if sum(map(len, lines)) * 4 + len(lines) > max_bytes:
        for line_count, line in enumerate(lines):
            max_bytes -= len(line.encode(errors="surrogatepass")) + 1
            if max_bytes < -1:
                return line_count
    return len(lines)
