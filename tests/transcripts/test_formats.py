import base64

import msgspec
import pytest

from segue.core.entries import CompactionEntry, MessageEntry, find_latest_entry, get_active_entries
from segue.core.errors import UsageError
from segue.core.messages import ModelOrigin, Usage
from support.cli import SHARED_DIRECTORY, create_image, needs_shared
from support.transcripts import (
    SAMPLE_BUILDERS,
    ClaudeTranscriptBuilder,
    CodexTranscriptBuilder,
    PiTranscriptBuilder,
    format_entries,
    import_entries,
)

IMAGE_DATA = base64.b64encode(create_image()).decode()


@needs_shared
@pytest.mark.parametrize(
    ("agent_name", "expected_calls", "expected_retained_lines"),
    [
        ("claude", ["Write", "Bash", "Read"], ["assistant: Done here."]),
        ("codex", ["exec_command"], []),
        ("pi", ["read"], ["user: Second question", "assistant: Done here."]),
    ],
)
def test_recorded_transcript_is_imported(agent_name, expected_calls, expected_retained_lines):
    entries = import_entries(
        SHARED_DIRECTORY / "installed-agents" / f"{agent_name}-transcript.jsonl"
    )
    messages = [entry for entry in entries if isinstance(entry, MessageEntry)]
    assert [call.name for message in messages for call in message.calls] == expected_calls
    assert [
        message.parts[0].name for message in messages if message.role == "tool"
    ] == expected_calls
    assert not any("[cut]" in m.text or "Summary" in m.text or "<" in m.text for m in messages)
    expected_final_lines = ["user: After compact", "assistant: Done here."]
    assert [line.partition(",")[0] for line in format_entries(get_active_entries(entries))] == [
        "compaction",
        *expected_retained_lines,
        *expected_final_lines,
    ]


@pytest.mark.parametrize("agent", SAMPLE_BUILDERS)
def test_imported_reply_has_origin_and_no_replayable_data(agent, home):
    entries = import_entries(SAMPLE_BUILDERS[agent]("/p", IMAGE_DATA).save_to_home(home))
    assert b"SIGNED" not in (encoded_entries := msgspec.json.encode(entries))
    assert b"VENDOR" not in encoded_entries
    assert b"opaque" not in encoded_entries
    reply = entries[1]
    expected_model = {"claude-code": "claude-opus-5-6", "codex": "gpt-5.5", "pi": "m1"}[agent]
    assert reply.origin == ModelOrigin(agent, agent, expected_model)
    assert reply.stop == "tool_calls"
    assert reply.cost_usd is None
    assert reply.prefix is None
    assert reply.parts[0].text == "Hm."


@pytest.mark.parametrize("order", ["1 2 r1 r2", "1 2 r2 r1", "1 r1 2 r2"])
def test_claude_parallel_calls_retain_all_results(order, home):
    builder, record_ids = ClaudeTranscriptBuilder("/p"), {}
    builder.add_user_message("Go")
    for step in order.split():
        if step.startswith("r"):
            builder.add_tool_result(step[1], f"out {step[1]}", parent=record_ids[step[1]])
        else:
            record_ids[step] = builder.add_tool_call(
                step, "m1", parent=record_ids.get("1", builder.last_id)
            )
    builder.add_reply("Done")
    entries = import_entries(builder.save_to_home(home))
    lines = format_entries(entries)
    assert lines[:2] + lines[4:] == ["user: Go", "assistant: Read(1) + Read(2)", "assistant: Done"]
    assert sorted(lines[2:4]) == ["tool: Read(1) = out 1", "tool: Read(2) = out 2"]
    assert entries[1].usage == Usage(105, 9, 100)


def test_claude_import_selects_latest_branch_without_meta_records(home):
    builder = ClaudeTranscriptBuilder("/p")
    builder.add_user_message([{"type": "text", "text": t} for t in ("<system-reminder>x", "One")])
    fork_id = builder.add_reply("First", "same id")
    builder.add_user_message("Abandoned")
    builder.add_reply("Never mind")
    builder.add_record("attachment", fork_id, attachment={"type": "prompt_snapshot"})
    builder.add_user_message("Caveat", isMeta=True)
    builder.add_user_message("<command-name>/model</command-name>")
    builder.add_user_message([{"type": "document"}, {"type": "image", "source": {"data": "AAAA"}}])
    builder.add_reply("Limit reached", model="<synthetic>")
    builder.add_record(
        "attachment",
        attachment={"type": "queued_command", "commandMode": "prompt", "prompt": "Also"},
    )
    builder.add_reply("Cut sho", "same id", isAbortedMidStream=True)
    builder.add_user_message("[Request interrupted by user]")
    builder.add_user_message("A subagent's task", isSidechain=True, parent=None)
    entries = import_entries(builder.save_to_home(home))
    placeholders = (
        f"[An attachment ({kind}) could not be imported.]" for kind in ("document", "image")
    )
    assert format_entries(entries) == [
        "user: One",
        "assistant: First",
        f"user: {' + '.join(placeholders)}",
        "user: Also",
        "assistant: Cut sho",
    ]
    assert entries[3].steering
    assert entries[4].stop == "cancelled"


def test_claude_compaction_boundary_precedes_preserved_reply(home):
    builder = ClaudeTranscriptBuilder("/p")
    builder.add_user_message("One")
    builder.add_compaction("First summary")
    builder.add_user_message("Two")
    builder.add_tool_call("1")
    builder.add_compaction("Second summary", builder.add_tool_result("1", "out"))
    builder.add_reply("Done")
    entries = import_entries(builder.save_to_home(home))
    assert format_entries(entries)[:3] == ["user: One", "compaction", "user: Two"]
    expected_lines = ["compaction", "assistant: Read(1)", "tool: Read(1) = out", "assistant: Done"]
    assert format_entries(get_active_entries(entries)) == expected_lines
    assert "Second summary" in (summary := find_latest_entry(entries, CompactionEntry).summary)
    assert "grants no permission" in summary


@pytest.mark.parametrize("link_kind", ["missing", "itself", "later"])
def test_missing_or_circular_parent_link_loses_no_history(link_kind, home):
    builder = ClaudeTranscriptBuilder("/p")
    record_ids = [
        builder.add_user_message("One"),
        builder.add_reply("Two"),
        builder.add_user_message("Three"),
        builder.add_reply("Four"),
    ]
    builder.records[2]["parentUuid"] = {
        "missing": "x",
        "itself": record_ids[2],
        "later": record_ids[3],
    }[link_kind]
    assert [entry.text for entry in import_entries(builder.save_to_home(home))] == [
        "One",
        "Two",
        "Three",
        "Four",
    ]


def test_secret_in_imported_reply_is_masked(home):
    builder = ClaudeTranscriptBuilder("/p")
    builder.add_reply("It is ghp_" + "a1" * 18)
    assert "a1a1" not in import_entries(builder.save_to_home(home))[0].text


def test_codex_import_follows_rewinds_and_forks_across_files(home):
    base_rollout = CodexTranscriptBuilder("/p")
    base_rollout.add_turn("One", "A1")
    rewound_rollout = CodexTranscriptBuilder(
        "/p", base_rollout, base_rollout.ordinal, is_rewind=True
    )
    base_rollout.add_turn("Taken back", "A2")
    rewound_rollout.add_turn("Three", "A3")
    fork_rollout = CodexTranscriptBuilder("/p", rewound_rollout, rewound_rollout.ordinal)
    rewound_rollout.add_turn("Only in the original", "A4")
    fork_rollout.add_turn("Five", "A5")
    base_rollout.save_to_home(home)
    rewound_rollout.save_to_home(home)
    texts = [entry.text for entry in import_entries(fork_rollout.save_to_home(home))]
    assert texts == ["One", "A1", "Three", "A3", "Five", "A5"]


@pytest.mark.parametrize("is_circular", [False, True])
def test_codex_import_rejects_missing_or_circular_base_rollout(is_circular, home):
    base_rollout = CodexTranscriptBuilder("/p")
    fork_rollout = CodexTranscriptBuilder("/p", base_rollout, 2)
    if is_circular:
        history_base = {"thread_id": fork_rollout.id, "end_ordinal_exclusive": 2}
        base_rollout.records[0]["payload"]["history_base"] = history_base
        base_rollout.save_to_home(home)
    with pytest.raises(
        UsageError,
        match=f"continues the rollout {(fork_rollout if is_circular else base_rollout).id}",
    ):
        import_entries(fork_rollout.save_to_home(home))


def test_codex_import_omits_injected_and_rolled_back_messages(home):
    builder = CodexTranscriptBuilder("/p")
    builder.add_message("developer", "Rules")
    builder.add_message("user", "Project rules", "agents_md.instructions")
    builder.add_message("user", "<environment_context>from an old version")
    builder.add_turn("<turn_aborted> is what I typed", "A1")
    builder.add_turn("Two", "A2")
    builder.add_turn("Three", "A3")
    builder.add_record("event_msg", {"type": "thread_rolled_back", "num_turns": 2})
    builder.add_message("user", "Unlabelled")
    texts = [
        line.partition(": ")[2]
        for line in format_entries(import_entries(builder.save_to_home(home)))
    ]
    assert texts == ["<turn_aborted> is what I typed", "A1", "Unlabelled"]


def test_codex_compaction_retains_user_messages(home):
    builder = CodexTranscriptBuilder("/p")
    builder.add_turn("Never push", "A1")
    builder.add_turn("Fix it", "A2")
    builder.add_record(
        "response_item",
        builder.create_message("assistant", "S"),
        metadata={"compaction_output": True},
    )
    retained_messages = [
        builder.create_message("user", text) for text in ("Never push", "Fix it", "Summary: S")
    ]
    builder.add_record(
        "compacted", {"message": "Summary: S", "replacement_history": retained_messages}
    )
    builder.add_turn("Three", "A3")
    builder.add_record(
        "compacted", {"message": "", "replacement_history": [{"type": "compaction"}]}
    )
    entries = import_entries(builder.save_to_home(home))
    assert format_entries(entries)[3:5] == ["assistant: A2", "compaction"]
    assert format_entries(get_active_entries(entries)) == [
        "compaction",
        "user: Three",
        "assistant: A3",
    ]
    assert "Never push" in entries[4].summary
    assert [part.text for part in entries[4].request] == ["Fix it"]


def test_codex_function_and_custom_tool_calls_are_imported(home):
    entries = import_entries(SAMPLE_BUILDERS["codex"]("/p", IMAGE_DATA).save_to_home(home))
    assert format_entries(entries)[1:4] == [
        "assistant: (Hm.) + mcp.a/b(c1) + apply_patch(c2)",
        "tool: mcp.a/b(c1) = ZEBRA",
        "tool: apply_patch(c2) = image/png",
    ]
    calls = [(call.arguments, call.malformed) for call in entries[1].calls]
    assert calls == [({}, "{oops"), ({"input": "*** Begin"}, None)]


def test_pi_import_selects_current_branch_and_applies_its_edits(home):
    builder = PiTranscriptBuilder("/p")
    builder.add_message("system", "VENDOR PROMPT")
    first_id, hidden_id = builder.add_message("user", "One"), builder.add_message("user", "Hidden")
    fork_id = builder.add_message("assistant", "Long")
    builder.add_record(
        "context_edit", targetId=first_id, replacement=None
    )  # on the abandoned branch
    builder.add_record("branch_summary", fork_id, summary="Tried A")
    builder.add_record("context_edit", targetId=hidden_id, replacement=None)
    builder.add_record("context_edit", targetId=fork_id, replacement={"content": "Short"})
    builder.add_message("assistant", "Failed", stopReason="error")
    builder.add_message("bashExecution", None, command="ls", output="a.txt")
    builder.add_message(
        "bashExecution", None, command="env", output="private", excludeFromContext=True
    )
    builder.add_record("custom_message", content="Note")
    assert format_entries(import_entries(builder.save_to_home(home))) == [
        "user: One",
        "assistant: Short",
        "abandoned branch: Tried A",
        "shell: The user ran: ls\na.txt",
        "pi extension: Note",
    ]
