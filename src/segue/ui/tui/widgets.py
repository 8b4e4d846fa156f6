"""Textual widgets. The widget count is constant, regardless of session length."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import TextArea

from segue.ui.dialogs import InputLine
from segue.ui.rendering.text import sanitize_text

_UNSTYLED = Style(color="default")
_SHELL_KEYS = {
    "ctrl+b": "cursor_left",
    "ctrl+f": "cursor_right",
    "alt+left": "cursor_word_left",
    "alt+right": "cursor_word_right",
    "alt+d": "delete_word_right",
    "ctrl+underscore": "undo",
}
_ACTIONS = {b.key: b.action for b in Binding.make_bindings(TextArea.BINDINGS)} | _SHELL_KEYS


class RowsWidget(Widget):
    """Displays pre-styled rows, so that no text is parsed as markup."""

    def __init__(self, name: str) -> None:
        super().__init__(id=name)
        self._rows: Sequence[Text] = ()
        self._strips: dict[int, Strip] = {}  # keyed by `id` of a row in `_rows`

    def set_rows(self, rows: Sequence[Text]) -> None:
        """Replace the content with `rows`, repainting only the rows that changed."""
        for y, (old_row, new_row) in enumerate(zip_longest(self._rows, rows)):
            if old_row is not new_row and old_row != new_row:
                self.refresh(Region(0, y, self.size.width, 1))
        self._strips = {id(row): self._strips[id(row)] for row in rows if id(row) in self._strips}
        self._rows = rows

    def render_line(self, y: int) -> Strip:
        if y >= len(self._rows):
            return Strip.blank(self.size.width, _UNSTYLED)
        if id(row := self._rows[y]) not in self._strips:
            segments = Text.assemble(row).render(self.app.console)
            self._strips[id(row)] = Strip(Segment.apply_style(segments, _UNSTYLED))
        return self._strips[id(row)].adjust_cell_length(self.size.width, _UNSTYLED)


class InputEditor(TextArea):
    """Edits the focused `InputLine`: a session's draft or a dialog's input."""

    def __init__(self, on_rewrap: Callable[[], None]) -> None:
        self.line, self._on_rewrap = InputLine(), on_rewrap
        super().__init__(compact=True, highlight_cursor_line=False)
        self.cursor_blink = self.match_cursor_bracket = False

    @property
    def text_before_cursor(self) -> str:
        return self.get_text_range((0, 0), self.cursor_location)

    def on_resize(self) -> None:
        self._on_rewrap()

    def attach_line(self, line: InputLine) -> None:
        if line is not self.line or line.text != self.text:
            self.line, line.text = line, _sanitize_input(line.text)
            self.load_text(line.text)
            self.move_cursor(line.cursor or self.document.end)

    def type_text(self, text: str, *, replace_length: int = 0) -> None:
        (row, column), end = sorted(self.selection)
        start = (row, max(column - replace_length, 0))
        self.move_cursor(self.replace(_sanitize_input(text), start, end).end_location)
        self._sync_line()

    async def apply_key(self, event: events.Key) -> None:
        """Apply the key `event` immediately, because Textual's queue could reorder keys."""
        if action := _ACTIONS.get(event.key):
            await self.run_action(action)
            self._sync_line()
        elif event.is_printable and event.character:
            self.type_text(event.character)

    def get_line(self, line_index: int) -> Text:
        row = super().get_line(line_index)
        if self.line.is_secret:
            row.plain = "•" * len(row)
        return row

    def _sync_line(self) -> None:
        self.line.text, self.line.cursor = self.text, self.cursor_location


def _sanitize_input(text: str) -> str:
    """Normalize newlines in `text` and escape control characters, keeping tabs for pasted code."""
    return "\t".join(map(sanitize_text, text.replace("\r\n", "\n").replace("\r", "\n").split("\t")))
