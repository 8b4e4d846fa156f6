"""Builders for Claude Code, Codex and pi transcripts, and helpers that inspect an import."""

import contextlib
import json
import re
import uuid

from segue.core.entries import CompactionEntry, ContextEntry, MessageEntry, apply_rewinds
from segue.core.messages import ImagePart, ReasoningPart, ToolCall, ToolResult
from segue.host.paths import get_segue_home
from segue.store.sessions import SessionStore
from segue.transcripts.discovery import detect_transcript
from segue.transcripts.importer import import_transcript

TIMESTAMP = "2027-01-02T12:00:00.000Z"


class TranscriptBuilder:
    def __init__(self, cwd):
        self.cwd, self.id = str(cwd), str(uuid.uuid4())
        self.records, self.last_id = [], None

    def write_transcript(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        return path


class ClaudeTranscriptBuilder(TranscriptBuilder):
    def add_record(self, kind, parent="last", **fields):
        links = {
            "uuid": str(uuid.uuid4()),
            "parentUuid": self.last_id if parent == "last" else parent,
        }
        common_fields = {"sessionId": self.id, "cwd": self.cwd, "timestamp": TIMESTAMP}
        self.records.append({"type": kind, **links, **common_fields, **fields})
        self.last_id = links["uuid"]
        return self.last_id

    def add_user_message(self, content, **fields):
        return self.add_record("user", message={"role": "user", "content": content}, **fields)

    def add_reply(self, block, reply_id=None, model="claude-opus-5-6", **fields):
        block = {"type": "text", "text": block} if isinstance(block, str) else block
        usage = {"input_tokens": 5, "cache_read_input_tokens": 100, "output_tokens": 9}
        message = {"id": reply_id or str(uuid.uuid4()), "model": model, "usage": usage}
        return self.add_record("assistant", message=message | {"content": [block]}, **fields)

    def add_tool_call(self, call_id, reply_id=None, **fields):
        block = {"type": "tool_use", "id": call_id, "name": "Read", "input": {"file_path": "a"}}
        return self.add_reply(block, reply_id, **fields)

    def add_tool_result(self, call_id, content, **fields):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        return self.add_user_message([block], **fields)

    def add_compaction(self, summary, *preserved_ids):
        metadata = {"preservedMessages": {"uuids": preserved_ids}}
        self.add_record(
            "system",
            None,
            subtype="compact_boundary",
            logicalParentUuid=self.last_id,
            compactMetadata=metadata,
        )
        self.add_user_message(summary, isCompactSummary=True)

    def save_to_home(self, home):
        directory = re.sub("[^A-Za-z0-9]", "-", self.cwd)
        return self.write_transcript(home / ".claude" / "projects" / directory / f"{self.id}.jsonl")


class CodexTranscriptBuilder(TranscriptBuilder):
    def __init__(self, cwd, base=None, end_ordinal=0, is_rewind=False, **metadata):
        """Continue `base` from `end_ordinal`, as a rewind if `is_rewind`, else as a fork."""
        super().__init__(cwd)
        self.file_id, self.ordinal = self.id, end_ordinal
        self.id = base.id if is_rewind else self.id
        if base:
            metadata["history_base"] = {
                "thread_id": base.file_id,
                "end_ordinal_exclusive": end_ordinal,
            }
        prompt = {"base_instructions": {"text": "VENDOR PROMPT"}}
        self.add_record("session_meta", {"id": self.id, "cwd": self.cwd, **prompt, **metadata})
        self.add_record("turn_context", {"model": "gpt-5.5"})

    def add_record(self, kind, payload, **fields):
        record = {"timestamp": TIMESTAMP, "ordinal": self.ordinal, "type": kind, "payload": payload}
        self.records.append(record | fields)
        self.ordinal += 1

    def add_item(self, kind, **fields):
        self.add_record("response_item", {"type": kind, **fields})

    def add_message(self, role, text, kind=None):
        self.add_record("response_item", self.create_message(role, text, kind))

    def add_turn(self, prompt, answer):
        self.add_message("user", prompt, "user.text")
        self.add_message("assistant", answer)

    def create_message(self, role, text, kind=None):
        labels = {"content_item_kinds": [kind]} if kind else None
        message = {"type": "message", "role": role, "content": [{"text": text}]}
        return message | {"internal_chat_message_metadata_passthrough": labels}

    def save_to_home(self, home):
        ids = "_".join(dict.fromkeys([self.id, self.file_id]))
        name = f"rollout-2027-01-02T12-00-00-{ids}.jsonl"
        return self.write_transcript(home / ".codex" / "sessions" / "2027" / "01" / "02" / name)


class PiTranscriptBuilder(TranscriptBuilder):
    def __init__(self, cwd):
        super().__init__(cwd)
        self.records.append({"type": "session", "version": 3, "id": self.id, "cwd": self.cwd})

    def add_record(self, kind, parent="last", **fields):
        links = {
            "id": uuid.uuid4().hex[:8],
            "parentId": self.last_id if parent == "last" else parent,
        }
        self.records.append({"type": kind, "timestamp": TIMESTAMP, **links, **fields})
        self.last_id = links["id"]
        return self.last_id

    def add_message(self, role, content, parent="last", **fields):
        message = {"role": role, "content": content, "model": "m1", **fields}
        return self.add_record("message", parent, message=message)

    def save_to_home(self, home):
        directory = f"-{self.cwd.replace('/', '-')}--"
        return self.write_transcript(
            home / ".pi" / "agent" / "sessions" / directory / f"T_{self.id}.jsonl"
        )


def build_claude_sample(cwd, image_data):
    builder = ClaudeTranscriptBuilder(cwd)
    builder.add_user_message(
        [{"type": "text", "text": "Look"}, {"type": "image", "source": {"data": image_data}}]
    )
    builder.add_reply({"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}, "m1")
    first_id = builder.add_tool_call("toolu|1", "m1")
    builder.add_tool_call("toolu|2", "m1")
    builder.add_tool_result("toolu|2", [{"type": "image", "source": {"data": image_data}}])
    builder.add_tool_result("toolu|1", "ZEBRA", parent=first_id)
    builder.add_compaction("Looked.", first_id)
    builder.add_tool_call("toolu|1")  # has no result
    return builder


def build_codex_sample(cwd, image_data):
    builder = CodexTranscriptBuilder(cwd)
    builder.add_message("user", "Look", "user.text")
    builder.add_item("reasoning", summary=[{"text": "Hm."}], encrypted_content="SIGNED", id="rs_1")
    builder.add_item("function_call", call_id="c1", name="mcp.a/b", arguments="{oops", id="fc_1")
    builder.add_item("custom_tool_call", call_id="c2", name="apply_patch", input="*** Begin")
    builder.add_item("function_call_output", call_id="c1", output="ZEBRA")
    image_output = [{"type": "input_image", "image_url": f"data:image/png;base64,{image_data}"}]
    builder.add_item("custom_tool_call_output", call_id="c2", output=image_output)
    builder.add_item("function_call_output", call_id="orphan", output="")
    builder.add_record("token_usage_record", {"usage": {"input_tokens": 7}})
    return builder


def build_pi_sample(cwd, image_data):
    builder = PiTranscriptBuilder(cwd)
    first_id = builder.add_message(
        "user", [{"type": "text", "text": "Look"}, {"type": "image", "data": image_data}]
    )
    call = {"type": "toolCall", "id": "x" * 450, "name": "read", "arguments": {}}
    builder.add_message(
        "assistant", [{"type": "thinking", "thinking": "Hm.", "thinkingSignature": "SIGNED"}, call]
    )
    builder.add_message("toolResult", [{"type": "text", "text": "ZEBRA"}], toolCallId="x" * 450)
    builder.add_record("compaction", summary="Looked.", firstKeptEntryId=first_id)
    return builder


SAMPLE_BUILDERS = {
    "claude-code": build_claude_sample,
    "codex": build_codex_sample,
    "pi": build_pi_sample,
}


def import_entries(path):
    """Import the transcript at `path` into a temporary store, and return its entries."""
    with contextlib.closing(SessionStore(None)) as store:
        result = import_transcript(
            store, detect_transcript(str(path)), project="/p", directory="/p"
        )
        return list(store.read_entries(result.info))


def read_stored_entries(name):
    with contextlib.closing(SessionStore(get_segue_home())) as store:
        return list(store.read_entries(store.find_session_by_name(name.strip())))


def format_entries(entries):
    """Return one line for each of `entries` that was not rewound."""
    return [_format_entry(entry) for entry in apply_rewinds(entries)]


def _format_entry(entry):
    if isinstance(entry, MessageEntry):
        return f"{entry.role}: {' + '.join(map(_format_part, entry.parts))}"
    if isinstance(entry, ContextEntry):
        return f"{entry.topic}: {entry.text}"
    return "compaction" if isinstance(entry, CompactionEntry) else type(entry).__name__


def _format_part(part):
    match part:
        case ToolCall():
            return f"{part.name}({part.id})"
        case ToolResult():
            return f"{part.name}({part.call_id}) = {' + '.join(map(_format_part, part.content))}"
        case ImagePart():
            return part.media_type
    return f"({part.text})" if isinstance(part, ReasoningPart) else part.text
