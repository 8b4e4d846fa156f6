"""Tests that the official SDKs parse the fake's replies, and the fake accepts their requests."""

import json

import anthropic
import groq
import openai
import pytest
from google import genai
from google.genai import types
from mistralai.client import Mistral

from segue.testing import Call, Fault, Reply
from support.sdk_types import validate_request

REASONING = "Both files matter,\u2028so read them: é漢🙂"
CALLS = [Call("read", {"path": "a.py"}), Call("read", {"path": "é.py"})]
FIRST_REPLY = Reply("Reading them now.", REASONING, CALLS, usage=(120, 30))
LAST_REPLY = Reply("They differ in one line.", "That settles it.")
ARGUMENTS = [call.arguments for call in CALLS]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
CHAT_TOOLS = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "Compare them."}

with_and_without_streaming = pytest.mark.parametrize(
    "stream", [True, False], ids=["streamed", "whole"]
)


@pytest.fixture(scope="module")
def tls_context():
    """Return a TLS context without certificates, whose loading dominates client creation time."""
    import ssl

    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def create_sdk_client(sdk, client_class, fake, url, ssl_context, **options):
    http_client = sdk.DefaultHttpxClient(verify=ssl_context)
    return client_class(
        api_key=fake.key, base_url=url, max_retries=0, http_client=http_client, **options
    )


def assert_history_replayed(fake, reasoning=(REASONING,)):
    request = fake.requests[-1]
    assert fake.rejections == []
    assert request.tools == ["read"]
    assert request.texts == ["Compare them.", FIRST_REPLY.text]
    assert [(call.name, call.arguments) for call in request.calls] == [
        ("read", arguments) for arguments in ARGUMENTS
    ]
    assert request.results == ["one", "two"]
    assert request.reasoning == list(reasoning)
    validate_request(request)


@with_and_without_streaming
@pytest.mark.parametrize("dialect", ["anthropic", "deepseek", "ollama", "llamacpp"])
def test_anthropic_sdk_completes_a_tool_loop(fake, tls_context, dialect, stream):
    fake.script(FIRST_REPLY, LAST_REPLY)
    sdk = create_sdk_client(
        anthropic, anthropic.Anthropic, fake, fake.url(dialect, "anthropic"), tls_context
    )
    messages = [QUESTION]

    def send_request():
        options = {
            "model": fake.models[dialect][0],
            "max_tokens": 1000,
            "system": "Be brief.",
            "messages": messages,
            "tools": [{"name": "read", "input_schema": SCHEMA}],
            "thinking": {"type": "adaptive", "display": "summarized"},
        }
        if not stream:
            return anthropic.types.Message.model_validate(sdk.messages.create(**options).to_dict())
        with sdk.messages.stream(**options) as events:
            return events.get_final_message()

    first_reply = send_request()
    thinking, text, *calls = first_reply.content
    assert thinking.thinking == REASONING
    assert text.text == FIRST_REPLY.text
    assert first_reply.stop_reason == "tool_use"
    assert [call.input for call in calls] == ARGUMENTS
    assert (first_reply.usage.input_tokens, first_reply.usage.output_tokens) == FIRST_REPLY.usage
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": output}
        for call, output in zip(calls, ["one", "two"], strict=True)
    ]
    messages += [
        {"role": "assistant", "content": first_reply.content},
        {"role": "user", "content": results},
    ]
    assert send_request().content[-1].text == LAST_REPLY.text
    assert fake.requests[-1].system == "Be brief."
    assert_history_replayed(fake)


@with_and_without_streaming
@pytest.mark.parametrize("dialect", ["openai", "azure", "deepseek", "openrouter", "ollama"])
def test_openai_sdk_completes_a_responses_tool_loop(fake, tls_context, dialect, stream):
    fake.script(FIRST_REPLY, LAST_REPLY)
    url = fake.url(dialect) + ("/openai/v1" if dialect == "azure" else "")
    sdk = create_sdk_client(
        openai, openai.OpenAI, fake, url, tls_context, _strict_response_validation=True
    )
    items = [QUESTION]

    def send_request():
        response = sdk.responses.create(
            model=fake.models[dialect][0],
            input=items,
            tools=[{"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}],
            reasoning={"effort": "low", "summary": "auto"},
            include=["reasoning.encrypted_content"],
            store=False,
            stream=stream,
        )
        if not stream:
            return response
        events = list(response)
        completed_items = [
            event.item for event in events if event.type == "response.output_item.done"
        ]
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert completed_items == events[-1].response.output
        assert len(deltas) > 1
        assert "".join(deltas) == events[-1].response.output_text
        return events[-1].response

    first_reply = send_request()
    reasoning, _, *calls = first_reply.output
    assert (reasoning.summary or reasoning.content)[0].text == REASONING
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert (first_reply.usage.input_tokens, first_reply.usage.output_tokens) == FIRST_REPLY.usage
    items += first_reply.output
    for call, output in zip(calls, ["one", "two"], strict=True):
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    assert send_request().output_text == LAST_REPLY.text
    assert_history_replayed(fake)


@pytest.mark.slow
def test_openai_stream_accumulator_reconstructs_the_reply(fake, tls_context):
    fake.script(FIRST_REPLY)
    sdk = create_sdk_client(openai, openai.OpenAI, fake, fake.url("openai"), tls_context)
    with sdk.responses.stream(model="gpt-5.5", input="Hello") as events:
        snapshots = [event.snapshot for event in events if hasattr(event, "snapshot")]
    assert {FIRST_REPLY.text, *(call.source for call in CALLS)} <= set(snapshots)


def create_chat_results(message):
    outputs = zip(message["tool_calls"], ["one", "two"], strict=True)
    return [{"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in outputs]


def merge_chat_chunks(chunks, reasoning_field):
    """Merge the SDK's parsed `chunks` into one assistant message, with reasoning in `field`."""
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    message = {"role": "assistant"}
    for name in filter(None, ["content", reasoning_field]):
        message[name] = "".join(getattr(delta, name, None) or "" for delta in deltas)
    for call in (call for delta in deltas for call in delta.tool_calls or []):
        if call.id:
            function = {"name": call.function.name, "arguments": ""}
            new_call = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(new_call)
        message["tool_calls"][call.index]["function"]["arguments"] += call.function.arguments
    return message


@with_and_without_streaming
@pytest.mark.parametrize(
    ("dialect", "reasoning_field"),
    [
        ("openai", None),
        ("azure", None),
        ("openrouter", "reasoning"),
        ("deepseek", "reasoning_content"),
        ("groq", "reasoning"),
        ("ollama", "reasoning"),
        ("llamacpp", "reasoning_content"),
        ("lmstudio", "reasoning_content"),
        ("vllm", "reasoning"),
    ],
)
def test_sdk_completes_a_chat_tool_loop(fake, tls_context, dialect, reasoning_field, stream):
    fake.script(FIRST_REPLY, LAST_REPLY)
    url, validation_options = fake.url(dialect), {"_strict_response_validation": True}
    options = {"stream_options": {"include_usage": True}} if stream else {}
    if dialect == "groq":
        sdk, options = (
            create_sdk_client(groq, groq.Groq, fake, url.removesuffix("/openai/v1"), tls_context),
            {},
        )
    elif dialect == "azure":
        azure_options = {"azure_endpoint": url, "api_version": "2024-10-21"}
        sdk = create_sdk_client(
            openai,
            openai.AzureOpenAI,
            fake,
            None,
            tls_context,
            **azure_options,
            **validation_options,
        )
    else:
        sdk = create_sdk_client(openai, openai.OpenAI, fake, url, tls_context, **validation_options)
    messages = [QUESTION]

    def send_request():
        reply = sdk.chat.completions.create(
            model="gpt-5.5" if dialect in ("openai", "azure") else fake.models[dialect][0],
            messages=messages,
            tools=CHAT_TOOLS,
            stream=stream,
            **options,
        )
        if not stream:
            return reply.choices[0].message.to_dict(), reply.usage
        chunks = list(reply)
        return merge_chat_chunks(chunks, reasoning_field), chunks[-1].usage or chunks[
            -1
        ].x_groq.usage

    first_reply, usage = send_request()
    assert (usage.prompt_tokens, usage.completion_tokens) == FIRST_REPLY.usage
    messages += [first_reply, *create_chat_results(first_reply)]
    assert send_request()[0]["content"] == LAST_REPLY.text
    assert_history_replayed(fake, [REASONING] if reasoning_field else [])


@with_and_without_streaming
def test_mistral_sdk_completes_a_tool_loop(fake, stream):
    fake.script(FIRST_REPLY, Reply(LAST_REPLY.text))
    sdk = Mistral(api_key=fake.key, server_url=fake.url("mistral").removesuffix("/v1"))
    options = {"model": "magistral-medium-latest", "tools": CHAT_TOOLS}
    if stream:
        chunks = [event.data for event in sdk.chat.stream(messages=[QUESTION], **options)]
        contents = [chunk.choices[0].delta.content or "" for chunk in chunks]
        content_parts = [
            part for content in contents if isinstance(content, list) for part in content
        ]
        thinking_parts = [part for part in content_parts if part.type == "thinking"]
        thinking = [
            thinking_chunk.model_dump()
            for part in thinking_parts
            for thinking_chunk in part.thinking
        ]
        text = content_parts[-1].text + "".join(part for part in contents if isinstance(part, str))
        content = [
            {"type": "thinking", "thinking": thinking, "signature": thinking_parts[-1].signature},
            {"type": "text", "text": text},
        ]
        calls = [call.model_dump() for call in chunks[-1].choices[0].delta.tool_calls]
        first_reply = {"role": "assistant", "content": content, "tool_calls": calls}
        usage = chunks[-1].usage
    else:
        reply = sdk.chat.complete(messages=[QUESTION], **options)
        first_reply, usage = reply.choices[0].message.model_dump(), reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == FIRST_REPLY.usage
    last_reply = sdk.chat.complete(
        messages=[QUESTION, first_reply, *create_chat_results(first_reply)], **options
    )
    assert last_reply.choices[0].message.content == LAST_REPLY.text
    assert_history_replayed(fake)


def create_google_client(fake, ssl_context):
    client_args = {"verify": ssl_context}
    options = types.HttpOptions(
        base_url=fake.url("google"),
        client_args=client_args,
        async_client_args={**client_args, "ssl": ssl_context},
    )
    return genai.Client(api_key=fake.key, http_options=options)


@with_and_without_streaming
@pytest.mark.parametrize("model", ["gemini-4-hydrogen", "gemini-2.5-pro"])
def test_google_sdk_completes_a_tool_loop(fake, tls_context, model, stream):
    fake.script(FIRST_REPLY, LAST_REPLY)
    sdk = create_google_client(fake, tls_context)
    declaration = types.FunctionDeclaration(name="read", parameters_json_schema=SCHEMA)
    config = types.GenerateContentConfig(
        system_instruction="Be brief.",
        tools=[types.Tool(function_declarations=[declaration])],
        thinking_config=types.ThinkingConfig(include_thoughts=True),
    )
    contents = [types.UserContent("Compare them.")]

    def send_request():
        options = {"model": model, "contents": contents, "config": config}
        if stream:
            chunks = list(sdk.models.generate_content_stream(**options))
        else:
            chunks = [sdk.models.generate_content(**options)]
        assert chunks[-1].candidates[0].finish_reason == "STOP"
        parts = [part for chunk in chunks for part in chunk.candidates[0].content.parts]
        contents.append(types.ModelContent(parts))
        return parts, chunks[-1].usage_metadata

    parts, usage = send_request()
    assert "".join(part.text for part in parts if part.thought) == REASONING
    assert usage.prompt_token_count == 120
    assert usage.candidates_token_count + usage.thoughts_token_count == 30
    calls = [part for part in parts if part.function_call]
    assert [bool(part.thought_signature) for part in calls] == [True, False]
    assert bool(calls[0].function_call.id) == (model == "gemini-4-hydrogen")
    results = [
        types.FunctionResponse(name="read", id=part.function_call.id, response={"output": output})
        for part, output in zip(calls, ["one", "two"], strict=True)
    ]
    contents.append(types.UserContent([types.Part(function_response=r) for r in results]))
    parts, _ = send_request()
    assert "".join(part.text for part in parts if not part.thought) == LAST_REPLY.text
    assert parts[-1].thought_signature
    contents.append(types.UserContent("Thanks."))
    send_request()
    request = fake.requests[-1]
    assert request.system == "Be brief."
    assert request.reasoning == [REASONING, LAST_REPLY.reasoning]
    assert [call.arguments for call in request.calls] == ARGUMENTS
    assert request.results == ["one", "two"]
    validate_request(request)


def test_sdks_paginate_model_lists(fake, tls_context):
    names = [f"model-{number}" for number in range(120)]
    fake.models["anthropic"] = fake.models["google"] = names
    anthropic_client = create_sdk_client(
        anthropic, anthropic.Anthropic, fake, fake.url("anthropic"), tls_context
    )
    assert len(anthropic_client.models.list().data) == 20
    assert [model.id for model in anthropic_client.models.list()] == names
    google_client = create_google_client(fake, tls_context)
    assert len(google_client.models.list().page) == 50
    assert [model.name.removeprefix("models/") for model in google_client.models.list()] == names
    openai_client = create_sdk_client(openai, openai.OpenAI, fake, fake.url("openai"), tls_context)
    assert {"gpt-5.5", "whisper-1"} <= {model.id for model in openai_client.models.list()}
    mistral_client = Mistral(api_key=fake.key, server_url=fake.url("mistral").removesuffix("/v1"))
    supports_chat = {
        model.id: model.capabilities.completion_chat for model in mistral_client.models.list().data
    }
    assert supports_chat["mistral-large-latest"]
    assert supports_chat["mistral-embed"] is False


def test_sdks_raise_on_a_mid_stream_error(fake, tls_context):
    fake.script(*[Fault("stream_error", after=FIRST_REPLY)] * 3)
    options = {"model": "any", "messages": [QUESTION], "stream": True}
    anthropic_client = create_sdk_client(
        anthropic, anthropic.Anthropic, fake, fake.url("anthropic"), tls_context
    )
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(anthropic_client.messages.create(max_tokens=100, **options))
    openai_client = create_sdk_client(openai, openai.OpenAI, fake, fake.url("openai"), tls_context)
    with pytest.raises(openai.APIError, match="overloaded"):
        list(openai_client.chat.completions.create(**options))
    google_client = create_google_client(fake, tls_context)
    with pytest.raises(genai.errors.ServerError, match="overloaded"):
        list(google_client.models.generate_content_stream(model="any", contents="Hello"))
