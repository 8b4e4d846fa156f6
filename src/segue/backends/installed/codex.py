"""The driver for Codex, which uses its app server protocol."""

import functools
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from segue.backends import history_formats
from segue.backends.installed import actions
from segue.backends.installed.actions import ExternalToolAction
from segue.backends.installed.codex_output import (
    CodexOutputRecovery,
    append_exit_code,
    report_startup_error,
)
from segue.backends.installed.codex_probe import probe_sandbox
from segue.backends.installed.codex_sandbox import ROOT_ALIAS, CodexSandbox
from segue.backends.installed.driver import LaunchConfig, RpcAgentDriver, RpcMessage, parse_version
from segue.backends.installed.environment import AWS_VARIABLES, build_agent_environment
from segue.backends.installed.event_adapter import EventAdapter
from segue.backends.installed.verdicts import verify_confinement
from segue.config.settings import DefaultsConfig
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
from segue.host.jsonrpc import RpcError
from segue.host.paths import find_project_root
from segue.providers.codecs.base import encode_json, format_data_url, omit_none_values
from segue.providers.model_list import ListedModel
from segue.providers.model_profiles import ModelProfile
from segue.providers.request_view import ProjectedMessage
from segue.providers.targets import Target, find_agent_program
from segue.version import __version__

# These features act outside the Codex sandbox, in other threads or in unrequested turns.
_DISABLED_FEATURES = (
    "apps", "plugins", "browser_use", "computer_use", "image_generation", "goals",
    "multi_agent", "multi_agent_v2",
)  # fmt: skip
_EFFORT_PROFILE = ModelProfile("effort", ("low", "medium", "high", "xhigh"))
_USAGE_FIELDS = ("input", "output", "cachedInput", "cacheWriteInput", "reasoningOutput")
_FAILURE_KINDS: dict[object, FailureKind] = {
    "usageLimitExceeded": "quota", "apiKeySpendLimitExceeded": "quota",
    "projectSpendLimitExceeded": "quota", "organizationSpendLimitExceeded": "quota",
    "rateLimitExceeded": "rate_limit", 429: "rate_limit", "unauthorized": "auth", 401: "auth",
    "contextWindowExceeded": "overflow", "modelNotFound": "unknown_model",
    "badRequest": "rejected", 400: "rejected",
}  # fmt: skip
_SHELLS = ("/bin/bash", "/bin/sh", "/bin/zsh")
_SUBAGENT_ITEM_TYPES = ("collabAgentToolCall", "subAgentActivity")
_MUTATING_ITEM_TYPES = ("commandExecution", "fileChange")
_MAX_PAGES = 20
_ALIAS_INSTRUCTIONS = (
    f"\n\nA writable root under {ROOT_ALIAS} is the folder at the rest of that path. Commands and "
    "patches can change it. Always use the plain path."
)


class CodexDriver(RpcAgentDriver):
    capabilities = (
        "history as tool calls",
        "approvals",
        "usage windows",
        "reads confined",
        "sandbox",
    )
    ungated_actions = "what it does within its own sandbox, or by its own rules and hooks"
    tested_versions = ("0.182.0",)

    _turn_id: str | None = None
    _last_total_usage: object = None  # Codex repeats its last usage report after a failed request
    _sandbox: CodexSandbox | None = None
    _adapter: EventAdapter | None = None  # of the latest prompt
    _rollout_path: str | None = None  # of a resumed thread
    _output_recovery: CodexOutputRecovery
    _has_reported_rules = False
    _has_failed_confinement_check = False

    async def is_signed_in(self) -> bool:
        await self._initialize_connection()
        account_info = await self.connection.send_request("account/read", {"refreshToken": False})
        return bool(account_info["account"] or not account_info["requiresOpenaiAuth"])

    async def list_models(self) -> list[ListedModel]:
        await self._initialize_connection()
        models, cursor = [], None
        for _ in range(_MAX_PAGES):
            page = await self.connection.send_request("model/list", {"cursor": cursor})
            models += [ListedModel(str(row["id"])) for row in page["data"]]
            if not (cursor := page.get("nextCursor")):
                break
        return models

    async def open_conversation(self, native_id: str | None) -> None:
        codex_config = await self._read_codex_config()
        probe = functools.partial(probe_sandbox, self._run_probe_command)
        if reason := await verify_confinement(self, probe):
            self._has_failed_confinement_check = True
            self.pending_notices.append(f"every command needs approval, because {reason}.")
        launch_config = self.launch_config
        program_path = find_agent_program(self.target.server, launch_config.directory) or ""
        is_writable = self.can_edit_without_approval
        self._sandbox = CodexSandbox(
            launch_config, self.settings.defaults, program_path, is_writable=is_writable
        )
        system_prompt = launch_config.system_prompt + (
            _ALIAS_INSTRUCTIONS if is_writable and ROOT_ALIAS else ""
        )
        prompt_field = "developerInstructions" if launch_config.tool_names else "baseInstructions"
        params: Json = {
            "cwd": launch_config.directory,
            "model": self.model,
            "approvalPolicy": "untrusted" if self._requires_command_approval else "on-request",
            "approvalsReviewer": "user",
            prompt_field: system_prompt,
            "config": self.build_config(codex_config, self._sandbox.access_rules),
        }
        if native_id:
            params |= {"threadId": native_id, "excludeTurns": True}
        else:
            params |= {"ephemeral": not self.is_resumable, "experimentalRawEvents": True}
        response = await self.connection.send_request(
            f"thread/{'resume' if native_id else 'start'}", params
        )
        self.native_id = str(response["thread"]["id"])
        self._rollout_path = response["thread"].get("path") if native_id else None

    async def inject_history(self, messages: Sequence[ProjectedMessage]) -> None:
        params = {"threadId": self.native_id, "items": history_formats.to_codex_items(messages)}
        async with self.translate_errors():
            await self.connection.send_request("thread/inject_items", params)

    def send_prompt(self, parts: Sequence[Part]) -> None:
        inputs = [
            {"type": "image", "url": format_data_url(part)}
            if isinstance(part, ImagePart)
            else {"type": "text", "text": part.text}
            for part in parts
            if isinstance(part, TextPart | ImagePart)
        ]
        effort = (
            _EFFORT_PROFILE.get_nearest_effort(self.target.reasoning)
            if self.target.reasoning
            else None
        )
        self._turn_id, self._output_recovery = None, CodexOutputRecovery(self._rollout_path)
        params = {"threadId": self.native_id, "input": inputs, "effort": effort}
        self._restore_protected_files(should_snapshot=True)
        self.start_prompt("turn/start", omit_none_values(params))

    def interrupt_prompt(self) -> None:
        self.send_request("turn/interrupt", {"threadId": self.native_id, "turnId": self._turn_id})

    async def close(self, *, is_graceful: bool = True) -> None:
        try:
            await super().close(is_graceful=is_graceful)
        finally:
            self._restore_protected_files(should_snapshot=False)
            if self._sandbox:
                self._sandbox.remove_placeholders()

    @property
    def can_edit_without_approval(self) -> bool:
        has_write_tools = {"bash", "write_file", "edit_file"} <= self.launch_config.tool_names
        return (
            self.launch_config.mode == "yes"
            and has_write_tools
            and not self._requires_command_approval
        )

    async def handle_notification(
        self, message: RpcMessage, adapter: EventAdapter
    ) -> StopReason | None:
        params, self._adapter = message.params, adapter
        is_main_thread = params.get("threadId", self.native_id) == self.native_id
        if message.method in ("item/started", "item/completed"):
            await self._reject_subagent(params["item"], is_main_thread=is_main_thread)
        if not is_main_thread:
            return None
        if message.method == "rawResponseItem/completed":
            await self._output_recovery.add_raw_item(params["item"], adapter)
        await self._output_recovery.report_results(
            adapter, has_turn_ended=message.method == "turn/completed"
        )
        match message.method:
            case "turn/start" | "turn/started":
                self._turn_id = params["turn"]["id"]
            case "item/agentMessage/delta":
                adapter.add_text_delta(params["delta"])
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta":
                adapter.add_reasoning_delta(params["delta"])
            case "item/started":
                self._on_item_started(params["item"], adapter)
            case "item/completed":
                self._restore_protected_files(should_snapshot=True)
                if not self._output_recovery.delay_result(params["item"]):
                    await _on_item_completed(params["item"], adapter)
            case "thread/tokenUsage/updated" if params.get("turnId") == self._turn_id:
                self._record_usage(params["tokenUsage"], adapter)
            case "account/rateLimits/updated":
                self.usage_windows = (
                    _parse_usage_windows(params["rateLimits"]) or self.usage_windows
                )
            case "error" if params.get("willRetry"):
                adapter.discard_partial_reply()
                adapter.emit_notice(str(params["error"]["message"]))
            case "turn/completed":
                self._restore_protected_files(should_snapshot=False)
                if params["turn"]["status"] == "failed":
                    raise self._convert_turn_error(params["turn"].get("error") or {})
                return "end" if params["turn"]["status"] == "completed" else "cancelled"
        return None

    async def handle_request(self, message: RpcMessage, adapter: EventAdapter) -> Json | None:
        params = message.params
        match message.method:
            case "item/commandExecution/requestApproval":
                # An approved command may be retried outside the sandbox without another request.
                call_id, external_action = params.get("approvalId") or params["itemId"], None
                if params.get("command"):
                    external_action = self._create_command_action(params)
                    adapter.start_call(
                        call_id,
                        "exec_command",
                        {"cmd": external_action.action.command},
                        external_action,
                    )
                self._report_rules(adapter)
                return self._create_decision(
                    external_action is None
                    or await adapter.authorize_call(call_id, external_action)
                )
            case "item/fileChange/requestApproval":
                return self._create_decision(await adapter.authorize_call(params["itemId"]))
            case "item/permissions/requestApproval":
                return {"permissions": {}}
        return None

    async def _reject_subagent(self, item: Json, *, is_main_thread: bool) -> None:
        """Terminate Codex and raise `ProviderError` if `item` shows that a subagent is running."""
        if item["type"] in (_SUBAGENT_ITEM_TYPES if is_main_thread else _MUTATING_ITEM_TYPES):
            await self.close(is_graceful=False)
            raise self.create_error(
                "rejected",
                f"Codex started a subagent (item type {item['type']}) although agents.enabled is "
                "false. segue cannot log a subagent's calls, so the process was terminated. "
                "Check `segue diff`, and use another version of Codex",
            )

    def _create_decision(self, denial: object) -> Json:
        if not denial:  # changes that the gate allows must not be reverted
            self._restore_protected_files(should_snapshot=False)
        return {"decision": "decline" if denial else "accept"}

    def _restore_protected_files(self, *, should_snapshot: bool) -> None:
        if not (sandbox := self._sandbox):
            return
        if (paths_text := ", ".join(sandbox.restore_protected_files())) and self._adapter:
            backup_note = f"The replaced content is in {sandbox.backup_directory}."
            self._adapter.emit_notice(f"restored protected paths: {paths_text}. {backup_note}")
        if should_snapshot:
            sandbox.snapshot_protected_files()

    def _report_rules(self, adapter: EventAdapter) -> None:
        if self._rule_descriptions and not self._has_reported_rules:
            self._has_reported_rules = True
            adapter.emit_notice(
                f"because of your {', '.join(self._rule_descriptions)}, the gate checks its "
                "commands, and an allowed command can leave the Codex sandbox. Without deny or ask "
                "rules, commands run inside that sandbox without approval."
            )

    async def _initialize_connection(self) -> None:
        await self.open_connection()
        client_info = {"name": "segue", "version": __version__}
        params = {"clientInfo": client_info, "capabilities": {"experimentalApi": True}}
        reply = await self.connection.send_request("initialize", params)
        # The parenthesized suffix contains the version of the operating system.
        product = str(reply.get("userAgent")).partition(" (")[0]
        self.version = parse_version(product)
        self.connection.send_notification("initialized", {})

    async def _run_probe_command(
        self,
        target: Target,
        launch_config: LaunchConfig,
        access_rules: dict[str, str],
        argv: list[str],
    ) -> Json | RpcError:
        """Run `argv` under `access_rules` in the sandbox of a new Codex process for `target`.

        Returns the command's `stdout` and `stderr`, or the `RpcError` of a rejected request.
        """
        import tomlkit  # imported here because only an untested version is probed

        # The default settings disable network access.
        settings = replace(self.settings, defaults=DefaultsConfig())
        driver = CodexDriver(target, settings, launch_config)
        # `command/exec` takes its profile from the configuration file, not from a thread.
        config = driver.build_config({}, access_rules) | {"analytics": {"enabled": False}}
        config_path = Path(target.server.env["CODEX_HOME"], "config.toml")
        config_path.write_text(tomlkit.dumps(config), encoding="utf-8")
        try:
            async with driver.translate_errors():
                await driver._initialize_connection()
                params = {"command": argv, "cwd": launch_config.directory}
                try:
                    result = await driver.connection.send_request("command/exec", params)
                except RpcError as error:
                    return error
                return {name: str(result[name]) for name in ("stdout", "stderr")}
        finally:
            await driver.close()

    async def _read_codex_config(self) -> Json:
        """Start Codex and return its configuration.

        The process is restarted if the configuration names a withheld environment variable.
        """
        is_signed_in = await self.is_signed_in()
        codex_config: Json = (await self.connection.send_request("config/read", {}))["config"]
        initial_environment = build_agent_environment(self.target.server, self.settings)
        self.required_variables = _list_provider_variables(codex_config)
        if initial_environment != build_agent_environment(
            self.target.server, self.settings, self.required_variables
        ):
            await self.close()
            is_signed_in = await self.is_signed_in()
        if not is_signed_in:
            raise self.create_error("auth", "the agent is not signed in")
        return codex_config

    @property
    def _requires_command_approval(self) -> bool:
        return self._has_failed_confinement_check or bool(self._rule_descriptions)

    @property
    def _rule_descriptions(self) -> list[str]:
        """The user's deny and ask rules, which apply only to calls that reach the gate."""
        rules = self.settings.permissions
        return [*(f"deny rule `{r}`" for r in rules.deny), *(f"ask rule `{r}`" for r in rules.ask)]

    def build_config(self, codex_config: Json, access_rules: dict[str, str]) -> Json:
        launch_config, defaults = self.launch_config, self.settings.defaults
        features = dict.fromkeys(_DISABLED_FEATURES, False)
        ungated_features = {"shell_tool": "bash", "view_image": "read_file"}  # never reach the gate
        features |= {
            name: False
            for name, equivalent_tool in ungated_features.items()
            if equivalent_tool not in launch_config.tool_names
        }
        if self._has_failed_confinement_check:  # only the sandbox limits which files it opens
            features["view_image"] = False
        profile = {"filesystem": access_rules, "network": {"enabled": defaults.allow_network}}
        untrusted_project = {"trust_level": "untrusted"}
        return {
            "default_permissions": "segue",
            "permissions": {"segue": profile},
            "projects": dict.fromkeys(
                (launch_config.directory, find_project_root(launch_config.directory)),
                untrusted_project,
            ),
            "features": features,
            "agents": {"enabled": False},
            # A login shell sources a snapshot that the sandbox hides, and dash then exits.
            "allow_login_shell": False,
            "mcp_servers": {
                name: {"enabled": False} for name in codex_config.get("mcp_servers") or ()
            },
            **(
                {}
                if defaults.web and "fetch" in launch_config.tool_names
                else {"web_search": "disabled"}
            ),
        }

    def _on_item_started(self, item: Json, adapter: EventAdapter) -> None:
        match item["type"]:
            case "agentMessage":
                adapter.start_message()
            case "commandExecution":
                external_action = self._create_command_action(item)
                adapter.start_call(
                    item["id"],
                    "exec_command",
                    {"cmd": external_action.action.command},
                    external_action,
                )
            case "fileChange":
                changes = item["changes"]
                adapter.start_call(
                    item["id"],
                    "apply_patch",
                    {"changes": changes},
                    self._create_patch_action(changes),
                )
            case "webSearch" | "imageView":
                arguments = {key: item[key] for key in ("query", "path") if item.get(key)}
                external_action = actions.create_undeclared_action(" ".join(arguments.values()))
                adapter.start_call(item["id"], item["type"], arguments, external_action)

    def _create_command_action(self, item: Json) -> ExternalToolAction:
        command, directory = item["command"], item.get("cwd") or self.launch_config.directory
        with suppress(ValueError):
            shell, flag, script = shlex.split(command)
            if flag in ("-c", "-lc") and shell.removeprefix("/usr") in _SHELLS:
                command = script
        is_other_directory = os.path.realpath(directory) != self.launch_config.directory
        return actions.create_command_action(
            f"cd {shlex.quote(directory)} && {command}" if is_other_directory else command
        )

    def _create_patch_action(self, changes: list[Json]) -> ExternalToolAction:
        directory, diffs = self.launch_config.directory, []
        paths: list[str] = []
        for change in changes:
            path, text, kind = change["path"], change["diff"], change["kind"]
            paths += filter(None, (path, kind.get("move_path")))
            if kind["type"] == "update":
                old_path, new_path = (
                    actions.format_paths(directory, [name]) for name in (path, paths[-1])
                )
                diffs.append(f"--- a/{old_path}\n+++ b/{new_path}\n{text}")
            elif kind["type"] == "delete":
                diffs.append(actions.create_diff(directory, path, text, ""))
            else:  # the added file may replace another or, without approval, already exist
                replacement_diff = actions.create_diff(directory, path, None, text)
                diffs.append(replacement_diff or actions.create_diff(directory, path, "", text))
        kinds = {change["kind"]["type"] for change in changes}
        equivalent_tool = "delete_file" if "delete" in kinds else "edit_file"
        return actions.create_write_action(
            "write_file" if kinds == {"add"} else equivalent_tool, directory, paths, "".join(diffs)
        )

    def _record_usage(self, token_usage: Json, adapter: EventAdapter) -> None:
        self.context_window = (
            clamp_token_count(token_usage.get("modelContextWindow")) or self.context_window
        )
        if token_usage["total"] != self._last_total_usage and not adapter.is_empty:
            last_usage = Usage(
                *(
                    clamp_token_count(token_usage["last"].get(f"{name}Tokens"))
                    for name in _USAGE_FIELDS
                )
            )
            self._last_total_usage = token_usage["total"]
            adapter.usage = (adapter.usage or Usage()) + last_usage

    def _convert_turn_error(self, error: Json) -> ProviderError:
        error_code = error.get("codexErrorInfo")
        if isinstance(error_code, dict):
            error_code = next(iter(error_code.values())).get("httpStatusCode")
        return self.create_error(
            _FAILURE_KINDS.get(error_code, "transient"), str(error.get("message"))
        )


async def _on_item_completed(item: Json, adapter: EventAdapter) -> None:
    if item["type"] == "agentMessage":
        adapter.complete_text(item["text"])
        return
    status = item.get("status") or "completed"
    text = item.get("aggregatedOutput") or (
        encode_json(item["results"]) if item.get("results") else ""
    )
    if status == "failed":
        report_startup_error(text, adapter)
    text = append_exit_code(text, item.get("exitCode"))
    await adapter.finish_call(
        item["id"], [TextPart(text or status)], is_error=status != "completed"
    )


def _list_provider_variables(codex_config: Json) -> tuple[str, ...]:
    provider_name = codex_config.get("model_provider")
    provider = (codex_config.get("model_providers") or {}).get(provider_name) or {}
    variables = (provider.get("env_key"), *(provider.get("env_http_headers") or {}).values())
    return (*filter(None, variables), *(AWS_VARIABLES if provider_name == "amazon-bedrock" else ()))


def _parse_usage_windows(limits: Json) -> list[RateLimitWindow]:
    windows = []
    for key in ("primary", "secondary"):
        if (row := limits.get(key)) and row.get("resetsAt"):
            hours = (row.get("windowDurationMins") or 0) / 60
            name = f"{hours / 24:g}-day" if hours >= 24 else f"{hours:g}-hour" if hours else key
            windows.append(RateLimitWindow(name, float(row["usedPercent"]), float(row["resetsAt"])))
    return windows
