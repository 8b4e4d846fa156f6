"""Parser for Codex rollouts: ordered Responses items, with a new file for each fork or rewind."""

import glob
import itertools
import math
import os
import re
from collections.abc import Iterator

from segue.core.entries import CompactionEntry, Entry, MessageEntry, RewindEntry
from segue.core.errors import UsageError
from segue.core.messages import ImagePart, Json, Part, ReasoningPart, TextPart, Usage
from segue.core.text import truncate_to_line
from segue.providers.codecs.decoder import create_tool_call
from segue.transcripts.conversion import (
    ORIGINATOR,
    EntryFragment,
    coerce_to_list,
    create_assistant_message,
    create_image_part,
    create_placeholder,
    create_tool_message,
    get_token_counts,
)
from segue.transcripts.jsonl_reader import JsonLinesReader

NAME = "codex"

_MAX_CHAIN_FILES = 1000
_ID_START = len("rollout-YYYY-MM-DDThh-mm-ss-")
_ID_LENGTH = 36
# Needed for older rollouts, whose content parts have no author labels.
_INJECTED_PREFIXES = (
    "<environment_context>",
    "<turn_aborted>",
    "<user_instructions>",
    "# AGENTS.md instructions",
)
_IMAGE_DELIMITER_PATTERN = r"<image( name=.*)?>|</image>"
_USAGE_KEYS = (
    "input_tokens",
    "output_tokens",
    "cached_input_tokens",
    "cache_write_input_tokens",
    "reasoning_output_tokens",
)


def get_root_directory() -> str:
    return os.path.join(os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex"), "sessions")


def list_transcripts(project_root: str | None) -> dict[str, str]:
    """Return the path of each thread's latest rollout by thread id. `project_root` is unused.

    A rewind appends an increasing id to the file name.
    """
    paths_by_name = {os.path.basename(path)[_ID_START:]: path for path in _list_rollouts()}
    return {name[:_ID_LENGTH]: paths_by_name[name] for name in sorted(paths_by_name)}


def parse_identity(record: Json) -> tuple[object, object] | None:
    match record:
        case {"type": "session_meta", "payload": dict(metadata)}:
            is_subagent = (
                isinstance(metadata.get("source"), dict) and "subagent" in metadata["source"]
            )
            return metadata.get("id"), None if is_subagent else metadata.get("cwd")
    return None


def read_initial_messages(reader: JsonLinesReader, path: str) -> Iterator[MessageEntry]:
    entries = (fragment.entry for fragment in read_fragments(reader, path))
    return (entry for entry in entries if isinstance(entry, MessageEntry))


def is_created_by_segue(reader: JsonLinesReader, path: str) -> bool:
    records = (record for _, record in reader.read_records(path))
    metadata = next(records, {}).get("payload")
    if not (isinstance(metadata, dict) and metadata.get("originator") == ORIGINATOR):
        return False
    is_exported = metadata.get("source") == "cli"
    return not (is_exported and any(record.get("type") == "turn_context" for record in records))


def read_fragments(reader: JsonLinesReader, path: str) -> Iterator[EntryFragment]:
    model, position, prompt_positions = None, 0, list[int]()
    for record in _read_history_records(reader, path):
        entry: Entry | None = None
        match record.get("type"), record.get("payload"):
            case "turn_context", dict(context):
                model, position = context.get("model"), position + 1
            case "response_item", dict(item) if not _is_summary(record):
                entry = _parse_message(item, model)
            case "token_usage_record", {"usage": usage}:
                entry = create_assistant_message(
                    NAME, model, (), usage=Usage(*get_token_counts(usage, *_USAGE_KEYS))
                )
            case "compacted", {"message": str(summary), **fields} if summary.strip():
                # A compaction without text is encrypted for OpenAI, so it is ignored.
                entry = _create_compaction(position + 1, summary, fields.get("replacement_history"))
            case "event_msg", {"type": "thread_rolled_back", "num_turns": int(turn_count)} if (
                prompt_positions and turn_count > 0
            ):
                entry = RewindEntry(prompt_positions[-turn_count:][0])
                del prompt_positions[-turn_count:]
        if entry is None:
            continue
        role = entry.role if isinstance(entry, MessageEntry) else None
        if role != "assistant":  # only the items of one reply share a position
            position += 1
        if role == "user":
            prompt_positions.append(position)
        yield EntryFragment(position, record.get("timestamp"), entry)
        if role != "assistant" or record["type"] == "token_usage_record":
            position += 1


def _read_history_records(reader: JsonLinesReader, path: str) -> Iterator[Json]:
    chain = _resolve_rollout_chain(path)
    for rollout_path, _ in chain:
        reader.register_file(rollout_path)
    for rollout_path, end_ordinal in reversed(chain):
        for _, record in reader.read_records(rollout_path):
            if isinstance(ordinal := record.get("ordinal"), int) and ordinal >= end_ordinal:
                break
            yield record


def _resolve_rollout_chain(path: str) -> list[tuple[str, float]]:
    """Return `(path, end_ordinal)` for the rollout at `path` and for each of its ancestors."""
    chain, paths_by_id = [(path, math.inf)], None
    while history_base := _read_history_base(chain[-1][0]):
        # Despite its name, `thread_id` is the last id in the name of a file.
        if paths_by_id is None:
            paths_by_id = {
                rollout_path.removesuffix(".jsonl")[-_ID_LENGTH:]: rollout_path
                for rollout_path in _list_rollouts(path)
                if rollout_path != path
            }
        if len(chain) == _MAX_CHAIN_FILES:
            raise UsageError(f"{path} exceeds the limit of {_MAX_CHAIN_FILES:,} chained rollouts.")
        if (base_path := paths_by_id.pop(history_base[0], None)) is None:
            raise UsageError(
                f"{path} continues the rollout {truncate_to_line(history_base[0])}, which is "
                f"a circular reference, or is not in {get_root_directory()} or the same directory. "
                "If that rollout is compressed, decompress it first."
            )
        chain.append((base_path, min(history_base[1], chain[-1][1])))
    return chain


def _read_history_base(path: str) -> tuple[str, int] | None:
    for _, record in itertools.islice(JsonLinesReader().read_records(path), 1):
        match record.get("payload"):
            case {
                "history_base": {
                    "thread_id": str(thread_id),
                    "end_ordinal_exclusive": int(end_ordinal),
                }
            }:
                return thread_id, end_ordinal
    return None


def _list_rollouts(reference_path: str | None = None) -> list[str]:
    directories = [os.path.join(glob.escape(get_root_directory()), "*", "*", "*")]
    if reference_path:
        archive_directory = os.path.join(os.path.dirname(get_root_directory()), "archived_sessions")
        directories += map(glob.escape, (archive_directory, os.path.dirname(reference_path)))
    return [
        path
        for directory in directories
        for path in glob.glob(os.path.join(directory, "rollout-*.jsonl"))
    ]


def _is_summary(record: Json) -> bool:
    metadata = record.get("metadata")
    return isinstance(metadata, dict) and metadata.get("compaction_output") is True


def _create_compaction(position: int, summary: str, replacement_history: object) -> CompactionEntry:
    """Return a compaction with `summary` and the user messages in `replacement_history`."""
    messages = (
        _parse_message(item, None)
        for item in coerce_to_list(replacement_history)
        if isinstance(item, dict)
    )
    user_messages = [
        message
        for message in messages
        if message and message.role == "user" and message.text != summary
    ]
    if earlier_texts := [message.text for message in user_messages[:-1]]:
        summary = "\n\n".join([summary, "The user's earlier messages:", *earlier_texts])
    return CompactionEntry(position, summary, user_messages[-1].parts if user_messages else ())


def _parse_message(item: Json, model: object) -> MessageEntry | None:
    parts: list[Part] = []
    match item:
        case {"type": "message", "role": "user"}:
            user_parts = tuple(_parse_user_input(item))
            return MessageEntry("user", user_parts) if user_parts else None
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(call_id),
        }:
            return create_tool_message(call_id, _parse_parts(item.get("output")))
        case {"type": "message", "role": "assistant"}:
            phase = item["phase"] if item.get("phase") in ("commentary", "final_answer") else None
            content_parts = _parse_parts(item.get("content"))
            parts = [
                TextPart(part.text, phase) for part in content_parts if isinstance(part, TextPart)
            ]
        case {"type": "reasoning"}:
            content_parts = _parse_parts(
                [*coerce_to_list(item.get("summary")), *coerce_to_list(item.get("content"))]
            )
            parts = [
                ReasoningPart(part.text) for part in content_parts if isinstance(part, TextPart)
            ]
        case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
            parts = [create_tool_call(call_id, name, item.get("arguments"))]
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name)}:
            parts = [create_tool_call(call_id, name, {"input": item.get("input")})]
        case {"type": "local_shell_call", "call_id": str(call_id)}:
            parts = [create_tool_call(call_id, "local_shell", item.get("action"))]
    return create_assistant_message(NAME, model, parts) if parts else None


def _parse_user_input(item: Json) -> Iterator[TextPart | ImagePart]:
    labels = item.get("internal_chat_message_metadata_passthrough")
    kinds = coerce_to_list(labels.get("content_item_kinds")) if isinstance(labels, dict) else []
    for index, block in enumerate(coerce_to_list(item.get("content"))):
        kind = kinds[index] if index < len(kinds) else "unknown"
        for part in _parse_parts([block]):
            text = part.text if isinstance(part, TextPart) else ""
            is_user_input = (
                not text.startswith(_INJECTED_PREFIXES)
                if kind == "unknown"
                else str(kind)[:5] == "user."
            )
            if is_user_input and not re.fullmatch(_IMAGE_DELIMITER_PATTERN, text):
                yield part


def _parse_parts(content: object) -> Iterator[TextPart | ImagePart]:
    for block in [content] if isinstance(content, str) else coerce_to_list(content):
        match block:
            case str(text) | {"text": str(text)} | {"refusal": str(text)} if text:
                yield TextPart(text)
            case {"type": "input_image", **fields}:
                yield create_image_part(str(fields.get("image_url")).partition(";base64,")[2])
            case {"type": "input_audio"}:
                yield create_placeholder("audio")
