"""Parser for Claude Code transcripts: a tree of records that contain Messages API blocks."""

import glob
import os
import re
from collections.abc import Iterator

from segue.core.entries import CompactionEntry, MessageEntry
from segue.core.messages import Json, Part, ReasoningPart, StopReason, TextPart, Usage
from segue.providers.codecs.decoder import create_tool_call
from segue.transcripts.conversion import (
    INJECTED_CONTEXT_PREFIX,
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
from segue.transcripts.tree import RecordTree, open_record_tree

NAME = "claude-code"

_MAX_DIRECTORY_NAME_LENGTH = 200
_INJECTED_PREFIXES = (
    "<command-name>",
    "<local-command-",
    "[Request interrupted",
    "<system-reminder>",
)
_STOP_REASONS: dict[str, StopReason] = {"max_tokens": "length", "refusal": "refusal"}


def get_project_directory(cwd: str) -> str:
    """Return the directory in which Claude Code stores transcripts for `cwd`.

    The directory name is derived from the UTF-16 code units of `cwd`. A name longer than
    `_MAX_DIRECTORY_NAME_LENGTH` is truncated and suffixed with Java's string hash.
    """
    code_units = memoryview(cwd.encode("utf-16", "surrogatepass")).cast("H")[1:]
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, code_units)))
    if len(name) > _MAX_DIRECTORY_NAME_LENGTH:
        hash_code = 0
        for code_unit in code_units:
            hash_code = (hash_code * 31 + code_unit) % 2**32
        suffix = _encode_base36(min(hash_code, 2**32 - hash_code))
        name = f"{name[:_MAX_DIRECTORY_NAME_LENGTH]}-{suffix}"
    return os.path.join(get_root_directory(), name)


def get_root_directory() -> str:
    return os.path.join(
        os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude"), "projects"
    )


def list_transcripts(project_root: str | None) -> dict[str, str]:
    name_prefix = (
        os.path.basename(get_project_directory(project_root))[:_MAX_DIRECTORY_NAME_LENGTH]
        if project_root
        else ""
    )
    paths = glob.glob(os.path.join(glob.escape(get_root_directory()), f"{name_prefix}*", "*.jsonl"))
    return {os.path.basename(path).removesuffix(".jsonl"): path for path in paths}


def parse_identity(record: Json) -> tuple[object, object] | None:
    if "uuid" in record and "parentUuid" in record:
        return record.get("sessionId"), record.get("cwd")
    return None


def read_initial_messages(reader: JsonLinesReader, path: str) -> Iterator[MessageEntry]:
    return (
        message for _, record in reader.read_records(path) for message in _parse_messages(record)
    )


def is_created_by_segue(reader: JsonLinesReader, path: str) -> bool:
    has_segue_marker = False
    for _, record in reader.read_records(path):
        for prompt in (message for message in _parse_messages(record) if message.role == "user"):
            is_exported = record.get("originator") == ORIGINATOR
            if not (
                is_exported or record.get("hostSaysNotTyped") or record.get("isCompactSummary")
            ):
                return False
            has_segue_marker = (
                has_segue_marker or is_exported or INJECTED_CONTEXT_PREFIX in prompt.text
            )
    return has_segue_marker


def read_fragments(reader: JsonLinesReader, path: str) -> Iterator[EntryFragment]:
    reader.register_file(path, pass_count=2)
    with open_record_tree() as tree:
        tree.select_branch(_index_records(tree, reader.read_records(path)))
        preserved_positions: list[int] = []
        for position, record in tree.read_branch(reader, path):
            timestamp = record.get("timestamp")
            match record:
                case {"subtype": "compact_boundary"}:
                    positions = map(tree.get_position, _get_preserved_ids(record))
                    preserved_positions = [value for value in positions if value is not None]
                case {"isCompactSummary": True, "message": {"content": content}}:
                    summary = MessageEntry("user", tuple(_parse_parts(content))).text
                    yield EntryFragment(
                        position,
                        timestamp,
                        CompactionEntry(min([position, *preserved_positions]), summary),
                    )
                    preserved_positions = []
                case _:
                    yield from (
                        EntryFragment(position, timestamp, message)
                        for message in _parse_messages(record)
                    )


def _index_records(tree: RecordTree, records: Iterator[tuple[int, Json]]) -> int | None:
    """Add `records` to `tree`, and return the offset of the leaf.

    Parallel calls fork the tree, so a reply and the results that follow it form one group.
    """
    leaf_offset = reply_id = group_id = None
    for offset, record in records:
        if not isinstance(record.get("uuid"), str) or record.get("isSidechain"):
            continue
        group_and_rank: tuple[int | None, int] = (None, 0)
        match record:
            case {"type": "assistant", "message": dict(message)}:
                if reply_id is None or message.get("id") != reply_id:
                    reply_id, group_id = message.get("id"), offset
                group_and_rank = (group_id, 0)
            case {"type": "user", "message": {"content": [{"type": "tool_result"}, *_]}}:
                group_and_rank = (group_id, 1)
            case {"type": "user"} if not record.get("isMeta"):
                reply_id = None
        parent_id = record.get("parentUuid") or record.get("logicalParentUuid")
        if (
            tree.add_record(offset, record["uuid"], parent_id, *group_and_rank)
            and "message" in record
        ):
            leaf_offset = offset
    return leaf_offset


def _get_preserved_ids(boundary: Json) -> list[object]:
    match boundary.get("compactMetadata"):
        case {"preservedMessages": {"uuids": list(record_ids)}}:
            return record_ids
        case {"preservedSegment": {"headUuid": record_id}}:
            return [record_id]
    return []


def _parse_messages(record: Json) -> Iterator[MessageEntry]:
    match record:
        case {"isMeta": True} if record.get("originator") != ORIGINATOR:
            pass
        case {"isSidechain": True} | {"message": {"model": "<synthetic>"}}:
            pass
        case {"type": "assistant", "message": dict(message)}:
            stop_reason = _STOP_REASONS.get(str(message.get("stop_reason")))
            stop_reason = "cancelled" if record.get("isAbortedMidStream") else stop_reason
            parts = _parse_parts(message.get("content"))
            yield create_assistant_message(
                NAME, message.get("model"), parts, stop_reason, _parse_usage(message.get("usage"))
            )
        case {"type": "user", "message": {"content": content}}:
            for block in coerce_to_list(content):
                match block:
                    case {"type": "tool_result", "tool_use_id": str(call_id), **fields}:
                        yield create_tool_message(
                            call_id, _parse_parts(fields.get("content")), fields.get("is_error")
                        )
            yield from _parse_user_input(content)
        case {"attachment": {"type": "queued_command", "commandMode": "prompt", "prompt": content}}:
            yield from _parse_user_input(content, is_steering=True)


def _parse_user_input(content: object, *, is_steering: bool = False) -> Iterator[MessageEntry]:
    parts = tuple(
        part
        for part in _parse_parts(content)
        if not (isinstance(part, TextPart) and part.text.startswith(_INJECTED_PREFIXES))
    )
    if parts:
        yield MessageEntry("user", parts, steering=is_steering)


def _parse_parts(content: object) -> Iterator[Part]:
    for block in [content] if isinstance(content, str) else coerce_to_list(content):
        match block:
            case str(text) | {"type": "text", "text": str(text)} if text:
                yield TextPart(text)
            case {"type": "thinking", "thinking": str(text)} if text:
                yield ReasoningPart(text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), **fields}:
                yield create_tool_call(call_id, name, fields.get("input"))
            case {"type": "image", "source": dict(source)}:
                yield create_image_part(source.get("data"))
            case {"type": "document"}:
                yield create_placeholder("document")


def _parse_usage(usage: object) -> Usage | None:
    if not usage:
        return None
    keys = (
        "input_tokens",
        "output_tokens",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
    )
    uncached_tokens, output_tokens, *cache_tokens = get_token_counts(usage, *keys)
    return Usage(uncached_tokens + sum(cache_tokens), output_tokens, *cache_tokens)


def _encode_base36(number: int) -> str:
    quotient, digit = divmod(number, 36)
    prefix = _encode_base36(quotient) if quotient else ""
    return prefix + "0123456789abcdefghijklmnopqrstuvwxyz"[digit]
