"""Sanitizing and formatting of text for storage and display."""

import re
from collections.abc import Sequence
from itertools import zip_longest

# C0 and C1 controls except tab and newline, and bidirectional formatting characters.
_CONTROL_CHARACTERS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_COLUMN_SEPARATOR = "  "


def replace_surrogates(text: str) -> str:
    """Replace unpaired surrogates in `text`, which are valid in file names but not in JSON."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def escape_control_characters(text: str) -> str:
    """Escape the characters in `text` that a terminal would interpret as control codes."""
    return re.sub(
        _CONTROL_CHARACTERS, lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n")
    )


def truncate_to_line(text: str, max_width: int = 100) -> str:
    line = " ".join(text[: max_width * 4].split())
    return (
        line
        if len(line) <= max_width and len(text) <= max_width * 4
        else line[: max_width - 1] + "…"
    )


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_code_block(text: str, language: str = "") -> str:
    """Format `text` as a Markdown code block, with a fence longer than any inside `text`."""
    fence = "`" * (max(map(len, re.findall("`{3,}", text)), default=2) + 1)
    return f"{fence}{language}\n{escape_control_characters(text).rstrip(chr(10))}\n{fence}"


def format_table(rows: Sequence[Sequence[str]], max_width: int | None = None) -> list[str]:
    """Format `rows` as lines of aligned columns, word-wrapping cells to fit `max_width`."""
    from textwrap import wrap

    columns = list(zip(*rows, strict=True))
    widths = [max(map(len, column)) for column in columns]
    if max_width:
        min_widths = [max(map(len, " ".join(column).split())) for column in columns]
        for _ in range(len(_COLUMN_SEPARATOR) * (len(widths) - 1) + sum(widths) - max_width):
            if shrinkable_indexes := [i for i, width in enumerate(widths) if width > min_widths[i]]:
                widths[max(shrinkable_indexes, key=widths.__getitem__)] -= 1
    lines: list[Sequence[str]] = []
    for row in rows:
        cells = (wrap(c, w, break_on_hyphens=False) for c, w in zip(row, widths, strict=True))
        lines += zip_longest(*cells, fillvalue="")
    return [_COLUMN_SEPARATOR.join(map(str.ljust, line, widths)).rstrip() for line in lines]


def suggest_closest_match(name: str, candidates: list[str]) -> str:
    """Return a hint with the closest match for `name` in `candidates`, or else all candidates."""
    from difflib import get_close_matches

    if matches := get_close_matches(name.lower(), candidates, n=1):
        return f"Did you mean '{matches[0]}'?"
    return f"Known: {', '.join(candidates)}."
