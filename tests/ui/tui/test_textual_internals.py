"""Tests of each use of Textual outside its public API, so that an upgrade that breaks one fails.

The uses are `App._handle_exception`, `XTermParser`, and assignments to `constants.COLOR_SYSTEM`
and `constants.ESCAPE_DELAY`.
"""

import asyncio
from types import SimpleNamespace

import pytest
from textual import constants, events

from segue.controller import AgentOptions, open_project
from segue.ui.tui.app import FullScreenApp
from segue.ui.tui.driver import TerminalDriver
from segue.ui.tui.widgets import InputEditor, RowsWidget
from support.polling import async_wait_until

# Makes a widget's message handler raise while an API key is in one of its local variables.
FAILING_HANDLER_SOURCE = """
import os
from segue.ui.tui.widgets import InputEditor
def raise_with_key_in_locals(self):
    api_key = os.environ["ANTHROPIC_API_KEY"]
    raise RuntimeError("handler failed")
InputEditor.on_resize = raise_with_key_in_locals
"""
REMOVE_OVERRIDE_SOURCE = """
from segue.ui.tui.app import FullScreenApp
del FullScreenApp._handle_exception
"""


@pytest.fixture(autouse=True)
def restored_constants(monkeypatch):
    for name in ("COLOR_SYSTEM", "ESCAPE_DELAY"):
        monkeypatch.setattr(constants, name, getattr(constants, name))


@pytest.fixture
def run_patched_app(terminal, fake, tmp_path, workspace):
    """Return a function that runs `source` and then `segue tui` in one process.

    The function returns the exit status and stderr. stderr is redirected to a file, because output
    on the alternate screen would be discarded at exit.
    """

    def run_app(source):
        (tmp_path / "sitecustomize.py").write_text(source)
        pane = terminal("tui", columns=200, env={"PYTHONPATH": str(tmp_path)}, redirect="2>stderr")
        return pane.wait_for_exit(), (workspace / "stderr").read_text()

    return run_app


def parse_input(text):
    """Return the first event that `TerminalDriver` posts for the terminal input `text`."""

    async def feed_driver():
        messages = []
        app = SimpleNamespace(post_message=messages.append)
        TerminalDriver(app, terminal=None)._feed_input(text)
        return (await async_wait_until(lambda: messages, timeout=5))[0]

    return asyncio.run(feed_driver())


@pytest.mark.slow
@pytest.mark.parametrize("is_debug", [False, True])
def test_handler_exception_does_not_print_api_key(run_patched_app, fake, monkeypatch, is_debug):
    monkeypatch.setenv("SEGUE_DEBUG", str(is_debug))

    exit_status, stderr = run_patched_app(FAILING_HANDLER_SOURCE)

    assert exit_status == 1
    assert "Error: Internal error: RuntimeError('handler failed')" in stderr
    assert fake.key not in stderr


@pytest.mark.slow
def test_default_exception_handler_prints_api_key(run_patched_app, fake):
    """Control for `test_handler_exception_does_not_print_api_key`: the leak is detectable."""
    _, stderr = run_patched_app(FAILING_HANDLER_SOURCE + REMOVE_OVERRIDE_SOURCE)

    assert fake.key in stderr


@pytest.mark.parametrize(
    ("subclass", "expected_names"),
    [
        (FullScreenApp, {"_handle_exception"}),
        (TerminalDriver, set()),
        (InputEditor, set()),
        (RowsWidget, set()),
    ],
)
def test_only_expected_private_methods_are_overridden(subclass, expected_names):
    overridden_names = {
        name
        for name, member in vars(subclass).items()
        if callable(member) and hasattr(subclass.__base__, name)
    }
    private_names = {n for n in overridden_names if n.startswith("_") and not n.endswith("__")}
    assert private_names == expected_names


@pytest.mark.parametrize(
    ("text", "expected_key"),
    [("a", "a"), ("\r", "enter"), ("\x1b[A", "up"), ("\x1b[1;3A", "alt+up"), ("\x1b\r", "ctrl+j")],
)
def test_parser_decodes_key(text, expected_key):
    assert parse_input(text).key == expected_key


def test_parser_decodes_mouse_click():
    event = parse_input("\x1b[<0;5;3M")
    assert isinstance(event, events.MouseDown)
    assert (event.x, event.y) == (4, 2)


def test_single_escape_byte_is_posted_after_escape_delay():
    """The driver polls the parser once, which is too early for Textual's default delay."""
    assert parse_input("\x1b").key == "escape"


@pytest.mark.parametrize(("colorterm", "expected"), [("truecolor", "truecolor"), ("", "256")])
def test_color_system_follows_colorterm(workspace, monkeypatch, colorterm, expected):
    monkeypatch.setenv("COLORTERM", colorterm)
    with open_project(str(workspace)) as project:
        app = FullScreenApp(AgentOptions(directory=str(workspace)), project, None, "")
    assert app.console.color_system == expected
