import asyncio
import errno
import json
import os

import pytest

from segue.checkpoints import CheckpointHistory
from segue.core.events import Answer
from segue.tools.builtin import transaction
from segue.tools.builtin.patch.tool import ApplyPatchTool
from support.checkpoints import read_directory_tree
from support.custom_tools import ExecutorDriver
from support.file_tools import prepare_call
from support.tools import create_tool_context

ADD_OPERATION = "*** Add File: sub/new\n+new"
UPDATE_OPERATION = "*** Update File: a\n-alpha\n+ALPHA"
DELETE_OPERATION = "*** Delete File: b"
MOVE_OPERATION = "*** Update File: c\n*** Move to: dir/moved\n-gamma\n+GAMMA"
OPERATIONS = (ADD_OPERATION, UPDATE_OPERATION, DELETE_OPERATION, MOVE_OPERATION)


@pytest.fixture(autouse=True)
def original_tree(workspace):
    for name, text in (("a", "alpha\n"), ("b", "beta\n"), ("c", "gamma\n")):
        (workspace / name).write_text(text)
    (workspace / "c").chmod(0o751)
    return read_directory_tree(workspace)


def format_patch(*operations):
    return "\n".join(["*** Begin Patch", *operations, "*** End Patch"])


def apply_patch(workspace, *operations, **tables):
    with ExecutorDriver(workspace, **tables) as driver:
        return driver.call_tool("apply_patch", input=format_patch(*operations))


def test_patch_is_approved_and_undone_as_one_change(workspace, original_tree):
    with ExecutorDriver(workspace, Answer("y"), defaults={"yes": False}) as driver:
        result = driver.call_tool("apply_patch", input=format_patch(*OPERATIONS))
    assert result.text.splitlines() == [
        "Created sub/new.",
        "Edited a.",
        "Deleted b.",
        "Edited and moved c to dir/moved.",
    ]
    (question,) = driver.frontend.questions
    assert all(line in question.detail for line in ("+new", "+ALPHA", "-beta", "+GAMMA"))
    files = {
        name: content for name, (_, content) in read_directory_tree(workspace).items() if content
    }
    assert files == {"sub/new": b"new\n", "a": b"ALPHA\n", "dir/moved": b"GAMMA\n"}
    assert (workspace / "dir/moved").stat().st_mode & 0o777 == 0o751
    asyncio.run(
        CheckpointHistory(
            driver.context.workspace.home_directory, "s1", driver.context.workspace.directory
        ).undo_turn()
    )
    assert read_directory_tree(workspace) == original_tree


@pytest.mark.parametrize(
    ("operation", "expected_error"),
    [
        ("*** Update File: c\n-delta", "In c: the context"),
        ("*** Update File: x/c\n-gamma", "exists at: c"),
        ("*** Add File: c\n+x", "you have not read it"),
        ("*** Update File: c\n*** Move to: a", "conflicting operations on a"),
        ("*** Delete File: a", "conflicting operations on a"),
        ("*** Add File: sub\n+x", "not a file"),
        ("*** Add File: .git/hooks/pre-commit\n+x", "protected"),
        ("*** Update File: c\n*** Move to: ../outside", "outside the workspace"),
    ],
)
def test_invalid_operation_leaves_all_files_unchanged(
    workspace, original_tree, operation, expected_error
):
    result = apply_patch(workspace, ADD_OPERATION, UPDATE_OPERATION, DELETE_OPERATION, operation)
    assert result.is_error
    assert expected_error in result.text
    assert read_directory_tree(workspace) == original_tree


@pytest.mark.parametrize(("function_name", "failing_path"), [("replace", "moved"), ("unlink", "c")])
def test_io_error_during_commit_is_rolled_back(
    workspace, original_tree, monkeypatch, function_name, failing_path
):
    original_function = getattr(os, function_name)

    def fail_for_path(*paths, **keywords):
        if os.path.basename(paths[-1]) == failing_path:
            raise OSError(errno.EIO, "Input/output error")
        original_function(*paths, **keywords)

    monkeypatch.setattr(os, function_name, fail_for_path)
    assert "Input/output error" in apply_patch(workspace, *OPERATIONS).text
    assert read_directory_tree(workspace) == original_tree


def test_move_is_rejected_if_source_changes_during_commit(workspace, monkeypatch):
    write_if_unchanged = transaction.write_if_unchanged

    def append_then_write(*arguments, **keywords):
        (workspace / "c").write_text("gamma\ndelta\n")
        return write_if_unchanged(*arguments, **keywords)

    monkeypatch.setattr(transaction, "write_if_unchanged", append_then_write)
    assert "c changed after" in apply_patch(workspace, MOVE_OPERATION).text
    assert sorted(os.listdir(workspace)) == ["a", "b", "c"]


@pytest.mark.parametrize("effect", ["deny", "ask"])
@pytest.mark.parametrize(
    ("rule", "operation"),
    [
        ("apply_patch", UPDATE_OPERATION),
        ("edit_file", UPDATE_OPERATION),
        ("edit_file(a)", UPDATE_OPERATION),
        ("edit_file(a)", "*** Update File: a\n-alpha mismatch"),
        ("write(a)", UPDATE_OPERATION),
        ("write_file(sub/**)", ADD_OPERATION),
        ("delete_file", DELETE_OPERATION),
        ("delete_file(c)", MOVE_OPERATION),
        ("edit_file(c)", MOVE_OPERATION),
        ("read_file(c)", MOVE_OPERATION),
        ("write_file(dir/**)", MOVE_OPERATION),
    ],
)
def test_rules_for_the_equivalent_tool_apply(workspace, original_tree, effect, rule, operation):
    result = apply_patch(workspace, operation, permissions={effect: [rule]})
    assert f"{effect} rule `{rule}`" in result.text
    assert read_directory_tree(workspace) == original_tree


@pytest.mark.parametrize(
    ("rule", "operation", "should_be_allowed"),
    [
        ("edit_file(a)", UPDATE_OPERATION, True),
        ("edit_file", DELETE_OPERATION, False),
        ("apply_patch", DELETE_OPERATION, True),
    ],
)
def test_allow_rule_applies_only_to_its_operations(workspace, rule, operation, should_be_allowed):
    result = apply_patch(
        workspace, operation, defaults={"yes": False}, permissions={"allow": [rule]}
    )
    assert result.is_error != should_be_allowed


def test_no_edit_mode_rejects_patch(workspace, original_tree):
    assert apply_patch(workspace, UPDATE_OPERATION, defaults={"edit": False}).is_error
    assert read_directory_tree(workspace) == original_tree


def test_tools_option_restricts_operations(workspace):
    defaults = {"tools": ["apply_patch", "edit_file"]}
    assert (
        "needs delete_file"
        in apply_patch(workspace, UPDATE_OPERATION, DELETE_OPERATION, defaults=defaults).text
    )
    assert not apply_patch(workspace, UPDATE_OPERATION, defaults=defaults).is_error
    assert not apply_patch(
        workspace, DELETE_OPERATION, defaults={"tools": ["apply_patch"]}
    ).is_error


def test_repeated_update_and_delete_then_add_are_allowed(workspace):
    apply_patch(
        workspace,
        UPDATE_OPERATION,
        "*** Update File: ./a\n+2",
        DELETE_OPERATION,
        "*** Add File: b\n+B",
    )
    assert [(workspace / name).read_text() for name in "ab"] == ["ALPHA\n2\n", "B\n"]


def test_update_preserves_encoding(workspace):
    (file := workspace / "é.json").write_bytes("\ufeff[\r\n1]\r\n".encode("utf-16-be"))
    apply_patch(workspace, "*** Update File: e\u0301.json\n-1]\n+é]")
    assert file.read_bytes() == "\ufeff[\r\né]\r\n".encode("utf-16-be")


def test_update_reports_new_syntax_error(workspace):
    (workspace / "a.json").write_bytes("\ufeff[\r\n1]\r\n".encode("utf-16-be"))
    result = apply_patch(workspace, "*** Update File: a.json\n-1]\n+é]")
    assert "syntax error at line 2" in result.text


def test_move_onto_existing_file_is_rejected(workspace):
    assert "already exists" in apply_patch(workspace, "*** Update File: a\n*** Move to: b").text


def test_binary_file_can_be_moved(workspace):
    (workspace / "a").write_bytes(b"\0\xff")
    assert apply_patch(workspace, "*** Update File: a\n*** Move to: d").text == "Moved a to d."
    assert (workspace / "d").read_bytes() == b"\0\xff"


def test_symlink_is_followed_only_by_update(workspace):
    (workspace / "link").symlink_to("a")
    apply_patch(workspace, "*** Update File: link\n+2")
    assert "symbolic" in apply_patch(workspace, "*** Update File: link\n*** Move to: d").text
    apply_patch(workspace, "*** Delete File: link")
    assert (workspace / "a").read_text() == "alpha\n2\n"
    assert not (workspace / "link").is_symlink()


def test_update_is_reapplied_after_concurrent_change_to_other_lines(workspace):
    _, run_call = prepare_call(
        ApplyPatchTool(create_tool_context(workspace)),
        input=format_patch(UPDATE_OPERATION, DELETE_OPERATION),
    )
    (workspace / "a").write_text("first\nalpha\n")
    run_call()
    assert (workspace / "a").read_text() == "first\nALPHA\n"


def test_shell_invocation_is_accepted_as_input(workspace):
    with ExecutorDriver(workspace) as driver:
        command = f"cd sub && apply_patch <<'EOF'\n{format_patch(ADD_OPERATION)}\nEOF"
        assert driver.call_tool("apply_patch", input=command).text == "Created sub/sub/new."


@pytest.mark.parametrize("tool", ["apply_patch", "write_file", "edit_file", "delete_file"])
def test_hook_for_equivalent_tool_blocks_patch(workspace, original_tree, tool):
    hooks = {"before_tool": [{"command": "exit 2", "tools": [tool]}]}
    assert "blocked by a before_tool hook" in apply_patch(workspace, *OPERATIONS, hooks=hooks).text
    assert read_directory_tree(workspace) == original_tree


def test_hooks_receive_equivalent_call_and_its_path(workspace):
    after_hook = {"command": 'cat > input; echo "$@" > files', "tools": ["edit_file"]}
    hooks = {"after_tool": [after_hook], "check": 'echo "$@" > checked'}
    apply_patch(workspace, ADD_OPERATION, UPDATE_OPERATION, hooks=hooks)
    arguments = json.loads((workspace / "input").read_text())["arguments"]
    assert arguments == {"path": "a", "old_string": "alpha", "new_string": "ALPHA"}
    assert (workspace / "files").read_text() == "./a\n"
    assert (workspace / "checked").read_text() == "./sub/new ./a\n"
