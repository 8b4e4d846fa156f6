"""Event loop startup, stop signal handlers and stderr logging for subcommands."""

import asyncio
import gc
import logging
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from segue.config.credentials import get_credential_store
from segue.core.text import escape_control_characters
from segue.host.secrets import SecretMasker
from segue.host.signals import get_stop_signals

T = TypeVar("T")


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    gc.freeze()  # exclude the long-lived objects created by imports from future collections
    gc.enable()
    return asyncio.run(coroutine)


def add_stop_signal_handler(handler: Callable[[], object]) -> None:
    for signal_number in get_stop_signals():
        asyncio.get_running_loop().add_signal_handler(signal_number, handler)


def enable_stderr_logging(*, is_debug: bool) -> None:
    """Log tool calls to stderr; if `is_debug` is set, also log HTTP exchanges and tracebacks."""
    logger = logging.getLogger("segue")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(_MaskingFormatter())
        logger.addHandler(handler)
    logger.setLevel(min(logger.level or logging.INFO, logging.DEBUG if is_debug else logging.INFO))


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Do not read secret variable names from the settings: loading them may be what failed.
        masker = SecretMasker(stored_keys=get_credential_store().secret_values)
        return escape_control_characters(masker.redact_text(super().format(record)))
