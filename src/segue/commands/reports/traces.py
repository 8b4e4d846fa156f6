"""Recent request traces and their totals by server and day."""

import datetime
import statistics
import time
from collections import defaultdict

from msgspec import Struct

from segue.commands.formatting import format_cost, format_total_cost
from segue.core.events import TableOutput
from segue.core.messages import Usage
from segue.core.text import format_count
from segue.core.traces import RequestTrace
from segue.store.database import Database
from segue.store.metrics import get_recent_traces

DEFAULT_TRACE_COUNT = 20
_SUMMARY_DAYS = 7


class DailyUsage(Struct, frozen=True):
    date: str  # In the local time zone.
    server: str
    requests: int
    errors: int
    median_latency_ms: float
    usage: Usage
    cost_usd: float
    unpriced: int  # Count of replies with unknown cost, which `cost_usd` excludes.


class TraceReport(Struct, frozen=True):
    recent: list[RequestTrace]
    days: list[DailyUsage]


def build_trace_report(metrics_database: Database, trace_count: int) -> TraceReport:
    first_day = datetime.date.today() - datetime.timedelta(_SUMMARY_DAYS - 1)
    groups: defaultdict[tuple[str, str], list[RequestTrace]] = defaultdict(list)
    for trace in get_recent_traces(metrics_database, since=time.mktime(first_day.timetuple())):
        groups[datetime.date.fromtimestamp(trace.time).isoformat(), trace.server].append(trace)
    days = [_aggregate_traces(*key, groups[key]) for key in sorted(groups)]
    return TraceReport(get_recent_traces(metrics_database, count=trace_count), days)


def format_trace_report(report: TraceReport) -> list[str | TableOutput]:
    if not (report.recent or report.days):
        return ["No request has been made yet."]
    request_columns = ("Time", "Kind", "Took", "First", "In", "Cached", "Out", "Cost", "Outcome")
    day_columns = ("Day", "Server", "Requests", "Errors", "Median", "In", "Cached", "Out", "Cost")
    # One table per target, because a target column would not fit in 80 columns.
    rows: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)
    for trace in report.recent:
        rows[f"{trace.server}:{trace.model}"].append(_format_request_row(trace))
    tables = [TableOutput(target, request_columns, requests) for target, requests in rows.items()]
    tables.append(
        TableOutput(
            f"The last {_SUMMARY_DAYS} days", day_columns, [*map(_format_day_row, report.days)]
        )
    )
    return [table for table in tables if table.rows]


def format_token_cells(usage: Usage | None) -> tuple[str, str, str]:
    """Return table cells for the input tokens, cached percentage and output tokens of `usage`."""
    if usage is None:
        return "-", "-", "-"
    cached_ratio = usage.cache_read_tokens / (usage.input_tokens or 1)
    return f"{usage.input_tokens:,}", f"{cached_ratio:.0%}", f"{usage.output_tokens:,}"


def _aggregate_traces(date: str, server: str, group: list[RequestTrace]) -> DailyUsage:
    return DailyUsage(
        date,
        server,
        requests=len(group),
        errors=sum(trace.error not in (None, "cancelled") for trace in group),
        median_latency_ms=statistics.median(trace.latency_ms for trace in group),
        usage=sum((trace.usage for trace in group if trace.usage), Usage()),
        cost_usd=sum(trace.cost_usd or 0.0 for trace in group),
        unpriced=sum(trace.cost_usd is None and not trace.error for trace in group),
    )


def _format_request_row(trace: RequestTrace) -> tuple[str, ...]:
    is_today = datetime.date.fromtimestamp(trace.time) == datetime.date.today()
    return (
        time.strftime("%H:%M:%S" if is_today else "%m-%d %H:%M", time.localtime(trace.time)),
        trace.kind,
        _format_seconds(trace.latency_ms),
        _format_seconds(trace.first_token_ms),
        *format_token_cells(trace.usage),
        "-" if trace.error else format_cost(trace.cost_usd),
        trace.error or (format_count(trace.tool_calls, "call") if trace.tool_calls else "ok"),
    )


def _format_day_row(day: DailyUsage) -> tuple[str, ...]:
    counts = (f"{day.requests:,}", f"{day.errors:,}", _format_seconds(day.median_latency_ms))
    return (
        day.date,
        day.server,
        *counts,
        *format_token_cells(day.usage),
        format_total_cost(day.cost_usd, day.unpriced),
    )


def _format_seconds(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else f"{milliseconds / 1000:.2f}s"
