"""The mapping between one ACP session and its `SessionController`."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import cast

from msgspec.structs import replace

from segue.acp.frontend import AcpFrontend
from segue.commands.base import SlashCommand
from segue.commands.formatting import MODE_DESCRIPTIONS, MODE_NAMES
from segue.commands.parsing import get_command_name
from segue.controller import (
    AgentOptions,
    SessionClient,
    SessionController,
    events,
    list_ready_targets,
)
from segue.controller.channel import prompt_user
from segue.core.actions import PermissionMode
from segue.core.errors import SegueError, UsageError
from segue.core.events import Result, TableOutput, TurnStop
from segue.core.messages import ImagePart, Json, TextPart
from segue.host.jsonrpc import INVALID_PARAMS, RpcError
from segue.host.paths import is_valid_path
from segue.providers.model_list import read_cached_models

# These commands require a terminal, or would replace the session of the client's thread.
_UNSUPPORTED_COMMANDS = (
    "new", "clear", "resume", "fork", "project", "quit", "copy", "native", "key",
)  # fmt: skip
_STOP_REASONS: dict[TurnStop, str] = {
    "length": "max_tokens",
    "refusal": "refusal",
    "max_tool_calls": "max_turn_requests",
    "loop": "max_turn_requests",
    "cancelled": "cancelled",
}


class AcpSession(SessionClient):
    """Translates the ACP requests of one session to operations, and its events to updates."""

    def __init__(self, options: AgentOptions, frontend: AcpFrontend) -> None:
        self.frontend = frontend
        self.controller = SessionController(replace(options, interactive=True), self)
        self._target_names: list[str] = []
        self._published_config: Json = {}
        self._discovery_task: asyncio.Task[None] | None = None

    async def open(self, session_id: str | None) -> None:
        await self.controller.open_session()
        # The key is used because, unlike the name, it survives /rename.
        self.frontend.session_id = session_id or self.controller.session_log.info.key
        self.frontend.directory = self.controller.workspace.directory
        self._published_config = self.get_config_state()

    def start_updates(self) -> None:
        """Start sending session updates. Call this after the client has received the session id."""
        self.frontend.flush_updates()
        commands = [
            {"name": c.name, "description": c.help, "input": {"hint": c.usage} if c.usage else None}
            for c in self._list_supported_commands()
        ]
        self.frontend.send_update("available_commands_update", availableCommands=commands)
        self._discovery_task = asyncio.create_task(self._discover_targets())

    async def close(self) -> None:
        self.controller.interrupt_job()
        if self._discovery_task:
            self._discovery_task.cancel()
            await asyncio.gather(self._discovery_task, return_exceptions=True)
        await self.controller.close()

    def handle_event(self, event: events.SessionEvent) -> None:
        match event:
            case Result():
                self._publish_usage()
            case events.OutputPrinted(output):
                self.frontend.print_output(output)
            case events.SessionChanged():
                self.frontend.print_output(
                    "The editor shows the old messages until you reopen this thread."
                )
            case events.ModeChanged():
                self._publish_config_changes()
            case events.JobEnded():
                self.frontend.fail_running_calls()
                self._publish_config_changes()
            case _ if not isinstance(event, events.ControllerEvent):
                self.frontend.show_event(event)

    async def get_reply(self, request: events.UserRequest) -> events.UserReply:
        return await prompt_user(self.frontend, request)

    async def run_prompt(self, text: str, attachments: Sequence[TextPart | ImagePart]) -> str:
        """Run `text`, a prompt or a slash command, and return the ACP stop reason."""
        if (name := get_command_name(text)) is not None and self._intercept_command(name or "help"):
            return "end_turn"
        stop_reason = await self.controller.execute_line(text, attachments)
        if stop_reason == "max_cost" and (result := self.controller.last_result):
            raise SegueError(result.error)
        return _STOP_REASONS.get(stop_reason, "end_turn")

    def authorize_attachment(self, path: str) -> bool:
        """Return whether the content of `path` may be sent, and record it as read if so."""
        try:
            if is_valid_path(path):
                self.controller.authorize_and_record_attachment(path)
        except UsageError:
            return False
        return True

    def get_config_state(self) -> Json:
        """Return the `modes` and `configOptions` fields. Clients read the mode from either."""
        target, current_mode = self.controller.target, self.controller.mode
        labels_by_mode = {
            mode: {"name": MODE_NAMES[mode].capitalize(), "description": MODE_DESCRIPTIONS[mode]}
            for mode in self.controller.available_modes
        }
        cached_names = (f"{target.origin.server}:{m.id}" for m in read_cached_models(target))
        target_names = dict.fromkeys([target.name, *self._target_names, *cached_names])
        modes = [{"id": mode, **labels} for mode, labels in labels_by_mode.items()]
        mode_options = [{"value": mode, **labels} for mode, labels in labels_by_mode.items()]
        model_options = [{"value": name, "name": name} for name in target_names]
        return {
            "modes": {"currentModeId": current_mode, "availableModes": modes},
            "configOptions": [
                _create_select_option("mode", current_mode, mode_options),
                _create_select_option("model", target.name, model_options),
            ],
        }

    def set_mode(self, mode_id: str) -> None:
        try:
            self.controller.set_mode(cast(PermissionMode, mode_id))
        except UsageError as error:
            raise RpcError(INVALID_PARAMS, str(error)) from None

    def _intercept_command(self, name: str) -> bool:
        """Handle /help and the unsupported commands. Return False for any other `name`."""
        if name == "help":
            rows = [(f"/{c.name} {c.usage}", c.help) for c in self._list_supported_commands()]
            self.frontend.print_output(TableOutput("", ("Command", "What it does"), rows))
            return True
        commands = self.controller.list_commands()
        if any(name in (c.name, c.alias) and c.name in _UNSUPPORTED_COMMANDS for c in commands):
            self.frontend.print_output(
                f"/{name} is unavailable over ACP. Use the editor's equivalent, or a terminal."
            )
            return True
        return False

    def _list_supported_commands(self) -> list[SlashCommand]:
        return [c for c in self.controller.list_commands() if c.name not in _UNSUPPORTED_COMMANDS]

    async def _discover_targets(self) -> None:
        """Publish the ready targets and the current server's models. No other host is queried."""
        with contextlib.suppress(SegueError):
            ready_targets = await list_ready_targets(self.controller.settings)
            self._target_names = [target.name for target in ready_targets]
            self._publish_config_changes()
            server = self.controller.target.origin.server
            model_ids = await self.controller.list_model_ids()
            self._target_names += (f"{server}:{model_id}" for model_id in model_ids)
            self._publish_config_changes()

    def _publish_usage(self) -> None:
        status, info = self.controller.get_status(), self.controller.session_log.info
        self.frontend.send_update(
            "usage_update",
            used=status.context_tokens,
            size=status.context_window,
            cost=None if info.unpriced else {"amount": info.cost_usd, "currency": "USD"},
        )

    def _publish_config_changes(self) -> None:
        previous_config, current_config = self._published_config, self.get_config_state()
        self._published_config = current_config
        if previous_config["modes"] != current_config["modes"]:
            self.frontend.send_update("current_mode_update", currentModeId=self.controller.mode)
        if previous_config != current_config:
            self.frontend.send_update(
                "config_option_update", configOptions=current_config["configOptions"]
            )


def _create_select_option(name: str, current_value: str, options: list[Json]) -> Json:
    return {
        "id": name,
        "name": name.title(),
        "category": name,
        "type": "select",
        "currentValue": current_value,
        "options": options,
    }
