import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segue.core.events import ToolStarted
from segue.core.messages import ToolCall
from segue.tools.normalization import match_tool_name
from support.custom_tools import ExecutorDriver, write_user_tool

EDIT = {"old_string": "a", "new_string": "b"}
TASK = {"text": "alpha", "status": "pending"}

REPAIRED_ARGUMENTS = [
    ("todo", {"tasks": json.dumps([TASK])}, {"tasks": [TASK]}),
    ("todo", {"tasks": TASK}, {"tasks": [TASK]}),
    ("todo", {"tasks": []}, {"tasks": []}),
    (
        "todo",
        {"todos": [{"content": "alpha", "status": "completed", "activeForm": "x", "id": "1"}]},
        {"tasks": [{"text": "alpha", "status": "done"}]},
    ),
    (
        "todo",
        {"tasks": [{"text": "alpha", "status": "In-Progress"}]},
        {"tasks": [{"text": "alpha", "status": "in_progress"}]},
    ),
    ("edit_file", {"path": "f", "edits": json.dumps([EDIT])}, {"path": "f", "edits": [EDIT]}),
    ("edit_file", {"path": "f", "edits": [json.dumps(EDIT)]}, {"path": "f", "edits": [EDIT]}),
    (
        "edit_file",
        {"path": "f", "edits": [{"oldText": "a", "newText": "b"}]},
        {"path": "f", "edits": [EDIT]},
    ),
    ("edit_file", {"file_path": "f", "old_str": "a", "new_str": "b"}, {"path": "f", **EDIT}),
    ("edit_file", {"filePath": "f", "oldString": "a", "newString": "b"}, {"path": "f", **EDIT}),
    (
        "edit_file",
        {"path": "f", "old_str": "a", "new_str": "", "encoding": "", "edits": []},
        {"path": "f", "old_string": "a", "new_string": ""},
    ),
    (
        "edit_file",
        {"path": "f", "old_string": 30, "new_string": 60},
        {"path": "f", "old_string": "30", "new_string": "60"},
    ),
    ("bash", {"command": "echo hi", "description": "Say hi"}, {"command": "echo hi"}),
    ("bash", {"cmd": "echo hi"}, {"command": "echo hi"}),
    ("bash", {"cmd": "ls", "command": "ls"}, {"command": "ls"}),
    ("bash", {"command": ["bash", "-lc", "echo hi"]}, {"command": "echo hi"}),
    ("bash", {"command": ["echo", "a b", "$HOME"]}, {"command": "echo 'a b' '$HOME'"}),
    ("bash", {"command": "ls", "timeout_seconds": 0, "workdir": "."}, {"command": "ls"}),
    ("bash", {"command": "ls", "timeout_ms": 1500}, {"command": "ls", "timeout_seconds": 1.5}),
    ("bash", {"arguments": '{"command": "ls"}'}, {"command": "ls"}),
    (
        "read_file",
        {"path": "f", "offset": 3, "limit": 2},
        {"path": "f", "start_line": 3, "max_lines": 2},
    ),
    (
        "read_file",
        {"path": "f", "end_line": 9, "startLine": 3},
        {"path": "f", "start_line": 3, "max_lines": 7},
    ),
    (
        "read_file",
        {"path": "f", "start_line": "3", "end_line": "4"},
        {"path": "f", "start_line": "3", "max_lines": 2},
    ),
    (
        "bash",
        {"command": ["find", "-exec", "wc", "{}", ";"]},
        {"command": "find -exec wc '{}' ';'"},
    ),
    ("search_files", {"pattern": "x", "-n": True, "output_mode": "content"}, {"pattern": "x"}),
    ("list_dir", {"path": ""}, {}),
    ("search_files", {"pattern": "x", "path": "", "glob": None}, {"pattern": "x"}),
    (
        "search_files",
        {"regex": "x", "-A": 2, "-i": True},
        {"pattern": "x", "after": 2, "ignore_case": True},
    ),
    (
        "write_file",
        {"path": "p.json", "content": {"name": "é"}},
        {"path": "p.json", "content": '{\n  "name": "é"\n}\n'},
    ),
    ("write_file", {"path": "f", "content": ""}, {"path": "f", "content": ""}),
    ("write_file", {"path": "f", "contents": ""}, {"path": "f", "content": ""}),
    ("write_file", {"path": "f", "content": "[1]"}, {"path": "f", "content": "[1]"}),
]

AMBIGUOUS_ARGUMENTS = [
    ("bash", {"command": "touch x", "cmd": "touch y"}, "cmd"),
    ("bash", {"command": "touch x", "workdir": "sub"}, "workdir"),
    ("bash", {"command": "touch x", "timeout": 5000}, "timeout"),
    ("bash", {"command": "touch x", "dry_run": True}, "dry_run"),
    ("bash", {"command": ["touch x", "touch y"]}, "command"),
    ("bash", {"command": ["echo", ">", "x"]}, "command"),
    ("write_file", {"path": "x", "file_path": "y", "content": ""}, "file_path"),
    ("write_file", {"path": "x", "content": ["line 1", "line 2"]}, "content"),
    ("write_file", {"path": "x", "content": 1.10}, "content"),
    ("write_file", {"path": "x", "content": "", "mode": "append"}, "mode"),
    ("todo", {"tasks": '[{"text": "alpha"}, {"text": "be'}, "tasks"),
]

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", ".", "[", "{}", '["a"]', "x"]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=2), values),
    max_leaves=4,
)
ARGUMENT_NAMES = st.sampled_from(
    ["path", "file", "command", "cmd", "edits", "tasks", "content", "end_line", "offset", "cwd"]
)


@pytest.fixture
def driver(workspace):
    with ExecutorDriver(workspace) as driver:
        yield driver


@pytest.mark.parametrize(("name", "arguments", "expected"), REPAIRED_ARGUMENTS)
def test_unambiguous_arguments_are_normalized(driver, name, arguments, expected):
    resolved_call = driver.executor.resolve_call(ToolCall("1", name, arguments))

    assert resolved_call.arguments == expected
    resolved_call.tool.parse_arguments(resolved_call.arguments)


@pytest.mark.parametrize(("name", "arguments", "expected_parameter"), AMBIGUOUS_ARGUMENTS)
def test_ambiguous_argument_error_names_parameter(
    driver, workspace, name, arguments, expected_parameter
):
    result = driver.call_tool(name, **arguments)

    assert result.is_error
    assert expected_parameter in result.text.partition(f"{name} takes")[0]
    assert list(workspace.iterdir()) == []


@pytest.mark.parametrize(
    "name",
    ["Bash", " bash", "bash\n", "functions.bash", "bash<|channel|>commentary", "shell", "BASH()"],
)
def test_tool_name_variant_resolves_to_unique_match(driver, name):
    assert driver.call_tool(name, command="echo hi").text == "hi"


def test_ambiguous_tool_name_does_not_resolve():
    assert match_tool_name("RUNTESTS", ["run_tests", "runTests"]) is None


def test_a_user_tool_takes_precedence_over_an_alias():
    assert match_tool_name("Grep", ["search_files", "grep"]) == "grep"


def test_alias_does_not_resolve_to_excluded_tool(workspace):
    with ExecutorDriver(workspace, defaults={"edit": False}) as driver:
        assert "There is no tool" in driver.call_tool("Write", file_path="f", content="x").text


def test_deny_rules_apply_to_normalized_call(workspace):
    with ExecutorDriver(workspace, permissions={"deny": ["write_file(locked.txt)"]}) as driver:
        result = driver.call_tool("functions.Write", file_path="locked.txt", content="x")

    assert "deny rule" in result.text
    assert not (workspace / "locked.txt").exists()


def test_hooks_receive_normalized_call(workspace):
    hook = {"tools": ["bash"], "command": "cat > hook-input.json", "sandbox": False}
    with ExecutorDriver(workspace, hooks={"before_tool": [hook]}) as driver:
        driver.call_tool("Bash", cmd=["bash", "-lc", "echo hi"], description="Say hi")

    hook_input = json.loads((workspace / "hook-input.json").read_text())
    assert hook_input["tool"] == "bash"
    assert hook_input["arguments"] == {"command": "echo hi"}


def test_tool_started_event_contains_normalized_call(driver):
    driver.call_tool("LS", dir_path=".")

    (event,) = driver.frontend.get_events(ToolStarted)
    assert event.name == "list_dir"
    assert event.arguments == {"path": "."}


def test_custom_tool_normalization_only_decodes_containers(workspace):
    write_user_tool(
        "label.py",
        '''
        from segue import tool

        @tool
        def label(names: list[str], description: str = "default") -> str:
            """Label."""
            return repr((names, description))
        ''',
    )
    with ExecutorDriver(workspace) as driver:
        assert driver.call_tool("label", names='["a"]', description="").text == "(['a'], '')"


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [('{"pattern": "\\w"}', "escape"), ('{"pattern": "a', "Unterminated")],
)
def test_malformed_arguments_are_reported_with_the_parser_error(driver, text, expected_error):
    assert expected_error in driver.executor.resolve_call(ToolCall("1", "search_files", {}, text))


@pytest.mark.slow
def test_normalization_is_idempotent_for_arbitrary_arguments(driver):
    @given(
        st.sampled_from(sorted(driver.executor.tools)), st.dictionaries(ARGUMENT_NAMES, JSON_VALUES)
    )
    def assert_normalization_is_idempotent(name, arguments):
        tool = driver.executor.tools[name]
        normalized_arguments = tool.normalize_arguments(arguments)
        assert tool.normalize_arguments(normalized_arguments) == normalized_arguments

    assert_normalization_is_idempotent()
