"""Matching of raw outputs to the commands whose item contains the Codex placeholder."""

import json

import pytest

from segue.backends.installed.codex_output import PLACEHOLDER, CodexOutputMatcher

COMPLETED_HEADER = "Script completed\nWall time 0.1 seconds\nOutput:\n"
RUNNING_HEADER = "Script running with cell ID 1\nWall time 30.0 seconds\nOutput:\n"
SHARED_OUTPUT_HEADER = "Output of the script that ran this command among others:\n"


def create_call(call_id):
    return {"type": "custom_tool_call", "call_id": call_id}


def create_output(call_id, *texts, header=COMPLETED_HEADER):
    parts = [{"type": "input_text", "text": text} for text in (header, *texts)]
    return {"type": "custom_tool_call_output", "call_id": call_id, "output": parts}


def encode_result(output):
    return json.dumps({"wall_time_seconds": 0, "exit_code": 1, "output": output})


FAILED_COMMAND = ("failed", PLACEHOLDER)
CASES = {
    "earlier script": (
        [create_output("a", "old"), FAILED_COMMAND, create_output("b", "real")],
        "real",
    ),
    "nothing printed": ([FAILED_COMMAND, create_output("a"), create_output("b", "later")], ""),
    "other json": ([FAILED_COMMAND, create_output("a", '{"output": "x"}')], '{"output": "x"}'),
    "deep json": ([FAILED_COMMAND, create_output("a", "[" * 9999)], "[" * 9999),
    "yielded script": (
        [
            FAILED_COMMAND,
            create_output("a", header=RUNNING_HEADER),
            create_call("b"),
            create_output("b", "real"),
        ],
        "real",
    ),
    "parallel scripts": (
        [
            create_call("a"),
            create_call("b"),
            FAILED_COMMAND,
            create_output("a"),
            create_output("b", "real"),
        ],
        "real",
    ),
    "several commands": (
        [
            ("other", "fine"),
            FAILED_COMMAND,
            create_output("a", *map(encode_result, ["fine", "real"])),
        ],
        f"{SHARED_OUTPUT_HEADER}real",
    ),
}


@pytest.mark.parametrize(("events", "expected_output"), CASES.values(), ids=CASES)
def test_command_is_matched_with_the_output_of_its_script(events, expected_output):
    matcher = CodexOutputMatcher()
    for event in events:
        if isinstance(event, tuple):
            matcher.add_command(*event)
        else:
            matcher.add_raw_item(event)
    assert matcher.outputs == {"failed": expected_output}
