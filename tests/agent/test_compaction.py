import asyncio
import gc
import json
import sys

import pytest

from segue.agent.factory import AgentOptions, open_agent
from segue.core.entries import CompactionEntry, ContextEntry, SetupEntry
from segue.core.errors import ProviderError, SegueError
from segue.core.events import Answer, Notice, NullFrontend
from segue.core.messages import TextPart, create_image_part
from segue.store import metrics
from segue.testing import Call, FakeProvider, Fault, Reply
from segue.testing.anthropic import requests as anthropic_requests
from support import session_store
from support.cli import create_image, run_prompts
from support.tools import ScriptedFrontend

WINDOW_TOKENS = 16_000
SUMMARY = {
    "context": "The gist.",
    "decisions": [],
    "done": ["Pushed main"],
    "open_tasks": [],
    "files": [],
}
LONG_ANSWER = "Some words of an answer. " * 400  # 2,500 tokens
SMALL_WINDOW_CONFIG = (
    f"[deployments.small]\nserver = 'anthropic'\ncontext_window = {WINDOW_TOKENS}\n"
)


def is_summary_request(request):
    return "You summarise" in "".join([request.system, *request.texts])


@pytest.fixture
def start_provider(monkeypatch):
    """Return a function that starts a provider with separate handlers for summaries and prompts."""
    providers = []

    def start_fake_provider(
        reply_to_prompt, write_summary=lambda request: Reply(json.dumps(SUMMARY)), **options
    ):
        fake = FakeProvider(
            lambda r: (write_summary if is_summary_request(r) else reply_to_prompt)(r), **options
        )
        providers.append(fake.__enter__())
        for name, value in fake.environment().items():
            monkeypatch.setenv(name, value)
        return fake

    yield start_fake_provider
    for fake in providers:
        fake.__exit__(None, None, None)


def list_summary_requests(fake):
    return [request for request in fake.requests if is_summary_request(request)]


@pytest.mark.parametrize("round_count", [400, pytest.param(2000, marks=pytest.mark.slow)])
def test_first_fact_is_retrieved_after_many_compactions(
    start_provider, workspace, configure, round_count
):
    configure(SMALL_WINDOW_CONFIG)
    (workspace / "notes").write_text("A line of notes.\n" * 50)
    round_number, compaction_count, block_counts = 0, 0, {}

    def write_summary(request):
        nonlocal compaction_count
        compaction_count += 1
        return Reply(json.dumps(SUMMARY))

    def reply_to_prompt(request):
        nonlocal round_number
        request_text = " ".join(request.texts)
        if "Which port" in request_text:
            return Reply("It is 48213." if "48213" in request_text else "I forget.")
        if "Read on" not in request_text or round_number == round_count:
            return Reply("Done.")
        if (round_number := round_number + 1) in (round_count // 4, round_count):
            gc.collect()
            block_counts[round_number] = sys.getallocatedblocks()
        return Reply(
            reasoning="On.",
            calls=[Call("read_file", {"path": "notes", "max_lines": 50 + round_number})],
        )

    fake = start_provider(reply_to_prompt, write_summary, window=WINDOW_TOKENS, keep_requests=False)

    async def run_session():
        options = AgentOptions(
            directory=str(workspace), on="small", flags={"max_tool_calls": round_count}
        )
        async with open_agent(options, NullFrontend()) as agent:
            for prompt in (
                "The zephyr service listens on port 48213.",
                "Read on.",
                "Which port does zephyr use?",
            ):
                result = await agent.send([TextPart(prompt)])
            return result

    assert asyncio.run(run_session()).text == "It is 48213."
    assert round_number == round_count
    assert fake.rejections == []
    assert round_count / 200 < compaction_count < round_count / 10
    assert (
        block_counts[round_count] - block_counts[round_count // 4] < 15_000
    )  # each retained round would add 100


@pytest.mark.slow
def test_compaction_retains_instructions_prompt_and_todo_list_verbatim(
    start_provider, workspace, configure
):
    configure(SMALL_WINDOW_CONFIG)
    todo_call = Call("todo", {"tasks": [{"text": "Rename the parser", "status": "pending"}]})
    script = iter(
        [
            Reply("Pushed."),
            Reply(calls=[todo_call]),
            *[
                Reply(LONG_ANSWER, "r", [Call("find_files", {"pattern": f"{n}*"})])
                for n in range(9)
            ],
            Reply("End."),
        ]
    )
    fake = start_provider(lambda request: next(script), window=WINDOW_TOKENS)

    async def run_session():
        async with open_agent(
            AgentOptions(directory=str(workspace), on="small"), NullFrontend()
        ) as agent:
            agent.add_context("instructions", "Never use tabs.", is_persistent=True)
            await agent.send([TextPart("Push main now.")])
            await agent.send([TextPart("Tidy up the parser, carefully.")])

    asyncio.run(run_session())

    last_request = fake.requests[-1]
    request_text = "\n".join(last_request.texts)
    assert len(list_summary_requests(fake)) >= 2
    for expected_text in ("Never use tabs.", "Tidy up the parser, carefully.", "Rename the parser"):
        assert request_text.count(expected_text) == 1
    assert "Push main now." not in request_text
    assert "Done already:\n- Pushed main" in request_text
    assert "grants no permission" in request_text
    assert len(last_request.calls) == len(last_request.results)
    assert fake.rejections == []


@pytest.mark.slow
def test_overflow_error_sets_the_context_window(start_provider, workspace):
    fake = start_provider(lambda request: Reply(LONG_ANSWER), window=WINDOW_TOKENS)

    run_prompts(workspace, *["More."] * 12, on="openai:novel")

    assert len(fake.rejections) <= 3
    assert list_summary_requests(fake)


@pytest.mark.slow
def test_history_exceeding_the_new_window_is_summarised_in_parts(
    start_provider, workspace, configure
):
    configure(SMALL_WINDOW_CONFIG)
    fake = start_provider(lambda request: Reply(LONG_ANSWER))
    run_prompts(workspace, *[f"Prompt {n}." for n in range(12)], on="google")

    run_prompts(workspace, "Go on.", latest=True, on="small")

    summary_requests = list_summary_requests(fake)
    assert len(summary_requests) > 2
    assert all(request.tokens < WINDOW_TOKENS for request in fake.requests[12:])
    assert all(f"Prompt {n}." in str([part.texts for part in summary_requests]) for n in range(9))
    assert "The gist." in summary_requests[1].texts[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("on", "config", "expected_dialect"),
    [
        ("anthropic", "", "anthropic"),
        ("anthropic", "[fallback]\nchain = ['anthropic', 'google']", "google"),
        ("anthropic", "[fallback]\nchain = ['google']\n[compaction]\ntarget = 'groq'", "groq"),
        ("vllm:m", "[fallback]\nchain = ['google']", "vllm"),
        ("vllm:m", "[compaction]\ntarget = 'groq'", "groq"),
    ],
)
def test_summary_target_follows_the_configuration(
    start_provider, workspace, configure, segue, on, config, expected_dialect
):
    configure(config)
    fake = start_provider(lambda request: Reply("Yes."))
    run_prompts(workspace, "One", "Two", "Three", on=on)

    assert "Compacted" in segue("compact").stderr

    assert [request.dialect for request in list_summary_requests(fake)] == [expected_dialect]


def run_and_compact(workspace, frontend, **flags):
    async def run_session():
        async with open_agent(
            AgentOptions(directory=str(workspace), flags=flags), frontend
        ) as agent:
            for prompt in ("One", "Two", "Three"):
                await agent.send([TextPart(prompt)])
            await agent.compact_session()
            return agent.session

    return asyncio.run(run_session())


def test_compaction_retains_the_recent_messages(start_provider, workspace):
    start_provider(lambda request: Reply("Yes.", usage=(0, 0)))

    session = run_and_compact(workspace, NullFrontend())

    assert [e.text for e in session.entries if hasattr(e, "role")] == [
        "Two",
        "Yes.",
        "Three",
        "Yes.",
    ]


def test_summary_cost_is_charged_to_the_session(start_provider, workspace):
    start_provider(lambda request: Reply("Yes.", usage=(0, 0)))

    assert run_and_compact(workspace, NullFrontend()).info.cost_usd > 0


def test_summary_that_fails_schema_validation_is_stored_as_text(start_provider, workspace):
    fake, frontend = (
        start_provider(lambda request: Reply("Yes."), lambda request: Reply("In prose.")),
        ScriptedFrontend(),
    )

    entries = run_and_compact(workspace, frontend).entries

    assert [bool(request.tools) for request in list_summary_requests(fake)] == [True] * 2 + [
        False
    ] * 3
    assert "In prose." in next(e for e in entries if isinstance(e, CompactionEntry)).summary
    assert "plain text" in frontend.get_events(Notice)[0].text


def test_plain_text_refusal_fails_the_compaction(start_provider, workspace):
    start_provider(lambda request: Reply("Yes."), lambda request: Reply("I'm sorry, I can't help."))

    with pytest.raises(ProviderError, match="declined to write a summary"):
        run_and_compact(workspace, ScriptedFrontend())


def test_active_target_summarises_when_the_preferred_target_fails(start_provider, workspace):
    def write_summary(request):
        return Fault("quota") if request.dialect == "google" else Reply(json.dumps(SUMMARY))

    fake = start_provider(lambda request: Reply("Yes."), write_summary)

    run_and_compact(workspace, NullFrontend(), fallback=["google"])

    assert [request.dialect for request in list_summary_requests(fake)] == ["google", "anthropic"]


@pytest.mark.parametrize(("answer_key", "expected_summary_count"), [("y", 1), ("n", 0)])
def test_interactive_session_asks_once_before_compacting(
    start_provider, workspace, configure, answer_key, expected_summary_count
):
    configure(SMALL_WINDOW_CONFIG)
    token_counts = iter([3000, 5000, 11_000, 11_500, 12_000])
    fake, frontend = (
        start_provider(lambda request: Reply("Yes.", usage=(next(token_counts), 1))),
        ScriptedFrontend(Answer(answer_key)),
    )

    run_prompts(
        workspace,
        *["More."] * (4 if expected_summary_count else 5),
        on="small",
        interactive=True,
        user=frontend,
    )

    assert len(frontend.questions) == 1
    assert len(list_summary_requests(fake)) == expected_summary_count


@pytest.mark.parametrize("call_count", [1, 4])
def test_tool_results_are_truncated_to_fit_the_context_window(
    start_provider, workspace, configure, call_count
):
    configure(SMALL_WINDOW_CONFIG)
    (workspace / "big").write_text("A long enough line of text in a file.\n" * 1900)
    script = iter(
        [
            *[Reply(calls=[Call("read_file", {"path": "big", "start_line": 1})] * call_count)] * 4,
            Reply("Read."),
        ]
    )
    fake = start_provider(lambda request: next(script), window=WINDOW_TOKENS)

    run_prompts(workspace, "Read it.", on="small")

    later_requests = [request for request in fake.requests[1:] if not is_summary_request(request)]
    assert all(
        WINDOW_TOKENS < len("".join(request.results[-call_count:])) < WINDOW_TOKENS * 1.3
        for request in later_requests
    )
    assert list_summary_requests(fake)
    assert fake.rejections == []


@pytest.mark.parametrize("stop_reason", ["refusal", "length"])
def test_incomplete_summary_fails_the_compaction(start_provider, workspace, stop_reason):
    start_provider(
        lambda request: Reply("Yes."), lambda request: Reply("I cannot", stop=stop_reason)
    )

    with pytest.raises(ProviderError, match=f"ended early: {stop_reason}"):
        run_and_compact(workspace, NullFrontend())


@pytest.mark.slow
def test_accept_loss_applies_to_a_smaller_window_of_the_same_model(
    start_provider, workspace, configure
):
    configure(SMALL_WINDOW_CONFIG)
    start_provider(lambda request: Reply(LONG_ANSWER))
    run_prompts(workspace, *["More."] * 7, on="anthropic")

    with pytest.raises(SegueError, match="compacted first"):
        run_prompts(workspace, "More.", latest=True, on="small", flags={"accept_loss": "exact"})


def test_prompt_larger_than_the_window_emits_a_warning(start_provider, configure, workspace):
    configure(SMALL_WINDOW_CONFIG)
    start_provider(lambda request: Reply("Read."))
    frontend = ScriptedFrontend()

    run_prompts(workspace, LONG_ANSWER * 8, on="small", user=frontend)

    assert any(
        "over the window of 16,000" in e.text for e in frontend.events if isinstance(e, Notice)
    )


OVERSIZED_TEXT = "A line of a very large log.\n" * 32_000  # 900 KB


def compact_session(workspace, **options):
    async def run_session():
        agent_options = AgentOptions(directory=str(workspace), latest=True, **options)
        async with open_agent(agent_options, NullFrontend()) as agent:
            return await agent.compact_session()

    return asyncio.run(run_session())


def store_session(workspace, *entries):
    with session_store.open_home_store() as store:
        session_store.add_session(
            store, "stored", SetupEntry("Be brief."), *entries, project=workspace
        )


@pytest.mark.parametrize("on", ["anthropic", "openai:novel", "google", "small"])
@pytest.mark.parametrize("earlier_prompts", [[], ["Hello.", "And again.", "Once more."]])
def test_oversized_prompt_is_withdrawn_after_one_failure(
    start_provider, workspace, configure, on, earlier_prompts
):
    configure(SMALL_WINDOW_CONFIG)
    fake = start_provider(lambda request: Reply("Yes."), window=200_000)
    for prompt in earlier_prompts:
        run_prompts(workspace, prompt, on=on, latest=prompt != "Hello.")

    with pytest.raises(ProviderError, match="withdrawn and will not be sent again"):
        run_prompts(workspace, OVERSIZED_TEXT, on=on, latest=bool(earlier_prompts))

    assert run_prompts(workspace, "Never mind.", on=on, latest=True).text == "Yes."
    assert [request.size > 100_000 for request in fake.requests[len(earlier_prompts) :]] == [
        True,
        False,
    ]
    assert all(prompt in str(fake.requests[-1].texts) for prompt in earlier_prompts)
    assert compact_session(workspace, on=on) == bool(earlier_prompts)
    with session_store.open_home_store() as store:
        assert "very large log" in str(
            list(store.read_entries(store.find_latest_session(str(workspace))))
        )


def test_withdrawing_a_prompt_removes_its_answer_format(start_provider, workspace):
    fake = start_provider(lambda request: Reply("Yes."), window=WINDOW_TOKENS)

    async def run_session():
        async with open_agent(AgentOptions(directory=str(workspace)), NullFrontend()) as agent:
            with pytest.raises(ProviderError, match="withdrawn"):
                await agent.send([TextPart(OVERSIZED_TEXT)], {"type": "object"})
            await agent.send([TextPart("Never mind.")])

    asyncio.run(run_session())

    assert "only JSON" not in str(fake.requests[-1].texts)


def test_oversized_steering_message_is_withdrawn_without_its_turn(start_provider, workspace):
    async def run_session():
        async with open_agent(AgentOptions(directory=str(workspace)), NullFrontend()) as agent:
            agents.append(agent)
            with pytest.raises(ProviderError, match="withdrawn"):
                await agent.send([TextPart("List it.")])
            await agent.send([TextPart("Never mind.")])

    def reply_to_prompt(request):
        if request.results:
            return Reply("Listed.")
        agents[0].steering.append((TextPart(OVERSIZED_TEXT),))
        return Reply(calls=[Call("list_dir")])

    agents, fake = [], start_provider(reply_to_prompt, window=WINDOW_TOKENS)
    asyncio.run(run_session())

    assert len(fake.requests[-1].results) == 1
    assert len(fake.rejections) == 1


def test_small_prompt_is_not_withdrawn_after_an_overflow(start_provider, workspace):
    start_provider(lambda request: Fault("overflow"))

    with pytest.raises(ProviderError, match="segue continue"):
        run_prompts(workspace, "Hi.")

    with session_store.open_home_store() as store:
        assert store.find_latest_session(str(workspace)).messages == 1


GREETING_ENTRIES = (session_store.create_user_message("Hello."), session_store.create_reply("Hi."))
OVERSIZED_LOGS = {
    "unanswered prompt": [*GREETING_ENTRIES, session_store.create_user_message(OVERSIZED_TEXT)],
    "answered prompt": [
        session_store.create_user_message(OVERSIZED_TEXT),
        session_store.create_reply("Read."),
    ],
    "carried prompt": [
        session_store.create_user_message("."),
        CompactionEntry(3, "Greetings.", (TextPart(OVERSIZED_TEXT),)),
    ],
    "summary": [
        session_store.create_user_message("."),
        CompactionEntry(3, OVERSIZED_TEXT),
        *GREETING_ENTRIES,
    ],
    "reply": [
        session_store.create_user_message("Talk."),
        session_store.create_reply(OVERSIZED_TEXT),
    ],
    "arguments": [
        GREETING_ENTRIES[0],
        session_store.create_reply(session_store.create_tool_call("a", path=OVERSIZED_TEXT)),
        session_store.create_tool_result("a", "."),
    ],
    "result": [
        GREETING_ENTRIES[0],
        session_store.create_reply(session_store.create_tool_call("a")),
        session_store.create_tool_result("a", OVERSIZED_TEXT),
    ],
    "context": [ContextEntry("note", OVERSIZED_TEXT), *GREETING_ENTRIES],
    "standing context": [
        ContextEntry("note", OVERSIZED_TEXT, is_persistent=True),
        *GREETING_ENTRIES,
    ],
}


@pytest.mark.parametrize("oversized_part", OVERSIZED_LOGS)
@pytest.mark.parametrize("should_compact_first", [False, True])
def test_oversized_stored_entry_does_not_fail_the_next_prompt(
    start_provider, workspace, oversized_part, should_compact_first
):
    fake = start_provider(lambda request: Reply("Yes."), window=200_000)
    store_session(workspace, *OVERSIZED_LOGS[oversized_part])
    on = "anthropic:claude-haiku-4-5"

    if should_compact_first:
        assert compact_session(workspace, on=on)
    assert run_prompts(workspace, "Never mind.", latest=True, on=on).text == "Yes."

    assert "Never mind." in fake.requests[-1].texts[-1]
    assert len(fake.rejections) <= (
        oversized_part == "standing context" and not should_compact_first
    )


@pytest.fixture
def request_limit(monkeypatch):
    """Lower the fake provider's request size limit for Anthropic, and return it in bytes."""
    monkeypatch.setattr(anthropic_requests, "MEGABYTE", 2048)
    return 32 * 2048


def test_request_over_the_byte_limit_is_compacted(start_provider, workspace, request_limit):
    fake = start_provider(lambda request: Reply(LONG_ANSWER * 2))

    assert run_prompts(workspace, *["More."] * 6).stop == "end"

    assert any("maximum size" in rejection for rejection in fake.rejections)
    assert list_summary_requests(fake)
    assert fake.requests[-1].size < request_limit


def test_transcript_over_the_byte_limit_is_split_into_smaller_parts(
    start_provider, workspace, request_limit
):
    fake = start_provider(lambda request: Reply("Yes."))
    turns = (
        (session_store.create_user_message(f"Prompt {n}."), session_store.create_reply(LONG_ANSWER))
        for n in range(20)
    )
    store_session(workspace, *(entry for turn in turns for entry in turn))

    assert run_prompts(workspace, "Go on.", latest=True, on="anthropic").text == "Yes."

    accepted_text = str(
        [request.texts for request in list_summary_requests(fake) if not request.rejection]
    )
    assert all(f"Prompt {n}." in accepted_text for n in range(18))


def test_image_over_the_byte_limit_is_withdrawn(start_provider, workspace, request_limit):
    start_provider(lambda request: Reply("Yes."))
    image = create_image_part("image/png", create_image() + bytes(request_limit))
    run_prompts(workspace, "One", "Two")

    with pytest.raises(ProviderError, match="withdrawn"):
        run_prompts(workspace, [TextPart("See."), image], latest=True)

    assert run_prompts(workspace, "Never mind.", latest=True).text == "Yes."


def remove_cache_markers(value):
    if isinstance(value, list):
        return [remove_cache_markers(item) for item in value]
    if isinstance(value, dict):
        return {k: remove_cache_markers(v) for k, v in value.items() if k != "cache_control"}
    return value


@pytest.mark.parametrize(
    ("on", "history_field"),
    [("anthropic", "messages"), ("openai", "input"), ("google", "contents"), ("groq", "messages")],
)
def test_summary_request_reuses_the_cached_prefix_of_the_active_target(
    start_provider, workspace, on, history_field
):
    fake = start_provider(lambda summary_body: Reply("Yes.", reasoning="Thinking."))
    run_prompts(workspace, "One", "Two", "Three", on=on)

    assert compact_session(workspace)

    previous_body, summary_body = (remove_cache_markers(r.body) for r in fake.requests[-2:])
    previous_history, history = previous_body.pop(history_field), summary_body.pop(history_field)
    assert summary_body == previous_body
    assert history[: len(previous_history)] == previous_history
    assert list_summary_requests(fake) == fake.requests[-1:]
    assert fake.rejections == []
    if on == "anthropic":
        assert "cache_control" in str(fake.requests[-1].body)
    with session_store.open_home_store() as store:
        log_text = str(list(store.read_entries(store.find_latest_session(str(workspace)))))
        assert metrics.get_recent_traces(store.database)[-1].kind == "summary"
    assert "The gist." in log_text
    assert "You summarise" not in log_text


@pytest.mark.parametrize("summary_target", ["anthropic", "openrouter:anthropic/claude-sonnet-4.5"])
def test_summary_request_to_another_target_has_no_cache_markers(
    start_provider, workspace, configure, summary_target
):
    configure(f"[compaction]\ntarget = '{summary_target}'")
    fake = start_provider(lambda request: Reply("Yes."))
    run_prompts(workspace, "One", "Two", "Three", on="google")

    assert compact_session(workspace)

    [request] = list_summary_requests(fake)
    assert request.tools == []
    assert "cache_control" not in str(request.body)


@pytest.mark.parametrize(
    ("call_count", "expected_has_tools"), [(1, [True] * 2), (9, [True, True, False])]
)
def test_tool_call_in_a_summary_reply_is_not_executed(
    start_provider, workspace, call_count, expected_has_tools
):
    def write_summary(request):
        if request.tools and len(request.results) < call_count:
            return Reply(calls=[Call("write_file", {"path": "stray", "content": "x"})])
        return Reply(json.dumps(SUMMARY))

    fake = start_provider(lambda request: Reply("Yes."), write_summary)

    entries = run_and_compact(workspace, NullFrontend(), yes=True).entries

    assert [bool(request.tools) for request in list_summary_requests(fake)] == expected_has_tools
    assert "The gist." in str(entries)
    assert "stray" not in str(entries)
    assert list(workspace.iterdir()) == []
    assert fake.rejections == []


def test_adjustment_during_the_cached_summary_request_is_reported(start_provider, workspace):
    fake, frontend = start_provider(lambda request: Reply("Yes.")), ScriptedFrontend()
    run_prompts(workspace, "One", "Two", "Three", on="openai")
    fake.account.unsupported_parameters = ["prompt_cache_key"]

    async def compact_latest_session():
        options = AgentOptions(directory=str(workspace), latest=True)
        async with open_agent(options, frontend) as agent:
            await agent.compact_session()

    asyncio.run(compact_latest_session())

    assert any("prompt_cache_key" in notice.text for notice in frontend.get_events(Notice))


def test_overflow_of_the_cached_summary_request_falls_back_to_a_transcript(
    start_provider, workspace
):
    def write_summary(request):
        return Fault("overflow") if request.tools else Reply(json.dumps(SUMMARY))

    fake = start_provider(lambda request: Reply(LONG_ANSWER), write_summary)

    assert "The gist." in str(run_and_compact(workspace, NullFrontend()).entries)
    assert [bool(request.tools) for request in list_summary_requests(fake)][:2] == [True, False]


@pytest.mark.parametrize(("token_count", "expected_summary_count"), [(200_000, 0), (250_000, 1)])
def test_compaction_runs_before_a_higher_price_tier(
    start_provider, workspace, token_count, expected_summary_count
):
    token_counts = iter([1000, 2000, token_count, 3000])
    fake = start_provider(lambda request: Reply("Yes.", usage=(next(token_counts), 1)))

    run_prompts(workspace, *["More."] * 4, on="openai")  # prices double above 272,000 tokens

    assert len(list_summary_requests(fake)) == expected_summary_count


def test_workspace_listing_is_not_repeated_after_a_withdrawn_first_prompt(
    start_provider, workspace
):
    (workspace / "unique-name.txt").touch()
    fake = start_provider(lambda request: Reply("Yes."), window=WINDOW_TOKENS)
    with pytest.raises(ProviderError, match="withdrawn"):
        run_prompts(workspace, OVERSIZED_TEXT)

    run_prompts(workspace, "Never mind.", latest=True)

    assert str(fake.requests[-1].texts).count("unique-name.txt") == 1
