"""The read-only subcommands `list`, `show` and `search`, which need no API key or network access.

A slow import that only some of these subcommands need is deferred to the function that uses it.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from segue.agent.project import open_project
from segue.cli import options
from segue.cli.output import format_stdout_table, print_json, print_lines, print_notice
from segue.core.entries import MessageEntry
from segue.core.errors import StoreError
from segue.core.text import format_count, truncate_to_line
from segue.formats.blocks import format_timestamp
from segue.store.sessions import SessionInfo, SessionStore

if TYPE_CHECKING:
    from segue.store.search import SearchHit

_LIMIT_RANGE = click.IntRange(0, 10**9)


@click.command("list")
@click.option("--all", "all_projects", is_flag=True, help="List the sessions of every project.")
@click.option(
    "--limit", type=_LIMIT_RANGE, default=20, metavar="N", help="The newest N (20); 0 for all."
)
@options.as_json
@options.project
@options.diagnostics
def list_sessions(all_projects: bool, limit: int, as_json: bool, directory: str | None) -> None:
    """List this project's sessions, newest first."""
    with open_project(directory) as project:
        sessions = project.store.list_recent_sessions(
            None if all_projects else project.project_root, limit + 1 if limit else -1
        )
    displayed_sessions = sessions[: limit or None]
    if as_json:
        from segue.formats.json_document import get_session_metadata

        print_json(
            [get_session_metadata(info) | _get_location_fields(info) for info in displayed_sessions]
        )
    elif displayed_sessions:
        headers = [
            "ID",
            "UPDATED",
            "MESSAGES",
            "COST",
            "MODEL",
            *["PROJECT"] * all_projects,
            "TITLE",
        ]
        print_lines(
            format_stdout_table(
                headers, [_format_session_row(info, all_projects) for info in displayed_sessions]
            )
        )
    elif all_projects:
        print_notice("There are no sessions yet. Start one with `segue ask`.")
    else:
        print_notice("This project has no sessions. `segue list --all` lists every project.")
    if len(sessions) > len(displayed_sessions):
        print_notice(f"These are the newest {limit}. There are more: --limit 0 shows them all.")


@click.command("show")
@click.argument("session", metavar="[ID]", required=False)
@click.option("--full", is_flag=True, help="With reasoning, and all of each call and result.")
@click.option("--snapshots", is_flag=True, help="One line for each turn, with its checkpoint.")
@options.as_json
@options.project
@options.diagnostics
def show_session(
    session: str | None, full: bool, snapshots: bool, as_json: bool, directory: str | None
) -> None:
    """Print a session, with its messages numbered."""
    if snapshots and as_json:
        raise click.UsageError("--snapshots and --json are mutually exclusive.")
    with open_project(directory) as project:
        store, info = project.store, project.find_session(session)
        if as_json:
            from segue.cli.session_export import print_export

            print_export(store, info, "json")
        elif snapshots:
            print_lines(
                format_stdout_table(
                    ["TURN", "MESSAGES", "TIME", "FILES", "PROMPT"], _iter_turn_rows(store, info)
                )
            )
        else:
            from segue.formats.text import render_lines

            print_lines(render_lines(store, info, is_full=full))


@click.command("search", context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True)
@click.option(
    "--limit", type=_LIMIT_RANGE, default=10, metavar="N", help="The best N (10); 0 for all."
)
@options.as_json
@options.project
@options.diagnostics
def run_search(words: tuple[str, ...], limit: int, as_json: bool, directory: str | None) -> None:
    """Find messages in all sessions, best match first."""
    from segue.store import search_index
    from segue.store.search import search_messages

    with open_project(directory) as project:
        if (unindexed_count := search_index.count_unindexed_entries(project.store)) > 20_000:
            print_notice(f"Indexing {unindexed_count:,} entries first. This is done only once.")
        hits = search_messages(project.store, " ".join(words), limit=limit or None)
    if as_json:
        print_json([_get_hit_fields(hit) for hit in hits])
    elif not hits:
        print_notice("No message matches the query.")
    else:
        for hit in hits:
            header = f"{hit.session.name} [{hit.number}] {hit.role} · {format_timestamp(hit.time)}"
            print_lines([header, f"    {hit.excerpt}"])


def _get_hit_fields(hit: "SearchHit") -> dict[str, object]:
    return {
        "session": hit.session.name,
        "message": hit.number,
        "role": hit.role,
        "time": hit.time,
        "excerpt": hit.excerpt,
    }


def _get_location_fields(info: SessionInfo) -> dict[str, object]:
    return {"project": info.project, "folder": info.directory, "archived": info.archive is not None}


def _format_session_row(info: SessionInfo, should_include_project: bool) -> list[str]:
    from segue.commands.formatting import format_total_cost

    return [
        info.name,
        format_timestamp(info.updated),
        str(info.messages),
        format_total_cost(info.cost_usd, info.unpriced),
        truncate_to_line(str(info.origin or "-"), 40),
        *[info.project] * should_include_project,
        "(archived) " * bool(info.archive) + truncate_to_line(info.title, 60),
    ]


def _iter_turn_rows(store: SessionStore, info: SessionInfo) -> Iterator[list[str]]:
    from segue.agent.undo import open_checkpoint_history

    try:
        turns = open_checkpoint_history(info).list_turns()
    except StoreError as error:
        print_notice(f"Checkpoints are not listed. {error}")
        turns = []
    checkpoints = {
        turn.turn: format_count(turn.file_count, "file") + " (undone)" * turn.is_undone
        for turn in turns
    }
    prompts = [
        (number, entry)
        for number, entry in store.read_numbered_entries(info)
        if isinstance(entry, MessageEntry) and entry.role == "user" and not entry.steering
    ]
    for turn, (first_number, entry) in enumerate(prompts, 1):
        last_number = prompts[turn][0] - 1 if turn < len(prompts) else info.messages
        yield [
            str(turn),
            f"{first_number}-{last_number}" if last_number > first_number else str(first_number),
            format_timestamp(entry.time),
            checkpoints.get(entry.seq, "-"),
            truncate_to_line(entry.text, 60),
        ]
