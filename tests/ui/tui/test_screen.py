"""Tests of the full-screen app's terminal handling: scrolling, pastes and signals."""

import os
import re
import signal
import threading

import pytest

from segue.testing import Call, Fault, Reply
from segue.ui import PROMPT
from segue.ui.input_history import append_to_history


@pytest.mark.slow
def test_viewport_does_not_move_while_scrolled_up(terminal, fake):
    def create_reply_after_scroll(request):
        scroll_event.wait(30)
        return Reply("".join(f"- 漢字 🙂 wide #{n}#\n" for n in range(100, 300)) + "The end.")

    scroll_event = threading.Event()
    fake.script(Reply("".join(f"item #{n}#\n" for n in range(100))), create_reply_after_scroll)
    pane = terminal("tui", "Count.", columns=26, lines=14)
    pane.wait_for_idle("#99#")
    pane.send_line("More.")
    pane.wait_for_text(f"{PROMPT}More.\n")
    pane.press_keys("PPage")
    visible_items = re.findall(r"#\d+#", pane.wait_for_text("↓"))
    scroll_event.set()
    assert visible_items != []
    assert re.findall(r"#\d+#", pane.wait_for_idle("↓ more below")) == visible_items
    pane.press_keys("C-End")
    assert "漢字 🙂 wide #299#" in pane.wait_for_text("The end.")


@pytest.mark.slow
def test_app_recovers_from_resize_to_minimal_window(terminal, fake):
    fake.script(Reply("".join(f"- 漢字 🙂 wide #{n}#\n" for n in range(100, 300))))
    pane = terminal("tui", "Count.", columns=26, lines=14)
    pane.wait_for_idle("#299#")
    pane.resize_window(5, 3)
    pane.wait_for_screen(lambda screen: "ask first" not in screen and "│" in screen)
    pane.resize_window(100, 40)
    assert "bug" not in pane.wait_for_idle("#270#")


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_during_turn_restores_terminal(terminal, fake, signal_number):
    fake.script(Fault("silence", Reply("Never to finish.")))
    pane = terminal("tui", "Talk.")
    pane.wait_for_text("Never")
    os.kill(pane.pid, signal_number)
    assert pane.wait_for_exit() == 128 + signal_number
    assert pane.tmux("display", "-p", "#{alternate_on} #{mouse_any_flag}") == "0 0\n"


@pytest.mark.slow
def test_paste_is_single_editable_insertion(terminal, fake):
    fake.script(Reply("Got it."))
    pane = terminal("tui")
    pane.wait_for_text(PROMPT.strip())
    pane.paste_text("first \x1b[31m\n\tsecond, and long enough\n")  # while it is still starting
    pane.wait_for_idle("second")
    pane.paste_text("third\n!fourth\n", bracketed=False)
    pane.wait_for_text("fourth")
    pane.press_keys("BSpace", "M-Enter", "5", "C-j", "6", "Up", "Home", "x")
    pane.wait_for_text("x5")
    assert fake.requests == []
    pane.press_keys("Enter")
    pane.wait_for_idle("Got it.")
    expected_prompt = "first \\x1b[31m\n\tsecond, and long enough\nthird\n!fourth\nx5\n6"
    assert fake.requests[0].texts[-1] == expected_prompt


@pytest.mark.slow
def test_external_editor_edits_draft_with_file_mention(terminal, fake, workspace, tmp_path):
    (editor_path := tmp_path / "editor").write_text(
        '#!/bin/sh\necho Editing; read x; echo "$x" >>"$1"'
    )
    editor_path.chmod(0o755)
    (workspace / "notes.md").write_text("the contents")
    fake.script(Reply("Seen."))
    pane = terminal("tui", env={"EDITOR": str(editor_path)})
    pane.wait_for_idle()
    pane.type_text("See @not")
    pane.wait_for_text("@notes.md")
    pane.press_keys("Tab", "Enter", "C-g")
    pane.wait_for_text("Editing")
    pane.send_line("too")
    pane.wait_for_draft("See @notes.md too")
    pane.press_keys("Enter")
    pane.wait_for_idle("Seen.")
    assert "the contents" in "".join(fake.requests[-1].texts)


@pytest.mark.slow
def test_history_search_fills_draft(terminal, fake):
    for line in ("first\nsecond\nthird", "unrelated"):
        append_to_history(line)
    pane = terminal("tui")
    pane.wait_for_idle()
    pane.press_keys("C-r")
    pane.select_option("History", "third")
    pane.wait_for_text(f"│ {PROMPT}first")


@pytest.mark.slow
def test_api_key_input_is_masked(terminal, fake):
    pane = terminal("tui", "/key groq")
    pane.wait_for_text("enter accepts")
    pane.paste_text(fake.key + "\n")
    assert fake.key not in pane.wait_for_text("•••")
    pane.press_keys("C-c")
    pane.wait_for_idle()
    pane.press_keys("C-_", "C-c", "C-c")
    assert pane.wait_for_exit() == 0


@pytest.mark.slow
def test_escape_sequences_and_markup_are_displayed_as_text(terminal, fake):
    text, escaped_text = "[red]a[/] \x1b]2;stolen\x07\x1b[2J", r"[red]a[/] \x1b]2;stolen\x07\x1b[2J"
    call = Call("bash", {"command": f"echo '{text}' | tee output"})
    fake.script(Reply(f"Printed {text}", calls=[call]), Fault("silence", Reply("Never to finish.")))
    pane = terminal("tui", text, columns=160)
    pane.wait_for_text(f"$ echo '{escaped_text}'")
    pane.answer_question("y")
    pane.wait_for_text("Never")
    pane.press_keys("C-o")
    screen = pane.wait_for_text(f"│ {escaped_text}  ")
    assert f"Printed {escaped_text}" in screen
    assert f"─ {escaped_text} ─" in screen
    assert "stolen" not in pane.tmux("display", "-p", "#{pane_title}")


@pytest.mark.slow
def test_open_failure_in_default_tui_prints_single_error_line(terminal, fake, configure):
    configure('[defaults]\ninterface = "tui"')
    pane = terminal("--resume", "nobody")
    assert pane.wait_for_exit() == 2
    assert pane.screen.startswith("Error: There is no session 'nobody'.")


def test_tui_without_terminal_suggests_ask(segue):
    assert "use `segue ask`" in segue("tui", status=2).stderr
