"""The codec for the Gemini generateContent API."""

from collections.abc import Iterator

from segue.core.events import ReasoningDelta, TextDelta
from segue.core.messages import (
    ImagePart,
    Json,
    Part,
    ReasoningPart,
    ServerBlock,
    TextPart,
    ToolCall,
    ToolResult,
    Usage,
)
from segue.providers.codecs.base import Codec, omit_none_values, quote_url_segment
from segue.providers.codecs.decoder import Decoder, create_tool_call
from segue.providers.json_schema import to_gemini_schema
from segue.providers.model_profiles import get_token_budget
from segue.providers.request_view import HistoryConstraints, ProjectedMessage, RequestView

_SIGNATURE_KEY = "thoughtSignature"
# "skip_thought_signature_validator" in base64, for calls that Gemini did not generate.
_PLACEHOLDER_SIGNATURE = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="
_BUDGET_RANGE = (128, 24576)  # accepted by every model that has a thinking budget


class GeminiDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._part_groups: list[list[Json]] = []  # adjacent text or reasoning parts, to be merged

    def on_event(self, event: Json) -> None:
        self.update_usage(event.get("usageMetadata"))
        candidate = (event.get("candidates") or [{}])[0]
        for part in (candidate.get("content") or {}).get("parts") or ():
            if "text" in part:
                self.deltas.append(
                    (ReasoningDelta if part.get("thought") else TextDelta)(part["text"])
                )
            if self._part_groups and _can_merge_parts(self._part_groups[-1][-1], part):
                self._part_groups[-1].append(part)
            else:
                self._part_groups.append([part])
        block_reason = (event.get("promptFeedback") or {}).get("blockReason")
        if reason := candidate.get("finishReason") or block_reason:
            self.set_finish_reason(reason)
            self.is_refused, self.has_ended = self.is_refused or bool(block_reason), True

    def on_response(self, reply: Json) -> None:
        self.on_event(reply)

    def build_parts(self) -> Iterator[Part]:
        call_keys: set[str] = set()
        for group in self._part_groups:
            first_part = group[0]
            signature_data = (
                {_SIGNATURE_KEY: first_part[_SIGNATURE_KEY]}
                if first_part.get(_SIGNATURE_KEY)
                else None
            )
            if call := first_part.get("functionCall"):
                if call.get("id"):  # a call with the same id, name and arguments is a duplicate
                    if (call_key := repr(call)) in call_keys:
                        continue
                    call_keys.add(call_key)
                yield create_tool_call(
                    call.get("id"), call.get("name"), call.get("args"), signature_data
                )
            elif (
                first_part.keys() - {"text", "thought", _SIGNATURE_KEY} and "text" not in first_part
            ):
                yield ServerBlock(first_part)
            elif (text := "".join(part.get("text", "") for part in group)) or signature_data:
                yield (
                    ReasoningPart(text, signature_data or {})
                    if first_part.get("thought")
                    else TextPart(text, None, signature_data)
                )

    def get_usage(self) -> Usage:
        reasoning_tokens = self.get_token_count("thoughtsTokenCount")
        return Usage(
            self.get_token_count("promptTokenCount")
            + self.get_token_count("toolUsePromptTokenCount"),
            self.get_token_count("candidatesTokenCount") + reasoning_tokens,
            self.get_token_count("cachedContentTokenCount"),
            0,
            reasoning_tokens,
        )


def _can_merge_parts(previous_part: Json, next_part: Json) -> bool:
    """Return whether `next_part` can be merged into `previous_part`.

    A signature covers exactly one part, so a signed part is never merged.
    """
    return bool(previous_part.get("thought")) == bool(next_part.get("thought")) and all(
        "text" in part and _SIGNATURE_KEY not in part for part in (previous_part, next_part)
    )


class GeminiCodec(Codec):
    decoder_class = GeminiDecoder

    @property
    def _is_gemini_3_or_later(self) -> bool:
        return self.target.profile.reasoning_control in ("effort", "unknown")

    @property
    def history_constraints(self) -> HistoryConstraints:
        return HistoryConstraints(
            image_types=("image/png", "image/jpeg", "image/webp"),
            allows_images_in_results=self._is_gemini_3_or_later,
            unsigned_call_compensation="given a placeholder signature"
            if self._is_gemini_3_or_later
            else "",
        )

    @property
    def path(self) -> str:
        method = "streamGenerateContent?alt=sse" if self.server.stream else "generateContent"
        return f"/models/{quote_url_segment(self.target.model.removeprefix('models/'))}:{method}"

    def build_url(self, path: str) -> str:
        return f"{self.target.url.removesuffix('/v1beta')}/v1beta{path}"

    def encode_message(self, message: ProjectedMessage) -> list[Json]:
        parts = [_encode_part(part) for part in message.parts]
        if self._is_gemini_3_or_later and (
            call := next((p for p in parts if "functionCall" in p), None)
        ):
            call.setdefault(_SIGNATURE_KEY, _PLACEHOLDER_SIGNATURE)
        return [{"role": "model" if message.role == "assistant" else "user", "parts": parts}]

    def build_body(self, view: RequestView) -> Json:
        schema = (
            self.get_output_schema(view) if self._is_gemini_3_or_later or not view.tools else None
        )
        declarations = [
            {
                "name": tool.name,
                "description": tool.description,
                "parametersJsonSchema": to_gemini_schema(tool.parameters),
            }
            for tool in view.tools
        ]
        generation_config = {
            "maxOutputTokens": self.target.max_tokens,
            "thinkingConfig": self._build_thinking_config(),
            "responseMimeType": "application/json" if schema else None,
            "responseJsonSchema": to_gemini_schema(schema) if schema else None,
        }
        return {
            "generationConfig": omit_none_values(generation_config),
            "tools": [{"functionDeclarations": declarations}] if declarations else None,
            "systemInstruction": {"parts": [{"text": view.system}]} if view.system else None,
            "contents": self.encode_history(view.messages),
        }

    def _build_thinking_config(self) -> Json | None:
        setting, profile = self.target.reasoning, self.target.profile
        if setting is None or profile.reasoning_control == "absent":
            return {"includeThoughts": True} if profile.has_default_reasoning else None
        effort = profile.get_nearest_effort(setting)
        if effort == "none":
            return {"thinkingBudget": 0}
        if self._is_gemini_3_or_later:
            return {"includeThoughts": True, "thinkingLevel": effort.upper()}
        min_budget, max_budget = _BUDGET_RANGE
        return {
            "includeThoughts": True,
            "thinkingBudget": min(max(get_token_budget(setting), min_budget), max_budget),
        }


def _encode_part(part: Part) -> Json:
    match part:
        case TextPart():
            return {"text": part.text, **(part.opaque or {})}
        case ReasoningPart():
            return {"text": part.text, "thought": True, **(part.opaque or {})}
        case ImagePart():
            return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
        case ToolCall():
            call = {"id": part.id, "name": part.name, "args": part.arguments}
            return {"functionCall": call, **(part.opaque or {})}
        case ToolResult():
            response = {
                "id": part.call_id,
                "name": part.name,
                "response": {"error" if part.is_error else "output": part.text},
                "parts": [_encode_part(image) for image in part.images] or None,
            }
            return {"functionResponse": omit_none_values(response)}
        case ServerBlock():
            return dict(part.opaque)


CODEC = GeminiCodec
