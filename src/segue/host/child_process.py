"""A child process that exchanges JSON lines. Its process tree terminates when segue exits."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence

from segue.host.jsonrpc import MAX_LINE_BYTES, JsonLineStream
from segue.host.supervisor import build_supervised_argv

_GRACE_SECONDS = 2  # Time for the process to save its state after its stdin closes.
_STDERR_TAIL_BYTES = 4096


class ChildProcess:
    def __init__(self, process: asyncio.subprocess.Process, liveness_fd: int) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self.stream = JsonLineStream(process.stdout, process.stdin)
        self._process, self._stdin = process, process.stdin
        self._liveness_pipe = os.fdopen(liveness_fd, "wb")
        self._stderr_tail = b""
        self._drain_task = asyncio.create_task(self._drain_stderr(process.stderr))

    @classmethod
    async def start_process(
        cls, argv: Sequence[str], directory: str, env: Mapping[str, str]
    ) -> "ChildProcess":
        read_fd, write_fd = os.pipe()
        try:
            process = await asyncio.create_subprocess_exec(
                *build_supervised_argv(argv, read_fd),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                cwd=directory,
                env=env,
                pass_fds=[read_fd],
                start_new_session=True,  # Only segue receives Ctrl-C.
                limit=MAX_LINE_BYTES,
            )
        except BaseException:
            os.close(write_fd)
            raise
        finally:
            os.close(read_fd)
        return cls(process, write_fd)

    @property
    def exit_code(self) -> int | None:
        """The exit code, or None while the process is running."""
        return self._process.returncode

    @property
    def stderr_tail(self) -> str:
        """The last bytes that the process wrote to stderr, decoded."""
        return self._stderr_tail.decode(errors="replace").strip()

    async def close(self, *, is_graceful: bool = True) -> None:
        self._stdin.close()
        try:
            # In a cancelled task on Python 3.11.2, asyncio.timeout(0) raises CancelledError.
            if is_graceful:
                await self._wait_for_exit(_GRACE_SECONDS)
        finally:
            self._liveness_pipe.close()
        await self._wait_for_exit(_GRACE_SECONDS)

    async def _wait_for_exit(self, timeout_seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._process.wait()
                await asyncio.shield(self._drain_task)

    async def _drain_stderr(self, stderr: asyncio.StreamReader) -> None:
        while chunk := await stderr.read(2**16):
            self._stderr_tail = (self._stderr_tail + chunk)[-_STDERR_TAIL_BYTES:]
