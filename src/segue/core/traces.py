"""Request metrics and rate-limit usage. Neither contains conversation text."""

from msgspec import Struct

from segue.core.messages import Usage


class RequestTrace(Struct, frozen=True, kw_only=True):
    time: float
    server: str
    model: str
    kind: str = "turn"  # the purpose of the request, such as "summary"
    latency_ms: float
    first_token_ms: float | None = None
    usage: Usage | None = None
    cost_usd: float | None = None
    tool_calls: int = 0
    error: str | None = None  # the failure kind; the message could quote the conversation


class RateLimitWindow(Struct, frozen=True):
    name: str
    used_percent: float
    resets_at: float  # Unix seconds

    def __post_init__(self) -> None:
        if not (abs(self.used_percent) < 2**37 and 0 <= self.resets_at < 2**37):
            raise ValueError(  # such a timestamp cannot be formatted
                f"rate-limit window is out of range: used_percent={self.used_percent}, "
                f"resets_at={self.resets_at}"
            )
