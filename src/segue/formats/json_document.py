"""Exports and imports a session in the JSON format of docs/session-format.md."""

from collections.abc import Iterator
from typing import Annotated, Any, TextIO

import msgspec
from msgspec import Meta

from segue.core.errors import UsageError
from segue.core.text import truncate_to_line
from segue.formats.json_stream import JsonStreamReader
from segue.store.damage import MAX_TIMESTAMP
from segue.store.sessions import SessionInfo, SessionStore
from segue.store.staging import stage_entries

FORMAT, VERSION = "segue-session", 1
MAX_BYTES = 2**31
_MAX_KEYS = 100

_Time = Annotated[float, Meta(gt=0, lt=MAX_TIMESTAMP)]
_ShortText = Annotated[str, Meta(max_length=1000)]


class InvalidDocumentError(UsageError):
    """The file to import is not a valid session document."""


class _SessionHeader(msgspec.Struct):
    """The header fields that an import retains. The others are derived from the entries."""

    id: _ShortText
    created: _Time
    updated: _Time
    source: _ShortText | None = None


def get_session_metadata(info: SessionInfo) -> dict[str, Any]:
    """Return the export header fields of `info`, which `segue list --json` also prints."""
    return {
        "id": info.name,
        "title": info.title,
        "created": info.created,
        "updated": info.updated,
        "source": info.source,
        "origin": info.origin,
        "messages": info.messages,
        "cost_usd": info.cost_usd,
        "unpriced": info.unpriced,
    }


def render_json(store: SessionStore, info: SessionInfo) -> Iterator[str]:
    """Yield the JSON document of the session `info` in `store`, in text chunks.

    Each entry is on one line, exactly as stored unless it is damaged.
    """
    header = msgspec.json.encode(
        {"format": FORMAT, "version": VERSION} | get_session_metadata(info)
    )
    yield msgspec.json.format(header).decode().removesuffix("\n}") + ',\n  "entries": ['
    for seq, body in enumerate(store.read_json(info), 1):
        yield f"{',' if seq > 1 else ''}\n    {body}"
    yield "\n  ]\n}\n"


def import_session(
    store: SessionStore, file: TextIO, *, project: str, directory: str, name: str | None = None
) -> tuple[SessionInfo, bool]:
    """Store the session in `file`, with `directory` as its workspace.

    Returns `(info, is_new)`; `is_new` is False if `store` already contained the session.
    """
    header: dict[str, Any] = {}
    try:
        with stage_entries(
            _read_entries(JsonStreamReader(file, MAX_BYTES), header)
        ) as staged_session:
            if "format" not in header or "version" not in header:
                raise ValueError("the fields `format` and `version` are required")
            metadata = msgspec.convert(header, _SessionHeader)
            if duplicate_info := staged_session.find_duplicate(store, metadata.created, name):
                return duplicate_info, False
            if not (staged_session.info.messages or staged_session.info.title):
                raise ValueError("`entries` contains no messages")
            name = metadata.id if name is None else name
            if store.select_sessions("WHERE name = ?", name):
                raise UsageError(
                    f"Session '{name}' already exists and lacks entries that the file contains. "
                    "Pass --id NAME to import the file as a separate session."
                )
            return staged_session.save_to_store(
                store,
                project=project,
                directory=directory,
                name=name,
                source=metadata.source and truncate_to_line(metadata.source, 1000),
                created=metadata.created,
                updated=metadata.updated,
            ), True
    except (ValueError, RecursionError) as error:
        reasons = {
            UnicodeDecodeError: "the file is not UTF-8",
            RecursionError: "the JSON is nested too deeply",
        }
        raise InvalidDocumentError(
            f"The file is not in the format of `segue export`: {reasons.get(type(error), error)}."
        ) from None


def _read_entries(stream: JsonStreamReader, header: dict[str, Any]) -> Iterator[str]:
    """Yield each entry as JSON text, and add the other fields to `header`.

    `header` is complete only at the end, because sorted keys put some fields after `entries`.
    """
    for key_count, key in enumerate(stream.read_keys()):
        if key_count > _MAX_KEYS:
            raise ValueError(f"the document exceeds the limit of {_MAX_KEYS} fields")
        if key == "entries":
            yield from (msgspec.json.format(item, indent=-1) for item in stream.read_items())
        elif key in ("format", "version", *_SessionHeader.__struct_fields__):
            header[key] = msgspec.json.decode(stream.read_value())
        else:
            stream.read_value()
        if header.get("format", FORMAT) != FORMAT:
            raise ValueError(f"`format` is {header['format']!r:.100}; expected '{FORMAT}'")
        if header.get("version", VERSION) != VERSION:
            raise ValueError(
                f"`version` is {header['version']!r:.100}, not {VERSION}; if newer, upgrade segue"
            )
    stream.expect_end()
