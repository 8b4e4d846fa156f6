"""Tests of the input limits in docs/limits.md."""

import io
import json

import pytest

from segue.backends.installed import actions
from segue.config.loader import parse_config
from segue.context.answer_schema import AnswerSchema
from segue.core.entries import MessageEntry
from segue.core.errors import ProviderError, UsageError
from segue.core.messages import TextPart, clamp_token_count
from segue.core.traces import RateLimitWindow
from segue.formats.json_stream import JsonStreamReader
from segue.host.paths import is_valid_path
from segue.providers.error_classification import classify_http_error
from segue.providers.rate_limits import parse_rate_limit_headers
from segue.providers.text_tool_calls import extract_text_tool_calls
from segue.store.staging import stage_entries
from support.wire import TOOL, decode_reply, encode_sse

FINAL_CHUNK = {"choices": [{"finish_reason": "stop"}]}


def decode_call_fragments(*fragments):
    calls = [{"index": n, "function": {"name": "look", "arguments": text}} for n, text in fragments]
    return decode_reply(
        "chat", [encode_sse({"choices": [{"delta": {"tool_calls": calls}}]}, FINAL_CHUNK)]
    )[1].calls


@pytest.mark.parametrize("prefix", [b"data: ", b"{", b" "])
def test_oversized_response_event_is_rejected(prefix):
    with pytest.raises(ProviderError, match="limit of 32 MiB"):
        decode_reply("chat", [prefix, bytes(32 * 2**20)])


def test_reply_is_limited_to_1000_tool_calls():
    assert len(decode_call_fragments(*enumerate(["{}"] * 1000))) == 1000
    with pytest.raises(ProviderError, match="limit of 1,000 tool calls"):
        decode_call_fragments(*enumerate(["{}"] * 1001))

    text_part = TextPart(json.dumps([{"name": "look", "arguments": {}}] * 1001))
    assert not extract_text_tool_calls(
        MessageEntry("assistant", (text_part,), stop="end"), [TOOL]
    ).calls


def test_argument_fragments_that_are_valid_json_are_concatenated():
    (call,) = decode_call_fragments((0, '{"at": "'), *[(0, "{}")] * 300, (0, '"}'))

    assert call.arguments == {"at": "{}" * 300}


@pytest.mark.parametrize("amount", [2**70, 1e308, -1])
def test_reply_with_out_of_range_usage_can_be_imported(amount):
    usage = {"prompt_tokens": 1, "completion_tokens": amount, "cost": amount}
    reply = decode_reply("chat", [encode_sse(FINAL_CHUNK | {"usage": usage})])[1]

    with stage_entries([reply]) as staged_session:
        assert staged_session.info.messages == 1
        assert reply.cost_usd is None
    assert clamp_token_count(amount) in (0, 2**32)


@pytest.mark.parametrize("reset_header", ["9" * 30, "9" * 400 + "s"])
def test_rate_limit_with_out_of_range_reset_time_is_dropped(reset_header):
    headers = {"limit": "9", "remaining": "0", "reset": reset_header}

    assert (
        parse_rate_limit_headers({f"x-ratelimit-{k}-tokens": v for k, v in headers.items()}) == []
    )
    with pytest.raises(ValueError, match="out of range"):
        RateLimitWindow("tokens", float("nan"), 1)


def test_retry_after_is_capped_at_31_days():
    assert classify_http_error(429, {"retry-after": "1e30"}, b"").retry_after_seconds == 31 * 86400


def test_deeply_nested_error_body_is_classified():
    # The depths at which JSON decoding succeeds but encoding overflows.
    for depth in range(850, 1000):
        body = b'{"error": {"message": %s%s}}' % (b"[" * depth, b"]" * depth)
        assert classify_http_error(401, {}, body).kind == "auth"


def test_schema_reference_cycle_without_nesting_is_rejected():
    recursive_schema = AnswerSchema({"type": "array", "items": {"$ref": "#"}})
    assert recursive_schema.validate_answer("[[]]") == "[[]]"

    with pytest.raises(UsageError, match="cycle that consumes no property"):
        AnswerSchema({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}]}}})


def test_schema_with_exponential_reference_expansion_is_rejected():
    definitions = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(14)}

    with pytest.raises(UsageError, match="over 10,000 subschemas"):
        AnswerSchema({"$ref": "#/$defs/0", "$defs": definitions | {"14": {}}})


@pytest.mark.parametrize("segment", [b"a.", b'"a\\"" . ', b"'a'."])
def test_config_key_is_limited_to_32_segments(segment):
    assert parse_config("config.toml", segment * 31 + b"z = 1")
    with pytest.raises(UsageError, match="limit of 32 parts"):
        parse_config("config.toml", segment * 32 + b"z = 1")


def test_config_integer_with_too_many_digits_is_rejected():
    with pytest.raises(UsageError, match="not valid TOML"):
        parse_config("config.toml", b"a = " + b"9" * 5000)


def test_imported_json_value_has_an_element_limit(monkeypatch):
    monkeypatch.setattr("segue.formats.json_stream.MAX_ELEMENTS", 100)
    text = json.dumps('"[],' * 100)

    assert JsonStreamReader(io.StringIO(text), 2**20).read_value() == text
    with pytest.raises(ValueError, match="limit of 100 elements"):
        JsonStreamReader(io.StringIO(json.dumps([[]] * 100)), 2**20).read_value()


def test_path_over_length_limit_is_not_resolved(workspace):
    assert is_valid_path("a/" * 2048)
    with pytest.raises(ValueError, match="exceeds 4,096 characters"):
        actions.resolve_paths(str(workspace), ["a/" * 2049])
