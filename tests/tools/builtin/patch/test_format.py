import pytest
from hypothesis import given
from hypothesis import strategies as st

from segue.core.errors import ToolError
from segue.tools.builtin.patch.hunks import apply_hunks
from segue.tools.builtin.patch.invocation import parse_patch_command
from segue.tools.builtin.patch.parser import MAX_HUNKS, parse_patch, prefix_patch_paths


def wrap_patch(body):
    return f"*** Begin Patch\n{body}\n*** End Patch"


def apply_update(text, hunks):
    (operation,) = parse_patch(wrap_patch(f"*** Update File: f\n{hunks}"))
    return apply_hunks(text, operation.hunks)


TWO_CLASS_SOURCE = "class A:\n  def f():\n    x\nclass B:\n  def f():\n    x\n"
UPDATE_CASES = {
    "no @@ line": ("a\nb\n", " a\n-b\n+c", "a\nc\n"),
    "whole lines only": ("ab\nb\n", "-b\n+c", "ab\nc\n"),
    "nested anchors": (
        TWO_CLASS_SOURCE,
        "@@ class B:\n@@ def f():\n-    x\n+    y",
        TWO_CLASS_SOURCE[:-2] + "y\n",
    ),
    "partial anchor": (
        TWO_CLASS_SOURCE,
        "@@ class B\n-    x\n+    y",
        TWO_CLASS_SOURCE[:-2] + "y\n",
    ),
    "anchor repeated as context": ("a\nb\n", "@@ a\n a\n-b", "a\n"),
    "anchor shared by hunks": ("s\na\nb\n", "@@ s\n-a\n+1\n@@ s\n-b\n+2", "s\n1\n2\n"),
    "identical hunks": ("a\nx\na\n", "@@\n-a\n+1\n@@\n-a\n+2", "1\nx\n2\n"),
    "end of file": ("a\nb\na\n", "@@\n-a\n+c\n*** End of File", "a\nb\nc\n"),
    "insertion after an anchor": ("a\nb\n", "@@ a\n+x", "a\nx\nb\n"),
    "insertion at the end": ("a\r\n", "@@\n+x", "a\r\nx\r\n"),
    "empty file": ("", "@@\n+x", "x\n"),
    "every line removed": ("a", "-a", ""),
    "no final line break": ("a\r\nb", " b\n+c", "a\r\nb\r\nc"),
    "byte-order mark and CRLF": ("\ufeffa\r\nb\r\n", "-a\n+x\n+y", "\ufeffx\r\ny\r\nb\r\n"),
    "empty context without a space": ("a\n\nb\n", " a\n\n-b\n+c\n", "a\n\nc\n"),
    "unified header": ("a\nb\n", "@@ -7,2 +7,2 @@ x\n a\n-b\n+c", "a\nc\n"),
    "retyped whitespace": ("if “a”: \n\tb\n", ' if "a":\n-    b\n+    c', "if “a”: \n\tc\n"),
    "marker as content": ("*** End Patch\n", " *** End Patch\n+@@", "*** End Patch\n@@\n"),
}


@pytest.mark.parametrize(("text", "hunks", "expected"), UPDATE_CASES.values(), ids=UPDATE_CASES)
def test_hunks_are_applied(text, hunks, expected):
    assert apply_update(text, hunks) == expected


@given(
    rows=st.lists(st.tuples(st.sampled_from(" +-"), st.text("a @*\t", max_size=3)), min_size=1),
    line_ending=st.sampled_from(["\n", "\r\n"]),
)
def test_hunk_replaces_old_lines_with_new_lines(rows, line_ending):
    rows = [(" ", "start"), *rows]
    old_text, new_text = (
        "".join(t + line_ending for sign, t in rows if sign != excluded_sign)
        for excluded_sign in "+-"
    )
    assert apply_update(old_text, "\n".join(map("".join, rows))) == new_text


@pytest.mark.parametrize(
    ("hunks", "expected_error"),
    [
        ("-    x\n+    y", r"(?s)more than once.*3\t    x\n6\t"),
        ("-class C:\n+y", r"(?s)not in the file.*1\tclass A"),
        ("@@ class C:\n-    x", "'@@' line of hunk 1"),
        ("-class B:\n@@\n-class A:", "file order"),
        ("-class A:\n*** End of File", "ends the file"),
        ("@@ -1,0 +2 @@\n+x", "needs context"),
    ],
)
def test_hunk_without_unique_location_is_rejected(hunks, expected_error):
    with pytest.raises(ToolError, match=expected_error):
        apply_update(TWO_CLASS_SOURCE, hunks)


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        ("", "1 to 200 files"),
        ("--- a/f", "Line 2 .* a header"),
        ("*** Add File: ", "a path"),
        ("*** Add File: f\nx", r"Line 3 .* '\+' before"),
        ("*** Add File: f\n*** Move to: g", "Update File"),
        ("*** Delete File: f\n-x", "no lines after"),
        ("*** Update File: f\n@@", "no hunk"),
        ("*** Update File: f\n+x\n*** End Patch\n*** Begin Patch", "Line 4"),
        pytest.param("*** Update File: f" + "\n@@\n+x" * (MAX_HUNKS + 1), "hunks", id="too many"),
    ],
)
def test_malformed_patch_is_rejected(body, expected_error):
    with pytest.raises(ToolError, match=expected_error):
        parse_patch(wrap_patch(body))


def test_truncated_patch_is_rejected():
    patch = wrap_patch("*** Update File: f\n *** End Patch\n+*** End Patch\n*** Delete File: g")
    for length in range(len(patch)):
        with pytest.raises(ToolError, match=r"must start|truncated"):
            parse_patch(patch[:length])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("apply_patch <<'EOF'\n$a `b`\nEOF\n", ("$a `b`", None)),
        ('applypatch<<"P"\na\nP', ("a", None)),
        ("cd 'my dir' && apply_patch <<EOF\na\\n\nEOF", ("a\\n", "my dir")),
        ("apply_patch <<-EOF\n\ta\n\tEOF", ("a", None)),
        ("apply_patch <<'EOF'\ntrunc", ("trunc\n", None)),
        ("apply_patch 'it'\\''s\n$a'", ("it's\n$a", None)),
        ('apply_patch "\\$a \\"b\\" \\n"', ('$a "b" \\n', None)),
        ("apply_patch <<'EOF'\na\nEOF\nls", None),
        ("apply_patch <<'EOF'\na\nEOF\nls\nEOF", None),
        ("apply_patch <<'EOF' && ls\na\nEOF", None),
        ("apply_patch <<EOF\n$(date)\nEOF", None),
        ('apply_patch "$PATCH"', None),
        ("apply_patch 'a' 'b'", None),
        ("apply_patch 'a'; ls", None),
        ("apply_patch < file", None),
        ("cd $HOME && apply_patch 'a'", None),
        ("cd - && apply_patch 'a'", None),
        ("echo apply_patch 'a'", None),
    ],
)
def test_only_exact_invocation_is_recognized(command, expected):
    assert parse_patch_command(command) == expected


def test_directory_is_prefixed_only_to_relative_header_paths():
    patch = "*** Update File: a\n*** Move to: /b\n+*** Add File: c"
    assert prefix_patch_paths(patch, "d") == patch.replace(": a", ": d/a")
