import asyncio
import os
import signal
import subprocess

import pytest

from segue.host.secrets import MASK
from segue.testing import Reply
from segue.tools.attachments import create_attachment_policy
from support.polling import async_wait_until
from support.tools import create_tool_context


def get_last_entry_text(driver):
    return driver.agent.session.entries[-1].text


def test_output_and_exit_code_are_shown_and_sent_to_model(driver, fake, workspace):
    assert driver("!echo out; echo err >&2; cat; exit 3") == "out\nerr\nExit status 3."
    assert driver("!touch ../outside") == "Exit status 0."
    assert (workspace.parent / "outside").exists()
    fake.script(Reply("I see."))
    driver("why?")
    assert "exit 3\nout\nerr\nExit status 3." in "".join(fake.requests[-1].texts)


def test_keys_are_masked_in_output_and_session(driver, fake, workspace):
    token = "ghp_" + "a1" * 18
    (workspace / "notes").write_text(f"{fake.key}\n{token}\n")
    assert driver(f"!cat notes; echo ${{ANTHROPIC_API_KEY-unset}} # {fake.key}") == (
        f"{MASK}\n{MASK}\nunset"
    )
    assert fake.key not in get_last_entry_text(driver)
    assert token not in get_last_entry_text(driver)


@pytest.mark.parametrize(
    "command", ["cat .env", "grep -h P .e*", "sort < .env", "dd if=.env", "export F=.env; awk 1 $F"]
)
def test_credential_file_output_is_not_sent_to_model(driver, workspace, command):
    (workspace / ".env").write_text("PASSWORD=short\n" * 20_000)
    assert "PASSWORD=short" in driver(f"!{command}")
    assert "left out: .env may hold credentials" in get_last_entry_text(driver)
    assert "PASSWORD" not in get_last_entry_text(driver)
    assert not os.path.exists(driver.agent.executor.context.scratch_directory)


@pytest.mark.parametrize(
    ("command", "expected_is_sent"),
    [
        ("grep -r x data", False),
        ("find data -type f -exec cat {} +", False),
        ("git diff .env", False),
        ('echo "$(<.env)"', False),
        ("grep .env .gitignore", True),
    ],
)
def test_output_is_withheld_if_command_names_denied_path(workspace, command, expected_is_sent):
    (workspace / "data").mkdir()
    (workspace / ".env").touch()
    context = create_tool_context(workspace, permissions={"deny": ["read(data/**)"]})
    assert (
        create_attachment_policy(context).find_output_restriction(command) is None
    ) == expected_is_sent


def test_long_output_is_truncated(driver):
    output = driver("!seq 1000000")
    assert output.startswith("1\n2\n")
    assert output.endswith("\n1000000")
    assert "left out" in output
    assert len(get_last_entry_text(driver)) < 70_000


def test_background_process_is_not_awaited(driver):
    pid = int(driver("!sleep 600 & echo $!"))
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("should_cancel_during_spawn", [False, True])
def test_cancellation_terminates_command_and_children(
    driver, workspace, should_cancel_during_spawn
):
    os.mkfifo(workspace / "held")
    read_fd = os.open(workspace / "held", os.O_RDONLY | os.O_NONBLOCK)

    def has_writer():
        try:
            return os.read(read_fd, 1) != b""
        except BlockingIOError:
            return True

    def block_until_ready():
        script = "until [ -e ready ]; do sleep 0.01; done"
        subprocess.run(["sh", "-c", script], cwd=workspace, timeout=30, check=True)

    async def interrupt_command():
        command_task = asyncio.create_task(
            driver.submit_line("!echo begun; { touch ready; sleep 60; } > held & wait")
        )
        if should_cancel_during_spawn:
            for _ in range(2):  # Spawns the process without letting the event loop observe it.
                await asyncio.sleep(0)
            block_until_ready()
        await async_wait_until(has_writer)
        command_task.cancel()
        await asyncio.wait([command_task])
        await async_wait_until(lambda: not has_writer())
        return command_task.cancelled()

    assert driver.run_async(interrupt_command())
    os.close(read_fd)
    assert get_last_entry_text(driver).endswith("begun\nIt did not finish.")


def test_empty_command_prints_usage_error(driver):
    assert "Expected a shell command" in driver("! ")
