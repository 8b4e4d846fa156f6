"""Tests of the validity checks in benchmarks/replay.py."""

import json
import random

import pytest

from replay_calls import SegueCalls
from replay_fixes import Fix, apply_hunks, derive_hunks
from replay_model import ScriptedModel
from replay_prompts import extract_segments

LINES = [f"statement {number};" for number in range(1, 101)]
OUTLINE = "statement 1;\n[Outline of the rest.]\n20 def a\n45 def b\n70 def c"


def create_request(*results):
    blocks = [{"type": "tool_result", "content": result} for result in results]
    return json.dumps({"messages": [{"role": "user", "content": blocks}]}).encode()


@pytest.fixture
def model(tmp_path):
    """Return a scripted model that has requested a whole file and needs its lines 50 to 55."""
    fix = Fix("fix", "npm", "package", ["1", "2"], "", [{"read": "a.js", "needs": [[50, 55]]}])
    (tmp_path / "package-1").mkdir()
    (tmp_path / "package-1/a.js").write_text("\n".join(LINES))
    model = ScriptedModel(fix, tmp_path, SegueCalls(tmp_path), ranged_only=False)
    assert model.create_reply(create_request()).call.arguments == {"path": "a.js"}
    return model


@pytest.mark.parametrize("prefix", ["", "{}\t"])
def test_a_complete_result_needs_no_extra_read(model, prefix):
    result = "\n".join(prefix.format(number) + line for number, line in enumerate(LINES, 1))
    assert model.create_reply(create_request(result)).call is None
    assert model.finished
    assert model.extra_read_count == 0


def test_outline_result_causes_one_read_between_adjacent_rows(model):
    call = model.create_reply(create_request(OUTLINE)).call
    assert call.arguments == {"path": "a.js", "start_line": 45, "max_lines": 25}
    model.create_reply(create_request(OUTLINE, "\n".join(LINES[44:69])))
    assert model.finished
    assert model.extra_read_count == 1


def test_missing_required_line_fails_the_run(model):
    model.create_reply(create_request(OUTLINE))
    model.create_reply(create_request(OUTLINE, "\n".join(LINES[44:54])))
    assert not model.finished
    assert "did not reach the model" in str(model.error)


@pytest.mark.parametrize("seed", range(20))
def test_derived_hunks_are_unique_and_reproduce_the_new_file(seed):
    generator = random.Random(seed)
    old_lines = generator.choices("abcdef", k=60)
    new_lines = list(old_lines)
    for index in generator.sample(range(55), 3):
        new_lines[index : index + generator.randrange(3)] = generator.choices("xyz", k=index % 3)
    hunks = derive_hunks(old_lines, new_lines, None)
    assert apply_hunks(old_lines, hunks) == new_lines
    assert all("\n".join(old_lines).count("\n".join(hunk.old_lines)) == 1 for hunk in hunks)


def test_both_protocols_yield_the_same_segments():
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a\nb", "cache_control": {}}]},
        {"content": [{"type": "tool_use", "id": "1", "name": "read", "input": {"path": "é"}}]},
        {"content": [{"type": "tool_result", "content": [{"type": "text", "text": "c"}]}]},
    ]
    items = [
        {"type": "message", "content": [{"type": "input_text", "text": "a\nb"}]},
        {"type": "function_call", "name": "read", "arguments": json.dumps({"path": "é"})},
        {"type": "function_call_output", "output": "c"},
    ]
    expected = [("text", "a\nb"), ("call", 'read{"path":"é"}'), ("result", "c")]
    for body in ({"messages": messages}, {"input": items}):
        assert extract_segments(json.dumps(body).encode()) == expected
