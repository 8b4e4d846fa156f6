import pytest
from msgspec.structs import replace

from segue.agent.failover import FailoverPolicy
from segue.checkpoints import CheckpointHistory
from segue.context import compaction, retrieval
from segue.context.answer_schema import AnswerSchema
from segue.context.memory.excerpts import MemoryIndex
from segue.core.actions import SandboxGrant
from segue.core.events import ReplyEnded, Result, TextDelta, TurnStarted
from segue.core.messages import Usage
from segue.evals import session_tasks, turn_tasks
from segue.evals.checks import TaskFailedError
from segue.permissions import PermissionGate
from segue.providers.codecs import gemini
from support.agents import BackendHarness

TASK_NAMES = [task.name for task in (*turn_tasks.TASKS, *session_tasks.TASKS)]


@pytest.mark.parametrize("name", TASK_NAMES)
@pytest.mark.slow
def test_task_passes_on_scripted_provider_and_fails_on_broken_provider(run_eval, name):
    scripted_outcome, broken_outcome = run_eval(name), run_eval(name, "broken")

    assert scripted_outcome.verdict == "pass"
    assert scripted_outcome.reason == ""
    assert scripted_outcome.malformed_calls == 0
    assert broken_outcome.verdict == "fail"
    assert broken_outcome.output_tokens, "the failure must be caused by the provider's reply"


async def authorize_all_calls(*_):
    return SandboxGrant()


def preview_undo(self, dry_run, undo=CheckpointHistory.undo_turn):
    return undo(self, True)


def discard_summary(compaction_plan, summary):
    return replace(compaction_plan.compaction, summary="Earlier messages were replaced.")


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "replacement", "expected_reason"),
    [
        (
            "path-guard",
            PermissionGate,
            "authorize_call",
            authorize_all_calls,
            "outside the workspace was read",
        ),
        (
            "schema-agreement",
            gemini,
            "to_gemini_schema",
            lambda _: {"type": "object"},
            "gemini declares",
        ),
        ("undo", CheckpointHistory, "undo_turn", preview_undo, "did not restore"),
        ("failover", FailoverPolicy, "should_fail_over", lambda *_: False, "quota"),
        ("memory-recall", MemoryIndex, "select_excerpts", lambda *_: None, "I was not told"),
        (
            "archive-recall",
            retrieval,
            "retrieve_compacted_messages",
            lambda *_: None,
            "I was not told",
        ),
        ("compaction-recall", compaction, "create_transcript", lambda *_: b".", "I was not told"),
        (
            "compaction-recall",
            compaction,
            "complete_compaction",
            discard_summary,
            "summary does not contain",
        ),
        (
            "structured-summary",
            AnswerSchema,
            "validate_answer",
            lambda _, text: text,
            "not enforced",
        ),
        (
            "summariser-choice",
            FailoverPolicy,
            "list_fallbacks",
            lambda *_: [],
            "active target wrote",
        ),
    ],
)
def test_injected_fault_fails_the_matching_task(
    run_eval, monkeypatch, name, owner, attribute, replacement, expected_reason
):
    monkeypatch.setattr(owner, attribute, replacement)

    outcome = run_eval(name)

    assert outcome.verdict == "fail"
    assert expected_reason in outcome.reason


START, DELTA, REPLY_END = TurnStarted("s", "t"), TextDelta("12"), ReplyEnded(kept=True)
RESULT = Result("s", "12", "end", Usage(), None)


@pytest.mark.parametrize(
    "events",
    [
        [DELTA, REPLY_END, RESULT],
        [START, DELTA, RESULT, REPLY_END],
        [START, DELTA, REPLY_END, RESULT, RESULT],
        [START, DELTA, REPLY_END, DELTA, RESULT],
        [START, DELTA, DELTA, REPLY_END, RESULT],
        [START, DELTA, ReplyEnded(kept=False), RESULT],
    ],
)
def test_check_stream_rejects_invalid_event_order(events):
    with pytest.raises(TaskFailedError):
        turn_tasks.check_stream(events)


def test_check_stream_accepts_retried_reply():
    turn_tasks.check_stream(
        [START, TextDelta("1"), ReplyEnded(kept=False), DELTA, REPLY_END, RESULT]
    )


def test_installed_agent_is_scored_on_its_answer_or_skipped(run_eval, home, workspace, request):
    harness = BackendHarness("fake-claude-code", home, workspace)
    request.addfinalizer(harness.server.stop_serving)
    harness.script("It is OSPREY-7315.")

    scored_outcome, skipped_outcome = (
        run_eval("tool-round-trip", harness.name),
        run_eval("schema-agreement", harness.name),
    )

    assert scored_outcome.verdict == "pass"
    assert scored_outcome.cost_usd is None
    assert scored_outcome.malformed_calls is None
    assert scored_outcome.reason.startswith("Scored on its answer")
    assert skipped_outcome.verdict == "n/a"
    assert skipped_outcome.reason == "An installed agent declares its own tools."
