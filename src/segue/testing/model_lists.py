"""Builds the response of each dialect's model list endpoint."""

import re

from segue.testing.chat.requests import EFFORTS
from segue.testing.errors import reject_unless
from segue.testing.frames import CREATED_TIMESTAMP
from segue.testing.models import CLAUDE_EFFORTS, get_claude_capabilities
from segue.testing.script import Json

MAX_PAGE_SIZE = 1000
OUTPUT_LIMIT = 64_000
WINDOW_FIELDS = {
    "mistral": "max_context_length",
    "openrouter": "context_length",
    "groq": "context_window",
    "vllm": "max_model_len",
}
CLAUDE_THINKING_TYPES = ("adaptive", "enabled", "disabled", "between_tools")


def list_models(
    dialect: str, model_ids: list[str], context_window: int, query: dict[str, str]
) -> Json:
    if dialect == "anthropic":
        after_id = query.get("after_id")
        reject_unless(
            after_id is None or after_id in model_ids, f"after_id: no model named {after_id}"
        )
        start = model_ids.index(after_id) + 1 if after_id else 0
        page = model_ids[start : start + _parse_page_size(query, "limit", 20)]
        return {
            "data": [_describe_claude_model(name, context_window) for name in page],
            "has_more": start + len(page) < len(model_ids),
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
        }
    if dialect == "google":
        token = query.get("pageToken", "0")
        reject_unless(token.isdecimal(), "Invalid page token.")
        end = int(token) + _parse_page_size(query, "pageSize", 50)
        next_page = {"nextPageToken": str(end)} if end < len(model_ids) else {}
        return {
            "models": [
                _describe_gemini_model(name, context_window) for name in model_ids[int(token) : end]
            ],
            **next_page,
        }
    return {
        "object": "list",
        "data": [_describe_openai_model(dialect, name, context_window) for name in model_ids],
    }


def _parse_page_size(query: dict[str, str], name: str, default: int) -> int:
    size = query.get(name, str(default))
    reject_unless(
        size.isdecimal() and 1 <= int(size) <= MAX_PAGE_SIZE,
        f"{name}: Input should be between 1 and {MAX_PAGE_SIZE}",
    )
    return int(size)


def _describe_claude_model(name: str, context_window: int) -> Json:
    capabilities = None
    if model := get_claude_capabilities(name):
        types = {
            thinking_type: {"supported": thinking_type in model.thinking_types}
            for thinking_type in CLAUDE_THINKING_TYPES
        }
        efforts = {level: {"supported": level in model.efforts} for level in CLAUDE_EFFORTS}
        capabilities = {
            "thinking": {"supported": True, "types": types},
            "effort": {"supported": bool(model.efforts), **efforts},
            "image_input": {"supported": True},
            "structured_outputs": {"supported": True},
        }
    return {
        "type": "model",
        "id": name,
        "display_name": name.replace("-", " ").title(),
        "created_at": "2027-01-15T08:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context_window,
        "max_tokens": OUTPUT_LIMIT,
        "capabilities": capabilities,
    }


def _describe_gemini_model(name: str, context_window: int) -> Json:
    supports_chat = "embed" not in name
    return {
        "name": f"models/{name}",
        "displayName": name.replace("-", " ").title(),
        "inputTokenLimit": context_window,
        "outputTokenLimit": OUTPUT_LIMIT,
        "thinking": supports_chat,
        "supportedGenerationMethods": ["generateContent" if supports_chat else "embedContent"],
    }


def _describe_openai_model(dialect: str, name: str, context_window: int) -> Json:
    model: Json = {"id": name, "object": "model", "created": CREATED_TIMESTAMP, "owned_by": dialect}
    if dialect in WINDOW_FIELDS:
        model[WINDOW_FIELDS[dialect]] = context_window
    if dialect == "mistral":
        supports_chat = "embed" not in name
        model["type"] = "base"
        model["capabilities"] = {
            "completion_chat": supports_chat,
            "function_calling": supports_chat,
            "vision": supports_chat and "codestral" not in name,
            "reasoning": "small" in name or "medium" in name,
        }
        model["reasoning_efforts"] = next(
            (
                list(efforts)
                for (effort_dialect, pattern), efforts in EFFORTS.items()
                if effort_dialect == dialect and re.search(pattern, name)
            ),
            None,
        )
    return model
