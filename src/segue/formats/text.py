"""Renders a session as lines for a terminal. The caller escapes control characters."""

from collections.abc import Iterator

from segue.core.command_result import describe_failure, parse_stored_result
from segue.core.messages import (
    ImagePart,
    Part,
    ReasoningPart,
    ServerBlock,
    TextPart,
    ToolCall,
    ToolResult,
)
from segue.core.text import format_count, truncate_to_line
from segue.formats.blocks import (
    ExportedNoteBlock,
    format_arguments,
    format_session_header,
    read_blocks,
    summarize_call,
)
from segue.store.sessions import SessionInfo, SessionStore


def render_lines(store: SessionStore, info: SessionInfo, *, is_full: bool = False) -> Iterator[str]:
    """Yield the lines of the session `info` in `store`.

    `is_full` adds reasoning, summaries and complete tool calls.
    """
    yield format_session_header(info)
    for block in render_blocks(store, info, is_full=is_full):
        yield from ("", *block)


def render_blocks(store: SessionStore, info: SessionInfo, *, is_full: bool) -> Iterator[list[str]]:
    """Yield one list of lines for each message or note of the session `info` in `store`."""
    for block in read_blocks(store, info):
        if isinstance(block, ExportedNoteBlock):
            yield [
                f"-- {truncate_to_line(block.title, 300)}",
                *_indent_lines(block.text if is_full else ""),
            ]
        else:
            content_lines = (
                line
                for part in block.parts
                for line in _indent_lines("\n".join(_render_part(part, is_full)))
            )
            yield [f"[{block.number}] {block.author} · {block.details}", *content_lines]


def _render_part(part: Part, is_full: bool) -> Iterator[str]:
    match part:
        case TextPart(text):
            yield text
        case ReasoningPart(text) if is_full and text:
            yield "(reasoning)"
            yield from _indent_lines(text)
        case ImagePart(media_type):
            yield f"({media_type})"
        case ServerBlock():
            yield "(work done by the provider)"
        case ToolCall() if is_full:
            yield f"→ {part.name} {part.malformed or ''}".rstrip()
            for name, value in format_arguments(part.arguments):
                yield from _indent_lines(f"{name}: {value}")
        case ToolCall():
            yield f"→ {part.name} {summarize_call(part)}"
        case ToolResult():
            text = "\n".join(
                line
                for content_part in part.content
                for line in _render_part(content_part, is_full)
            )
            if not part.is_error and (result := parse_stored_result(part.name, text)):
                failure, text = describe_failure(result), result.output
            else:
                failure, text = "failed" * part.is_error, text.strip()
            heading = f"← {part.name} {failure}".rstrip() + ":"
            if is_full:
                yield from (heading, *_indent_lines(text))
            else:
                first_line, extra_line_count = text.partition("\n")[0], text.count("\n")
                yield (
                    f"{heading} {truncate_to_line(first_line) or 'no output'}"
                    + f" (+{format_count(extra_line_count, 'line')})" * bool(extra_line_count)
                )


def _indent_lines(text: str) -> list[str]:
    """Indent the lines of `text`, so that message content cannot imitate a heading."""
    return [f"    {line}".rstrip() for line in text.strip("\n").split("\n")] if text else []
