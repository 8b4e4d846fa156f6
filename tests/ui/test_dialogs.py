import asyncio

import pytest

from segue.core.events import Choice, Question
from segue.ui import dialogs

APPROVAL_CHOICES = (
    *(Choice(key, "Yes", is_persistent=key != "y") for key in "ysa"),
    Choice("n", "No", takes_text=True),
)
ASK_USER_CHOICES = (Choice("1", "This"), Choice("o", "Something else", takes_text=True))


@pytest.mark.parametrize(
    ("choices", "keys", "expected_answer"),
    [
        (APPROVAL_CHOICES, "y", ("y", "")),
        (APPROVAL_CHOICES, "A\n", ("a", "")),
        *(
            (APPROVAL_CHOICES, keys, None)
            for keys in ("a", "s", "you", "stop\n", "actually no\n", "no\n")
        ),
        (ASK_USER_CHOICES, "1", ("1", "")),
        (ASK_USER_CHOICES, "1 or 2\n", ("o", "1 or 2")),
        (ASK_USER_CHOICES, "/usr/bin\n", ("o", "/usr/bin")),
        (ASK_USER_CHOICES, "/status\n", None),
    ],
)
def test_key_sequence_selects_expected_choice(monkeypatch, choices, keys, expected_answer):
    async def run_dialog():
        dialog, draft = (
            dialogs.ChoiceDialog(Question("?", choices)),
            dialogs.InputLine(keys.strip()),
        )
        dialog.set_pending_key(keys[0], lambda: draft.set_text(""))
        if draft.text[1:]:
            dialog.reset_armed_state()
        if keys.endswith("\n"):
            dialog.submit_draft(draft.text, lambda: draft.set_text(""))
        await asyncio.sleep(0.001)
        assert draft.text == ("" if expected_answer else keys.strip())
        return (dialog.result.result(), dialog.answer_text) if dialog.result.done() else None

    monkeypatch.setattr(dialogs, "KEY_CONFIRM_DELAY_SECONDS", 0)
    assert asyncio.run(run_dialog()) == expected_answer
