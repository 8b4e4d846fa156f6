"""`!command`: a shell command entered by the user, run without approval or sandbox."""

import asyncio
import contextlib
import os
import socket
import subprocess

from segue.commands.base import CommandContext
from segue.core.errors import UsageError
from segue.core.events import Notice, ToolOutput
from segue.core.text import replace_surrogates
from segue.host.processes import build_environment_without
from segue.host.secrets import redact_secrets
from segue.host.supervisor import build_supervised_argv
from segue.tools.attachments import create_attachment_policy
from segue.tools.context import ToolContext
from segue.tools.output_capture import OutputCapture

_DRAIN_TIMEOUT_SECONDS = 0.2  # Background processes can hold the pipe open indefinitely.


class _ShellOutputProtocol(asyncio.SubprocessProtocol):
    def __init__(self, output: OutputCapture) -> None:
        self._output = output
        self.exit_event, self.drain_event = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output.feed_chunk(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.drain_event.set()

    def process_exited(self) -> None:
        self.exit_event.set()


async def run_user_shell_command(context: CommandContext, command: str) -> None:
    """Run `command` and add its output to the session, including partial output if cancelled."""
    if not command.strip() or "\0" in command:
        raise UsageError(
            "Expected a shell command without NUL characters after '!', as in !git status; "
            f"got {'a NUL character' if command.strip() else 'an empty command'}."
        )
    tool_context = context.agent.executor.context
    secrets = tool_context.secret_masker.values
    limits = tool_context.settings.get_tool_limits("bash")
    output = OutputCapture(secrets, limits)
    output.on_output = lambda text: context.console.show_event(ToolOutput(text))
    reason = create_attachment_policy(tool_context).find_output_restriction(command)
    exit_code = None
    try:
        exit_code = await _run_process(command, tool_context, output)
    finally:
        output.feed_chunk(b"", is_final=True)
        text, _ = output.drain_text(tool_context.scratch_directory, None if reason else "output")
        text = text.rstrip("\n")
        status_line = "It did not finish." if exit_code is None else f"Exit status {exit_code}."
        report = f"{text}\n{status_line}".lstrip("\n")
        context.print_output(text if text and exit_code == 0 else report)
        if reason:
            context.console.show_event(Notice(f"The model is not shown this output: {reason}."))
            report = f"Its output is left out: {reason}.\n{status_line}"
        masked_command = redact_secrets(replace_surrogates(command), secrets)
        context.agent.add_context(
            "shell", f"The user ran this command:\n$ {masked_command}\n{report}"
        )


async def _run_process(
    command: str, tool_context: ToolContext, output: OutputCapture
) -> int | None:
    loop, protocol = asyncio.get_running_loop(), _ShellOutputProtocol(output)
    argv = [os.environ.get("SHELL") or "/bin/sh", "-c", command]
    parent_socket, supervisor_socket = socket.socketpair()
    with parent_socket, supervisor_socket:
        spawn_task = asyncio.create_task(
            loop.subprocess_exec(
                lambda: protocol,
                *build_supervised_argv(
                    argv, supervisor_socket.fileno(), should_keep_background=True
                ),
                cwd=tool_context.workspace.directory,
                env=build_environment_without(
                    tool_context.settings.credentials.build_environment(),
                    tool_context.settings.secret_variables,
                ),
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                pass_fds=[supervisor_socket.fileno()],
                start_new_session=True,
            )
        )
        try:
            await asyncio.shield(spawn_task)  # Cancelling the spawn would kill only the supervisor.
            await protocol.exit_event.wait()
            _close_socket_after_peer(loop, parent_socket.detach())
        except asyncio.CancelledError:
            parent_socket.close()
            await spawn_task
            await protocol.exit_event.wait()
            raise
        finally:
            transport, _ = await spawn_task
            with contextlib.closing(transport), contextlib.suppress(TimeoutError):
                await asyncio.wait_for(protocol.drain_event.wait(), _DRAIN_TIMEOUT_SECONDS)
    return transport.get_returncode()


def _close_socket_after_peer(loop: asyncio.AbstractEventLoop, socket_fd: int) -> None:
    """Keep `socket_fd` open until the supervisor of background processes closes the peer socket."""

    def close_socket() -> None:
        loop.remove_reader(socket_fd)
        os.close(socket_fd)

    loop.add_reader(socket_fd, close_socket)
