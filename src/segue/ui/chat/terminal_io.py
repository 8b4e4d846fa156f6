"""prompt_toolkit input and output adapters for `RawTerminal`, which owns the terminal modes."""

import contextlib
import os
import sys
from contextlib import AbstractContextManager

from prompt_toolkit.data_structures import Size
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.input.vt100_parser import Vt100Parser
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys
from prompt_toolkit.output.vt100 import Vt100_Output

from segue.ui import ERASE_DOWN, synchronize_frame
from segue.ui.paste_detection import PasteDetector
from segue.ui.terminal import RawTerminal, get_window_size

# A standalone Esc is remapped to F24, or prompt_toolkit would wait for an Alt+key sequence.
ESCAPE = Keys.F24


class TerminalInput(Vt100Input):
    def __init__(self, terminal: RawTerminal) -> None:
        super().__init__(sys.stdin)
        self._terminal = terminal
        self._keys: list[KeyPress] = []
        self._parser = Vt100Parser(self._keys.append)
        self._paste_detector = PasteDetector()

    def take_startup_keys(self) -> list[KeyPress]:
        chunks, self._terminal.startup_input = self._terminal.startup_input, []
        keys = []
        for text in chunks:
            keys += self._parse_keys(text)
            self._paste_detector.end_paste()
        return keys

    def read_keys(self) -> list[KeyPress]:
        return self._parse_keys(self._terminal.read())

    def flush_keys(self) -> list[KeyPress]:
        self._parser.flush()
        keys = self._drain_keys()
        return [KeyPress(ESCAPE, "") if press.key == Keys.Escape else press for press in keys]

    @property
    def closed(self) -> bool:
        return self._terminal.closed

    def raw_mode(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def cooked_mode(self) -> AbstractContextManager[None]:
        return self._terminal.suspend_raw_mode()

    def _drain_keys(self) -> list[KeyPress]:
        keys = self._keys.copy()
        self._keys.clear()
        return keys

    def _parse_keys(self, text: str) -> list[KeyPress]:
        self._parser.feed(text)
        keys = self._drain_keys()
        # One key per character means that `text` contains no escape sequence or bracketed paste.
        if len(keys) == len(text) and (pasted_text := self._paste_detector.extract_paste(text)):
            return [KeyPress(Keys.BracketedPaste, pasted_text), *keys[len(pasted_text) :]]
        return keys


class FrameBufferedOutput(Vt100_Output):
    """Buffers each frame and writes it in a single synchronized update."""

    def __init__(self, terminal: RawTerminal) -> None:
        super().__init__(sys.stdout, _get_size, os.environ.get("TERM"), enable_cpr=False)
        self._terminal = terminal
        self._parts: list[str] = []
        self._frame_size: Size | None = None  # set only during a frame

    def begin_frame(self) -> None:
        self._frame_size = _get_size()

    def end_frame(self) -> None:
        self._frame_size = None
        self.flush()

    def get_size(self) -> Size:
        """Return the size, fixed during a frame because a mid-frame resize would split rows."""
        return self._frame_size or _get_size()

    def write_raw(self, data: str) -> None:
        self._parts.append(data)

    def write(self, data: str) -> None:
        self._parts.append(data.replace("\x1b", "?"))

    def flush(self) -> None:
        if self._terminal.is_suspended:  # prompt_toolkit erases on resize even while suspended
            self._parts = []
        elif self._parts and not self._frame_size:
            self._terminal.write(synchronize_frame("".join(self._parts)))
            self._parts = []

    def erase_down(self) -> None:
        self.write_raw(ERASE_DOWN)

    def enable_bracketed_paste(self) -> None:
        pass

    def disable_bracketed_paste(self) -> None:
        pass


def _get_size() -> Size:
    column_count, row_count = get_window_size()
    return Size(rows=row_count, columns=column_count)
