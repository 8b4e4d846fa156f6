"""The backend for a model API, which contains segue's only tool loop."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from segue.backends.base import TurnContext
from segue.backends.retries import RetrySchedule
from segue.config.settings import Settings
from segue.core.entries import ChargeEntry, ContextEntry, Entry, MessageEntry, StaleReasoningEntry
from segue.core.errors import ProviderError
from segue.core.events import Notice, ReplyEnded, TextDelta
from segue.core.handoff import Handoff
from segue.core.messages import ReasoningPart, StopReason, TextPart, Usage, create_error_result
from segue.core.traces import RateLimitWindow, RequestTrace
from segue.providers import model_catalog, model_list
from segue.providers.adjustments import AdjustmentCache
from segue.providers.client import ProviderClient
from segue.providers.codecs.decoder import Delta
from segue.providers.projection import Projection
from segue.providers.request_view import RequestView
from segue.providers.targets import Target
from segue.providers.tokens import estimate_tokens

_MAX_PAUSES = 20
_MIN_REPLY_TOKENS = 64
_EMPTY_REPLY_MESSAGE = "Your last reply was empty. Call a tool, or answer the user in text."
_DISCARDED_REPLY_MESSAGE = (
    "The server discarded your last reply, probably for a call to a tool that is not declared. "
    "Call a declared tool, or answer the user in text."
)
_MAX_EMPTY_REPLY_TOKENS = 8  # end-of-turn markers and whitespace
_REASONING_ONLY_MESSAGE = (
    "Your last reply had only reasoning, which the user does not see and in which no tool call "
    "runs. End your reasoning, then call a tool or answer the user in text."
)


class ModelApiBackend:
    def __init__(self, target: Target, settings: Settings) -> None:
        defaults = settings.defaults
        self.target, self._max_retries = target, defaults.retries
        self._client = ProviderClient(target, settings.credentials, defaults.idle_timeout_seconds)
        self._metadata = model_catalog.get_cached_metadata(target)
        listed_model = next(
            (m for m in model_list.read_cached_models(target) if m.id == target.model), None
        )
        self._discovered_window = listed_model.context_window if listed_model else None
        if listed_model and listed_model.reasoning_efforts:
            profile = replace(
                target.profile, reasoning_control="effort", efforts=listed_model.reasoning_efforts
            )
            target = replace(target, profile=profile)
        self._adjustments = AdjustmentCache(target)
        self._projection: Projection | None = None
        # The projected log, and its length when it was last projected.
        self._projection_source: tuple[list[Entry], int] = ([], 0)

    async def run(self, turn: TurnContext) -> StopReason:
        await self._fetch_ollama_window()
        pause_count = 0
        while True:
            await turn.prepare_request()
            reply = await self._request_with_retries(turn)
            turn.commit_entry(reply)
            turn.emit_event(ReplyEnded(kept=True))
            if reply.stop == "tool_calls":
                await turn.execute_calls(reply.calls)
            elif reply.stop != "pause" or (pause_count := pause_count + 1) > _MAX_PAUSES:
                # Truncated arguments can still be valid JSON, so none of these calls may run.
                for call in reply.calls:
                    result = create_error_result(call, "Not run: the reply was truncated.")
                    turn.commit_entry(MessageEntry("tool", (result,)))
                return reply.stop or "end"

    @property
    def usage_windows(self) -> Sequence[RateLimitWindow]:
        return self._client.rate_limit_windows

    @property
    def context_window(self) -> int | None:
        configured_window = (
            self._metadata.context_window if self._metadata else self.target.context_window
        )
        return min(filter(None, (configured_window, self._discovered_window)), default=None)

    async def fetch_context_window(self) -> int | None:
        await self._load_metadata()
        await self._fetch_ollama_window()
        return self.context_window

    def count_tokens(self, entries: list[Entry]) -> int:
        return self._update_projection(entries).token_count

    async def preview_handoff(self, entries: Sequence[Entry], source: Target | None) -> Handoff:
        from segue.providers.handoff import build_handoff_report

        await self._load_metadata()
        return build_handoff_report(entries, self.target, source, self.context_window)

    async def has_price(self) -> bool:
        return (await self._load_metadata()).price is not None

    async def list_models(self) -> list[model_list.ListedModel]:
        return await model_list.fetch_models(self._client)

    async def close(self) -> None:
        await self._client.close()

    async def _request_with_retries(self, turn: TurnContext) -> MessageEntry:
        """Request a reply for `turn`, retrying until the reply is complete and not empty."""
        recovered_kinds: set[str] = set()
        schedule = RetrySchedule(self._max_retries)
        while True:
            try:
                reply = await self._send_request(turn)
            except ProviderError as error:
                if self._adjust_request(error, turn):
                    continue
                if error.kind not in recovered_kinds and self._recover_from_error(error, turn):
                    recovered_kinds.add(error.kind)
                    continue
                if not (retry := schedule.schedule_retry(error, has_fallback=turn.has_fallback())):
                    raise
                text = f"{self.target}: {error}. {retry.description}"
                turn.emit_event(Notice(text, retry_seconds=round(retry.delay_seconds, 3)))
                await asyncio.sleep(retry.delay_seconds)
                continue
            self._adjustments.confirm_pending_adjustments()
            max_tokens = self._client.target.max_tokens
            if reply.stop == "length" and max_tokens != self.target.max_tokens:
                turn.emit_event(
                    Notice(f"The limits of {self.target} allowed only {max_tokens:,} reply tokens.")
                )
                self._adjustments.discard_caps()
            if reply.stop != "end" or reply.text.strip():
                return reply
            turn.commit_entry(ChargeEntry("empty reply", reply.usage or Usage(), reply.cost_usd))
            turn.emit_event(ReplyEnded(kept=False))
            if "empty" in recovered_kinds:
                raise ProviderError(
                    "transient", "two consecutive replies were empty", is_retryable=False
                )
            recovered_kinds.add("empty")
            turn.commit_entry(ContextEntry("empty reply", _explain_empty_reply(reply)))

    def _adjust_request(self, error: ProviderError, turn: TurnContext) -> bool:
        """Adjust the parameter or limit that `error` names. Return whether anything changed."""
        from segue.providers.rejections import add_adjustment_for_error

        projection = self._update_projection(turn.entries)
        body = self._client.codec.build_adjusted_body(self._build_view(projection, turn))
        if description := add_adjustment_for_error(
            self._adjustments, error, body, projection.token_count
        ):
            turn.emit_event(Notice(f"{self.target}: {error}. {description}."))
        return bool(description)

    def _recover_from_error(self, error: ProviderError, turn: TurnContext) -> bool:
        """Change the request to avoid `error` if possible. Return whether to retry the request."""
        if error.kind == "stale_reasoning":
            turn.commit_entry(StaleReasoningEntry(self.target.origin.server))
            turn.emit_event(
                Notice(f"{self.target} rejected its earlier reasoning, which is now omitted.")
            )
            return True
        if error.kind == "no_images" and self.target.supports_images:
            self.target, self._projection = replace(self.target, supports_images=False), None
            turn.emit_event(
                Notice(f"{self.target} accepts only text; images are replaced by notes.")
            )
            return True
        if error.kind == "overflow" and error.status != 413:  # 413 limits bytes, not tokens
            # The context window is no larger than the rejected request, regardless of the metadata.
            rejected_tokens = self.count_tokens(turn.entries)
            self._discovered_window = min(error.context_window or rejected_tokens, rejected_tokens)
        return False

    async def _send_request(self, turn: TurnContext) -> MessageEntry:
        view = self._prepare_request(turn)
        start_time, first_delta_time = time.monotonic(), None
        text_chunks: list[str] = []

        def on_delta(delta: Delta) -> None:
            nonlocal first_delta_time
            first_delta_time = first_delta_time or time.monotonic()
            if isinstance(delta, TextDelta):
                text_chunks.append(delta.text)
            elif isinstance(delta, ReplyEnded):  # the decoder has retracted the text
                text_chunks.clear()
            turn.emit_event(delta)

        def create_trace() -> RequestTrace:
            return RequestTrace(
                time=time.time(),
                server=self.target.origin.server,
                model=self.target.model,
                latency_ms=round((time.monotonic() - start_time) * 1000, 1),
                first_token_ms=first_delta_time
                and round((first_delta_time - start_time) * 1000, 1),
            )

        try:
            reply = await self._client.request_reply(view, on_delta)
            reply_trace = create_trace()
            reply = await self._finalize_reply(reply, view, self.count_tokens(turn.entries))
        except ProviderError as error:
            turn.emit_event(ReplyEnded(kept=False))
            turn.record_trace(replace(create_trace(), error=error.kind))
            raise
        except asyncio.CancelledError:
            if text_chunks:  # the user has seen this text and may refer to it
                parts = (TextPart("".join(text_chunks)),)
                turn.commit_entry(MessageEntry("assistant", parts, self.target.origin, "cancelled"))
            turn.emit_event(ReplyEnded(kept=bool(text_chunks)))
            turn.record_trace(replace(create_trace(), error="cancelled"))
            raise
        usage_fields = {
            "usage": reply.usage,
            "cost_usd": reply.cost_usd,
            "tool_calls": len(reply.calls),
        }
        turn.record_trace(replace(reply_trace, **usage_fields))
        return reply

    async def _finalize_reply(
        self, reply: MessageEntry, view: RequestView, sent_tokens: int
    ) -> MessageEntry:
        if self.target.server.text_tool_calls:
            from segue.providers.text_tool_calls import extract_text_tool_calls

            reply = extract_text_tool_calls(reply, view.tools, view.messages)
        usage = reply.usage
        if usage and usage.input_tokens:
            self._check_context_window(usage.input_tokens)
        else:  # the server reported no usage, so estimate it to enforce --max-cost
            usage = Usage(sent_tokens, estimate_tokens(msgspec.json.encode(reply.parts)))
        if reply.cost_usd is None and (price := (await self._load_metadata()).price):
            reply = replace(reply, cost_usd=price.compute_cost(usage))
        return reply

    def _prepare_request(self, turn: TurnContext) -> RequestView:
        projection = self._update_projection(turn.entries)
        self._check_context_window(projection.token_count + _MIN_REPLY_TOKENS)
        self._client.set_target(self._adjustments.get_adjusted_target(projection.token_count))
        return self._build_view(projection, turn)

    def _build_view(self, projection: Projection, turn: TurnContext) -> RequestView:
        return replace(
            projection.build_view(),
            cache_key=turn.session_key,
            schema=turn.schema,
            is_cacheable=turn.is_cacheable,
        )

    def _update_projection(self, entries: list[Entry]) -> Projection:
        projected_entries, projected_count = self._projection_source
        projection = self._projection
        if not (
            projection
            and projected_entries is entries
            and all(map(projection.try_append_entry, entries[projected_count:]))
        ):
            projection = Projection(entries, self.target, self._client.codec.history_constraints)
        self._projection, self._projection_source = projection, (entries, len(entries))
        return projection

    def _check_context_window(self, token_count: int) -> None:
        """Raise an overflow error if `token_count` exceeds the window; Ollama would truncate."""
        if (
            self.target.server.ollama_api
            and (window := self.context_window)
            and token_count >= window - 1
        ):
            cause = f"about {token_count:,} tokens exceed the loaded window of {window:,}"
            hint = "start Ollama with a larger OLLAMA_CONTEXT_LENGTH"
            raise ProviderError("overflow", f"{cause} ({hint})", context_window=window)

    async def _fetch_ollama_window(self) -> None:
        if self.target.server.ollama_api and self.target.is_local:
            # If this fails, the model request reports the cause.
            with contextlib.suppress(ProviderError):
                self._discovered_window = await model_list.fetch_ollama_context_window(self._client)

    async def _load_metadata(self) -> model_catalog.ModelMetadata:
        if self._metadata is None:
            self._metadata = await model_catalog.load_metadata(self.target)
        return self._metadata


def _explain_empty_reply(reply: MessageEntry) -> str:
    usage = reply.usage or Usage()
    if usage.reasoning_tokens or any(isinstance(part, ReasoningPart) for part in reply.parts):
        return _REASONING_ONLY_MESSAGE
    # Ollama counts the tokens of a call that its parser drops.
    return (
        _DISCARDED_REPLY_MESSAGE
        if usage.output_tokens > _MAX_EMPTY_REPLY_TOKENS
        else _EMPTY_REPLY_MESSAGE
    )
