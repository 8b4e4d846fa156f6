"""Model lists of servers, with context window sizes and prices."""

import asyncio
from typing import Literal

from msgspec import Struct

from segue.agent.target_selection import list_models
from segue.config.settings import Settings
from segue.core.errors import SegueError, UsageError
from segue.core.events import TableOutput
from segue.providers import model_catalog
from segue.providers.model_list import ListedModel, is_chat_model, read_cached_models
from segue.providers.targets import Target, get_readiness_error, resolve_target

ModelListSource = Literal["live", "remembered", "catalog"]

_SOURCE_LABELS: dict[ModelListSource, str] = {
    "live": "live list",
    "remembered": "offline: its last live list",
    "catalog": "offline: the bundled catalog, which may be out of date",
}


class ModelSummary(Struct, frozen=True):
    id: str
    context_window: int | None
    input_price: float | None  # USD per million tokens, at the lowest tier.
    output_price: float | None


class ServerModelList(Struct, frozen=True):
    server: str
    source: ModelListSource
    problem: str | None  # The reason that the live list is unavailable.
    models: list[ModelSummary]


async def fetch_model_lists(settings: Settings, name: str | None) -> list[ServerModelList]:
    """Fetch the model list of server `name`, or of every ready server if `name` is empty.

    An installed agent is queried only if it is named.
    """
    if name:
        model_list = await fetch_model_list(settings, resolve_target(settings, name))
        if model_list.problem and not model_list.models:
            raise SegueError(model_list.problem)
        return [model_list]
    targets = (resolve_target(settings, name) for name in settings.servers)
    ready_targets = [
        candidate
        for candidate in targets
        if not candidate.server.is_agent and not get_readiness_error(settings, candidate)
    ]
    model_lists = await asyncio.gather(
        *(fetch_model_list(settings, target) for target in ready_targets)
    )
    # An unreachable local server is not an error, so it is omitted.
    reachable_lists = [
        model_list
        for model_list, target in zip(model_lists, ready_targets, strict=True)
        if not target.server.local or (model_list.models and model_list.source == "live")
    ]
    if not reachable_lists:
        raise UsageError(
            "No server is ready. Pass a server name, or run `segue doctor` to diagnose."
        )
    return reachable_lists


async def fetch_model_list(settings: Settings, target: Target) -> ServerModelList:
    name, problem = target.origin.server, get_readiness_error(settings, target)
    listed_models: list[ListedModel] = []
    if not problem:
        try:
            listed_models = await list_models(settings, target)
        except SegueError as error:
            problem = f"Cannot fetch the model list of {name}: {str(error).rstrip('.')}."
    source: ModelListSource = "live"
    if problem:
        source, listed_models = "remembered", read_cached_models(target)
    if problem and not listed_models and target.server.prices:
        catalog_ids = await asyncio.to_thread(
            model_catalog.list_priced_models, target.server.prices
        )
        source = "catalog"
        listed_models = [ListedModel(model) for model in catalog_ids if is_chat_model(model)]
    models = await asyncio.to_thread(_add_catalog_metadata, settings, name, listed_models)
    return ServerModelList(name, source, problem, models)


def format_model_list(model_list: ServerModelList) -> list[str | TableOutput]:
    columns = ("Model", "Context", "$/M in", "$/M out")
    table = TableOutput(
        f"{model_list.server} ({_SOURCE_LABELS[model_list.source]})",
        columns,
        [*map(format_model_cells, model_list.models)],
    )
    return [
        *filter(None, [model_list.problem]),
        *([table] if model_list.models or not model_list.problem else []),
    ]


def format_model_cells(model: ModelSummary) -> tuple[str, str, str, str]:
    window_text = f"{model.context_window:,}" if model.context_window else "unknown"
    return (
        model.id,
        window_text,
        _format_price(model.input_price),
        _format_price(model.output_price),
    )


def _format_price(price_usd: float | None) -> str:
    return "unknown" if price_usd is None else f"{price_usd:.4g}"


def _add_catalog_metadata(
    settings: Settings, server: str, listed_models: list[ListedModel]
) -> list[ModelSummary]:
    provider = settings.servers[server].prices
    metadata_by_id = (
        model_catalog.look_up_metadata(provider, [model.id for model in listed_models])
        if provider
        else {}
    )
    models = []
    for model in listed_models:
        metadata = metadata_by_id.get(model.id, model_catalog.ModelMetadata())
        default_price = 0.0 if resolve_target(settings, server, model.id).is_local else None
        prices = (
            (metadata.price.input[0][1], metadata.price.output[0][1])
            if metadata.price
            else (default_price, default_price)
        )
        models.append(
            ModelSummary(model.id, model.context_window or metadata.context_window, *prices)
        )
    return models
