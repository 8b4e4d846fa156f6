"""Tests of `segue ask` when stdout is a terminal."""

import pytest

from segue.testing import Call, Fault, Reply
from segue.ui import PROMPT
from support.terminal import create_write_reply


@pytest.mark.slow
def test_single_key_approves_tool_call_and_type_ahead_does_not(terminal, fake, workspace):
    def type_line_and_reply(request):
        pane.send_line("n")
        return create_write_reply("a.txt")

    fake.script(type_line_and_reply, Reply("# Done\n- **one** file"))
    pane = terminal("ask", "Write.")
    assert "1 + new" in pane.wait_for_text("press a key")
    pane.press_keys(*"and")
    pane.wait_for_text(f"{PROMPT}and")
    pane.press_keys("Enter")
    pane.wait_for_text("press a key")
    pane.type_text("y")
    assert pane.wait_for_exit() == 0
    assert pane.screen.count("1 + new") == 1
    assert "Always" not in pane.full_text
    assert "● write_file a.txt  +1\n" in pane.screen
    assert "  Done\n  • one file\n[ended" in pane.screen
    assert (workspace / "a.txt").read_text() == "new\n"


@pytest.mark.slow
def test_interrupt_keeps_streamed_text(terminal, fake):
    fake.script(Fault("silence", Reply("A *half* of a sentence that will never be finished")))
    pane = terminal("ask", "Talk.")
    pane.wait_for_text("A half of")
    pane.press_keys("C-c")
    assert pane.wait_for_exit() == 130
    assert pane.screen.count("A half of") == 1
    assert "ctrl+c stops" not in pane.screen


@pytest.mark.slow
def test_redirected_stderr_receives_progress_output(terminal, fake, workspace):
    fake.script(Reply(calls=[Call("list_dir", {"path": "."})]), Reply("**Empty.**"))
    pane = terminal("ask", "Look.", redirect="2>log")
    assert pane.wait_for_exit() == 0
    assert pane.screen.split() == ["Empty.", "[ended", "0", "sane]"]
    assert "• list_dir ." in (workspace / "log").read_text()
