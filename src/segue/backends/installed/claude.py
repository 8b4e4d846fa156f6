"""The driver for Claude Code, in print mode with JSON streams in both directions."""

import os
import re
import uuid
from collections.abc import Sequence

from segue.backends import history_formats
from segue.backends.installed import actions
from segue.backends.installed.actions import ExternalToolAction
from segue.backends.installed.driver import AgentDriver, LaunchConfig, parse_version
from segue.backends.installed.event_adapter import EventAdapter
from segue.backends.installed.verdicts import describe_rejection, verify_confinement
from segue.core.errors import FailureKind, ProviderError
from segue.core.messages import (
    ImagePart,
    Json,
    Part,
    StopReason,
    TextPart,
    Usage,
    clamp_token_count,
)
from segue.core.traces import RateLimitWindow
from segue.host.jsonrpc import DisconnectedError
from segue.providers.codecs.base import encode_json
from segue.providers.model_list import ListedModel
from segue.providers.model_profiles import ModelProfile
from segue.providers.request_view import ProjectedMessage
from segue.providers.targets import Target

# Only tools that the gate can check are enabled. Each maps to the equivalent segue tool.
_EQUIVALENT_TOOLS = {
    "Read": "read_file", "Glob": "find_files", "Grep": "search_files", "Write": "write_file",
    "Edit": "edit_file", "NotebookEdit": "edit_file", "Bash": "bash", "WebFetch": "fetch",
}  # fmt: skip
_FLAGS = (
    "-p", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose",
    "--include-partial-messages", "--permission-prompt-tool", "stdio",
    "--permission-mode", "default", "--setting-sources", "user", "--strict-mcp-config",
)  # fmt: skip
_ENVIRONMENT = {
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # a finished task would start an untracked turn
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",  # the gate resolves paths from that directory
}
_EFFORT_PROFILE = ModelProfile("effort", ("low", "medium", "high", "xhigh", "max"))
_USAGE_WINDOW_NAMES = {"five_hour": "5-hour", "seven_day": "7-day"}
_FAILURE_KINDS: dict[object, FailureKind] = {
    "usage_limit_reached": "quota", "billing_error": "quota", "rate_limit": "rate_limit",
    "authentication_failed": "auth", "model_not_found": "unknown_model",
    "prompt_too_long": "overflow", "invalid_request": "rejected",
}  # fmt: skip
_STOP_REASONS: dict[object, StopReason] = {"max_tokens": "length", "refusal": "refusal"}


class ClaudeDriver(AgentDriver):
    capabilities = ("history as tool calls", "approvals", "usage windows", "reads confined")
    ungated_actions = "Claude Code's own hooks, or which files a search opens"
    tested_versions = ("2.1.358", "2.1.361")

    _error_message: Json  # the synthetic message sent instead of a reply
    _rate_limit_info: Json

    async def is_signed_in(self) -> bool:
        account = (await self._start_process("--no-session-persistence"))["account"]
        sources = (account.get(key, "none") for key in ("tokenSource", "apiKeySource"))
        return (
            any(source != "none" for source in sources)
            or bool(account.get("subscriptionType") or account.get("email"))
            or account.get("apiProvider", "firstParty") != "firstParty"
        )

    async def list_models(self) -> list[ListedModel]:
        rows = (await self._start_process("--no-session-persistence"))["models"]
        names = (row.get(key) for key in ("value", "resolvedModel") for row in rows)
        return [ListedModel(str(name)) for name in dict.fromkeys(names) if name]

    async def open_conversation(self, native_id: str | None) -> None:
        self.native_id = native_id or str(uuid.uuid4())
        flags = [f"--{'resume' if native_id else 'session-id'}={self.native_id}"]
        prompt_option = (
            "--append-system-prompt" if self.launch_config.tool_names else "--system-prompt"
        )
        flags.append(f"{prompt_option}={self.launch_config.system_prompt}")
        flags += [] if self.is_resumable else ["--no-session-persistence"]
        flags += [f"--model={self.model}"] if self.model else []
        if self.target.reasoning:
            flags.append(f"--effort={_EFFORT_PROFILE.get_nearest_effort(self.target.reasoning)}")
        self.version = parse_version((await self._start_process(*flags)).get("claude_code_version"))
        if reason := await verify_confinement(self, self._probe_permission_rules):
            await self.close(is_graceful=False)
            raise ProviderError(
                "rejected", f"the prompt was not sent, because {reason}", is_retryable=False
            )

    async def inject_history(self, messages: Sequence[ProjectedMessage]) -> None:
        for message in history_formats.to_claude_messages(messages):
            if message["role"] == "assistant":
                self._stream.send_message({"type": "assistant", "message": message})
                continue
            self._send_user_message(message, shouldQuery=False)
            async with self.translate_errors():
                while (reply := await self._receive_message()).get("type") != "result":
                    if reply.get("type") in ("assistant", "control_request"):
                        raise self.create_error(
                            "rejected",
                            f"the agent treated the history as a prompt and sent {reply['type']!r}",
                        )
            if reply.get("is_error"):
                raise self.create_error("rejected", _get_error_text(reply))

    def send_prompt(self, parts: Sequence[Part]) -> None:
        self._error_message, self._rate_limit_info = {}, {}
        self._send_user_message(
            *history_formats.to_claude_messages([ProjectedMessage("user", tuple(parts))])
        )

    def interrupt_prompt(self) -> None:
        self._send_control_request("interrupt")

    async def handle_next_message(self, adapter: EventAdapter) -> StopReason | None:
        async with self.create_idle_timeout(adapter):
            message = await self._receive_message()
        match message:
            case {"type": "control_request"}:
                await self._handle_control_request(
                    message["request_id"], message["request"], adapter
                )
            case {"type": "stream_event", "event": {"delta": {"type": "text_delta"} as delta}}:
                adapter.add_text_delta(delta["text"])
            case {"type": "stream_event", "event": {"delta": {"type": "thinking_delta"} as delta}}:
                adapter.add_reasoning_delta(delta["thinking"])
            case {"type": "assistant", "message": {"model": "<synthetic>"}}:
                self._error_message = message
            case {"type": "assistant" | "user", "message": {"content": list(blocks)}}:
                for block in blocks:
                    await self._handle_content_block(message["type"], block, adapter)
            case {"type": "system", "subtype": "api_retry"}:
                adapter.discard_partial_reply()
                adapter.emit_notice(f"a request failed ({message.get('error_status')}); retrying.")
            case {"type": "rate_limit_event", "rate_limit_info": rate_limit_info}:
                self._rate_limit_info = rate_limit_info
                self.usage_windows = _parse_usage_windows(rate_limit_info) or self.usage_windows
            case {"type": "result"}:
                return self._handle_result(message, adapter)
        return None

    async def _start_process(self, *flags: str) -> Json:
        tool_names = [
            name
            for name, equivalent_tool in _EQUIVALENT_TOOLS.items()
            if equivalent_tool in self.launch_config.tool_names
        ]
        permission_rules = _build_permission_rules(self.launch_config)
        settings_flag = f"--settings={encode_json({'permissions': permission_rules})}"
        process = await self.spawn_process(
            *_FLAGS, f"--tools={','.join(tool_names)}", settings_flag, *flags, **_ENVIRONMENT
        )
        self._stream = process.stream
        return await self._request_control("initialize")

    async def _probe_permission_rules(self, target: Target, directory: str) -> list[str]:
        """Start `target` in `directory`, and return a description of each failed rule check.

        Only the reported permission rules are checked, because tools cannot run without a model.
        """
        hidden_paths = (os.path.join(directory, ".env"),)
        launch_config = LaunchConfig(
            directory=directory,
            tool_names=frozenset(_EQUIVALENT_TOOLS.values()),
            hidden_paths=hidden_paths,
        )
        driver = ClaudeDriver(target, self.settings, launch_config)
        try:
            async with driver.translate_errors():
                response = await driver._start_process("--no-session-persistence")
                try:
                    state = (await driver._request_control("list_permission_rules"))["state"]
                except ProviderError as error:
                    return [describe_rejection("list_permission_rules", error)]
                active_rules = {(rule["behavior"], rule["rule"]) for rule in state["rules"]}
        finally:
            await driver.close(is_graceful=False)
        failures = [
            f"the agent ignores segue's {behavior} rules"
            for behavior, expected_rules in _build_permission_rules(launch_config).items()
            if any((behavior, rule) not in active_rules for rule in expected_rules)
        ]
        if response.get("current_permission_mode", "default") not in ("default", "manual"):
            failures.append("the agent ignores --permission-mode")
        return failures

    async def _request_control(self, subtype: str) -> Json:
        self._send_control_request(subtype)
        while True:
            match await self._receive_message():
                case {"type": "control_response", "response": {"response": dict(response)}}:
                    return response
                case {"type": "control_response", "response": error_response}:
                    raise self.create_error("rejected", str(error_response.get("error")))
                case {"type": "result", "is_error": True} as result:
                    raise self.create_error("rejected", _get_error_text(result))

    async def _receive_message(self) -> Json:
        if (message := await self._stream.receive_message()) is None:
            raise DisconnectedError("the connection closed without an error message")
        return message

    def _send_control_request(self, subtype: str) -> None:
        request = {"request_id": subtype, "request": {"subtype": subtype}}
        self._stream.send_message({"type": "control_request", **request})

    def _send_user_message(self, message: Json, **fields: bool) -> None:
        # Without `client_composed`, "/x" runs a command and "@path" attaches a file unchecked.
        self._stream.send_message(
            {"type": "user", "client_composed": True, "message": message, **fields}
        )

    async def _handle_content_block(self, role: str, block: Json, adapter: EventAdapter) -> None:
        match block:
            case {"type": "text", "text": text} if role == "assistant":
                adapter.complete_text(text)
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                adapter.start_call(call_id, name, arguments, self._create_action(name, arguments))
            case {"type": "tool_result", "tool_use_id": call_id}:
                content = _parse_result_content(block.get("content") or [])
                await adapter.finish_call(call_id, content, is_error=bool(block.get("is_error")))

    async def _handle_control_request(
        self, request_id: str, request: Json, adapter: EventAdapter
    ) -> None:
        reply: Json = {"subtype": "error", "error": "segue does not support this request subtype"}
        try:
            if request["subtype"] == "can_use_tool":
                name, arguments = request["tool_name"], request["input"]
                call_id = request["tool_use_id"]
                external_action = self._create_action(name, arguments)
                adapter.start_call(call_id, name, arguments, external_action)
                decision = {"behavior": "allow", "updatedInput": arguments}
                if denial_reason := await adapter.authorize_call(call_id, external_action):
                    decision = {"behavior": "deny", "message": denial_reason}
                reply = {"subtype": "success", "response": decision}
        finally:
            reply["request_id"] = request_id
            self._stream.send_message({"type": "control_response", "response": reply})

    def _create_action(self, name: str, arguments: Json) -> ExternalToolAction:
        directory, equivalent_tool = self.launch_config.directory, _EQUIVALENT_TOOLS.get(name, "")
        match name, arguments:
            case "Bash", {"command": str(command)}:
                return actions.create_command_action(command)
            case "WebFetch", {"url": str(url)}:
                return actions.create_fetch_action(url)
            case "Read", {"file_path": str(path)}:
                return actions.create_read_action(equivalent_tool, directory, [path])
            case "Grep", {"pattern": str(pattern)}:
                return actions.create_search_action(
                    equivalent_tool, directory, str(arguments.get("path") or "."), pattern
                )
            case "Glob", {"pattern": str(pattern)}:
                literal_prefix = os.path.dirname(re.split(r"[*?[{]", pattern)[0])
                search_root = os.path.join(str(arguments.get("path") or "."), literal_prefix)
                return actions.create_search_action(
                    equivalent_tool, directory, search_root, pattern
                )
            case "Write", {"file_path": str(path), "content": str(new_text)}:
                diff = actions.create_diff(directory, path, None, new_text)
                return actions.create_write_action(equivalent_tool, directory, [path], diff)
            case "Edit", {
                "file_path": str(path),
                "old_string": str(old_text),
                "new_string": str(new_text),
            }:
                diff = actions.create_diff(directory, path, old_text, new_text)
                return actions.create_write_action(equivalent_tool, directory, [path], diff)
            case "NotebookEdit", {"notebook_path": str(path)}:
                return actions.create_write_action(equivalent_tool, directory, [path])
        return actions.create_undeclared_action()

    def _handle_result(self, result: Json, adapter: EventAdapter) -> StopReason:
        adapter.usage = _parse_usage(result.get("usage") or {})
        window_sizes = (
            row.get("contextWindow") or 0 for row in (result.get("modelUsage") or {}).values()
        )
        self.context_window = clamp_token_count(max(window_sizes, default=0)) or self.context_window
        if adapter.is_stopping:
            return "cancelled"
        if (stop_reason := _STOP_REASONS.get(result.get("stop_reason"))) or not result.get(
            "is_error"
        ):
            return stop_reason or "end"
        raise self._convert_error_result(result)

    def _convert_error_result(self, result: Json) -> ProviderError:
        if (
            self._rate_limit_info.get("status") == "rejected"
            and result.get("api_error_status") == 429
        ):
            return self.create_error(
                "quota", _get_error_text(result), self._rate_limit_info.get("resetsAt") or 0
            )
        error_codes = (
            result.get("terminal_reason"),
            *map(self._error_message.get, ("api_error", "error")),
        )
        kind = next((_FAILURE_KINDS[code] for code in error_codes if code in _FAILURE_KINDS), None)
        return self.create_error(kind or "transient", _get_error_text(result))


def _build_permission_rules(launch_config: LaunchConfig) -> dict[str, list[str]]:
    # An ask rule overrides the user's allow rules, so every call reaches the gate. A deny rule
    # also excludes a file from searches.
    hidden_paths = [re.sub(r"[][*?\\]", "?", path) for path in launch_config.hidden_paths]
    return {"ask": list(_EQUIVALENT_TOOLS), "deny": [f"Read(/{path})" for path in hidden_paths]}


def _get_error_text(result: Json) -> str:
    return str(result.get("result") or " ".join(result.get("errors") or ()) or "no error message")


def _parse_result_content(content: str | list[Json]) -> list[TextPart | ImagePart]:
    if isinstance(content, str):
        return [TextPart(content)]
    parts: list[TextPart | ImagePart] = []
    for block in content:
        match block:
            case {"type": "text", "text": text}:
                parts.append(TextPart(text))
            case {"type": "image", "source": {"media_type": str(media_type), "data": str(data)}}:
                parts.append(ImagePart(media_type, data))
    return parts


def _parse_usage(token_counts: Json) -> Usage:
    names = ("input", "output", "cache_read_input", "cache_creation_input")
    uncached_tokens, output_tokens, cache_read_tokens, cache_write_tokens = (
        clamp_token_count(token_counts.get(f"{n}_tokens")) for n in names
    )
    reasoning_tokens = (token_counts.get("output_tokens_details") or {}).get("thinking_tokens")
    return Usage(
        uncached_tokens + cache_read_tokens + cache_write_tokens,
        output_tokens,
        cache_read_tokens,
        cache_write_tokens,
        clamp_token_count(reasoning_tokens),
    )


def _parse_usage_windows(rate_limit_info: Json) -> list[RateLimitWindow]:
    return [
        RateLimitWindow(
            _USAGE_WINDOW_NAMES.get(name, name),
            round(100 * row["utilization"], 1),
            float(row["resetsAt"]),
        )
        for name, row in (rate_limit_info.get("unifiedWindows") or {}).items()
        if row and row.get("resetsAt")
    ]
