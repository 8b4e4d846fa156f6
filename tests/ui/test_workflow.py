"""End-to-end tests of a complete user workflow in the chat and in the full-screen app."""

import pytest

from segue.testing import Fault, Reply
from segue.ui import PROMPT
from support.terminal import create_write_reply

pytestmark = pytest.mark.slow


def test_complete_workflow_in_chat(terminal, fake, workspace):
    fake.script(create_write_reply("a.txt"), Reply("Wrote it."))
    pane = terminal("chat", "--id", "work", "--on", "anthropic", "Write a file.", lines=40)
    steer_turn_and_approve_write(pane, fake, workspace)
    interrupt_turn_and_switch_targets(pane, fake)
    run_shell_command(pane)
    pane.send_line("/undo")
    wait_for_undo(pane, workspace)
    pane.press_keys("C-d")
    assert pane.wait_for_exit() == 0
    assert "segue --resume work" in pane.screen

    pane = terminal("chat", "--resume", lines=50)
    pane.wait_for_text("type to filter")
    pane.press_keys("Enter")
    resend_prompt_from_history(pane, fake, history_offset=3)


def test_complete_workflow_in_full_screen_app(terminal, fake, workspace):
    fake.script(create_write_reply("a.txt"), Reply("Wrote it."))
    pane = terminal("tui", "--on", "anthropic", "Write a file.", columns=120, lines=50)
    steer_turn_and_approve_write(pane, fake, workspace)
    pane.click_text("● write_file")
    pane.wait_for_text("─ result ─")
    interrupt_turn_and_switch_targets(pane, fake)
    run_shell_command(pane)
    pane.press_keys("C-p")
    pane.select_option("Commands", "/undo")
    wait_for_undo(pane, workspace)

    pane.press_keys("M-w")
    pane.wait_for_screen(lambda screen: "Still here." not in screen, "the session to close")
    assert "Still here." not in pane.wait_for_idle("Earlier")
    pane.click_text("Write a file.")
    resend_prompt_from_history(pane, fake, history_offset=2)
    pane.send_line("/quit")
    pane.wait_for_text("Update context.md")
    pane.answer_question("n")
    assert pane.wait_for_exit() == 0


def steer_turn_and_approve_write(pane, fake, workspace):
    assert "1 + new" in pane.wait_for_text("Allow write_file a.txt?")
    pane.send_line("yes, but be brief.")  # these letters must not select a choice
    pane.wait_for_text("↳ yes, but be brief.")
    assert not (workspace / "a.txt").exists()
    pane.answer_question("y")
    assert f"{PROMPT}yes, but be brief." in pane.wait_for_idle("Wrote it.")
    assert fake.requests[-1].texts[-1] == "yes, but be brief."
    assert (workspace / "a.txt").read_text() == "new\n"


def interrupt_turn_and_switch_targets(pane, fake):
    fake.script(Fault("silence", Reply("This reply will never come to its end.")))
    pane.send_line("Go on.")
    pane.wait_for_text("This reply")
    pane.send_line("Too late.")
    pane.wait_for_text("↳ Too late.")
    pane.press_keys("Escape")
    pane.wait_for_idle("Interrupted.")
    pane.wait_for_draft("Too late.")

    pane.press_keys("C-c", "C-s")
    pane.wait_for_text("type to filter")
    pane.send_line("google")
    pane.wait_for_pattern(r"google:\S+ · ask first")

    fake.script(Fault("quota"), Reply("Still here."))
    pane.send_line("And now?")
    pane.wait_for_text("Switch to another target?")
    pane.answer_question("1")
    assert "→ anthropic:" in pane.wait_for_idle("Still here.")
    assert [request.dialect for request in fake.requests[-2:]] == ["google", "anthropic"]
    assert "Too late." not in str(fake.requests[-1].body)


def run_shell_command(pane):
    pane.send_line("!echo $((6 * 7))th; sleep 100")
    pane.wait_for_text("│ 42th")
    pane.press_keys("Escape")
    assert pane.wait_for_idle("It did not finish.").count("42th") == 1


def wait_for_undo(pane, workspace):
    pane.wait_for_idle("Undid the turn")
    assert not (workspace / "a.txt").exists()


def resend_prompt_from_history(pane, fake, history_offset):
    fake.script(Reply("Back again."))
    assert "● write_file a.txt" in pane.wait_for_idle("Still here.")
    pane.press_keys(*["Up"] * history_offset, "Enter")
    pane.wait_for_idle("Back again.")
    assert fake.requests[-1].texts[-1] == "And now?"
    assert "Write a file." in fake.requests[-1].texts
