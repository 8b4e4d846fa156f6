"""Live transcript rendering for `segue ask` when stdout is a terminal."""

import asyncio
import contextlib
import logging
import os
import shutil
import sys
import termios
import time
import tty
from collections.abc import Iterable, Iterator

from rich.text import Text

from segue.config.settings import DefaultsConfig
from segue.core.events import Answer, Event, HandedOff, Question, Result
from segue.ui import ERASE_DOWN, PROMPT, rendering, synchronize_frame
from segue.ui.dialogs import ChoiceDialog, InputLine
from segue.ui.frame_scheduler import FrameScheduler
from segue.ui.os_integration import read_input
from segue.ui.rendering import crop_text, encode_ansi, style_text
from segue.ui.rendering.text import wrap_text
from segue.ui.theme import get_theme
from segue.ui.transcript import Transcript

_CANCEL_KEYS = ("", "\x04", "\x1b")  # EOF, Ctrl+D and Esc


class LiveFrontend:
    """Prints finished blocks once, and redraws the live blocks and a spinner below them."""

    def __init__(self, defaults: DefaultsConfig, target: str) -> None:
        self._transcript, self._theme_setting = Transcript(), defaults.theme
        self._transcript.should_show_reasoning = defaults.show_reasoning
        self._update_theme(target)
        self._start_time = time.monotonic()
        self._tail_height = 0  # in rows; the cursor is on the row below the tail
        self._dialog: ChoiceDialog | None = None
        self._line = InputLine()  # input typed while a dialog is open
        self._scheduler = FrameScheduler(self._draw_frame)
        self._scheduler.request_frame(0)

    def show_event(self, event: Event) -> None:
        if isinstance(event, HandedOff):
            self._update_theme(event.handoff.target)
        self._transcript.show_event(event)
        if isinstance(event, Result):
            self.close()
        else:
            self._scheduler.request_frame()

    def close(self) -> None:
        self._write_frame(())

    async def ask_question(self, question: Question) -> Answer | None:
        self._transcript.add_blocks(question)
        dialog = self._dialog = ChoiceDialog(question)
        dialog.is_printed = True
        choice_rows = [*rendering.render_choice_list(question, self._theme, _get_width())]
        if len(choice_rows) + 3 > _get_max_rows():
            self._transcript.add_blocks(*dialog.take_overflow_blocks())
        with _enter_cbreak_mode():
            reader_task = asyncio.create_task(self._read_answer(dialog))
            try:
                self._draw_frame()
                key = await dialog.result
            finally:
                reader_task.cancel()
                self._dialog, self._line = None, InputLine()
                self._write_frame(())
                await asyncio.wait([reader_task])
        if not (choice := dialog.find_choice(key or "")):
            return None
        needs_text = choice.takes_text and not dialog.answer_text
        answer_label = style_text(dialog.answer_text or choice.label)
        rows = wrap_text(answer_label, _get_width(), style_text(PROMPT, self._theme.accent))
        _write_stdout("\n".join(map(encode_ansi, rows)) + (": " if needs_text else "\n"))
        text = await read_input() if needs_text else dialog.answer_text
        self._scheduler.request_frame(0)
        return Answer(choice.key, text.strip())

    async def _read_answer(self, dialog: ChoiceDialog) -> None:
        line = self._line
        while (keys := await read_input()) not in _CANCEL_KEYS:
            for key in "" if keys.startswith("\x1b") else keys:
                if key == "\n" and dialog.submit_draft(line.text, lambda: None):
                    return
                was_armed = dialog.is_armed
                dialog.reset_armed_state()
                if key.isprintable():
                    line.text += key
                else:  # there is no prompt to submit, so Enter clears the line
                    line.text = line.text[:-1] if key in "\x7f\b" else ""
                if was_armed:
                    dialog.set_pending_key(line.text, lambda: None)
            self._draw_frame()
        dialog.close(None)

    def _update_theme(self, target: str) -> None:
        self._theme = get_theme(target.partition(":")[0], self._theme_setting)

    def _draw_frame(self) -> None:
        if dialog := self._dialog:
            choice_rows = dialog.render_choices(self._theme, _get_width(), draft=self._line.text)
            input_row = style_text(PROMPT, self._theme.accent) + style_text(
                self._line.text[2 - _get_width() :]
            )
            self._write_frame([*choice_rows, crop_text(input_row, _get_width())])
        else:
            self._write_frame(self._render_tail() if _can_redraw() else ())
        if not (dialog and (dialog.is_armed or self._line.text)):
            self._scheduler.request_frame(rendering.SPINNER_INTERVAL_SECONDS)

    def _render_tail(self) -> Iterator[Text]:
        for block in self._transcript.get_live_blocks():
            yield from rendering.render_block(block, self._theme, _get_width())
        elapsed_seconds = time.monotonic() - self._start_time
        yield from (
            Text(),
            rendering.render_spinner(elapsed_seconds, "ctrl+c stops", self._theme, _get_width()),
        )

    def _write_frame(self, tail: Iterable[Text]) -> None:
        self._scheduler.cancel_frame()
        lines, finished_blocks = list[str](), self._transcript.finished_blocks
        while finished_blocks:
            lines += rendering.render_block_as_ansi(
                finished_blocks.popleft(), self._theme, _get_width()
            )
        tail_rows = [encode_ansi(row) for row in tail][-_get_max_rows() :]
        erase_sequence = f"\r\x1b[{self._tail_height}A{ERASE_DOWN}" if self._tail_height else ""
        if frame := erase_sequence + "".join(line + "\n" for line in (*lines, *tail_rows)):
            _write_stdout(synchronize_frame(frame))
        self._tail_height = len(tail_rows)


def _get_width() -> int:
    return shutil.get_terminal_size().columns - 1


def _get_max_rows() -> int:
    return max(shutil.get_terminal_size().lines - 2, 1)


def _write_stdout(text: str) -> None:
    with contextlib.suppress(OSError):  # raised after a terminal hangup
        sys.stdout.write(text)
        sys.stdout.flush()


def _can_redraw() -> bool:
    """Return False in a background job or under -v, where a redraw would corrupt other output."""
    with contextlib.suppress(OSError):
        is_foreground = os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
        return is_foreground and not logging.getLogger("segue").isEnabledFor(logging.INFO)
    return False


@contextlib.contextmanager
def _enter_cbreak_mode() -> Iterator[None]:
    original_attributes = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSANOW, original_attributes)
