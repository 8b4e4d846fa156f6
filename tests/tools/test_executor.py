import asyncio

from segue import tool
from segue.core.events import Answer, ToolOutput
from segue.tools.custom.python_tool import create_python_tools
from support.custom_tools import ExecutorDriver, write_user_tool


def test_on_action_is_called_only_for_successful_calls(workspace):
    with ExecutorDriver(workspace) as driver:
        driver.executor.on_action = (actions := []).append
        driver.call_tool("read_file", path="missing")
        driver.call_tool("list_dir")

    assert [action.read_paths for action in actions] == [(str(workspace),)]


def record_execution_order(workspace, *tool_names):
    """Call `tool_names` (`read` or `mutate`) in one round; return the start and end events."""
    log = []

    async def record_call(label: str):
        log.append(f"start {label}")
        await asyncio.sleep(0.05)
        log.append(f"end {label}")

    functions = tool("read", read_only=True)(record_call), tool("mutate")(record_call)
    calls = [(name, {"label": str(index)}) for index, name in enumerate(tool_names)]
    with ExecutorDriver(
        workspace, create_extra_tools=lambda context: create_python_tools(context, functions)
    ) as driver:
        driver.loop.run(driver.run_calls(*calls))
    return log


def test_mutating_calls_run_exclusively_in_call_order(workspace):
    log = record_execution_order(workspace, "read", "mutate", "mutate", "read")

    assert log == [f"{event} {index}" for index in range(4) for event in ("start", "end")]


def test_read_only_calls_run_concurrently(workspace):
    second_call_event = asyncio.Event()

    @tool(read_only=True)
    async def wait_for_event():
        return await asyncio.wait_for(second_call_event.wait(), 10)

    @tool(read_only=True)
    async def set_event():
        second_call_event.set()

    functions = wait_for_event, set_event
    with ExecutorDriver(
        workspace, create_extra_tools=lambda context: create_python_tools(context, functions)
    ) as driver:
        results = driver.loop.run(driver.run_calls(("wait_for_event", {}), ("set_event", {})))

    assert results[0].text == "True"


def test_live_output_of_concurrent_calls_has_each_call_id(workspace):
    write_user_tool("a.yaml", "{name: a, read_only: true, command: [echo, first]}")
    write_user_tool("b.yaml", "{name: b, read_only: true, command: [echo, second]}")

    with ExecutorDriver(workspace) as driver:
        driver.loop.run(driver.run_calls(("a", {}), ("b", {})))

    outputs = {event.id: event.text for event in driver.frontend.get_events(ToolOutput)}
    assert outputs == {"0": "first\n", "1": "second\n"}


def test_ask_user_question_has_call_id(workspace):
    with ExecutorDriver(workspace, Answer("o", "yes")) as driver:
        driver.loop.run(driver.run_calls(("list_dir", {}), ("ask_user", {"question": "Go?"})))

    assert driver.frontend.questions[0].call_id == "1"


def test_max_result_bytes_truncates_result(workspace):
    (workspace / "large.txt").write_text("line\n" * 1000)

    with ExecutorDriver(workspace) as driver:
        call = "read_file", {"path": "large.txt"}
        (result,) = driver.loop.run(driver.run_calls(call, max_result_bytes=500))

    assert len(result.text) < 1000


def test_no_edit_excludes_file_editing_and_repository_changing_tools(workspace):
    with ExecutorDriver(workspace, defaults={"edit": False}) as driver:
        availability = driver.executor.tool_availability

    assert {tool.name for tool, reason in availability if reason == "--no-edit"} == {
        *("write_file", "edit_file", "apply_patch", "delete_file"),
        *("git_add", "git_commit", "git_create_branch", "git_checkout", "git_restore"),
    }
