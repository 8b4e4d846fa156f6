"""Decoding of synthetic replies, for protocol cases that no recording covers."""

import contextlib
import itertools
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue.core.entries import Entry
from segue.core.errors import ProviderError
from segue.core.messages import ReasoningPart, ServerBlock, TextPart, Usage
from segue.providers.sse import SseParser
from support.wire import decode_reply, encode_sse


def decode_chat(*deltas, finish_reason="stop"):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    return decode_reply(
        "chat", [encode_sse(*chunks, {"choices": [{"finish_reason": finish_reason}]}, "[DONE]")]
    )[1]


def create_fragment(arguments, name=None, **identity):
    return {"tool_calls": [{**identity, "function": {"name": name, "arguments": arguments}}]}


def decode_anthropic(*blocks, stop="end_turn"):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 5}}}]
    for index, (block, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
    final_event = {
        "type": "message_delta",
        "delta": {"stop_reason": stop},
        "usage": {"output_tokens": 2},
    }
    return decode_reply(
        "anthropic", [encode_sse(*events, {"type": "novel"}, final_event, {"type": "message_stop"})]
    )[1]


def decode_gemini(*parts, finish_reason="STOP"):
    chunks = [{"candidates": [{"content": {"parts": [part]}}]} for part in parts]
    return decode_reply(
        "gemini", [encode_sse(*chunks, {"candidates": [{"finishReason": finish_reason}]})]
    )[1]


@given(
    st.lists(st.text("ab\u2028é:", min_size=1), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.integers(0, 200)),
)
def test_sse_parser_accepts_any_line_ending_and_chunk_boundary(payloads, newline, split_offsets):
    stream_bytes = "".join(
        f": hi{newline}data: {p}{newline}data:2{newline}{newline}" for p in payloads
    ).encode()
    parser, boundaries = SseParser(), [0, *sorted(split_offsets), 10**6]

    events = [e for a, b in itertools.pairwise(boundaries) for e in parser.feed(stream_bytes[a:b])]

    assert events + parser.close() == [f"{payload}\n2".encode() for payload in payloads]


@pytest.mark.parametrize(
    "fragments",
    [
        [create_fragment("", "a", id="1", index=3), create_fragment("", "b", id="2", index=4),
         create_fragment('{"n":1}', index=3), create_fragment('{"n":2}', index=4)],
        [create_fragment('{"n":1}', "a", id="1", index=0),
         create_fragment('{"n":2}', "b", id="2", index=0)],
        [create_fragment('{"n":1}', "a", id="", index=0),
         create_fragment('{"n":2}', "b", id="", index=0)],
        [create_fragment('{"n"', "a"), create_fragment(":1}"),
         create_fragment("{", "b"), create_fragment('"n":2}')],
        [create_fragment('{"n"', "a", id="1"), create_fragment(":1}", "a", id="1"),
         create_fragment({"n": 2}, "b", id="2")],
        [create_fragment('{"n":1}', "a", id="same", index=0),
         create_fragment('{"n":2}', "b", id="same", index=1)],
    ],
)  # fmt: skip
def test_calls_are_assembled_from_inconsistent_fragments(fragments):
    calls = decode_chat(*fragments).calls

    assert [(call.name, call.arguments) for call in calls] == [("a", {"n": 1}), ("b", {"n": 2})]
    assert calls[0].id not in ("", calls[1].id)


def test_complete_calls_with_same_index_and_no_id_are_not_merged():
    calls = decode_chat(
        create_fragment('{"n":1}', "a", index=0), create_fragment('{"n":2}', "a", index=0)
    ).calls

    assert [call.arguments for call in calls] == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("argument_text", ['{"a":', "[1]", '"text"', '{"a":' * 99 + "1" + "}" * 99])
def test_non_object_arguments_are_stored_as_malformed(argument_text):
    (call,) = decode_chat(create_fragment(argument_text, "a", id="1")).calls

    assert call.arguments == {}
    assert call.malformed == argument_text


@pytest.mark.parametrize("chunk_size", [1, 2, 5, 100])
def test_think_tags_are_parsed_across_chunk_boundaries(chunk_size):
    text = "\n<think>a < b</think>Use <think> tags."
    reply = decode_chat(
        *({"content": text[n : n + chunk_size]} for n in range(0, len(text), chunk_size))
    )

    assert reply.parts == (ReasoningPart("a < b", {}), TextPart("Use <think> tags."))


def test_partial_think_tag_remains_text():
    assert decode_chat({"content": "<thin"}).text == "<thin"


def test_content_list_can_mix_reasoning_and_text():
    thinking_block = {
        "type": "thinking",
        "thinking": [{"type": "text", "text": "hm"}],
        "signature": "s",
    }
    reply = decode_chat(
        {"content": [thinking_block, {"type": "text", "text": "Yes"}]}, {"content": "."}
    )

    assert reply.parts == (ReasoningPart("hm", {"signature": "s"}), TextPart("Yes."))


def test_stop_reason_is_derived_from_reply_content():
    assert decode_chat(create_fragment("{}", "a", id="1")).stop == "tool_calls"
    assert decode_chat({"content": "hi"}, finish_reason="tool_calls").stop == "end"
    assert decode_chat(create_fragment("{}", "a", id="1"), finish_reason="length").stop == "length"
    assert decode_chat({"refusal": "No."}).stop == "refusal"


def test_empty_signed_thinking_block_is_retained():
    thinking_events = (
        {"type": "thinking", "thinking": ""},
        {"type": "signature_delta", "signature": "s"},
    )

    assert decode_anthropic(thinking_events).parts == (ReasoningPart("", {"signature": "s"}),)


def test_server_tool_use_decodes_to_server_block():
    block = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    reply = decode_anthropic((block, {"type": "input_json_delta", "partial_json": '{"q":1}'}))

    assert reply.parts == (ServerBlock(block | {"input": {"q": 1}}),)
    assert reply.stop == "end"
    assert reply.usage == Usage(5, 2)


@pytest.mark.parametrize(
    ("reason", "expected_stop"),
    [("max_tokens", "length"), ("refusal", "refusal"), ("pause_turn", "pause"), ("new", "end")],
)
def test_anthropic_stop_reason_is_mapped(reason, expected_stop):
    assert decode_anthropic(stop=reason).stop == expected_stop


@pytest.mark.parametrize(
    ("reason", "expected_kind"),
    [("model_context_window_exceeded", "overflow"), ("schema_enforcement_failed", "transient")],
)
def test_anthropic_failure_stop_reason_raises(reason, expected_kind):
    with pytest.raises(ProviderError) as exception_info:
        decode_anthropic(stop=reason)
    assert exception_info.value.kind == expected_kind


def test_signed_gemini_part_is_not_merged():
    reply = decode_gemini({"text": "a"}, {"text": "b"}, {"text": "", "thoughtSignature": "s"})

    assert reply.parts == (TextPart("ab"), TextPart("", opaque={"thoughtSignature": "s"}))


def test_gemini_finish_reason_is_mapped():
    assert decode_gemini({"text": "a"}, finish_reason="CONTINUATION").stop == "length"
    assert decode_gemini(finish_reason="RECITATION").stop == "refusal"


def test_gemini_malformed_function_call_raises():
    with pytest.raises(ProviderError, match="MALFORMED_FUNCTION_CALL"):
        decode_gemini(finish_reason="MALFORMED_FUNCTION_CALL")


@pytest.mark.parametrize(
    ("reason", "expected_stop"), [("max_output_tokens", "length"), ("content_filter", "refusal")]
)
def test_incomplete_response_reason_is_mapped(reason, expected_stop):
    response = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    final_event = encode_sse({"type": "response.incomplete", "response": response})

    assert decode_reply("responses", [final_event])[1].stop == expected_stop


def test_encrypted_content_is_taken_from_done_event():
    def create_item(content):
        return {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": content}

    stream_bytes = encode_sse(
        {"type": "response.output_item.added", "output_index": 0, "item": create_item("early")},
        {"type": "response.output_item.done", "output_index": 0, "item": create_item("right")},
        {
            "type": "response.completed",
            "response": {"status": "completed", "output": [create_item("late")]},
        },
    )

    assert (
        decode_reply("responses", [stream_bytes])[1].parts[0].opaque["encrypted_content"] == "right"
    )


@pytest.mark.parametrize(
    ("protocol", "event", "expected_kind"),
    [
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error"}}, "transient"),
        ("anthropic", {"type": "error", "error": {"type": "invalid_request_error"}}, "rejected"),
        ("responses", {"type": "error", "code": "rate_limit_exceeded"}, "rate_limit"),
        (
            "responses",
            {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}},
            "overflow",
        ),
        ("gemini", {"error": {"code": 503, "status": "UNAVAILABLE"}}, "transient"),
        ("chat", {"choices": [{"finish_reason": "error"}]}, "transient"),
    ],
)
def test_error_event_in_stream_is_classified(protocol, event, expected_kind):
    with pytest.raises(ProviderError) as exception_info:
        decode_reply(protocol, [encode_sse(event)])
    assert exception_info.value.kind == expected_kind


VALID_REPLIES = {
    "anthropic": {
        "content": [{"type": "text", "text": "a"}, {"type": "thinking", "thinking": "b"},
                    {"type": "tool_use", "id": "1", "name": "n", "input": {}}],
        "stop_reason": "end_turn", "usage": {"input_tokens": 1},
    },
    "responses": {
        "status": "completed", "usage": {"input_tokens_details": {"cached_tokens": 1}},
        "output": [{"type": "message", "id": "m", "phase": "p", "content": [{"text": "a"}]},
                   {"type": "reasoning", "summary": [{"text": "b"}], "encrypted_content": "e"},
                   {"type": "function_call", "call_id": "1", "name": "n", "arguments": "{}"}],
    },
    "chat": {
        "usage": {"prompt_tokens": 1, "cost": 1},
        "choices": [{"finish_reason": "stop", "message": {
            "content": "a", "reasoning_details": [{"type": "reasoning.text", "text": "b"}],
            "tool_calls": [{"id": "1", "function": {"name": "n", "arguments": "{}"}}]}}],
    },
    "gemini": {
        "usageMetadata": {"promptTokenCount": 1},
        "candidates": [{"finishReason": "STOP", "content": {"parts": [
            {"text": "a"}, {"functionCall": {"name": "n", "args": {}}, "thoughtSignature": "s"}]}}],
    },
}  # fmt: skip
INVALID_VALUES = st.sampled_from([None, True, -1, 1e308, "", "x", [], [1], [[]], {}, {"type": []}])


def mutate_value(value, data):
    if not (isinstance(value, dict | list) and value) or data.draw(st.integers(0, 6)) == 0:
        return data.draw(INVALID_VALUES)
    mutated_value = value.copy()
    key = data.draw(
        st.sampled_from(
            list(mutated_value) if isinstance(mutated_value, dict) else range(len(mutated_value))
        )
    )
    mutated_value[key] = mutate_value(mutated_value[key], data)
    return mutated_value


@pytest.mark.slow
@pytest.mark.parametrize("protocol", VALID_REPLIES)
@settings(max_examples=200)
@given(data=st.data())
def test_mutated_reply_is_rejected_or_serializable(protocol, data):
    stream_bytes = json.dumps(mutate_value(VALID_REPLIES[protocol], data)).encode()

    with contextlib.suppress(ProviderError):
        deltas, reply = decode_reply(protocol, [stream_bytes])
        assert all(isinstance(delta.text, str) for delta in deltas)
        assert msgspec.json.decode(msgspec.json.encode(reply), type=Entry) == reply


@pytest.mark.parametrize("protocol", VALID_REPLIES)
@pytest.mark.parametrize(
    "stream_bytes", [b"", b"<html>Bad gateway</html>", b"data: \xff\n\n", b"[" * 10**5]
)
def test_invalid_response_body_raises_provider_error(protocol, stream_bytes):
    with pytest.raises(ProviderError):
        decode_reply(protocol, [stream_bytes])


def test_nonconforming_gateway_stream_is_decoded():
    surrogate_events = [
        {"choices": [{"delta": {"content": surrogate}}]} for surrogate in ("\ud83d", "\ude00")
    ]
    call = {"choices": [{"delta": create_fragment("{}", "a", id=7, index="0")}]}

    _, reply = decode_reply(
        "chat",
        [encode_sse("ping", surrogate_events[0]), encode_sse(surrogate_events[1], call, "[DONE]")],
    )

    assert reply.text == "😀"
    assert reply.calls[0].id == "7"
