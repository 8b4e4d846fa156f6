import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from segue.context.front_matter import FrontMatter
from segue.core.errors import UsageError


def parse_front_matter(block):
    return FrontMatter(f"---\n{block}\n---\nbody", "f.md")


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ("d: Use when: a, b", "Use when: a, b"),
        ("D :  spaced  \nnext: x", "spaced"),
        ("  d: indented\n  next: x", "indented"),
        ('"d": "say \\"hi\\" \\u00e9"', 'say "hi" é'),
        ("d: 'it''s' # why", "it's"),
        ('d: "PDF" files and "forms"', '"PDF" files and "forms"'),
        ("d: >-\n  one\n\n  two: # three\n# remark\nnext: x", "one two: # three"),
        ("d: |\n  one\n  two", "one two"),
        ("d:\n  one\n  two", "one two"),
        ("d: one\nand two", "one and two"),
        ("d: C# and issue #12 # remark\n#remark", "C# and issue #12"),
        ("d: [file] [line]", "[file] [line]"),
        ("meta:\n  d: nested", ""),
        ("d: no", "no"),
    ],
)
def test_get_text_accepts_lenient_yaml(block, expected):
    assert parse_front_matter(block).get_text("d") == expected


@given(st.text(st.characters(codec="utf-8"), min_size=1), st.sampled_from([None, "'", '"', "|"]))
def test_get_text_round_trips_yaml_dump(value, style):
    block = yaml.safe_dump({"d": value, "next": "x"}, default_style=style, width=30)
    assert parse_front_matter(block).get_text("d") == " ".join(value.split())


@pytest.mark.parametrize(
    "block",
    ["t: [a b, 'C#', 3.10]", "t:\n- a b\n- C#\n- 3.10", "t:\n  - a b\n  - C#\n  - 3.10\nn: x",
     "t: a b, C#, 3.10,"],
)  # fmt: skip
def test_get_list_accepts_flow_block_and_comma_syntax(block):
    assert parse_front_matter(block).get_list("t") == ["a b", "C#", "3.10"]


@pytest.mark.parametrize(
    ("block", "expected_error"),
    [
        ("a: x\nd: 'open", "f.md:3: the quotation mark"),
        ("d: x\nd: y", "f.md:3: 'd' is defined twice"),
        ("d: [a, [b]]", "f.md:2: 'd' must be a list of strings"),
        ("d: " + "[" * 5000, "f.md:2: 'd' is not valid YAML"),
    ],
)
def test_error_includes_the_line_number(block, expected_error):
    with pytest.raises(UsageError, match=expected_error):
        parse_front_matter(block).get_list("d")


@pytest.mark.parametrize("text", ["a\n---\nd: x\n---\n", "---\nA rule above.\n---\nAnd below."])
def test_horizontal_rules_are_not_front_matter(text):
    assert FrontMatter(text, "f.md").body == text
