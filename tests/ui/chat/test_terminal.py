"""Tests of the inline chat's terminal handling: scrollback, resizing, pastes and signals."""

import os
import re
import signal

import pytest

from segue.testing import Call, Fault, Reply
from segue.ui import PROMPT
from segue.ui.input_history import load_history
from support.polling import wait_until

ESCAPE_SEQUENCES = "\x1b]2;stolen\x07\x1b[2J"


@pytest.mark.slow
def test_finished_text_is_printed_once_while_scrolled_up(terminal, fake):
    def scroll_pane_and_reply(request):
        pane.tmux("copy-mode")
        pane.tmux("send-keys", "-X", "history-top")
        return Reply("".join(f"- 漢字 🙂 wide item #{n}#\n" for n in range(100, 300)) + "The end.")

    fake.script(Reply("".join(f"item #{n}#\n" for n in range(100))), scroll_pane_and_reply)
    pane = terminal("chat", "Count.", columns=26, lines=12)
    pane.wait_for_idle("#99#")
    pane.send_line("More.")
    pane.wait_for_idle("The end.")
    assert re.findall(r"#(\d+)#", pane.full_text) == [str(n) for n in range(300)]
    assert pane.full_text.count("ask first") == 1
    assert pane.tmux("display", "-p", "#{pane_in_mode}") == "1\n"


@pytest.mark.slow
def test_typing_during_heavy_output_loses_no_keys_or_lines(terminal, fake):
    fake.script(Reply("".join(f"- item #{n}#\n" for n in range(1500)) + "\nThe end."))
    pane = terminal("chat", "Count.")
    pane.wait_for_screen(lambda _: "#0#" in pane.full_text)
    for key in "meanwhile":
        pane.press_keys(key)
    pane.wait_for_idle("The end.")
    pane.wait_for_text(f"{PROMPT}meanwhile")
    assert re.findall(r"#(\d+)#", pane.full_text) == [str(n) for n in range(1500)]


@pytest.mark.slow
def test_resize_does_not_duplicate_live_rows(terminal, fake):
    fake.script(
        Fault("silence", Reply("Earlier.\n" * 30 + "Settled.\nBegun " + "and going on " * 12))
    )
    pane = terminal("chat", "Talk.", columns=90)
    pane.wait_for_pattern(r"Begun(\s+and\s+going\s+on){11}")  # all text before the stream stalls
    texts = ("Talk.", "Settled.", "Begun", "esc stops")
    # Widen first to force a full redraw; otherwise tmux would reflow long rows that were erased.
    for columns in (100, 40, 26, 120):
        pane.resize_window(columns, 30)
        pane.wait_for_pattern(f"(?m)^─{{{columns - 1}}}\n  \\S")
        pane.wait_for_screen(
            lambda _: list(map(pane.full_text.count, texts)) == [1] * 4, "each text once"
        )


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_during_turn_restores_terminal(terminal, fake, signal_number):
    fake.script(Fault("silence", Reply("Never going to finish this sentence.")))
    pane = terminal("chat", "Talk.")
    pane.wait_for_text("Never")
    os.kill(pane.pid, signal_number)
    assert pane.wait_for_exit() == 128 + signal_number


@pytest.mark.slow
def test_keys_typed_during_startup_are_delivered_once(terminal, fake):
    fake.script(Reply("Received."))
    pane = terminal("chat")
    pane.wait_for_text(PROMPT.strip())
    pane.press_keys(*"eax", "BSpace")
    pane.send_line("rly é")
    screen = pane.wait_for_idle("Received.")
    assert fake.requests[0].texts[-1] == "early é"
    assert re.findall(f"{PROMPT}(.*)", screen) == ["early é"]


@pytest.mark.slow
def test_paste_is_single_editable_insertion(terminal, fake):
    fake.script(Reply("Got it."))
    pane = terminal("chat")
    pane.wait_for_idle()
    pane.paste_text("first\n\tsecond\n")
    pane.wait_for_text("second")
    pane.paste_text("third\n!fourth\n", bracketed=False)
    pane.wait_for_text("fourth")
    pane.press_keys("BSpace", "M-Enter", "5", "C-j", "6", "C-r")
    pane.wait_for_text("history:")
    pane.press_keys("Escape")
    pane.wait_for_screen(lambda screen: "history:" not in screen)
    assert fake.requests == []
    pane.press_keys("Up", "Home", "x", "Enter")
    pane.wait_for_idle("Got it.")
    assert fake.requests[0].texts[-1] == "first\n\tsecond\nthird\n!fourth\nx5\n6"


@pytest.mark.slow
def test_escape_sequences_are_displayed_as_text(terminal, fake):
    command = f"echo '{ESCAPE_SEQUENCES}' | tee output"
    fake.script(
        Reply(f"Printed {ESCAPE_SEQUENCES}", calls=[Call("bash", {"command": command})]),
        Reply("End."),
    )
    pane = terminal("chat", "Go.", columns=120)
    pane.wait_for_text(r"$ echo '\x1b]2;stolen\x07\x1b[2J'")
    pane.wait_for_text("? Allow bash? (")
    pane.answer_question("y")
    screen = pane.wait_for_idle("End.")
    assert r"Printed \x1b]2;stolen\x07\x1b[2J" in screen
    assert r"│ \x1b]2;stolen\x07" in screen
    assert "stolen" not in pane.tmux("display", "-p", "#{pane_title}")


def test_signal_during_startup_restores_terminal(terminal, fake):
    fake.script(Fault("silence"))
    pane = terminal("chat", "Talk.")
    pane.wait_for_text(PROMPT.strip())
    os.kill(pane.pid, signal.SIGTERM)
    assert pane.wait_for_exit() == 128 + signal.SIGTERM


@pytest.mark.slow
def test_open_failure_prints_single_error_line(terminal, fake):
    pane = terminal("chat", "--resume", "nobody")
    assert pane.wait_for_exit() == 2
    assert "\nError: There is no session 'nobody'." in pane.screen


def test_chat_without_terminal_suggests_ask(segue):
    assert "use `segue ask`" in segue("chat", status=2).stderr


@pytest.mark.slow
def test_external_editor_runs_in_cooked_mode(terminal, fake, tmp_path):
    (editor_path := tmp_path / "editor").write_text(
        '#!/bin/sh\necho Editing; read x; echo " $x" >>"$1"'
    )
    editor_path.chmod(0o755)
    fake.script(Reply("Read."))
    pane = terminal("chat", env={"EDITOR": str(editor_path)})
    pane.type_text("draft")
    pane.wait_for_idle("draft")
    pane.press_keys("C-g")
    pane.wait_for_text("Editing")
    pane.send_line("more")
    pane.wait_for_idle("draft more")
    pane.press_keys("Enter")
    pane.wait_for_idle("Read.")


@pytest.mark.slow
def test_no_save_disables_input_history(terminal, fake):
    fake.script(Reply("Read."))
    pane = terminal("chat", "--no-save", "Hello.")
    pane.wait_for_idle("Read.")
    pane.press_keys("C-c", "C-c")
    assert pane.wait_for_exit() == 0
    assert load_history() == []


@pytest.mark.slow
def test_api_key_is_absent_from_screen_and_history(terminal, fake):
    pane = terminal("chat", "/key groq")
    pane.wait_for_text("enter accepts")
    pane.paste_text(fake.key + "\n")
    pane.wait_for_text("•••")
    pane.press_keys("Enter")
    pane.wait_for_idle()
    pane.send_line(f"/k groq {fake.key}")
    pane.wait_for_idle(f"{PROMPT}/k\n")
    assert fake.key not in pane.full_text
    pane.send_line(f"!true {fake.key}")
    wait_until(load_history)
    assert load_history() == ["!true [secret hidden by segue]"]


@pytest.mark.slow
def test_late_background_color_reply_selects_theme(terminal, fake):
    pane = terminal("chat")
    pane.wait_for_idle()
    pane.type_text("a\x1b]11;rgb:ffff/ffff/ffff\x1b\\b")
    pane.wait_for_draft("ab")
    assert "38;5;242m" in pane.styled_screen  # the light theme's gray


@pytest.mark.slow
def test_question_is_fully_printed_in_small_window(terminal, fake, workspace):
    fake.script(Reply(calls=[Call("bash", {"command": "touch made"})]), Reply("End."))
    pane = terminal("chat", "Go.", columns=26, lines=10)
    pane.answer_question("y")
    pane.wait_for_idle("End.")
    for text in ("$ touch made", "y  Yes, once", "n  No"):
        assert pane.full_text.count(text) == 1
