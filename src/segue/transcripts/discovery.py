"""Discovers an agent's transcripts, without opening any other file in its directory."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Protocol

from msgspec import Struct

from segue.core.entries import MessageEntry
from segue.core.errors import UsageError
from segue.core.messages import Json, TextPart
from segue.core.text import replace_surrogates, truncate_to_line
from segue.host.paths import find_project_root, is_valid_path
from segue.transcripts import claude, codex, pi
from segue.transcripts.conversion import INJECTED_CONTEXT_PREFIX, EntryFragment
from segue.transcripts.jsonl_reader import JsonLinesReader

_MAX_DETECTION_RECORDS = 1000


class TranscriptFormat(Protocol):
    """The functions that the parser module of each agent provides."""

    NAME: str

    def get_root_directory(self) -> str: ...

    def list_transcripts(self, project_root: str | None) -> dict[str, str]:
        """Return transcript paths by session id, including at least those of `project_root`."""

    def parse_identity(self, record: Json) -> tuple[object, object] | None:
        """Return `(session_id, directory)` if `record` is in this format and contains them."""

    def read_initial_messages(self, reader: JsonLinesReader, path: str) -> Iterator[MessageEntry]:
        """Yield messages from the start of `path`, without first reading the complete file."""

    def is_created_by_segue(self, reader: JsonLinesReader, path: str) -> bool:
        """Return whether segue ran the session at `path`, or `path` is an unresumed export."""

    def read_fragments(self, reader: JsonLinesReader, path: str) -> Iterator[EntryFragment]: ...


FORMATS: dict[str, TranscriptFormat] = {claude.NAME: claude, codex.NAME: codex, pi.NAME: pi}


class TranscriptFile(Struct, frozen=True):
    agent: str
    id: str
    path: str
    directory: str | None  # the session's working directory

    def read_title(self) -> str:
        """Return the first user message as one line, or an empty string if there is none."""
        try:
            messages = FORMATS[self.agent].read_initial_messages(JsonLinesReader(), self.path)
            parts = (
                part for message in messages if message.role == "user" for part in message.parts
            )
            texts = (part.text if isinstance(part, TextPart) else "(image)" for part in parts)
            return truncate_to_line(
                next((text for text in texts if not text.startswith(INJECTED_CONTEXT_PREFIX)), ""),
                80,
            )
        except UsageError:
            return "(cannot be read)"

    def is_created_by_segue(self) -> bool:
        with contextlib.suppress(UsageError):
            return FORMATS[self.agent].is_created_by_segue(JsonLinesReader(), self.path)
        return False


def detect_transcript(path: str) -> TranscriptFile | None:
    with contextlib.suppress(UsageError):  # for example indented JSON, where no line is a record
        for _, record in itertools.islice(
            JsonLinesReader().read_records(path), _MAX_DETECTION_RECORDS
        ):
            for agent, transcript_format in FORMATS.items():
                if identity := transcript_format.parse_identity(record):
                    return _create_transcript(agent, path, *identity)
    return None


def list_project_transcripts(agent: str, project_root: str) -> Iterator[TranscriptFile]:
    """Yield the non-empty transcripts of `agent` in `project_root`, newest first."""
    paths = filter(os.path.isfile, FORMATS[agent].list_transcripts(project_root).values())
    for path in sorted(paths, key=os.path.getmtime, reverse=True):
        with contextlib.suppress(OSError):
            transcript = detect_transcript(path)
            if (
                transcript
                and transcript.directory
                and find_project_root(transcript.directory) == project_root
                and transcript.read_title()
            ):
                yield transcript


def find_transcript(agent: str, id_prefix: str | None, project_root: str) -> TranscriptFile:
    """Return the transcript matching `id_prefix`, or for None the latest in `project_root`."""
    root_directory = FORMATS[agent].get_root_directory()
    if id_prefix is None:
        for candidate in list_project_transcripts(agent, project_root):
            if not candidate.is_created_by_segue():
                return candidate
        raise UsageError(
            f"{agent} has no session of {project_root} in {root_directory}, excluding those "
            "that segue created. Pass a session id or a file."
        )
    paths_by_id = FORMATS[agent].list_transcripts(None)
    matches = [key for key in paths_by_id if key.lower().startswith(id_prefix.lower())]
    if len(matches) > 1:
        raise UsageError(
            f"The id prefix '{id_prefix}' matches {len(matches)} {agent} sessions. "
            "Pass a longer prefix."
        )
    if not (matches and (transcript := detect_transcript(paths_by_id[matches[0]]))):
        list_command = f"segue import --from {agent} --list"
        raise UsageError(
            f"{agent} has no session '{id_prefix}' in {root_directory}. "
            f"List them with `{list_command}`."
        )
    return transcript


def _create_transcript(
    agent: str, path: str, session_id: object, directory: object
) -> TranscriptFile:
    session_id = truncate_to_line(
        session_id if isinstance(session_id, str) else replace_surrogates(os.path.basename(path))
    )
    if isinstance(directory, str) and os.path.isabs(directory) and is_valid_path(directory):
        return TranscriptFile(agent, session_id, path, os.path.realpath(directory))
    return TranscriptFile(agent, session_id, path, None)
