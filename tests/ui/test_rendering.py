import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue.core.diffs import format_unified_diff
from segue.core.events import Choice, Question
from segue.ui.blocks import (
    DiffBlock,
    NoticeBlock,
    ReasoningBlock,
    ShellOutputBlock,
    TodoListBlock,
    ToolCallBlock,
    UserMessageBlock,
)
from segue.ui.markdown import CodeLineBlock, TableBlock, TextLineBlock, parse_markdown
from segue.ui.rendering import encode_ansi, render_block, render_block_as_ansi, render_choice_list
from segue.ui.status import StatusLineData, render_status_line
from segue.ui.theme import get_theme

CONTROL_CHARACTER_TEXT = "a\x1b]0;title\x07\x1b[2J\x9b1m\rb\u202e &#13; &#x202e;\udc80"


@pytest.fixture
def theme():
    return get_theme("anthropic", "dark")


def render_all_block_types(text, theme, width):
    diff = format_unified_diff(text, f"{text}\n", f"{text}!\n")
    blocks = [
        *parse_markdown(f"# {text}\n> - {text}\n[{text}]({text})\n```py\n{text}\n```"),
        TableBlock((text, "b"), ((text, text, text),)),
        *(
            UserMessageBlock(text),
            UserMessageBlock(text, is_pending=True),
            ReasoningBlock(text),
            ReasoningBlock(text, is_collapsed=False),
        ),
        *(
            ToolCallBlock(text, text, "failed", "exit 1", f"{text}\n{text}"),
            ToolCallBlock("e", text, diff=diff),
        ),
        *(
            TodoListBlock((("done", text),)),
            DiffBlock(diff),
            DiffBlock(text),
            NoticeBlock(text, "error"),
            ShellOutputBlock(text),
        ),
        *(Question(text, (), text, kind) for kind in ("text", "command")),
        Question(text, (), diff, "diff"),
    ]
    yield from (row for block in blocks for row in render_block(block, theme, width))
    yield from render_choice_list(Question("", (Choice("y", text),)), theme, width)
    yield render_status_line(StatusLineData(text, text, "yes", 1, 2, "$1", text), theme, width)


def render_plain_rows(block, theme, width=60):
    return [row.plain.rstrip() for row in render_block(block, theme, width)]


def test_control_characters_are_escaped_in_every_block(theme):
    for row in render_all_block_types(CONTROL_CHARACTER_TEXT, theme, 200):
        assert re.sub(r"\x1b\[[0-9;]*m", "", encode_ansi(row)).isprintable(), row
        assert "\x1b" not in row.plain


@settings(max_examples=30)
@given(st.text("ab 漢🙂\t\n*`|\u0301", max_size=80), st.sampled_from([25, 79]))
def test_every_row_fits_width(text, width):
    for row in render_all_block_types(text, get_theme("x", "dark"), width):
        assert row.cell_len <= width
        assert "\n" not in row.plain


def test_inline_markdown_is_styled_and_wrapped(theme):
    block = TextLineBlock("**a** `b_c_` <T> snake_case_name [docs](https://x.test)", marker="• ")
    assert render_plain_rows(block, theme, 30) == [
        "  • a b_c_ <T> snake_case_name",
        "    docs (https://x.test)",
    ]
    assert "\x1b[1ma\x1b[0m" in next(render_block_as_ansi(block, theme, 80))


@pytest.mark.parametrize(
    "code",
    [
        "src/__init__.py",
        '__name__ == "__main__"',
        "2*3*4 and x**2 + y**2",
        "(a+b)*c*(d)",
        "src/*.py and lib/*.txt",
        "src/**/a/**/*.py",
        "f(*args, **kwargs), a*b*c",
    ],
)
def test_code_outside_backticks_keeps_emphasis_characters(theme, code):
    assert render_plain_rows(TextLineBlock(code), theme, 80) == [f"  {code}"]


def test_emphasis_delimiters_are_removed(theme):
    block = TextLineBlock("*a* (**b**), __c d__, ***e***, **API**s 是**重点**。")
    assert render_plain_rows(block, theme, 80) == ["  a (b), c d, e, APIs 是重点。"]


def test_highlighting_tracks_multiline_strings(theme):
    def get_styles(code_block):
        return {str(span.style) for span in next(render_block(code_block, theme, 80)).spans} - {""}

    assert get_styles(CodeLineBlock("return", "python")) == {theme.keyword}
    assert get_styles(CodeLineBlock("return", "python", opener='"""', closer='"""')) == {
        theme.string
    }
    assert get_styles(CodeLineBlock("return", "no-such-language")) == set()


def test_wrapped_code_and_notices_keep_indentation(theme):
    assert render_plain_rows(CodeLineBlock("  one two three"), theme, 16) == [
        "      one two",
        "      three",
    ]
    assert render_plain_rows(NoticeBlock("    one two three"), theme, 16) == [
        "      one two",
        "      three",
    ]


def test_code_in_list_item_is_colored(theme):
    (row,) = render_block_as_ansi(CodeLineBlock("pip install x", "sh", indent=3), theme, 30)
    assert "\x1b[" in row


def test_diff_merges_mode_line_into_file_heading(theme):
    edit_diff, creation_diff = (
        format_unified_diff("a", "1\n", "2\n"),
        format_unified_diff("b", None, "3\n"),
    )
    lines = render_plain_rows(
        DiffBlock(f"{edit_diff}b: absent -> file 644\n{creation_diff}c: file 644 -> file 755\n"),
        theme,
    )
    assert lines[3:] == ["", "  b (new)", "   1 + 3", "", "  c: file 644 -> file 755"]


def test_moved_file_heading_includes_source_path(theme):
    assert render_plain_rows(DiffBlock("--- a/old.py\n+++ b/new.py\n"), theme) == [
        "  new.py (moved from old.py)"
    ]


def test_blank_line_follows_binary_file_summary(theme):
    lines = render_plain_rows(
        DiffBlock("a: binary or large, 0 -> 9 bytes\n" + format_unified_diff("b", "1\n", "2\n")),
        theme,
    )
    assert lines[1:3] == ["", "  b"]


def test_diff_keeps_content_lines_that_resemble_headers(theme):
    diff = format_unified_diff("f.sql", "-- a/old\nkept\n", "++ b/new\nkept\n")
    assert render_plain_rows(DiffBlock(diff), theme) == [
        "  f.sql",
        "   1 - -- a/old",
        "   1 + ++ b/new",
        "   2   kept",
    ]


def test_diff_is_truncated_in_result_but_not_in_approval(theme):
    diff = format_unified_diff("f", None, "".join(f"line {n}\n" for n in range(100)))
    assert render_plain_rows(Question("Allow?", (), diff, "diff"), theme)[-1].endswith("line 99")
    result_rows = render_plain_rows(ToolCallBlock("write_file", "f", "done", diff=diff), theme)
    assert result_rows[0] == "● write_file f  +100"
    assert result_rows[-1] == "  … 62 more lines; see /diff"


def test_narrow_table_wraps_then_falls_back_to_list(theme):
    table = TableBlock(("Name", "Size"), (("alpha beta gamma", "12"),), right_aligned_columns=(1,))
    assert render_plain_rows(table, theme, 18)[2:] == ["  alpha beta    12", "  gamma"]
    assert (
        render_plain_rows(TableBlock(("a", "b", "c"), (("x" * 9,) * 3,)), theme, 20)[0]
        == "  a: xxxxxxxxx"
    )


def test_accent_depends_on_server():
    assert get_theme("anthropic", "dark").accent != get_theme("google", "dark").accent


def test_theme_setting_overrides_detected_background():
    assert get_theme("x", "auto", "light") == get_theme("x", "light", "dark")
    assert get_theme("x", "light", "dark") != get_theme("x")


def test_colorfgbg_selects_background(monkeypatch):
    monkeypatch.setenv("COLORFGBG", "15;0")
    assert get_theme("x") == get_theme("x", "dark")


def test_no_color_disables_color_codes(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    output = "".join(
        map(encode_ansi, render_all_block_types("def f(): 1", get_theme("google", "dark"), 80))
    )
    assert set(";".join(re.findall(r"\x1b\[([0-9;]*)m", output)).split(";")) <= set("012349")


def test_narrow_status_line_keeps_mode(theme):
    status = StatusLineData("anthropic", "claude-sonnet", "yes", 50, 200, "$1.00", "main")
    full_line = "anthropic:claude-sonnet · auto-approve · 25% of context · $1.00 · main"
    assert render_status_line(status, theme, 80).plain == full_line
    assert render_status_line(status, theme, 23).plain == "claude-… · auto-approve"


def test_approval_heading_uses_short_title_and_reason(theme):
    question = Question(
        "Allow bash ls? (a rule)", (), "ls", "command", short_title="Allow bash?", reason="a rule"
    )
    assert render_plain_rows(question, theme) == ["? Allow bash? (a rule)", "  $ ls"]


@pytest.mark.parametrize(("line", "expected_style_name"), [("+new", "success"), ("-old", "error")])
def test_diff_code_block_is_highlighted(theme, line, expected_style_name):
    row = next(render_block(CodeLineBlock(line, "diff"), theme, 80))
    assert getattr(theme, expected_style_name) in {str(span.style) for span in row.spans}
