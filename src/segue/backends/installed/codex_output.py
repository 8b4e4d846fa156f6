"""Recovers the command output that Codex omits from its items.

When Codex attributes a failure to its sandbox, the item contains a placeholder. The real output is
only in the raw items that the model receives. A new thread sends those as notifications; a resumed
thread only appends them to its rollout file.
"""

import os
import re
from contextlib import suppress

import msgspec

from segue.backends.installed import actions
from segue.backends.installed.event_adapter import EventAdapter
from segue.core.messages import Json, TextPart
from segue.host.files import open_regular_file
from segue.providers.codecs.decoder import create_tool_call

PLACEHOLDER = "Command denied by sandbox"
_OUTPUT_HEADER_PATTERN = r"\A(.*\n){0,6}?Output:\n"
_STARTUP_ERROR_PATTERN = r"(bwrap: |error building bubblewrap command: ).*"
_SHARED_OUTPUT_LABEL = "Output of the script that ran this command among others:\n"
_NO_OUTPUT_MESSAGE = "Codex attributed this failure to its sandbox and did not report the output."


class CodexOutputMatcher:
    """Pairs commands with raw outputs. Both must be added in chronological order.

    Current models run commands from a script, whose call id is unrelated to the commands' ids.
    A command's output is then the output of the whole script.
    """

    def __init__(self) -> None:
        self.outputs: dict[str, str] = {}  # by item id, for the commands with a placeholder
        self._reported_outputs: dict[
            str, str
        ] = {}  # reported output by item id, until the script ends
        self._open_call_ids: set[str] = set()
        self._script_texts: list[str] = []

    def add_command(self, item_id: str, reported_output: str) -> None:
        self._reported_outputs[item_id] = reported_output

    def add_raw_item(self, item: Json) -> None:
        call_id = str(item.get("call_id"))
        if item.get("type") in ("function_call", "custom_tool_call"):
            self._open_call_ids.add(call_id)
        elif item.get("type") in ("function_call_output", "custom_tool_call_output"):
            self._open_call_ids.discard(call_id)
            header, texts = _split_output(item["output"])
            if call_id not in self._reported_outputs:
                self._script_texts += map(_unwrap_command_result, texts)
            elif self._reported_outputs.pop(call_id) == PLACEHOLDER:
                self.outputs[call_id] = "".join(texts)
            if not (self._open_call_ids or header.startswith("Script running")):
                self._assign_script_output()

    def _assign_script_output(self) -> None:
        reported_outputs = set(self._reported_outputs.values())
        text = "\n".join(
            text for text in self._script_texts if text and text not in reported_outputs
        )
        label = _SHARED_OUTPUT_LABEL if text and len(self._reported_outputs) > 1 else ""
        for item_id, output in self._reported_outputs.items():
            if output == PLACEHOLDER:
                self.outputs[item_id] = label + text
        self._reported_outputs, self._script_texts = {}, []


class CodexOutputRecovery:
    """Delays the result of a command with a placeholder until its output is known, for one turn."""

    def __init__(self, rollout_path: str | None) -> None:
        """`rollout_path` is None if raw items arrive as notifications."""
        self._matcher = CodexOutputMatcher()
        self._delayed_exit_codes: dict[str, object] = {}  # by item id
        self._direct_arguments: dict[str, str] = {}  # of `exec_command` calls, by call id
        self._rollout_path, self._rollout_offset = rollout_path, 0
        if rollout_path:
            with suppress(OSError):
                self._rollout_offset = os.path.getsize(rollout_path)

    def delay_result(self, item: Json) -> bool:
        """Record the completed `item`. Return whether `report_results` will report its result."""
        if item["type"] != "commandExecution":
            return False
        output = item.get("aggregatedOutput") or ""
        if not self._rollout_path:
            self._matcher.add_command(item["id"], output)
        if output == PLACEHOLDER:
            self._delayed_exit_codes[item["id"]] = item.get("exitCode")
        return output == PLACEHOLDER

    async def add_raw_item(self, item: Json, adapter: EventAdapter) -> None:
        """Record a raw `item`, and report a direct `exec_command` call that had no other item."""
        self._matcher.add_raw_item(item)
        call_id = str(item.get("call_id"))
        if item.get("type") == "function_call" and item.get("name") == "exec_command":
            self._direct_arguments[call_id] = item["arguments"]
        elif (arguments := self._direct_arguments.pop(call_id, None)) is not None:
            call = create_tool_call(call_id, "exec_command", arguments)
            if not adapter.has_call(call_id) and (command := str(call.arguments.get("cmd", ""))):
                adapter.start_call(
                    call_id, call.name, {"cmd": command}, actions.create_command_action(command)
                )
                await _report_failure(call_id, "".join(_split_output(item["output"])[1]), adapter)

    async def report_results(self, adapter: EventAdapter, *, has_turn_ended: bool = False) -> None:
        if self._delayed_exit_codes and self._rollout_path:
            self._read_rollout(self._rollout_path)
        for item_id in list(self._delayed_exit_codes):
            if has_turn_ended or item_id in self._matcher.outputs:
                output = self._matcher.outputs.pop(item_id, "") or _NO_OUTPUT_MESSAGE
                exit_code = self._delayed_exit_codes.pop(item_id)
                await _report_failure(item_id, append_exit_code(output, exit_code), adapter)

    def _read_rollout(self, path: str) -> None:
        with suppress(OSError), open_regular_file(path) as file:
            file.seek(self._rollout_offset)
            for line in file.readall().split(b"\n")[:-1]:  # the last may be incomplete
                self._rollout_offset += len(line) + 1
                match _decode_json(line):
                    case {"type": "response_item", "payload": dict(item)}:
                        self._matcher.add_raw_item(item)
                    case {"payload": {"type": "item_completed", "item": dict(item)}}:
                        if item.get("type") == "CommandExecution":
                            output = item.get("aggregated_output") or ""
                            self._matcher.add_command(item["id"], output)


def append_exit_code(output: str, exit_code: object) -> str:
    return f"{output}\nExit code {exit_code}." if exit_code else output


def report_startup_error(output: str, adapter: EventAdapter) -> None:
    """Emit a notice if `output`, from a failed command, is a sandbox startup error."""
    if error_match := re.match(_STARTUP_ERROR_PATTERN, output.removeprefix(_SHARED_OUTPUT_LABEL)):
        adapter.emit_notice(f"the Codex sandbox could not start a command: {error_match[0]}")


async def _report_failure(call_id: str, output: str, adapter: EventAdapter) -> None:
    report_startup_error(output, adapter)
    await adapter.finish_call(call_id, [TextPart(output)], is_error=True)


def _split_output(output: str | list[Json]) -> tuple[str, list[str]]:
    """Return the status header of the raw `output`, and the texts that follow the header."""
    texts = [output] if isinstance(output, str) else [part.get("text", "") for part in output]
    if texts and (header_match := re.match(_OUTPUT_HEADER_PATTERN, texts[0])):
        return header_match[0], [texts[0][header_match.end() :], *texts[1:]]
    return "", texts


def _unwrap_command_result(text: str) -> str:
    """Return the `output` field if `text` is an `exec_command` result object, else `text`."""
    match _decode_json(text):
        case {"output": str(output), "wall_time_seconds": _}:
            return output
    return text


def _decode_json(text: str | bytes) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
