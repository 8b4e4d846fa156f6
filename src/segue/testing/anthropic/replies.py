"""Encodes a scripted reply as a Messages response."""

from collections.abc import Iterator

from segue.testing.anthropic.requests import compute_prefix_digests, get_model_capabilities
from segue.testing.frames import ModelResponse, SseFrame, create_typed_frame, split_into_deltas
from segue.testing.script import Json, Reply, Request, compute_usage, parse_arguments
from segue.testing.signatures import SignatureIssuer, encode_canonical_json

STOP_REASONS = {"length": "max_tokens", "refusal": "refusal", "pause": "pause_turn"}


def create_response(request: Request, reply: Reply, issuer: SignatureIssuer) -> ModelResponse:
    blocks = list(_create_blocks(request, reply, issuer))
    if reply.stop == "pause" and blocks:
        issuer.paused_blocks.add(encode_canonical_json(blocks[-1][0]))
    input_tokens, output_tokens, _ = compute_usage(request, reply)
    input_usage = {
        "input_tokens": input_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
    }
    initial_message: Json = {
        "id": issuer.generate_id("msg_01", 22),
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {**input_usage, "output_tokens": 1},
    }
    stop_fields = {
        "stop_reason": STOP_REASONS.get(
            reply.stop or "", "tool_use" if reply.calls else "end_turn"
        ),
        "stop_sequence": None,
        "stop_details": {"type": "refusal"} if reply.stop == "refusal" else None,
    }
    frames = [
        create_typed_frame("message_start", message=initial_message),
        create_typed_frame("ping"),
    ]
    for index, (block, streamed_text) in enumerate(blocks):
        frames += _stream_block(index, block, streamed_text)
    frames.append(
        create_typed_frame(
            "message_delta", delta=stop_fields, usage={"output_tokens": output_tokens}
        )
    )
    frames.append(create_typed_frame("message_stop"))
    content = [block for block, _ in blocks]
    body = {
        **initial_message,
        **stop_fields,
        "content": content,
        "usage": {**input_usage, "output_tokens": output_tokens},
    }
    return ModelResponse(body, frames)


def create_stream_error(request: Request, body: Json, sent_frames: list[SseFrame]) -> ModelResponse:
    return ModelResponse(body, [*sent_frames, SseFrame(body, "error")])


def _create_blocks(
    request: Request, reply: Reply, issuer: SignatureIssuer
) -> Iterator[tuple[Json, str]]:
    """Yield each content block of `reply`, with the text that its deltas concatenate to."""
    thinking_config = request.body.get("thinking", {})
    thinking_type = thinking_config.get("type")
    # With a thinking budget, a tool loop must start with a thinking block to be replayable.
    if (reply.reasoning and thinking_type != "disabled") or (
        reply.calls and thinking_type == "enabled"
    ):
        model = get_model_capabilities(request)
        default_display = "omitted" if model and model.version >= (4, 7) else "summarized"
        text = (
            "" if thinking_config.get("display", default_display) == "omitted" else reply.reasoning
        )
        prefix_digest = (
            list(compute_prefix_digests(request.body))[-1]
            if model and model.has_thinking_binding
            else ""
        )
        signature = issuer.create_token(request, text, reply.reasoning, prefix_digest)
        yield {"type": "thinking", "thinking": text, "signature": signature}, text
    if reply.text:
        yield {"type": "text", "text": reply.text}, reply.text
    for call in reply.calls:
        arguments = parse_arguments(call.arguments)
        block = {
            "type": "tool_use",
            "id": issuer.generate_id("toolu_01", 22) if call.id is None else call.id,
            "name": call.name,
            "input": arguments if isinstance(arguments, dict) else {},
        }
        yield block, call.source if call.arguments else ""


def _stream_block(index: int, block: Json, streamed_text: str) -> Iterator[SseFrame]:
    block_type = block["type"]
    empty_fields: Json = {block_type: ""}
    deltas = [
        {"type": f"{block_type}_delta", block_type: delta_text}
        for delta_text in split_into_deltas(streamed_text)
    ]
    if block_type == "thinking":
        empty_fields["signature"] = ""
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
    elif block_type == "tool_use":
        empty_fields = {"input": {}}
        deltas = [
            {"type": "input_json_delta", "partial_json": json_delta}
            for json_delta in ["", *split_into_deltas(streamed_text)]
        ]
    yield create_typed_frame(
        "content_block_start", index=index, content_block={**block, **empty_fields}
    )
    for delta in deltas:
        yield create_typed_frame("content_block_delta", index=index, delta=delta)
    yield create_typed_frame("content_block_stop", index=index)
