"""Box borders, and expandable cards that display a tool call's arguments and result."""

from collections.abc import Iterable, Iterator

import msgspec
from rich.text import Text

from segue.core.text import format_count, replace_surrogates
from segue.ui import rendering
from segue.ui.blocks import ToolCallBlock
from segue.ui.rendering import MARGIN, crop_text, style_text
from segue.ui.rendering.code import render_diff
from segue.ui.rendering.text import wrap_text
from segue.ui.theme import Theme

BORDER_WIDTH = 4  # cells that the left and right borders occupy in each row
_MAX_DETAIL_CHARS = 20_000


def render_horizontal_border(corners: str, label: Text, style: str, width: int) -> Text:
    """Return a horizontal box border of `width` cells, with `corners` and an optional `label`."""
    label = Text.assemble(" ", crop_text(label, width - 6), " ") if label else label
    line = "─" * (width - label.cell_len - 3)
    return Text.assemble((f"{corners[0]}─", style), label, (line + corners[1], style))


def add_side_borders(rows: Iterable[Text], style: str, width: int) -> Iterator[Text]:
    for row in rows:
        padding = " " * (width - BORDER_WIDTH - row.cell_len)
        yield Text.assemble(("│ ", style), row, padding, (" │", style))


def format_fields(value: object) -> str:
    """Format `value`, a call's arguments or result, as lines limited to `_MAX_DETAIL_CHARS`."""
    if isinstance(value, str) and value.startswith('{"'):
        try:
            value = msgspec.json.decode(replace_surrogates(value))
        except (ValueError, RecursionError):
            return _truncate_middle(str(value))
    if not isinstance(value, dict):
        return _truncate_middle(str(value))
    non_empty_fields = {
        name: item for name, item in value.items() if item != "" and item is not False
    }
    texts = ((name, str(item).rstrip()) for name, item in non_empty_fields.items())
    return _truncate_middle(
        "\n".join(name + (":\n" if "\n" in text else ": ") + text for name, text in texts)
    )


def render_card(
    call: ToolCallBlock,
    arguments_text: str,
    result_text: str,
    theme: Theme,
    width: int,
    *,
    is_expanded: bool,
) -> Iterator[Text]:
    heading = next(rendering.render_block(call, theme, width - 2))
    yield heading + style_text(" ▾" if is_expanded else " ▸", theme.faint)
    if not is_expanded:
        rows = rendering.render_block(call, theme, width)
        next(rows)
        yield from rows
        return
    box_width = width - len(MARGIN)
    sections = [
        (
            "change",
            render_diff(call.diff, theme, box_width - BORDER_WIDTH, should_show_file_names=False),
        )
        if call.diff
        else ("arguments", _render_lines(arguments_text, "", box_width - BORDER_WIDTH)),
        (
            "result",
            _render_lines(result_text or call.output, theme.muted, box_width - BORDER_WIDTH),
        ),
    ]
    for corners, (name, body) in zip(("╭╮", "├┤"), sections, strict=True):
        yield Text(MARGIN) + render_horizontal_border(
            corners, style_text(name, theme.muted), theme.faint, box_width
        )
        yield from (Text(MARGIN) + row for row in add_side_borders(body, theme.faint, box_width))
    yield Text(MARGIN) + render_horizontal_border("╰╯", Text(), theme.faint, box_width)


def _render_lines(text: str, style: str, width: int) -> Iterator[Text]:
    for line in text.rstrip().split("\n"):
        yield from wrap_text(style_text(line.removesuffix("\r"), style), width, "")


def _truncate_middle(text: str) -> str:
    if (omitted_count := len(text) - _MAX_DETAIL_CHARS) <= 0:
        return text
    omission_notice = f"\n… {format_count(omitted_count, 'more character')}; see /history\n"
    return text[: _MAX_DETAIL_CHARS // 2] + omission_notice + text[-_MAX_DETAIL_CHARS // 2 :]
