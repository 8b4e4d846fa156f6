import re

import pytest

from segue.tools.builtin.outline import OutlineItem, find_outline_items, format_outline
from segue.tools.builtin.read import ReadFileTool
from support.file_tools import DUMMY_KEY, DUMMY_KEY_SETTINGS, call_tool
from support.tools import create_tool_context

LARGE_MODULE = "".join(
    f"def function_{index}(value):\n" + "    value += 1\n" * 29 for index in range(100)
)


@pytest.fixture
def read_file(workspace):
    def read_file(name, text, limits=None, **arguments):
        (workspace / name).write_text(text)
        context = create_tool_context(
            workspace, tools={"read_file": limits or {}}, **DUMMY_KEY_SETTINGS
        )
        return call_tool(ReadFileTool(context), path=name, **arguments)

    return read_file


def test_large_file_returns_first_page_and_outline(read_file):
    page, notice, outline = re.split(
        r"\n(\[Lines.*)\n\[Outline.*\n", read_file("a.py", LARGE_MODULE)
    )
    line_count = page.count("\n") + 1
    assert LARGE_MODULE.startswith(page + "\n")
    assert notice == (
        f"[Lines 1-{line_count}; {3000 - line_count:,} more lines."
        f" Continue with start_line={line_count + 1}]"
    )
    assert outline.split("\n") == [
        f"{index * 30 + 1} def function_{index}" for index in range(100) if index * 30 >= line_count
    ]


@pytest.mark.parametrize("arguments", [{"start_line": 1}, {"max_lines": 3000}])
def test_explicit_range_returns_no_outline(read_file, arguments):
    assert read_file("a.py", LARGE_MODULE, {"max_lines": 0}, **arguments) == LARGE_MODULE


def test_large_file_without_outline_is_paginated(read_file):
    text = read_file("a.log", ("x" * 63 + "\n") * 1000)
    assert text.endswith("x\n[Lines 1-192; 808 more lines. Continue with start_line=193]")


def test_page_and_outline_share_output_limits(read_file):
    assert len(read_file("a.py", LARGE_MODULE, {"max_bytes": 2000})) <= 2000
    assert read_file("a.py", LARGE_MODULE, {"max_lines": 40}).count("\n") < 40 + 3


def test_truncated_label_contains_no_secret_prefix(read_file, monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", DUMMY_KEY)
    assert DUMMY_KEY[:8] not in read_file("a.md", f"# {'x' * 85}{DUMMY_KEY}\n" * 200)


def test_outline_of_file_prefix_states_byte_count(read_file):
    assert "[Outline of the first 2,097,152 bytes." in read_file("a.py", LARGE_MODULE + "#" * 2**21)


@pytest.mark.parametrize(
    ("name", "text", "expected_labels"),
    [
        (
            "a.py",
            "LIMIT = 1\nclass A(B):\n  async def f(x):\n    X = 2",
            "LIMIT|class A|async def f",
        ),
        (
            "a.ts",
            "export default class A {\n  get b(): T {\n    if (c) {\n    run(d, function () {\n"
            "  private async e(\nconst f = async (g) => {\n  const h = 1;\n"
            "A.prototype.i = function (",
            "export default class A|get b|private async e|const f|A.prototype.i",
        ),
        ("a.go", "type A struct {\nfunc (a *A) B() {\n\treturn c()", "type A|func (a *A) B"),
        (
            "a.rs",
            "impl A for B {\n    pub(crate) async fn c() {",
            "impl A for B|pub(crate) async fn c",
        ),
        (
            "A.java",
            "public class A {\n  static int b(int c) {\n    return d(\n    e f = g(",
            "public class A|static int b",
        ),
        (
            "a.c",
            "struct a {\nstatic char *b(void)\n{\n  struct a c;\n  d(e);",
            "struct a|static char *b",
        ),
        ("a.rb", "module A\n  def self.b?(c)", "module A|def self.b?"),
        ("a.sh", "a() {\nfunction b {\n  c", "a|function b"),
        ("a.md", "# A\n````\n```\n# comment\n````\n## B\n#c", "# A|## B"),
        ("a.rst", "===\nA\n===\n\nB\n---\n\n----", "A|B"),
    ],
)
def test_definitions_and_headings_are_recognized(name, text, expected_labels):
    assert [item.label for item in find_outline_items(name, text)] == expected_labels.split("|")


def test_oversized_outline_retains_top_level_items_and_samples_others():
    items = [OutlineItem(number, 4 * bool(number % 100), "name") for number in range(100, 1100)]
    *rows, notice = format_outline(items, max_bytes=500, max_lines=2000).split("\n")
    assert len("\n".join(rows)) <= 500
    assert {f"{number} name" for number in range(100, 1100, 100)} < set(rows)
    assert int(rows[-1].split()[0]) > 1000
    assert notice == f"[{1000 - len(rows)} outline rows omitted; use search_files.]"
