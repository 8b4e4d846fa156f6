import contextlib
import shutil

import pytest

from support.fullscreen import FullScreenPane
from support.terminal import TmuxPane


@pytest.fixture
def terminal(workspace):
    """Yield a function that starts segue in a tmux pane, with `workspace` as its directory."""
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    with contextlib.ExitStack() as stack:

        def start_pane(*arguments, **options):
            pane_class = FullScreenPane if arguments[0] == "tui" else TmuxPane
            return stack.enter_context(pane_class(*arguments, cwd=workspace, **options))

        yield start_pane
