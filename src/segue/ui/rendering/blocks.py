"""Renders each block type. Markers occupy the left margin, and content is aligned after them."""

import re
from collections.abc import Iterator

from rich.text import Text

from segue.core.events import Question
from segue.core.handoff import Handoff
from segue.core.text import format_count
from segue.ui import PROMPT
from segue.ui.blocks import (
    Block,
    DiffBlock,
    NoticeBlock,
    ReasoningBlock,
    ShellOutputBlock,
    TodoListBlock,
    ToolCallBlock,
    UserMessageBlock,
)
from segue.ui.markdown import CodeLineBlock
from segue.ui.rendering.code import highlight_code, render_diff, render_diff_stat
from segue.ui.rendering.markdown import MAX_TEXT_WIDTH, render_inline, render_markdown_block
from segue.ui.rendering.text import MARGIN, crop_text, encode_ansi, style_text, wrap_text
from segue.ui.theme import Theme

SPINNER_INTERVAL_SECONDS = 0.12
_SPINNER_FRAMES = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MAX_OUTPUT_ROWS = 5
_MAX_DIFF_LINES = 40
_MAX_USER_MESSAGE_LINES = 20
_CSI_PATTERN = r"\x1b\[[0-9;?]*[A-Za-z]"


def render_block(block: Block, theme: Theme, width: int) -> Iterator[Text]:
    """Lazily yield the rows of `block`, each at most `width` cells wide."""
    text_width = min(width, MAX_TEXT_WIDTH)
    match block:
        case UserMessageBlock():
            yield from _render_user_message(block, theme, width)
        case ReasoningBlock(text, is_collapsed):
            reasoning = render_inline(text, theme)
            reasoning.stylize(f"italic {theme.muted}")
            if is_collapsed:
                yield crop_text(style_text("∴ ", theme.muted) + reasoning, text_width)
            else:
                yield from wrap_text(reasoning, text_width)
        case ToolCallBlock():
            yield from _render_tool_call(block, theme, width)
        case ShellOutputBlock(text):
            yield from _render_output(text, theme, width)
        case TodoListBlock():
            yield from _render_todo_list(block, theme, text_width)
        case DiffBlock(text):
            yield from render_diff(text, theme, width)
        case NoticeBlock():
            yield from _render_notice(block, theme, width)
        case Handoff():
            route = f"{block.source} → {block.target}" if block.source else block.target
            yield from wrap_text(
                style_text(route, theme.accent), width, style_text("⇄ ", theme.accent)
            )
            yield from wrap_text(style_text(block.summary, theme.muted), text_width)
        case Question():
            yield from _render_question(block, theme, width)
        case _:
            yield from render_markdown_block(block, theme, width)


def render_block_as_ansi(block: Block, theme: Theme, width: int) -> Iterator[str]:
    return map(encode_ansi, render_block(block, theme, width))


def render_choice_list(question: Question, theme: Theme, width: int) -> Iterator[Text]:
    for choice in question.choices:
        key = style_text(f"{MARGIN}{choice.key}  ", f"bold {theme.accent}")
        yield from wrap_text(style_text(choice.label), width, key)


def render_spinner(elapsed_seconds: float, hint: str, theme: Theme, width: int) -> Text:
    minutes, remaining_seconds = divmod(int(elapsed_seconds), 60)
    elapsed_text = f"{minutes}m {remaining_seconds:02}s" if minutes else f"{remaining_seconds}s"
    spinner = style_text(
        _SPINNER_FRAMES[int(elapsed_seconds / SPINNER_INTERVAL_SECONDS) % len(_SPINNER_FRAMES)],
        theme.accent,
    )
    return crop_text(spinner + style_text(f" {elapsed_text} · {hint}", theme.muted), width)


def _render_user_message(message: UserMessageBlock, theme: Theme, width: int) -> Iterator[Text]:
    if message.is_pending:
        yield crop_text(style_text(f"↳ {message.text[:width]}", theme.muted), width)
        return
    lines = message.text.split("\n")
    text = style_text("\n".join(lines[:_MAX_USER_MESSAGE_LINES]), "bold")
    if omitted_count := len(lines[_MAX_USER_MESSAGE_LINES:]):
        text += style_text(f"\n… {format_count(omitted_count, 'more line')}", theme.muted)
    yield from wrap_text(text, width, style_text(PROMPT, f"bold {theme.accent}"))


def _render_tool_call(call: ToolCallBlock, theme: Theme, width: int) -> Iterator[Text]:
    marker, color = {
        "running": ("○", theme.accent),
        "done": ("●", theme.success),
        "failed": ("✗", theme.error),
        "stopped": ("○", theme.muted),
    }[call.state]
    status_text = (
        style_text("stopped", theme.muted)
        if call.state == "stopped"
        else style_text(call.status_text, color)
    )
    status_text = render_diff_stat(call.diff, theme) if call.diff else status_text
    status_text = Text.assemble("  ", status_text) if status_text else status_text
    line = Text.assemble(
        (marker, color), " ", style_text(call.name), " ", style_text(call.summary, theme.muted)
    )
    yield crop_text(line, width - status_text.cell_len) + status_text
    if call.diff and not call.is_diff_displayed:
        yield from render_diff(
            call.diff, theme, width, max_lines=_MAX_DIFF_LINES, should_show_file_names=False
        )
    yield from _render_output(call.output, theme, width)


def _render_output(output_text: str, theme: Theme, width: int) -> Iterator[Text]:
    gutter = style_text(MARGIN + "│ ", theme.faint)
    raw_lines = re.sub(_CSI_PATTERN, "", output_text).split("\n")
    # Keep only the text after the last carriage return, which progress bars use to redraw a line.
    lines = [line.rstrip().rpartition("\r")[2] for line in raw_lines if line.strip()]
    if len(lines) == 1:
        yield from wrap_text(style_text(lines[0][:400], theme.muted), width, gutter, gutter)
        return
    for index, text in enumerate(lines[-_MAX_OUTPUT_ROWS:]):
        is_truncated = index == 0 and len(lines) > _MAX_OUTPUT_ROWS
        prefix = style_text(MARGIN + "┆ ", theme.faint) if is_truncated else gutter
        yield crop_text(prefix + style_text(text[: width * 2], theme.muted), width)


def _render_todo_list(todos: TodoListBlock, theme: Theme, width: int) -> Iterator[Text]:
    done_count = sum(status == "done" for status, _ in todos.tasks)
    progress_label = (f"{done_count} of {len(todos.tasks)} done", theme.muted)
    yield crop_text(Text.assemble(("●", theme.success), " todo ", progress_label), width)
    status_styles = {
        "done": ("✓", theme.success, theme.muted),
        "in_progress": ("▸", theme.accent, "bold"),
    }
    for status, text in todos.tasks:
        marker, color, style = status_styles.get(status, ("·", theme.muted, ""))
        yield from wrap_text(
            style_text(text, style), width, style_text(f"{MARGIN}{marker} ", color)
        )


def _render_notice(notice: NoticeBlock, theme: Theme, width: int) -> Iterator[Text]:
    marker, style = {
        "plain": (MARGIN, ""),
        "title": (MARGIN, f"bold {theme.accent}"),
        "quiet": (MARGIN, theme.muted),
        "warning": ("! ", theme.warning),
        "error": ("✗ ", theme.error),
    }[notice.level]
    for line in notice.text.rstrip().split("\n"):
        indent = min(len(line) - len(line.lstrip(" ")), width // 4)
        text = style_text(line[indent:].removesuffix("\r"), style)
        yield from wrap_text(text, width, style_text(marker + line[:indent], style))
        marker = MARGIN


def _render_question(question: Question, theme: Theme, width: int) -> Iterator[Text]:
    """Render `question` without truncation, because the user approves what is displayed."""
    text = style_text(question.short_title or question.title, "bold")
    if question.reason:
        text += style_text(f" ({question.reason})", theme.muted)
    yield from wrap_text(text, width, style_text("? ", f"bold {theme.accent}"))
    if question.detail_kind == "diff":
        yield from render_diff(question.detail, theme, width, should_show_file_names=False)
    elif question.detail_kind == "command":
        for index, line in enumerate(question.detail.split("\n")):
            prefix = style_text(MARGIN + ("  " if index else "$ "), theme.muted)
            yield from wrap_text(highlight_code(CodeLineBlock(line, "bash"), theme), width, prefix)
    elif question.detail:
        yield from _render_notice(NoticeBlock(question.detail), theme, min(width, MAX_TEXT_WIDTH))
