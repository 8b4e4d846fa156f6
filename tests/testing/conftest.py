import base64
import http.client
import io
import json
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from PIL import Image

from segue.testing import FakeProvider, Reply


class RawResponse(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        lines = self.text.replace("\r", "").split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


class RawClient:
    """An HTTP client that sends literal request bodies to the fake provider."""

    def __init__(self, fake):
        self.fake = fake

    def open_connection(self):
        return http.client.HTTPConnection(urlsplit(self.fake.url("openai")).netloc, timeout=10)

    def start_request(self, connection, path, body=None, headers=None):
        key = self.fake.key
        default_headers = {"authorization": f"Bearer {key}", "x-goog-api-key": key}
        headers = {**default_headers, "anthropic-version": "2023-06-01", **(headers or {})}
        headers = {name: value for name, value in headers.items() if value is not None}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)

    def send_request(self, path, body=None, headers=None):
        connection = self.open_connection()
        try:
            self.start_request(connection, path, body, headers)
            response = connection.getresponse()
            return RawResponse(response.status, dict(response.headers), response.read().decode())
        finally:
            connection.close()

    def build_request(self, dialect, protocol, history=None, stream=False, **fields):
        """Return the (path, body) of a `protocol` request to the first model of `dialect`.

        `history` defaults to one user message, and `fields` override those of the body.
        """
        base_path = urlsplit(self.fake.url(dialect, protocol)).path
        base_path += "/openai/v1" if dialect == "azure" else ""
        model = fields.pop("model", self.fake.models[dialect][0])
        if protocol == "gemini":
            method = "streamGenerateContent?alt=sse" if stream else "generateContent"
            contents = history or [{"role": "user", "parts": [{"text": "Hello"}]}]
            return f"{base_path}/v1beta/models/{model}:{method}", {"contents": contents, **fields}
        history = history or [{"role": "user", "content": "Hello"}]
        endpoint, body = {
            "anthropic": ("/v1/messages", {"messages": history, "max_tokens": 4096}),
            "responses": ("/responses", {"input": history, "store": False}),
            "chat": ("/chat/completions", {"messages": history}),
        }[protocol]
        return base_path + endpoint, {"model": model, "stream": stream, **body, **fields}

    def send_model_request(self, dialect, protocol, history=None, headers=None, **fields):
        return self.send_request(*self.build_request(dialect, protocol, history, **fields), headers)

    def assert_verdict(self, expected_error, *arguments, status=400, **fields):
        """Assert rejection with `expected_error`, or acceptance if `expected_error` is `None`."""
        response = self.send_model_request(*arguments, **fields)
        if expected_error is None:
            assert response.status == 200, response.text
        else:
            assert response.status == status, response.text
            assert expected_error in self.fake.requests[-1].rejection
            assert json.dumps(expected_error)[1:-1] in response.text
        return response

    @staticmethod
    def create_base64_image(width=2, height=2, image_format="PNG", **options):
        data = io.BytesIO()
        Image.new("RGB", (width, height)).save(data, image_format, **options)
        return base64.b64encode(data.getvalue()).decode()


@pytest.fixture
def fake():
    with FakeProvider(lambda request: Reply("Fine.")) as provider:
        yield provider


@pytest.fixture
def client(fake):
    return RawClient(fake)


@pytest.fixture
def create_client():
    return RawClient
