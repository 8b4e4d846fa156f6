"""The handoff report, which lists the session content that another target cannot receive."""

import hashlib
from collections.abc import Iterable, Sequence

import msgspec

from segue.core.entries import Entry, MessageEntry
from segue.core.handoff import GRADES, Handoff, HandoffItem
from segue.core.messages import TextPart, ToolResult
from segue.core.text import format_count
from segue.providers.codecs import create_codec
from segue.providers.projection import ItemCategory, Projection
from segue.providers.targets import Target

_CONVERSATION = "conversation"  # the subject of an item that applies to the whole session


def build_handoff_report(
    entries: Sequence[Entry], target: Target, source: Target | None, context_window: int | None
) -> Handoff:
    """Report how `entries` are converted or omitted in a handoff from `source` to `target`.

    The report is derived from the `Projection` that builds requests, so the two are consistent.
    """
    projection = Projection(entries, target, create_codec(target).history_constraints)
    projection.build_view()  # adds results for interrupted calls, which the report must count
    token_count = projection.token_count
    items = [_create_item(category, count) for category, count in projection.item_counts.items()]
    if context_window and projection.setup_tokens > context_window * 0.8:
        detail = (
            f"cannot fit: a window of {context_window:,} tokens leaves no room beside the tools"
        )
        items.append(HandoffItem(_CONVERSATION, 1, "refused", detail))
    elif context_window and token_count > context_window:
        detail = (
            f"is compacted first: about {token_count:,} tokens, for a window of {context_window:,}"
        )
        items.append(HandoffItem(_CONVERSATION, 1, "degraded", detail))
    items.sort(key=lambda item: GRADES.index(item.grade))
    source_capabilities = source.capabilities if source else target.capabilities
    return Handoff(
        source=str(source) if source else None,
        target=str(target),
        grade=items[-1].grade if items else "exact",
        summary=_format_summary(items),
        items=tuple(items),
        gained=tuple(sorted(target.capabilities - source_capabilities)),
        lost=tuple(sorted(source_capabilities - target.capabilities)),
        estimated_tokens=token_count,
        context_window=context_window,
        text_sha256=compute_text_digest(entries),
    )


def compute_text_digest(entries: Iterable[Entry]) -> str:
    """Return the SHA-256 of one JSON line `[role, text]` per text or tool result in `entries`."""
    digest = hashlib.sha256()
    for entry in entries:
        if isinstance(entry, MessageEntry):
            texts = (part.text for part in entry.parts if isinstance(part, TextPart | ToolResult))
            for text in filter(None, texts):
                digest.update(msgspec.json.encode([entry.role, text]) + b"\n")
    return digest.hexdigest()


def _create_item(category: ItemCategory, count: int) -> HandoffItem:
    detail = category.detail or "carried"
    if category.is_omitted:
        detail = f"{'stays' if count == 1 else 'stay'} {detail}"
    return HandoffItem(category.subject, count, category.grade, detail)


def _format_loss(item: HandoffItem) -> str:
    if item.subject == _CONVERSATION:
        return f"the {item.subject} {item.detail}"
    return f"{format_count(item.count, item.subject)} {item.detail}"


def _format_summary(items: Sequence[HandoffItem]) -> str:
    def format_total(subject: str) -> str:
        return format_count(sum(item.count for item in items if item.subject == subject), subject)

    losses = (_format_loss(item) for item in items if item.grade in ("degraded", "refused"))
    prefix = "a summary, " * any(item.subject == "summary" for item in items)
    return "; ".join(
        [f"{prefix}{format_total('message')} and {format_total('tool call')} carried", *losses]
    )
