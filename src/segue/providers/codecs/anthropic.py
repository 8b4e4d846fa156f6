"""The codec for the Anthropic Messages API."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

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
from segue.core.text import truncate_to_line
from segue.providers.codecs.base import Codec, omit_none_values
from segue.providers.codecs.decoder import Decoder, create_tool_call
from segue.providers.json_schema import to_anthropic_schema
from segue.providers.model_profiles import get_token_budget
from segue.providers.request_view import HistoryConstraints, ProjectedMessage, RequestView

_MIN_THINKING_BUDGET = 1024


class AnthropicDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}
        self._fragments: dict[int, dict[str, list[str]]] = {}  # by block index and field name

    def on_event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._extend_block(event["index"], event["delta"])
            case "content_block_start":
                self._start_block(event["index"], event["content_block"])
            case "message_start":
                self.update_usage(event["message"].get("usage"))
            case "message_delta":
                self._read_stop_reason(event["delta"])
                self.update_usage(event.get("usage"))
            case "message_stop":
                self.has_ended = True

    def on_response(self, reply: Json) -> None:
        for index, block in enumerate(reply["content"]):
            self._start_block(index, block)
        self.update_usage(reply.get("usage"))
        self._read_stop_reason(reply)
        self.has_ended = True

    def _read_stop_reason(self, fields: Json) -> None:
        self.set_finish_reason(fields.get("stop_reason"))
        details = fields.get("stop_details") or {}
        if reason := ": ".join(filter(None, map(details.get, ("category", "explanation")))):
            self.notices.append(
                f"The provider's reason for stopping: {truncate_to_line(reason, 1000)}"
            )

    def _start_block(self, index: int, block: Json) -> None:
        self._blocks[index], self._fragments[index] = block, {}
        if block["type"] == "text":
            self.deltas.append(TextDelta(block.get("text") or ""))
        elif block["type"] == "thinking":
            self.deltas.append(ReasoningDelta(block.get("thinking") or ""))

    def _extend_block(self, index: int, delta: Json) -> None:
        block, fragments = self._blocks[index], self._fragments[index]
        match delta.get("type"):
            case "text_delta":
                fragments.setdefault("text", []).append(delta["text"])
                self.deltas.append(TextDelta(delta["text"]))
            case "thinking_delta":
                fragments.setdefault("thinking", []).append(delta["thinking"])
                self.deltas.append(ReasoningDelta(delta["thinking"]))
            case "input_json_delta":
                fragments.setdefault("input", []).append(delta["partial_json"])
            case "signature_delta":
                block["signature"] = delta["signature"]
            case "citations_delta":
                block["citations"] = block.get("citations") or []
                block["citations"].append(delta["citation"])
            case "compaction_delta":
                block.update(omit_none_values(delta), type=block["type"])

    def build_parts(self) -> Iterator[Part]:
        for index, block in self._blocks.items():
            for field, fragments in self._fragments[index].items():
                streamed_text = "".join(fragments)
                if field == "input":  # the initial value is a placeholder if deltas follow
                    block[field] = streamed_text or block.get(field)
                else:
                    block[field] = (block.get(field) or "") + streamed_text
            yield _decode_block(block)

    def get_usage(self) -> Usage:
        cache_read_tokens = self.get_token_count("cache_read_input_tokens")
        cache_write_tokens = self.get_token_count("cache_creation_input_tokens")
        return Usage(
            self.get_token_count("input_tokens") + cache_read_tokens + cache_write_tokens,
            self.get_token_count("output_tokens"),
            cache_read_tokens,
            cache_write_tokens,
            self.get_token_count("output_tokens_details", "thinking_tokens"),
        )


def _decode_block(block: Json) -> Part:
    match block["type"]:
        case "text":
            citations = block.get("citations")
            return TextPart(
                block.get("text") or "", opaque={"citations": citations} if citations else None
            )
        case "thinking":
            signature = block.get("signature")
            return ReasoningPart(
                block.get("thinking") or "", {"signature": signature} if signature else None
            )
        case "redacted_thinking":
            return ReasoningPart("", {"data": block["data"]})
        case "tool_use":
            return create_tool_call(block.get("id"), block.get("name"), block.get("input"))
    if "input" in block:
        block["input"] = create_tool_call("", "", block["input"]).arguments
    return ServerBlock(block)


class AnthropicCodec(Codec):
    decoder_class = AnthropicDecoder

    @property
    def history_constraints(self) -> HistoryConstraints:
        compensation = (
            "thinking is off while such a step is under way" if self._thinking_budget else ""
        )
        return HistoryConstraints(
            supports_cross_model_reasoning=True, unsigned_call_compensation=compensation
        )

    @property
    def path(self) -> str:
        return "/messages"

    def build_url(self, path: str) -> str:
        return f"{self.target.url.removesuffix('/v1')}/v1{path}"

    def build_headers(self) -> dict[str, str]:
        return {"anthropic-version": self.server.api_version or "2023-06-01"}

    def encode_message(self, message: ProjectedMessage) -> list[Json]:
        role = "assistant" if message.role == "assistant" else "user"
        return [
            {
                "role": role,
                "content": [_encode_block(part) for part in _move_error_images(message.parts)],
            }
        ]

    def build_body(self, view: RequestView) -> Json:
        thinking, effort = self._build_thinking_config(view.messages)
        output_schema = self.get_output_schema(view)
        schema = output_schema and to_anthropic_schema(output_schema)
        output_format = {"type": "json_schema", "schema": schema} if schema else None
        # Otherwise a large input is buffered, and the delay can exceed the idle timeout.
        is_eager = self.server.eager_tool_streaming and self.server.stream
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            | ({"eager_input_streaming": True} if is_eager else {})
            for tool in view.tools
        ]
        marker = self._cache_control if view.is_cacheable else None
        system = omit_none_values({"type": "text", "text": view.system, "cache_control": marker})
        encode_history = (
            self._encode_history_with_cache_markers if view.is_cacheable else self.encode_history
        )
        return {
            "model": self.target.model,
            "max_tokens": self._max_tokens,
            "stream": self.server.stream,
            "thinking": thinking,
            "output_config": omit_none_values({"effort": effort, "format": output_format}) or None,
            "tools": tools or None,
            "system": [system] if view.system else None,
            "messages": encode_history(view.messages),
        }

    def _encode_history_with_cache_markers(
        self, messages: Sequence[ProjectedMessage]
    ) -> list[object]:
        """Encode `messages` with cache markers at the end of this and the previous request."""
        items = self.encode_history(messages)
        reply_indexes = (
            message_index
            for message_index in range(len(messages) - 1, 0, -1)
            if messages[message_index].role == "assistant"
        )
        for index in {len(messages) - 1, next(reply_indexes, len(messages)) - 1}:
            if messages[index].role != "assistant":
                (items[index],) = self.encode_message(messages[index])
                items[index]["content"][-1]["cache_control"] = self._cache_control
        return items

    @property
    def _cache_control(self) -> Json:
        ttl = self.server.cache_ttl  # the default is omitted, for gateways that lack the field
        return {"type": "ephemeral"} | ({} if ttl == "5m" else {"ttl": ttl})

    @property
    def _max_tokens(self) -> int:
        assert self.target.max_tokens  # `resolve_target` always sets it for this protocol
        return self.target.max_tokens

    @property
    def _thinking_budget(self) -> int:
        """The `budget_tokens` value, or 0 if thinking is off or the model takes an effort."""
        setting = self.target.reasoning or "none"
        if setting == "none" or self.target.profile.reasoning_control not in ("budget", "unknown"):
            return 0
        max_budget = max(self._max_tokens * 3 // 4, _MIN_THINKING_BUDGET)
        budget = min(max(get_token_budget(setting), _MIN_THINKING_BUDGET), max_budget)
        return budget if budget < self._max_tokens else 0

    def _build_thinking_config(
        self, messages: Sequence[ProjectedMessage]
    ) -> tuple[Json | None, str | None]:
        setting, profile = self.target.reasoning, self.target.profile
        if profile.reasoning_control == "unknown" and setting == "none":
            return {"type": "disabled"}, None
        if profile.reasoning_control != "effort":
            is_enabled = self._thinking_budget and not _is_in_unsigned_loop(messages)
            return (
                {"type": "enabled", "budget_tokens": self._thinking_budget} if is_enabled else None
            ), None
        adaptive_config = {"type": "adaptive", "display": "summarized"}
        if setting is None:
            return (adaptive_config if profile.has_default_reasoning else None), None
        effort = profile.get_nearest_effort(setting)
        return (
            ({"type": profile.disabled_thinking_type}, None)
            if effort == "none"
            else (adaptive_config, effort)
        )


def _is_in_unsigned_loop(messages: Sequence[ProjectedMessage]) -> bool:
    """Return whether the tool loop that ends `messages` began with a reply without thinking.

    User text that follows results is merged with them, so only a reply without calls ends a loop.
    """
    replies = (message for message in reversed(messages) if message.role == "assistant")
    loop_replies = list(
        takewhile(lambda reply: any(isinstance(part, ToolCall) for part in reply.parts), replies)
    )
    return bool(loop_replies) and not isinstance(loop_replies[-1].parts[0], ReasoningPart)


def _move_error_images(parts: Sequence[Part]) -> list[Part]:
    """Move the images of error results to the end of `parts`; such a result accepts only text."""
    retained_parts: list[Part] = []
    moved_images: list[Part] = []
    for part in parts:
        if isinstance(part, ToolResult) and part.is_error and part.images:
            moved_images += [TextPart(f"[Image from {part.name}:]"), *part.images]
            texts = [
                content_part for content_part in part.content if isinstance(content_part, TextPart)
            ]
            retained_parts.append(replace(part, content=(*texts, TextPart("[Image follows.]"))))
        else:
            retained_parts.append(part)
    return retained_parts + moved_images


def _encode_block(part: Part) -> Json:
    match part:
        case TextPart():
            return {"type": "text", "text": part.text, **(part.opaque or {})}
        case ImagePart():
            source = {"type": "base64", "media_type": part.media_type, "data": part.data}
            return {"type": "image", "source": source}
        case ReasoningPart(text, opaque):
            if opaque and "data" in opaque:
                return {"type": "redacted_thinking", **opaque}
            return {"type": "thinking", "thinking": text, **(opaque or {})}
        case ToolCall():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
        case ToolResult():
            content = [_encode_block(content_part) for content_part in part.content]
            block = {"type": "tool_result", "tool_use_id": part.call_id, "content": content}
            return block | ({"is_error": True} if part.is_error else {})
        case ServerBlock():
            return part.opaque


CODEC = AnthropicCodec
