"""Renders the session sidebar and the title bar above the conversation."""

import os
import time
from collections import Counter

from rich.text import Text

from segue.store.sessions import SessionInfo
from segue.ui import abbreviate_home
from segue.ui.rendering import crop_text, style_text
from segue.ui.theme import Theme
from segue.ui.tui.session_manager import SessionManager
from segue.ui.tui.session_view import SessionView, SessionViewState, format_session_title

ClickTarget = SessionView | SessionInfo | None  # the session that a click on a row opens

STATE_MARKERS: dict[SessionViewState, str] = {
    "new": "·",
    "running": "○",
    "waiting": "?",
    "done": "●",
    "failed": "✗",
}
_KEY_HINTS = (("ctrl+n", "new session"), ("ctrl+l", "sessions"), ("ctrl+p", "commands"))
_AGE_UNITS = (("y", 365 * 86400), ("d", 86400), ("h", 3600), ("m", 60))


def render_sidebar(
    session_manager: SessionManager, theme: Theme, width: int, height: int
) -> list[tuple[Text, ClickTarget]]:
    text_width = width - 3
    rows: list[tuple[Text, ClickTarget]] = []
    for session in session_manager.sessions:
        rows += [
            (row, session)
            for row in _render_session_item(session, session_manager, theme, text_width)
        ] + [(Text(), None)]
    if stored_sessions := session_manager.list_stored_sessions()[:height]:
        rows.append((style_text("  Earlier", f"bold {theme.muted}"), None))
    for info in stored_sessions:
        age_text = style_text(format_age(info), theme.faint)
        title = style_text(f"  {format_session_title(info) or info.name}", theme.muted)
        rows.append((_justify_pair(title, age_text, text_width), info))
    hints = [
        style_text(f"  {key} ") + style_text(description, theme.muted)
        for key, description in _KEY_HINTS
    ]
    header = [style_text("  segue", "bold"), Text()]
    footer = [Text(), *hints] if height > 14 else []
    body_height = max(height - len(header) - len(footer) - 1, 0)
    first_row = max(
        3 * session_manager.sessions.index(session_manager.current_session) + 2 - body_height, 0
    )
    rows = [*rows[first_row : first_row + body_height], *[(Text(), None)] * body_height][
        :body_height
    ]
    rows = [*((row, None) for row in header), *rows, *((row, None) for row in footer)]
    rows = [
        (_justify_pair(row, style_text("│", theme.faint), width - 1), target)
        for row, target in rows
    ]
    return [*rows, (style_text("─" * (width - 2) + "╯", theme.faint), None)]


def render_title_bar(
    session_manager: SessionManager, theme: Theme, width: int, *, is_sidebar_visible: bool
) -> Text:
    """Render the title, with the directory if `is_sidebar_visible`, else other sessions' states."""
    session, dash = session_manager.current_session, style_text("─ ", theme.faint)
    title = dash + style_text(session.title, "bold")
    states = Counter(
        other_session.state
        for other_session in session_manager.sessions
        if other_session is not session
    )
    if states and not is_sidebar_visible:
        state_counts = [
            style_text(f"{n} {state}", _get_state_style(state, theme))
            for state, n in states.items()
        ]
        right_text = style_text(" · ", theme.faint).join(state_counts)
    else:
        directory = abbreviate_home(session.directory or session_manager.project.directory)
        can_fit_directory = len(directory) <= max(width - title.cell_len - 4, width // 3)
        right_text = crop_text(
            style_text(
                directory if can_fit_directory else os.path.basename(directory), theme.muted
            ),
            width // 2,
        )
    title = crop_text(title, width - right_text.cell_len - 4)
    line = "─" * (width - title.cell_len - right_text.cell_len - 2)
    return title + style_text(f" {line} ", theme.faint) + right_text


def format_age(info: SessionInfo) -> str:
    seconds = int(time.time() - info.updated)
    for unit, unit_seconds in _AGE_UNITS:
        if seconds >= unit_seconds:
            return f"{seconds // unit_seconds}{unit}"
    return "now"


def _render_session_item(
    session: SessionView, session_manager: SessionManager, theme: Theme, width: int
) -> list[Text]:
    is_current, state = session is session_manager.current_session, session.state
    bar = style_text("▎" if is_current else " ", theme.accent)
    color = _get_state_style(state, theme)
    title = style_text(f" {STATE_MARKERS[state]} ", color) + style_text(
        session.title, "bold" if is_current else ""
    )
    subtitle = style_text(f"   {state}", color)
    if session.directory and session.directory != session_manager.project.directory:
        subtitle += style_text(f" · {os.path.basename(session.directory)}", theme.muted)
    return [crop_text(bar + row, width) for row in (title, subtitle)]


def _get_state_style(state: SessionViewState, theme: Theme) -> str:
    colors = {"running": theme.name, "waiting": f"bold {theme.warning}", "done": theme.success}
    return theme.error if state == "failed" else colors.get(state, theme.muted)


def _justify_pair(left_text: Text, right_text: Text, width: int) -> Text:
    left_text = crop_text(left_text, width - right_text.cell_len - 1)
    return Text.assemble(
        left_text, " " * (width - left_text.cell_len - right_text.cell_len), right_text
    )
