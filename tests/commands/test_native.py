import subprocess

import pytest
from msgspec.structs import replace

from segue.testing import Reply


@pytest.fixture
def claude_record(tmp_path, configure):
    """Install a fake `claude` and return the file in which it records argv and environment."""
    (program := tmp_path / "claude").write_text('#!/bin/sh\n(echo "$@"; env) >"$0.record"\n')
    program.chmod(0o755)
    configure(f'[servers.claude-code]\ncommand = ["{program}"]')
    return program.with_suffix(".record")


def run_native_command(driver, agent_name):
    async def run_program(argv):
        return subprocess.call(argv)  # noqa: ASYNC221

    driver.console.run_program = run_program
    return driver(f"/native {agent_name}")


def test_native_resumes_exported_session_without_provider_keys(claude_record, driver, fake, home):
    fake.script(Reply("A zebra."))
    driver("What is it?")
    run_native_command(driver, "Claude-Code")
    (file,) = (home / ".claude").glob("projects/*/*")
    assert "A zebra." in file.read_text()
    assert claude_record.read_text().startswith(f"--resume {file.stem}\n")
    assert fake.key not in claude_record.read_text()
    assert f"HOME={home}" in claude_record.read_text()
    assert f"segue import --from claude-code {file.stem}" in driver.output


@pytest.mark.parametrize(
    ("agent_name", "expected_message"),
    [("claude-code", "no messages to export"), ("codex", "Install it"), ("codx", "mean 'codex'")],
)
def test_failed_native_export_writes_no_files(
    agent_name, expected_message, claude_record, driver, home
):
    assert expected_message in run_native_command(driver, agent_name)
    assert list(home.glob(".c*")) == []


def test_native_receives_only_saved_keys_in_pass_env(claude_record, driver, fake):
    settings = driver.agent.executor.context.settings
    server = settings.servers["claude-code"]
    settings.servers["claude-code"] = replace(server, pass_env=("PASSED_KEY",))
    settings.credentials.save_key("PASSED_KEY", "passed-key-0123456789")
    settings.credentials.save_key("WITHHELD_KEY", "withheld-key-0123456789")
    fake.script(Reply("A zebra."))
    driver("What is it?")

    run_native_command(driver, "claude-code")

    assert "PASSED_KEY=passed-key-0123456789" in claude_record.read_text()
    assert "withheld-key" not in claude_record.read_text()
