"""Paste detection for terminals without bracketed paste: text in a single read is a paste."""

import re
import time

_MAX_CHUNK_INTERVAL_SECONDS = 0.03  # between two reads of the same paste
_PLAIN_TEXT_PATTERN = r"[\t\r\n\x20-\x7e\xa0-\U0010ffff]+"


class PasteDetector:
    def __init__(self) -> None:
        self._paste_deadline = 0.0

    def extract_paste(self, text: str) -> str:
        """Return the pasted prefix of `text`, the result of one read, or "" for typed input."""
        if not re.fullmatch(_PLAIN_TEXT_PATTERN, text):
            return ""
        if re.search(r"[\r\n][^\r\n]", text) or time.monotonic() < self._paste_deadline:
            self._paste_deadline = time.monotonic() + _MAX_CHUNK_INTERVAL_SECONDS
            return text
        stripped_text = text.rstrip("\t\r\n")
        return stripped_text if len(stripped_text) > 1 else ""

    def end_paste(self) -> None:
        """End the current paste, so that the next read is not treated as its continuation."""
        self._paste_deadline = 0.0
