"""The HTTP client that sends requests to one model provider and decodes its replies."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from segue.config.credentials import CredentialStore
from segue.core.entries import MessageEntry
from segue.core.errors import ProviderError
from segue.core.traces import RateLimitWindow
from segue.host.secrets import mask_values
from segue.providers.auth import create_authorizer, get_custom_headers
from segue.providers.codecs import create_codec
from segue.providers.codecs.decoder import Delta
from segue.providers.error_classification import classify_http_error
from segue.providers.http import ConnectionPool, HttpRequest, HttpResponse, TransportError
from segue.providers.rate_limits import parse_rate_limit_headers
from segue.providers.request_view import RequestView
from segue.providers.targets import Target

_DRAIN_TIMEOUT_SECONDS = 2  # after a reply's end marker, to read usage and allow connection reuse
_KEEP_ALIVE_TIMEOUT_FACTOR = 12  # times the idle timeout: long reasoning may send only keep-alives
_MAX_ERROR_BYTES = 64 * 1024
_MAX_LISTING_BYTES = 32 * 2**20

_log = logging.getLogger("segue.http")


class ProviderClient:
    """Encodes, authorizes and sends the requests for one target, and decodes the responses."""

    def __init__(
        self, target: Target, credentials: CredentialStore, idle_timeout_seconds: float
    ) -> None:
        self.target = target
        self.codec = create_codec(target)
        self.rate_limit_windows: list[RateLimitWindow] = []  # from the most recent response
        self._keep_alive_timeout_seconds = idle_timeout_seconds * _KEEP_ALIVE_TIMEOUT_FACTOR
        self._credentials = credentials
        self._authorizer = create_authorizer(target.server, credentials)
        self._connection_pool = ConnectionPool(target.url, idle_timeout_seconds)

    def set_target(self, target: Target) -> None:
        """Encode requests for `target`, which must have the same URL and protocol."""
        if target != self.target:
            self.target, self.codec = target, create_codec(target)

    async def request_reply(
        self, view: RequestView, on_delta: Callable[[Delta], None]
    ) -> MessageEntry:
        """Send `view` once, pass each delta to `on_delta`, and return the reply.

        Raise `ProviderError` if the reply is incomplete.
        """
        decoder = self.codec.decoder_class()
        try:
            async with (
                self._send_request(self.codec.build_request(view)) as response,
                asyncio.timeout(None) as drain_timeout,
            ):
                event_count, last_event_time = 0, time.monotonic()
                while chunk := await response.read_chunk():
                    for delta in decoder.feed(chunk):
                        on_delta(delta)
                    if decoder.event_count > event_count:
                        event_count, last_event_time = decoder.event_count, time.monotonic()
                    elif time.monotonic() - last_event_time > self._keep_alive_timeout_seconds:
                        timeout = self._keep_alive_timeout_seconds
                        raise TransportError(f"the server sent only keep-alives for {timeout:g} s")
                    if decoder.has_ended and drain_timeout.when() is None:
                        drain_timeout.reschedule(
                            asyncio.get_running_loop().time() + _DRAIN_TIMEOUT_SECONDS
                        )
        except (TransportError, TimeoutError):
            if not decoder.has_ended:  # a connection error after the end marker is harmless
                raise
        with self._mask_errors():
            try:
                deltas, reply = decoder.close()
            except ProviderError as error:
                # A stream without its end marker was truncated in transit.
                error.is_outage |= error.kind == "transient" and not decoder.has_ended
                raise
        for delta in deltas:
            on_delta(delta)
        return replace(reply, origin=self.target.origin, prefix=view.digest)

    async def request_json(self, url: str, body: object = None) -> Any:
        """GET `url`, or POST `body` to it, with authorization; return the decoded JSON response."""
        encoded_body = None if body is None else msgspec.json.encode(body)
        request = HttpRequest(url, self.codec.build_headers(), encoded_body)
        async with self._send_request(request) as response:
            try:
                return msgspec.json.decode(await response.read_body(_MAX_LISTING_BYTES))
            except (ValueError, RecursionError):
                message = f"the response body is not JSON (HTTP status {response.status})"
                raise ProviderError("rejected", message) from None

    async def close(self) -> None:
        await self._connection_pool.close()

    @contextlib.asynccontextmanager
    async def _send_request(self, request: HttpRequest) -> AsyncIterator[HttpResponse]:
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("> %s (%d bytes)", _strip_userinfo(request.url), len(request.body or b""))
        with self._mask_errors():
            async with self._connection_pool.send_request(
                await self._authorize_request(request)
            ) as response:
                headers = response.headers
                _log.debug("< %d %s", response.status, headers.get("content-type", ""))
                if windows := parse_rate_limit_headers(headers):
                    self.rate_limit_windows = windows
                if response.status >= 300:
                    raise await self._read_error(request.url, response)
                yield response

    async def _authorize_request(self, request: HttpRequest) -> HttpRequest:
        """Add the server's custom headers to the encoded `request`, then authorize it."""
        headers = request.headers | get_custom_headers(self.target.server, self._credentials)
        if content_type := request.headers.get("content-type"):
            headers["content-type"] = content_type  # describes the body, so it is not configurable
        return await self._authorizer.authorize_request(replace(request, headers=headers))

    async def _read_error(self, url: str, response: HttpResponse) -> ProviderError:
        """Read and classify the error `response` to a request for `url`."""
        status, headers = response.status, response.headers
        body = await response.read_body(_MAX_ERROR_BYTES)
        error = classify_http_error(status, headers, body[:_MAX_ERROR_BYTES])
        if error.kind == "rejected" and (status < 400 or status == 404):
            error.args = (f"{error}. {_format_url_hint(url, headers)}",)
        if status == 500 and self.target.is_local:
            error.is_outage = False  # a template or memory error, which recurs
        return error

    @contextlib.contextmanager
    def _mask_errors(self) -> Iterator[None]:
        """Mask credentials in a `ProviderError`, because some providers echo a rejected key."""
        try:
            yield
        except ProviderError as error:
            headers = get_custom_headers(self.target.server, self._credentials)
            secret_values = [*self._authorizer.get_secret_values(), *headers.values()]
            error.args = (mask_values(str(error), secret_values),)
            raise


def _format_url_hint(url: str, headers: dict[str, str]) -> str:
    if location := headers.get("location"):
        return f"Redirects are not followed; set the server's URL to match {location[:200]}"
    safe_url = _strip_userinfo(url)
    return f"Check the server's URL, which often ends in /v1; the request went to {safe_url}"


def _strip_userinfo(url: str) -> str:
    return re.sub(r"//[^/]*@", "//", url)  # the userinfo may contain a password
