import asyncio
import base64
import json
import os
import re
import tracemalloc

import pytest

from segue.core.errors import ToolError
from segue.core.messages import ToolCall
from segue.host.secrets import MASK
from segue.tools.builtin.file_ranges import BLOCK_BYTES
from segue.tools.builtin.read import FileInfoTool, ListDirTool, ReadFileTool
from segue.tools.executor import ToolExecutor
from support.file_tools import DUMMY_KEY, DUMMY_KEY_SETTINGS, call_tool, prepare_call
from support.tools import create_tool_context


@pytest.fixture
def read_content(workspace):
    def read_content(content, *, limits=None, **arguments):
        (workspace / "f").write_bytes(content)
        context = create_tool_context(
            workspace, tools={"read_file": limits or {}}, **DUMMY_KEY_SETTINGS
        )
        return call_tool(ReadFileTool(context), path="f", **arguments)

    return read_content


@pytest.mark.parametrize("content", [b"a\n\nb\n", b"a\n\nb", b"\xef\xbb\xbfa\r\n\r\nb\r\n"])
def test_line_numbers_are_independent_of_bom_and_line_endings(read_content, content):
    assert read_content(content, line_numbers=True).removesuffix("\n") == "1\ta\n2\t\n3\tb"


@pytest.mark.parametrize("text", ["a\n\n\tb {}\n", "1\ta"])
def test_small_file_is_returned_verbatim(read_content, text):
    assert read_content(text.encode()) == text


def test_blank_file_returns_notice(read_content):
    assert read_content(b"\n\n") == "\n\n[Lines 1-2 are blank and end the file.]"


def test_range_notice_reports_remainder(read_content):
    assert read_content(b"a\nb\nc\nd\n", start_line=2, max_lines=2) == (
        "b\nc\n[Lines 2-3; 1 more line. Continue with start_line=4]"
    )
    assert read_content(b"a\nb\n", start_line=2, max_lines=1) == "b\n"
    assert read_content(b"abcdef", start_byte=1, max_bytes=2) == (
        "bc\n[3 more bytes. Continue with start_byte=3]"
    )


def test_empty_file_returns_notice(read_content):
    assert read_content(b"") == "[The file is empty.]"


@pytest.mark.parametrize(
    ("content", "arguments", "expected_error"),
    [
        (b"ab", {"start_byte": 3}, "has 2 bytes"),
        (b"ab", {"start_line": -1}, "Bad arguments"),
        (b"ab", {"encoding": "zlib"}, "not a text encoding"),
        (b"abc", {"encoding": "utf-16"}, "not utf-16 text"),
    ],
)
def test_invalid_argument_is_rejected(read_content, content, arguments, expected_error):
    with pytest.raises(ToolError, match=expected_error):
        read_content(content, **arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_pagination_returns_each_line_once(read_content, encoding):
    lines = [f"línea {n} " + "é" * (n % 90) for n in range(5000)]
    content = "\n".join(lines).encode(encoding)
    received_lines, start_line = [], 1
    while start_line:
        text = read_content(content, start_line=start_line, encoding=encoding, line_numbers=True)
        body, _, notice = text.partition("\n[")
        assert len(body.encode()) <= 64 * 1024
        received_lines += body.split("\n")
        assert not notice or f"; {len(lines) - len(received_lines):,} more line" in notice
        start_line = notice and int(re.search(r"start_line=(\d+)", notice)[1])
    assert received_lines == [f"{n}\t{line}" for n, line in enumerate(lines, 1)]


def test_max_lines_limit_applies_unless_zero(read_content):
    content = b"x\n" * 50_000
    assert read_content(content).endswith(
        "x\n[Lines 1-2000; 48,000 more lines. Continue with start_line=2001]"
    )
    assert read_content(content, limits={"max_lines": 0, "max_bytes": 0}) == content.decode()


def test_overlong_line_is_paginated_by_bytes(read_content):
    content = ("short\n" + "€" * 100_000).encode()
    assert read_content(content) == "short\n[Lines 1-1; 1 more line. Continue with start_line=2]"
    text, concatenated_text = read_content(content, start_line=2), ""
    while notice_match := re.search(r"\n\[.*start_byte=(\d+)\]$", text):
        assert len(text.encode()) < 64 * 1024 + 100
        concatenated_text += text[: notice_match.start()]
        text = read_content(content, start_byte=int(notice_match[1]))
    assert concatenated_text + text == "€" * 100_000


def test_line_that_crosses_block_boundary_is_not_reported_as_read(read_content):
    # Without its carriage returns, the first block fits `max_bytes`. It ends inside line 656.
    content = (b"x" * 98 + b"\r\n") * 1000
    text = read_content(content, limits={"max_bytes": BLOCK_BYTES - 100}, start_line=1)
    assert text.endswith("Continue with start_line=656]")


def test_large_file_is_read_with_bounded_memory(workspace):
    with open(workspace / "huge", "wb") as file:
        file.write(b"line\n" * 20_000)
        file.seek(5 * 2**30)
        file.write(b"the end")
    tool = ReadFileTool(create_tool_context(workspace))
    tracemalloc.start()
    try:
        assert call_tool(tool, path="huge", max_lines=1).startswith(
            "line\n[Lines 1-1; 5,368,709,122 more"
        )
        assert call_tool(tool, path="huge", start_byte=5 * 2**30) == "the end"
        assert "start_byte=" in call_tool(tool, path="huge", start_line=20_001)
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


def test_secret_crossing_range_boundary_is_masked(read_content, monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", DUMMY_KEY)
    content = f"key = {DUMMY_KEY} # rest".encode()
    assert read_content(content, limits={"max_bytes": 20}).startswith(f"key = {MASK}\n[")
    assert read_content(content, start_byte=12) == f"{MASK} # rest"


def test_range_inside_secret_of_known_format_is_masked(read_content):
    assert read_content(b"t = ghp_" + b"A1b2" * 9 + b" # rest", start_byte=12) == f"{MASK} # rest"
    lines = ["-----BEGIN PRIVATE KEY-----", *["A1b2" * 16] * 3, "A1b2", "-----END PRIVATE KEY-----"]
    page = read_content("\n".join(lines).encode(), start_line=3, max_lines=3)
    assert page.count(MASK) == 3
    assert "A1b2" not in page
    assert "start_line=6" in page


def test_binary_file_returns_notice(read_content):
    assert "binary file of 6 bytes" in read_content("hi!".encode("utf-16-le"))


def test_encoding_argument_selects_decoder(read_content):
    assert read_content("hi".encode("utf-16"), encoding="utf-16") == "hi"
    assert read_content(b"caf\xe9") == "caf\ufffd"
    assert read_content(b"caf\xe9", encoding="latin-1") == "café"


def test_image_is_returned_untruncated(workspace):
    content = b"\x89PNG\r\n\x1a\n" + bytes(100_000)
    (workspace / "shot").write_bytes(content)
    [image] = prepare_call(ReadFileTool(create_tool_context(workspace)), path="shot")[1]().images
    assert image.media_type == "image/png"
    assert base64.b64decode(image.data) == content


def test_fifo_is_rejected_without_blocking(workspace):
    os.mkfifo(workspace / "pipe")
    with pytest.raises(OSError, match="Is a pipe"):
        call_tool(ReadFileTool(create_tool_context(workspace)), path="pipe")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_mark_selects_encoding(read_content, encoding):
    content = "\ufeffSELECT é\r\nFROM t".encode(encoding)
    assert read_content(content) == "SELECT é\nFROM t"
    assert read_content(content, start_line=2) == "FROM t"


@pytest.mark.parametrize("content", [b"a\nb\n", b"a\nb"])
def test_start_line_past_end_returns_last_page(read_content, content):
    notice_template = "[start_line=3 is past the end: the file has 2 lines. Shown from line {}.]"
    assert read_content(content, start_line=3) == "a\nb\n" + notice_template.format(1)
    assert read_content(content, start_line=3, max_lines=1) == "b\n" + notice_template.format(2)
    assert read_content(content * 100, start_line=999).count("\n") == 40
    assert read_content(b"", start_line=3).startswith("[The file is empty.]")


def test_lines_take_precedence_over_bytes(read_content):
    content = b"ab\ncd"
    assert read_content(content, start_line=1, start_byte=1, max_bytes=1) == "ab\ncd"
    assert read_content(content, start_line=2, start_byte=1) == "cd"
    assert read_content(content, max_lines=9, start_byte=1) == "ab\ncd"
    assert read_content(content, start_line=2, start_byte=4).startswith(
        "cd\n[start_byte was ignored"
    )


def execute_path_call(workspace, tool_name, path, **config_tables):
    results = []
    executor = ToolExecutor(create_tool_context(workspace, **config_tables))
    asyncio.run(executor.run([ToolCall("1", tool_name, {"path": path})], results.append))
    return results[0]


def test_reading_a_directory_lists_its_entries(workspace):
    (workspace / "src").mkdir()
    (workspace / "src/a.py").touch()
    result = execute_path_call(workspace, "read_file", "src")
    assert not result.is_error
    assert json.loads(result.text) == [{"name": "a.py", "kind": "file", "size": 0}]


@pytest.mark.parametrize("rule", ["list_dir", "list_dir(src)", "read(src)"])
def test_reading_directory_applies_list_dir_rules(workspace, rule):
    (workspace / "src").mkdir()
    (workspace / "src/a.py").touch()
    result = execute_path_call(workspace, "read_file", "src", permissions={"deny": [rule]})
    assert result.is_error
    assert "a.py" not in result.text


def test_empty_listing_reports_its_cause(workspace):
    tool = ListDirTool(create_tool_context(workspace))
    assert call_tool(tool) == "[The directory is empty.]"
    (workspace / ".a").touch()
    assert call_tool(tool) == "[0 of 1 entry match: 1 hidden. Set show_hidden to list them.]"
    (workspace / "b").touch()
    (workspace / "c").touch()
    assert call_tool(tool, pattern="*.py").startswith("[0 of 3 entries match pattern='*.py'.")


def test_action_declares_symlink_target(workspace, home):
    (home / "f").write_text("outside")
    (workspace / "link").symlink_to(home / "f")
    tool = ReadFileTool(create_tool_context(workspace))
    action, _ = prepare_call(tool, path="link")
    assert action.read_paths == (str(home / "f"),)
    assert not action.has_side_effects


def test_symlink_created_during_approval_is_not_followed(workspace, home):
    (home / "f").write_text("outside")
    tool = ReadFileTool(create_tool_context(workspace))
    _, run_call = prepare_call(tool, path="later/f")
    (workspace / "later").symlink_to(home)
    with pytest.raises(ToolError, match="resolves to a different path"):
        run_call()


def test_list_dir_returns_filtered_entries_with_metadata(workspace):
    (workspace / "b.py").write_text("12")
    (workspace / ".hidden").touch()
    (workspace / "a").mkdir()
    (workspace / "c").symlink_to("gone")
    tool = ListDirTool(create_tool_context(workspace))
    assert json.loads(call_tool(tool)) == [
        {"name": "a", "kind": "directory"},
        {"name": "b.py", "kind": "file", "size": 2},
        {"name": "c", "kind": "link", "target": "gone"},
    ]
    assert [entry["name"] for entry in json.loads(call_tool(tool, pattern="*.py"))] == ["b.py"]
    assert ".hidden" in call_tool(tool, show_hidden=True)


def test_file_info_omits_timestamps_when_reproducible(workspace):
    (workspace / "f").write_text("123")
    (workspace / "f").chmod(0o750)
    os.utime(workspace / "f", (0, 86400))
    metadata = {"path": "f", "kind": "file", "size": 3, "permissions": "rwxr-x---"}
    timestamps = {"modified": "1970-01-02T00:00:00Z", "accessed": "1970-01-01T00:00:00Z"}
    assert (
        json.loads(call_tool(FileInfoTool(create_tool_context(workspace)), path="f"))
        == metadata | timestamps
    )
    context = create_tool_context(workspace, defaults={"reproducible_tools": True})
    assert json.loads(call_tool(FileInfoTool(context), path="f")) == metadata
