"""Polling for conditions that have no notification, such as a file or a process appearing."""

import asyncio
import time

DEFAULT_TIMEOUT = 30
_POLL_INTERVAL = 0.01


def _poll_condition(condition, timeout, describe_failure):
    """Yield each result of `condition`, and raise AssertionError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        is_last_attempt = time.monotonic() > deadline
        yield condition()
        if is_last_attempt:
            detail = f": {describe_failure()}" if describe_failure else ""
            raise AssertionError(f"condition was still false after timeout={timeout} s{detail}")


def wait_until(condition, timeout=DEFAULT_TIMEOUT, describe_failure=None):
    """Return the first truthy result of `condition`.

    After `timeout` seconds, fail with the text that `describe_failure` returns.
    """
    for result in _poll_condition(condition, timeout, describe_failure):
        if result:
            break
        time.sleep(_POLL_INTERVAL)
    return result


async def async_wait_until(condition, timeout=DEFAULT_TIMEOUT, describe_failure=None):
    """Return the first truthy result of `condition`, without blocking the event loop."""
    for result in _poll_condition(condition, timeout, describe_failure):
        if result:
            break
        await asyncio.sleep(_POLL_INTERVAL)
    return result
