"""Tests of `SessionController` through a client that exchanges only JSON messages."""

import asyncio
import contextlib
import typing

import msgspec
import pytest
from msgspec.structs import replace

from segue.controller import AgentOptions, SessionClient, SessionController, events
from segue.controller.operations import Operation, apply_operation
from segue.core import events as turn_events
from segue.core.errors import UsageError
from segue.core.events import Answer, Choice, DiffOutput, MarkdownOutput, Question, TableOutput
from segue.core.messages import TextPart, Usage
from segue.testing import Call, Fault, Reply
from support.polling import async_wait_until

WRITE_REPLY = Reply(calls=[Call("write_file", {"path": "a", "content": "x"})])
SAMPLE_EVENTS = [
    turn_events.TurnStarted("name", "server:model"),
    turn_events.TextDelta("text"),
    turn_events.ReasoningDelta("reasoning"),
    turn_events.ReplyEnded(kept=True),
    turn_events.ToolStarted("call-1", "bash", {"command": "ls"}, "ls"),
    turn_events.ToolOutput("a\n", id="call-1", agent_id="child"),
    turn_events.ToolFinished("call-1", "bash", "a\n", is_error=False, exit_code=0),
    turn_events.Notice("retrying", retry_seconds=1.5, agent_id="child"),
    turn_events.Result("name", "text", "end", Usage(input_tokens=1), 0.5),
    events.QuestionAsked("1", Question("Allow?", (Choice("y", "Yes"),), call_id="call-1")),
    events.SelectionRequested("2", "Resume", ("first", "second")),
    events.TextRequested("3", "API key", is_secret=True),
    events.ProgramRequested("4", ("vi", "file")),
    events.RequestClosed("1"),
    events.JobStarted(),
    events.JobEnded(),
    events.InputFailed("message"),
    events.InputEchoed("line"),
    events.InputRecorded("line"),
    events.InputReturned("line"),
    events.OutputPrinted("text"),
    events.OutputPrinted(MarkdownOutput("text")),
    events.OutputPrinted(DiffOutput("text")),
    events.OutputPrinted(TableOutput("title", ["column"], [["cell"]])),
    events.CommandFinished("help"),
    events.TextCopied("text"),
    events.ModeChanged("plan"),
    events.SessionChanged(),
]


def round_trip_event(event):
    return msgspec.json.decode(msgspec.json.encode(event), type=events.SessionEvent)


class JsonClient(SessionClient):
    """A client whose events and operations all pass through JSON."""

    def __init__(self, options):
        self.controller = SessionController(options, self)
        self.events = []

    def handle_event(self, event):
        self.events.append(round_trip_event(event))

    async def send_operation(self, operation_type, **fields):
        message = msgspec.json.encode({"type": operation_type, **fields})
        await apply_operation(self.controller, msgspec.json.decode(message, type=Operation))

    def list_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    async def wait_for_event(self, event_type):
        return (await async_wait_until(lambda: self.list_events(event_type)))[0]

    async def submit_line_and_wait(self, line, event_type=events.JobEnded):
        """Submit `line` and return the first event of `event_type` that follows."""
        self.events.clear()
        await self.send_operation("submit", line=line)
        return await self.wait_for_event(event_type)


@pytest.fixture
def run_client(fake, workspace):
    """Return a function that runs `scenario` with the client of a serving controller."""

    async def serve_scenario(scenario, flags):
        options = AgentOptions(directory=str(workspace), on="anthropic", interactive=True)
        client = JsonClient(replace(options, flags=flags))
        await client.controller.open_session()
        server_task = asyncio.create_task(client.controller.process_lines())
        try:
            await scenario(client)
        finally:
            server_task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await server_task
            await client.controller.close()

    return lambda scenario, **flags: asyncio.run(serve_scenario(scenario, flags))


@pytest.mark.parametrize("event", SAMPLE_EVENTS, ids=lambda event: type(event).__name__)
def test_event_round_trips_through_json(event):
    assert round_trip_event(event) == event


def test_round_trip_samples_cover_every_event_type():
    # `HandedOff` is covered by the switch test, with a real report.
    covered_types = {*map(type, SAMPLE_EVENTS), turn_events.HandedOff}

    assert covered_types == set(typing.get_args(events.SessionEvent))


def test_switch_target_emits_handoff_that_round_trips(run_client, fake):
    fake.script(Reply("One.", reasoning="Signed."))

    async def switch_target_after_turn(client):
        await client.submit_line_and_wait("hi")
        handoff = await client.controller.preview_handoff("google")
        await client.send_operation("switch_target", target="google")
        assert client.list_events(turn_events.HandedOff) == [turn_events.HandedOff(handoff)]
        assert client.controller.get_status().server == "google"

    run_client(switch_target_after_turn)


@pytest.mark.parametrize(
    ("reply", "expected_file_exists"), [({"key": "y"}, True), ({"key": "n"}, False)]
)
def test_question_is_answered_by_its_id(run_client, fake, workspace, reply, expected_file_exists):
    fake.script(WRITE_REPLY, Reply("Done."))

    async def answer_approval(client):
        request = await client.submit_line_and_wait("write", events.QuestionAsked)
        await client.send_operation("answer", request_id=request.id, reply=reply)
        assert (await client.wait_for_event(turn_events.Result)).stop == "end"
        assert client.list_events(events.RequestClosed) == [events.RequestClosed(request.id)]

    run_client(answer_approval)

    assert (workspace / "a").exists() == expected_file_exists


def test_approval_question_carries_its_call_id(run_client, fake):
    fake.script(WRITE_REPLY)

    async def compare_ids(client):
        request = await client.submit_line_and_wait("write", events.QuestionAsked)
        [call] = client.list_events(turn_events.ToolStarted)
        assert request.question.call_id == call.id

    run_client(compare_ids)


@pytest.mark.parametrize("reply", [Answer("z"), "y", 0])
def test_invalid_reply_leaves_question_open(run_client, fake, reply):
    fake.script(WRITE_REPLY, Reply("Done."))

    async def answer_question_twice(client):
        request = await client.submit_line_and_wait("write", events.QuestionAsked)
        with pytest.raises(UsageError, match="expected an Answer with a key in"):
            client.controller.answer_request(request.id, reply)
        client.controller.answer_request(request.id, Answer("y"))
        await client.wait_for_event(turn_events.Result)

    run_client(answer_question_twice)


def test_interrupted_question_rejects_late_answer(run_client, fake, workspace):
    fake.script(WRITE_REPLY)

    async def answer_interrupted_question(client):
        request = await client.submit_line_and_wait("write", events.QuestionAsked)
        await client.send_operation("interrupt")
        await client.wait_for_event(events.JobEnded)
        with pytest.raises(UsageError, match="unknown or already closed"):
            client.controller.answer_request(request.id, Answer("y"))

    run_client(answer_interrupted_question)

    assert not (workspace / "a").exists()


def test_answer_by_id_cancels_local_prompt(run_client, fake):
    fake.script(WRITE_REPLY, Reply("Done."))

    async def answer_question_during_prompt(client):
        local_reply = asyncio.Future()
        client.get_reply = lambda request: local_reply
        request = await client.submit_line_and_wait("write", events.QuestionAsked)
        client.controller.answer_request(request.id, Answer("y"))
        await client.wait_for_event(turn_events.Result)
        assert local_reply.cancelled()

    run_client(answer_question_during_prompt)


def test_command_text_request_is_answered_by_its_id(run_client):
    async def rename_session(client):
        request = await client.submit_line_and_wait("/rename", events.TextRequested)
        await client.send_operation("answer", request_id=request.id, reply="renamed")
        await client.wait_for_event(events.JobEnded)
        assert client.controller.session_log.info.name == "renamed"

    run_client(rename_session)


def test_steering_is_delivered_before_next_request(run_client, fake):
    fake.script(WRITE_REPLY, Reply("Done."))

    async def send_steering_during_approval(client):
        request = await client.submit_line_and_wait("write", events.QuestionAsked)
        await client.send_operation("steer", text="Be brief.")
        assert client.controller.get_pending_lines() == ["Be brief."]
        client.controller.answer_request(request.id, Answer("y"))
        await client.wait_for_event(events.JobEnded)
        assert [event.text for event in client.list_events(events.InputEchoed)] == [
            "write",
            "Be brief.",
        ]

    run_client(send_steering_during_approval)

    assert "Be brief." in fake.requests[1].texts[-1]


def test_interrupt_returns_pending_lines_to_input(run_client, fake):
    fake.script(WRITE_REPLY)

    async def interrupt_turn_with_pending_lines(client):
        await client.submit_line_and_wait("write", events.QuestionAsked)
        for line in ("Be brief.", "/new"):
            await client.send_operation("submit", line=line)
        await client.send_operation("interrupt")
        assert client.list_events(events.InputReturned) == [events.InputReturned("Be brief.\n/new")]

    run_client(interrupt_turn_with_pending_lines)


def test_line_typed_after_queued_key_command_is_not_sent(run_client, fake):
    fake.script(WRITE_REPLY, Reply("Done."))

    async def submit_key_before_prompt(client):
        request = await client.submit_line_and_wait("write", events.QuestionAsked)
        for line in ("/key mistral", "dummy-key-12345"):
            await client.send_operation("submit", line=line)
        client.controller.answer_request(request.id, turn_events.Answer("y"))
        await client.wait_for_event(events.TextRequested)
        assert client.list_events(events.InputReturned) == [events.InputReturned("dummy-key-12345")]
        assert events.InputRecorded("dummy-key-12345") not in client.events

    run_client(submit_key_before_prompt)

    assert "dummy-key-12345" not in "".join(fake.requests[-1].texts)


def test_approved_plan_runs_in_selected_mode(run_client, fake, workspace):
    fake.script(Reply("The plan."), WRITE_REPLY, Reply("Done."))

    async def approve_plan(client):
        await client.send_operation("set_mode", mode="plan")
        request = await client.submit_line_and_wait("plan it", events.QuestionAsked)
        await client.send_operation("answer", request_id=request.id, reply={"key": "a"})
        await client.wait_for_event(events.JobEnded)
        assert client.list_events(events.ModeChanged) == [events.ModeChanged("yes")]

    run_client(approve_plan)

    assert (workspace / "a").exists()


@pytest.mark.parametrize(
    ("can_edit", "expected_modes"),
    [(True, ["plan", "yes", "default"]), (False, ["plan", "no_edit", "plan"])],
)
def test_cycle_mode_visits_only_available_modes(run_client, can_edit, expected_modes):
    async def cycle_modes(client):
        for _ in expected_modes:
            client.controller.cycle_mode()
        assert [event.mode for event in client.list_events(events.ModeChanged)] == expected_modes

    run_client(cycle_modes, edit=can_edit)


def test_send_is_rejected_while_job_is_running(run_client):
    async def send_prompt_during_command(client):
        await client.submit_line_and_wait("/rename", events.TextRequested)
        with pytest.raises(UsageError, match="is busy"):
            await client.controller.send_prompt([TextPart("hi")])

    run_client(send_prompt_during_command)


def test_line_submitted_during_target_switch_runs_after_it(run_client, fake):
    fake.script(Reply("Done."))

    async def submit_line_during_switch(client):
        await asyncio.gather(
            client.send_operation("switch_target", target="google"),
            client.send_operation("submit", line="hi"),
        )
        await client.wait_for_event(turn_events.Result)

    run_client(submit_line_during_switch)

    assert [request.dialect for request in fake.requests] == ["google"]


def test_failed_turn_emits_input_failed(run_client, fake):
    fake.script(Fault("quota"))

    async def submit_failing_prompt(client):
        client.can_ask = False  # Disables the failover offer.
        assert "HTTP 402" in (await client.submit_line_and_wait("hi", events.InputFailed)).message

    run_client(submit_failing_prompt)


def test_key_argument_appears_in_no_event(run_client):
    async def submit_key(client):
        await client.submit_line_and_wait("/key groq pasted-secret")
        assert "pasted-secret" not in repr(client.events)

    run_client(submit_key)
