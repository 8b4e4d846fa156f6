"""Overlapping calls of an installed agent are logged in the order that providers require."""

import json

import pytest

from segue.core.events import Answer, ToolStarted
from segue.testing import Call, Fault, Reply
from support.cli import run_prompts
from support.tools import ScriptedFrontend


def create_call_update(name):
    call = {"toolCallId": name, "kind": "read", "status": "in_progress", "rawInput": {"n": name}}
    return {"sessionUpdate": "tool_call", **call}


def create_result_update(name):
    content = [{"type": "content", "content": {"type": "text", "text": f"result {name}"}}]
    call = {"toolCallId": name, "status": "completed", "content": content}
    return {"sessionUpdate": "tool_call_update", **call}


TEXT_UPDATE = {
    "sessionUpdate": "agent_message_chunk",
    "content": {"type": "text", "text": "Meanwhile."},
}


@pytest.mark.parametrize(
    ("updates", "expected_results", "expected_late_result_count"),
    [
        (
            [
                create_call_update("a"),
                create_call_update("b"),
                create_result_update("b"),
                create_result_update("a"),
            ],
            ["result a", "result b"],
            0,
        ),
        (
            [
                create_call_update("a"),
                create_result_update("a"),
                create_result_update("a"),
                create_call_update("a"),
                create_result_update("a"),
            ],
            ["result a"] * 2,
            0,
        ),
        (
            [
                create_call_update("a"),
                TEXT_UPDATE,
                create_call_update("b"),
                create_result_update("b"),
                create_result_update("a"),
            ],
            ["Still ru", "result b"],
            1,
        ),
        ([create_call_update("a"), create_call_update("b")], ["Still ru", "Stopped "], 0),
    ],
    ids=["overlapping", "repeated", "in the background", "never ending"],
)
def test_each_call_has_one_result(
    updates, expected_results, expected_late_result_count, configure, workspace, home, fake
):
    notifications = [
        {"method": "session/update", "params": {"sessionId": "s", "update": update}}
        for update in (*updates, TEXT_UPDATE)
    ]
    replies = [
        [{"id": 1, "result": {}}],
        [{"id": 2, "result": {"sessionId": "s"}}],
        [*notifications, {"id": 3, "result": {"stopReason": "end_turn"}}],
    ]
    script = (["read _", *(f"echo '{json.dumps(line)}'" for line in reply)] for reply in replies)
    (home / "agent").write_text("\n".join(line for step in script for line in step))
    configure(f"[servers.x]\nprotocol = 'acp'\ncommand = ['sh', '{home}/agent']")
    run_prompts(workspace, "Go.", on="x")
    fake.script(Reply("Seen."))
    run_prompts(workspace, "And?", on="anthropic", latest=True)
    (request,) = fake.requests
    assert [result[:8] for result in request.results] == expected_results
    assert sum("result a" in text for text in request.texts) == expected_late_result_count


def test_installed_agent_shares_the_tool_call_budget_after_a_failover(create_harness, fake):
    harness = create_harness("fake-acp")
    fake.script(Reply(calls=[Call("list_dir")]), Fault("quota"))
    harness.script(harness.create_write_call("new.txt", "hi\n"), "Denied.")
    flags = {"yes": True, "max_tool_calls": 1, "fallback": [harness.name]}

    assert run_prompts(harness.workspace, "Go.", on="anthropic", flags=flags).text == "Denied."
    assert not (harness.workspace / "new.txt").exists()


def test_approval_prompt_carries_the_id_of_the_call(create_harness):
    harness = create_harness("fake-acp")
    harness.script(harness.create_write_call("new.txt", "hi\n"), "Done.")
    frontend = ScriptedFrontend(Answer("y"))

    run_prompts(harness.workspace, "Go.", on=harness.name, user=frontend)

    assert frontend.questions[0].call_id == frontend.get_events(ToolStarted)[0].id
