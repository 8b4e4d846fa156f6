"""The test MCP server over HTTP, authenticated by a fixed token or its own OAuth endpoints."""

import base64
import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from support.mcp_server import handle_message


class _McpRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        if url.path.startswith("/.well-known/oauth-protected-resource"):
            self._send_json(200, {"resource": server.url, "authorization_servers": [server.origin]})
        elif url.path == "/.well-known/oauth-authorization-server":
            endpoints = {"authorization": "authorize", "token": "token", "registration": "register"}
            metadata = {
                f"{key}_endpoint": f"{server.origin}/{path}" for key, path in endpoints.items()
            }
            metadata |= {"issuer": server.origin, "response_types_supported": ["code"]}
            self._send_json(200, metadata | {"code_challenge_methods_supported": ["S256"]})
        elif url.path == "/authorize":
            query = dict(parse_qsl(url.query))
            server.challenge = query["code_challenge"]
            redirect_query = urlencode({"code": "the-code", "state": query["state"]})
            self._send_json(302, {}, Location=f"{query['redirect_uri']}?{redirect_query}")
        else:
            self._send_json(405, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/register":
            self._send_json(201, json.loads(body) | {"client_id": "the-client"})
        elif self.path == "/token":
            self._issue_token(dict(parse_qsl(body)))
        elif self.headers.get("Authorization") != f"Bearer {self.server.token}":
            self._send_json(401, {}, **{"WWW-Authenticate": "Bearer"})
        else:
            reply = handle_message(json.loads(body))
            if reply and self.server.padding and "content" in reply["result"]:
                self._send_padded_reply(reply, *self.server.padding)
            else:
                self._send_json(200 if reply else 202, reply)

    def _send_padded_reply(self, reply, content_type, padding_mebibytes):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"data: {" if content_type == "text/event-stream" else b"{")
            for _ in range(padding_mebibytes):
                self.wfile.write(b" " * 2**20)
            self.wfile.write(json.dumps(reply).encode()[1:] + b"\n\n")

    def _issue_token(self, form):
        server = self.server
        digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        is_verified = base64.urlsafe_b64encode(digest).decode().rstrip("=") == server.challenge
        if (
            not (is_verified and form["code"] == "the-code")
            and form.get("refresh_token") != "renewal"
        ):
            self._send_json(400, {"error": "invalid_grant"})
            return
        server.grants.append(form["grant_type"])
        server.token = f"access-token-number-{len(server.grants)}"
        tokens = {"access_token": server.token, "refresh_token": "renewal"}
        self._send_json(200, tokens | {"token_type": "Bearer", "expires_in": 3600})

    def _send_json(self, status, value, **headers):
        body = b"" if value is None else json.dumps(value).encode()
        self.send_response(status)
        headers |= {"Content-Type": "application/json", "Content-Length": len(body)}
        for name, text in headers.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def serve_mcp_over_http(token=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _McpRequestHandler) as server:
        server.origin = f"http://127.0.0.1:{server.server_port}"
        server.url, server.token = f"{server.origin}/mcp", token or "none yet"
        server.challenge, server.grants, server.padding = None, [], None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
