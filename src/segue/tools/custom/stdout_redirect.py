"""Redirection of Python tools' stdout to stderr, since stdout carries replies or a protocol."""

import atexit
import contextlib
import contextvars
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TextIO

_is_in_tool = contextvars.ContextVar("in_tool", default=False)


class _StdoutProxy:
    """A `sys.stdout` that writes to stderr for tools and for threads started during a tool call."""

    def __init__(self, stdout: TextIO) -> None:
        self._original_stdout = self._program_stdout = stdout
        if stdout is sys.__stdout__:  # Descriptor 1 is redirected for child processes and C code.
            stdout.flush()
            self._program_stdout = open(os.dup(1), "w", 1, stdout.encoding, stdout.errors)  # noqa: SIM115
        self._lock, self._active_call_count = threading.Lock(), 0
        self._existing_threads: set[threading.Thread] = set()
        self._tool_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def __getattr__(self, name: str) -> Any:
        thread = threading.current_thread()
        is_tool_thread = thread in self._tool_threads or (
            self._active_call_count and self._is_new_thread(thread)
        )
        return getattr(
            sys.stderr if is_tool_thread or _is_in_tool.get() else self._program_stdout, name
        )

    @contextlib.contextmanager
    def redirect_descriptor(self) -> Iterator[None]:
        with self._lock:
            if not self._active_call_count:
                self._existing_threads = set(threading.enumerate())
                self._set_descriptor_target(sys.__stderr__)
            self._active_call_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._tool_threads.update(filter(self._is_new_thread, threading.enumerate()))
                self._active_call_count -= 1
                if not self._active_call_count:
                    self._set_descriptor_target(self._program_stdout)

    def _is_new_thread(self, thread: threading.Thread) -> bool:
        # asyncio's worker threads are shared, and they inherit `_is_in_tool` from the caller.
        return thread not in self._existing_threads and not thread.name.startswith("asyncio_")

    def _set_descriptor_target(self, stream: TextIO | None) -> None:
        if stream and self._program_stdout is not self._original_stdout:
            with contextlib.suppress(OSError, ValueError):
                self._original_stdout.flush()
                os.dup2(stream.fileno(), 1)


@contextlib.contextmanager
def redirect_tool_stdout() -> Iterator[None]:
    """Redirect stdout to stderr inside the block and in the tasks that it creates."""
    token = _is_in_tool.set(True)
    try:
        with (
            sys.stdout.redirect_descriptor()
            if isinstance(sys.stdout, _StdoutProxy)
            else contextlib.nullcontext()
        ):
            yield
    finally:
        _is_in_tool.reset(token)


@contextlib.contextmanager
def redirect_import_stdout() -> Iterator[None]:
    if not isinstance(sys.stdout, _StdoutProxy):
        sys.stdout = _StdoutProxy(sys.stdout)
    # Exit handlers run in reverse order, so these two enclose those that the import registers.
    exit_stack = contextlib.ExitStack()
    atexit.register(exit_stack.close)
    try:
        with redirect_tool_stdout():
            yield
    finally:
        atexit.register(exit_stack.enter_context, redirect_tool_stdout())
