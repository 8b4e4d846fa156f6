"""Scrollable transcript of the full-screen app.

A position is a block index and a row within that block, not a row offset from the start. Only
visible blocks are therefore rendered, and appended blocks do not move the viewport.
"""

import itertools
import time
from collections.abc import Iterator

from msgspec import Struct
from rich.text import Text

from segue.core import events
from segue.ui import rendering
from segue.ui.blocks import Block, NoticeBlock, ToolCallBlock, UserMessageBlock
from segue.ui.markdown import BlankLineBlock
from segue.ui.theme import Theme
from segue.ui.transcript import Transcript
from segue.ui.tui.cards import format_fields, render_card

MAX_BLOCKS = 10_000
_MAX_CHARACTERS = 4_000_000
_RENDER_BUDGET_SECONDS = 0.005  # per block per frame, so that a large block does not delay input
_EVICTION_NOTICE = NoticeBlock("… earlier output is no longer on the screen; see /history", "quiet")

RowPosition = tuple[int, int]  # (block index, row within the block)


class LazyRowBuffer:
    """Buffers rows from an iterator in time-limited batches."""

    def __init__(self, source: Iterator[Text]) -> None:
        self.rows: list[Text] = []
        self.is_complete = False
        self._source = source

    def render_more_rows(self) -> None:
        deadline = time.monotonic() + _RENDER_BUDGET_SECONDS
        while not self.is_complete and time.monotonic() < deadline:
            self.rows += (batch := list(itertools.islice(self._source, 50)))
            self.is_complete = len(batch) < 50


class _ScrollbackItem(Struct, frozen=True):
    block: Block
    arguments_text: str = ""  # this and `result_text` are set only for tool calls
    result_text: str = ""

    @property
    def size(self) -> int:
        return len(repr(self))


class Scrollback(Transcript):
    """A transcript that retains its most recent finished blocks for scrolling."""

    def __init__(self) -> None:
        super().__init__()
        self.top_position: RowPosition | None = None  # None: the viewport follows the end
        self.is_fully_rendered = True  # every visible block is completely rendered
        self._items: dict[int, _ScrollbackItem] = {}
        self._first_index = self._end_index = self._character_count = 0
        self._live_blocks: list[Block] = []
        self._arguments: dict[str, str] = {}
        self._call_details = ("", "")  # (arguments, result) of the finishing call
        self._should_expand_all = False
        self._toggled_indexes: set[int] = set()
        self._row_buffers: dict[int, tuple[object, LazyRowBuffer]] = {}  # visible blocks only
        self._theme_and_width, self._height = (Theme(), 80), 1
        self._visible_positions: list[RowPosition] = []

    def show_event(self, event: events.Event) -> None:
        if isinstance(event, events.ToolStarted):
            self._arguments[event.id] = format_fields(event.arguments)
        elif isinstance(event, events.ToolFinished):
            self._call_details = (self._arguments.pop(event.id, ""), format_fields(event.text))
        super().show_event(event)
        self._call_details = ("", "")

    def finish_live_blocks(self) -> None:
        super().finish_live_blocks()
        self._arguments.clear()

    def add_blocks(self, *blocks: Block, group: object = None) -> None:
        super().add_blocks(*blocks, group=group)
        while self.finished_blocks:
            block = self.finished_blocks.popleft()
            self._append_item(
                _ScrollbackItem(block, *self._call_details)
                if isinstance(block, ToolCallBlock)
                else _ScrollbackItem(block)
            )

    def clear_blocks(self) -> list[Block]:
        """Remove all blocks, and return those that were added after the last user message."""
        reversed_blocks = (
            self._items[n].block for n in reversed(range(self._first_index, self._end_index))
        )
        recent_blocks = list(
            itertools.takewhile(
                lambda block: not isinstance(block, UserMessageBlock), reversed_blocks
            )
        )
        self._items, self._toggled_indexes, self._character_count = {}, set(), 0
        self._first_index = self._end_index = 0
        self.top_position = None
        return list(
            itertools.dropwhile(
                lambda block: isinstance(block, BlankLineBlock), reversed(recent_blocks)
            )
        )

    def render_viewport(self, theme: Theme, width: int, height: int) -> list[Text]:
        self._theme_and_width, self._height = (theme, width), height
        self._live_blocks = self.get_live_blocks()
        if self.top_position:
            self._visible_positions = list(
                itertools.islice(self._iter_positions_down(self.top_position), height + 1)
            )
            if (
                len(self._visible_positions) <= height
                and self._get_row_buffer(self._last_index).is_complete
            ):
                self.top_position = None
        if not self.top_position:
            self._visible_positions = list(
                itertools.islice(self._iter_positions_up((self._last_index + 1, 0)), height)
            )[::-1]
        del self._visible_positions[height:]
        self._row_buffers = {
            index: self._row_buffers[index] for index, _ in self._visible_positions
        }
        self.is_fully_rendered = all(
            row_buffer.is_complete for _, row_buffer in self._row_buffers.values()
        )
        for _, row_buffer in self._row_buffers.values():
            row_buffer.render_more_rows()  # for the next frame
        return [self._row_buffers[index][1].rows[row] for index, row in self._visible_positions]

    def scroll_rows(self, row_count: int) -> None:
        """Move the viewport down by `row_count`, or up if `row_count` is negative."""
        if start := self.top_position or next(iter(self._visible_positions), None):
            positions = (
                self._iter_positions_up(start)
                if row_count < 0
                else self._iter_positions_down(start)
            )
            self.top_position = [
                start,
                *itertools.islice(positions, abs(row_count) + (row_count > 0)),
            ][-1]

    def scroll_pages(self, page_count: int) -> None:
        self.scroll_rows(page_count * max(self._height - 2, 1))

    def toggle_cards(self) -> None:
        self._should_expand_all, self._toggled_indexes = not self._should_expand_all, set()

    def toggle_card(self, y: int) -> None:
        """Expand or collapse the card at viewport row `y` without moving the rows above it."""
        index = self._visible_positions[y][0] if 0 <= y < len(self._visible_positions) else -1
        if index in self._items and isinstance(self._items[index].block, ToolCallBlock):
            self._toggled_indexes ^= {index}
            self.top_position = min(self._visible_positions[0], (index, 0))

    @property
    def _last_index(self) -> int:
        return self._end_index + len(self._live_blocks) - 1

    def _append_item(self, item: _ScrollbackItem) -> None:
        self._items[self._end_index] = item
        self._end_index, self._character_count = (
            self._end_index + 1,
            self._character_count + item.size,
        )
        while len(self._items) > MAX_BLOCKS or (
            self._character_count > _MAX_CHARACTERS and len(self._items) > 1
        ):
            self._character_count -= self._items.pop(self._first_index).size
            self._toggled_indexes.discard(self._first_index)
            self._first_index += 1

    def _iter_positions_down(self, start: RowPosition) -> Iterator[RowPosition]:
        for index in range(max(start[0], self._first_index - 1, 0), self._last_index + 1):
            row_count = len(self._get_row_buffer(index).rows)
            first_row = max(min(start[1], row_count - 1), 0) if index == start[0] else 0
            yield from ((index, row) for row in range(first_row, row_count))

    def _iter_positions_up(self, start: RowPosition) -> Iterator[RowPosition]:
        for index in range(min(start[0], self._last_index), max(self._first_index - 1, 0) - 1, -1):
            row_count = len(self._get_row_buffer(index).rows)
            end = min(start[1], row_count) if index == start[0] else row_count
            yield from ((index, row) for row in reversed(range(end)))

    def _get_row_buffer(self, index: int) -> LazyRowBuffer:
        is_live = index >= self._end_index
        item = (
            _ScrollbackItem(self._live_blocks[index - self._end_index])
            if is_live
            else self._items.get(index)
        )
        item = item or _ScrollbackItem(_EVICTION_NOTICE)
        is_expanded = self._should_expand_all != (index in self._toggled_indexes)
        cache_key = (item, self._theme_and_width, is_expanded, is_live)
        if index not in self._row_buffers or self._row_buffers[index][0] != cache_key:
            if isinstance(item.block, ToolCallBlock) and not is_live:
                rows = render_card(
                    item.block,
                    item.arguments_text,
                    item.result_text,
                    *self._theme_and_width,
                    is_expanded=is_expanded,
                )
            else:
                rows = rendering.render_block(item.block, *self._theme_and_width)
            self._row_buffers[index] = (cache_key, row_buffer := LazyRowBuffer(rows))
            row_buffer.render_more_rows()
        return self._row_buffers[index][1]
