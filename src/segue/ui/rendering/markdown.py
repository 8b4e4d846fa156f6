"""Renders Markdown blocks and inline markup."""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.text import Text

from segue.ui.markdown import (
    BlankLineBlock,
    CodeLineBlock,
    HorizontalRuleBlock,
    MarkdownBlock,
    TableBlock,
    TextLineBlock,
)
from segue.ui.rendering.code import highlight_code
from segue.ui.rendering.text import MARGIN, style_text, wrap_text
from segue.ui.theme import Theme

MAX_TEXT_WIDTH = 110
_GUTTER = "  "
_MIN_COLUMN_WIDTH = 8
_TAG_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "a": "underline"}


def render_markdown_block(block: MarkdownBlock, theme: Theme, width: int) -> Iterator[Text]:
    match block:
        case BlankLineBlock():
            yield Text()
        case HorizontalRuleBlock():
            yield style_text(MARGIN + "─" * min(width - len(MARGIN), 40), theme.faint)
        case TextLineBlock():
            text = render_inline(block.text, theme)
            if block.heading_level:
                text.stylize_before(f"bold {theme.accent}" if block.heading_level < 3 else "bold")
            indent = " " * min(block.indent, width // 4)
            prefix = Text.assemble(MARGIN, ("▎ " * block.quote_depth, theme.faint), indent)
            first_prefix = prefix + style_text(block.marker, theme.muted)
            continuation_prefix = prefix + " " * len(block.marker)
            yield from wrap_text(
                text, min(width, MAX_TEXT_WIDTH), first_prefix, continuation_prefix
            )
        case CodeLineBlock():
            indent = " " * min(block.indent, width // 4)
            code, margin = highlight_code(block, theme), MARGIN * 2 + indent
            if block.indent:  # inside a list, indentation does not distinguish code from text
                code.stylize_before(theme.literal)
            hanging_indent = min(len(code) - len(code.plain.lstrip(" ")), width // 4)
            yield from wrap_text(code[hanging_indent:], width, margin + " " * hanging_indent)
        case TableBlock():
            yield from _render_table(block, theme, width)


@functools.cache
def _get_parser() -> MarkdownIt:
    return MarkdownIt("commonmark", {"html": False}).enable("strikethrough")


def render_inline(source: str, theme: Theme) -> Text:
    """Render the inline Markdown `source`. Links include the URL, since link text can mislead."""
    if not any(marker in source for marker in "*_`[<~\\&"):
        return style_text(source)
    text = Text()
    open_tags: list[tuple[int, str]] = []  # (start offset, link URL)
    for token in _revert_false_emphasis(_get_parser().parseInline(source)[0].children or []):
        if token.nesting > 0:
            open_tags.append((len(text), str(token.attrs.get("href", ""))))
        elif token.nesting < 0:
            start, url = open_tags.pop()
            text.stylize(_TAG_STYLES[token.tag], start)
            if url and url != text.plain[start:]:
                text.append(style_text(f" ({url})", theme.muted))
        elif token.type == "image":
            text.append(style_text(f"{token.content} ({token.attrs['src']})", theme.muted))
        else:
            text.append(
                style_text(token.content, theme.literal if token.type == "code_inline" else "")
            )
    return text


def _revert_false_emphasis(tokens: list[Token]) -> list[Token]:
    """Revert emphasis in `tokens` to literal text for `__init__.py`, `2*3*4` or `src/*/*.py`."""
    open_tags = []
    for close_index, token in enumerate(tokens):
        if token.nesting > 0:
            open_tags.append(close_index)
        elif token.nesting < 0 and _is_false_emphasis(
            tokens, open_index := open_tags.pop(), close_index
        ):
            tokens[open_index] = tokens[close_index] = Token("text", "", 0, content=token.markup)
    return tokens


def _is_false_emphasis(tokens: list[Token], open_index: int, close_index: int) -> bool:
    marker = tokens[open_index].markup
    if marker == "__":
        return close_index == open_index + 2 and tokens[open_index + 1].content.isidentifier()
    previous_char = tokens[open_index - 1].content[-1:] if open_index else ""
    next_char = tokens[close_index + 1].content[:1] if close_index + 1 < len(tokens) else ""
    return bool(
        (marker in ("*", "**") and re.match(r"[\w/)\]]", previous_char, re.ASCII))
        or (marker == "*" and re.match(r"[\w/]", next_char, re.ASCII))
    )


def _render_table(table: TableBlock, theme: Theme, width: int) -> Iterator[Text]:
    column_count = max(map(len, (table.columns, *table.rows)))
    header_cells, *body_rows = (
        [render_inline(cell, theme) if table.is_markdown else style_text(cell) for cell in row]
        + [Text()] * (column_count - len(row))
        for row in (table.columns, *table.rows)
    )
    for cell in header_cells:
        cell.stylize_before("bold")
    preferred_widths = [
        max(row[n].cell_len for row in (header_cells, *body_rows)) for n in range(column_count)
    ]
    widths = _fit_column_widths(
        preferred_widths, width - len(MARGIN) - len(_GUTTER) * (column_count - 1)
    )
    if widths is None:  # too narrow for columns: each row becomes a list of fields
        for index, row in enumerate(body_rows or [header_cells]):
            yield from [Text()] * bool(index)
            for name, cell in zip(header_cells, row, strict=True):
                if cell:
                    yield from wrap_text(name + ": " + cell if name and body_rows else cell, width)
        return
    if any(header_cells):
        yield from _render_table_row(header_cells, widths, table.right_aligned_columns)
        separator = _GUTTER if all(header_cells) else "─" * len(_GUTTER)
        yield style_text(
            MARGIN + separator.join("─" * column_width for column_width in widths), theme.faint
        )
    for row in body_rows:
        yield from _render_table_row(row, widths, table.right_aligned_columns)


def _fit_column_widths(preferred_widths: list[int], total_width: int) -> list[int] | None:
    """Cap `preferred_widths` to fit `total_width`; return None below `_MIN_COLUMN_WIDTH`."""
    for max_width in range(max(total_width, 0), _MIN_COLUMN_WIDTH - 1, -1):
        if (
            sum(widths := [min(column_width, max_width) for column_width in preferred_widths])
            <= total_width
        ):
            return widths
    return None


def _render_table_row(
    cells: list[Text], widths: list[int], right_aligned_columns: Sequence[int]
) -> Iterator[Text]:
    columns = (
        wrap_text(cell, column_width, "") for cell, column_width in zip(cells, widths, strict=True)
    )
    for parts in zip_longest(*columns, fillvalue=Text()):
        row = Text(MARGIN)
        for index, (part, column_width) in enumerate(zip(parts, widths, strict=True)):
            padding = " " * (column_width - part.cell_len)
            row += Text.assemble(
                *((padding, part) if index in right_aligned_columns else (part, padding)), _GUTTER
            )
        row.rstrip()
        yield row
