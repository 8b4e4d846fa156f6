import asyncio
import json

import pytest

from segue.agent.factory import AgentOptions, open_agent
from segue.agent.project import open_project
from segue.core.errors import ProviderError, SchemaError, UsageError
from segue.core.events import Answer, Notice, Result, TextDelta, ToolStarted
from segue.core.messages import TextPart
from segue.host.secrets import MASK
from segue.store.metrics import get_recent_traces
from segue.testing import Call, FakeProvider, Fault, Reply
from support.cli import create_image, run_prompts
from support.tools import ScriptedFrontend

PROTOCOLS = ["anthropic", "openai", "google", "groq"]


def create_write_call(name, content="x"):
    return Call("write_file", {"path": name, "content": content})


def create_read_call(name):
    return Call("read_file", {"path": name})


def test_read_after_an_edit_in_the_same_reply_returns_the_new_content(fake, workspace):
    (workspace / "a").write_text("old\n")
    edit_call = Call("edit_file", {"path": "a", "old_string": "old", "new_string": "new"})
    fake.script(
        Reply(calls=[create_read_call("a"), Call("list_dir"), edit_call, create_read_call("a")]),
        Reply("Done."),
    )

    run_prompts(workspace, "Go", flags={"yes": True})

    first_read_result, listing, _, last_read_result = fake.requests[1].results
    assert "old" in first_read_result
    assert '"a"' in listing
    assert "new" in last_read_result


def test_read_only_calls_run_concurrently(fake, workspace):
    class BarrierFrontend(ScriptedFrontend):
        """A frontend that answers only after two questions are pending."""

        def __init__(self):
            super().__init__("can answer")
            self.barrier = asyncio.Barrier(2)

        async def ask_question(self, question):
            await asyncio.wait_for(self.barrier.wait(), 10)
            return Answer(question.choices[0].key)

    question_calls = [
        Call("ask_user", {"question": "Which?", "choices": [c, "other"]}) for c in ("one", "two")
    ]
    fake.script(Reply(calls=question_calls), Reply("Done."))

    run_prompts(workspace, "Go", user=BarrierFrontend())

    assert "one" in fake.requests[1].results[0]
    assert "two" in fake.requests[1].results[1]


def test_invalid_calls_return_error_results(fake, workspace):
    calls = [
        Call("reed_file"),
        Call("read_file", '{"path": '),
        Call("read_file", {"pth": "a"}),
        create_read_call("gone"),
    ]
    fake.script(Reply(calls=calls), Reply("Done."))

    assert run_prompts(workspace, "Go", on="groq").stop == "end"

    unknown_tool_error, malformed_json_error, invalid_field_error, missing_file_error = (
        fake.requests[1].results
    )
    assert "Did you mean 'read_file'?" in unknown_tool_error
    assert "must be one JSON object" in malformed_json_error
    assert "unknown field `pth`" in invalid_field_error
    assert "gone" in missing_file_error
    assert fake.requests[1].calls[1].arguments == {}


def test_tool_exception_returns_an_error_result(fake, workspace):
    class FailingFrontend(ScriptedFrontend):
        async def ask_question(self, question):
            raise RuntimeError("boom")

    fake.script(
        Reply(calls=[Call("ask_user", {"question": "?", "choices": ["a", "b"]})]), Reply("Done.")
    )

    assert run_prompts(workspace, "Go", user=FailingFrontend("can answer")).text == "Done."
    assert "RuntimeError: boom" in fake.requests[1].results[0]


def test_denial_sets_needs_approval_only_if_no_user_could_answer(fake, workspace):
    fake.script(*[Reply(calls=[create_write_call("a")]), Reply("Could not.")] * 2)

    denied_result = run_prompts(workspace, "Go", user=ScriptedFrontend(Answer("n", "too risky")))
    unattended_result = run_prompts(workspace, "Go")

    assert denied_result.stop == "end"
    assert unattended_result.stop == "needs_approval"
    assert "too risky" in fake.requests[1].results[0]
    assert not (workspace / "a").exists()


@pytest.mark.parametrize("on", PROTOCOLS)
def test_call_in_a_truncated_reply_is_not_executed(fake, workspace, on):
    fake.script(Reply("Writing", calls=[create_write_call("a")], stop="length"), Reply("Fine."))

    assert run_prompts(workspace, "Go", on=on, flags={"yes": True}).stop == "length"
    run_prompts(workspace, "More", latest=True)

    assert not (workspace / "a").exists()


@pytest.mark.parametrize("on", PROTOCOLS)
def test_empty_reply_is_retried_once(fake, workspace, on):
    fake.script(Fault("empty"), Reply("There."), Fault("empty"), Fault("empty"))

    assert run_prompts(workspace, "Go", on=on).text == "There."
    with pytest.raises(ProviderError, match="empty"):
        run_prompts(workspace, "Go", on=on)
    assert len(fake.requests) == 4


def test_paused_reply_is_resent_for_continuation(fake, workspace):
    fake.script(Reply("Searching.", "r", stop="pause"), Reply("Found."))

    assert run_prompts(workspace, "Go", on="anthropic").text == "Found."
    assert fake.requests[1].body["messages"][-1]["role"] == "assistant"


def test_calls_beyond_max_tool_calls_are_rejected(fake, workspace):
    fake.script(
        Reply(calls=[create_write_call("a"), create_write_call("b"), create_write_call("c")]),
        Reply("Two of three."),
    )

    result = run_prompts(workspace, "Go", flags={"yes": True, "max_tool_calls": 2})

    assert result.stop == "max_tool_calls"
    assert result.text == "Two of three."
    assert sorted(path.name for path in workspace.iterdir()) == ["a", "b"]
    assert "Sum up" in fake.requests[1].results[2]


def test_turn_is_aborted_after_repeated_calls_beyond_the_limit(fake, workspace):
    fake.script(*[Reply(calls=[Call("list_dir")])] * 20)

    assert run_prompts(workspace, "Go", flags={"max_tool_calls": 1}).stop == "max_tool_calls"
    assert len(fake.requests) == 5


def test_zero_max_tool_calls_declares_no_tools(fake, workspace):
    fake.script(Reply("Hi."))

    run_prompts(workspace, "Go", flags={"max_tool_calls": 0})

    assert "tools" not in fake.requests[0].body


def test_text_tool_call_is_checked_by_the_gate(fake, workspace):
    call_json = json.dumps({"name": "write_file", "arguments": {"path": "a", "content": "x"}})
    fake.script(*[Reply(f"<tool_call>{call_json}</tool_call>"), Reply("Done.")] * 2)

    assert run_prompts(workspace, "Go", on="llamacpp:m").stop == "needs_approval"
    assert not (workspace / "a").exists()
    run_prompts(workspace, "Go", on="llamacpp:m", flags={"yes": True})
    assert (workspace / "a").read_text() == "x"


def test_rejected_image_is_replaced_by_a_note(fake, workspace, configure):
    configure("[deployments.textonly]\nserver = 'deepseek'\nimages = true")
    (workspace / "a.png").write_bytes(create_image())
    fake.script(Reply(calls=[create_read_call("a.png")]), Reply("I cannot see it."))

    assert run_prompts(workspace, "Go", on="textonly").stop == "end"
    assert "takes text only" in fake.requests[-1].results[0]
    assert len(fake.rejections) == 1
    fake.rejections.clear()


@pytest.mark.parametrize("filler_text", ["word ", "7", "語"])
def test_prompt_exceeding_the_ollama_window_is_not_sent(monkeypatch, workspace, filler_text):
    with FakeProvider([Reply("Cut.")], window=4096) as fake:
        monkeypatch.setenv("SEGUE_OLLAMA_BASE_URL", fake.url("ollama"))

        with pytest.raises(ProviderError, match=r"4,096.*OLLAMA_CONTEXT_LENGTH"):
            run_prompts(workspace, filler_text * 10_000, on="ollama:m")
        assert fake.requests == []
        assert run_prompts(workspace, "Short", on="ollama:m").text == "Cut."


def interrupt_at_event(event_type, workspace, **flags):
    async def run_session():
        class EventInterruptingFrontend(ScriptedFrontend):
            def show_event(self, event):
                if isinstance(event, event_type):
                    asyncio.get_running_loop().call_later(0.05, agent.interrupt_turn)

        options = AgentOptions(directory=str(workspace), flags=flags)
        async with open_agent(options, EventInterruptingFrontend()) as agent:
            return await agent.send([TextPart("Go")])

    return asyncio.run(run_session())


def test_interrupted_calls_receive_error_results(fake, workspace):
    fake.script(
        Reply(calls=[Call("bash", {"command": "sleep 60"}), create_write_call("a")]), Reply("Fine.")
    )

    assert interrupt_at_event(ToolStarted, workspace, yes=True, sandbox=False).stop == "cancelled"
    run_prompts(workspace, "More", latest=True, on="mistral")

    assert ["Interrupted" in result for result in fake.requests[1].results] == [True, True]
    assert not (workspace / "a").exists()


def test_text_streamed_before_an_interrupt_is_stored(fake, workspace):
    fake.script(Fault("silence", Reply("The first thing to say is long enough.")), Reply("Fine."))

    result = interrupt_at_event(TextDelta, workspace)
    run_prompts(workspace, "More", latest=True)

    assert result.text.startswith("The")
    assert any(text.startswith(result.text) for text in fake.requests[1].texts)


def test_steering_is_delivered_before_the_next_request(fake, workspace):
    async def run_session():
        async with open_agent(AgentOptions(directory=str(workspace)), ScriptedFrontend()) as agent:

            def create_steering_step(text, reply):
                return lambda request: agent.steering.append((TextPart(text),)) or reply

            fake.script(
                create_steering_step("Left!", Reply(calls=[Call("list_dir")])),
                create_steering_step("Right!", Reply("One.")),
                Reply("Two."),
            )
            return await agent.send([TextPart("Go")])

    assert asyncio.run(run_session()).text == "Two."
    assert [request.texts[-1] for request in fake.requests] == ["Go", "Left!", "Right!"]


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def send_with_schema(workspace, on, schema=SCHEMA):
    async def run_session():
        async with open_agent(
            AgentOptions(directory=str(workspace), on=on), ScriptedFrontend()
        ) as agent:
            return await agent.send([TextPart("Count")], schema)

    return asyncio.run(run_session())


@pytest.mark.parametrize("on", PROTOCOLS)
def test_schema_violation_is_retried_with_the_validation_error(fake, workspace, on):
    fake.script(Reply("Three."), Reply('{"n": "3"}'), Reply('```json\n{"n": 3}\n```'))

    assert send_with_schema(workspace, on).text == '{"n": 3}'
    assert "at $.n: '3' is not of type 'integer'" in fake.requests[2].texts[-1]


def test_schema_violation_fails_after_three_attempts(fake, workspace):
    fake.script(*[Reply("No.")] * 5)

    with pytest.raises(SchemaError):
        send_with_schema(workspace, "openai")
    assert len(fake.requests) == 3


def test_remote_schema_reference_is_rejected(fake, workspace):
    fake.script(Reply("{}"))

    with pytest.raises(UsageError, match="which is not defined"):
        send_with_schema(workspace, "groq", {"$ref": f"{fake.url('groq')}/models"})


def test_max_cost_applies_to_the_whole_session(fake, workspace, configure):
    configure("[deployments.expensive]\nserver = 'openai'\ninput_price = 1000\noutput_price = 0")
    fake.script(*[Reply(calls=[Call("list_dir")], usage=(1000, 1))] * 9)

    first_result = run_prompts(workspace, "Go", on="expensive", flags={"max_cost": 2.5})
    second_result = run_prompts(workspace, "Go", latest=True, flags={"max_cost": 2.5})

    assert first_result.stop == "max_cost"
    assert first_result.cost_usd == 3
    assert second_result.stop == "max_cost"
    assert len(fake.requests) == 3


def test_cost_is_none_for_a_model_with_an_unknown_price(fake, workspace):
    fake.script(Reply("Hi."))

    assert run_prompts(workspace, "Go", on="openai:novel").cost_usd is None


def test_cost_is_computed_from_the_catalog_price(fake, workspace):
    fake.script(Reply("Hi.", usage=(10**6, 10**5)))

    assert run_prompts(workspace, "Go", on="openai:gpt-4.1").cost_usd == pytest.approx(2.8)


def test_max_cost_is_rejected_for_a_model_with_an_unknown_price(fake, workspace):
    with pytest.raises(UsageError, match="cannot be enforced"):
        run_prompts(workspace, "Go", on="openai:novel", flags={"max_cost": 1})
    assert fake.requests == []


def test_secret_is_masked_in_reply_text_but_not_in_call_arguments(fake, workspace, home):
    token = "ghp_" + "a1" * 18
    fake.script(
        Reply(f"It is {token}.", "signed", [create_write_call("a", token)]),
        Reply(f"And {fake.key}."),
    )
    frontend = ScriptedFrontend()

    result = run_prompts(workspace, "Go", on="anthropic", flags={"yes": True}, user=frontend)

    assert result.text == f"And {MASK}."
    assert (workspace / "a").read_text() == token
    assert fake.requests[1].texts[-1] == f"It is {MASK}."
    assert fake.requests[1].reasoning == []
    assert "secret" in frontend.get_events(Notice)[0].text
    assert fake.key.encode() not in (home / ".segue" / "segue.db").read_bytes()


def test_each_request_stores_a_trace_without_message_text(fake, workspace):
    fake.script(
        Fault("rate_limit"),
        Reply("Private words", calls=[Call("list_dir")], usage=(7, 3)),
        Reply("End"),
    )

    run_prompts(workspace, "Private words")

    with open_project(str(workspace)) as project:
        failed_trace, successful_trace, _ = traces = get_recent_traces(project.metrics_database)
    assert failed_trace.error == "rate_limit"
    assert successful_trace.tool_calls == 1
    assert successful_trace.usage.input_tokens == 7
    assert 0 < successful_trace.first_token_ms <= successful_trace.latency_ms
    assert "Private" not in str(traces)


def test_failed_turn_emits_an_error_result(fake, workspace):
    fake.script(Fault("quota"))
    frontend = ScriptedFrontend()

    with pytest.raises(ProviderError):
        run_prompts(workspace, "Go", user=frontend)

    assert type(frontend.events[-1]) is Result
    assert frontend.events[-1].stop == "error"


def test_unsaved_session_writes_no_text_to_disk(fake, workspace, home):
    fake.script(Reply("One."), Reply("Unsaved answer."), Reply("Three."))
    run_prompts(workspace, "Saved")

    run_prompts(workspace, "Unsaved prompt", latest=True, flags={"auto_save": False})
    run_prompts(workspace, "Unsaved prompt", flags={"auto_save": False})

    assert "Saved" in fake.requests[1].texts
    assert not any(b"Unsaved" in p.read_bytes() for p in home.rglob("*") if p.is_file())


def test_max_cost_uses_an_estimate_if_the_server_reports_no_usage(fake, workspace, configure):
    configure("[deployments.expensive]\nserver = 'groq'\ninput_price = 5000\noutput_price = 0")
    fake.script(*[Reply(calls=[Call("list_dir")], usage=(0, 0))] * 9)

    assert run_prompts(workspace, "Go", on="expensive", flags={"max_cost": 1}).stop == "max_cost"
    assert len(fake.requests) == 1


def test_secret_in_reasoning_is_masked(fake, workspace, home):
    token = "ghp_" + "a1" * 18
    fake.script(Reply("Done.", f"It is {token}."))

    run_prompts(workspace, "Go", on="openai")

    assert token.encode() not in (home / ".segue" / "segue.db").read_bytes()
