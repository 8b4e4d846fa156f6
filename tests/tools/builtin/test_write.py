import os
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segue.context.attachments import build_prompt_parts
from segue.core.errors import ToolError
from segue.host.secrets import MASK
from segue.tools.attachments import authorize_and_record_attachment
from segue.tools.builtin.file_changes import MAX_FILE_BYTES
from segue.tools.builtin.read import ReadFileTool
from segue.tools.builtin.write import DeleteFileTool, EditFileTool, WriteFileTool
from support.file_tools import DUMMY_KEY, DUMMY_KEY_SETTINGS, call_tool, prepare_call
from support.tools import create_tool_context

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def context(workspace):
    return create_tool_context(workspace, **DUMMY_KEY_SETTINGS)


@pytest.fixture
def file(workspace):
    (workspace / "f").write_text("one\ntwo\n")
    return workspace / "f"


def edit_file(context, old_text="one", new_text="1", path="f", **extra_arguments):
    return call_tool(
        EditFileTool(context),
        path=path,
        old_string=old_text,
        new_string=new_text,
        **extra_arguments,
    )


def test_removed_workspace_is_not_recreated(workspace):
    (removed_directory := workspace / "tree").mkdir()
    _, run_call = prepare_call(
        WriteFileTool(create_tool_context(removed_directory)), path="a", content="hi"
    )
    removed_directory.rmdir()
    with pytest.raises(ToolError, match="no longer exists"):
        run_call()
    assert not removed_directory.exists()


def test_write_creates_parent_directories_only_when_run(context, workspace):
    action, run_call = prepare_call(WriteFileTool(context), path="a/b/c", content="hi\n")
    assert action.write_paths == (str(workspace / "a/b/c"),)
    assert action.has_side_effects
    assert action.diff == "--- /dev/null\n+++ b/a/b/c\n@@ -0,0 +1 @@\n+hi\n"
    assert os.listdir(workspace) == []
    assert run_call().diff == action.diff
    assert (workspace / "a/b/c").read_text() == "hi\n"


@pytest.mark.parametrize(
    ("initial_bytes", "arguments", "expected_bytes"),
    [
        (BOM + b"a\r\n", {}, BOM + b"x\r\ny\r\n"),
        (b"a\nb\r\n", {"append": True}, b"a\nb\r\nx\r\ny\r\n"),
        (b"\xff\r", {"append": True}, b"\xff\rx\ny\n"),
        (b"\0\1", {}, b"x\ny\n"),
        ("a".encode("utf-16"), {"append": True, "encoding": "utf-16"}, "ax\ny\n".encode("utf-16")),
    ],
)
def test_write_preserves_bom_line_endings_and_encoding(
    context, file, initial_bytes, arguments, expected_bytes
):
    file.write_bytes(initial_bytes)
    call_tool(ReadFileTool(context), path="f")
    call_tool(WriteFileTool(context), path="f", content="x\ny\n", **arguments)
    assert file.read_bytes() == expected_bytes


# Bytes that an edit could wrongly normalize. Uppercase letters are reserved to delimit the match.
_BYTE_SEQUENCES = [b"a", b"b", b" ", b"\t", b"\n", b"\r\n", b"\xff", b"\xe9", b"\x0c", BOM]
_BYTE_SEQUENCES += [character.encode() for character in "“\u00a0\u2028é"]
_SURROUNDING_BYTES = st.lists(st.sampled_from([*_BYTE_SEQUENCES, b"\r"])).map(b"".join)
_LINE_LISTS = st.lists(st.text("ab \t“é", max_size=4), min_size=1, max_size=4)


@pytest.mark.slow
@given(
    head=_SURROUNDING_BYTES,
    tail=_SURROUNDING_BYTES,
    old_lines=_LINE_LISTS,
    new_lines=_LINE_LISTS,
    crlf_flags=st.lists(st.booleans(), min_size=4),
)
def test_edit_changes_only_matched_bytes(
    tmp_path_factory, head, tail, old_lines, new_lines, crlf_flags
):
    file = tmp_path_factory.mktemp("edit") / "f"
    endings = ["\r\n" if is_crlf else "\n" for is_crlf in crlf_flags]
    original_text = old_lines[0] + "".join(
        ending + line for ending, line in zip(endings, old_lines[1:], strict=False)
    )
    file.write_bytes(head + f"A{original_text}Z".encode() + tail)
    old_text, new_text = "A" + "\n".join(old_lines) + "Z", "N" + "\n".join(new_lines) + "W"
    if (head + tail).decode(errors="ignore").encode() != head + tail:
        new_text = new_text.encode("ascii", "ignore").decode()  # non-ASCII text would mix encodings
    edit_file(create_tool_context(file.parent), old_text, new_text)
    edited_bytes = file.read_bytes()
    assert edited_bytes.startswith(head)
    assert edited_bytes.endswith(tail)
    assert (
        edited_bytes[len(head) : len(edited_bytes) - len(tail)].replace(b"\r\n", b"\n")
        == new_text.encode()
    )


def test_non_utf8_bytes_are_preserved(context, file):
    file.write_bytes(b"caf\xe9 one\n\xff\xfe\n")
    call_tool(ReadFileTool(context), path="f")
    edit_file(context, "caf\ufffd one", "caf\ufffd 1")  # as read_file returns it
    assert file.read_bytes() == b"caf\xe9 1\n\xff\xfe\n"
    with pytest.raises(ToolError, match="its actual encoding"):
        call_tool(WriteFileTool(context), path="f", content="caf\ufffd 2\n")


def test_explicit_encoding_must_round_trip(context, file):
    file.write_bytes("\ufeffone\r\n".encode("utf-16-be"))
    for wrong_encoding in ("utf-8", "utf-16"):
        with pytest.raises(ToolError, match="utf-16-be"):
            edit_file(context, encoding=wrong_encoding)
    edit_file(context, new_text="1\né", encoding="utf-16-be")
    assert file.read_bytes() == "\ufeff1\r\né\r\n".encode("utf-16-be")


def test_edit_through_symlink_writes_target_and_preserves_links(context, workspace, home):
    target = home / "target"
    target.write_text("one and a long tail")
    os.link(target, home / "twin")
    (workspace / "f").symlink_to(target)
    action, run_call = prepare_call(
        EditFileTool(context), path="f", old_string="one and a long", new_string="1"
    )
    assert action.write_paths == (str(target),)
    run_call()
    assert (workspace / "f").is_symlink()
    assert (home / "twin").read_text() == "1 tail"
    assert not [name for name in os.listdir(home) if "target." in name]


def test_edit_preserves_mode_and_owner(context, file):
    if os.getuid() == 0:
        os.chown(file, 1234, 4321)
    file.chmod(0o4751)
    stat_before = file.stat()
    edit_file(context)
    stat_after = file.stat()
    assert stat_after.st_ino != stat_before.st_ino
    assert stat_after.st_mode == stat_before.st_mode
    assert stat_after.st_uid == stat_before.st_uid
    assert stat_after.st_gid == stat_before.st_gid


def test_edit_preserves_extended_attributes(context, file):
    try:
        os.setxattr(file, "user.note", b"kept")
    except (AttributeError, OSError):
        pytest.skip("the file system does not support extended attributes")
    edit_file(context)
    assert os.getxattr(file, "user.note") == b"kept"


@pytest.mark.skipif(os.getuid() == 0, reason="root may write any file")
def test_read_only_file_is_not_edited(context, file):
    file.chmod(0o444)
    with pytest.raises(PermissionError):
        edit_file(context)


@pytest.mark.parametrize("padding", ["", "x\n" * 50_000])
def test_changed_file_requires_new_read_after_resume(workspace, file, padding):
    file.write_text(padding + "first")
    call_tool(ReadFileTool(create_tool_context(workspace)), path="f")
    file.write_text(padding + "the user's")
    context = create_tool_context(workspace, tools={"read_file": {"max_bytes": 0, "max_lines": 0}})
    for tool_class, extra_arguments in ((WriteFileTool, {"content": "new"}), (DeleteFileTool, {})):
        with pytest.raises(ToolError, match="changed since you read it"):
            call_tool(tool_class(context), path="f", **extra_arguments)
    call_tool(ReadFileTool(context), path="f")
    call_tool(WriteFileTool(context), path="f", content=padding + "new")
    call_tool(WriteFileTool(context), path="f", content="newer")
    assert file.read_text() == "newer"


def test_only_external_content_change_makes_written_file_stale(context, file):
    file.unlink()
    call_tool(WriteFileTool(context), path="f", content="never read")
    os.utime(file, (0, 0))
    call_tool(WriteFileTool(context), path="f", content="mine")
    file.write_text("hers")
    with pytest.raises(ToolError, match="changed since"):
        call_tool(WriteFileTool(context), path="f", content="lost")


def test_edit_of_stale_file_does_not_clear_staleness(context, file):
    call_tool(ReadFileTool(context), path="f")
    file.write_text("one\nhers\n")
    assert "have changed since you read it" in edit_file(context)
    with pytest.raises(ToolError, match="changed since"):
        call_tool(WriteFileTool(context), path="f", content="1\ntwo\n")
    assert file.read_text() == "1\nhers\n"


@pytest.mark.parametrize(
    ("tool_class", "arguments"),
    [
        (WriteFileTool, {"path": "f", "content": "x"}),
        (WriteFileTool, {"path": "new", "content": "x"}),
        (EditFileTool, {"path": "f", "old_string": "one", "new_string": "1"}),
        (DeleteFileTool, {"path": "f"}),
    ],
)
def test_file_changed_during_approval_is_not_modified(
    context, workspace, file, tool_class, arguments
):
    call_tool(ReadFileTool(context), path="f")
    tool = tool_class(context)
    _, run_call = prepare_call(tool, **arguments)
    (workspace / arguments["path"]).write_text("one, by the user")
    prepare_call(tool, **arguments)  # an identical second call must not replace the approved plan
    with pytest.raises(ToolError, match="after the call was planned"):
        run_call()
    assert (workspace / arguments["path"]).read_text() == "one, by the user"


def test_symlink_created_during_approval_is_not_followed(context, workspace, home):
    _, run_call = prepare_call(WriteFileTool(context), path="sub/new", content="x")
    (workspace / "sub").symlink_to(home)
    with pytest.raises(ToolError, match="resolves to a different path"):
        run_call()
    assert not (home / "new").exists()


def test_failed_edit_plan_is_read_only(context, file):
    action, run_call = prepare_call(
        EditFileTool(context), path="f", old_string="one more", new_string="1"
    )
    assert action.read_paths == (str(file),)
    assert action.write_paths == ()
    assert action.diff == ""
    file.write_text("one more")
    with pytest.raises(ToolError, match="1\tone"):
        run_call()
    assert file.read_text() == "one more"


def test_multiple_edits_are_atomic(context, file):
    edits = [{"old_string": "one", "new_string": "1"}, {"old_string": "1\ntwo", "new_string": "3"}]
    with pytest.raises(ToolError, match="In edit 3"):
        call_tool(EditFileTool(context), path="f", edits=[*edits, edits[0]])
    assert file.read_text() == "one\ntwo\n"
    call_tool(EditFileTool(context), path="f", edits=edits)
    assert file.read_text() == "3\n"


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"new_text": None}, "new_string is missing"),
        ({"old_text": ""}, "old_string is empty"),
        ({"new_text": "one"}, "change nothing"),
        ({"path": "gone"}, "No such file"),
        ({"new_text": "€", "encoding": "latin-1"}, "cannot be written as latin-1"),
        ({"new_text": MASK}, "overwrite the secret"),
    ],
)
def test_invalid_edit_is_rejected(context, file, arguments, expected_error):
    with pytest.raises(ToolError, match=expected_error):
        edit_file(context, **arguments)
    assert file.read_text() == "one\ntwo\n"


@pytest.fixture
def secret_file(file, monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", DUMMY_KEY)
    file.write_text(f"one\ntoken {'.' * 180}{DUMMY_KEY}\n")
    return file


def test_secret_is_masked_in_edit_error(secret_file, context):
    with pytest.raises(ToolError, match="closest match") as error_info:
        edit_file(context, "token gone")
    assert DUMMY_KEY[:8] not in str(error_info.value)


def test_secret_is_masked_in_diff(secret_file, context):
    action, _ = prepare_call(EditFileTool(context), path="f", old_string="one", new_string="1")
    assert DUMMY_KEY not in action.diff


def test_secret_is_not_overwritten_by_its_mask(secret_file, context):
    call_tool(ReadFileTool(context), path="f")
    with pytest.raises(ToolError, match="overwrite the secret"):
        call_tool(WriteFileTool(context), path="f", content=f"token {MASK}")


def test_file_containing_literal_mask_can_be_edited(context, file):
    file.write_text(f"one {MASK}")
    edit_file(context)
    assert file.read_text() == f"1 {MASK}"


def test_oversized_file_can_only_be_deleted(context, file):
    os.truncate(file, MAX_FILE_BYTES + 1)
    with pytest.raises(ToolError, match="exceeds the limit"):
        call_tool(WriteFileTool(context), path="f", content="x", append=True)
    call_tool(DeleteFileTool(context), path="f")
    assert not file.exists()


def test_delete_removes_symlink_but_not_target(context, workspace, home):
    (workspace / "link").symlink_to(home)
    action, run_call = prepare_call(DeleteFileTool(context), path="link/")
    assert action.write_paths == (str(workspace / "link"),)
    run_call()
    assert os.listdir(workspace) == []
    assert home.is_dir()


def test_delete_rejects_directory(context):
    with pytest.raises(OSError, match="Is a directory"):
        call_tool(DeleteFileTool(context), path=".")


def test_unread_file_is_not_replaced_until_read(context, file):
    for _ in range(2):
        with pytest.raises(ToolError, match="you have not read it"):
            call_tool(WriteFileTool(context), path="f", content="new")
    assert file.read_text() == "one\ntwo\n"
    call_tool(ReadFileTool(context), path="f")
    call_tool(WriteFileTool(context), path="f", content="new")
    assert file.read_text() == "new"


@pytest.mark.parametrize("arguments", [{}, {"max_lines": 5}, {"start_line": 9999}])
def test_partially_read_file_is_not_replaced(context, file, arguments):
    file.write_text("".join(f"def f{number}(): pass\n" for number in range(1500)))
    call_tool(ReadFileTool(context), path="f", **arguments)
    edit_file(context, old_text="f7()", new_text="g()")

    with pytest.raises(ToolError, match="only part"):
        call_tool(WriteFileTool(context), path="f", content="new")


def test_paginated_read_allows_replacement_after_resume(context, file, workspace):
    call_tool(ReadFileTool(context), path="f", max_lines=1)
    with pytest.raises(ToolError, match="start_line=2"):
        call_tool(WriteFileTool(create_tool_context(workspace)), path="f", content="new")
    call_tool(ReadFileTool(create_tool_context(workspace)), path="f", start_line=2)

    call_tool(WriteFileTool(create_tool_context(workspace)), path="f", content="new")

    assert file.read_text() == "new"


@pytest.mark.parametrize(
    ("read_arguments", "expected_hint"),
    [
        ([{"start_byte": 9}], "start_line=1 "),
        ([{"max_lines": 1}, {"start_byte": 9}], "start_line=2 "),
        ([{"max_bytes": 2}, {"start_byte": 3}], "start_byte=2 "),
        ([{"max_bytes": 2}, {"start_line": 2}], "start_byte=2 "),
        ([{"max_lines": 1}, {"start_line": 3}], "start_line=2 "),
    ],
)
def test_reads_that_skip_content_do_not_allow_replacement(
    context, file, read_arguments, expected_hint
):
    file.write_text("one\ntwo\nthree\n")
    for arguments in read_arguments:
        call_tool(ReadFileTool(context), path="f", **arguments)

    with pytest.raises(ToolError, match=f"only part.* {expected_hint}"):
        call_tool(WriteFileTool(context), path="f", content="new")


def test_byte_range_truncated_by_max_lines_does_not_allow_replacement(workspace, file):
    context = create_tool_context(workspace, tools={"read_file": {"max_lines": 1}})
    call_tool(ReadFileTool(context), path="f", start_byte=0)

    with pytest.raises(ToolError, match=r"only part.* start_line=2 "):
        call_tool(WriteFileTool(context), path="f", content="new")


@pytest.mark.parametrize(
    ("encoding", "read_arguments"),
    [
        ("utf-8", [{"max_bytes": 6}, {"start_byte": 6}]),
        ("utf-8", [{"max_bytes": 6}, {"start_line": 2}]),
        ("utf-8-sig", [{"max_lines": 1}, {"start_byte": 7}]),
        ("utf-16", [{"max_lines": 1}, {"start_line": 2, "max_lines": 1}, {"start_line": 3}]),
    ],
)
def test_contiguous_reads_allow_replacement_after_resume(workspace, file, encoding, read_arguments):
    file.write_text("one\ntwo\nthree\n", encoding)
    for arguments in read_arguments:
        call_tool(ReadFileTool(create_tool_context(workspace)), path="f", **arguments)

    call_tool(WriteFileTool(create_tool_context(workspace)), path="f", content="new")

    assert file.read_text(encoding) == "new"


def test_overlong_line_read_in_byte_ranges_allows_replacement(workspace, file):
    file.write_text("x" * 15)
    context = create_tool_context(workspace, tools={"read_file": {"max_bytes": 10}})
    call_tool(ReadFileTool(context), path="f", start_line=1)
    call_tool(ReadFileTool(context), path="f", start_byte=10)

    assert call_tool(WriteFileTool(context), path="f", content="new") == "Replaced f."


def test_edit_and_append_do_not_count_as_read(context, file):
    edit_file(context)
    call_tool(WriteFileTool(context), path="f", content="three\n", append=True)
    with pytest.raises(ToolError, match="you have not read it"):
        call_tool(WriteFileTool(context), path="f", content="new")


@pytest.mark.parametrize("content", ["", "new"])
def test_lossless_write_requires_no_read(context, file, content):
    file.write_text(content)
    assert call_tool(WriteFileTool(context), path="f", content="new") == "Replaced f."


def test_no_read_is_required_if_read_file_is_disabled(workspace, file):
    call_tool(
        WriteFileTool(create_tool_context(workspace, defaults={"tools": ["write_file"]})),
        path="f",
        content="x",
    )
    assert file.read_text() == "x"


def test_attached_file_counts_as_read(context, file):
    build_prompt_parts(
        ["rewrite @f"],
        context.workspace.directory,
        print,
        partial(authorize_and_record_attachment, context),
    )
    call_tool(WriteFileTool(context), path="f", content="new")
    assert file.read_text() == "new"


@pytest.mark.parametrize(
    "top_level_arguments",
    [{"old_string": "one", "new_string": "1"}, {"old_string": "two"}, {"new_string": "1"}],
)
def test_top_level_strings_that_repeat_an_entry_of_edits_are_accepted(
    context, file, top_level_arguments
):
    edits = [{"old_string": "one", "new_string": "1"}, {"old_string": "two", "new_string": "2"}]
    call_tool(EditFileTool(context), path="f", edits=edits, **top_level_arguments)
    assert file.read_text() == "1\n2\n"


@pytest.mark.parametrize(("old_text", "new_text"), [("one", "uno"), ("two", "2"), ("one", "")])
def test_top_level_strings_that_contradict_edits_are_rejected(context, file, old_text, new_text):
    with pytest.raises(ToolError, match="match no entry of edits"):
        edit_file(context, old_text, new_text, edits=[{"old_string": "one", "new_string": "1"}])


def test_non_ascii_text_is_rejected_until_encoding_is_known(context, file):
    file.write_bytes(original_bytes := "# 設定\nname=a\n".encode("shift_jis"))
    call_tool(ReadFileTool(context), path="f")
    for tool_class, arguments in (
        (EditFileTool, {"old_string": "name=a", "new_string": "name=東京"}),
        (EditFileTool, {"old_string": "name=a", "new_string": "name=東京", "encoding": "UTF8"}),
        (WriteFileTool, {"content": "東京", "append": True}),
        (WriteFileTool, {"content": "東京"}),
    ):
        with pytest.raises(ToolError, match="the file's encoding"):
            call_tool(tool_class(context), path="f", **arguments)
    assert file.read_bytes() == original_bytes
    call_tool(ReadFileTool(context), path="f", encoding="shift_jis")
    edit_file(context, "name=a", "name=東京")
    assert file.read_text("shift_jis") == "# 設定\nname=東京\n"


def test_latin1_text_is_not_written_to_utf8_file(context, file):
    file.write_text("café one")
    with pytest.raises(ToolError, match="is UTF-8"):
        edit_file(context, new_text="é", encoding="latin-1")


@pytest.mark.parametrize(
    ("bom", "file_encoding", "read_encoding"),
    [
        ("\ufeff", "utf-16-le", "utf-16"),
        ("\ufeff", "utf-16-be", "utf-16"),
        ("\ufeff", "utf-32-le", "utf-32"),
        ("", "utf-16-le", "utf-16-le"),
        ("", "cp1252", "cp1252"),
        ("", "utf-8", "utf-8-sig"),
    ],
)
def test_replaced_file_retains_encoding_after_resume(
    workspace, file, bom, file_encoding, read_encoding
):
    file.write_bytes(f"{bom}café\r\n".encode(file_encoding))
    call_tool(ReadFileTool(create_tool_context(workspace)), path="f", encoding=read_encoding)
    for text in ("thé", "crème"):
        call_tool(WriteFileTool(create_tool_context(workspace)), path="f", content=f"{text}\n")
        assert file.read_bytes() == f"{bom}{text}\r\n".encode(file_encoding)


def test_explicit_encoding_converts_file(context, file):
    file.write_bytes(b"caf\xe9")
    call_tool(ReadFileTool(context), path="f", encoding="cp1252")
    with pytest.raises(ToolError, match="set encoding=utf-8"):
        call_tool(WriteFileTool(context), path="f", content="東京")
    call_tool(WriteFileTool(context), path="f", content="東京", encoding="utf-8")
    assert file.read_text() == "東京"


def test_recorded_encoding_expires_when_file_changes(context, file):
    file.write_bytes(b"caf\xe9 one")
    call_tool(ReadFileTool(context), path="f", encoding="cp1252")
    file.write_text("café one")
    edit_file(context, new_text="thé")
    assert file.read_text() == "café thé"


@pytest.mark.parametrize(
    ("tool_class", "arguments"),
    [(EditFileTool, {"old_string": "a", "new_string": "b"}), (DeleteFileTool, {})],
)
def test_missing_file_suggests_same_base_name(context, file, tool_class, arguments):
    with pytest.raises(ToolError, match="exists at: f"):
        call_tool(tool_class(context), path="src/f", **arguments)


def test_byte_order_mark_selects_encoding_of_edit(context, file):
    file.write_bytes("\ufeffone".encode("utf-16-be"))
    edit_file(context, new_text="é")
    assert file.read_bytes() == "\ufeffé".encode("utf-16-be")
