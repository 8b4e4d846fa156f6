"""Parser for pi sessions: a header record, then a tree of entries."""

import glob
import os
import re
from collections.abc import Iterator

from segue.core.entries import CompactionEntry, ContextEntry, Entry, MessageEntry
from segue.core.messages import Json, Part, ReasoningPart, StopReason, TextPart, Usage
from segue.providers.codecs.decoder import create_tool_call
from segue.transcripts.conversion import (
    EntryFragment,
    coerce_to_list,
    create_assistant_message,
    create_image_part,
    create_tool_message,
    get_token_counts,
)
from segue.transcripts.jsonl_reader import JsonLinesReader, open_transcript
from segue.transcripts.tree import RecordTree, open_record_tree

NAME = "pi"

_STOP_REASONS: dict[str, StopReason] = {"length": "length", "aborted": "cancelled"}


def get_root_directory() -> str:
    agent_directory = os.environ.get("PI_CODING_AGENT_DIR") or "~/.pi/agent"
    return os.path.expanduser(
        os.environ.get("PI_CODING_AGENT_SESSION_DIR") or f"{agent_directory}/sessions"
    )


def list_transcripts(project_root: str | None) -> dict[str, str]:
    """Return transcript paths by session id, for `project_root` and the sessions root."""
    name_prefix = glob.escape("-" + re.sub(r"[/\\:]", "-", project_root or ""))
    patterns = (
        os.path.join(glob.escape(get_root_directory()), subdirectory, "*.jsonl")
        for subdirectory in ("", f"{name_prefix}*")
    )
    paths = (path for pattern in patterns for path in glob.glob(pattern))
    return {os.path.basename(path).removesuffix(".jsonl").split("_", 1)[-1]: path for path in paths}


def parse_identity(record: Json) -> tuple[object, object] | None:
    if record.get("type") == "session" and "cwd" in record:
        return record.get("id"), record["cwd"]
    return None


def read_initial_messages(reader: JsonLinesReader, path: str) -> Iterator[MessageEntry]:
    entries = (_parse_entry(record) for _, record in reader.read_records(path))
    return (entry for entry in entries if isinstance(entry, MessageEntry))


def is_created_by_segue(reader: JsonLinesReader, path: str) -> bool:
    return False


def read_fragments(reader: JsonLinesReader, path: str) -> Iterator[EntryFragment]:
    reader.register_file(path, pass_count=2)
    with open_record_tree() as tree, open_transcript(path) as file:
        edit_offsets = _index_records(tree, reader.read_records(path))
        for position, record in tree.read_branch(reader, path):
            if (offset := edit_offsets.get(str(record.get("id")))) is not None:
                record = _apply_edit(record, reader.read_record_at(file, offset).get("replacement"))
            match record:
                case {"type": "compaction", "summary": str(summary)}:
                    first_kept_position = tree.get_position(record.get("firstKeptEntryId"))
                    entry: Entry | None = CompactionEntry(
                        position if first_kept_position is None else first_kept_position, summary
                    )
                case _:
                    entry = _parse_entry(record)
            if entry:
                yield EntryFragment(position, record.get("timestamp"), entry)


def _index_records(tree: RecordTree, records: Iterator[tuple[int, Json]]) -> dict[str, int]:
    """Add `records` to `tree`, and return the offset of each entry's last edit on the branch."""
    leaf_offset, previous_id, edits = None, None, []
    for offset, record in records:
        if record.get("type") == "session":
            continue
        # Version 1 of the format has no parent ids: each entry follows the previous one.
        record_id = str(record.get("id", offset))
        if tree.add_record(offset, record_id, record.get("parentId", previous_id)):
            leaf_offset, previous_id = offset, record_id
            if record.get("type") == "context_edit":
                edits.append((record_id, str(record.get("targetId")), offset))
    tree.select_branch(leaf_offset)
    return {
        target_id: offset
        for record_id, target_id, offset in edits
        if tree.get_position(record_id) is not None
    }


def _apply_edit(record: Json, replacement: object) -> Json:
    if not isinstance(replacement, dict):
        return {}
    content = {"content": replacement.get("content")}
    if isinstance(message := record.get("message"), dict):
        return record | {"message": message | content}
    return record | content


def _parse_entry(record: Json) -> Entry | None:
    match record.get("message") if record.get("type") == "message" else record:
        case {"role": "user", "content": content}:
            return MessageEntry("user", parts) if (parts := tuple(_parse_parts(content))) else None
        case {"role": "assistant", "content": content, **fields} if (
            fields.get("stopReason") != "error"
        ):
            stop_reason = _STOP_REASONS.get(str(fields.get("stopReason")))
            return create_assistant_message(
                NAME,
                fields.get("model"),
                _parse_parts(content),
                stop_reason,
                _parse_usage(fields.get("usage")),
            )
        case {"role": "toolResult", "toolCallId": str(call_id), **fields}:
            return create_tool_message(
                call_id, _parse_parts(fields.get("content")), fields.get("isError")
            )
        case {
            "role": "bashExecution",
            "command": str(command),
            "output": str(output),
            **fields,
        } if not fields.get("excludeFromContext"):
            return ContextEntry("shell", f"The user ran: {command}\n{output}")
        case {"type": "branch_summary", "summary": str(summary)}:
            return ContextEntry("abandoned branch", summary)
        case {"type": "custom_message", "content": content} | {
            "role": "custom",
            "content": content,
        }:
            return ContextEntry(
                "pi extension", MessageEntry("user", tuple(_parse_parts(content))).text
            )
    return None


def _parse_parts(content: object) -> Iterator[Part]:
    for block in [content] if isinstance(content, str) else coerce_to_list(content):
        match block:
            case str(text) | {"type": "text", "text": str(text)} if text:
                yield TextPart(text)
            case {"type": "thinking", "thinking": str(text)} if text:
                yield ReasoningPart(text)
            case {"type": "toolCall", "id": str(call_id), "name": str(name), **fields}:
                yield create_tool_call(call_id, name, fields.get("arguments"))
            case {"type": "image", **fields}:
                yield create_image_part(fields.get("data"))


def _parse_usage(usage: object) -> Usage | None:
    if not usage:
        return None
    keys = ("input", "output", "cacheRead", "cacheWrite", "reasoning")
    uncached_tokens, output_tokens, *cache_tokens, reasoning_tokens = get_token_counts(usage, *keys)
    input_tokens = uncached_tokens + sum(cache_tokens)
    return Usage(input_tokens, output_tokens, cache_tokens[0], cache_tokens[1], reasoning_tokens)
