"""Writes a session's entries and maintains the `sessions` columns that are derived from them."""

import math
import sqlite3
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from segue.core.entries import (
    ChargeEntry,
    CompactionEntry,
    Entry,
    MessageEntry,
    RewindEntry,
    SetupEntry,
    SwitchEntry,
)
from segue.core.errors import StoreError
from segue.core.messages import ModelOrigin
from segue.core.text import truncate_to_line
from segue.store.damage import MAX_TIMESTAMP, EntryBody, try_decode_entry

EntryRow = tuple[int, int | None, EntryBody]  # The `seq`, `number` and `body` columns of `entries`.
INSERT_ROW = "INSERT INTO entries (session, seq, number, body) VALUES (?, ?, ?, ?)"

_MAX_SEQ = 2**32
_REWOUND_TITLE = "(rewound to its start)"  # A session with an empty title would not be listed.


class UnusableSessionError(StoreError):
    """A row of `sessions` that cannot be repaired. Listing and searching skip it."""


FORK_SOURCE_PREFIX = "fork of "  # A stored format: the start of `SessionInfo.source` for a fork.


class SessionInfo(msgspec.Struct, frozen=True):
    """A row of the `sessions` table. The fields from `title` on are derived from the entries."""

    id: int
    key: str  # Immutable; used in the names of the session's files.
    name: str  # The session id that the user sees.
    project: str
    directory: str
    created: float
    updated: float
    parent: str | None  # For a subagent, the key of the parent session.
    source: str | None  # The source session of a fork, or the source file of an import.
    archive: str | None  # The name of its archive file, if it is archived.
    title: str
    origin: ModelOrigin | None  # The model of the last reply or switch.
    messages: int  # The count of user and assistant messages, excluding rewound ones.
    cost_usd: float
    unpriced: int  # The count of requests with unknown cost, which `cost_usd` excludes.
    last_seq: int
    setup_seq: int
    live_from: int  # The first `seq` that a request needs, apart from `setup_seq`.

    @property
    def is_fork(self) -> bool:
        return (self.source or "").startswith(FORK_SOURCE_PREFIX)


# The SQL columns, in the order of the fields of `SessionInfo`. `folder` stores `directory`.
COLUMNS = (
    "id", "key", "name", "project", "folder", "created", "updated", "parent", "source", "archive",
    "title", "origin", "messages", "cost_usd", "unpriced", "last_seq", "setup_seq", "live_from",
)  # fmt: skip
SELECT_INFO = f"SELECT {', '.join(COLUMNS)} FROM sessions"
_ORIGIN_INDEX = COLUMNS.index("origin")
_DERIVED_COLUMNS = ("updated", *COLUMNS[COLUMNS.index("title") :])
_SAVE_INFO = (
    f"UPDATE sessions SET {', '.join(f'{name} = ?' for name in _DERIVED_COLUMNS)} WHERE id = ?"
)


def write_entries(
    sql: sqlite3.Connection, info: SessionInfo, entries: Iterable[tuple[Entry, str]]
) -> SessionInfo:
    """Insert `entries`, as (entry, JSON) pairs, in the caller's transaction.

    Return `info` with its derived columns updated.
    """
    rewinds = []
    for entry, body in entries:
        info = _apply_entry(info, entry)
        sql.execute(INSERT_ROW, (info.id, entry.seq, info.messages, body))
        if isinstance(entry, RewindEntry):
            rewinds.append(entry)
    if rewinds:
        _mark_rewound(sql, info, rewinds)
        info = _recompute_after_rewind(sql, info)
    save_info(sql, info)
    return info


def save_info(sql: sqlite3.Connection, info: SessionInfo) -> None:
    origin = msgspec.json.encode(info.origin).decode() if info.origin else None
    values = [origin if name == "origin" else getattr(info, name) for name in _DERIVED_COLUMNS]
    sql.execute(_SAVE_INFO, (*values, info.id))


def parse_info(row: Any) -> SessionInfo | None:
    """Convert `row` of `sessions` to a `SessionInfo`, or return `None` if a column is damaged."""
    info = SessionInfo(*row)
    # `key` and `archive` are used in paths, and a project's store may come from an untrusted clone.
    is_key_safe = type(info.key) is str and info.key.isalnum()
    archive_name = info.archive or ""
    if (
        not is_key_safe
        or type(archive_name) is not str
        or "/" in archive_name
        or "\0" in archive_name
    ):
        raise UnusableSessionError(
            f"Session '{info.name}' was not stored by segue: its `key` or `archive` column is not "
            "a safe file name. Rename the database file to start a new one."
        )
    is_valid = (
        type(info.name) is type(info.project) is type(info.directory) is type(info.title) is str
        and type(info.parent or "") is type(info.source or "") is str
        and type(info.created) is type(info.updated) is type(info.cost_usd) is float
        and type(info.last_seq) is type(info.messages) is type(info.unpriced) is int
        and type(info.setup_seq) is type(info.live_from) is int
        and 0 <= info.created < MAX_TIMESTAMP
        and 0 <= info.updated < MAX_TIMESTAMP
        and 0 <= info.cost_usd < math.inf
        and 0 <= info.messages <= info.last_seq < _MAX_SEQ
        and 0 <= info.setup_seq <= info.last_seq
        and 0 <= info.live_from <= info.last_seq
        and "\0" not in info.directory
        and info.name != ""
    )
    if not is_valid:
        return None
    if (origin := row[_ORIGIN_INDEX]) is None:
        return info
    try:
        return replace(info, origin=msgspec.json.decode(origin, type=ModelOrigin))
    except ValueError:
        return None


def get_damage_prefix(info: SessionInfo) -> str:
    """Return the prefix of the `facts` rows that record damage to session `info`."""
    return f"damaged {info.key} "


def derive_info(empty_info: SessionInfo, rows: Iterable[tuple[int | None, Entry]]) -> SessionInfo:
    """Return `empty_info` with its derived columns computed from `rows` of (number, entry)."""
    total_info = retained_info = empty_info
    for number, entry in rows:
        total_info = _apply_entry(total_info, entry)
        if number is not None:
            retained_info = replace(_apply_entry(retained_info, entry), messages=number)
    return replace(
        retained_info,
        title=retained_info.title or (_REWOUND_TITLE if total_info.title else ""),
        origin=retained_info.origin or total_info.origin,
        updated=total_info.updated,
        cost_usd=total_info.cost_usd,
        unpriced=total_info.unpriced,
        last_seq=total_info.last_seq,
    )


def get_live_from(compaction: CompactionEntry) -> int:
    return min(compaction.keep_from, compaction.seq)


def _apply_entry(info: SessionInfo, entry: Entry) -> SessionInfo:
    changes: dict[str, Any] = {"last_seq": entry.seq, "updated": entry.time}
    if isinstance(entry, ChargeEntry) or (isinstance(entry, MessageEntry) and entry.origin):
        changes["cost_usd"] = info.cost_usd + (entry.cost_usd or 0)
        changes["unpriced"] = info.unpriced + (entry.cost_usd is None)
    match entry:
        case MessageEntry("user" | "assistant"):
            changes |= {"messages": info.messages + 1, "origin": entry.origin or info.origin}
            if info.title in ("", _REWOUND_TITLE) and entry.role == "user":
                changes["title"] = _derive_title(entry)
        case SwitchEntry(selected_origin=ModelOrigin() as selected_origin):
            changes["origin"] = selected_origin
        case SetupEntry():
            changes["setup_seq"] = entry.seq
        case CompactionEntry():
            changes["live_from"] = get_live_from(entry)
    return replace(info, **changes)


def _derive_title(entry: Entry) -> str:
    return (
        truncate_to_line(entry.text, 80)
        if isinstance(entry, MessageEntry) and entry.role == "user"
        else ""
    )


def _mark_rewound(sql: sqlite3.Connection, info: SessionInfo, rewinds: list[RewindEntry]) -> None:
    max_seq = info.last_seq  # Iterating backwards updates each row at most once.
    for rewind in reversed(rewinds):
        sql.execute(
            "UPDATE entries SET number = NULL WHERE session = ? AND seq > ? AND seq <= ?",
            (info.id, min(rewind.to, rewind.seq - 1), min(rewind.seq, max_seq)),
        )
        max_seq = min(max_seq, rewind.to)


def _recompute_after_rewind(sql: sqlite3.Connection, info: SessionInfo) -> SessionInfo:
    """Recompute the derived columns of `info` from the entries that are not rewound.

    The cost is unchanged, so it still includes the rewound requests.
    """
    select_template = (
        "SELECT rowid, seq, CAST(number AS INTEGER), CAST(body AS BLOB) FROM entries"
        " WHERE session = ? AND seq BETWEEN 1 AND ? AND typeof(seq) = 'integer'"
        " AND number {} ORDER BY seq"
    )
    rewound_rows = sql.execute(select_template.format("ISNULL"), (info.id, info.last_seq))
    entries = filter(None, (try_decode_entry(seq, body) for _, seq, _, body in rewound_rows))
    title = "" if any(_derive_title(entry) == info.title for entry in entries) else info.title
    retained_info = replace(info, title=title, origin=None, messages=0, setup_seq=0, live_from=0)
    for rowid, seq, number, body in sql.execute(
        select_template.format("NOTNULL"), (info.id, info.last_seq)
    ):
        if entry := try_decode_entry(seq, body):
            retained_info = _apply_entry(retained_info, entry)
        elif number == retained_info.messages + 1:  # A damaged message retains its number.
            retained_info = replace(retained_info, messages=number)
        if number != retained_info.messages:
            sql.execute(
                "UPDATE entries SET number = ? WHERE rowid = ?", (retained_info.messages, rowid)
            )
    return replace(
        info,
        title=retained_info.title or _REWOUND_TITLE,
        origin=retained_info.origin or info.origin,
        messages=retained_info.messages,
        setup_seq=retained_info.setup_seq,
        live_from=retained_info.live_from,
    )
