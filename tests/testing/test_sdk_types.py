"""Tests that `validate_request` accepts valid bodies and detects an error at any depth."""

import copy

import pytest

from segue.testing import Request
from support.sdk_types import validate_request

SCHEMA = {"type": "object", "properties": {}}
FREE_FORM_FIELDS = ("input_schema", "parameters", "parametersJsonSchema", "args", "response")
TEXT_BLOCK = {"type": "text", "text": "Hello"}
CHAT_BODY = {
    "model": "m",
    "stream": True,
    "tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
    "messages": [
        {
            "role": "user",
            "content": [TEXT_BLOCK, {"type": "image_url", "image_url": {"url": "data:"}}],
        },
        {
            "role": "assistant",
            "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "done"},
    ],
}
MESSAGES_BODY = {
    "model": "m",
    "max_tokens": 9,
    "system": [{**TEXT_BLOCK, "cache_control": {"type": "ephemeral"}}],
    "thinking": {"type": "adaptive", "display": "summarized"},
    "tools": [{"name": "read", "input_schema": SCHEMA}],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "s"}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT_BLOCK]}],
        },
    ],
}
RESPONSES_BODY = {
    "model": "m",
    "stream": True,
    "reasoning": {"effort": "low"},
    "tools": [{"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}],
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "done"},
    ],
}
GEMINI_BODY = {
    "generationConfig": {"maxOutputTokens": 9, "thinkingConfig": {"thinkingLevel": "LOW"}},
    "tools": [{"functionDeclarations": [{"name": "read", "parametersJsonSchema": SCHEMA}]}],
    "contents": [
        {"parts": [{"functionCall": {"name": "read", "args": {}}, "thoughtSignature": "AAAA"}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "read", "response": {}}}]},
    ],
}
BODIES = [
    ("anthropic", "anthropic", MESSAGES_BODY),
    ("openai", "responses", RESPONSES_BODY),
    ("google", "gemini", GEMINI_BODY),
    *((dialect, "chat", CHAT_BODY) for dialect in ("openai", "mistral", "groq", "openrouter")),
]


def validate_body(dialect, protocol, body, **fields):
    validate_request(Request(dialect, protocol, body=body, **fields))


def generate_mutations(value):
    """Yield copies of `value`, each with one unknown field or one wrong type."""
    if isinstance(value, dict):
        yield {**value, "unknown_field": 1}
        for key in value.keys() - FREE_FORM_FIELDS:
            yield from ({**value, key: mutation} for mutation in generate_mutations(value[key]))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from (
                [*value[:index], mutation, *value[index + 1 :]]
                for mutation in generate_mutations(item)
            )
    else:
        yield 7 if isinstance(value, str) else str(value)


@pytest.mark.parametrize(("dialect", "protocol", "body"), BODIES)
def test_every_single_mutation_is_detected(dialect, protocol, body):
    validate_body(dialect, protocol, body)
    mutations = list(generate_mutations(body))
    assert len(mutations) > 15
    for mutation in mutations:
        with pytest.raises(AssertionError):
            validate_body(dialect, protocol, mutation)


def test_error_includes_the_field_path():
    body = copy.deepcopy(MESSAGES_BODY)
    body["messages"][1]["content"][0]["content"] = [{"type": "text", "txt": "a"}]
    with pytest.raises(AssertionError) as exc_info:
        validate_body("anthropic", "anthropic", body)
    assert "body.messages[1].content[0].content[0].txt: unknown field" in str(exc_info.value)
    assert "body.messages[1].content[0].content[0].text: missing" in str(exc_info.value)


@pytest.mark.parametrize(
    ("dialect", "protocol", "body"),
    [
        ("anthropic", "anthropic", {**MESSAGES_BODY, "max_tokens": True}),
        ("openai", "responses", {**RESPONSES_BODY, "reasoning": {"effort": "extreme"}}),
        (
            "openai",
            "responses",
            {**RESPONSES_BODY, "tools": [{"type": "function", "name": "read"}]},
        ),
        ("mistral", "chat", {**CHAT_BODY, "reasoning_effort": "extreme"}),
        ("google", "gemini", {"contents": [{"parts": [{"thoughtSignature": "not base64!"}]}]}),
        (
            "google",
            "gemini",
            {**GEMINI_BODY, "generationConfig": {"thinkingConfig": {"thinkingLevel": "EXTREME"}}},
        ),
    ],
)
def test_invalid_field_value_is_rejected(dialect, protocol, body):
    with pytest.raises(AssertionError):
        validate_body(dialect, protocol, body)


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("deepseek", {"thinking": {"type": "enabled"}}),
        ("deepseek", {"messages": [{"role": "assistant", "reasoning_content": ""}]}),
        ("openrouter", {"reasoning": {"effort": "low"}}),
        ("vllm", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("groq", {"reasoning_format": "parsed"}),
    ],
)
def test_extension_field_is_accepted_only_for_its_dialect(dialect, fields):
    validate_body(dialect, "chat", {**CHAT_BODY, **fields})
    for other_dialect in ("openai", "mistral", "ollama"):
        with pytest.raises(AssertionError, match="unknown field"):
            validate_body(other_dialect, "chat", {**CHAT_BODY, **fields})


def test_a_beta_field_needs_the_beta_header():
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    body = {**MESSAGES_BODY, "thinking": thinking}
    validate_body("anthropic", "anthropic", body, headers={"anthropic-beta": "any"})
    with pytest.raises(AssertionError, match="block_binding"):
        validate_body("anthropic", "anthropic", body)
