"""Session console and input buffers of the inline chat."""

from collections.abc import AsyncGenerator, Callable, Iterable, Sequence

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory

from segue.controller import AgentOptions, SessionController
from segue.ui import input_history
from segue.ui.completion import InputCompleter
from segue.ui.console import InteractiveConsole, ProgramRunner
from segue.ui.dialogs import ChoiceDialog, Dialog, TextInputDialog
from segue.ui.terminal import RawTerminal


class ChatConsole(InteractiveConsole):
    """The chat's input state, which the key bindings modify and the renderer displays."""

    def __init__(
        self,
        options: AgentOptions,
        terminal: RawTerminal,
        *,
        on_change: Callable[[], None],
        on_dialog_change: Callable[[], None],
        run_in_terminal: ProgramRunner,
    ) -> None:
        super().__init__(options, terminal, on_change)
        self.draft = Buffer(
            history=InMemoryHistory(input_history.load_history()),
            completer=_CompleterAdapter(self.presenter.controller),
            complete_while_typing=True,
            tempfile_suffix=".md",
            on_text_changed=self._on_draft_changed,
        )
        self.dialog_input = Buffer(multiline=False)
        # This stays set briefly after the dialog closes, until `dialog_input` is cleared.
        self.is_input_secret = False
        self.is_quit_pending = False  # the last key was Ctrl+C, with nothing to cancel or clear
        self._on_dialog_change, self._run_in_terminal = on_dialog_change, run_in_terminal

    @property
    def active_buffer(self) -> Buffer:
        return self.dialog_input if isinstance(self.dialog, TextInputDialog) else self.draft

    def set_input(self, text: str) -> None:
        self.draft.document = Document("\n".join(filter(None, (text, self.draft.text))))

    async def run_program(self, argv: Sequence[str]) -> int:
        controller = self.presenter.controller
        directory = controller.workspace.directory if controller.is_open else None
        return await self._run_in_terminal(argv, directory)

    def _set_dialog(self, dialog: Dialog | None) -> None:
        super()._set_dialog(dialog)
        line = dialog.line if isinstance(dialog, TextInputDialog) else None
        self.dialog_input.reset(Document(line.text if line else ""))
        self.is_input_secret = bool(line and line.is_secret)
        self._on_dialog_change()

    def _on_draft_changed(self, _: Buffer) -> None:
        self.is_quit_pending = False
        if isinstance(self.dialog, ChoiceDialog):
            self.dialog.reset_armed_state()


class _CompleterAdapter(Completer):
    """Adapts `InputCompleter` to prompt_toolkit's asynchronous completion interface."""

    def __init__(self, controller: SessionController) -> None:
        self._controller, self._completer = controller, InputCompleter(controller)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        return ()

    async def get_completions_async(
        self, document: Document, complete_event: CompleteEvent
    ) -> AsyncGenerator[Completion, None]:
        if self._controller.is_open:
            for candidate in await self._completer.get_candidates(document.text_before_cursor):
                yield Completion(
                    candidate.text, -candidate.replace_length, display_meta=candidate.help
                )
