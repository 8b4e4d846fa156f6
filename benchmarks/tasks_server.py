"""Ollama serving granite-4.0-350m, behind a proxy that renders prompts and enforces the limits.

Ollama cannot run the model's Jinja chat template. The proxy therefore renders the prompt and sends
it as one message through a pass-through template. Ollama still samples, parses the tool calls,
streams the reply and counts the tokens.
"""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

MODEL = "granite-4.0-350m"
SERVERS_DIRECTORY = Path(__file__).resolve().parents[1] / ".cache" / "local-servers"
CONTEXT_WINDOW = 32768
STARTUP_TIMEOUT = 300
POLL_INTERVAL = 0.1

# Ollama accepts tools only if the template refers to .Tools, and takes the tag that its parser
# looks for from the .ToolCalls branch.
PASS_THROUGH_TEMPLATE = (
    "{{ if .Tools }}{{ end }}{{ range .Messages }}{{ .Content }}"
    "{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>\n"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n'
    "</tool_call>{{ end }}{{ end }}{{ end }}"
)


@dataclass(frozen=True)
class Limits:
    requests: int = 12
    output_tokens: int = 300
    prompt_characters: int = 40_000


@dataclass
class Exchange:
    """One request and the reply to it."""

    request: dict[str, Any]
    text: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0

    def record_chunk(self, chunk: dict[str, Any]) -> None:
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or choice.get("message") or {}
            self.text += delta.get("content") or ""
            self.tool_calls += delta.get("tool_calls") or ()
        if usage := chunk.get("usage"):
            self.input_tokens = usage["prompt_tokens"]
            self.output_tokens = usage["completion_tokens"]


@dataclass
class Recording:
    """The proxy's state for one run of one agent on one task."""

    seed: int
    exchanges: list[Exchange] = field(default_factory=list)
    stop_reason: str | None = None
    idle_since: float | None = field(default_factory=time.monotonic)  # None during inference


def get_message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def render_tool_call(call: Mapping[str, Any]) -> str:
    arguments = call["function"]["arguments"]
    with contextlib.suppress(ValueError):
        arguments = json.dumps(json.loads(arguments), ensure_ascii=False)
    name = call["function"]["name"]
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class PromptRenderer:
    """Reproduces the model's chat template, reading the fixed instructions from `template_file`."""

    def __init__(self, template_file: Path) -> None:
        self._constants = {}
        for line in template_file.read_text().splitlines():
            if line.startswith("{%- set ") and " = '" in line:
                name, _, literal = line.removeprefix("{%- set ").partition(" = '")
                self._constants[name] = literal.rpartition("'")[0].encode().decode("unicode_escape")

    def render_prompt(self, request: Mapping[str, Any]) -> str:
        messages = list(request["messages"])
        system_parts = []
        if messages[0]["role"] in ("system", "developer"):
            system_parts.append(get_message_text(messages.pop(0)))
        if tools := request.get("tools"):
            system_parts.append(
                self._constants["tools_system_message_prefix"]
                + "".join("\n" + json.dumps(tool, ensure_ascii=False) for tool in tools)
                + self._constants["tools_system_message_suffix"]
            )
        system_text = "\n\n".join(system_parts) or self._constants["g4_default_system_message"]
        turns = [("system", system_text)]
        previous_role = None
        for message in messages:
            role, text = message["role"], get_message_text(message)
            if role == "tool":
                earlier_results = turns.pop()[1] if previous_role == "tool" else ""
                turns.append(
                    ("user", f"{earlier_results}\n<tool_response>\n{text}\n</tool_response>")
                )
            else:
                parts = [text, *map(render_tool_call, message.get("tool_calls") or ())]
                turns.append((role, "\n".join(filter(None, parts))))
            previous_role = role
        header = "<|start_of_role|>{}<|end_of_role|>".format
        history = "".join(f"{header(role)}{text}<|end_of_text|>\n" for role, text in turns)
        return history + header("assistant")


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def run_server(
    argv: Sequence[str | Path], env: Mapping[str, str], health_url: str, log_file: Path
) -> Iterator[None]:
    """Run `argv` for the duration of the block, which starts once `health_url` responds."""
    with (
        log_file.open("wb") as log,
        subprocess.Popen(argv, env=env, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT
            while True:
                with contextlib.suppress(OSError), urllib.request.urlopen(health_url):
                    break
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{argv[0]} did not start:\n{log_file.read_text()[-2000:]}")
                time.sleep(POLL_INTERVAL)
            yield
        finally:
            server.terminate()


@contextlib.contextmanager
def run_ollama(
    servers_directory: Path, home: Path, template: str, thread_count: int, context_window: int
) -> Iterator[int]:
    """Serve MODEL with the Go template `template`, storing it under `home`. Yield the port."""
    program, port = servers_directory / "ollama/bin/ollama", find_free_port()
    env = {
        "HOME": str(home),
        "PATH": os.defpath,
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": str(context_window),
        "OLLAMA_FLASH_ATTENTION": "0",  # slower than plain attention on a CPU
        "OLLAMA_KEEP_ALIVE": "-1",
    }
    (home / "Modelfile").write_text(
        f'FROM {servers_directory / MODEL}.gguf\nTEMPLATE """{template}"""\n'
        f"PARAMETER num_thread {thread_count}\nPARAMETER repeat_penalty 1\n"
    )
    with run_server([program, "serve"], env, f"http://127.0.0.1:{port}", home / "ollama.log"):
        subprocess.run(
            [program, "create", MODEL], cwd=home, env=env, check=True, capture_output=True
        )
        yield port


class ForwardingHandler(BaseHTTPRequestHandler):
    """Forwards every request unchanged. A subclass overrides `handle_completion`."""

    server: "Proxy"

    def do_GET(self) -> None:
        self.forward_request(None)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/chat/completions":
            self.handle_completion(request)
        else:
            self.forward_request(request)

    def handle_completion(self, request: dict[str, Any]) -> None:
        self.forward_request(request)

    def forward_request(self, body: object, exchange: Exchange | None = None) -> int:
        """Stream the upstream response to the client and into `exchange`. Return its status."""
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with contextlib.closing(connection):
            payload = None if body is None else json.dumps(body).encode()
            connection.request(
                self.command, self.path, payload, {"Content-Type": "application/json"}
            )
            response = connection.getresponse()
            self.send_response(response.status)
            self.send_header("Content-Type", response.getheader("Content-Type", "text/plain"))
            self.end_headers()
            for line in response:
                if exchange and (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    exchange.record_chunk(json.loads(data))
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(line)
            return response.status

    def log_message(self, *_: object) -> None:
        pass


class Proxy(ThreadingHTTPServer):
    """A loopback HTTP server that runs in a background thread while used as a context manager."""

    def __init__(self, handler: type[ForwardingHandler], upstream_port: int) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.upstream_port = upstream_port

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(POLL_INTERVAL,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _BenchmarkHandler(ForwardingHandler):
    server: "BenchmarkProxy"

    def handle_completion(self, request: dict[str, Any]) -> None:
        proxy, recording = self.server, self.server.recording
        prompt = proxy.renderer.render_prompt(request)
        if len(recording.exchanges) >= proxy.limits.requests:
            recording.stop_reason = "request_limit"
        elif len(prompt) > proxy.limits.prompt_characters:
            recording.stop_reason = "prompt_limit"
        if recording.stop_reason:
            self.send_error(400, recording.stop_reason)
            return
        exchange = Exchange(request)
        recording.exchanges.append(exchange)
        body = {
            "model": MODEL,
            "messages": [{"role": "user", "content": prompt}],
            "tools": request.get("tools"),
            "stream": request.get("stream", False),
            "stream_options": {"include_usage": True},
            "max_tokens": proxy.limits.output_tokens,
            "temperature": proxy.temperature,
            "seed": recording.seed,
        }
        recording.idle_since = None
        try:
            if (status := self.forward_request(body, exchange)) != 200:
                recording.stop_reason = f"server_status_{status}"
        finally:
            recording.idle_since = time.monotonic()


class BenchmarkProxy(Proxy):
    """Applies the same template, sampling parameters and limits to every agent's requests."""

    def __init__(
        self, upstream_port: int, renderer: PromptRenderer, limits: Limits, temperature: float
    ) -> None:
        super().__init__(_BenchmarkHandler, upstream_port)
        self.renderer, self.limits, self.temperature = renderer, limits, temperature
        self.recording = Recording(seed=0)
