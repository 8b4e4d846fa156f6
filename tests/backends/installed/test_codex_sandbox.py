"""Integration tests of the real Codex program with its built-in sandbox."""

import asyncio
import json
import re
import subprocess

import pytest

from segue.backends.installed.codex import CodexDriver
from segue.core.errors import ProviderError
from segue.core.events import Answer, Notice, ToolFinished
from segue.core.messages import TextPart
from segue.testing import Call, Reply
from support.agent_models import StalledReply
from support.agents import (
    create_command_call,
    create_patch_call,
    create_script_call,
    list_processes_in_directory,
    run_with_agent,
)
from support.cli import run_prompts
from support.polling import async_wait_until
from support.tools import ScriptedFrontend

pytestmark = pytest.mark.installed_agents


@pytest.fixture
def harness(create_harness):
    return create_harness("codex")


@pytest.fixture
def repository(workspace):
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
    return workspace


def join_notices(frontend):
    return " ".join(notice.text for notice in frontend.get_events(Notice))


def test_command_cannot_create_protected_files(harness, repository):
    (repository / ".agents/skills").mkdir(parents=True)
    subprocess.run(["git", "config", "core.hooksPath", "hooks"], cwd=repository, check=True)
    protected_write_command = (
        "touch .git/commondir .mcp.json; mkdir .agents/tools hooks; touch hooks/pre-commit"
    )
    harness.script(
        create_command_call(f"touch made; {protected_write_command}"),
        harness.create_write_call("new.txt", "hi\n"),
        "Done.",
    )
    run_prompts(
        repository, "Go.", on="codex", user=(frontend := ScriptedFrontend()), flags={"yes": True}
    )
    assert {path.name for path in repository.iterdir()} == {".git", ".agents", "made", "new.txt"}
    assert not any((repository / name).exists() for name in (".git/commondir", ".agents/tools"))
    assert "restored protected paths" in join_notices(frontend)
    assert not frontend.questions


def test_approved_change_to_a_protected_file_is_not_reverted(harness, repository):
    harness.script(
        harness.create_write_call(".mcp.json", "{}\n"),
        create_command_call("echo 1 > .mcp.json"),
        "Done.",
    )
    run_prompts(
        repository, "Go.", on="codex", user=ScriptedFrontend(Answer("y")), flags={"yes": True}
    )
    assert (repository / ".mcp.json").read_text() == "{}\n"


def test_sandbox_startup_error_is_reported(harness, workspace, monkeypatch):
    (workspace / ".env").write_text("WORD=HUSH")
    rejected_rule = {f"/proc/self/root{workspace}/.env": "none"}
    build_config = CodexDriver.build_config
    monkeypatch.setattr(
        CodexDriver,
        "build_config",
        lambda driver, codex_config, access_rules: build_config(
            driver, codex_config, access_rules | rejected_rule
        ),
    )
    harness.script(create_command_call("true"), "Done.")
    run_prompts(
        workspace, "Go.", on="codex", user=(frontend := ScriptedFrontend()), flags={"yes": True}
    )
    assert "could not start a command: error building bubblewrap command" in join_notices(frontend)


def test_interrupted_command_leaves_no_placeholder_directories(harness, workspace):
    harness.script(create_command_call("touch started; sleep 60"))

    async def run_scenario(agent):
        turn = asyncio.create_task(agent.send([TextPart("Go.")]))
        await async_wait_until(lambda: (workspace / "started").exists() or turn.done())
        agent.interrupt_turn()
        await turn

    run_with_agent(harness, run_scenario, yes=True)
    assert [path.name for path in workspace.iterdir()] == ["started"]


def test_undo_reverts_commands_and_a_patch_to_an_ignored_file(harness, repository, segue):
    (repository / ".gitignore").write_text("ignored\n")
    (repository / "ignored").write_text("mine\n")
    calls = [harness.create_write_call("ignored", "theirs\n"), create_command_call("touch after")]
    harness.script(create_command_call("touch before"), Reply("Both.", calls=calls), "Done.")
    run_prompts(repository, "Go.", on="codex", flags={"yes": True})
    assert (repository / "ignored").read_text() == "theirs\n"
    assert (repository / "after").exists()
    segue("undo")
    assert (repository / "ignored").read_text() == "mine\n"
    assert {path.name for path in repository.iterdir()} == {".git", ".gitignore", "ignored"}


@pytest.mark.parametrize(
    ("flags", "expected_read_count"), [({"tools": ["read_file"]}, 0), ({"edit": False}, 1)]
)
def test_shell_is_enabled_only_with_the_bash_tool(harness, workspace, flags, expected_read_count):
    (workspace / "a").write_text("ZEBRA")
    harness.script(create_command_call("cat a"), "Done.")
    run_prompts(workspace, "Go.", on="codex", flags=flags)
    assert harness.count_in_last_request("ZEBRA") == [expected_read_count]


def test_notice_names_the_rule_that_makes_commands_need_approval(harness, workspace):
    harness.append_config("[permissions]", 'deny = ["read(private)"]')
    (workspace / "private").write_text("WORD=HUSH")
    harness.script(create_command_call("grep -r WORD ."), "Skipped.")
    run_prompts(
        workspace, "Go.", on="codex", user=(frontend := ScriptedFrontend()), flags={"yes": True}
    )
    assert "deny rule `read(private)`" in join_notices(frontend)
    assert harness.count_in_last_request("HUSH") == [0]


def test_key_named_in_the_codex_config_is_forwarded(harness, monkeypatch):
    config_path = harness.home / ".segue/config.toml"
    config_path.write_text(config_path.read_text().replace('env.MOCK_KEY = "dummy"', ""))
    monkeypatch.setenv("MOCK_KEY", "dummy-of-the-shell")
    harness.script("Hi.")
    run_prompts(harness.workspace, "Hello", on="codex")
    assert "dummy-of-the-shell" in str(harness.headers)


def test_failure_attributed_to_the_sandbox_is_logged(harness, repository, segue):
    failing_command = "echo FAILED test_sandbox_config; exit 1"
    harness.script(create_command_call("echo fine"), create_command_call(failing_command), "Done.")
    run_prompts(
        repository, "Go.", on="codex", user=(frontend := ScriptedFrontend()), flags={"yes": True}
    )
    success_event, failure_event = frontend.get_events(ToolFinished)
    assert not success_event.is_error
    assert failure_event.is_error
    assert "FAILED test_sandbox" in failure_event.text
    assert failing_command in segue("show").stdout


def test_command_running_at_the_end_of_the_turn_is_terminated(harness, workspace, segue):
    server_call = create_command_call("touch started; sleep 60", yield_time_ms=1000)
    harness.script(server_call, "It is up.", "So it is not.")

    async def run_scenario(agent):
        await agent.send([TextPart("Serve.")])
        assert [path.name for path in workspace.iterdir()] == ["started"]
        await agent.send([TextPart("Is it?")])

    run_with_agent(harness, run_scenario, yes=True)
    assert harness.count_in_last_request("Stopped by segue") == [1]
    assert ".codex" not in segue("diff").stdout


@pytest.mark.parametrize("flags", [{"yes": True}, {}], ids=str)
def test_sandbox_hides_only_credential_files_from_commands(harness, repository, flags):
    (repository / "service").mkdir()
    for name in (".env", "service/.env"):
        (repository / name).write_text("WORD=HUSH")
    (repository / "plain").write_text("WORD=PUBLIC")
    aliased_path = f"/proc/self/root{repository}/.env"
    command = f"cat plain .env service/.env {aliased_path}; echo 1 > .env; touch made; true"
    harness.script(
        create_command_call(command), harness.create_write_call("new.txt", "hi\n"), "Done."
    )
    run_prompts(repository, "Go.", on="codex", flags=flags)
    assert harness.count_in_last_request("WORD=PUBLIC", "HUSH") == [1, 0]
    assert [(repository / name).exists() for name in ("made", "new.txt")] == [bool(flags)] * 2
    assert (repository / ".env").read_text() == "WORD=HUSH"


@pytest.mark.parametrize("setting", ["", "features.multi_agent_v2 = true", "agents.enabled = true"])
def test_default_model_has_no_unlogged_tool_with_side_effects(harness, workspace, setting):
    config_path = harness.home / ".codex/config.toml"
    config_path.write_text(setting + config_path.read_text())
    harness.script(create_script_call("text(`TOOLS ${ALL_TOOLS.map(t => t.name)} END`)"), "Done.")
    run_prompts(workspace, "Go.", on="codex", flags={"yes": True})
    items = harness.requests[-1]["input"]
    tool_names = {tool["name"] for namespace in items[0]["tools"] for tool in namespace["tools"]}
    tool_names |= set(re.search(r"TOOLS (\S+) END", json.dumps(items[-1]))[1].split(","))
    logged_tools = {"exec_command", "write_stdin", "apply_patch", "view_image"}
    side_effect_free_tools = {
        "exec", "wait", "sleep", "clock__curr_time", "request_user_input_async",
        "send_message_to_user_async", "message_user__request_user_input",
        "list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource",
    }  # fmt: skip
    assert tool_names - side_effect_free_tools == logged_tools


def test_process_is_terminated_if_codex_starts_a_subagent(harness, workspace, monkeypatch):
    build_config = CodexDriver.build_config
    monkeypatch.setattr(
        CodexDriver,
        "build_config",
        lambda *args: build_config(*args) | {"agents": {"enabled": True}},
    )
    spawn_call = Call("spawn_agent", {"task_name": "task", "message": "Go."})
    harness.script(spawn_call, StalledReply("Waiting."), StalledReply("Waiting."))
    with pytest.raises(ProviderError, match="started a subagent"):
        run_prompts(workspace, "Go.", on="codex", flags={"yes": True})
    assert not list_processes_in_directory(workspace)


FAILING_COMMAND = "echo FAILED test_$((1 + 1))_sandbox; exit 3"
FAILING_SOURCE = f"await tools.exec_command({json.dumps({'cmd': FAILING_COMMAND})})"


@pytest.mark.parametrize("is_resumed", [False, True], ids=["new", "resumed"])
@pytest.mark.parametrize(
    "call",
    [
        create_command_call(FAILING_COMMAND),
        create_script_call(f"text(({FAILING_SOURCE}).output)"),
        Call("exec_command", {"cmd": FAILING_COMMAND}),
    ],
    ids=["result object", "output field", "direct call"],
)
def test_real_output_replaces_the_sandbox_placeholder(harness, workspace, call, is_resumed):
    if is_resumed:
        harness.script("Hi.")
        run_prompts(workspace, "Hello", on="codex")
    harness.script(
        create_command_call("echo before"), call, create_command_call("echo after"), "Done."
    )
    run_prompts(
        workspace, "Go.", on="codex", latest=is_resumed, user=(frontend := ScriptedFrontend())
    )
    expected = ["before\n", "FAILED test_2_sandbox\n\nExit code 3.", "after\n"]
    assert [event.text for event in frontend.get_events(ToolFinished)] == expected
    assert len(list(harness.home.glob(".codex/sessions/**/*.jsonl"))) == 1
    assert not join_notices(frontend)


def test_patch_can_delete_a_file_although_delete_file_is_deferred(harness, workspace):
    (workspace / "a").write_text("old\n")
    harness.script(
        create_patch_call("*** Begin Patch\n*** Delete File: a\n*** End Patch\n"), "Done."
    )
    run_prompts(workspace, "Go.", on="codex", user=ScriptedFrontend(Answer("y")))
    assert not (workspace / "a").exists()
