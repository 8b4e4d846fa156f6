"""Tests that child processes terminate when segue is killed with SIGKILL."""

import os
import shlex
import subprocess
import sys

import pytest

from segue.host.processes import list_children
from support.polling import wait_until
from support.shell import create_sleep_command, linux_only

pytestmark = [linux_only, pytest.mark.slow]

PARENT_SCRIPT = """
import asyncio, sys
from segue.commands.shell import _run_process
from segue.config.settings import ToolLimits
from segue.tools.output_capture import OutputCapture
from segue.ui.os_integration import run_program
from support.tools import create_tool_context

async def main(kind, command):
    if kind == "interactive":
        await run_program(command.split(), None)
    else:
        await _run_process(command, create_tool_context("."), OutputCapture([], ToolLimits()))
        print("returned", flush=True)
    await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def start_parent(workspace):
    parents = []

    def start_parent(kind, command):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        argv = [sys.executable, "-c", PARENT_SCRIPT, kind, command]
        parents.append(subprocess.Popen(argv, cwd=workspace, env=env, stdout=subprocess.PIPE))
        return parents[-1]

    yield start_parent
    for parent in parents:
        with parent:
            parent.kill()


def test_sigkill_terminates_user_command_and_descendants(start_parent):
    sleep_command, count_processes = create_sleep_command()
    trap_script = shlex.quote(f"trap '' TERM HUP; {sleep_command}")
    command = f"(setsid {sleep_command} &); timeout 300 {sleep_command} & sh -c {trap_script}"
    parent = start_parent("user", command)
    wait_until(lambda: count_processes() == 3)
    parent.kill()
    wait_until(lambda: count_processes() == 0)


def test_background_process_runs_until_segue_exits(start_parent):
    sleep_command, count_processes = create_sleep_command()
    parent = start_parent("user", f"{sleep_command} &")
    assert parent.stdout.readline() == b"returned\n"
    wait_until(count_processes)
    parent.kill()
    wait_until(lambda: count_processes() == 0)


def test_sigkill_terminates_interactive_program(start_parent):
    sleep_command, count_processes = create_sleep_command()
    parent = start_parent("interactive", sleep_command)
    # The program and its watchdog.
    wait_until(lambda: count_processes() and len(list_children(parent.pid)) == 2)
    parent.kill()
    wait_until(lambda: count_processes() == 0)
