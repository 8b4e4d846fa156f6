import json

import pytest

from segue.config.loader import load_settings
from segue.core.errors import UsageError
from segue.testing import Call, Reply
from support.custom_tools import ExecutorDriver, requires_sandbox, write_text_file


def create_write_call(path, content="x\n"):
    return "write_file", {"path": path, "content": content}


def test_failing_before_tool_hook_blocks_call(workspace):
    hook = {"command": 'cat > input; echo "no $SEGUE_TOOL $1"; exit 2', "tools": ["write_*"]}
    name, arguments = create_write_call("-a $(b)", "x" * 200_000)

    with ExecutorDriver(workspace, hooks={"before_tool": [hook]}) as driver:
        assert not driver.call_tool("list_dir").is_error
        result = driver.call_tool(name, **arguments)

    assert result.is_error
    assert result.text.endswith("exited with 2:\nno write_file ./-a $(b)")
    assert [path.name for path in workspace.iterdir()] == ["input"]
    hook_input = {"event": "before_tool", "tool": name, "arguments": arguments}
    assert json.loads((workspace / "input").read_text()) == hook_input


@pytest.mark.parametrize(
    "hook", [{"command": "sleep 30", "timeout_seconds": 0.05}, {"command": "no-such-program"}]
)
def test_before_tool_hook_that_cannot_complete_blocks_call(workspace, hook):
    with ExecutorDriver(workspace, hooks={"before_tool": [hook]}) as driver:
        assert "blocked by a before_tool hook" in driver.call_tool("list_dir").text


def test_after_tool_hook_output_is_appended_only_on_failure(workspace):
    hooks = [{"command": 'echo quiet; echo more >> "$1"'}, {"command": "echo loud; false"}]

    with ExecutorDriver(workspace, hooks={"after_tool": hooks}) as driver:
        result = driver.loop.run(driver.run_calls(create_write_call("a")))[0]

    assert not result.is_error
    assert result.text.endswith("exited with 1:\nloud]")
    assert "quiet" not in result.text
    assert (workspace / "a").read_text() == "x\nmore\n"


def test_check_hook_runs_once_after_last_edit_of_reply(workspace):
    with ExecutorDriver(
        workspace, hooks={"check": 'echo run >> log; ! grep -H bad "$@"'}
    ) as driver:
        calls = (
            create_write_call("a", "bad\n"),
            create_write_call("b"),
            ("edit_file", {}),
            ("list_dir", {}),
        )
        texts = [result.text for result in driver.loop.run(driver.run_calls(*calls))]
        passing_result = driver.loop.run(driver.run_calls(create_write_call("c")))[0]

    assert ["./a:bad" in text for text in texts] == [False, False, True, False]
    assert "the files that this reply changed" in texts[2]
    assert "check" not in passing_result.text
    assert (workspace / "log").read_text() == "run\nrun\n"


@requires_sandbox
@pytest.mark.parametrize(
    ("is_sandboxed", "can_edit", "expected_can_write_workspace", "expected_can_write_home"),
    [(True, True, True, False), (True, False, False, False), (False, True, True, True)],
)
def test_hook_is_sandboxed_unless_disabled(
    workspace, home, is_sandboxed, can_edit, expected_can_write_workspace, expected_can_write_home
):
    hook = {"command": f"cat; touch in {home}/out", "sandbox": is_sandboxed}

    with ExecutorDriver(
        workspace, defaults={"sandbox": True, "edit": can_edit}, hooks={"turn_end": [hook]}
    ) as driver:
        pass

    assert (workspace / "in").exists() == expected_can_write_workspace
    assert (home / "out").exists() == expected_can_write_home
    assert ['{"event":"turn_end"}' in notice for notice in driver.notices] == [True] * is_sandboxed


@pytest.mark.slow
def test_undo_reverts_changes_made_by_hooks(segue, fake, configure, workspace):
    configure("[[hooks.turn_end]]\ncommand = 'echo hook >> log'")
    log_path = write_text_file(workspace / "log", "old\n")
    fake.script(Reply(calls=[Call(*create_write_call("a"))]), Reply("Done."))

    segue("ask", "Go.", "--on", "anthropic", "--yes")
    assert log_path.read_text() == "old\nhook\n"
    segue("undo")

    assert log_path.read_text() == "old\n"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[[hooks.before_tool]]\ncommand = 'true'\ntool = ['bash']", "Did you mean 'tools'"),
        ("hooks.check = 'ruff\xa0check'", "no-break space"),
    ],
)
def test_invalid_hook_config_raises_usage_error(workspace, configure, text, expected_message):
    configure(text)

    with pytest.raises(UsageError, match=expected_message):
        load_settings(str(workspace))


def test_hook_pattern_matching_no_tool_produces_notice(workspace):
    hook = {"command": "true", "tools": ["Bash", "git_*", "write_fil"]}

    with ExecutorDriver(workspace, hooks={"before_tool": [hook]}) as driver:
        (notice,) = driver.notices

    assert notice == "The hook pattern 'write_fil' matches no tool. Did you mean 'write_file'?"


def test_after_tool_hook_receives_command_status(workspace):
    with ExecutorDriver(workspace, hooks={"after_tool": [{"command": "cat > input"}]}) as driver:
        driver.call_tool("bash", command="echo text; exit 3")

    hook_input = json.loads((workspace / "input").read_text())
    assert hook_input["result"] == "text\n[exit code 3]"
    assert hook_input["exit_code"] == 3
    assert hook_input["timed_out"] is False
    assert hook_input["truncated"] is False
