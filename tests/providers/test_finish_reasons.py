"""Mapping of finish reasons to stop reasons, notices and errors, for every protocol."""

import pytest

from segue.core.errors import ProviderError
from segue.core.events import Notice
from segue.providers.text_tool_calls import extract_text_tool_calls
from support.wire import TOOL, decode_reply, encode_sse

PROTOCOLS = ["chat", "anthropic", "responses", "gemini"]
parametrize_protocols = pytest.mark.parametrize("protocol", PROTOCOLS)


def decode_reply_with_reason(protocol, reason, text="The fix is to", has_call=False):
    """Decode a `protocol` stream with `text`, a tool call if `has_call`, and the finish `reason`.

    Return the reply and the text of its notices.
    """
    call_count = int(has_call)
    if protocol == "chat":
        calls = [{"id": "1", "function": {"name": "look", "arguments": "{}"}}] * call_count
        delta = {"content": text, "tool_calls": calls}
        events = [{"choices": [{"delta": delta, "finish_reason": reason}]}]
    elif protocol == "anthropic":
        blocks = [{"type": "text", "text": text}, {"type": "tool_use", "id": "1", "name": "look"}]
        events = [
            {"type": "content_block_start", "index": index, "content_block": block}
            for index, block in enumerate(blocks[: 1 + call_count])
        ]
        events += [{"type": "message_delta", "delta": {"stop_reason": reason}}]
        events += [{"type": "message_stop"}]
    elif protocol == "responses":
        output = [{"type": "message", "content": [{"text": text}]}]
        output += [{"type": "function_call", "call_id": "1", "name": "look"}] * call_count
        response = {"status": "incomplete", "incomplete_details": {"reason": reason}}
        events = [{"type": "response.incomplete", "response": response | {"output": output}}]
    else:
        parts = [{"text": text}, *[{"functionCall": {"name": "look"}}] * call_count]
        events = [{"candidates": [{"content": {"parts": parts}, "finishReason": reason}]}]
    deltas, reply = decode_reply(protocol, [encode_sse(*events)])
    return reply, " ".join(delta.text for delta in deltas if isinstance(delta, Notice))


@parametrize_protocols
@pytest.mark.parametrize(
    "reason", ["network_error", "insufficient_system_resource", "abort", "server_timeout", "OTHER"]
)
def test_failure_reason_raises_retryable_error(protocol, reason):
    with pytest.raises(ProviderError, match=reason) as exception_info:
        decode_reply_with_reason(protocol, reason, has_call=True)

    assert exception_info.value.is_retryable


@parametrize_protocols
@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("max_tokens", "length"),
        ("model_length", "length"),
        ("max_messages", "length"),
        ("sensitive", "refusal"),
        ("guardrail_intervened", "refusal"),
        ("ESCALATION", "refusal"),
        ("LANGUAGE", "refusal"),
        ("PUP_LIMITED_DISABLED", "refusal"),
        ("IMAGE_PROHIBITED_CONTENT", "refusal"),
    ],
)
def test_limit_or_filter_reason_overrides_tool_calls(protocol, reason, expected):
    assert decode_reply_with_reason(protocol, reason, has_call=True)[0].stop == expected


@pytest.mark.parametrize("protocol", ["chat", "anthropic", "gemini"])
def test_unknown_reason_emits_notice(protocol):
    reply, notice_text = decode_reply_with_reason(protocol, "novel")

    assert reply.stop == "end"
    assert "'novel'" in notice_text


@pytest.mark.parametrize("protocol", ["chat", "anthropic", "gemini"])
def test_unknown_reason_prevents_tool_calls(protocol):
    text = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
    reply, _ = decode_reply_with_reason(protocol, "novel", text)

    assert not extract_text_tool_calls(reply, [TOOL]).calls
    with pytest.raises(ProviderError, match=r"'novel'.*not run"):
        decode_reply_with_reason(protocol, "novel", has_call=True)


@pytest.mark.parametrize("reason", ["stop", "STOP", "eos", "end_turn", "tool_use", "function_call"])
def test_normal_reason_emits_no_notice(reason):
    reply, notice_text = decode_reply_with_reason("chat", reason, has_call=True)

    assert reply.stop == "tool_calls"
    assert notice_text == ""


def test_trailing_stop_does_not_override_abnormal_reason():
    events = [{"choices": [{"finish_reason": reason}]} for reason in ("length", "stop")]

    assert decode_reply("chat", [encode_sse(*events)])[1].stop == "length"


@pytest.mark.parametrize("reason", ["reasoning_deadline_exceeded", "steered", "novel"])
def test_only_token_limit_notice_suggests_max_tokens(reason):
    reply, notice_text = decode_reply_with_reason("responses", reason, has_call=True)

    assert reply.stop == "length"
    assert reason in notice_text
    assert "--max-tokens" not in notice_text
    assert "--max-tokens" in decode_reply_with_reason("responses", "max_output_tokens")[1]


def test_refusal_notice_includes_category_and_explanation():
    details = {"type": "refusal", "category": "cyber", "explanation": "Not allowed."}
    final_event = {
        "type": "message_delta",
        "delta": {"stop_reason": "refusal", "stop_details": details},
    }

    (notice,), reply = decode_reply(
        "anthropic", [encode_sse(final_event, {"type": "message_stop"})]
    )

    assert reply.stop == "refusal"
    assert "cyber: Not allowed." in notice.text
