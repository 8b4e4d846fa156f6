"""The `Console` implementation that the inline chat and the full-screen app share."""

import time
from collections.abc import Awaitable, Callable, Sequence

from segue.controller import AgentOptions
from segue.core.events import Answer, CommandOutput, Event, Question
from segue.ui import os_integration
from segue.ui.blocks import NoticeBlock
from segue.ui.dialogs import ChoiceDialog, DialogManager
from segue.ui.presenter import SessionPresenter
from segue.ui.terminal import RawTerminal

# Runs `argv` in a directory with exclusive use of the terminal, and returns its exit status.
ProgramRunner = Callable[[Sequence[str], str | None], Awaitable[int]]


class InteractiveConsole(DialogManager):
    """Base class that connects a session's `SessionPresenter` to dialogs on a terminal."""

    can_ask = True

    def __init__(
        self, options: AgentOptions, terminal: RawTerminal, on_change: Callable[[], None]
    ) -> None:
        super().__init__(on_change)
        self.terminal, self.presenter = terminal, SessionPresenter(options, self, on_change)
        self.busy_since: float | None = None

    def update_busy_since(self) -> None:
        """Update `busy_since` from the session state. Must be called once per frame."""
        self.busy_since = (self.busy_since or time.monotonic()) if self.presenter.is_busy else None

    def cancel_current_operation(self) -> bool:
        """Close the open dialog or interrupt the running job. Return False if there is neither."""
        if self.dialog and not self.presenter.controller.is_turn_running:
            self.dialog.close(None)
            return True
        return self.presenter.interrupt_job()

    def show_event(self, event: Event) -> None:
        self.presenter.show_event(event)

    def print_output(self, output: CommandOutput) -> None:
        self.presenter.print_output(output)

    def on_session_changed(self) -> None:
        self.presenter.replay_history()

    async def ask_question(self, question: Question) -> Answer | None:
        if (key := await self._run_dialog(dialog := ChoiceDialog(question))) is None:
            return None
        # Closing the dialog erases the question, so keep its detail unless a tool call row follows.
        has_text_detail = question.detail and question.detail_kind == "text"
        is_detail_redundant = dialog.is_printed or self.presenter.transcript.running_calls
        if has_text_detail and key != "n" and not is_detail_redundant:
            self.presenter.add_blocks(NoticeBlock(question.detail, "quiet"))
        choice = next(choice for choice in question.choices if choice.key == key)
        text = dialog.answer_text or (
            await self.read_text(choice.label) if choice.takes_text else None
        )
        return Answer(key, text or "")

    def copy_text(self, text: str) -> None:
        os_integration.copy_to_clipboard(
            text, self.terminal, self.presenter.controller.workspace.project_root
        )

    def set_input(self, text: str) -> None:
        raise NotImplementedError

    async def run_program(self, argv: Sequence[str]) -> int:
        raise NotImplementedError
