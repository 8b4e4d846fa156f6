"""Conversion of output to ACP content blocks. Clients render Markdown, so plain text is escaped."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence

from segue.core.events import CommandOutput, DiffOutput, MarkdownOutput, TableOutput
from segue.core.messages import Json
from segue.core.text import escape_control_characters, format_code_block, replace_surrogates


def create_text_block(text: str) -> Json:
    return {"type": "text", "text": replace_surrogates(text)}


def format_markdown(output: CommandOutput) -> str:
    match output:
        case MarkdownOutput():
            return output.text
        case DiffOutput():
            return format_code_block(output.text, "diff")
        case TableOutput():
            rows = [
                _format_table_row(output.columns),
                "|" + "---|" * len(output.columns),
                *map(_format_table_row, output.rows),
            ]
            return "\n".join([_escape_markdown(output.title), "", *rows]).lstrip()
        case _:
            return format_code_block(output) if "\n" in output else _escape_markdown(output)


def create_code_content(text: str, language: str = "") -> list[Json]:
    """Return `text` as tool call content in a fenced code block."""
    return (
        [{"type": "content", "content": create_text_block(format_code_block(text, language))}]
        if text
        else []
    )


def create_diff_content(diff: str, directory: str) -> list[Json]:
    """Convert the unified `diff` to tool call content, with old and new text for each hunk.

    A diff that cannot be parsed completely is returned as a code block, so no change is hidden.
    """
    try:
        return list(
            _parse_hunks(
                deque(escape_control_characters(diff).removesuffix("\n").split("\n")), directory
            )
        )
    except (ValueError, IndexError):
        return create_code_content(diff, "diff")


def _parse_hunks(lines: deque[str], directory: str) -> Iterator[Json]:
    while lines:
        header = f"{lines.popleft()}\n{lines.popleft()}"
        header_match = re.fullmatch(
            r"--- (?:/dev/null|a/(.+))\n\+\+\+ (?:/dev/null|b/(.+))", header
        )
        if not (
            header_match
            and (path := header_match[2] or header_match[1])
            and header_match[1] in (None, path)
        ):
            raise ValueError(f"Invalid diff file header: {header!r}")
        while True:
            old_text, new_text = _parse_hunk(lines)
            text_fields = {"oldText": old_text if header_match[1] else None, "newText": new_text}
            yield {
                "type": "diff",
                "path": replace_surrogates(os.path.join(directory, path)),
                **text_fields,
            }
            if not (lines and lines[0].startswith("@@")):
                break


def _parse_hunk(lines: deque[str]) -> tuple[str, str]:
    header = lines.popleft()
    if not (header_match := re.fullmatch(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@", header)):
        raise ValueError(f"Invalid hunk header {header!r}: expected '@@ -N,COUNT +N,COUNT @@'")
    old_lines: list[str] = []
    new_lines: list[str] = []
    while (len(old_lines), len(new_lines)) != (
        int(header_match[1] or 1),
        int(header_match[2] or 1),
    ):
        line, line_ending = lines.popleft(), "\n"
        if lines and lines[0] == "\\ No newline at end of file":
            lines.popleft()
            line_ending = ""
        for side_lines in ((old_lines, new_lines), (old_lines,), (new_lines,))[
            " -+".index(line[0])
        ]:
            side_lines.append(line[1:] + line_ending)
    return "".join(old_lines), "".join(new_lines)


def _format_table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(_escape_markdown(cell.replace(chr(10), ' ')) for cell in cells)} |"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<|~&#]", r"\\\g<0>", escape_control_characters(text))
