"""The /status, /limits, /cost and /trace commands."""

import time
from collections import defaultdict
from collections.abc import Iterator

from segue.agent.agent import Agent
from segue.agent.failover import format_reset_time
from segue.backends.installed.backend import get_resumable_bindings
from segue.commands.base import CommandContext, SlashCommand
from segue.commands.formatting import describe_mode, format_cost, format_total_cost
from segue.commands.reports import traces
from segue.commands.user_input import parse_integer
from segue.core.entries import ChargeEntry, MessageEntry
from segue.core.events import TableOutput
from segue.core.messages import Usage
from segue.core.text import format_count
from segue.providers.targets import resolve_target
from segue.store.metrics import get_recent_traces

_CAPABILITIES = ("images", "reasoning", "structured output")
_MAX_RATE_LIMIT_SECONDS = 31 * 86400


async def _show_status(context: CommandContext, _: str) -> None:
    agent = context.agent
    info, target, settings = agent.session.info, agent.target, agent.settings
    unsaved_suffix = "" if settings.defaults.auto_save else ", not saved"
    native_ids = {
        name: b.native_id
        for name, b in get_resumable_bindings(agent.session.entries, info.key).items()
    }
    rows = [
        ("Session", f"{info.name} ({format_count(info.messages, 'message')}{unsaved_suffix})"),
        ("Directory", context.project.directory),
        ("Target", target.name if target.name == str(target) else f"{target.name} ({target})"),
        ("Lacks", ", ".join(name for name in _CAPABILITIES if name not in target.capabilities)),
        ("Reasoning", str(target.reasoning or "")),
        ("Mode", describe_mode(agent.mode)),
        ("Context", _format_context_usage(agent)),
        ("Cost", _format_total_cost(agent)),
        ("Fallback", ", ".join(settings.fallback.chain)),
        *((f"Id in {server}", native_id) for server, native_id in native_ids.items()),
        *(
            (f"Rate limit: {name}", f"{used_percent}, resets {reset_time}")
            for name, used_percent, reset_time in _list_usage_windows(agent)
        ),
    ]
    context.print_output(TableOutput("", ("Status", ""), [row for row in rows if row[1]]))


async def _show_limits(context: CommandContext, _: str) -> None:
    agent = context.agent
    if windows := _list_usage_windows(agent):
        context.print_output(
            TableOutput(str(agent.target), ("Rate limit", "Used", "Resets"), windows)
        )
    else:
        context.print_output(
            f"{agent.target} has reported no rate limits. Some providers send them with each reply."
        )
    if rate_limited_rows := list(_iter_rate_limited_targets(context)):
        context.print_output(TableOutput("Rate limited", ("Target", "Resets"), rate_limited_rows))


async def _show_cost(context: CommandContext, _: str) -> None:
    session = context.agent.session
    groups: defaultdict[str, list[tuple[Usage, float | None]]] = defaultdict(list)
    for entry in session.store.read_entries(session.info):  # Rewound requests were still billed.
        if isinstance(entry, ChargeEntry):
            groups[f"({entry.purpose})"].append((entry.usage, entry.cost_usd))
        elif isinstance(entry, MessageEntry) and entry.origin:
            groups[str(entry.origin)].append((entry.usage or Usage(), entry.cost_usd))
    rows = []
    for name, group in groups.items():
        usage, costs = sum((usage for usage, _ in group), Usage()), [cost for _, cost in group]
        cost = format_total_cost(sum(filter(None, costs)), costs.count(None))
        rows.append((name, f"{len(group):,}", *traces.format_token_cells(usage), cost))
    if rows:
        context.print_output(
            TableOutput("", ("Model", "Requests", "In", "Cached", "Out", "Cost"), rows)
        )
    context.print_output(f"This session: {_format_total_cost(context.agent)}.")


async def _show_traces(context: CommandContext, argument: str) -> None:
    request_count = (
        parse_integer(argument, "a number of requests") if argument else traces.DEFAULT_TRACE_COUNT
    )
    context.print_output(
        *traces.format_trace_report(
            traces.build_trace_report(context.agent.metrics_database, request_count)
        )
    )


def _format_context_usage(agent: Agent) -> str:
    status = agent.get_status()
    token_count, window = status.context_tokens, status.context_window
    window_text = f"{window:,} tokens" + " (assumed)" * status.is_window_assumed
    return f"about {token_count:,} of {window_text}, {token_count / window:.0%}"


def _format_total_cost(agent: Agent) -> str:
    info, max_cost = agent.session.info, agent.settings.defaults.max_cost
    total_text = format_total_cost(info.cost_usd, info.unpriced)
    if info.unpriced:
        total_text += f" ({format_count(info.unpriced, 'request')} with no known price)"
    return total_text if max_cost is None else f"{total_text}, of at most {format_cost(max_cost)}"


def _list_usage_windows(agent: Agent) -> list[tuple[str, str, str]]:
    windows = agent.get_status().usage_windows
    return [(w.name, f"{w.used_percent:.0f}%", format_reset_time(w.resets_at)) for w in windows]


def _iter_rate_limited_targets(context: CommandContext) -> Iterator[tuple[str, str]]:
    """Yield (target, reset time) for each rate-limited target in the settings of `context`.

    The request traces of all sessions are used.
    """
    settings = context.project.settings
    recent_requests = get_recent_traces(
        context.agent.metrics_database, since=time.time() - _MAX_RATE_LIMIT_SECONDS
    )
    for server, model in dict.fromkeys((t.server, t.model) for t in recent_requests if t.error):
        if server in settings.servers:
            target = resolve_target(settings, f"{server}:{model}")
            if reset_time := context.agent.get_rate_limit_reset(target):
                yield str(target), format_reset_time(reset_time)


COMMANDS = (
    SlashCommand(
        "status", "", "Show the session, target and context", _show_status, "t", is_read_only=True
    ),
    SlashCommand(
        "limits", "", "Show rate limits and their reset times", _show_limits, is_read_only=True
    ),
    SlashCommand("cost", "", "Show this session's tokens and cost", _show_cost, is_read_only=True),
    SlashCommand(
        "trace", "[N]", "Show recent requests and daily sums", _show_traces, is_read_only=True
    ),
)
