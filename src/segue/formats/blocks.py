"""Groups session entries into the blocks that the text, Markdown and HTML formats render."""

import time
from collections.abc import Iterator

import msgspec

from segue.core.entries import CompactionEntry, DamagedEntry, MessageEntry, SwitchEntry
from segue.core.messages import Json, Part, ToolCall
from segue.core.text import format_count, truncate_to_line
from segue.store.sessions import SessionInfo, SessionStore

_STOP_LABELS = {
    "length": "incomplete",  # the token limit is only one of its causes
    "refusal": "refused",
    "cancelled": "interrupted",
}


class ExportedMessageBlock(msgspec.Struct):
    """A numbered message, together with the tool results that follow it."""

    number: int
    role: str
    author: str
    time: float
    labels: list[str]
    parts: list[Part]

    @property
    def details(self) -> str:
        return " · ".join([format_timestamp(self.time), *self.labels])


class ExportedNoteBlock(msgspec.Struct, frozen=True):
    """An event between messages: a handoff, a compaction or a damaged entry."""

    title: str
    text: str = ""


def read_blocks(
    store: SessionStore, info: SessionInfo
) -> Iterator[ExportedMessageBlock | ExportedNoteBlock]:
    pending_block: ExportedMessageBlock | None = None
    for number, entry in store.read_numbered_entries(info):
        if isinstance(entry, MessageEntry) and entry.role == "tool" and pending_block:
            pending_block.parts += entry.parts
        elif isinstance(entry, MessageEntry | SwitchEntry | CompactionEntry | DamagedEntry):
            if pending_block:
                yield pending_block
            pending_block = (
                _create_message_block(number, entry, info)
                if isinstance(entry, MessageEntry)
                else None
            )
            if isinstance(entry, SwitchEntry):
                yield ExportedNoteBlock(
                    f"Handoff to {entry.handoff.target}: {entry.handoff.summary}"
                )
            elif isinstance(entry, CompactionEntry):
                yield ExportedNoteBlock(
                    "Earlier messages were compacted into a summary", entry.summary
                )
            elif isinstance(entry, DamagedEntry):
                yield ExportedNoteBlock(f"Entry {entry.seq} cannot be read")
    if pending_block:
        yield pending_block


def format_session_header(info: SessionInfo) -> str:
    fields = [
        info.name,
        format_timestamp(info.created),
        format_count(info.messages, "message"),
        info.source,
    ]
    return " · ".join(filter(None, [*fields, info.archive and "archived"]))


def format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def summarize_call(call: ToolCall) -> str:
    """Return a one-line summary of the arguments of `call`."""
    arguments = dict(format_arguments(call.arguments))
    key_values = [arguments[name] for name in ("command", "pattern", "path") if name in arguments]
    return truncate_to_line(call.malformed or " ".join(key_values or arguments.values()))


def format_arguments(arguments: Json) -> list[tuple[str, str]]:
    """Return `(name, value)` pairs for `arguments`, with strings verbatim and others as JSON."""
    return [
        (name, value if isinstance(value, str) else msgspec.json.encode(value).decode())
        for name, value in arguments.items()
    ]


def _create_message_block(
    number: int, message: MessageEntry, info: SessionInfo
) -> ExportedMessageBlock:
    labels = [
        "compacted" if message.seq < info.live_from else None,
        "during the turn" if message.steering else None,
        _STOP_LABELS.get(message.stop or ""),
    ]
    author = truncate_to_line(str(message.origin or message.role))
    return ExportedMessageBlock(
        number, message.role, author, message.time, [*filter(None, labels)], [*message.parts]
    )
