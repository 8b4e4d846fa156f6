"""Splits a memory file into sections at its Markdown headings. Performs no I/O."""

import re
from collections.abc import Iterator

from msgspec import Struct

from segue.context.front_matter import FrontMatter

_HEAD_TITLES = ("snapshot", "current work")
_MAX_HEADING_CHARACTERS = 300  # A longer line is treated as body text.


class MemorySection(Struct, frozen=True):
    titles: tuple[str, ...]  # The titles of the enclosing sections, then this section's.
    text: str  # Includes the heading. The texts of all sections concatenate to the file.
    body: str  # Excludes the heading.
    level: int = 0

    @property
    def label(self) -> str:
        return " > ".join(self.titles)

    def is_under_heading(self, *titles: str) -> bool:
        return any(normalize_title(title).startswith(titles) for title in self.titles)

    @property
    def is_in_head(self) -> bool:
        return not self.titles or self.is_under_heading(*_HEAD_TITLES)


def normalize_title(title: str) -> str:
    """Return `title` case-folded and without numbering, emphasis or emoji."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"^[\W\d_]+(?=\w)", "", title))).casefold()


def parse_sections(text: str) -> list[MemorySection]:
    """Split `text` into sections. The first is the preamble, including any document title."""
    body = FrontMatter(text, "").body
    lines = re.findall(r".*\n|.+", body)
    headings = list(_find_headings(lines))
    if headings and _starts_with_document_title(headings):
        headings.pop(0)
    end_indices = [*(heading[0] for heading in headings), len(lines)]
    preamble = "".join(lines[: end_indices[0]])
    sections = [MemorySection((), text.removesuffix(body) + preamble, preamble)]
    titles_by_level: dict[int, str] = {}
    for (start, line_count, level, title), end in zip(headings, end_indices[1:], strict=True):
        titles_by_level = {
            parent_level: parent_title
            for parent_level, parent_title in titles_by_level.items()
            if parent_level < level
        } | {level: title}
        section_text = "".join(lines[start:end])
        section_body = "".join(lines[start + line_count : end])
        sections.append(
            MemorySection(tuple(titles_by_level.values()), section_text, section_body, level)
        )
    return sections


def _starts_with_document_title(headings: list[tuple[int, int, int, str]]) -> bool:
    (_, _, level, title), *other_headings = headings
    is_only_top_level = all(heading[2] > 1 for heading in other_headings)
    return level == 1 and is_only_top_level and normalize_title(title) not in _HEAD_TITLES


def _find_headings(lines: list[str]) -> Iterator[tuple[int, int, int, str]]:
    """Yield (first line index, line count, level, title) for each heading in `lines`."""
    fence = ""
    for index, line in enumerate(lines):
        if (
            line.lstrip(" ")[:1] not in ("#", "`", "~", "=", "-")
            or len(line) > _MAX_HEADING_CHARACTERS
        ):
            continue
        fence_match = re.match(r" {0,3}(`{3,}+(?!.*`)|~{3,})", line)
        if fence:
            fence = "" if fence_match and line.strip().startswith(fence) else fence
        elif fence_match:
            fence = fence_match[1]
        elif match := re.match(r" {0,3}(#{1,6})\s+(\S.*)", line):
            yield index, 1, len(match[1]), re.sub(r"\s#+$", "", match[2].rstrip()).rstrip()
        elif index and re.fullmatch(r"(={3,}|-{3,})\s*", line):
            is_after_block_boundary = index == 1 or re.match(r"\s*$|#|```|~~~", lines[index - 2])
            if is_after_block_boundary and re.fullmatch(
                rf"\w.{{,{_MAX_HEADING_CHARACTERS}}}\n", lines[index - 1]
            ):
                yield index - 1, 2, 1 if line[0] == "=" else 2, lines[index - 1].strip()
