"""Converts an HTTP response body to text for the model. Imported lazily."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE
from email.message import Message

from segue.core.errors import ToolError
from segue.host.processes import build_python_environment
from segue.tools.builtin.outline import find_markdown_headings

_MAX_HEADINGS = 100


async def convert_page_to_text(
    body: bytes, content_type: str, url: str, timeout_seconds: float
) -> str:
    """Decode `body` according to `content_type`, and convert HTML to Markdown."""
    header = Message()
    header["content-type"] = content_type
    media_type, charset = header.get_content_type(), header.get_content_charset()
    if media_type in ("text/html", "application/xhtml+xml"):
        return await _run_html_converter(body, charset or "", url, timeout_seconds)
    try:
        text = body.decode(charset or "utf-8", "replace")
    except (LookupError, ValueError):
        raise ToolError(f"{url} declares an unknown encoding, charset={charset!r}.") from None
    if "\0" in text or media_type == "application/pdf":
        raise ToolError(f"{url} has binary content of type {media_type}; only text can be fetched.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


async def _run_html_converter(body: bytes, charset: str, url: str, timeout_seconds: float) -> str:
    process = await asyncio.create_subprocess_exec(
        *(
            sys.executable,
            "-P",
            "-m",
            "segue.tools.builtin.html_to_markdown",
            charset,
            url,
            str(timeout_seconds),
        ),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        cwd=os.sep,
        env=build_python_environment(),
        start_new_session=True,  # only segue must receive the terminal's SIGINT
    )
    try:
        markdown, stderr = await process.communicate(body)
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()
    if process.returncode:
        reason = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ToolError(f"{url} cannot be converted: {reason or 'the converter was killed'}.")
    return markdown.decode()


def list_headings(text: str) -> list[str]:
    """Return the Markdown headings of `text`, each prefixed with its line number."""
    rows = [f"{item.line_number}\t{item.label}" for item in find_markdown_headings(text)]
    if len(rows) > _MAX_HEADINGS:
        rows[_MAX_HEADINGS:] = [f"[{len(rows) - _MAX_HEADINGS:,} more]"]
    return rows
