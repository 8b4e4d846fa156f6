"""Tests of concurrent sessions and their dialogs in the full-screen app."""

import asyncio
import os
from pathlib import Path

import pytest

from segue.agent.factory import AgentOptions
from segue.agent.project import open_project
from segue.host.processes import list_descendants
from segue.testing import Call, Fault, Reply
from segue.ui import PROMPT
from segue.ui.theme import Theme
from segue.ui.tui.session_manager import SessionManager
from support.fullscreen import create_repository
from support.polling import async_wait_until, wait_until
from support.terminal import create_write_reply


@pytest.mark.slow
def test_concurrent_sessions_are_isolated(terminal, fake, workspace):
    worktree = Path(f"{create_repository(workspace)}.worktrees/side")
    fake.script(create_write_reply("main.txt"))
    pane = terminal("tui", "--on", "anthropic", "First job.", columns=100)
    pane.wait_for_text("press a key")
    pane.press_keys("C-n")
    pane.select_option("Start a session", "new worktree")
    pane.select_option("The worktree's branch", "side")
    assert "waiting" in pane.wait_for_idle("new · side")
    pane.type_text("y")
    assert "Allow" not in pane.wait_for_draft("y")

    slow_call = Call("bash", {"command": "pwd >where; echo began; sleep 100"})
    fake.script(Reply(calls=[slow_call]))
    pane.press_keys("BSpace")
    pane.send_line("Second job.")
    pane.answer_question("y")
    assert "running · side" in pane.wait_for_text("│ began")
    assert (worktree / "where").read_text() == f"{worktree}\n"
    pane.type_text("unsent")
    pane.wait_for_draft("unsent")

    pane.type_text("\x1b[1;3Ay")  # Alt+Up, immediately followed by an approval key
    pane.wait_for_text("first send or clear your line")
    assert not (workspace / "main.txt").exists()
    fake.script(Fault("quota"))
    pane.press_keys("BSpace")
    pane.wait_for_text("press a key")
    pane.press_keys(*"you")
    pane.wait_for_draft("you")
    pane.press_keys(*["BSpace"] * 3)
    pane.answer_question("y")
    pane.wait_for_text("Switch to another target?")
    pane.answer_question("n")
    assert "running · side" in pane.wait_for_idle("failed")
    assert (workspace / "main.txt").exists()
    assert not (worktree / "main.txt").exists()

    pane.press_keys("C-l")
    pane.select_option("Go to a session", "second")
    pane.wait_for_draft("unsent")
    child_pids = list_descendants(pane.pid)
    assert child_pids
    pane.press_keys("C-q")
    pane.wait_for_text("1 session is running.")
    pane.press_keys("n")
    pane.wait_for_text("esc stops")
    pane.press_keys("C-q")
    pane.wait_for_text("1 session is running.")
    pane.press_keys("y")
    assert pane.wait_for_exit() == 0
    assert pane.screen.count("To resume: segue --resume") == 2
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}/cwd") for pid in child_pids))


@pytest.mark.slow
def test_long_diff_in_approval_is_scrollable(terminal, fake, workspace):
    def type_key_and_reply(request):
        pane.type_text("y")
        return create_write_reply("a.txt", "".join(f"row {number}\n" for number in range(60)))

    fake.script(type_key_and_reply, Reply("Fine."))
    pane = terminal("tui")
    pane.wait_for_idle()
    pane.send_line("Write.")
    assert "row 59" not in pane.wait_for_text("first send or clear your line")
    pane.press_keys("BSpace", *["NPage"] * 6)
    pane.wait_for_text("+ row 59")
    pane.resize_window(26, 12)
    pane.wait_for_text("↑↓ rows")
    pane.press_keys(*["PPage"] * 20)
    pane.wait_for_text("? Allow write_file")
    pane.answer_question("n")
    pane.wait_for_text("enter accepts")
    pane.send_line("wrong name")
    assert f"{PROMPT}wrong" not in pane.wait_for_idle("Fine.")
    assert "wrong name" in fake.requests[-1].results[0]
    assert not (workspace / "a.txt").exists()


def test_unexpected_exception_fails_only_its_session(fake, workspace):
    async def run_sessions(project):
        options = AgentOptions(directory=str(workspace))
        session_manager = SessionManager(
            options,
            project,
            terminal=None,
            on_change=lambda: None,
            run_in_terminal=None,
            on_session_end=lambda _: None,
        )
        session_manager.open_session(options)
        session_manager.current_session.presenter.submit_line("Hello.")
        session_manager.open_session(
            AgentOptions(directory=str(workspace), tools=lambda context: 1 / 0)
        )
        await async_wait_until(
            lambda: [session.state for session in session_manager.sessions] == ["done", "failed"]
        )
        viewports = [
            session.scrollback.render_viewport(Theme(), 200, 20)
            for session in session_manager.sessions
        ]
        await session_manager.close_all_sessions()
        return ["\n".join(row.plain for row in rows) for rows in viewports]

    fake.script(Reply("Unharmed."))
    with open_project(str(workspace)) as project:
        healthy_screen, failed_screen = asyncio.run(run_sessions(project))
    assert "Unharmed." in healthy_screen
    assert "ZeroDivisionError" in failed_screen
    assert "ZeroDivisionError" not in healthy_screen
