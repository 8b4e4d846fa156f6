"""Formatting of costs, modes and handoff reports, shared by all frontends."""

from collections import Counter

from segue.core.actions import PermissionMode
from segue.core.handoff import Handoff
from segue.core.text import format_count

MODE_NAMES: dict[PermissionMode, str] = {
    "default": "ask first",
    "yes": "auto-approve",
    "no_edit": "read-only",
    "plan": "plan",
}
MODE_DESCRIPTIONS: dict[PermissionMode, str] = {
    "default": "changes and commands need approval",
    "yes": "changes and sandboxed commands run without approval",
    "no_edit": "nothing can be changed",
    "plan": "nothing can be changed until you approve a plan",
}
_CONTENT_SUBJECTS = ("summary", "message", "tool call", "image", "reasoning block")
_CONTEXT_WARNING_RATIO = 0.7  # Fraction of the context window.


def describe_mode(mode: PermissionMode) -> str:
    return f"{MODE_NAMES[mode]}: {MODE_DESCRIPTIONS[mode]}"


def format_cost(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return f"${cost:.4f}" if 0 < cost < 0.1 else f"${cost:,.2f}"


def format_total_cost(cost: float, unpriced_count: int) -> str:
    """Format `cost`, marked with "+" as a lower bound if `unpriced_count` is non-zero."""
    return format_cost(cost or None) + "+" * bool(cost) if unpriced_count else format_cost(cost)


def format_switch_report(handoff: Handoff) -> list[str]:
    """Return the lines of `handoff` that are relevant to confirming a switch."""
    lost_items = [item for item in handoff.items if item.grade in ("degraded", "refused")]
    retained_counts = Counter[str]()
    for item in handoff.items:
        is_retained = item not in lost_items and item.subject in _CONTENT_SUBJECTS
        retained_counts[item.subject] += item.count if is_retained else 0
    retained_labels = [
        format_count(count, subject) for subject, count in retained_counts.items() if count
    ]
    lines = [f"Carries over: {', '.join(retained_labels)}."] if retained_labels else []
    for item in lost_items:
        if item.subject == "conversation":
            lines.append(f"The conversation {item.detail}.")
        else:
            lines.append(f"{format_count(item.count, item.subject)} {item.detail}.")
    if handoff.lost:
        lines.append(f"{handoff.target} lacks {' and '.join(handoff.lost)}.")
    token_count, context_window = handoff.estimated_tokens, handoff.context_window
    if context_window and token_count > context_window * _CONTEXT_WARNING_RATIO:
        lines.append(f"Size: about {token_count:,} tokens, in a window of {context_window:,}.")
    return lines


def format_handoff_report(handoff: Handoff) -> list[str]:
    context_window = handoff.context_window
    window_text = (
        f"in a window of {context_window:,}" if context_window else "in a window of unknown size"
    )
    width = max((len(f"{item.count:,} {item.subject}") for item in handoff.items), default=0) + 1
    return [
        f"{handoff.source or 'this session'} → {handoff.target}: {handoff.grade}",
        *(
            f"  {item.grade:13} {format_count(item.count, item.subject):{width}}  {item.detail}"
            for item in handoff.items
        ),
        f"Capabilities gained: {', '.join(handoff.gained) or 'none'}",
        f"Capabilities lost: {', '.join(handoff.lost) or 'none'}",
        f"Size: about {handoff.estimated_tokens:,} tokens, {window_text}",
        f"Text SHA-256: {handoff.text_sha256}",
    ]
