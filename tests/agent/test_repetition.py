import itertools

import pytest

from segue.testing import Call, Reply
from support.cli import run_prompts

FLAGS = {"yes": True, "sandbox": False}
WARNING = "Do not repeat it"
FAILING_EDIT_CALL = Call("edit_file", {"path": "a", "old_string": "absent", "new_string": "x"})


@pytest.fixture(autouse=True)
def sample_files(workspace):
    for name in ("a", "b"):
        (workspace / name).write_text(f"{name}\n")


def create_bash_call(command, **arguments):
    return Call("bash", {"command": command, **arguments})


def script_rounds(fake, calls):
    fake.script(*(Reply(calls=[call]) for call in calls), Reply("Done."))


def list_warned_rounds(fake):
    last_results = (request.results[-1] for request in fake.requests[1:])
    return [number for number, text in enumerate(last_results, 1) if WARNING in text]


def test_repeated_call_is_warned_and_then_exits_with_status_3(fake, segue):
    script_rounds(fake, [FAILING_EDIT_CALL] * 20)

    result = segue("ask", "Go", "--yes", "--json", status=3)

    assert result.events[-1]["stop"] == "loop"
    assert len(fake.requests) == 5
    assert list_warned_rounds(fake) == [3, 4]


def test_two_alternating_calls_are_a_loop(fake, workspace):
    script_rounds(fake, [Call("read_file", {"path": name}) for name in "ab" * 20])

    assert run_prompts(workspace, "Go").stop == "loop"
    assert len(fake.requests) == 10


def test_loop_is_detected_despite_a_changing_duration(fake, workspace):
    script_rounds(fake, [create_bash_call("echo 1 failed in 0.$RANDOM$RANDOM s; exit 1")] * 20)

    assert run_prompts(workspace, "Go", flags=FLAGS).stop == "loop"


def test_loop_is_detected_despite_a_changing_description(fake, workspace):
    script_rounds(fake, [create_bash_call("false", description=f"Try {n}") for n in range(20)])

    assert run_prompts(workspace, "Go", flags=FLAGS).stop == "loop"


def test_turn_ends_normally_if_repetition_stops_after_the_warning(fake, workspace):
    script_rounds(fake, [FAILING_EDIT_CALL] * 4)

    assert run_prompts(workspace, "Go", flags=FLAGS).stop == "end"


def test_same_failure_after_different_edits_is_not_a_loop(fake, workspace):
    write_calls = (Call("write_file", {"path": "c", "content": str(n)}) for n in range(7))
    script_rounds(
        fake,
        itertools.chain(*((write_call, create_bash_call("false")) for write_call in write_calls)),
    )

    assert run_prompts(workspace, "Go", flags=FLAGS).stop == "end"
    assert list_warned_rounds(fake) == []


def test_identical_calls_in_one_reply_count_once(fake, workspace):
    fake.script(Reply(calls=[Call("read_file", {"path": "a"})] * 6), Reply("Done."))

    assert run_prompts(workspace, "Go").stop == "end"
    assert list_warned_rounds(fake) == []


@pytest.mark.parametrize(
    "calls",
    [
        [create_bash_call("sleep 60", background=True)]
        + [Call("jobs", {"action": "read", "job": 1})] * 8,
        [create_bash_call("sleep 60", background=True)] + [create_bash_call("cat a")] * 8,
        [create_bash_call("sleep 0.01; test -e ready")] * 8,
        [create_bash_call("sleep 0.01"), create_bash_call("test -e ready")] * 7,
    ],
)
def test_polling_is_not_a_loop(fake, workspace, calls):
    script_rounds(fake, calls)

    assert run_prompts(workspace, "Go", flags=FLAGS).stop == "end"
    assert list_warned_rounds(fake) == []


def test_command_that_fails_before_its_sleep_is_a_loop(fake, workspace):
    script_rounds(fake, [create_bash_call("exit 2; sleep 10")] * 20)

    assert run_prompts(workspace, "Go", flags=FLAGS).stop == "loop"


def test_polling_a_job_that_does_not_exist_is_a_loop(fake, workspace):
    script_rounds(fake, [Call("jobs", {"action": "read", "job": 1})] * 20)

    assert run_prompts(workspace, "Go", flags=FLAGS).stop == "loop"


def test_repetition_count_resets_for_each_turn(fake, workspace):
    fake.script(*[Reply(calls=[FAILING_EDIT_CALL]), Reply("Done.")] * 6)

    assert run_prompts(workspace, *["Go"] * 6, flags=FLAGS).stop == "end"
    assert not any(WARNING in text for request in fake.requests for text in request.results)
