import gc
import json
import tracemalloc

import pytest

from segue.core import events
from segue.core.entries import MessageEntry
from segue.core.errors import (
    CallDeniedError,
    format_user_denial,
)
from segue.core.messages import ReasoningPart, TextPart, ToolCall, ToolResult, Usage
from segue.ui.blocks import (
    NoticeBlock,
    ReasoningBlock,
    ShellOutputBlock,
    TodoListBlock,
    ToolCallBlock,
    UserMessageBlock,
)
from segue.ui.markdown import BlankLineBlock, TextLineBlock
from segue.ui.transcript import Transcript


def build_transcript(*input_events, should_show_reasoning=False):
    transcript = Transcript()
    transcript.should_show_reasoning = should_show_reasoning
    for event in input_events:
        transcript.show_event(event)
    return transcript


def get_finished_blocks(transcript):
    return [block for block in transcript.finished_blocks if block != BlankLineBlock()]


def test_line_stays_live_until_complete():
    transcript = build_transcript(events.TextDelta("one\ntw"))
    assert get_finished_blocks(transcript) == [TextLineBlock("one")]
    assert transcript.get_live_blocks() == [TextLineBlock("tw")]
    transcript.show_event(events.TextDelta("o"))
    transcript.show_event(events.ReplyEnded(kept=True))
    assert get_finished_blocks(transcript) == [TextLineBlock("one"), TextLineBlock("two")]
    assert transcript.get_live_blocks() == []


def test_discarded_reply_adds_notice_only_if_it_had_text():
    discarded_reply = events.ReplyEnded(kept=False)
    assert get_finished_blocks(
        build_transcript(discarded_reply, events.TextDelta("half"), discarded_reply)
    ) == [
        TextLineBlock("half"),
        NoticeBlock("The text above was discarded.", "quiet"),
    ]


def test_reasoning_is_collapsed_unless_show_reasoning_is_set():
    input_events = (events.ReasoningDelta("First.\nSecond."), events.TextDelta("So.\n"))
    assert get_finished_blocks(build_transcript(*input_events)) == [
        ReasoningBlock("First."),
        TextLineBlock("So."),
    ]
    assert get_finished_blocks(build_transcript(*input_events, should_show_reasoning=True)) == [
        ReasoningBlock("First.", is_collapsed=False),
        ReasoningBlock("Second.", is_collapsed=False),
        TextLineBlock("So."),
    ]


def test_command_shows_live_output_then_exit_status():
    transcript = build_transcript(
        events.ToolStarted("1", "bash", {}, "make"), events.ToolOutput("cc\n", id="1")
    )
    assert transcript.get_live_blocks()[-1] == ToolCallBlock("bash", "make", output="cc\n")
    text = "cc\nno rule\n[exit code 2]"
    transcript.show_event(events.ToolFinished("1", "bash", text, is_error=False, exit_code=2))
    assert get_finished_blocks(transcript) == [
        ToolCallBlock("bash", "make", "failed", "exit 2", "cc\nno rule")
    ]


def test_output_is_shown_under_the_call_that_it_names():
    transcript = build_transcript(
        events.ToolStarted("1", "task", {}, "first"),
        events.ToolStarted("2", "task", {}, "second"),
        events.ToolOutput("one\n", id="1"),
        events.ToolOutput("two\n", id="2"),
        events.ToolOutput("three\n", id="1"),
    )
    assert transcript.get_live_blocks()[-2:] == [
        ToolCallBlock("task", "first", output="one\nthree\n"),
        ToolCallBlock("task", "second", output="two\n"),
    ]


def test_output_of_finished_call_is_ignored():
    transcript = build_transcript(
        events.ToolStarted("1", "task", {}, "first"),
        events.ToolStarted("2", "task", {}, "second"),
        events.ToolFinished("1", "task", "", is_error=False),
        events.ToolOutput("late\n", id="1"),
    )
    assert transcript.get_live_blocks()[-1] == ToolCallBlock("task", "second")


def test_live_exit_status_comes_from_event_fields():
    text = json.dumps({"exit_code": 2})
    transcript = build_transcript(
        events.ToolFinished("1", "bash", text, is_error=False, exit_code=0)
    )
    assert get_finished_blocks(transcript) == [ToolCallBlock("bash", "", "done", "", text)]


@pytest.mark.parametrize(
    ("text", "expected_state", "expected_status_text"),
    [
        ("cc\nld", "done", ""),
        ("cc\nld\n[exit code 2]", "failed", "exit 2"),
        ("cc\nld\n[timed out after 0.5 s]", "failed", "timed out"),
        (json.dumps({"exit_code": 2, "stdout": "cc\n", "stderr": "ld\n"}), "failed", "exit 2"),
    ],
)
def test_replay_restores_command_exit_status(text, expected_state, expected_status_text):
    transcript = Transcript()
    transcript.replay_entries([MessageEntry("tool", (ToolResult("1", "bash", (TextPart(text),)),))])
    assert get_finished_blocks(transcript) == [
        ToolCallBlock("bash", "", expected_state, expected_status_text, "cc\nld")
    ]


def test_user_shell_output_is_not_added_to_finished_blocks():
    transcript = build_transcript(events.ToolOutput("one "), events.ToolOutput("two"))
    assert transcript.get_live_blocks()[-1] == ShellOutputBlock("one two")
    transcript.finish_live_blocks()
    assert get_finished_blocks(transcript) == []
    assert transcript.get_live_blocks() == []


def test_interrupt_marks_running_calls_as_stopped():
    transcript = build_transcript(
        events.ToolStarted("1", "bash", {}, "make"), events.Result("s", "", "cancelled", Usage(), 0)
    )
    assert get_finished_blocks(transcript) == [
        ToolCallBlock("bash", "make", "stopped"),
        NoticeBlock("Interrupted.", "quiet"),
    ]
    assert transcript.get_live_blocks() == []


def test_todo_call_becomes_todo_list_block():
    todo_arguments = {"tasks": [{"text": "Read", "status": "done"}]}
    input_events = (
        events.ToolStarted("1", "todo", todo_arguments, ""),
        events.ToolFinished("1", "todo", "", False),
    )
    assert get_finished_blocks(build_transcript(*input_events)) == [
        TodoListBlock((("done", "Read"),))
    ]


def test_replay_shows_latest_messages_without_attachments():
    turn_entries = [
        MessageEntry("user", (TextPart("Read @a"), TextPart("<file>...</file>"))),
        MessageEntry(
            "assistant", (ReasoningPart("Hm."), ToolCall("1", "read_file", {"path": "a"}))
        ),
        MessageEntry("tool", (ToolResult("1", "read_file", (TextPart("..."),)),)),
        MessageEntry("assistant", (TextPart("Done."),)),
    ]
    (transcript := Transcript()).replay_entries(turn_entries * 100)
    assert get_finished_blocks(transcript) == [
        NoticeBlock("… 270 earlier messages; see /history", "quiet"),
        *[
            UserMessageBlock("Read @a"),
            ReasoningBlock("Hm."),
            ToolCallBlock("read_file", "a", "done"),
            TextLineBlock("Done."),
        ]
        * 10,
    ]


@pytest.mark.slow
def test_memory_usage_is_independent_of_session_length():
    transcript = Transcript()
    tracemalloc.start()
    for index in range(1000):
        transcript.show_event(events.ReasoningDelta("thinking " * 100))
        transcript.show_event(events.TextDelta(f"line {index}\n" * 3))
        transcript.show_event(events.ToolStarted(str(index), "bash", {}, "make"))
        transcript.show_event(events.ToolOutput("x" * 10_000, id=str(index)))
        transcript.show_event(events.ToolFinished(str(index), "bash", "", False))
        transcript.finished_blocks.clear()
    gc.collect()
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes < 50_000


def test_denial_omits_instructions_for_model():
    denial = CallDeniedError(format_user_denial(""))
    transcript = Transcript()
    transcript.show_event(events.ToolFinished("1", "bash", str(denial), is_error=True))
    assert transcript.finished_blocks[-1].output == "Refused: you said no."


def test_informational_notice_is_not_styled_as_warning():
    transcript = Transcript()
    transcript.show_event(events.Notice("Compacted about 900 tokens to 90 tokens", warning=False))
    assert transcript.finished_blocks[-1].level == "quiet"
