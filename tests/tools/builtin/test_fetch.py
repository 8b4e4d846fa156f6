import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from segue.core.errors import ToolError
from segue.host.processes import list_children
from segue.tools.builtin.fetch import MAX_PAGE_BYTES, FetchTool
from segue.tools.builtin.read import ReadFileTool
from support.file_tools import call_tool, prepare_call
from support.tools import create_tool_context


class PageRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        status, headers, body = self.server.pages.get(self.path, (404, {}, b"No such page"))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), PageRequestHandler) as server:
        server.pages, server.requested_paths = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch_page(workspace, http_server):
    def fetch_page(
        body=b"",
        content_type="text/html",
        *,
        path="/",
        allowed_hosts=("127.0.0.1",),
        denied_hosts=(),
    ):
        http_server.pages["/"] = (200, {"Content-Type": content_type}, body)
        limits = {"allowed_hosts": allowed_hosts, "denied_hosts": denied_hosts}
        return call_tool(
            FetchTool(create_tool_context(workspace, tools={"fetch": limits})),
            url=http_server.url + path,
        )

    return fetch_page


def test_tool_requires_web_option(workspace):
    assert "--web" in FetchTool(create_tool_context(workspace)).get_unavailable_reason()
    tool = FetchTool(create_tool_context(workspace, defaults={"web": True}))
    assert tool.get_unavailable_reason() is None


def test_action_declares_url_without_sending_request(workspace, http_server):
    tool = FetchTool(create_tool_context(workspace, defaults={"web": True}))
    assert prepare_call(tool, url=http_server.url)[0].fetch_url == http_server.url + "/"
    assert http_server.requested_paths == []


@pytest.mark.slow
def test_html_is_converted_to_markdown(fetch_page, http_server):
    page = '<meta charset="latin-1"><script>x()</script><h1>Café</h1><a href="/b">a_b</a>'
    assert fetch_page(page.encode("latin-1")) == f"# Café\n\n[a_b]({http_server.url}/b)"


@pytest.mark.slow
def test_links_are_resolved_against_base_element(fetch_page, http_server):
    page_with_base = b'<title>T</title><base href="/docs/"><nav><a href="a">n</a></nav>'
    assert fetch_page(page_with_base) == f"T\n\n[n]({http_server.url}/docs/a)"


@pytest.mark.slow
def test_empty_page_returns_notice(fetch_page):
    assert fetch_page(b"") == "[The page is empty.]"


def test_plain_text_is_decoded_without_conversion(fetch_page):
    assert fetch_page(b"<b>\xe9</b>", "text/plain; charset=ISO-8859-1") == "<b>é</b>"


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"body": b"\x89PNG\0", "content_type": "image/png"}, "binary content of type image/png"),
        ({"body": b"x", "content_type": "text/plain; charset=zlib"}, "unknown encoding"),
        ({"body": b"<div>" * 2000}, "nested too deeply"),
        ({"path": "/gone"}, "returned HTTP 404. No such page"),
    ],
)
def test_failure_reports_its_cause(fetch_page, arguments, expected_error):
    with pytest.raises(ToolError, match=expected_error):
        fetch_page(**arguments)


def test_unlisted_private_address_receives_no_request(fetch_page, http_server):
    with pytest.raises(ToolError, match="not a public address"):
        fetch_page(allowed_hosts=())
    assert http_server.requested_paths == []


def test_host_lists_apply_to_redirects(fetch_page, http_server):
    localhost_url = f"http://localhost:{http_server.server_port}/"
    http_server.pages["/away"] = (302, {"Location": localhost_url}, b"")
    with pytest.raises(ToolError, match="not in allowed_hosts"):
        fetch_page(path="/away")
    with pytest.raises(ToolError, match="denied_hosts"):
        fetch_page(
            path="/away", allowed_hosts=("127.0.0.1", "localhost"), denied_hosts=("localhost",)
        )
    assert http_server.requested_paths == ["/away", "/away"]
    text = fetch_page(b"there", path="/away", allowed_hosts=("127.0.0.1", "localhost"))
    assert text == f"[Redirected to {localhost_url}]\nthere"


def test_redirect_to_unlisted_private_address_is_rejected(workspace, http_server):
    http_server.pages["/away"] = (302, {"Location": http_server.url + "/private"}, b"")
    context = create_tool_context(workspace, tools={"fetch": {"allowed_hosts": ["*", "localhost"]}})
    with pytest.raises(ToolError, match="not a public address"):
        call_tool(FetchTool(context), url=f"http://localhost:{http_server.server_port}/away")
    assert http_server.requested_paths == ["/away"]


def test_redirect_loop_stops_at_max_redirects(fetch_page, http_server):
    http_server.pages["/loop"] = (301, {"Location": "loop"}, b"")
    with pytest.raises(ToolError, match="10 redirects"):
        fetch_page(path="/loop")


def test_long_page_is_saved_to_scratch_with_heading_index(fetch_page, workspace):
    filler_html = "<p>" + "word " * 8000 + "</p><pre># comment</pre>"
    text = fetch_page(f"<h1>One</h1>{filler_html}<h2>Two</h2>{filler_html}".encode())
    assert len(text) < 5000
    assert "# comment" not in text
    path, line_number = re.search(r"rest in (\S+)\]", text)[1], re.search(r"(\d+)\t## Two", text)[1]
    assert call_tool(
        ReadFileTool(create_tool_context(workspace)), path=path, start_line=line_number
    ).startswith("## Two")


@pytest.mark.slow
def test_timeout_kills_html_converter(workspace, http_server):
    http_server.pages["/"] = (200, {"Content-Type": "text/html"}, b"<p>a <b>b</b></p>" * 240_000)
    limits = {"fetch": {"allowed_hosts": ["127.0.0.1"], "timeout_seconds": 1}}
    initial_children = set(list_children(os.getpid()))
    with pytest.raises(ToolError, match=r"exceeded timeout_seconds=1\."):
        call_tool(FetchTool(create_tool_context(workspace, tools=limits)), url=http_server.url)
    assert set(list_children(os.getpid())) <= initial_children


def test_download_is_truncated_to_max_page_bytes(fetch_page):
    text = fetch_page(b"x" * (MAX_PAGE_BYTES + 10), "text/plain")
    assert text.startswith("[Only the first 4,194,304 bytes")


@pytest.mark.parametrize("effect", ["deny", "ask"])
def test_permission_rules_apply_to_redirects(workspace, http_server, effect):
    http_server.pages["/r"] = (
        302,
        {"Location": f"http://localhost:{http_server.server_port}/"},
        b"",
    )
    limits = {"fetch": {"allowed_hosts": ["127.0.0.1", "localhost"]}}
    context = create_tool_context(
        workspace, tools=limits, permissions={effect: ["fetch(localhost)"]}
    )
    with pytest.raises(ToolError, match=f"the {effect} rule"):
        call_tool(FetchTool(context), url=f"{http_server.url}/r")
    assert http_server.requested_paths == ["/r"]
