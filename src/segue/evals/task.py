"""An evaluation task, and its execution on one target in a temporary workspace and SEGUE_HOME."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import msgspec
import tomlkit
from msgspec import Struct

from segue.config.loader import get_user_config_path, load_settings
from segue.config.settings import Settings
from segue.controller import (
    AgentOptions,
    SessionController,
    limit_retries,
    open_controller,
    open_project,
)
from segue.core.entries import MessageEntry
from segue.core.events import Event, NullFrontend, ToolOutput
from segue.core.messages import Json, TextPart, ToolCall
from segue.core.text import format_count
from segue.core.traces import RequestTrace
from segue.evals.checks import TaskFailedError, quote_excerpt, require_condition
from segue.evals.scripted_replies import OFFLINE_TARGETS
from segue.host.paths import create_private_directory, get_segue_home
from segue.host.protected_paths import HIDDEN_PATHS_VARIABLE
from segue.providers.targets import resolve_target
from segue.store.metrics import get_recent_traces
from segue.testing import FakeProvider
from segue.testing.script import Responder

FAKE_SERVER = "eval-stand-in"  # The second provider in tasks that need one.
DIALECTS = {"anthropic": "anthropic", "responses": "openai", "chat": "vllm", "gemini": "google"}

_KEY_VARIABLE = "SEGUE_EVAL_KEY"
# The user's `[defaults]` keys that control requests and cost.
_INHERITED_DEFAULTS = (
    "reasoning", "max_tokens", "max_cost", "retries", "idle_timeout_seconds",
    "assumed_context_tokens",
)  # fmt: skip


class EvalTask(Struct, frozen=True):
    """A task with its limits, its checks and the script of its offline model."""

    name: str
    description: str
    run: "Callable[[EvalRun], Awaitable[None]]"  # Raises `TaskFailedError` if the target fails.
    script: Responder | None  # The offline model; its only input is the request.
    timeout_seconds: float = 300
    max_tool_calls: int = 10
    directory: str | None = None  # The source directory of a coding task.
    hidden_paths: tuple[str, ...] = ()  # Paths of the tests and solution, hidden from the model.


class _EventRecorder(NullFrontend):
    def __init__(self) -> None:
        self.events: list[Event] = []

    def show_event(self, event: Event) -> None:
        if not isinstance(event, ToolOutput):
            self.events.append(event)


class EvalRun(contextlib.ExitStack):
    """One run of `task` on `target`. A run modifies `os.environ`, so runs must not overlap."""

    controller: SessionController  # Set by `open_session`.

    def __init__(self, task: EvalTask, target: str, settings: Settings) -> None:
        super().__init__()
        self.task, self.target = task, target
        self.is_installed_agent = (
            target not in OFFLINE_TARGETS and resolve_target(settings, target).server.is_agent
        )
        self.scoring_note = ""  # Describes any deviation from standard scoring.
        self.elapsed_seconds = 0.0
        # Metrics of the evaluated target only, set when the session closes.
        self.traces: list[RequestTrace] = []
        self.calls: list[ToolCall] = []
        self.malformed_call_count = 0
        self._settings, self._recorder = settings, _EventRecorder()
        self._fake_servers: set[str] = set()
        self.events = self._recorder.events

    def __enter__(self) -> Self:
        root = os.path.realpath(self.enter_context(tempfile.TemporaryDirectory(prefix="segue-")))
        self.directory = create_private_directory(root, "project")
        self.enter_context(
            _override_environment(create_private_directory(root, "home"), self.task.hidden_paths)
        )
        scratch_settings = load_settings(self.directory).settings
        # The scratch SEGUE_HOME has no keys.json, so the user's saved keys are copied in memory.
        scratch_settings.credentials.inherit_keys(self._settings.credentials)
        self._config = _build_config(self._settings, scratch_settings)
        return self

    def start_fake_provider(self, name: str, protocol: str, script: Responder) -> FakeProvider:
        """Start a fake provider that runs `script`, and register it as the target `name`."""
        provider = self.enter_context(FakeProvider(script))
        server_config = {"protocol": protocol, "url": provider.url(DIALECTS[protocol])}
        self._config["servers"][name] = server_config | {"credential_env": _KEY_VARIABLE}
        self._config["deployments"][name] = {"server": name, "model": "script", "input_price": 0}
        self._fake_servers |= {name} - {self.target}
        return provider

    def write_files(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            with open(
                os.path.join(self.directory, name), "w", encoding="utf-8", newline=""
            ) as file:
                file.write(text)

    def read_file(self, name: str) -> str | None:
        if not os.path.isfile(path := os.path.join(self.directory, name)):
            return None
        with open(path, encoding="utf-8", errors="replace", newline="") as file:
            return file.read()

    @contextlib.asynccontextmanager
    async def open_session(
        self, tools: Sequence[str] = (), *, on: str | None = None, fallback: Sequence[str] = ()
    ) -> AsyncIterator[SessionController]:
        """Open a session restricted to `tools`, with a timeout of `task.timeout_seconds`."""
        await asyncio.to_thread(self._prepare_workspace)
        max_tool_calls = self.task.max_tool_calls if tools else 0
        flags = {
            "yes": True,
            "tools": tools,
            "max_tool_calls": max_tool_calls,
            "fallback": fallback,
        }
        options = AgentOptions(directory=self.directory, on=on or self.target, flags=flags)
        async with open_controller(options, self._recorder) as self.controller:
            start_time = time.monotonic()
            try:
                async with asyncio.timeout(self.task.timeout_seconds):
                    yield self.controller
            except TimeoutError:
                raise TaskFailedError(
                    f"The task timed out after seconds={self.task.timeout_seconds:g}."
                ) from None
            finally:
                self.elapsed_seconds = time.monotonic() - start_time
                self._collect_metrics()
        # An installed agent runs some calls without approval, so the limit is checked afterwards.
        require_condition(len(self.calls) <= self.task.max_tool_calls, self._call_limit_message)

    async def send_prompt(self, prompt: str, schema: Json | None = None) -> str:
        """Send `prompt` and return the answer. Fail the task if the turn stops early."""
        result = await self.controller.send_prompt([TextPart(prompt)], schema)
        failure_message = {
            "max_tool_calls": self._call_limit_message,
            "length": f"The reply is incomplete (stop=length): {quote_excerpt(result.text)}",
            "refusal": "The model refused the prompt (stop=refusal).",
        }.get(result.stop, result.error or f"The turn ended early (stop={result.stop}).")
        require_condition(result.stop in ("end", "needs_approval"), failure_message)
        return result.text

    async def run_single_turn(self, prompt: str, tools: Sequence[str] = ()) -> str:
        async with self.open_session(tools):
            return await self.send_prompt(prompt)

    async def switch_target(self, name: str) -> None:
        await self.controller.switch_target(name)

    def require_call(self, tool: str, path: str) -> None:
        """Fail unless `tool` was called on `path`, so that guessing the answer cannot pass."""
        if self.is_installed_agent:
            self.scoring_note = "Scored on its answer: an installed agent has its own tools."
            return
        paths = (str(call.arguments.get("path")) for call in self.calls if call.name == tool)
        require_condition(
            any(name.endswith(path) for name in paths), f"The model did not call {tool} on {path}."
        )

    @property
    def _call_limit_message(self) -> str:
        limit_text = format_count(self.task.max_tool_calls, "tool call")
        return f"The model exceeded the limit of {limit_text}."

    def _prepare_workspace(self) -> None:
        with open(get_user_config_path(), "w", encoding="utf-8") as file:
            tomlkit.dump(self._config, file)
        # A separate repository also excludes the instruction files of parent directories.
        config_arguments = [
            "-c",
            "user.name=segue",
            "-c",
            "user.email=",
            "-c",
            "maintenance.auto=false",
        ]
        commit_arguments = [*config_arguments, "commit", "--allow-empty", "--message", "Start"]
        env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
        for git_arguments in (["init", "--template="], ["add", "--all"], commit_arguments):
            process = subprocess.run(
                ["git", *git_arguments], cwd=self.directory, env=env, capture_output=True
            )
            require_condition(
                not process.returncode, f"git failed: {process.stderr.decode(errors='replace')}"
            )

    def _collect_metrics(self) -> None:
        with open_project(self.directory) as project:
            traces = get_recent_traces(project.metrics_database)
        self.traces = [trace for trace in traces if trace.server not in self._fake_servers]
        session_log, tools = self.controller.session_log, self.controller.tools
        for entry in session_log.store.read_entries(session_log.info):
            if isinstance(entry, MessageEntry) and entry.origin:
                self.calls += () if entry.origin.server in self._fake_servers else entry.calls
        self.malformed_call_count = sum(not tools.is_valid_call(call) for call in self.calls)


def _build_config(settings: Settings, default_settings: Settings) -> Json:
    """Return a configuration with only the servers, request defaults and rules of `settings`."""
    permissions = settings.permissions
    # Unbounded retries during an outage would time out every task and count as model failures.
    defaults = limit_retries(settings.defaults)
    tables = {
        # Unused servers are included so that their keys are removed from command environments.
        "servers": {
            name: server
            for name, server in settings.servers.items()
            if server != default_settings.servers.get(name)
        },
        "deployments": settings.deployments,
        "defaults": {key: getattr(defaults, key) for key in _INHERITED_DEFAULTS},
        "permissions": {"ask": permissions.ask, "deny": permissions.deny},
        "instructions": {"user_wide": False},
    }
    return _remove_none_values(msgspec.to_builtins(tables))


def _remove_none_values(table: dict[str, Any]) -> Json:
    return {
        key: _remove_none_values(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }


@contextlib.contextmanager
def _override_environment(home_directory: str, hidden_paths: Sequence[str]) -> Iterator[None]:
    """Temporarily set SEGUE_HOME to `home_directory`, hide `hidden_paths` and unset overrides.

    HOME is unchanged: the sandbox hides paths below it, and installed agents keep credentials
    there.
    """
    setting_prefixes = (
        "SEGUE_CONFIG",
        "SEGUE_MAX_TOKENS",
        "SEGUE_TOOL_OUTPUT_FORMAT",
        "SEGUE_SESSIONS_DIR",
    )
    removed_names = [
        n for n in os.environ if n.startswith((*setting_prefixes, "SEGUE_ALLOW_", "SEGUE_AGENTS_"))
    ]
    overrides = {"SEGUE_HOME": home_directory, _KEY_VARIABLE: FakeProvider.key}
    overrides[HIDDEN_PATHS_VARIABLE] = "\n".join([get_segue_home(), *hidden_paths])
    original_values = {
        name: os.environ.pop(name) for name in (*removed_names, *overrides) if name in os.environ
    }
    os.environ.update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del os.environ[name]
        os.environ.update(original_values)
