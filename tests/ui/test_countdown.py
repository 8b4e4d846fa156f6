from types import SimpleNamespace

import pytest

from segue.core.events import Notice, ReplyEnded
from segue.testing import Fault
from segue.ui.blocks import NoticeBlock
from segue.ui.markdown import BlankLineBlock
from segue.ui.transcript import Transcript


def test_repeated_retries_update_one_countdown(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0)
    monkeypatch.setattr("segue.ui.transcript.time", clock)
    transcript = Transcript()
    for delay in (1.0, 30.0):
        transcript.show_event(ReplyEnded(kept=False))
        transcript.show_event(Notice(f"Retry in {delay} s.", retry_seconds=delay))

    clock.monotonic = lambda: 112.0

    assert list(transcript.finished_blocks) == [
        BlankLineBlock(),
        NoticeBlock("Retry in 1.0 s.", "warning"),
    ]
    assert transcript.get_live_blocks() == [
        BlankLineBlock(),
        NoticeBlock("Retrying in 18 s", "warning"),
    ]
    transcript.finish_live_blocks()
    assert transcript.get_live_blocks() == []


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["chat", "tui"])
def test_escape_cancels_retry_countdown(terminal, fake, interface):
    fake.script(Fault("rate_limit", retry_after=501))
    pane = terminal(interface, "Go.", columns=120)

    pane.wait_for_text("Retrying in 49")
    pane.press_keys("Escape")

    assert "Retrying in" not in pane.wait_for_idle()
