"""The HTTP transport. No other module imports pyreqwest."""

import asyncio
import os
import re
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import timedelta

from msgspec import Struct
from pyreqwest.bytes import Bytes
from pyreqwest.client import Client, ClientBuilder
from pyreqwest.http import Url
from pyreqwest.response import Response as _RawResponse

from segue.core.errors import ProviderError, ToolError
from segue.version import __version__

_CONNECT_TIMEOUT_SECONDS = 15
_MAX_BUFFERED_CHUNKS, _MAX_BUFFERED_BYTES = 256, 2**18  # read-ahead limits
_LOOPBACK_URL_PATTERN = r"(https?)://(localhost|127\.0\.0\.1|\[::1])(:\d+)?(/|$)"
_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")
_CA_HINT = "Set SSL_CERT_FILE to a PEM file that includes the CA of the server, or of your proxy."
_CERTIFICATE_HINTS = {
    "CaUsedAsEndEntity": "A CA certificate is not a valid server certificate. Issue one with "
    "`-addext basicConstraints=CA:FALSE` and a subjectAltName, and set SSL_CERT_FILE to it.",
    "not valid for name": "Use a host name in the server's URL that the certificate lists.",
    "expired": "Renew the certificate, or correct the system clock.",
}

# The base URLs that have responded in this process. A failure to connect to one is an outage.
_reached_urls: set[str] = set()


class TransportError(ProviderError):
    """A connection failure or timeout, as opposed to an error response from the provider."""

    def __init__(self, message: str, *, is_unreachable: bool = False) -> None:
        hint = "Check the server's URL, and that it is running." if is_unreachable else ""
        super().__init__(
            "transient",
            message,
            is_outage=not is_unreachable,
            is_unreachable=is_unreachable,
            hint=hint,
        )


class HttpRequest(Struct, frozen=True):
    url: str
    headers: dict[str, str]
    body: bytes | bytearray | None = None  # None selects GET, otherwise POST


class HttpResponse:
    """A streamed response. A task reads ahead, so that chunks are decoded in batches."""

    def __init__(self, raw_response: _RawResponse) -> None:
        self.status = raw_response.status
        self._raw_response = raw_response
        self._buffered_chunks: list[Bytes] = []
        self._buffered_bytes = 0
        self._data_event, self._drain_event = asyncio.Event(), asyncio.Event()
        self._is_open = True
        self._read_task = asyncio.create_task(self._prefetch_chunks())

    @property
    def headers(self) -> dict[str, str]:
        return {name.lower(): value for name, value in self._raw_response.headers.items()}

    async def read_chunk(self) -> bytes:
        """Return the bytes received since the last call, or b"" at the end of the body."""
        _raise_if_cancelled()
        while not (self._buffered_bytes or self._read_task.done()):
            self._data_event.clear()
            await self._data_event.wait()
        content = b"".join(self._buffered_chunks)
        self._buffered_chunks, self._buffered_bytes = [], 0
        self._drain_event.set()
        if not content:
            self._read_task.result()
        return content

    async def read_body(self, max_bytes: int) -> bytes:
        """Read the body until it ends or the total size exceeds `max_bytes`, in whole chunks."""
        body = bytearray()
        while len(body) <= max_bytes and (chunk := await self.read_chunk()):
            body += chunk
        return bytes(body)

    async def aclose(self) -> None:
        self._is_open = False  # pyreqwest may drop the cancellation
        if self._read_task.cancel():
            await asyncio.gather(self._read_task, return_exceptions=True)
        else:
            self._read_task.exception()  # otherwise asyncio logs it as never retrieved

    async def _prefetch_chunks(self) -> None:
        reader = self._raw_response.body_reader
        try:
            while self._is_open and (chunk := await reader.read_chunk()) is not None:
                self._buffered_chunks.append(chunk)
                self._buffered_bytes += len(chunk)
                self._data_event.set()
                if self._is_open and (
                    len(self._buffered_chunks) >= _MAX_BUFFERED_CHUNKS
                    or self._buffered_bytes > _MAX_BUFFERED_BYTES
                ):
                    self._drain_event.clear()
                    await self._drain_event.wait()
                elif len(self._buffered_chunks) > 1:
                    # Under load, yield so that pyreqwest's thread refills its two-chunk queue. An
                    # empty queue costs an event loop iteration, several times the cost of a chunk.
                    os.sched_yield()
        finally:
            self._data_event.set()


class ConnectionPool:
    """A pool of keep-alive connections to one server."""

    def __init__(self, url: str, idle_timeout_seconds: float) -> None:
        self._url, self._idle_timeout_seconds = url, idle_timeout_seconds
        self._client: Client | None = None
        # Loading the system's certificates takes 10 ms and does not need the GIL.
        self._preload_thread = threading.Thread(target=self._preload_client)
        self._preload_thread.start()

    @asynccontextmanager
    async def send_request(self, request: HttpRequest) -> AsyncIterator[HttpResponse]:
        self._preload_thread.join()
        try:
            self._client = self._client or self._build_client()
            builder = self._client.request("GET" if request.body is None else "POST", request.url)
            builder = builder.headers(request.headers).streamed_read_buffer_limit(0)
            if request.body is not None:
                builder = builder.body_bytes(request.body)
            async with (
                builder.build_streamed() as raw_response,
                aclosing(HttpResponse(raw_response)) as response,
            ):
                _reached_urls.add(self._url)
                yield response
            _raise_if_cancelled()
        except Exception as error:
            if failure := self._convert_error(error):
                raise failure from None
            raise

    async def close(self) -> None:
        self._preload_thread.join()
        if self._client:
            await self._client.close()
            self._client = None

    def _preload_client(self) -> None:
        with suppress(Exception):  # `send_request` retries and reports the error
            self._client = self._build_client()

    def _build_client(self) -> Client:
        builder = _create_client_builder().read_timeout(
            timedelta(seconds=self._idle_timeout_seconds)
        )
        # A proxy cannot reach this machine's loopback interface, and must not see the traffic.
        if is_loopback := bool(re.match(_LOOPBACK_URL_PATTERN, self._url)):
            builder = builder.no_proxy()
        proxies = () if is_loopback else (os.environ.get(name, "") for name in _PROXY_VARIABLES)
        # With no TLS to the server or a proxy, and no redirect, no certificate is ever verified.
        # This skips loading the CA store, which takes time and may not exist.
        uses_tls = any(url.strip().lower().startswith("https") for url in (self._url, *proxies))
        return builder.danger_accept_invalid_certs(not uses_tls).build()

    def _convert_error(self, error: Exception) -> ProviderError | None:
        from pyreqwest import exceptions

        if not isinstance(error, exceptions.PyreqwestError):
            return None
        cause = _get_root_cause(error)
        if isinstance(error, exceptions.BuilderError):
            hint = _CA_HINT if "certificate" in cause else ""
            return ProviderError("rejected", f"cannot send a request: {cause}", hint=hint)
        message = f"the connection to {_format_host(self._url)} failed: {cause}"
        if "certificate" in cause:
            hints = (text for name, text in _CERTIFICATE_HINTS.items() if name in cause)
            return ProviderError(
                "transient", message, is_retryable=False, hint=next(hints, _CA_HINT)
            )
        is_connect_error = isinstance(
            error, exceptions.ConnectError | exceptions.ConnectTimeoutError
        )
        if is_connect_error or "invalid HTTP" in cause:
            return TransportError(message, is_unreachable=self._url not in _reached_urls)
        if isinstance(error, exceptions.RequestTimeoutError):
            limit = f"idle_timeout_seconds={self._idle_timeout_seconds:g}"
            return TransportError(f"no data from the server within {limit}")
        return TransportError(message)


class FetchedPage(Struct, frozen=True):
    status: int
    headers: dict[str, str]
    body: bytes
    is_truncated: bool


async def fetch_page(url: str, *, address: str, max_bytes: int, timeout: float) -> FetchedPage:
    """GET `url` from the IP `address` that the caller has validated, bypassing DNS and proxies."""
    from pyreqwest.exceptions import PyreqwestError

    try:
        parsed_url = Url(url)
        if not parsed_url.domain and (parsed_url.host_str or "").strip("[]") != address:
            raise ToolError(f"Could not fetch {url}: write the IP address as {address}.")
        builder = _create_client_builder().no_proxy().resolve(parsed_url.host_str or "", address, 0)
        builder = builder.danger_accept_invalid_certs(
            parsed_url.scheme == "http"
        )  # needs no CA store
        async with (
            asyncio.timeout(timeout),
            builder.build() as client,
            client.get(url).build_streamed() as raw_response,
            aclosing(HttpResponse(raw_response)) as response,
        ):
            body = await response.read_body(max_bytes)
            return FetchedPage(
                response.status, response.headers, body[:max_bytes], len(body) > max_bytes
            )
    except TimeoutError:
        raise ToolError(f"Could not fetch {url} within {timeout:g} s.") from None
    except (PyreqwestError, ValueError) as error:
        raise ToolError(f"Could not fetch {url}: {_get_root_cause(error)}.") from None


def _raise_if_cancelled() -> None:
    """Raise `CancelledError` if the current task has a pending cancellation.

    pyreqwest drops a cancellation that arrives just as the awaited operation completes.
    """
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


def _create_client_builder() -> ClientBuilder:
    # A redirect would forward provider-specific key headers to another host.
    return (
        ClientBuilder()
        .follow_redirects(False)
        .user_agent(f"segue/{__version__}")
        .connect_timeout(timedelta(seconds=_CONNECT_TIMEOUT_SECONDS))
    )


def _format_host(url: str) -> str:
    parsed_url = Url(url)
    return f"{parsed_url.host_str}:{parsed_url.port_or_known_default}"


def _get_root_cause(error: Exception) -> str:
    causes = (getattr(error, "details", None) or {}).get("causes")
    return str(causes[-1]["message"] if causes else error)
