"""Request fields for caching, tool streaming and replay on Messages and Responses."""

import pytest
from msgspec.structs import replace

from segue.core.messages import ToolCall, create_image_part
from support.cli import create_image
from support.wire import (
    SETUP,
    append_reply,
    build_body,
    create_result_message,
    create_target,
    create_user_message,
)

HELLO_HISTORY = [SETUP, create_user_message("Hello")]


def create_claude_target(**server_fields):
    base_target = create_target("anthropic")
    return replace(base_target, server=replace(base_target.server, **server_fields))


@pytest.mark.parametrize(("ttl", "expected"), [("5m", {}), ("1h", {"ttl": "1h"})])
def test_every_cache_marker_has_the_configured_ttl(ttl, expected):
    claude_target = create_claude_target(cache_ttl=ttl)

    request = build_body(
        [*append_reply(HELLO_HISTORY, claude_target, "Hi."), create_user_message("More")],
        claude_target,
    )

    blocks = [*request["system"], *(b for m in request["messages"] for b in m["content"])]
    markers = [block["cache_control"] for block in blocks if "cache_control" in block]
    assert markers == [{"type": "ephemeral", **expected}] * 3


@pytest.mark.parametrize(("is_enabled", "expected"), [(True, True), (False, None)])
def test_eager_input_streaming_follows_the_server_setting(is_enabled, expected):
    (tool,) = build_body(HELLO_HISTORY, create_claude_target(eager_tool_streaming=is_enabled))[
        "tools"
    ]

    assert tool.get("eager_input_streaming") is expected


def test_error_result_images_follow_all_results():
    claude_target, image = (
        create_target("anthropic"),
        create_image_part("image/png", create_image()),
    )
    entries = append_reply(
        HELLO_HISTORY, claude_target, ToolCall("a", "look", {}), ToolCall("b", "look", {})
    )
    entries += [create_result_message("a", image, is_error=True), create_result_message("b", image)]

    error_result, success_result, *remainder = build_body(entries, claude_target)["messages"][-1][
        "content"
    ]

    assert error_result["is_error"] is True
    assert [block["type"] for block in error_result["content"]] == ["text"]
    assert [block["type"] for block in success_result["content"]] == ["image"]
    assert [block["type"] for block in remainder] == ["text", "image"]


def test_replayed_responses_call_has_completed_status():
    openai_target = create_target("openai")
    entries = [
        *append_reply(HELLO_HISTORY, openai_target, ToolCall("a", "look", {})),
        create_result_message("a", "x"),
    ]

    assert build_body(entries, openai_target)["input"][1]["status"] == "completed"
