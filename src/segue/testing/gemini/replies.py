"""Encodes a scripted reply as a generateContent response."""

from collections.abc import Iterator
from dataclasses import replace

from segue.testing.frames import ModelResponse, SseFrame, split_into_deltas
from segue.testing.gemini.requests import convert_keys_to_camel_case, get_signed_content
from segue.testing.models import get_gemini_version
from segue.testing.script import Json, Reply, Request, compute_usage, parse_arguments
from segue.testing.signatures import SignatureIssuer

FINISH_REASONS = {"length": "MAX_TOKENS", "refusal": "SAFETY"}


def create_response(request: Request, reply: Reply, issuer: SignatureIssuer) -> ModelResponse:
    settings = convert_keys_to_camel_case(
        {key: value for key, value in request.body.items() if key != "contents"}
    )
    thinking_config = settings.get("generationConfig", {}).get("thinkingConfig", {})
    if thinking_config.get("thinkingBudget") == 0:
        reply = replace(reply, reasoning="")
    finish_reason = FINISH_REASONS.get(reply.stop or "", "STOP")
    if any(isinstance(parse_arguments(call.arguments), str) for call in reply.calls):
        # Arguments must be a JSON object, so the server omits the calls and reports an error.
        reply = replace(reply, calls=())
        finish_reason = FINISH_REASONS.get(reply.stop or "", "MALFORMED_FUNCTION_CALL")
    parts = list(
        _create_parts(request, reply, bool(thinking_config.get("includeThoughts")), issuer)
    )
    input_tokens, output_tokens, reasoning_tokens = compute_usage(request, reply)
    common_fields = {"modelVersion": request.model, "responseId": issuer.generate_id("")}
    initial_fields = {
        **common_fields,
        "usageMetadata": {"promptTokenCount": input_tokens, "totalTokenCount": input_tokens},
    }
    usage_metadata = {
        "promptTokenCount": input_tokens,
        "candidatesTokenCount": output_tokens - reasoning_tokens,
        "thoughtsTokenCount": reasoning_tokens,
        "totalTokenCount": input_tokens + output_tokens,
    }
    final_fields = {**common_fields, "usageMetadata": usage_metadata}
    if not request.stream:
        return ModelResponse(
            _create_candidate_body(final_fields, parts, finishReason=finish_reason), []
        )
    final_parts = [parts.pop()] if parts and parts[-1].get("text") == "" else [{"text": ""}]
    frames = [
        SseFrame(_create_candidate_body(initial_fields, [part]), is_delta=True) for part in parts
    ]
    return ModelResponse(
        {},
        [
            *frames,
            SseFrame(_create_candidate_body(final_fields, final_parts, finishReason=finish_reason)),
        ],
    )


def create_stream_error(request: Request, body: Json, sent_frames: list[SseFrame]) -> ModelResponse:
    return ModelResponse(body, [*sent_frames, SseFrame(body)])


def _create_candidate_body(common_fields: Json, parts: list[Json], **finish_fields: str) -> Json:
    content = {"role": "model", **({"parts": parts} if parts else {})}
    return {"candidates": [{"content": content, "index": 0, **finish_fields}], **common_fields}


def _create_parts(
    request: Request, reply: Reply, should_include_thoughts: bool, issuer: SignatureIssuer
) -> Iterator[Json]:
    def split_text(text: str) -> list[str]:
        return split_into_deltas(text) if request.stream or not text else [text]

    def sign_part(part: Json) -> Json:
        token = issuer.create_token(request, get_signed_content(part), reply.reasoning)
        return {**part, "thoughtSignature": token}

    if should_include_thoughts:
        yield from (
            {"text": delta_text, "thought": True} for delta_text in split_text(reply.reasoning)
        )
    text_parts: list[Json] = [{"text": delta_text} for delta_text in split_text(reply.text)]
    if reply.reasoning and not reply.calls:
        # In a stream, the signature is sent last, in a separate empty text part.
        text_parts.append(
            sign_part(text_parts.pop() if text_parts and not request.stream else {"text": ""})
        )
    yield from text_parts
    is_gemini_3_or_later = (get_gemini_version(request.model) or (3, 0)) >= (3, 0)
    for index, call in enumerate(reply.calls):
        function = {"name": call.name, "args": parse_arguments(call.arguments)}
        if is_gemini_3_or_later or call.id is not None:
            function["id"] = issuer.generate_id("", 8) if call.id is None else call.id
        part = {"functionCall": function}
        yield sign_part(part) if index == 0 and (is_gemini_3_or_later or reply.reasoning) else part
