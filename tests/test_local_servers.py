"""Tests against Ollama and llama.cpp servers that run inference with granite-4.0-350m.

No test may depend on unconstrained model output, which changes with the date, the working
directory and the processor. A test that needs a tool call has the server constrain sampling.
"""

import contextlib
import functools
import json
import os
import urllib.request
from dataclasses import dataclass

import pytest

from segue.testing import Call, Reply
from tasks_server import (
    MODEL,
    SERVERS_DIRECTORY,
    Exchange,
    ForwardingHandler,
    PromptRenderer,
    Proxy,
    find_free_port,
    get_message_text,
    run_ollama,
    run_server,
)

pytestmark = [pytest.mark.local_servers, pytest.mark.timeout(900)]

# Calls are bare JSON objects, so that a JSON schema can constrain a reply to one that Ollama
# parses as a call. The reply is prefilled, so that an unconstrained one continues a sentence.
OLLAMA_TEMPLATE = (
    "<|start_of_role|>system<|end_of_role|>{{ range .Tools }}{{ .Function }}\n{{ end }}"
    "<|end_of_text|>\n{{ range .Messages }}<|start_of_role|>{{ .Role }}<|end_of_role|>"
    "{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls }}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}{{ end }}'
    "<|end_of_text|>\n{{ end }}<|start_of_role|>assistant<|end_of_role|>My answer is"
)
TOOL_CALL_TOKEN_ID = 100270
SMALL_CONTEXT_WINDOW = 2048
COMMAND_TIMEOUT = 600  # one inference thread on a loaded machine
# Eight tokens are too few for a complete tool call.
SHORT_REPLY_OPTIONS = ("--tools", "read_file", "--max-tokens", "8", "--json")


@dataclass(frozen=True)
class ServerPorts:
    ollama: int
    llamacpp: int


@contextlib.contextmanager
def run_servers(home, context_window):
    model_file = SERVERS_DIRECTORY / f"{MODEL}.gguf"
    assert model_file.is_file(), f"{model_file} is missing; run scripts/local-servers first"
    port = find_free_port()
    argv = [SERVERS_DIRECTORY / "llamacpp/bin/llama-server", "--model", model_file, "--jinja"]
    argv += ["--alias", MODEL, "--host", "127.0.0.1", "--port", str(port), "--parallel", "1"]
    argv += ["--ctx-size", str(context_window), "--threads", "1", "--flash-attn", "off"]
    # Every reply is text that runs to the token limit.
    argv += ["--ignore-eos", "--logit-bias", f"{TOOL_CALL_TOKEN_ID}-inf"]
    env = {"HOME": str(home), "PATH": os.defpath, "MKL_NUM_THREADS": "1"}
    with (
        run_ollama(SERVERS_DIRECTORY, home, OLLAMA_TEMPLATE, 1, context_window) as ollama_port,
        run_server(argv, env, f"http://127.0.0.1:{port}/health", home / "llamacpp.log"),
    ):
        yield ServerPorts(ollama_port, port)


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    with run_servers(tmp_path_factory.mktemp("servers"), 8192) as ports:
        yield ports


@pytest.fixture(scope="module")
def small_window_ports(tmp_path_factory):
    with run_servers(tmp_path_factory.mktemp("servers"), SMALL_CONTEXT_WINDOW) as ports:
        yield ports


@pytest.fixture
def segue(segue):
    return functools.partial(segue, timeout=COMMAND_TIMEOUT)


@pytest.fixture
def configure_servers(fake, configure, monkeypatch):
    def configure_ports(ports):
        ollama_url, llamacpp_url = (
            f"http://127.0.0.1:{ports.ollama}",
            f"http://127.0.0.1:{ports.llamacpp}",
        )
        monkeypatch.setenv("SEGUE_OLLAMA_BASE_URL", f"{ollama_url}/v1")
        monkeypatch.setenv("SEGUE_LLAMACPP_BASE_URL", f"{llamacpp_url}/v1")
        rows = (
            ("ollama-responses", "ollama", "responses", f"{ollama_url}/v1"),
            ("ollama-messages", "ollama", "anthropic", ollama_url),
            ("llamacpp-messages", "llamacpp", "anthropic", llamacpp_url),
        )
        table_template = "[servers.{}]\npreset = '{}'\nprotocol = '{}'\nurl = '{}'"
        configure("\n".join(table_template.format(*row) for row in rows))

    return configure_ports


class ConstrainingHandler(ForwardingHandler):
    def handle_completion(self, request):
        exchange = Exchange(request)
        self.server.exchanges.append(exchange)
        self.forward_request(request | self.server.constraints.pop(0), exchange)


class ConstrainingProxy(Proxy):
    """Adds the next of `constraints` to each completion request, and records the exchange."""

    def __init__(self, upstream_port, constraints):
        super().__init__(ConstrainingHandler, upstream_port)
        self.constraints, self.exchanges = constraints, []


def create_object_schema(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def create_reply_constraint(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def create_call_constraint(name, **parameters):
    arguments = create_object_schema(**parameters)
    return create_reply_constraint(create_object_schema(name={"const": name}, arguments=arguments))


def parse_call(call):
    return call["function"]["name"], json.loads(call["function"]["arguments"])


def extract_tool_history(request):
    """Return (name, arguments, result text) for each tool call in the chat `request`."""
    messages = request["messages"]
    results = {m["tool_call_id"]: get_message_text(m) for m in messages if m["role"] == "tool"}
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    assert list(results) == [call["id"] for call in calls]
    return [(*parse_call(call), results[call["id"]]) for call in calls]


def request_short_reply(segue, *arguments):
    process = segue(*arguments, *SHORT_REPLY_OPTIONS, status=(0, 3))  # 3: the token limit
    result = process.events[-1]
    streamed_text = "".join(event["text"] for event in process.events if event["type"] == "text")
    assert result["stop"] in ("end", "length")
    assert result["text"] == streamed_text.strip()
    assert result["usage"]["output_tokens"] > 0
    return result


def get_origins(segue, session_id):
    entries = segue("show", session_id, "--json").json["entries"]
    return [entry["origin"] for entry in entries if "origin" in entry]


def test_generated_read_edit_and_command_are_executed_and_handed_off(
    segue, workspace, ports, configure_servers
):
    (workspace / "greeting.txt").write_text("greeting = hello\naudience = everyone\n")
    filters = {"tr a-z A-Z < greeting.txt": str.upper, "cat greeting.txt": str}
    ollama_constraints = [
        create_call_constraint("read_file", path={"enum": ["greeting.txt", "./greeting.txt"]}),
        create_call_constraint(
            "edit_file",
            path={"const": "greeting.txt"},
            old_string={"const": "hello"},
            # The model samples the word. The pattern excludes "h...", so it differs from
            # old_string.
            new_string={"type": "string", "pattern": "^[a-gi-z][a-z]{2,9}$"},
        ),
        create_call_constraint("bash", command={"enum": list(filters)}),
        create_reply_constraint({"type": "string", "pattern": "^[A-Z][a-z]{2,9}$"}),
    ]
    llamacpp_constraints = [{"tool_choice": "none", "grammar": "root ::= [a-z]+"}]
    options = ("--tools", "read_file,edit_file,bash", "--yes", "--json")
    prompt = "Read greeting.txt, replace hello with another greeting, and print it with a command."

    with (
        ConstrainingProxy(ports.ollama, ollama_constraints) as ollama,
        ConstrainingProxy(ports.llamacpp, llamacpp_constraints) as llamacpp,
    ):
        configure_servers(ServerPorts(ollama.server_port, llamacpp.server_port))
        events = segue("ask", prompt, "--id", "s", "--on", "ollama", *options).events
        handoff_result = request_short_reply(
            segue, "continue", "s", "What is the greeting now?", "--on", "llamacpp"
        )

    calls = [parse_call(call) for exchange in ollama.exchanges for call in exchange.tool_calls]
    assert [name for name, _ in calls] == ["read_file", "edit_file", "bash"]
    assert [(e["name"], e["arguments"]) for e in events if e["type"] == "tool_call"] == calls
    results = [event for event in events if event["type"] == "tool_result"]
    assert [result["is_error"] for result in results] == [False, False, False]
    expected_content = f"greeting = {calls[1][1]['new_string']}\naudience = everyone\n"
    assert "greeting = hello" in results[0]["text"]
    assert (workspace / "greeting.txt").read_text() == expected_content
    assert filters[calls[2][1]["command"]](expected_content).strip() in results[2]["text"]
    assert results[2]["exit_code"] == 0

    history = [(*call, result["text"]) for call, result in zip(calls, results, strict=True)]
    exchanges = [*ollama.exchanges, *llamacpp.exchanges]
    assert [extract_tool_history(exchange.request) for exchange in exchanges] == [
        history[:call_count] for call_count in (0, 1, 2, 3, 3)
    ]
    assert all(exchange.input_tokens > 0 for exchange in exchanges)  # rejections have no usage
    assert events[-1]["text"] == ollama.exchanges[-1].text.strip()
    assert events[-1]["usage"]["output_tokens"] == sum(e.output_tokens for e in ollama.exchanges)
    assert handoff_result["text"] == llamacpp.exchanges[0].text.strip()
    assert [origin["server"] for origin in get_origins(segue, "s")] == ["ollama"] * 4 + ["llamacpp"]


def test_session_continues_across_two_servers_and_three_protocols(
    segue, fake, workspace, ports, configure_servers
):
    configure_servers(ports)
    (workspace / "note").write_text("The capital of France is Paris.\n")
    read_call = Call("read_file", {"path": "note"})
    fake.script(Reply("Looking.", "Signed.", [read_call, read_call]), Reply("Paris."))
    segue(
        "ask", "What does the note say?", "--id", "s", "--on", "anthropic", "--tools", "read_file"
    )
    server_names = [
        "ollama",
        "ollama-responses",
        "ollama-messages",
        "llamacpp",
        "llamacpp-messages",
    ]

    results = [
        request_short_reply(segue, "continue", "s", "Name the capital of France.", "--on", server)
        for server in server_names
    ]

    origins = get_origins(segue, "s")[2:]
    assert [origin["server"] for origin in origins] == server_names
    assert {origin["protocol"] for origin in origins} == {"chat", "responses", "anthropic"}
    assert all(result["usage"]["input_tokens"] > 200 for result in results)
    assert all(result["cost_usd"] == 0 for result in results)


def test_a_running_server_is_discovered(segue, fake, monkeypatch, ports, configure_servers):
    configure_servers(ports)
    for name in fake.environment():
        if name.endswith("_KEY"):
            monkeypatch.delenv(name)

    request_short_reply(segue, "ask", "What is the capital of France?", "--id", "s")

    origin = get_origins(segue, "s")[-1]
    assert (origin["server"], origin["model"]) == ("ollama", f"{MODEL}:latest")


@pytest.mark.parametrize("has_system_message", [True, False])
@pytest.mark.parametrize("has_tools", [True, False])
def test_the_benchmark_renders_prompts_as_the_chat_template_does(
    ports, has_system_message, has_tools
):
    function = {"name": "read", "arguments": '{"path":"é <a>.txt","lines":[1,2]}'}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in "abc"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": text} for text in ("One.", "Two.")]},
        {"role": "assistant", "content": "Reading.", "tool_calls": calls[:2]},
        {"role": "tool", "tool_call_id": "a", "content": "first\n"},
        {"role": "tool", "tool_call_id": "b", "content": "second"},
        {"role": "assistant", "content": None, "tool_calls": calls[2:]},
        {"role": "tool", "tool_call_id": "c", "content": "third"},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Thanks."},
    ]
    request = {"messages": messages if has_system_message else messages[1:]}
    if has_tools:
        parameters = create_object_schema(path={"type": "string"})
        tool = {"name": "read", "description": "Read <é>'s text.", "parameters": parameters}
        request["tools"] = [{"type": "function", "function": tool}]
    url = f"http://127.0.0.1:{ports.llamacpp}/apply-template"
    with urllib.request.urlopen(url, json.dumps(request).encode()) as response:
        expected = json.load(response)["prompt"]

    renderer = PromptRenderer(SERVERS_DIRECTORY / "granite/chat_template.jinja")

    assert renderer.render_prompt(request) == expected


# The digit prompt exceeds the context window, although the four-characters-per-token estimate fits.
@pytest.mark.parametrize("prompt", ["word " * 2500, "3141 5926 " * 350], ids=["words", "digits"])
@pytest.mark.parametrize(
    ("server", "expected_cause"),
    [("ollama", f"loaded window of {SMALL_CONTEXT_WINDOW:,}"), ("llamacpp", "context size")],
)
def test_an_oversized_prompt_is_never_truncated_silently(
    segue, small_window_ports, configure_servers, server, expected_cause, prompt
):
    configure_servers(small_window_ports)

    process = segue("ask", "--on", server, *SHORT_REPLY_OPTIONS, stdin=prompt, status=1)

    assert expected_cause in process.stderr
