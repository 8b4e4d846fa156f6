"""Tests of a subagent's executor, in its parent's workspace and in another directory."""

import contextlib

import pytest

from segue.checkpoints import CheckpointHistory
from segue.core.events import Answer
from segue.tools.executor import ToolExecutor
from support.custom_tools import ExecutorDriver, requires_sandbox
from support.tools import create_tool_context


@pytest.fixture
def other_directory(workspace):
    (directory := workspace.parent / "other").mkdir()
    return directory


@contextlib.contextmanager
def open_child_turn(driver, directory):
    """Yield a function that calls a tool as a subagent of `driver` that works in `directory`."""
    defaults = {"sandbox": driver.context.settings.defaults.sandbox}
    context = create_tool_context(
        directory, session="child", parent=driver.context, defaults=defaults
    )
    child_executor = ToolExecutor(context, parent=driver.executor)
    child_executor.begin_turn(1, "child prompt")

    def call_tool(name, **arguments):
        return driver.loop.run(driver.run_calls((name, arguments), executor=child_executor))[0]

    try:
        yield call_tool
    finally:
        driver.loop.run(child_executor.end_turn())
        driver.loop.run(child_executor.close())


def undo_last_turn(driver, session_key, directory):
    home_directory = driver.context.workspace.home_directory
    driver.loop.run(CheckpointHistory(home_directory, session_key, str(directory)).undo_turn())


def test_child_inherits_session_approvals(workspace):
    with ExecutorDriver(workspace, Answer("s"), defaults={"yes": False}) as driver:
        assert not driver.call_tool("write_file", path="parent.txt", content="").is_error
        with open_child_turn(driver, workspace) as call_tool:
            assert not call_tool("write_file", path="child.txt", content="").is_error

    assert len(driver.frontend.questions) == 1


def test_child_follows_parent_mode_change(workspace):
    with ExecutorDriver(workspace) as driver, open_child_turn(driver, workspace) as call_tool:
        driver.executor.gate.mode = "no_edit"

        assert call_tool("write_file", path="child.txt", content="").is_error


def test_child_changes_in_parent_workspace_are_undone_with_parent_turn(workspace):
    with ExecutorDriver(workspace) as driver:
        driver.executor.begin_turn(1, "parent prompt")
        with open_child_turn(driver, workspace) as call_tool:
            assert not call_tool("write_file", path="child.txt", content="x").is_error
        driver.loop.run(driver.executor.end_turn())

        undo_last_turn(driver, driver.context.session_key, workspace)

    assert list(workspace.iterdir()) == []


def test_child_in_other_directory_writes_files_there(workspace, other_directory):
    with ExecutorDriver(workspace) as driver, open_child_turn(driver, other_directory) as call_tool:
        call_tool("write_file", path="child.txt", content="x")

    assert (other_directory / "child.txt").read_text() == "x"


def test_child_in_other_directory_runs_commands_there(workspace, other_directory):
    with ExecutorDriver(workspace) as driver, open_child_turn(driver, other_directory) as call_tool:
        assert driver.call_tool("bash", command="pwd").text == str(workspace)
        assert call_tool("bash", command="pwd").text == str(other_directory)


def test_child_in_other_directory_has_separate_checkpoints(workspace, other_directory):
    with ExecutorDriver(workspace) as driver:
        with open_child_turn(driver, other_directory) as call_tool:
            call_tool("write_file", path="from_tool.txt", content="x")
            call_tool("bash", command="touch from_command.txt")
        assert len(list(other_directory.iterdir())) == 2

        undo_last_turn(driver, "child", other_directory)

    assert list(other_directory.iterdir()) == []


def test_relative_deny_rule_applies_in_child_directory(workspace, other_directory):
    with (
        ExecutorDriver(workspace, permissions={"deny": ["write(docs/**)"]}) as driver,
        open_child_turn(driver, other_directory) as call_tool,
    ):
        assert "deny rule" in call_tool("write_file", path="docs/a", content="x").text


@requires_sandbox
def test_sandbox_confines_child_commands_to_child_directory(workspace, other_directory):
    with (
        ExecutorDriver(workspace, defaults={"sandbox": True}) as driver,
        open_child_turn(driver, other_directory) as call_tool,
    ):
        call_tool("bash", command=f"touch inside {workspace}/outside")

    assert (other_directory / "inside").exists()
    assert not (workspace / "outside").exists()


def test_child_executor_requires_child_context(workspace):
    with ExecutorDriver(workspace) as driver, pytest.raises(ValueError, match="`parent`"):
        ToolExecutor(create_tool_context(workspace), parent=driver.executor)
