"""Converts an installed agent's messages to events, log entries, gate checks and checkpoints."""

import contextlib
import time
from collections.abc import Collection, Sequence

from msgspec import convert
from msgspec.structs import replace

from segue.backends.base import TurnContext
from segue.backends.installed.actions import ExternalToolAction
from segue.config.settings import Settings
from segue.core.actions import SandboxGrant, ToolAction
from segue.core.entries import ChargeEntry, ContextEntry, Entry, MessageEntry
from segue.core.errors import PermissionDeniedError
from segue.core.events import (
    Notice,
    ReasoningDelta,
    ReplyEnded,
    TextDelta,
    ToolFinished,
    ToolStarted,
)
from segue.core.messages import (
    ImagePart,
    Json,
    ModelOrigin,
    Part,
    ReasoningPart,
    StopReason,
    TextPart,
    ToolCall,
    ToolResult,
    Usage,
)
from segue.core.traces import RequestTrace
from segue.providers.projection import OUTCOME_UNKNOWN

_STILL_RUNNING_MESSAGE = "Still running when the next step began. Its result follows if it came."
_STOPPED_AT_TURN_END_MESSAGE = (
    "Stopped by segue, as it still ran when the turn ended. Check its effects."
)


def mask_secrets(text: str, settings: Settings) -> str:
    return settings.create_secret_masker().redact_text(convert(text, str))


class EventAdapter:
    """Adapts the messages of one prompt.

    In the log, all results of a reply's calls precede the next reply. An agent does not guarantee
    that order, so a call that overlaps another is queued until the other's result arrives.
    """

    def __init__(
        self,
        turn: TurnContext,
        origin: ModelOrigin,
        settings: Settings,
        tool_names: Collection[str],
    ) -> None:
        self.usage: Usage | None = None
        self.is_stopping = False  # if set, all further calls are denied
        self.commit_count = 0
        self._turn, self._origin = turn, origin
        self._settings, self._tool_names = settings, tool_names
        self._start_time, self._first_delta_time = time.monotonic(), 0.0
        self.call_count = 0
        self._call_ids: set[str] = set()
        self._over_budget_ids: set[str] = set()
        self.has_diverged = False  # the agent's record of a call differs from the log

        self._text_chunks: list[str] = []
        self._reasoning_chunks: list[str] = []
        self._has_streamed_text = False
        self._running_calls: dict[str, tuple[ToolCall, ExternalToolAction]] = {}
        self._open_calls: dict[str, ToolCall] = {}  # committed, but without a committed result
        self._queued_calls: dict[str, ToolCall] = {}
        self._queued_results: list[ToolResult] = []

        self._tracking_stack = contextlib.AsyncExitStack()
        self._tracked_call_ids: set[str] = set()
        self._is_tracking_workspace = False
        self._is_tracking_between_calls = False

    @property
    def has_running_calls(self) -> bool:
        return bool(self._running_calls)

    def has_call(self, call_id: str) -> bool:
        return call_id in self._call_ids

    @property
    def is_empty(self) -> bool:
        return not (self.commit_count or "".join(self._text_chunks).strip())

    def emit_notice(self, text: str) -> None:
        self._turn.emit_event(Notice(f"{self._origin}: {mask_secrets(text, self._settings)}"))

    def add_text_delta(self, text: str) -> None:
        self._has_streamed_text = True
        self._add_delta(self._text_chunks, TextDelta(text))

    def complete_text(self, text: str) -> None:
        """End a text block, emitting `text` unless the block was already streamed."""
        if not self._has_streamed_text:
            self.add_text_delta(text)
        self._has_streamed_text = False

    def add_reasoning_delta(self, text: str) -> None:
        self._add_delta(self._reasoning_chunks, ReasoningDelta(text))

    def start_message(self) -> None:
        if self._text_chunks:
            self._flush_open_calls()
            self._commit_reply("end")

    def discard_partial_reply(self) -> None:
        """Discard the text and reasoning that were streamed since the last committed reply."""
        if self._text_chunks or self._reasoning_chunks:
            self._turn.emit_event(ReplyEnded(kept=False))
        self._text_chunks, self._reasoning_chunks, self._has_streamed_text = [], [], False

    def start_call(
        self, call_id: str, name: str, arguments: Json, external_action: ExternalToolAction
    ) -> None:
        if call_id in self._running_calls:
            return
        if self._text_chunks or self._queued_results:
            self._flush_open_calls()
        call = self._queued_calls[call_id] = ToolCall(
            convert(call_id, str), str(name), dict(arguments)
        )
        self._running_calls[call_id] = (call, external_action)
        self._call_ids.add(call_id)
        self.call_count += 1
        if not self._turn.reserve_tool_calls(1):
            self._over_budget_ids.add(call_id)
        if not self._open_calls:
            self._commit_reply("tool_calls")
        self._turn.emit_event(
            ToolStarted(call.id, call.name, call.arguments, external_action.action.summary)
        )

    async def authorize_call(
        self, call_id: str, external_action: ExternalToolAction | None = None
    ) -> str | None:
        """Check the call `call_id` at the gate. Return the denial reason, or None if allowed.

        `external_action`, if provided, replaces the action that was announced with the call.
        """
        if call_id not in self._running_calls:
            return "Not permitted: the agent did not announce this call to segue."
        call, announced_action = self._running_calls[call_id]
        external_action = external_action or announced_action
        self._running_calls[call_id] = (call, external_action)
        try:
            self._check_call_allowed(call_id, external_action)
            grant = await self._turn.authorize_action(
                external_action.equivalent_tool or call.name, external_action.action, call_id
            )
        except PermissionDeniedError as denial:
            await self.finish_call(call_id, [TextPart(str(denial))], is_error=True)
            return str(denial)
        if external_action.action.has_side_effects:
            if call_id in self._queued_calls:  # a call must be stored before it runs
                self._flush_open_calls()
            await self._track_call(call_id, external_action.action, grant)
        return None

    async def finish_call(
        self, call_id: str, content: Sequence[TextPart | ImagePart], *, is_error: bool
    ) -> None:
        if call_id not in self._running_calls:
            return
        call, external_action = self._running_calls.pop(call_id)
        if is_error and self.is_stopping and call_id in self._tracked_call_ids:
            # The gate allowed the call, so it may have run even if the agent reports "rejected".
            content = [TextPart(OUTCOME_UNKNOWN)]
            self.has_diverged = True
        parts = (
            TextPart(mask_secrets(p.text, self._settings)) if isinstance(p, TextPart) else p
            for p in content
        )
        result = ToolResult(call.id, call.name, tuple(parts), is_error)
        if call_id in self._queued_calls:
            self._queued_results.append(result)
        elif call_id in self._open_calls:
            self._commit_result(result)
            if self._queued_calls and not self._open_calls:
                self._commit_reply("tool_calls")
        else:
            self._commit_entry(
                ContextEntry("late tool result", f"Of call {call.id}, as data:\n{result.text}")
            )
        diff = "" if is_error else mask_secrets(external_action.action.diff, self._settings)
        self._turn.emit_event(ToolFinished(call.id, call.name, result.text, is_error, diff))
        is_last_tracked_call = self._tracked_call_ids == {call_id}
        self._tracked_call_ids.discard(call_id)
        if is_last_tracked_call:
            self._is_tracking_workspace = False
            await self._tracking_stack.aclose()
            if self._is_tracking_between_calls:
                await self.track_workspace()

    async def track_workspace(self) -> None:
        """Checkpoint the whole workspace as if one command ran for the entire prompt.

        An authorized call suspends this tracking, because a workspace scan may ignore its files.
        """
        self._is_tracking_between_calls = True
        action = ToolAction(summary=str(self._origin), command="")
        await self._tracking_stack.enter_async_context(
            self._turn.track_changes(action, SandboxGrant())
        )

    async def _track_call(self, call_id: str, action: ToolAction, grant: SandboxGrant) -> None:
        """Checkpoint `action` until call `call_id` ends. One action is tracked at a time."""
        if not self._is_tracking_workspace:
            if self._tracked_call_ids:  # concurrent calls require tracking the whole workspace
                action = replace(action, write_paths=())
            await self._tracking_stack.aclose()
            await self._tracking_stack.enter_async_context(self._turn.track_changes(action, grant))
            self._is_tracking_workspace = action.command is not None or not action.write_paths
        self._tracked_call_ids.add(call_id)

    async def finish_prompt(self, stop: StopReason | None, error: str | None = None) -> None:
        """Commit a result for every open call. If `stop` is None, discard the uncommitted text."""
        try:
            if stop is None:
                self.discard_partial_reply()
            for call_id in list(self._running_calls):
                reason = _STOPPED_AT_TURN_END_MESSAGE if stop == "end" else OUTCOME_UNKNOWN
                await self.finish_call(call_id, [TextPart(reason)], is_error=True)
            if self._text_chunks:
                self._commit_reply(stop or "end", self.usage)
            else:
                self.discard_partial_reply()
                if self.usage:
                    self._commit_entry(ChargeEntry("installed agent", self.usage))
            self._turn.record_trace(self._create_trace(error))
        finally:
            await self._tracking_stack.aclose()

    def _check_call_allowed(self, call_id: str, external_action: ExternalToolAction) -> None:
        max_tool_calls = self._settings.defaults.max_tool_calls
        if self.is_stopping:
            raise PermissionDeniedError("Not run: the user interrupted the turn.")
        if not self._tool_names or (
            external_action.equivalent_tool
            and external_action.equivalent_tool not in self._tool_names
        ):
            tool_name = external_action.equivalent_tool or self._running_calls[call_id][0].name
            raise PermissionDeniedError(f"Not permitted: {tool_name} is not enabled in this run.")
        if call_id in self._over_budget_ids:
            raise PermissionDeniedError(
                f"Not run: this turn has used its {max_tool_calls} tool calls. Summarize."
            )

    def _add_delta(self, chunks: list[str], delta: TextDelta | ReasoningDelta) -> None:
        if not convert(delta.text, str):
            return
        if self._queued_calls:
            self._flush_open_calls()
        self._first_delta_time = self._first_delta_time or time.monotonic()
        chunks.append(delta.text)
        self._turn.emit_event(delta)

    def _flush_open_calls(self) -> None:
        """Commit placeholder results for the open calls, so that later entries can be committed."""
        for call in list(self._open_calls.values()):
            self._commit_result(ToolResult(call.id, call.name, (TextPart(_STILL_RUNNING_MESSAGE),)))
        if self._queued_calls:
            self._commit_reply("tool_calls")

    def _commit_reply(self, stop: StopReason, usage: Usage | None = None) -> None:
        parts: list[Part] = (
            [ReasoningPart("".join(self._reasoning_chunks))] if self._reasoning_chunks else []
        )
        parts += [TextPart("".join(self._text_chunks))] if self._text_chunks else []
        parts += self._queued_calls.values()
        self._open_calls, queued_results = self._queued_calls, self._queued_results
        self._text_chunks, self._reasoning_chunks = [], []
        self._queued_calls, self._queued_results = {}, []
        self._commit_entry(MessageEntry("assistant", tuple(parts), self._origin, stop, usage=usage))
        self._turn.emit_event(ReplyEnded(kept=True))
        for result in queued_results:
            self._commit_result(result)

    def _commit_result(self, result: ToolResult) -> None:
        del self._open_calls[result.call_id]
        self._commit_entry(MessageEntry("tool", (result,)))

    def _commit_entry(self, entry: Entry) -> None:
        self._turn.commit_entry(entry)
        self.commit_count += 1

    def _create_trace(self, error: str | None) -> RequestTrace:
        first_token_ms = self._first_delta_time and round(
            (self._first_delta_time - self._start_time) * 1000, 1
        )
        return RequestTrace(
            time=time.time(),
            server=self._origin.server,
            model=self._origin.model,
            latency_ms=round((time.monotonic() - self._start_time) * 1000, 1),
            first_token_ms=first_token_ms or None,
            usage=self.usage,
            tool_calls=self.call_count,
            error=error,
        )
