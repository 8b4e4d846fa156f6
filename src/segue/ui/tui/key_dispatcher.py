"""Dispatches each key to the app, the visible dialog or the current session's draft."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from textual import events

from segue.commands.parsing import may_contain_key
from segue.ui.completion import InputCompleter
from segue.ui.dialogs import ChoiceDialog, SelectionDialog, TextInputDialog
from segue.ui.tui.actions import ActionRunner
from segue.ui.tui.renderer import FrameRenderer
from segue.ui.tui.session_view import SessionView
from segue.ui.tui.state import AppState

_SESSION_OFFSETS = {"alt+up": -1, "alt+down": 1, "ctrl+pageup": -1, "ctrl+pagedown": 1}
_MENU_OFFSETS = {"up": -1, "shift+tab": -1, "down": 1, "tab": 1}
_PAGE_OFFSETS = {"pageup": -1, "pagedown": 1}
_COMMANDS_BY_KEY = {"ctrl+s": "/switch", "ctrl+t": "/status"}


@functools.lru_cache(maxsize=1)
def _get_completer(session: SessionView) -> InputCompleter:
    return InputCompleter(session.presenter.controller)


class KeyDispatcher:
    """Routes key presses and pastes, and implements completion and history navigation."""

    def __init__(
        self,
        state: AppState,
        renderer: FrameRenderer,
        actions: ActionRunner,
        spawn_task: Callable[[Awaitable[None]], asyncio.Task[None]],
    ) -> None:
        self._state, self._editor = state, state.editor
        self._renderer, self._actions, self._spawn_task = renderer, actions, spawn_task
        self._history_offset, self._saved_draft = 0, ""  # the draft is saved when navigation starts
        self._completion_task: asyncio.Task[None] | None = None
        # The session and the text before the cursor, for which candidates are being loaded.
        self._completion_request: tuple[SessionView, str] | None = None

    @property
    def _session(self) -> SessionView:
        return self._state.session

    def reset_state(self) -> None:
        """Close the completion menu and reset history navigation after the input line changes."""
        self._close_menu()
        self._history_offset = 0

    def handle_paste(self, text: str) -> None:
        if isinstance(dialog := self._state.dialog, TextInputDialog):
            self._editor.type_text(" ".join(text.splitlines()))
            return
        if isinstance(dialog, ChoiceDialog):
            dialog.reset_armed_state()
        self._editor.type_text(text)
        self._request_completion()

    async def handle_key(self, event: events.Key) -> None:
        state, key, dialog = self._state, event.key, self._state.dialog
        is_quit_pending, state.is_quit_pending = state.is_quit_pending, False
        if key in ("escape", "ctrl+c"):
            self._handle_cancel_key(is_escape=key == "escape", is_quit_pending=is_quit_pending)
        elif action := self._actions.find_action(key):
            self._actions.start_action(action)
        elif key in _SESSION_OFFSETS and not state.dialog_manager.dialog:
            state.session_manager.cycle_session(_SESSION_OFFSETS[key])
        elif key == "ctrl+z":
            self._actions.suspend_process()
        elif isinstance(dialog, TextInputDialog):
            await self._handle_text_dialog_key(dialog, event)
        elif key in _PAGE_OFFSETS:
            self._renderer.scroll_pages(_PAGE_OFFSETS[key])
        elif key == "ctrl+end":
            self._session.scrollback.top_position = None
        elif isinstance(dialog, ChoiceDialog):
            await self._handle_choice_dialog_key(dialog, event)
        else:
            await self._handle_draft_key(event)

    def _handle_cancel_key(self, *, is_escape: bool, is_quit_pending: bool) -> None:
        if dialog := self._state.dialog_manager.dialog:
            dialog.close(None)
        elif is_escape and self._state.candidates:
            self._close_menu()
        elif self._session.cancel_current_operation():
            pass
        elif is_escape:
            self._session.scrollback.top_position = None
        elif self._session.draft.text:
            self._session.draft.set_text("")
        elif is_quit_pending:
            self._actions.start_action(self._actions.quit_app)
        else:
            self._state.is_quit_pending = True

    async def _handle_text_dialog_key(self, dialog: TextInputDialog, event: events.Key) -> None:
        offset = _MENU_OFFSETS.get(event.key) or 10 * _PAGE_OFFSETS.get(event.key, 0)
        if event.key == "enter":
            dialog.submit_text(self._editor.text)
        elif offset and isinstance(dialog, SelectionDialog):
            dialog.move_selection(self._editor.text, offset)
        elif event.key in _PAGE_OFFSETS:
            self._session.scrollback.scroll_pages(_PAGE_OFFSETS[event.key])
        else:
            await self._editor.apply_key(event)

    async def _handle_choice_dialog_key(self, dialog: ChoiceDialog, event: events.Key) -> None:
        letter = (event.character or "") if "+" not in event.key else ""
        clear_draft = functools.partial(self._session.draft.set_text, "")
        if self._state.dialog_manager.dialog:  # the user opened it, so it needs no arming delay
            if choice := dialog.find_choice(letter):
                dialog.close(choice.key)
        elif event.key in ("up", "down") and not self._editor.text:
            self._renderer.scroll_rows(_MENU_OFFSETS[event.key], is_in_question=True)
        elif dialog.is_armed and dialog.find_choice(letter):
            self._editor.type_text(letter)
            dialog.set_pending_key(self._editor.text, clear_draft)
        elif not (
            self._is_submit_key(event) and dialog.submit_draft(self._editor.text, clear_draft)
        ):
            dialog.reset_armed_state()
            await self._handle_draft_key(event)

    def _is_submit_key(self, event: events.Key) -> bool:
        """Return whether `event` is an Enter that does not accept a candidate or add a newline."""
        is_editing_key = (
            self._state.selected_index is not None or self._editor.text_before_cursor.endswith("\\")
        )
        return event.key == "enter" and not is_editing_key

    async def _handle_draft_key(self, event: events.Key) -> None:
        key, editor = event.key, self._editor
        if key == "tab" and self._state.selected_index is None:
            await asyncio.wait([self._request_completion()], timeout=1)
        if key in _MENU_OFFSETS and self._state.candidates:
            self._select_candidate(_MENU_OFFSETS[key])
        elif key == "enter":
            self._handle_enter()
        elif key == "ctrl+j":
            self.handle_paste("\n")
        elif key == "shift+tab":
            self._session.presenter.cycle_mode()
        elif key in _COMMANDS_BY_KEY:
            self._actions.submit_line(_COMMANDS_BY_KEY[key])
        elif key == "ctrl+d" and not editor.text:
            self._actions.start_action(self._actions.quit_app)
        elif key == "up" and editor.navigator.is_first_wrapped_line(editor.cursor_location):
            self._navigate_history(1)
        elif key == "down" and editor.navigator.is_last_wrapped_line(editor.cursor_location):
            self._navigate_history(-1)
        else:
            previous_text = editor.text
            await editor.apply_key(event)
            if editor.text == previous_text:
                self._close_menu()
            else:
                self._request_completion()

    def _handle_enter(self) -> None:
        line, index = self._editor.text, self._state.selected_index
        candidate = "" if index is None else self._state.candidates[index].text
        self._close_menu()
        if candidate.startswith("@"):
            self.handle_paste("" if candidate.endswith("/") else " ")
        elif self._editor.text_before_cursor.endswith("\\"):
            self._editor.type_text("\n", replace_length=1)
        else:
            if line.strip() and not may_contain_key(line) and self._state.history[-1:] != [line]:
                self._state.history.append(line)
            self._session.draft.set_text("")
            self._actions.submit_line(line)

    def _navigate_history(self, offset: int) -> None:
        if not self._history_offset:
            self._saved_draft = self._editor.text
        if 0 <= (history_offset := self._history_offset + offset) <= len(self._state.history):
            self._session.draft.set_text(
                self._state.history[-history_offset] if history_offset else self._saved_draft
            )
            self._editor.attach_line(self._session.draft)
            self._history_offset = history_offset

    def _select_candidate(self, offset: int) -> None:
        candidates, previous_index = self._state.candidates, self._state.selected_index
        if previous_index is None:
            index = min(offset, 0) % len(candidates)
            replace_length = candidates[index].replace_length
        else:
            index = (previous_index + offset) % len(candidates)
            replace_length = len(candidates[previous_index].text)
        self._state.selected_index, self._completion_request = index, None
        self._editor.type_text(candidates[index].text, replace_length=replace_length)

    def _close_menu(self) -> None:
        self._state.candidates, self._state.selected_index = [], None
        self._completion_request = None

    def _request_completion(self) -> asyncio.Task[None]:
        self._state.selected_index = None
        self._completion_request = (self._session, self._editor.text_before_cursor)
        if self._completion_task is None or self._completion_task.done():
            self._completion_task = self._spawn_task(self._load_candidates())
        return self._completion_task

    async def _load_candidates(self) -> None:
        """Serve completion requests serially; requests made during a search are coalesced."""
        while (request := self._completion_request) and request[0].presenter.controller.is_open:
            candidates = await _get_completer(request[0]).get_candidates(request[1])
            if request == self._completion_request:
                self._state.candidates, self._completion_request = candidates, None
