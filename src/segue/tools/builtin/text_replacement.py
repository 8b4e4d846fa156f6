"""String replacement that preserves all other text. Performs no I/O; imported lazily.

The model receives lines without their endings, and often alters whitespace and quotes. Matching
therefore uses normalized text, while unchanged parts are copied from the original.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from itertools import accumulate, islice

from msgspec import Struct

from segue.core.errors import ToolError
from segue.core.text import format_count
from segue.host.secrets import MASK
from segue.tools.builtin import fuzzy_matching

BOM = "\ufeff"
MAX_MATCHES = 10_000
_MAX_QUOTED_LINES = 20
_MAX_QUOTED_WIDTH = 200
_LINE_NUMBER = r"(?m)^ {0,8}([0-9]{1,9})\t"
_RETYPED_LINE_NUMBER = r" {0,8}[0-9]{1,9}[\t :|→]"


class ReplacementResult(Struct, frozen=True):
    text: str
    line_numbers: list[int]  # 1-based line number of the start of each match
    is_exact: bool


class NormalizedText:
    """A text with LF line endings, and a mapping from its offsets to those of the original."""

    def __init__(self, text: str, *, should_keep_endings: bool) -> None:
        segments = re.split("(\n)" if should_keep_endings else "(\r?\n)", text)
        self.lines = segments[::2]
        endings = segments[1::2]
        # The last line has no ending, so it reuses that of the preceding line.
        self.endings = [*endings, endings[-1] if endings else "\n"]
        self.text = "\n".join(self.lines)
        self.line_offsets = [0, *accumulate(len(line) + 1 for line in self.lines[:-1])]
        self._carriage_return_counts = [0, *accumulate(len(ending) - 1 for ending in endings)]

    def get_line_index(self, offset: int) -> int:
        return bisect_right(self.line_offsets, offset) - 1

    def get_original_offset(self, offset: int) -> int:
        return offset + self._carriage_return_counts[self.get_line_index(offset)]


def replace_text(
    text: str,
    old_string: str,
    new_string: str,
    *,
    replace_all: bool = False,
    mask_secrets: Callable[[str], str] = str,
) -> ReplacementResult:
    """Replace `old_string` with `new_string` in `text`.

    Lines quoted in an error pass through `mask_secrets`.
    """
    bom = BOM if text.startswith(BOM) else ""
    if bom and old_string.startswith(BOM):
        old_string, new_string = old_string[1:], new_string.removeprefix(BOM)
    text = text.removeprefix(bom)
    if not text and not old_string:
        return ReplacementResult(bom + new_string, [1], is_exact=True)
    should_keep_endings = "\r" in old_string and old_string in text  # explicit CR characters
    if not should_keep_endings:
        old_string, new_string = old_string.replace("\r\n", "\n"), new_string.replace("\r\n", "\n")
    normalized_text = NormalizedText(text, should_keep_endings=should_keep_endings)
    if not old_string:
        raise ToolError(
            "old_string is empty. Set it to the text to replace; to add to the end of the file, use"
            f" write_file with append=true.{_quote_file_start(normalized_text.lines, mask_secrets)}"
        )
    if numbered_match := _match_numbered_lines(normalized_text, old_string):
        start, old_string = numbered_match
        new_string = re.sub(_LINE_NUMBER, "", new_string)
        spans, is_exact = [(start, start + len(old_string))], True
        if replace_all:
            spans, is_exact = _find_matches(normalized_text, old_string, replace_all, mask_secrets)
    else:
        spans, is_exact = _find_matches(normalized_text, old_string, replace_all, mask_secrets)
    rewriter = LineRewriter(old_string.split("\n"), new_string.split("\n"))
    segments, copied_offset = [bom], 0
    for start, end in spans:
        segments += (
            text[copied_offset : normalized_text.get_original_offset(start)],
            rewriter.rewrite_match(normalized_text, start, end, mask_secrets),
        )
        copied_offset = normalized_text.get_original_offset(end)
    segments.append(text[copied_offset:])
    return ReplacementResult(
        "".join(segments),
        [normalized_text.get_line_index(start) + 1 for start, _ in spans],
        is_exact,
    )


def _match_numbered_lines(
    normalized_text: NormalizedText, old_string: str
) -> tuple[int, str] | None:
    """Return the offset and unnumbered text of `old_string` if it has `read_file` line numbers.

    Returns None if the numbers are not those of the matching lines, or could be file content.
    """
    first_match = re.match(_LINE_NUMBER, old_string)
    if not first_match or re.search(_LINE_NUMBER, normalized_text.text):
        return None
    index, unnumbered_text = int(first_match[1]) - 1, re.sub(_LINE_NUMBER, "", old_string)
    if not (unnumbered_text and 0 <= index < len(normalized_text.line_offsets)):
        return None
    start = normalized_text.line_offsets[index]
    if unnumbered_text.endswith("\n") and normalized_text.text[start:] == unnumbered_text[:-1]:
        unnumbered_text = unnumbered_text[
            :-1
        ]  # read_file does not indicate a missing final line break
    return (
        (start, unnumbered_text)
        if unnumbered_text and normalized_text.text.startswith(unnumbered_text, start)
        else None
    )


def _find_matches(
    normalized_text: NormalizedText,
    old_string: str,
    replace_all: bool,
    mask_secrets: Callable[[str], str],
) -> tuple[list[tuple[int, int]], bool]:
    # Overlapping matches make the location ambiguous, but cannot all be replaced.
    offsets = fuzzy_matching.find_occurrences(
        normalized_text.text, old_string, can_overlap=not replace_all
    )
    max_match_count = MAX_MATCHES + 1 if replace_all else _MAX_QUOTED_LINES + 1
    spans = [(start, start + len(old_string)) for start in islice(offsets, max_match_count)]
    is_exact = bool(spans)
    if not is_exact:
        spans = list(
            islice(
                fuzzy_matching.find_fuzzy_matches(
                    normalized_text.lines, normalized_text.line_offsets, old_string
                ),
                _MAX_QUOTED_LINES + 1,
            )
        )
    if not spans:
        message = "old_string is not in the file."
        if re.match(_RETYPED_LINE_NUMBER, old_string):
            message += " Remove line numbers from old_string and new_string."
        raise ToolError(
            message + quote_closest_match(normalized_text.lines, old_string, mask_secrets)
        )
    if len(spans) > MAX_MATCHES:
        raise ToolError(f"old_string has over {MAX_MATCHES:,} matches. Use bash instead.")
    if len(spans) > 1 and not (replace_all and is_exact):
        match_count = len(spans) if len(spans) <= _MAX_QUOTED_LINES else f"over {_MAX_QUOTED_LINES}"
        hint = "set replace_all" if is_exact else "copy its whitespace and punctuation exactly"
        line_indexes = sorted({normalized_text.get_line_index(start) for start, _ in spans})
        raise ToolError(
            f"old_string has {match_count} matches. Add context lines to make it unique, or"
            f" {hint}. They begin at:"
            f"\n{quote_lines(normalized_text.lines, line_indexes, mask_secrets)}"
        )
    return spans, is_exact


class LineRewriter:
    """Replaces matches of `old_lines` with `new_lines`. `subject` labels a match in errors."""

    def __init__(
        self, old_lines: list[str], new_lines: list[str], subject: str = "old_string"
    ) -> None:
        self._old_lines, self._new_lines, self._subject = old_lines, new_lines, subject
        self._alignment = list(_align_lines(old_lines, new_lines))

    def rewrite_match(
        self,
        normalized_text: NormalizedText,
        start: int,
        end: int,
        mask_secrets: Callable[[str], str],
    ) -> str:
        """Return the replacement for `start` to `end`, formatted like `normalized_text`."""
        first_index = normalized_text.get_line_index(start)
        matched_lines = normalized_text.text[start:end].split("\n")
        new_lines = self._new_lines
        if matched_lines != self._old_lines:
            is_at_line_start = start == normalized_text.line_offsets[first_index]
            reformatted_lines = fuzzy_matching.apply_file_formatting(
                self._old_lines,
                matched_lines,
                self._new_lines,
                self._alignment,
                is_at_line_start=is_at_line_start,
            )
            if reformatted_lines is None:
                excerpt = quote_lines(
                    normalized_text.lines,
                    list(range(first_index, first_index + len(matched_lines))),
                    mask_secrets,
                )
                raise ToolError(
                    f"{self._subject} differs in indentation from the file, which has:\n{excerpt}"
                )
            new_lines = reformatted_lines
        endings = [
            normalized_text.endings[first_index + index] for index, _ in self._alignment[:-1]
        ]
        return "".join(
            line + ending for line, ending in zip(new_lines, [*endings, ""], strict=True)
        )


def _align_lines(old_lines: list[str], new_lines: list[str]) -> Iterator[tuple[int, bool]]:
    """Yield `(old_index, is_unchanged)` for each of `new_lines`.

    `old_index` identifies the entry of `old_lines` that the new line replaces or follows.
    """
    for tag, old_start, old_end, new_start, new_end in SequenceMatcher(
        None, old_lines, new_lines
    ).get_opcodes():
        for offset in range(new_end - new_start):
            yield max(0, min(old_start + offset, old_end - 1)), tag == "equal"


def quote_closest_match(
    lines: list[str], old_string: str, mask_secrets: Callable[[str], str]
) -> str:
    """Return an error suffix that quotes the range of `lines` most similar to `old_string`."""
    if MASK in old_string:
        return f" {MASK} is a masked secret; use only the text before or after it."
    word_pattern = re.compile(r"[^\W_]+")
    old_words = set(word_pattern.findall(old_string.lower()))

    def compute_similarity(line: str) -> float:
        words = set(word_pattern.findall(line.lower()))
        return len(words & old_words) ** 2 / (len(words) or 1)

    cumulative_scores = [0.0, *accumulate(map(compute_similarity, lines))]
    if not cumulative_scores[-1]:
        return " No similar text exists." + _quote_file_start(lines, mask_secrets)
    window_size = min(old_string.strip("\n").count("\n") + 1, len(lines))
    best_index = max(
        range(len(cumulative_scores) - window_size),
        key=lambda line_index: (
            cumulative_scores[line_index + window_size] - cumulative_scores[line_index]
        ),
    )
    line_indexes = range(max(0, best_index - 1), min(len(lines), best_index + window_size + 1))
    return f" The closest match:\n{quote_lines(lines, list(line_indexes), mask_secrets)}"


def _quote_file_start(lines: list[str], mask_secrets: Callable[[str], str]) -> str:
    line_count = len(lines) - (not lines[-1])
    if not line_count:
        return " The file is empty; use write_file."
    excerpt = quote_lines(lines, list(range(min(line_count, _MAX_QUOTED_LINES))), mask_secrets)
    if line_count <= _MAX_QUOTED_LINES:
        return f" The file contains:\n{excerpt}"
    remainder_note = format_count(line_count - _MAX_QUOTED_LINES, "more line")
    return f" The file begins:\n{excerpt}\n[{remainder_note}. Use read_file or search_files.]"


def quote_lines(
    lines: list[str], line_indexes: list[int], mask_secrets: Callable[[str], str]
) -> str:
    numbered_lines = (
        (line_index + 1, mask_secrets(lines[line_index]))
        for line_index in line_indexes[:_MAX_QUOTED_LINES]
    )
    return "\n".join(
        f"{line_number}\t{line[:_MAX_QUOTED_WIDTH]}{'…' * (len(line) > _MAX_QUOTED_WIDTH)}"
        for line_number, line in numbered_lines
    )
