"""Provider data that persists across sessions: request traces and rate limit deadlines."""

import time

import msgspec

from segue.core.traces import RequestTrace
from segue.store.damage import MAX_TIMESTAMP
from segue.store.database import Database


def add_trace(database: Database, trace: RequestTrace) -> None:
    body = msgspec.json.encode(trace).decode()
    database.run_query("INSERT INTO traces (time, body) VALUES (?, ?)", trace.time, body)


def get_recent_traces(
    database: Database, *, count: int = -1, since: float = 0
) -> list[RequestTrace]:
    """Return the last `count` traces (all if -1) recorded at or after `since`, oldest first."""
    # Rows are in chronological order, so the scan stops at the first one before `since`.
    traces: list[RequestTrace] = []
    statement = "SELECT CAST(body AS BLOB) FROM traces ORDER BY id DESC"
    with database.translate_errors():
        for (body,) in database.sql.execute(statement):
            try:
                trace = msgspec.json.decode(body, type=RequestTrace)
            except ValueError:  # A damaged row is skipped.
                continue
            if not 0 <= trace.time < MAX_TIMESTAMP:
                continue
            if len(traces) == count or trace.time < since:
                break
            traces.append(trace)
    return traces[::-1]


def set_deadline(database: Database, name: str, expires_at: float) -> None:
    database.run_query("INSERT OR REPLACE INTO deadlines VALUES (?, ?)", name, expires_at)


def get_deadline(database: Database, name: str) -> float | None:
    """Return the Unix time of deadline `name`, or `None` if it is unset or has passed."""
    rows = database.run_query(
        # The upper bound also excludes a damaged value: text and blobs sort after all numbers.
        "SELECT until FROM deadlines WHERE name = ? AND until > ? AND until < ?",
        *(name, time.time(), MAX_TIMESTAMP),
    )
    return float(rows[0][0]) if rows else None
