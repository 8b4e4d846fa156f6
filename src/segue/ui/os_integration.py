"""Signals, log redirection, child programs, the clipboard and stdin for terminal frontends."""

import asyncio
import base64
import contextlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from segue.host.processes import find_program
from segue.host.signals import get_stop_signals
from segue.host.supervisor import terminate_on_exit
from segue.ui.blocks import NoticeBlock
from segue.ui.terminal import RawTerminal

_CLIPBOARD_COMMANDS = (["pbcopy"], ["wl-copy"], ["xclip", "-selection", "clipboard"])


def install_signal_handlers(
    terminal: RawTerminal, cancel_operation: Callable[[], bool], request_exit: Callable[[int], None]
) -> None:
    """Call `request_exit` with the exit status 128 + N on stop signal N.

    SIGINT does not exit while `terminal` is suspended, or if `cancel_operation` returns True.
    """

    def on_signal(signal_number: int) -> None:
        if signal_number != signal.SIGINT or not (terminal.is_suspended or cancel_operation()):
            request_exit(128 + signal_number)

    for signal_number in get_stop_signals():
        asyncio.get_running_loop().add_signal_handler(signal_number, on_signal, signal_number)


def install_exception_handler(report_error: Callable[[BaseException], None]) -> None:
    def on_exception(_: object, context: dict[str, Any]) -> None:
        report_error(context.get("exception") or RuntimeError(context["message"]))

    asyncio.get_running_loop().set_exception_handler(on_exception)


@contextlib.contextmanager
def redirect_logging(add_notice: Callable[[NoticeBlock], None]) -> Iterator[None]:
    """Pass -v and --debug log records to `add_notice`, since direct writes corrupt the screen."""
    stream = SimpleNamespace(write=lambda text: add_notice(NoticeBlock(text, "quiet")))
    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger("segue").handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream.isatty():
                stack.callback(handler.setStream, handler.setStream(stream))
        yield


async def run_program(argv: Sequence[str], directory: str | None) -> int:
    """Run `argv` in `directory` and return its exit status. The caller suspends the terminal."""
    process = await asyncio.create_subprocess_exec(*argv, cwd=directory)
    try:
        with terminate_on_exit(process.pid):
            return await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()
            await process.wait()


def copy_to_clipboard(text: str, terminal: RawTerminal, project_root: str) -> None:
    """Copy `text` with OSC 52, which works over SSH, and with any installed clipboard program."""
    content, devnull = text.encode(errors="replace"), subprocess.DEVNULL
    terminal.write(f"\x1b]52;c;{base64.b64encode(content).decode()}\x07")
    for name, *arguments in _CLIPBOARD_COMMANDS:
        if program := find_program(name, excluded_directory=project_root):
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                argv = [program, *arguments]
                subprocess.run(argv, input=content, stdout=devnull, stderr=devnull, timeout=1)


async def read_input() -> str:
    """Read a line from stdin, or a key in cbreak mode. Return an empty string at EOF."""
    loop, readable_event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, readable_event.set)
    try:
        await readable_event.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return os.read(sys.stdin.fileno(), 4096).decode(errors="replace")
