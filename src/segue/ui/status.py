"""The status line: target, mode, context used, cost and branch."""

from msgspec import Struct
from rich.text import Text

from segue.commands.formatting import MODE_NAMES, format_total_cost
from segue.controller import SessionController
from segue.core.actions import PermissionMode
from segue.host.git.repository import read_branch
from segue.ui.rendering.text import crop_text, style_text
from segue.ui.theme import Theme

_CONTEXT_WARNING_PERCENT = 80


class StatusLineData(Struct, frozen=True):
    server: str
    model: str
    mode: PermissionMode
    context_tokens: int
    context_window: int
    cost: str
    branch: str


def build_status(controller: SessionController) -> StatusLineData:
    info, status = controller.session_log.info, controller.get_status()
    cost = format_total_cost(info.cost_usd, info.unpriced) if info.cost_usd else ""
    return StatusLineData(
        status.server,
        status.model,
        status.mode,
        status.context_tokens,
        status.context_window,
        cost,
        read_branch(controller.workspace.directory),
    )


def render_status_line(status: StatusLineData, theme: Theme, width: int) -> Text:
    """Render `status` within `width` columns, dropping fields from the right but never the mode."""
    usage_percent = round(100 * status.context_tokens / status.context_window)
    usage_text = f"{usage_percent or '<1'}% of context"
    mode_styles = {"default": theme.muted, "yes": theme.warning}
    parts = [
        style_text(":".join(filter(None, (status.server, status.model))), theme.accent),
        style_text(MODE_NAMES[status.mode], mode_styles.get(status.mode, theme.name)),
        style_text(
            usage_text, theme.warning if usage_percent >= _CONTEXT_WARNING_PERCENT else theme.muted
        ),
        *(style_text(text, theme.muted) for text in (status.cost, status.branch) if text),
    ]
    separator = style_text(" · ", theme.faint)
    while len(parts) > 2 and separator.join(parts).cell_len > width:
        parts.pop()
    if separator.join(parts).cell_len > width:
        max_width = width - len(separator) - len(parts[1])
        parts[0] = crop_text(style_text(status.model or status.server, theme.accent), max_width)
    return crop_text(separator.join(parts), width)
