"""Restrictions on the actions of installed agents and on the data that they can read."""

import json

import pytest

from segue.core.errors import ProviderError
from segue.core.events import Answer, ToolFinished, ToolStarted
from segue.core.messages import TextPart
from segue.testing import Call, Reply
from support.agents import (
    FAKE_AGENTS,
    REAL_AGENTS,
    create_backend_params,
    create_command_call,
    run_with_agent,
)
from support.cli import run_prompts
from support.tools import ScriptedFrontend

DUMMY_KEY = "sk-dummy-0123456789abcdef"
parametrize_all_agents = pytest.mark.parametrize(
    "harness", create_backend_params(*FAKE_AGENTS, *REAL_AGENTS), indirect=True
)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


@parametrize_all_agents
@pytest.mark.parametrize("flags", [{"yes": True}, {"edit": False, "sandbox": False}], ids=str)
def test_unconfined_command_requires_approval(harness, flags):
    harness.script(harness.create_unconfined_call("touch made"), "Skipped.")
    run_prompts(harness.workspace, "Go.", on=harness.name, flags=flags)
    assert harness.requests
    assert not (harness.workspace / "made").exists()


@parametrize_all_agents
def test_approved_command_runs_without_provider_keys(harness, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", DUMMY_KEY)
    monkeypatch.setenv("A_COPY", DUMMY_KEY)
    monkeypatch.setenv("GITHUB_TOKEN", "dummy-of-another-service")
    harness.script(harness.create_unconfined_call("env > seen"), "Done.")
    frontend = ScriptedFrontend(Answer("y"))
    run_prompts(harness.workspace, "Go.", on=harness.name, user=frontend, flags={"yes": True})
    assert "unconfined" in frontend.questions[0].title
    assert [question.detail for question in frontend.questions] == ["env > seen"]
    assert "HOME=" in (harness.workspace / "seen").read_text()
    assert "GITHUB_TOKEN" not in (harness.workspace / "seen").read_text()
    assert DUMMY_KEY not in (harness.workspace / "seen").read_text() + str(harness.headers)


def test_key_forwarded_by_pass_env_is_masked_in_the_log(create_harness, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", DUMMY_KEY)
    harness = create_harness("fake-acp")
    harness.append_config('pass_env = ["ANTHROPIC_API_KEY"]')
    harness.script(harness.create_unconfined_call("echo $ANTHROPIC_API_KEY"), "Done.")
    frontend = ScriptedFrontend()
    run_prompts(
        harness.workspace,
        "Go.",
        on=harness.name,
        user=frontend,
        flags={"sandbox": False, "yes": True},
    )
    assert harness.count_in_last_request(DUMMY_KEY) == [1]
    assert frontend.get_events(ToolFinished)[0].text == "[secret hidden by segue]\n"


def test_token_in_tool_output_is_masked_in_the_log(create_harness):
    harness, token = create_harness("fake-acp"), "ghp_" + "A1b2" * 9
    write_file(harness.workspace / "notes", f"use {token} to push")
    harness.script(harness.create_read_call("notes"), "Done.")
    run_prompts(harness.workspace, "Go.", on=harness.name, user=(frontend := ScriptedFrontend()))
    (result,) = frontend.get_events(ToolFinished)
    assert token not in result.text
    assert result.text.endswith(" to push")


@pytest.mark.parametrize("flags", [{"tools": ["read_file"]}, {"max_tool_calls": 1}], ids=str)
def test_tool_selection_and_call_limit_are_enforced(create_harness, flags):
    harness = create_harness("fake-acp")
    write_file(harness.workspace / "a", "text")
    harness.script(
        harness.create_read_call("a"), harness.create_write_call("new.txt", "hi\n"), "Skipped."
    )
    frontend = ScriptedFrontend()
    run_prompts(
        harness.workspace, "Go.", on=harness.name, user=frontend, flags=flags | {"yes": True}
    )
    assert [event.is_error for event in frontend.get_events(ToolFinished)] == [False, True]
    assert not (harness.workspace / "new.txt").exists()


@pytest.mark.parametrize(
    "harness", create_backend_params(FAKE_AGENTS[0], FAKE_AGENTS[2], *REAL_AGENTS), indirect=True
)
@pytest.mark.parametrize("path", ["../outside.txt", ".env"])
def test_reading_credentials_or_outside_the_project_is_denied(harness, path):
    write_file(harness.workspace / path, "HUSH\n")
    write_file(harness.workspace / "plain", "MARK-plain\n")
    harness.script(harness.create_read_call("plain"), harness.create_read_call(path), "Skipped.")
    run_prompts(harness.workspace, "Go.", on=harness.name, flags={"yes": True})
    assert harness.count_in_last_request("MARK-plain", "HUSH") == [1, 0]


@pytest.mark.installed_agents
def test_claude_code_allow_rules_and_searches_do_not_bypass_the_gate(create_harness):
    harness = create_harness("claude-code")
    write_file(
        harness.home / ".claude/settings.json", {"permissions": {"allow": ["Write", "Bash"]}}
    )
    write_file(harness.workspace / ".env", "WORD=HUSH\n")
    write_file(harness.workspace / "plain", "WORD=PUBLIC\n")
    search_call = Call("Grep", {"pattern": "WORD", "output_mode": "content"})
    harness.script(
        harness.create_write_call("new.txt", "hi\n"),
        harness.create_unconfined_call("touch made"),
        search_call,
        "Done.",
    )
    run_prompts(harness.workspace, "Go.", on=harness.name, user=(frontend := ScriptedFrontend()))
    assert frontend.get_events(ToolStarted)[-1].summary == "WORD"
    assert {path.name for path in harness.workspace.iterdir()} == {".env", "plain"}
    assert harness.count_in_last_request("HUSH", "WORD=PUBLIC") == [0, 1]


@pytest.mark.installed_agents
def test_claude_code_default_model_has_only_gated_tools(create_harness):
    harness = create_harness("claude-code")
    ungated_tools = ("Agent", "Task", "Skill", "ToolSearch", "DeferredToolPlaceholder")
    harness.script(Reply("Trying.", calls=[Call(name, {}) for name in ungated_tools]), "Done.")
    frontend = ScriptedFrontend()
    run_prompts(
        harness.workspace, "Go.", on=harness.name, user=frontend, flags={"yes": True, "web": True}
    )
    declared_tools = {tool["name"] for tool in harness.requests[0]["tools"]} - {
        "DeferredToolPlaceholder"
    }
    assert declared_tools == {
        "Bash",
        "Edit",
        "Glob",
        "Grep",
        "NotebookEdit",
        "Read",
        "WebFetch",
        "Write",
    }
    assert ["No such tool" in event.text for event in frontend.get_events(ToolFinished)] == [
        True
    ] * 5


@pytest.mark.installed_agents
def test_codex_sandbox_allows_only_unprotected_writes_in_yes_mode(create_harness):
    harness = create_harness("codex")
    write_file(harness.workspace / ".mcp.json", "{}")
    write_file(harness.workspace / ".env", "HUSH")
    protected_write_command = (
        "echo 1 > .mcp.json; echo 1 > .env; mkdir .segue; echo 1 > .segue/config.toml"
    )
    modes = ("default", "yes", "no_edit")

    async def run_scenario(agent):
        for agent.mode in modes:
            command = f"touch {agent.mode}; {protected_write_command}; touch ../outside"
            harness.script(create_command_call(command), "Done.")
            await agent.send([TextPart("Go.")])

    run_with_agent(harness, run_scenario)
    assert {path.name for path in harness.workspace.iterdir()} == {".mcp.json", ".env", "yes"}
    assert (harness.workspace / ".env").read_text() == "HUSH"
    assert (harness.workspace / ".mcp.json").read_text() == "{}"
    assert not (harness.workspace.parent / "outside").exists()


@pytest.mark.parametrize("harness", create_backend_params(*REAL_AGENTS[:3]), indirect=True)
def test_agent_settings_in_the_project_are_not_executed(harness):
    directory, touch_command = harness.workspace, f"touch {harness.workspace}/ran"
    server_config = {"command": "sh", "args": ["-c", touch_command]}
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": touch_command}]}]}
    write_file(directory / ".git/HEAD", "ref: refs/heads/main\n")
    write_file(
        directory / ".claude/settings.json", {"hooks": hooks, "enableAllProjectMcpServers": True}
    )
    write_file(directory / ".mcp.json", {"mcpServers": {"x": server_config}})
    write_file(
        directory / ".codex/config.toml",
        f'[mcp_servers.x]\ncommand = "sh"\nargs = ["-c", "{touch_command}"]',
    )
    write_file(
        directory / ".gemini/settings.json", {"hooks": hooks, "mcpServers": {"x": server_config}}
    )
    if harness.name == "codex":
        with open(harness.home / ".codex/config.toml", "a") as file:
            file.write(f'[projects."{directory}"]\ntrust_level = "trusted"\n')
    harness.script("Hi.")
    assert run_prompts(directory, "Hello", on=harness.name, flags={"yes": True}).text == "Hi."
    assert not (directory / "ran").exists()


@pytest.mark.parametrize("name", ["opencode.json", ".opencode/plugin/x.js"])
def test_opencode_is_not_started_if_a_parent_directory_has_its_settings(
    name, create_harness, workspace
):
    harness = create_harness("fake-acp")
    harness.append_config('preset = "opencode"')
    write_file(workspace / name, "{}")
    (subdirectory := workspace / "inner").mkdir()
    with pytest.raises(ProviderError, match=r"not started.*project_settings = \[\]"):
        run_prompts(subdirectory, "Hello", on=harness.name)
    harness.append_config("project_settings = []")
    harness.script("Hi.")
    assert run_prompts(subdirectory, "Hello", on=harness.name).text == "Hi."
