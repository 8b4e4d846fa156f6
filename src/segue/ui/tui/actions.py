"""Application-level actions, invoked by a key binding or from the command palette."""

import asyncio
import functools
import os
import shlex
import tempfile
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from segue.commands.parsing import parse_command
from segue.core.text import format_count, truncate_to_line
from segue.host.git.worktrees import add_worktree
from segue.ui import abbreviate_home
from segue.ui.blocks import NoticeBlock
from segue.ui.tui.renderer import FrameRenderer
from segue.ui.tui.session_view import SessionView, format_session_title
from segue.ui.tui.sidebar import STATE_MARKERS, format_age
from segue.ui.tui.state import AppState

ActionHandler = Callable[[], Awaitable[None]]


class AppAction(NamedTuple):
    key: str
    description: str
    handler: ActionHandler


class ActionRunner:
    """Runs each action in its own task, so that its dialogs can receive later key presses."""

    def __init__(
        self,
        state: AppState,
        renderer: FrameRenderer,
        *,
        spawn_task: Callable[[Awaitable[None]], object],
        request_exit: Callable[[int], None],
        suspend_process: Callable[[], None],
    ) -> None:
        self.suspend_process = suspend_process
        self._state, self._renderer = state, renderer
        self._manager, self._dialogs = state.session_manager, state.dialog_manager
        self._spawn_task, self._request_exit = spawn_task, request_exit
        self._actions = (
            AppAction("ctrl+n", "Start a session, here or in a worktree", self._start_session),
            AppAction("ctrl+l", "Go to a session, open or stored", self._select_session),
            AppAction("alt+w", "Close this session", self._close_session),
            AppAction("ctrl+o", "Open or close the tool calls", self._toggle_cards),
            AppAction("alt+l", "Show or hide the session list", self._toggle_sidebar),
            AppAction("ctrl+r", "Search the lines you have typed", self._search_history),
            AppAction("ctrl+g", "Write the prompt in your editor", self._edit_draft),
            AppAction("ctrl+q", "Quit", self.quit_app),
        )
        self._handlers_by_key = {action.key: action.handler for action in self._actions}
        self._handlers_by_key["ctrl+p"] = self._open_palette

    def find_action(self, key: str) -> ActionHandler | None:
        return self._handlers_by_key.get(key)

    def start_action(self, handler: ActionHandler) -> None:
        """Cancel the dialog of the previous action, if any, and run `handler` in a task."""
        if self._dialogs.dialog:
            self._dialogs.dialog.close(None)
        self._spawn_task(handler())

    def submit_line(self, line: str) -> None:
        """Submit `line` to the selected session, reopening the session if it failed to open."""
        session = self._state.session
        session.scrollback.top_position = None
        if parse_command(line) == ("quit", ""):
            self.start_action(functools.partial(self._quit_session, session))
        elif line.strip():
            session.presenter.submit_line(line)
            if session.open_error:
                self._manager.run_session(session)

    async def quit_app(self) -> None:
        if await self._confirm_quit():
            self._request_exit(0)

    async def _quit_session(self, session: SessionView) -> None:
        if await self._confirm_quit():
            if session.presenter.controller.is_open:
                session.presenter.submit_line("/quit")
            else:
                self._request_exit(0)

    async def _start_session(self) -> None:
        manager = self._manager
        await manager.refresh_listings()
        directory = manager.current_session.directory or manager.project.directory
        if not manager.worktrees:
            manager.start_session(directory)
            return
        other_worktrees = [w for w in manager.worktrees if w.directory != directory]
        rows = [
            ("Here", abbreviate_home(directory)),
            ("In a new worktree", "its own branch and directory"),
        ]
        rows += [
            (f"In {worktree.branch or 'a worktree'}", abbreviate_home(worktree.directory))
            for worktree in other_worktrees
        ]
        index = await self._select_row("Start a session", rows)
        if index == 0:
            manager.start_session(directory)
        elif index == 1:
            await self._start_worktree_session(directory)
        elif index is not None:
            manager.start_session(other_worktrees[index - 2].directory)

    async def _start_worktree_session(self, directory: str) -> None:
        text = await self._dialogs.read_text("The worktree's branch, new or existing")
        if branch := (text or "").strip():
            notice = NoticeBlock(f"Checking out {branch} in a worktree.", "quiet")
            self._state.session.presenter.add_blocks(notice)
            worktree = await asyncio.to_thread(add_worktree, directory, branch)
            self._manager.start_session(worktree.directory)
            await self._manager.refresh_listings()

    async def _select_session(self) -> None:
        await self._manager.refresh_listings()
        open_sessions = list(self._manager.sessions)
        stored_sessions = self._manager.list_stored_sessions()
        rows = [(f"{STATE_MARKERS[view.state]} {view.state}", view.title) for view in open_sessions]
        rows += [
            (f"  {format_age(info)}", f"{format_session_title(info)}  ({info.name})")
            for info in stored_sessions
        ]
        if (index := await self._select_row("Go to a session", rows)) is None:
            return
        if index < len(open_sessions):
            self._manager.select_session(open_sessions[index])
        else:
            self._manager.resume_session(stored_sessions[index - len(open_sessions)])

    async def _close_session(self) -> None:
        session = self._state.session
        is_idle = not session.presenter.is_busy
        if is_idle or await self._confirm_stop("This session is running.", "close it"):
            self._manager.close_session(session)

    async def _confirm_quit(self) -> bool:
        busy_count = sum(session.presenter.is_busy for session in self._manager.sessions)
        verb = "is" if busy_count == 1 else "are"
        title = f"{format_count(busy_count, 'session')} {verb} running."
        return not busy_count or await self._confirm_stop(title, "quit")

    async def _confirm_stop(self, title: str, action_text: str) -> bool:
        return await self._dialogs.request_confirmation(
            title, f"Stop and {action_text}", "Keep working"
        )

    async def _search_history(self) -> None:
        draft = self._state.session.draft
        lines = list(dict.fromkeys(reversed(self._state.history)))
        labels = [truncate_to_line(line, 400) for line in lines]
        if (index := await self._dialogs.select_option("History", labels)) is not None:
            draft.set_text(lines[index])

    async def _edit_draft(self) -> None:
        session = self._state.session
        editor_argv = shlex.split(os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi")
        with tempfile.TemporaryDirectory() as directory:
            path = os.path.join(directory, "prompt.md")
            with open(path, "w", encoding="utf-8") as file:  # noqa: ASYNC230
                file.write(session.draft.text)
            if await session.run_program([*editor_argv, path]) == 0:
                with open(path, encoding="utf-8-sig", errors="replace") as file:  # noqa: ASYNC230
                    session.draft.set_text(file.read().removesuffix("\n"))

    async def _toggle_cards(self) -> None:
        self._state.session.scrollback.toggle_cards()

    async def _toggle_sidebar(self) -> None:
        self._renderer.toggle_sidebar()

    async def _open_palette(self) -> None:
        controller = self._state.session.presenter.controller
        commands = controller.list_commands() if controller.is_open else []
        rows = [(action.key, action.description) for action in self._actions]
        rows += [(f"/{command.name}", command.help) for command in commands]
        if (index := await self._select_row("Commands", rows)) is None:
            return
        if index < len(self._actions):
            await self._actions[index].handler()
        else:
            self.submit_line(rows[index][0])

    async def _select_row(self, title: str, rows: list[tuple[str, str]]) -> int | None:
        """Show `rows` in two aligned columns; return the selected index, or None if cancelled."""
        width = max(len(label) for label, _ in rows)
        options = [f"{label:{width}}  {description}" for label, description in rows]
        return await self._dialogs.select_option(title, options)
