import asyncio
import stat
import subprocess
import sys

import pytest

from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import (
    PermissionDeniedError,
    UsageError,
    describe_stored_denial,
)
from segue.core.events import Answer, Notice
from support.gate import (
    GateDriver,
    make_command_call,
    make_fetch_call,
    make_read_call,
    make_write_call,
)

MODES = {"no_edit": {"edit": False}, "default": {}, "yes": {"yes": True}}
UNDECLARED_CALL = ("deploy", ToolAction(summary=""))


@pytest.mark.parametrize(
    ("mode", "expected_verdicts"),
    [
        ("no_edit", ["allow", "deny", "allow", "allow", "deny"]),
        ("default", ["allow", "ask", "allow", "ask", "ask"]),
        ("yes", ["allow"] * 5),
    ],
)
def test_mode_determines_verdict(workspace, mode, expected_verdicts):
    driver = GateDriver(workspace, **MODES[mode])
    calls = [
        make_read_call(workspace / "a"),
        make_write_call(workspace / "a"),
        make_command_call("ls"),
        make_command_call("make"),
        UNDECLARED_CALL,
    ]
    assert driver.gate.mode == mode
    assert [driver.get_verdict(call) for call in calls] == expected_verdicts


def test_no_edit_setting_overrides_yes_setting(workspace):
    driver = GateDriver(workspace, edit=False, yes=True)
    assert driver.get_verdict(make_write_call(workspace / "a")) == "deny"


def test_mode_change_applies_to_next_call(workspace):
    driver = GateDriver(workspace, edit=False)
    driver.gate.mode = "yes"
    assert driver.get_verdict(make_write_call(workspace / "a")) == "allow"


def test_no_edit_mode_overrides_allow_rules_and_allowed_paths(workspace, tmp_path):
    rules = ["write", "bash", "deploy"]
    driver = GateDriver(workspace, "y", edit=False, allow=rules, allow_write_paths=[str(tmp_path)])
    assert driver.authorize_call(make_command_call("echo x > a")) == SandboxGrant(is_read_only=True)
    for call in (
        make_write_call(workspace / "a"),
        UNDECLARED_CALL,
        make_command_call("touch a", writes=[tmp_path]),
    ):
        with pytest.raises(PermissionDeniedError, match="no-edit"):
            driver.authorize_call(call)
    assert driver.user.questions == []


def test_grant_is_read_only_for_implicitly_allowed_reads(workspace):
    driver = GateDriver(workspace, "y", allow=["bash(make)"])
    assert driver.authorize_call(make_command_call("git log | head")).is_read_only
    assert driver.authorize_call(make_read_call(workspace)).is_read_only
    assert not driver.authorize_call(make_command_call("make && ls")).is_read_only
    assert not driver.authorize_call(make_command_call("touch a")).is_read_only
    assert not GateDriver(workspace, yes=True).authorize_call(make_command_call("ls")).is_read_only


@pytest.mark.parametrize(
    ("settings", "expected_verdict"),
    [
        ({"edit": False}, "deny"),
        ({"edit": False, "sandbox": False}, "deny"),
        ({}, "ask"),
        ({"sandbox": False}, "ask"),
        ({"yes": True}, "ask"),
        ({"yes": True, "sandbox": False}, "allow"),
        ({"allow": ["bash(ls)"]}, "ask"),
        ({"allow": ["bash(ls)"], "sandbox": False}, "allow"),
    ],
)
def test_verdict_without_sandbox_depends_on_settings(workspace, settings, expected_verdict):
    assert (
        GateDriver(workspace, confined=False, **settings).get_verdict(make_command_call("ls"))
        == expected_verdict
    )


def test_sandboxed_approval_does_not_cover_unsandboxed_command(workspace):
    GateDriver(workspace, "a").authorize_call(make_command_call("pytest"))
    driver = GateDriver(workspace, "s", confined=False, yes=True)
    driver.authorize_call(make_command_call("pytest"))
    driver.authorize_call(make_command_call("pytest -x"))
    (question,) = driver.user.questions
    assert "unconfined" in question.title
    assert driver.get_choice_labels()["s"].endswith("`pytest` with no sandbox")


def test_non_interactive_denial_notice_names_required_flag(workspace, tmp_path):
    external_path = tmp_path.resolve() / "other file"
    for settings, call, expected_flag in [
        ({}, make_write_call(workspace / "a"), "--yes"),
        ({}, make_read_call(external_path), f"--allow-read-path '{external_path}'"),
        ({"yes": True}, make_write_call(external_path), f"--allow-write-path '{external_path}'"),
        ({"yes": True}, make_command_call("pip install x", network=True), "--allow-network"),
        ({"yes": True, "confined": False}, make_command_call("ls"), "--no-sandbox"),
        ({"confined": False}, make_command_call("ls"), "--yes --no-sandbox"),
        ({}, make_fetch_call("https://example.com/"), "--web"),
    ]:
        driver = GateDriver(workspace, **settings)
        assert driver.get_verdict(call) == "ask"
        assert driver.user.get_events(Notice)[0].text.endswith(f"use {expected_flag}.")


def test_missing_or_invalid_answer_denies_call(workspace):
    driver = GateDriver(workspace, None, "invalid")
    assert driver.get_verdict(make_command_call("make")) == "ask"
    assert driver.get_verdict(make_command_call("make")) == "deny"


def test_denial_error_includes_user_reason(workspace):
    driver = GateDriver(workspace, Answer("n", "use tabs"))
    with pytest.raises(PermissionDeniedError, match=r'"use tabs".*another way') as denial:
        driver.authorize_call(make_write_call(workspace / "a", diff="+x"))
    assert not denial.value.needs_approval


@pytest.mark.parametrize(("detail", "detail_kind"), [("+x", "diff"), ("make all", "command")])
def test_prompt_shows_diff_or_command(workspace, detail, detail_kind):
    driver = GateDriver(workspace, "y")
    driver.authorize_call(
        make_write_call(workspace / "a", diff=detail)
        if detail_kind == "diff"
        else make_command_call(detail)
    )
    (question,) = driver.user.questions
    assert question.detail == detail
    assert question.detail_kind == detail_kind


@pytest.mark.parametrize(
    ("comment", "expected"), [(" ", "you said no."), ("use tabs", 'you said no. "use tabs"')]
)
def test_stored_user_denial_is_described_without_model_advice(workspace, comment, expected):
    with pytest.raises(PermissionDeniedError) as denial:
        GateDriver(workspace, Answer("n", comment)).authorize_call(make_command_call("make"))
    assert describe_stored_denial(str(denial.value)) == expected


def test_other_tool_error_is_not_described_as_denial():
    assert describe_stored_denial("No such file or directory: a") is None


def test_prompt_carries_call_id(workspace):
    driver = GateDriver(workspace, "y")
    asyncio.run(driver.gate.authorize_call(*make_command_call("make"), call_id="call_1"))
    assert driver.user.questions[0].call_id == "call_1"


def test_only_deny_choice_accepts_text(workspace):
    driver = GateDriver(workspace, "y")
    driver.authorize_call(make_write_call(workspace / "a"))
    (question,) = driver.user.questions
    assert [choice.key for choice in question.choices] == ["y", "s", "a", "n"]
    assert [choice.key for choice in question.choices if choice.takes_text] == ["n"]


@pytest.mark.parametrize(
    ("key", "expected_same_session_verdict", "expected_new_session_verdict"),
    [("y", "ask", "ask"), ("s", "allow", "ask"), ("a", "allow", "allow")],
)
def test_answer_key_determines_approval_lifetime(
    workspace, tmp_path, key, expected_same_session_verdict, expected_new_session_verdict
):
    driver = GateDriver(workspace, key)
    driver.authorize_call(make_command_call("git add a"))
    assert driver.get_verdict(make_command_call("git add b")) == expected_same_session_verdict
    assert driver.get_verdict(make_command_call("git commit")) == "ask"
    assert (
        GateDriver(workspace).get_verdict(make_command_call("git add b"))
        == expected_new_session_verdict
    )
    assert GateDriver(tmp_path).get_verdict(make_command_call("git add b")) == "ask"


def test_edit_approval_covers_only_same_tool_in_workspace(workspace, tmp_path):
    driver = GateDriver(workspace, "s")
    driver.authorize_call(make_write_call(workspace / "a"))
    assert driver.get_verdict(make_write_call(workspace / "src/b")) == "allow"
    for path in (tmp_path / "b", workspace / ".env", workspace / ".git/config"):
        assert driver.get_verdict(make_write_call(path)) == "ask"
    assert driver.get_verdict(make_write_call(workspace / "a", "delete_file")) == "ask"


def test_concurrent_sessions_merge_saved_approvals(workspace):
    first_driver, second_driver = GateDriver(workspace, "a"), GateDriver(workspace, "a")
    first_driver.authorize_call(make_command_call("pytest"))
    second_driver.authorize_call(make_command_call("mypy"))
    assert GateDriver(workspace).get_verdict(make_command_call("pytest && mypy")) == "allow"


def test_saved_approvals_are_stored_privately_in_segue_home(workspace, home):
    GateDriver(workspace, "a").authorize_call(make_command_call("pytest"))
    (approval_path,) = (home / ".segue/approvals").iterdir()
    assert stat.S_IMODE(approval_path.stat().st_mode) == 0o600
    assert list(workspace.iterdir()) == []


@pytest.mark.parametrize(
    "content", ["{", '{"project": "", "approvals": [{"kind": "prefix"}]}', "[]"]
)
def test_corrupt_approval_file_raises_and_is_preserved(workspace, home, content):
    GateDriver(workspace, "a").authorize_call(make_command_call("pytest"))
    (approval_path,) = (home / ".segue/approvals").iterdir()
    approval_path.write_text(content)
    with pytest.raises(UsageError, match=approval_path.name):
        GateDriver(workspace)
    assert approval_path.read_text() == content


def test_unsavable_approval_falls_back_to_session(workspace, home):
    (home / ".segue").write_text("not a directory")
    driver = GateDriver(workspace, "a")
    driver.authorize_call(make_command_call("pytest"))
    assert "could not be saved" in driver.user.get_events(Notice)[0].text
    assert driver.get_verdict(make_command_call("pytest")) == "allow"


def test_grant_merges_settings_approvals_and_requested_access(workspace, home):
    paths = {"allow_read_paths": ["~/.aws"], "allow_write_paths": ["../out"]}
    output_path, cache_path, data_path = (
        str(workspace.parent / name) for name in ("out", "cache", "data")
    )
    GateDriver(workspace, "a", yes=True).authorize_call(
        make_command_call("make", writes=[cache_path], network=True)
    )
    driver = GateDriver(workspace, "y", yes=True, **paths)
    persistent_grant = SandboxGrant(
        has_network=True, read_paths=(str(home / ".aws"),), write_paths=(output_path, cache_path)
    )
    assert driver.authorize_call(make_command_call("make", writes=[data_path])).write_paths == (
        output_path,
        cache_path,
        data_path,
    )
    assert (
        driver.authorize_call(make_command_call("make", writes=[output_path], network=True))
        == persistent_grant
    )
    assert len(driver.user.questions) == 1


def test_requesting_workspace_path_adds_nothing_to_grant(workspace):
    call = make_command_call("make", reads=[workspace], writes=[workspace])
    assert GateDriver(workspace, yes=True).authorize_call(call) == SandboxGrant()


def test_concurrent_calls_prompt_sequentially_and_share_approvals(workspace, tmp_path):
    driver = GateDriver(workspace, "s", "y")
    original_ask, prompt_events = driver.user.ask_question, []

    async def ask_question_with_delay(question):
        prompt_events.append("open")
        await asyncio.sleep(0)
        prompt_events.append("closed")
        return await original_ask(question)

    async def authorize_calls_concurrently():
        calls = [make_read_call(tmp_path / name) for name in "aab"]
        await asyncio.gather(*(driver.gate.authorize_call(*call) for call in calls))

    driver.user.ask_question = ask_question_with_delay
    asyncio.run(authorize_calls_concurrently())
    assert prompt_events == ["open", "closed"] * 2


def test_mode_change_during_prompt_applies_to_call(workspace):
    driver = GateDriver(workspace, "y")

    async def switch_mode(question):
        driver.gate.mode = "no_edit"
        return Answer("y")

    driver.user.ask_question = switch_mode
    assert driver.get_verdict(make_write_call(workspace / "a")) == "deny"


def test_cancelled_prompt_releases_prompt_lock(workspace):
    driver = GateDriver(workspace, "y")
    original_ask = driver.user.ask_question

    async def cancel_prompt_and_retry():
        driver.user.ask_question = lambda question: asyncio.Future()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(driver.gate.authorize_call(*UNDECLARED_CALL), 0.01)
        driver.user.ask_question = original_ask
        return await driver.gate.authorize_call(*UNDECLARED_CALL)

    assert asyncio.run(cancel_prompt_and_retry()) == SandboxGrant()


def test_list_permissions_returns_rules_and_approvals(workspace):
    driver = GateDriver(workspace, "s", "a", deny=["bash(git push)"], allow_network=True)
    driver.authorize_call(make_command_call("pytest"))
    driver.authorize_call(UNDECLARED_CALL)
    assert driver.gate.list_permissions() == [
        ("deny", "bash(git push)"),
        ("settings", "the network for all commands"),
        ("always", "every call of deploy"),
        ("session", "commands that begin `pytest`"),
    ]


def test_importing_gate_does_not_load_shell_parser():
    code = "import sys, segue.permissions; print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "segue.permissions.gate" in result.stdout.split()
    assert not {"tree_sitter", "shlex", "segue.tools"} & set(result.stdout.split())
