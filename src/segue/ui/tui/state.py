"""State of the full-screen app, which keys and actions modify and the renderer displays."""

from collections.abc import Callable

from segue.ui import input_history
from segue.ui.completion import CompletionCandidate
from segue.ui.dialogs import Dialog, DialogManager
from segue.ui.tui.session_manager import SessionManager
from segue.ui.tui.session_view import SessionView
from segue.ui.tui.widgets import InputEditor


class AppState:
    """The open sessions, and the input state that all of them share."""

    def __init__(self, session_manager: SessionManager, on_change: Callable[[], None]) -> None:
        self.session_manager = session_manager
        self.dialog_manager = DialogManager(on_change)  # for dialogs that belong to no session
        self.editor = InputEditor(on_change)
        self.history = input_history.load_history()
        self.candidates: list[CompletionCandidate] = []
        self.selected_index: int | None = None  # index into `candidates`
        self.is_quit_pending = False  # the last key was Ctrl+C, with nothing to cancel or clear

    @property
    def session(self) -> SessionView:
        """The selected session."""
        return self.session_manager.current_session

    @property
    def dialog(self) -> Dialog | None:
        """The visible dialog: an application dialog, or else that of the selected session."""
        return self.dialog_manager.dialog or self.session.dialog
