import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue.core import events
from segue.ui.blocks import DiffBlock, NoticeBlock
from segue.ui.theme import Theme
from segue.ui.tui.scrollback import MAX_BLOCKS, Scrollback


def render_viewport_text(scrollback, width=80, height=5):
    return [row.plain.strip() for row in scrollback.render_viewport(Theme(), width, height)]


@pytest.mark.slow
def test_oldest_blocks_are_replaced_by_eviction_notice():
    scrollback = Scrollback()
    scrollback.add_blocks(*(NoticeBlock(str(number)) for number in range(MAX_BLOCKS + 500)))
    assert render_viewport_text(scrollback)[-1] == str(MAX_BLOCKS + 499)
    scrollback.scroll_rows(-2 * MAX_BLOCKS)
    notice, oldest_row, *_ = render_viewport_text(scrollback)
    assert "earlier output" in notice
    assert oldest_row == "500"


def test_character_limit_evicts_large_blocks():
    scrollback = Scrollback()
    scrollback.add_blocks(NoticeBlock("oldest"), *(NoticeBlock("x" * 100_000) for _ in range(50)))
    assert len(scrollback.clear_blocks()) < 50


def test_large_block_is_rendered_over_several_frames():
    scrollback = Scrollback()
    scrollback.add_blocks(DiffBlock("@@ -0,0 +1,3000 @@\n" + "+line\n" * 3000))
    assert (last_row := render_viewport_text(scrollback)[-1]) != "3000 + line"
    while not scrollback.is_fully_rendered:  # the app requests no frame after this becomes true
        last_row = render_viewport_text(scrollback)[-1]
    assert last_row == "3000 + line"


@settings(max_examples=40)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=8), st.lists(st.integers(-9, 9)))
def test_scrolling_matches_flat_row_list(heights, offsets):
    scrollback = Scrollback()
    blocks = [[f"{n}.{row}" for row in range(height)] for n, height in enumerate(heights)]
    scrollback.add_blocks(*(NoticeBlock("\n".join(rows)) for rows in blocks))
    rows = ["", *(row for block in blocks for row in block)]
    top_index = max_top_index = max(len(rows) - 5, 0)
    for offset in [*offsets, 0]:
        assert render_viewport_text(scrollback) == rows[top_index : top_index + 5]
        assert (scrollback.top_position is None) == (top_index == max_top_index)
        scrollback.scroll_rows(offset)
        top_index = min(max(top_index + offset, 0), max_top_index)


def test_expanded_card_shows_arguments_and_truncated_result():
    scrollback, result = Scrollback(), "begin\n" + ("x" * 49 + "\n") * 2000 + "end"
    scrollback.show_event(events.ToolStarted("1", "search", {"pattern": "needle"}, "it"))
    scrollback.show_event(events.ToolFinished("1", "search", result, is_error=False))
    assert render_viewport_text(scrollback) == ["", "● search it ▸"]
    scrollback.toggle_card(1)
    while render_viewport_text(scrollback) and not scrollback.is_fully_rendered:
        pass
    expanded_text = "\n".join(render_viewport_text(scrollback, height=1000))
    for text in ("pattern: needle", "│ begin ", "80,009 more characters", "│ end "):
        assert text in expanded_text
