"""A minimal threaded HTTP/1.1 server on loopback that shuts down without a polling delay."""

import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any, Literal


@dataclass
class FakeHttpRequest:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


@dataclass
class FakeHttpResponse:
    body: bytes | list[bytes]  # a list is streamed
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    interruption: Literal["cut", "silence"] | None = None


class LoopbackServer:
    def __init__(self, handle_request: Callable[[FakeHttpRequest], FakeHttpResponse]) -> None:
        self.handle_request = handle_request
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port: int = self._listener.getsockname()[1]
        self._is_stopping = False
        self._connections: set[socket.socket] = set()
        self._accept_thread = threading.Thread(target=self._accept_connections, daemon=True)
        self._accept_thread.start()

    def stop_serving(self) -> None:
        self._is_stopping = True
        # Closing a socket does not wake a thread that waits in accept; a connection does.
        with socket.create_connection(("127.0.0.1", self.port)):
            self._accept_thread.join()
        self._listener.close()
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self) -> None:
        while not self._is_stopping:
            with contextlib.suppress(ConnectionError):
                connection, address = self._listener.accept()
                self._connections.add(connection)
                threading.Thread(
                    target=self._serve_connection, args=(connection, address), daemon=True
                ).start()

    def _serve_connection(self, connection: socket.socket, address: Any) -> None:
        # A client may disconnect at any time.
        with connection, contextlib.suppress(OSError):
            _RequestHandler(connection, address, self)  # type: ignore[arg-type]
        self._connections.discard(connection)


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: LoopbackServer  # type: ignore[assignment]

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = headers.get("content-length", "0")
        if "transfer-encoding" in headers or not length.isdecimal():
            self.send_error(411)
            return
        body = self.rfile.read(int(length))
        if len(body) < int(length):
            raise ConnectionResetError(f"received {len(body)} of {length} request body bytes")
        response = self.server.handle_request(
            FakeHttpRequest(self.command, self.path, headers, body)
        )
        if isinstance(response.body, list):
            self._write_stream(response, response.body)
        elif response.interruption != "silence":
            self._write_headers(
                response, "application/json", "content-length", str(len(response.body))
            )
            end_offset = len(response.body) // 2 if response.interruption else None
            self.wfile.write(response.body[:end_offset])
        if response.interruption == "silence":
            self.close_connection = True
            while self.connection.recv(4096):
                pass

    def do_GET(self) -> None:
        self.do_POST()

    def _write_stream(self, response: FakeHttpResponse, chunks: list[bytes]) -> None:
        self._write_headers(response, "text/event-stream", "transfer-encoding", "chunked")
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        # A truncated stream is still valid HTTP; only the protocol's terminal event is missing.
        if response.interruption != "silence":
            self.wfile.write(b"0\r\n\r\n")

    def _write_headers(
        self, response: FakeHttpResponse, content_type: str, framing_header: str, framing_value: str
    ) -> None:
        headers = {"content-type": content_type, framing_header: framing_value, **response.headers}
        if response.interruption:
            headers["connection"] = "close"
        self.send_response_only(response.status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass
