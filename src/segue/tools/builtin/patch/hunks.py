"""Locates the hunks of a patch in a text and applies them. Performs no I/O."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

from segue.core.errors import ToolError
from segue.tools.builtin.fuzzy_matching import normalize_line
from segue.tools.builtin.patch.parser import PatchHunk
from segue.tools.builtin.text_replacement import (
    BOM,
    LineRewriter,
    NormalizedText,
    quote_closest_match,
    quote_lines,
)


class _LineIndex:
    """Finds sequences of complete lines with `str.find`, comparing them after `normalize`."""

    def __init__(self, lines: list[str], normalize: Callable[[str], str]) -> None:
        self._normalize = normalize
        normalized_lines = list(map(normalize, lines))
        self._text = "\n".join(["", *normalized_lines, ""])
        self._offsets = [0, *accumulate(len(line) + 1 for line in normalized_lines)]

    def find_lines(self, lines: list[str], start: int, end: int) -> int | None:
        """Return the index of the first occurrence of `lines` between indexes `start` and `end`."""
        return self._find_line_index("\n".join(["", *map(self._normalize, lines), ""]), start, end)

    def find_line_containing(self, text: str, start: int, end: int) -> int | None:
        index = self._find_line_index(self._normalize(text), start, end, extra_offset=1)
        return None if index is None else index - 1

    def _find_line_index(
        self, text: str, start: int, end: int, extra_offset: int = 0
    ) -> int | None:
        offset = self._text.find(text, self._offsets[start], self._offsets[end] + 1)
        return None if offset < 0 else bisect_left(self._offsets, offset + extra_offset)


class _HunkLocator:
    def __init__(self, lines: list[str], mask_secrets: Callable[[str], str]) -> None:
        self._lines, self._mask_secrets = lines, mask_secrets
        self._exact_index = _LineIndex(lines, str)

    @cached_property
    def _fuzzy_index(self) -> _LineIndex:
        return _LineIndex(self._lines, normalize_line)

    def locate_hunks(self, hunks: list[PatchHunk]) -> list[int]:
        """Return the index of the first line of each of `hunks`, in order and without overlap."""
        start_indexes, cursor, unanchored_hunks = [], 0, []
        for hunk_number, hunk in enumerate(hunks, 1):
            anchor_index = self._find_innermost_anchor(hunk, hunk_number, cursor)
            if hunk.old_lines:
                start, line_index = self._find_old_lines(hunk, hunk_number, anchor_index or cursor)
                if anchor_index is None and not hunk.is_at_end:
                    unanchored_hunks.append((hunk_number, line_index))
            elif hunk.is_at_end or not (hunk.anchors or hunk.has_line_range) or not self._lines:
                start = len(self._lines)
            elif anchor_index is None:
                raise ToolError(f"hunk {hunk_number} needs context lines to locate its insertion.")
            else:
                start = anchor_index + 1
            start_indexes.append(start)
            cursor = start + len(hunk.old_lines)
        # As in edit_file, an ambiguous match (a second match before the next hunk) is an error.
        end_indexes = [*start_indexes[1:], len(self._lines)]
        for hunk_number, line_index in unanchored_hunks:
            start, hunk = start_indexes[hunk_number - 1], hunks[hunk_number - 1]
            other_start = line_index.find_lines(
                hunk.old_lines, start + 1, end_indexes[hunk_number - 1]
            )
            if other_start is not None and hunk.old_lines != hunk.new_lines:
                raise ToolError(
                    f"hunk {hunk_number} matches more than once. Add context lines, or an"
                    " '@@' line with the enclosing definition. It matches at:\n"
                    + quote_lines(self._lines, [start, other_start], self._mask_secrets)
                )
        return start_indexes

    def _find_innermost_anchor(self, hunk: PatchHunk, hunk_number: int, cursor: int) -> int | None:
        """Return the index of the innermost anchor of `hunk` at or after `cursor`, or None."""
        match_index = None
        for anchor in hunk.anchors:
            index = self._find_anchor(anchor, cursor)
            if index is not None:
                match_index, cursor = index, index + 1
            elif self._find_anchor(anchor, 0) is None:  # else an earlier hunk is in the same scope
                closest_match = quote_closest_match(self._lines or [""], anchor, self._mask_secrets)
                raise ToolError(
                    f"the '@@' line of hunk {hunk_number} is not in the file.{closest_match}"
                )
        return match_index

    def _find_anchor(self, anchor: str, start: int) -> int | None:
        end = len(self._lines)
        index = self._fuzzy_index.find_lines([anchor], start, end)
        return (
            self._fuzzy_index.find_line_containing(anchor, start, end) if index is None else index
        )

    def _find_old_lines(
        self, hunk: PatchHunk, hunk_number: int, start: int
    ) -> tuple[int, _LineIndex]:
        end = len(self._lines)
        if hunk.is_at_end:
            start = max(start, end - len(hunk.old_lines))
        if (match_index := self._exact_index.find_lines(hunk.old_lines, start, end)) is not None:
            return match_index, self._exact_index
        if (match_index := self._fuzzy_index.find_lines(hunk.old_lines, start, end)) is not None:
            return match_index, self._fuzzy_index
        if (match_index := self._fuzzy_index.find_lines(hunk.old_lines, 0, end)) is not None:
            raise ToolError(
                f"hunk {hunk_number} matches at line {match_index + 1}, but not from line"
                f" {start + 1} on. Hunks must be in file order without overlap, and follow their"
                " '@@' line; '*** End of File' is only for a hunk that ends the file."
            )
        closest_match = quote_closest_match(
            self._lines or [""], "\n".join(hunk.old_lines), self._mask_secrets
        )
        raise ToolError(
            f"the context and '-' lines of hunk {hunk_number} are not in the file.{closest_match}"
        )


def apply_hunks(text: str, hunks: list[PatchHunk], mask_secrets: Callable[[str], str] = str) -> str:
    """Return `text` with `hunks` applied. Lines quoted in an error pass through `mask_secrets`."""
    bom = BOM if text.startswith(BOM) else ""
    text = text.removeprefix(bom)
    # Hunks consist of terminated lines, so a missing final line break is added and then removed.
    is_unterminated = bool(text) and not text.endswith("\n")
    final_break = "\r\n" if text.endswith("\r", 0, text.rfind("\n")) else "\n"
    text += final_break * is_unterminated
    normalized_text = NormalizedText(text, should_keep_endings=False)
    start_indexes = _HunkLocator(normalized_text.lines[:-1], mask_secrets).locate_hunks(hunks)
    segments: list[str] = []
    copied_offset = 0
    for hunk, index in zip(hunks, start_indexes, strict=True):
        start = normalized_text.line_offsets[index]
        end = normalized_text.line_offsets[index + len(hunk.old_lines)]
        rewriter = LineRewriter([*hunk.old_lines, ""], [*hunk.new_lines, ""], subject="a hunk")
        segments += (
            text[copied_offset : normalized_text.get_original_offset(start)],
            rewriter.rewrite_match(normalized_text, start, end, mask_secrets),
        )
        copied_offset = normalized_text.get_original_offset(end)
    result = "".join([*segments, text[copied_offset:]])
    if is_unterminated and result.endswith("\n"):
        result = result[:-1].removesuffix("\r")
    return bom + result
