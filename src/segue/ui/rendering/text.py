"""Creation, wrapping and ANSI encoding of styled text."""

import functools
import io
from collections.abc import Iterator

from rich.color import ColorSystem
from rich.console import Console
from rich.text import Text

from segue.core.text import escape_control_characters, replace_surrogates

MARGIN = "  "
_WRAP_CHUNK_LENGTH = 4000  # characters; bounds the time to produce one row


@functools.cache
def _get_console() -> Console:
    return Console(file=io.StringIO())  # rich requires a console for wrapping


def sanitize_text(text: str) -> str:
    return escape_control_characters(replace_surrogates(text)).expandtabs(4)


def style_text(text: str, style: str = "") -> Text:
    return Text.assemble((sanitize_text(text), style))


def crop_text(text: Text, width: int) -> Text:
    """Return `text` as a single row of at most `width` cells, with an ellipsis if truncated."""
    row = Text(" ").join(text.split("\n")) if "\n" in text.plain else text.copy()
    row.truncate(max(width, 1), overflow="ellipsis")
    return row


def wrap_text(
    text: Text, width: int, first_prefix: Text | str = MARGIN, continuation_prefix: Text | str = ""
) -> Iterator[Text]:
    """Yield `text` wrapped to `width`, starting with `first_prefix`.

    Later rows start with `continuation_prefix`, or with spaces of the first prefix's width.
    """
    prefix, text_width = first_prefix, max(width - len(first_prefix), 2)
    for line in text.split("\n", allow_blank=True) if "\n" in text.plain else [text]:
        for part in line.divide(range(_WRAP_CHUNK_LENGTH, len(line), _WRAP_CHUNK_LENGTH)):
            for row in (
                [part] if part.cell_len <= text_width else part.wrap(_get_console(), text_width)
            ):
                yield Text.assemble(prefix, row)
                prefix = continuation_prefix or " " * len(first_prefix)


def encode_ansi(row: Text) -> str:
    return "".join(
        style.render(text, color_system=ColorSystem.TRUECOLOR) if style else text
        for text, style, _ in Text.assemble(row).render(_get_console())
    )
