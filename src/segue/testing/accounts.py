"""Request checks that depend on the account or the gateway instead of the protocol."""

from dataclasses import dataclass, field
from typing import Any

from segue.testing.errors import FakeApiError, reject_unless
from segue.testing.models import get_max_output_tokens, reject_parameter
from segue.testing.script import Request

OUTPUT_LIMIT_FIELDS = (
    "max_tokens", "max_completion_tokens", "max_output_tokens", "generationConfig.maxOutputTokens",
)  # fmt: skip
DEFAULT_RESERVED_TOKENS = 65_536  # Reserved from the balance if a request has no output limit.


@dataclass
class FakeAccount:
    is_verified: bool = True
    tokens_per_minute: int | None = None
    affordable_tokens: int | None = None
    unsupported_parameters: list[str] = field(default_factory=list)  # dotted paths


def check_limits(request: Request, account: FakeAccount) -> None:
    for path in account.unsupported_parameters:
        reject_parameter(_get_body_value(request, path) is not None, path)
    reject_unless(
        account.is_verified or not _get_body_value(request, "reasoning.summary"),
        "Your organization must be verified to generate reasoning summaries.",
        code="unsupported_value",
        param="reasoning.summary",
    )
    limit_field = next((path for path in OUTPUT_LIMIT_FIELDS if _get_body_value(request, path)), "")
    output_limit = _get_body_value(request, limit_field) or 0
    max_output_tokens = get_max_output_tokens(request)
    reject_unless(
        max_output_tokens is None or output_limit <= max_output_tokens,
        f"`{limit_field}` must be less than or equal to `{max_output_tokens}`",
        param=limit_field,
    )
    if (limit := account.tokens_per_minute) is not None and request.tokens + output_limit > limit:
        raise FakeApiError(
            f"Request too large for model `{request.model}` on tokens per minute (TPM): Limit "
            f"{limit}, Requested {request.tokens + output_limit}, please reduce your message "
            "size and try again.",
            413 if request.dialect == "groq" else 429,
            type="tokens",
            code="rate_limit_exceeded",
        )
    reserved_tokens = output_limit or DEFAULT_RESERVED_TOKENS
    if (
        affordable_tokens := account.affordable_tokens
    ) is not None and reserved_tokens > affordable_tokens:
        raise FakeApiError(
            "This request requires more credits, or fewer max_tokens. You requested up to "
            f"{reserved_tokens} tokens, but can only afford {affordable_tokens}.",
            402,
        )


def _get_body_value(request: Request, path: str) -> Any:
    value: Any = request.body
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
