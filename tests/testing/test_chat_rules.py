import re

import pytest

from segue.testing import Call, Reply

CALL_ID = "abcDEF123"
USER_MESSAGE = {"role": "user", "content": "Hello"}
ASSISTANT_MESSAGE = {"role": "assistant", "content": "Well."}
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}
FULL_REPLY = Reply("Reading the file.", "I should read it.", [Call("read", {"path": "a.py"})])


def create_call_message(*call_ids, arguments="{}", **fields):
    function = {"name": "read", "arguments": arguments}
    tool_calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls, **fields}


def create_tool_result(call_id=CALL_ID, content="done"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def create_tool_round(call_id=CALL_ID, **fields):
    return [create_call_message(call_id, **fields), create_tool_result(call_id)]


def create_tool_fields(**function):
    return {"tools": [{"type": "function", "function": {"name": "read", **function}}]}


@pytest.fixture
def assert_verdict(client):
    return lambda expected_error, dialect, *history, **fields: client.assert_verdict(
        expected_error, dialect, "chat", [USER_MESSAGE, *history], **fields
    )


@pytest.mark.parametrize(
    ("expected_error", "dialect", "history"),
    [
        (None, "openai", [*create_tool_round("a" * 40), USER_MESSAGE, ASSISTANT_MESSAGE]),
        ("must be followed by tool messages", "openai", [create_call_message("a")]),
        (
            "response messages: b",
            "groq",
            [
                create_call_message("a", "b"),
                create_tool_result("a"),
                USER_MESSAGE,
                create_tool_result("b"),
            ],
        ),
        ("must be a response to", "ollama", [create_tool_result()]),
        ("must be a response to", "openai", [*create_tool_round(), create_tool_result()]),
        ("Not the same number", "mistral", [create_call_message(CALL_ID), USER_MESSAGE]),
        ("Unexpected tool call id", "mistral", [create_tool_result()]),
        ("Duplicate value", "openai", create_tool_round() * 2),
        ("empty string", "vllm", create_tool_round("")),
        ("maximum length 40", "azure", create_tool_round("a" * 41)),
        ("length of 9", "mistral", create_tool_round("call_1234")),
        ("length of 9", "mistral", create_tool_round(CALL_ID + "4")),
        ("does not match pattern", "openrouter", create_tool_round("a|b")),
        ("function.arguments", "openai", create_tool_round(arguments={})),
        (None, "openai", create_tool_round(arguments='{"a":')),
        ("invalid tool call arguments", "ollama", create_tool_round(arguments='{"a":')),
        (
            "either content or tool_calls",
            "openai",
            [{**ASSISTANT_MESSAGE, "content": ""}, USER_MESSAGE],
        ),
        ("empty array", "openai", [{**ASSISTANT_MESSAGE, "tool_calls": []}, USER_MESSAGE]),
        ("must be non-empty", "openrouter", [{**USER_MESSAGE, "content": " "}]),
        (
            "Invalid value: 'thinking'",
            "openai",
            [{**USER_MESSAGE, "content": [{"type": "thinking"}]}],
        ),
        (
            "Unexpected role 'user' after role 'tool'",
            "mistral",
            [*create_tool_round(), USER_MESSAGE],
        ),
        (None, "mistral", [*create_tool_round(), ASSISTANT_MESSAGE, USER_MESSAGE, USER_MESSAGE]),
        ("Expected last role", "mistral", [ASSISTANT_MESSAGE]),
        ("unknown variant `developer`", "deepseek", [{**SYSTEM_MESSAGE, "role": "developer"}]),
        ("must be at the beginning", "vllm", [SYSTEM_MESSAGE, USER_MESSAGE]),
        ("must be passed back", "deepseek", create_tool_round()),
        (
            "must be passed back",
            "deepseek",
            [*create_tool_round(), ASSISTANT_MESSAGE, USER_MESSAGE],
        ),
        (None, "deepseek", create_tool_round(reasoning_content="")),
        ("'reasoning_content' is unsupported", "groq", create_tool_round(reasoning_content="")),
    ],
)
def test_message_history_is_validated_per_dialect(assert_verdict, expected_error, dialect, history):
    assert_verdict(expected_error, dialect, *history)


@pytest.mark.parametrize(
    ("expected_error", "dialect", "fields"),
    [
        ("Use 'max_completion_tokens'", "openai", {"max_tokens": 9}),
        ("'max_completion_tokens'", "azure", {"max_completion_tokens": 9, "model": "Mistral-3"}),
        ("'temperature'", "openai", {"temperature": 0}),
        ("Unsupported value: 'none'", "openai", {"reasoning_effort": "none"}),
        ("Unknown parameter: 'thinking'", "openai", {"thinking": {}}),
        ("Invalid type for 'tools'", "ollama", {"tools": None}),
        (None, "ollama", {"unknown_field": 1}),
        ("empty array", "deepseek", {"tools": []}),
        ("only allowed when 'stream'", "openai", {"stream_options": {"include_usage": True}}),
        ("function.name", "mistral", create_tool_fields(name="a.b")),
        ("maximum length 64", "groq", create_tool_fields(name="a" * 65)),
        ("/v1/responses", "openai", {**create_tool_fields(), "model": "gpt-6-astra"}),
        (
            None,
            "openai",
            {**create_tool_fields(), "model": "gpt-6-luna", "reasoning_effort": "none"},
        ),
        (
            "Invalid schema",
            "openai",
            {**create_tool_fields(strict=True, parameters={"type": "object"}), "model": "gpt-5.5"},
        ),
        ("/v1/responses", "azure", {**create_tool_fields(), "model": "gpt-5.6-sol"}),
        ("not enabled", "mistral", {"model": "ministral-8b-latest", "reasoning_effort": "high"}),
        ("less than or equal to `16384`", "groq", {"max_completion_tokens": 20000}),
        ("Only one of", "openrouter", {"reasoning": {"effort": "low", "max_tokens": 9}}),
        ("tool_choice", "deepseek", {**create_tool_fields(), "tool_choice": "required"}),
        ("low, medium, high", "groq", {"model": "openai/gpt-oss-20b", "reasoning_effort": "none"}),
        ("none, high", "mistral", {"model": "mistral-small-latest", "reasoning_effort": "low"}),
        (
            "Invalid schema for response_format",
            "azure",
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "strict": True, "schema": {}},
                }
            },
        ),
    ],
)
def test_settings_are_validated_per_dialect(assert_verdict, expected_error, dialect, fields):
    assert_verdict(expected_error, dialect, **fields)


@pytest.mark.parametrize("name", ["store", "max_completion_tokens", "stream_options"])
def test_mistral_rejects_unknown_fields(assert_verdict, name):
    body = assert_verdict("extra_forbidden", "mistral", status=422, **{name: 1}).json
    assert body["message"]["detail"][0]["loc"] == ["body", name]


def test_reasoning_content_is_required_only_by_deepseek_in_thinking_mode(assert_verdict):
    assert_verdict(
        "extra_forbidden", "mistral", *create_tool_round(reasoning_content=""), status=422
    )
    assert_verdict(None, "deepseek", *create_tool_round(), thinking={"type": "disabled"})
    assert_verdict(None, "deepseek", *create_tool_round(), model="deepseek-chat")


def test_deepseek_requires_reasoning_content_on_plain_answers(assert_verdict):
    assert_verdict(
        "must be passed back", "deepseek", {"role": "assistant", "content": "Hi."}, USER_MESSAGE
    )


def test_mistral_model_rules_apply_on_other_hosts(assert_verdict):
    assert_verdict(
        "length of 9", "vllm", *create_tool_round("call_1"), model="mistralai/Devstral-Small"
    )
    assert_verdict(
        "after role 'tool'",
        "vllm",
        *create_tool_round(),
        USER_MESSAGE,
        model="mistralai/Devstral-Small",
    )
    assert_verdict("must alternate", "llamacpp", USER_MESSAGE, model="ministral")


def test_images_are_accepted_only_in_user_messages_to_vision_models(assert_verdict, client, fake):
    parts = [
        {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{client.create_base64_image()}"},
        }
    ]
    assert_verdict(None, "openai", *create_tool_round(), {**USER_MESSAGE, "content": parts})
    assert fake.requests[-1].images == 1
    assert_verdict(
        "only allowed for messages with role 'user'",
        "openai",
        create_call_message(CALL_ID),
        create_tool_result(CALL_ID, parts),
    )
    assert_verdict("unknown variant `image_url`", "deepseek", {**USER_MESSAGE, "content": parts})


@pytest.mark.parametrize(
    ("model", "opaque_field", "expected_error"),
    [
        ("anthropic/claude-haiku-4.5", "signature", "Invalid `signature`"),
        ("openai/gpt-5.5", "data", "could not be verified"),
    ],
)
def test_openrouter_reasoning_details_are_accepted_only_by_their_issuer(
    assert_verdict, fake, model, opaque_field, expected_error
):
    fake.script(*[Reply("Answer.", FULL_REPLY.reasoning)] * 2)
    message = assert_verdict(None, "openrouter", model=model).json["choices"][0]["message"]
    streamed_response = assert_verdict(None, "openrouter", model=model, stream=True)
    deltas = [event["choices"][0]["delta"] for event in streamed_response.events]
    fragments = [detail for delta in deltas for detail in delta.get("reasoning_details", [])]
    assert streamed_response.text.startswith(": OPENROUTER PROCESSING\n")
    assert fragments[-1][opaque_field] == message["reasoning_details"][-1][opaque_field]
    assert not fragments[-1].keys() & {"text", "summary"}
    assert_verdict(None, "openrouter", message, USER_MESSAGE, model=model)
    assert fake.requests[-1].reasoning == [FULL_REPLY.reasoning]
    assert_verdict(
        expected_error, "openrouter", message, USER_MESSAGE, model="google/gemini-4-hydrogen"
    )
    if opaque_field == "signature":
        assert_verdict(
            expected_error, "openrouter", {**message, "reasoning_details": fragments}, USER_MESSAGE
        )
    fake.change_account()
    rejection = assert_verdict(expected_error, "openrouter", message, USER_MESSAGE, model=model)
    assert rejection.json["error"]["message"] == "Provider returned error"


def test_mistral_rejects_modified_signed_thinking(assert_verdict, fake):
    fake.script(Reply("Answer.", "Thought."))
    message = assert_verdict(None, "mistral").json["choices"][0]["message"]
    assert_verdict(None, "mistral", message, USER_MESSAGE)
    message["content"][0]["thinking"][0]["text"] = "Other."
    assert_verdict("Invalid `signature`", "mistral", message, USER_MESSAGE)


def test_groq_emits_think_tags_unless_reasoning_format_is_parsed(assert_verdict, fake):
    fake.script(*[Reply("Answer.", "Thought.")] * 2)
    raw_message = assert_verdict(None, "groq").json["choices"][0]["message"]
    parsed_message = assert_verdict(None, "groq", reasoning_format="parsed").json["choices"][0][
        "message"
    ]
    assert raw_message["content"] == "<think>Thought.</think>Answer."
    assert parsed_message["reasoning"] == "Thought."
    assert parsed_message["content"] == "Answer."


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("ollama", {"reasoning_effort": "none"}),
        ("openrouter", {"reasoning": {"effort": "none"}}),
        ("deepseek", {"thinking": {"type": "disabled"}}),
        ("vllm", {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_reasoning_is_omitted_when_disabled(assert_verdict, fake, dialect, fields):
    fake.script(FULL_REPLY, FULL_REPLY)
    assert FULL_REPLY.reasoning in assert_verdict(None, dialect).text
    assert FULL_REPLY.reasoning not in assert_verdict(None, dialect, **fields).text


@pytest.mark.parametrize(
    ("dialect", "expected_id_pattern", "should_stream_whole_calls", "should_include_usage"),
    [
        ("openai", r"call_\w{24}", False, False),
        ("mistral", r"[A-Za-z0-9]{9}", True, True),
        ("deepseek", r"call_00_\w{24}", False, True),
        ("groq", r"fc_\w{36}", True, True),
        ("ollama", r"call_\w{8}", True, False),
        ("vllm", r"chatcmpl-tool-\w{32}", False, False),
    ],
)
def test_stream_format_matches_the_dialect(
    assert_verdict,
    fake,
    dialect,
    expected_id_pattern,
    should_stream_whole_calls,
    should_include_usage,
):
    fake.script(FULL_REPLY)
    response = assert_verdict(None, dialect, stream=True)
    deltas = [event["choices"][0]["delta"] for event in response.events]
    fragments = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert re.fullmatch(expected_id_pattern, fragments[0]["id"])
    assert (len(fragments) == 1) == should_stream_whole_calls
    assert ("prompt_tokens" in response.text) == should_include_usage
    assert response.text.endswith("data: [DONE]\n\n")
