"""Decides when to compact a session, and which target writes the summary."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Literal

import msgspec

from segue.agent.target_manager import TargetManager
from segue.agent.target_selection import ensure_target_ready
from segue.config.settings import Settings
from segue.core.entries import (
    ChargeEntry,
    Entry,
    MessageEntry,
    SetupEntry,
    find_last_origin,
    find_latest_entry,
)
from segue.core.errors import ProviderError, SegueError, UsageError
from segue.core.events import Choice, Frontend, Notice, Question
from segue.core.messages import Usage
from segue.core.text import format_count
from segue.providers import model_catalog
from segue.providers.targets import Target, resolve_target
from segue.providers.tokens import estimate_tokens
from segue.store.sessions import SessionLog

if TYPE_CHECKING:
    from segue.agent.structured_reply import StructuredReplyClient

# These are fractions of the context window, so that they apply to any window size.
_SUMMARY_FRACTION = 0.1
_MAX_RETAINED_FRACTION = 0.7
_MIN_GROWTH_FRACTION = 0.1  # between two compactions
_URGENT_FRACTION = 0.9  # above this, compaction does not ask for confirmation

_MAX_SUMMARY_TOKENS = 4000
_MAX_CONSECUTIVE_OVERFLOWS = 3
_INSTRUCTION_TOKENS = 500  # an upper bound for the message that requests a summary
_MIN_PRICE_TIER_TOKENS = 100_000  # staying below a lower tier would discard too much context
_PRICE_TIER_FRACTION = 0.9  # so that the summary request is also below the tier

CommitCallback = Callable[[Entry], None]
CompactionTrigger = Literal["user", "threshold", "overflow"]


class Compactor:
    """Replaces the older messages of `session` with a summary near the context window limit."""

    def __init__(
        self,
        *,
        session: SessionLog,
        settings: Settings,
        frontend: Frontend,
        target_manager: TargetManager,
        create_reply_client: "Callable[[], StructuredReplyClient]",
        is_interactive: bool,
    ) -> None:
        self._session, self._settings, self._frontend = session, settings, frontend
        self._target_manager, self._create_reply_client = target_manager, create_reply_client
        self._is_interactive = is_interactive
        self._cached_setup_seq = self._cached_setup_tokens = 0
        self.reset_thresholds()

    def reset_thresholds(self) -> None:
        """Clear the thresholds that depend on the active target and the size of the log."""
        self._min_trigger_tokens = 0  # automatic compaction is not attempted below this size
        self._price_tier_tokens: int | None = None  # None until loaded; 0 if there is no tier
        self._overflow_count = self._message_count_at_overflow = 0

    @property
    def max_result_bytes(self) -> int:
        """The size limit for all tool results of one reply: a third of the non-setup window."""
        return (self._target_manager.context_window - self._setup_tokens) * 4 // 3

    async def compact_if_needed(self, commit_entry: CommitCallback, *, can_ask: bool) -> None:
        """Compact if the session exceeds `compact_at_percent` or approaches a higher price tier.

        With `can_ask`, an interactive user can postpone a compaction that is not urgent.
        """
        manager = self._target_manager
        window_tokens, token_count = manager.context_window, manager.count_tokens()
        token_limit = await self._get_token_limit(token_count)
        threshold = window_tokens * self._settings.defaults.compact_at_percent // 100
        if token_limit < window_tokens:
            threshold = min(threshold, int(token_limit * _PRICE_TIER_FRACTION))
        if token_count < max(threshold, self._min_trigger_tokens):
            return
        is_optional = can_ask and token_count < window_tokens * _URGENT_FRACTION
        if is_optional and not await self._confirm_compaction(token_count, token_limit):
            self._min_trigger_tokens = int(window_tokens * _URGENT_FRACTION)
            return
        # Compaction cannot help if the prompt alone exceeds the window.
        if self._count_pending_tokens() + self._setup_tokens <= window_tokens:
            try:
                await self.compact_session(commit_entry, trigger="threshold")
            except ProviderError as error:
                self._frontend.show_event(Notice(f"Could not compact the session: {error}"))
        token_count = manager.count_tokens()
        if token_count > window_tokens == manager.backend.context_window:
            size_text = f"about {token_count:,} tokens, over the window of {window_tokens:,}"
            self._frontend.show_event(
                Notice(f"The request still has {size_text}. It is sent anyway.")
            )
        self._min_trigger_tokens = token_count + int(token_limit * _MIN_GROWTH_FRACTION)

    async def compact_after_overflow(self, commit_entry: CommitCallback) -> bool:
        """Compact through `commit_entry` after an overflow error, and return whether to retry."""
        manager, message_count = self._target_manager, self._session.info.messages
        if self._message_count_at_overflow != message_count:
            self._message_count_at_overflow, self._overflow_count = message_count, 0
        self._overflow_count += 1
        if self._overflow_count > _MAX_CONSECUTIVE_OVERFLOWS:
            return False
        if self._is_filled_by_input(min(manager.context_window, manager.count_tokens())):
            return False
        return await self.compact_session(
            commit_entry, "overflow", size_divisor=2 ** (self._overflow_count - 1)
        )

    def find_oversized_input(self, error: ProviderError) -> list[MessageEntry]:
        """Return the pending input messages if their size caused `error`, or an empty list."""
        is_too_large = error.kind == "overflow" or error.exceeds_token_rate
        if not (is_too_large or error.kind == "rejected"):  # some servers reject a long string
            return []
        from segue.context.compaction import get_pending_input

        entries = self._session.entries
        pending_messages = get_pending_input(entries)
        if self._is_filled_by_input(self._target_manager.context_window):
            return pending_messages
        history = [entry for entry in entries if not isinstance(entry, SetupEntry)]
        is_majority = len(msgspec.json.encode(pending_messages)) * 2 > len(
            msgspec.json.encode(history)
        )
        return pending_messages if is_too_large and is_majority else []

    async def compact_session(
        self,
        commit_entry: CommitCallback,
        trigger: CompactionTrigger = "user",
        size_divisor: int = 1,
    ) -> bool:
        """Pass a compaction and its charges to `commit_entry`; return False if none is possible.

        `size_divisor` divides the number of tokens that may be retained.
        """
        from segue.context import compaction

        manager = self._target_manager
        initial_tokens = manager.count_tokens()
        token_limit = await self._get_token_limit(initial_tokens)
        summary_tokens = min(int(token_limit * _SUMMARY_FRACTION), _MAX_SUMMARY_TOKENS)

        def get_retained_tokens(fraction: float, max_tokens: int) -> int:
            token_count = int(max_tokens * fraction) - self._setup_tokens - summary_tokens
            if trigger == "overflow":  # the exceeded limit may be in bytes, far below the window
                token_count = min(
                    token_count, int((initial_tokens - self._setup_tokens) * fraction)
                )
            return token_count // size_divisor

        plan = compaction.plan_compaction(
            self._session.entries,
            self._settings.defaults.keep_recent_messages,
            get_retained_tokens(_MAX_RETAINED_FRACTION, token_limit),
            get_retained_tokens(_URGENT_FRACTION, manager.context_window),
            should_keep_pending_input=trigger != "user",
            can_truncate=trigger != "threshold",
        )
        if not plan:
            return False
        targets = await self._list_summary_targets()
        for index, target in enumerate(targets):
            is_last_target = index == len(targets) - 1
            should_use_cache = trigger != "overflow" and self._has_cached_prefix(
                target, summary_tokens
            )
            try:
                summary = await self._request_summary(
                    target,
                    plan.dropped_entries,
                    summary_tokens,
                    commit_entry,
                    should_use_cache=should_use_cache,
                    is_last_target=is_last_target,
                )
                break
            except (ProviderError, UsageError) as error:
                if is_last_target:
                    raise
                self._frontend.show_event(Notice(f"Could not summarise: {error}"))
        commit_entry(compaction.complete_compaction(plan, summary))
        final_size_text = format_count(manager.count_tokens(), "token")
        message = f"Compacted about {initial_tokens:,} tokens to {final_size_text}"
        self._frontend.show_event(Notice(f"{message}; {target} wrote the summary.", warning=False))
        return True

    @property
    def _setup_tokens(self) -> int:
        """The estimated size of the system prompt and the tool declarations."""
        if (setup_seq := self._session.info.setup_seq) != self._cached_setup_seq:
            setup = find_latest_entry(self._session.entries, SetupEntry)
            self._cached_setup_seq = setup_seq
            self._cached_setup_tokens = estimate_tokens(msgspec.json.encode(setup))
        return self._cached_setup_tokens

    async def _get_token_limit(self, token_count: int) -> int:
        """Return the context window or, if lower, the input size at which the price rises.

        Prices are loaded only when `token_count` approaches the lowest relevant tier.
        """
        manager = self._target_manager
        is_near_tier = token_count >= _MIN_PRICE_TIER_TOKENS * _PRICE_TIER_FRACTION
        if self._price_tier_tokens is None and is_near_tier:
            price = (await model_catalog.load_metadata(manager.target)).price
            tier_starts = (
                start
                for (_, lower_rate), (start, rate) in pairwise(price.input if price else ())
                if start >= _MIN_PRICE_TIER_TOKENS and rate > lower_rate
            )
            self._price_tier_tokens = next(tier_starts, 0)
        window = manager.context_window
        return min(window, self._price_tier_tokens or window)

    def _count_pending_tokens(self) -> int:
        from segue.context.compaction import estimate_entry_tokens, get_pending_input

        return sum(map(estimate_entry_tokens, get_pending_input(self._session.entries)))

    def _is_filled_by_input(self, max_tokens: int) -> bool:
        """Return whether pending input exceeds `_URGENT_FRACTION` of `max_tokens` minus setup."""
        available_tokens = max_tokens - self._setup_tokens
        return self._count_pending_tokens() > available_tokens * _URGENT_FRACTION > 0

    def _has_cached_prefix(self, target: Target, summary_tokens: int) -> bool:
        """Return whether `target` wrote the last reply and fits the log plus `summary_tokens`."""
        manager = self._target_manager
        return (
            not target.server.is_agent
            and target.origin == manager.target.origin == find_last_origin(self._session.entries)
            and manager.count_tokens() + _INSTRUCTION_TOKENS + summary_tokens
            <= manager.context_window
        )

    async def _confirm_compaction(self, token_count: int, token_limit: int) -> bool:
        if not self._is_interactive:
            return True
        window = self._target_manager.context_window
        status_text = f"The context is {token_count / window:.0%} full."
        if token_limit < window:
            status_text = (
                f"The context has {token_count:,} tokens; prices rise above {token_limit:,}."
            )
        choices = (Choice("y", "Summarise the older messages"), Choice("n", "Not yet"))
        answer = await self._frontend.ask_question(Question(f"{status_text} Compact it?", choices))
        return answer is None or answer.key == "y"

    async def _list_summary_targets(self) -> list[Target]:
        """Return the summary targets in order. The active target is last, to conserve its quota."""
        settings, active_target = self._settings, self._target_manager.target
        targets = []
        if name := settings.compaction.target:
            targets.append(await ensure_target_ready(settings, resolve_target(settings, name)))
        elif not active_target.is_local:
            for fallback in self._target_manager.failover.list_fallbacks(active_target):
                with contextlib.suppress(SegueError):
                    targets.append(await ensure_target_ready(settings, fallback))
        return [*targets, active_target]

    async def _request_summary(
        self,
        target: Target,
        entries: Sequence[Entry],
        max_tokens: int,
        commit_entry: CommitCallback,
        *,
        should_use_cache: bool,
        is_last_target: bool,
    ) -> str:
        from segue.agent.summaries import summarize_cached_prefix, summarize_transcript

        def commit_charge(usage: Usage, cost_usd: float | None) -> None:
            commit_entry(ChargeEntry("summary", usage, cost_usd))

        manager, client = self._target_manager, self._create_reply_client()
        if should_use_cache:
            summary = await summarize_cached_prefix(
                client,
                manager.backend,
                self._session,
                max_bytes=4 * max_tokens,
                on_charge=commit_charge,
            )
            if summary:
                return summary
        defaults, has_fallback = (
            self._settings.defaults,
            not is_last_target or manager.has_fallback(),
        )
        async with client.open_backend(target, has_fallback=has_fallback) as backend:
            window = await backend.fetch_context_window() or defaults.assumed_context_tokens
            if target.origin == manager.target.origin:
                window = min(window, manager.context_window)
            return await summarize_transcript(
                client,
                backend,
                entries,
                context_window=window,
                max_bytes=4 * min(max_tokens, int(window * _SUMMARY_FRACTION)),
                max_cost=defaults.max_cost,
                on_charge=commit_charge,
                frontend=self._frontend,
            )
