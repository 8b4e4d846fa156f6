"""The confinement of an untested agent version is verified once before segue relies on it."""

import json

import pytest

from segue.backends.installed import codex_probe, verdicts
from segue.backends.installed.claude import ClaudeDriver
from segue.backends.installed.codex import CodexDriver
from segue.backends.installed.codex_sandbox import ROOT_ALIAS, CodexSandbox
from segue.core.errors import ProviderError
from segue.core.events import Answer, Notice
from support.agents import create_backend_params, create_command_call
from support.cli import run_prompts
from support.tools import ScriptedFrontend


@pytest.fixture
def probed_programs(monkeypatch):
    """Return a list that receives the server name of each probe."""
    server_names, run_probe = [], verdicts._run_probe

    def record_probe(driver, *args):
        server_names.append(driver.target.origin.server)
        return run_probe(driver, *args)

    monkeypatch.setattr(verdicts, "_run_probe", record_probe)
    return server_names


@pytest.fixture
def untested_versions(monkeypatch):
    for driver in (ClaudeDriver, CodexDriver):
        monkeypatch.setattr(driver, "tested_versions", ("0.0.1",))


def run_turn(harness, *calls, answers=()):
    """Run `calls` on `harness` in one turn under --yes; return `(notice_text, questions)`."""
    harness.script(*calls, "Done.")
    frontend = ScriptedFrontend(*answers)
    run_prompts(harness.workspace, "Go.", on=harness.name, user=frontend, flags={"yes": True})
    return " ".join(notice.text for notice in frontend.get_events(Notice)), frontend.questions


@pytest.mark.parametrize(
    "harness",
    create_backend_params("fake-codex", "fake-claude-code", "codex", "claude-code"),
    indirect=True,
)
def test_tested_version_is_not_probed(harness, probed_programs):
    assert run_turn(harness) == ("", [])
    assert not probed_programs


@pytest.mark.parametrize("harness", create_backend_params("codex", "claude-code"), indirect=True)
def test_untested_version_is_probed_once_without_a_model(
    harness, probed_programs, untested_versions
):
    assert [run_turn(harness), run_turn(harness)] == [("", [])] * 2
    assert probed_programs == [harness.name]
    assert len(harness.requests) == 2
    (verdict_path,) = (harness.home / ".segue/confinement").iterdir()
    assert json.loads(verdict_path.read_text())["failures"] == []


@pytest.mark.slow
def test_commands_need_approval_if_the_confinement_check_fails(create_harness, probed_programs):
    harness = create_harness("fake-codex")
    harness.append_config('env.VERSION = "9.0.0"')
    (harness.workspace / "a").write_text("ZEBRA")
    for _ in range(2):
        notice_text, questions = run_turn(
            harness, harness.create_read_call("a"), answers=[Answer("n")]
        )
        assert len(questions) == 1
        assert harness.count_in_last_request("ZEBRA") == [0]
        for expected_text in (
            "every command needs approval",
            "read a hidden file",
            "changed a protected file",
            "changed a file outside the workspace",
            "Install version 0.182.0",
            f"delete {harness.home}/.segue/confinement/codex-9.0.0.json",
        ):
            assert expected_text in notice_text
    assert len(probed_programs) == 1


@pytest.mark.parametrize("content", ["", "[]", '{"segue_version": "0", "failures": []}'])
def test_damaged_or_outdated_verdict_is_replaced(create_harness, content):
    harness = create_harness("fake-codex")
    harness.append_config('env.VERSION = "9.0.0"')
    (verdict_path := harness.home / ".segue/confinement/codex-9.0.0.json").parent.mkdir()
    verdict_path.write_text(content)
    assert "read a hidden file" in run_turn(harness)[0]
    assert json.loads(verdict_path.read_text())["failures"]


def test_rejected_probe_request_fails_the_confinement_check(create_harness):
    harness = create_harness("fake-codex")
    harness.append_config('env.VERSION = "9.0.0"', 'env.UNKNOWN_METHOD = "command/exec"')
    assert "the agent rejected command/exec" in run_turn(harness)[0]


@pytest.mark.parametrize(("version", "timeout_seconds"), [("9.0.0", 0), ("../nightly", 30)])
def test_no_verdict_is_stored_after_a_timeout_or_without_a_version(
    create_harness, monkeypatch, version, timeout_seconds
):
    monkeypatch.setattr(verdicts, "_PROBE_TIMEOUT_SECONDS", timeout_seconds)
    harness = create_harness("fake-codex")
    harness.append_config(f'env.VERSION = "{version}"')
    assert "every command needs approval" in run_turn(harness)[0]
    assert not list((harness.home / ".segue/confinement").iterdir())


def test_prompt_is_not_sent_if_claude_code_ignores_the_rules(create_harness):
    harness = create_harness("fake-claude-code")
    harness.append_config('env.VERSION = "9.0.0"')
    with pytest.raises(ProviderError, match=r"ignores segue's ask rules.*Install version 2\.1"):
        run_turn(harness)
    assert not harness.requests


@pytest.mark.installed_agents
@pytest.mark.parametrize(
    ("path_template", "access", "expected_text"),
    [
        (ROOT_ALIAS + "{}/.env", "none", "a command could not run"),
        ("{}/.env", "read", "a command read a hidden file"),
        ("{}/..", "write", "a command changed a file outside the workspace"),
    ],
)
def test_probe_detects_a_faulty_profile_in_the_real_codex(
    create_harness, untested_versions, monkeypatch, path_template, access, expected_text
):
    def create_faulty_sandbox(launch_config, *args, **kwargs):
        sandbox = CodexSandbox(launch_config, *args, **kwargs)
        sandbox.access_rules[path_template.format(launch_config.directory)] = access
        return sandbox

    monkeypatch.setattr(codex_probe, "CodexSandbox", create_faulty_sandbox)
    harness = create_harness("codex")
    (harness.workspace / "a").write_text("ZEBRA")
    calls = map(create_command_call, ("cat a", "echo $((6 * 7))OKAPI"))
    notice_text, questions = run_turn(harness, *calls, answers=map(Answer, "ny"))
    assert expected_text in notice_text
    assert len(questions) == 2
    assert harness.count_in_last_request("ZEBRA", "42OKAPI") == [0, 1]
