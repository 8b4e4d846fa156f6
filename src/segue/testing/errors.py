"""Creates errors with each provider's HTTP status, body structure and message text."""

import math

from segue.testing.dialects import OPENAI_DIALECTS
from segue.testing.script import Fault, Json, Request

GOOGLE_RPC_TYPE_PREFIX = "type.googleapis.com/google.rpc."
ANTHROPIC_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
GOOGLE_STATUSES = {404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}
QUOTA_MESSAGE = "You exceeded your current quota, please check your plan and billing details."
DEFAULT_OVERFLOW_MESSAGE = (
    "This model's maximum context length is {limit} tokens. However, you requested {count} "
    "tokens. Please reduce the length of the messages or completion."
)
OVERFLOW_MESSAGES = {
    "anthropic": "prompt is too long: {count} tokens > {limit} maximum",
    "google": "The input token count ({count}) exceeds the maximum number of tokens allowed "
    "({limit}).",
    "openrouter": "This endpoint's maximum context length is {limit} tokens. However, you "
    "requested about {count} tokens ({count} of text input). Please reduce the length of either "
    "one.",
    "mistral": "Prompt contains {count} tokens and 0 draft tokens, too large for model with "
    "{limit} maximum context length",
    "groq": "Please reduce the length of the messages or completion.",
    "ollama": "prompt too long; exceeded max context length by {excess} tokens",
    "llamacpp": "request ({count} tokens) exceeds the available context size ({limit} tokens), "
    "try increasing it",
    "lmstudio": "The number of tokens to keep from the initial prompt is greater than the context "
    "length. Try to load the model with a larger context length, or provide a shorter input",
}


class FakeApiError(Exception):
    """An error response. `fields`, such as `code` and `param`, are added to the error object."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        headers: dict[str, str] | None = None,
        **fields: object,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.headers = headers or {}
        self.fields = fields


def reject_unless(condition: object, message: str, **fields: object) -> None:
    if not condition:
        raise FakeApiError(message, 400, None, **fields)


def create_error_body(request: Request, error: FakeApiError) -> Json:
    message, status, fields = error.message, error.status, error.fields
    if request.protocol == "anthropic":
        error_type = ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else None)
        error_object = {"type": error_type or "invalid_request_error", "message": message}
        return {"type": "error", "error": error_object, "request_id": "req_011Scripted"}
    if request.dialect == "google":
        status_name = GOOGLE_STATUSES.get(status, "INVALID_ARGUMENT")
        details = {"details": fields["details"]} if "details" in fields else {}
        return {"error": {"code": status, "message": message, "status": status_name, **details}}
    if request.dialect == "openrouter":
        if not fields.get("upstream"):
            return {"error": {"message": message, "code": status}}
        wrapper = {"message": "Provider returned error", "code": status}
        return {"error": {**wrapper, "metadata": {"raw": message, "provider_name": "Upstream"}}}
    error_type = "server_error" if status >= 500 else "invalid_request_error"
    body: Json = {"message": message, "type": error_type, "param": None, "code": None, **fields}
    if request.dialect == "mistral":
        if "detail" in body:
            body["message"] = {"detail": body.pop("detail")}
        return {"detail": message} if status == 401 else {"object": "error", **body}
    if request.dialect == "deepseek":
        body["code"] = body["type"]
    if request.dialect in ("llamacpp", "vllm"):
        body["code"] = status
    return {"error": body}


def create_invalid_key_error(dialect: str, key: str) -> FakeApiError:
    if dialect == "google":
        error_info = {
            "@type": GOOGLE_RPC_TYPE_PREFIX + "ErrorInfo",
            "reason": "API_KEY_INVALID",
            "domain": "googleapis.com",
        }
        return FakeApiError("API key not valid. Please pass a valid API key.", details=[error_info])
    if dialect == "azure":
        message = "Access denied due to invalid subscription key or wrong API endpoint."
        return FakeApiError(message, 401, code="401")
    messages = {
        "anthropic": "invalid x-api-key",
        "openai": f"Incorrect API key provided: {key}. You can find your API key at "
        "https://platform.openai.com/account/api-keys.",
        "openrouter": "Missing Authentication header",
        "deepseek": f"Authentication Fails, Your api key: ****{key[-4:]} is invalid",
    }
    return FakeApiError(messages.get(dialect, "Invalid API Key"), 401, code="invalid_api_key")


def create_overflow_error(request: Request, limit: int) -> FakeApiError:
    token_count = max(request.tokens, limit + 1)
    message = OVERFLOW_MESSAGES.get(request.dialect, DEFAULT_OVERFLOW_MESSAGE)
    message = message.format(count=token_count, limit=limit, excess=token_count - limit)
    if request.dialect == "llamacpp":
        error_type = "exceed_context_size_error"
        return FakeApiError(message, type=error_type, n_prompt_tokens=token_count, n_ctx=limit)
    if request.dialect not in OPENAI_DIALECTS:
        return FakeApiError(message)
    if request.protocol == "chat":
        return FakeApiError(message, code="context_length_exceeded", param="messages")
    message = (
        "Your input exceeds the context window of this model. "
        "Please adjust your input and try again."
    )
    return FakeApiError(message, code="context_length_exceeded", param="input")


def create_rate_limit_error(request: Request, fault: Fault) -> FakeApiError:
    retry_seconds = fault.retry_after
    if request.dialect == "google":
        return _create_google_quota_error(
            "GenerateRequestsPerMinutePerProjectPerModel", retry_seconds
        )
    headers = {"retry-after": f"{retry_seconds:g}"}
    if request.dialect in OPENAI_DIALECTS:
        headers = {
            "retry-after": str(math.ceil(retry_seconds)),
            "retry-after-ms": f"{retry_seconds * 1000:.0f}",
        }
    if request.dialect == "openrouter":
        raw_message = f"{request.model} is temporarily rate-limited upstream. Please retry shortly."
        return FakeApiError(raw_message, 429, headers, upstream=True)
    code = "RateLimitReached" if request.dialect == "azure" else "rate_limit_exceeded"
    message = f"Rate limit reached for {request.model}. Please try again in {retry_seconds:g}s."
    return FakeApiError(message, 429, headers, type="rate_limit_error", code=code)


def create_quota_error(request: Request, fault: Fault) -> FakeApiError:
    if request.dialect == "google":
        return _create_google_quota_error(
            "GenerateRequestsPerDayPerProjectPerModel", fault.retry_after
        )
    if request.dialect in OPENAI_DIALECTS:
        return FakeApiError(
            QUOTA_MESSAGE, 429, type="insufficient_quota", code="insufficient_quota"
        )
    messages = {
        "anthropic": "Your credit balance is too low to access the Anthropic API.",
        "openrouter": "Insufficient credits. Add more using https://openrouter.ai/settings/credits",
    }
    return FakeApiError(messages.get(request.dialect, "Insufficient Balance"), 402)


def create_overloaded_error(request: Request) -> FakeApiError:
    if request.protocol == "anthropic":
        return FakeApiError("Overloaded", 529)
    return FakeApiError("The model is overloaded. Please try again later.", 503)


def _create_google_quota_error(quota_id: str, retry_seconds: float) -> FakeApiError:
    details = [
        {
            "@type": GOOGLE_RPC_TYPE_PREFIX + "QuotaFailure",
            "violations": [{"quotaId": quota_id, "quotaValue": "50"}],
        },
        {"@type": GOOGLE_RPC_TYPE_PREFIX + "RetryInfo", "retryDelay": f"{retry_seconds:g}s"},
    ]
    return FakeApiError(QUOTA_MESSAGE, 429, details=details)
