"""Tests against the npm reference servers and Python SDK servers. See scripts/mcp-servers."""

import base64
import json
import os
import socket
import subprocess
import sys

import pytest

from segue.testing import Reply
from support.cli import run_prompts
from support.custom_tools import ExecutorDriver, write_text_file, write_user_tool
from support.mcp_server import PIXEL_PNG_BASE64
from support.polling import wait_until

pytestmark = pytest.mark.mcp_servers

FILESYSTEM_SERVER_YAML = "type: mcp.stdio\ncommand: mcp-server-filesystem\nargs: [.]"


@pytest.fixture(autouse=True)
def _server_path(monkeypatch):
    if not (directory := os.environ.get("SEGUE_TEST_MCP")):
        pytest.skip("SEGUE_TEST_MCP is not set")
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")


def assert_everything_server_works(workspace):
    with ExecutorDriver(workspace) as driver:
        assert driver.call_tool("ref.echo", message="hi").text == "Echo: hi"
        assert (
            "5"
            in driver.call_tool("mcp_call", tool="ref.get-sum", arguments='{"a": 2, "b": 3}').text
        )
        assert [image.media_type for image in driver.call_tool("ref.get-tiny-image").images] == [
            "image/png"
        ]
        weather_result = driver.call_tool("ref.get-structured-content", location="Chicago")
        assert "temperature" in json.loads(weather_result.text)
        assert "[Resource" in driver.call_tool("ref.get-resource-links", count=2).text
        assert driver.call_tool("ref.get-sum", a="x").is_error
    assert [notice for notice in driver.notices if "Waiting" not in notice] == []


def test_everything_server_works_over_stdio(workspace):
    write_user_tool("ref.yaml", "type: mcp.stdio\ncommand: mcp-server-everything")

    assert_everything_server_works(workspace)


@pytest.mark.parametrize(
    ("mode", "transport", "path"), [("streamableHttp", "http", "mcp"), ("sse",) * 3]
)
def test_everything_server_works_over_http(workspace, home, mode, transport, path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    servers = {"ref": {"type": transport, "url": f"http://127.0.0.1:{port}/{path}"}}
    write_text_file(home / ".segue/.mcp.json", json.dumps({"mcpServers": servers}))

    env = os.environ | {"PORT": str(port)}
    with subprocess.Popen(["mcp-server-everything", mode], env=env) as server:
        try:
            wait_until(lambda: server.poll() is not None or _is_listening(port))
            assert_everything_server_works(workspace)
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe_socket:
        return probe_socket.connect_ex(("127.0.0.1", port)) == 0


def test_filesystem_server_operates_on_workspace(workspace):
    write_user_tool("fs.yaml", FILESYSTEM_SERVER_YAML)
    path = str(workspace / "created.txt")

    with ExecutorDriver(workspace) as driver:
        assert not driver.call_tool("fs.write_file", path=path, content="one\n").is_error
        edits = [{"oldText": "one", "newText": "two"}]
        assert not driver.call_tool("fs.edit_file", path=path, edits=edits).is_error
        assert driver.call_tool("fs.read_text_file", path=path).text == "two\n"
        assert driver.call_tool("fs.read_text_file", path=str(workspace.parent / "other")).is_error


def test_permission_rules_apply_to_filesystem_server_paths(workspace):
    write_user_tool("fs.yaml", FILESYSTEM_SERVER_YAML)
    write_text_file(workspace / ".env", "A=1")

    with ExecutorDriver(workspace) as driver:
        assert "credentials" in driver.call_tool("fs.read_text_file", path=".env").text
        result = driver.call_tool("fs.write_file", path=".git/hooks/a", content="")
        assert "protected" in result.text


def test_filesystem_server_image_is_not_duplicated_as_text(workspace):
    write_user_tool("fs.yaml", FILESYSTEM_SERVER_YAML)

    with ExecutorDriver(workspace) as driver:
        write_text_file(workspace / "a.png", base64.b64decode(PIXEL_PNG_BASE64))
        image_result = driver.call_tool("fs.read_media_file", path=str(workspace / "a.png"))
        assert len(image_result.images) == 1
        assert PIXEL_PNG_BASE64 not in image_result.text


def test_filesystem_server_schemas_work_with_every_provider(workspace, fake):
    write_user_tool("fs.yaml", FILESYSTEM_SERVER_YAML)
    with ExecutorDriver(workspace) as driver:
        driver.call_tool("mcp_find")

    for provider in ("anthropic", "openai", "google", "mistral"):
        fake.script(Reply("Done."))
        run_prompts(workspace, "Go.", on=provider)
        assert any(name.startswith("fs_edit_file") for name in fake.requests[-1].tools)


def test_python_sdk_server_returns_structured_result(workspace):
    script_path = write_user_tool(
        "server.py",
        """
        from mcp.server import MCPServer

        server = MCPServer("sums")

        @server.tool()
        def add(a: int, b: int | None = None) -> dict[str, int]:
            return {"sum": a + (b or 0)}

        server.run()
        """,
    )
    write_user_tool("py.yaml", f"type: mcp.stdio\ncommand: {sys.executable}\nargs: [{script_path}]")

    with ExecutorDriver(workspace) as driver:
        assert driver.call_tool("py.add", a=1, b=2).text == '{"sum":3}'


def test_server_without_legacy_handshake_connects(workspace):
    script_path = write_user_tool(
        "server.py",
        """
        import json, os, sys
        from mcp.server import MCPServer

        if sys.argv[1:] == ["filter"]:
            for line in sys.stdin:
                if (message := json.loads(line)).get("method") != "initialize":
                    print(line, end="", flush=True)
                    continue
                error = {"code": -32601, "message": "No handshake here."}
                reply = {"jsonrpc": "2.0", "id": message["id"], "error": error}
                os.write(3, json.dumps(reply).encode() + b"\\n")
        else:
            server = MCPServer("new")
            server.tool("hello")(lambda: "Hello.")
            server.run()
        """,
    )
    command_line = (
        f"exec 3>&1; {sys.executable} {script_path} filter | {sys.executable} {script_path}"
    )
    write_user_tool(
        "new.yaml", json.dumps({"type": "mcp.stdio", "command": "sh", "args": ["-c", command_line]})
    )

    with ExecutorDriver(workspace) as driver:
        assert driver.call_tool("new.hello").text == "Hello."
