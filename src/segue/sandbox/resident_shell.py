"""A resident shell that runs commands sequentially inside one sandbox instance.

The shell has the same restrictions as its commands, so compromising it grants no extra access. It
runs one command at a time, so killing it terminates only that command and its descendants.
"""

import asyncio
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress

from segue.host.processes import list_children, list_descendants, send_signal
from segue.sandbox.policy import SandboxError, SandboxLaunchSpec

OutputSink = Callable[[bytes], None]

KILLED_EXIT_CODE = 128 + signal.SIGKILL

# Without a PID namespace, this kills all descendants when segue exits for any reason.
_WATCHDOG_SCRIPT = """(
  trap '' TERM INT HUP QUIT
  read _ <&2
  for _ in $ROUNDS; do for _ in $ROUNDS; do
    read me _ _ parent _ </proc/self/stat && [ "$parent" = $$ ] || break 2
    read all <"/proc/$$/task/$$/children"
    for pid in $all; do [ "$pid" = "$me" ] || kill -KILL "$pid"; done
    [ "$all" = "$me" ] && break 2
    sleep 0.01
  done; done
  kill -KILL 0
) >/dev/null &
""".replace("$ROUNDS", "0 1 2 3 4 5 6 7 8 9")
# The shell survives `kill 0` from a command, and adopts orphans until the watchdog finishes.
_SETUP_SCRIPT = 'trap : TERM INT HUP QUIT PIPE; trap wait EXIT; exec 2>/dev/null; echo "ready $!"\n'

_START_TIMEOUT_SECONDS = 10
_GRACE_SECONDS = 0.3  # Between SIGTERM and SIGKILL, so that git can remove its lock file.
_PIPE_NAME = "out"


class ResidentShell:
    def __init__(
        self,
        key: Hashable,
        pipe_directory: str,
        launch_spec: SandboxLaunchSpec,
        env: Mapping[str, str],
    ) -> None:
        """Spawn the shell. `pipe_directory` must be empty, and is removed by `kill_processes`."""
        self.key = key
        self._pipe_directory = pipe_directory
        self._sandbox_pipe_directory = launch_spec.pipe_directory or pipe_directory
        self._sinks_by_descriptor: dict[int, OutputSink] = {}
        self._write_descriptors: list[int] = []
        self._watchdog_pid = 0
        self._mount_table = b""
        self._loop = asyncio.get_running_loop()
        os.mkfifo(os.path.join(pipe_directory, _PIPE_NAME), 0o600)
        # Use sockets, because a command could reopen a pipe through /proc.
        self._control_socket, control_socket = socket.socketpair()
        self._liveness_socket, liveness_socket = socket.socketpair()
        self._control_socket.setblocking(False)
        self._liveness_socket.setblocking(False)
        with control_socket, liveness_socket:
            self._process = subprocess.Popen(
                [*launch_spec.prefix, "/bin/sh", "-s"],
                stdin=control_socket.fileno(),
                stdout=control_socket.fileno(),
                stderr=liveness_socket.fileno(),
                env=env,
                cwd=os.sep,
                pass_fds=launch_spec.descriptors,
                start_new_session=True,  # Without a terminal, password prompts fail immediately.
            )
        self._shell_pid = self._process.pid

    async def initialize_shell(self, *, has_pid_namespace: bool) -> None:
        try:
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                response = await self._send_script(
                    _SETUP_SCRIPT if has_pid_namespace else _WATCHDOG_SCRIPT + _SETUP_SCRIPT
                )
        except TimeoutError:
            response = b""
        if not response.startswith(b"ready"):
            reason = "no output on stderr"
            with suppress(OSError):
                reason = self._liveness_socket.recv(4096).decode(errors="replace").strip() or reason
            raise SandboxError(f"the sandbox shell did not start: {reason}")
        if not has_pid_namespace:
            self._watchdog_pid = int(response.split()[1])
        elif child_pids := list_children(self._process.pid):
            self._shell_pid = child_pids[0]
        else:
            raise SandboxError("the kernel does not provide /proc/PID/task/TID/children")
        self._mount_table = self._read_mounts()

    async def run(
        self, argv: Sequence[str], directory: str, env: Mapping[str, str], sink: OutputSink
    ) -> int:
        """Run `argv` in `directory` and return its exit code.

        Background processes continue to write to `sink`. stdout and stderr share one pipe, which
        preserves the order of writes.
        """
        path = os.path.join(self._pipe_directory, _PIPE_NAME)
        read_descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._sinks_by_descriptor[read_descriptor] = sink
        self._write_descriptors.append(os.open(path, os.O_WRONLY))  # Prevents EOF before the start.
        self._loop.add_reader(read_descriptor, self._read_chunk, read_descriptor)
        pipe_path = _quote_word(os.path.join(self._sandbox_pipe_directory, _PIPE_NAME))
        steps = [f"exec </dev/null >{pipe_path} 2>&1", f"cd {_quote_word(directory)}"]
        steps += [f"export {_quote_word(f'{name}={value}')}" for name, value in env.items()]
        steps.append("exec " + " ".join(map(_quote_word, argv)))
        response = await self._send_script(f"({' && '.join(steps)}); echo $?\n")
        if not response.strip().isdigit():
            self.kill_processes()
            return KILLED_EXIT_CODE
        self._drain_output()
        return int(response)

    @property
    def is_closed(self) -> bool:
        return self._control_socket.fileno() < 0

    @property
    def has_running_processes(self) -> bool:
        """Whether any process that a command started is still running."""
        if self.is_closed:
            return False
        return bool(self._sinks_by_descriptor) or any(
            pid != self._watchdog_pid for pid in list_children(self._shell_pid)
        )

    @property
    def is_reusable(self) -> bool:
        """Whether the shell is running with all its mounts; replacing a file detaches its mount."""
        return self._process.poll() is None and self._read_mounts() == self._mount_table

    async def terminate_processes(self) -> None:
        """Send SIGTERM to all processes, then SIGKILL to those that outlast `_GRACE_SECONDS`."""
        try:
            if self._process.poll() is None:
                send_signal(
                    list_descendants(self._shell_pid) or [-self._process.pid], signal.SIGTERM
                )
                deadline = time.monotonic() + _GRACE_SECONDS
                self._drain_output()
                while self.has_running_processes and time.monotonic() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
        finally:
            self.kill_processes()

    def kill_processes(self) -> None:
        if self.is_closed:
            return
        if self._process.poll() is None:
            # Orphans are reparented to the shell, so repeat until no descendant remains.
            deadline = time.monotonic() + 1
            while (
                remaining_pids := list_descendants(self._process.pid)
            ) and time.monotonic() < deadline:
                send_signal(remaining_pids, signal.SIGKILL)
                time.sleep(0.0005)
            send_signal([-self._process.pid], signal.SIGKILL)
            self._process.wait()
        self._drain_output()
        for read_descriptor in list(self._sinks_by_descriptor):
            self._close_reader(read_descriptor)
        self._control_socket.close()
        self._liveness_socket.close()
        with suppress(OSError):
            os.unlink(os.path.join(self._pipe_directory, _PIPE_NAME))
            os.rmdir(self._pipe_directory)

    async def _send_script(self, script: str) -> bytes:
        """Send `script` and return the response line, which is incomplete if the shell exited."""
        response = b""
        with suppress(ConnectionError):
            await self._loop.sock_sendall(self._control_socket, os.fsencode(script))
            while b"\n" not in response and (
                chunk := await self._loop.sock_recv(self._control_socket, 64)
            ):
                response = response[-64:] + chunk
        return response

    def _drain_output(self) -> None:
        while self._write_descriptors:
            os.close(self._write_descriptors.pop())
        for read_descriptor in list(self._sinks_by_descriptor):
            for _ in range(17):  # Exceeds the pipe capacity, but bounds an endless writer.
                if not self._read_chunk(read_descriptor):
                    break

    def _read_chunk(self, read_descriptor: int) -> bool:
        try:
            chunk = os.read(read_descriptor, 65536)
        except BlockingIOError:
            return False
        if chunk:
            self._sinks_by_descriptor[read_descriptor](chunk)
        else:
            self._close_reader(read_descriptor)
        return bool(chunk)

    def _close_reader(self, read_descriptor: int) -> None:
        self._loop.remove_reader(read_descriptor)
        del self._sinks_by_descriptor[read_descriptor]
        os.close(read_descriptor)

    def _read_mounts(self) -> bytes:
        if self._shell_pid == self._process.pid:
            return b""  # The shell shares segue's mount namespace.
        with (
            suppress(OSError),
            open(f"/proc/{self._shell_pid}/mountinfo", "rb", buffering=0) as file,
        ):
            return file.readall()
        return b""


def _quote_word(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"
