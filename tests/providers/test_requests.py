"""The request URLs, headers and bodies that each codec builds."""

import asyncio

import pytest

from segue.config.credentials import CredentialStore
from segue.core.entries import SetupEntry
from segue.core.messages import ReasoningPart, TextPart, ToolCall
from segue.providers import json_schema
from segue.providers.auth import create_authorizer, get_custom_headers
from segue.providers.codecs import create_codec
from support.wire import (
    SETUP,
    append_reply,
    build_body,
    build_view,
    create_result_message,
    create_target,
    create_user_message,
)

HELLO_HISTORY = [SETUP, create_user_message("Hello")]
AZURE_ON_CHAT = "[servers.azure]\nprotocol = 'chat'"
ADAPTIVE_THINKING = {"type": "adaptive", "display": "summarized"}


@pytest.mark.parametrize(
    ("model", "reasoning", "expected_thinking", "expected_effort"),
    [
        ("claude-haiku-4-5-20251001", "medium", {"type": "enabled", "budget_tokens": 8192}, None),
        ("claude-sonnet-4-20250514", 10, {"type": "enabled", "budget_tokens": 1024}, None),
        ("claude-haiku-4-5", "none", None, None),
        ("claude-sonnet-4-6", None, None, None),
        ("claude-sonnet-4-6", "xhigh", ADAPTIVE_THINKING, "max"),
        ("claude-opus-4-8", 2000, ADAPTIVE_THINKING, "low"),
        ("claude-opus-5", "none", {"type": "disabled"}, None),
        ("claude-sonnet-5-5", "none", {"type": "between_tools"}, None),
        ("claude-sonnet-5-6", None, ADAPTIVE_THINKING, None),
        ("claude-sonnet-5-6", "none", ADAPTIVE_THINKING, "low"),
        ("claude-ballad-9", "none", ADAPTIVE_THINKING, "low"),  # newer than the profile table
    ],
)
def test_anthropic_thinking_config_depends_on_model(
    model, reasoning, expected_thinking, expected_effort
):
    request_body = build_body(
        HELLO_HISTORY, create_target(f"anthropic:{model}", reasoning=reasoning)
    )

    assert request_body.get("thinking") == expected_thinking
    assert request_body.get("output_config", {}).get("effort") == expected_effort


def test_thinking_budget_is_below_max_tokens():
    target = create_target("anthropic:claude-haiku-4-5", reasoning="max", max_tokens=4000)

    assert build_body(HELLO_HISTORY, target)["thinking"]["budget_tokens"] == 3000


@pytest.mark.parametrize(
    ("model", "reasoning", "expected"),
    [
        ("gpt-4.1", "high", None),
        ("gpt-5.4", None, None),
        ("gpt-5.5", None, {"summary": "auto"}),
        ("gpt-5.6-sol", "minimal", {"effort": "low", "summary": "auto"}),
        ("gpt-6-luna", "none", {"effort": "none"}),
        ("gpt-6.1-sol", "none", {"effort": "low", "summary": "auto"}),
        ("o3", "max", {"effort": "high", "summary": "auto"}),
    ],
)
def test_responses_reasoning_config_depends_on_model(model, reasoning, expected):
    request = build_body(HELLO_HISTORY, create_target(f"openai:{model}", reasoning=reasoning))

    assert request.get("reasoning") == expected
    assert request["store"] is False
    assert ("include" in request) == (model != "gpt-4.1")


@pytest.mark.parametrize(
    ("model", "reasoning", "expected"),
    [
        ("gemini-2.5-flash", "none", {"thinkingBudget": 0}),
        ("gemini-2.5-pro", "none", {"thinkingBudget": 128}),
        ("gemini-3-flash-preview", "none", {"thinkingLevel": "MINIMAL"}),
        ("gemini-3.8-flash", "minimal", {"thinkingLevel": "LOW"}),
        ("gemini-4-hydrogen", "max", {"thinkingLevel": "XHIGH"}),
        ("gemini-5", None, {}),
    ],
)
def test_gemini_thinking_config_depends_on_model(model, reasoning, expected):
    config = build_body(HELLO_HISTORY, create_target(f"google:{model}", reasoning=reasoning))[
        "generationConfig"
    ]

    config["thinkingConfig"].pop("includeThoughts", None)
    assert config["thinkingConfig"] == expected


@pytest.mark.parametrize(
    ("name", "reasoning", "expected_fields"),
    [
        ("azure:gpt-5.5", "low", {"reasoning_effort": "low", "max_completion_tokens": 99}),
        ("azure:mistral-large", None, {"max_tokens": 99}),
        ("openrouter:x/y", 3000, {"reasoning": {"max_tokens": 3000}, "max_tokens": 99}),
        ("mistral:mistral-small-latest", "low", {"reasoning_effort": "high", "max_tokens": 99}),
        ("deepseek", "none", {"thinking": {"type": "disabled"}, "max_tokens": 99}),
        (
            "groq:qwen/qwen3.8-27b",
            "high",
            {
                "reasoning_effort": "high",
                "reasoning_format": "parsed",
                "max_completion_tokens": 99,
            },
        ),
        (
            "vllm:qwen",
            "none",
            {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 99},
        ),
    ],
)
def test_chat_dialect_selects_request_fields(configure, name, reasoning, expected_fields):
    configure(AZURE_ON_CHAT)
    request_body = build_body(
        HELLO_HISTORY, create_target(name, reasoning=reasoning, max_tokens=99)
    )

    common_fields = ("model", "stream", "stream_options", "tools", "messages")
    assert {
        key: value for key, value in request_body.items() if key not in common_fields
    } == expected_fields


@pytest.mark.parametrize(
    ("name", "variables", "expected_url", "expected_headers"),
    [
        (
            "anthropic:m",
            {"ANTHROPIC_API_KEY": "k"},
            "https://api.anthropic.com/v1/messages",
            {"x-api-key": "k"},
        ),
        (
            "anthropic:m",
            {"ANTHROPIC_AUTH_TOKEN": "k", "ANTHROPIC_BASE_URL": "http://h/"},
            "http://h/v1/messages",
            {"authorization": "Bearer k"},
        ),
        (
            "openai:m",
            {
                "OPENAI_ORG_ID": "o",
                "OPENAI_BASE_URL": "http://h/v1",
                "SEGUE_OPENAI_BASE_URL": "http://s",
            },
            "http://s/responses",
            {"openai-organization": "o"},
        ),
        (
            "google:a/b?",
            {"GEMINI_API_KEY": "no", "GOOGLE_API_KEY": "k", "GOOGLE_GEMINI_BASE_URL": "http://h"},
            "http://h/v1beta/models/a%2Fb%3F:streamGenerateContent?alt=sse",
            {"x-goog-api-key": "k"},
        ),
        (
            "groq:m",
            {"GROQ_API_KEY": "k\n", "GROQ_BASE_URL": "http://h"},
            "http://h/openai/v1/chat/completions",
            {"authorization": "Bearer k"},
        ),
        (
            "azure:d",
            {"AZURE_OPENAI_ENDPOINT": "http://h/", "AZURE_OPENAI_API_KEY": "k"},
            "http://h/openai/v1/chat/completions",
            {"api-key": "k"},
        ),
        (
            "azure:d",
            {
                "AZURE_OPENAI_ENDPOINT": "http://h",
                "OPENAI_API_VERSION": "1",
                "AZURE_OPENAI_AD_TOKEN": "k",
            },
            "http://h/openai/deployments/d/chat/completions?api-version=1",
            {"authorization": "Bearer k"},
        ),
        ("ollama:a:b", {"OLLAMA_HOST": "box"}, "http://box:11434/v1/chat/completions", {}),
    ],
)
def test_environment_selects_url_and_credential_header(
    configure, monkeypatch, name, variables, expected_url, expected_headers
):
    configure(AZURE_ON_CHAT)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    target = create_target(name)

    credentials = CredentialStore()
    encoded_request = create_codec(target).build_request(build_view(HELLO_HISTORY, target))

    request = asyncio.run(
        create_authorizer(target.server, credentials).authorize_request(encoded_request)
    )

    assert request.url == expected_url
    assert (
        expected_headers.items()
        <= (get_custom_headers(target.server, credentials) | request.headers).items()
    )


def test_cache_markers_are_on_system_prompt_and_last_two_inputs():
    target, entries = create_target("anthropic"), HELLO_HISTORY
    for number in range(5):
        entries = [
            *append_reply(entries, target, ToolCall(f"c{number}", "look", {})),
            create_result_message(f"c{number}", "x"),
        ]

    request_body = build_body(entries, target)

    marker_indexes = [
        n for n, m in enumerate(request_body["messages"]) if "cache_control" in m["content"][-1]
    ]
    assert marker_indexes == [8, 10]
    assert "cache_control" in request_body["system"][0]


def test_openrouter_sends_cache_markers_only_for_claude():
    assert (
        "cache_control"
        in build_body(HELLO_HISTORY, create_target("openrouter"))["messages"][-1]["content"][0]
    )
    assert (
        build_body(HELLO_HISTORY, create_target("openrouter:openai/gpt-5.5"))["messages"][-1][
            "content"
        ]
        == "Hello"
    )


def test_responses_item_ids_are_sent_only_with_reasoning():
    issuer = create_target("openai:gpt-5.5")
    parts = (
        ReasoningPart("", {"id": "rs", "summary": [], "encrypted_content": "e"}),
        ToolCall("a", "look", {}, opaque={"id": "fc"}),
        TextPart("Looking.", "commentary", {"id": "msg"}),
    )
    entries = [
        *append_reply(HELLO_HISTORY, issuer, *parts),
        create_result_message("a", "x", is_error=True),
    ]

    issuer_items = build_body(entries, issuer)["input"][1:]
    other_items = build_body(entries, create_target("openai:gpt-5.4"))["input"][1:]

    assert [item.get("id") for item in issuer_items] == ["rs", "fc", "msg", None]
    assert other_items == [
        {"role": "assistant", "content": "Looking.", "phase": "commentary"},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        | {"status": "completed"},
        {"type": "function_call_output", "call_id": "a", "output": "Error: x"},
    ]


CLOSED_SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string"}},
    "required": ["title"],
    "additionalProperties": False,
}


TITLE_SCHEMA = {"oneOf": [{"const": "a", "type": "string"}, {"type": "integer", "minimum": 1}]}
OPEN_SCHEMA = {"$schema": "x", "type": "object", "properties": {"title": TITLE_SCHEMA}}


def test_anthropic_schema_is_closed_and_has_no_constraints():
    assert json_schema.to_anthropic_schema(OPEN_SCHEMA) == {
        "type": "object",
        "properties": {"title": {"anyOf": [{"const": "a", "type": "string"}, {"type": "integer"}]}},
        "additionalProperties": False,
    }


def test_anthropic_schema_is_omitted_for_object_without_properties():
    assert json_schema.to_anthropic_schema({"type": "object"}) is None


def test_gemini_schema_converts_const_to_enum():
    assert json_schema.to_gemini_schema(OPEN_SCHEMA)["properties"]["title"]["anyOf"] == [
        {"type": "string", "enum": ["a"]},
        {"type": "integer", "minimum": 1},
    ]


def test_openai_format_is_strict_only_for_closed_schema():
    assert not json_schema.to_openai_format(OPEN_SCHEMA)["strict"]
    assert json_schema.to_openai_format(CLOSED_SCHEMA)["strict"]


def test_openai_format_is_omitted_for_non_object_schema():
    assert json_schema.to_openai_format({"type": "array"}) is None


@pytest.mark.parametrize("name", ["google:gemini-2.5-pro", "groq", "ollama:m"])
def test_output_schema_is_omitted_when_incompatible_with_tools(name):
    assert "title" not in str(build_body(HELLO_HISTORY, create_target(name), schema=CLOSED_SCHEMA))
    assert "title" in str(
        build_body(
            [SetupEntry("s"), create_user_message("a")], create_target(name), schema=CLOSED_SCHEMA
        )
    )
