"""The codec for the Chat Completions API. `ServerConfig` selects the dialect."""

from collections.abc import Iterator, Sequence
from typing import Any

from segue.core.events import ReasoningDelta, TextDelta
from segue.core.messages import (
    ImagePart,
    Json,
    Part,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResult,
    Usage,
)
from segue.providers.codecs.base import Codec, encode_json, format_data_url, format_result_text
from segue.providers.codecs.call_fragments import CallAssembler
from segue.providers.codecs.decoder import Decoder
from segue.providers.codecs.think_tags import (
    ThinkTagSplitter,
    has_closing_tag_line,
    split_at_unmatched_closing_tag,
)
from segue.providers.error_classification import classify_stream_error
from segue.providers.json_schema import to_openai_format
from segue.providers.model_profiles import EFFORTS
from segue.providers.request_view import HistoryConstraints, ProjectedMessage, RequestView

_MAX_COST_USD = 2**20
_MISTRAL_MODELS = (
    "mistral", "mixtral", "ministral", "magistral", "codestral", "devstral", "pixtral",
)  # fmt: skip


class ChatDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._text_chunks: list[str] = []
        self._reasoning_chunks: list[str] = []
        self._details: list[list[Json]] = []  # OpenRouter's reasoning, as groups of fragments
        self._signature: str | None = None
        self._tag_splitter, self._call_assembler = ThinkTagSplitter(), CallAssembler()
        # Index of the text chunk with the last newline; None after the unmatched-tag check.
        self._line_start_index: int | None = 0
        self._should_strip_answer = False  # removes blank lines after an unmatched closing tag

    def on_event(self, event: Json) -> None:
        self.update_usage(event.get("usage") or (event.get("x_groq") or {}).get("usage"))
        if choices := event.get("choices"):
            self._read_choice(choices[0], choices[0].get("delta") or {})

    def on_response(self, reply: Json) -> None:
        self.update_usage(reply.get("usage"))
        choice = reply["choices"][0]
        calls = [
            call | {"index": index}
            for index, call in enumerate(choice["message"].get("tool_calls") or ())
        ]
        self._read_choice(choice, choice["message"] | {"tool_calls": calls})
        self.has_ended = True

    def on_done(self) -> None:
        self.has_ended = True

    def _read_choice(self, choice: Json, delta: Json) -> None:
        if choice.get("error"):
            raise classify_stream_error(choice)
        details = delta.get("reasoning_details") or ()
        for detail in details:
            self._add_detail(detail)
        # The same text can arrive in more than one of these fields.
        reasoning_text = delta.get("reasoning_content") or delta.get("reasoning")
        if reasoning_text or details:
            reasoning_text = reasoning_text or "".join(
                d.get("text") or d.get("summary") or "" for d in details
            )
            self._emit_deltas([ReasoningDelta(reasoning_text)])
        if isinstance(content := delta.get("content"), list):
            for chunk in content:
                self._add_chunk(chunk)
        elif content:
            if not self._tag_splitter.is_in_answer:
                self._emit_deltas(self._tag_splitter.feed(content))
            elif content := self._strip_answer(content) if self._should_strip_answer else content:
                self._text_chunks.append(content)
                self.deltas.append(TextDelta(content))
            if "\n" in content:
                self._check_unmatched_closing_tag()
        if refusal := delta.get("refusal"):
            self.is_refused = True
            self._emit_deltas([TextDelta(refusal)])
        for fragment in delta.get("tool_calls") or ():
            self._call_assembler.add_fragment(fragment)
        if reason := choice.get("finish_reason"):
            self.set_finish_reason(reason)
            self.has_ended = True

    def _check_unmatched_closing_tag(self, line_end: str = "") -> None:
        """Reclassify the text before an unmatched closing think tag as reasoning.

        `line_end` is appended before the search, to terminate the last line of the reply.
        """
        if self._line_start_index is None or not self._text_chunks:
            return
        recent_text = "".join(self._text_chunks[self._line_start_index :]) + line_end
        if self._line_start_index:
            recent_text = recent_text.partition("\n")[2]
        self._line_start_index = len(self._text_chunks) - 1
        if not has_closing_tag_line(recent_text):
            return
        self._line_start_index = None  # only the first tag is examined, so decoding is linear
        if not (sections := split_at_unmatched_closing_tag("".join(self._text_chunks) + line_end)):
            return
        reasoning, answer = sections
        if reasoning.strip() and "".join(self._reasoning_chunks).strip():
            return  # the reasoning came separately, so the tag belongs to the answer
        self._reasoning_chunks.append(reasoning)
        self._text_chunks = [self._strip_answer(answer)]
        self.replace_deltas(
            [ReasoningDelta("".join(self._reasoning_chunks)), TextDelta(self._text_chunks[0])]
        )

    def _strip_answer(self, content: str) -> str:
        content = content.lstrip("\r\n")
        self._should_strip_answer = not content
        return content

    def _add_chunk(self, chunk: Json) -> None:
        if chunk.get("type") == "thinking":
            self._emit_deltas(
                [ReasoningDelta(fragment.get("text") or "") for fragment in chunk["thinking"]]
            )
            self._signature = chunk.get("signature") or self._signature
        elif chunk.get("type") == "text":
            self._emit_deltas([TextDelta(chunk["text"])])

    def _add_detail(self, detail: Json) -> None:
        previous_detail = self._details[-1][-1] if self._details else {}
        if detail.get("type") in ("reasoning.text", "reasoning.summary") and all(
            detail.get(key) == previous_detail.get(key) for key in ("type", "index")
        ):
            self._details[-1].append(detail)
        else:
            self._details.append([detail])

    def _emit_deltas(self, deltas: list[TextDelta | ReasoningDelta]) -> None:
        for delta in deltas:
            (self._text_chunks if isinstance(delta, TextDelta) else self._reasoning_chunks).append(
                delta.text
            )
        self.deltas += deltas

    def build_parts(self) -> Iterator[Part]:
        self._emit_deltas(self._tag_splitter.close())
        self._check_unmatched_closing_tag(line_end="\n")
        state = {
            "details": [_merge_detail_fragments(fragments) for fragments in self._details],
            "signature": self._signature,
        }
        opaque: Json = {key: value for key, value in state.items() if value}
        if (reasoning := "".join(self._reasoning_chunks)) or opaque:
            yield ReasoningPart(reasoning, opaque)
        if text := "".join(self._text_chunks):
            yield TextPart(text)
        yield from self._call_assembler.build_calls()

    def get_usage(self) -> Usage:
        prompt_tokens = self.get_token_count("prompt_tokens")
        return Usage(
            prompt_tokens,
            # Some servers include reasoning tokens only in `total_tokens`.
            max(
                self.get_token_count("completion_tokens"),
                self.get_token_count("total_tokens") - prompt_tokens,
            ),
            self.get_token_count("prompt_tokens_details", "cached_tokens")
            or self.get_token_count("prompt_cache_hit_tokens"),
            self.get_token_count("prompt_tokens_details", "cache_write_tokens"),
            self.get_token_count("completion_tokens_details", "reasoning_tokens"),
        )

    def get_billed_cost(self) -> float | None:
        costs: list[Any] = [self.raw_usage.get("cost")]
        if self.raw_usage.get("is_byok"):  # with the user's own upstream key, `cost` is only a fee
            details = self.raw_usage.get("cost_details")
            costs.append(isinstance(details, dict) and details.get("upstream_inference_cost"))
        valid_costs = [
            cost for cost in costs if type(cost) in (int, float) and 0 <= cost < _MAX_COST_USD
        ]
        return float(sum(valid_costs)) if len(valid_costs) == len(costs) else None


def _merge_detail_fragments(fragments: list[Json]) -> Json:
    detail = fragments[0] | {
        key: value for fragment in fragments for key, value in fragment.items() if value
    }
    for field in ("text", "summary"):
        if field in detail:
            detail[field] = "".join(fragment.get(field) or "" for fragment in fragments)
    return detail


class ChatCodec(Codec):
    decoder_class = ChatDecoder

    @property
    def _is_mistral(self) -> bool:
        """Whether Mistral's message rules apply, which its chat template enforces on any server."""
        model = self.target.model.lower()
        return self.server.mistral_rules or any(name in model for name in _MISTRAL_MODELS)

    @property
    def history_constraints(self) -> HistoryConstraints:
        return HistoryConstraints(
            call_id_pattern=r"[A-Za-z0-9]{9}" if self._is_mistral else r"[A-Za-z0-9_-]{1,40}",
            allows_images_in_results=False,
            supports_reasoning_replay=bool(self.server.reasoning_field),
            requires_alternating_roles=True,
            requires_reply_after_results=self._is_mistral,
            unsigned_call_compensation="given empty reasoning"
            if self.server.reasoning_on_calls
            else "",
        )

    @property
    def path(self) -> str:
        return "/chat/completions"

    def encode_message(self, message: ProjectedMessage) -> list[Json]:
        if message.role == "assistant":
            return [self._encode_reply(message.parts)]
        if message.role == "user":
            return [{"role": "user", "content": _encode_user_content(message.parts)}]
        return [
            {"role": "tool", "tool_call_id": part.call_id, "content": format_result_text(part)}
            for part in message.parts
            if isinstance(part, ToolResult)
        ]

    def build_body(self, view: RequestView) -> Json:
        server = self.server
        schema = (output_schema := self.get_output_schema(view)) and to_openai_format(output_schema)
        tools = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                },
            }
            for tool in view.tools
        ]
        limit_field = "max_tokens" if server.azure and self._is_mistral else server.max_tokens_field
        return {
            "model": self.target.model,
            "stream": server.stream,
            "stream_options": {"include_usage": True}
            if server.stream and server.stream_usage
            else None,
            limit_field: self.target.max_tokens,
            **self._build_reasoning_fields(),
            "prompt_cache_key": (server.prompt_cache_key and view.cache_key) or None,
            "response_format": {"type": "json_schema", "json_schema": schema} if schema else None,
            "tools": tools or None,
            "messages": self._encode_messages(view),
        }

    def _encode_messages(self, view: RequestView) -> list[object]:
        system = [{"role": "system", "content": view.system}] if view.system else []
        if not (
            view.is_cacheable
            and self.server.cache_markers
            and "claude" in self.target.model.lower()
        ):
            return [*system, *self.encode_history(view.messages)]
        *leading_items, final_item = self.encode_message(view.messages[-1])
        return [
            *map(_add_cache_marker, system),
            *self.encode_history(view.messages[:-1]),
            *leading_items,
            _add_cache_marker(final_item),
        ]

    def _encode_reply(self, parts: Sequence[Part]) -> Json:
        text = "\n\n".join(part.text for part in parts if isinstance(part, TextPart))
        reply: Json = {"role": "assistant", "content": text}
        if calls := [_encode_call(part) for part in parts if isinstance(part, ToolCall)]:
            reply["tool_calls"] = calls
        field = self.server.reasoning_field
        reasoning = next((part for part in parts if isinstance(part, ReasoningPart)), None)
        if reasoning is None:
            return reply | ({field: ""} if self.server.reasoning_on_calls else {})
        state = reasoning.opaque or {}
        if field == "content":
            thinking_block = {
                "type": "thinking",
                "thinking": [_encode_text(reasoning.text)],
                **state,
            }
            return reply | {"content": [thinking_block, *([_encode_text(text)] if text else ())]}
        if field == "reasoning_details":
            return reply | (
                {field: state["details"]} if "details" in state else {"reasoning": reasoning.text}
            )
        return reply | {field: reasoning.text}

    def _build_reasoning_fields(self) -> Json:
        setting, profile = self.target.reasoning, self.target.profile
        if setting is None or profile.reasoning_control == "absent":
            return {}
        effort = profile.get_nearest_effort(setting)
        is_enabled = effort != "none"
        match self.server.reasoning_knob:
            case "openrouter":
                is_budget = isinstance(setting, int)
                return {"reasoning": {"max_tokens": setting} if is_budget else {"effort": effort}}
            case "deepseek":
                return {
                    "thinking": {"type": "enabled" if is_enabled else "disabled"},
                    "reasoning_effort": effort if is_enabled else None,
                }
            case "groq" if profile.reasoning_control != "effort":
                supports_efforts = profile.efforts != EFFORTS
                return {
                    "reasoning_effort": effort if supports_efforts or not is_enabled else "default",
                    "reasoning_format": "parsed",
                }
            case "template":
                return {"chat_template_kwargs": {"enable_thinking": setting != "none"}}
        return {"reasoning_effort": effort}


def _encode_text(text: str) -> Json:
    return {"type": "text", "text": text}


def _encode_user_content(parts: Sequence[Part]) -> str | list[Json]:
    if not any(isinstance(part, ImagePart) for part in parts):
        return "\n\n".join(part.text for part in parts if isinstance(part, TextPart))
    return [
        _encode_text(part.text)
        if isinstance(part, TextPart)
        else {"type": "image_url", "image_url": {"url": format_data_url(part)}}
        for part in parts
        if isinstance(part, TextPart | ImagePart)
    ]


def _encode_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": encode_json(call.arguments)}
    return {"id": call.id, "type": "function", "function": function, **(call.opaque or {})}


def _add_cache_marker(message: Json) -> Json:
    """Return `message` with a cache marker on its last text part; only text accepts a marker."""
    content = message["content"]
    parts = [_encode_text(content)] if isinstance(content, str) else content
    if texts := [part for part in parts if part["type"] == "text"]:
        texts[-1]["cache_control"] = {"type": "ephemeral"}
    return message | {"content": parts}


CODEC = ChatCodec
