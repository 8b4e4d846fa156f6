"""Test harnesses for backends: the model API, a fake agent for each driver, and real agents."""

import asyncio
import ctypes
import fcntl
import json
import os
import socket
import struct
import sys
from pathlib import Path

import pytest

from segue.agent.factory import AgentOptions, open_agent
from segue.testing import Call
from support.agent_models import ScriptedAgentModel
from support.tools import ScriptedFrontend

FAKE_AGENTS = ("fake-claude-code", "fake-codex", "fake-acp")
REAL_AGENTS = ("claude-code", "codex", "gemini-cli", "opencode")

CODEX_SETTINGS = """
model_provider = "mock"
check_for_update_on_startup = false
analytics.enabled = false
[model_providers.mock]
name = "mock"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "MOCK_KEY"
request_max_retries = 0
stream_max_retries = 0
"""


def create_backend_params(*names):
    """Return pytest parameters for `names`, with real agents marked `installed_agents`."""
    return [
        pytest.param(n, marks=[pytest.mark.installed_agents] * (n in REAL_AGENTS)) for n in names
    ]


def create_script_call(source):
    """Return a call that runs the JavaScript `source`, as Codex's default model does for tools."""
    return Call("exec", {"source": source})


def create_patch_call(patch):
    return create_script_call(f"await tools.apply_patch({json.dumps(patch)})")


def create_command_call(command, **options):
    arguments = json.dumps({"cmd": command, **options})
    return create_script_call(f"text(await tools.exec_command({arguments}))")


class BackendHarness(ScriptedAgentModel):
    """A scripted model, registered as the server `name` in the user's configuration."""

    def __init__(self, name, home, workspace):
        super().__init__()
        self.name, self.home, self.workspace = name, home, workspace
        (home / ".segue").mkdir(exist_ok=True)
        server_config = self._build_server_config()
        server_config |= {
            f"env.{key}": value for key, value in server_config.pop("env", {}).items()
        }
        self.append_config(
            f"[servers.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in server_config.items())
        )

    def append_config(self, *lines):
        with open(self.home / ".segue" / "config.toml", "a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def create_write_call(self, name, content):
        path = str(self.workspace / name)
        patch = f"*** Begin Patch\n*** Add File: {path}\n+{content}*** End Patch\n"
        return {
            "api": Call("write_file", {"path": path, "content": content}),
            "claude-code": Call("Write", {"file_path": path, "content": content}),
            "codex": create_patch_call(patch),
            "gemini-cli": Call("write_file", {"file_path": path, "content": content}),
            "opencode": Call("write", {"filePath": path, "content": content}),
        }.get(self.name, Call("write", {"path": path, "content": content}))

    def create_read_call(self, name):
        path = str(self.workspace / name)
        return {
            "api": Call("read_file", {"path": path}),
            "claude-code": Call("Read", {"file_path": path}),
            "codex": create_command_call(f"cat {path}"),
            "gemini-cli": Call("read_file", {"file_path": path}),
            "opencode": Call("read", {"filePath": path}),
        }.get(self.name, Call("read", {"path": path}))

    def create_unconfined_call(self, command):
        """Return a call that runs `command` outside the agent's built-in sandbox."""
        escalation_options = {
            "sandbox_permissions": "require_escalated",
            "justification": "Needed.",
        }
        return {
            "api": Call("bash", {"command": command}),
            "claude-code": Call("Bash", {"command": command}),
            "codex": create_command_call(command, **escalation_options),
            "gemini-cli": Call("run_shell_command", {"command": command}),
            "opencode": Call("bash", {"command": command, "description": "Needed."}),
        }.get(self.name, Call("run", {"command": command}))

    def _build_server_config(self):
        if self.name == "api":
            return {"protocol": "chat", "url": self.url, "default_model": "m1"}
        if self.name in FAKE_AGENTS:
            dialect = self.name.removeprefix("fake-")
            command = [
                sys.executable,
                "-IS",
                str(Path(__file__).with_name("fake_agent.py")),
                dialect,
            ]
            return {"protocol": dialect, "command": command, "env": {"MODEL_URL": self.url}}
        programs_directory = os.environ.get("SEGUE_TEST_AGENTS") or pytest.skip(
            "SEGUE_TEST_AGENTS is not set; see scripts/installed-agents"
        )
        (temporary_directory := self.home / "tmp").mkdir(exist_ok=True)
        programs_directory = os.path.abspath(programs_directory)
        env = {"PATH": f"{programs_directory}:/usr/bin:/bin", "TMPDIR": str(temporary_directory)}
        (name, *arguments), agent_env = getattr(self, f"_set_up_{self.name.replace('-', '_')}")()
        return {"command": [f"{programs_directory}/{name}", *arguments], "env": env | agent_env}

    def _set_up_claude_code(self):
        disabled_features = ("DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING")
        env = dict.fromkeys((*disabled_features, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"), "1")
        env |= {"ANTHROPIC_BASE_URL": self.url, "CLAUDE_CODE_OAUTH_TOKEN": "dummy"}
        return ["claude"], env | {"CLAUDE_CODE_MAX_RETRIES": "1"}

    def _set_up_codex(self):
        self._write_home_file(".codex/config.toml", CODEX_SETTINGS.format(url=self.url))
        return ["codex", "app-server"], {"MOCK_KEY": "dummy"}

    def _set_up_gemini_cli(self):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
        }
        self._write_home_file(".gemini/settings.json", json.dumps(settings))
        env = {"GEMINI_API_KEY": "dummy", "GOOGLE_GEMINI_BASE_URL": self.url}
        return ["gemini", "--acp", "-m", "gemini-2.5-flash"], env

    def _set_up_opencode(self):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.url}/v1", "apiKey": "dummy"},
            "models": {"m1": {}},
        }
        settings = {"model": "mock/m1", "enabled_providers": ["mock"]}
        settings["provider"] = {"mock": provider}
        self._write_home_file(".config/opencode/opencode.json", json.dumps(settings))
        disabled_features = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        env = {f"OPENCODE_DISABLE_{name}": "1" for name in disabled_features}
        return ["opencode", "acp"], env | {"npm_config_offline": "true"}

    def _write_home_file(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)


def run_with_agent(harness, scenario, user=None, **flags):
    async def run_scenario():
        options = AgentOptions(directory=str(harness.workspace), on=harness.name, flags=flags)
        async with open_agent(options, user or ScriptedFrontend()) as agent:
            return await scenario(agent)

    return asyncio.run(run_scenario())


def restrict_network_to_loopback():
    """Restrict this thread and its future child processes to the loopback interface."""
    clone_newnet, siocgifflags, siocsifflags, iff_up = 0x40000000, 0x8913, 0x8914, 0x1
    if len(socket.if_nameindex()) > 1 and ctypes.CDLL(None).unshare(clone_newnet):
        pytest.fail("The real agents need a network namespace: run pytest under `unshare -rn`.")
    with socket.socket() as control_socket:
        request = struct.pack("16sH22x", b"lo", iff_up)
        _, flags = struct.unpack("16sH22x", fcntl.ioctl(control_socket, siocgifflags, request))
        if not flags & iff_up:  # Setting IFF_UP requires CAP_NET_ADMIN.
            fcntl.ioctl(control_socket, siocsifflags, request)


def list_processes_in_directory(directory):
    """Return the ids of the processes whose working directory is `directory`."""
    pids = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            pids += [entry.name] * (os.readlink(entry / "cwd") == str(directory))
        except OSError:
            continue
    return pids
