import asyncio
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgspec
import pytest

from segue.core.errors import ToolError
from segue.core.events import ToolFinished
from segue.host.secrets import MASK
from segue.tools.builtin.bash import BashTool, JobsTool
from support.custom_tools import ExecutorDriver
from support.shell import (
    PYTHON,
    SANDBOXES,
    create_shell,
    create_sleep_command,
    linux_only,
    repo,
    sandbox_kind,
    shell,
    with_sandboxes,
)
from support.tools import create_tool_context

__all__ = ["create_shell", "repo", "sandbox_kind", "shell"]

all_sandbox_modes = with_sandboxes(*SANDBOXES, "none")
without_sandbox = with_sandboxes("none")  # for behaviour that is independent of the sandbox

DUMMY_KEY = "dummy-key-0123456789abcdef"
SERVERS = {"s": {"protocol": "chat", "credential_env": "SOME_KEY"}}


@all_sandbox_modes
def test_result_contains_output_and_exit_status(shell, workspace):
    result = shell.run_bash('pwd; echo "it\'s" >/dev/stderr; cd /; exit 3')
    assert result.value == f"{workspace}\nit's\n[exit code 3]"
    assert result.exit_code == 3
    assert not result.has_timed_out
    assert not result.is_truncated


@all_sandbox_modes
def test_each_command_starts_in_workspace(shell, workspace):
    shell.run_bash("cd /")
    assert shell.check_output("pwd") == f"{workspace}\n"


@all_sandbox_modes
def test_invalid_utf8_output_is_replaced(shell):
    assert shell.check_output("printf 'é\\xff'") == "é\ufffd"


@all_sandbox_modes
def test_command_inherits_no_ignored_signal(shell):
    assert shell.check_output("yes | head -1; trap -p") == "y\n"


@all_sandbox_modes
def test_process_substitution_is_supported(shell):
    assert shell.check_output("cat <(echo a) | tee >(cat >/dev/null)") == "a\n"


@all_sandbox_modes
def test_command_starting_with_dash_is_not_bash_option(shell):
    assert shell.run_bash("-x").exit_code == 127


@all_sandbox_modes
def test_finished_command_is_not_listed_as_job(shell):
    shell.run_bash("exit 3")
    assert shell.call_tool("jobs") == "No jobs."


@all_sandbox_modes
def test_stdout_and_stderr_preserve_write_order(shell):
    result = shell.run_bash("for n in $(seq 1 2 199); do echo $n; echo $((n + 1)) >&2; done")
    assert result.value == "\n".join(map(str, range(1, 201)))


@without_sandbox
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("true", "[no output]"),
        ("echo", "[no output]"),
        ("false", "[exit code 1]"),
        (r"""printf '  "a"\t\\ é\n'""", '  "a"\t\\ é'),
    ],
)
def test_status_line_appears_only_for_failure_or_empty_output(shell, command, expected):
    assert shell.run_bash(command).value == expected


@without_sandbox
def test_successful_job_reports_exit_code(shell):
    shell.run_bash("echo done", background=True)
    shell.wait_until(lambda: "[running]" not in shell.call_tool("jobs"))
    assert shell.call_tool("jobs", action="read", job=1) == "done\n[exit code 0]"


@all_sandbox_modes
@pytest.mark.parametrize("command", ["trap 'kill 0' EXIT", "kill -KILL 0", "echo 'open"])
def test_killed_or_malformed_command_does_not_block_next_command(shell, command):
    assert not shell.run_bash(command).has_timed_out
    assert shell.check_output("echo next") == "next\n"


@linux_only
@all_sandbox_modes
def test_call_returns_when_shell_exits_with_background_child(shell):
    sleep_command, count_processes = create_sleep_command()
    result = shell.run_bash(f"{sleep_command} & echo done")
    assert result.exit_code == 0
    assert not result.has_timed_out
    assert re.fullmatch(r"done\n\[.* job 1.*\]", result.value)
    shell.wait_until(count_processes)
    shell.call_tool("jobs", action="stop", job=1)
    assert count_processes() == 0


@all_sandbox_modes
def test_command_has_no_pager_editor_or_stdin(create_shell, repo, monkeypatch):
    for name in ("PAGER", "EDITOR", "GIT_EDITOR"):
        monkeypatch.setenv(name, "touch opened;:")
    shell = create_shell()
    assert "First" in shell.check_output("git --paginate log; echo | $PAGER")
    assert shell.is_failing("git commit --allow-empty")
    assert not (repo / "opened").exists()
    assert shell.is_failing("read line")
    assert shell.is_failing("read line </dev/tty")


@pytest.mark.slow
@linux_only
@all_sandbox_modes
def test_command_cannot_open_controlling_terminal(sandbox_kind, workspace):
    code = f"""
import os, sys
from support.shell import ShellDriver
os.login_tty(os.openpty()[1])
open("/dev/tty").close()
driver = ShellDriver(sys.argv[1], defaults={{"sandbox": {sandbox_kind != "none"}}})
failed = driver.is_failing(": </dev/tty")
driver.close()
os._exit(7 if failed else 0)
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([PYTHON, "-c", code, workspace], env=env).returncode == 7


@pytest.mark.slow
@linux_only
@all_sandbox_modes
@pytest.mark.parametrize("termination", ["timeout", "cancel", "close"])
def test_termination_kills_all_descendants(shell, termination):
    sleep_command, count_processes = create_sleep_command()
    other_command, count_other_processes = create_sleep_command()
    command = f"echo begun; (setsid {sleep_command} >&- 2>&- &); {sleep_command}"
    shell.run_bash(other_command, background=True)
    shell.wait_until(count_other_processes)
    if termination == "timeout":
        result = shell.run_bash(command, timeout_seconds=0.2)
        assert result.has_timed_out
        assert result.exit_code == 137
        assert result.value.endswith("[timed out after 0.2 s]")
    else:
        task = shell.loop.get_loop().create_task(shell.run_tool("bash", command=command))
        shell.wait_until(lambda: count_processes() == 2)
        task.cancel() if termination == "cancel" else shell.close()
        shell.wait_until(task.done)
    assert count_processes() == 0
    assert count_other_processes() == (termination != "close")


@all_sandbox_modes
def test_stop_sends_sigterm_before_sigkill(shell, workspace):
    shell.run_bash("trap 'rm lock' TERM; touch lock; while :; do sleep 1; done", background=True)
    shell.wait_until((workspace / "lock").exists)
    assert "[exit code " in shell.call_tool("jobs", action="stop", job=1)
    assert not (workspace / "lock").exists()


@pytest.mark.slow
@linux_only
def test_cancellation_leaks_no_process_or_file_descriptor(shell):
    sleep_command, count_processes = create_sleep_command()

    async def cancel_command_after(seconds):
        task = asyncio.create_task(shell.run_tool("bash", command=sleep_command))
        await asyncio.sleep(seconds)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    shell.loop.get_loop()
    descriptor_count = len(os.listdir("/proc/self/fd"))
    for milliseconds in range(0, 60, 6):
        shell.loop.run(cancel_command_after(milliseconds / 1000))
    assert shell.check_output("echo alive") == "alive\n"
    shell.close()
    assert count_processes() == 0
    shell.wait_until(lambda: len(os.listdir("/proc/self/fd")) <= descriptor_count)


@all_sandbox_modes
def test_commands_run_concurrently(shell):
    async def run_both_commands():
        first_command = "touch a; until [ -e b ]; do sleep 0.01; done; echo 1"
        second_command = "touch b; until [ -e a ]; do sleep 0.01; done; echo 2"
        return await asyncio.gather(
            *(shell.run_tool("bash", command=c) for c in (first_command, second_command))
        )

    assert [result.value for result in shell.loop.run(run_both_commands())] == ["1", "2"]


@without_sandbox
def test_job_read_returns_new_output_and_status(shell, workspace):
    command = "echo one; until [ -e go ]; do sleep 0.01; done; echo two; exit 4"
    assert "started job 1" in shell.run_bash(command, background=True).value
    assert shell.wait_until(lambda: shell.read_job_output(1)) == "one\n"
    assert shell.call_tool("jobs") == f"1 [running] {command}"
    assert shell.call_tool("jobs", action="read", job=1) == "[running]"
    (workspace / "go").touch()
    shell.wait_until(lambda: "[running]" not in shell.call_tool("jobs"))
    result = shell.loop.run(shell.run_tool("jobs", action="read", job=1))
    assert result.value == "two\n[exit code 4]"
    assert result.exit_code == 4


@without_sandbox
def test_unknown_job_number_is_rejected(shell):
    shell.run_bash("true", background=True)
    with pytest.raises(ToolError, match="job=2 is not a job number"):
        shell.call_tool("jobs", action="stop", job=2)


@pytest.mark.slow
@without_sandbox
def test_large_output_uses_bounded_memory_and_disk(shell):
    shell.check_output("true")
    tracemalloc.start()
    result = shell.run_bash("echo first; head -c 200000000 /dev/zero; echo; echo last")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20 * 2**20
    assert result.is_truncated
    assert re.fullmatch(r"first\n\0+\n\[199,9.* left out.*\]\n\0+\nlast", result.value)
    assert len(result.value) < 65 * 1024
    assert (
        sum(path.stat().st_size for path in Path(shell.context.scratch_directory).iterdir())
        == 4 * 2**20
    )


@without_sandbox
def test_stdout_and_stderr_share_output_limits(create_shell):
    shell = create_shell(tools={"bash": {"max_lines": 8}})
    assert not shell.run_bash("seq 7; echo x >&2").is_truncated
    result = shell.run_bash("seq 100; seq 50 >&2")
    output_pattern = (
        r"1\n2\n3\n4\n\[413 bytes in 142 lines left out. All of it is in (\S+)\]\n47\n48\n49\n50"
    )
    saved_path = re.fullmatch(output_pattern, result.value)[1]
    assert Path(saved_path).read_text().split() == [str(n) for n in (*range(1, 101), *range(1, 51))]


@without_sandbox
def test_zero_limits_disable_truncation(create_shell):
    unlimited_shell = create_shell(tools={"bash": {"max_lines": 0, "max_bytes": 0}})
    assert len(unlimited_shell.check_output("seq 50000").split()) == 50000


@without_sandbox
def test_secret_is_masked_across_chunk_and_truncation_boundaries(
    create_shell, workspace, monkeypatch
):
    monkeypatch.setenv("SOME_KEY", DUMMY_KEY)
    monkeypatch.setenv("ALIAS", f"Bearer {DUMMY_KEY}")
    (workspace / "key").write_text(DUMMY_KEY)
    shell = create_shell(servers=SERVERS, tools={"bash": {"max_bytes": 70}})
    assert shell.check_output("echo $SOME_KEY$ALIAS") == "\n"
    assert (
        shell.check_output("head -c 9 key; sleep 0.05; tail -c +10 key; printf dum") == MASK + "dum"
    )
    output = shell.check_output("cat key key key key key")
    (saved_path,) = Path(shell.context.scratch_directory).iterdir()
    assert saved_path.read_text() == MASK * 5
    assert "dummy" not in output
    assert "abcdef" not in output
    assert shell.check_output("head -c -2 key; echo; head -c -1 key") == f"{MASK}\n{MASK}"
    assert shell.check_output("head -c -2 key; sleep 0.05; tail -c 2 key") == MASK


def test_sandbox_hint_appears_only_for_sandbox_errors(shell):
    assert "write_paths" in shell.get_notes("touch ~/outside")
    assert not shell.get_notes("echo broken >&2; false")
    assert not shell.get_notes(f"{PYTHON} -c 'import absent_module'")
    assert not shell.get_notes("touch script; ./script")


@without_sandbox
@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"command": " "}, "empty"),
        ({"command": "echo \0"}, "NUL"),
        ({"command": "#" * 2**17}, "write it to a file"),
        ({"command": "true", "timeout_seconds": 0}, "timeout_seconds"),
        ({"command": "true", "write_paths": ["~/missing"]}, "does not exist"),
    ],
)
def test_invalid_argument_is_rejected(shell, arguments, expected_error):
    with pytest.raises(ToolError, match=expected_error):
        shell.call_tool("bash", **arguments)


def test_bash_action_declares_requested_access(workspace, home):
    bash = BashTool(create_tool_context(workspace))
    arguments = {"command": "make", "network": True, "read_paths": ["~"], "write_paths": [".."]}
    action = bash.create_action(bash.parse_arguments(arguments))
    assert action.command == "make"
    assert action.needs_network
    assert action.has_side_effects
    assert action.read_paths == (str(home),)
    assert action.write_paths == (str(workspace.parent),)


def test_stopping_job_declares_no_side_effects(workspace):
    jobs = JobsTool(create_tool_context(workspace))
    assert not jobs.create_action(
        jobs.parse_arguments({"action": "stop", "job": 1})
    ).has_side_effects


@pytest.mark.parametrize(("tool_class", "max_bytes"), [(BashTool, 750), (JobsTool, 400)])
def test_tool_spec_is_within_size_limit(workspace, tool_class, max_bytes):
    assert len(msgspec.json.encode(tool_class(create_tool_context(workspace)).spec)) < max_bytes


@pytest.mark.parametrize(
    ("tool_name", "arguments", "expected_exit_code", "should_time_out", "should_truncate"),
    [
        ("bash", {"command": "seq 9999; exit 2"}, 2, False, True),
        ("bash", {"command": "sleep 30", "timeout_seconds": 0.05}, 137, True, False),
        ("git_checkout", {"ref": "absent"}, 1, False, False),
    ],
)
def test_result_event_contains_exit_status(
    repo, tool_name, arguments, expected_exit_code, should_time_out, should_truncate
):
    with ExecutorDriver(repo) as driver:
        driver.call_tool(tool_name, **arguments)
    (event,) = driver.frontend.get_events(ToolFinished)
    assert event.exit_code == expected_exit_code
    assert event.timed_out == should_time_out
    assert event.truncated == should_truncate
