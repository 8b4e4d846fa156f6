import pytest
from hypothesis import given
from hypothesis import strategies as st

from segue.acp.content_blocks import create_diff_content, format_markdown
from segue.core.diffs import format_unified_diff
from segue.core.events import TableOutput

LINES = st.sampled_from(["a\n", "\n", "-- a/x\n", "++ b/x\n", "@@ -1,1 +1,1 @@\n", "\\ x\n", "end"])
SHORT_TEXTS = st.lists(LINES, min_size=1, max_size=3).map("".join)


@given(st.none() | SHORT_TEXTS, st.none() | SHORT_TEXTS)
def test_diff_content_reconstructs_old_and_new_text(old_text, new_text):
    if old_text != new_text:
        text_fields = {"oldText": old_text, "newText": new_text or ""}
        assert create_diff_content(format_unified_diff("f", old_text, new_text), "/p") == [
            {"type": "diff", "path": "/p/f", **text_fields}
        ]


def test_diff_content_includes_every_hunk_of_every_file():
    unchanged_text = "".join(f"{number}\n" for number in range(20))
    diff = format_unified_diff(
        "f", f"a\n{unchanged_text}b\n", f"A\n{unchanged_text}B\n"
    ) + format_unified_diff("g", None, "new\n")
    hunks = [(change["path"], change["newText"]) for change in create_diff_content(diff, "/p")]
    assert hunks == [("/p/f", "A\n0\n1\n2\n"), ("/p/f", "17\n18\n19\nB\n"), ("/p/g", "new\n")]


@pytest.mark.parametrize(
    "diff",
    [
        "--- a/f\n+++ b/f\n@@ -1,1 +1,1 @@\n-a\n+b\n+more than the header says\n",
        "--- a/f\n+++ b/f\n@@ -1,9 +1,9 @@\n-a\n[cut short]\n",
        "--- a/f\n+++ b/moved\n@@ -1,1 +1,1 @@\n-a\n+b\n",
        "--- /dev/null\n+++ b/empty\n",
    ],
)
def test_unparsable_diff_falls_back_to_code_block(diff):
    assert create_diff_content(diff, "/p")[0]["content"]["text"] == f"```diff\n{diff}```"


def test_plain_text_is_escaped_as_markdown():
    assert format_markdown("![x](u) <b>\x1b") == r"!\[x\](u) \<b>\\x1b"
    assert format_markdown("```\n![x](u)") == "````\n```\n![x](u)\n````"
    assert format_markdown(TableOutput("", ["A"], [["1|2\n3"]])) == "| A |\n|---|\n| 1\\|2 3 |"


def test_hunk_header_count_defaults_to_one():
    (change,) = create_diff_content("--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+b\n", "/p")
    assert change["oldText"] == "a\n"
    assert change["newText"] == "b\n"
