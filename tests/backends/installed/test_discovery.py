"""Discovery of installed agents, for `segue agents` and for default target selection."""

import asyncio

import pytest

from segue.agent.target_selection import list_ready_targets
from segue.backends.installed.discovery import discover_agents
from segue.commands.reports.agents import format_agents
from segue.config.loader import load_settings
from segue.testing import Reply
from support.agents import REAL_AGENTS, create_backend_params


def create_program(directory, name, script="exit 0"):
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)


@pytest.fixture
def bin_directory(home, monkeypatch):
    """Return a directory that is the only entry in PATH."""
    monkeypatch.setenv("PATH", str(home / "bin"))
    return home / "bin"


def test_discovery_reports_the_state_of_each_agent(create_harness, bin_directory, workspace):
    create_harness("fake-claude-code")
    harness = create_harness("fake-codex")
    command = load_settings(str(workspace)).settings.servers[harness.name].command
    for protocol in ("claude-code", "codex", "acp"):
        harness.append_config(f"[servers.out-{protocol}]", f"protocol = '{protocol}'")
        harness.append_config(f"command = {[*command[:-1], protocol]}")
    create_program(bin_directory, "agy", "echo too old >&2; exit 2")
    create_program(bin_directory, "opencode")
    create_program(bin_directory, "aider")
    agents = {
        agent.name: agent
        for agent in asyncio.run(discover_agents(load_settings(str(workspace)).settings))
    }
    assert {name: agent.state for name, agent in agents.items() if agent.program} == {
        "antigravity": "failed",
        "opencode": "installed",
        "fake-claude-code": "signed in",
        "fake-codex": "signed in",
        "out-claude-code": "signed out",
        "out-codex": "signed out",
        "out-acp": "signed out",
        "aider": "installed",
    }
    assert "too old" in agents["antigravity"].note
    assert ("aider", "installed", "no", "") in format_agents([*agents.values()]).rows


@pytest.mark.parametrize("harness", create_backend_params(*REAL_AGENTS[:3]), indirect=True)
def test_real_agent_without_an_account_is_signed_out(harness, bin_directory, workspace):
    config_path = harness.home / ".segue/config.toml"
    lines = config_path.read_text().splitlines()
    config_path.write_text("\n".join(line for line in lines if "dummy" not in line))
    (harness.home / ".codex/config.toml").unlink(missing_ok=True)
    agents = {
        agent.name: agent
        for agent in asyncio.run(discover_agents(load_settings(str(workspace)).settings))
    }
    assert agents[harness.name].state == "signed out"


@pytest.mark.slow
def test_signed_in_agent_takes_precedence_over_a_local_server(
    create_harness, bin_directory, fake, segue, workspace, monkeypatch
):
    harness = create_harness("fake-acp")
    harness.script("From the agent.")
    settings = load_settings(str(workspace)).settings
    for name in settings.secret_variables:
        monkeypatch.delenv(name, raising=False)
    assert segue("ask", "Hello").stdout == "From the agent.\n"
    ready_servers = [target.origin.server for target in asyncio.run(list_ready_targets(settings))]
    assert ready_servers[:2] == [harness.name, "ollama"]


def test_no_agent_is_started_if_an_api_key_is_set(bin_directory, fake, segue, home):
    create_program(bin_directory, "claude", f"echo > {home}/started")
    fake.script(Reply("From the API."))
    assert segue("ask", "Hello").stdout == "From the API.\n"
    assert not (home / "started").exists()


def test_agent_program_inside_the_project_is_not_executed(segue, workspace):
    create_program(workspace / "bin", "claude", f"echo > {workspace}/started")
    result = segue("ask", "Hi", "--on", "claude-code", env={"PATH": f"{workspace}/bin"}, status=2)
    assert "not found outside the project" in result.stderr
    assert not (workspace / "started").exists()
