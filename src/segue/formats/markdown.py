"""Renders a session as Markdown."""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt

from segue.core.messages import (
    ImagePart,
    Part,
    ReasoningPart,
    ServerBlock,
    TextPart,
    ToolCall,
    ToolResult,
)
from segue.core.text import escape_control_characters, format_code_block
from segue.formats.blocks import (
    ExportedNoteBlock,
    format_arguments,
    format_session_header,
    read_blocks,
)
from segue.store.sessions import SessionInfo, SessionStore

_parser = MarkdownIt("commonmark")


def render_markdown(store: SessionStore, info: SessionInfo) -> Iterator[str]:
    return (escape_control_characters(block) + "\n\n" for block in _render_blocks(store, info))


def _render_blocks(store: SessionStore, info: SessionInfo) -> Iterator[str]:
    yield f"# {_escape_markdown(info.title or info.name)}"
    yield _escape_markdown(format_session_header(info))
    for block in read_blocks(store, info):
        if isinstance(block, ExportedNoteBlock):
            yield f"> **{_escape_markdown(block.title)}**"
            if block.text:
                yield format_code_block(block.text)
        else:
            yield f"## {block.number}. {_escape_markdown(block.author)}"
            yield f"*{block.details}*"
            for part in block.parts:
                yield from _render_part(part)


def _render_part(part: Part) -> Iterator[str]:
    match part:
        case TextPart(text) if text.strip():
            yield _sanitize_markdown(text)
        case ReasoningPart(text) if text.strip():
            yield from ("**Reasoning**", format_code_block(text))
        case ImagePart(media_type):
            yield f"*({_escape_markdown(media_type)})*"
        case ServerBlock():
            yield "*(work done by the provider)*"
        case ToolCall():
            yield f"**Call to {_escape_markdown(part.name)}**"
            formatted_arguments = "\n".join(
                f"{name}: {value}" for name, value in format_arguments(part.arguments)
            )
            if formatted_arguments := part.malformed or formatted_arguments:
                yield format_code_block(formatted_arguments)
        case ToolResult():
            label = "Error from" if part.is_error else "Result of"
            yield f"**{label} {_escape_markdown(part.name)}**"
            yield format_code_block(part.text)
            for image in part.images:
                yield from _render_part(image)


def _sanitize_markdown(text: str) -> str:
    """Return `text`, in a code fence if `text` has HTML, an image or an unterminated block."""
    text = escape_control_characters(text).strip("\n")
    # A link reference defined here could supply the URL of an image in another message.
    link_references: dict[str, object] = {}
    tokens = _parser.parse(text + "\n\n---", link_references)
    token_types = {
        nested_token.type for token in tokens for nested_token in (token, *(token.children or ()))
    }
    is_safe = tokens[-1].type == "hr" and token_types.isdisjoint(
        {"html_block", "html_inline", "image"}
    )
    return text if is_safe and not link_references else format_code_block(text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>&#~|]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
