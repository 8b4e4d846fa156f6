"""Handoffs between dialects, validated by the strict fake provider and the official SDK types."""

import asyncio
import itertools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue.agent.factory import AgentOptions, open_agent
from segue.agent.project import open_project
from segue.core.entries import MessageEntry
from segue.core.errors import SegueError
from segue.core.events import HandedOff
from segue.core.messages import TextPart, create_image_part
from segue.providers.targets import resolve_target
from segue.testing import Call, FakeProvider, Reply
from support.cli import create_image, run_prompts
from support.sdk_types import validate_request
from support.tools import ScriptedFrontend

TARGETS = [
    "anthropic", "openai", "google", "openrouter", "mistral", "deepseek", "groq",
    "azure:gpt-5.5", "ollama:qwen3", "llamacpp:qwen3", "lmstudio:qwen3", "vllm:qwen3",
]  # fmt: skip
OLDER_TARGETS = ["anthropic:claude-haiku-4-5", "google:gemini-2.5-flash", "openai:gpt-4.1"]
NO_REASONING_REPLAY = ("lmstudio",)
FLAGS = {"reasoning": "high", "tools": ["read_file"]}
READ_CALLS = [Call("read_file", {"path": "a.txt"}), Call("read_file", {"path": "b.png"})]


@pytest.fixture
def sample_workspace(workspace):
    (workspace / "a.txt").write_text("alpha\n")
    (workspace / "b.png").write_bytes(create_image())
    return workspace


ADJACENT_PAIRS = [*itertools.pairwise([*TARGETS, TARGETS[0]])]
PAIRS = [
    pytest.param(*pair, marks=() if pair in ADJACENT_PAIRS else pytest.mark.slow)
    for pair in itertools.permutations(TARGETS, 2)
]


@pytest.mark.parametrize(("first_target", "second_target"), PAIRS)
def test_round_trip_between_dialects_preserves_the_history(
    fake, sample_workspace, first_target, second_target
):
    for label in ("out", "there", "back"):
        fake.script(Reply(reasoning=f"think {label}", calls=READ_CALLS), Reply(f"answer {label}"))
    frontend = ScriptedFrontend()

    run_prompts(
        sample_workspace,
        [TextPart("ask out"), create_image_part("image/png", create_image())],
        on=first_target,
        flags=FLAGS,
    )
    run_prompts(
        sample_workspace, "ask there", on=second_target, latest=True, flags=FLAGS, user=frontend
    )
    run_prompts(sample_workspace, "ask back", on=first_target, latest=True, flags=FLAGS)

    second_request, last_request = fake.requests[2], fake.requests[-1]
    request_text = " ".join(last_request.texts)
    assert all(f"ask {label}" in request_text for label in ("out", "there", "back"))
    assert all(f"answer {label}" in request_text for label in ("out", "there"))
    assert [call.arguments for call in last_request.calls] == [
        call.arguments for call in READ_CALLS
    ] * 3
    assert sum("alpha" in result for result in last_request.results) == 3
    assert last_request.images == (0 if first_target in ("deepseek", "groq") else 4)
    assert "think" not in str(second_request.body.get("messages", second_request.texts))
    expected_reasoning = (
        [] if first_target.startswith(NO_REASONING_REPLAY) else ["think out", "think back"]
    )
    assert list(filter(None, last_request.reasoning)) == expected_reasoning
    assert (
        "3 messages and 2 tool calls carried" in frontend.get_events(HandedOff)[0].handoff.summary
    )
    validate_request(second_request)
    validate_request(last_request)


@pytest.mark.parametrize("on", TARGETS)
def test_reasoning_is_replayed_with_a_renamed_call(fake, sample_workspace, on):
    fake.script(Reply(reasoning="Try it.", calls=[Call("no.such tool", {})]), Reply("Done."))

    assert run_prompts(sample_workspace, "Go.", on=on, flags=FLAGS).text == "Done."
    assert len(fake.requests) == 2


CALLS = st.builds(
    Call,
    st.sampled_from(["read_file", "no.such tool"]),
    st.sampled_from([{"path": "a.txt"}, {"path": "b.png"}, {"path": "gone"}, {}]),
    st.sampled_from([None, None, "same", "x" * 50 + "|é"]),
)
TEXTS = st.sampled_from(["", " \n", "Text."])
STEPS = st.lists(
    st.builds(Reply, TEXTS, TEXTS, st.lists(CALLS, min_size=1, max_size=3)), max_size=2
)
FINAL_REPLIES = st.builds(
    Reply, st.just("End."), TEXTS, stop=st.sampled_from([None, None, "length", "refusal"])
)
TURNS = st.tuples(st.sampled_from(TARGETS + OLDER_TARGETS), STEPS, FINAL_REPLIES, st.floats(0, 1.5))


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(TURNS, min_size=2, max_size=5))
def test_random_truncated_history_is_accepted_by_any_target(sample_workspace, turns):
    """Each turn runs on a copy of the log, truncated at a random entry to simulate a crash."""
    log = []
    with FakeProvider([]) as fake, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(os, "environ", os.environ | fake.environment())
        for on, steps, final_reply, retained_fraction in turns:
            fake.script(*steps, final_reply)
            entries = asyncio.run(run_on_copy(sample_workspace, log, on))
            log = entries[: max(1, int(len(entries) * retained_fraction))]
        assert fake.rejections == []
        assert len(fake.requests) == sum(len(steps) + 1 for _, steps, _, _ in turns)


async def run_on_copy(directory, log, on):
    options = AgentOptions(directory=str(directory), on=on, flags=FLAGS | {"auto_save": False})
    async with open_agent(options, ScriptedFrontend()) as agent:
        agent.session.append(*log)
        await agent.send([TextPart("Go.")])
        return list(agent.session.entries)


@pytest.mark.parametrize("on", TARGETS)
def test_each_request_is_a_prefix_of_the_next_across_a_resume(fake, sample_workspace, on):
    fake.script(
        Reply(reasoning="r", calls=READ_CALLS[:1]),
        Reply("One."),
        Reply(calls=READ_CALLS[:1]),
        Reply("Two."),
    )

    run_prompts(sample_workspace, "First", on=on)
    run_prompts(sample_workspace, "Second", latest=True, user=ScriptedFrontend("can answer"))

    def get_prompt_items(request):
        body = remove_cache_markers(request.body)
        history = body.get("messages") or body.get("input") or body["contents"]
        return [request.system, body["tools"], *history]

    for earlier_items, later_items in itertools.pairwise(map(get_prompt_items, fake.requests)):
        assert later_items[: len(earlier_items)] == earlier_items


def remove_cache_markers(value):
    if isinstance(value, dict):
        return {
            key: remove_cache_markers(item) for key, item in value.items() if key != "cache_control"
        }
    if isinstance(value, list):
        is_plain = len(value) == 1 and isinstance(value[0], dict) and value[0].get("type") == "text"
        return value[0]["text"] if is_plain else [remove_cache_markers(item) for item in value]
    return value


@pytest.mark.parametrize("protocol", ["anthropic", "responses", "chat", "gemini"])
def test_turn_completes_with_streaming_disabled(fake, sample_workspace, configure, protocol):
    preset = {"anthropic": "anthropic", "responses": "openai", "chat": "groq", "gemini": "google"}[
        protocol
    ]
    configure(f"[servers.{preset}]\nstream = false")
    fake.script(Reply(reasoning="r", calls=READ_CALLS[:1]), Reply("Whole."))

    assert run_prompts(sample_workspace, "Go", on=preset).text == "Whole."
    assert [request.stream for request in fake.requests] == [False, False]


def test_changed_tool_set_omits_signed_reasoning(fake, sample_workspace):
    fake.script(Reply("One.", "bound"), Reply("Two."))

    run_prompts(sample_workspace, "First", on="anthropic")
    run_prompts(sample_workspace, "Second", latest=True, flags={"tools": ["read_file"]})

    assert fake.requests[1].tools == ["read_file"]
    assert fake.requests[1].reasoning == []


@pytest.mark.parametrize("on", ["openai", "anthropic", "google"])
def test_rejected_reasoning_is_omitted_from_later_requests(fake, sample_workspace, on):
    fake.script(
        Reply(reasoning="old", calls=READ_CALLS[:1]), Reply("One."), Reply("Two."), Reply("Three.")
    )
    run_prompts(sample_workspace, "First", on=on)
    fake.change_account()

    run_prompts(sample_workspace, "Second", latest=True)
    run_prompts(sample_workspace, "Third", latest=True)

    assert [bool(request.rejection) for request in fake.requests[2:]] == [True, False, False]
    assert fake.requests[-1].reasoning == []
    fake.rejections.clear()


def test_handoff_exceeding_accept_loss_is_rejected_without_storing_entries(fake, sample_workspace):
    fake.script(Reply("One.", "signed"))
    run_prompts(sample_workspace, "First", on="anthropic")

    with pytest.raises(SegueError, match="would be degraded, worse than compensated"):
        run_prompts(
            sample_workspace,
            "Second",
            on="google",
            latest=True,
            flags={"accept_loss": "compensated"},
        )

    with open_project(str(sample_workspace)) as project:
        last_entry = project.store.read_live_entries(project.find_session(None))[-1]
    assert type(last_entry) is MessageEntry
    assert last_entry.text == "One."


def test_interactive_switch_persists_without_a_request(fake, sample_workspace):
    fake.script(Reply("One."), Reply("Two."))

    async def run_session():
        async with open_agent(
            AgentOptions(directory=str(sample_workspace), interactive=True), ScriptedFrontend()
        ) as agent:
            await agent.send([TextPart("First")])
            await agent.switch_target(resolve_target(agent.settings, "google"))

    asyncio.run(run_session())
    run_prompts(sample_workspace, "Second", latest=True)

    assert fake.requests[1].dialect == "google"
