"""A tmux pane for the full-screen app, and a git repository for worktree tests."""

import subprocess

from segue.ui import PROMPT
from support.terminal import TmuxPane


class FullScreenPane(TmuxPane):
    IDLE_PATTERN = "ask first"
    DRAFT_PATTERN = "│ " + PROMPT + "{} *│"

    def click_text(self, text):
        rows = self.wait_for_text(text).splitlines()
        row_number, row = next(
            (row_number, row) for row_number, row in enumerate(rows, 1) if text in row
        )
        self.type_text("".join(f"\x1b[<0;{row.index(text) + 1};{row_number}{end}" for end in "Mm"))


def run_git(directory, *arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout


def create_repository(directory):
    (directory / "kept.txt").write_text("kept\n")
    run_git(directory, "init", "-b", "main")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-m", "Begin")
    return directory
