import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segue.core.diffs import format_unified_diff


def apply_diff(original_text, diff):
    old_lines, new_lines, consumed_count = original_text.splitlines(keepends=True), [], 0
    for line in diff.replace("\n\\ No newline at end of file\n", "\0\n").splitlines(True)[2:]:
        if hunk := re.match(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))?", line):
            start_index = int(hunk[1]) - (hunk[2] != "0")
            new_lines, consumed_count = (
                new_lines + old_lines[consumed_count:start_index],
                start_index,
            )
            assert len(new_lines) == int(hunk[3]) - (hunk[4] != "0")
            continue
        text = line[1:].removesuffix("\0\n")
        if line[0] != "+":
            assert old_lines[consumed_count] == text
            consumed_count += 1
        if line[0] != "-":
            new_lines.append(text)
    return "".join(new_lines + old_lines[consumed_count:])


_TEXT = st.text("ab\n\n", max_size=40)


@pytest.mark.parametrize("common_text", ["", "".join(f"{n}\n" for n in range(1100))], ids=len)
@given(_TEXT, _TEXT, _TEXT, _TEXT)
def test_applying_diff_reproduces_new_text(
    common_text, old_prefix, old_suffix, new_prefix, new_suffix
):
    assert (
        apply_diff(
            old_prefix + common_text + old_suffix,
            format_unified_diff(
                "f", old_prefix + common_text + old_suffix, new_prefix + common_text + new_suffix
            ),
        )
        == new_prefix + common_text + new_suffix
    )


def test_distant_changes_in_long_file_form_separate_hunks():
    original_text = "".join(f"line {n}\n\n" for n in range(20_000))
    diff = format_unified_diff("f", original_text, original_text.replace("00\n", "00!\n"))
    assert diff.count("\n-line") == diff.count("\n@@") == 199
