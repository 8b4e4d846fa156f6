"""Selects an export format, and writes an export to a file."""

import os
import tempfile
from collections.abc import Iterable, Iterator

from segue.core.errors import UsageError
from segue.store.sessions import SessionInfo, SessionStore

_SUFFIXES = {".md": "markdown", ".markdown": "markdown", ".html": "html", ".htm": "html"}


def export_session(store: SessionStore, info: SessionInfo, format_name: str) -> Iterator[str]:
    """Yield the session `info` in text chunks. `format_name` is `json`, `markdown` or `html`."""
    # Only the selected renderer is imported, because two of them load a Markdown parser.
    match format_name:
        case "json":
            from segue.formats.json_document import render_json

            yield from render_json(store, info)
        case "markdown":
            from segue.formats.markdown import render_markdown

            yield from render_markdown(store, info)
        case "html":
            from segue.formats.html import render_html

            yield from render_html(store, info)
        case _:
            raise UsageError(
                f"Unknown export format '{format_name}'. Valid formats: json, markdown, html."
            )


def infer_format(path: str) -> str:
    return _SUFFIXES.get(os.path.splitext(path)[1].lower(), "json")


def write_export(chunks: Iterable[str], path: str, *, should_overwrite: bool = False) -> None:
    """Write `chunks` atomically to `path`, with mode 0600."""
    if os.path.lexists(path) and not (should_overwrite and os.path.isfile(path)):
        raise UsageError(
            f"{path} exists. Choose another path, or replace it with `segue export --force`."
        )
    target_path = os.path.realpath(path)
    try:
        descriptor, temporary_path = tempfile.mkstemp(
            prefix=".segue-", dir=os.path.dirname(target_path)
        )
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                file.writelines(chunks)
            os.replace(temporary_path, target_path)
        except BaseException:
            os.remove(temporary_path)
            raise
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
