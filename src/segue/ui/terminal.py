"""Terminal mode control, and a startup prompt that buffers input while segue is imported.

This module is on the critical path to the first prompt, so keep its imports minimal.
"""

import codecs
import contextlib
import os
import re
import select
import signal
import sys
import termios
import threading
import unicodedata
from collections.abc import Iterator

from segue.core.text import escape_control_characters
from segue.host.signals import get_stop_signals
from segue.ui import PROMPT, abbreviate_home
from segue.version import __version__

_ENABLE_MODES = "\x1b[?2004h"  # bracketed paste
# Also resets what an interrupted frame may leave: synchronized output, color, autowrap and cursor.
_RESET_MODES = "\x1b[?2004l\x1b[?2026l\x1b[0m\x1b[?7h\x1b[?25h"
_QUERY_BACKGROUND = "\x1b]11;?\x1b\\"
_BACKGROUND_REPLY_PATTERN = r"\x1b\]11;rgba?:((?:[0-9a-fA-F]{2,4}/?){3,4})(?:\x07|\x1b\\)"


def get_window_size() -> tuple[int, int]:
    """Return the terminal size as (columns, lines), or (80, 24) if it is unknown."""
    column_count = line_count = 0
    with contextlib.suppress(OSError):
        column_count, line_count = os.get_terminal_size()
    return column_count or 80, line_count or 24


class RawTerminal:
    """Context manager that puts the terminal in raw mode and restores its attributes on exit."""

    def __init__(self) -> None:
        self.background: str | None = None  # "dark" or "light" after the OSC 11 reply
        self.startup_input: list[str] = []
        self.is_suspended = False  # another program controls the terminal
        self.was_suspended = False  # since the last frame
        self.closed = False
        self.exit_messages: list[str] = []  # printed after the attributes are restored
        self._input_fd, self._output_fd = sys.stdin.fileno(), sys.stdout.fileno()
        self._original_attributes = termios.tcgetattr(self._input_fd)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def __enter__(self) -> "RawTerminal":
        for signal_number in get_stop_signals():
            signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))
        self._enable_modes()
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_modes()
        self.write("".join(f"{escape_control_characters(line)}\n" for line in self.exit_messages))

    @contextlib.contextmanager
    def suspend_raw_mode(self) -> Iterator[None]:
        self._restore_modes()
        self.is_suspended = self.was_suspended = True
        try:
            yield
        finally:
            self.is_suspended = False
            self._enable_modes()

    def write(self, text: str) -> None:
        remaining_bytes = memoryview(text.encode(errors="replace"))
        with contextlib.suppress(OSError):  # a hangup, which the next read detects
            while remaining_bytes:
                remaining_bytes = remaining_bytes[os.write(self._output_fd, remaining_bytes) :]

    def read(self) -> str:
        """Return the available input without blocking."""
        content = b""
        if select.select([self._input_fd], [], [], 0)[0]:
            with contextlib.suppress(OSError):
                content = os.read(self._input_fd, 2**16)
            self.closed = not content
        text = self._decode(content)
        return (
            re.sub(_BACKGROUND_REPLY_PATTERN, self._record_background, text)
            if "\x1b]" in text
            else text
        )

    @contextlib.contextmanager
    def show_startup_prompt(self, directory: str) -> Iterator[None]:
        """Show the prompt for `directory`, and echo input into `startup_input` during the block.

        The echo runs in the secondary thread and the imports in the main thread, because pyreqwest
        crashes after the thread that imported it has exited.
        """
        stop_read_fd, stop_write_fd = os.pipe()

        def echo_input() -> None:
            while (
                not self.closed
                and stop_read_fd not in select.select([self._input_fd, stop_read_fd], [], [])[0]
            ):
                self.startup_input.append(self.read())
                self.write(f"\r{PROMPT}{_get_echo_text(''.join(self.startup_input))}\x1b[K")

        self.write(f"{_QUERY_BACKGROUND}\r\x1b[K{_format_banner(directory)}\n\n{PROMPT}")
        (thread := threading.Thread(target=echo_input, daemon=True)).start()
        try:
            yield
        except BaseException:
            self.write("\r\x1b[K")
            raise
        finally:
            os.close(stop_write_fd)
            thread.join()
            os.close(stop_read_fd)

    def _enable_modes(self) -> None:
        with contextlib.suppress(termios.error):
            attributes = termios.tcgetattr(self._input_fd)
            attributes[0] &= ~(termios.IXON | termios.ICRNL | termios.INLCR | termios.IGNCR)
            attributes[3] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
            attributes[6][termios.VMIN], attributes[6][termios.VTIME] = 1, 0
            termios.tcsetattr(self._input_fd, termios.TCSANOW, attributes)
        self.write(_ENABLE_MODES)

    def _restore_modes(self) -> None:
        self.write(_RESET_MODES)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(self._input_fd, termios.TCSANOW, self._original_attributes)

    def _record_background(self, reply: re.Match[str]) -> str:
        channels = [int(channel[:2], 16) for channel in reply[1].split("/")[:3] if channel]
        self.background = "light" if sum(channels) > 3 * 127 else "dark"
        return ""


class AlternateScreenTerminal(RawTerminal):
    """A `RawTerminal` that also enables the alternate screen and mouse button reports.

    Mouse motion reports stay disabled, because they would use CPU time.
    """

    def _enable_modes(self) -> None:
        super()._enable_modes()
        self.write("\x1b[?1049h\x1b[H\x1b[?1000h\x1b[?1006h")

    def _restore_modes(self) -> None:
        self.write("\x1b[?1006l\x1b[?1000l\x1b[?1049l")
        super()._restore_modes()


def _format_banner(directory: str) -> str:
    details = (
        f"{__version__} · {escape_control_characters(abbreviate_home(directory))} · /help for keys"
    )
    return f"\x1b[1msegue\x1b[0;2m {details}\x1b[0m"


def _get_echo_text(input_text: str) -> str:
    """Return the prefix of `input_text` that is printable and fits one row, applying backspaces."""
    line = ""
    for key in input_text:
        used_columns = sum(
            2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in PROMPT + line
        )
        if key == "\x7f":
            line = line[:-1]
        elif key.isprintable() and used_columns + 2 < get_window_size()[0]:
            line += key
        else:
            break
    return line
