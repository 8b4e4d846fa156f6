"""Imports a transcript as a session, idempotently."""

import contextlib
import os
import time
from typing import Literal

from msgspec import Struct

from segue.core.errors import UsageError
from segue.host.paths import is_within
from segue.store import entry_writer
from segue.store.damage import decode_entry
from segue.store.sessions import SessionInfo, SessionStore
from segue.store.staging import StagedSession, stage_entries
from segue.transcripts.conversion import convert_fragments
from segue.transcripts.discovery import FORMATS, TranscriptFile
from segue.transcripts.jsonl_reader import JsonLinesReader, ProgressCallback


class TranscriptImportResult(Struct, frozen=True):
    info: SessionInfo

    outcome: Literal["new", "duplicate", "extended", "diverged"]
    skipped_line_count: int


def import_transcript(
    store: SessionStore,
    transcript: TranscriptFile,
    *,
    project: str,
    directory: str,
    name: str | None = None,
    progress: ProgressCallback | None = None,
) -> TranscriptImportResult:
    reader, source = JsonLinesReader(progress), f"{transcript.agent} session {transcript.id}"
    fragments = FORMATS[transcript.agent].read_fragments(reader, transcript.path)
    with stage_entries(convert_fragments(fragments, reader)) as staged_session:
        if not staged_session.info.messages:
            raise UsageError(f"The transcript {transcript.path} contains no messages.")
        clause = "WHERE source = ? AND name = coalesce(?, name) ORDER BY id DESC"
        previous_imports = store.select_sessions(clause, source, name)
        for info in previous_imports:
            if staged_session.find_duplicate(store, info.created, info.name):
                return TranscriptImportResult(info, "duplicate", reader.skipped_line_count)
        if previous_imports and (
            extended_info := _extend_session(store, previous_imports[0], staged_session)
        ):
            return TranscriptImportResult(extended_info, "extended", reader.skipped_line_count)
        # Paths in the history are relative to the transcript's working directory.
        original_directory = transcript.directory
        if (
            original_directory
            and is_within(original_directory, project)
            and os.path.isdir(original_directory)
        ):
            directory = original_directory
        info = staged_session.save_to_store(
            store,
            project=project,
            directory=directory,
            name=name,
            source=source,
            updated=time.time(),
        )
        return TranscriptImportResult(
            info, "diverged" if previous_imports else "new", reader.skipped_line_count
        )


def _extend_session(
    store: SessionStore, info: SessionInfo, staged_session: StagedSession
) -> SessionInfo | None:
    """Append the new entries of `staged_session` to the session `info`, and return its new info.

    Return None if the session is archived or its entries are not a prefix of `staged_session`.
    """
    with (
        contextlib.closing(SessionStore(None, use_temporary_file=True)) as temporary_store,
        store.lock_sessions([info]) as (info, *_),
    ):
        rows = temporary_store.read_json(
            staged_session.save_to_store(temporary_store, project="", directory="")
        )
        if info.archive or any(body != next(rows, None) for body in store.read_json(info)):
            return None
        with store.database.begin_transaction() as sql:
            return entry_writer.write_entries(
                sql, info, ((decode_entry(body), body) for body in rows)
            )
