import pytest

from segue.testing import Call, Reply

SKIP_SIGNATURE = {"thoughtSignature": "skip_thought_signature_validator"}
TEXT_PART = {"text": "Hello"}
JSON_OUTPUT_CONFIG = {"responseMimeType": "application/json"}


def create_user_turn(*parts):
    return {"role": "user", "parts": list(parts)}


def create_model_turn(*parts):
    return {"role": "model", "parts": list(parts)}


def create_call_part(name="read", signature=SKIP_SIGNATURE, **fields):
    return {"functionCall": {"name": name, "args": {}, **fields}, **signature}


def create_result_part(name="read", **fields):
    return {"functionResponse": {"name": name, "response": {"output": "done"}, **fields}}


def create_tool_fields(**declaration):
    return {"tools": [{"functionDeclarations": [{"name": "read", **declaration}]}]}


def create_thinking_fields(**config):
    return {"generationConfig": {"thinkingConfig": config}}


@pytest.fixture
def assert_verdict(client):
    return lambda expected_error, *history, **fields: client.assert_verdict(
        expected_error, "google", "gemini", [create_user_turn(TEXT_PART), *history], **fields
    )


@pytest.mark.parametrize(
    ("expected_error", "history"),
    [
        (
            None,
            [
                create_model_turn(create_call_part(), create_call_part("b", {})),
                create_user_turn(create_result_part(), create_result_part("b")),
                create_user_turn(TEXT_PART),
            ],
        ),
        ("number of function response parts", [create_model_turn(create_call_part())]),
        (
            "number of function response parts",
            [
                create_model_turn(create_call_part()),
                create_user_turn(TEXT_PART),
                create_user_turn(create_result_part()),
            ],
        ),
        (
            "number of function response",
            [
                create_model_turn(create_call_part(), create_call_part()),
                create_user_turn(create_result_part()),
                create_user_turn(create_result_part()),
            ],
        ),
        ("immediately after a function call turn", [create_user_turn(create_result_part())]),
        (
            "in call order",
            [
                create_model_turn(create_call_part(), create_call_part("b")),
                create_user_turn(create_result_part("b"), create_result_part()),
            ],
        ),
        (
            "name and id",
            [create_model_turn(create_call_part(id="a")), create_user_turn(create_result_part())],
        ),
        (
            "functionResponse.response",
            [
                create_model_turn(create_call_part()),
                create_user_turn(create_result_part(response="done")),
            ],
        ),
        (
            "functionCall.args",
            [
                create_model_turn(create_call_part(args="{}")),
                create_user_turn(create_result_part()),
            ],
        ),
        (
            "ending with a model turn",
            [
                create_model_turn(create_call_part()),
                create_user_turn(create_result_part(), TEXT_PART),
            ],
        ),
        ("ending with a model turn", [create_model_turn(TEXT_PART)]),
        (
            "immediately after a user turn",
            [
                create_model_turn(TEXT_PART),
                create_model_turn(create_call_part()),
                create_user_turn(create_result_part()),
            ],
        ),
        ("must not be empty", [create_model_turn(), create_user_turn(TEXT_PART)]),
        ("oneof field", [create_model_turn(SKIP_SIGNATURE), create_user_turn(TEXT_PART)]),
        ("valid role", [{"role": "assistant", "parts": [TEXT_PART]}]),
        ("Cannot find field", [create_user_turn({**TEXT_PART, "type": "text"})]),
        (
            "missing a thought_signature",
            [
                create_model_turn(create_call_part(signature={})),
                create_user_turn(create_result_part()),
            ],
        ),
        (
            None,
            [
                create_model_turn(create_call_part(signature={})),
                create_user_turn(create_result_part()),
                create_user_turn(TEXT_PART),
            ],
        ),
        (
            "Corrupted",
            [
                create_model_turn(create_call_part(signature={"thoughtSignature": "AAAA"})),
                create_user_turn(create_result_part()),
            ],
        ),
    ],
)
def test_content_history_is_validated(assert_verdict, expected_error, history):
    assert_verdict(expected_error, *history)


def test_history_must_start_with_a_user_turn(client):
    client.assert_verdict(
        "first turn",
        "google",
        "gemini",
        [create_model_turn(TEXT_PART), create_user_turn(TEXT_PART)],
    )


def test_older_model_accepts_unsigned_calls_and_a_trailing_model_turn(assert_verdict):
    assert_verdict(
        None,
        create_model_turn(create_call_part(signature={})),
        create_user_turn(create_result_part()),
        create_model_turn(TEXT_PART),
        model="gemini-2.5-pro",
    )


@pytest.mark.parametrize(
    ("expected_error", "model_suffix", "fields"),
    [
        (None, "2.5-flash", create_thinking_fields(thinkingBudget=0)),
        ("Budget 0", "2.5-pro", create_thinking_fields(thinkingBudget=0)),
        ("Budget 0", "3.8-flash", create_thinking_fields(thinkingBudget=0)),
        ("Thinking level is not", "2.5-flash", create_thinking_fields(thinkingLevel="LOW")),
        (None, "3-flash-preview", create_thinking_fields(thinkingLevel="MINIMAL")),
        ("MINIMAL", "3.1-pro-preview", create_thinking_fields(thinkingLevel="MINIMAL")),
        ("MINIMAL", "flash-latest", create_thinking_fields(thinking_level="minimal")),
        ("XHIGH", "3.8-flash", create_thinking_fields(thinkingLevel="XHIGH")),
        (None, "4-hydrogen", create_thinking_fields(thinkingLevel="XHIGH")),
        ("only one of", "4-argon", create_thinking_fields(thinkingLevel="LOW", thinkingBudget=-1)),
        ("Invalid value at 'tools'", "4-argon", {"tools": None}),
        ("Cannot find field", "4-argon", {"generationConfig": {"maxTokens": 1}}),
        (None, "4-argon", create_tool_fields(name="a.b:c")),
        ("Invalid function name", "4-argon", create_tool_fields(name="1st")),
        ("Duplicate function", "4-argon", {"tools": create_tool_fields()["tools"] * 2}),
        (
            "additionalProperties",
            "4-argon",
            create_tool_fields(parameters={"additionalProperties": False}),
        ),
        (None, "4-argon", create_tool_fields(parametersJsonSchema={"const": 1})),
        (
            "const",
            "4-argon",
            {
                **create_tool_fields(parametersJsonSchema={"const": 1}),
                "toolConfig": {"functionCallingConfig": {"mode": "VALIDATED"}},
            },
        ),
        (
            "const",
            "4-argon",
            {"generationConfig": {**JSON_OUTPUT_CONFIG, "responseJsonSchema": {"const": 1}}},
        ),
        ("mime type", "4-argon", {"generationConfig": {"responseJsonSchema": {}}}),
        (
            "Function calling with",
            "2.5-pro",
            {**create_tool_fields(), "generationConfig": JSON_OUTPUT_CONFIG},
        ),
        ("without function_declarations", "4-argon", {"toolConfig": {"functionCallingConfig": {}}}),
    ],
)
def test_settings_are_validated_per_model(assert_verdict, expected_error, model_suffix, fields):
    assert_verdict(expected_error, model=f"gemini-{model_suffix}", **fields)


def test_signature_is_valid_only_on_its_original_part(assert_verdict, fake):
    fake.script(Reply("The answer.", "Thought."))
    response = assert_verdict(None, stream=True)
    *text_parts, last_part = (
        event["candidates"][0]["content"]["parts"][0] for event in response.events
    )
    assert response.text.endswith("}\r\n\r\n")
    assert "".join(part["text"] for part in text_parts) == "The answer."
    assert last_part["text"] == ""
    assert_verdict(
        None, create_model_turn({"text": "The answer."}, last_part), create_user_turn(TEXT_PART)
    )
    assert fake.requests[-1].reasoning == ["Thought."]
    assert_verdict(
        "Corrupted",
        create_model_turn({**last_part, "text": "The answer."}),
        create_user_turn(TEXT_PART),
    )


def test_signed_call_is_rejected_after_modification_or_account_change(assert_verdict, fake):
    fake.script(Reply(calls=[Call("read", {"file_path": "a"}, id="a")]))
    (part,) = assert_verdict(None).json["candidates"][0]["content"]["parts"]
    result_turn = create_user_turn(create_result_part(id="a"))
    assert_verdict(None, create_model_turn(part), result_turn)
    assert fake.requests[-1].calls == [Call("read", {"file_path": "a"}, "a")]
    assert_verdict(
        "Corrupted",
        create_model_turn({**part, **create_call_part(signature={}, id="a")}),
        result_turn,
    )
    fake.change_account()
    assert_verdict("Corrupted", create_model_turn(part), result_turn)


def test_images_in_function_responses_are_validated(assert_verdict, client, fake):
    def create_history(image_format):
        blob = {
            "mimeType": f"image/{image_format}",
            "data": client.create_base64_image(image_format=image_format),
        }
        return create_model_turn(create_call_part()), create_user_turn(
            create_result_part(parts=[{"inlineData": blob}])
        )

    assert_verdict(None, *create_history("png"))
    assert fake.requests[-1].images == 1
    assert_verdict("Unsupported MIME type", *create_history("gif"))
    assert_verdict("Multimodal function responses", *create_history("png"), model="gemini-2.5-pro")


def test_stream_without_alt_sse_is_a_json_array(client):
    path, body = client.build_request("google", "gemini", stream=True)
    assert isinstance(client.send_request(path.removesuffix("?alt=sse"), body).json, list)
