"""Request adjustments derived from provider errors, cached per endpoint and model."""

import time
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from segue.config.settings import Effort
from segue.host.cache import read_cache, write_cache
from segue.providers.targets import Target

_MAX_PENDING_ADJUSTMENTS = 6  # for one request
MIN_MAX_TOKENS = 256  # a lower cap is too small for a useful reply
CHAT_CAP_FIELDS = ("max_tokens", "max_completion_tokens")
CAP_FIELDS = (*CHAT_CAP_FIELDS, "max_output_tokens", "generationConfig.maxOutputTokens")


class RequestAdjustment(Struct, frozen=True, omit_defaults=True):
    """One change to the requests for a model, valid until `expires_at`.

    The kind `max_tokens` limits the reply to `limit` tokens; `total_tokens` limits the prompt plus
    the reply.
    """

    kind: Literal["omit", "efforts", "max_tokens_field", "max_tokens", "total_tokens"]
    description: str
    expires_at: float
    parameter: str = ""  # a dotted path in the request body
    efforts: tuple[Effort, ...] = ()
    limit: int = 0
    reasoning: str = ""  # if set, it applies only at this `reasoning` setting


class AdjustmentCache:
    """The adjustments for one target. Each is cached only after an adjusted request succeeds."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._cache_name = f"adjustments-{target.origin.endpoint}.json"
        self._cache_key = f"{target.origin.protocol} {target.model}"
        self._confirmed_adjustments = self._read_cache().get(self._cache_key, [])
        self._pending_adjustments: list[RequestAdjustment] = []

    def get_adjusted_target(self, prompt_tokens: int) -> Target:
        target = self._target
        for adjustment in _remove_expired_adjustments(
            _merge_adjustments(self._confirmed_adjustments, self._pending_adjustments)
        ):
            target = _apply_adjustment(target, adjustment, prompt_tokens)
        return target

    def add_first_effective_adjustment(
        self, candidates: Iterable[RequestAdjustment], prompt_tokens: int
    ) -> RequestAdjustment | None:
        """Add the first of `candidates` that changes the request to the pending adjustments.

        If there is none, discard all pending adjustments and return None.
        """
        current_target = self.get_adjusted_target(prompt_tokens)
        pending_kinds = {adjustment.kind for adjustment in self._pending_adjustments}
        if len(self._pending_adjustments) < _MAX_PENDING_ADJUSTMENTS:
            for adjustment in candidates:
                if adjustment.kind == "max_tokens_field" and adjustment.kind in pending_kinds:
                    continue  # both field names have been rejected
                if _apply_adjustment(current_target, adjustment, prompt_tokens) != current_target:
                    self._pending_adjustments.append(adjustment)
                    return adjustment
        self._pending_adjustments = []
        return None

    def confirm_pending_adjustments(self) -> None:
        if self._pending_adjustments:
            self._store_adjustments(
                _merge_adjustments(self._confirmed_adjustments, self._pending_adjustments)
            )

    def discard_caps(self) -> None:
        """Remove the cached token caps, so that the next request tests the provider's limits."""
        cap_kinds = ("max_tokens", "total_tokens")
        self._store_adjustments(
            [
                adjustment
                for adjustment in self._confirmed_adjustments
                if adjustment.kind not in cap_kinds
            ]
        )

    def _store_adjustments(self, adjustments: list[RequestAdjustment]) -> None:
        self._confirmed_adjustments, self._pending_adjustments = adjustments, []
        cache = self._read_cache() | {self._cache_key: adjustments}
        write_cache(self._cache_name, {key: entries for key, entries in cache.items() if entries})

    def _read_cache(self) -> dict[str, list[RequestAdjustment]]:
        cache = read_cache(self._cache_name, dict[str, list[RequestAdjustment]]) or {}
        return {key: _remove_expired_adjustments(entries) for key, entries in cache.items()}


def _remove_expired_adjustments(
    adjustments: Iterable[RequestAdjustment],
) -> list[RequestAdjustment]:
    return [adjustment for adjustment in adjustments if adjustment.expires_at > time.time()]


def _merge_adjustments(
    older_adjustments: list[RequestAdjustment], newer_adjustments: list[RequestAdjustment]
) -> list[RequestAdjustment]:
    """Merge both lists; `newer_adjustments` replace those of the same kind, except for "omit"."""
    adjustments_by_key = {
        (adjustment.parameter, adjustment.reasoning)
        if adjustment.kind == "omit"
        else adjustment.kind: adjustment
        for adjustment in (*older_adjustments, *newer_adjustments)
    }
    return list(adjustments_by_key.values())


def _apply_adjustment(target: Target, adjustment: RequestAdjustment, prompt_tokens: int) -> Target:
    server, parameter = target.server, adjustment.parameter
    match adjustment.kind:
        case _ if adjustment.reasoning not in ("", str(target.reasoning)):
            return target
        case "omit" if parameter == "stream":
            return replace(target, server=replace(server, stream=False))
        case "omit" if parameter in CAP_FIELDS and target.has_explicit_max_tokens:
            return target
        case "omit":
            return replace(target, omitted_parameters=target.omitted_parameters | {parameter})
        case "efforts" if adjustment.efforts:
            return replace(target, profile=replace(target.profile, efforts=adjustment.efforts))
        case "max_tokens_field":
            return replace(target, server=replace(server, max_tokens_field=parameter))
        case "max_tokens" | "total_tokens":
            limit = adjustment.limit - (prompt_tokens if adjustment.kind == "total_tokens" else 0)
            # Below the minimum the cap is unchanged: the request fails unless the limit was raised.
            if limit >= MIN_MAX_TOKENS:
                return replace(target, max_tokens=min(limit, target.max_tokens or limit))
    return target
