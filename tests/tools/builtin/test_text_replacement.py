# ruff: noqa: E501
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segue.core.errors import ToolError
from segue.host.secrets import MASK
from segue.tools.builtin.text_replacement import MAX_MATCHES, replace_text

REPLACEMENT_CASES = {
    "CRLF": ("a\r\nb\r\n", "a\nb", "a\nx\nb", "a\r\nx\r\nb\r\n"),
    "line endings: one line": ("a\r\nb\n", "a", "a\nx", "a\r\nx\r\nb\n"),
    "line endings: last line": ("a\r\nb", "b", "b\nx", "a\r\nb\r\nx"),
    "line endings: mixed": ("a\r\nb\nc\r\n", "a\nb\nc\n", "a\nx\nb\ny\nC\n", "a\r\nx\r\nb\ny\r\nC\r\n"),
    "explicit CRLF": ("a\r\nb\r\n", "a\r\n", "a\n", "a\nb\r\n"),
    "line endings: deleted line": ("a\r\nb\r\n", "\nb", "", "a\r\n"),
    "BOM": ("\ufeffa\n", "a", "x\na", "\ufeffx\na\n"),
    "BOM with fuzzy match": ("\ufeffa  b\n", "a b", "a c", "\ufeffa  c\n"),
    "BOM in old_string": ("\ufeffa\n", "\ufeffa", "b", "\ufeffb\n"),
    "whitespace: deeper": ("\tif a:\n\t\tb\n", "    if a:\n        b", "    if a:\n        if c:\n            b", "\tif a:\n\t\tif c:\n\t\t\tb\n"),
    "whitespace: two wide": ("a\n\tb\n", "a\n  b", "a\n  b\n    c", "a\n\tb\n\t\tc\n"),
    "whitespace: from the first word": ("\tif a:\n\t\tb\n", "if a:\n        b", "if a:\n        b\n    c", "\tif a:\n\t\tb\n\tc\n"),
    "whitespace: unindented": ("\tif a:\n\t\tb\n", "if a:\n    b", "x\nif a:\n    b\nc", "\tx\n\tif a:\n\t\tb\n\tc\n"),
    "whitespace: spaces in the file": ("a\n    b\n", "\tb", "\tb\n\t\tc", "a\n    b\n        c\n"),
    "whitespace: shifted": ("    a\n      b\n", "a\n  b\n", "a\n  b\nc\n", "    a\n      b\n    c\n"),
    "whitespace: trailing": ("a \n  \nb\t\n", "a\n\nb", "a\n\nc", "a \n  \nc\t\n"),
    "whitespace: within a line": ("x = f(a,\tb) # c\n", "f(a, b)", "g(a, b)", "x = g(a,\tb) # c\n"),
    "whitespace: deleted": ("a\n\tb\n\tc\n", "    b\n", "", "a\n\tc\n"),
    "typographic punctuation": ("“a”\u00a0\u2014 1\n\u2018b\u2019\n“c”\n", "\"a\" - 1\n'b'", "\"a\" - 2\n'b'\n\"new\"", "“a”\u00a0\u2014 2\n\u2018b\u2019\n\"new\"\n“c”\n"),
    "exact before fuzzy": ("a  b\na b\n", "a b", "c", "a  b\nc\n"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("text", "old_text", "new_text", "expected"), REPLACEMENT_CASES.values(), ids=REPLACEMENT_CASES
)
def test_replacement_preserves_file_formatting(text, old_text, new_text, expected):
    assert replace_text(text, old_text, new_text).text == expected


def test_replace_all_uses_line_ending_of_each_match():
    result = replace_text("a\r\nb\naa\n", "a", "x\ny", replace_all=True)
    assert result.text == "x\r\ny\r\nb\nx\nyx\ny\n"
    assert result.line_numbers == [1, 3, 3]


@pytest.mark.parametrize(
    ("text", "old_text", "expected_error"),
    [
        ("a 1\nb\na 2\n", "a", "2 matches.*\n1\ta 1\n3\ta 2$"),
        ("aaa", "aa", "2 matches"),
        ("a\r\nb\na\nb\n", "a\nb", "2 matches"),
        ("\ta b\n\ta\tb\n", "a  b", "2 matches"),
        ("a\n" * 99, "a", "over 20 matches"),
        ("max = 1\n", "x  = 1", "not in the file"),
        ("a\nb\nc\ndef total(items):\nd\ne\n", "def total(item):", "3\tc\n4\tdef total.*\n5\td$"),
        ("a\n", "zzz", "No similar text"),
        ("a\n", " \t", "not in the file"),
        ("if a:\n\tb\nc\n", "if a:\n    b\n    c", "differs in indentation"),
    ],
)
def test_failed_match_reports_its_cause(text, old_text, expected_error):
    with pytest.raises(ToolError, match=expected_error):
        replace_text(text, old_text, old_text + "\n    new")


def test_replace_all_rejects_multiple_fuzzy_matches():
    with pytest.raises(ToolError, match="copy its whitespace"):
        replace_text("a  b\na\tb\n", "a b", "c", replace_all=True)


def test_replace_all_rejects_more_than_max_matches():
    with pytest.raises(ToolError, match="over 10,000"):
        replace_text("a" * (MAX_MATCHES + 1), "a", "b", replace_all=True)


_RETYPING_TABLE = str.maketrans({"\t": "    ", "“": '"', "\u00a0": " ", "\r": ""})


@given(
    st.lists(
        st.tuples(
            st.integers(0, 3),
            st.text("ab“\u00a0 ", max_size=6),
            st.sampled_from(["\n", "\r\n", " \n"]),
        ),
        min_size=1,
        max_size=6,
    ),
    st.data(),
)
def test_fuzzy_replacement_changes_only_the_differing_word(rows, data):
    lines = ["\t" * depth + f"w{n} {words};{end}" for n, (depth, words, end) in enumerate(rows)]
    first_index = data.draw(st.integers(0, len(lines) - 1))
    word = f"w{data.draw(st.integers(first_index, len(lines) - 1))}"
    old_text = "".join(lines[first_index:]).translate(_RETYPING_TABLE).replace(" \n", "\n")
    result = replace_text("".join(lines), old_text, old_text.replace(word, word + "x"))
    assert result.text == "".join(lines).replace(word, word + "x")


_ARBITRARY_TEXT = st.text('ab "“\t\n\r\u00a0', max_size=12)


@given(_ARBITRARY_TEXT, _ARBITRARY_TEXT, _ARBITRARY_TEXT, st.booleans())
def test_successful_replacement_preserves_surrounding_text(text, old_text, new_text, replace_all):
    for old_string in (old_text, text.translate(_RETYPING_TABLE)):
        try:
            result = replace_text(f"<\n{text}\n>", old_string, new_text, replace_all=replace_all)
        except ToolError:
            continue
        assert result.text[0] == "<"
        assert result.text[-1] == ">"


@pytest.mark.parametrize(
    ("text", "old_text", "new_text", "expected"),
    [
        ("a\nb\n", "1\ta\n2\tb", "1\ta\n2\tx\n3\tb", "a\nx\nb\n"),
        ("a\r\na\r\n", "2\ta", "2\tb", "a\r\nb\r\n"),
        ("a\n\tb\n", "2\t\tb\n", "\tc\n", "a\n\tc\n"),
        ("a\nb", "2\tb\n", "2\tc\n", "a\nc\n"),
        ("1\ta\n2\tb\n", "2\tb", "2\tc", "1\ta\n2\tc\n"),
    ],
)
def test_read_file_line_numbers_are_stripped(text, old_text, new_text, expected):
    assert replace_text(text, old_text, new_text).text == expected


@pytest.mark.parametrize("old_text", ["1\tb", "9\tb", "2: b", "0\tb"])
def test_unverifiable_line_numbers_are_reported(old_text):
    with pytest.raises(ToolError, match=r"(?s)Remove line numbers.*2\tb"):
        replace_text("a\nb\n", old_text, "x")


@pytest.mark.parametrize("old_text", ["", "zzz"])
def test_empty_or_unrelated_old_string_quotes_file_start(old_text):
    with pytest.raises(ToolError, match=r"contains:\n1\ta\n2\tb$"):
        replace_text("a\nb\n", old_text, "x")
    with pytest.raises(ToolError, match=r"20\ta\n\[5 more lines"):
        replace_text("a\n" * 25, old_text, "x")


def test_empty_old_string_matches_empty_file():
    assert replace_text("", "", "x\n").text == "x\n"


def test_mask_in_old_string_is_reported():
    with pytest.raises(ToolError, match="is a masked secret"):
        replace_text("token = abc\n", f"token = {MASK}", "token = None")
