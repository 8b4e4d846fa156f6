"""Tests of HTTP MCP servers with proxy environment variables."""

import contextlib
import select
import socket
import socketserver
import threading

import pytest

from support.custom_tools import ExecutorDriver, write_user_tool
from support.mcp_http import serve_mcp_over_http


class SocksHandler(socketserver.BaseRequestHandler):
    """A SOCKS5 handler that forwards every connection to the test MCP server."""

    def handle(self):
        client, proxy = self.request, self.server
        proxy.connection_count += 1
        if client.recv(256)[:1] != b"\5":
            return
        client.sendall(b"\5\0")
        client.recv(512)  # Discard the requested address.
        client.sendall(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(proxy.upstream) as upstream, contextlib.suppress(OSError):
            peers = {client: upstream, upstream: client}
            while data := (source := select.select([*peers], [], [])[0][0]).recv(65536):
                peers[source].sendall(data)


@pytest.fixture
def server():
    with serve_mcp_over_http(token="t") as server:
        yield server


@pytest.fixture
def proxy(server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), SocksHandler) as proxy:
        proxy.daemon_threads, proxy.connection_count = True, 0
        proxy.upstream = server.server_address
        proxy.address = f"127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def call_echo(workspace, url, transport="http", headers="{Authorization: Bearer t}"):
    write_user_tool("remote.yaml", f"type: mcp.{transport}\nurl: {url}\nheaders: {headers}")
    with ExecutorDriver(workspace) as driver:
        return driver.call_tool("remote.echo")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize(("variable", "scheme"), [("HTTP_PROXY", "http"), ("ALL_PROXY", "socks5")])
def test_loopback_server_bypasses_proxy(
    workspace, server, proxy, monkeypatch, host, variable, scheme
):
    monkeypatch.setenv(variable, f"{scheme}://{proxy.address}")
    result = call_echo(workspace, server.url.replace("127.0.0.1", host))
    assert not result.is_error
    assert proxy.connection_count == 0


def test_sse_transport_bypasses_proxy_for_loopback(workspace, server, proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.address}")
    result = call_echo(workspace, server.url, transport="sse")
    assert "405" in result.text  # The MCP server's response, not the proxy's.
    assert proxy.connection_count == 0


def test_remote_server_is_reached_through_socks_proxy(workspace, proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5h://{proxy.address}")
    assert not call_echo(workspace, "http://mcp.invalid/mcp").is_error
    assert proxy.connection_count
