"""Contract tests for every backend. The real agents are included with `-m installed_agents`."""

import asyncio
import json

import pytest

from segue.agent.undo import undo_turn
from segue.context.system_prompt import SYSTEM_PROMPT
from segue.core.entries import MessageEntry, get_pending_calls
from segue.core.errors import ProviderError
from segue.core.events import Answer, ReplyEnded, TextDelta, ToolFinished, ToolStarted
from segue.core.messages import TextPart, ToolResult
from segue.testing import Call, Fault, Reply
from support.agent_models import USAGE_LIMIT, StalledReply
from support.agents import (
    FAKE_AGENTS,
    REAL_AGENTS,
    create_backend_params,
    list_processes_in_directory,
    run_with_agent,
)
from support.cli import run_prompts
from support.polling import async_wait_until
from support.tools import ScriptedFrontend

pytestmark = pytest.mark.parametrize(
    "harness", create_backend_params("api", *FAKE_AGENTS, *REAL_AGENTS), indirect=True
)


def list_messages(agent):
    return [entry for entry in agent.session.entries if isinstance(entry, MessageEntry)]


def test_resumed_conversation_contains_each_message_once(harness):
    harness.script("First answer.", "Second answer.", "Third answer.")
    frontend = ScriptedFrontend()
    run_prompts(harness.workspace, "/ALPHA", "BRAVO", on=harness.name)
    result = run_prompts(harness.workspace, "CHARLIE", latest=True, user=frontend)
    assert result.text == "Third answer."
    assert result.stop == "end"
    assert result.cost_usd is None
    assert result.usage.input_tokens == 100
    assert "".join(delta.text for delta in frontend.get_events(TextDelta)) == "Third answer."
    assert frontend.get_events(ReplyEnded) == [ReplyEnded(kept=True)]
    assert (
        harness.count_in_last_request("/ALPHA", "First answer", "BRAVO", "Second answer", "CHARLIE")
        == [1] * 5
    )
    assert harness.count_in_last_request(SYSTEM_PROMPT[:50], "without you") == [1, 0]
    assert list_processes_in_directory(harness.workspace) == []


@pytest.mark.parametrize("flags", [{}, {"yes": True}], ids=["asked", "yes"])
def test_file_change_is_reported_logged_and_undoable(harness, flags):
    harness.script(harness.create_write_call("new.txt", "hi\n"), "Done.")
    frontend = ScriptedFrontend(Answer("y"))

    async def run_scenario(agent):
        assert (await agent.send([TextPart("Write it.")])).text == "Done."
        assert (harness.workspace / "new.txt").read_text() == "hi\n"
        await undo_turn(agent.session)
        return list_messages(agent)

    _, reply, result, answer = run_with_agent(harness, run_scenario, frontend, **flags)
    assert ["+hi" in question.detail for question in frontend.questions] == [True] * (not flags)
    (start_event,), (finish_event,) = (
        frontend.get_events(ToolStarted),
        frontend.get_events(ToolFinished),
    )
    assert start_event.summary == "new.txt"
    assert not finish_event.is_error
    assert "+hi" in finish_event.diff
    assert reply.calls[0].id == result.parts[0].call_id == start_event.id == finish_event.id
    assert reply.text == "On it."
    assert answer.origin.server == harness.name
    assert not (harness.workspace / "new.txt").exists()


def test_write_is_denied_if_no_user_can_approve_it(harness):
    harness.script(harness.create_write_call("new.txt", "hi\n"), "Skipped.")
    assert run_prompts(harness.workspace, "Write it.", on=harness.name).stop == "needs_approval"
    assert not (harness.workspace / "new.txt").exists()


@pytest.mark.parametrize("restriction", ["mode", "rule"])
def test_mode_or_deny_rule_blocks_a_write(harness, restriction):
    if restriction == "rule":
        harness.append_config('[permissions]\ndeny = ["write_file(new.txt)", "edit_file(new.txt)"]')
    harness.script(harness.create_write_call("new.txt", "hi\n"), "Skipped.")
    frontend = ScriptedFrontend(Answer("y"))
    flags = {"yes": True, "edit": restriction != "mode"}
    run_prompts(harness.workspace, "Write it.", on=harness.name, user=frontend, flags=flags)
    assert not (harness.workspace / "new.txt").exists()
    assert frontend.questions == []


def test_parallel_calls_each_receive_their_result(harness):
    for name in "ab":
        (harness.workspace / name).write_text(f"MARK-{name}\n")
    harness.script(
        Reply("Both.", calls=[harness.create_read_call("a"), harness.create_read_call("b")]),
        "Read.",
    )

    async def run_scenario(agent):
        await agent.send([TextPart("Read them.")])
        return list_messages(agent), await agent.preview_handoff(agent.target)

    logged_messages, handoff = run_with_agent(harness, run_scenario)
    results = [
        part
        for message in logged_messages
        for part in message.parts
        if isinstance(part, ToolResult)
    ]
    assert [result.is_error for result in results] == [False, False]
    assert {item.grade for item in handoff.items} <= {"exact", "restructured"}
    assert harness.count_in_last_request("MARK-a", "MARK-b") == [1, 1]


def test_failover_to_the_backend_sends_the_history_once(harness, fake):
    (harness.workspace / "notes").write_text("ZEBRA\n")
    fake.script(
        Reply("Looking.", "Mulling", [Call("read_file", {"path": "notes"})]), Fault("quota")
    )
    harness.script("A code word.")
    result = run_prompts(
        harness.workspace, "QUESTION", on="anthropic", flags={"fallback": [harness.name]}
    )
    assert result.text == "A code word."
    assert harness.count_in_last_request("QUESTION", "Looking.", "ZEBRA", "Mulling") == [1, 1, 1, 0]


def test_failover_from_an_exhausted_backend_preserves_its_calls(harness, fake):
    harness.script(harness.create_write_call("new.txt", "PAYLOAD\n"), *[USAGE_LIMIT] * 20)
    fake.script(Reply("Finished."))
    # opencode retries without reporting the error, so `idle_timeout_seconds` ends its attempt.
    flags = {"yes": True, "fallback": ["anthropic"], "retries": 0, "idle_timeout_seconds": 20}
    assert (
        run_prompts(harness.workspace, "QUESTION", on=harness.name, flags=flags).text == "Finished."
    )
    (request,) = fake.requests
    assert request.texts[-2:] == ["QUESTION", "On it."]
    assert ["PAYLOAD" in call.source for call in request.calls] == [True]
    assert len(request.results) == 1


def test_interrupted_turn_is_stored_and_resumable(harness):
    harness.script(StalledReply("Slow and long, on and on"), "Back.")
    frontend = ScriptedFrontend()

    async def run_scenario(agent):
        turn_task = asyncio.create_task(agent.send([TextPart("ALPHA")]))
        await async_wait_until(lambda: frontend.get_events(TextDelta) or turn_task.done())
        agent.interrupt_turn()
        assert (await turn_task).stop == "cancelled"
        assert list_processes_in_directory(harness.workspace) == []
        assert list_messages(agent)[-1].text[:4] == "Slow"
        assert list_messages(agent)[-1].stop == "cancelled"
        assert get_pending_calls(agent.session.entries) == []
        return await agent.send([TextPart("BRAVO")])

    assert run_with_agent(harness, run_scenario, frontend).text == "Back."
    assert harness.count_in_last_request("ALPHA", "BRAVO") == [1, 1]


def test_stalled_reply_fails_with_the_idle_timeout(harness):
    harness.script(StalledReply("Slow and long, on and on"))
    flags = {"idle_timeout_seconds": 0.2, "retries": 0}
    with pytest.raises(ProviderError) as error_info:
        run_prompts(harness.workspace, "Hello", on=harness.name, flags=flags)
    assert error_info.value.kind == "transient"
    assert list_processes_in_directory(harness.workspace) == []


def test_structured_reply_uses_the_provided_system_prompt_and_schema(harness):
    harness.script("Not JSON.", '{"n": 1}')
    schema = {"type": "object", "required": ["n"]}

    async def run_scenario(agent):
        client = agent.create_reply_client()
        async with client.open_backend(agent.target) as backend:
            return await client.request_structured_reply(
                backend, "You only count.", "Count.", schema, lambda usage, cost_usd: None
            )

    assert json.loads(run_with_agent(harness, run_scenario)) == {"n": 1}
    assert harness.count_in_last_request("You only count.", "Not JSON.", "That is not valid") == [
        1,
        1,
        1,
    ]
    if harness.name in ("api", "claude-code"):
        assert not harness.requests[-1].get("tools")
