"""Authorization of encoded requests."""

import asyncio
import hashlib
import json

import pytest
from msgspec.structs import replace

from segue.config.credentials import get_credential_store
from segue.core.errors import ProviderError
from segue.providers import client as client_module
from segue.providers.auth import ApiKeyAuthorizer
from segue.providers.client import ProviderClient
from segue.providers.codecs import create_codec
from segue.providers.model_list import fetch_models
from segue.testing import Fault, Reply
from support.cli import run_prompts
from support.wire import SETUP, build_view, create_target, create_user_message

HELLO_HISTORY = [SETUP, create_user_message("Hello")]
TOKEN = "refreshed-token-0123456789"


class SigningAuthorizer(ApiKeyAuthorizer):
    """Records each request, awaits, and adds a header with the digest of the body."""

    def __init__(self, server, credentials):
        super().__init__(server, credentials)
        self.requests = []

    async def authorize_request(self, request):
        await asyncio.sleep(0.001)
        body = bytes(request.body or b"")
        self.requests.append(replace(request, body=body))
        signature = {"x-signature": hashlib.sha256(body).hexdigest()}
        return await super().authorize_request(
            replace(request, headers=request.headers | signature)
        )


class FailingAuthorizer(ApiKeyAuthorizer):
    async def authorize_request(self, request):
        raise ProviderError("auth", f"cannot refresh {TOKEN}")

    def get_secret_values(self):
        return [TOKEN]


@pytest.fixture
def authorizers(monkeypatch):
    """The `SigningAuthorizer` of each `ProviderClient` that the test creates."""
    instances = []

    def create_authorizer(server, credentials):
        instances.append(SigningAuthorizer(server, credentials))
        return instances[-1]

    monkeypatch.setattr(client_module, "create_authorizer", create_authorizer)
    return instances


def get_authorized_requests(authorizers):
    return [request for authorizer in authorizers for request in authorizer.requests]


def test_authorizer_receives_final_url(fake, workspace, authorizers):
    fake.script(Reply("Fine."))

    run_prompts(workspace, "Go", on="groq")

    (request,) = get_authorized_requests(authorizers)
    assert request.url == f"{create_target('groq').url}/chat/completions"


def test_authorizer_receives_final_body(fake, workspace, authorizers):
    fake.script(Reply("Fine."))

    run_prompts(workspace, "Go", on="anthropic")

    (request,) = get_authorized_requests(authorizers)
    assert json.loads(request.body) == fake.requests[0].body


def test_authorizer_receives_protocol_and_custom_headers(fake, workspace, authorizers, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: core\nContent-Type: text/plain")
    fake.script(Reply("Fine."))

    run_prompts(workspace, "Go", on="anthropic")

    (request,) = get_authorized_requests(authorizers)
    assert request.headers == {
        "anthropic-version": "2023-06-01",
        "content-type": "application/json",
        "x-team": "core",
    }


def test_header_added_after_await_is_sent(fake, workspace, authorizers):
    fake.script(Reply("Fine."))

    run_prompts(workspace, "Go", on="anthropic")

    (request,) = get_authorized_requests(authorizers)
    assert fake.requests[0].headers["x-signature"] == hashlib.sha256(request.body).hexdigest()


def test_every_attempt_is_authorized(fake, workspace, authorizers):
    fake.script(Fault("rate_limit"), Reply("Fine."))

    run_prompts(workspace, "Go", on="anthropic")

    assert len(get_authorized_requests(authorizers)) == 2


def test_model_listing_is_authorized(fake, authorizers):
    target = create_target("anthropic")

    async def list_models():
        client = ProviderClient(target, get_credential_store(), 5)
        try:
            await fetch_models(client)
        finally:
            await client.close()

    asyncio.run(list_models())

    (request,) = get_authorized_requests(authorizers)
    assert request.url == f"{target.url}/v1/models?limit=1000"


def test_authorizer_error_is_masked(fake, workspace, monkeypatch):
    monkeypatch.setattr(client_module, "create_authorizer", FailingAuthorizer)

    with pytest.raises(ProviderError, match="cannot refresh") as exception_info:
        run_prompts(workspace, "Go", on="anthropic")

    assert TOKEN not in str(exception_info.value)


@pytest.mark.parametrize("target_name", ["anthropic", "openai", "google", "groq"])
def test_encoded_request_contains_no_key(fake, target_name):
    target = create_target(target_name)

    request = create_codec(target).build_request(build_view(HELLO_HISTORY, target))

    assert fake.key not in repr(request)
