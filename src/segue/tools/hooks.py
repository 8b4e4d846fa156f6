"""Execution of the shell hooks that run around tool calls, after edits and at the end of a turn."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import msgspec

from segue.config.settings import HookConfig, ToolHookConfig, ToolLimits, matches_tool_name
from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import ToolError
from segue.core.events import Notice
from segue.core.messages import Json
from segue.core.text import replace_surrogates, truncate_to_line
from segue.host.paths import create_private_directory
from segue.permissions import GateMode
from segue.tools.base import RawToolOutput
from segue.tools.context import ToolContext
from segue.tools.output import sanitize_text

if TYPE_CHECKING:
    from segue.tools.command_runner import CommandRunner

_OUTPUT_LIMITS = ToolLimits(max_bytes=8000, max_lines=200)
# $0 is the hook command, $1 is its stdin file, and the remaining parameters are its arguments.
_LAUNCH_SCRIPT = 'input=$1; shift; exec bash -c -- "$0" hook "$@" <"$input"'


class HookRunner:
    """Runs the hooks of the `[hooks]` table for one agent."""

    def __init__(
        self,
        context: ToolContext,
        track_changes: Callable[[ToolAction, SandboxGrant], AbstractAsyncContextManager[None]],
        get_mode: Callable[[], GateMode],
    ) -> None:
        """Create a runner whose hooks run inside `track_changes`.

        Hooks run read-only while `get_mode` returns "no_edit".
        """
        self._context = context
        self._track_changes = track_changes
        self._get_mode = get_mode
        self._hooks = self._context.settings.hooks
        self._runners: dict[bool, CommandRunner] = {}  # Keyed by whether the runner is sandboxed.
        self._edited_paths: dict[str, None] = {}  # An ordered set, cleared by each check.

    async def run_before_hooks(self, tool_name: str, arguments: Json, action: ToolAction) -> None:
        hook_input = {"event": "before_tool", "tool": tool_name, "arguments": arguments}
        for hook in _select_hooks(self._hooks.before_tool, tool_name):
            if failure_message := await self._run_hook(
                hook, hook_input, _get_written_paths(action)
            ):
                raise ToolError(f"Not run: blocked by a before_tool hook. {failure_message}")

    async def run_after_hooks(
        self,
        tool_name: str,
        arguments: Json,
        action: ToolAction,
        result: str,
        output: RawToolOutput,
    ) -> list[str]:
        """Run the `after_tool` hooks for `tool_name` and return a note for each failure."""
        self._edited_paths |= dict.fromkeys(_get_written_paths(action))
        hook_input: Json = {
            "event": "after_tool",
            "tool": tool_name,
            "arguments": arguments,
            "result": result,
        }
        if output.exit_code is not None:
            hook_input |= {
                "exit_code": output.exit_code,
                "timed_out": output.has_timed_out,
                "truncated": output.is_truncated,
            }
        hooks = _select_hooks(self._hooks.after_tool, tool_name)
        failures = [
            await self._run_hook(hook, hook_input, _get_written_paths(action)) for hook in hooks
        ]
        return [
            f"[The call succeeded, but an after_tool hook failed. {failure_message}]"
            for failure_message in failures
            if failure_message
        ]

    async def run_check_hook(self) -> list[str]:
        edited_paths, self._edited_paths = [*self._edited_paths], {}
        file_paths = [path for path in edited_paths if os.path.isfile(path)]
        if not (file_paths and self._hooks.check):
            return []
        failure_message = await self._run_hook(
            HookConfig(command=self._hooks.check), {"event": "check"}, file_paths
        )
        note = f"[The check hook failed on the files that this reply changed. {failure_message}]"
        return [note] if failure_message else []

    async def run_turn_end_hooks(self) -> None:
        for hook in self._hooks.turn_end:
            if failure_message := await self._run_hook(hook, {"event": "turn_end"}, ()):
                self._context.frontend.show_event(
                    Notice(f"A turn_end hook failed. {failure_message}")
                )

    async def close(self) -> None:
        for runner in self._runners.values():
            await runner.close()

    async def _run_hook(
        self, hook: HookConfig, hook_input: Json, file_paths: Sequence[str]
    ) -> str | None:
        """Run `hook` with `hook_input` on stdin, and return a failure message or None."""
        context, grant = self._context, self._create_grant()
        label = truncate_to_line(sanitize_text(context, hook.command), 60)
        env = {
            "SEGUE_TOOL": hook_input.get("tool", ""),
            "SEGUE_PROJECT": context.workspace.project_root,
        }
        # The `./` prefix keeps a file name from being parsed as an option.
        relative_paths = [
            os.path.join(os.curdir, context.workspace.format_path(path)) for path in file_paths
        ]
        path = os.path.join(context.scratch_directory, f"hook-{os.urandom(8).hex()}.json")
        argv = ["sh", "-c", _LAUNCH_SCRIPT, hook.command, path, *relative_paths]
        try:
            create_private_directory(context.scratch_directory)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:  # noqa: ASYNC230
                file.write(msgspec.json.encode(hook_input))
            async with self._track_changes(ToolAction(summary="", command=hook.command), grant):
                result = await self._get_runner(hook.sandbox).run(
                    argv,
                    grant,
                    _OUTPUT_LIMITS,
                    timeout_seconds=hook.timeout_seconds,
                    env=env,
                    label="hook",
                )
        except (ToolError, OSError) as error:
            return replace_surrogates(f"`{label}` could not run: {error}")
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
        if not result.exit_code:
            return None
        status = "timed out" if result.has_timed_out else f"exited with {result.exit_code}"
        output = result.output.strip()
        return f"`{label}` {status}" + (f":\n{output}" if output else ".")

    def _create_grant(self) -> SandboxGrant:
        context, is_read_only = self._context, self._get_mode() == "no_edit"
        defaults = context.settings.defaults
        return SandboxGrant(
            is_read_only=is_read_only,
            has_network=defaults.allow_network,
            read_paths=tuple(map(context.workspace.resolve_path, defaults.allow_read_paths)),
            write_paths=()
            if is_read_only
            else tuple(map(context.workspace.resolve_path, defaults.allow_write_paths)),
        )

    def _get_runner(self, should_sandbox: bool) -> "CommandRunner":
        if should_sandbox not in self._runners:
            runner = self._context.create_command_runner(should_sandbox=should_sandbox)
            self._runners[should_sandbox] = runner
        return self._runners[should_sandbox]


def _select_hooks(hooks: Iterable[ToolHookConfig], tool_name: str) -> list[ToolHookConfig]:
    return [
        hook for hook in hooks if any(matches_tool_name(glob, tool_name) for glob in hook.tools)
    ]


def _get_written_paths(action: ToolAction) -> tuple[str, ...]:
    """Return the paths that `action` writes. A command's `write_paths` only request access."""
    return action.write_paths if action.command is None else ()
