"""The entries of a session's append-only log.

These types are the stored and the exported format: see docs/session-format.md before changing one.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeVar

from msgspec import Struct, field

from segue.core.handoff import Handoff
from segue.core.messages import (
    ModelOrigin,
    Part,
    StopReason,
    TextPart,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
)


class _BaseEntry(Struct, frozen=True, kw_only=True, tag_field="type", omit_defaults=True):
    # The store assigns both fields.
    seq: int = 0  # 1-based index in the session log
    time: float = 0.0  # Unix seconds


class SetupEntry(_BaseEntry, frozen=True, tag="setup"):
    """The system prompt and tools that start every request.

    Only the latest entry applies; appending one invalidates every prompt cache.
    """

    system: str
    tools: tuple[ToolSpec, ...] = ()


class MessageEntry(_BaseEntry, frozen=True, tag="message"):
    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    # The following fields apply to assistant messages.
    origin: ModelOrigin | None = None
    stop: StopReason | None = None
    provider_stop: str | None = None
    usage: Usage | None = None
    cost_usd: float | None = None
    prefix: str | None = None  # digest of the request; signed reasoning is bound to it
    steering: bool = False  # the user sent it during a running turn

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, TextPart))

    @property
    def answer_text(self) -> str:
        """The stripped text of a reply, without commentary unless it has no other text."""
        texts = [part for part in self.parts if isinstance(part, TextPart)]
        final_texts = [part for part in texts if part.phase != "commentary"] or texts
        return "".join(part.text for part in final_texts).strip()

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class ContextEntry(_BaseEntry, frozen=True, tag="context"):
    """Context that segue injects for the model. Appending it preserves the request prefix."""

    topic: str
    text: str
    # If set, the entry applies, also after compaction, until its topic is replaced.
    is_persistent: bool = field(default=False, name="standing")


class SwitchEntry(_BaseEntry, frozen=True, tag="switch"):
    handoff: Handoff
    # The target to resume on, even if it has not replied.
    selected_origin: ModelOrigin | None = field(default=None, name="chosen")


class StaleReasoningEntry(_BaseEntry, frozen=True, tag="stale_reasoning"):
    """Records that `server` rejected its earlier reasoning, which later requests therefore omit."""

    server: str


class CompactionEntry(_BaseEntry, frozen=True, tag="compaction"):
    """A summary that replaces the entries before `keep_from` in requests. No entry is deleted."""

    keep_from: int  # a `seq`
    summary: str
    # Copied verbatim from before `keep_from`: the current user request and the persistent context.
    request: tuple[Part, ...] = ()
    persistent_context: tuple[ContextEntry, ...] = field(default=(), name="standing")


class RewindEntry(_BaseEntry, frozen=True, tag="rewind"):
    """Deactivates the entries between sequence number `to` and itself. They remain in the log."""

    to: int  # the `seq` of the last entry that remains active
    data: bytes | None = None  # the stored bytes, if this replaces a damaged entry


class ChargeEntry(_BaseEntry, frozen=True, tag="charge"):
    """The usage and cost of requests that have no reply in this log, such as summary requests."""

    purpose: str
    usage: Usage
    cost_usd: float | None = None


class BindingEntry(_BaseEntry, frozen=True, tag="binding"):
    """Links the log up to this entry to the native session `native_id` of an installed agent.

    A rewind or a compaction invalidates it, and it does not apply to a copy of the session.
    """

    server: str
    native_id: str
    session: str  # the key of the session that created the binding


class DamagedEntry(_BaseEntry, frozen=True, tag="damaged"):
    """A placeholder for a stored entry that cannot be decoded."""

    data: bytes  # the stored bytes; empty if the row is missing


Entry = (
    SetupEntry
    | MessageEntry
    | ContextEntry
    | SwitchEntry
    | StaleReasoningEntry
    | CompactionEntry
    | RewindEntry
    | ChargeEntry
    | BindingEntry
    | DamagedEntry
)

_E = TypeVar("_E", bound=_BaseEntry)


def find_latest_entry(entries: Sequence[Entry], entry_type: type[_E]) -> _E | None:
    return next((entry for entry in reversed(entries) if isinstance(entry, entry_type)), None)


def apply_rewinds(entries: Iterable[Entry]) -> list[Entry]:
    retained_entries: list[Entry] = []
    for entry in entries:
        if isinstance(entry, RewindEntry):
            retained_entries = [
                e for e in retained_entries if e.seq <= entry.to and not isinstance(e, BindingEntry)
            ]
        else:
            retained_entries.append(entry)
    return retained_entries


def get_active_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Return the `entries` that a request is built from, with rewinds and compaction applied."""
    retained_entries = apply_rewinds(entries)
    if (compaction := find_latest_entry(retained_entries, CompactionEntry)) is None:
        return retained_entries
    setup = find_latest_entry(retained_entries, SetupEntry)
    recent_entries = (
        entry
        for entry in retained_entries
        if entry.seq
        >= (compaction.seq if isinstance(entry, BindingEntry) else compaction.keep_from)
    )
    return [
        *([setup] if setup else ()),
        *compaction.persistent_context,
        compaction,
        *(entry for entry in recent_entries if not isinstance(entry, SetupEntry | CompactionEntry)),
    ]


def get_persistent_context(entries: Iterable[Entry]) -> dict[str, ContextEntry]:
    return {e.topic: e for e in entries if isinstance(e, ContextEntry) and e.is_persistent}


def find_last_origin(entries: Sequence[Entry]) -> ModelOrigin | None:
    return next(
        (e.origin for e in reversed(entries) if isinstance(e, MessageEntry) and e.origin), None
    )


def get_pending_calls(entries: Sequence[Entry]) -> list[ToolCall]:
    """Return the tool calls at the end of `entries` that have no result."""
    completed_ids: set[str] = set()
    for entry in reversed(entries):
        if not isinstance(entry, MessageEntry):
            continue
        if entry.role != "tool":
            return [call for call in entry.calls if call.id not in completed_ids]
        completed_ids.update(part.call_id for part in entry.parts if isinstance(part, ToolResult))
    return []
