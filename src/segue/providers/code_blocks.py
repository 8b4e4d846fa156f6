"""Pattern search in Markdown that skips fenced code blocks."""

import re


def search_outside_code_blocks(pattern: str, text: str) -> re.Match[str] | None:
    """Return the first match of the multiline `pattern` in `text` outside fenced code blocks."""
    fence_pattern = r"^[ \t]*(?:[-*+] |\d+\. )?(?P<fence>`{3,}+(?!.*`)|~{3,})(?P<info>.*)"
    opening_fence = ""
    for match in re.finditer(f"{fence_pattern}|{pattern}", text, re.MULTILINE):
        if not match["fence"]:
            if not opening_fence:
                return match
        elif not opening_fence:
            opening_fence = match["fence"]
        elif match["fence"].startswith(opening_fence) and not match["info"].strip():
            opening_fence = ""
    return None
