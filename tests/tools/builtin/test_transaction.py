import asyncio
import os
import subprocess
import sys

import pytest

from segue.checkpoints import CheckpointHistory
from segue.core.errors import ToolError
from segue.host.locks import try_lock_all
from segue.tools.builtin import transaction
from segue.tools.builtin.write import EditFileTool, WriteFileTool
from support.custom_tools import ExecutorDriver
from support.file_tools import call_tool, prepare_call
from support.tools import create_tool_context

EDIT_ARGUMENTS = {"path": "f", "old_string": "one", "new_string": "1"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")


@pytest.fixture
def file(workspace):
    (workspace / "f").write_text("one\ntwo\n")
    return workspace / "f"


@pytest.fixture
def tool(workspace):
    return EditFileTool(create_tool_context(workspace))


def run_once_before(monkeypatch, owner, name, callback):
    """Call `callback` immediately before the next call of the attribute `name` of `owner`."""
    original_function = getattr(owner, name)

    def call_after_callback(*args, **keywords):
        monkeypatch.setattr(owner, name, original_function)
        callback()
        return original_function(*args, **keywords)

    monkeypatch.setattr(owner, name, call_after_callback)


def append_text(file, text):
    with file.open("a") as stream:
        stream.write(text)


def undo_turn(driver):
    driver.loop.run(driver.executor.end_turn())
    return driver.loop.run(
        CheckpointHistory(
            driver.context.workspace.home_directory, "s1", driver.context.workspace.directory
        ).undo_turn()
    )


def test_approved_edit_is_reapplied_after_change_to_other_lines(tool, file):
    _, run_call = prepare_call(tool, **EDIT_ARGUMENTS)
    file.write_text("zero\none\n2\n")
    output = run_call()
    assert file.read_text() == "zero\n1\n2\n"
    assert "at line 2" in output.value
    assert " zero\n-one\n+1\n" in output.diff


def test_edit_is_not_reapplied_to_unapproved_lines(tool, file):
    _, run_call = prepare_call(tool, **EDIT_ARGUMENTS, replace_all=True)
    file.write_text("one\none\n")
    with pytest.raises(ToolError, match="after the call was planned"):
        run_call()


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_concurrent_append_is_preserved(tool, file, monkeypatch, function_name):
    run_once_before(monkeypatch, os, function_name, lambda: append_text(file, "three\n"))
    call_tool(tool, **EDIT_ARGUMENTS)
    assert file.read_text() == "1\ntwo\nthree\n"


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_concurrent_overwrite_is_preserved(tool, file, monkeypatch, function_name):
    run_once_before(monkeypatch, os, function_name, lambda: file.write_text("zero\none\n"))
    call_tool(tool, **EDIT_ARGUMENTS)
    assert file.read_text() == "zero\n1\n"
    assert os.listdir(file.parent) == ["f"]


def test_concurrent_rename_over_file_is_preserved(tool, file, monkeypatch):
    (replacement_path := file.with_name("replacement")).write_text("zero\none\n")
    run_once_before(monkeypatch, os, "fsync", lambda: replacement_path.rename(file))
    call_tool(tool, **EDIT_ARGUMENTS)
    assert file.read_text() == "zero\n1\n"


def test_concurrently_created_file_is_not_replaced(workspace, monkeypatch):
    run_once_before(monkeypatch, os, "fsync", lambda: (workspace / "f").write_text("theirs"))
    with pytest.raises(ToolError, match="after the call was planned"):
        call_tool(WriteFileTool(create_tool_context(workspace)), path="f", content="mine")
    assert (workspace / "f").read_text() == "theirs"


@linux_only
@pytest.mark.parametrize("new_text", ["1", "uno", "number one"])
def test_open_file_descriptor_can_append_after_edit(tool, file, monkeypatch, new_text):
    with file.open("ab", buffering=0) as log_file:
        run_once_before(monkeypatch, os, "fsync", lambda: log_file.write(b"three\n"))
        call_tool(tool, **EDIT_ARGUMENTS | {"new_string": new_text})
        log_file.write(b"four\n")
    assert file.read_text() == f"{new_text}\ntwo\nthree\nfour\n"
    assert os.listdir(file.parent) == ["f"]


def test_waiting_for_the_lock_does_not_block_the_event_loop(tool, file):
    async def release_lock_during_call():
        with try_lock_all([str(file.parent)]):
            tool.create_action(args := tool.parse_arguments(EDIT_ARGUMENTS))
            task = asyncio.create_task(tool.run(args, None))
            await asyncio.sleep(0.02)
            assert file.read_text() == "one\ntwo\n"
        await task

    asyncio.run(release_lock_during_call())
    assert file.read_text() == "1\ntwo\n"


def test_lock_acquisition_times_out(tool, file, monkeypatch):
    monkeypatch.setattr(transaction, "LOCK_TIMEOUT_SECONDS", 0.01)
    with try_lock_all([str(file.parent)]), pytest.raises(ToolError, match="Nothing was changed"):
        call_tool(tool, **EDIT_ARGUMENTS)


def test_undo_preserves_change_between_checkpoint_and_write(file, monkeypatch):
    run_once_before(monkeypatch, transaction, "try_lock_all", lambda: file.write_text("one\n2\n"))
    with ExecutorDriver(file.parent) as driver:
        driver.call_tool("edit_file", **EDIT_ARGUMENTS)
        assert file.read_text() == "1\n2\n"
        undo_turn(driver)
    assert file.read_text() == "one\n2\n"


def test_undo_preserves_concurrent_append(file, monkeypatch):
    with ExecutorDriver(file.parent) as driver:
        driver.call_tool("write_file", path="other", content="x")
        run_once_before(monkeypatch, os, "replace", lambda: append_text(file, "three\n"))
        driver.call_tool("edit_file", **EDIT_ARGUMENTS)
        undo_turn(driver)
    assert file.read_text().endswith("two\nthree\n")


def test_undo_preserves_concurrent_change_that_failed_the_call(file, monkeypatch):
    with ExecutorDriver(file.parent) as driver:
        driver.call_tool("write_file", path="other", content="x")
        run_once_before(monkeypatch, transaction, "try_lock_all", lambda: file.write_text("new"))
        assert driver.call_tool("edit_file", **EDIT_ARGUMENTS).is_error
        undo_turn(driver)
    assert file.read_text() == "new"


EDITOR_SCRIPT = """
import sys
from support.custom_tools import ExecutorDriver
with ExecutorDriver(".") as driver:
    print(flush=True)
    sys.stdin.read()
    for index in range(int(sys.argv[1]), 120, 3):
        edit = {"old_string": f"<{index}>", "new_string": f"[{index}]"}
        result = driver.call_tool("edit_file", path="f", **edit)
        assert not result.is_error, result.text
"""


@pytest.mark.slow
def test_concurrent_processes_with_different_homes_lose_no_edit(workspace, tmp_path_factory):
    (workspace / "f").write_text("".join(f"<{index}>\n" for index in range(120)))
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", EDITOR_SCRIPT, str(offset)],
            cwd=workspace,
            env=env | {"SEGUE_HOME": str(tmp_path_factory.mktemp("home"))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for offset in range(3)
    ]
    for process in processes:
        with process.stdout:
            process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert (workspace / "f").read_text() == "".join(f"[{index}]\n" for index in range(120))
    assert os.listdir(workspace) == ["f"]
