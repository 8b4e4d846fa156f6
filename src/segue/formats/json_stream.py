"""Incremental reader for JSON documents of any length."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

MAX_VALUE_CHARACTERS = 2**27  # an entry can hold several images
MAX_ELEMENTS = 2**23  # buffered brackets and commas; each can take 80 bytes when parsed
_CHUNK_CHARACTERS = 2**18
_LOOKAHEAD = 32  # a value that ends closer to the end of the buffer may be a truncated number

# Only the end offset of a value is needed, so parsed objects are discarded.
_scan_value = json.JSONDecoder(object_pairs_hook=lambda pairs: None).raw_decode


class JsonStreamReader:
    """Reads JSON values from `file` one at a time.

    Methods raise `ValueError` for invalid JSON, and `RecursionError` for deep nesting.
    """

    def __init__(self, file: TextIO, max_characters: int) -> None:
        self._file, self._max_characters = file, max_characters
        self._buffer, self._position, self._characters_read = "", 0, 0

    def read_keys(self) -> Iterator[str]:
        """Yield the keys of the next object. The caller must read the value after each key."""
        for _ in self._iterate_members("{", "}"):
            if self._peek_character() != '"':
                raise self._create_error("expected a quoted object key")
            key = json.loads(self.read_value())
            self._expect_character(":")
            yield key

    def read_items(self) -> Iterator[str]:
        """Yield the JSON text of each element of the next array."""
        return (self.read_value() for _ in self._iterate_members("[", "]"))

    def read_value(self) -> str:
        """Return the JSON text of the next value."""
        self._peek_character()
        while True:
            try:
                end = _scan_value(self._buffer, self._position)[1]
            except json.JSONDecodeError as error:
                may_be_truncated = (
                    error.pos + _LOOKAHEAD > len(self._buffer) or "Unterminated" in error.msg
                )
                if not (may_be_truncated and self._fill_buffer()):
                    self._position = error.pos
                    raise self._create_error(error.msg.lower().removesuffix(" at")) from None
            else:
                if end + _LOOKAHEAD <= len(self._buffer) or not self._fill_buffer():
                    start, self._position = self._position, end
                    return self._buffer[start:end]

    def expect_end(self) -> None:
        if self._peek_character():
            raise self._create_error("expected the end of the document")

    def _iterate_members(self, opening_bracket: str, closing_bracket: str) -> Iterator[None]:
        self._expect_character(opening_bracket)
        if self._peek_character() != closing_bracket:
            yield
            while self._peek_character() == ",":
                self._position += 1
                yield
        self._expect_character(closing_bracket)

    def _expect_character(self, character: str) -> None:
        if self._peek_character() != character:
            raise self._create_error(f"expected '{character}'")
        self._position += 1

    def _peek_character(self) -> str:
        while not (match := re.compile(r"[^ \t\r\n]").search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._fill_buffer():
                return ""
        self._position = match.start()
        return match[0]

    def _fill_buffer(self) -> bool:
        """Double the buffer, which limits rescans of a long value. Returns False at EOF."""
        if (buffered_count := len(self._buffer) - self._position) >= MAX_VALUE_CHARACTERS:
            raise self._create_error(
                f"JSON value exceeds the limit of {MAX_VALUE_CHARACTERS >> 20} MiB"
            )
        if chunk := self._file.read(
            min(max(buffered_count, _CHUNK_CHARACTERS), MAX_VALUE_CHARACTERS - buffered_count)
        ):
            self._buffer, self._position = self._buffer[self._position :] + chunk, 0
            self._characters_read += len(chunk)
            if _has_too_many_elements(self._buffer):
                raise self._create_error(
                    f"JSON value exceeds the limit of {MAX_ELEMENTS:,} elements"
                )
        if self._characters_read > self._max_characters:
            raise ValueError(
                f"the document exceeds the limit of {self._max_characters >> 20:,} MiB"
            )
        return bool(chunk)

    def _create_error(self, reason: str) -> ValueError:
        offset = self._characters_read - len(self._buffer) + self._position
        return ValueError(f"{reason} at character {offset + 1:,}")


def _has_too_many_elements(text: str) -> bool:
    def exceeds_limit(text: str) -> bool:
        return sum(map(text.count, "[{,")) > MAX_ELEMENTS

    # Brackets and commas inside strings are not counted.
    return exceeds_limit(text) and exceeds_limit(re.sub(r'"(?:[^"\\]++|\\.)*+"?', "", text))
