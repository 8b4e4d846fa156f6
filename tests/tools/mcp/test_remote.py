"""Tests of HTTP MCP servers with header tokens and OAuth."""

import sys

import pytest

from support.custom_tools import ExecutorDriver, write_text_file, write_user_tool
from support.mcp_http import serve_mcp_over_http

BROWSER_SCRIPT = f"""#!{sys.executable} -IS
import sys, urllib.request
urllib.request.urlopen(sys.argv[1])
"""


def test_expanded_header_values_are_masked(workspace, monkeypatch, caplog):
    caplog.set_level("DEBUG", "segue")
    with serve_mcp_over_http(token="the-right-token") as server:
        headers = "headers: {Authorization: 'Bearer ${MY_TOKEN}'}"
        write_user_tool(
            "remote.yaml", f"type: mcp.http\nurl: {server.url}?key=url-secret\n{headers}"
        )
        monkeypatch.setenv("MY_TOKEN", "the-right-token")
        with ExecutorDriver(workspace) as authorized_driver:
            assert not authorized_driver.call_tool("remote.echo").is_error
        monkeypatch.setenv("MY_TOKEN", "the-wrong-token")
        with ExecutorDriver(workspace) as unauthorized_driver:
            assert unauthorized_driver.call_tool("remote.echo").is_error
    with ExecutorDriver(workspace) as disconnected_driver:
        assert disconnected_driver.call_tool("remote.echo").is_error

    drivers = authorized_driver, unauthorized_driver, disconnected_driver
    output = f"{[driver.frontend.events for driver in drivers]} {caplog.text}"
    assert f"remote ({server.origin}) is skipped" in unauthorized_driver.notices[0]
    assert not any(secret in output for secret in ("-token", "url-secret"))


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
@pytest.mark.parametrize("padding_mebibytes", [3, pytest.param(10_000, marks=pytest.mark.slow)])
def test_response_is_rejected_only_above_size_limit(workspace, content_type, padding_mebibytes):
    with serve_mcp_over_http(token="t") as server:
        server.padding = (content_type, padding_mebibytes)
        write_user_tool(
            "remote.yaml",
            f"type: mcp.http\nurl: {server.url}\nheaders: {{Authorization: Bearer t}}",
        )
        with ExecutorDriver(workspace) as driver:
            result = driver.call_tool("remote.echo")

    assert result.is_error == (padding_mebibytes > 128)
    assert "timed out" not in result.text


@pytest.mark.slow
def test_oauth_token_is_used_from_login_until_logout(workspace, home, segue, tmp_path):
    browser_path = write_text_file(tmp_path / "browser", BROWSER_SCRIPT)
    browser_path.chmod(0o700)

    def call_echo():
        with ExecutorDriver(workspace) as driver:
            return driver.call_tool("remote.echo").text

    with serve_mcp_over_http() as server:
        write_user_tool("remote.yaml", f"type: mcp.http\nurl: {server.url}")
        assert "segue mcp login remote" in call_echo()

        process = segue("mcp", "login", "remote", "--debug", env={"BROWSER": str(browser_path)})
        assert "remote.echo" in process.stdout
        assert server.token not in process.stdout + process.stderr
        server.token = "revoked"
        assert call_echo() == '["echo", {}]'
        assert server.grants == ["authorization_code", "refresh_token"]

        token_files = list((home / ".segue/oauth").iterdir())
        assert [path.stat().st_mode & 0o777 for path in token_files] == [0o600]
        segue("mcp", "logout", "remote")
        assert "segue mcp login remote" in call_echo()
