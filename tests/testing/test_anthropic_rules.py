import functools

import pytest

from segue.testing import Call, Reply

USER_MESSAGE = {"role": "user", "content": "Hello"}
TOOL = {"name": "read", "input_schema": {"type": "object"}}
CACHE_MARKER = {"cache_control": {"type": "ephemeral"}}
THINKING_BUDGET = {"type": "enabled", "budget_tokens": 1024}
BINDING_ERROR = "bound to a different conversation"


def create_message(role, *blocks):
    return {"role": role, "content": list(blocks)}


def create_text_block(text="Hello", **fields):
    return {"type": "text", "text": text, **fields}


def create_tool_use(call_id="a", **fields):
    return {"type": "tool_use", "id": call_id, "name": "read", "input": {}, **fields}


def create_tool_result(call_id="a", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": "done", **fields}


def create_tool_round(call_id="a"):
    return [
        create_message("assistant", create_tool_use(call_id)),
        create_message("user", create_tool_result(call_id)),
    ]


def create_image_block(data, image_format="png"):
    source = {"type": "base64", "media_type": f"image/{image_format}", "data": data}
    return {"type": "image", "source": source}


@pytest.fixture
def assert_verdict(client):
    return lambda expected_error, *history, dialect="anthropic", **fields: client.assert_verdict(
        expected_error, dialect, "anthropic", list(history), **fields
    )


@pytest.mark.parametrize(
    ("expected_error", "history"),
    [
        (None, [*create_tool_round(), USER_MESSAGE]),
        (
            None,
            [
                create_message("assistant", create_tool_use(), create_tool_use("b")),
                *(create_message("user", create_tool_result(c)) for c in "ba"),
            ],
        ),
        # Not verified against the real API.
        (
            None,
            [
                create_message("assistant", create_tool_use()),
                create_message("user", create_text_block(), create_tool_result()),
            ],
        ),
        (
            "without `tool_result` blocks",
            [create_message("assistant", create_tool_use()), USER_MESSAGE],
        ),
        ("without `tool_result` blocks", [create_message("assistant", create_tool_use())]),
        (
            "after: b",
            [
                create_message("assistant", create_tool_use(), create_tool_use("b")),
                create_message("user", create_tool_result()),
            ],
        ),
        ("unexpected `tool_use_id`", [create_message("user", create_tool_result())]),
        (
            "unexpected `tool_use_id`",
            [*create_tool_round(), create_message("user", create_tool_result())],
        ),
        ("can only be in `assistant`", [create_message("user", create_tool_use())]),
        ("should match pattern", create_tool_round("call|1")),
        ("at most 64", create_tool_round("a" * 65)),
        ("must be unique", create_tool_round() * 2),
        (
            "valid dict",
            [
                create_message("assistant", create_tool_use(input="{}")),
                create_message("user", create_tool_result()),
            ],
        ),
        ("must be non-empty", [create_message("user", create_text_block(""))]),
        ("non-whitespace", [create_message("user", create_text_block(" \n"))]),
        (
            "must be non-empty",
            [
                create_tool_round()[0],
                create_message("user", create_tool_result(content=[create_text_block("")])),
            ],
        ),
        ("non-empty content", [create_message("assistant"), USER_MESSAGE]),
        ("Unexpected role", [create_message("tool", create_text_block())]),
        ("Input tag 'input_text'", [create_message("user", {"type": "input_text"})]),
        ("Extra inputs", [create_message("user", create_text_block(id="1"))]),
        ("prefill", [create_message("assistant", create_text_block())]),
        (None, [create_message("user", *[create_text_block(**CACHE_MARKER)] * 4)]),
        ("maximum of 4", [create_message("user", *[create_text_block(**CACHE_MARKER)] * 5)]),
        (
            "ephemeral",
            [create_message("user", create_text_block(cache_control={"type": "forever"}))],
        ),
        (
            "signature: Field required",
            [create_message("assistant", {"type": "thinking", "thinking": ""})],
        ),
        (
            "Invalid `data`",
            [create_message("assistant", {"type": "redacted_thinking", "data": "x"}), USER_MESSAGE],
        ),
        (
            "`web_search_tool_result` blocks",
            [
                create_message("assistant", {"type": "web_search_tool_result", "tool_use_id": "s"}),
                USER_MESSAGE,
            ],
        ),
    ],
)
def test_message_history_is_validated(assert_verdict, expected_error, history):
    assert_verdict(expected_error, USER_MESSAGE, *history)


def create_effort_fields(level, thinking_type="adaptive"):
    return {"thinking": {"type": thinking_type}, "output_config": {"effort": level}}


def create_strict_tool(**schema):
    schema = {"type": "object", "additionalProperties": False, "properties": {"a": schema}}
    return {"tools": [{**TOOL, "strict": True, "input_schema": schema}]}


@pytest.mark.parametrize(
    ("expected_error", "model", "fields"),
    [
        (None, "haiku-4-5-20251001", {"thinking": THINKING_BUDGET}),
        ("adaptive", "haiku-4-5", {"thinking": {"type": "adaptive"}}),
        ("effort parameter", "haiku-4-5", create_effort_fields("low", "disabled")),
        ("1024", "haiku-4-5", {"thinking": {**THINKING_BUDGET, "budget_tokens": 1023}}),
        ("must be greater", "haiku-4-5", {"thinking": THINKING_BUDGET, "max_tokens": 1024}),
        (None, "sonnet-4-6", {"thinking": THINKING_BUDGET}),
        ("'xhigh'", "sonnet-4-6", create_effort_fields("xhigh")),
        ("enabled", "opus-4-8", {"thinking": THINKING_BUDGET}),
        (None, "sonnet-5", create_effort_fields("max", "disabled")),
        (None, "opus-5", create_effort_fields("high", "disabled")),
        ("at effort level", "opus-5", create_effort_fields("max", "disabled")),
        (None, "haiku-5-5", create_effort_fields("low", "disabled")),
        (None, "sonnet-5-5", create_effort_fields("high", "between_tools")),
        ("at effort level", "sonnet-5-5", create_effort_fields("xhigh", "between_tools")),
        ("disabled", "sonnet-5-5", {"thinking": {"type": "disabled"}}),
        ("disabled", "fable-5-1", {"thinking": {"type": "disabled"}}),
        ("disabled", "haiku-7", {"thinking": {"type": "disabled"}}),
        (None, "sonnet-4-6", {"temperature": 0.5}),
        ("`top_k` is deprecated", "sonnet-5-6", {"top_k": 5}),
        ("system: Input should be", "sonnet-5-6", {"system": None}),
        ("store: Extra inputs", "sonnet-5-6", {"store": False}),
        ("forcing a tool", "opus-5-5", {"tools": [TOOL], "tool_choice": {"type": "any"}}),
        (
            "forces tool use",
            "haiku-4-5",
            {"thinking": THINKING_BUDGET, "tool_choice": {"type": "any"}},
        ),
        ("should match pattern", "opus-5", {"tools": [{**TOOL, "name": "a.b"}]}),
        ("must be unique", "opus-5", {"tools": [TOOL, TOOL]}),
        ("'object'", "opus-5", {"tools": [{**TOOL, "input_schema": {"type": "array"}}]}),
        (None, "opus-5", create_strict_tool(type="array", minItems=1)),
        ("'minItems'", "opus-5", create_strict_tool(type="array", minItems=2)),
        ("'minimum'", "opus-5", create_strict_tool(type="integer", minimum=0)),
        ("'oneOf'", "opus-5", create_strict_tool(oneOf=[])),
        ("'additionalProperties'", "opus-5", create_strict_tool(type="object")),
        (
            "'additionalProperties'",
            "opus-5",
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
        ),
    ],
)
def test_settings_are_validated_per_model(assert_verdict, expected_error, model, fields):
    assert_verdict(expected_error, USER_MESSAGE, model=f"claude-{model}", **fields)


def test_older_model_accepts_assistant_prefill(assert_verdict):
    assert_verdict(
        None,
        USER_MESSAGE,
        create_message("assistant", create_text_block()),
        model="claude-haiku-4-5",
    )


def test_paused_turn_is_accepted_as_final_message(assert_verdict, fake):
    fake.script(Reply("Searching.", stop="pause"))
    assert_verdict(
        None,
        USER_MESSAGE,
        create_message("assistant", *assert_verdict(None, USER_MESSAGE).json["content"]),
    )


def test_thinking_budget_requires_tool_loop_to_start_with_thinking(assert_verdict, fake):
    assert_legacy_verdict = functools.partial(assert_verdict, model="claude-sonnet-4-6")
    assert_legacy_verdict(
        "Expected `thinking` or `redacted_thinking`",
        USER_MESSAGE,
        *create_tool_round(),
        thinking=THINKING_BUDGET,
    )
    assert_legacy_verdict(None, USER_MESSAGE, *create_tool_round(), thinking={"type": "adaptive"})
    assert_legacy_verdict(
        None,
        USER_MESSAGE,
        *create_tool_round(),
        create_message("assistant", create_text_block()),
        USER_MESSAGE,
        thinking=THINKING_BUDGET,
    )
    fake.script(Reply(calls=[Call("read", id="own")]))
    signed_turn = create_message(
        "assistant",
        *assert_legacy_verdict(None, USER_MESSAGE, thinking=THINKING_BUDGET).json["content"],
    )
    assert_legacy_verdict(
        None,
        USER_MESSAGE,
        signed_turn,
        create_message("user", create_tool_result("own")),
        *create_tool_round(),
        thinking=THINKING_BUDGET,
    )


@pytest.fixture
def request_thinking_turn(assert_verdict, fake):
    def request_turn(*history, **fields):
        fake.script(Reply("Answer.", "Thought."))
        return create_message(
            "assistant", *assert_verdict(None, *history, **fields).json["content"]
        )

    return request_turn


def test_thinking_text_visibility_depends_on_model_and_settings(
    assert_verdict, request_thinking_turn, fake
):
    hidden_thinking_turn = request_thinking_turn(USER_MESSAGE)
    assert hidden_thinking_turn["content"][0]["thinking"] == ""
    assert_verdict(None, USER_MESSAGE, hidden_thinking_turn, USER_MESSAGE)
    assert fake.requests[-1].reasoning == ["Thought."]
    assert (
        request_thinking_turn(USER_MESSAGE, model="claude-haiku-4-5")["content"][0]["thinking"]
        == "Thought."
    )
    disabled_turn = request_thinking_turn(
        USER_MESSAGE, model="claude-haiku-4-5", thinking={"type": "disabled"}
    )
    assert disabled_turn["content"] == [create_text_block("Answer.")]


def test_signature_is_accepted_only_by_its_issuer(assert_verdict, request_thinking_turn, fake):
    signature_error, turn = "Invalid `signature`", request_thinking_turn(USER_MESSAGE)
    block = turn["content"][0]
    assert_verdict(
        signature_error,
        USER_MESSAGE,
        create_message("assistant", {**block, "thinking": "Other."}),
        USER_MESSAGE,
    )
    assert_verdict(
        signature_error,
        USER_MESSAGE,
        create_message("assistant", {**block, "signature": ""}),
        USER_MESSAGE,
    )
    assert_verdict(signature_error, USER_MESSAGE, turn, USER_MESSAGE, dialect="deepseek")
    assert_verdict(
        signature_error,
        USER_MESSAGE,
        request_thinking_turn(USER_MESSAGE, dialect="ollama"),
        USER_MESSAGE,
    )
    assert_verdict(None, USER_MESSAGE, turn, USER_MESSAGE, model="claude-haiku-4-5")
    fake.change_account()
    assert_verdict(signature_error, USER_MESSAGE, turn, USER_MESSAGE)
    assert_verdict(None, USER_MESSAGE, request_thinking_turn(USER_MESSAGE), USER_MESSAGE)


@pytest.mark.parametrize(
    ("model", "expected_error"),
    [
        ("claude-sonnet-5-6", BINDING_ERROR),
        ("claude-haiku-5-5", BINDING_ERROR),
        ("claude-fable-5-1", BINDING_ERROR),
        ("claude-opus-5", None),
    ],
)
def test_thinking_block_is_bound_to_its_prefix(
    assert_verdict, request_thinking_turn, model, expected_error
):
    request_fields = {"model": model, "system": "Be brief.", "tools": [TOOL]}
    turn = request_thinking_turn(USER_MESSAGE, *create_tool_round(), **request_fields)
    assert_verdict(None, USER_MESSAGE, *create_tool_round(), turn, USER_MESSAGE, **request_fields)
    assert_verdict(
        expected_error,
        USER_MESSAGE,
        *create_tool_round(),
        turn,
        USER_MESSAGE,
        **{**request_fields, "system": "It is Tuesday."},
    )
    assert_verdict(
        expected_error,
        USER_MESSAGE,
        *create_tool_round(),
        turn,
        USER_MESSAGE,
        **{**request_fields, "tools": [TOOL, {**TOOL, "name": "b"}]},
    )
    assert_verdict(
        expected_error,
        USER_MESSAGE,
        create_tool_round()[0],
        create_message("user", create_tool_result(content="pruned")),
        turn,
        USER_MESSAGE,
        **request_fields,
    )
    assert_verdict(expected_error, USER_MESSAGE, turn, USER_MESSAGE, **request_fields)


def test_cache_markers_do_not_affect_prefix_binding(assert_verdict, request_thinking_turn):
    marked_messages = [
        create_message("user", create_text_block(**CACHE_MARKER)),
        create_tool_round()[0],
        create_message("user", create_tool_result(**CACHE_MARKER)),
    ]
    turn = request_thinking_turn(
        *marked_messages,
        system=[create_text_block("Be brief.", **CACHE_MARKER)],
        tools=[{**TOOL, **CACHE_MARKER}],
    )
    assert_verdict(
        None,
        USER_MESSAGE,
        *create_tool_round(),
        turn,
        create_message("user", create_text_block(**CACHE_MARKER)),
        system="Be brief.",
        tools=[TOOL],
    )


def test_changed_prefix_is_accepted_if_thinking_is_stripped_or_dropped(
    assert_verdict, request_thinking_turn
):
    first_turn = request_thinking_turn(USER_MESSAGE)
    stripped_turn = create_message("assistant", first_turn["content"][1])
    assert_verdict(
        None,
        USER_MESSAGE,
        first_turn,
        USER_MESSAGE,
        request_thinking_turn(USER_MESSAGE, first_turn, USER_MESSAGE),
        USER_MESSAGE,
    )
    assert_verdict(
        None,
        USER_MESSAGE,
        stripped_turn,
        USER_MESSAGE,
        request_thinking_turn(USER_MESSAGE, stripped_turn, USER_MESSAGE, system="New"),
        USER_MESSAGE,
        system="New",
    )
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    beta_headers = {"anthropic-beta": "thinking-binding-controls-2026-08-01"}
    assert_verdict(
        "block_binding: Extra inputs",
        USER_MESSAGE,
        first_turn,
        USER_MESSAGE,
        system="New",
        thinking=thinking,
    )
    assert_verdict(
        None,
        USER_MESSAGE,
        first_turn,
        USER_MESSAGE,
        system="New",
        thinking=thinking,
        headers=beta_headers,
    )


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("png", {}),
        ("gif", {}),
        ("jpeg", {}),
        ("jpeg", {"progressive": True}),
        ("webp", {}),
        ("webp", {"lossless": True}),
        ("webp", {"xmp": b"extended"}),
    ],
)
def test_image_dimension_limit_is_enforced(assert_verdict, client, image_format, options):
    for expected_error, size in (
        (None, (8000, 1)),
        ("8000 pixels", (8001, 1)),
        ("8000 pixels", (1, 8001)),
    ):
        assert_verdict(
            expected_error,
            create_message(
                "user",
                create_image_block(
                    client.create_base64_image(*size, image_format, **options), image_format
                ),
            ),
        )


@pytest.mark.slow
def test_image_count_size_and_type_limits_are_enforced(assert_verdict, client, fake):
    wide_image = create_image_block(client.create_base64_image(2001, 1))
    assert_verdict(
        None,
        USER_MESSAGE,
        create_tool_round()[0],
        create_message("user", create_tool_result(content=[wide_image] * 20)),
    )
    assert fake.requests[-1].images == 20
    assert_verdict(
        "2000 pixels",
        USER_MESSAGE,
        create_tool_round()[0],
        create_message("user", create_tool_result(content=[wide_image] * 20), wide_image),
    )
    assert_verdict(
        "101 images",
        create_message("user", *[create_image_block(client.create_base64_image())] * 101),
        model="claude-haiku-4-5",
    )
    assert_verdict("5 MB", create_message("user", create_image_block("A" * (5 * 1024 * 1024 + 4))))
    assert_verdict(
        "does not match",
        create_message("user", create_image_block(client.create_base64_image(), "jpeg")),
    )
    assert_verdict(
        "Could not process", create_message("user", create_image_block("bm90IGFuIGltYWdl"))
    )
    assert_verdict("unknown variant", create_message("user", wide_image), dialect="deepseek")
    assert_verdict(
        "maximum size",
        create_message("user", create_text_block("x" * 32 * 1024 * 1024)),
        status=413,
    )
