"""Execution of a turn, from the prompt to the final answer."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from segue.agent.budget import Budget
from segue.agent.compactor import Compactor
from segue.agent.failover import describe_failure
from segue.agent.target_manager import TargetManager
from segue.context.injector import ContextInjector
from segue.context.redaction import redact_reply
from segue.context.system_prompt import SYSTEM_PROMPT
from segue.core.actions import PermissionMode, SandboxGrant, ToolAction
from segue.core.entries import (
    ChargeEntry,
    ContextEntry,
    Entry,
    MessageEntry,
    RewindEntry,
    SetupEntry,
    find_latest_entry,
    get_pending_calls,
)
from segue.core.errors import ProviderError
from segue.core.events import Event, Notice, Result, TurnStarted, TurnStop
from segue.core.messages import (
    Json,
    Part,
    StopReason,
    TextPart,
    ToolCall,
    ToolResult,
    Usage,
    create_error_result,
)
from segue.core.text import truncate_to_line
from segue.core.traces import RequestTrace
from segue.providers.images import collect_images, is_readable_image
from segue.providers.projection import OUTCOME_UNKNOWN
from segue.store.database import Database
from segue.store.metrics import add_trace
from segue.store.sessions import SessionLog
from segue.tools.executor import ToolExecutor

if TYPE_CHECKING:
    from segue.context.answer_schema import AnswerSchema

_MAX_SCHEMA_ATTEMPTS = 3
_MIN_RESULT_BYTES = 1024
_MAX_ROUNDS_OVER_LIMIT = 3
_TOOL_CALL_LIMIT_MESSAGE = (
    "Not run: this turn has used its {} tool calls. Call no more tools. "
    "Sum up for the user what is done and what is left."
)
_INTERRUPTED_MESSAGE = (
    "Interrupted before it finished, so its outcome is unknown. It may not have started."
)
_PROMPT_WITHDRAWN_MESSAGE = (
    "The prompt is too large, so it is withdrawn and will not be sent again. Reduce its size (name "
    "a large file without @, so that the model reads the file in parts), or use a target with a "
    "larger context window."
)


class AgentProfile(Struct, frozen=True, kw_only=True):
    """The properties that distinguish a top-level agent from a child agent."""

    system_prompt: str = SYSTEM_PROMPT  # for a new session
    is_child: bool = False
    is_interactive: bool = False  # the user confirms compaction and selects fallbacks
    skills: tuple[str, ...] = ()  # loaded before the first prompt


class _TurnAbortedError(Exception):
    """The model repeatedly made calls that cannot advance the turn."""

    def __init__(self, stop: TurnStop) -> None:
        self.stop = stop


class TurnRunner:
    """Runs the turns of one agent, and is the `TurnContext` that its backend receives."""

    is_cacheable = True

    def __init__(
        self,
        *,
        session: SessionLog,
        profile: AgentProfile,
        metrics_database: Database,
        budget: Budget,
        executor: ToolExecutor,
        target_manager: TargetManager,
        injector: ContextInjector,
        compactor: Compactor,
    ) -> None:
        self._session, self._profile, self._metrics_database = session, profile, metrics_database
        self._budget, self._executor, self._target_manager = budget, executor, target_manager
        self._injector, self._compactor = injector, compactor
        self._frontend = executor.context.frontend
        self.session_key = session.info.key
        self.directory = executor.context.workspace.directory
        self.steering: deque[tuple[Part, ...]] = deque()  # delivered before the next request
        self.requested_mode: PermissionMode = executor.gate.mode  # applied to the next request
        self._reset_turn_state(None)

    def begin_turn(self, answer_schema: "AnswerSchema | None") -> None:
        """Reset the state for a turn whose answer must match `answer_schema`, if provided."""
        self._reset_turn_state(answer_schema)
        if not self._profile.is_child:
            self._budget.begin_turn()

    async def run(self, parts: Sequence[Part]) -> TurnStop:
        """Store the prompt `parts`, run the backend to completion and return the stop reason."""
        session, target_manager = self._session, self._target_manager
        self.emit_event(TurnStarted(session.info.name, str(target_manager.target)))
        prompt = MessageEntry("user", self._mask_user_input(parts))
        await target_manager.begin_turn()
        self.complete_orphaned_calls()
        self._update_setup()
        self.mode = self.requested_mode
        self._injector.inject_prompt_context(prompt.text, self.mode, target_manager.context_window)
        self._seq_before_prompt = session.info.last_seq
        if self._answer_schema:
            session.append(ContextEntry("answer format", self._answer_schema.instruction), prompt)
        else:
            session.append(prompt)
        self._warn_of_omitted_images(prompt)
        target_manager.record_prompt()
        self._executor.begin_turn(session.info.last_seq, truncate_to_line(prompt.text, 80))
        try:
            return await self._run_until_stop()
        finally:
            await self._executor.end_turn()

    def create_result(self, stop: TurnStop, error: str | None = None) -> Result:
        """Return the current turn's `Result` with the stop reason `stop` and the message `error`.

        The cost is None if the price of any request is unknown.
        """
        charges = [*self._charges, *(() if self._profile.is_child else self._budget.child_charges)]
        usage = sum((charge.usage for charge in charges), Usage())
        costs = [charge.cost_usd for charge in charges if charge.cost_usd is not None]
        cost = round(sum(costs, 0.0), 8) if len(costs) == len(charges) else None
        text = "" if stop == "error" else self._answer
        return Result(self._session.info.name, text, stop, usage, cost, error)

    def complete_orphaned_calls(self) -> None:
        """Append an error result for each call that a crashed process left without a result."""
        for call in get_pending_calls(self.entries):
            self._commit_result(create_error_result(call, OUTCOME_UNKNOWN))

    # The public members below implement `TurnContext`.

    @property
    def entries(self) -> list[Entry]:
        return self._session.entries

    def emit_event(self, event: Event) -> None:
        self._frontend.show_event(event)

    def commit_entry(self, entry: Entry) -> None:
        if isinstance(entry, MessageEntry) and entry.role == "assistant":
            entry = self._redact_reply(entry)
            self._answer = entry.answer_text
        self._session.append(entry)
        if isinstance(entry, ChargeEntry) or (isinstance(entry, MessageEntry) and entry.origin):
            charge = ChargeEntry("task", entry.usage or Usage(), entry.cost_usd)
            self._charges.append(charge)
            if self._profile.is_child:
                self._budget.add_child_charge(charge)

    def record_trace(self, trace: RequestTrace) -> None:
        kind = "task" if self._profile.is_child else "turn"
        add_trace(self._metrics_database, replace(trace, kind=kind))

    def has_fallback(self) -> bool:
        return self._target_manager.has_fallback()

    def reserve_tool_calls(self, count: int) -> int:
        return self._budget.reserve_tool_calls(count)

    async def authorize_action(
        self, tool_name: str, action: ToolAction, call_id: str
    ) -> SandboxGrant:
        return await self._executor.authorize_action(tool_name, action, call_id)

    def track_changes(
        self, action: ToolAction, grant: SandboxGrant
    ) -> AbstractAsyncContextManager[None]:
        return self._executor.track_changes(action, grant)

    async def prepare_request(self) -> None:
        self._budget.check_cost(should_allow_zero_cost=self._target_manager.target.is_local)
        await self._target_manager.warn_if_near_limit()
        if self.mode != self.requested_mode:
            self.mode = self.requested_mode
            self._injector.inject_mode(self.mode)
        while self.steering:
            self._executor.repetition_detector.record_progress()
            parts = self._mask_user_input(self.steering.popleft())
            self.commit_entry(MessageEntry("user", parts, steering=True))
        await self._compactor.compact_if_needed(self.commit_entry, can_ask=not self._request_count)
        self._request_count += 1

    async def execute_calls(self, calls: Sequence[ToolCall]) -> None:
        allowed_count = self.reserve_tool_calls(len(calls))
        max_result_bytes = max(self._compactor.max_result_bytes // len(calls), _MIN_RESULT_BYTES)
        await self._executor.run(calls[:allowed_count], self._commit_result, max_result_bytes)
        if rejected_calls := calls[allowed_count:]:
            message = _TOOL_CALL_LIMIT_MESSAGE.format(self._budget.max_tool_calls)
            for call in rejected_calls:
                self._commit_result(create_error_result(call, message))
            self._rounds_over_limit += 1
            if self._rounds_over_limit > _MAX_ROUNDS_OVER_LIMIT:
                raise _TurnAbortedError("max_tool_calls")
        elif self._executor.repetition_detector.is_looping and not self.steering:
            raise _TurnAbortedError("loop")

    def _reset_turn_state(self, answer_schema: "AnswerSchema | None") -> None:
        self.mode = self.requested_mode
        self.schema: Json | None = answer_schema.schema if answer_schema else None
        self.tool_names = frozenset(self._executor.tools)
        self._answer_schema = answer_schema
        self._answer = ""
        self._charges: list[ChargeEntry] = []
        self._request_count = self._rounds_over_limit = self._seq_before_prompt = 0

    def _update_setup(self) -> None:
        """Append a `SetupEntry` if the session has none, or if the declared tools have changed."""
        setup = find_latest_entry(self.entries, SetupEntry)
        specs = self._executor.get_declared_specs(setup.tools if setup else None)
        if setup is None or setup.tools != specs:
            system_prompt = setup.system if setup else self._profile.system_prompt
            self._session.append(SetupEntry(system_prompt, specs))

    async def _run_until_stop(self) -> TurnStop:
        try:
            stop_reason = await self._request_valid_answer()
        except _TurnAbortedError as error:
            return error.stop
        finally:
            for call in get_pending_calls(self.entries):
                self._commit_result(create_error_result(call, _INTERRUPTED_MESSAGE))
        if stop_reason == "refusal":
            return "refusal"
        if stop_reason != "end":
            return "length"
        if self._rounds_over_limit:
            return "max_tool_calls"
        return "needs_approval" if self._executor.needs_approval else "end"

    async def _request_valid_answer(self) -> StopReason:
        """Run the backend until no steering is queued and the answer matches the schema."""
        attempt_count = 0
        while True:
            stop_reason = await self._run_with_failover()
            await self._target_manager.warn_if_near_limit()
            if stop_reason == "end" and self.steering:
                continue
            if stop_reason != "end" or self._answer_schema is None:
                return stop_reason
            attempt_count += 1
            try:
                self._answer = self._answer_schema.validate_answer(self._answer)
            except ValueError as error:
                schema = self._answer_schema
                if attempt_count == _MAX_SCHEMA_ATTEMPTS:
                    raise schema.create_error(error, self._answer, attempt_count) from None
                self.commit_entry(schema.create_correction(error, schema.instruction))
            else:
                return stop_reason

    async def _run_with_failover(self) -> StopReason:
        """Run the active backend. After a failure, its replacement resumes from the stored log."""
        while True:
            try:
                return await self._target_manager.backend.run(self)
            except ProviderError as error:
                await self._recover_from_error(error)

    async def _recover_from_error(self, error: ProviderError) -> None:
        """Compact or fail over after `error`. Raise `ProviderError` if neither is possible."""
        if error.kind == "overflow" and await self._compactor.compact_after_overflow(
            self.commit_entry
        ):
            return
        failed_target = self._target_manager.target
        message = describe_failure(failed_target, error)
        if await self._target_manager.fail_over(error, message):
            return
        if not self._profile.is_child:  # a child's error is sent to a model, not to the user
            if oversized_input := self._compactor.find_oversized_input(error):
                self._withdraw_input(oversized_input[0])
                message += f" {_PROMPT_WITHDRAWN_MESSAGE}"
            else:
                failover, session_name = self._target_manager.failover, self._session.info.name
                hint = await failover.get_recovery_hint(error, failed_target, session_name)
                message += f" {hint}"
        raise ProviderError(error.kind, message, retry_after_seconds=error.retry_after_seconds)

    def _withdraw_input(self, first_message: MessageEntry) -> None:
        """Rewind to before `first_message`, which stays stored but is not sent again."""
        seq = first_message.seq - 1 if first_message.steering else self._seq_before_prompt
        self._session.append(RewindEntry(seq))
        self._compactor.reset_thresholds()

    def _commit_result(self, result: ToolResult) -> None:
        self.commit_entry(MessageEntry("tool", (result,)))

    def _warn_of_omitted_images(self, prompt: MessageEntry) -> None:
        target = self._target_manager.target
        for image in collect_images(prompt.parts):
            if not (target.supports_images and is_readable_image(image)):
                reason = (
                    "the image is corrupt or too large"
                    if target.supports_images
                    else "the model accepts only text"
                )
                self.emit_event(Notice(f"An attached image is not sent to {target}: {reason}."))

    def _mask_user_input(self, parts: Sequence[Part]) -> tuple[Part, ...]:
        """Mask the known secrets in `parts`, since a handoff would send them to other providers."""
        masker = self._executor.context.secret_masker
        masked_parts = tuple(
            replace(part, text=masker.mask_text(part.text)) if isinstance(part, TextPart) else part
            for part in parts
        )
        if masked_parts != tuple(parts):
            self.emit_event(Notice("The prompt contained a key or a secret value; it is masked."))
        return masked_parts

    def _redact_reply(self, reply: MessageEntry) -> MessageEntry:
        redacted_reply = redact_reply(reply, self._executor.context.secret_masker.values)
        if redacted_reply is not reply:
            self.emit_event(Notice("The answer contained a probable secret; it is stored masked."))
        return redacted_reply
