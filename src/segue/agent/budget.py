"""Limits on cost and tool calls, shared by an agent and its children."""

from segue.config.settings import DefaultsConfig
from segue.core.entries import ChargeEntry
from segue.core.errors import BudgetError
from segue.store.sessions import SessionLog


class Budget:
    """Enforces `max_cost` on the top-level `session`, and `max_tool_calls` on each of its turns."""

    def __init__(self, session: SessionLog, defaults: DefaultsConfig) -> None:
        self.max_tool_calls = defaults.max_tool_calls
        self.child_charges: list[ChargeEntry] = []  # in the current turn
        self._session, self._max_cost = session, defaults.max_cost
        self._tool_call_count = 0

    def begin_turn(self) -> None:
        """Reset the per-turn counters at the start of a top-level turn."""
        self._tool_call_count, self.child_charges = 0, []

    def reserve_tool_calls(self, count: int) -> int:
        """Reserve up to `count` tool calls, and return the number reserved."""
        reserved_count = min(count, self.max_tool_calls - self._tool_call_count)
        self._tool_call_count += reserved_count
        return reserved_count

    def add_child_charge(self, charge: ChargeEntry) -> None:
        """Append `charge`, the cost of a child agent's request, to the top-level session."""
        self._session.append(charge)
        self.child_charges.append(charge)

    def check_cost(self, *, should_allow_zero_cost: bool) -> None:
        """Raise `BudgetError` if the session's cost has reached `max_cost`.

        With `should_allow_zero_cost`, a session with no cost passes even if `max_cost` is 0.
        """
        cost_usd, max_cost = self._session.info.cost_usd, self._max_cost
        if (
            max_cost is not None
            and cost_usd >= max_cost
            and (cost_usd or not should_allow_zero_cost)
        ):
            raise BudgetError(
                f"The session has cost ${cost_usd:.4f}, which reaches its limit of ${max_cost:g}. "
                "Raise --max-cost to continue."
            )
