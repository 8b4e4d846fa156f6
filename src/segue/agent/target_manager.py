"""The active backend of a session, and handoffs to other targets."""

from collections.abc import Callable

from segue.agent.failover import FailoverPolicy, format_reset_time
from segue.agent.target_selection import preview_handoff, require_known_price
from segue.backends import create_backend
from segue.config.settings import Settings
from segue.core.entries import SwitchEntry
from segue.core.errors import ProviderError, SegueError
from segue.core.events import Frontend, HandedOff
from segue.core.handoff import Handoff
from segue.providers.targets import Target
from segue.store.sessions import SessionLog


class TargetManager:
    """Owns the active backend, and replaces it on a switch or a failover."""

    def __init__(
        self,
        target: Target,
        *,
        session: SessionLog,
        settings: Settings,
        frontend: Frontend,
        failover: FailoverPolicy,
        is_interactive: bool,
    ) -> None:
        """If `is_interactive` is set, a switch is stored as the default target for a resume."""
        self.backend = create_backend(target, settings)
        self.failover = failover
        self.on_backend_change: Callable[[], None] = lambda: None
        self._session, self._settings, self._frontend = session, settings, frontend
        self._is_interactive = is_interactive
        self._handoff_source = session.info.origin  # None while the session has no messages

    @property
    def target(self) -> Target:
        return self.backend.target

    @property
    def context_window(self) -> int:
        """The target's context window in tokens, or `assumed_context_tokens` if it is unknown."""
        return self.backend.context_window or self._settings.defaults.assumed_context_tokens

    def count_tokens(self) -> int:
        """Return the estimated number of input tokens of the session on the active target."""
        return self.backend.count_tokens(self._session.entries)

    def has_fallback(self) -> bool:
        return self.failover.has_fallback(self.target)

    async def preview_handoff(self, target: Target) -> Handoff:
        entries = self._session.entries
        return await preview_handoff(self._settings, entries, self._handoff_source, target)

    async def switch_target(self, target: Target) -> None:
        """Make `target` active. Raises `SegueError` if the handoff exceeds `accept_loss`."""
        await require_known_price(self._settings, target)
        if self._handoff_source not in (None, target.origin):
            handoff = await self.preview_handoff(target)
            if handoff.is_worse_than(accept_loss := self._settings.defaults.accept_loss):
                raise SegueError(
                    f"The handoff to {target} would be {handoff.grade}, worse than {accept_loss}: "
                    f"{handoff.summary}. Select another target, or pass "
                    f"--accept-loss {handoff.grade}."
                )
            selected_origin = target.origin if self._is_interactive else None
            self._session.append(SwitchEntry(handoff, selected_origin))
            self._frontend.show_event(HandedOff(handoff))
        self._handoff_source = target.origin if self._session.info.messages else None
        if target != self.target:
            previous_backend, self.backend = self.backend, create_backend(target, self._settings)
            self.on_backend_change()
            await previous_backend.close()

    async def begin_turn(self) -> None:
        """Fail over if the target is rate limited, and record any handoff since the last turn."""
        self.failover.begin_turn()
        if reset_time := self.failover.get_rate_limit_reset(self.target):
            if self.failover.list_fallbacks(self.target):
                reason = f"{self.target} is rate limited until {format_reset_time(reset_time)}."
                await self._switch_to_fallback(reason)
            else:  # the request is sent anyway, and stores the limit again if it still applies
                self.failover.set_rate_limit(self.target, 0)
        await self.switch_target(self.target)
        if self.target.is_local:  # its context window may be small, and the query is cheap
            await self.backend.fetch_context_window()

    def record_prompt(self) -> None:
        """Make the active target the source of the next handoff, after a prompt is stored."""
        self._handoff_source = self.target.origin

    async def fail_over(self, error: ProviderError, reason: str) -> bool:
        """Switch to a fallback after `error`, showing `reason`. Return False if there is none."""
        self.failover.record_failure(self.target, error)
        return self.failover.should_fail_over(error) and await self._switch_to_fallback(reason)

    async def warn_if_near_limit(self) -> None:
        for window in self.backend.usage_windows:
            await self.failover.warn_if_near_limit(self.target, window)

    async def close(self) -> None:
        await self.backend.close()

    async def _switch_to_fallback(self, reason: str) -> bool:
        while target := await self.failover.select_next_target(self.target, reason):
            try:
                await self.switch_target(target)
            except SegueError as error:
                reason = str(error)
                self.failover.exclude_target(target)
            else:
                return True
        return False
