"""Unified diffs for displaying file changes."""

import re
from collections import Counter
from difflib import Match, SequenceMatcher

CONTEXT_LINE_COUNT = 3
_MAX_DIFFLIB_LINES = 1000  # difflib's search is quadratic or worse


def format_unified_diff(name: str, old_text: str | None, new_text: str | None) -> str:
    """Return the unified diff of file `name` from `old_text` to `new_text`; None denotes a missing
    file.
    """
    if old_text == new_text:
        return ""
    diff_lines = [
        "--- /dev/null\n" if old_text is None else f"--- a/{name}\n",
        "+++ /dev/null\n" if new_text is None else f"+++ b/{name}\n",
    ]
    old_lines, new_lines = (re.findall(r".*\n|.+", text or "") for text in (old_text, new_text))
    prefix_length = max(0, _count_common_prefix(old_lines, new_lines) - CONTEXT_LINE_COUNT)
    old_lines, new_lines = old_lines[prefix_length:], new_lines[prefix_length:]
    suffix_length = max(
        0, _count_common_prefix(old_lines[::-1], new_lines[::-1]) - 2 * CONTEXT_LINE_COUNT
    )
    old_lines, new_lines = (
        old_lines[: len(old_lines) - suffix_length],
        new_lines[: len(new_lines) - suffix_length],
    )
    matcher_class = (
        SequenceMatcher
        if max(len(old_lines), len(new_lines)) <= _MAX_DIFFLIB_LINES
        else _LinearMatcher
    )
    for hunk in matcher_class(None, old_lines, new_lines).get_grouped_opcodes(CONTEXT_LINE_COUNT):
        (_, i, _, j, _), (_, _, i_end, _, j_end) = hunk[0], hunk[-1]
        old_range = _format_range(prefix_length + i, i_end - i)
        new_range = _format_range(prefix_length + j, j_end - j)
        diff_lines.append(f"@@ -{old_range} +{new_range} @@\n")
        for tag, i, i_end, j, j_end in hunk:
            diff_lines += _prefix_lines(" " if tag == "equal" else "-", old_lines[i:i_end])
            if tag != "equal":
                diff_lines += _prefix_lines("+", new_lines[j:j_end])
    return "".join(diff_lines)


class _LinearMatcher(SequenceMatcher[str]):
    """A linear-time matcher that extends matches from unique lines.

    The resulting diff is correct but not necessarily minimal.
    """

    def set_seqs(self, a: list[str], b: list[str]) -> None:  # type: ignore[override]
        self._old_lines, self._new_lines = a, b
        self.opcodes = None

    def get_matching_blocks(self) -> list[Match]:
        old_lines, new_lines = self._old_lines, self._new_lines
        counts = Counter(old_lines) + Counter(new_lines)
        anchors = {line: j for j, line in enumerate(new_lines) if counts[line] == 2}
        blocks = []
        i = j = 0
        while i < len(old_lines):
            start = j if new_lines[j : j + 1] == [old_lines[i]] else anchors.get(old_lines[i], -1)
            if start < j:
                i += 1
                continue
            block_start, j = i, start
            while i < len(old_lines) and j < len(new_lines) and old_lines[i] == new_lines[j]:
                i, j = i + 1, j + 1
            blocks.append(Match(block_start, start, i - block_start))
        return [*blocks, Match(len(old_lines), len(new_lines), 0)]


def _count_common_prefix(old_lines: list[str], new_lines: list[str]) -> int:
    pairs = enumerate(zip(old_lines, new_lines, strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(old_lines), len(new_lines)))


def _format_range(start: int, length: int) -> str:
    return f"{start + bool(length)},{length}".removesuffix(",1")


def _prefix_lines(marker: str, lines: list[str]) -> list[str]:
    no_newline_marker = "\n\\ No newline at end of file\n"
    return [marker + line + ("" if line.endswith("\n") else no_newline_marker) for line in lines]
