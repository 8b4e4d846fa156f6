"""The retry policy for failed model requests."""

import os
import time
from typing import NamedTuple

from msgspec.structs import replace

from segue.config.settings import DefaultsConfig
from segue.core.errors import ProviderError

OUTAGE_TIMEOUT_SECONDS = 600
_DEFAULT_RETRIES = 3
_MAX_FALLBACK_DELAY_SECONDS = 60  # seconds; failing over is faster than a longer delay
_MAX_BACKOFF_SECONDS = 8
_MAX_OUTAGE_BACKOFF_SECONDS = 30


class ScheduledRetry(NamedTuple):
    delay_seconds: float
    description: str


class RetrySchedule:
    """Schedules the retries of one request.

    With `retries=None`, an outage is retried until `OUTAGE_TIMEOUT_SECONDS`.
    """

    def __init__(self, retries: int | None) -> None:
        self._configured_retries = retries
        self._retry_count = 0
        self._counted_retry_count = 0  # retries that count toward the `retries` limit
        self._deadline: float | None = None

    def schedule_retry(self, error: ProviderError, *, has_fallback: bool) -> ScheduledRetry | None:
        """Return the next retry after `error`, or None if the caller must raise `error`."""
        if not error.is_retryable or (error.is_unreachable and self._configured_retries is None):
            return None
        self._deadline = self._deadline or time.monotonic() + OUTAGE_TIMEOUT_SECONDS
        remaining_seconds = max(self._deadline - time.monotonic(), 0)
        max_retries = (
            _DEFAULT_RETRIES if self._configured_retries is None else self._configured_retries
        )
        should_await_recovery = (
            error.is_outage and self._configured_retries is None and not has_fallback
        )
        if should_await_recovery:
            has_timed_out = not remaining_seconds and self._retry_count >= max_retries
            if has_timed_out or (error.retry_after_seconds or 0) > remaining_seconds:
                return None
            delay_seconds = min(self._get_backoff(_MAX_OUTAGE_BACKOFF_SECONDS), remaining_seconds)
            if error.retry_after_seconds:
                # After `max_retries` short delays have failed, the backoff is the minimum delay.
                delay_seconds = (
                    error.retry_after_seconds
                    if self._retry_count < max_retries
                    else max(error.retry_after_seconds, delay_seconds)
                )
        else:
            delay_seconds = error.retry_after_seconds or self._get_backoff(_MAX_BACKOFF_SECONDS)
            max_delay_seconds = (
                _MAX_FALLBACK_DELAY_SECONDS if has_fallback else OUTAGE_TIMEOUT_SECONDS
            )
            if self._counted_retry_count >= max_retries or delay_seconds > max_delay_seconds:
                return None
            self._counted_retry_count += 1
        self._retry_count += 1
        if should_await_recovery:
            minutes, seconds = divmod(round(remaining_seconds), 60)
            progress = f"giving up in {minutes}m {seconds:02}s"
        else:
            progress = f"{self._counted_retry_count} of {max_retries}"
        return ScheduledRetry(delay_seconds, f"Trying again in {delay_seconds:.1f} s ({progress}).")

    def _get_backoff(self, max_seconds: float) -> float:
        jitter = 1 - os.urandom(1)[0] / 1024
        return min(0.5 * 2.0 ** min(self._retry_count, 10), max_seconds) * jitter


def limit_retries(defaults: DefaultsConfig) -> DefaultsConfig:
    """Return `defaults` with a finite retry count. An explicit `retries` value is retained."""
    return replace(defaults, retries=_DEFAULT_RETRIES) if defaults.retries is None else defaults
