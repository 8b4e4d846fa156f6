import pytest

from segue.core.events import ToolStarted
from segue.testing import Reply
from support.cli import run_prompts
from support.custom_tools import ExecutorDriver


@pytest.fixture
def driver(workspace):
    (workspace / ".git").mkdir()
    with ExecutorDriver(workspace) as driver:
        yield driver


def get_declared_parameters(driver):
    return {
        spec.name: set(spec.parameters["properties"])
        for spec in driver.executor.get_declared_specs(None)
    }


def test_deferred_tools_are_not_declared(driver):
    assert not {"todo", "file_info", "git_commit"} & get_declared_parameters(driver).keys()


def test_task_is_declared_once_subagents_are_configured(fake, workspace, configure):
    configure("[subagents]\nedit = true")
    fake.script(Reply("Done."))

    run_prompts(workspace, "Go")

    assert "task" in [tool["name"] for tool in fake.requests[0].body["tools"]]


def test_deferred_parameters_are_not_declared(driver):
    assert "encoding" not in get_declared_parameters(driver)["read_file"]


def test_call_tool_lists_all_deferred_tools_and_parameters(driver):
    declared_parameters = get_declared_parameters(driver)

    signatures = dict(
        line.split("(", 1) for line in driver.call_tool("call_tool").text.splitlines()
    )

    for name, tool in driver.executor.tools.items():
        for parameter in tool.spec.parameters.get(
            "properties", {}
        ).keys() - declared_parameters.get(name, ()):
            assert parameter in signatures[name]
        assert name in declared_parameters or name in signatures


def test_deferred_tool_is_callable_by_name(driver):
    assert driver.call_tool("todo", tasks=[{"text": "alpha"}]).text == "[ ] alpha"


@pytest.mark.parametrize(
    "arguments",
    [{"arguments": '{"file_path": "f"}'}, {"arguments": {"path": "f"}}, {"path": "f"}],
)
def test_call_tool_event_reports_target_tool(driver, workspace, arguments):
    (workspace / "f").touch()

    result = driver.call_tool("call_tool", name="file_info", **arguments)

    (event,) = driver.frontend.get_events(ToolStarted)
    assert event.name == "file_info"
    assert event.arguments == {"path": "f"}
    assert result.name == "file_info"
    assert not result.is_error


def test_call_tool_applies_permission_rules_of_target_tool(workspace):
    (workspace / "f").touch()
    with ExecutorDriver(workspace, permissions={"deny": ["delete_file"]}) as driver:
        result = driver.call_tool("call_tool", name="delete_file", arguments='{"path": "f"}')

    assert "deny rule" in result.text
    assert (workspace / "f").exists()


def test_call_tool_rejects_excluded_tool(workspace):
    with ExecutorDriver(workspace, defaults={"edit": False}) as driver:
        assert (
            "There is no tool" in driver.call_tool("call_tool", name="delete_file", path="f").text
        )


def test_call_tool_rejects_truncated_arguments(driver):
    assert driver.call_tool("call_tool", name="bash", arguments='{"command": "echo h').is_error


def test_explicitly_selected_tools_declare_all_parameters(workspace):
    with ExecutorDriver(workspace, defaults={"tools": ["read_file", "todo"]}) as driver:
        declared_parameters = get_declared_parameters(driver)

    assert declared_parameters.keys() == {"read_file", "todo"}
    assert "encoding" in declared_parameters["read_file"]
