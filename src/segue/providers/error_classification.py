"""Classification of provider errors, and parsing of their retry delays."""

import contextlib
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from segue.core.errors import FailureKind, ProviderError
from segue.core.json_limits import exceeds_max_depth
from segue.core.messages import Json
from segue.providers.rate_limits import parse_duration

# Matched against the lowercased error body. Narrow, because rate-limit errors also mention tokens.
_OVERFLOW = (
    r"prompt is too long|context_length_exceeded|exceeds the context window"
    r"|maximum context length is \d|input token count \(?\d*\)? ?exceeds the maximum"
    r"|too large for model with \d+ maximum context length|reduce the length of the messages"
    r"|and `max_tokens` exceed context limit"
    r"|exceeded max context length|exceeds the available context size"
    r"|greater than the context length|maximum prompt length is \d|too_many_prompt_tokens"
    r"|context size has been exceeded|`inputs` tokens \+ `max_new_tokens` must be <="
)
# For status 400 and 422, which exclude rate limits: a noun for the whole input and a comparison.
# `input[3].id` and "input image" refer to parts of the input, so they must not match.
_INPUT = (
    r"\b(?:prompt|input|context|conversation|messages)\b(?![\[.'`_]|\W{1,3}(?:image|file|audio))"
)
_EXCESS = r"(?:exceed|longer than|larger than|greater than|too long|too large|too many tokens)"
_CAPACITY = r"(?:context[ _](?:length|window|size|limit)|model token limit|input (?:length|tokens))"
_OVERFLOW_IN_BAD_REQUEST = (
    rf"{_INPUT}[^.:]{{0,60}}{_EXCESS}|{_EXCESS}[^.]{{0,60}}{_CAPACITY}"
    r"|context_?window_?exceeded|range of input length|configured context size"
    r"|body exceeds \d+ bytes"
)
_CONTEXT_WINDOW = (
    r'(?:length (?:is|of) |context length \(|allowed \(|"n_ctx":'
    r"|size is |token limit: |should be \[1, |must be <= )"
    r"(\d[\d,]{2,10})(?<!,)|(\d{3,9}) maximum"
)
# One request exceeds a per-minute token limit, so a retry cannot succeed.
OVER_TOKEN_RATE = r"(?i)too large.{0,300}?limit:? (\d{1,9}), requested:? (\d{1,9})"
_INVALID_KEY = (
    r"\b(?:invalid|expired|missing)\b.{0,30}(?:key|token|credential)|authenticat"
    r"|(?:key|token)\b.{0,30}\b(?:invalid|not valid|expired|revoked|leaked)"
)
_POLICY = r"(?:bio|cyber|content|usage)[_ ]polic|policy_violation|content_filter|moderation|flagged"
_QUOTA = (
    r"insufficient_quota|credit_balance_exhausted|spend_limit_(exceeded|reached)"
    r"|usage_limit_(exceeded|reached)|billing_error|credit balance is too low"
    r'|reached your specified (workspace )?api usage limits|"quotaid":"[^"]*perday|limit: 0\b(?!\.)'
    r"|key limit exceeded"
)
_STALE_REASONING = (
    r"bound to a different conversation|invalid_encrypted_content|invalid `?signature`? in"
    r"|item with id .{1,200} not found|without its required (following|'reasoning') item"
    r"|(corrupted|invalid) thought.signature|thought.signature is not valid"
)
_NO_IMAGES = (
    r"image input is not supported|(not|n't|that) support (image|vision|multimodal)"
    r"|not a multimodal model|missing data required for image input"
    r"|image_url is only supported by certain models|unknown variant `image_url`"
    r"|image input is not enabled"
)
_PATTERNS_BY_KIND: tuple[tuple[FailureKind, str], ...] = (
    ("overflow", _OVERFLOW),
    ("quota", _QUOTA),
    ("stale_reasoning", _STALE_REASONING),
    ("no_images", _NO_IMAGES),
    ("auth", r"api_key_invalid|invalid_api_key|incorrect api key"),
    ("unknown_model", r"model_not_found"),
    ("transient", r"tool_use_failed"),
)
# An error inside an HTTP 200 stream has no status code, so its type name is mapped to one.
_STATUS_BY_NAME = {
    "invalid_request_error": 400,
    "data_residency_mismatch": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}
# Error names that indicate invalid request content, such as `bio_policy` and `invalid_image`.
_BAD_REQUEST_NAME = r"^(?:invalid|unsupported)_|_policy|content_filter|(?:^|_)image(?:_|$)"
_DELAY_IN_TEXT = (
    r"(?:try again|retry|wait|resets?)(?: in| after| for)?(?: about)? "
    r"((?:\d{1,9}(?:\.\d{1,12})? ?(?:ms|[smhd]|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|hours?|days?)"
    r"(?![a-z]) ?){1,4})"
)
_MAX_MESSAGE_LENGTH = 1000


def classify_http_error(status: int, headers: Mapping[str, str], body: bytes) -> ProviderError:
    try:
        if exceeds_max_depth(payload := msgspec.json.decode(body)):
            raise RecursionError
    except (ValueError, RecursionError):
        payload = body.decode(errors="replace")
        if payload.lstrip("\ufeff \t\r\n").startswith("<"):
            return _classify_error_page(status, headers, payload)
    return _create_provider_error(status, headers, payload, f"HTTP {status}")


def classify_stream_error(payload: Json) -> ProviderError:
    error = _extract_error_object(payload)
    codes = [error.get(key) for key in ("status_code", "code", "type")]
    statuses = (_get_status_by_name(c) if isinstance(c, str) else c for c in codes)
    status = next((s for s in statuses if isinstance(s, int) and 400 <= s < 600), 500)
    return _create_provider_error(status, {}, error, "in the response stream")


def _get_status_by_name(name: str) -> int | None:
    return _STATUS_BY_NAME.get(name) or (400 if re.search(_BAD_REQUEST_NAME, name) else None)


def _classify_error_page(status: int, headers: Mapping[str, str], page: str) -> ProviderError:
    from segue.providers.error_pages import extract_page_text

    location = f"HTTP {status}; a proxy or gateway returned an HTML page"
    error = _create_provider_error(status, headers, extract_page_text(page), location)
    if status in (403, 407):
        error.hint = "Check the server's URL, HTTPS_PROXY, and any VPN or firewall."
    return error


def _create_provider_error(
    status: int, headers: Mapping[str, str], payload: Any, location: str
) -> ProviderError:
    error_text = msgspec.json.encode(payload).decode().lower()
    details = _extract_error_object(payload)
    message = " ".join(_extract_message(details).split())[:_MAX_MESSAGE_LENGTH]
    kind = next(
        (kind for kind, pattern in _PATTERNS_BY_KIND if re.search(pattern, error_text)), None
    )
    is_retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    exceeds_token_rate = kind != "quota" and bool(re.search(OVER_TOKEN_RATE, message))
    if exceeds_token_rate:
        kind, is_retryable = "rate_limit", False
    is_outage = kind is None and status in (408, 429, *range(500, 600)) and status not in (501, 505)
    kind = kind or _classify_status(status, error_text, message.lower())
    is_denied = status == 403 and kind == "rejected" and not re.search(_POLICY, error_text)
    return ProviderError(
        kind,
        f"{message or 'no error message'} ({location})",
        retry_after_seconds=_parse_retry_delay(headers, error_text),
        is_retryable=False if kind == "quota" else is_retryable,
        context_window=_parse_context_window(error_text) if kind == "overflow" else None,
        status=status,
        is_outage=is_outage,
        can_fail_over=is_denied,
        exceeds_token_rate=exceeds_token_rate,
        parameter=parameter if isinstance(parameter := details.get("param"), str) else "",
        hint="Check that the account may use this model, and from this region." * is_denied,
    )


def _parse_context_window(error_text: str) -> int | None:
    # Use the last match: a message may state the input length first, in the same phrase.
    matches = re.findall(_CONTEXT_WINDOW, error_text)
    return int("".join(matches[-1]).replace(",", "")) or None if matches else None


def _classify_status(status: int, error_text: str, message: str) -> FailureKind:
    if status == 401 or (status == 403 and re.search(_INVALID_KEY, message)):
        return "auth"
    if status == 402:
        return "quota"
    if status == 404 and "model" in error_text:
        return "unknown_model"
    if status == 429 or (status == 413 and "rate_limit" in error_text):
        return "rate_limit"
    if status == 413 or (status in (400, 422) and re.search(_OVERFLOW_IN_BAD_REQUEST, message)):
        return "overflow"
    return "transient" if status in (408, 409) or status >= 500 else "rejected"


def _extract_error_object(payload: Any) -> Json:
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if isinstance(payload, dict):
        payload = payload.get("error") or payload
    return payload if isinstance(payload, dict) else {"message": payload}


def _extract_message(error: Json) -> str:
    # A router's message may only state that the upstream request failed.
    metadata = error.get("metadata")
    upstream_error = metadata.get("raw") if isinstance(metadata, dict) else None
    fields = [error.get("message") or error.get("detail") or error.get("code"), upstream_error]
    return ": ".join(
        part if isinstance(part, str) else msgspec.json.encode(part).decode()
        for part in fields
        if part
    )


def _parse_retry_delay(headers: Mapping[str, str], error_text: str) -> float | None:
    body_match = re.search(r'"retrydelay":"([\d.]+)s"', error_text)
    text_match = re.search(_DELAY_IN_TEXT, error_text)
    delays = (
        _parse_retry_after(headers.get("retry-after-ms", "")) / 1000,
        _parse_retry_after(headers.get("retry-after", "")),
        _parse_retry_after(body_match[1] if body_match else ""),
        parse_duration(text_match[1]) if text_match else 0,
    )
    return next((delay for delay in delays if delay > 0 and math.isfinite(delay)), None)


def _parse_retry_after(header_value: str) -> float:
    """Convert `header_value`, a number or an HTTP date, to a delay in seconds; 0 if invalid."""
    with contextlib.suppress(ValueError):
        return float(header_value or 0)
    from email.utils import parsedate_to_datetime

    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header_value).timestamp() - time.time()
    return 0
