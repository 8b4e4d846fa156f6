import json
import time
from email.utils import formatdate

import pytest

from segue.providers.error_classification import classify_http_error, classify_stream_error
from segue.providers.rate_limits import parse_rate_limit_headers


def classify_error(status, error, **headers):
    http_headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return classify_http_error(status, http_headers, json.dumps({"error": error}).encode())


def create_gemini_quota_error(quota_id, limit=10):
    message = f"You exceeded your current quota. limit: {limit}, model: m"
    return {"message": message, "details": [{"violations": [{"quotaId": quota_id}]}]}


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (429, {"type": "insufficient_quota"}),
        (429, {"code": "credit_balance_exhausted"}),
        (429, {"code": "project_spend_limit_exceeded"}),
        (429, {"code": "organization_usage_limit_exceeded"}),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}),
        (400, {"message": "You have reached your specified API usage limits."}),
        (402, {"message": "Payment required"}),
        (429, create_gemini_quota_error("RequestsPerDayPerProject")),
        (429, create_gemini_quota_error("RequestsPerMinute", limit=0)),
    ],
)
def test_quota_error_is_never_retryable(status, error):
    provider_error = classify_error(status, error, x_should_retry="true")

    assert provider_error.kind == "quota"
    assert not provider_error.is_retryable


@pytest.mark.parametrize(
    ("status", "expected_retryable"),
    [(400, False), (404, False), (413, False), (408, True), (409, True), (429, True), (529, True)],
)
def test_status_determines_retry_unless_header_overrides(status, expected_retryable):
    assert classify_error(status, {"message": "too many tokens"}).is_retryable == expected_retryable
    assert (
        classify_error(status, {}, x_should_retry=str(not expected_retryable).lower()).is_retryable
        != expected_retryable
    )


@pytest.mark.parametrize(
    ("message", "expected_window"),
    [
        ("prompt is too long: 5000 tokens > 4096 maximum", 4096),
        ("Prompt is too large for model with 32768 maximum context length", 32768),
        ("This model's maximum prompt length is 131072 but", 131072),
        ("The request EXCEEDS THE AVAILABLE CONTEXT SIZE", None),
        ("tokens to keep is greater than the context length", None),
        ("Please reduce the length of the messages or completion.", None),
    ],
)
def test_overflow_error_reports_context_window(message, expected_window):
    provider_error = classify_error(400, {"message": message})

    assert provider_error.kind == "overflow"
    assert provider_error.context_window == expected_window


def test_retry_delay_is_parsed_from_headers():
    assert (
        classify_error(429, {}, retry_after_ms="250", retry_after="9").retry_after_seconds == 0.25
    )
    assert classify_error(429, {}, retry_after="1.5").retry_after_seconds == 1.5
    assert (
        25
        < classify_error(
            429, {}, retry_after=formatdate(time.time() + 30, usegmt=True)
        ).retry_after_seconds
        <= 30
    )
    for invalid_value in ("soon", "inf", "nan", "-1"):
        assert classify_error(429, {}, retry_after=invalid_value).retry_after_seconds is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'[{"error":{"message":"in a list"}}]', "in a list"),
        (b'{"object":"error","message":{"detail":"an object"}}', "an object"),
        (b'{"error":"a string"}', "a string"),
        (b"<h1>not JSON \xff</h1>", "not JSON"),
        (b"", "no error message"),
    ],
)
def test_message_is_extracted_from_any_error_body(body, expected):
    assert expected in str(classify_http_error(500, {}, body))


def test_rate_limit_windows_are_parsed_from_headers():
    headers = {
        "x-ratelimit-limit-tokens": "1000",
        "x-ratelimit-remaining-tokens": "100",
        "x-ratelimit-reset-tokens": "6m0.5s",
        "anthropic-ratelimit-requests-limit": "50",
        "anthropic-ratelimit-requests-remaining": "25",
        "anthropic-ratelimit-requests-reset": "2030-01-01T00:00:00Z",
        "x-ratelimit-limit-requests": "unlimited",
    }

    token_window, request_window = parse_rate_limit_headers(headers)

    assert token_window.used_percent == 90
    assert round(token_window.resets_at - time.time(), -1) == 360
    assert request_window.used_percent == 50
    assert request_window.resets_at == 1893456000


@pytest.mark.parametrize(
    ("message", "expected_window"),
    [
        ("request of 9100 tokens exceeds the model's maximum context length (8192)", 8192),
        ("prompt size 9100 exceeds the maximum allowed input length", None),
        ("the input is longer than this model's context length", None),
        ("input too long for this model", None),
        ("Context size has been exceeded.", None),
        ("`inputs` tokens + `max_new_tokens` must be <= 32768. Given: 40000 `inputs`", 32768),
        ("Input is too long for requested model.", None),
        ("Requested token count exceeds the model's maximum context length of 131,072", 131072),
        ("litellm.ContextWindowExceededError: no room", None),
        ("Input length (265330) exceeds model's maximum context length (262144).", 262144),
        ("Input length 9100 exceeds the maximum allowed input length of 8192 tokens.", 8192),
        ("The input (9100 tokens) is longer than the model's context length (8192 tokens).", 8192),
        ("Your request exceeded model token limit: 8192 (requested: 9100)", 8192),
        ("Prompt too long", None),
        ("Prompt exceeds max length", None),
        ("Range of input length should be [1, 8192]", 8192),
        ("invalid params, context window exceeds limit", None),
        ("Input length (9100) exceeds the limit", None),
    ],
)
def test_http_400_with_overflow_message_is_classified_as_overflow(message, expected_window):
    provider_error = classify_error(400, {"message": message})

    assert provider_error.kind == "overflow"
    assert provider_error.context_window == expected_window


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (429, "Your input tokens exceed the limit of 30000 per minute"),
        (400, "Invalid 'input[3].call_id': string too long."),
        (400, "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum"),
        (400, "The input image is too large"),
        (400, "max_tokens is too large: 64000. This model supports at most 16384"),
    ],
)
def test_other_limits_are_not_overflows(status, message):
    assert classify_error(status, {"message": message}).kind != "overflow"


def test_http_413_is_classified_as_overflow():
    assert classify_error(413, {"type": "request_too_large"}).kind == "overflow"


@pytest.mark.parametrize(
    ("message", "expected_seconds"),
    [
        ("Please try again in 8.4s.", 8.4),
        ("Please try again in 20ms.", 0.02),
        ("Please try again in 1m26.5s. Need more?", 86.5),
        ("Please retry after 6 seconds.", 6),
        ("Wait 2 minutes", 120),
        ("Retry in 3 different ways", None),
        ("Please try again later.", None),
    ],
)
def test_retry_delay_is_parsed_from_message(message, expected_seconds):
    error = {"code": "rate_limit_exceeded", "message": message}

    assert classify_stream_error({"error": error}).retry_after_seconds == expected_seconds


@pytest.mark.parametrize(
    "code",
    ["bio_policy", "invalid_image", "image_too_large", "misalignment_policy_violation"],
)
def test_content_error_in_stream_is_neither_retried_nor_failed_over(code):
    provider_error = classify_stream_error({"error": {"code": code, "message": "No."}})

    assert provider_error.kind == "rejected"
    assert not provider_error.is_retryable
    assert not provider_error.can_fail_over


@pytest.mark.parametrize(
    ("message", "expected_kind", "expected_failover"),
    [
        ("Country, region, or territory not supported", "rejected", True),
        ("Your API key does not have permission to use the specified resource.", "rejected", True),
        ("Your API key was reported as leaked.", "auth", False),
        ("The security token is invalid", "auth", False),
        ("Your input was flagged by moderation", "rejected", False),
        ("Key limit exceeded", "quota", True),
    ],
)
def test_http_403_is_classified_by_message(message, expected_kind, expected_failover):
    provider_error = classify_error(403, {"message": message})

    assert provider_error.kind == expected_kind
    assert provider_error.can_fail_over == expected_failover


@pytest.mark.parametrize("status", [403, 502])
@pytest.mark.parametrize(
    "page",
    [
        "<!DOCTYPE html><style>STYLE</style><title>Blocked &amp; logged</title><p>Details",
        "\n<html><style>STYLE</style><!-- a > b --><h1>Blocked &amp; <b>logged</b></h1><script>x",
    ],
)
def test_html_error_page_is_reduced_to_text(status, page):
    provider_error = classify_http_error(
        status, {}, page.replace("STYLE", "p { color: red }" * 500).encode()
    )

    assert str(provider_error).startswith(f"Blocked & logged (HTTP {status}; a proxy or gateway")
    assert provider_error.kind != "auth"


@pytest.mark.parametrize("repeated_text", ["<", "<style", "<title ", "<!--", "&#1", "1", "input "])
def test_pathological_error_page_yields_bounded_message(repeated_text):
    assert len(str(classify_http_error(400, {}, f"<p>&#{repeated_text * 20000}".encode()))) < 300
