"""Selection of evaluation tasks and targets, and scoring of a task on a target."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from segue.config.settings import Settings
from segue.controller import list_ready_targets, select_target
from segue.core.errors import SegueError, UsageError
from segue.core.messages import Usage
from segue.core.text import replace_surrogates, suggest_closest_match, truncate_to_line
from segue.evals import coding_tasks, session_tasks, turn_tasks
from segue.evals.checks import TaskNotApplicableError
from segue.evals.scripted_replies import BROKEN, OFFLINE_TARGETS, SCRIPTED, create_broken_reply
from segue.evals.task import EvalRun, EvalTask

ALL_TARGETS = "all"
EvalVerdict = Literal["pass", "fail", "n/a"]


class EvalOutcome(Struct, frozen=True, kw_only=True):
    """The result of one task on one target. A metric is None if it is unknown."""

    task: str
    target: str
    verdict: EvalVerdict
    reason: str
    seconds: float
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    tool_calls: int
    malformed_calls: int | None


def select_tasks(directories: Sequence[str], names: Sequence[str]) -> list[EvalTask]:
    """Return the tasks in `names` (default: all), from `directories` or else the built-in set."""
    tasks = [
        task
        for directory in directories or [coding_tasks.BUILTIN_TASKS_DIRECTORY]
        for task in coding_tasks.load_tasks(directory)
    ]
    tasks_by_name: dict[str, EvalTask] = {}
    for task in tasks if directories else (*turn_tasks.TASKS, *session_tasks.TASKS, *tasks):
        existing_task = tasks_by_name.setdefault(task.name.lower(), task)
        if existing_task.directory != task.directory:
            raise UsageError(
                f"{task.directory} has the same name as {existing_task.directory}. Rename one."
            )
    for name in names:
        if name.lower() not in tasks_by_name:
            raise UsageError(
                f"Unknown task '{name}'. {suggest_closest_match(name, [*tasks_by_name])}"
            )
    return [tasks_by_name[name] for name in dict.fromkeys(map(str.lower, names)) or tasks_by_name]


async def select_targets(settings: Settings, names: Sequence[str]) -> list[str]:
    """Resolve `names` to target names, verifying that all are ready before any task runs."""
    targets = []
    for name in names or [SCRIPTED]:
        if name.lower() in OFFLINE_TARGETS:
            targets.append(name.lower())
        elif name.lower() != ALL_TARGETS:
            targets.append((await select_target(settings, name)).name)
        elif available_targets := await list_ready_targets(settings):
            targets += [target.name for target in available_targets]
        else:
            raise UsageError(f"No target is ready for '{name}'. Run `segue doctor` to diagnose.")
    return list(dict.fromkeys(targets))


async def score_task(task: EvalTask, target: str, settings: Settings) -> EvalOutcome:
    if target in OFFLINE_TARGETS:  # Offline results must not depend on the user's limits.
        settings = replace(Settings(), servers=settings.servers)
    verdict: EvalVerdict = "fail"
    with EvalRun(task, target, settings) as eval_run:
        try:
            if target in OFFLINE_TARGETS:
                if not (script := create_broken_reply if target == BROKEN else task.script):
                    raise TaskNotApplicableError(
                        f"Task '{task.name}' has no solution/ files for the scripted model."
                    )
                eval_run.start_fake_provider(target, "anthropic", script)
            await task.run(eval_run)
            verdict, reason = "pass", ""
        except TaskNotApplicableError as error:
            verdict, reason = "n/a", str(error)
        except (SegueError, OSError) as error:
            reason = str(error)
    return _build_outcome(
        eval_run,
        verdict,
        truncate_to_line(replace_surrogates(f"{reason} {eval_run.scoring_note}"), 300),
    )


def _build_outcome(eval_run: EvalRun, verdict: EvalVerdict, reason: str) -> EvalOutcome:
    # A rejected request is not billed; the cost of an interrupted request is unknown.
    billed_traces = [
        trace
        for trace in eval_run.traces
        if trace.error in (None, "cancelled") or trace.first_token_ms
    ]
    usages = [trace.usage for trace in billed_traces if trace.usage]
    costs = [trace.cost_usd for trace in billed_traces if trace.cost_usd is not None]
    usage = sum(usages, Usage()) if len(usages) == len(billed_traces) else None
    return EvalOutcome(
        task=eval_run.task.name,
        target=eval_run.target,
        verdict=verdict,
        reason=reason,
        seconds=round(eval_run.elapsed_seconds, 2),
        input_tokens=usage.input_tokens if usage else None,
        output_tokens=usage.output_tokens if usage else None,
        cost_usd=round(sum(costs), 8) if len(costs) == len(billed_traces) else None,
        tool_calls=len(eval_run.calls),
        malformed_calls=None if eval_run.is_installed_agent else eval_run.malformed_call_count,
    )
