"""Derivation of request adjustments from a provider's error message."""

import re
import time
from collections.abc import Iterator
from typing import Any

from segue.core.errors import ProviderError
from segue.core.messages import Json
from segue.providers.adjustments import (
    CAP_FIELDS,
    CHAT_CAP_FIELDS,
    AdjustmentCache,
    RequestAdjustment,
)
from segue.providers.error_classification import OVER_TOKEN_RATE
from segue.providers.model_profiles import EFFORTS
from segue.providers.targets import Target

_MODEL_TTL_SECONDS = 7 * 86400
_RATE_TTL_SECONDS = 3600
_BALANCE_TTL_SECONDS = 600
_SAFETY_FACTOR = 0.9  # token counts are estimates, and a balance decreases with each request


def _build_identifier_pattern(word: str) -> str:
    """Return a regex that matches `word` as a parameter name, but not as an English word."""
    return (
        rf"['\"`]{word}\\?['\"`]|^{word}[:.]|(?:parameter|argument|field|supplied)s?:? {word}\b"
        rf"|\b{word} (?:parameter|is not (?:supported|allowed|enabled))|support {word}\b"
    )


_NO_REASONING = r"support (?:thinking|reasoning)\b(?![ .]effort)"
# The only parameters that may be omitted, most specific first, with the patterns that identify
# them in errors. Messages, tools, answer schemas and `store` affect meaning or safety.
_OPTIONAL_PARAMETERS = {
    "reasoning.summary": r"reasoning[ .]summar|['\"`]summary\\?['\"`]",
    "reasoning.effort": r"effort",
    "reasoning.max_tokens": r"reasoning\.max_tokens",
    "reasoning_format": r"reasoning_format",
    "reasoning_effort": rf"reasoning[ _]?effort|think value|{_NO_REASONING}",
    "output_config.effort": r"effort|output_config(?!\.format)",
    "thinking.display": r"thinking(?:\.\w+)?\.display",
    "generationConfig.thinkingConfig.thinkingLevel": r"thinking[ _]?level",
    "generationConfig.thinkingConfig.thinkingBudget": r"thinking[ _]?budget|budget \d+ is invalid",
    "generationConfig.thinkingConfig": rf"thinking_?config|{_build_identifier_pattern('thinking')}",
    "chat_template_kwargs": r"chat_template_kwargs|enable_thinking",
    "prompt_cache_key": r"prompt_cache_key",
    "stream_options": r"stream_options|include_usage",
    "include": rf"encrypted[ _]content|{_build_identifier_pattern('include')}",
    "reasoning": _build_identifier_pattern("reasoning"),
    "thinking": _build_identifier_pattern("thinking"),
    "stream": rf"to stream this model|{_build_identifier_pattern('stream(?:ing)?')}",
}
_REASONING_PARAMETER_PATTERN = r"effort|max_tokens|thinking(?!\.display)|kwargs|^reasoning$"
_CAP_NAME = r"max_?(?:completion_|output_?|new_)?tokens|maximum tokens you requested"
_CAP_MAXIMUM = (
    r"(?:at most|less than or equal to|<=|maximum(?: value)?(?: is| of|:)?|limit of|\d >|\[\d+,"
    r"|\(inclusive\) to|between \d+ and) ?`?(\d[\d,]{2,10})"
)
_UNSUPPORTED_PATTERN = (
    r"unsupported|unrecognized|unknown|unexpected|extra[ _]|additional propert"
    r"|(?:not|n't) (?:support|permitted|allowed|enabled|available)"
)
_INVALID_PATTERN = (
    rf"{_UNSUPPORTED_PATTERN}|invalid|not (?:a )?valid|must be|should be|only supported|verif"
)
# A path into the history: the error concerns a message, whichever parameter the text mentions.
_HISTORY_PATH = r"\b(?:messages|input|contents)(?:\[|\.|\", ?)\d"


def add_adjustment_for_error(
    cache: AdjustmentCache, error: ProviderError, body: Json, prompt_tokens: int
) -> str | None:
    """Add to `cache` a pending adjustment for `error`, the response to the request `body`.

    Return the adjustment's description, or None if no adjustment applies.
    """
    if error.is_retryable:
        return None
    target = cache.get_adjusted_target(prompt_tokens)
    candidates = _propose_adjustments(error, target, body, prompt_tokens)
    adjustment = cache.add_first_effective_adjustment(candidates, prompt_tokens)
    return adjustment.description if adjustment else None


def _propose_adjustments(
    error: ProviderError, target: Target, body: Json, prompt_tokens: int
) -> Iterator[RequestAdjustment]:
    """Yield the adjustments for `error` in order of preference.

    `target` and `body` are those of the request that failed.
    """
    message = str(error).lower()
    cap_field = next((field for field in CAP_FIELDS if _get_value_at_path(body, field)), "")
    sent_cap = _get_value_at_path(body, cap_field) or 0
    if match := re.search(r"can only afford (\d{1,9})", message):
        yield _create_cap_adjustment(int(int(match[1]) * _SAFETY_FACTOR), _BALANCE_TTL_SECONDS)
    elif match := re.search(OVER_TOKEN_RATE, message):
        # The provider's count of the prompt is known only if the request had a cap.
        undercount = max(int(match[2]) - sent_cap - prompt_tokens, 0) if sent_cap else 0
        yield _create_total_cap_adjustment(int(match[1]), undercount, _RATE_TTL_SECONDS)
    elif error.kind == "overflow":
        # If the prompt fills half of the window, compaction is preferable to a lower cap.
        if (
            sent_cap
            and str(sent_cap) in message
            and prompt_tokens * 2 < (error.context_window or 0)
        ):
            yield _create_total_cap_adjustment(error.context_window or 0, 0, _MODEL_TTL_SECONDS)
    elif error.kind == "rejected" and not re.search(_HISTORY_PATH, f"{error.parameter} {message}"):
        if cap_field and re.search(_CAP_NAME, f"{error.parameter} {message}"):
            yield from _propose_cap_adjustments(cap_field, message, target)
        if re.search(_INVALID_PATTERN, message):
            yield from _propose_parameter_adjustments(error.parameter, message, target, body)


def _propose_cap_adjustments(
    field: str, message: str, target: Target
) -> Iterator[RequestAdjustment]:
    if match := re.search(_CAP_MAXIMUM + r"( \(exclusive\))?", message):
        yield _create_cap_adjustment(
            int(match[1].replace(",", "")) - bool(match[2]), _MODEL_TTL_SECONDS
        )
    elif re.search(_UNSUPPORTED_PATTERN, message) and target.server.protocol != "anthropic":
        if field in CHAT_CAP_FIELDS:
            (alternative_field,) = set(CHAT_CAP_FIELDS) - {field}
            description = f"Sending `{alternative_field}` instead"
            yield RequestAdjustment(
                "max_tokens_field", description, _get_expiry(), parameter=alternative_field
            )
        yield _create_omit_adjustment(field)


def _propose_parameter_adjustments(
    named_parameter: str, message: str, target: Target, body: Json
) -> Iterator[RequestAdjustment]:
    sent_paths = [
        path for path in _OPTIONAL_PARAMETERS if _get_value_at_path(body, path) is not None
    ]
    mentioned_paths = [
        path for path in sent_paths if re.search(_OPTIONAL_PARAMETERS[path], message)
    ]
    for path in [named_parameter] if named_parameter in sent_paths else mentioned_paths:
        if (value := str(_get_value_at_path(body, path)).lower()) in EFFORTS:
            yield from _propose_efforts(value, message, target)
        # The provider may have rejected only this value, so other settings are not affected.
        reasoning = str(target.reasoning) if re.search(_REASONING_PARAMETER_PATTERN, path) else ""
        yield _create_omit_adjustment(path, reasoning)


def _propose_efforts(
    rejected_effort: str, message: str, target: Target
) -> Iterator[RequestAdjustment]:
    """Yield an adjustment to the efforts that `message` lists, excluding `rejected_effort`.

    If `message` lists only `rejected_effort`, use the other efforts of `target.profile`.
    """
    if listed_efforts := [effort for effort in EFFORTS if re.search(rf"\b{effort}\b", message)]:
        candidates = (
            target.profile.efforts if listed_efforts == [rejected_effort] else listed_efforts
        )
        if efforts := tuple(effort for effort in candidates if effort != rejected_effort):
            description = f"Sending the nearest effort of {', '.join(efforts)} instead"
            yield RequestAdjustment("efforts", description, _get_expiry(), efforts=efforts)


def _create_omit_adjustment(path: str, reasoning: str = "") -> RequestAdjustment:
    description = f"Sending requests without `{path}`"
    return RequestAdjustment(
        "omit", description, _get_expiry(), parameter=path, reasoning=reasoning
    )


def _create_cap_adjustment(limit: int, ttl_seconds: float) -> RequestAdjustment:
    description = f"Limiting replies to {limit:,} tokens"
    return RequestAdjustment("max_tokens", description, _get_expiry(ttl_seconds), limit=limit)


def _create_total_cap_adjustment(
    limit: int, undercount: int, ttl_seconds: float
) -> RequestAdjustment:
    description = f"Limiting replies so that a request stays within {limit:,} tokens"
    usable_tokens = int(limit * _SAFETY_FACTOR) - undercount
    return RequestAdjustment(
        "total_tokens", description, _get_expiry(ttl_seconds), limit=usable_tokens
    )


def _get_expiry(ttl_seconds: float = _MODEL_TTL_SECONDS) -> float:
    return time.time() + ttl_seconds


def _get_value_at_path(body: Json, path: str) -> Any:
    value: Any = body
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
