"""Modal dialogs: single-key choice, text input and list selection."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct
from rich.text import Text

from segue.core.events import Choice, Question
from segue.ui import ARM_DELAY_SECONDS, KEY_CONFIRM_DELAY_SECONDS
from segue.ui.blocks import Block, NoticeBlock
from segue.ui.labels import find_free_text_choice
from segue.ui.rendering import MARGIN, crop_text, render_block, render_choice_list, style_text
from segue.ui.theme import Theme


class InputLine(Struct):
    """The text and cursor position of an input that is being edited."""

    text: str = ""
    is_secret: bool = False
    cursor: tuple[int, int] | None = None  # (row, column); None means the end of the text

    def set_text(self, text: str) -> None:
        self.text, self.cursor = text, None


class Dialog:
    """Base class of dialogs. `result` resolves to the answer, or to None on cancellation."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.is_printed = False  # too tall for the live area, so printed to the scrollback
        self.result: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    def close(self, result: str | None) -> None:
        if not self.result.done():
            self.result.set_result(result)

    def render_heading(self, theme: Theme, width: int) -> Iterator[Text]:
        return iter(()) if self.is_printed else render_block(self.question, theme, width)

    def take_overflow_blocks(self) -> list[Block]:
        """Return the next blocks to print to the scrollback because the dialog does not fit."""
        was_printed, self.is_printed = self.is_printed, True
        return [] if was_printed else [self.question]


class ChoiceDialog(Dialog):
    """A question that is answered with a single key.

    Every key is inserted into the draft. A choice key is an answer only if it was typed while the
    dialog was armed, which the hint row displays, and no other key follows it.
    """

    def __init__(self, question: Question) -> None:
        super().__init__(question)
        self.is_armed = False
        self.are_choices_printed = False  # the choices did not fit either
        self.answer_text = ""  # set for a free-text answer
        self._idle_since: float | None = None
        self._pending_choice: Choice | None = None
        self._timer: asyncio.TimerHandle | None = None

    def reset_armed_state(self) -> None:
        """Discard the pending choice and restart the idle timer. Call on every draft change."""
        self.is_armed, self._idle_since, self._pending_choice = False, None, None
        if self._timer:
            self._timer.cancel()

    def find_choice(self, key: str) -> Choice | None:
        return next((c for c in self.question.choices if c.key == key.lower()), None)

    def set_pending_key(self, key: str, clear_draft: Callable[[], None]) -> None:
        """Record `key`, typed into an empty draft while armed, as the pending choice.

        A non-persistent choice is submitted after `KEY_CONFIRM_DELAY_SECONDS`, which also calls
        `clear_draft`.
        """
        self.reset_armed_state()
        self._pending_choice = self.find_choice(key)
        if self._pending_choice and not self._pending_choice.is_persistent:
            self._timer = asyncio.get_running_loop().call_later(
                KEY_CONFIRM_DELAY_SECONDS, self.submit_draft, key, clear_draft
            )

    def submit_draft(self, draft: str, clear_draft: Callable[[], None]) -> bool:
        """If `draft` answers the question, call `clear_draft`, close the dialog and return True."""
        free_text_choice, choice = self._get_free_text_choice(draft), self._pending_choice
        if free_text_choice and not choice and not (choice := self.find_choice(draft.strip())):
            choice, self.answer_text = free_text_choice, draft
        if choice is None or self.result.done():
            return False
        clear_draft()
        self.close(choice.key)
        return True

    def take_overflow_blocks(self) -> list[Block]:
        if self.are_choices_printed:
            return []
        self.reset_armed_state()
        self.are_choices_printed = self.is_printed
        choice_blocks = (
            NoticeBlock(f"{choice.key}  {choice.label}") for choice in self.question.choices
        )
        return super().take_overflow_blocks() or [*choice_blocks]

    def render_choices(self, theme: Theme, width: int, *, draft: str) -> Iterator[Text]:
        """Yield the choice rows and the hint row for `draft`, each at most `width` cells wide.

        This also updates `is_armed`, so call this method only when drawing a frame.
        """
        now = time.monotonic()
        self._idle_since = None if draft else self._idle_since or now
        self.is_armed = now - (self._idle_since or now) >= ARM_DELAY_SECONDS
        if not self.are_choices_printed:
            yield Text()
            yield from render_choice_list(self.question, theme, width)
        yield crop_text(style_text(MARGIN + self._get_hint(draft), theme.muted), width)

    def _get_hint(self, draft: str) -> str:
        if self._pending_choice:
            return f"enter confirms: {self._pending_choice.label}"
        if self._get_free_text_choice(draft):
            return "enter sends your line as the answer"
        if draft:
            return "to answer, first send or clear your line"
        typing_hint = ", or type an answer" * bool(find_free_text_choice(self.question))
        return f"press a key{typing_hint} · esc cancels" if self.is_armed else "…"

    def _get_free_text_choice(self, draft: str) -> Choice | None:
        is_free_text = draft.strip() and not re.match(r"!|/[\w:-]*(\s|$)", draft)
        return find_free_text_choice(self.question) if is_free_text else None


class TextInputDialog(Dialog):
    def __init__(self, title: str, line: InputLine) -> None:
        super().__init__(Question(title, ()))
        self.line = line

    def submit_text(self, input_text: str) -> None:
        self.close(input_text)

    def render_footer(self, input_text: str, theme: Theme, width: int, height: int) -> list[Text]:
        return [crop_text(style_text(MARGIN + "enter accepts · esc cancels", theme.muted), width)]


class SelectionDialog(TextInputDialog):
    """A list that the input text filters. The result is the index of the selected option."""

    def __init__(self, title: str, options: Sequence[str]) -> None:
        super().__init__(title, InputLine())
        self._options = options
        self._filter = ""
        self._matches = list(range(len(options)))
        self._selected_index = 0

    def move_selection(self, input_text: str, offset: int) -> None:
        self._apply_filter(input_text)
        self._selected_index = (self._selected_index + offset) % max(len(self._matches), 1)

    def submit_text(self, input_text: str) -> None:
        self._apply_filter(input_text)
        if self._matches:
            self.close(str(self._matches[self._selected_index]))

    def render_footer(self, input_text: str, theme: Theme, width: int, height: int) -> list[Text]:
        self._apply_filter(input_text)
        items = [(self._options[index], "") for index in self._matches]
        position_text = (
            f"{self._selected_index + 1} of {len(items)}" if items else "nothing matches"
        )
        hint = style_text(
            f"{MARGIN}{position_text} · type to filter · ↑↓ · enter · esc", theme.muted
        )
        return [
            *render_menu(items, self._selected_index, theme, width, height - 1),
            crop_text(hint, width),
        ]

    def _apply_filter(self, input_text: str) -> None:
        if input_text != self._filter:
            terms, self._filter, self._selected_index = input_text.lower().split(), input_text, 0
            lowercase_options = enumerate(map(str.lower, self._options))
            self._matches = [
                i for i, option in lowercase_options if all(term in option for term in terms)
            ]


class DialogManager:
    """Runs dialogs one at a time; concurrent requests wait on a lock."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """Call `on_change` whenever a dialog opens or closes."""
        self._dialog: Dialog | None = None
        self._on_change, self._dialog_lock = on_change, asyncio.Lock()

    @property
    def dialog(self) -> Dialog | None:
        return self._dialog if self._dialog and not self._dialog.result.done() else None

    async def request_confirmation(self, title: str, yes_label: str, no_label: str) -> bool:
        question = Question(title, (Choice("y", yes_label), Choice("n", no_label)))
        return await self._run_dialog(ChoiceDialog(question)) == "y"

    async def select_option(self, title: str, options: Sequence[str]) -> int | None:
        index = await self._run_dialog(SelectionDialog(title, options))
        return None if index is None else int(index)

    async def read_text(
        self, title: str, *, is_secret: bool = False, default: str = ""
    ) -> str | None:
        return await self._run_dialog(TextInputDialog(title, InputLine(default, is_secret)))

    async def _run_dialog(self, dialog: Dialog) -> str | None:
        async with self._dialog_lock:
            self._set_dialog(dialog)
            try:
                return await dialog.result
            finally:
                self._set_dialog(None)

    def _set_dialog(self, dialog: Dialog | None) -> None:
        self._dialog = dialog
        self._on_change()


def render_menu(
    items: Sequence[tuple[str, str]],
    selected_index: int | None,
    theme: Theme,
    width: int,
    height: int,
) -> Iterator[Text]:
    """Yield up to `height` rows of `items`, (text, description) pairs, around `selected_index`."""
    first_index = max(0, min((selected_index or 0) - height // 2, len(items) - height))
    column_width = max((len(text) for text, description in items if description), default=0)
    for index, (text, description) in enumerate(
        items[first_index : first_index + height], first_index
    ):
        marker, style = ("▸ ", f"bold {theme.accent}") if index == selected_index else (MARGIN, "")
        row = style_text(marker + text.ljust(column_width), style) + style_text(
            description and f"  {description}", theme.muted
        )
        yield crop_text(row, width)
