import os
import re

import msgspec
import pytest

from segue.host.secrets import MASK
from segue.tools import scratch
from segue.tools.base import RawToolOutput
from segue.tools.builtin.ask_user import AskUserTool
from segue.tools.builtin.fetch import FetchTool
from segue.tools.builtin.read import FileInfoTool, ListDirTool, ReadFileTool
from segue.tools.builtin.search import FindFilesTool, SearchFilesTool
from segue.tools.builtin.todo import TodoTool
from segue.tools.builtin.write import DeleteFileTool, EditFileTool, WriteFileTool
from segue.tools.output import render_output
from support.file_tools import DUMMY_KEY, DUMMY_KEY_SETTINGS, call_tool
from support.tools import create_tool_context

ROWS = [{"a": 1, "b": {"c": "x,y"}}, {"a": None, "d": True}]


@pytest.fixture
def render_value(workspace):
    def render_value(value, *, tool_class=ListDirTool, limits=None, is_bounded=False, **defaults):
        context = create_tool_context(
            workspace,
            defaults=defaults,
            tools={tool_class.name: limits or {}},
            **DUMMY_KEY_SETTINGS,
        )
        return render_output(RawToolOutput(value, is_bounded=is_bounded), tool_class(context))

    return render_value


@pytest.mark.parametrize(
    ("output_format", "value", "expected_text"),
    [
        ("json", ROWS, '[{"a":1,"b":{"c":"x,y"}},\n{"a":null,"d":true}]'),
        ("csv", ROWS, 'a,b.c,d\n1,"x,y",\n,,true'),
        ("tsv", ROWS[0], "a\tb.c\n1\tx,y"),
        ("yaml", ROWS[0], "a: 1\nb:\n  c: x,y"),
        ("csv", {"a": [1]}, '{"a":[1]}'),
        ("csv", {"a.b": 1, "a": {"b": 2}}, '{"a.b":1,"a":{"b":2}}'),
        ("csv", ["a"], '["a"]'),
        ("csv", [], "[]"),
        ("yaml", "plain: text", "plain: text"),
        ("json", {"name": "\udcff"}, '{"name":"\ufffd"}'),
    ],
)
def test_value_is_serialized_in_configured_format(
    render_value, output_format, value, expected_text
):
    assert render_value(value, tool_output_format=output_format) == expected_text


@pytest.mark.parametrize("text", ["line\n" * 2500, "€" * 30_000, "a\n" + "€" * 30_000], ids=len)
def test_truncation_note_points_to_remaining_output(render_value, workspace, text):
    head, _, notice = render_value(text).rpartition("\n")
    assert 9000 < len(head.encode()) <= 64 * 1024
    path, parameter, position = re.search(r"path=(\S+) (\w+)=(\d+)", notice).groups()
    remainder = call_tool(
        ReadFileTool(create_tool_context(workspace)), path=path, **{parameter: position}
    )
    if parameter == "start_line":
        remainder = "\n" + remainder
    assert head + remainder == text


def test_saved_output_is_private(render_value):
    path = re.search(r"path=(\S+)", render_value("line\n" * 2500))[1]

    assert os.stat(path).st_mode & 0o777 == 0o600
    assert os.stat(os.path.dirname(path)).st_mode & 0o777 == 0o700


def test_output_within_limits_is_not_truncated_or_saved(render_value, home):
    assert render_value("x\n" * 2000) == "x\n" * 2000
    long_text = "x\n" * 50_000
    assert render_value(long_text, is_bounded=True) == long_text
    assert render_value(long_text, limits={"max_bytes": 0, "max_lines": 0}) == long_text
    assert os.listdir(home) == []


def test_output_is_truncated_when_scratch_directory_is_unwritable(render_value, home):
    (home / ".segue").touch()
    assert re.match(
        r"a\n\[1 more byte in 1 line. The full output could not",
        render_value("a\nb", limits={"max_lines": 1}),
    )


def test_secrets_are_masked_before_serialization_and_truncation(render_value, monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", DUMMY_KEY + '"')
    assert render_value({"k": DUMMY_KEY + '"'}) == f'{{"k":"{MASK}"}}'
    text = render_value(DUMMY_KEY + '"', limits={"max_bytes": 15})
    assert text.startswith(MASK[:15])
    with open(re.search(r"path=(\S+)", text)[1]) as file:
        assert file.read() == MASK


def test_reproducible_paths_are_relative_except_in_file_contents(render_value, workspace):
    text = f"{workspace}/a.py in {workspace}, not {workspace}2 or /x{workspace}/b"
    expected = f"a.py in ., not {workspace}2 or /x{workspace}/b"
    assert render_value(text, reproducible_tools=True) == expected
    assert render_value(text, reproducible_tools=True, tool_class=ReadFileTool) == text
    assert render_value(text) == text


def test_scratch_evicts_expired_and_oldest_files_across_sessions(workspace):
    other_context = create_tool_context(workspace, session="other")
    expired_path, large_path, recent_path = (
        scratch.save_output(other_context.scratch_directory, b"x", stem=stem) for stem in "abc"
    )
    os.truncate(large_path, scratch.MAX_TOTAL_BYTES)
    recent_mtime = os.stat(recent_path).st_mtime
    os.utime(large_path, (recent_mtime - 60, recent_mtime - 60))
    scratch.save_output(create_tool_context(workspace).scratch_directory, b"new", stem="d")
    assert not os.path.exists(large_path)
    os.utime(expired_path, (0, 0))
    scratch.save_output(create_tool_context(workspace).scratch_directory, b"new", stem="e")
    assert os.listdir(other_context.scratch_directory) == [os.path.basename(recent_path)]


def test_builtin_tool_specs_stay_within_size_budget(workspace):
    def measure_spec_bytes(*tools):
        return len(
            msgspec.json.encode(
                [tool_class(create_tool_context(workspace)).spec for tool_class in tools]
            )
        )

    core_tool_classes = (ReadFileTool, WriteFileTool, EditFileTool)
    assert measure_spec_bytes(*core_tool_classes) < 2000
    assert (
        measure_spec_bytes(
            *core_tool_classes,
            DeleteFileTool,
            FileInfoTool,
            ListDirTool,
            FindFilesTool,
            SearchFilesTool,
            TodoTool,
            AskUserTool,
            FetchTool,
        )
        < 5000
    )
