"""Exports a session as a new Claude Code or Codex transcript."""

import os
import shlex
import uuid
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby

import msgspec
from msgspec.structs import replace

from segue.backends import history_formats
from segue.backends.installed.codex import CodexDriver
from segue.backends.installed.driver import LaunchConfig
from segue.config.settings import Settings
from segue.context import workspace_summary
from segue.core.entries import CompactionEntry, ContextEntry, Entry, MessageEntry
from segue.core.errors import UsageError
from segue.core.messages import Json, Part, TextPart
from segue.core.text import replace_surrogates
from segue.formats.export import write_export
from segue.host.paths import create_private_directory, get_segue_home
from segue.providers.request_view import ProjectedMessage
from segue.providers.targets import Target, find_agent_program, resolve_target
from segue.transcripts import claude, codex
from segue.transcripts.conversion import INJECTED_CONTEXT_PREFIX, ORIGINATOR
from segue.version import __version__


class ExportedTranscript(msgspec.Struct, frozen=True):
    path: str
    directory: str
    argv: tuple[str, ...]  # the command that resumes the session, to be run in its directory

    @property
    def command(self) -> str:
        needs_cd = self.directory != os.path.realpath(os.curdir)
        return f"cd {shlex.quote(self.directory)} && " * needs_cd + shlex.join(self.argv)


def _is_local_context(entry: Entry) -> bool:
    """Return whether `entry` describes segue's own mode, environment or instructions."""
    if not isinstance(entry, ContextEntry):
        return False
    return entry.topic == workspace_summary.TOPIC or (entry.is_persistent and entry.topic != "todo")


async def export_transcript(
    agent: str, entries: Sequence[Entry], directory: str, settings: Settings
) -> ExportedTranscript:
    """Write the session's active `entries` as a new transcript of `agent`."""
    if not any(isinstance(entry, MessageEntry | CompactionEntry) for entry in entries):
        raise UsageError(f"The session has no messages to export to {agent}.")
    exported_entries = [entry for entry in entries if not _is_local_context(entry)]
    target = resolve_target(settings, agent)
    messages = history_formats.project_history(exported_entries)
    session_id, now = str(uuid.uuid4()), datetime.now(UTC)
    timestamp_field = {"timestamp": now.isoformat(timespec="milliseconds").replace("+00:00", "Z")}
    common_fields = timestamp_field | {
        "cwd": replace_surrogates(directory),
        "originator": ORIGINATOR,
    }
    if agent == claude.NAME:
        path = os.path.join(claude.get_project_directory(directory), f"{session_id}.jsonl")
        records = _create_claude_records(messages, common_fields | {"sessionId": session_id})
        resume_argument = "--resume"
    else:
        relative_path = f"{now.astimezone():%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S}-{session_id}.jsonl"
        path = os.path.join(codex.get_root_directory(), relative_path)
        metadata = common_fields | {
            "id": session_id,
            "model_provider": await _query_codex_provider(target, settings),
        }
        records, resume_argument = _create_codex_records(messages, metadata), "resume"
    create_private_directory(os.path.dirname(path))
    write_export(
        (msgspec.json.encode(timestamp_field | record).decode() + "\n" for record in records), path
    )
    return ExportedTranscript(
        path, directory, (os.path.expanduser(target.server.command[0]), resume_argument, session_id)
    )


def _is_injected_context(part: Part) -> bool:
    return isinstance(part, TextPart) and part.text.startswith(INJECTED_CONTEXT_PREFIX)


def _split_injected_context(
    messages: Iterable[ProjectedMessage],
) -> Iterator[tuple[list[ProjectedMessage], bool]]:
    """Split `messages` into `(message_group, is_injected)` pairs, to hide injected context."""
    for message in messages:
        if message.role == "user":
            for is_injected, parts in groupby(message.parts, _is_injected_context):
                yield [ProjectedMessage("user", tuple(parts))], is_injected
        else:
            yield [message], False


def _create_claude_records(
    messages: Iterable[ProjectedMessage], common_fields: Json
) -> Iterator[Json]:
    parent_id = None
    for projected_messages, is_injected in _split_injected_context(messages):
        for message in history_formats.to_claude_messages(projected_messages):
            link_fields = {"uuid": str(uuid.uuid4()), "parentUuid": parent_id}
            yield {
                "type": message["role"],
                **link_fields,
                **common_fields,
                "isMeta": is_injected,
                "message": message,
            }
            parent_id = link_fields["uuid"]


def _create_codex_records(messages: Iterable[ProjectedMessage], metadata: Json) -> Iterator[Json]:
    yield {
        "type": "session_meta",
        "payload": metadata | {"cli_version": __version__, "source": "cli"},
    }
    items = (
        (item, is_injected)
        for projected_messages, is_injected in _split_injected_context(messages)
        for item in history_formats.to_codex_items(projected_messages)
    )
    for item, is_injected in items:
        yield {"type": "response_item", "payload": item}
        if item["type"] == "message" and not is_injected:  # Codex renders a thread from its events
            event_type = "user_message" if item["role"] == "user" else "agent_message"
            text = "".join(part.get("text", "") for part in item["content"])
            yield {"type": "event_msg", "payload": {"type": event_type, "message": text}}


async def _query_codex_provider(target: Target, settings: Settings) -> str:
    """Return the `model_provider` setting of the Codex installation that `target` runs.

    A resumed thread uses the provider in its metadata, so that must be the user's choice. The value
    is requested from Codex, because its configuration file can contain keys.
    """
    if find_agent_program(target.server, os.curdir) is None:
        raise UsageError(
            f"Install `codex` first: {target.server.command[0]!r} was not found, and the "
            "export queries Codex for model_provider."
        )
    target_without_env = replace(target, server=replace(target.server, env={}))
    driver = CodexDriver(
        target_without_env,
        settings,
        LaunchConfig(directory=create_private_directory(get_segue_home())),
    )
    try:
        async with driver.translate_errors():
            await driver.is_signed_in()
            config = (await driver.connection.send_request("config/read", {}))["config"]
            return str(config.get("model_provider") or "openai")
    finally:
        await driver.close(is_graceful=False)
