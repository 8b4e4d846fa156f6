"""Separation of reasoning in `<think>` tags from the text content of a reply."""

import re

from segue.core.events import ReasoningDelta, TextDelta

_CLOSING_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>"}
_MAX_PREFIX_LENGTH = 64  # of leading whitespace plus a partial tag
_UNMATCHED_CLOSING_TAG = r"^ {0,3}</think(?:ing)?>[ \t\r]*\n"


class ThinkTagSplitter:
    """Splits a leading `<think>` block from streamed content. A later opening tag is plain text."""

    def __init__(self) -> None:
        self.is_in_answer = False  # all further content is text and need not be fed
        self.closing_tag = ""  # set once an opening tag was found
        self._pending_text = ""  # buffered, because it may be the start of a tag

    def feed(self, text: str) -> list[TextDelta | ReasoningDelta]:
        text, self._pending_text = self._pending_text + text, ""
        if not self.closing_tag:
            stripped_text = text.lstrip()
            opening_tag = next(filter(stripped_text.startswith, _CLOSING_TAGS), None)
            if not opening_tag:
                is_prefix = any(
                    tag.startswith(stripped_text) for pair in _CLOSING_TAGS.items() for tag in pair
                )
                if is_prefix and len(text) < _MAX_PREFIX_LENGTH:
                    self._pending_text = text
                    return []
                self.is_in_answer = True
                return [TextDelta(text)]
            text, self.closing_tag = (
                stripped_text.removeprefix(opening_tag),
                _CLOSING_TAGS[opening_tag],
            )
        reasoning, separator, answer = text.partition(self.closing_tag)
        if separator:
            self.is_in_answer = True
            return [ReasoningDelta(reasoning), TextDelta(answer)]
        index = text.rfind("<")
        if index >= 0 and self.closing_tag.startswith(text[index:]):
            reasoning, self._pending_text = text[:index], text[index:]
        return [ReasoningDelta(reasoning)]

    def close(self) -> list[TextDelta | ReasoningDelta]:
        return [(ReasoningDelta if self.closing_tag else TextDelta)(self._pending_text)]


def has_closing_tag_line(text: str) -> bool:
    return "</think" in text and bool(re.search(_UNMATCHED_CLOSING_TAG, text, re.MULTILINE))


def split_at_unmatched_closing_tag(text: str) -> tuple[str, str] | None:
    """Split `text` into (reasoning, answer) at an unmatched closing tag on its own line.

    The tag is unmatched when the chat template inserts the opening tag into the prompt.
    """
    from segue.providers.code_blocks import search_outside_code_blocks

    match = search_outside_code_blocks(_UNMATCHED_CLOSING_TAG, text)
    if not match or any(tag in text[: match.start()] for tag in _CLOSING_TAGS):
        return None
    return text[: match.start()], text[match.end() :]
