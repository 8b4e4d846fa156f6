"""Formatting of evaluation outcomes as tables."""

from collections.abc import Sequence

from segue.commands.formatting import format_total_cost
from segue.core.text import format_table
from segue.evals.scripted_replies import BROKEN, SCRIPTED
from segue.evals.suite import EvalOutcome

OFFLINE_TARGET_LABELS = {
    SCRIPTED: "Offline, on a scripted provider: a check of segue, not of a model.",
    BROKEN: "Offline, on a deliberately bad provider: every task should fail.",
}
_METRIC_COLUMNS = ("SECONDS", "TOKENS IN", "TOKENS OUT", "COST", "CALLS", "MALFORMED")


def format_report(outcomes: Sequence[EvalOutcome]) -> list[str]:
    """Format `outcomes` as one table per target, plus a comparison of multiple targets."""
    outcomes_by_target: dict[str, list[EvalOutcome]] = {}
    for outcome in outcomes:
        outcomes_by_target.setdefault(outcome.target, []).append(outcome)
    lines = []
    for target, group in outcomes_by_target.items():
        rows = [[o.task, o.verdict, *_format_metrics([o]), o.reason] for o in group]
        total_row = ["total", _format_pass_count(group), *_format_metrics(group), ""]
        label = OFFLINE_TARGET_LABELS.get(target)
        lines += ["", f"{target}. {label}" if label else target]
        lines += format_table([["TASK", "RESULT", *_METRIC_COLUMNS, "WHY"], *rows, total_row])
    if len(outcomes_by_target) > 1:
        lines += ["", "Comparison", *_format_comparison(outcomes_by_target)]
    return lines[1:]


def _format_comparison(outcomes_by_target: dict[str, list[EvalOutcome]]) -> list[str]:
    groups = outcomes_by_target.values()
    columns = [{outcome.task: outcome.verdict for outcome in group} for group in groups]
    task_rows = [[task, *(column.get(task, "-") for column in columns)] for task in columns[0]]
    totals = ([_format_pass_count(group), *_format_metrics(group)] for group in groups)
    total_rows = zip(("PASSED", *_METRIC_COLUMNS), *totals, strict=True)
    return format_table([["TASK", *outcomes_by_target], *task_rows, *total_rows])


def _format_pass_count(outcomes: Sequence[EvalOutcome]) -> str:
    verdicts = [outcome.verdict for outcome in outcomes if outcome.verdict != "n/a"]
    return f"{verdicts.count('pass')}/{len(verdicts)}"


def _format_metrics(outcomes: Sequence[EvalOutcome]) -> list[str]:
    costs = [outcome.cost_usd for outcome in outcomes]
    return [
        f"{sum(outcome.seconds for outcome in outcomes):.1f}",
        _format_total([outcome.input_tokens for outcome in outcomes]),
        _format_total([outcome.output_tokens for outcome in outcomes]),
        format_total_cost(sum(filter(None, costs)), costs.count(None)),
        _format_total([outcome.tool_calls for outcome in outcomes]),
        _format_total([outcome.malformed_calls for outcome in outcomes]),
    ]


def _format_total(counts: Sequence[int | None]) -> str:
    known_total = sum(filter(None, counts))
    if None not in counts:
        return f"{known_total:,}"
    return f"{known_total:,}+" if known_total else "unknown"
