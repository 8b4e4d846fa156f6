"""Model prices and context window sizes.

The data comes from genai-prices, which is slow to import, so each model's metadata is cached.
"""

import asyncio
import os
import time
from collections.abc import Iterable
from importlib.machinery import PathFinder
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from segue.core.messages import Usage
from segue.host.cache import read_cache, write_cache
from segue.providers.targets import Target

_SECONDS_PER_WEEK = 7 * 86400
_ONE_HOUR_CACHE_SETTINGS = ("anthropic", "1h")  # a cache write costs twice the input price

# Dollars per million tokens, for requests with more input tokens than each threshold.
PriceTiers = tuple[tuple[int, float], ...]


class ModelPrice(Struct, frozen=True):
    input: PriceTiers
    output: PriceTiers
    cache_read: PriceTiers = ()
    cache_write: PriceTiers = ()

    def compute_cost(self, usage: Usage) -> float:
        cache_read_tokens = min(usage.cache_read_tokens, usage.input_tokens)
        cache_write_tokens = min(usage.cache_write_tokens, usage.input_tokens - cache_read_tokens)
        amounts = (
            (self.input, usage.input_tokens - cache_read_tokens - cache_write_tokens),
            (self.cache_read or self.input, cache_read_tokens),
            (self.cache_write or self.input, cache_write_tokens),
            (self.output, usage.output_tokens),
        )
        return (
            sum(_select_rate(tiers, usage.input_tokens) * tokens for tiers, tokens in amounts) / 1e6
        )


class ModelMetadata(Struct, frozen=True):
    context_window: int | None = None
    price: ModelPrice | None = None


class _MetadataCache(Struct):
    version: str = field(name="stamp")
    models: dict[str, ModelMetadata] = {}


def get_cached_metadata(target: Target) -> ModelMetadata | None:
    """Return the metadata of `target` without importing the catalog, or None on a cache miss."""
    if not target.server.prices:
        return _apply_overrides(target, ModelMetadata())
    metadata = _read_current_cache().models.get(f"{target.server.prices}/{target.model}")
    return metadata and _apply_overrides(target, metadata)


async def load_metadata(target: Target) -> ModelMetadata:
    if cached_metadata := get_cached_metadata(target):
        return cached_metadata
    metadata_by_model = await asyncio.to_thread(
        look_up_metadata, target.server.prices, [target.model]
    )
    return _apply_overrides(target, metadata_by_model[target.model])


def look_up_metadata(provider: str, models: Iterable[str]) -> dict[str, ModelMetadata]:
    cache = _read_current_cache()
    keys = {model: f"{provider}/{model}" for model in models}
    if missing_keys := {model: key for model, key in keys.items() if key not in cache.models}:
        cache.models.update(
            {key: _read_catalog_metadata(provider, model) for model, key in missing_keys.items()}
        )
        write_cache("prices.json", cache)
    return {model: cache.models[key] for model, key in keys.items()}


def list_priced_models(provider: str) -> list[str]:
    """Return the catalog's model ids for `provider`, as a fallback for its model list endpoint."""
    catalog_provider = _find_provider(provider)
    return (
        [model.id for model in catalog_provider.models if not model.deprecated]
        if catalog_provider
        else []
    )


def _apply_overrides(target: Target, metadata: ModelMetadata) -> ModelMetadata:
    prices = target.prices or ((0.0, 0.0) if target.is_local else None)
    price = ModelPrice(((0, prices[0]),), ((0, prices[1]),)) if prices else metadata.price
    if (
        price
        and not prices
        and (target.server.protocol, target.server.cache_ttl) == _ONE_HOUR_CACHE_SETTINGS
    ):
        price = replace(price, cache_write=tuple((start, 2 * rate) for start, rate in price.input))
    return ModelMetadata(target.context_window or metadata.context_window, price)


def _read_current_cache() -> _MetadataCache:
    # Prices change with a package upgrade, and some also change by date.
    package = PathFinder.find_spec("genai_prices")
    installed_mtime_ns = os.stat(package.origin).st_mtime_ns if package and package.origin else 0
    version = f"{installed_mtime_ns}-{int(time.time() // _SECONDS_PER_WEEK)}"
    cache = read_cache("prices.json", _MetadataCache)
    return cache if cache and cache.version == version else _MetadataCache(version)


def _find_provider(name: str) -> Any:
    from genai_prices.data import providers

    return next((provider for provider in providers if provider.id == name), None)


def _read_catalog_metadata(provider_name: str, model: str) -> ModelMetadata:
    from datetime import UTC, datetime

    from genai_prices.data import providers

    provider = _find_provider(provider_name)
    if not (
        catalog_model := provider and provider.find_model(model.lower(), all_providers=providers)
    ):
        return ModelMetadata()
    # Some prices vary by hour. Using the highest makes the estimate an upper bound for max_cost.
    hourly_prices = [
        catalog_model.get_prices(datetime.now(UTC).replace(hour=hour)) for hour in range(24)
    ]
    prices = max(hourly_prices, key=lambda p: _convert_tiers(getattr(p, "output_mtok", None)))
    kinds = ("input", "output", "cache_read", "cache_write")
    price = ModelPrice(*(_convert_tiers(getattr(prices, f"{kind}_mtok", None)) for kind in kinds))
    return ModelMetadata(
        catalog_model.context_window, price if price.input and price.output else None
    )


def _convert_tiers(price: Any) -> PriceTiers:
    if price is None:
        return ()
    upper_tiers = [(tier.start, float(tier.price)) for tier in getattr(price, "tiers", ())]
    return ((0, float(getattr(price, "base", price))), *upper_tiers)


def _select_rate(tiers: PriceTiers, input_tokens: int) -> float:
    return next(rate for start, rate in reversed(tiers) if input_tokens > start or not start)
