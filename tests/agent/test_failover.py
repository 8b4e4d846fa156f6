import pytest

from segue.core.errors import ProviderError
from segue.core.events import Answer, HandedOff, Notice, ToolFinished
from segue.testing import Call, Fault, Reply
from support.cli import run_prompts
from support.tools import ScriptedFrontend

CALL_COUNT = 20
FAULT_KINDS = ["rate_limit", "quota", "overloaded", "cut", "silence", "stream_error"]
ROUTES = [
    ("anthropic", "google"),
    ("google", "openai"),
    ("openai", "mistral"),
    ("mistral", "anthropic"),
]


def create_next_reply(request):
    """Return a reply that appends the result count of `request` to a file.

    At `CALL_COUNT` results, return the final answer instead.
    """
    if (result_count := len(request.results)) == CALL_COUNT:
        return Reply("Finished.")
    append_call = Call(
        "write_file", {"path": "log", "content": f"{result_count}\n", "append": True}
    )
    return Reply(f"Step {result_count} of the task.", "Next.", [append_call])


def join_notices(frontend):
    return " ".join(notice.text for notice in frontend.get_events(Notice))


BOUNDARY_INDEXES = [0, 1, CALL_COUNT]
INNER_INDEXES = [
    pytest.param(fault_index, marks=pytest.mark.slow) for fault_index in range(2, CALL_COUNT)
]


@pytest.mark.slow
@pytest.mark.parametrize("fault_index", BOUNDARY_INDEXES + INNER_INDEXES)
@pytest.mark.parametrize("fault_kind", FAULT_KINDS)
def test_failover_at_any_request_executes_each_tool_call_once(
    fake, workspace, fault_kind, fault_index
):
    primary_target, fallback_target = ROUTES[
        (fault_index + FAULT_KINDS.index(fault_kind)) % len(ROUTES)
    ]
    fake.script(
        *[create_next_reply] * fault_index,
        lambda request: Fault(fault_kind, create_next_reply(request)),
        *[create_next_reply] * (CALL_COUNT + 1),
    )
    flags = {"yes": True, "retries": 0, "fallback": [fallback_target], "tools": ["write_file"]}
    if fault_kind == "silence":
        flags["idle_timeout_seconds"] = 0.5
    frontend = ScriptedFrontend()

    result = run_prompts(workspace, "Count.", on=primary_target, flags=flags, user=frontend)

    assert result.text == "Finished."
    assert fake.requests[-1].dialect == fallback_target
    assert (workspace / "log").read_text().split() == [str(n) for n in range(CALL_COUNT)]
    assert len(frontend.get_events(ToolFinished)) == CALL_COUNT
    assert len(frontend.get_events(HandedOff)) == 1
    assert sum(text.startswith("Step") for text in fake.requests[-1].texts) == CALL_COUNT


@pytest.mark.slow
def test_transient_failure_is_retried_on_the_same_target(fake, workspace):
    fake.script(Fault("rate_limit"), Fault("cut", Reply("Half of an answer")), Reply("Whole."))

    assert run_prompts(workspace, "Go", flags={"fallback": ["google"]}).text == "Whole."
    assert {request.dialect for request in fake.requests} == {"anthropic"}


@pytest.mark.parametrize(
    ("fault_kind", "expected_request_count"), [("quota", 1), ("rate_limit", 4)]
)
def test_no_other_provider_is_used_without_a_chain(
    fake, workspace, fault_kind, expected_request_count
):
    fake.script(*[Fault(fault_kind)] * 9)

    with pytest.raises(ProviderError, match=r"segue continue \S+ 'Go on.' --on openai"):
        run_prompts(workspace, "Go", flags={"retries": 3})

    assert [request.dialect for request in fake.requests] == ["anthropic"] * expected_request_count


def test_each_target_in_the_chain_is_attempted_once(fake, workspace, monkeypatch):
    monkeypatch.delenv("MISTRAL_API_KEY")
    fake.script(*[Fault("quota")] * 9)

    with pytest.raises(ProviderError) as error_info:
        run_prompts(
            workspace, "Go", flags={"fallback": ["mistral", "anthropic", "google", "openai"]}
        )

    assert error_info.value.kind == "quota"
    assert [request.dialect for request in fake.requests] == ["anthropic", "google", "openai"]


def test_invalid_key_is_reported_without_failover(fake, workspace, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "wrong-key-0123456789")

    with pytest.raises(ProviderError, match="Check OPENAI_API_KEY") as error_info:
        run_prompts(workspace, "Go", on="openai", flags={"fallback": ["google"]})

    assert "wrong-key-0123456789" not in str(error_info.value)
    fake.rejections.clear()


def test_rate_limit_reset_time_persists_across_runs(fake, workspace):
    fake.script(Fault("rate_limit", retry_after=3600), Reply("One."), Reply("Two."))
    frontend = ScriptedFrontend()

    for _ in range(2):
        run_prompts(workspace, "Go", on="anthropic", flags={"fallback": ["google"]}, user=frontend)

    assert [request.dialect for request in fake.requests] == ["anthropic", "google", "google"]
    assert "is rate limited until" in join_notices(frontend)


def test_unlisted_fallback_model_is_replaced_by_the_default_model(fake, workspace):
    fake.script(Fault("quota"), Reply("Here."))
    frontend = ScriptedFrontend()

    run_prompts(workspace, "Go", flags={"fallback": ["mistral:retired-model"]}, user=frontend)

    assert fake.requests[1].model == "mistral-medium-latest"
    assert "no longer listed" in join_notices(frontend)


def test_fallback_exceeding_accept_loss_is_skipped(fake, workspace):
    fake.script(Reply("", "signed", [Call("list_dir")]), Fault("quota"), Reply("Here."))
    flags = {"fallback": ["google", "anthropic:claude-opus-5-6"], "accept_loss": "compensated"}

    run_prompts(workspace, "Go", flags=flags)

    assert fake.requests[-1].model == "claude-opus-5-6"


@pytest.mark.parametrize(("answers", "flags"), [([Answer("1")], {}), ([], {"auto_switch": True})])
def test_interactive_session_fails_over_to_a_ready_target(fake, workspace, answers, flags):
    fake.script(Fault("quota"), Reply("Here."))
    frontend = ScriptedFrontend(*answers)

    run_prompts(workspace, "Go", interactive=True, user=frontend, flags=flags)

    assert fake.requests[1].dialect == "openai"
    assert len(frontend.questions) == len(answers)


@pytest.mark.parametrize(
    ("flags", "expected_hint"),
    [
        ({"yes": True, "sessions_dir": "a b"}, "--yes --sessions-dir 'a b'`"),
        ({"auto_save": False}, "ask again with `--fallback openai:"),
    ],
)
def test_recovery_hint_preserves_the_run_options(fake, workspace, flags, expected_hint):
    fake.script(Fault("quota"))

    with pytest.raises(ProviderError, match=expected_hint):
        run_prompts(workspace, "Go", flags=flags)


def test_successful_request_clears_the_stored_rate_limit(fake, workspace):
    fake.script(
        Fault("rate_limit", retry_after=3600), Reply("One."), Reply("Two."), Reply("Three.")
    )

    for chain in (["google"], [], ["google"]):
        run_prompts(workspace, "Go", on="anthropic", flags={"fallback": chain})

    assert [request.dialect for request in fake.requests[2:]] == ["anthropic", "anthropic"]


def test_fallback_without_a_key_is_reported_at_startup(fake, workspace, monkeypatch):
    monkeypatch.delenv("GROQ_API_KEY")
    fake.script(Reply("Fine."))

    run_prompts(
        workspace, "Go", flags={"fallback": ["groq"]}, user=(frontend := ScriptedFrontend())
    )

    assert "Set GROQ_API_KEY" in join_notices(frontend)


def test_rate_limited_fallback_is_skipped(fake, workspace):
    fake.script(Fault("rate_limit", retry_after=3600), Fault("quota"), Reply("Here."))
    with pytest.raises(ProviderError):
        run_prompts(workspace, "Go", on="google")

    run_prompts(workspace, "Go", on="anthropic", flags={"fallback": ["google", "openai"]})

    assert [request.dialect for request in fake.requests[1:]] == ["anthropic", "openai"]


def test_rate_limited_target_is_not_offered_as_an_alternative(fake, workspace):
    fake.script(Fault("rate_limit", retry_after=3600), Fault("quota"), Reply("Here."))
    with pytest.raises(ProviderError):
        run_prompts(workspace, "Go", on="openai")

    run_prompts(workspace, "Go", interactive=True, flags={"auto_switch": True})

    assert fake.requests[-1].dialect != "openai"
