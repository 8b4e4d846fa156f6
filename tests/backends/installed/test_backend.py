"""Synchronization of an installed agent's conversation with the session log."""

import asyncio
import base64
import shutil
import signal
import subprocess

import pytest

from segue.agent.factory import AgentOptions, open_agent
from segue.backends.installed.backend import get_resumable_bindings
from segue.core.errors import ProviderError, UsageError
from segue.core.events import Notice, ToolFinished
from segue.core.messages import ImagePart, TextPart
from segue.providers.projection import OUTCOME_UNKNOWN
from segue.providers.targets import resolve_target
from segue.testing import Reply
from support.agent_models import USAGE_LIMIT, StalledReply
from support.agents import (
    FAKE_AGENTS,
    REAL_AGENTS,
    create_backend_params,
    list_processes_in_directory,
    run_with_agent,
)
from support.cli import SEGUE_EXECUTABLE, create_image, run_prompts
from support.polling import async_wait_until, wait_until
from support.tools import ScriptedFrontend

pytestmark = pytest.mark.slow

parametrize_all_agents = pytest.mark.parametrize(
    "harness", create_backend_params(*FAKE_AGENTS, *REAL_AGENTS), indirect=True
)
parametrize_usage_window_agents = pytest.mark.parametrize(
    "harness", create_backend_params(*FAKE_AGENTS[:2], *REAL_AGENTS[:2]), indirect=True
)


def get_native_id(agent):
    (binding,) = get_resumable_bindings(agent.session.entries, agent.session.info.key).values()
    return binding.native_id


def join_notices(frontend):
    return " ".join(notice.text for notice in frontend.get_events(Notice))


@pytest.mark.parametrize(
    ("first_agent", "second_agent"),
    [
        FAKE_AGENTS[:2],
        FAKE_AGENTS[:0:-1],
        pytest.param("claude-code", "codex", marks=pytest.mark.installed_agents),
        pytest.param("gemini-cli", "claude-code", marks=pytest.mark.installed_agents),
        pytest.param("codex", "opencode", marks=pytest.mark.installed_agents),
    ],
)
def test_history_is_preserved_across_two_agents_and_an_api(
    first_agent, second_agent, create_harness, fake, segue, workspace
):
    first_harness, second_harness = create_harness(first_agent), create_harness(second_agent)
    first_harness.script(first_harness.create_write_call("new.txt", "PAYLOAD\n"), USAGE_LIMIT)
    second_harness.script("SECOND-ANSWER")
    fake.script(Reply("API-ANSWER"))

    result = segue(
        "ask", "QUESTION", "--on", first_agent, "--fallback", second_agent, "--yes", "--id", "s"
    )
    assert result.stdout == "SECOND-ANSWER\n"
    assert f"Switching to {second_agent}" in result.stderr
    assert "the gate does not see" in result.stderr
    assert (workspace / "new.txt").read_text() == "PAYLOAD\n"
    assert second_harness.count_in_last_request("QUESTION", "On it.", "PAYLOAD") == [1, 1, 1]

    segue("continue", "s", "FOLLOW-UP", "--on", "anthropic")
    (request,) = fake.requests
    texts = [text for text in request.texts if not text.startswith("<segue")]
    assert texts == ["QUESTION", "On it.", "SECOND-ANSWER", "FOLLOW-UP"]
    assert len(request.calls) == 1
    assert len(request.results) == 1

    expected_texts = ("QUESTION", "On it.", "SECOND-ANSWER", "FOLLOW-UP", "API-ANSWER")
    for harness in (second_harness, first_harness):
        harness.script("Hello again.")
        output = segue("continue", "s", "Back to you.", "--on", harness.name).stderr
        assert "could not resume" not in output
        assert harness.count_in_last_request(*expected_texts) == [1] * 5


@parametrize_all_agents
def test_agent_process_is_reused_until_a_rewind(harness):
    harness.script("One.", "Two.", "Three.")

    async def run_scenario(agent):
        await agent.send([TextPart("ALPHA")])
        rewind_seq, first_native_id = agent.session.info.last_seq, get_native_id(agent)
        processes = set(list_processes_in_directory(harness.workspace))
        await agent.send([TextPart("BRAVO")])
        assert get_native_id(agent) == first_native_id
        assert processes & set(list_processes_in_directory(harness.workspace))
        assert get_resumable_bindings(agent.session.entries, "the key of a fork") == {}
        agent.rewind_session(rewind_seq)
        await agent.send([TextPart("CHARLIE")])
        assert get_native_id(agent) != first_native_id

    run_with_agent(harness, run_scenario)
    assert harness.count_in_last_request("ALPHA", "BRAVO", "CHARLIE") == [1, 0, 1]


@parametrize_all_agents
def test_deleted_conversation_is_recreated_with_the_full_history(harness):
    harness.script("FIRST-ANSWER", "Two.")
    run_prompts(harness.workspace, "ALPHA", on=harness.name)
    for state_path in (".fake-agent", ".claude", ".codex/sessions", ".gemini/tmp", ".local"):
        shutil.rmtree(harness.home / state_path, ignore_errors=True)
    run_prompts(harness.workspace, "BRAVO", latest=True, user=(frontend := ScriptedFrontend()))
    assert "a new one is started with the full history" in join_notices(frontend)
    assert harness.count_in_last_request("ALPHA", "FIRST-ANSWER", "BRAVO") == [1, 1, 1]


@parametrize_all_agents
def test_session_resumes_after_sigkill_without_orphans_or_duplicates(harness):
    harness.script(
        "One.",
        harness.create_unconfined_call("setsid sleep 300 >/dev/null 2>&1 & touch started"),
        StalledReply("Slow" * 9),
    )
    run_prompts(harness.workspace, "ALPHA", on=harness.name, name="s")
    command = [SEGUE_EXECUTABLE, "continue", "s", "BRAVO", "--yes", "--no-sandbox"]
    with subprocess.Popen(command, cwd=harness.workspace, stdin=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: not harness.steps or process.poll() is not None)
        finally:
            process.send_signal(signal.SIGKILL)
    assert (harness.workspace / "started").exists()
    wait_until(lambda: list_processes_in_directory(harness.workspace) == [])
    harness.script("Three.")
    assert run_prompts(harness.workspace, "CHARLIE", latest=True).text == "Three."
    assert harness.count_in_last_request("ALPHA", "BRAVO", "On it.", "CHARLIE") == [1, 1, 1, 1]


@parametrize_usage_window_agents
def test_usage_window_is_reported_with_a_warning_near_its_limit(harness):
    harness.used_fraction = 0.9
    harness.script("One.")

    async def get_usage_windows(agent):
        await agent.send([TextPart("Hello")])
        return agent.get_status().usage_windows

    (window,) = run_with_agent(harness, get_usage_windows, frontend := ScriptedFrontend())

    assert window.name == "5-hour"
    assert window.used_percent == 90
    assert window.resets_at == harness.resets_at
    assert "90% of its 5-hour usage limit" in join_notices(frontend)


@parametrize_usage_window_agents
def test_exhausted_usage_window_raises_a_quota_error_with_its_reset_time(harness):
    harness.script("One.", USAGE_LIMIT)

    async def run_scenario(agent):
        await agent.send([TextPart("Hello")])
        with pytest.raises(ProviderError) as error_info:
            await agent.send([TextPart("Again")])
        return error_info.value, agent.get_rate_limit_reset(agent.target)

    error, reset_time = run_with_agent(harness, run_scenario)

    assert error.kind == "quota"
    assert "the usage limit is reached. The limit resets at" in str(error)
    assert reset_time == pytest.approx(harness.resets_at, abs=60)


@pytest.mark.parametrize(
    "harness", create_backend_params(*FAKE_AGENTS[:2], *REAL_AGENTS[:3]), indirect=True
)
def test_images_are_sent_from_the_history_and_the_prompt(harness, fake):
    image = ImagePart("image/png", base64.b64encode(create_image()).decode())
    fake.script(Reply("Teal."))
    harness.script("Teal again.")
    run_prompts(harness.workspace, [TextPart("This?"), image], on="anthropic")
    run_prompts(harness.workspace, [TextPart("And this?"), image], on=harness.name, latest=True)
    assert harness.count_in_last_request("iVBORw0KGgo") == [2]


@parametrize_all_agents
def test_listed_model_can_be_selected(harness):
    async def run_scenario(agent):
        assert await agent.target_manager.backend.is_signed_in()
        model = (await agent.target_manager.backend.list_models())[-1].id
        await agent.switch_target(resolve_target(agent.settings, harness.name, model))
        await agent.send([TextPart("Hello")])
        return model

    harness.script("Hi.")
    model = run_with_agent(harness, run_scenario)
    if harness.name in ("claude-code", "codex"):
        assert harness.requests[-1]["model"] == model.removesuffix("[1m]")


@pytest.mark.parametrize(
    "harness", create_backend_params(FAKE_AGENTS[0], *REAL_AGENTS[:2]), indirect=True
)
def test_usage_warning_is_emitted_before_the_limit_is_reached_mid_turn(harness):
    harness.used_fraction, frontend = 0.9, ScriptedFrontend()
    harness.script(harness.create_write_call("new.txt", "hi\n"), USAGE_LIMIT)
    with pytest.raises(ProviderError):
        run_prompts(harness.workspace, "Go.", on=harness.name, user=frontend)
    assert "90% of its 5-hour usage limit" in join_notices(frontend)


@pytest.mark.parametrize("harness", create_backend_params(*REAL_AGENTS[:2]), indirect=True)
def test_unsaved_conversation_is_not_written_to_disk(harness):
    harness.script("One.", "Two.")

    async def run_scenario(agent):
        await agent.send([TextPart("UNSAVED-WORD")])
        agent.mode = "yes"  # a mode change starts a new process
        await agent.send([TextPart("BRAVO")])

    run_with_agent(harness, run_scenario, frontend := ScriptedFrontend(), auto_save=False)
    assert harness.count_in_last_request("UNSAVED-WORD", "BRAVO") == [1, 1]
    assert join_notices(frontend) == ""
    files = (path for path in harness.home.rglob("*") if path.is_file())
    assert [path for path in files if b"UNSAVED-WORD" in path.read_bytes()] == []


def test_no_save_warns_if_the_agent_has_no_ephemeral_sessions(create_harness):
    (harness := create_harness("fake-acp")).script("Hi.")
    frontend = ScriptedFrontend()
    run_prompts(
        harness.workspace, "Hello", on=harness.name, user=frontend, flags={"auto_save": False}
    )
    assert "may keep its own copy" in join_notices(frontend)


@pytest.mark.parametrize("harness", create_backend_params(REAL_AGENTS[0]), indirect=True)
def test_interrupted_command_is_reported_with_an_unknown_outcome(harness):
    harness.script(harness.create_unconfined_call("touch started; sleep 60"))

    async def run_scenario(agent):
        turn = asyncio.create_task(agent.send([TextPart("Go.")]))
        await async_wait_until(lambda: (harness.workspace / "started").exists() or turn.done())
        agent.interrupt_turn()
        await turn
        harness.script("I see.")
        await agent.send([TextPart("What happened?")])

    run_with_agent(harness, run_scenario, frontend := ScriptedFrontend(), yes=True, sandbox=False)
    assert [event.text for event in frontend.get_events(ToolFinished)] == [OUTCOME_UNKNOWN]
    assert harness.count_in_last_request("outcome is unknown") == [1]


def test_history_is_sent_as_text_if_injection_is_rejected(create_harness, fake):
    harness = create_harness("fake-codex")
    harness.append_config('env.UNKNOWN_METHOD = "thread/inject_items"')
    fake.script(Reply("FIRST-ANSWER"))
    harness.script("Two.")
    run_prompts(harness.workspace, "ALPHA", on="anthropic")
    run_prompts(
        harness.workspace,
        "BRAVO",
        on=harness.name,
        latest=True,
        user=(frontend := ScriptedFrontend()),
    )
    assert "receives the history as text" in join_notices(frontend)
    assert harness.count_in_last_request("ALPHA", "FIRST-ANSWER", "BRAVO", "without you") == [1] * 4


def test_max_cost_is_rejected_for_an_installed_agent(create_harness, workspace):
    with pytest.raises(UsageError, match="cannot be enforced"):
        run_prompts(workspace, "Hello", on=create_harness("fake-codex").name, flags={"max_cost": 1})


@pytest.mark.parametrize("protocol", ["claude-code", "codex", "acp"])
@pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        ("echo out of order >&2; exit 7", r"exited \(7\): out of order"),
        (
            """read _; echo '{"id": 1, "type": "control_response", "response": 1}'; """
            """read _; read _; echo '{"id": 2}'; read _""",
            "sent a malformed message",
        ),
    ],
)
def test_crashed_or_malformed_agent_raises_a_provider_error(
    protocol, script, expected_message, configure, workspace
):
    configure(f"[servers.x]\nprotocol = '{protocol}'\ncommand = ['sh', '-c', '''{script} ''']")
    with pytest.raises(ProviderError, match=expected_message):
        run_prompts(workspace, "Hello", on="x")


def test_handoff_preview_works_without_the_agent_installed(fake, workspace, monkeypatch):
    fake.script(Reply("Hi.", "Mulling"))
    run_prompts(workspace, "Hello", on="anthropic")
    monkeypatch.setenv("PATH", "/nonexistent")

    async def run_scenario():
        async with open_agent(
            AgentOptions(directory=str(workspace), latest=True), ScriptedFrontend()
        ) as agent:
            return await agent.preview_handoff(resolve_target(agent.settings, "antigravity"))

    report = asyncio.run(run_scenario())
    details = {item.subject: item.detail for item in report.items}
    assert details["message"] == "converted to text"
    assert details["reasoning block"] == "stays with anthropic"
    assert "without asking" in details["permission gate"]
    assert report.grade == "degraded"
    assert "structured output" in report.lost
