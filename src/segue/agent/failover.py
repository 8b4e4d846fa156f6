"""Selection of the next target after a failure. Only targets that the user approved are used."""

import contextlib
import time

from segue.agent.target_selection import (
    ensure_target_ready,
    list_configured_targets,
    list_models,
    list_ready_targets,
)
from segue.config.settings import Settings
from segue.core.errors import ProviderError, SegueError
from segue.core.events import Choice, Frontend, Notice, Question
from segue.core.traces import RateLimitWindow
from segue.providers.targets import Target, get_readiness_error, resolve_target
from segue.store.database import Database
from segue.store.metrics import get_deadline, set_deadline

_MAX_OFFERED_TARGETS = 8


class FailoverPolicy:
    """Selects fallback targets, and stores the rate limits of targets in `database`."""

    def __init__(
        self, settings: Settings, database: Database, frontend: Frontend, *, is_interactive: bool
    ) -> None:
        """If `is_interactive` is set and no chain is configured, the user selects the fallback."""
        self._settings, self._database, self._frontend = settings, database, frontend
        self._is_interactive = is_interactive
        self._chain = [resolve_target(settings, name) for name in settings.fallback.chain]
        self._attempted_target_names: list[str] = []  # in the current turn
        self._recovery_target: Target | None = None  # the first target abandoned during an outage
        for reason in filter(None, (get_readiness_error(settings, t) for t in self._chain)):
            frontend.show_event(Notice(f"A target in the fallback chain is unusable: {reason}"))

    def begin_turn(self) -> None:
        self._attempted_target_names, self._recovery_target = [], None

    def has_fallback(self, current_target: Target) -> bool:
        """Return whether the turn can fail over from `current_target` without asking the user."""
        if self._chain or not (self._is_interactive and self._settings.defaults.auto_switch):
            return bool(self.list_fallbacks(current_target))
        return str(current_target) not in self._attempted_target_names

    def get_rate_limit_reset(self, target: Target) -> float | None:
        return get_deadline(self._database, _get_rate_limit_key(target))

    def list_fallbacks(self, current_target: Target) -> list[Target]:
        """Return the chain's ready targets, excluding `current_target`.

        Rate-limited targets and those already attempted in this turn are also excluded.
        """
        return [
            target
            for target in self._chain
            if str(target) not in (str(current_target), *self._attempted_target_names)
            and not get_readiness_error(self._settings, target)
            and not self.get_rate_limit_reset(target)
        ]

    def should_fail_over(self, error: ProviderError) -> bool:
        # An invalid key or model on the primary target is reported to the user. On a fallback
        # target it only causes the next fallback to be tried.
        return error.can_fail_over or (
            bool(self._attempted_target_names) and error.kind != "overflow"
        )

    def record_failure(self, target: Target, error: ProviderError) -> None:
        if error.is_outage and self._settings.defaults.retries is None:
            # Without a fallback, the backend has already retried until the outage timeout.
            is_abandoned_early = self.has_fallback(target)
            self._recovery_target = (
                (self._recovery_target or target) if is_abandoned_early else None
            )
        self.record_rate_limit(target, error)

    def record_rate_limit(self, target: Target, error: ProviderError) -> None:
        """Store the reset time of `target` if `error` is a rate limit that specifies one."""
        if error.retry_after_seconds and error.kind in ("quota", "rate_limit"):
            self.set_rate_limit(target, error.retry_after_seconds)

    def set_rate_limit(self, target: Target, seconds: float) -> None:
        set_deadline(self._database, _get_rate_limit_key(target), time.time() + seconds)

    def exclude_target(self, target: Target) -> None:
        self._attempted_target_names.append(str(target))

    async def select_next_target(self, failed_target: Target, reason: str) -> Target | None:
        """Return the target that replaces `failed_target`, or None, and display `reason`.

        If no fallback is usable, the result is a target whose outage may still end.
        """
        if target := await self._select_fallback(failed_target, reason):
            return target
        target, self._recovery_target = self._recovery_target, None
        if target:
            self._frontend.show_event(
                Notice(f"{reason} No fallback remains, so {target} is retried.")
            )
        return target

    async def _select_fallback(self, failed_target: Target, reason: str) -> Target | None:
        self.exclude_target(failed_target)
        if not self._chain:
            return (
                await self._offer_alternatives(failed_target, reason)
                if self._is_interactive
                else None
            )
        for fallback in self.list_fallbacks(failed_target):
            self.exclude_target(fallback)
            try:
                target = await self._replace_unlisted_model(
                    await ensure_target_ready(self._settings, fallback)
                )
            except SegueError as error:
                self._frontend.show_event(Notice(f"Skipping {fallback.name}: {error}"))
            else:
                self._frontend.show_event(Notice(f"{reason} Switching to {target}."))
                return target
        return None

    async def list_alternatives(self, current_target: Target) -> list[Target]:
        if self._chain:
            return self.list_fallbacks(current_target)
        # Probing starts processes, which is justified for a question but not for an error hint.
        settings = self._settings
        ready_targets = (
            await list_ready_targets(settings)
            if self._is_interactive
            else list_configured_targets(settings)
        )
        targets_by_name = {str(target): target for target in ready_targets}
        return [
            target
            for name, target in targets_by_name.items()
            if name not in (str(current_target), *self._attempted_target_names)
            and not self.get_rate_limit_reset(target)
        ]

    async def warn_if_near_limit(self, target: Target, window: RateLimitWindow) -> None:
        """Warn if `window` has reached `quota_warn_percent`, once per window across processes."""
        deadline_key = f"warned {target.origin.endpoint} {target.origin.server} {window.name}"
        is_near_limit = window.used_percent >= self._settings.defaults.quota_warn_percent
        if (
            is_near_limit
            and window.resets_at > time.time()
            and not get_deadline(self._database, deadline_key)
        ):
            set_deadline(self._database, deadline_key, window.resets_at)
            alternatives_text = (
                ", ".join(fallback.name for fallback in await self.list_alternatives(target))
                or "none"
            )
            usage_text = (
                f"{target} has used {window.used_percent:.0f}% of its {window.name} usage limit"
            )
            reset_time = format_reset_time(window.resets_at)
            message = (
                f"{usage_text}, which resets at {reset_time}. Alternatives: {alternatives_text}."
            )
            self._frontend.show_event(Notice(message))

    async def get_recovery_hint(
        self, error: ProviderError, target: Target, session_name: str
    ) -> str:
        """Return a sentence that tells the user how to recover from `error` on `target`."""
        server_name = target.origin.server
        if error.hint:
            return error.hint
        if error.kind == "auth" and not target.server.is_agent:
            key_variable = next(
                iter(target.server.key_variables), f"credential_env of {server_name}"
            )
            return f"Check {key_variable}, or run `segue key {server_name}`."
        if error.kind == "unknown_model":
            return f"`segue models {server_name}` lists its models."
        if error.kind == "overflow":
            retry_command = self._format_retry_command(session_name, "TARGET")
            return f"Reduce the input size, or use a larger context window: {retry_command}."
        alternatives = await self.list_alternatives(target)
        retry_command = self._format_retry_command(
            session_name, alternatives[0].name if alternatives else "TARGET"
        )
        has_reset_time = error.retry_after_seconds and error.kind in ("quota", "rate_limit")
        reset_time = time.time() + (error.retry_after_seconds or 0)
        reset_text = (
            f"The limit resets at {format_reset_time(reset_time)}. " if has_reset_time else ""
        )
        return f"{reset_text}To continue on another target: {retry_command}."

    def _format_retry_command(self, session_name: str, target_name: str) -> str:
        import shlex

        defaults = self._settings.defaults
        if self._is_interactive:
            return f"`/switch {target_name}`"
        if not defaults.auto_save:
            return f"ask again with `--fallback {target_name}`"
        argv = ["segue", "continue", session_name, "Go on.", "--on", target_name]
        argv += ["--yes"] * defaults.yes + ["--no-edit"] * (not defaults.edit)
        argv += ["--sessions-dir", defaults.sessions_dir] if defaults.sessions_dir else []
        return f"`{shlex.join(argv)}`"

    async def _offer_alternatives(self, failed_target: Target, reason: str) -> Target | None:
        ready_targets = (await self.list_alternatives(failed_target))[:_MAX_OFFERED_TARGETS]
        if ready_targets and self._settings.defaults.auto_switch:
            self._frontend.show_event(Notice(f"{reason} Switching to {ready_targets[0]}."))
            return ready_targets[0]
        targets_by_key = {str(number): target for number, target in enumerate(ready_targets, 1)}
        choices = (
            *(Choice(key, target.name) for key, target in targets_by_key.items()),
            Choice("n", "Stop"),
        )
        answer = ready_targets and await self._frontend.ask_question(
            Question("Switch to another target?", choices, reason)
        )
        return targets_by_key.get(answer.key) if answer else None

    async def _replace_unlisted_model(self, target: Target) -> Target:
        default_model, model = target.server.default_model, target.model
        if default_model in ("", model):
            return target
        with contextlib.suppress(ProviderError):
            model_ids = [
                listed_model.id for listed_model in await list_models(self._settings, target)
            ]
            # An alias is listed with a date after it, and a variant without its suffix.
            if model_ids and not any(
                name.startswith(model.partition(":")[0]) for name in model_ids
            ):
                self._frontend.show_event(
                    Notice(f"{target} is no longer listed; using {default_model} instead.")
                )
                return resolve_target(self._settings, target.origin.server)
        return target


def describe_failure(target: Target, error: ProviderError) -> str:
    """Return the message of `error` as a sentence that starts with the name of `target`."""
    return f"{target}: {str(error).rstrip('.')}."


def _get_rate_limit_key(target: Target) -> str:
    return f"limit {target.origin.endpoint} {target}"


def format_reset_time(timestamp: float) -> str:
    is_within_day = timestamp - time.time() < 20 * 3600
    return time.strftime("%H:%M" if is_within_day else "%a %d %b %H:%M", time.localtime(timestamp))
