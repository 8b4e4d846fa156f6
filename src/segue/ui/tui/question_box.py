"""Scrollable box that displays an approval request or a question in full."""

from rich.text import Text

from segue.ui import ARM_DELAY_SECONDS
from segue.ui.dialogs import ChoiceDialog
from segue.ui.frame_scheduler import FrameScheduler
from segue.ui.rendering import MARGIN, crop_text, style_text
from segue.ui.theme import Theme
from segue.ui.tui.cards import BORDER_WIDTH, add_side_borders, render_horizontal_border
from segue.ui.tui.scrollback import LazyRowBuffer

_MIN_QUESTION_ROWS = 4  # if the choices leave fewer rows, they scroll with the question


class QuestionBox:
    def __init__(self, scheduler: FrameScheduler) -> None:
        self.is_overflowing = False
        self._scheduler = scheduler
        self._cache_key: object = None
        self._row_buffer = LazyRowBuffer(iter(()))
        self._top_row = self._viewport_height = 0

    def scroll_rows(self, row_count: int) -> None:
        self._top_row += row_count

    def scroll_pages(self, page_count: int) -> None:
        self.scroll_rows(page_count * max(self._viewport_height - 1, 1))

    def render_dialog(
        self, dialog: ChoiceDialog, theme: Theme, size: tuple[int, int], draft: str
    ) -> list[Text]:
        width, height = size
        spacer, *choice_rows, hint = dialog.render_choices(theme, width - BORDER_WIDTH, draft=draft)
        if not (dialog.is_armed or draft):
            self._scheduler.request_frame(ARM_DELAY_SECONDS)
        rows = self._render_heading(dialog, theme, width - BORDER_WIDTH)
        if height - 3 - len(choice_rows) < min(len(rows), _MIN_QUESTION_ROWS):
            rows, choice_rows = [*rows, *choice_rows], []
        viewport_height = self._viewport_height = max(height - 3 - len(choice_rows), 1)
        top_row = self._top_row = max(min(self._top_row, len(rows) - viewport_height), 0)
        self.is_overflowing = len(rows) > viewport_height
        if self.is_overflowing:
            position_text = (
                f"{MARGIN}↑↓ rows {top_row + 1} to {top_row + viewport_height} of {len(rows):,}"
            )
            spacer = crop_text(style_text(position_text, theme.warning), width - BORDER_WIDTH)
        return [
            render_horizontal_border("╭╮", Text(), theme.accent, width),
            *add_side_borders(
                [*rows[top_row : top_row + viewport_height], spacer, *choice_rows],
                theme.accent,
                width,
            ),
            render_horizontal_border("╰╯", hint[len(MARGIN) :], theme.accent, width),
        ]

    def _render_heading(self, dialog: ChoiceDialog, theme: Theme, width: int) -> list[Text]:
        if self._cache_key != (dialog, theme, width):
            self._cache_key, self._top_row = (dialog, theme, width), 0
            self._row_buffer = LazyRowBuffer(dialog.render_heading(theme, width))
        self._row_buffer.render_more_rows()
        if not self._row_buffer.is_complete:
            self._scheduler.request_frame(0.001)
        return self._row_buffer.rows
