"""Console and display state of one open session, independent of Textual widgets."""

from collections.abc import Callable, Sequence
from typing import Literal

from segue.controller import AgentOptions
from segue.core.events import Choice, Question
from segue.store.sessions import SessionInfo
from segue.ui.console import InteractiveConsole, ProgramRunner
from segue.ui.dialogs import InputLine
from segue.ui.terminal import RawTerminal
from segue.ui.tui.scrollback import Scrollback

SessionViewState = Literal["new", "running", "waiting", "done", "failed"]


def format_session_title(info: SessionInfo) -> str:
    """Return the title in `info`, with a prefix for forks, which inherit the parent's title."""
    return f"Fork: {info.title}" if info.is_fork else info.title


class SessionView(InteractiveConsole):
    """The scrollback, draft and dialogs of one open session in the full-screen app."""

    def __init__(
        self,
        options: AgentOptions,
        terminal: RawTerminal,
        on_change: Callable[[], None],
        run_in_terminal: ProgramRunner,
    ) -> None:
        super().__init__(options, terminal, on_change)
        self.scrollback = self.presenter.transcript = Scrollback()
        self.draft = InputLine()
        self.open_error: Exception | None = None  # set if the session failed to open
        self.is_selected = False
        self._run_in_terminal = run_in_terminal

    @property
    def state(self) -> SessionViewState:
        controller = self.presenter.controller
        if self.dialog:
            return "waiting"
        if controller.is_busy:
            return "running"
        last_result = controller.last_result if controller.is_open else None
        if self.open_error or (last_result and last_result.stop == "error"):
            return "failed"
        return "done" if controller.is_open and controller.session_log.info.messages else "new"

    @property
    def title(self) -> str:
        controller = self.presenter.controller
        title = format_session_title(controller.session_log.info) if controller.is_open else ""
        return title or "New session"

    @property
    def directory(self) -> str | None:
        controller = self.presenter.controller
        return (
            controller.workspace.directory if controller.is_open else controller.options.directory
        )

    def on_session_changed(self) -> None:
        recent_blocks = self.scrollback.clear_blocks()
        super().on_session_changed()
        self.presenter.add_blocks(*recent_blocks)

    def set_input(self, text: str) -> None:
        self.draft.set_text("\n".join(filter(None, (text, self.draft.text))))
        self._on_change()

    async def run_program(self, argv: Sequence[str]) -> int:
        # Without confirmation, the program would read input that is meant for another session.
        if not self.is_selected or self.terminal.is_suspended:
            question = Question(f"Run {argv[0]} in the foreground?", (Choice("y", "Yes"),))
            if await self.ask_question(question) is None:
                return 130
        return await self._run_in_terminal(argv, self.directory)
