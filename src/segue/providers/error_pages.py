"""Text extraction from HTML error pages."""

import html
import re

from segue.core.text import truncate_to_line

_MAX_TEXT_LENGTH = 200
# Each alternative also matches up to the end of a truncated page, which keeps the scan linear.
_MARKUP = r"(?is)<(style|script|svg)\b.*?(?:</\1\s*>|\Z)|<!--.*?(?:-->|\Z)|<[^>]*+>?"


def extract_page_text(page: str) -> str:
    """Return the title of the HTML `page`, else its text, truncated to `_MAX_TEXT_LENGTH`."""
    title = re.search(r"(?i)<title[^<>]*+>([^<]*)", page)
    text = (title and title[1].strip()) or re.sub(_MARKUP, " ", page)
    # Truncated first: `unescape` raises ValueError for a reference with thousands of digits.
    return truncate_to_line(
        html.unescape(truncate_to_line(text, 5 * _MAX_TEXT_LENGTH)), _MAX_TEXT_LENGTH
    )
