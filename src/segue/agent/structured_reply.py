"""Requests for JSON replies outside a turn, such as summaries and memory updates."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence

from msgspec.structs import replace

from segue.agent.failover import FailoverPolicy, describe_failure
from segue.agent.target_selection import require_known_price
from segue.backends import create_backend
from segue.backends.base import Backend
from segue.backends.retries import limit_retries
from segue.config.settings import Settings
from segue.context.answer_schema import AnswerSchema
from segue.context.redaction import redact_reply
from segue.core.actions import PermissionMode, SandboxGrant, ToolAction
from segue.core.entries import ChargeEntry, ContextEntry, Entry, MessageEntry, SetupEntry
from segue.core.errors import (
    IncompleteReplyError,
    PermissionDeniedError,
    ProviderError,
)
from segue.core.events import Event, Frontend, Notice
from segue.core.messages import Json, TextPart, ToolCall, Usage, create_error_result
from segue.core.traces import RequestTrace
from segue.host.secrets import SecretMasker
from segue.providers.targets import Target
from segue.store.database import Database
from segue.store.metrics import add_trace
from segue.store.sessions import SessionLog

_MAX_STANDALONE_REQUESTS = 3
_MAX_CACHED_REQUESTS = 2
_CALL_REJECTED_MESSAGE = "Not run: call no tool now. Answer with JSON."

ChargeCallback = Callable[[Usage, float | None], None]  # receives a request's usage and cost


class DetachedTurn:
    """A `TurnContext` on an in-memory log. It runs no tools, and stores only traces."""

    directory = ""  # unused without tools
    mode: PermissionMode = "default"
    tool_names: frozenset[str] = frozenset()

    def __init__(
        self,
        target: Target,
        entries: list[Entry],
        *,
        session_key: str,
        schema: Json | None,
        is_cacheable: bool,
        has_fallback: bool,
        max_requests: int,
        should_forward_all_notices: bool,
        frontend: Frontend,
        secret_masker: SecretMasker,
        metrics_database: Database,
        on_charge: ChargeCallback,
    ) -> None:
        self.entries, self.session_key = entries, session_key
        self.schema, self.is_cacheable = schema, is_cacheable
        self.answer = ""
        self.request_count, self.max_requests = 0, max_requests
        self._target, self._has_fallback, self._frontend = target, has_fallback, frontend
        self._secret_masker, self._metrics_database = secret_masker, metrics_database
        self._on_charge, self._should_forward_all_notices = on_charge, should_forward_all_notices

    def emit_event(self, event: Event) -> None:
        if not isinstance(event, Notice):
            return
        # Retry notices are always forwarded, so that a long retry delay is visible.
        if self._should_forward_all_notices or event.retry_seconds is not None:
            self._frontend.show_event(event)

    def commit_entry(self, entry: Entry) -> None:
        # A unique `seq` distinguishes otherwise equal entries, such as repeated bindings.
        self.entries.append(replace(entry, seq=max(self.entries[-1].seq, len(self.entries)) + 1))
        if isinstance(entry, MessageEntry) and entry.role == "assistant":
            self.answer = redact_reply(entry, self._secret_masker.values).answer_text
        elif not isinstance(entry, ChargeEntry):
            return
        self._on_charge(entry.usage or Usage(), entry.cost_usd)

    def record_trace(self, trace: RequestTrace) -> None:
        add_trace(self._metrics_database, replace(trace, kind="summary"))

    def has_fallback(self) -> bool:
        return self._has_fallback

    def reserve_tool_calls(self, count: int) -> int:
        return 0

    async def prepare_request(self) -> None:
        if self.request_count == self.max_requests:
            raise IncompleteReplyError(str(self._target), "max_tool_calls")
        self.request_count += 1

    async def authorize_action(
        self, tool_name: str, action: ToolAction, call_id: str
    ) -> SandboxGrant:
        raise PermissionDeniedError(_CALL_REJECTED_MESSAGE)

    def track_changes(
        self, action: ToolAction, grant: SandboxGrant
    ) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def execute_calls(self, calls: Sequence[ToolCall]) -> None:
        results = tuple(create_error_result(call, _CALL_REJECTED_MESSAGE) for call in calls)
        self.commit_entry(MessageEntry("tool", results))


class StructuredReplyClient:
    """Sends requests that are not appended to the session log and never fail over."""

    def __init__(
        self,
        *,
        settings: Settings,
        frontend: Frontend,
        secret_masker: SecretMasker,
        metrics_database: Database,
        failover: FailoverPolicy,
    ) -> None:
        self._settings, self._frontend, self._secret_masker = settings, frontend, secret_masker
        self._metrics_database, self._failover = metrics_database, failover

    @contextlib.asynccontextmanager
    async def open_backend(
        self, target: Target, *, has_fallback: bool = True
    ) -> AsyncIterator[Backend]:
        """Yield a new backend for `target`, with a limited retry count if `has_fallback` is set."""
        settings = self._settings
        await require_known_price(settings, target)
        if has_fallback:
            settings = replace(settings, defaults=limit_retries(settings.defaults))
        backend = create_backend(target, settings)
        try:
            yield backend
        finally:
            await backend.close()

    async def request_structured_reply(
        self,
        backend: Backend,
        system_prompt: str,
        prompt: str,
        schema: Json,
        on_charge: ChargeCallback,
    ) -> str:
        """Send `prompt` without history or tools, and return a JSON answer that matches `schema`.

        Raises `SchemaError` if no answer matches, and `IncompleteReplyError` after a truncated
        reply or a refusal.
        """
        answer_schema = AnswerSchema(schema)
        entries: list[Entry] = [
            SetupEntry(system_prompt),
            ContextEntry("answer format", answer_schema.instruction),
            MessageEntry("user", (TextPart(self._secret_masker.mask_text(prompt)),)),
        ]
        turn = DetachedTurn(
            backend.target,
            entries,
            session_key=os.urandom(16).hex(),
            schema=schema,
            is_cacheable=False,
            has_fallback=False,
            max_requests=_MAX_STANDALONE_REQUESTS,
            should_forward_all_notices=False,
            frontend=self._frontend,
            secret_masker=self._secret_masker,
            metrics_database=self._metrics_database,
            on_charge=on_charge,
        )
        return await self._request_answer(backend, turn, answer_schema, answer_schema.instruction)

    async def request_on_cached_prefix(
        self,
        backend: Backend,
        session: SessionLog,
        instruction: str,
        answer_schema: AnswerSchema,
        on_charge: ChargeCallback,
    ) -> str:
        """Send the live log of `session` followed by `instruction`, and return the JSON answer.

        Raises the same errors as `request_structured_reply`.
        """
        turn = DetachedTurn(
            backend.target,
            [*session.entries, ContextEntry("summary request", instruction)],
            session_key=session.info.key,
            schema=None,  # a schema in the request would invalidate the cached prefix
            is_cacheable=True,
            has_fallback=self._failover.has_fallback(backend.target),
            max_requests=_MAX_CACHED_REQUESTS,
            should_forward_all_notices=True,  # changes to `backend` also apply to later turns
            frontend=self._frontend,
            secret_masker=self._secret_masker,
            metrics_database=self._metrics_database,
            on_charge=on_charge,
        )
        return await self._request_answer(backend, turn, answer_schema, instruction)

    async def _request_answer(
        self, backend: Backend, turn: DetachedTurn, answer_schema: AnswerSchema, instruction: str
    ) -> str:
        """Run `turn` until its answer matches `answer_schema`, resending `instruction` on retry."""
        while True:
            try:
                stop_reason = await backend.run(turn)
            except ProviderError as error:
                self._failover.record_rate_limit(backend.target, error)
                error.args = (describe_failure(backend.target, error),)
                raise
            if stop_reason != "end":
                raise IncompleteReplyError(
                    str(backend.target), "refusal" if stop_reason == "refusal" else "length"
                )
            try:
                return answer_schema.validate_answer(turn.answer)
            except ValueError as error:
                if turn.request_count == turn.max_requests:
                    raise answer_schema.create_error(
                        error, turn.answer, turn.request_count
                    ) from None
                turn.commit_entry(answer_schema.create_correction(error, instruction))
