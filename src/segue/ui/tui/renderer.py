"""Renders a frame: the sidebar, the conversation, the question box and the input box."""

import itertools
import time

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.geometry import Size

from segue.ui import PLACEHOLDER, PROMPT, QUIT_HINT, rendering
from segue.ui.dialogs import ChoiceDialog, TextInputDialog, render_menu
from segue.ui.frame_scheduler import FrameScheduler
from segue.ui.rendering import MARGIN, crop_text, style_text
from segue.ui.status import render_status_line
from segue.ui.terminal import RawTerminal, get_window_size
from segue.ui.theme import Theme, get_theme
from segue.ui.tui.cards import BORDER_WIDTH, add_side_borders, render_horizontal_border
from segue.ui.tui.question_box import QuestionBox
from segue.ui.tui.scrollback import Scrollback
from segue.ui.tui.sidebar import ClickTarget, render_sidebar, render_title_bar
from segue.ui.tui.state import AppState
from segue.ui.tui.widgets import RowsWidget

CSS = """
Screen { overflow: hidden; }
Screen, RowsWidget, InputEditor { background: ansi_default; color: ansi_default; }
#sidebar { height: 100%; }
#lower { height: 1fr; }
#status { height: 1; }
#left { width: 4; }
#right { width: 3; }
InputEditor { padding: 0; scrollbar-size: 0 0; }
InputEditor .text-area--cursor, InputEditor .text-area--selection {
    background: ansi_default !important; color: ansi_default !important; text-style: reverse;
}
InputEditor .text-area--placeholder { color: ansi_default; text-style: dim; }
"""
_MAX_MENU_ROWS = 12
_WELCOME_KEY_HINTS = (
    ("enter", "send, or steer a turn"),
    ("esc", "stop the turn"),
    ("ctrl+s", "switch model"),
    ("shift+tab", "change mode"),
    ("ctrl+n", "another session"),
    ("ctrl+p", "all commands"),
)


class FrameRenderer:
    """Draws an `AppState` into a fixed set of widgets, and maps mouse positions to content."""

    def __init__(self, state: AppState, terminal: RawTerminal, scheduler: FrameScheduler) -> None:
        self.size = Size(*get_window_size())  # set by the app before each frame
        self._state, self._terminal, self._scheduler = state, terminal, scheduler
        self._sidebar_preference: bool | None = None  # None: visible if the window is wide enough
        self._theme, self._width = Theme(), 80
        self._sidebar = RowsWidget("sidebar")
        self._upper_panel, self._lower_panel = RowsWidget("upper"), RowsWidget("lower")
        self._left_border, self._right_border = RowsWidget("left"), RowsWidget("right")
        self._status_bar = RowsWidget("status")
        self._input_container = Horizontal(self._left_border, state.editor, self._right_border)
        self._click_targets: list[ClickTarget] = []
        self._sidebar_cache_key: object = None
        self._question_box = QuestionBox(self._scheduler)
        self._question_y = 0  # the first row below the conversation

    @property
    def is_sidebar_visible(self) -> bool:
        min_width = 80 if self._sidebar_preference is None else 50
        return self.size.width >= min_width and self._sidebar_preference is not False

    def toggle_sidebar(self) -> None:
        self._sidebar_preference = not self.is_sidebar_visible

    def compose_widgets(self) -> ComposeResult:
        yield Horizontal(
            self._sidebar, Vertical(self._upper_panel, self._input_container, self._lower_panel)
        )
        yield self._status_bar

    def draw_sidebar(self) -> None:
        state = self._state
        column_count, line_count = self.size
        controller = state.session.presenter.controller
        server = controller.target.origin.server if controller.is_open else ""
        settings = (controller if controller.is_open else state.session_manager.project).settings
        self._theme = get_theme(server, settings.defaults.theme, self._terminal.background)
        width = min(max(column_count // 4, 24), 36) * self.is_sidebar_visible
        self._width = max(column_count - width - 1, 12)
        open_sessions = [(s, s.title, s.state, s.directory) for s in state.session_manager.sessions]
        sidebar_state = (
            open_sessions,
            state.session,
            state.session_manager.list_stored_sessions()[:line_count],
            time.time() // 60,
        )
        if self._sidebar_cache_key == (sidebar_state, self._theme, width, line_count):
            return
        self._sidebar_cache_key = (sidebar_state, self._theme, width, line_count)
        rows = (
            render_sidebar(state.session_manager, self._theme, width, line_count - 1)
            if width
            else []
        )
        self._click_targets = [target for _, target in rows]
        self._sidebar.styles.width = width
        self._sidebar.set_rows([row for row, _ in rows])

    def draw_session(self) -> None:
        state, theme, line_count = self._state, self._theme, self.size.height
        has_text_dialog = isinstance(state.dialog, TextInputDialog)
        border_style = theme.accent if has_text_dialog else theme.faint
        height = max(min(state.editor.wrapped_document.height, line_count // 3), 1)
        lower_rows = self._render_below_input(border_style)
        max_rows = max(line_count - height - len(lower_rows) - 1, 0)
        upper_rows = self._render_above_input(border_style, max_rows)
        upper_rows = self._render_conversation(max_rows - len(upper_rows)) + upper_rows
        self._upper_panel.set_rows(upper_rows[len(upper_rows) - max_rows :])
        prompt = style_text(PROMPT, f"bold {theme.accent}")
        self._left_border.set_rows(
            [
                style_text("│ ", border_style) + prompt,
                *[style_text("│", border_style)] * (height - 1),
            ]
        )
        self._right_border.set_rows([style_text(" │", border_style)] * height)
        self._lower_panel.set_rows(lower_rows)
        self._upper_panel.styles.height, self._input_container.styles.height = max_rows, height
        is_new_session = state.session.state == "new" and not has_text_dialog
        state.editor.placeholder = PLACEHOLDER if is_new_session else ""
        self._status_bar.set_rows(self._render_status())

    def handle_click(self, x: int, y: int) -> ClickTarget:
        if x < self._sidebar.size.width:
            return self._click_targets[y] if y < len(self._click_targets) else None
        self._state.session.scrollback.toggle_card(y - 1)
        return None

    def handle_wheel(self, y: int, row_count: int) -> None:
        self.scroll_rows(row_count, is_in_question=y >= self._question_y)

    def scroll_rows(self, row_count: int, *, is_in_question: bool) -> None:
        self._get_scroll_target(is_in_question).scroll_rows(row_count)

    def scroll_pages(self, page_count: int) -> None:
        self._get_scroll_target(True).scroll_pages(page_count)

    def _get_scroll_target(self, is_in_question: bool) -> QuestionBox | Scrollback:
        if (
            is_in_question
            and isinstance(self._state.dialog, ChoiceDialog)
            and self._question_box.is_overflowing
        ):
            return self._question_box
        return self._state.session.scrollback

    def _render_status(self) -> list[Text]:
        """Render the status line, which extends below the sidebar if `_width` is less than 80."""
        if (status := self._state.session.presenter.get_status()) is None:
            return []
        column_count = self.size.width - 1
        width = (self._width if self._width >= 80 else column_count) - len(MARGIN)
        return [Text(" " * (column_count - width)) + render_status_line(status, self._theme, width)]

    def _render_conversation(self, max_rows: int) -> list[Text]:
        state, self._question_y = self._state, max_rows
        if max_rows < 1:
            return []
        session, height = state.session, max_rows - 1
        previous_top = session.scrollback.top_position
        rows = session.scrollback.render_viewport(self._theme, self._width, height)
        if (
            not session.scrollback.is_fully_rendered
            or previous_top != session.scrollback.top_position
        ):
            self._scheduler.request_frame(0.001)
        if not rows and height >= len(_WELCOME_KEY_HINTS) + 4 and not state.dialog:
            rows = self._render_welcome(height)
        title = render_title_bar(
            state.session_manager,
            self._theme,
            self._width,
            is_sidebar_visible=self.is_sidebar_visible,
        )
        return [title, *rows, *[Text()] * (height - len(rows))]

    def _render_welcome(self, height: int) -> list[Text]:
        theme, indent = self._theme, " " * max((self._width - 33) // 2, 0)
        rows = [style_text(f"{indent}{'⇄':>9}  segue", f"bold {theme.accent}"), Text()]
        rows += [
            style_text(f"{indent}{key:>9}  ") + style_text(description, theme.muted)
            for key, description in _WELCOME_KEY_HINTS
        ]
        return [*[Text()] * ((height - len(rows)) // 2), *(crop_text(r, self._width) for r in rows)]

    def _render_above_input(self, border_style: str, max_rows: int) -> list[Text]:
        state, theme, width = self._state, self._theme, self._width
        presenter, dialog = state.session.presenter, state.dialog
        pending_rows = [
            row
            for block in presenter.get_pending_blocks()[-3:]
            for row in rendering.render_block(block, theme, width)
        ]
        top_border = render_horizontal_border("╭╮", Text(), border_style, width)
        if isinstance(dialog, TextInputDialog):
            title_rows = itertools.islice(
                dialog.render_heading(theme, width - BORDER_WIDTH), max_rows
            )
            return [Text(), top_border, *add_side_borders(title_rows, border_style, width)]
        if isinstance(dialog, ChoiceDialog):
            size = (width, max_rows - len(pending_rows) - 2)
            draft = "" if state.dialog_manager.dialog else state.editor.text
            box_rows = self._question_box.render_dialog(dialog, theme, size, draft)
            return [*[Text()] * (len(box_rows) < size[1]), *box_rows, *pending_rows, top_border]
        scroll_hint = style_text("↓ more below", theme.accent) + style_text(
            " · ctrl+end", theme.muted
        )
        scroll_hint.align("center", width)
        spacer = scroll_hint if state.session.scrollback.top_position else Text()
        return [
            spacer,
            *pending_rows,
            render_horizontal_border("╭╮", self._render_activity(), border_style, width),
        ]

    def _render_activity(self) -> Text:
        if not (busy_since := self._state.session.busy_since):
            return Text()
        self._scheduler.request_frame(rendering.SPINNER_INTERVAL_SECONDS)
        return rendering.render_spinner(
            time.monotonic() - busy_since, "esc stops", self._theme, self._width
        )

    def _render_below_input(self, border_style: str) -> list[Text]:
        state, theme, width = self._state, self._theme, self._width
        height = max(min(_MAX_MENU_ROWS, self.size.height // 2 - 2), 2)
        menu_rows, hint = list[Text](), Text()
        if isinstance(dialog := state.dialog, TextInputDialog):
            *menu_rows, hint = dialog.render_footer(
                state.editor.text, theme, width - BORDER_WIDTH, height
            )
            hint = hint[len(MARGIN) :]
        elif candidates := state.candidates:
            items = [(candidate.text, candidate.help) for candidate in candidates]
            menu_rows = list(
                render_menu(items, state.selected_index, theme, width - BORDER_WIDTH, height)
            )
        if state.is_quit_pending:
            hint = style_text(QUIT_HINT, theme.muted)
        return [
            *([render_horizontal_border("├┤", Text(), border_style, width)] if menu_rows else []),
            *add_side_borders(menu_rows, border_style, width),
            render_horizontal_border("╰╯", hint, border_style, width),
        ]
