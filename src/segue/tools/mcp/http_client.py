"""The HTTP client for MCP servers and their OAuth endpoints."""

import httpx2

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_DEFAULT_TIMEOUT = httpx2.Timeout(30)


def create_http_client(
    headers: dict[str, str] | None = None,
    timeout: httpx2.Timeout | None = None,
    auth: httpx2.Auth | None = None,
) -> httpx2.AsyncClient:
    """Return a client with `headers`, `timeout` and `auth` that bypasses proxies for loopback.

    A proxy cannot reach the loopback interface and must not receive tokens for local servers.
    """
    direct_mounts = {f"all://{host}": None for host in _LOOPBACK_HOSTS}
    return httpx2.AsyncClient(
        headers=headers, timeout=timeout or _DEFAULT_TIMEOUT, auth=auth, mounts=direct_mounts
    )
