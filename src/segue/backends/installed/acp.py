"""The driver for agents that implement the Agent Client Protocol."""

import re
from collections.abc import Sequence

from segue.backends.installed import actions
from segue.backends.installed.actions import ExternalToolAction
from segue.backends.installed.driver import RpcAgentDriver, RpcMessage
from segue.backends.installed.event_adapter import EventAdapter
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
from segue.host.jsonrpc import RpcError
from segue.providers.codecs.base import encode_json
from segue.providers.model_list import ListedModel
from segue.version import __version__

_AUTH_REQUIRED_CODE = -32000
_FAILURE_KINDS: dict[object, FailureKind] = {
    _AUTH_REQUIRED_CODE: "auth",
    429: "quota",
    -32003: "quota",
}
_QUOTA_ERROR_PATTERN = (
    r"RESOURCE_EXHAUSTED|\b(402|429)\b|(?i:quota|usage limit)"  # for unknown error codes
)
_STOP_REASONS: dict[object, StopReason] = {
    "max_tokens": "length", "max_turn_requests": "length", "refusal": "refusal",
    "cancelled": "cancelled",
}  # fmt: skip
_USAGE_FIELDS = ("input", "output", "cachedRead", "cachedWrite", "thought")
_FINAL_STATUSES = ("completed", "failed")
_READ_TOOLS = {"read": "read_file", "search": "search_files"}
_WRITE_TOOLS = {"edit": "edit_file", "move": "edit_file", "delete": "delete_file"}


class AcpDriver(RpcAgentDriver):
    supports_history_injection = supports_ephemeral_sessions = False
    capabilities = ("history as text", "approvals")
    ungated_actions = "what it does without asking, which its own settings decide"

    _agent_capabilities: Json
    _session_info: Json
    _calls: dict[str, Json]  # the merged updates of each call, by call id
    _preface = ""

    async def is_signed_in(self) -> bool:
        try:
            await self._start_session(None)
        except RpcError as error:
            if error.code != _AUTH_REQUIRED_CODE:
                raise
            return False
        return True

    async def list_models(self) -> list[ListedModel]:
        await self._start_session(None)
        return [ListedModel(str(name)) for name in self._list_option_values("model")]

    async def open_conversation(self, native_id: str | None) -> None:
        await self._start_session(native_id)
        if self.model:
            await self._set_option("model", self.model)
        server, launch_config = self.target.server, self.launch_config
        mode = (
            server.read_only_mode
            if launch_config.tool_names and launch_config.is_read_only
            else server.asking_mode
        )
        if mode in self._list_option_values("mode"):
            await self._set_option("mode", mode)
        elif launch_config.tool_names and launch_config.is_read_only:
            raise self.create_error("rejected", f"the agent has no mode '{mode}' to prevent edits")
        if not native_id:
            tool_instruction = "" if launch_config.tool_names else "\nUse no tools."
            instructions = launch_config.system_prompt + tool_instruction
            self._preface = f'<segue topic="instructions">\n{instructions}\n</segue>'

    def send_prompt(self, parts: Sequence[Part]) -> None:
        blocks = [
            self._to_content_block(part) for part in parts if isinstance(part, TextPart | ImagePart)
        ]
        # An agent interprets a prompt with one of these prefixes as a command.
        is_command = "".join(b.get("text", "") for b in blocks).lstrip().startswith(("/", "$"))
        if preface := self._preface or ("The user writes:" if is_command else ""):
            blocks.insert(0, self._to_content_block(TextPart(preface)))
        self._preface, self._calls = "", {}
        self.start_prompt("session/prompt", {"sessionId": self.native_id, "prompt": blocks})

    def interrupt_prompt(self) -> None:
        self.connection.send_notification("session/cancel", {"sessionId": self.native_id})

    @property
    def can_edit_without_approval(self) -> bool:
        return bool(self.launch_config.tool_names)

    def convert_rpc_error(self, error: RpcError) -> ProviderError:
        text = f"{error} {encode_json(error.data) if error.data else ''}"
        default_kind: FailureKind = (
            "quota" if re.search(_QUOTA_ERROR_PATTERN, text) else "transient"
        )
        return self.create_error(_FAILURE_KINDS.get(error.code, default_kind), text)

    async def handle_notification(
        self, message: RpcMessage, adapter: EventAdapter
    ) -> StopReason | None:
        if message.method == "session/prompt":
            if token_counts := message.params.get("usage"):
                adapter.usage = Usage(
                    *(clamp_token_count(token_counts.get(f"{n}Tokens")) for n in _USAGE_FIELDS)
                )
            return _STOP_REASONS.get(message.params["stopReason"], "end")
        if message.method != "session/update" or message.params["sessionId"] != self.native_id:
            return None
        match update := message.params["update"]:
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": text}}:
                adapter.add_text_delta(text)
            case {"sessionUpdate": "agent_thought_chunk", "content": {"text": text}}:
                adapter.add_reasoning_delta(text)
            case {"sessionUpdate": "usage_update", "size": int(size)}:
                self.context_window = clamp_token_count(size) or self.context_window
            case {"sessionUpdate": "tool_call" | "tool_call_update"}:
                await self._handle_call_update(update, adapter)
        return None

    async def handle_request(self, message: RpcMessage, adapter: EventAdapter) -> Json | None:
        if message.method != "session/request_permission":
            return None
        call = self._merge_call_update(message.params["toolCall"])
        self._announce_call(call, adapter)
        denial_reason = await adapter.authorize_call(call["toolCallId"], self._create_action(call))
        # Never select "always": the next call must also reach the gate.
        option_kind = "reject_once" if denial_reason else "allow_once"
        for option in message.params["options"]:
            if option["kind"] == option_kind:
                return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
        return {"outcome": {"outcome": "cancelled"}}

    async def _start_session(self, native_id: str | None) -> None:
        await self.open_connection()
        initialize_params = {
            "protocolVersion": 1,
            "clientCapabilities": {},
            "clientInfo": {"name": "segue", "version": __version__},
        }
        self._agent_capabilities = (
            await self.connection.send_request("initialize", initialize_params)
        ).get("agentCapabilities") or {}
        params: Json = {"cwd": self.launch_config.directory, "mcpServers": []}
        if native_id and not self._agent_capabilities.get("loadSession"):
            raise self.create_error(
                "rejected", f"the agent lacks the loadSession capability to resume {native_id}"
            )
        if native_id:
            params["sessionId"] = native_id
        method = "session/load" if native_id else "session/new"
        self._session_info = await self.connection.send_request(method, params) or {}
        self.native_id = native_id or str(self._session_info["sessionId"])

    def _find_config_option(self, category: str) -> Json | None:
        options = self._session_info.get("configOptions") or ()
        return next((option for option in options if option.get("category") == category), None)

    def _list_option_values(self, category: str) -> list[str]:
        """Return the values that the agent accepts for `category`, "model" or "mode".

        The values are read from `configOptions`, or else from the legacy session fields.
        """
        if option := self._find_config_option(category):
            groups = (row.get("options", [row]) for row in option["options"])
            return [row["value"] for group in groups for row in group]
        rows = (self._session_info.get(f"{category}s") or {}).get(
            f"available{category.title()}s", ()
        )
        return [row.get("id") or row["modelId"] for row in rows]

    async def _set_option(self, category: str, value: str) -> None:
        method, params = f"session/set_{category}", {f"{category}Id": value}
        if option := self._find_config_option(category):
            method, params = "session/set_config_option", {"configId": option["id"], "value": value}
        try:
            await self.connection.send_request(method, {"sessionId": self.native_id, **params})
        except RpcError as error:
            kind: FailureKind = "unknown_model" if category == "model" else "rejected"
            raise self.create_error(
                kind, f"the agent rejected {category} '{value}': {error}"
            ) from None

    def _to_content_block(self, part: TextPart | ImagePart) -> Json:
        if isinstance(part, TextPart):
            return {"type": "text", "text": part.text}
        if (self._agent_capabilities.get("promptCapabilities") or {}).get("image"):
            return {"type": "image", "mimeType": part.media_type, "data": part.data}
        return {"type": "text", "text": "[An image is left out: this agent takes none.]"}

    def _merge_call_update(self, update: Json) -> Json:
        call = self._calls.setdefault(update["toolCallId"], {})
        call |= {key: value for key, value in update.items() if value}
        return call

    async def _handle_call_update(self, update: Json, adapter: EventAdapter) -> None:
        previous_call = self._calls.get(update["toolCallId"], {})
        if (
            update["sessionUpdate"] == "tool_call"
            and previous_call.get("status") in _FINAL_STATUSES
        ):
            previous_call.clear()  # some models reuse call ids
        call = self._merge_call_update(update)
        status = call.get("status", "pending")
        if status != "pending":  # the input of a pending call may be incomplete
            self._announce_call(call, adapter)
        if status in _FINAL_STATUSES:
            await adapter.finish_call(
                call["toolCallId"], _parse_call_output(call), is_error=status == "failed"
            )

    def _announce_call(self, call: Json, adapter: EventAdapter) -> None:
        if not call.get("announced"):
            call["announced"] = True
            arguments = call.get("rawInput")
            if not isinstance(arguments, dict):
                arguments = {key: call[key] for key in ("title", "content") if key in call}
                if locations := call.get("locations"):
                    arguments["path"] = locations[0]["path"]
            adapter.start_call(
                call["toolCallId"], call.get("kind", "other"), arguments, self._create_action(call)
            )

    def _create_action(self, call: Json) -> ExternalToolAction:
        directory = self.launch_config.directory
        kind, title = call.get("kind"), str(call.get("title", ""))
        edits = [row for row in call.get("content", ()) if row["type"] == "diff"]
        paths = [row["path"] for row in (*call.get("locations", ()), *edits)]
        match kind, call.get("rawInput"):
            case "execute", {"command": str(command)}:
                return actions.create_command_action(command)
            case "execute", _:
                return actions.create_command_action(title)
            case "fetch", {"url": str(url)}:
                return actions.create_fetch_action(url)
            case "fetch", _:  # the gate denies a fetch that has no host
                return actions.create_fetch_action(
                    next(iter(re.findall(r"https?://\S+", title)), title)
                )
        if kind in _READ_TOOLS:
            return actions.create_read_action(_READ_TOOLS[kind], directory, paths or ["."])
        if not paths:
            return actions.create_undeclared_action(title)
        diffs = (
            actions.create_diff(directory, row["path"], row.get("oldText") or "", row["newText"])
            for row in edits
        )
        return actions.create_write_action(
            _WRITE_TOOLS.get(str(kind), "edit_file"), directory, paths, "".join(diffs)
        )


def _parse_call_output(call: Json) -> list[TextPart | ImagePart]:
    parts: list[TextPart | ImagePart] = []
    for row in call.get("content", ()):
        match row.get("content"):
            case {"type": "text", "text": text}:
                parts.append(TextPart(text))
            case {"type": "image", "mimeType": str(media_type), "data": str(data)}:
                parts.append(ImagePart(media_type, data))
    return parts or [
        TextPart(encode_json(call["rawOutput"]) if "rawOutput" in call else call["status"])
    ]
