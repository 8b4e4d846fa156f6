"""The codec for the OpenAI Responses API."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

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
from segue.core.text import format_count, truncate_to_line
from segue.providers.codecs.base import (
    Codec,
    encode_json,
    format_data_url,
    format_result_text,
    omit_none_values,
)
from segue.providers.codecs.decoder import Decoder, create_tool_call
from segue.providers.error_classification import classify_stream_error
from segue.providers.json_schema import to_openai_format
from segue.providers.request_view import HistoryConstraints, ProjectedMessage, RequestView


class ResponsesDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._finished_items: dict[int, Json] = {}  # finished items, by output index
        self._index_by_id: dict[str, int] = {}
        self._added_items: dict[int | None, Json] = {}
        # Deltas by output index, for servers that never send the finished item.
        self._text_fragments: dict[int | None, list[str]] = defaultdict(list)
        self._reasoning_fragments: dict[int | None, list[str]] = defaultdict(list)
        self._argument_fragments: dict[int | None, list[str]] = defaultdict(list)

    def on_event(self, event: Json) -> None:
        index = event.get("output_index")
        match event.get("type"):
            case "response.output_text.delta":
                self.deltas.append(TextDelta(text := event["delta"]))
                self._text_fragments[index].append(text)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.deltas.append(ReasoningDelta(text := event["delta"]))
                self._reasoning_fragments[index].append(text)
            case "response.function_call_arguments.delta":
                self._argument_fragments[index].append(event.get("delta") or "")
            case "response.function_call_arguments.done" if event.get("arguments"):
                self._argument_fragments[index] = [event["arguments"]]
            case "response.refusal.delta":
                self.on_event(event | {"type": "response.output_text.delta"})
                self.is_refused |= bool(event["delta"])
            case "response.output_item.added":
                self._added_items[index] = event.get("item") or {}
            case "response.output_item.done":
                if index is None:
                    index = self._index_by_id.get(
                        _get_item_id(event["item"]), len(self._finished_items)
                    )
                self._store_item(index, event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self.is_incomplete = event["type"] == "response.incomplete"
                self.on_response(event["response"])

    def on_response(self, reply: Json) -> None:
        if reply.get("error") or reply.get("status") in ("failed", "cancelled"):
            raise classify_stream_error(
                reply.get("error") or {"message": f"the response has status {reply['status']!r}"}
            )
        self._merge_output(reply.get("output") or ())
        self.update_usage(reply.get("usage"))
        self._report_removed_reasoning(reply.get("input_transformations") or ())
        reason = (reply.get("incomplete_details") or {}).get("reason")
        self.is_incomplete |= bool(reason) or reply.get("status") == "incomplete"
        self.provider_stop, self.has_ended = reason or reply.get("status"), True

    def _merge_output(self, output: Sequence[Json]) -> None:
        """Merge the items and fields of the final `output` that the "done" events lacked.

        If both have `encrypted_content`, only the value from the "done" event is valid for replay.
        """
        has_new_items = len(output) > len(self._finished_items)
        done_indexes = dict(self._index_by_id)
        for output_index, item in enumerate(output):
            index = done_indexes.get(_get_item_id(item), output_index)
            if (finished_item := self._finished_items.get(index)) is None:
                if has_new_items:
                    self._store_item(index, item)
            elif finished_item["type"] == item.get("type") == "reasoning":
                encrypted_content = finished_item.get("encrypted_content") or item.get(
                    "encrypted_content"
                )
                finished_item["encrypted_content"] = encrypted_content

    def _report_removed_reasoning(self, transformations: Sequence[Json]) -> None:
        # Removal at a turn boundary is expected.
        reasons = [str(t.get("reason")) for t in transformations if t.get("action") == "removed"]
        if reasons := [reason for reason in reasons if reason != "turn_boundary"]:
            count_text = format_count(len(reasons), "earlier reasoning item")
            reason_text = truncate_to_line(", ".join(sorted(set(reasons))))
            self.notices.append(
                f"The provider withheld {count_text} from the model ({reason_text})."
            )

    def _store_item(self, index: int, item: Json) -> None:
        self._finished_items[index] = item
        if item_id := _get_item_id(item):
            self._index_by_id[item_id] = index
        self.is_refused |= item["type"] == "message" and any(
            content.get("type") == "refusal" for content in item.get("content") or ()
        )
        if not any(
            key in self._text_fragments or key in self._reasoning_fragments for key in (index, None)
        ):
            part = _decode_item(item)
            if isinstance(part, TextPart | ReasoningPart):
                self.deltas.append(
                    (TextDelta if isinstance(part, TextPart) else ReasoningDelta)(part.text)
                )

    def build_parts(self) -> Iterator[Part]:
        indexed_parts = [
            (index, _decode_item(item)) for index, item in self._finished_items.items()
        ]
        for part_class, fragments_by_index in (
            (ReasoningPart, self._reasoning_fragments),
            (TextPart, self._text_fragments),
        ):
            indexed_parts += self._recover_streamed_text(
                part_class, fragments_by_index, indexed_parts
            )
        for index, item in self._added_items.items():
            is_finished = index in self._finished_items or _get_item_id(item) in self._index_by_id
            if item.get("type") == "function_call" and not is_finished:
                arguments = "".join(self._argument_fragments[index]) or item.get("arguments")
                indexed_parts.append((index or 0, _decode_item(item | {"arguments": arguments})))
        return (part for _, part in sorted(indexed_parts, key=lambda pair: pair[0]))

    def _recover_streamed_text(
        self,
        part_class: type[TextPart | ReasoningPart],
        fragments_by_index: dict[int | None, list[str]],
        finished_parts: list[tuple[int, Part]],
    ) -> list[tuple[int, Part]]:
        """Build `part_class` parts from the `fragments_by_index` that `finished_parts` lacks."""
        texts = {i: p.text for i, p in finished_parts if isinstance(p, part_class) and p.text}
        if len(texts) >= len(
            fragments_by_index
        ):  # also where the indexes of deltas and items disagree
            return []
        missing_texts = {
            i: "".join(fragments) for i, fragments in fragments_by_index.items() if i not in texts
        }
        return [(index or 0, part_class(text)) for index, text in missing_texts.items() if text]

    def get_usage(self) -> Usage:
        return Usage(
            self.get_token_count("input_tokens"),
            self.get_token_count("output_tokens"),
            self.get_token_count("input_tokens_details", "cached_tokens"),
            self.get_token_count("input_tokens_details", "cache_write_tokens"),
            self.get_token_count("output_tokens_details", "reasoning_tokens"),
        )


def _get_item_id(item: Json) -> str:
    return str(item.get("id") or item.get("call_id") or "")


def _decode_item(item: Json) -> Part:
    id_field = {"id": item["id"]} if item.get("id") else None
    match item["type"]:
        case "message":
            texts = (c.get("text") or c.get("refusal") or "" for c in item.get("content") or ())
            return TextPart("".join(texts), item.get("phase"), id_field)
        case "function_call":
            return create_tool_call(
                item.get("call_id"), item.get("name"), item.get("arguments"), id_field
            )
        case "reasoning":
            summary, content = item.get("summary") or [], item.get("content") or None
            text = "".join(fragment.get("text") or "" for fragment in (*summary, *(content or ())))
            encrypted_content = item.get("encrypted_content") or None
            state = {"summary": summary, "content": content, "encrypted_content": encrypted_content}
            # An id without content refers to server-side state, which `store: false` disables.
            return ReasoningPart(
                text,
                omit_none_values(state) | (id_field or {})
                if content or encrypted_content
                else None,
            )
    return ServerBlock(item)


class ResponsesCodec(Codec):
    decoder_class = ResponsesDecoder

    @property
    def history_constraints(self) -> HistoryConstraints:
        return HistoryConstraints()

    @property
    def path(self) -> str:
        return "/responses"

    def encode_message(self, message: ProjectedMessage) -> list[Json]:
        if message.role == "user":
            return [
                {"role": "user", "content": [_encode_input_part(part) for part in message.parts]}
            ]
        if message.role == "tool":
            return [
                _encode_tool_result(part) for part in message.parts if isinstance(part, ToolResult)
            ]
        return _encode_reply_items(message.parts)

    def build_body(self, view: RequestView) -> Json:
        setting, profile = self.target.reasoning, self.target.profile
        effort = (
            profile.get_nearest_effort(setting)
            if setting and profile.reasoning_control != "absent"
            else None
        )
        is_reasoning_enabled = effort != "none" if effort else profile.has_default_reasoning
        reasoning = omit_none_values(
            {"effort": effort, "summary": "auto" if is_reasoning_enabled else None}
        )
        schema = (output_schema := self.get_output_schema(view)) and to_openai_format(output_schema)
        tools = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
                "strict": False,
            }
            for tool in view.tools
        ]
        return {
            "model": self.target.model,
            "stream": self.server.stream,
            "store": False,
            "max_output_tokens": self.target.max_tokens,
            "reasoning": reasoning or None,
            "include": ["reasoning.encrypted_content"]
            if is_reasoning_enabled or profile.reasoning_control == "effort"
            else None,
            "prompt_cache_key": (self.server.prompt_cache_key and view.cache_key) or None,
            "text": {"format": {"type": "json_schema", **schema}} if schema else None,
            "tools": tools or None,
            "instructions": view.system or None,
            "input": self.encode_history(view.messages),
        }


def _encode_reply_items(parts: Sequence[Part]) -> list[Json]:
    """Encode the reply `parts` as input items.

    Ids are sent only with reasoning, and only if every item has one: the API rejects a mix.
    """
    parts = list(parts)
    while isinstance(parts[-1], ReasoningPart):  # the API rejects trailing reasoning
        parts.pop()
    has_reasoning = any(isinstance(part, ReasoningPart) for part in parts)
    should_send_ids = has_reasoning and all(
        part.opaque for part in parts if isinstance(part, TextPart | ToolCall)
    )
    if not has_reasoning:  # some servers treat text between two calls as a missing result
        parts.sort(key=lambda part: isinstance(part, ToolCall))
    items: list[Json] = []
    for part in parts:
        match part:
            case TextPart(text, phase, opaque) if should_send_ids and opaque:
                content = [{"type": "output_text", "text": text, "annotations": []}]
                message = {"type": "message", "role": "assistant", "status": "completed", **opaque}
                items.append(omit_none_values(message | {"content": content, "phase": phase}))
            case TextPart(text, phase):
                items.append(
                    omit_none_values({"role": "assistant", "content": text, "phase": phase})
                )
            case ToolCall():
                call = {
                    "call_id": part.id,
                    "name": part.name,
                    "arguments": encode_json(part.arguments),
                }
                # Without a status, a server may drop the reasoning that follows the call.
                call |= {"status": "completed", **((should_send_ids and part.opaque) or {})}
                items.append({"type": "function_call", **call})
            case ReasoningPart():
                state = {
                    k: v for k, v in (part.opaque or {}).items() if should_send_ids or k != "id"
                }
                items.append({"type": "reasoning", **state})
            case ServerBlock():
                items.append(part.opaque)
    return items


def _encode_input_part(part: Part) -> Json:
    if isinstance(part, ImagePart):
        return {"type": "input_image", "image_url": format_data_url(part), "detail": "auto"}
    assert isinstance(part, TextPart)
    return {"type": "input_text", "text": part.text}


def _encode_tool_result(result: ToolResult) -> Json:
    text = format_result_text(result)
    parts = [
        _encode_input_part(part) for part in (*([TextPart(text)] if text else ()), *result.images)
    ]
    output = parts if result.images else text
    return {"type": "function_call_output", "call_id": result.call_id, "output": output}


CODEC = ResponsesCodec
