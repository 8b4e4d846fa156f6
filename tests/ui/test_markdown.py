import pytest
from hypothesis import given
from hypothesis import strategies as st

from segue.ui.markdown import (
    MAX_LINE_LENGTH,
    TABLE_PAGE_ROWS,
    BlankLineBlock,
    CodeLineBlock,
    HorizontalRuleBlock,
    MarkdownStreamParser,
    TableBlock,
    TextLineBlock,
    parse_markdown,
)

FRAGMENTS = ["```py", "```", "~~~", "\n", "\n\n", "\r\n", "- ", "1. ", "> ", "# ", "| a | b |"]
FRAGMENTS += ["|-|-|", "    ", "word ", '"""', "---", "long. " * 140, "x" * 900]


def test_parser_recognizes_each_line_type():
    text = "# Title\r\ntext\n\n\n- [x] done\n  2. inner\n> > text\n***\n\n    indented\n"
    assert parse_markdown(text) == [
        TextLineBlock("Title", heading_level=1),
        TextLineBlock("text"),
        BlankLineBlock(),
        TextLineBlock("done", marker="☑ "),
        TextLineBlock("inner", indent=2, marker="2. "),
        TextLineBlock("text", quote_depth=2),
        HorizontalRuleBlock(),
        BlankLineBlock(),
        CodeLineBlock("indented"),
    ]


def test_only_matching_fence_ends_code_block():
    assert parse_markdown("````MD\n```\n\n# no heading\n````\nafter") == [
        CodeLineBlock("```", "md", closer="`"),
        CodeLineBlock("", "md", opener="`", closer="`"),
        CodeLineBlock("# no heading", "md", opener="`", closer="`"),
        BlankLineBlock(),
        TextLineBlock("after"),
    ]


def test_code_line_records_open_string_delimiter():
    lines = parse_markdown('```py\nx = "/*"  # it\'s\ny = """a\nb\n"""\nz\n```')
    assert [line.opener for line in lines] == ["", "", '"""', '"""', ""]


def test_table_requires_delimiter_row():
    assert parse_markdown("| a | b |\n|---|--:|\n| x \\| y | 2 |\n") == [
        TableBlock(("a", "b"), (("x | y", "2"),), right_aligned_columns=(1,))
    ]
    assert parse_markdown("| one\n| two") == [TextLineBlock("| one"), TextLineBlock("| two")]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25), st.integers(1, 700))
def test_blocks_are_independent_of_delta_size_and_peeking(fragments, delta_size):
    text, parser, streamed_blocks = "".join(fragments), MarkdownStreamParser(), []
    for start in range(0, len(text), delta_size):
        streamed_blocks += parser.feed(text[start : start + delta_size])
        parser.peek_tail()
    assert streamed_blocks + parser.finish_parsing() == parse_markdown(text)


@pytest.mark.parametrize(
    ("opening_text", "delta"),
    [
        ("```python\n", "token = 1\n"),
        ("```json\n", "token"),
        ("", "token and so on. "),
        ("", "- token\n"),
        ("| a |\n|---|\n", "| token |\n"),
    ],
    ids=["code", "one line of code", "paragraph", "list", "table"],
)
def test_large_block_is_streamed_with_bounded_tail(opening_text, delta):
    parser = MarkdownStreamParser()
    blocks = parser.feed(opening_text)
    for index in range(5000):
        blocks += parser.feed(delta)
        if index % 97 == 0:
            assert len(repr(parser.peek_tail())) < MAX_LINE_LENGTH + 10 * TABLE_PAGE_ROWS
    pages = [
        p.rows if isinstance(p, TableBlock) else getattr(p, "text", "")
        for p in blocks + parser.finish_parsing()
    ]
    assert "".join(map(str, pages)).count("token") == 5000
