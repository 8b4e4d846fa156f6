"""Tests of the gates that `PermissionGate.create_child` creates for subagents."""

import asyncio

import pytest

from segue.core.events import Answer
from support.gate import GateDriver, make_command_call, make_read_call, make_write_call
from support.tools import ScriptedFrontend


@pytest.fixture
def child_directory(workspace):
    directory = workspace.parent / "child"
    directory.mkdir()
    return directory


def test_child_can_write_in_its_workspace(workspace, child_directory):
    child = GateDriver(workspace, yes=True).create_child(child_directory)
    assert child.get_verdict(make_write_call(child_directory / "a")) == "allow"


@pytest.mark.parametrize("make_call", [make_read_call, make_write_call])
def test_parent_workspace_is_outside_child_scope(workspace, child_directory, make_call):
    child = GateDriver(workspace, yes=True).create_child(child_directory)
    assert child.get_verdict(make_call(workspace / "a")) == "ask"


def test_child_workspace_is_outside_parent_scope(workspace, child_directory):
    parent = GateDriver(workspace, yes=True)
    parent.create_child(child_directory)
    assert parent.get_verdict(make_write_call(child_directory / "a")) == "ask"


def test_command_operands_resolve_against_child_workspace(workspace, child_directory):
    (child_directory / ".env").touch()
    child = GateDriver(workspace, yes=True).create_child(child_directory)
    assert child.get_verdict(make_command_call("cat .env")) == "ask"


@pytest.mark.parametrize(
    ("mode", "expected_verdict"), [("no_edit", "deny"), ("default", "ask"), ("yes", "allow")]
)
@pytest.mark.parametrize("can_parent_edit", [False, True])
def test_child_follows_later_mode_change_of_parent(
    workspace, can_parent_edit, mode, expected_verdict
):
    parent = GateDriver(workspace, edit=can_parent_edit)
    child = parent.create_child(workspace)
    parent.gate.mode = mode
    assert child.get_verdict(make_write_call(workspace / "a")) == expected_verdict


def test_read_only_child_cannot_write_under_yes_mode(workspace):
    child = GateDriver(workspace, yes=True).create_child(workspace, can_edit=False)
    assert child.get_verdict(make_write_call(workspace / "a")) == "deny"


def test_descendant_of_read_only_child_is_read_only(workspace):
    child = GateDriver(workspace, yes=True).create_child(workspace, can_edit=False)
    assert child.create_child(workspace).gate.mode == "no_edit"


@pytest.mark.parametrize(("can_edit", "expected"), [(False, "no_edit"), (True, "default")])
def test_child_cannot_escalate_its_mode(workspace, can_edit, expected):
    child = GateDriver(workspace).create_child(workspace, can_edit=can_edit)
    child.gate.mode = "yes"
    assert child.gate.mode == expected


def test_restricting_child_mode_does_not_affect_parent(workspace):
    parent = GateDriver(workspace, yes=True)
    child = parent.create_child(workspace)
    child.gate.mode = "no_edit"
    assert child.gate.mode == "no_edit"
    assert parent.gate.mode == "yes"


def test_parent_approval_applies_to_existing_child(workspace, child_directory):
    parent = GateDriver(workspace, "s")
    child = parent.create_child(child_directory)
    parent.authorize_call(make_command_call("pytest"))
    assert child.get_verdict(make_command_call("pytest -x")) == "allow"


def test_child_approval_applies_to_parent(workspace, child_directory):
    parent = GateDriver(workspace, "s")
    parent.create_child(child_directory).authorize_call(make_command_call("pytest"))
    assert parent.get_verdict(make_command_call("pytest -x")) == "allow"


def test_command_rule_applies_to_child(workspace, child_directory):
    child = GateDriver(workspace, yes=True, deny=["bash(git push)"]).create_child(child_directory)
    assert child.get_verdict(make_command_call("git push")) == "deny"


def test_relative_deny_rule_applies_in_both_workspaces(workspace, child_directory):
    child = GateDriver(workspace, deny=["read(data/**)"]).create_child(child_directory)
    assert child.get_verdict(make_read_call(child_directory / "data/a")) == "deny"
    assert child.get_verdict(make_read_call(workspace / "data/a")) == "deny"


def test_relative_allow_rule_applies_only_in_child_workspace(workspace, child_directory):
    child = GateDriver(workspace, allow=["write(src/**)"]).create_child(child_directory)
    assert child.get_verdict(make_write_call(child_directory / "src/a")) == "allow"
    assert child.get_verdict(make_write_call(workspace / "src/a")) == "ask"


def test_later_symlink_does_not_redirect_inherited_allow_rule(workspace, child_directory, home):
    link = workspace.parent / "link"
    parent = GateDriver(workspace, allow=[f"write({link}/**)"])
    link.symlink_to(home)
    assert parent.create_child(child_directory).get_verdict(make_write_call(home / "a")) == "ask"


def test_relative_allowed_path_stays_relative_to_parent(workspace, child_directory):
    child = GateDriver(workspace, allow_read_paths=["docs"]).create_child(child_directory)
    assert child.get_verdict(make_read_call(workspace / "docs/a")) == "allow"


def test_parent_hooks_stay_protected_from_child(workspace, child_directory):
    (workspace / ".git").mkdir()
    (workspace / ".git/config").write_text("[core]\n\thooksPath = hooks\n")
    child = GateDriver(workspace, yes=True, allow_write_paths=["."]).create_child(child_directory)
    assert child.get_verdict(make_write_call(workspace / "hooks/pre-commit")) == "ask"


def test_child_prompts_through_its_frontend(workspace):
    parent, frontend = GateDriver(workspace), ScriptedFrontend(Answer("y"))
    gate = parent.gate.create_child(parent.context.workspace, True, frontend=frontend)
    asyncio.run(gate.authorize_call(*make_command_call("make")))
    assert len(frontend.questions) == 1


def test_child_command_needs_approval_if_its_sandbox_is_unavailable(workspace):
    async def is_sandboxed():
        return False

    driver = GateDriver(workspace, yes=True)
    driver.gate = driver.gate.create_child(
        driver.context.workspace, True, is_sandboxed=is_sandboxed
    )
    assert driver.get_verdict(make_command_call("make")) == "ask"
