"""Text matching that ignores differences in whitespace and typographic punctuation."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher, get_close_matches
from functools import partial
from itertools import accumulate, islice

# Each character maps to exactly one character, which preserves offsets.
_NORMALIZED_CHARACTERS = {
    **dict.fromkeys(range(0x2018, 0x201C), "'"),
    **dict.fromkeys(range(0x201C, 0x2020), '"'),
    **dict.fromkeys((*range(0x2010, 0x2016), 0x2212), "-"),
    # undecodable bytes, as read_file returns them
    **dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd"),
}
_MAX_CANDIDATES = 10_000
_MAX_LINE_DISTANCE = 3  # search radius for a changed line, around its position in the diff
_MAX_COMPARED_WIDTH = 2000  # a token-level diff of longer lines is too slow


def find_occurrences(text: str, substring: str, *, can_overlap: bool) -> Iterator[int]:
    start = text.find(substring)
    while start >= 0:
        yield start
        start = text.find(substring, start + (1 if can_overlap else len(substring)))


def find_fuzzy_matches(
    lines: list[str], line_offsets: list[int], old_text: str
) -> Iterator[tuple[int, int]]:
    """Yield the `(start, end)` offsets in `lines` that equal `old_text` after normalization.

    `line_offsets` contains the offset of each line in the text.
    """
    if old_text.isspace():
        return
    normalized_lines = [normalize_line(line) for line in lines]
    normalized_offsets = [0, *accumulate(len(line) + 1 for line in normalized_lines)]
    text = "\n".join(normalized_lines)
    old_lines = old_text.split("\n")
    normalized_old_text = "\n".join(map(normalize_line, old_lines))
    candidates = list(
        islice(find_occurrences(text, normalized_old_text, can_overlap=True), _MAX_CANDIDATES + 1)
    )
    if len(candidates) > _MAX_CANDIDATES:  # too many matches to identify one location
        return
    for start in candidates:
        end = start + len(normalized_old_text)
        if _is_inside_word(text, start) or _is_inside_word(text, end):
            continue
        first_index = bisect_right(normalized_offsets, start) - 1
        last_index = bisect_right(normalized_offsets, end) - 1
        start_column = _get_match_start(
            lines[first_index],
            normalized_lines[first_index][: start - normalized_offsets[first_index]],
            old_lines[0],
        )
        end_column = _get_match_end(
            lines[last_index],
            normalized_lines[last_index][: end - normalized_offsets[last_index]],
            old_lines[-1],
        )
        yield line_offsets[first_index] + start_column, line_offsets[last_index] + end_column


def normalize_line(line: str) -> str:
    return " ".join((line if line.isascii() else line.translate(_NORMALIZED_CHARACTERS)).split())


def _is_inside_word(text: str, offset: int) -> bool:
    return offset > 0 and bool(re.match(r"\w\w", text[offset - 1 : offset + 1]))


def _get_prefix_end(line: str, normalized_prefix: str) -> int:
    """Return the end offset of the prefix of `line` that normalizes to `normalized_prefix`."""
    words = normalized_prefix.split()
    if not words:
        return 0
    return len(line) - len(line.split(None, len(words) - 1)[-1]) + len(words[-1])


def _get_match_start(line: str, normalized_prefix: str, old_text: str) -> int:
    if not old_text:
        return len(line)
    offset = _get_prefix_end(line, normalized_prefix)
    if not normalized_prefix or old_text[0].isspace():
        return offset
    return offset + len(_get_indent(line[offset:]))


def _get_match_end(line: str, normalized_prefix: str, old_text: str) -> int:
    offset = _get_prefix_end(line, normalized_prefix)
    return offset + len(_get_indent(line[offset:])) if old_text[-1:].isspace() else offset


def _get_indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def apply_file_formatting(
    old_lines: list[str],
    matched_lines: list[str],
    new_lines: list[str],
    alignment: list[tuple[int, bool]],
    *,
    is_at_line_start: bool,
) -> list[str] | None:
    """Return `new_lines` with the formatting in which `matched_lines` differs from `old_lines`.

    `alignment` has `(old_index, is_unchanged)` for each new line. Returns None if the indentation
    of the new lines cannot be inferred.
    """
    convert_indent = _infer_indent_mapping(old_lines, matched_lines, new_lines, is_at_line_start)
    unchanged_indexes = {old_index for old_index, is_unchanged in alignment if is_unchanged}
    lines = []
    for index, (line, (old_index, is_unchanged)) in enumerate(
        zip(new_lines, alignment, strict=True)
    ):
        if is_unchanged and (line.strip() or (old_index == 0) == (index == 0)):
            lines.append(matched_lines[old_index])
            continue
        indent = _get_indent(line)
        if (
            index == 0
            and line.strip()
            and old_lines[0].strip()
            and indent == _get_indent(old_lines[0])
        ):
            indent = _get_indent(matched_lines[0])
        elif line.strip() and (index or is_at_line_start):
            if not convert_indent:
                return None
            indent = convert_indent(indent)
        window_start = max(0, old_index - _MAX_LINE_DISTANCE)
        window_end = min(len(old_lines), old_index + _MAX_LINE_DISTANCE + 1)
        original_lines = {
            old_lines[nearby_index].lstrip(): matched_lines[nearby_index].lstrip()
            for nearby_index in range(window_start, window_end)
            if nearby_index not in unchanged_indexes
        }
        lines.append(indent + _restore_original_tokens(line.lstrip(), original_lines))
    return lines


def _infer_indent_mapping(
    old_lines: list[str], matched_lines: list[str], new_lines: list[str], is_at_line_start: bool
) -> Callable[[str], str] | None:
    """Return the simplest function that maps the indents of `old_lines` to `matched_lines`."""
    pairs = [
        (_get_indent(old_line), _get_indent(matched_line))
        for old_line, matched_line in zip(old_lines, matched_lines, strict=True)
        if old_line.strip()
    ]
    pair_sets = [pairs]
    if old_lines[0].strip() and not is_at_line_start:
        pair_sets = [pairs[1:]]
    elif old_lines[0][:1].strip() and pairs[1:]:
        pair_sets.append(pairs[1:])  # models often omit only the first line's indent
    indents = {_get_indent(line) for line in old_lines + new_lines if line.strip()}
    widths = sorted(
        (4, 2, 8, 3), key=lambda width: any(indent.count(" ") % width for indent in indents)
    )
    tab_conversions = [
        unit for width in widths for unit in ((" " * width, "\t"), ("\t", " " * width))
    ]
    for source_unit, target_unit in [("", ""), *tab_conversions, ("  ", "    "), ("    ", "  ")]:
        for indent_pairs in pair_sets:
            source_indent, target_indent = indent_pairs[0] if indent_pairs else ("", "")
            convert_indent = partial(
                _convert_indent,
                source_unit,
                target_unit,
                source_indent.replace(source_unit, target_unit),
                target_indent,
            )
            has_mixed_indentation = (
                not source_unit
                and set(target_indent) == {"\t"}
                and any(" " in convert_indent(indent) for indent in indents)
            )
            if not has_mixed_indentation and all(
                convert_indent(source) == target for source, target in indent_pairs
            ):
                return convert_indent
    return None


def _convert_indent(
    source_unit: str, target_unit: str, source_indent: str, target_indent: str, indent: str
) -> str:
    """Convert the unit of `indent`, then shift it by `target_indent` minus `source_indent`."""
    indent = indent.replace(source_unit, target_unit)
    shift = len(target_indent) - len(source_indent)
    return target_indent[:shift] + indent if shift >= 0 else indent[-shift:]


def _restore_original_tokens(line: str, original_lines: dict[str, str]) -> str:
    """Replace the unchanged tokens of `line` with the file's tokens from `original_lines`."""
    if len(line) > _MAX_COMPARED_WIDTH or all(
        provided_line == original_line for provided_line, original_line in original_lines.items()
    ):
        return line
    close_matches = get_close_matches(line, original_lines, n=1, cutoff=0.5)
    if not close_matches:
        return line
    old_tokens, original_tokens, new_tokens = map(
        _tokenize_line, (close_matches[0], original_lines[close_matches[0]], line)
    )
    return "".join(
        "".join(original_tokens[i:i_end] if tag == "equal" else new_tokens[j:j_end])
        for tag, i, i_end, j, j_end in SequenceMatcher(None, old_tokens, new_tokens).get_opcodes()
    )


def _tokenize_line(line: str) -> list[str]:
    """Split `line` into tokens, the last of which is its trailing whitespace.

    Lines with equal `normalize_line` results have equal token counts.
    """
    stripped_line = line.rstrip()
    return [*re.findall(r"\s+|\w+|.", stripped_line), line[len(stripped_line) :]]
