"""Encodes a scripted reply as a Responses API response."""

from collections.abc import Iterator

from segue.testing.dialects import DIALECTS, OPENAI_DIALECTS
from segue.testing.frames import (
    CREATED_TIMESTAMP,
    DONE_FRAME,
    ModelResponse,
    SseFrame,
    create_typed_frame,
    split_into_deltas,
)
from segue.testing.models import get_gpt_version
from segue.testing.script import Json, Reply, Request, compute_usage
from segue.testing.signatures import SignatureIssuer

# Maps a part type to its event name prefix and the field that contains its text.
PART_EVENTS = {
    "output_text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
    "reasoning_text": ("reasoning_text", "text"),
    "summary_text": ("reasoning_summary_text", "text"),
}


def create_response(request: Request, reply: Reply, issuer: SignatureIssuer) -> ModelResponse:
    items = list(_create_output_items(request, reply, issuer))
    if items and items[0]["type"] == "reasoning":
        issuer.reasoning_ids_by_item.update({item["id"]: items[0]["id"] for item in items[1:]})
    input_tokens, output_tokens, reasoning_tokens = compute_usage(request, reply)
    initial_response = _create_initial_response(request, issuer.generate_id("resp_", 48))
    final_response = {
        **initial_response,
        "status": "incomplete" if reply.stop == "length" else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.stop == "length" else None,
        "output": items,
        "usage": {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": input_tokens + output_tokens,
        },
    }
    frames = [
        create_typed_frame(f"response.{state}", response=initial_response)
        for state in ("created", "in_progress")
    ]
    for index, item in enumerate(items):
        frames += _stream_item(index, item)
    frames.append(
        create_typed_frame(f"response.{final_response['status']}", response=final_response)
    )
    for sequence_number, frame in enumerate(frames):
        assert isinstance(frame.data, dict)
        frame.data["sequence_number"] = sequence_number
    return ModelResponse(
        final_response, [*frames, DONE_FRAME] if request.dialect == "openrouter" else frames
    )


def create_stream_error(request: Request, body: Json, sent_frames: list[SseFrame]) -> ModelResponse:
    error = {"code": "server_error", "message": body["error"]["message"]}
    failed_response = {
        **_create_initial_response(request, "resp_failed"),
        "status": "failed",
        "error": error,
    }
    final_frame = create_typed_frame(
        "response.failed", response=failed_response, sequence_number=len(sent_frames)
    )
    return ModelResponse(failed_response, [*sent_frames, final_frame])


def _create_initial_response(request: Request, response_id: str) -> Json:
    return {
        "id": response_id,
        "object": "response",
        "created_at": CREATED_TIMESTAMP,
        "model": request.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": None,
    }


def _create_output_items(request: Request, reply: Reply, issuer: SignatureIssuer) -> Iterator[Json]:
    status = "incomplete" if reply.stop == "length" else "completed"
    if reply.reasoning and request.body.get("reasoning", {}).get("effort") != "none":
        yield _create_reasoning_item(request, reply.reasoning, issuer)
    if reply.text or reply.stop == "refusal":
        part: Json = {"type": "output_text", "text": reply.text, "annotations": []}
        if reply.stop == "refusal":
            part = {"type": "refusal", "refusal": reply.text}
        message: Json = {
            "type": "message",
            "id": issuer.generate_id("msg_", 48),
            "role": "assistant",
        }
        if (get_gpt_version(request.model) or (0, 0)) >= (5, 4):
            message["phase"] = "commentary" if reply.calls else "final_answer"
        yield {**message, "status": status, "content": [part]}
    id_format = DIALECTS[request.dialect].call_id_format
    for call in reply.calls:
        yield {
            "type": "function_call",
            "id": issuer.generate_id("fc_", 48),
            "status": status,
            "call_id": issuer.generate_id(*id_format) if call.id is None else call.id,
            "name": call.name,
            "arguments": call.source,
        }


def _create_reasoning_item(request: Request, text: str, issuer: SignatureIssuer) -> Json:
    body = request.body
    item: Json = {"type": "reasoning", "id": issuer.generate_id("rs_", 48), "summary": []}
    if request.dialect not in OPENAI_DIALECTS:
        return {**item, "content": [{"type": "reasoning_text", "text": text}]}
    if body.get("reasoning", {}).get("summary"):
        item["summary"] = [{"type": "summary_text", "text": text}]
    if request.dialect == "openai" or "reasoning.encrypted_content" in body.get("include", []):
        item["encrypted_content"] = issuer.create_token(request, None, text, item["id"])
    if body.get("store") is not False:
        issuer.stored_reasoning_items.add((request.dialect, issuer.account, item["id"]))
    return item


def _stream_item(index: int, item: Json) -> Iterator[SseFrame]:
    position_fields = {"output_index": index, "item_id": item["id"]}
    initial_values: Json = {"summary": [], "content": [], "arguments": "", "status": "in_progress"}
    # The encrypted content is not complete until the item is done.
    initial_values["encrypted_content"] = item.get("encrypted_content", "")[:24]
    initial_item = {key: initial_values.get(key, value) for key, value in item.items()}
    yield create_typed_frame("response.output_item.added", output_index=index, item=initial_item)
    for part in item.get("summary", []):
        yield from _stream_part(
            part, "reasoning_summary_part", {**position_fields, "summary_index": 0}
        )
    for part in item.get("content", []):
        yield from _stream_part(part, "content_part", {**position_fields, "content_index": 0})
    if "arguments" in item:
        event_prefix = "response.function_call_arguments"
        for delta_text in split_into_deltas(item["arguments"]):
            yield create_typed_frame(f"{event_prefix}.delta", **position_fields, delta=delta_text)
        yield create_typed_frame(
            f"{event_prefix}.done",
            **position_fields,
            name=item["name"],
            arguments=item["arguments"],
        )
    yield create_typed_frame("response.output_item.done", output_index=index, item=item)


def _stream_part(part: Json, part_event: str, position_fields: Json) -> Iterator[SseFrame]:
    event_prefix, field = PART_EVENTS[part["type"]]
    extra_fields: Json = {"logprobs": []} if event_prefix == "output_text" else {}
    yield create_typed_frame(
        f"response.{part_event}.added", **position_fields, part={**part, field: ""}
    )
    for delta_text in split_into_deltas(part[field]):
        yield create_typed_frame(
            f"response.{event_prefix}.delta", **position_fields, **extra_fields, delta=delta_text
        )
    yield create_typed_frame(
        f"response.{event_prefix}.done", **position_fields, **extra_fields, **{field: part[field]}
    )
    yield create_typed_frame(f"response.{part_event}.done", **position_fields, part=part)
