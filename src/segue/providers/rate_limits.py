"""Parsing of rate-limit usage from HTTP response headers."""

import contextlib
import re
import time
from collections.abc import Mapping

from segue.core.traces import RateLimitWindow

# A window's name, and the template of its limit, remaining and reset header names.
_HEADER_PATTERNS = (
    ("requests", "x-ratelimit-{}-requests"),
    ("tokens", "x-ratelimit-{}-tokens"),
    ("requests", "anthropic-ratelimit-requests-{}"),
    ("tokens", "anthropic-ratelimit-tokens-{}"),
)
_SECONDS_PER_UNIT = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_rate_limit_headers(headers: Mapping[str, str]) -> list[RateLimitWindow]:
    windows = []
    for name, pattern in _HEADER_PATTERNS:
        if limit := headers.get(pattern.format("limit")):
            with contextlib.suppress(KeyError, ValueError, ArithmeticError):
                remaining_fraction = float(headers[pattern.format("remaining")]) / float(limit)
                resets_at = _parse_reset_time(headers[pattern.format("reset")])
                windows.append(RateLimitWindow(name, 100 * (1 - remaining_fraction), resets_at))
    return windows


def _parse_reset_time(reset: str) -> float:
    """Convert `reset`, an ISO date or a duration such as "6m0.5s", to a Unix timestamp."""
    if "T" in reset:
        from datetime import datetime

        return datetime.fromisoformat(reset).timestamp()
    return time.time() + parse_duration(reset)


def parse_duration(text: str) -> float:
    """Convert `text`, such as "6m0.5s", "20ms", "2 minutes" or a bare number, to seconds."""
    components = re.findall(r"(?<![\d.])([\d.]++) ?(ms|milli|[smhd]|$)", text)
    return sum(float(number) * _SECONDS_PER_UNIT[unit or "s"] for number, unit in components)
