import os
import pty
import subprocess

import pytest

from segue.testing import Reply
from support.cli import SEGUE_EXECUTABLE
from support.credentials import read_saved_keys


@pytest.mark.slow
def test_piped_key_is_usable_until_deleted(segue, fake, home, monkeypatch):
    monkeypatch.delenv("GROQ_API_KEY")
    result = segue("key", "Groq", stdin=f"\ufeff{fake.key}\r\nignored\n")
    assert fake.key not in result.stdout + result.stderr
    assert (home / ".segue" / "keys.json").stat().st_mode & 0o777 == 0o600
    fake.script(Reply("Hello."))
    assert segue("ask", "hi", "--on", "groq").stdout.strip() == "Hello."
    assert segue("key", "groq", "--forget").stdout == "Deleted the saved key.\n"
    assert "No key is saved" in segue("key", "groq", "--forget", status=2).stderr


@pytest.mark.slow
def test_invalid_key_is_rejected_without_echo(segue):
    for stdin in ("", "two words", "x" * 100_000):
        segue("key", "groq", stdin=stdin, status=2)
    assert "hunter2" not in segue("key", "groq", "hunter2", status=2).stderr
    assert read_saved_keys() == {}


def test_key_prompt_disables_terminal_echo(workspace):
    master_fd, slave_fd = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
    with subprocess.Popen(
        [SEGUE_EXECUTABLE, "key", "groq"], cwd=workspace, start_new_session=True, **streams
    ):
        os.close(slave_fd)
        terminal_output = b""
        while b"groq:" not in terminal_output:
            terminal_output += os.read(master_fd, 1000)
        os.write(master_fd, b"hunter2\n")
        while b"keys.json" not in terminal_output:
            terminal_output += os.read(master_fd, 1000)
    os.close(master_fd)
    assert b"hunter2" not in terminal_output
    assert read_saved_keys() == {"GROQ_API_KEY": "hunter2"}
