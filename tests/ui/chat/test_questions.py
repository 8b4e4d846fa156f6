"""Tests of questions, modes and commands in the inline chat."""

import os

import pytest

from segue.testing import Call, Reply
from segue.ui import PROMPT
from support.terminal import create_write_reply


@pytest.mark.slow
def test_plan_mode_blocks_edits_until_plan_is_approved(terminal, fake, workspace):
    fake.script(
        create_write_reply("early.txt"),
        Reply("1. Write it."),
        create_write_reply("a.txt"),
        Reply("All done."),
    )
    pane = terminal("chat")
    pane.wait_for_idle()
    pane.press_keys("BTab")
    pane.wait_for_text("· plan ·")
    pane.send_line("Plan it.")
    pane.wait_for_text("Carry out this plan?")
    pane.answer_question("a")
    assert "auto-approve" in pane.wait_for_idle("All done.")
    assert [path.name for path in workspace.iterdir()] == ["a.txt"]


@pytest.mark.slow
def test_typed_text_does_not_select_choice(terminal, fake, workspace):
    def type_key_and_reply(request):
        pane.type_text("s")
        return create_write_reply("a.txt")

    fake.script(type_key_and_reply)
    pane = terminal("chat")
    pane.wait_for_idle()
    pane.send_line("Write.")
    pane.wait_for_text("first send or clear your line")
    pane.press_keys("BSpace")
    pane.wait_for_text("press a key")
    pane.press_keys("s")
    pane.wait_for_text("enter confirms: For this session")
    pane.press_keys("a", "y")
    pane.wait_for_text(f"{PROMPT}say")
    pane.press_keys("Escape")
    pane.wait_for_idle("Interrupted.")
    assert not (workspace / "a.txt").exists()


@pytest.mark.slow
def test_denial_reason_is_sent_to_model(terminal, fake, workspace):
    fake.script(create_write_reply("a.txt"), Reply("Fine."))
    pane = terminal("chat", "Write.")
    pane.answer_question("n")
    pane.wait_for_text("enter accepts")
    pane.send_line("wrong name")
    pane.wait_for_idle("Fine.")
    assert "wrong name" in fake.requests[-1].results[0]
    assert not (workspace / "a.txt").exists()


@pytest.mark.slow
def test_question_taller_than_window_is_printed_once(terminal, fake):
    long_content = "".join(f"row {number}\n" for number in range(60))
    fake.script(create_write_reply("a.txt", long_content))
    pane = terminal("chat", "Write.")
    pane.answer_question("n")
    pane.wait_for_text("enter accepts")
    full_text = pane.full_text
    for row in long_content.splitlines():
        assert full_text.count(f"+ {row}\n") == 1


@pytest.mark.slow
def test_ask_user_accepts_free_text_answer(terminal, fake):
    call = Call("ask_user", {"question": "Which name?", "choices": ["this", "that"]})
    fake.script(Reply(calls=[call]), Reply("Fine."))
    pane = terminal("chat", "Ask.")
    pane.wait_for_text("Which name?")
    pane.wait_for_text("or type an answer")
    pane.send_line("neither")
    pane.wait_for_idle("Fine.")
    assert fake.requests[-1].results == ["The user answered: neither"]


@pytest.mark.slow
def test_chat_accepts_input_after_errors(terminal, fake, workspace):
    (workspace / "blob.bin").write_bytes(b"\0")
    fake.script(Reply("Seen."))
    pane = terminal("chat", "/nonsense")
    pane.wait_for_idle("Unknown command /nonsense.")
    pane.send_line("See @blob.bin")
    pane.wait_for_idle("✗ blob.bin is neither")
    pane.send_line("Hello.")
    pane.wait_for_idle("Seen.")


@pytest.mark.slow
def test_shell_command_is_queued_behind_running_command(terminal, fake, workspace):
    fake.script(Reply("Seen."))
    pane = terminal("chat")
    pane.wait_for_idle()
    os.mkfifo(workspace / "go")
    pane.send_line("!cat go")
    pane.wait_for_text("esc stops")
    pane.send_line("!echo $((6 * 7))th")
    pane.wait_for_text("↳ !echo")
    (workspace / "go").write_text("")
    pane.wait_for_idle("42th")
    pane.send_line("Hello.")
    pane.wait_for_idle("Seen.")
    assert "42th" in "".join(fake.requests[-1].texts)


@pytest.mark.slow
def test_completed_file_mention_is_attached(terminal, fake, workspace):
    (workspace / "notes.md").write_text("the contents")
    fake.script(Reply("Seen."))
    pane = terminal("chat")
    pane.wait_for_idle()
    pane.type_text("See @not")
    pane.wait_for_text("@notes.md")
    pane.press_keys("Tab", "Enter", "Enter")
    pane.wait_for_idle("Seen.")
    assert "the contents" in "".join(fake.requests[-1].texts)
