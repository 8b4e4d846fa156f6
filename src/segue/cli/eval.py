"""The `eval` subcommand, which scores targets on evaluation tasks."""

import asyncio
import os
import sys

import click
import msgspec

from segue.cli import options
from segue.cli.event_loop import add_stop_signal_handler, run_coroutine
from segue.cli.output import print_lines, print_notice
from segue.config.settings import Settings
from segue.controller import open_project
from segue.core.errors import UsageError
from segue.core.text import format_count, format_table
from segue.evals.report import OFFLINE_TARGET_LABELS, format_report
from segue.evals.suite import ALL_TARGETS, EvalOutcome, score_task, select_targets, select_tasks
from segue.evals.task import EvalTask
from segue.version import __version__


def _split_names(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    names = [name.strip() for value in values for name in value.split(",") if name.strip()]
    if values and not names:
        raise click.BadParameter(f"expected comma-separated names, got {','.join(values)!r}.")
    return names


@click.command("eval")
@click.option("--list", "list_only", is_flag=True, help="Name the tasks and targets; run nothing.")
@click.option(
    "--on",
    multiple=True,
    callback=_split_names,
    metavar="TARGET,...",
    help="Targets to score, `all` for those that are ready, or `broken`.",
)
@click.option(
    "--task",
    "names",
    multiple=True,
    callback=_split_names,
    metavar="NAME,...",
    help="Only these tasks.",
)
@click.option(
    "--tasks", "directories", multiple=True, metavar="DIR", help="Your own tasks, not the built-in."
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, readable=False, writable=True),
    help="Also save the results as JSON.",
)
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="Cap each reply.")
@options.diagnostics
def run_eval(
    list_only: bool,
    on: list[str],
    names: list[str],
    directories: tuple[str, ...],
    out: str | None,
    max_tokens: int | None,
) -> int:
    """Score models on tasks, or check segue itself offline.

    Without --on the model is scripted and no provider is contacted. Exits with 1 if a task fails.
    """
    tasks = select_tasks(directories, names)
    if out and not os.access(os.path.join(os.path.dirname(out), os.curdir), os.W_OK):
        raise UsageError(f"Cannot write --out {out}: its directory is missing or read-only.")
    if out and not list_only and os.path.isfile(out) and os.path.getsize(out):
        raise UsageError(f"--out {out} already exists. Specify another path, or delete the file.")
    with open_project(flags={"max_tokens": max_tokens}) as project:
        settings = project.settings
    if project.trust_warning:
        print_notice(project.trust_warning)
    targets = run_coroutine(select_targets(settings, on))
    if list_only:
        print_lines(format_table([(task.name, task.description) for task in tasks]))
        print_lines(["", f"Targets: {', '.join(targets)}"] if on else [])
        return 0
    print_notice(f"{format_count(len(tasks), 'task')} on {', '.join(targets)}.")
    if ALL_TARGETS in map(str.lower, on) and sys.stdin and sys.stdin.isatty():
        click.confirm("Each may charge for its requests. Continue?", abort=True, err=True)

    outcomes: list[EvalOutcome] = []
    try:
        run_coroutine(_score_tasks(tasks, targets, settings, outcomes))
    finally:  # save partial results on any exit, since their requests were billed
        if out and outcomes:
            _save_results(out, targets, outcomes)
        print_lines(format_report(outcomes))
    if len(outcomes) < len(tasks) * len(targets):
        return 130
    return int(any(outcome.verdict == "fail" for outcome in outcomes))


async def _score_tasks(
    tasks: list[EvalTask], targets: list[str], settings: Settings, outcomes: list[EvalOutcome]
) -> None:

    async def score_pairs() -> None:
        pairs = [(target, task) for target in targets for task in tasks]
        for number, (target, task) in enumerate(pairs, 1):
            outcomes.append(outcome := await score_task(task, target, settings))
            print_notice(f"[{number}/{len(pairs)}] {target} {task.name}: {outcome.verdict}")

    scoring_task = asyncio.create_task(score_pairs())
    add_stop_signal_handler(lambda: scoring_task.cancelling() or scoring_task.cancel())
    try:
        await scoring_task
    except asyncio.CancelledError:
        print_notice("Interrupted.")


def _save_results(path: str, targets: list[str], outcomes: list[EvalOutcome]) -> None:
    target_rows = [{"target": name, "note": OFFLINE_TARGET_LABELS.get(name)} for name in targets]
    document = {"segue": __version__, "targets": target_rows, "results": outcomes}
    with open(path, "wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
