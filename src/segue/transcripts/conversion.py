"""Converts the fragments parsed from a transcript to session entries."""

import binascii
import contextlib
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from segue.context.compaction import CompactionPlan, complete_compaction
from segue.context.redaction import redact_reply
from segue.core.entries import CompactionEntry, Entry, MessageEntry, RewindEntry
from segue.core.messages import (
    ImagePart,
    ModelOrigin,
    Part,
    StopReason,
    TextPart,
    ToolResult,
    Usage,
    detect_image_type,
)
from segue.core.text import truncate_to_line
from segue.providers.targets import AGENT_DEFAULT_MODEL
from segue.store.damage import MAX_TIMESTAMP
from segue.transcripts.jsonl_reader import MAX_LINE_BYTES, JsonLinesReader

ORIGINATOR = "segue"
INJECTED_CONTEXT_PREFIX = '<segue topic="'

_MAX_TOKENS = 2**36


class EntryFragment(Struct, frozen=True):
    """An entry, or part of a reply. Consecutive parts with equal `position` are merged.

    Positions are non-decreasing. A compaction's `keep_from` is a position here, and so is a
    rewind's `to`, which identifies the first discarded fragment.
    """

    position: int
    timestamp: object
    entry: Entry


def convert_fragments(
    fragments: Iterable[EntryFragment], reader: JsonLinesReader
) -> Iterator[Entry]:
    """Convert `fragments` to entries deterministically, so that a repeated import is detected."""
    positions, entry_time = array("q"), 1.0
    tool_names: dict[str, str] = {}
    for fragment in _merge_reply_fragments(fragments, reader):
        positions.append(fragment.position)
        match entry := fragment.entry:
            case MessageEntry("assistant"):
                tool_names = {call.id: call.name for call in entry.calls}
                stop_reason = (
                    "tool_calls" if tool_names and entry.stop in (None, "end") else entry.stop
                )
                entry = redact_reply(replace(entry, stop=stop_reason or "end"), ())
            case MessageEntry("tool", (ToolResult() as result,)):
                entry = MessageEntry(
                    "tool", (replace(result, name=tool_names.get(result.call_id, "")),)
                )
            case CompactionEntry():
                keep_from = bisect_left(positions, min(entry.keep_from, fragment.position)) + 1
                entry = complete_compaction(
                    CompactionPlan((), replace(entry, keep_from=keep_from)), entry.summary
                )
            case RewindEntry():
                entry = RewindEntry(bisect_left(positions, entry.to))
        entry_time = _parse_timestamp(fragment.timestamp) or entry_time
        yield replace(entry, time=entry_time)


def create_assistant_message(
    agent: str,
    model: object,
    parts: Iterable[Part],
    stop_reason: StopReason | None = None,
    usage: Usage | None = None,
) -> MessageEntry:
    """Return an assistant message with `parts`, attributed to `model` of `agent`.

    The message has no cost, and no `prefix`, so that its reasoning is not replayed.
    """
    model_name = truncate_to_line(model) if isinstance(model, str) else ""
    origin = ModelOrigin(agent, agent, model_name or AGENT_DEFAULT_MODEL)
    return MessageEntry("assistant", tuple(parts), origin, stop_reason, usage=usage)


def create_tool_message(
    call_id: str, content: Iterable[Part], is_error: object = False
) -> MessageEntry:
    parts = tuple(part for part in content if isinstance(part, TextPart | ImagePart))
    return MessageEntry("tool", (ToolResult(call_id, "", parts, is_error is True),))


def create_image_part(data: object) -> ImagePart | TextPart:
    """Return an image part for base64 `data`, or a placeholder if `data` is not an image.

    The media type is detected from the bytes, because providers reject an incorrect one.
    """
    with contextlib.suppress(ValueError):
        if isinstance(data, str) and (
            media_type := detect_image_type(binascii.a2b_base64(data[:16]))
        ):
            return ImagePart(media_type, data)
    return create_placeholder("image")


def create_placeholder(attachment_type: str) -> TextPart:
    return TextPart(f"[An attachment ({attachment_type}) could not be imported.]")


def coerce_to_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def get_token_counts(usage: object, *keys: str) -> list[int]:
    values = (usage.get(key) if isinstance(usage, dict) else 0 for key in keys)
    return [value if type(value) is int and 0 <= value < _MAX_TOKENS else 0 for value in values]


def _merge_reply_fragments(
    fragments: Iterable[EntryFragment], reader: JsonLinesReader
) -> Iterator[EntryFragment]:
    group: list[tuple[EntryFragment, MessageEntry]] = []
    group_start_bytes = 0
    for fragment in fragments:
        entry = fragment.entry
        assistant_message = (
            entry if isinstance(entry, MessageEntry) and entry.role == "assistant" else None
        )
        is_within_limit = reader.bytes_read - group_start_bytes <= MAX_LINE_BYTES
        if group and not (
            assistant_message and fragment.position == group[0][0].position and is_within_limit
        ):
            yield from _merge_group(group)
            group = []
        if assistant_message is None:
            yield fragment
        else:
            group_start_bytes = group_start_bytes if group else reader.bytes_read
            group.append((fragment, assistant_message))
    yield from _merge_group(group)


def _merge_group(group: list[tuple[EntryFragment, MessageEntry]]) -> Iterator[EntryFragment]:
    if parts := tuple(part for _, message in group for part in message.parts):
        fragment, last_message = group[-1]
        yield replace(fragment, entry=replace(last_message, parts=parts))


def _parse_timestamp(timestamp: object) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        parsed_time = datetime.fromisoformat(timestamp if isinstance(timestamp, str) else "")
        if (
            0
            < (seconds := parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC).timestamp())
            < MAX_TIMESTAMP
        ):
            return seconds
    return None
