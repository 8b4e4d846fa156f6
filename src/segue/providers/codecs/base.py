"""The base class and helper functions of the codecs."""

import os
from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec
from msgspec import Raw

from segue.core.messages import ImagePart, Json, ToolResult
from segue.providers.codecs.decoder import Decoder
from segue.providers.http import HttpRequest
from segue.providers.request_view import HistoryConstraints, ProjectedMessage, RequestView
from segue.providers.targets import Target

_ENCODER = msgspec.json.Encoder()
_FIRST_RESPONSES_VERSION = "2025-03"  # earlier Azure API versions have no such endpoint


class Codec:
    decoder_class: ClassVar[type[Decoder]]

    def __init__(self, target: Target) -> None:
        self.target = target
        self.server = target.server
        # Reused, because allocating memory for a long history costs more than the copy.
        self._buffer = bytearray()

    @property
    def history_constraints(self) -> HistoryConstraints:
        raise NotImplementedError

    @property
    def path(self) -> str:
        raise NotImplementedError

    def encode_message(self, message: ProjectedMessage) -> Iterable[Json]:
        """Encode `message` as items of the request's history."""
        raise NotImplementedError

    def build_body(self, view: RequestView) -> Json:
        """Return the request body for `view`. Fields whose value is None are omitted later."""
        raise NotImplementedError

    def build_adjusted_body(self, view: RequestView) -> Json:
        body = omit_none_values(self.build_body(view))
        for path in self.target.omitted_parameters:
            body = _omit_path(body, path)
        return body

    def build_request(self, view: RequestView) -> HttpRequest:
        """Encode `view` as a request. Its body is a buffer that the next call overwrites."""
        _ENCODER.encode_into(self.build_adjusted_body(view), self._buffer)
        headers = self.build_headers() | {"content-type": "application/json"}
        return HttpRequest(self.build_url(self.path), headers, self._buffer)

    def build_url(self, path: str) -> str:
        server, base_url = self.server, self.target.url
        if not server.azure:
            return base_url + path
        version = server.api_version or os.environ.get(server.api_version_env)
        base_url = base_url.removesuffix("/v1").removesuffix("/openai")
        if not version or (server.protocol == "responses" and version < _FIRST_RESPONSES_VERSION):
            return f"{base_url}/openai/v1{path}"
        if path == "/chat/completions":
            path = f"/deployments/{quote_url_segment(self.target.model)}{path}"
        return f"{base_url}/openai{path}?api-version={quote_url_segment(version)}"

    def build_headers(self) -> dict[str, str]:
        """Return the headers that the protocol requires. An `Authorizer` adds the credentials."""
        return {}

    def encode_history(self, messages: Iterable[ProjectedMessage]) -> list[Any]:
        items: list[Raw] = []
        for message in messages:
            if message.encoded_items is None:
                message.encoded_items = [
                    Raw(msgspec.json.encode(item)) for item in self.encode_message(message)
                ]
            items += message.encoded_items
        return items

    def get_output_schema(self, view: RequestView) -> Json | None:
        """Return the schema of `view` if the server can enforce it on this request, else None."""
        support = self.server.structured_output
        is_supported = support == "always" or (support == "without_tools" and not view.tools)
        return view.schema if is_supported else None


def omit_none_values(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _omit_path(fields: Json, path: str) -> Json:
    """Return a copy of `fields` without the dotted `path` and any objects that become empty."""
    key, _, remainder = path.partition(".")
    if remainder and not isinstance(fields.get(key), dict):
        return fields
    return omit_none_values(
        fields | {key: (_omit_path(fields[key], remainder) or None) if remainder else None}
    )


def quote_url_segment(segment: str) -> str:
    from urllib.parse import quote

    return quote(segment, safe="")


def format_data_url(image: ImagePart) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def format_result_text(result: ToolResult) -> str:
    """Return the text of `result`, with an error prefix for protocols that have no error flag."""
    return f"Error: {result.text}" if result.is_error else result.text


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
