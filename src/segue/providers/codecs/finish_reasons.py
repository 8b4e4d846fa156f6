"""Classification of finish reasons. One table serves all protocols, since gateways mix them."""

import re
from typing import Literal

FinishKind = Literal[
    "normal", "pause", "overflow", "filter", "failure", "token_limit", "other_limit", "unknown"
]

_NORMAL_REASONS = frozenset({
    "", "null", "none", "stop", "stopped", "stop_sequence", "end", "end_turn", "end_of_turn",
    "eos", "eos_token", "complete", "completed", "done", "finish", "finished", "normal", "success",
    "tool_call", "tool_calls", "tool_use", "function_call", "compaction",
})  # fmt: skip
# Matched in this order against the lowercased reason.
_PATTERNS: tuple[tuple[FinishKind, str], ...] = (
    ("pause", r"^pause_turn$"),
    ("overflow", r"context_(window|length)"),
    (
        "filter",
        r"filter|refus|safety|sensitive|recitation|block|prohibited|moderat|policy|guardrail|toxic"
        r"|^(spii|model_armor|language|escalation|pup_limited_disabled)$",
    ),
    (
        "failure",
        r"error|fail|abort|cancel|interrupt|disconnect|time_?out|timed_out|overload|unavailable"
        r"|insufficient|rate_limit|malformed|invalid|unexpected|missing|too_many_tool_calls"
        r"|^(other|image_other|no_image)$",
    ),
    ("token_limit", r"length|max_?\w{0,20}tokens|token_limit|^continuation$"),
    ("other_limit", r"limit|^max_|exceed|truncat|incomplete|repetition|in_progress|queued"),
)


def classify_finish_reason(reason: str | None) -> FinishKind:
    name = (reason or "").strip().lower()
    if name in _NORMAL_REASONS:
        return "normal"
    return next((kind for kind, pattern in _PATTERNS if re.search(pattern, name)), "unknown")
