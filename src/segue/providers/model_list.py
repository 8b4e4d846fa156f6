"""Retrieval and caching of a server's model list."""

import contextlib
import re
from collections.abc import AsyncIterator

import msgspec

from segue.config.settings import Effort
from segue.core.errors import ProviderError
from segue.core.messages import Json
from segue.host.cache import read_cache, write_cache
from segue.providers.client import ProviderClient
from segue.providers.codecs.base import quote_url_segment
from segue.providers.model_profiles import EFFORTS
from segue.providers.targets import Target

_MAX_PAGES = 20
_WINDOW_FIELDS = (
    "max_input_tokens", "inputTokenLimit", "max_context_length", "context_length", "context_window",
    "max_model_len",
)  # fmt: skip
_NON_CHAT_MODELS = (
    r"embed|whisper|\btts\b|dall-e|moderation|transcri|realtime|rerank|guard|orpheus|\bimage\b|\baudio\b"
    r"|\bsora\b|\blive\b|\bocr\b|^(davinci|babbage|imagen|veo)"
)


class ListedModel(msgspec.Struct, frozen=True):
    id: str
    context_window: int | None = None
    reasoning_efforts: tuple[Effort, ...] = ()


def is_chat_model(model: str) -> bool:
    return not re.search(_NON_CHAT_MODELS, model.lower())


async def fetch_models(client: ProviderClient) -> list[ListedModel]:
    try:
        rows = [row async for row in _fetch_model_rows(client) if _supports_chat(row)]
        models = [msgspec.convert(_extract_model_fields(row), ListedModel) for row in rows]
    except (ValueError, TypeError, LookupError, AttributeError):
        message = f"the server's model list is malformed (server {client.target.origin.server!r})"
        raise ProviderError("rejected", message) from None
    models = [model for model in models if is_chat_model(model.id)]
    write_cache(_get_cache_name(client.target), models)
    return models


def read_cached_models(target: Target) -> list[ListedModel]:
    """Return the cached model list of the server of `target`, without sending a request."""
    return read_cache(_get_cache_name(target), list[ListedModel]) or []


async def fetch_ollama_context_window(client: ProviderClient) -> int | None:
    """Return the context window with which Ollama loaded the model of `client`, or None.

    The loaded context window is often much smaller than the model's maximum.
    """
    base_url, model = client.target.url.removesuffix("/v1"), client.target.model
    for should_load_model in (False, True):
        if should_load_model:
            await client.request_json(f"{base_url}/api/generate", {"model": model, "stream": False})
        with contextlib.suppress(TypeError, LookupError, AttributeError, ValueError):
            for row in (await client.request_json(f"{base_url}/api/ps"))["models"]:
                if row["name"].lower() in (model.lower(), f"{model.lower()}:latest"):
                    return int(row["context_length"])
    return None


async def _fetch_model_rows(client: ProviderClient) -> AsyncIterator[Json]:
    protocol, cursor = client.target.server.protocol, None
    for _ in range(_MAX_PAGES):
        url = client.codec.build_url("/models")
        if protocol == "anthropic":
            url += "?limit=1000" + (f"&after_id={quote_url_segment(cursor)}" if cursor else "")
        elif protocol == "gemini":
            url += "?pageSize=1000" + (f"&pageToken={quote_url_segment(cursor)}" if cursor else "")
        page = await client.request_json(url)
        for row in page.get("data") or page.get("models") or ():
            yield row
        cursor = page.get("nextPageToken") or (page.get("has_more") and page.get("last_id"))
        if not cursor or protocol not in ("anthropic", "gemini"):
            return


def _supports_chat(row: Json) -> bool:
    capabilities = row.get("capabilities")
    if isinstance(capabilities, dict) and capabilities.get("completion_chat") is False:
        return False
    return "generateContent" in row.get("supportedGenerationMethods", ["generateContent"])


def _extract_model_fields(row: Json) -> Json:
    return {
        "id": (row.get("id") or row["name"]).removeprefix("models/"),
        "context_window": next((row[field] for field in _WINDOW_FIELDS if row.get(field)), None),
        "reasoning_efforts": [e for e in EFFORTS if e in (row.get("reasoning_efforts") or ())],
    }


def _get_cache_name(target: Target) -> str:
    return f"models-{target.origin.endpoint}.json"
