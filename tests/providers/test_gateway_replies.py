"""Replies that deviate from their protocol in the ways that gateways and templates cause."""

import json

import pytest

from segue.core.events import Notice, ReasoningDelta, ReplyEnded, TextDelta
from segue.core.messages import ReasoningPart, TextPart
from segue.testing import Reply
from support.wire import decode_reply, encode_sse

ARGUMENTS = '{"path":"a.txt"}'
HEAD, TAIL = ARGUMENTS[:5], ARGUMENTS[5:]
COMPLETED_EVENT = {"type": "response.completed", "response": {"status": "completed", "output": []}}


def decode_chat(*deltas, usage=None):
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    return decode_reply("chat", map(encode_sse, [*events, {"usage": usage}, "[DONE]"]))


def assemble_calls(fragments):
    """Decode `fragments`, each a tuple (id, index, name, arguments), and return the tool calls."""
    deltas = [
        {"tool_calls": [{"id": id_, "index": index, "function": {"name": name, "arguments": text}}]}
        for id_, index, name, text in fragments
    ]
    return decode_chat(*deltas)[1].calls


def list_calls(calls):
    return [(call.name, call.arguments) for call in calls]


ONE_CALL_CASES = {
    "resent": [("x", 0, "read", HEAD), (None, 0, None, TAIL), ("x", 0, "read", ARGUMENTS)],
    "resent with spaces": [("x", 0, "read", ARGUMENTS), ("x", 0, "read", '{"path": "a.txt"}')],
    "resent without id": [("x", 0, "read", ARGUMENTS), (None, 0, "read", ARGUMENTS)],
    "resent without index": [("x", 0, "read", ARGUMENTS), ("x", None, "read", ARGUMENTS)],
    "resent in fragments": [("x", 0, "read", HEAD), (None, 0, None, TAIL)] * 2,
    "placeholder": [("x", 0, "read", "{}"), (None, 0, None, HEAD), (None, 0, None, TAIL)],
    "named placeholder": [("x", 0, "read", "{}"), ("x", 0, "read", ARGUMENTS)],
    "arguments twice": [("x", 0, "read", ARGUMENTS), (None, 0, None, ARGUMENTS)],
    "again as a string": [("x", 0, "read", ARGUMENTS), (None, 0, None, json.dumps(ARGUMENTS))],
    "new ids": [("x", 0, "read", ""), ("x2", 0, None, HEAD), ("x3", 0, None, TAIL)],
    "new ids with names": [("x", 0, "read", HEAD), ("x2", 0, "read", TAIL)],
    "id after name": [(None, 0, "read", ""), ("x", 0, None, HEAD), (None, 0, None, TAIL)],
    "id after name, no index": [(None, None, "read", ""), ("x", None, None, ARGUMENTS)],
    "name after id": [("x", 0, None, ""), (None, 0, "read", ARGUMENTS)],
}
TWO_CALL_CASES = {
    "own ids": [("x", 0, "read", ARGUMENTS), ("y", 0, "read", ARGUMENTS)],
    "own indexes": [("x", 0, "read", ARGUMENTS), ("x", 1, "read", ARGUMENTS)],
    "no ids": [(None, 0, "read", ARGUMENTS)] * 2,
    "no ids or indexes": [(None, None, "read", ARGUMENTS)] * 2,
    "no ids, name first": [(None, 0, "read", ""), (None, 0, None, ARGUMENTS)] * 2,
    "id before each name": [
        ("x", 0, None, ""), (None, 0, "read", ARGUMENTS),
        ("y", 0, None, ""), (None, 0, "read", ARGUMENTS),
    ],
    "both resent": [("x", 0, "read", ARGUMENTS), ("y", 1, "read", ARGUMENTS)] * 2,
    "both resent, one id": [("x", 0, "read", ARGUMENTS), ("x", 1, "read", ARGUMENTS)] * 2,
}  # fmt: skip


@pytest.mark.parametrize("fragments", ONE_CALL_CASES.values(), ids=ONE_CALL_CASES)
def test_redundant_or_relabelled_fragments_form_one_call(fragments):
    (call,) = assemble_calls(fragments)

    assert (call.id, call.name, call.arguments) == ("x", "read", {"path": "a.txt"})


@pytest.mark.parametrize("fragments", TWO_CALL_CASES.values(), ids=TWO_CALL_CASES)
def test_distinct_calls_with_equal_arguments_are_retained(fragments):
    assert list_calls(assemble_calls(fragments)) == [("read", {"path": "a.txt"})] * 2


@pytest.mark.parametrize(("ids", "expected_call_count"), [("xx", 1), ("xy", 2), ([None, None], 2)])
def test_gemini_calls_are_deduplicated_by_id(ids, expected_call_count):
    parts = [{"functionCall": {"id": id_, "name": "read", "args": {}}} for id_ in ids]
    event = {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}

    assert len(decode_reply("gemini", [encode_sse(event)])[1].calls) == expected_call_count


def test_repeated_responses_item_is_deduplicated():
    item = {"type": "function_call", "call_id": "x", "name": "read", "arguments": ARGUMENTS}
    done_event = {"type": "response.output_item.done", "item": item}
    output = [{"type": "reasoning", "summary": []}, item]
    completed_event = COMPLETED_EVENT | {"response": {"output": output}}

    assert (
        len(
            decode_reply("responses", [encode_sse(done_event, done_event, completed_event)])[
                1
            ].calls
        )
        == 1
    )


@pytest.mark.parametrize("protocol", ["chat", "anthropic", "responses", "gemini"])
@pytest.mark.parametrize(
    ("text", "expected"), [('{"a": "b\n\tc"}', {"a": "b\n\tc"}), (r'{"a": "\w"}', None)]
)
def test_arguments_allow_control_characters_but_not_invalid_escapes(protocol, text, expected):
    function = {"name": "n", "arguments": text}
    parts = [{"functionCall": {"name": "n", "args": text}}]
    response = {
        "chat": {"choices": [{"message": {"tool_calls": [{"function": function}]}}]},
        "anthropic": {"content": [{"type": "tool_use", "name": "n", "input": text}]},
        "responses": {"output": [{"type": "function_call", **function}]},
        "gemini": {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]},
    }[protocol]

    (call,) = decode_reply(protocol, [json.dumps(response).encode()])[1].calls

    assert call.arguments == (expected or {})
    assert call.malformed == (None if expected else text)


def test_empty_input_delta_preserves_initial_input():
    block = {"type": "tool_use", "id": "x", "name": "read", "input": {"path": "a.txt"}}
    delta = {"type": "input_json_delta", "partial_json": ""}
    stream_bytes = encode_sse(
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "message_stop"},
    )

    assert decode_reply("anthropic", [stream_bytes])[1].calls[0].arguments == {"path": "a.txt"}


def decode_content(text, chunk_size):
    return decode_chat(
        *({"content": text[n : n + chunk_size]} for n in range(0, len(text), chunk_size))
    )


def join_valid_deltas(deltas, delta_type):
    start_index = max((n for n, d in enumerate(deltas) if d == ReplyEnded(kept=False)), default=0)
    return "".join(delta.text for delta in deltas[start_index:] if isinstance(delta, delta_type))


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 7, 100])
@pytest.mark.parametrize(
    ("text", "expected_reasoning", "expected_answer"),
    [
        ("Let me\nponder.\n</think>\n\nAnswer", "Let me\nponder.\n", "Answer"),
        ("Hm.\r\n</thinking>\r\nA\n</think>\nB", "Hm.\r\n", "A\n</think>\nB"),
        ("Hm.\n</think>", "Hm.\n", ""),
        ("<thinking>Hm.</thinking>Answer", "Hm.", "Answer"),
    ],
)
def test_text_before_closing_think_tag_is_reasoning(
    text, expected_reasoning, expected_answer, chunk_size
):
    deltas, reply = decode_content(text, chunk_size)

    assert reply.parts[0] == ReasoningPart(expected_reasoning, {})
    assert reply.text == expected_answer
    assert join_valid_deltas(deltas, TextDelta) == expected_answer
    assert join_valid_deltas(deltas, ReasoningDelta) == expected_reasoning


@pytest.mark.parametrize("chunk_size", [1, 3, 100])
@pytest.mark.parametrize(
    "text",
    [
        "It ends with </think>\nas usual.",
        "A\n</think> ends it.\n",
        "The tag:\n```\n</think>\n```\nDone.",
        "Write\n<think>\nidea\n</think>\nfirst.",
    ],
)
def test_quoted_closing_think_tag_remains_text(text, chunk_size):
    deltas, reply = decode_content(text, chunk_size)

    assert reply.parts == (TextPart(text),)
    assert "".join(delta.text for delta in deltas) == text


def test_unemitted_deltas_are_not_retracted():
    assert decode_content("Hm.\n</think>\nA", 100)[0] == [ReasoningDelta("Hm.\n"), TextDelta("A")]
    assert decode_content("</think>\n\nA", 1)[0] == [TextDelta("A")]


def test_ask_prints_only_the_answer_after_an_unmatched_closing_tag(segue, fake):
    fake.script(Reply("Let me ponder.\n</think>\n\nAnswer"))

    assert segue("ask", "Go", "--on", "llamacpp:m").stdout == "Answer\n"


@pytest.mark.parametrize("position", [{}, {"output_index": 0}])
def test_responses_text_is_recovered_from_deltas(position):
    events = [{"type": "response.output_text.delta", "delta": d, **position} for d in ("Hel", "lo")]

    deltas, reply = decode_reply("responses", [encode_sse(*events, COMPLETED_EVENT)])

    assert deltas == [TextDelta("Hello")]
    assert reply.parts == (TextPart("Hello"),)


def test_responses_call_is_recovered_from_deltas():
    item = {"type": "function_call", "call_id": "x", "name": "read", "arguments": ""}
    added_event = {"type": "response.output_item.added", "output_index": 0, "item": item}
    delta = {"type": "response.function_call_arguments.delta", "output_index": 0}
    stream_bytes = encode_sse(
        added_event, delta | {"delta": HEAD}, delta | {"delta": TAIL}, COMPLETED_EVENT
    )

    assert list_calls(decode_reply("responses", [stream_bytes])[1].calls) == [
        ("read", {"path": "a.txt"})
    ]


def test_encrypted_reasoning_is_filled_in_from_the_final_response():
    item = {"type": "reasoning", "id": "rs", "summary": []}
    done_event = {"type": "response.output_item.done", "output_index": 0, "item": item}
    completed_event = COMPLETED_EVENT | {
        "response": {"output": [item | {"encrypted_content": "late"}]}
    }

    (reasoning,) = decode_reply("responses", [encode_sse(done_event, completed_event)])[1].parts

    assert reasoning.opaque == {"id": "rs", "summary": [], "encrypted_content": "late"}


@pytest.mark.parametrize(
    ("reason", "expected_notice_count"), [("prefix_mismatch", 1), ("turn_boundary", 0)]
)
def test_reasoning_removed_by_provider_is_reported(reason, expected_notice_count):
    removal = {"id": "rs", "type": "reasoning", "action": "removed", "reason": reason}
    completed_event = COMPLETED_EVENT | {"response": {"input_transformations": [removal]}}

    deltas, _ = decode_reply("responses", [encode_sse(completed_event)])

    assert [isinstance(d, Notice) and reason in d.text for d in deltas] == [
        True
    ] * expected_notice_count


@pytest.mark.parametrize(
    ("is_byok", "upstream_cost", "expected"),
    [(True, 2, 2.25), (False, 2, 0.25), (True, None, None)],
)
def test_upstream_cost_is_added_for_byok(is_byok, upstream_cost, expected):
    details = {"upstream_inference_cost": upstream_cost}
    usage = {"cost": 0.25, "is_byok": is_byok, "cost_details": details}

    assert decode_chat(usage=usage)[1].cost_usd == expected
