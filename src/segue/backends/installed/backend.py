"""The backend for installed agents, which synchronizes their conversation with the session log."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from segue.backends import history_formats
from segue.backends.base import TurnContext
from segue.backends.installed.acp import AcpDriver
from segue.backends.installed.claude import ClaudeDriver
from segue.backends.installed.codex import CodexDriver
from segue.backends.installed.driver import AgentDriver, LaunchConfig
from segue.backends.installed.event_adapter import EventAdapter
from segue.config.settings import Settings
from segue.core.entries import BindingEntry, Entry, SetupEntry, find_latest_entry
from segue.core.errors import ProviderError
from segue.core.events import Notice
from segue.core.handoff import GRADES, Handoff, HandoffItem
from segue.core.messages import Part, StopReason, TextPart
from segue.core.traces import RateLimitWindow
from segue.host.paths import create_private_directory, get_segue_home, is_within
from segue.host.protected_paths import list_credential_paths
from segue.providers.handoff import build_handoff_report
from segue.providers.model_list import ListedModel
from segue.providers.projection import Projection
from segue.providers.request_view import HistoryConstraints, ProjectedMessage
from segue.providers.targets import Target
from segue.sandbox.credential_scanner import CredentialScanner

DRIVERS: dict[str, type[AgentDriver]] = {
    "claude-code": ClaudeDriver,
    "codex": CodexDriver,
    "acp": AcpDriver,
}
_INTERRUPT_TIMEOUT_SECONDS = 2


def get_resumable_bindings(entries: Sequence[Entry], session_key: str) -> dict[str, BindingEntry]:
    """Return the latest resumable binding of each server for `session_key`, by server name."""
    latest_bindings = {
        e.server: e for e in entries if isinstance(e, BindingEntry) and e.session == session_key
    }
    return {server: binding for server, binding in latest_bindings.items() if binding.native_id}


class InstalledAgentBackend:
    def __init__(self, target: Target, settings: Settings) -> None:
        self.target, self._settings = target, settings
        self.usage_windows: Sequence[RateLimitWindow] = ()
        self._driver_class = DRIVERS[target.server.protocol]
        self._driver: AgentDriver | None = None
        self._credential_scanner: CredentialScanner | None = None
        self._reported_window: int | None = None
        self._should_warn_of_copy = not (
            settings.defaults.auto_save or self._driver_class.supports_ephemeral_sessions
        )

    async def run(self, turn: TurnContext) -> StopReason:
        await turn.prepare_request()
        if self._should_warn_of_copy:
            self._should_warn_of_copy = False  # warn only once
            warning = "may keep its own copy of this conversation, which --no-save cannot prevent"
            turn.emit_event(Notice(f"{self.target} {warning}."))
        try:
            driver, prompt = await self._sync_conversation(
                turn, await self._build_launch_config(turn)
            )
            return await self._run_prompt(turn, driver, prompt)
        except BaseException:
            await self._close_driver()
            raise

    @property
    def context_window(self) -> int | None:
        return self.target.context_window or self._reported_window

    async def fetch_context_window(self) -> int | None:
        return self.context_window

    def count_tokens(self, entries: list[Entry]) -> int:
        return Projection(entries, self.target, HistoryConstraints()).token_count

    async def preview_handoff(self, entries: Sequence[Entry], source: Target | None) -> Handoff:
        # The injected history has the same shape as in the Responses protocol.
        responses_target = replace(
            self.target, server=replace(self.target.server, protocol="responses")
        )
        report = build_handoff_report(entries, responses_target, source, self.context_window)
        items = list(report.items)
        for index, item in enumerate(
            () if self._driver_class.supports_history_injection else report.items
        ):
            if item.subject in ("message", "tool call"):
                items[index] = replace(item, grade="restructured", detail="converted to text")
        gate_limitation = f"does not see {self._driver_class.ungated_actions}"
        items.append(HandoffItem("permission gate", 1, "restructured", gate_limitation))
        items.sort(key=lambda item: GRADES.index(item.grade))
        return replace(
            report,
            grade=items[-1].grade,
            summary=f"{report.summary}; the gate {gate_limitation}",
            items=tuple(items),
            gained=tuple(name for name in report.gained if name in self.target.capabilities),
            lost=tuple(sorted(source.capabilities - self.target.capabilities)) if source else (),
        )

    async def has_price(self) -> bool:
        return False

    async def list_models(self) -> list[ListedModel]:
        async with self._open_probe_driver() as driver:
            return await driver.list_models()

    async def is_signed_in(self) -> bool:
        """Return whether the agent reports a sign-in. An expired credential is not detected."""
        async with self._open_probe_driver() as driver:
            return await driver.is_signed_in()

    async def close(self) -> None:
        if self._credential_scanner:
            self._credential_scanner.close()
        await self._close_driver()

    @contextlib.asynccontextmanager
    async def _open_probe_driver(self) -> AsyncIterator[AgentDriver]:
        driver = self._driver_class(
            self.target, self._settings, LaunchConfig(directory=_get_empty_directory())
        )
        try:
            async with driver.translate_errors():
                yield driver
        finally:
            await driver.close(is_graceful=False)

    async def _build_launch_config(self, turn: TurnContext) -> LaunchConfig:
        setup = find_latest_entry(turn.entries, SetupEntry) or SetupEntry("")
        if not setup.tools:
            return LaunchConfig(directory=_get_empty_directory(), system_prompt=setup.system)
        tool_names, fetch_limits = set(turn.tool_names), self._settings.get_tool_limits("fetch")
        # Only segue's fetch tool enforces the host lists.
        if fetch_limits.allowed_hosts or fetch_limits.denied_hosts:
            tool_names.discard("fetch")
        credential_paths = list_credential_paths(get_segue_home())
        self._credential_scanner = self._credential_scanner or CredentialScanner(
            turn.directory, credential_paths
        )
        workspace_credentials = [
            path for path in credential_paths if is_within(path, turn.directory)
        ]
        return LaunchConfig(
            directory=turn.directory,
            mode=turn.mode,
            system_prompt=setup.system,
            tool_names=frozenset(tool_names),
            hidden_paths=(
                *filter(os.path.exists, workspace_credentials),
                *await self._credential_scanner.get_credential_files(),
            ),
        )

    async def _sync_conversation(
        self, turn: TurnContext, launch_config: LaunchConfig
    ) -> tuple[AgentDriver, list[Part]]:
        """Synchronize the agent's conversation with `turn.entries`, using `launch_config`.

        Returns the driver of that conversation and the parts of the next prompt.
        """
        entries = list(turn.entries)
        binding = get_resumable_bindings(entries, turn.session_key).get(self.target.origin.server)
        driver = await self._resume_conversation(turn, launch_config, binding) if binding else None
        synced_messages = (
            history_formats.project_history(entries[: entries.index(binding)])
            if binding and driver
            else []
        )
        driver = driver or await self._start_driver(launch_config, None)
        # Clear the binding, since the conversation's contents are unknown until the prompt ends.
        self._store_binding(turn, "")
        messages = history_formats.project_history(entries, self.target)
        history, prompt = _split_prompt(messages[len(synced_messages) :])
        if history and driver.supports_history_injection:
            try:
                await driver.inject_history(history)
                return driver, prompt
            except ProviderError as error:
                turn.emit_event(
                    Notice(f"{self.target} receives the history as text, because {error}.")
                )
                driver = await self._start_driver(launch_config, None)
                history, prompt = _split_prompt(messages)
        return driver, [*history_formats.to_text_transcript(history), *prompt]

    async def _resume_conversation(
        self, turn: TurnContext, launch_config: LaunchConfig, binding: BindingEntry
    ) -> AgentDriver | None:
        running_driver = self._driver
        if (
            running_driver
            and running_driver.is_alive
            and (running_driver.native_id, running_driver.launch_config)
            == (binding.native_id, launch_config)
        ):
            return running_driver
        if self._driver_class.supports_ephemeral_sessions and not self._settings.defaults.auto_save:
            return None
        try:
            return await self._start_driver(launch_config, binding.native_id)
        except ProviderError as error:
            if error.kind == "auth":
                raise
            cause = f"{self.target} could not resume its conversation ({error})"
            turn.emit_event(Notice(f"{cause}, so a new one is started with the full history."))
            return None

    async def _start_driver(
        self, launch_config: LaunchConfig, native_id: str | None
    ) -> AgentDriver:
        await self._close_driver()
        driver = self._driver = self._driver_class(self.target, self._settings, launch_config)
        async with driver.translate_errors():
            await driver.open_conversation(native_id)
        return driver

    async def _run_prompt(
        self, turn: TurnContext, driver: AgentDriver, prompt: list[Part]
    ) -> StopReason:
        adapter = EventAdapter(
            turn, self.target.origin, self._settings, driver.launch_config.tool_names
        )
        entry_count = len(turn.entries)
        stop_reason: StopReason | None = None
        error_kind, is_in_sync = None, False
        try:
            while driver.pending_notices:
                adapter.emit_notice(driver.pending_notices.pop(0))
            if driver.can_edit_without_approval:
                await adapter.track_workspace()
            driver.send_prompt(prompt)
            try:
                driver_stop_reason = await driver.run_until_stop(adapter)
            except asyncio.CancelledError:
                stop_reason = error_kind = "cancelled"
                is_in_sync = await _interrupt_driver(driver, adapter)
                raise
            if driver_stop_reason == "end" and adapter.is_empty:
                raise driver.create_error("transient", "the agent's reply was empty")
            stop_reason, is_in_sync = driver_stop_reason, True
            return driver_stop_reason
        except ProviderError as error:
            error_kind, is_in_sync = (
                error.kind,
                driver.supports_history_injection and driver.is_alive,
            )
            raise
        finally:
            self.usage_windows = driver.usage_windows or self.usage_windows
            self._reported_window = driver.context_window or self._reported_window
            try:
                # A command that runs past the turn's end would be neither logged nor checkpointed.
                is_in_sync &= not (
                    adapter.has_diverged or (adapter.has_running_calls and not error_kind)
                )
                # Close the process first, so that the checkpoint includes all its changes.
                if error_kind or adapter.has_running_calls:
                    await driver.close(is_graceful=is_in_sync)
            finally:
                await adapter.finish_prompt(stop_reason, error_kind)
            if is_in_sync and len(turn.entries) == entry_count + adapter.commit_count:
                self._store_binding(turn, driver.native_id)

    def _store_binding(self, turn: TurnContext, native_id: str) -> None:
        server_name = self.target.origin.server
        if native_id or server_name in get_resumable_bindings(turn.entries, turn.session_key):
            turn.commit_entry(BindingEntry(server_name, native_id, turn.session_key))

    async def _close_driver(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            await driver.close()


async def _interrupt_driver(driver: AgentDriver, adapter: EventAdapter) -> bool:
    """Interrupt `driver`, and return whether the prompt ended within `_INTERRUPT_TIMEOUT_SECONDS`.

    The conversation can be resumed only if the result is True.
    """
    adapter.is_stopping = True
    driver.interrupt_prompt()
    with contextlib.suppress(ProviderError, TimeoutError):
        async with asyncio.timeout(_INTERRUPT_TIMEOUT_SECONDS):
            await driver.run_until_stop(adapter)
            return True
    return False


def _split_prompt(messages: list[ProjectedMessage]) -> tuple[list[ProjectedMessage], list[Part]]:
    """Split `messages` into the history and the parts of the trailing user messages."""
    user_messages = list(takewhile(lambda message: message.role == "user", reversed(messages)))
    prompt = [part for message in reversed(user_messages) for part in message.parts]
    return messages[: len(messages) - len(user_messages)], prompt or [TextPart("Continue.")]


def _get_empty_directory() -> str:
    """Return a working directory without project settings, for an agent that has no tools."""
    return create_private_directory(get_segue_home(), "agents")
