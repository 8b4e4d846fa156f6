"""Renders a session as one HTML page without scripts or external resources."""

import re
from collections.abc import Iterator
from html import escape
from importlib.resources import files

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
from segue.core.text import escape_control_characters, format_count, truncate_to_line
from segue.formats.blocks import (
    ExportedMessageBlock,
    ExportedNoteBlock,
    format_arguments,
    format_session_header,
    read_blocks,
    summarize_call,
)
from segue.store.sessions import SessionInfo, SessionStore

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
)
_markdown_parser = MarkdownIt("js-default").disable("image")  # this preset escapes raw HTML


def render_html(store: SessionStore, info: SessionInfo) -> Iterator[str]:
    title = _escape_text(info.title or info.name)
    yield f"""<!doctype html>
<html>
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<meta http-equiv="x-dns-prefetch-control" content="off">
<meta name="referrer" content="no-referrer">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
{files("segue.formats").joinpath("page.css").read_text("utf-8")}</style>
</head>
<body>
<header><h1>{title}</h1><p>{_escape_text(format_session_header(info))}</p></header>
<main>
"""
    for block in read_blocks(store, info):
        yield (
            _render_note(block) if isinstance(block, ExportedNoteBlock) else _render_message(block)
        ) + "\n"
    yield "</main>\n</body>\n</html>\n"


def _render_note(note: ExportedNoteBlock) -> str:
    title = _escape_text(note.title)
    content = _render_details("", title, _render_markdown(note.text)) if note.text else title
    return f"<aside>{content}</aside>"


def _render_message(message: ExportedMessageBlock) -> str:
    # A call and its result share one <details> element, so results are indexed first.
    results = {part.call_id: part for part in message.parts if isinstance(part, ToolResult)}
    paired_results = {
        part.id: results[part.id]
        for part in message.parts
        if isinstance(part, ToolCall) and part.id in results
    }
    body = "\n".join(
        _render_tool_call(part, paired_results.get(part.id))
        if isinstance(part, ToolCall)
        else _render_part(part, message.role)
        for part in message.parts
        if not (isinstance(part, ToolResult) and paired_results.get(part.call_id) is part)
    )
    return (
        f'<article class="{message.role}" id="m{message.number}">'
        f'<h2><a href="#m{message.number}">{message.number}</a> '
        f"<b>{_escape_text(message.author)}</b> "
        f"<small>{message.details}</small></h2>\n{body}</article>"
    )


def _render_part(part: Part, role: str) -> str:
    match part:
        case TextPart(text) if role == "user":
            return f'<p class="typed" dir="auto">{_escape_text(text.strip())}</p>'
        case TextPart(text):
            return _render_markdown(text) if role == "assistant" else _render_preformatted(text)
        case ReasoningPart(text) if text.strip():
            return _render_details("reasoning", "Reasoning", _render_markdown(text))
        case ImagePart():
            return _render_image(part)
        case ServerBlock():
            return '<p class="remark">Work done by the provider</p>'
        case ToolResult():
            return _render_tool_call(ToolCall(part.call_id, part.name, {}), part)
    return ""


def _render_tool_call(call: ToolCall, result: ToolResult | None) -> str:
    arguments = (
        [("arguments", call.malformed)] if call.malformed else format_arguments(call.arguments)
    )
    body = "".join(
        f"<dt>{_escape_text(name)}</dt><dd>{_render_preformatted(value)}</dd>"
        for name, value in arguments
    )
    outcome, has_failed = "no result", result is not None and result.is_error
    if result:
        content = "".join(_render_part(part, "tool") for part in result.content)
        body += f'<dt>{"error" if has_failed else "result"}</dt><dd class="result">{content}</dd>'
        outcome = "failed" if has_failed else format_count(len(result.text.splitlines()), "line")
    summary = (
        f"<b>{_escape_text(truncate_to_line(call.name))}</b> "
        f"<code>{_escape_text(summarize_call(call))}</code> <small>{outcome}</small>"
    )
    return _render_details("call failed" if has_failed else "call", summary, f"<dl>{body}</dl>")


def _render_image(image: ImagePart) -> str:
    data_url = f"data:{image.media_type};base64,{image.data}"
    if re.fullmatch(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]*", data_url):
        return f'<img alt="An attached image" src="{data_url}">'
    return '<p class="remark">An image that cannot be shown</p>'


def _render_details(css_class: str, summary: str, body: str) -> str:
    return f'<details class="{css_class}"><summary>{summary}</summary>{body}</details>'


def _render_markdown(text: str) -> str:
    body = _markdown_parser.render(escape_control_characters(text))
    return f'<div class="prose" dir="auto">{body}</div>'


def _render_preformatted(text: str) -> str:
    return f"<pre>{_escape_text(text.rstrip())}</pre>"


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))
