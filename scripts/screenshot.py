#!/usr/bin/env python3
"""Picture the real chat and full-screen app, in tmux, against the scripted provider.

    .venv/bin/python scripts/screenshot.py              writes docs/chat.png and docs/tui.png
    .venv/bin/python scripts/screenshot.py DIRECTORY    writes every state, size and theme there

Needs tmux and the DejaVu fonts.
"""

import functools
import itertools
import os
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.text import Text

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from segue.testing import Call, FakeProvider, Fault, Reply  # noqa: E402
from support.fullscreen import FullScreenPane, run_git  # noqa: E402
from support.terminal import ARMED_HINT, TmuxPane, create_write_reply  # noqa: E402

CAPTION = "The real program in a real terminal. The model's replies are scripted."
THEME_COLORS = {"dark": ("#16181d", "#d8dee9"), "light": ("#ffffff", "#24292f")}
SIZE, CELL, LINE, BORDER = 25, 15, 30, 32  # pixels

MODULE = '''\
def parse_duration(text):
    """Seconds in a duration such as "90s", "5m" or "2h"."""
    units = {"s": 1, "m": 60, "h": 360}
    return int(text[:-1]) * units[text[-1]]
'''
TEST = """\
import unittest

from duration import parse_duration


class DurationTest(unittest.TestCase):
    def test_parse(self):
        self.assertEqual(parse_duration("2h"), 7200)
"""
REVIEW = """\
The fix is right. Two inputs still **raise the wrong error**:

| Input | Now | Better |
|---|---|---|
| `""` | `IndexError` | `ValueError` |
| `"5d"` | `KeyError` | `ValueError`, naming the units |

```python
if text[-1:] not in units:
    raise ValueError(f"{text!r} must end in s, m or h")
```
"""
PLAN = """\
## Plan

1. Check the unit in `parse_duration`, and raise a `ValueError` that names the units it knows, so \
that a caller can show the message as it is.
2. Add tests:
   - an empty string
   - an *unknown* unit, as [the docs](https://example.com/units) list them

> Nothing else calls this function.
"""


def fix_and_review(pane, fake, save_screenshot):
    test = Call("bash", {"command": "python3 -B -m unittest -q"})
    fix = Call("edit_file", {"path": "duration.py", "old_string": "360}", "new_string": "3600}"})
    pane.wait_for_idle()
    save_screenshot("start")
    fake.script(
        Reply(
            reasoning="7200 was expected and 720 came: a factor of ten.",
            calls=[Call("read_file", {"path": "duration.py"})],
        ),
        Reply(calls=[fix]),
        Reply(calls=[test]),
        Reply("An hour was `360` seconds. It is now `3600`, and the test passes."),
    )
    pane.send_line("Why does test_parse fail? Fix it.")
    pane.wait_for_text(ARMED_HINT)
    save_screenshot("edit")
    pane.type_text("y")
    pane.wait_for_text("$ python3")
    pane.wait_for_text(ARMED_HINT)
    save_screenshot("command")
    pane.type_text("y")
    pane.wait_for_idle("An hour was")
    fake.script(Fault("quota"), Reply(REVIEW, usage=(5200, 140)))
    pane.send_line("Review that fix.")
    pane.wait_for_text(ARMED_HINT)
    save_screenshot("failover")
    pane.type_text("1")
    pane.wait_for_idle("must end in")
    save_screenshot("review")


def create_long_running_reply():
    states = {"Check the unit": "done", "Add tests": "in_progress", "Run them": "pending"}
    tasks = [{"text": text, "status": status} for text, status in states.items()]
    slow = Call("bash", {"command": "seq -f 'test %g passed' 8; sleep 60"})
    return Reply(
        calls=[Call("todo", {"tasks": tasks}), Call("bash", {"command": "ls tests"}), slow]
    )


def play_chat(pane, fake, save_screenshot):
    fix_and_review(pane, fake, save_screenshot)
    pane.type_text("/")
    pane.wait_for_text("/handoff")
    save_screenshot("completion")
    pane.press_keys("C-c", "C-s")
    pane.wait_for_text("type to filter")
    save_screenshot("picker")
    pane.press_keys("Escape")
    pane.wait_for_idle()
    pane.press_keys("C-t", "BTab")
    pane.wait_for_idle("· plan ·")
    save_screenshot("status")
    fake.script(Reply(PLAN))
    pane.send_line("Plan that.")
    pane.wait_for_text(ARMED_HINT)
    save_screenshot("plan")
    fake.script(create_long_running_reply())
    pane.press_keys("a", "Enter")
    pane.wait_for_text("test 8 passed")
    pane.send_line("Use pytest for the new ones.")
    pane.wait_for_text("↳ Use pytest")
    save_screenshot("working")
    pane.press_keys("Escape")
    pane.wait_for_idle("Interrupted.")
    save_screenshot("interrupted")


def play_tui(pane, fake, save_screenshot):
    fix_and_review(pane, fake, save_screenshot)
    pane.press_keys("C-p")
    pane.wait_for_text("? Commands")
    save_screenshot("palette")
    pane.press_keys("C-n")
    pane.select_option("Start a session", "new worktree")
    pane.select_option("The worktree's branch", "units")
    pane.wait_for_idle("new · units")
    fake.script(
        create_write_reply("units.py", "".join(f"DAYS_{n} = {n} * 86400\n" for n in range(200)))
    )
    pane.send_line("Add days as a unit.")
    pane.wait_for_text(ARMED_HINT)
    save_screenshot("long")
    pane.press_keys("C-n")
    pane.select_option("Start a session", "main")
    pane.wait_for_idle("Ask anything")
    pane.press_keys("BTab", "BTab")
    fake.script(create_long_running_reply())
    pane.send_line("Write more tests.")
    pane.wait_for_text("test 8 passed")
    save_screenshot("working")
    pane.click_text("Why does")
    pane.wait_for_idle("must end in")
    save_screenshot("sessions")
    pane.press_keys("C-o")
    pane.wait_for_text("─ result ─")
    save_screenshot("cards")


FRONTENDS = {"chat": (TmuxPane, play_chat), "tui": (FullScreenPane, play_tui)}


def render_image(capture, theme, columns):
    background, foreground = THEME_COLORS[theme]
    rows = Text.from_ansi(capture).split("\n")
    while not rows[-1].plain.strip():
        rows.pop()
    size = (columns * CELL + 2 * BORDER, (len(rows) + 1) * LINE + 3 * BORDER)
    draw = ImageDraw.Draw(image := Image.new("RGB", size, background))
    for number, row in enumerate(rows):
        x, y = BORDER, BORDER + number * LINE
        for text, style, _ in row.render(Console()):
            style = style or Style()
            color = style.color.get_truecolor().hex if style.color else foreground
            color = "#808890" if style.dim else foreground if color == "#000000" else color
            for character in text:
                right = x + cell_len(character) * CELL
                if style.reverse:  # the app's cursor
                    draw.rectangle((x, y, right - 1, y + LINE), foreground)
                elif style.bgcolor and not style.bgcolor.is_default:
                    draw.rectangle((x, y, right, y + LINE), style.bgcolor.get_truecolor().hex)
                fill = background if style.reverse else color
                draw.text((x, y), character, fill, select_font(style, character))
                x = right
    corner = (size[0] - BORDER, size[1] - BORDER)
    draw.text(corner, CAPTION, "#808890", ImageFont.truetype("DejaVuSans.ttf", 18), "rs")
    return image.quantize(96, Image.Quantize.FASTOCTREE)


def select_font(style, character):
    face = "Bold" * bool(style.bold) + "Oblique" * bool(style.italic)
    braille = "\u2800" <= character <= "\u28ff"
    return load_font("DejaVuSans" if braille else f"DejaVuSansMono-{face}".rstrip("-"))


@functools.cache
def load_font(name):
    return ImageFont.truetype(f"{name}.ttf", SIZE)


def capture_session(verb, theme, columns, paths):
    """`paths` gives the file for a state, or None."""
    pane_class, play = FRONTENDS[verb]
    with tempfile.TemporaryDirectory() as scratch, FakeProvider() as fake:
        (project := Path(scratch).resolve() / "durations").mkdir()
        (project / "duration.py").write_text(MODULE)
        (project / "test_duration.py").write_text(TEST)
        base_environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(project.parent),
            "LANG": "C.UTF-8",
            "COLORTERM": "truecolor",
        }
        os.environ.clear()
        os.environ.update(fake.environment(), **base_environment)
        for variable in fake.environment():
            if variable.endswith("_KEY") and variable not in fake.environment(
                "anthropic", "google"
            ):
                del os.environ[variable]
        for words in ("init -b main", "add .", "commit -m Begin"):
            run_git(project, *words.split())
        arguments = (verb, "--theme", theme, "--on", "anthropic")
        with pane_class(*arguments, cwd=project, columns=columns, lines=46) as pane:

            def save_screenshot(state):
                if path := paths(state):
                    render_image(pane.styled_screen, theme, columns).save(path, optimize=True)

            play(pane, fake, save_screenshot)


if __name__ == "__main__":
    if sys.argv[1:]:
        (directory := Path(sys.argv[1])).mkdir(exist_ok=True)
        for verb, theme, columns in itertools.product(FRONTENDS, THEME_COLORS, (80, 160)):
            name = f"{verb}-{{}}-{theme}-{columns}.png"
            capture_session(
                verb, theme, columns, lambda state, name=name: directory / name.format(state)
            )
    else:
        capture_session("chat", "dark", 88, {"review": ROOT / "docs" / "chat.png"}.get)
        capture_session("tui", "dark", 120, {"sessions": ROOT / "docs" / "tui.png"}.get)
