import pytest

from segue.testing import Call, Reply

USER_MESSAGE = {"role": "user", "content": "Hello"}
ASSISTANT_MESSAGE = {"role": "assistant", "content": "Well."}
EMPTY_OBJECT_SCHEMA = {"type": "object", "additionalProperties": False, "properties": {}}


def create_call_item(call_id="a", **fields):
    return {
        "type": "function_call",
        "call_id": call_id,
        "name": "read",
        "arguments": "{}",
        **fields,
    }


def create_output_item(call_id="a", content="done"):
    return {"type": "function_call_output", "call_id": call_id, "output": content}


def omit_fields(item, *names):
    return {name: value for name, value in item.items() if name not in names}


@pytest.fixture
def assert_verdict(client):
    return lambda expected_error, *history, dialect="openai", **fields: client.assert_verdict(
        expected_error, dialect, "responses", [USER_MESSAGE, *history], **fields
    )


@pytest.mark.parametrize(
    ("expected_error", "history"),
    [
        (
            None,
            [
                create_call_item(),
                ASSISTANT_MESSAGE,
                create_call_item("b"),
                create_output_item("b"),
                create_output_item(),
                ASSISTANT_MESSAGE,
            ],
        ),
        ("No tool output found for function call a", [create_call_item()]),
        (
            "No tool output found for function call a",
            [create_call_item(), USER_MESSAGE, create_output_item()],
        ),
        ("No tool call found", [create_output_item()]),
        ("No tool call found", [create_call_item(), create_output_item(), create_output_item()]),
        ("Duplicate function call", [create_call_item(), create_output_item()] * 2),
        ("maximum length 64", [create_call_item("a" * 65), create_output_item("a" * 65)]),
        ("does not match pattern", [create_call_item("a|b"), create_output_item("a|b")]),
        ("input[1].name", [create_call_item(name="a.b"), create_output_item()]),
        ("input[1].arguments", [create_call_item(arguments={}), create_output_item()]),
        ("input[2].is_error", [create_call_item(), {**create_output_item(), "is_error": True}]),
        ("begins with 'fc'", [create_call_item(id="toolu_1"), create_output_item()]),
        ("Duplicate item", [{**ASSISTANT_MESSAGE, "id": "msg_1"}] * 2),
        (
            "'input_text'.",
            [{**ASSISTANT_MESSAGE, "content": [{"type": "input_text", "text": "a"}]}],
        ),
        ("'output_text'.", [{**USER_MESSAGE, "content": [{"type": "output_text", "text": "a"}]}]),
        (
            "image_url",
            [{**USER_MESSAGE, "content": [{"type": "input_image", "image_url": {"url": ""}}]}],
        ),
        ("Invalid value: 'tool'", [{**USER_MESSAGE, "role": "tool"}]),
        ("Invalid value: 'tool_use'", [{"type": "tool_use"}]),
        ("input[1].summary", [{"type": "reasoning", "id": "rs_1"}, ASSISTANT_MESSAGE]),
    ],
)
def test_input_history_is_validated(assert_verdict, expected_error, history):
    assert_verdict(expected_error, *history)


def create_tool_fields(schema, is_strict=True):
    return {
        "tools": [{"type": "function", "name": "read", "parameters": schema, "strict": is_strict}]
    }


def create_object_schema(**schema):
    return {**EMPTY_OBJECT_SCHEMA, "properties": {"default": schema}, "required": ["default"]}


@pytest.mark.parametrize(
    ("expected_error", "fields"),
    [
        ("'temperature'", {"temperature": 0}),
        (None, {"temperature": 0, "model": "gpt-5.4"}),
        ("'top_p'", {"top_p": 1, "model": "gpt-5.4", "reasoning": {"effort": "low"}}),
        ("Invalid type for 'instructions'", {"instructions": None}),
        ("Unknown parameter: 'max_tokens'", {"max_tokens": 100}),
        (">= 16", {"max_output_tokens": 15}),
        ("Previous response", {"previous_response_id": "resp_1"}),
        ("Unknown parameter", {"tools": [{"type": "function", "function": {"name": "read"}}]}),
        ("tools[0].name", {"tools": [{"type": "function", "name": "a b"}]}),
        (None, create_tool_fields(create_object_schema(type="string"))),
        (
            None,
            create_tool_fields(create_object_schema(type="string", minLength=1), is_strict=False),
        ),
        (
            "'minLength' is not permitted",
            create_tool_fields(create_object_schema(type="string", minLength=1)),
        ),
        ("'required'", create_tool_fields({**create_object_schema(type="string"), "required": []})),
        (
            "'additionalProperties'",
            create_tool_fields(create_object_schema(type=["object", "null"], properties={})),
        ),
        ("missing properties", create_tool_fields(omit_fields(EMPTY_OBJECT_SCHEMA, "properties"))),
        ("missing items", create_tool_fields(create_object_schema(type="array"))),
        ("lookaround", create_tool_fields(create_object_schema(type="string", pattern="(?!a)"))),
        ("$ref", create_tool_fields(create_object_schema(**{"$ref": "#", "description": "again"}))),
        (
            "response_format 'a'",
            {
                "text": {
                    "format": {"type": "json_schema", "name": "a", "strict": True, "schema": {}}
                }
            },
        ),
    ],
)
def test_settings_are_validated(assert_verdict, expected_error, fields):
    assert_verdict(expected_error, **fields)


@pytest.mark.parametrize(
    ("model", "accepted_effort", "rejected_effort"),
    [
        ("o3", "low", "none"),
        ("gpt-5-mini", "minimal", "none"),
        ("gpt-5.4", "none", "extreme"),
        ("gpt-5.6-sol", "none", "minimal"),
        ("gpt-6-luna", "none", "minimal"),
        ("gpt-6-astra", "max", "none"),
        ("gpt-7", "high", "none"),
    ],
)
def test_reasoning_effort_is_validated_per_model(
    assert_verdict, model, accepted_effort, rejected_effort
):
    assert_verdict(None, model=model, reasoning={"effort": accepted_effort})
    assert_verdict(
        f"Unsupported value: '{rejected_effort}'",
        model=model,
        reasoning={"effort": rejected_effort},
    )


def test_non_reasoning_model_rejects_effort(assert_verdict):
    assert_verdict("Unsupported parameter", model="gpt-4o", reasoning={"effort": "low"})


@pytest.fixture
def request_turn(assert_verdict, fake):
    def request_items(**fields):
        fake.script(Reply("Reading.", "Thought.", [Call("read", id="a")]))
        return [*assert_verdict(None, **fields).json["output"], create_output_item()]

    return request_items


def test_item_ids_must_be_all_present_or_all_omitted(assert_verdict, request_turn):
    reasoning, *other_items = request_turn()
    items_without_ids = [omit_fields(item, "id") for item in other_items]
    assert_verdict(None, reasoning, *other_items)
    assert_verdict(None, omit_fields(reasoning, "id"), *items_without_ids)
    assert_verdict(None, *items_without_ids)
    assert_verdict("without its required following item", reasoning, *items_without_ids)
    assert_verdict("without its required following item", reasoning, USER_MESSAGE)
    assert_verdict("without its required 'reasoning' item", *other_items)
    assert_verdict(
        "without its required 'reasoning' item", omit_fields(reasoning, "id"), *other_items
    )


def test_encrypted_reasoning_is_accepted_only_by_its_issuer(assert_verdict, request_turn, fake):
    reasoning, *other_items = request_turn()
    verification_error = "could not be verified"
    assert_verdict(
        "not found", omit_fields(reasoning, "encrypted_content"), *other_items, status=404
    )
    assert_verdict(
        verification_error, {**reasoning, "id": "rs_other"}, {**ASSISTANT_MESSAGE, "id": "msg_1"}
    )
    assert_verdict(verification_error, reasoning, *other_items, dialect="azure")
    assert_verdict(verification_error, reasoning, *other_items, dialect="deepseek")
    fake.change_account()
    assert (
        assert_verdict(verification_error, reasoning, *other_items).json["error"]["code"]
        == "invalid_encrypted_content"
    )


def test_stored_reasoning_needs_no_encrypted_content(assert_verdict, request_turn):
    items = request_turn(dialect="azure", store=True)
    assert "encrypted_content" not in items[0]
    assert_verdict(None, *items, dialect="azure", store=True)


def test_only_the_completed_reasoning_item_can_be_replayed(assert_verdict, fake):
    fake.script(Reply("Answer.", "Thought."))
    added_item, completed_item, _, message = (
        e["item"] for e in assert_verdict(None, stream=True).events if "item" in e
    )
    assert_verdict("could not be verified", added_item, message)
    assert_verdict(None, completed_item, message)
    assert completed_item["summary"] == []
    assert message["phase"] == "final_answer"
    assert fake.requests[-1].reasoning == ["Thought."]


def test_deepseek_rejects_a_message_between_calls(assert_verdict):
    items = [
        create_call_item(),
        ASSISTANT_MESSAGE,
        create_call_item("b"),
        create_output_item(),
        create_output_item("b"),
    ]
    assert_verdict("No tool output found for tool call a.", *items, dialect="deepseek")
    assert_verdict(None, ASSISTANT_MESSAGE, items[0], *items[2:], dialect="deepseek")


def test_input_images_are_validated(assert_verdict, client, fake):
    image_part = {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{client.create_base64_image()}",
    }
    items = [
        create_call_item(),
        create_output_item(content=[{"type": "input_text", "text": "See."}, image_part]),
    ]
    assert_verdict(None, *items)
    assert fake.requests[-1].images == 1
    assert fake.requests[-1].results == ["See."]
    assert_verdict("unknown variant", *items, dialect="deepseek")
    assert_verdict(
        "Could not process",
        {**USER_MESSAGE, "content": [{**image_part, "image_url": client.create_base64_image()}]},
    )
