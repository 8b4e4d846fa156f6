import base64
import io

import pytest
from PIL import Image as Pillow

from segue.core.entries import ContextEntry, MessageEntry, SetupEntry, StaleReasoningEntry
from segue.core.messages import ImagePart, ReasoningPart, TextPart, ToolCall, create_image_part
from segue.providers.handoff import build_handoff_report
from segue.providers.images import collect_images
from segue.providers.projection import Projection
from segue.providers.request_view import HistoryConstraints
from segue.providers.text_tool_calls import extract_text_tool_calls
from support.cli import create_image
from support.wire import (
    SETUP,
    TOOL,
    append_reply,
    build_body,
    build_view,
    create_result_message,
    create_target,
    create_user_message,
)

HELLO_HISTORY = [SETUP, create_user_message("Hello")]
SIGNED_REASONING = ReasoningPart("Hm.", {"signature": "s"})


def get_reasoning_texts(entries, target):
    return [
        p.text
        for m in build_view(entries, target).messages
        for p in m.parts
        if isinstance(p, ReasoningPart)
    ]


def get_projected_images(entries, target):
    return [
        image
        for message in build_view(entries, target).messages
        for image in collect_images(message.parts)
    ]


def test_each_call_is_projected_with_exactly_one_result():
    calls = (ToolCall("a", "look", {}), ToolCall("b", "look", {}))
    entries = [
        *append_reply(HELLO_HISTORY, create_target("google"), *calls),
        create_result_message("b", "B"),
        create_result_message("z", "Z"),
        create_user_message("And?"),
    ]

    results = build_view(entries, create_target("anthropic")).messages[2].parts

    assert [(r.call_id, r.is_error) for r in results] == [("a", True), ("b", False)]
    assert "outcome is unknown" in results[0].text


def test_reasoning_is_not_replayed_to_another_base_url(monkeypatch):
    issuer = create_target("anthropic")
    entries = append_reply(HELLO_HISTORY, issuer, SIGNED_REASONING, "Hi.")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://other.example/anthropic")
    other_target = create_target("anthropic")

    assert get_reasoning_texts(entries, issuer) == ["Hm."]
    assert get_reasoning_texts(entries, other_target) == []
    assert (
        "1 reasoning block stays with anthropic"
        in build_handoff_report(entries, other_target, issuer, None).summary
    )


def test_reasoning_is_replayed_across_models_only_on_anthropic():
    for server, expected in (("anthropic", ["Hm."]), ("openai", []), ("google", [])):
        entries = append_reply(HELLO_HISTORY, create_target(f"{server}:a"), SIGNED_REASONING, "Hi.")
        assert get_reasoning_texts(entries, create_target(f"{server}:b")) == expected


@pytest.mark.parametrize(
    "change",
    [SetupEntry("Other.", (TOOL,)), SetupEntry("Be brief."), StaleReasoningEntry("anthropic")],
)
def test_reasoning_before_prefix_change_is_omitted(change):
    target = create_target("anthropic")
    entries = [
        *append_reply(HELLO_HISTORY, target, SIGNED_REASONING, "Hi."),
        change,
        create_user_message("More"),
    ]
    entries = append_reply(entries, target, ReasoningPart("New.", {"signature": "t"}), "Sure.")

    assert get_reasoning_texts(entries, target) == ["New."]


def test_reasoning_of_truncated_reply_is_omitted():
    target = create_target("anthropic")

    assert (
        get_reasoning_texts(
            append_reply(HELLO_HISTORY, target, SIGNED_REASONING, "Hi", stop="length"), target
        )
        == []
    )


@pytest.mark.parametrize(
    ("retention", "expected"),
    [("all", ["Hm.", "Now."]), ("completed_turns", ["Now."]), ("none", [])],
)
def test_retention_setting_selects_replayed_reasoning(retention, expected):
    target = create_target("anthropic", reasoning_retention=retention)
    entries = [
        *append_reply(HELLO_HISTORY, target, SIGNED_REASONING, "Hi."),
        create_user_message("More"),
    ]
    entries = append_reply(
        entries, target, ReasoningPart("Now.", {"signature": "t"}), ToolCall("a", "look", {})
    )

    assert get_reasoning_texts([*entries, create_result_message("a", "x")], target) == expected


@pytest.mark.parametrize(
    ("name", "max_length"),
    [("anthropic", 64), ("groq:m", 40), ("mistral", 9), ("vllm:devstral", 9)],
)
def test_call_ids_are_mapped_deterministically_without_collisions(name, max_length):
    ids = ["x" * 225 + "|" + "y" * 224, "a" * 40 + "1", "a" * 40 + "2", "", "again"]
    entries = HELLO_HISTORY
    for call_id in (*ids, "again"):
        entries = [
            *append_reply(entries, create_target("google"), ToolCall(call_id, "a.b", {})),
            create_result_message(call_id, "x"),
        ]

    messages = build_view(entries, create_target(name)).messages
    projected_ids = [message.parts[0].id for message in messages[1::2]]

    assert len(set(projected_ids)) == 6
    assert all(0 < len(call_id) <= max_length for call_id in projected_ids)
    assert all(call_id.isalnum() for call_id in projected_ids)
    assert projected_ids == [message.parts[0].call_id for message in messages[2::2]]
    assert build_view(entries[:6], create_target(name)).messages == messages[:5]
    assert "." not in messages[1].parts[0].name


@pytest.fixture
def unsigned_history():
    """A history that ends with two tool calls without reasoning, and their results."""
    calls = (ToolCall("a", "look", {}), ToolCall("b", "look", {}))
    return [
        *append_reply(HELLO_HISTORY, create_target("groq"), *calls),
        create_result_message("a", "x"),
        create_result_message("b", "y"),
    ]


@pytest.mark.parametrize(("target_name", "expected"), [("deepseek", ""), ("mistral", None)])
def test_unsigned_calls_get_empty_reasoning_only_if_required(
    unsigned_history, target_name, expected
):
    reply = build_body(unsigned_history, create_target(target_name))["messages"][2]

    assert ("reasoning_content" in reply) == (expected is not None)
    assert reply.get("reasoning_content") == expected


def test_first_unsigned_gemini_call_gets_placeholder_signature(unsigned_history):
    parts = build_body(unsigned_history, create_target("google"))["contents"][1]["parts"]

    assert ["thoughtSignature" in part for part in parts] == [True, False]


def test_thinking_is_disabled_until_unsigned_tool_loop_ends(unsigned_history):
    target = create_target("anthropic:claude-haiku-4-5", reasoning="low")
    next_turn = [*append_reply(unsigned_history, target, "Done."), create_user_message("Next")]

    assert "thinking" not in build_body(unsigned_history, target)
    assert "thinking" in build_body(next_turn, target)


def test_unsigned_calls_are_graded_as_compensated(unsigned_history):
    report = build_handoff_report(unsigned_history, create_target("google"), None, None)

    assert report.grade == "compensated"


@pytest.mark.parametrize(
    ("block_count", "expected"),
    [(1, "1 reasoning block stays with anthropic"), (2, "2 reasoning blocks stay with anthropic")],
)
def test_handoff_summary_inflects_omission_by_count(block_count, expected):
    entries = append_reply(
        HELLO_HISTORY, create_target("anthropic"), *[SIGNED_REASONING] * block_count, "Hi."
    )

    report = build_handoff_report(entries, create_target("google"), None, None)

    assert report.summary.endswith(expected)


def test_handoff_summary_reports_compaction_of_conversation():
    entries = [SETUP, create_user_message("word " * 4000)]

    report = build_handoff_report(entries, create_target("google"), None, 2000)

    assert "; the conversation is compacted first" in report.summary


def test_oversized_image_is_downscaled_without_changing_the_original():
    original_image = create_image_part("image/png", create_image(9000, 90))
    entries = [SETUP, create_user_message("See", original_image)]

    (projected_image,) = get_projected_images(entries, create_target("anthropic"))

    assert Pillow.open(io.BytesIO(base64.b64decode(projected_image.data))).size == (2000, 20)
    assert entries[1].parts[1] is original_image


def test_image_is_replaced_by_placeholder_for_text_only_model():
    entries = [SETUP, create_user_message("See", create_image_part("image/png", create_image()))]

    assert (
        "takes text only"
        in build_body(entries, create_target("deepseek"))["messages"][1]["content"]
    )


def test_handoff_report_lists_lost_capabilities():
    report = build_handoff_report(
        HELLO_HISTORY, create_target("deepseek"), create_target("anthropic"), None
    )

    assert report.lost == ("images", "structured output")


def test_unsupported_image_is_converted_or_omitted():
    gif_image, corrupt_image = (
        create_image_part("image/gif", create_image(image_format="gif")),
        create_image_part("image/png", create_image()[:40]),
    )

    assert [
        i.media_type
        for i in get_projected_images(
            [create_user_message(gif_image, corrupt_image)], create_target("google")
        )
    ] == ["image/png"]


def test_oldest_images_are_omitted_over_the_count_limit():
    entries = [
        create_user_message(create_image_part("image/png", create_image(n, 1)))
        for n in range(1, 101)
    ]

    assert get_projected_images(entries, create_target("anthropic")) == [
        entry.parts[0] for entry in entries[10:]
    ]


def test_tool_result_image_is_moved_after_all_results():
    calls = (ToolCall("a", "look", {}), ToolCall("b", "look", {}))
    image = create_image_part("image/png", create_image())
    entries = [
        *append_reply(HELLO_HISTORY, create_target("google"), *calls),
        create_result_message("a", image),
        create_result_message("b", "x"),
        create_user_message("So?"),
    ]

    messages = build_view(entries, create_target("mistral")).messages

    assert [m.role for m in messages] == ["user", "assistant", "tool", "assistant", "user"]
    assert [type(part) for part in messages[-1].parts] == [TextPart, ImagePart, TextPart]


def test_context_between_call_and_result_is_deferred():
    entries = [
        *append_reply(HELLO_HISTORY, create_target("google"), ToolCall("a", "look", {})),
        ContextEntry("t", "note"),
        create_result_message("a", "x"),
    ]

    *_, results, note = build_view(entries, create_target("anthropic")).messages

    assert results.parts[0].text == "x"
    assert "note" in note.parts[0].text


def test_paused_reply_ends_request_only_for_its_issuer():
    entries = append_reply(HELLO_HISTORY, create_target("anthropic"), "Searching.", stop="pause")

    assert build_view(entries, create_target("anthropic")).messages[-1].role == "assistant"
    assert build_view(entries, create_target("google")).messages[-1].role == "user"


def test_text_digest_depends_only_on_text():
    entries = append_reply(HELLO_HISTORY, create_target("anthropic"), SIGNED_REASONING, "Hi.")

    digests = {
        build_handoff_report(entries, create_target(n), None, None).text_sha256
        for n in ("google", "mistral")
    }

    assert len(digests) == 1
    assert (
        build_handoff_report(
            [*entries, create_user_message("x")], create_target("google"), None, None
        ).text_sha256
        not in digests
    )


def test_handoff_grade_depends_on_context_window():
    entries = [SETUP, create_user_message("word " * 4000)]

    grades = [
        build_handoff_report(entries, create_target("google"), None, context_window).grade
        for context_window in (9000, 2000, 20)
    ]

    assert grades == ["exact", "degraded", "refused"]


CALL = '{"name": "look", "arguments": {"at": "x"}}'


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"\n<tool_call>\n{CALL}\n</tool_call>\n",
        f"```json\n{CALL}\n```",
        f"[TOOL_CALLS][{CALL}]",
        '<|python_tag|>{"type": "function", "name": "look", "parameters": {"at": "x"}}',
        "<tool_call><function=look>\n<parameter=at>\nx\n</parameter>\n</function></tool_call>",
        '<function=look>{"at": "x"}</function>',
    ],
)
def test_reply_consisting_of_call_markup_is_converted(text):
    reply = extract_text_tool_calls(
        MessageEntry("assistant", (TextPart(text),), stop="end"), [TOOL]
    )

    assert [(c.name, c.arguments) for c in reply.parts] == [("look", {"at": "x"})]
    assert reply.stop == "tool_calls"


@pytest.mark.parametrize(
    "text",
    [
        f"You could send <tool_call>{CALL}</tool_call>",
        f"<tool_call>{CALL}</tool_call> is the form, as in <tool_call>{CALL}</tool_call>",
        f"```json\n{CALL}\n```\nThat is how it looks.",
        f"```python\n{CALL}\n```",
        CALL.replace("look", "other"),
        '{"name": "look", "description": "Look.", "parameters": {}}',
        "[]",
    ],
)
def test_quoted_call_markup_remains_text(text):
    reply = MessageEntry("assistant", (TextPart(text),), stop="end")

    assert extract_text_tool_calls(reply, [TOOL]) is reply


def test_reading_token_count_does_not_close_pending_call():
    target = create_target("anthropic")
    projection = Projection(
        append_reply(HELLO_HISTORY, target, ToolCall("a", "look", {})), target, HistoryConstraints()
    )

    initial_count = projection.token_count
    projection.try_append_entry(create_result_message("a", "found " * 100))

    assert projection.token_count > initial_count + 100
    assert projection.build_view().messages[-1].parts[0].text.startswith("found")


def test_corrupt_ancillary_png_chunk_is_removed():
    valid_png = create_image()
    corrupt_png = valid_png[:33] + b"\0\0\0\1iCCPxbad!" + valid_png[33:]

    projected_images = get_projected_images(
        [create_user_message(create_image_part("image/png", corrupt_png))],
        create_target("anthropic"),
    )

    assert projected_images == [create_image_part("image/png", valid_png)]
