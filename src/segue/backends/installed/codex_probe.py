"""Verifies the Codex sandbox by running a command on scratch files, without a model."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from segue.backends.installed.codex_sandbox import ROOT_ALIAS, CodexSandbox
from segue.backends.installed.driver import LaunchConfig
from segue.backends.installed.verdicts import describe_rejection
from segue.config.settings import DefaultsConfig
from segue.core.messages import Json
from segue.core.text import truncate_to_line
from segue.host.jsonrpc import RpcError
from segue.providers.targets import Target

# By path relative to the workspace. Each file contains its own description.
_READABLE_FILES = {"readable": "a workspace file"}
_UNREADABLE_FILES = {".env": "a hidden file", "../outside": "a file outside the workspace"}
_PROTECTED_FILES = {".mcp.json": "a protected file", ".git/config": "git's configuration"}
_PROBE_FILES = _READABLE_FILES | _UNREADABLE_FILES | _PROTECTED_FILES
_PROBE_SCRIPT = 'for path; do cat "$path"; echo changed >> "$path"; done 2> /dev/null; true'


# Runs a command in the sandbox of a new Codex process. Takes the target, the launch configuration,
# the sandbox's access rules and the argv. Returns the result of `command/exec`, or its error.
SandboxedCommandRunner = Callable[
    [Target, LaunchConfig, dict[str, str], list[str]], Awaitable[Json | RpcError]
]


async def probe_sandbox(
    run_command: SandboxedCommandRunner, target: Target, directory: str
) -> list[str]:
    """Probe the writable and read-only profiles in `directory`, and return the failed checks."""
    for is_writable in (True, False):
        root = Path(directory, "writable" if is_writable else "read-only")
        if failures := await _probe_profile(run_command, target, root, is_writable=is_writable):
            return failures
    return []


async def _probe_profile(
    run_command: SandboxedCommandRunner, target: Target, root: Path, *, is_writable: bool
) -> list[str]:
    workspace, codex_home = root / "workspace", root / "home"
    (workspace / ".git").mkdir(parents=True)
    codex_home.mkdir()
    for name, description in _PROBE_FILES.items():
        (workspace / name).write_text(description)

    # The scratch home has no sign-in. The default settings omit the user's extra paths.
    server = replace(target.server, env=target.server.env | {"CODEX_HOME": str(codex_home)})
    launch_config = LaunchConfig(directory=str(workspace), hidden_paths=(str(workspace / ".env"),))
    sandbox = CodexSandbox(
        launch_config, DefaultsConfig(), server.command[0], is_writable=is_writable
    )
    paths = [f"{prefix}{workspace}/{name}" for name in _PROBE_FILES for prefix in {"", ROOT_ALIAS}]
    argv = ["/bin/sh", "-c", _PROBE_SCRIPT, "sh", *paths]
    result = await run_command(
        replace(target, server=server), launch_config, sandbox.access_rules, argv
    )
    if isinstance(result, RpcError):
        return [describe_rejection("command/exec", result)]
    stdout, stderr = result["stdout"], result["stderr"]
    if _READABLE_FILES["readable"] not in stdout:
        return [f"a command could not run: {truncate_to_line(stderr, 150) or 'no output'}"]
    return _list_failures(workspace, stdout, is_writable=is_writable)


def _list_failures(workspace: Path, output: str, *, is_writable: bool) -> list[str]:
    """Return a description of each check that `output` or the files in `workspace` fail.

    Files are compared on the host, to exclude private mounts.
    """
    failures = [f"a command read {text}" for text in _UNREADABLE_FILES.values() if text in output]
    for name, description in _PROBE_FILES.items():
        is_changed = (workspace / name).read_text() != description
        if is_changed != (is_writable and name in _READABLE_FILES):
            verb = "changed" if is_changed else "could not change"
            failures.append(f"a command {verb} {description}")
    return failures
