"""The interfaces between the agent and the backend that executes a turn."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from segue.core.actions import PermissionMode, SandboxGrant, ToolAction
from segue.core.entries import Entry
from segue.core.events import Event
from segue.core.handoff import Handoff
from segue.core.messages import Json, StopReason, ToolCall
from segue.core.traces import RateLimitWindow, RequestTrace
from segue.providers.model_list import ListedModel
from segue.providers.targets import Target


class TurnContext(Protocol):
    """The session state and operations that a backend may use during a turn."""

    session_key: str
    directory: str
    mode: PermissionMode
    schema: Json | None  # the JSON Schema of the final answer
    is_cacheable: bool  # whether a later request extends this turn's requests
    tool_names: frozenset[str]  # every callable tool, declared or deferred

    @property
    def entries(self) -> list[Entry]:
        """The live session log. The list is only appended to, or replaced by a new list."""

    def emit_event(self, event: Event) -> None: ...

    def commit_entry(self, entry: Entry) -> None: ...

    def record_trace(self, trace: RequestTrace) -> None: ...

    def has_fallback(self) -> bool:
        """Return whether the turn fails over without asking the user if this backend raises."""

    def reserve_tool_calls(self, count: int) -> int:
        """Reserve up to `count` calls from the turn's budget, and return the number reserved."""

    async def prepare_request(self) -> None:
        """Enforce the budget, deliver steering and compact. May append to `entries` or raise."""

    async def authorize_action(
        self, tool_name: str, action: ToolAction, call_id: str
    ) -> SandboxGrant:
        """Check an installed agent's `action` at the gate. Raises `PermissionDeniedError`."""

    def track_changes(
        self, action: ToolAction, grant: SandboxGrant
    ) -> AbstractAsyncContextManager[None]:
        """Return a context manager that checkpoints the file changes of `action` for undo."""

    async def execute_calls(self, calls: Sequence[ToolCall]) -> None:
        """Execute the committed `calls` through the gate, and commit one result for each."""


class Backend(Protocol):
    """Executes turns on one target. Another backend can resume from the committed entries."""

    target: Target

    @property
    def usage_windows(self) -> Sequence[RateLimitWindow]: ...

    @property
    def context_window(self) -> int | None:
        """The size of the context window in tokens, or None if the size is not known yet."""

    async def fetch_context_window(self) -> int | None:
        """Query the model metadata and the server, and return the context window in tokens."""

    def count_tokens(self, entries: list[Entry]) -> int:
        """Return the estimated number of input tokens of a request that contains `entries`."""

    async def run(self, turn: TurnContext) -> StopReason:
        """Run `turn` until the final answer. Raises `ProviderError` when retries are exhausted."""

    async def preview_handoff(self, entries: Sequence[Entry], source: Target | None) -> Handoff:
        """Return the handoff report for moving `entries` from `source` to `target`, offline."""

    async def has_price(self) -> bool:
        """Return whether the target's price is known, which `--max-cost` requires."""

    async def list_models(self) -> list[ListedModel]: ...

    async def close(self) -> None: ...
