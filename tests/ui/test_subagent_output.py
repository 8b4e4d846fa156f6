"""End-to-end tests that a subagent's calls are displayed under its own `task` call."""

import re

import pytest

from segue.testing import Call, Fault, Reply

pytestmark = pytest.mark.slow


def create_subagent_reply(request):
    """Return a reply that reads the file named in `request`, or a stall once it has results.

    The stall keeps the subagent's task running.
    """
    if request.results:
        return Fault("silence")
    name = re.search(r"Review (\w+)\.", request.texts[-1])[1]
    return Reply(calls=[Call("read_file", {"path": f"{name}.txt"})])


def parse_output_by_call(screen):
    """Map the summary row of each running call on `screen` to the `read_file` rows below it."""
    output_by_call = {}
    for row in screen.splitlines():
        if call_match := re.search(r"○ ((?:task|search_files) .*?)\s*$", row):
            output_rows = output_by_call[call_match[1]] = []
        elif output_match := re.search(r"│ (read_file \S+)", row):
            output_rows.append(output_match[1])
    return output_by_call


@pytest.fixture(autouse=True)
def input_files(workspace):
    for name in ("alpha", "beta"):
        (workspace / f"{name}.txt").write_text("needle\n")


@pytest.mark.parametrize("interface", ["chat", "tui"])
def test_parallel_tasks_each_show_their_own_calls(terminal, fake, interface):
    tasks = [Call("task", {"prompt": f"Review {name}."}) for name in ("alpha", "beta")]
    fake.script(Reply(calls=tasks), *[create_subagent_reply] * 4)
    pane = terminal(interface, "Go.", columns=100)

    screen = pane.wait_for_screen(lambda screen: screen.count("read_file") == 2)

    assert parse_output_by_call(screen) == {
        "task Review alpha.": ["read_file alpha.txt"],
        "task Review beta.": ["read_file beta.txt"],
    }


def test_task_output_is_not_shown_under_parallel_search(terminal, fake):
    calls = [Call("task", {"prompt": "Review alpha."}), Call("search_files", {"pattern": "needle"})]
    fake.script(Reply(calls=calls), *[create_subagent_reply] * 2)
    pane = terminal("tui", "Go.", columns=100)

    screen = pane.wait_for_text("read_file")

    assert parse_output_by_call(screen)["task Review alpha."] == ["read_file alpha.txt"]
    assert screen.count("read_file") == 1
