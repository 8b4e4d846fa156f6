"""Retries with default settings. Delays advance a virtual clock, so no test waits."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from segue.agent.factory import AgentOptions, open_agent
from segue.backends import model_api, retries
from segue.config.loader import load_settings
from segue.core.errors import ProviderError
from segue.core.events import Notice
from segue.core.messages import TextPart
from segue.evals.suite import score_task, select_tasks
from segue.testing import Call, FakeProvider, Fault, Reply
from support.cli import run_prompts
from support.tools import ScriptedFrontend

OVERLOAD_FAULT = Fault("overloaded")
SUMMARY = '{"context": "Gist.", "decisions": [], "done": [], "open_tasks": [], "files": []}'


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, on_sleep=lambda: None)

    async def advance_clock(seconds):
        clock.seconds += seconds
        clock.on_sleep()

    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(
        model_api, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": advance_clock})
    )
    return clock


def get_retry_notices(frontend):
    return [notice for notice in frontend.get_events(Notice) if notice.retry_seconds is not None]


@pytest.mark.parametrize("fault_kind", ["overloaded", "rate_limit", "cut", "stream_error"])
@pytest.mark.parametrize("on", ["anthropic", "openai", "google", "groq"])
def test_run_recovers_from_a_nine_minute_outage(fake, workspace, clock, on, fault_kind):
    fault = Fault(fault_kind, Reply("Half of an answer"))
    fake.script(*[lambda request: fault if clock.seconds < 540 else Reply("Back.")] * 40)

    assert run_prompts(workspace, "Go", on=on).text == "Back."


def test_outage_times_out_after_ten_minutes(fake, workspace, clock):
    fake.script(*[Fault("rate_limit")] * 99)

    with pytest.raises(ProviderError, match="segue continue"):
        run_prompts(workspace, "Go", user=(frontend := ScriptedFrontend()))

    notices = get_retry_notices(frontend)
    assert clock.seconds == pytest.approx(600, abs=1)
    assert len(notices) <= 32
    assert "giving up in 10m 00s" in notices[0].text


@pytest.mark.parametrize("retry_count", [0, 3, 5])
def test_explicit_retries_limit_the_request_count(fake, workspace, clock, retry_count):
    fake.script(*[OVERLOAD_FAULT] * 9)

    with pytest.raises(ProviderError):
        run_prompts(workspace, "Go", flags={"retries": retry_count})

    assert len(fake.requests) == retry_count + 1


def test_retry_after_is_honoured_up_to_the_outage_timeout(fake, workspace, clock):
    fake.script(
        Fault("rate_limit", retry_after=120), Reply("Back."), Fault("rate_limit", retry_after=601)
    )

    assert run_prompts(workspace, "Go").text == "Back."
    with pytest.raises(ProviderError, match="The limit resets at"):
        run_prompts(workspace, "Go")
    assert clock.seconds == 120


@pytest.mark.parametrize(
    "options",
    [{"flags": {"fallback": ["openai"]}}, {"flags": {"auto_switch": True}, "interactive": True}],
)
def test_failover_occurs_after_three_retries(fake, workspace, clock, options):
    fake.script(*[OVERLOAD_FAULT] * 4, Reply("Elsewhere."))

    run_prompts(workspace, "Go", **options)

    assert fake.requests[-1].dialect == "openai"
    assert clock.seconds <= 3.5


def test_last_fallback_is_retried_through_an_outage(fake, workspace, clock):
    fake.script(Fault("quota"), *[OVERLOAD_FAULT] * 9, Reply("Back."))

    assert run_prompts(workspace, "Go", flags={"fallback": ["google"]}).text == "Back."


def test_overloaded_target_is_retried_when_the_fallback_fails(fake, workspace, clock):
    fake.script(*[OVERLOAD_FAULT] * 4, Fault("quota"), *[OVERLOAD_FAULT] * 9, Reply("Back."))

    assert run_prompts(workspace, "Go", flags={"fallback": ["google"]}).text == "Back."
    assert fake.requests[-1].dialect == "anthropic"


def test_outage_timeout_applies_once_to_the_whole_chain(fake, workspace, clock):
    fake.script(*[OVERLOAD_FAULT] * 99)

    with pytest.raises(ProviderError):
        run_prompts(workspace, "Go", flags={"fallback": ["google", "openai"]})

    assert 600 <= clock.seconds < 610


def test_interactive_session_retries_before_offering_alternatives(fake, workspace, clock):
    fake.script(*[OVERLOAD_FAULT] * 9, Reply("Back."))

    result = run_prompts(workspace, "Go", interactive=True, user=(frontend := ScriptedFrontend()))

    assert result.text == "Back."
    assert frontend.questions == []


def test_subagent_retry_notices_are_forwarded(fake, workspace, clock):
    task_reply = Reply(calls=[Call("task", {"prompt": "Look."})])
    fake.script(task_reply, *[OVERLOAD_FAULT] * 9, Reply("A report."), Reply("Done."))

    run_prompts(workspace, "Go", user=(frontend := ScriptedFrontend()))

    assert fake.requests[-1].results == ["A report."]
    assert len(get_retry_notices(frontend)) == 9


def test_malformed_call_is_not_retried_as_an_outage(fake, workspace, clock):
    fake.script(*[Reply(calls=[Call("list_dir", "{malformed")])] * 9)

    with pytest.raises(ProviderError):
        run_prompts(workspace, "Go", on="google")

    assert len(fake.requests) == 4


def test_outage_retries_do_not_count_toward_the_retry_limit(fake, workspace, clock):
    fake.script(
        *[OVERLOAD_FAULT] * 5, Reply(calls=[Call("list_dir", "{malformed")]), Reply("Back.")
    )

    assert run_prompts(workspace, "Go", on="google").text == "Back."


def test_unreachable_url_is_not_retried(workspace, monkeypatch, clock):
    with socket.socket() as bound_socket:  # The socket never listens, so connections fail.
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "SEGUE_VLLM_BASE_URL", f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        )
        with pytest.raises(ProviderError, match="Check the server's URL"):
            run_prompts(workspace, "Go", on="vllm:m")

    assert clock.seconds == 0


def test_refused_connection_is_an_outage_if_the_server_responded_before(
    workspace, monkeypatch, clock
):
    with FakeProvider([Reply("Here.")]) as provider:
        monkeypatch.setenv("SEGUE_VLLM_BASE_URL", provider.url("vllm"))
        run_prompts(workspace, "Go", on="vllm:m")

    with pytest.raises(ProviderError, match="connection"):
        run_prompts(workspace, "Go", on="vllm:m")

    assert clock.seconds == pytest.approx(600)


def test_interrupt_cancels_the_retry_delay(fake, workspace):
    class RetryInterruptingFrontend(ScriptedFrontend):
        def show_event(self, event):
            if isinstance(event, Notice) and event.retry_seconds:
                asyncio.get_running_loop().call_soon(self.agent.interrupt_turn)

    async def run_turn(frontend):
        async with open_agent(AgentOptions(directory=str(workspace)), frontend) as frontend.agent:
            return await frontend.agent.send([TextPart("Go")])

    fake.script(Fault("rate_limit", retry_after=500))

    assert asyncio.run(run_turn(RetryInterruptingFrontend())).stop == "cancelled"


@pytest.mark.parametrize("on", ["anthropic", "openai", "google", "mistral", "vllm:m"])
@pytest.mark.parametrize(
    ("reply", "expected_cause"),
    [(Reply(), "was empty"), (Reply(reasoning="Hm."), "only reasoning")],
)
def test_retry_of_an_empty_reply_appends_the_cause(fake, workspace, on, reply, expected_cause):
    fake.script(Reply(calls=[Call("list_dir")]), reply, Reply("There."))

    run_prompts(workspace, "Go", on=on)

    _, first_request, retry_request = fake.requests
    assert retry_request.texts[: len(first_request.texts)] == first_request.texts
    assert retry_request.results == first_request.results
    assert expected_cause in retry_request.texts[-1]


def test_retry_of_a_discarded_reply_mentions_undeclared_tools(fake, workspace):
    fake.script(Reply(usage=(900, 30)), Reply("There."))

    run_prompts(workspace, "Go", on="vllm:m")

    assert "not declared" in fake.requests[1].texts[-1]


def test_eval_task_has_limited_retries_during_an_outage(fake, workspace, clock):
    fake.script(*[OVERLOAD_FAULT] * 9)
    task = select_tasks([], [])[0]

    outcome = asyncio.run(score_task(task, "anthropic", load_settings(str(workspace)).settings))

    assert len(fake.requests) == 4
    assert "Overloaded" in outcome.reason


def compact_session(workspace, frontend, **flags):
    async def run_compaction():
        options = AgentOptions(directory=str(workspace), flags=flags | {"keep_recent_messages": 0})
        async with open_agent(options, frontend) as agent:
            for _ in range(2):
                await agent.send([TextPart("Go")])
            return await agent.compact_session()

    return asyncio.run(run_compaction())


def test_retry_notices_of_the_last_summary_target_are_forwarded(fake, workspace, clock):
    fake.script(Reply("One."), Reply("Two."), *[OVERLOAD_FAULT] * 9, Reply(SUMMARY))

    assert compact_session(workspace, frontend := ScriptedFrontend())
    assert len(get_retry_notices(frontend)) == 9


def test_summary_target_with_a_fallback_has_limited_retries(fake, workspace, clock):
    fake.script(Reply("One."), Reply("Two."), *[OVERLOAD_FAULT] * 4, Reply(SUMMARY))

    assert compact_session(workspace, ScriptedFrontend(), fallback=["google"])
    assert [request.dialect for request in fake.requests[-2:]] == ["google", "anthropic"]
