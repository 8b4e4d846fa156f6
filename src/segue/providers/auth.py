"""Request authorization, which runs after a codec has encoded the request."""

from msgspec.structs import replace

from segue.config.credentials import CredentialStore
from segue.config.settings import ServerConfig
from segue.providers.http import HttpRequest

_KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}  # by protocol


class Authorizer:
    """Base class of authentication schemes, which `ProviderClient` applies to every attempt."""

    async def authorize_request(self, request: HttpRequest) -> HttpRequest:
        """Return `request` with credentials added, or raise `ProviderError`.

        The URL, headers and body of `request` are final, so they can be signed. The body may be
        the codec's reusable buffer: do not modify or retain it.
        """
        raise NotImplementedError

    def get_secret_values(self) -> list[str]:
        """Return the values to mask in the provider's error messages."""
        raise NotImplementedError


class ApiKeyAuthorizer(Authorizer):
    """Sends the first key of `server` that is set in `credentials`, if any, in a header."""

    def __init__(self, server: ServerConfig, credentials: CredentialStore) -> None:
        self._server, self._credentials = server, credentials

    async def authorize_request(self, request: HttpRequest) -> HttpRequest:
        server = self._server
        # Looked up for each request, because /key can replace the key during a session.
        if not (credential := self._credentials.find_credential(server.key_variables)):
            return request
        name = server.credential_header.lower() or _KEY_HEADERS.get(server.protocol)
        if name in (None, "authorization") or credential.variable == server.bearer_env:
            header = {"authorization": f"Bearer {credential.key}"}
        else:
            header = {str(name): credential.key}
        return replace(request, headers=request.headers | header)

    def get_secret_values(self) -> list[str]:
        return [self._credentials.get_value(name) for name in self._server.key_variables]


def create_authorizer(server: ServerConfig, credentials: CredentialStore) -> Authorizer:
    """Return the authorizer for the authentication scheme of `server`."""
    return ApiKeyAuthorizer(server, credentials)


def get_custom_headers(server: ServerConfig, credentials: CredentialStore) -> dict[str, str]:
    """Return the headers of `server` from the configuration and environment, names lowercased."""
    lines = (line.partition(":") for line in credentials.get_value(server.headers_env).split("\n"))
    headers = [
        *((name.strip(), value.strip()) for name, _, value in lines),
        *server.headers.items(),
        *((name, credentials.get_value(variable)) for name, variable in server.header_env.items()),
    ]
    return {name.lower(): value for name, value in headers if value}
