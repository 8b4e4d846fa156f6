"""Expected failures. A message states the cause and, where known, how to fix it."""

from typing import Literal

_MAX_RETRY_AFTER_SECONDS = 31 * 86400  # upper bound for any rate-limit reset
# The parts of a `CallDeniedError` message are a stored format: saved tool results contain them.
_USER_DENIAL = "the user said no."
_COMMENT_PREFIX = " They said: "
_DENIAL_PREFIX = "Not permitted: "
_DENIAL_SUFFIX = (
    " Do not try to get the same effect in another way."
    " Go on without it, or tell the user what you need."
)

FailureKind = Literal[
    "transient",  # retryable: overload, a truncated or idle stream, malformed model output
    "rate_limit",
    "quota",  # the balance or usage limit is exhausted; a short delay does not help
    "auth",
    "unknown_model",
    "overflow",  # the request does not fit the context window
    "stale_reasoning",  # the provider rejected signed or encrypted reasoning
    "no_images",  # the model accepts only text
    "rejected",
]


class SegueError(Exception):
    exit_status = 1


class UsageError(SegueError):
    """A flag, a setting or an input file is invalid."""

    exit_status = 2


class StoreError(SegueError):
    """The session store cannot be read or written."""


class BudgetError(SegueError):
    """The session's cost has reached `max_cost`."""

    exit_status = 3


class SchemaError(SegueError):
    """The model's `answer` did not match the requested schema in any attempt."""

    def __init__(self, message: str, answer: str) -> None:
        super().__init__(message)
        self.answer = answer


class IncompleteReplyError(SegueError):
    """A request to `target_name` ended with `stop_reason` instead of a complete answer."""

    def __init__(self, target_name: str, stop_reason: str) -> None:
        super().__init__(f"{target_name} ended early: {stop_reason}.")
        self.stop_reason = stop_reason


class ToolError(SegueError):
    """A tool call failed. The message is returned to the model as the call's result."""


class PermissionDeniedError(ToolError):
    """The permission gate denied a tool call."""

    def __init__(self, message: str, *, needs_approval: bool = False) -> None:
        super().__init__(message)
        # Whether approval was required, but the frontend cannot prompt.
        self.needs_approval = needs_approval


class CallDeniedError(PermissionDeniedError):
    """A denial by the mode, a rule or the user. The message is `reason` plus advice."""

    def __init__(self, reason: str, *, needs_approval: bool = False) -> None:
        super().__init__(f"{_DENIAL_PREFIX}{reason}{_DENIAL_SUFFIX}", needs_approval=needs_approval)
        self.reason = reason


def format_user_denial(comment: str) -> str:
    """Return the reason for a call that the user denied, quoting `comment` unless it is blank."""
    comment = comment.strip()
    return f'{_USER_DENIAL}{_COMMENT_PREFIX}"{comment}"' if comment else _USER_DENIAL


def describe_stored_denial(result_text: str) -> str | None:
    """Return the reason in a denied call's `result_text`, addressed to the user; else None.

    This decodes the message of `CallDeniedError`, because a stored tool result has only its text.
    """
    if not result_text.startswith(_DENIAL_PREFIX):
        return None
    reason = result_text.removeprefix(_DENIAL_PREFIX).removesuffix(_DENIAL_SUFFIX)
    if not reason.startswith(_USER_DENIAL):
        return reason
    comment = reason.removeprefix(_USER_DENIAL).removeprefix(_COMMENT_PREFIX)
    return f"you said no. {comment}".rstrip()


class ProviderError(SegueError):
    """A request to a model failed. `kind` classifies the failure."""

    def __init__(
        self,
        kind: FailureKind,
        message: str,
        *,
        retry_after_seconds: float | None = None,
        is_retryable: bool | None = None,
        context_window: int | None = None,
        status: int | None = None,
        is_outage: bool = False,
        is_unreachable: bool = False,
        can_fail_over: bool = False,
        exceeds_token_rate: bool = False,
        parameter: str = "",
        hint: str = "",
    ) -> None:
        super().__init__(message)
        self.kind = kind
        # Set only if the provider specified a delay.
        self.retry_after_seconds = retry_after_seconds and min(
            retry_after_seconds, _MAX_RETRY_AFTER_SECONDS
        )
        self.context_window = context_window  # for an overflow, if the provider reported it
        self.is_retryable = (
            kind in ("transient", "rate_limit") if is_retryable is None else is_retryable
        )
        self.status = status  # the HTTP status code
        self.is_outage = is_outage  # the service is down or throttled, and is expected to recover
        self.is_unreachable = is_unreachable  # no connection to its URL has succeeded yet
        # Whether another target may succeed where this one failed.
        self.can_fail_over = can_fail_over or kind in ("transient", "rate_limit", "quota")
        self.exceeds_token_rate = exceeds_token_rate  # one request exceeds a per-minute limit
        self.parameter = parameter  # the rejected request parameter, if the provider reported one
        self.hint = hint  # replaces the default hint for `kind`
