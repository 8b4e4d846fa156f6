"""Repairs a damaged row of `sessions` by recomputing its derived columns from the entries."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from segue.core.entries import Entry
from segue.core.errors import StoreError
from segue.store import entry_writer
from segue.store.damage import MAX_TIMESTAMP
from segue.store.database import Database
from segue.store.entry_writer import SessionInfo

_MAX_MISSING_ROWS = 1000  # A `seq` above the row count plus this margin is damaged.

# Yields (message number, entry, stored JSON) for each row of a session.
RowDecoder = Callable[[SessionInfo], Iterable[tuple[int | None, Entry, str | None]]]


def repair_session(
    database: Database, session_id: int, decode_rows: RowDecoder
) -> SessionInfo | None:
    """Repair and return the row of `session_id`, or return `None` if it no longer exists.

    The damaged values are preserved in the `facts` table.
    """
    with contextlib.nullcontext() if database.sql.in_transaction else database.begin_transaction():
        if not (rows := database.run_query(f"{entry_writer.SELECT_INFO} WHERE id = ?", session_id)):
            return None
        stored_columns = dict(zip(entry_writer.COLUMNS, rows[0], strict=True))
        info = _derive_columns(database, _recover_identity(database, stored_columns), decode_rows)
        entry_writer.save_info(database.sql, info)
        database.run_query(
            "UPDATE sessions SET name = ?, project = ?, folder = ?, created = ?, parent = ?,"
            " source = ? WHERE id = ?",
            *(info.name, info.project, info.directory, info.created, info.parent, info.source),
            info.id,
        )
        if not entry_writer.parse_info(
            database.run_query(f"{entry_writer.SELECT_INFO} WHERE id = ?", info.id)[0]
        ):
            raise entry_writer.UnusableSessionError(
                f"The record of session '{info.name}' is damaged and is still invalid after repair."
            )
        database.set_metadata(
            f"{entry_writer.get_damage_prefix(info)}row {time.time()}", ascii(stored_columns)
        )
    return info


def _recover_identity(database: Database, stored_columns: dict[str, Any]) -> SessionInfo:
    """Return a `SessionInfo` with sanitized `stored_columns` and initial derived columns."""
    name = _to_text(stored_columns["name"]) or stored_columns["key"]
    if database.run_query(
        "SELECT 1 FROM sessions WHERE name = ? AND id != ?", name, stored_columns["id"]
    ):
        name = f"{name}-{stored_columns['id']}"
    timestamps = (stored_columns["created"], stored_columns["updated"], time.time())
    creation_time = next(
        timestamp
        for timestamp in timestamps
        if isinstance(timestamp, float) and 0 < timestamp < MAX_TIMESTAMP
    )
    return SessionInfo(
        id=stored_columns["id"],
        key=stored_columns["key"],
        name=name,
        project=_to_text(stored_columns["project"]),
        directory=_to_text(stored_columns["folder"]),
        created=creation_time,
        updated=creation_time,
        parent=None if stored_columns["parent"] is None else _to_text(stored_columns["parent"]),
        source=None if stored_columns["source"] is None else _to_text(stored_columns["source"]),
        archive=stored_columns["archive"],
        title="",
        origin=None,
        messages=0,
        cost_usd=0.0,
        unpriced=0,
        last_seq=0,
        setup_seq=0,
        live_from=0,
    )


def _derive_columns(database: Database, info: SessionInfo, decode_rows: RowDecoder) -> SessionInfo:
    if info.archive:
        last_seq = MAX_TIMESTAMP  # An upper bound: reading stops at the end of the archive member.
    else:
        [(last_seq,)] = database.run_query(
            "SELECT coalesce(max(seq), 0) FROM entries WHERE session = ?1"
            " AND typeof(seq) = 'integer'"
            " AND seq BETWEEN 1 AND (SELECT count(*) + ?2 FROM entries WHERE session = ?1)",
            *(info.id, _MAX_MISSING_ROWS),
        )
        database.run_query("UPDATE sessions SET last_seq = ? WHERE id = ?", last_seq, info.id)
    try:
        rows = decode_rows(replace(info, last_seq=last_seq))
        return entry_writer.derive_info(info, ((number, entry) for number, entry, _ in rows))
    except StoreError as error:
        raise entry_writer.UnusableSessionError(
            f"The record of session '{info.name}' is damaged and cannot be rebuilt. {error}"
        ) from error


def _to_text(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.replace("\0", "\ufffd")
