"""The protocol-independent part of reply decoding."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from segue.core.arguments import MAX_ARGUMENT_DEPTH, parse_arguments
from segue.core.entries import MessageEntry
from segue.core.errors import ProviderError
from segue.core.events import Notice, ReasoningDelta, ReplyEnded, TextDelta
from segue.core.json_limits import MAX_DEPTH, exceeds_max_depth
from segue.core.messages import Json, Part, StopReason, ToolCall, Usage, clamp_token_count
from segue.core.text import replace_surrogates, truncate_to_line
from segue.providers.codecs.finish_reasons import classify_finish_reason
from segue.providers.error_classification import classify_stream_error
from segue.providers.identifiers import CallIdAllocator
from segue.providers.sse import SseParser

MAX_REPLY_BYTES = 256 * 2**20
MAX_EVENT_BYTES = 32 * 2**20  # parsed JSON can use twenty times its encoded size
MAX_CALLS = 1000
_KEEP_ALIVE_EVENT_TYPES = ("ping", "keepalive")

# `ReplyEnded(kept=False)` retracts the deltas so far; corrected ones follow it.
Delta = TextDelta | ReasoningDelta | ReplyEnded | Notice

# The exceptions that JSON of an unexpected structure causes; all indicate a malformed reply.
_MALFORMED_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RecursionError,
    OverflowError,
)
_decode_object = msgspec.json.Decoder(dict).decode


class Decoder:
    """Decodes the bytes of one reply, streamed or not. Raises only `ProviderError`."""

    def __init__(self) -> None:
        self.has_ended = False  # the protocol's terminal marker was received
        self.event_count = 0  # excludes keep-alives
        self.provider_stop: str | None = None
        self.is_refused = False  # overrides the finish reason
        self.is_incomplete = False  # overrides the finish reason
        self.raw_usage: Json = {}  # with the provider's field names
        self.deltas: list[TextDelta | ReasoningDelta] = []
        self.notices: list[str] = []  # emitted after the last delta
        self._has_emitted = self._must_retract = False
        self._sse_parser = SseParser()
        self._body_chunks: list[bytes] | None = None
        self._has_started = False
        self._total_bytes = self._bytes_since_event = 0
        self._has_surrogates = False

    def on_event(self, event: Json) -> None:
        raise NotImplementedError

    def on_response(self, reply: Json) -> None:
        raise NotImplementedError

    def on_done(self) -> None:
        """Handle the `[DONE]` line, which most protocols do not send."""

    def build_parts(self) -> Iterable[Part]:
        raise NotImplementedError

    def get_usage(self) -> Usage:
        raise NotImplementedError

    def get_billed_cost(self) -> float | None:
        return None

    def feed(self, chunk: bytes) -> list[Delta]:
        self._total_bytes += len(chunk)
        self._bytes_since_event += len(chunk)
        if self._total_bytes > MAX_REPLY_BYTES:
            message = f"the reply exceeds the limit of 256 MiB ({self._total_bytes:,} bytes read)"
            raise ProviderError("rejected", message)
        if self._bytes_since_event > MAX_EVENT_BYTES:
            size_text = f"{self._bytes_since_event:,} bytes read"
            message = f"an event in the reply exceeds the limit of 32 MiB ({size_text})"
            raise ProviderError("rejected", message)
        if not self._has_started and (chunk := chunk.lstrip(b"\xef\xbb\xbf \t\r\n")):
            if chunk.startswith(b"<"):
                raise ProviderError(
                    "rejected", "the response is an HTML page; check the server's URL"
                )
            self._has_started = True
            self._body_chunks = [] if chunk.startswith((b"{", b"[")) else None
        if self._body_chunks is not None:
            self._body_chunks.append(chunk)
            return []
        if events := self._sse_parser.feed(chunk):
            self._bytes_since_event = 0
        return self._process_payloads(events, self.on_event)

    def close(self) -> tuple[list[Delta], MessageEntry]:
        """Return the remaining deltas and the reply. Call at the end of the response body."""
        if self._body_chunks is not None:
            body = b"".join(self._body_chunks).strip()
            body = body[1:-1] if body.startswith(b"[") else body
            deltas = self._process_payloads([body], self.on_response)
        else:
            deltas = self._process_payloads(self._sse_parser.close(), self.on_event)
        if not self.has_ended:
            raise ProviderError("transient", "the reply was truncated before its end marker")
        try:
            reply = self._build_reply()
            # Validate that the reply can be decoded again after it is stored.
            if exceeds_max_depth(reply_data := msgspec.to_builtins(reply)):
                raise RecursionError
            if self._has_surrogates:
                import json

                reply_data = msgspec.json.decode(
                    replace_surrogates(json.dumps(reply_data, ensure_ascii=False))
                )
            notices = [Notice(replace_surrogates(text)) for text in self.notices]
            deltas += [*self._take_deltas(), *notices]
            return deltas, msgspec.convert(reply_data, MessageEntry)
        except _MALFORMED_ERRORS as error:
            raise _create_malformed_error(error) from None

    def set_finish_reason(self, reason: str | None) -> None:
        """Set `provider_stop` to `reason`, unless an abnormal finish reason is already recorded.

        Some gateways always append "stop".
        """
        if reason and classify_finish_reason(self.provider_stop) in ("normal", "unknown"):
            self.provider_stop = reason

    def replace_deltas(self, deltas: list[TextDelta | ReasoningDelta]) -> None:
        """Replace the reply's deltas with `deltas`, retracting any that were already emitted."""
        self.deltas, self._must_retract = deltas, self._has_emitted

    def update_usage(self, usage: Json | None) -> None:
        """Merge the cumulative counts in `usage` into `raw_usage`, skipping None values."""
        if usage:
            self.raw_usage.update({name: n for name, n in usage.items() if n is not None})

    def get_token_count(self, *path: str) -> int:
        value: Any = self.raw_usage
        for name in path:
            value = (value or {}).get(name)
        return clamp_token_count(value)

    def _process_payloads(
        self, payloads: Iterable[bytes], handler: Callable[[Json], None]
    ) -> list[Delta]:
        try:
            for payload in payloads:
                if payload == b"[DONE]":
                    self.on_done()
                elif payload.startswith(b"{"):  # anything else is a keep-alive
                    event = self._parse_event(payload)
                    if (event_type := event.get("type")) == "error" or event.get("error"):
                        raise classify_stream_error(event)
                    self.event_count += event_type not in _KEEP_ALIVE_EVENT_TYPES
                    handler(event)
            return self._take_deltas()
        except _MALFORMED_ERRORS as error:
            raise _create_malformed_error(error) from None

    def _parse_event(self, payload: bytes) -> Json:
        try:
            return _decode_object(payload)
        except msgspec.DecodeError:  # some gateways split an emoji's two escapes between events
            import json

            self._has_surrogates = True
            return dict(json.loads(payload))

    def _take_deltas(self) -> list[Delta]:
        """Return and clear the buffered deltas, merging adjacent ones to reduce redraws."""
        merged_deltas: list[Delta] = []
        if self._must_retract:
            self._must_retract = False
            merged_deltas.append(ReplyEnded(kept=False))
        for delta_class, group in groupby(self.deltas, type):
            if text := replace_surrogates("".join([delta.text for delta in group])):
                merged_deltas.append(delta_class(text))
                self._has_emitted = True
        self.deltas.clear()
        return merged_deltas

    def _build_reply(self) -> MessageEntry:
        id_allocator = CallIdAllocator(r"(?s).+")  # a missing or repeated id is replaced
        parts = tuple(
            replace(part, id=id_allocator.allocate_id(part.id))
            if isinstance(part, ToolCall)
            else part
            for part in self.build_parts()
        )
        if (call_count := sum(isinstance(part, ToolCall) for part in parts)) > MAX_CALLS:
            raise ProviderError(
                "rejected",
                f"the reply exceeds the limit of {MAX_CALLS:,} tool calls (it has {call_count:,})",
            )
        return MessageEntry(
            "assistant",
            parts,
            stop=self._resolve_stop(has_calls=call_count > 0),
            provider_stop=self.provider_stop,
            usage=self.get_usage() if int in map(type, self.raw_usage.values()) else None,
            cost_usd=self.get_billed_cost(),
        )

    def _resolve_stop(self, *, has_calls: bool) -> StopReason:
        """Map `provider_stop` to a `StopReason`, where a normal finish depends on `has_calls`.

        Raises `ProviderError` on a failure, an overflow, or an unknown reason with `has_calls`.
        """
        finish_kind = "filter" if self.is_refused else classify_finish_reason(self.provider_stop)
        reason = f"finish reason '{truncate_to_line(replace_surrogates(self.provider_stop or ''))}'"
        match finish_kind:
            case "filter":
                return "refusal"
            case "pause":
                return "pause"
            case "overflow":
                message = f"the reply reached the end of the context window, with {reason}"
                raise ProviderError("overflow", message)
            case "failure":
                raise ProviderError("transient", f"the reply failed with {reason}")
            case "token_limit":
                self.notices.append("The reply reached the token limit; increase --max-tokens.")
                return "length"
            case _ if finish_kind == "other_limit" or self.is_incomplete:
                self.notices.append(f"The provider ended the reply early, with {reason}.")
                return "length"
            case "unknown" if has_calls:
                message = f"the reply ended with the unknown {reason}, so its calls were not run"
                raise ProviderError("transient", message)
            case "unknown":
                self.notices.append(f"The reply may be incomplete: {reason} is unknown.")
        return "tool_calls" if has_calls else "end"


def create_tool_call(
    call_id: str | None, name: str | None, arguments: Any, opaque: Json | None = None
) -> ToolCall:
    """Create a `ToolCall` from `arguments`, which is JSON text or a parsed value.

    None or blank text means no arguments. Invalid arguments are stored in `malformed`.
    """
    text = arguments if isinstance(arguments, str) else None
    if text is None:
        if isinstance(arguments, dict) and not exceeds_max_depth(arguments, MAX_ARGUMENT_DEPTH):
            return ToolCall(call_id or "", name or "", arguments, opaque=opaque)
        text = msgspec.json.encode(arguments).decode()
    try:
        return ToolCall(call_id or "", name or "", parse_arguments(text), opaque=opaque)
    except ValueError:
        return ToolCall(call_id or "", name or "", {}, malformed=text, opaque=opaque)


def _create_malformed_error(error: Exception) -> ProviderError:
    depth_message = f"its JSON is nested too deeply (the limit is {MAX_DEPTH} levels)"
    message = depth_message if isinstance(error, RecursionError) else str(error)
    return ProviderError("transient", f"the reply is malformed: {message:.200}")
