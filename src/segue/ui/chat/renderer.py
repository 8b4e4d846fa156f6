"""Renders the inline chat. Each frame prints finished blocks once and redraws the live area."""

import functools
import itertools
import os
import time
from collections.abc import Iterable, Iterator

from prompt_toolkit import layout
from prompt_toolkit.application import Application
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples, to_formatted_text
from prompt_toolkit.layout import processors
from prompt_toolkit.layout.screen import Screen as Cells
from prompt_toolkit.widgets import SearchToolbar
from rich.text import Text

from segue.ui import ARM_DELAY_SECONDS, ERASE_DOWN, PLACEHOLDER, PROMPT, QUIT_HINT, rendering
from segue.ui.blocks import Block
from segue.ui.chat.console import ChatConsole
from segue.ui.chat.terminal_io import FrameBufferedOutput
from segue.ui.dialogs import ChoiceDialog, Dialog, TextInputDialog, render_menu
from segue.ui.frame_scheduler import FrameScheduler
from segue.ui.rendering import MARGIN, crop_text, encode_ansi, style_text
from segue.ui.status import render_status_line
from segue.ui.theme import get_theme

_PRINT_BUDGET_SECONDS = 0.012  # per frame, so that input stays responsive under heavy output
_MAX_MENU_ROWS = 10


class ChatRenderer:
    def __init__(
        self, console: ChatConsole, output: FrameBufferedOutput, scheduler: FrameScheduler
    ) -> None:
        self._console, self._output, self._scheduler = console, output, scheduler
        self._theme, self._size = get_theme(""), output.get_size()
        self._fragments_above: StyleAndTextTuples = []
        self._fragments_below: StyleAndTextTuples = []
        self._unprinted_rows: Iterator[str] = iter(())  # remaining rows of the current block
        self._has_backlog = False
        self._last_draft = ""  # as rendered in the last frame
        self._last_frame: tuple[Cells, int, int] | None = None  # (cells, cursor x, cursor y)
        self.layout = self._create_layout()

    def on_before_frame(self, app: Application[None]) -> None:
        self._scheduler.cancel_frame()
        self._output.begin_frame()
        try:
            self._compose_frame(app)
        except Exception as error:  # exit, or every later frame would fail with no visible error
            if not app.is_done:
                app.exit(exception=error)

    def on_after_frame(self, app: Application[None]) -> None:
        self._output.end_frame()
        if cells := app.renderer.last_rendered_screen:
            self._last_frame = (cells, *cells.get_cursor_position(self.layout.current_window))

    def print_finished_blocks(self, app: Application[None], *, should_ignore_budget: bool) -> None:
        finished_blocks, lines = self._console.presenter.transcript.finished_blocks, []
        deadline = time.monotonic() + _PRINT_BUDGET_SECONDS
        self._has_backlog = True
        while self._has_backlog and (should_ignore_budget or time.monotonic() < deadline):
            if (line := next(self._unprinted_rows, None)) is not None:
                lines.append(line + "\n")
            elif finished_blocks:
                block, width = finished_blocks.popleft(), self._size.columns - 1
                self._unprinted_rows = rendering.render_block_as_ansi(block, self._theme, width)
            else:
                self._has_backlog = False
        if lines:
            app.renderer.erase()
            self._output.write_raw("".join(lines))
        if self._has_backlog:
            self._scheduler.request_frame(0)

    def _compose_frame(self, app: Application[None]) -> None:
        self._erase_stale_rows(app)
        self._update_theme()
        has_draft_changed = self._console.draft.text != self._last_draft
        self._last_draft = self._console.draft.text
        if has_draft_changed and self._has_backlog and not app.is_done:
            self._scheduler.request_frame(0)  # echo the key in its own frame, ahead of the backlog
        else:
            self.print_finished_blocks(app, should_ignore_budget=app.is_done)
        rows_below = [
            style_text("─" * (self._size.columns - 1), self._theme.faint),
            *self._render_below_input(),
        ]
        max_rows = self._size.rows - len(rows_below) - self._get_input_height() - 2
        self._fragments_above = _convert_to_fragments(self._render_above_input(max(max_rows, 1)))
        self._fragments_below = _convert_to_fragments(rows_below)

    def _erase_stale_rows(self, app: Application[None]) -> None:
        """Erase the startup prompt, or the rows of `app` that reflow added in a narrower window."""
        size, stale_row_count = self._output.get_size(), 0
        if app.render_counter == 1:
            stale_row_count = 1
        elif size.columns < self._size.columns and self._last_frame and self._was_reflowed():
            cells, x, y = self._last_frame
            last_columns = (_get_last_column(cells, row) for row in range(y))
            stale_row_count = sum(last_column // size.columns for last_column in (*last_columns, x))
            app.renderer.erase()
        if stale_row_count:
            self._output.write_raw(f"\r\x1b[{stale_row_count}A{ERASE_DOWN}")
        self._size, self._console.terminal.was_suspended = size, False

    def _was_reflowed(self) -> bool:
        """Return whether the terminal rewrapped lines on resize. Only xterm commonly truncates."""
        supports_reflow = "XTERM_VERSION" not in os.environ or "TMUX" in os.environ
        return supports_reflow and not self._console.terminal.was_suspended

    def _update_theme(self) -> None:
        if (controller := self._console.presenter.controller).is_open:
            server, theme_setting = (
                controller.target.origin.server,
                controller.settings.defaults.theme,
            )
            self._theme = get_theme(server, theme_setting, self._console.terminal.background)

    def _render_blocks(self, blocks: Iterable[Block]) -> list[Text]:
        width = self._size.columns - 1
        return [
            row for block in blocks for row in rendering.render_block(block, self._theme, width)
        ]

    def _render_above_input(self, max_rows: int) -> list[Text]:
        presenter, dialog = self._console.presenter, self._console.dialog
        self._console.update_busy_since()
        pending_rows = self._render_blocks(presenter.get_pending_blocks()[-3:])
        if dialog and not self._has_backlog:
            return self._render_dialog(dialog, pending_rows, max_rows)[-max_rows:]
        rows = (
            [] if self._has_backlog else self._render_blocks(presenter.transcript.get_live_blocks())
        )
        if busy_since := self._console.busy_since:
            elapsed_seconds, width = time.monotonic() - busy_since, self._size.columns - 1
            rows += [
                Text(),
                rendering.render_spinner(elapsed_seconds, "esc stops", self._theme, width),
            ]
            self._scheduler.request_frame(rendering.SPINNER_INTERVAL_SECONDS)
        return [*rows, *pending_rows, Text()][-max_rows:]

    def _render_dialog(self, dialog: Dialog, pending_rows: list[Text], max_rows: int) -> list[Text]:
        """Render `dialog`, and print it to the scrollback if its height exceeds `max_rows`."""
        theme, width, rows = self._theme, self._size.columns - 1, []
        if isinstance(dialog, ChoiceDialog):
            draft = self._console.draft.text
            rows = [*dialog.render_choices(theme, width, draft=draft), *pending_rows, Text()]
            if not (dialog.is_armed or draft):
                self._scheduler.request_frame(ARM_DELAY_SECONDS)
        heading_rows = list(itertools.islice(dialog.render_heading(theme, width), max_rows))
        if len(heading_rows) + len(rows) >= max_rows and (blocks := dialog.take_overflow_blocks()):
            self._console.presenter.add_blocks(*blocks)
            return [Text()]
        return [Text(), *heading_rows, *rows] if heading_rows else rows

    def _render_below_input(self) -> list[Text]:
        console, theme, width = self._console, self._theme, self._size.columns - 1
        height = max(min(_MAX_MENU_ROWS, self._size.rows // 2 - 1), 2)
        if isinstance(console.dialog, TextInputDialog):
            return console.dialog.render_footer(console.dialog_input.text, theme, width, height)
        if (state := console.draft.complete_state) and state.completions:
            items = [
                (completion.text, completion.display_meta_text) for completion in state.completions
            ]
            rows = list(render_menu(items, state.complete_index, theme, width, height - 1))
            overflow_text = f"{len(items) - len(rows)} more · " if len(items) > len(rows) else ""
            return [
                *rows,
                crop_text(style_text(f"{MARGIN}{overflow_text}tab completes", theme.faint), width),
            ]
        if console.is_quit_pending:
            return [crop_text(style_text(MARGIN + QUIT_HINT, theme.muted), width)]
        status = console.presenter.get_status()
        return [Text(MARGIN) + render_status_line(status, theme, width - 2)] if status else [Text()]

    def _get_input_height(self) -> int:
        max_rows, width = max(self._size.rows // 3, 1), max(self._size.columns - len(PROMPT), 1)
        lines = self.layout.current_buffer.document.lines if self.layout.current_buffer else []
        return min(sum(Text(line).cell_len // width + 1 for line in lines[:max_rows]), max_rows)

    def _create_layout(self) -> layout.Layout:
        console = self._console
        search_toolbar = SearchToolbar(
            backward_search_prompt=f"{MARGIN}history: ",
            forward_search_prompt=f"{MARGIN}history: ",
            ignore_case=True,
        )
        is_secret = Condition(lambda: console.is_input_secret)
        mask_processor = processors.ConditionalProcessor(
            processors.PasswordProcessor("•"), is_secret
        )
        draft_control = layout.BufferControl(
            console.draft,
            [
                processors.TabsProcessor(4, " ", " "),
                processors.AfterInput(self._render_placeholder),
            ],
            search_buffer_control=search_toolbar.control,
            preview_search=True,
        )
        dialog_input = layout.BufferControl(console.dialog_input, [mask_processor])
        containers: list[layout.AnyContainer] = [
            layout.Window(
                layout.FormattedTextControl(lambda: self._fragments_above), dont_extend_height=True
            ),
            layout.ConditionalContainer(
                self._create_input_window(draft_control), ~has_focus(console.dialog_input)
            ),
            layout.ConditionalContainer(
                self._create_input_window(dialog_input), has_focus(console.dialog_input)
            ),
            search_toolbar,
            layout.Window(
                layout.FormattedTextControl(lambda: self._fragments_below), dont_extend_height=True
            ),
        ]
        return layout.Layout(layout.HSplit(containers), focused_element=draft_control)

    def _create_input_window(self, control: layout.BufferControl) -> layout.Window:
        def get_line_prefix(line: int, wrap_count: int) -> StyleAndTextTuples:
            marker = MARGIN if line or wrap_count else PROMPT
            return _convert_to_fragments([style_text(marker, f"bold {self._theme.accent}")])

        return layout.Window(
            control,
            height=lambda: layout.Dimension(min=1, max=max(self._size.rows // 3, 1)),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=get_line_prefix,
        )

    def _render_placeholder(self) -> StyleAndTextTuples:
        console = self._console
        controller = console.presenter.controller
        if not controller.is_open or controller.session_log.info.messages or controller.is_busy:
            return []
        if console.draft.text or self.layout.is_searching:
            return []
        return _convert_to_fragments(
            [crop_text(style_text(PLACEHOLDER, self._theme.faint), self._size.columns - 4)]
        )


def _convert_to_fragments(rows: list[Text]) -> StyleAndTextTuples:
    return [part for row in rows for part in (("", "\n"), *_parse_ansi(encode_ansi(row)))][1:]


@functools.lru_cache(maxsize=128)
def _parse_ansi(row: str) -> StyleAndTextTuples:
    """Parse `row` into fragments, merging the per-character fragments of `ANSI` for speed."""
    runs = itertools.groupby(to_formatted_text(ANSI(row)), key=lambda fragment: fragment[0])
    return [(style, "".join(fragment[1] for fragment in run)) for style, run in runs]


def _get_last_column(cells: Cells, row: int) -> int:
    return max((x for x, cell in cells.data_buffer[row].items() if cell.char != " "), default=0)
