"""A synchronous driver for the command tools, and the fixtures that select a sandbox."""

import asyncio
import functools
import os
import subprocess
import sys
import tempfile

import pytest

from segue.core.actions import SandboxGrant
from segue.sandbox.manager import probe_backends
from segue.tools.builtin.bash import BashTool, JobsTool
from segue.tools.builtin.git import GIT_TOOLS
from support import polling
from support.tools import create_tool_context

READ_ONLY = SandboxGrant(is_read_only=True)
PYTHON = sys.executable
SANDBOXES = ["bubblewrap", "landlock"]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


class ShellDriver:
    """Runs the command tools of one session on an event loop that persists between calls."""

    def __init__(self, directory, **options):
        self.context = create_tool_context(directory, **options)
        self.tools = {tool.name: tool(self.context) for tool in (BashTool, JobsTool, *GIT_TOOLS)}
        self.loop = asyncio.Runner()

    async def run_tool(self, tool, grant=None, /, **arguments):
        tool = self.tools[tool]
        args = tool.parse_arguments(arguments)
        tool.create_action(args)
        return await tool.run(args, grant or SandboxGrant())

    def call_tool(self, tool, grant=None, /, **arguments):
        return self.loop.run(self.run_tool(tool, grant, **arguments)).value

    def run_bash(self, command, grant=None, **arguments):
        return self.loop.run(self.run_tool("bash", grant, command=command, **arguments))

    def run_command(self, command, grant=None):
        """Run `command` with `grant`; return the unformatted `CommandResult`."""
        bash = self.tools["bash"]
        argv = ["bash", "-c", "--", command]
        return self.loop.run(bash.runner.run(argv, grant or SandboxGrant(), bash.limits))

    def get_stdout(self, command, grant=None):
        return self.run_command(f"exec 2>/dev/null; {command}", grant).output

    def get_notes(self, command, grant=None):
        return " ".join(self.run_command(command, grant).notes)

    def read_job_output(self, job):
        return self.call_tool("jobs", action="read", job=job).removesuffix("[running]")

    def check_output(self, command, grant=None):
        """Run `command`, assert that it exits with code 0, and return its output."""
        result = self.run_command(command, grant)
        assert result.exit_code == 0, result
        return result.output

    def is_failing(self, command, grant=None):
        return self.run_bash(command, grant).exit_code != 0

    def wait_until(self, condition):
        """Poll `condition`, and run the event loop between attempts so that jobs progress."""

        def run_loop_and_check():
            self.loop.run(asyncio.sleep(0.005))
            return condition()

        return polling.wait_until(run_loop_and_check)

    def close(self):
        self.loop.run(self.context.aclose())


@functools.cache
def probe_sandboxes():
    with tempfile.TemporaryDirectory() as directory:
        directory = os.path.realpath(directory)
        return asyncio.run(probe_backends(directory, f"{directory}/.segue"))


@pytest.fixture(params=SANDBOXES)
def sandbox_kind(request, monkeypatch):
    """Select each Linux sandbox. The indirect parameter "none" disables the sandbox."""
    if request.param != "none":
        if reason := probe_sandboxes()[request.param]:
            pytest.skip(f"{request.param} is unavailable: {reason}")
        monkeypatch.setenv("SEGUE_SANDBOX", request.param)
    return request.param


@pytest.fixture
def create_shell(sandbox_kind, workspace):
    drivers = []

    def create_driver(directory=workspace, **options):
        drivers.append(
            ShellDriver(directory, defaults={"sandbox": sandbox_kind != "none"}, **options)
        )
        return drivers[-1]

    yield create_driver
    for driver in drivers:
        driver.close()
        driver.loop.close()


@pytest.fixture
def shell(create_shell):
    return create_shell()


@pytest.fixture
def repo(workspace, home):
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n")
    run_git(workspace, "init", "-b", "main")
    (workspace / "a.txt").write_text("one\n")
    run_git(workspace, "add", ".")
    run_git(workspace, "commit", "-m", "First")
    return workspace


def run_git(directory, *arguments):
    process = subprocess.run(["git", *arguments], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def with_sandboxes(*kinds):
    return pytest.mark.parametrize("sandbox_kind", kinds, indirect=True)


def create_sleep_command():
    """Return a unique `sleep` command, and a function that counts the processes running it."""
    seconds = f"300.{int.from_bytes(os.urandom(4))}"

    def count_processes():
        process_count = 0
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{pid}/cmdline") as file:
                    process_count += file.read() == f"sleep\0{seconds}\0"
            except (OSError, ValueError):
                pass
        return process_count

    return f"sleep {seconds}", count_processes
