"""Incremental parser that splits streamed Markdown into small immutable blocks.

A block is one line or one page of a table, and contains all the state needed to render it. The
cost of a delta is therefore independent of the length of the preceding text.
"""

import copy
import re

from msgspec import Struct
from msgspec.structs import replace

MAX_LINE_LENGTH = 1500
TABLE_PAGE_ROWS = 40
_MAX_INDENT = 16

_FENCE_PATTERN = r"( *)(`{3,}(?=[^`]*$)|~{3,}) *([^\s{,:]*)"
_LINE_PREFIX_PATTERN = (
    r"((?: {0,3}> ?)*)( *)(?:(#{1,6}) +|([-*+]|\d{1,9}[.)]) +(?:\[([ xX])\] +)?)?"
)
_RULE_PATTERN = r" {0,3}([-*_=])(?: *\1){2,} *"
_DELIMITER_ROW_PATTERN = r" *\|(?: *:?-+:? *\|)* *:?-+:? *\|? *"
# Multi-line delimiters, and the single-line strings and comments inside which they are ignored.
_CLOSERS = {'"""': '"""', "'''": "'''", "/*": "*/", "`": "`", "<!--": "-->"}
_LEXEME_PATTERN = r"""\"{3}|'{3}|/\*|`|<!--|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|# .*|//.*"""


class BlankLineBlock(Struct, frozen=True):
    """A blank line between blocks."""


class HorizontalRuleBlock(Struct, frozen=True):
    pass


class TextLineBlock(Struct, frozen=True):
    text: str  # inline Markdown
    indent: int = 0
    marker: str = ""  # list item bullet or number
    quote_depth: int = 0
    heading_level: int = 0


class CodeLineBlock(Struct, frozen=True):
    text: str
    language: str = ""
    indent: int = 0
    # Delimiters of the string or comment that is open at the start and at the end of the line.
    opener: str = ""
    closer: str = ""


class TableBlock(Struct, frozen=True):
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    right_aligned_columns: tuple[int, ...] = ()  # column indexes
    is_markdown: bool = True


MarkdownBlock = BlankLineBlock | HorizontalRuleBlock | TextLineBlock | CodeLineBlock | TableBlock


def parse_markdown(text: str) -> list[MarkdownBlock]:
    parser = MarkdownStreamParser()
    return parser.feed(text) + parser.finish_parsing()


class MarkdownStreamParser:
    """Parses Markdown from text deltas, and returns each block as soon as it is complete."""

    def __init__(self) -> None:
        self._partial_line = ""
        self._completed_blocks: list[MarkdownBlock] = []
        self._last_block: MarkdownBlock | None = None
        self._needs_blank_line = self._is_mid_line = self._is_in_list = False
        self._fence: re.Match[str] | None = None
        self._opener = ""
        self._table_lines: tuple[str, ...] = ()

    def feed(self, text: str) -> list[MarkdownBlock]:
        """Parse the delta `text` and return the blocks that it completes."""
        *lines, remainder = (self._partial_line + text).split("\n")
        for line in lines:
            self._parse_line(self._split_long_line(line))
        self._partial_line = self._split_long_line(remainder)
        completed_blocks, self._completed_blocks = self._completed_blocks, []
        return completed_blocks

    def finish_parsing(self) -> list[MarkdownBlock]:
        if self._partial_line:
            self._parse_line(self._partial_line)
        self._flush_table()
        return self._completed_blocks

    def peek_tail(self) -> list[MarkdownBlock]:
        """Return the blocks that `finish_parsing` would return, without changing the parser."""
        parser_copy = copy.copy(self)
        parser_copy._completed_blocks = []
        # Omit a line that has only markup characters, because its block type is still ambiguous.
        if not self._partial_line.strip("`~#*->| "):
            parser_copy._partial_line = ""
        return parser_copy.finish_parsing()

    def _split_long_line(self, line: str) -> str:
        """Parse chunks of `line`, and return a remainder of at most `MAX_LINE_LENGTH` characters.

        A chunk ends at a sentence boundary if there is one.
        """
        start = 0
        while len(line) - start > MAX_LINE_LENGTH:
            span = (start + MAX_LINE_LENGTH // 2, start + MAX_LINE_LENGTH)
            end = line.rfind(". ", *span) + 2
            end = end if end > 1 else line.rfind(" ", *span) + 1 or span[1]
            self._parse_line(line[start:end], is_complete=False)
            start = end
        return line[start:]

    def _parse_line(self, line: str, *, is_complete: bool = True) -> None:
        line = line.removesuffix("\r")
        is_continuation, self._is_mid_line = self._is_mid_line, not is_complete
        if is_continuation and isinstance(last_block := self._last_block, TextLineBlock):
            hanging_indent = last_block.indent + len(last_block.marker)
            self._emit_block(replace(last_block, text=line, marker="", indent=hanging_indent))
        elif self._fence:
            self._parse_code_line(line, self._fence)
        elif is_complete and line.lstrip().startswith("|"):
            self._parse_table_row(line)
        else:
            self._flush_table()
            self._parse_text_line(line.expandtabs(4))

    def _parse_code_line(self, line: str, fence: re.Match[str]) -> None:
        indent, fence_text, language = len(fence[1]), fence[2], fence[3]
        stripped_line, leading_space_count = line.strip(), len(line) - len(line.lstrip(" "))
        if (
            stripped_line.startswith(fence_text)
            and not stripped_line.strip(fence_text[0])
            and leading_space_count < indent + 4
        ):
            self._fence, self._opener, self._needs_blank_line = None, "", True
            return
        opener, self._opener = self._opener, _find_open_delimiter(line, self._opener)
        text, closer = line[min(indent, leading_space_count) :], _CLOSERS.get(self._opener, "")
        self._emit_block(
            CodeLineBlock(text, language.lower(), min(indent, _MAX_INDENT), opener, closer)
        )

    def _parse_text_line(self, line: str) -> None:
        if not line.strip():
            self._needs_blank_line = True
        elif fence := re.match(_FENCE_PATTERN, line):
            self._fence, self._needs_blank_line = fence, True
        elif re.fullmatch(_RULE_PATTERN, line):
            self._emit_block(HorizontalRuleBlock())
        elif line.startswith("    ") and not self._is_in_list and self._can_start_indented_code:
            self._emit_block(CodeLineBlock(line[4:]))
        elif prefix := re.match(_LINE_PREFIX_PATTERN, line):
            quotes, spaces, hashes, bullet, checkbox = prefix.groups("")
            self._is_in_list = bool(bullet) or (self._is_in_list and bool(spaces))
            self._needs_blank_line |= bool(hashes)
            marker = (
                "☐" if checkbox == " " else "☑" if checkbox else "•" if bullet in "-*+" else bullet
            )
            self._emit_block(
                TextLineBlock(
                    line[prefix.end() :].rstrip(),
                    min(len(spaces), _MAX_INDENT),
                    marker + " " if bullet else "",
                    min(quotes.count(">"), 4),
                    len(hashes),
                )
            )

    @property
    def _can_start_indented_code(self) -> bool:
        return self._needs_blank_line or not isinstance(self._last_block, TextLineBlock)

    def _parse_table_row(self, line: str) -> None:
        if len(self._table_lines) == 1 and not re.fullmatch(_DELIMITER_ROW_PATTERN, line):
            self._flush_table()
        elif len(table_lines := self._table_lines) == TABLE_PAGE_ROWS + 2:
            self._flush_table()
            self._table_lines = table_lines[:2]
        self._table_lines += (line,)

    def _flush_table(self) -> None:
        lines, self._table_lines = self._table_lines, ()
        if len(lines) == 1:
            self._parse_text_line(lines[0])
        elif lines:
            columns, delimiters, *rows = map(_split_cells, lines)
            right_aligned_columns = tuple(
                n for n, cell in enumerate(delimiters) if re.fullmatch("-+:", cell)
            )
            self._needs_blank_line = True
            self._emit_block(TableBlock(columns, tuple(rows), right_aligned_columns))
            self._needs_blank_line = True

    def _emit_block(self, block: MarkdownBlock) -> None:
        if self._needs_blank_line and self._last_block:
            self._completed_blocks.append(BlankLineBlock())
        self._completed_blocks.append(block)
        self._last_block, self._needs_blank_line = block, False


def _split_cells(row: str) -> tuple[str, ...]:
    cells = re.split(r"(?<!\\)\|", row.strip()[1:])
    return tuple(cell.strip().replace("\\|", "|") for cell in (cells if cells[-1] else cells[:-1]))


def _find_open_delimiter(line: str, opener: str) -> str:
    """Return the string or comment delimiter that is open after `line`, for highlighting.

    `opener` is the delimiter that is open at the start of the line, or an empty string.
    """
    lexeme_pattern, position = re.compile(_LEXEME_PATTERN), 0
    while True:
        if opener:
            if (end := line.find(_CLOSERS[opener], position)) < 0:
                return opener
            position = end + len(_CLOSERS[opener])
        if not (match := lexeme_pattern.search(line, position)):
            return ""
        opener, position = match[0] if match[0] in _CLOSERS else "", match.end()
