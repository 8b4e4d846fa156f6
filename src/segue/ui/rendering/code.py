"""Syntax highlighting and diff rendering."""

import functools
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from rich.cells import cell_len
from rich.text import Text

from segue.core.text import format_count
from segue.ui.markdown import CodeLineBlock
from segue.ui.rendering.text import MARGIN, sanitize_text, style_text, wrap_text
from segue.ui.theme import Theme

_MAX_LEXED_LENGTH = 500  # some lexers take quadratic time, or worse
# Maps a Pygments token type to the name of a `Theme` field.
_TOKEN_STYLES = {
    Comment: "muted",
    Keyword: "keyword",
    Operator.Word: "keyword",
    String: "string",
    Number: "number",
    Name.Function: "name",
    Name.Class: "name",
    Name.Builtin: "name",
    Name.Decorator: "name",
    Name.Tag: "name",
    Generic.Inserted: "success",
    Generic.Deleted: "error",
    Generic.Subheading: "muted",
}


@functools.cache
def _get_lexer_names() -> dict[str, str]:
    """Map aliases and file extensions to lexer names, avoiding the 0.1 s Pygments plugin scan."""
    lexers = [lexer for lexer in get_all_lexers(plugins=False) if lexer[1]]
    names_by_extension = {glob[2:]: names[0] for _, names, globs, _ in lexers for glob in globs}
    return names_by_extension | {name: names[0] for _, names, _, _ in lexers for name in names}


@functools.cache
def _get_lexer(name: str) -> Lexer:
    return get_lexer_by_name(name, stripnl=False, startinline=True)


def highlight_code(code: CodeLineBlock, theme: Theme) -> Text:
    text = Text(sanitize_text(code.text))
    if len(text) > _MAX_LEXED_LENGTH or not (name := _get_lexer_names().get(code.language)):
        return text
    opener = code.opener and code.opener + "\n"
    start = -len(opener)
    for token_type, value in _get_lexer(name).get_tokens(f"{opener}{text.plain}\n{code.closer}"):
        while token_type not in _TOKEN_STYLES and token_type.parent:
            token_type = token_type.parent
        if token_type in _TOKEN_STYLES and start + len(value) > 0:
            text.stylize(
                getattr(theme, _TOKEN_STYLES[token_type]), max(start, 0), start + len(value)
            )
        start += len(value)
    return text


class _DiffLine(NamedTuple):
    kind: str  # "+", "-" or " "; or "file", "hunk" or "other"
    text: str
    number: int = 0
    annotation: str = ""  # set on "file" lines, for example " (new)"


def _parse_diff(diff: str) -> Iterator[_DiffLine]:
    """Yield the lines of `diff`, using hunk line counts to distinguish content from headers.

    A prefix is not sufficient, because a removed line may begin with "--".
    """
    old_number = new_number = old_remaining_count = new_remaining_count = 0
    old_path = ""
    for line in diff.removesuffix("\n").split("\n"):
        marker, text = line[:1], line[1:].removesuffix("\r")
        if (old_remaining_count > 0 or new_remaining_count > 0) and marker in ("+", "-", " "):
            yield _DiffLine(marker, text, old_number if marker == "-" else new_number)
            if marker != "+":
                old_number, old_remaining_count = old_number + 1, old_remaining_count - 1
            if marker != "-":
                new_number, new_remaining_count = new_number + 1, new_remaining_count - 1
        elif hunk := re.match(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@", line):
            old_number, old_remaining_count, new_number, new_remaining_count = map(
                int, hunk.groups("1")
            )
            yield _DiffLine("hunk", "")
        elif line.startswith("--- "):
            old_path = line[4:].removeprefix("a/")
        elif line.startswith("+++ "):
            name, annotation = line[4:].removeprefix("b/"), " (new)" * (old_path == "/dev/null")
            if line == "+++ /dev/null":
                name, annotation = old_path, " (deleted)"
            elif old_path not in ("", "/dev/null", name):
                annotation = f" (moved from {old_path})"
            yield _DiffLine("file", name, annotation=annotation)
        elif not line.startswith(("diff --git ", "index ")):
            yield _DiffLine("other", line)


def _drop_redundant_mode_lines(lines: list[_DiffLine]) -> Iterator[_DiffLine]:
    """Yield `lines` without the mode changes that a "(new)" or "(deleted)" heading implies."""
    for line, next_line in zip_longest(lines, lines[1:]):
        is_regular_file = line.text.endswith((": absent -> file 644", ": file 644 -> absent"))
        if not (line.kind == "other" and is_regular_file and next_line and next_line.annotation):
            yield line


def render_diff_stat(diff: str, theme: Theme) -> Text:
    kinds = [line.kind for line in _parse_diff(diff)]
    change_counts = (
        ("+", kinds.count("+"), theme.success),
        ("\N{MINUS SIGN}", kinds.count("-"), theme.error),
    )
    return Text(" ").join(
        style_text(f"{sign}{count}", style) for sign, count, style in change_counts if count
    )


def render_diff(
    diff: str,
    theme: Theme,
    width: int,
    *,
    max_lines: int | None = None,
    should_show_file_names: bool = True,
) -> Iterator[Text]:
    """Yield the rows for the first `max_lines` lines of `diff`; None means no limit.

    If `should_show_file_names` is False, the file name is omitted when `diff` has only one file.
    """
    lines = list(_drop_redundant_mode_lines(list(_parse_diff(diff))))
    should_show_file_names |= sum(line.kind == "file" for line in lines) > 1
    visible_lines = lines[:max_lines]
    digit_count = len(str(max(line.number for line in visible_lines))) if visible_lines else 0
    # The background spans only the text, so that it does not wrap when the window narrows.
    text_width = max((cell_len(sanitize_text(line.text)) for line in visible_lines), default=0)
    background_width = min(width, text_width + digit_count + 7)
    language, previous_line = "", _DiffLine("", "")
    for line in visible_lines:
        if line.kind == "file":
            language = line.text.rpartition(".")[2].lower()
            if should_show_file_names:
                is_same_file = previous_line.kind == "other" and previous_line.text.startswith(
                    f"{line.text}: "
                )
                yield from [Text()] * bool(previous_line.kind and not is_same_file)
                yield from wrap_text(
                    style_text(line.text, "bold") + style_text(line.annotation), width
                )
        elif line.kind == "other":
            if line.text.startswith("\\"):  # "No newline" marker of the previous line
                yield from wrap_text(style_text(line.text, theme.muted), width)
                continue
            yield from [Text()] * (previous_line.kind not in ("", "other"))
            yield from wrap_text(style_text(line.text, theme.muted), width)
        elif line.kind != "hunk":
            yield from _render_diff_line(line, language, theme, digit_count, background_width)
        elif previous_line.kind != "file":
            yield style_text(f"{MARGIN}{'⋮':>{digit_count + 1}}", theme.faint)
        previous_line = line
    if omitted_count := len(lines) - len(visible_lines):
        yield from wrap_text(
            style_text(f"… {format_count(omitted_count, 'more line')}; see /diff", theme.muted),
            width,
        )


def _render_diff_line(
    line: _DiffLine, language: str, theme: Theme, digit_count: int, width: int
) -> Iterator[Text]:
    colors = {"+": (theme.success, theme.added), "-": (theme.error, theme.removed)}
    color, background = colors.get(line.kind, (theme.faint, ""))
    is_background_missing = line.kind in colors and not background
    body = (
        style_text(line.text, color)
        if is_background_missing
        else highlight_code(CodeLineBlock(line.text, language), theme)
    )
    gutter = style_text(f" {line.number:>{digit_count}} {line.kind} ", color)
    for row in wrap_text(body, width - len(MARGIN), gutter):
        if background:
            row.truncate(width - len(MARGIN), pad=True)
            row.stylize_before(background)
        yield Text.assemble(MARGIN, row)
