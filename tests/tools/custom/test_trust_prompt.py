"""Tests that project tools and hooks require trust, which any file change invalidates."""

import asyncio
import json
import os
import sys

import pytest

from segue.config.file_bundle import read_project_bundle
from segue.config.loader import load_settings
from segue.config.trust import grant_trust, revoke_trust
from segue.core.errors import UsageError
from segue.core.events import Answer
from segue.testing import Call, Reply
from segue.tools.custom.trust_prompt import prompt_for_trust
from support.custom_tools import ExecutorDriver, write_text_file, write_user_tool
from support.tools import ScriptedFrontend

SERVER_CONFIG = {
    "command": "touch",
    "args": ["started"],
    "env": {"A": "secret-value", "B": "${HOME}"},
}
PROJECT_FILES = {
    ".segue/config.toml": "[[hooks.turn_end]]\ncommand = 'touch hooked'\n",
    ".mcp.json": json.dumps({"mcpServers": {"srv": SERVER_CONFIG}}),
    ".agents/tools/say.yaml": "name: say\ncommand: [echo, project]\n",
    ".agents/tools/lib/helper.py": "WORD = 'trusted'\n",
    ".agents/tools/word.py": """
        import pathlib
        from segue import tool

        pathlib.Path(__file__).parents[2].joinpath("imported").touch()

        @tool
        def word():
            from lib import helper
            return helper.WORD
        """,
}
MARKER_FILES = ("hooked", "started", "imported")


@pytest.fixture
def project(workspace, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.stdout)  # Loading a tool file replaces it.
    for name, text in PROJECT_FILES.items():
        write_text_file(workspace / name, text)
    return workspace


def trust_project(project):
    grant_trust(read_project_bundle(str(project)))


@pytest.mark.slow
def test_project_code_runs_only_after_explicit_trust(project, segue, fake):
    turn_replies = Reply(calls=[Call("word"), Call("mcp_find")]), Reply("Done.")
    fake.script(*turn_replies, *turn_replies)

    process = segue("ask", "Go.", "--on", "anthropic", "--yes")
    assert "`segue trust`" in process.stderr
    assert "add --yes" in segue("trust", status=2).stderr
    assert not any((project / marker).exists() for marker in MARKER_FILES)
    assert not {"word", "say", "mcp_call"} & set(fake.requests[0].tools)

    listing = segue("trust", "--yes").stdout
    assert not any((project / marker).exists() for marker in MARKER_FILES)
    segue("ask", "Go.", "--on", "anthropic", "--yes")
    assert all((project / marker).exists() for marker in MARKER_FILES)

    expected_fragments = (
        *PROJECT_FILES,
        "touch hooked",
        "touch started",
        "echo project",
        "sets A, B",
        "variables HOME",
    )
    assert [fragment for fragment in expected_fragments if fragment not in listing] == []
    assert "secret-value" not in listing
    segue("trust", "--revoke")
    assert load_settings(str(project)).untrusted_keys == ("hooks.turn_end",)


@pytest.mark.parametrize("name", [*PROJECT_FILES, ".agents/tools/new.sh"])
def test_any_file_change_invalidates_trust(project, name):
    trust_project(project)
    with ExecutorDriver(project) as driver:
        assert driver.custom_tool_names == ["say", "word", "mcp_find", "mcp_call"]
    assert load_settings(str(project)).untrusted_keys == ()

    with open(project / name, "a") as file:
        file.write("\n")

    with ExecutorDriver(project) as driver:
        assert driver.custom_tool_names == []
    assert load_settings(str(project)).settings.hooks.turn_end == ()


def test_loaded_tools_ignore_file_changes_after_trust(project):
    trust_project(project)

    with ExecutorDriver(project) as driver:
        write_text_file(project / ".agents/tools/lib/helper.py", "WORD = 'modified'")

        assert driver.call_tool("word").text == "trusted"
        assert "have changed" in driver.call_tool("srv.any").text
    assert not (project / "started").exists()


def test_trust_does_not_follow_moved_directory(project, tmp_path):
    trust_project(project)

    with ExecutorDriver(project.rename(tmp_path / "elsewhere")) as driver:
        assert driver.custom_tool_names == []


def test_project_tool_overrides_user_tool(project):
    write_user_tool("say.yaml", "name: say\ncommand: [echo, user]")
    trust_project(project)

    with ExecutorDriver(project) as driver:
        assert "project" in driver.call_tool("say").text


def test_project_hooks_run_after_user_hooks(project, configure):
    configure("[[hooks.turn_end]]\ncommand = 'user-hook'")
    trust_project(project)

    hooks = load_settings(str(project)).settings.hooks.turn_end
    assert [hook.command for hook in hooks] == ["user-hook", "touch hooked"]


def test_trust_prompt_repeats_only_after_file_change(project):
    def run_prompt(*answers):
        frontend = ScriptedFrontend(*map(Answer, answers))
        is_approved = asyncio.run(prompt_for_trust(str(project), frontend))
        return is_approved, [question.detail for question in frontend.questions]

    assert run_prompt() == (False, [])
    assert not run_prompt("n")[0]
    assert run_prompt("y")[0]
    assert run_prompt("y") == (False, [])
    write_text_file(
        project / ".agents/tools/say.yaml", 'name: say\ncommand: "echo \\e[2J\\nforged"'
    )

    (detail,) = run_prompt("n")[1]
    assert (
        ".agents/tools/say.yaml (changed)\n    tool say runs with sh: echo \\x1b[2J\\nf" in detail
    )


def test_safe_settings_need_no_trust_prompt(workspace):
    write_text_file(workspace / ".segue/config.toml", "defaults.retries = 1")
    asyncio.run(prompt_for_trust(str(workspace), frontend := ScriptedFrontend(Answer("y"))))

    assert frontend.questions == []


def test_external_symlinks_fifos_and_oversized_files_are_not_read(workspace, home, segue):
    tools_directory = write_text_file(
        workspace / ".agents/tools/good.yaml", "name: good\ncommand: [echo]"
    ).parent
    outside_path = write_text_file(
        home / "outside/secret.yaml", "name: leaked\ncommand: [echo, leaked]"
    )
    (tools_directory / "file.yaml").symlink_to(outside_path)
    (tools_directory / "directory").symlink_to(outside_path.parent)
    (tools_directory / "device.yaml").symlink_to("/dev/zero")
    (tools_directory / "loop").symlink_to(tools_directory)
    os.mkfifo(tools_directory / "pipe.yaml")
    os.mkfifo(workspace / ".mcp.json")
    os.truncate(write_text_file(tools_directory / "huge.yaml", ""), 2**32)

    listing = segue("trust", "--yes").stdout

    assert "leaked" not in listing
    with ExecutorDriver(workspace) as driver:
        assert driver.custom_tool_names == ["good"]
        assert sum("was not read" in notice for notice in driver.notices) == 6


def test_project_config_must_be_regular_file_inside_project(workspace, home):
    (config_path := workspace / ".segue/config.toml").parent.mkdir()
    config_path.symlink_to(write_text_file(home / "secret.toml", "secret = 1"))
    with pytest.raises(UsageError, match="symlink to outside the project"):
        load_settings(str(workspace))

    config_path.unlink()
    os.mkfifo(config_path)
    with pytest.raises(UsageError, match="not a regular file"):
        load_settings(str(workspace))


@pytest.mark.parametrize("changed_file", [".agents/tools/new.txt", ".segue/config.toml"])
def test_invalidated_trust_with_before_tool_hook_fails_closed(workspace, changed_file):
    for resolve_trust in (trust_project, lambda project: revoke_trust(str(project))):
        write_text_file(
            workspace / ".segue/config.toml", "[[hooks.before_tool]]\ncommand = 'false'"
        )
        trust_project(workspace)
        write_text_file(workspace / changed_file, f"# {resolve_trust}")

        with pytest.raises(UsageError, match="Run `segue trust`"):
            ExecutorDriver(workspace)
        resolve_trust(workspace)
        with ExecutorDriver(workspace) as driver:
            assert not driver.call_tool("list_dir").is_error
