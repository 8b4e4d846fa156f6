"""The fake provider, which validates each request and then executes the next scripted step."""

import contextlib
import json
import threading
from collections import deque
from collections.abc import Iterable
from typing import Protocol, Self

from segue.testing import anthropic, chat, errors, gemini, responses
from segue.testing.accounts import FakeAccount, check_limits
from segue.testing.dialects import DIALECTS
from segue.testing.errors import FakeApiError, reject_unless
from segue.testing.frames import ModelResponse, SseFrame, encode_frame, encode_json, truncate_frames
from segue.testing.model_lists import list_models
from segue.testing.routes import EndpointRoute, find_route
from segue.testing.script import Fault, Json, Reply, Request, Responder, Step, count_prompt_tokens
from segue.testing.server import FakeHttpRequest, FakeHttpResponse, LoopbackServer
from segue.testing.signatures import SignatureIssuer

DEFAULT_WINDOW = 200_000
OLLAMA_WINDOW = 131_072
# The exceptions that parsing a structurally invalid body can raise.
MALFORMED_BODY_ERRORS = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


class ProtocolHandler(Protocol):
    """The functions that each protocol's package provides."""

    def validate_request(self, request: Request, issuer: SignatureIssuer) -> None: ...
    def parse_request(self, request: Request) -> None: ...
    def create_response(
        self, request: Request, reply: Reply, issuer: SignatureIssuer
    ) -> ModelResponse: ...
    def create_stream_error(
        self, request: Request, body: Json, sent_frames: list[SseFrame]
    ) -> ModelResponse: ...


PROTOCOL_HANDLERS: dict[str, ProtocolHandler] = {
    "anthropic": anthropic,
    "responses": responses,
    "chat": chat,
    "gemini": gemini,
}


class FakeProvider:
    """A context manager that serves every dialect on one loopback port."""

    key = "fake-key-0123456789abcdefghij"

    def __init__(
        self,
        script: Iterable[Step] | Responder = (),
        window: int | None = None,
        keep_requests: bool = True,
    ) -> None:
        self.window = window
        self.account = FakeAccount()
        self.requests: list[Request] = []
        self.rejections: list[str] = []
        self.models = {name: dialect.models.split() for name, dialect in DIALECTS.items()}
        self._responder = script if callable(script) else None
        self._steps = deque(() if callable(script) else script)
        self._keep_requests = keep_requests
        self._issuer = SignatureIssuer()
        self._loaded_models: set[str] = set()
        self._script_error: BaseException | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._server = LoopbackServer(self._handle_request)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop_serving()
        if self._script_error:
            raise self._script_error

    def url(self, dialect: str, protocol: str | None = None) -> str:
        """Return the base URL of `dialect`, without `/v1` if `protocol` is "anthropic"."""
        if dialect not in DIALECTS:
            raise ValueError(f"unknown dialect {dialect!r}; use one of {', '.join(DIALECTS)}")
        base_path = "" if protocol == "anthropic" else DIALECTS[dialect].base_path
        return f"http://127.0.0.1:{self._server.port}/{dialect}{base_path}"

    def environment(self, *dialects: str) -> dict[str, str]:
        """Return the base URL and API key variables for `dialects` (default: all dialects)."""
        variables = {}
        for name in dialects or DIALECTS:
            variables[f"SEGUE_{name.upper()}_BASE_URL"] = self.url(name)
            if key_variable := DIALECTS[name].key_variable:
                variables[key_variable] = self.key
        return variables

    def script(self, *steps: Step) -> None:
        """Append `steps` to the script. They take precedence over a responder callable."""
        self._steps.extend(steps)

    def change_account(self) -> None:
        """Invalidate all signatures and encrypted reasoning issued so far."""
        self._issuer.account += 1

    def _handle_request(self, http_request: FakeHttpRequest) -> FakeHttpResponse:
        route = find_route(http_request.method, http_request.path)
        default_protocol = DIALECTS.get(route.dialect, DIALECTS["openai"]).protocols[0]
        protocol = route.endpoint if route.endpoint in PROTOCOL_HANDLERS else default_protocol
        request = Request(
            route.dialect, protocol, route.model, http_request.path, http_request.headers
        )
        try:
            if route.endpoint is None:
                raise FakeApiError(f"Not found: {http_request.method} {http_request.path}", 404)
            if route.endpoint not in PROTOCOL_HANDLERS:
                self._authenticate_request(request, route)
                return FakeHttpResponse(
                    encode_json(self._serve_model_endpoint(route, http_request.body))
                )
            return self._execute_step(
                request, self._resolve_step(request, route, http_request.body)
            )
        except FakeApiError as error:
            request.rejection = error.message
            self.rejections.append(error.message)
            return _encode_error(request, error)

    def _authenticate_request(self, request: Request, route: EndpointRoute) -> None:
        headers = request.headers
        scheme, _, token = headers.get("authorization", "").partition(" ")
        key = token if scheme.lower() == "bearer" else ""
        if request.dialect == "google":
            key = headers.get("x-goog-api-key", route.query.get("key", ""))
        elif request.dialect == "azure":
            key = headers.get("api-key", key)
        elif request.protocol == "anthropic":
            key = headers.get("x-api-key", key)
        if DIALECTS[request.dialect].key_variable and key != self.key:
            raise errors.create_invalid_key_error(request.dialect, key)
        if request.dialect == "anthropic":
            reject_unless("anthropic-version" in headers, "anthropic-version: header is required")

    def _get_context_window(self, dialect: str) -> int:
        return self.window or (OLLAMA_WINDOW if dialect == "ollama" else DEFAULT_WINDOW)

    def _serve_model_endpoint(self, route: EndpointRoute, raw_body: bytes) -> Json:
        window = self._get_context_window(route.dialect)
        if route.endpoint == "models":
            return list_models(route.dialect, self.models[route.dialect], window, route.query)
        if route.endpoint == "loaded":
            names = sorted(self._loaded_models)
            return {
                "models": [
                    {"name": name, "model": name, "context_length": window} for name in names
                ]
            }
        body = _parse_body(raw_body)
        reject_unless(isinstance(body.get("model"), str), "model is required")
        reject_unless(
            not body.get("prompt"), "The fake /api/generate only loads models; omit `prompt`."
        )
        self._load_model(body["model"])
        return {"model": body["model"], "response": "", "done": True, "done_reason": "load"}

    def _load_model(self, model: str) -> None:
        self._loaded_models.add(model if ":" in model else f"{model}:latest")

    def _resolve_step(
        self, request: Request, route: EndpointRoute, raw_body: bytes
    ) -> Reply | Fault:
        """Validate and record `request`, and return the next step.

        A callable step runs outside `_lock`.
        """
        request.size = len(raw_body)
        with self._lock:
            try:
                self._validate_request(request, route, raw_body)
            finally:
                if not self._keep_requests:
                    self.requests.clear()
                self.requests.append(request)
            step = self._steps.popleft() if self._steps else self._responder
        if step is None:
            raise FakeApiError(
                "The fake provider's script is exhausted: no step remains for this request."
            )
        try:
            outcome = step(request) if callable(step) else step
            if not isinstance(outcome, Reply | Fault):
                raise TypeError(f"a step must return a Reply or a Fault, not {outcome!r}")
        except BaseException as error:  # pytest's failures are not Exceptions
            self._script_error = self._script_error or error
            raise FakeApiError(f"The fake provider's script raised {error!r}") from error
        return outcome

    def _validate_request(self, request: Request, route: EndpointRoute, raw_body: bytes) -> None:
        handler = PROTOCOL_HANDLERS[request.protocol]
        request.body = _parse_body(raw_body)
        request.model = route.model or str(request.body.get("model", ""))
        request.stream = route.is_streaming or request.body.get("stream") is True
        try:
            try:
                self._authenticate_request(request, route)
                handler.validate_request(request, self._issuer)
            except FakeApiError:
                with contextlib.suppress(*MALFORMED_BODY_ERRORS):
                    handler.parse_request(request)
                raise
            handler.parse_request(request)
            request.tokens = count_prompt_tokens(request)
            check_limits(request, self.account)
        except MALFORMED_BODY_ERRORS as error:
            raise FakeApiError(f"The request body has an invalid structure: {error!r}") from error
        window = self._get_context_window(request.dialect)
        if request.dialect == "ollama":
            self._load_model(request.model)
            request.truncated = request.tokens > window
            request.tokens = min(request.tokens, window)
        elif self.window and request.tokens > window:
            raise errors.create_overflow_error(request, window)

    def _execute_step(self, request: Request, step: Reply | Fault) -> FakeHttpResponse:
        handler = PROTOCOL_HANDLERS[request.protocol]
        if isinstance(step, Reply):
            return _encode_response(request, handler.create_response(request, step, self._issuer))
        match step.kind:
            case "rate_limit":
                return _encode_error(request, errors.create_rate_limit_error(request, step))
            case "quota":
                return _encode_error(request, errors.create_quota_error(request, step))
            case "overloaded":
                return _encode_error(request, errors.create_overloaded_error(request))
            case "overflow":
                return _encode_error(
                    request,
                    errors.create_overflow_error(
                        request, self._get_context_window(request.dialect)
                    ),
                )
            case "empty":
                return self._execute_step(request, Reply())
        response = handler.create_response(request, step.after or Reply(), self._issuer)
        response.frames = truncate_frames(response.frames)
        if step.kind == "stream_error":
            body = errors.create_error_body(request, errors.create_overloaded_error(request))
            return _encode_response(
                request, handler.create_stream_error(request, body, response.frames)
            )
        http_response = _encode_response(request, response)
        http_response.interruption = step.kind
        return http_response


def _parse_body(raw_body: bytes) -> Json:
    try:
        body = json.loads(raw_body.decode())
        if b"\\ud" in raw_body or b"\\uD" in raw_body:
            json.dumps(body, ensure_ascii=False).encode()  # fails on an unpaired surrogate
    except (ValueError, RecursionError) as error:
        raise FakeApiError(f"The request body is not valid JSON: {error}") from None
    reject_unless(isinstance(body, dict), "The request body is not a JSON object.")
    return dict(body)


def _encode_response(request: Request, response: ModelResponse) -> FakeHttpResponse:
    if not request.stream:
        return FakeHttpResponse(encode_json(response.body))
    if request.protocol == "gemini" and "alt=sse" not in request.path:
        return FakeHttpResponse(encode_json([frame.data for frame in response.frames]))
    return FakeHttpResponse([encode_frame(frame, request.protocol) for frame in response.frames])


def _encode_error(request: Request, error: FakeApiError) -> FakeHttpResponse:
    headers = dict(error.headers)
    if request.dialect == "anthropic":
        headers["x-should-retry"] = "true" if error.status >= 429 else "false"
    if request.dialect == "deepseek":
        headers["content-type"] = "application/octet-stream"
    return FakeHttpResponse(
        encode_json(errors.create_error_body(request, error)), error.status, headers
    )
