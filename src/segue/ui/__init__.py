"""Terminal frontends: one-shot output, the inline chat and the full-screen app."""

import os
import sys

PROMPT = "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT} "
PLACEHOLDER = "Ask anything · /help · @file · !command"
QUIT_HINT = "ctrl+c again quits"
# A question accepts a key only after the keyboard has been idle for this interval.
ARM_DELAY_SECONDS = 0.35
# A key is an answer only if no other key follows within this interval; it may begin a sentence.
KEY_CONFIRM_DELAY_SECONDS = 0.5
# Erases downward from column 0. A plain `ESC[J` at the top left makes tmux copy the screen to its
# history.
ERASE_DOWN = "\x1b[K\x1b[C\x1b[J\r"


def synchronize_frame(frame: str) -> str:
    """Wrap `frame` in synchronized-output sequences, so that it is displayed atomically."""
    return f"\x1b[?2026h{frame}\x1b[?2026l"


def abbreviate_home(directory: str) -> str:
    home_directory = os.path.expanduser("~")
    return (
        "~" + directory[len(home_directory) :]
        if f"{directory}/".startswith(f"{home_directory}/")
        else directory
    )


def wrap_for_stderr(message: str) -> str:
    """Word-wrap `message` if stderr is a terminal, because terminals wrap inside words."""
    if not (sys.stderr and sys.stderr.isatty()):
        return message
    import textwrap

    width = os.get_terminal_size(sys.stderr.fileno()).columns or sys.maxsize
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, message.split("\n")))
