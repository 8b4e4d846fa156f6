"""Converts session events into finished blocks and a small tail of live blocks."""

import math
import time
from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from segue.core import events
from segue.core.command_result import (
    CommandResult,
    describe_failure,
    parse_stored_result,
    strip_status_line,
)
from segue.core.entries import CompactionEntry, Entry, MessageEntry, SwitchEntry
from segue.core.messages import Json, Part, ReasoningPart, TextPart, ToolCall, ToolResult
from segue.core.text import format_count, truncate_to_line
from segue.ui import labels
from segue.ui.blocks import (
    Block,
    NoticeBlock,
    ReasoningBlock,
    ShellOutputBlock,
    TodoListBlock,
    ToolCallBlock,
    UserMessageBlock,
)
from segue.ui.markdown import (
    BlankLineBlock,
    MarkdownBlock,
    MarkdownStreamParser,
    TableBlock,
    TextLineBlock,
)

_MAX_OUTPUT_CHARS = 4000
_MAX_REASONING_CHARS = 400
_MAX_LIVE_TABLE_ROWS = 10
_MAX_REPLAYED_MESSAGES = 30
_STORED_REPLY_EVENT = events.ReplyEnded(kept=True)
_SUMMARY_ARGUMENTS = ("command", "pattern", "path", "url", "question")


class Transcript:
    """Display state of a conversation. The frontend drains `finished_blocks`."""

    def __init__(self) -> None:
        self.finished_blocks: deque[Block] = deque()
        self.should_show_reasoning = False
        self.running_calls: dict[str, ToolCallBlock] = {}
        self._todo_arguments: dict[str, Json] = {}  # keyed by call id
        self._shell_output = ""  # tail of the output of a running `!command`
        self._parser: MarkdownStreamParser | None = None
        self._is_reasoning = False  # whether the current stream is reasoning
        self._reasoning_head = ""  # first characters of collapsed reasoning
        self._reasoning_tail = ""
        self._has_text = False  # whether the current reply has any text
        self._question_diff: str | None = None  # the last diff displayed in a question
        self._group: object = None  # no blank line separates blocks of the same group
        self._retry_at: float | None = None  # monotonic; set until a request succeeds

    def show_event(self, event: events.Event) -> None:
        if (
            isinstance(event, events.ToolFinished | events.HandedOff)
            or event == _STORED_REPLY_EVENT
        ):
            self._retry_at = None
        match event:
            case events.TextDelta(text):
                self._has_text = True
                self._append_delta(text, is_reasoning=False)
            case events.ReasoningDelta(text):
                self._append_delta(text, is_reasoning=True)
            case events.ReplyEnded(is_stored):
                self._end_stream()
                if self._has_text and not is_stored:
                    self.add_blocks(NoticeBlock("The text above was discarded.", "quiet"))
                self._has_text = False
            case events.ToolStarted():
                self._end_stream()
                self.running_calls[event.id] = ToolCallBlock(event.name, event.summary)
                if event.name == "todo":
                    self._todo_arguments[event.id] = event.arguments
            case events.ToolOutput(text, call_id) if call_id:
                if call := self.running_calls.get(call_id):
                    output = (call.output + text)[-_MAX_OUTPUT_CHARS:]
                    self.running_calls[call_id] = replace(call, output=output)
            case events.ToolOutput(text):
                self._shell_output = (self._shell_output + text)[-_MAX_OUTPUT_CHARS:]
            case events.ToolFinished():
                self._finish_call(event, _get_command_result(event))
            case events.HandedOff(handoff):
                self.add_blocks(handoff)
            case events.Notice(text, retry_seconds=float() | int() as delay):
                if self._retry_at is None:  # later retries only restart the countdown
                    self.add_blocks(NoticeBlock(text, "warning"))
                self._retry_at = time.monotonic() + delay
            case events.Notice(text, is_warning):
                self.add_blocks(NoticeBlock(text, "warning" if is_warning else "quiet"))
            case events.Result():
                self.finish_live_blocks()
                if stop_message := labels.describe_stop(event):
                    is_cancelled = event.stop == "cancelled"
                    self.add_blocks(
                        NoticeBlock(stop_message, "quiet" if is_cancelled else "warning")
                    )

    def add_blocks(self, *blocks: Block, group: object = None) -> None:
        """Append `blocks` to `finished_blocks`, after a blank line unless `group` is unchanged."""
        if blocks:
            self.finished_blocks.extend((*self._get_separator(group), *blocks))
            self._group = group
            if isinstance(blocks[0], events.Question) and blocks[0].detail_kind == "diff":
                self._question_diff = blocks[0].detail

    def get_live_blocks(self) -> list[Block]:
        """Return the blocks that may still change, which are drawn below the finished blocks."""
        remaining_seconds = math.ceil(self._retry_at - time.monotonic()) if self._retry_at else 0
        if remaining_seconds <= 0:
            return self._get_live_tail()
        return [
            *self._get_live_tail(),
            BlankLineBlock(),
            NoticeBlock(f"Retrying in {remaining_seconds} s", "warning"),
        ]

    def _get_live_tail(self) -> list[Block]:
        if self.running_calls:
            return [*self._get_separator(ToolCallBlock), *self.running_calls.values()]
        if self._shell_output.strip():
            return [BlankLineBlock(), ShellOutputBlock(self._shell_output)]
        if self._reasoning_tail.strip():
            last_line = self._reasoning_tail.strip().rpartition("\n")[2]
            return [BlankLineBlock(), ReasoningBlock(truncate_to_line(last_line, 400))]
        tail = [
            replace(block, rows=block.rows[-_MAX_LIVE_TABLE_ROWS:])
            if isinstance(block, TableBlock)
            else block
            for block in (self._parser.peek_tail() if self._parser else ())
        ]
        return (
            [*self._get_separator(self._parser), *map(self._convert_if_reasoning, tail)]
            if tail
            else []
        )

    def finish_live_blocks(self) -> None:
        """Flush the current stream, mark running calls as stopped and clear the live state."""
        self._end_stream()
        for call in self.running_calls.values():
            self._add_call(replace(call, state="stopped"))
        self.running_calls, self._todo_arguments, self._shell_output = {}, {}, ""
        self._retry_at = None

    def replay_entries(self, entries: Sequence[Entry]) -> None:
        """Add blocks for the last `_MAX_REPLAYED_MESSAGES` messages in the stored `entries`."""
        message_indexes = [
            index
            for index, entry in enumerate(entries)
            if isinstance(entry, MessageEntry) and entry.role != "tool"
        ]
        if (omitted_count := len(message_indexes) - _MAX_REPLAYED_MESSAGES) > 0:
            self.add_blocks(
                NoticeBlock(
                    f"… {format_count(omitted_count, 'earlier message')}; see /history", "quiet"
                )
            )
        for entry in entries[message_indexes[omitted_count] if omitted_count > 0 else 0 :]:
            match entry:
                case MessageEntry("user", parts):
                    self.finish_live_blocks()
                    prompt = next((part.text for part in parts if isinstance(part, TextPart)), "")
                    self.add_blocks(UserMessageBlock(prompt or "(an image)"))
                case MessageEntry(parts=parts):
                    for part in parts:
                        self._replay_part(part)
                    self.show_event(events.ReplyEnded(kept=True))
                case SwitchEntry(handoff):
                    self.add_blocks(handoff)
                case CompactionEntry():
                    self.add_blocks(
                        NoticeBlock("… earlier messages were compacted; see /history", "quiet")
                    )
        self.finish_live_blocks()

    def _replay_part(self, part: Part) -> None:
        match part:
            case TextPart(text):
                self.show_event(events.TextDelta(text))
            case ReasoningPart(text):
                self.show_event(events.ReasoningDelta(text))
            case ToolCall(call_id, name, arguments):
                summary = next((arguments[a] for a in _SUMMARY_ARGUMENTS if a in arguments), "")
                self.show_event(
                    events.ToolStarted(call_id, name, arguments, truncate_to_line(str(summary)))
                )
            case ToolResult(call_id, name):
                event = events.ToolFinished(call_id, name, part.text, part.is_error)
                self._finish_call(event, parse_stored_result(name, part.text))

    def _get_separator(self, group: object) -> list[Block]:
        return [] if group is not None and group is self._group else [BlankLineBlock()]

    def _append_delta(self, text: str, *, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            self._end_stream()
            self._is_reasoning = is_reasoning
        if is_reasoning and not self.should_show_reasoning:
            self._reasoning_head = (self._reasoning_head + text)[:_MAX_REASONING_CHARS]
            self._reasoning_tail = (self._reasoning_tail + text)[-_MAX_REASONING_CHARS:]
            return
        self._parser = self._parser or MarkdownStreamParser()
        self.add_blocks(
            *map(self._convert_if_reasoning, self._parser.feed(text)), group=self._parser
        )

    def _end_stream(self) -> None:
        if self._reasoning_head.strip():
            first_line = self._reasoning_head.strip().partition("\n")[0]
            self.add_blocks(ReasoningBlock(truncate_to_line(first_line, 400)))
        if self._parser:
            self.add_blocks(
                *map(self._convert_if_reasoning, self._parser.finish_parsing()), group=self._parser
            )
        self._parser, self._reasoning_head, self._reasoning_tail = None, "", ""

    def _convert_if_reasoning(self, block: MarkdownBlock) -> Block:
        if self._is_reasoning and isinstance(block, TextLineBlock):
            return ReasoningBlock(block.marker + block.text, is_collapsed=False)
        return block

    def _finish_call(self, event: events.ToolFinished, result: CommandResult | None) -> None:
        call = self.running_calls.pop(event.id, None) or ToolCallBlock(event.name, "")
        arguments = self._todo_arguments.pop(event.id, None)
        if event.is_error:
            self._add_call(
                replace(call, state="failed", output=labels.format_tool_error(event.text, 400))
            )
        elif arguments and (tasks := _parse_tasks(arguments)):
            self.add_blocks(TodoListBlock(tasks))
        elif event.name == "ask_user":
            self._add_call(replace(call, state="done", output=event.text[:_MAX_OUTPUT_CHARS]))
        else:
            is_diff_displayed = event.diff == self._question_diff
            call = replace(call, state="done", diff=event.diff, is_diff_displayed=is_diff_displayed)
            self._add_call(_apply_command_result(call, result) if result else call)

    def _add_call(self, call: ToolCallBlock) -> None:
        self.add_blocks(call, group=ToolCallBlock)
        if call.diff or call.output.strip():
            self._group = None


def _parse_tasks(arguments: Json) -> tuple[tuple[str, str], ...]:
    tasks = arguments.get("tasks")
    valid_tasks = (
        [task for task in tasks if isinstance(task, dict)] if isinstance(tasks, list) else []
    )
    return tuple((str(task.get("status")), str(task.get("text", ""))) for task in valid_tasks)


def _get_command_result(event: events.ToolFinished) -> CommandResult | None:
    """Return the command result in `event`, or None for git tools and tools with no exit code."""
    if event.exit_code is None or event.name.startswith("git_"):
        return None
    return CommandResult(
        output=strip_status_line(event.text),
        exit_code=event.exit_code,
        has_timed_out=event.timed_out,
    )


def _apply_command_result(call: ToolCallBlock, result: CommandResult) -> ToolCallBlock:
    status_text = describe_failure(result)
    state = "failed" if status_text else "done"
    return replace(
        call, state=state, status_text=status_text, output=result.output[-_MAX_OUTPUT_CHARS:]
    )
