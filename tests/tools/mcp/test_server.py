"""Tests of the MCP server lifecycle: startup, environment, keepalive, failure and shutdown."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from segue.config.credentials import get_credential_store
from segue.host.secrets import MASK
from segue.testing import Call, Reply
from segue.tools.custom.declarations import McpServerConfig
from segue.tools.executor import ToolExecutor
from segue.tools.mcp.tools import register_editor_servers
from support import mcp_server
from support.cli import SEGUE_EXECUTABLE, run_prompts
from support.custom_tools import ExecutorDriver, write_text_file, write_user_tool
from support.file_tools import DUMMY_KEY, DUMMY_KEY_SETTINGS
from support.polling import wait_until
from support.shell import linux_only
from support.tools import create_tool_context

pytestmark = pytest.mark.slow


def is_process_alive(pid):
    return Path(f"/proc/{int(pid)}").exists()


@linux_only
def test_idle_connection_closes_unless_pinned(workspace, declare_server):
    declare_server("idle", keepalive=0.2)
    declare_server("pinned", keepalive=0, pin=True)

    with ExecutorDriver(workspace) as driver:
        pinned_pid, first_pid, second_pid = (
            driver.call_tool(f"{name}.pid").text for name in ("pinned", "idle", "idle")
        )
        driver.wait_until(lambda: not is_process_alive(first_pid))
        reopened_pid = driver.call_tool("idle.pid").text

        assert second_pid == first_pid
        assert reopened_pid != first_pid
        assert driver.call_tool("pinned.pid").text == pinned_pid
    assert not any(map(is_process_alive, (pinned_pid, reopened_pid)))


def test_server_environment_contains_only_explicitly_referenced_secrets(
    workspace, declare_server, monkeypatch
):
    for name, value in {
        "DUMMY_KEY": DUMMY_KEY,
        "COPY": DUMMY_KEY,
        "WORD": "hello",
        "GH_TOKEN": "t",
    }.items():
        monkeypatch.setenv(name, value)
    declare_server(
        "plain", env={"A": "${WORD} $WORD ${NONE:-else} pa$$w$rd", "API_TOKEN": "server-token"}
    )
    declare_server("named", env={"FORWARDED": "${DUMMY_KEY}"})

    with ExecutorDriver(workspace, **DUMMY_KEY_SETTINGS) as driver:
        plain_env, forwarding_env = (
            json.loads(driver.call_tool(f"{name}.env").text) for name in ("plain", "named")
        )

    assert plain_env["A"] == "hello hello else pa$$w$rd"
    assert plain_env["WORD"] == "hello"
    assert not {"DUMMY_KEY", "COPY", "GH_TOKEN"} & {*plain_env, *forwarding_env}
    assert forwarding_env["FORWARDED"] == MASK
    assert plain_env["API_TOKEN"] == MASK


def test_server_receives_saved_key_only_by_reference(workspace, declare_server, fake):
    get_credential_store().save_key("SAVED_KEY", "saved-key-0123456789")
    declare_server(env={"FORWARDED": "${SAVED_KEY}"}, read_only=True)
    fake.script(Reply(calls=[Call("mcp_call", {"tool": "srv.env"})]), Reply("Done."))

    run_prompts(workspace, "Go", on="groq")

    environment = json.loads(fake.requests[-1].results[0])
    assert environment["FORWARDED"] == MASK
    assert "SAVED_KEY" not in environment


def test_unset_variable_prevents_server_startup(workspace, declare_server):
    declare_server("unset", env={"A": "${NONE}"})

    with ExecutorDriver(workspace) as driver:
        assert "variable NONE is required" in driver.call_tool("unset.env").text


def test_variable_values_in_args_are_masked(workspace, declare_server, monkeypatch):
    monkeypatch.setenv("DB", 'pg://me:hunter22@db/"')
    tool_spec = {
        "name": "query_db",
        "description": "Uses hunter22.",
        "inputSchema": {"type": "object"},
    }
    declare_server(args=["--db=${DB}", "${HOME}"], extra_tools=[tool_spec], read_only=True)

    with ExecutorDriver(workspace) as driver:
        argv = json.loads(driver.call_tool("srv.cwd").text)[1:]

        assert argv == ["--db=[secret hidden by segue]", os.environ["HOME"]]
        assert (
            "Uses [secret hidden by segue]." in driver.call_tool("mcp_find", query="query_db").text
        )


def test_command_containing_arguments_produces_hint(workspace):
    write_user_tool("joined.yaml", "type: mcp.stdio\ncommand: prog .")

    with ExecutorDriver(workspace) as driver:
        assert "go in `args`" in driver.call_tool("joined.any").text


def test_credential_path_argument_is_denied_for_read_only_server(workspace, declare_server):
    declare_server(read_only=True)
    (workspace / ".env").touch()

    with ExecutorDriver(workspace) as driver:
        assert "may hold credentials" in driver.call_tool("srv.echo", text=".env").text


def test_user_server_starts_outside_workspace_by_default(workspace, declare_server, home):
    declare_server("default", args=[".", "./sub"])
    declare_server("explicit", cwd=".")

    with ExecutorDriver(workspace) as driver:
        default_cwd, explicit_cwd = (
            json.loads(driver.call_tool(f"{name}.cwd").text) for name in ("default", "explicit")
        )

    assert default_cwd == [f"{home}/.segue/mcp", str(workspace), f"{workspace}/sub"]
    assert explicit_cwd == [str(workspace)]


def test_failing_servers_are_reported_without_affecting_others(workspace, declare_server):
    declare_server("good")
    write_user_tool("absent.yaml", "type: mcp.stdio\ncommand: no-such-program")
    write_user_tool(
        "silent.yaml", "type: mcp.stdio\ncommand: sleep\nargs: [300]\nstartup_timeout: 0.3"
    )
    write_user_tool(
        "broken.yaml",
        "type: mcp.stdio\ncommand: sh\nargs: [-c, 'echo bad key $A >&2']\nenv: {A: secret-value}",
    )

    with ExecutorDriver(workspace) as driver:
        listing = driver.call_tool("mcp_find", query="echo").text

        assert not driver.call_tool("good.echo").is_error
    missing_notice, crash_notice, timeout_notice = sorted(
        notice for notice in driver.notices if "skipped" in notice
    )
    assert (
        "(no-such-program) is skipped: the program in `command` is not installed" in missing_notice
    )
    assert "bad key [secret hidden by segue]" in crash_notice
    assert "no response within startup_timeout=0.3" in timeout_notice
    assert "silent is not available" in listing
    assert "good.echo" in listing


def test_call_timeout_sends_cancellation_to_server(workspace, declare_server, tmp_path):
    declare_server(env={"LOG": str(log_path := tmp_path / "log")})

    with ExecutorDriver(workspace, tools={"srv.hang": {"timeout_seconds": 0.1}}) as driver:
        assert "timed out after timeout_seconds=0.1" in driver.call_tool("srv.hang").text
        assert not driver.call_tool("srv.echo").is_error
    assert "notifications/cancelled" in log_path.read_text()


@linux_only
def test_call_can_be_cancelled_during_server_startup(workspace, tmp_path):
    pid_path = tmp_path / "pid"
    write_user_tool(
        "silent.yaml", f"type: mcp.stdio\ncommand: sh\nargs: [-c, 'echo $$ >{pid_path}; sleep 300']"
    )

    with ExecutorDriver(workspace) as driver:
        task = driver.loop.get_loop().create_task(driver.run_calls(("silent.any", {})))
        driver.wait_until(lambda: pid_path.exists() and pid_path.read_text())
        task.cancel()
        driver.loop.run(asyncio.wait([task]))

        assert not driver.call_tool("list_dir").is_error
    assert not is_process_alive(pid_path.read_text())


def test_crashed_server_restarts_without_retrying_call(workspace, declare_server, tmp_path):
    declare_server(env={"LOG": str(log_path := tmp_path / "log")})

    with ExecutorDriver(workspace) as driver:
        assert "outcome is unknown" in driver.call_tool("srv.die").text
        os.kill(pid := int(driver.call_tool("srv.pid").text), signal.SIGKILL)

        assert int(driver.call_tool("srv.pid").text) != pid
    assert log_path.read_text().count('"die"') == 1


@linux_only
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_server_processes_terminate_with_segue(
    workspace, declare_server, fake, tmp_path, signal_number
):
    declare_server()
    pids_path = tmp_path / "pids"
    call = Call(
        "mcp_call", {"tool": "srv.spawn", "arguments": json.dumps({"text": str(pids_path)})}
    )
    fake.script(Reply(calls=[call]))
    command = [SEGUE_EXECUTABLE, "ask", "Go.", "--on", "anthropic", "--yes"]

    with subprocess.Popen(command, cwd=workspace, stdin=subprocess.DEVNULL) as process:
        wait_until(lambda: pids_path.exists() and pids_path.read_text())
        process.send_signal(signal_number)

    wait_until(lambda: not any(map(is_process_alive, pids_path.read_text().split())))


def test_read_only_child_executor_shares_parent_connection(workspace, declare_server):
    declare_server(read_only=["pid"])

    with ExecutorDriver(workspace) as driver:
        pid = driver.call_tool("srv.pid").text
        child_executor = ToolExecutor(
            create_tool_context(workspace, defaults={"edit": False}, parent=driver.context),
            parent=driver.executor,
        )
        calls = ("srv.pid", {}), ("srv.echo", {})
        child_pid_result, denied_result = driver.loop.run(
            driver.run_calls(*calls, executor=child_executor)
        )
        driver.loop.run(child_executor.close())

        assert child_pid_result.text == pid
        assert driver.call_tool("srv.pid").text == pid
        assert "no-edit mode" in denied_result.text


def test_editor_server_is_registered(workspace):
    config = McpServerConfig(
        name="ed", type="stdio", command=sys.executable, args=(mcp_server.__file__,)
    )

    with ExecutorDriver(
        workspace, create_extra_tools=lambda context: register_editor_servers(context, [config])
    ) as driver:
        assert json.loads(driver.call_tool("ed.cwd").text) == [str(workspace)]


def test_invalid_mcp_json_entry_does_not_affect_valid_servers(workspace, home):
    valid_server = {
        "command": sys.executable,
        "args": [mcp_server.__file__, "é/😀"],
        "autoApprove": ["x"],
    }
    servers = {
        "my server": valid_server,
        "off": valid_server | {"disabled": True},
        "bad": {"comand": "x"},
    }
    text = json.dumps({"mcpServers": servers}, indent="\t")
    path = write_text_file(
        home / ".segue/.mcp.json", b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    )
    line_number = text.count("\n", 0, text.index("comand")) + 1

    with ExecutorDriver(workspace) as driver:
        assert json.loads(driver.call_tool("my-server.cwd").text)[1] == "é/😀"
        assert "no tool" in driver.call_tool("off.cwd").text
    assert driver.notices == [
        f"{path}:{line_number}: server 'bad': unknown key 'comand'. Did you mean 'command'?"
    ]
