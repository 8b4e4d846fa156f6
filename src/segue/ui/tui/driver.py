"""Textual driver that reads and writes through `RawTerminal`.

Textual's default driver polls while idle, cannot query the background color, and treats a pasted
newline as Enter if the paste is not bracketed or contains an escape character.
"""

import asyncio
import contextlib
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any

from textual import constants, events
from textual._xterm_parser import XTermParser  # Textual has no public input parser
from textual.app import App
from textual.driver import Driver

from segue.ui import synchronize_frame
from segue.ui.paste_detection import PasteDetector
from segue.ui.terminal import RawTerminal, get_window_size

_ESCAPE_DELAY_SECONDS = 0.03  # between two reads of the same escape sequence
_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
_NEWLINE_KEYS_PATTERN = r"\x1b\r|\x1b\[27;2;13~|\x1b\[13;2u"  # Alt+Enter and Shift+Enter


class TerminalDriver(Driver):
    def __init__(self, app: App[Any], *, terminal: RawTerminal, **options: Any) -> None:
        super().__init__(app, **options)
        self._textual_app, self._event_loop = app, asyncio.get_running_loop()
        constants.ESCAPE_DELAY = _ESCAPE_DELAY_SECONDS  # type: ignore[misc]
        self._terminal, self._parser = terminal, XTermParser()
        self._partial_paste = ""  # an unterminated bracketed paste, including its start marker
        self._paste_detector = PasteDetector()

    def write(self, data: str) -> None:
        if not self._terminal.is_suspended:
            self._terminal.write(synchronize_frame(data))

    def start_application_mode(self) -> None:
        self._terminal.write("\x1b[?25l\x1b[?7l")  # no cursor, no wrapping
        self._event_loop.add_signal_handler(signal.SIGWINCH, self._post_resize)
        self._event_loop.add_reader(sys.__stdin__ or 0, self._read_input)
        self._post_resize()
        while self._terminal.startup_input:
            self._feed_input(self._terminal.startup_input.pop(0))
            self._paste_detector.end_paste()

    def disable_input(self) -> None:
        self._event_loop.remove_reader(sys.__stdin__ or 0)

    def stop_application_mode(self) -> None:
        self.disable_input()
        self._event_loop.remove_signal_handler(signal.SIGWINCH)

    @contextlib.contextmanager
    def release_terminal(self) -> Iterator[None]:
        """Release the terminal to another program during the block. Sessions keep running."""
        self.stop_application_mode()
        try:
            with self._terminal.suspend_raw_mode():
                yield
        finally:
            self.start_application_mode()
            self._textual_app.screen.refresh()

    def _post_resize(self) -> None:
        self._textual_app.post_message(events.Resize.from_dimensions(get_window_size(), None))

    def _read_input(self) -> None:
        self._feed_input(self._terminal.read())
        if self._terminal.closed:
            self.disable_input()
            self._textual_app.exit(128 + signal.SIGHUP)

    def _feed_input(self, text: str) -> None:
        text, self._partial_paste = self._partial_paste + text, ""
        while text:
            key_text, start_marker, remainder = text.partition(_PASTE_START)
            self._parse_keys(key_text)
            pasted_text, end_marker, text = remainder.partition(_PASTE_END)
            if end_marker:
                self._textual_app.post_message(events.Paste(pasted_text))
            else:
                self._partial_paste = start_marker + pasted_text

    def _parse_keys(self, text: str) -> None:
        if pasted_text := self._paste_detector.extract_paste(text):
            self._textual_app.post_message(events.Paste(pasted_text))
        if text := text[len(pasted_text) :]:
            for message in self._parser.feed(re.sub(_NEWLINE_KEYS_PATTERN, "\n", text)):
                self._textual_app.post_message(message)
        if "\x1b" in text:
            self._event_loop.call_later(_ESCAPE_DELAY_SECONDS * 1.1, self._flush_parser)

    def _flush_parser(self) -> None:
        for message in self._parser.tick():
            self._textual_app.post_message(message)
