"""Incremental capture of command output in bounded memory."""

import codecs
import re
import time
from collections.abc import Callable

from segue.config.settings import ToolLimits
from segue.core.text import format_count
from segue.host.secrets import StreamRedactor
from segue.tools import scratch
from segue.tools.truncation import extract_tail, find_truncation_offset

MAX_RETAINED_BYTES = 4 * 2**20  # Prefix of the output that is saved if the result is truncated.
_MAX_LIVE_CHARACTERS = 4096  # Per chunk; frontends display only the last lines.
_THROTTLE_THRESHOLD_BYTES = 2**20  # Above this size, live output is throttled.
_THROTTLE_INTERVAL_SECONDS = 0.1
_STYLE_PATTERN = r"\x1b\[[\d;:]{0,64}[mK]"
_PARTIAL_STYLE_PATTERN = r"\x1b(?:\[[\d;:]{0,64})?"


class OutputCapture:
    """Buffers the head and tail of a command's output.

    Secrets are masked before buffering, so truncation cannot expose part of one.
    """

    def __init__(
        self, secrets: list[str], limits: ToolLimits, *, should_keep_styles: bool = False
    ) -> None:
        self._should_keep_styles = should_keep_styles
        self._redactor = StreamRedactor(secrets)
        self._limits = limits
        self._max_bytes = limits.max_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._last_emit_time = 0.0
        self._partial_style = ""  # An incomplete escape sequence at the end of the last chunk.
        self.on_output: Callable[[str], None] | None = None
        self._reset_buffers()

    def _reset_buffers(self) -> None:
        self._head = bytearray()
        self._tail = b""
        self.byte_count = 0
        self.line_count = 0

    def feed_chunk(self, chunk: bytes, *, is_final: bool = False) -> None:
        text = self._strip_styles(self._decoder.decode(chunk, is_final), is_final=is_final)
        text = self._redactor.feed(text, is_final=is_final)
        content = text.encode()
        self.byte_count += len(content)
        self.line_count += content.count(b"\n")
        free_bytes = (
            max(MAX_RETAINED_BYTES, self._max_bytes) - len(self._head)
            if self._max_bytes
            else len(content)
        )
        self._head += content[:free_bytes]
        is_throttled = (
            self.byte_count > _THROTTLE_THRESHOLD_BYTES
            and time.monotonic() < self._last_emit_time + _THROTTLE_INTERVAL_SECONDS
        )
        if content and self.on_output and not is_throttled:
            self._last_emit_time = time.monotonic()
            self.on_output(text[-_MAX_LIVE_CHARACTERS:])
        self._tail = (self._tail + content)[-self._max_bytes :] if self._max_bytes else b""

    def _strip_styles(self, text: str, *, is_final: bool) -> str:
        """Return `text` without ANSI color codes, which cost tokens and can split a secret.

        An incomplete trailing code is buffered for the next chunk, unless `is_final` is set.
        """
        text, self._partial_style = self._partial_style + text, ""
        if self._should_keep_styles or "\x1b" not in text:
            return text
        start = text.rfind("\x1b")
        if not is_final and re.fullmatch(_PARTIAL_STYLE_PATTERN, text[start:]):
            text, self._partial_style = text[:start], text[start:]
        return re.sub(_STYLE_PATTERN, "", text)

    def drain_text(self, scratch_directory: str, file_stem: str | None) -> tuple[str, bool]:
        """Return `(text, is_truncated)` for the output captured since the previous call.

        After truncation, the full text is saved in `scratch_directory` if `file_stem` is set.
        """
        head, tail = bytes(self._head), self._tail
        byte_count, line_count = self.byte_count, self.line_count
        limits = self._limits
        self._reset_buffers()
        if len(head) == byte_count and find_truncation_offset(head, limits) == byte_count:
            return head.decode(), False
        half_limits = _reduce_limits(limits, limits.max_bytes // 2, limits.max_lines // 2)
        head_bytes = head[: find_truncation_offset(head, half_limits)]
        tail_bytes = extract_tail((tail or head)[len(head_bytes) - byte_count :], half_limits)
        omission_summary = format_count(byte_count - len(head_bytes) - len(tail_bytes), "byte")
        omission_summary += " in " + format_count(
            max(line_count - (head_bytes + tail_bytes).count(b"\n"), 1), "line"
        )
        location_note = (
            _save_full_output(scratch_directory, file_stem, head, byte_count)
            if file_stem
            else "The full output is not saved."
        )
        head_text = head_bytes.removesuffix(b"\n").decode(errors="ignore")
        tail_text = tail_bytes.decode(errors="ignore")
        return f"{head_text}\n[{omission_summary} left out. {location_note}]\n{tail_text}", True


def _save_full_output(scratch_directory: str, file_stem: str, head: bytes, byte_count: int) -> str:
    try:
        path = scratch.save_output(scratch_directory, head, stem=file_stem)
    except OSError as error:
        return f"The full output could not be saved: {error.strerror}."
    subject = "All of it is" if len(head) == byte_count else f"The first {len(head):,} bytes are"
    return f"{subject} in {path}"


def _reduce_limits(limits: ToolLimits, max_bytes: int, max_lines: int) -> ToolLimits:
    """Return limits of `max_bytes` and `max_lines`, at least 1, or 0 where `limits` has 0."""
    return ToolLimits(
        max_bytes=limits.max_bytes and max(max_bytes, 1),
        max_lines=limits.max_lines and max(max_lines, 1),
    )
