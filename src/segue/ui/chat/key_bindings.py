"""Key bindings of the inline chat."""

from collections.abc import Callable

from prompt_toolkit.filters import Condition, has_focus, is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.search import stop_search

from segue.commands.parsing import may_contain_key
from segue.ui.chat.console import ChatConsole
from segue.ui.chat.terminal_io import ESCAPE
from segue.ui.dialogs import ChoiceDialog, SelectionDialog, TextInputDialog

_SHIFT_ENTER = "\x1b[27;2;13~"


def create_key_bindings(console: ChatConsole, request_exit: Callable[[int], None]) -> KeyBindings:
    """Return the bindings for `console`. The quit keys call `request_exit` with the exit status."""
    bindings = KeyBindings()
    _bind_draft_keys(bindings, console, request_exit)
    _bind_dialog_keys(bindings, console)

    @bindings.add(ESCAPE)
    @bindings.add("c-c")
    def on_cancel_key(event: KeyPressEvent) -> None:
        is_escape = event.key_sequence[0].key == ESCAPE
        if is_searching():
            stop_search()
        elif is_escape and console.draft.complete_state:
            console.draft.cancel_completion()
        elif not (console.cancel_current_operation() or is_escape):
            if console.draft.text:
                console.draft.reset()
            elif console.is_quit_pending:
                request_exit(0)
            else:
                console.is_quit_pending = True

    bindings.add("c-z")(lambda event: event.app.suspend_to_background())
    return bindings


def _bind_draft_keys(
    bindings: KeyBindings, console: ChatConsole, request_exit: Callable[[int], None]
) -> None:
    draft, presenter, is_draft_focused = console.draft, console.presenter, has_focus(console.draft)

    def bind_key(*sequence: str) -> Callable[[Callable[[KeyPressEvent], None]], object]:
        return bindings.add(*sequence, filter=is_draft_focused)

    @bind_key("enter")
    def on_enter(event: KeyPressEvent) -> None:
        selected_completion = draft.complete_state and draft.complete_state.current_completion
        dialog = console.dialog
        if event.data == _SHIFT_ENTER:
            draft.insert_text("\n")
        elif selected_completion and selected_completion.text.startswith("@"):
            draft.insert_text("" if selected_completion.text.endswith("/") else " ")
            draft.complete_state = None
        elif draft.document.char_before_cursor == "\\" and draft.cursor_position:
            draft.delete_before_cursor()
            draft.insert_text("\n")
        elif not (
            isinstance(dialog, ChoiceDialog) and dialog.submit_draft(draft.text, draft.reset)
        ):
            line = draft.text
            draft.reset(append_to_history=not may_contain_key(line))
            presenter.submit_line(line)

    @bind_key("backspace")
    def on_backspace(event: KeyPressEvent) -> None:
        draft.delete_before_cursor()
        draft.start_completion()

    @bind_key("tab")
    def on_tab(event: KeyPressEvent) -> None:
        if draft.complete_state:
            draft.complete_next()
        else:
            draft.start_completion(select_first=True)

    @bind_key("c-d")
    def on_ctrl_d(event: KeyPressEvent) -> None:
        if draft.text:
            draft.delete()
        else:
            request_exit(0)

    def open_editor(event: KeyPressEvent) -> None:
        draft.open_in_editor()

    bind_key("c-g")(open_editor)
    bind_key("c-x", "c-e")(open_editor)
    bind_key("c-j")(lambda event: draft.insert_text("\n"))
    bind_key("escape", "enter")(lambda event: draft.insert_text("\n"))
    bind_key("s-tab")(lambda event: presenter.cycle_mode())
    bind_key("c-s")(lambda event: presenter.submit_line("/switch"))
    bind_key("c-t")(lambda event: presenter.submit_line("/status"))


def _bind_dialog_keys(bindings: KeyBindings, console: ChatConsole) -> None:
    is_armed = Condition(
        lambda: isinstance(console.dialog, ChoiceDialog) and console.dialog.is_armed
    )
    is_dialog_focused = has_focus(console.dialog_input)

    @bindings.add(Keys.Any, filter=is_armed & has_focus(console.draft))
    def on_key_while_armed(event: KeyPressEvent) -> None:
        if isinstance(console.dialog, ChoiceDialog) and event.data.isprintable():
            console.draft.insert_text(event.data)
            console.dialog.set_pending_key(console.draft.text, console.draft.reset)

    @bindings.add("enter", filter=is_dialog_focused)
    def on_enter(event: KeyPressEvent) -> None:
        if isinstance(console.dialog, TextInputDialog):
            console.dialog.submit_text(console.dialog_input.text)

    @bindings.add(Keys.BracketedPaste, filter=is_dialog_focused)
    def on_paste(event: KeyPressEvent) -> None:
        console.dialog_input.insert_text(" ".join(event.data.splitlines()))

    def create_move_handler(offset: int) -> Callable[[KeyPressEvent], None]:
        def move_selection(event: KeyPressEvent) -> None:
            if isinstance(console.dialog, SelectionDialog):
                console.dialog.move_selection(console.dialog_input.text, offset)

        return move_selection

    offsets = {"up": -1, "c-p": -1, "s-tab": -1, "down": 1, "c-n": 1, "tab": 1}
    for key, offset in (offsets | {"pageup": -10, "pagedown": 10}).items():
        bindings.add(key, filter=is_dialog_focused)(create_move_handler(offset))
