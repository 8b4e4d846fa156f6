"""The interface of an open session, which the session controller drives."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from segue.agent.budget import Budget
from segue.agent.compactor import Compactor
from segue.agent.target_manager import TargetManager
from segue.agent.turn import AgentProfile, TurnRunner
from segue.context.injector import ContextInjector
from segue.core.actions import PermissionMode
from segue.core.entries import ContextEntry, RewindEntry
from segue.core.errors import BudgetError, SegueError, UsageError
from segue.core.events import Result, TurnStop
from segue.core.handoff import Handoff
from segue.core.messages import Json, Part
from segue.core.traces import RateLimitWindow
from segue.providers.targets import Target
from segue.store.database import Database
from segue.store.sessions import SessionLog
from segue.tools.executor import ToolExecutor

if TYPE_CHECKING:
    from segue.agent.structured_reply import StructuredReplyClient


class AgentStatus(Struct, frozen=True, kw_only=True):
    """A snapshot of an agent's target, mode and context usage."""

    target: Target
    mode: PermissionMode
    context_tokens: int
    context_window: int
    is_window_assumed: bool  # `context_window` is the `assumed_context_tokens` setting
    usage_windows: Sequence[RateLimitWindow]


class Agent:
    """Runs one turn at a time on a session. `segue.agent.factory` constructs each instance."""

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
        turn_runner: TurnRunner,
        create_reply_client: "Callable[[], StructuredReplyClient]",
    ) -> None:
        self.session, self.profile, self.metrics_database = session, profile, metrics_database
        self.budget, self.executor, self.target_manager = budget, executor, target_manager
        self.create_reply_client = create_reply_client
        context = executor.context
        self.workspace, self.settings = context.workspace, context.settings
        self.frontend = context.frontend
        self.file_loader = injector.collector.file_loader
        self.steering = turn_runner.steering
        self.last_result: Result | None = None
        self._injector, self._compactor, self._turn_runner = injector, compactor, turn_runner
        self._turn_task: asyncio.Task[TurnStop] | None = None

    @property
    def target(self) -> Target:
        return self.target_manager.target

    @property
    def is_busy(self) -> bool:
        return self._turn_task is not None

    @property
    def mode(self) -> PermissionMode:
        return self._turn_runner.requested_mode

    @mode.setter
    def mode(self, mode: PermissionMode) -> None:
        self._turn_runner.requested_mode = mode
        self.executor.gate.mode = "no_edit" if mode == "plan" else mode

    def get_status(self) -> AgentStatus:
        manager = self.target_manager
        return AgentStatus(
            target=manager.target,
            mode=self.mode,
            context_tokens=manager.count_tokens(),
            context_window=manager.context_window,
            is_window_assumed=not manager.backend.context_window,
            usage_windows=manager.backend.usage_windows,
        )

    def get_rate_limit_reset(self, target: Target) -> float | None:
        """Return the Unix time at which the rate limit of `target` resets, or None."""
        return self.target_manager.failover.get_rate_limit_reset(target)

    async def send(self, parts: Sequence[Part], schema: Json | None = None) -> Result:
        """Run a turn for the prompt `parts`, whose answer must match `schema` if one is provided.

        The `Result` is also emitted as the turn's last event, even if the turn fails.
        """
        if self._turn_task:
            raise UsageError(
                f"A turn is already running in session '{self.session.info.name}'. "
                "Wait for it to end, or interrupt it."
            )
        answer_schema = None
        if schema is not None:
            from segue.context.answer_schema import AnswerSchema

            answer_schema = AnswerSchema(schema)
        self._turn_runner.begin_turn(answer_schema)
        self._turn_task = asyncio.create_task(self._turn_runner.run(parts))
        try:
            return self._emit_result(await self._turn_task)
        except asyncio.CancelledError:
            result = self._emit_result("cancelled")
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return result
        except BudgetError as error:
            return self._emit_result("max_cost", str(error))
        except SegueError as error:
            self._emit_result("error", str(error))
            raise
        finally:
            self._turn_task = None

    def interrupt_turn(self) -> None:
        """Cancel the running turn. `send` returns after every pending call has a result."""
        if self._turn_task and not self._turn_task.cancelling():
            self._turn_task.cancel()

    def add_context(self, topic: str, text: str, *, is_persistent: bool = False) -> None:
        """Append `text` for the model under `topic`. An unchanged persistent text is skipped."""
        self._injector.add_context(topic, text, is_persistent=is_persistent)

    def load_skill(self, name: str) -> ContextEntry:
        """Return the context entry of the skill `name`, without appending it."""
        return self._injector.collector.load_skill(name)

    def rewind_session(self, seq: int) -> None:
        """Remove the entries after `seq` from the live log. Files are not changed."""
        if seq < self.session.info.last_seq:
            self.session.append(RewindEntry(seq))

    async def preview_handoff(self, target: Target) -> Handoff:
        return await self.target_manager.preview_handoff(target)

    async def switch_target(self, target: Target) -> None:
        """Make `target` active. Raises `SegueError` if the handoff exceeds `accept_loss`."""
        await self.target_manager.switch_target(target)

    async def compact_session(self) -> bool:
        """Replace the older messages with a summary. Return False if no message can be removed."""
        self._turn_runner.complete_orphaned_calls()
        await self.target_manager.backend.fetch_context_window()
        return await self._compactor.compact_session(self.session.append)

    async def aclose(self) -> None:
        """Close all processes and connections. The caller remains responsible for `session`."""
        try:
            await self.executor.close()
        finally:
            await self.target_manager.close()

    def _emit_result(self, stop: TurnStop, error: str | None = None) -> Result:
        self.last_result = self._turn_runner.create_result(stop, error)
        self.frontend.show_event(self.last_result)
        return self.last_result
