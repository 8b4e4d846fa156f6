"""Newline-delimited JSON over asyncio streams, and a JSON-RPC 2.0 connection built on them."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from segue.core.errors import SegueError
from segue.core.json_limits import exceeds_max_depth
from segue.core.messages import Json

MAX_LINE_BYTES = 128 * 2**20  # Pass this as the `limit` of the stream reader.

PARSE_ERROR = -32700
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

_log = logging.getLogger("segue.jsonlines")


class DisconnectedError(SegueError):
    """The peer closed the connection or sent a message that cannot be read."""


class RpcError(SegueError):
    """A JSON-RPC error response, received from the peer or raised by a request handler."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.data = code, data


class JsonLineStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send_message(self, message: object) -> None:
        """Write `message` without blocking. Only `receive_message` reports a closed stream."""
        if not self._writer.is_closing():
            self._writer.write(msgspec.json.encode(message) + b"\n")

    async def receive_message(
        self, on_invalid_line: Callable[[], None] = lambda: None
    ) -> Json | None:
        """Return the next JSON object, or None at end of stream.

        Other non-blank lines, such as a banner, are skipped after calling `on_invalid_line`.
        """
        while line := await self._read_line():
            try:
                message = msgspec.json.decode(line)
            except (ValueError, RecursionError):
                message = None
            if isinstance(message, dict) and not exceeds_max_depth(message):
                return message
            if line.strip():
                on_invalid_line()
        return None

    async def _read_line(self) -> bytes:
        try:
            return await self._reader.readline()
        except ConnectionError:
            return b""
        except ValueError:
            raise DisconnectedError(
                f"a message is too long for the stream's line limit of {MAX_LINE_BYTES >> 20} MiB"
            ) from None


class JsonRpcConnection:
    """One endpoint of a JSON-RPC connection. It receives only while `dispatch_messages` runs."""

    def __init__(
        self,
        stream: JsonLineStream,
        on_request: Callable[[str, Json], Awaitable[Any]],
        on_notification: Callable[[str, Json], None],
    ) -> None:
        """`on_notification` is called in order; each `on_request` call runs in a separate task."""
        self._stream = stream
        self._on_request, self._on_notification = on_request, on_notification
        self._request_ids = itertools.count(1)
        self._pending_replies: dict[int, asyncio.Future[Json | None]] = {}
        self._handler_tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def send_notification(self, method: str, params: Json) -> None:
        self._send_message(method=method, params=params)

    async def send_request(self, method: str, params: Json) -> Any:
        """Call `method` with `params` and return the result.

        Raises `RpcError` for an error response and `DisconnectedError` if the connection closes.
        """
        request_id, reply = next(self._request_ids), None
        if not self._is_closed:
            self._pending_replies[request_id] = asyncio.get_running_loop().create_future()
            try:
                self._send_message(id=request_id, method=method, params=params)
                reply = await self._pending_replies[request_id]
            finally:
                del self._pending_replies[request_id]
        if reply is None:
            raise DisconnectedError(f"the connection closed before the response to {method}")
        if (error := reply.get("error")) is None:
            return reply.get("result")
        error = error if isinstance(error, dict) else {"message": error}
        raise RpcError(
            error.get("code", INTERNAL_ERROR), str(error.get("message")), error.get("data")
        )

    async def dispatch_messages(self, *, should_report_parse_errors: bool = False) -> None:
        """Dispatch messages until the peer closes the connection, then cancel running handlers.

        With `should_report_parse_errors`, an invalid line gets a `PARSE_ERROR` response.
        """

        def on_invalid_line() -> None:
            if should_report_parse_errors:
                self._send_message(
                    id=None, error={"code": PARSE_ERROR, "message": "Not a JSON object."}
                )

        try:
            while (message := await self._stream.receive_message(on_invalid_line)) is not None:
                self._dispatch_message(message)
                if "method" not in message:
                    await asyncio.sleep(0)  # Let the requester resume before the next message.
        finally:
            self._is_closed = True
            for reply in self._pending_replies.values():
                if not reply.done():
                    reply.set_result(None)
            for task in self._handler_tasks:
                task.cancel()
            await asyncio.gather(*self._handler_tasks, return_exceptions=True)

    def _dispatch_message(self, message: Json) -> None:
        method, request_id, params = message.get("method"), message.get("id"), message.get("params")
        params = params if isinstance(params, dict) else {}
        # Request ids of the two peers can collide, so only `method` identifies a request.
        if method is None:
            reply = self._pending_replies.get(request_id) if isinstance(request_id, int) else None
            if reply and not reply.done():
                reply.set_result(message)
        elif request_id is None:
            self._on_notification(str(method), params)
        else:
            task = asyncio.create_task(self._handle_request(request_id, str(method), params))
            self._handler_tasks.add(task)
            task.add_done_callback(self._handler_tasks.discard)

    async def _handle_request(self, request_id: Any, method: str, params: Json) -> None:
        try:
            self._send_message(id=request_id, result=await self._on_request(method, params))
        except RpcError as error:
            data = {} if error.data is None else {"data": error.data}
            self._send_message(
                id=request_id, error={"code": error.code, "message": str(error), **data}
            )
        except Exception as error:
            _log.debug("The handler for %s failed", method, exc_info=True)
            text = str(error) if isinstance(error, SegueError) else repr(error)
            self._send_message(id=request_id, error={"code": INTERNAL_ERROR, "message": text})

    def _send_message(self, **fields: Any) -> None:
        self._stream.send_message({"jsonrpc": "2.0", **fields})
