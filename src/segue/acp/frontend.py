"""The ACP frontend: maps events to session updates and questions to permission requests."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from segue.acp.content_blocks import (
    create_code_content,
    create_diff_content,
    create_text_block,
    format_markdown,
)
from segue.core import events
from segue.core.entries import CompactionEntry, Entry, MessageEntry, SwitchEntry
from segue.core.errors import UsageError
from segue.core.events import Answer, Choice, CommandOutput, Question, ToolFinished, ToolStarted
from segue.core.messages import ImagePart, Json, ReasoningPart, TextPart, ToolCall, ToolResult
from segue.core.text import escape_control_characters, replace_surrogates, truncate_to_line
from segue.formats.blocks import summarize_call
from segue.host.jsonrpc import DisconnectedError, JsonRpcConnection, RpcError

_MAX_SELECT_OPTIONS = 12
_OUTPUT_TAIL_LENGTH = 4000
_OUTPUT_INTERVAL_SECONDS = 0.2
_KIND_BY_TOOL_NAME = {
    "read_file": "read", "list_dir": "read", "file_info": "read",
    "find_files": "search", "search_files": "search", "search_history": "search",
    "write_file": "edit", "edit_file": "edit", "delete_file": "delete",
    "bash": "execute", "fetch": "fetch", "todo": "think", "task": "think",
    # Tools of installed agents. Calls of an ACP agent are named after their kind.
    "Read": "read", "Glob": "search", "Grep": "search", "Write": "edit", "Edit": "edit",
    "NotebookEdit": "edit", "Bash": "execute", "WebFetch": "fetch",
    "apply_patch": "edit", "exec_command": "execute",
    **{kind: kind for kind in ("read", "edit", "delete", "move", "search", "execute")},
}  # fmt: skip
_PATH_KEYS = ("path", "file_path", "filePath", "notebook_path")
_OPTION_KIND_BY_KEY = {
    "s": "allow_always",
    "a": "allow_always",
    "n": "reject_once",
    "o": "reject_once",
}


class _TodoItem(msgspec.Struct):
    text: str
    status: Literal["pending", "in_progress", "done"] = "pending"


class _RunningCall(msgspec.Struct):
    """A tool call that the client displays as in progress."""

    acp_id: str  # Generated, because some models reuse call ids.
    event: ToolStarted
    output_tail: str = ""


class AcpFrontend:
    """Sends the events and questions of one session to the ACP client."""

    can_ask = True

    def __init__(self, connection: JsonRpcConnection) -> None:
        self.session_id = self.directory = ""
        self._connection = connection
        self._buffered_updates: list[Json] | None = []
        self._running_calls: dict[str, _RunningCall] = {}  # By the model's call id.
        self._ids_with_new_output: set[str] = set()
        self._output_timer: asyncio.TimerHandle | None = None

    def flush_updates(self) -> None:
        """Send the updates that were buffered until the client received the session id."""
        buffered_updates, self._buffered_updates = self._buffered_updates, None
        for update in buffered_updates or ():
            self._send_notification(update)

    def send_update(self, kind: str, /, **fields: Any) -> None:
        self._send_notification({"sessionUpdate": kind, **fields})

    def show_event(self, event: events.Event) -> None:
        match event:
            case events.TextDelta(text):
                self.send_update("agent_message_chunk", content=create_text_block(text))
            case events.ReasoningDelta(text):
                self.send_update("agent_thought_chunk", content=create_text_block(text))
            case events.ReplyEnded(kept=False):
                self.print_output("(That reply was discarded.)")
            case events.Notice(text):
                self.print_output(text)
            case events.HandedOff(handoff):
                self.print_output(
                    f"Handoff to {handoff.target}: {handoff.grade}; {handoff.summary}."
                )
            case ToolStarted():
                self._start_call(event)
            case events.ToolOutput() if event.id in self._running_calls:
                self._append_output(event)
            case ToolFinished() if event.id in self._running_calls:
                self._finish_call(event)

    def replay_entry(self, entry: Entry) -> None:
        if isinstance(entry, SwitchEntry):
            self.show_event(events.HandedOff(entry.handoff))
        elif isinstance(entry, CompactionEntry):
            self.print_output("(For the model, earlier messages were replaced by a summary here.)")
        elif isinstance(entry, MessageEntry):
            kind = "user_message_chunk" if entry.role == "user" else "agent_message_chunk"
            for part in entry.parts:
                match part:
                    case TextPart():
                        self.send_update(kind, content=create_text_block(part.text))
                    case ImagePart(media_type, data):
                        self.send_update(
                            kind, content={"type": "image", "mimeType": media_type, "data": data}
                        )
                    case ReasoningPart() if part.text:
                        self.show_event(events.ReasoningDelta(part.text))
                    case ToolCall():
                        self.show_event(
                            ToolStarted(
                                part.id, part.name, part.arguments, self._summarize_call(part)
                            )
                        )
                    case ToolResult():
                        self.show_event(
                            ToolFinished(part.call_id, part.name, part.text, part.is_error)
                        )

    def fail_running_calls(self) -> None:
        """Mark every call that is still running as failed."""
        for call in [running_call.event for running_call in self._running_calls.values()]:
            self._finish_call(ToolFinished(call.id, call.name, "Interrupted.", is_error=True))

    async def ask_question(self, question: Question) -> Answer | None:
        if self._buffered_updates is not None:
            return None
        running_call = self._running_calls.get(question.call_id)
        if question.detail_kind == "diff":
            content = create_diff_content(question.detail, self.directory)
        else:
            content = create_code_content(
                question.detail, "sh" if question.detail_kind == "command" else ""
            )
        call_id = running_call.acp_id if running_call else _generate_id()
        call = {"toolCallId": call_id, "title": _sanitize_text(question.title), "content": content}
        if not running_call:
            self.send_update("tool_call", **call, status="pending")
        selected_key = None
        try:
            selected_key = await self._request_permission(
                call | {"status": "pending"}, question.choices
            )
        finally:
            status = "in_progress" if running_call else "completed" if selected_key else "failed"
            title = _format_title(running_call.event) if running_call else call["title"]
            self.send_update("tool_call_update", toolCallId=call_id, status=status, title=title)
        return Answer(selected_key) if selected_key else None

    def print_output(self, output: CommandOutput) -> None:
        self.send_update(
            "agent_message_chunk", content=create_text_block(f"\n\n{format_markdown(output)}\n\n")
        )

    async def select_option(self, title: str, options: Sequence[str]) -> int | None:
        if len(options) > _MAX_SELECT_OPTIONS:
            self.print_output(
                "\n".join(
                    [f"{title}: pass one of these options as the command's argument.", *options]
                )
            )
            return None
        choices = (*(Choice(str(n), text) for n, text in enumerate(options)), Choice("n", "Cancel"))
        answer = await self.ask_question(Question(title, choices))
        return int(answer.key) if answer and answer.key != "n" else None

    async def read_text(
        self, title: str, *, is_secret: bool = False, default: str = ""
    ) -> str | None:
        raise UsageError(
            f"Cannot prompt for {title!r}: ACP has no text input. Run segue in a terminal."
        )

    async def run_program(self, argv: Sequence[str]) -> int:
        raise UsageError(f"Cannot run {argv[0]} over ACP: it requires a terminal.")

    async def _request_permission(self, call: Json, choices: Sequence[Choice]) -> str | None:
        options = [
            {
                "optionId": choice.key,
                # The text after the comma asks for free text, which a button cannot accept.
                "name": _sanitize_text(
                    choice.label.partition(",")[0] if choice.takes_text else choice.label
                ),
                "kind": _OPTION_KIND_BY_KEY.get(choice.key, "allow_once"),
            }
            for choice in choices
        ]
        params = {"sessionId": self.session_id, "toolCall": call, "options": options}
        with contextlib.suppress(RpcError, DisconnectedError):
            match await self._connection.send_request("session/request_permission", params):
                case {"outcome": {"outcome": "selected", "optionId": key}}:
                    return next((choice.key for choice in choices if choice.key == key), None)
        return None

    def _summarize_call(self, call: ToolCall) -> str:
        """Return a summary of `call`, accepting the argument names of installed agents too."""
        paths = (path.removeprefix(f"{self.directory}/") for path in _extract_paths(call.arguments))
        arguments = call.arguments
        aliased_arguments = {"command": arguments.get("cmd"), "path": ", ".join(paths)}
        return summarize_call(
            replace(call, arguments=arguments | {k: v for k, v in aliased_arguments.items() if v})
        )

    def _start_call(self, call: ToolStarted) -> None:
        self._running_calls[call.id] = _RunningCall(call_id := _generate_id(), call)
        kind = _KIND_BY_TOOL_NAME.get(call.name, "other")
        paths = [os.path.join(self.directory, path) for path in _extract_paths(call.arguments)]
        self.send_update(
            "tool_call",
            toolCallId=call_id,
            title=_format_title(call),
            kind=kind,
            status="in_progress",
            locations=[
                {"path": replace_surrogates(path)} for path in paths if kind in ("read", "edit")
            ],
            rawInput=call.arguments,
        )

    def _finish_call(self, result: ToolFinished) -> None:
        running_call = self._running_calls.pop(result.id)
        self._ids_with_new_output.discard(result.id)
        self.send_update(
            "tool_call_update",
            toolCallId=running_call.acp_id,
            status="failed" if result.is_error else "completed",
            content=create_diff_content(result.diff, self.directory)
            if result.diff
            else create_code_content(result.text),
        )
        if running_call.event.name == "todo" and not result.is_error:
            self._send_plan(running_call.event.arguments)

    def _send_plan(self, arguments: Json) -> None:
        """Send the task list in the `arguments` of a `todo` call as the session's plan."""
        try:
            tasks = msgspec.convert(arguments.get("tasks"), list[_TodoItem])
        except msgspec.ValidationError:  # An installed agent's `todo` has another schema.
            return
        entries = [
            {
                "content": task.text,
                "status": "completed" if task.status == "done" else task.status,
                "priority": "medium",
            }
            for task in tasks
        ]
        self.send_update("plan", entries=entries)

    def _append_output(self, output: events.ToolOutput) -> None:
        """Buffer `output` under its call. Updates are batched, since each repeats the tail."""
        call = self._running_calls[output.id]
        call.output_tail = (call.output_tail + output.text)[-_OUTPUT_TAIL_LENGTH:]
        self._ids_with_new_output.add(output.id)
        if self._output_timer is None:
            loop = asyncio.get_running_loop()
            self._output_timer = loop.call_later(_OUTPUT_INTERVAL_SECONDS, self._flush_output)

    def _flush_output(self) -> None:
        self._output_timer = None
        while self._ids_with_new_output:
            call = self._running_calls[self._ids_with_new_output.pop()]
            content = create_code_content(call.output_tail)
            self.send_update("tool_call_update", toolCallId=call.acp_id, content=content)

    def _send_notification(self, update: Json) -> None:
        if self._buffered_updates is None:
            self._connection.send_notification(
                "session/update", {"sessionId": self.session_id, "update": update}
            )
        else:
            self._buffered_updates.append(update)


def _extract_paths(arguments: Json) -> list[str]:
    changes = arguments.get("changes")
    rows = [arguments, *(changes if isinstance(changes, list) else ())]
    values = (row.get(key) for row in rows if isinstance(row, dict) for key in _PATH_KEYS)
    return [path for path in values if isinstance(path, str)]


def _generate_id() -> str:
    return os.urandom(8).hex()


def _format_title(call: ToolStarted) -> str:
    return _sanitize_text(truncate_to_line(f"{call.name} {call.summary}", 160))


def _sanitize_text(text: str) -> str:
    return escape_control_characters(replace_surrogates(text))
