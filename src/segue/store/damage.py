"""Validates rows of `entries`, and preserves a damaged row's bytes in a placeholder entry."""

import msgspec

from segue.core.entries import (
    ChargeEntry,
    CompactionEntry,
    DamagedEntry,
    Entry,
    MessageEntry,
    RewindEntry,
)
from segue.core.json_limits import MAX_DEPTH, exceeds_max_depth

MAX_TIMESTAMP = 2**37  # In Unix seconds. Every earlier time has a four-digit year.
MAX_ENTRY_DEPTH = 2 * MAX_DEPTH  # Allows for the entry's own nesting around tool arguments.
_MAX_AMOUNT = 2**40  # Must be a power of two, for the bitwise check in `validate_entry`.

EntryBody = str | bytes  # `bytes` if it is not valid UTF-8; empty if the row is missing.

decode_entry = msgspec.json.Decoder(Entry).decode


def validate_entry(entry: Entry, seq: int) -> None:
    """Raise `ValueError` if a numeric field of `entry`, stored at `seq`, is out of range."""
    if entry.seq != seq:
        raise ValueError(f"`seq` must be {seq}, not {entry.seq}")
    if not 0 < entry.time < MAX_TIMESTAMP:
        raise ValueError(f"`time` must be a Unix timestamp in seconds, not {entry.time}")
    if type(entry) is MessageEntry or type(entry) is ChargeEntry:
        bits = 0  # The bitwise OR of the counts is in range if and only if each count is.
        if usage := entry.usage:
            bits = usage.input_tokens | usage.output_tokens | usage.reasoning_tokens
            bits |= usage.cache_read_tokens | usage.cache_write_tokens
        if not (0 <= bits < _MAX_AMOUNT and 0 <= (entry.cost_usd or 0) < _MAX_AMOUNT):
            raise ValueError(f"`cost_usd` and `usage` counts must be between 0 and {_MAX_AMOUNT}")
    elif isinstance(entry, RewindEntry) and not 0 <= entry.to < seq:
        raise ValueError(f"`to` must be the `seq` of an earlier entry, not {entry.to}")
    elif isinstance(entry, CompactionEntry) and not 0 <= entry.keep_from < _MAX_AMOUNT:
        raise ValueError(f"`keep_from` must be the `seq` of an entry, not {entry.keep_from}")


def try_decode_entry(seq: int, body: EntryBody) -> Entry | None:
    """Decode `body`, or return `None` if it is not a valid entry for position `seq`."""
    try:
        entry: Entry = decode_entry(body)
        validate_entry(entry, seq)
        # Only assistant messages contain free-form JSON: tool arguments and opaque data.
        is_reply = type(entry) is MessageEntry and entry.role == "assistant"
        if is_reply and len(body) > 2 * MAX_ENTRY_DEPTH and _is_too_deep(to_bytes(body)):
            return None
    except (ValueError, RecursionError):
        return None
    return entry


def create_placeholder_entry(
    seq: int, body: EntryBody, time: float, rewind_to: int | None
) -> Entry:
    """Return an entry that replaces the damaged row at `seq` and preserves its `body`.

    `rewind_to` is set for a row that is marked as rewound, since it may have been the
    `RewindEntry`.
    """
    if rewind_to is None:
        return DamagedEntry(to_bytes(body), seq=seq, time=time)
    return RewindEntry(rewind_to, to_bytes(body), seq=seq, time=time)


def is_placeholder_entry(entry: Entry) -> bool:
    return isinstance(entry, DamagedEntry) or (
        isinstance(entry, RewindEntry) and entry.data is not None
    )


def to_bytes(body: EntryBody) -> bytes:
    return body.encode() if isinstance(body, str) else body


def _is_too_deep(body: bytes) -> bool:
    bracket_count = body.count(b"[") + body.count(b"{")  # A cheap upper bound on the depth.
    return bracket_count >= MAX_ENTRY_DEPTH and exceeds_max_depth(
        msgspec.json.decode(body), MAX_ENTRY_DEPTH
    )
