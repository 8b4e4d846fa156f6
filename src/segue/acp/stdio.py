"""Standard input and output as asyncio streams reserved for the protocol."""

import asyncio
import contextlib
import os
import stat
from collections.abc import AsyncIterator, Callable

from segue.core.errors import UsageError
from segue.host.jsonrpc import MAX_LINE_BYTES

_CLOSE_TIMEOUT_SECONDS = 2

# The reader, the writer, and a callback that closes the input as a client disconnect would.
StdioStreams = tuple[asyncio.StreamReader, asyncio.StreamWriter, Callable[[], None]]


@contextlib.asynccontextmanager
async def open_stdio_streams() -> AsyncIterator[StdioStreams]:
    """Yield streams for the original stdin and stdout.

    File descriptor 0 is redirected to /dev/null and 1 to stderr, so that tools and child processes
    cannot corrupt the protocol.
    """
    if any(stat.S_IFMT(os.fstat(fd).st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK) for fd in (0, 1)):
        raise UsageError(
            "`segue acp` requires pipes or sockets as stdin and stdout, and is started by an "
            "editor. Add it to the editor's agent servers."
        )
    stdin_file, stdout_file = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(null_fd := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(null_fd)
    os.dup2(2, 1)

    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(MAX_LINE_BYTES)
    read_transport, _ = await loop.connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), stdin_file
    )
    write_transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), stdout_file
    )
    writer = asyncio.StreamWriter(write_transport, protocol, None, loop)
    try:
        yield reader, writer, read_transport.close
    finally:
        read_transport.close()
        writer.close()
        with contextlib.suppress(OSError):  # Includes TimeoutError.
            await asyncio.wait_for(writer.wait_closed(), _CLOSE_TIMEOUT_SECONDS)
