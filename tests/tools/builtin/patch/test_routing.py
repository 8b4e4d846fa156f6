import json

import pytest

from segue.core.events import ToolStarted
from segue.testing import Reply
from support.cli import run_prompts
from support.custom_tools import ExecutorDriver, write_text_file

PATCH = "*** Begin Patch\n*** Update File: a.txt\n@@\n-alpha\n+ALPHA\n*** End Patch"
COMMAND = f"apply_patch <<'EOF'\n{PATCH}\nEOF"


@pytest.fixture(autouse=True)
def initial_files(workspace):
    for name in ("a.txt", "sub/a.txt"):
        write_text_file(workspace / name, "alpha\n")


@pytest.mark.parametrize(
    ("command", "expected_path"),
    [
        (COMMAND, "a.txt"),
        (f"cd sub && {COMMAND}", "sub/a.txt"),
        (["apply_patch", PATCH], "a.txt"),
        (["bash", "-lc", COMMAND], "a.txt"),
    ],
)
def test_shell_invocation_is_routed_to_apply_patch(workspace, command, expected_path):
    with ExecutorDriver(workspace) as driver:
        driver.call_tool("bash", command=command)

    assert [event.name for event in driver.frontend.get_events(ToolStarted)] == ["apply_patch"]
    assert (workspace / expected_path).read_text() == "ALPHA\n"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"command": COMMAND, "workdir": "sub"}, "workdir"),
        ({"command": f"set -e\n{COMMAND}"}, "whole command"),
        ({"command": f"{COMMAND}\ntouch ran"}, "whole command"),
        ({"command": f"cat <<'EOF' | apply_patch\n{PATCH}\nEOF"}, "whole command"),
        ({"command": COMMAND.replace("'", "").replace("ALPHA", "`touch ran`")}, "quoted"),
    ],
)
def test_unconvertible_invocation_has_no_effect(workspace, arguments, expected):
    with ExecutorDriver(workspace) as driver:
        assert expected in driver.call_tool("bash", **arguments).text

    assert (workspace / "a.txt").read_text() == "alpha\n"
    assert not (workspace / "ran").exists()


def test_command_with_apply_patch_as_argument_is_executed(workspace):
    with ExecutorDriver(workspace) as driver:
        assert not driver.call_tool("bash", command="echo apply_patch '*** Begin Patch'").is_error


def test_shell_invocation_is_rejected_in_no_edit_mode(workspace):
    with ExecutorDriver(workspace, defaults={"edit": False}) as driver:
        assert driver.call_tool("bash", command=COMMAND).is_error

    assert (workspace / "a.txt").read_text() == "alpha\n"


def test_before_hook_for_edit_file_blocks_patch(workspace):
    hook = {"tools": ["edit_file"], "command": "exit 1", "sandbox": False}
    with ExecutorDriver(workspace, hooks={"before_tool": [hook]}) as driver:
        assert "blocked by a before_tool hook" in driver.call_tool("apply_patch", patch=PATCH).text

    assert (workspace / "a.txt").read_text() == "alpha\n"


def test_after_hook_for_edit_file_runs_after_patch(workspace):
    hook = {"tools": ["edit_file"], "command": 'cat "$@" > hook-output', "sandbox": False}
    with ExecutorDriver(workspace, hooks={"after_tool": [hook]}) as driver:
        driver.call_tool("apply_patch", input=PATCH)

    assert (workspace / "hook-output").read_text() == "ALPHA\n"


@pytest.mark.parametrize(
    ("target", "flags", "should_be_declared"),
    [
        ("openai", {}, True),
        ("groq:openai/gpt-oss-120b", {}, True),
        ("anthropic", {}, False),
        ("google", {}, False),
        ("anthropic", {"tools": ["apply_patch"]}, True),
    ],
)
def test_tool_is_declared_only_to_models_trained_on_it(
    fake, workspace, target, flags, should_be_declared
):
    fake.script(Reply("Done."))

    run_prompts(workspace, "Go", on=target, flags=flags)

    assert ('"apply_patch"' in json.dumps(fake.requests[0].body)) == should_be_declared
