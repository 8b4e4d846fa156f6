"""Encodes a scripted reply as a Chat Completions response in the request's dialect."""

from collections.abc import Iterator
from dataclasses import replace

from segue.testing.chat.requests import get_model_vendor
from segue.testing.dialects import DIALECTS, OPENAI_DIALECTS
from segue.testing.frames import (
    CREATED_TIMESTAMP,
    DONE_FRAME,
    ModelResponse,
    SseFrame,
    split_into_deltas,
)
from segue.testing.models import is_mistral
from segue.testing.script import Json, Reply, Request, compute_usage
from segue.testing.signatures import SignatureIssuer

KEEP_ALIVE_FRAME = SseFrame(": OPENROUTER PROCESSING")
DOLLARS_PER_TOKEN = 1e-6


def create_response(request: Request, reply: Reply, issuer: SignatureIssuer) -> ModelResponse:
    if _is_reasoning_disabled(request):
        reply = replace(reply, reasoning="")
    message = _create_message(request, reply, issuer)
    finish_reason = "tool_calls" if reply.calls else "stop"
    if reply.stop == "length":
        finish_reason = "length"
    elif reply.stop == "refusal" and "refusal" not in message:
        finish_reason = "content_filter"
    common_fields = {
        "id": issuer.generate_id("chatcmpl-"),
        "created": CREATED_TIMESTAMP,
        "model": request.model,
    }
    usage_fields = _create_usage(request, reply)
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    completion = {
        **common_fields,
        "object": "chat.completion",
        "choices": [choice],
        "usage": usage_fields,
    }
    common_fields["object"] = "chat.completion.chunk"
    frames = [SseFrame(_create_chunk(common_fields, {"role": "assistant", "content": ""}))]
    frames += [
        SseFrame(_create_chunk(common_fields, delta), is_delta=True)
        for delta in _generate_deltas(request, message)
    ]
    frames += map(
        SseFrame, _create_final_chunks(request, common_fields, message, finish_reason, usage_fields)
    )
    if request.dialect == "openrouter":
        frames = [KEEP_ALIVE_FRAME, frames[0], KEEP_ALIVE_FRAME, *frames[1:]]
    return ModelResponse(completion, [*frames, DONE_FRAME])


def create_stream_error(request: Request, body: Json, sent_frames: list[SseFrame]) -> ModelResponse:
    common_fields = {"id": "failed", "object": "chat.completion.chunk", "model": request.model}
    chunk = _create_chunk(common_fields, {"content": ""}, "error")
    if request.dialect == "openrouter":
        return ModelResponse(body, [*sent_frames, SseFrame({**chunk, **body}), DONE_FRAME])
    if request.dialect == "mistral":
        choice = {"index": 0, "message": {"role": "assistant"}, "finish_reason": "error"}
        usage_fields = _create_usage(request, Reply())
        completion = {
            **common_fields,
            "object": "chat.completion",
            "created": CREATED_TIMESTAMP,
            "usage": usage_fields,
        }
        return ModelResponse(
            {**completion, "choices": [choice]}, [*sent_frames, SseFrame(chunk), DONE_FRAME]
        )
    return ModelResponse(
        body, [*sent_frames, SseFrame(body, "error" if request.dialect == "groq" else None)]
    )


def _is_reasoning_disabled(request: Request) -> bool:
    body = request.body
    disabling_settings = {
        "reasoning": ("effort", "none"),
        "thinking": ("type", "disabled"),
        "chat_template_kwargs": ("enable_thinking", False),
    }
    return body.get("reasoning_effort") == "none" or any(
        isinstance(body.get(name), dict) and body[name].get(key) == disabled_value
        for name, (key, disabled_value) in disabling_settings.items()
    )


def _create_message(request: Request, reply: Reply, issuer: SignatureIssuer) -> Json:
    message: Json = {"role": "assistant", "content": reply.text}
    if request.dialect in OPENAI_DIALECTS:
        message["content"] = reply.text or None
        if reply.stop == "refusal" and reply.text:
            message |= {"content": None, "refusal": reply.text}
    elif reply.reasoning:
        message |= _create_reasoning_fields(request, reply, issuer)
    id_format = DIALECTS["mistral" if is_mistral(request) else request.dialect].call_id_format
    if reply.calls:
        message["tool_calls"] = [
            {
                "id": issuer.generate_id(*id_format) if call.id is None else call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.source},
            }
            for call in reply.calls
        ]
    return message


def _create_reasoning_fields(request: Request, reply: Reply, issuer: SignatureIssuer) -> Json:
    text = reply.reasoning
    if request.dialect == "mistral":
        thinking_part = {
            **_create_thinking_part(text),
            "signature": issuer.create_token(request, text, ""),
        }
        return {
            "content": [
                thinking_part,
                *([{"type": "text", "text": reply.text}] if reply.text else []),
            ]
        }
    if request.dialect == "groq":
        is_parsed_by_default = "tools" in request.body or "gpt-oss" in request.model
        if (
            request.body.get("reasoning_format", "parsed" if is_parsed_by_default else "raw")
            == "raw"
        ):
            return {"content": f"<think>{text}</think>{reply.text}"}
    if request.dialect == "openrouter":
        return {
            "reasoning": text,
            "reasoning_details": _create_reasoning_details(request, text, issuer),
        }
    return {str(DIALECTS[request.dialect].reasoning_field): text}


def _create_thinking_part(text: str) -> Json:
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


def _create_reasoning_details(request: Request, text: str, issuer: SignatureIssuer) -> list[Json]:
    vendor = get_model_vendor(request)
    if vendor in ("openai", "google") and "gpt-oss" not in request.model:
        detail_format = "openai-responses-v1" if vendor == "openai" else "google-gemini-v1"
        data = issuer.create_token(request, vendor, text)
        return [
            {"type": "reasoning.summary", "summary": text, "format": detail_format, "index": 0},
            {"type": "reasoning.encrypted", "data": data, "format": detail_format, "index": 0},
        ]
    detail = {"type": "reasoning.text", "text": text, "format": "unknown", "index": 0}
    if vendor == "anthropic":
        signature = issuer.create_token(request, [vendor, text], "")
        detail |= {"format": "anthropic-claude-v1", "signature": signature}
    return [detail]


def _create_usage(request: Request, reply: Reply) -> Json:
    input_tokens, output_tokens, reasoning_tokens = compute_usage(request, reply)
    usage_fields: Json = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    if DIALECTS[request.dialect].key_variable:
        usage_fields["prompt_tokens_details"] = {"cached_tokens": 0}
        if request.dialect != "mistral":
            usage_fields["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    if request.dialect == "deepseek":
        usage_fields |= {"prompt_cache_hit_tokens": 0, "prompt_cache_miss_tokens": input_tokens}
    if request.dialect == "openrouter":
        usage_fields["cost"] = (input_tokens + output_tokens) * DOLLARS_PER_TOKEN
    return usage_fields


def _create_chunk(common_fields: Json, delta: Json, finish_reason: str | None = None) -> Json:
    return {
        **common_fields,
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
    }


def _generate_deltas(request: Request, message: Json) -> Iterator[Json]:
    if "reasoning_details" in message:
        yield from _generate_detail_deltas(message["reasoning_details"])
    elif field := DIALECTS[request.dialect].reasoning_field:
        yield from ({field: delta_text} for delta_text in split_into_deltas(message.get(field, "")))
    if isinstance(message["content"], list):
        yield from _generate_mistral_deltas(*message["content"])
    else:
        for name in ("content", "refusal"):
            yield from (
                {name: delta_text} for delta_text in split_into_deltas(message.get(name) or "")
            )
    if request.dialect == "mistral":
        return  # Mistral sends tool calls in the final chunk.
    for call in _index_calls(message):
        if DIALECTS[request.dialect].has_single_delta_calls:
            yield {"tool_calls": [call]}
            continue
        yield {"tool_calls": [{**call, "function": {**call["function"], "arguments": ""}}]}
        for delta_text in split_into_deltas(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": call["index"], "function": {"arguments": delta_text}}]}


def _index_calls(message: Json) -> list[Json]:
    return [{**call, "index": index} for index, call in enumerate(message.get("tool_calls", []))]


def _generate_detail_deltas(details: list[Json]) -> Iterator[Json]:
    for detail in details:
        field = detail["type"].removeprefix("reasoning.")
        detail_fields = {key: detail[key] for key in ("type", "format", "index")}
        for delta_text in split_into_deltas(detail.get(field, "")):
            yield {
                "reasoning": delta_text,
                "reasoning_details": [{**detail_fields, field: delta_text}],
            }
        for opaque_field in detail.keys() & {"signature", "data"}:
            yield {"reasoning_details": [{**detail_fields, opaque_field: detail[opaque_field]}]}


def _generate_mistral_deltas(thinking_part: Json, text_part: Json | None = None) -> Iterator[Json]:
    """Yield Mistral's deltas for `thinking_part` and `text_part`.

    The last thinking delta also contains the first text delta.
    """
    *thinking_deltas, last_thinking_delta = split_into_deltas(thinking_part["thinking"][0]["text"])
    text_deltas = split_into_deltas(text_part["text"]) if text_part else []
    yield from ({"content": [_create_thinking_part(delta_text)]} for delta_text in thinking_deltas)
    final_part = {
        **_create_thinking_part(last_thinking_delta),
        "signature": thinking_part["signature"],
        "closed": True,
    }
    yield {
        "content": [
            final_part,
            *({"type": "text", "text": delta_text} for delta_text in text_deltas[:1]),
        ]
    }
    yield from ({"content": delta_text} for delta_text in text_deltas[1:])


def _create_final_chunks(
    request: Request, common_fields: Json, message: Json, finish_reason: str, usage_fields: Json
) -> list[Json]:
    final_chunk = _create_chunk(common_fields, {}, finish_reason)
    match request.dialect:
        case "mistral":
            calls = _index_calls(message)
            delta: Json = {"tool_calls": calls} if calls else {"content": ""}
            return [{**_create_chunk(common_fields, delta, finish_reason), "usage": usage_fields}]
        case "deepseek":
            return [{**final_chunk, "usage": usage_fields}]
        case "groq":
            return [{**final_chunk, "x_groq": {"id": "req_scripted", "usage": usage_fields}}]
        case "openrouter":
            return [final_chunk, {**final_chunk, "usage": usage_fields}]
    if request.body.get("stream_options", {}).get("include_usage"):
        return [final_chunk, {**common_fields, "choices": [], "usage": usage_fields}]
    return [final_chunk]
