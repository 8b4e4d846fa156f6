import http.client
import socket
import subprocess
import sys
import threading

import pytest

from segue.testing import Call, FakeProvider, Fault, Reply
from segue.testing.dialects import DIALECTS

ROUTES = [
    (name, protocol)
    for name, server_dialect in DIALECTS.items()
    for protocol in server_dialect.protocols
]
PROTOCOLS = [("anthropic",) * 2, ("openai", "responses"), ("openai", "chat"), ("google", "gemini")]
TERMINAL_MARKERS = (
    "message_stop",
    "response.completed",
    "[DONE]",
    'finish_reason": "',
    "finishReason",
)
LONG_REPLY = Reply("Begin here, then go on for a while, and stop at OMEGA")

every_route = pytest.mark.parametrize(("dialect", "protocol"), ROUTES)
every_protocol = pytest.mark.parametrize(("dialect", "protocol"), PROTOCOLS)


def test_steps_are_consumed_in_order_by_accepted_requests(create_client):
    with FakeProvider([Reply("first"), lambda request: Reply(request.texts[0] * 2)]) as fake:
        client = create_client(fake)
        fake.script(Reply("third"))
        assert client.send_model_request("openai", "chat", unknown_field=1).status == 400
        replies = [client.send_model_request("openai", "chat").json for _ in range(4)]
    texts = [reply["choices"][0]["message"]["content"] for reply in replies[:3]]
    assert texts == ["first", "HelloHello", "third"]
    assert "script is exhausted" in replies[3]["error"]["message"]
    assert [bool(request.rejection) for request in fake.requests] == [1, 0, 0, 0, 1]
    assert fake.rejections == [fake.requests[0].rejection, fake.requests[4].rejection]
    assert fake.requests[0].texts == ["Hello"]


@pytest.mark.parametrize(
    ("step", "expected_error_class"), [(lambda _: 1 / 0, ZeroDivisionError), ("", TypeError)]
)
def test_step_exception_returns_400_and_is_raised_on_exit(
    create_client, step, expected_error_class
):
    with pytest.raises(expected_error_class), FakeProvider([step]) as fake:
        response = create_client(fake).send_model_request("openai", "chat")
    assert response.status == 400
    assert expected_error_class.__name__ in response.text


def test_unknown_option_error_lists_valid_values(fake):
    with pytest.raises(ValueError, match="rate_limit"):
        Fault("ratelimit")
    with pytest.raises(ValueError, match="length"):
        Reply(stop="max_tokens")
    with pytest.raises(ValueError, match="google"):
        fake.url("gemini")


def test_environment_contains_base_urls_and_keys(fake):
    root_url = fake.url("anthropic").removesuffix("/anthropic")
    assert root_url.startswith("http://127.0.0.1:")
    assert fake.url("groq") == f"{root_url}/groq/openai/v1"
    assert fake.environment("google", "ollama") == {
        "SEGUE_GOOGLE_BASE_URL": f"{root_url}/google",
        "GEMINI_API_KEY": fake.key,
        "SEGUE_OLLAMA_BASE_URL": f"{root_url}/ollama/v1",
    }
    assert sum(name.endswith("_BASE_URL") for name in fake.environment()) == 12


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [
        ("/azure/openai/deployments/mine/chat/completions?api-version=2024-10-21", 200),
        ("/azure/openai/deployments/mine/chat/completions", 404),
        ("/azure/chat/completions", 404),
        ("/deepseek/v1/chat/completions", 200),
        ("/anthropic/v1/v1/messages", 404),
        ("/groq/v1/chat/completions", 404),
        ("/mistral/v1/responses", 404),
        ("/nobody/v1/chat/completions", 404),
    ],
)
def test_only_paths_of_the_dialect_are_served(client, path, expected_status):
    assert (
        client.send_request(path, client.build_request("openai", "chat")[1]).status
        == expected_status
    )


@every_route
@pytest.mark.parametrize("key", ["wrong", None])
def test_invalid_api_key_is_rejected_by_hosted_dialects(client, dialect, protocol, key):
    headers = {"authorization": key and f"Bearer {key}", "x-goog-api-key": key}
    is_local = dialect in ("ollama", "llamacpp", "lmstudio", "vllm")
    expected = 200 if is_local else 400 if dialect == "google" else 401
    assert client.send_model_request(dialect, protocol, headers=headers).status == expected


def test_dialect_specific_authentication_headers_are_checked(client, fake):
    for route, header in ((("anthropic",) * 2, "x-api-key"), (("azure", "chat"), "api-key")):
        assert (
            client.send_model_request(
                *route, headers={"authorization": None, header: fake.key}
            ).status
            == 200
        )
    client.assert_verdict("header is required", *PROTOCOLS[0], headers={"anthropic-version": None})
    assert client.send_request("/openai/v1/models", headers={"authorization": None}).status == 401


@every_protocol
@pytest.mark.parametrize(
    "raw_body", [b"", b"{", b"[]", b'"\xff"', b"[" * 5000, b'{"a": "\\ud83d"}']
)
def test_invalid_json_body_returns_400(client, dialect, protocol, raw_body):
    response = client.send_request(client.build_request(dialect, protocol)[0], raw_body)
    assert response.status == 400
    assert "JSON" in response.json["error"]["message"]


@every_protocol
@pytest.mark.parametrize("history", [[1], [{}], [{"role": "user", "content": [1], "parts": [1]}]])
def test_structurally_invalid_body_returns_400(client, dialect, protocol, history):
    assert client.send_model_request(dialect, protocol, history).status == 400


def test_keep_alive_connection_serves_requests_without_retaining_them(create_client):
    with FakeProvider(lambda _: LONG_REPLY, keep_requests=False) as fake:
        client = create_client(fake)
        connection, sockets = client.open_connection(), set()
        for number in range(4):
            history = [{"role": "user", "content": str(number)}]
            client.start_request(
                connection, *client.build_request("openai", "chat", history, number % 2 == 0)
            )
            sockets.add(connection.sock)
            assert b"OMEGA" in connection.getresponse().read()
        connection.close()
    assert len(sockets) == 1
    assert [request.texts for request in fake.requests] == [["3"]]


def test_steps_run_concurrently(client, fake):
    barrier = threading.Barrier(2, timeout=10)
    fake.script(*[lambda _: Reply(str(barrier.wait()))] * 2)
    connections = [client.open_connection(), client.open_connection()]
    for connection in connections:
        client.start_request(connection, *client.build_request("openai", "chat"))
    assert [connection.getresponse().status for connection in connections] == [200, 200]


@pytest.mark.parametrize(
    ("route", "stop", "expected_marker"),
    [
        (PROTOCOLS[0], "length", '"stop_reason": "max_tokens"'),
        (PROTOCOLS[0], "refusal", '"stop_reason": "refusal"'),
        (PROTOCOLS[0], "pause", '"stop_reason": "pause_turn"'),
        (PROTOCOLS[1], "length", '"reason": "max_output_tokens"'),
        (PROTOCOLS[1], "refusal", '"type": "refusal"'),
        (PROTOCOLS[2], "length", '"finish_reason": "length"'),
        (PROTOCOLS[2], "refusal", '"refusal": "N'),
        (("deepseek", "chat"), "refusal", '"finish_reason": "content_filter"'),
        (PROTOCOLS[3], "length", '"finishReason": "MAX_TOKENS"'),
        (PROTOCOLS[3], "refusal", '"finishReason": "SAFETY"'),
    ],
)
def test_stop_reason_uses_the_protocol_value(client, fake, route, stop, expected_marker):
    for stream in (True, False):
        fake.script(Reply("No.", stop=stop))
        assert expected_marker in client.send_model_request(*route, stream=stream).text


def test_malformed_arguments_are_sent_verbatim_if_the_protocol_allows(client, fake):
    fake.script(*[Reply(calls=[Call("read", '{"path": ', id="mine")])] * 4)
    events = client.send_model_request(*PROTOCOLS[0], stream=True).events
    assert "".join(e.get("delta", {}).get("partial_json", "") for e in events) == '{"path": '
    item = client.send_model_request(*PROTOCOLS[1]).json["output"][0]
    assert item["call_id"] == "mine"
    assert item["arguments"] == '{"path": '
    call = client.send_model_request(*PROTOCOLS[2]).json["choices"][0]["message"]["tool_calls"][0]
    assert call["id"] == "mine"
    assert call["function"]["arguments"] == '{"path": '
    candidate = client.send_model_request(*PROTOCOLS[3]).json["candidates"][0]
    assert candidate["finishReason"] == "MALFORMED_FUNCTION_CALL"


@pytest.mark.parametrize(
    ("route", "fault_kind", "expected_status", "expected_marker"),
    [
        (PROTOCOLS[0], "rate_limit", 429, "'retry-after': '0.01'"),
        (PROTOCOLS[1], "rate_limit", 429, "'retry-after-ms': '10'"),
        (PROTOCOLS[3], "rate_limit", 429, '"retryDelay": "0.01s"'),
        (PROTOCOLS[3], "rate_limit", 429, "PerMinute"),
        (("openrouter", "chat"), "rate_limit", 429, "Provider returned error"),
        (("mistral", "chat"), "rate_limit", 429, '"object": "error"'),
        (PROTOCOLS[0], "quota", 402, "billing_error"),
        (PROTOCOLS[1], "quota", 429, "insufficient_quota"),
        (PROTOCOLS[3], "quota", 429, "PerDay"),
        (("deepseek", "chat"), "quota", 402, "application/octet-stream"),
        (PROTOCOLS[0], "overloaded", 529, "overloaded_error"),
        (PROTOCOLS[2], "overloaded", 503, "server_error"),
        (PROTOCOLS[3], "overloaded", 503, "UNAVAILABLE"),
        (("ollama", "chat"), "overflow", 400, "prompt too long; exceeded max context length"),
        (PROTOCOLS[0], "overflow", 400, "200001 tokens > 200000 maximum"),
        (PROTOCOLS[0], "empty", 200, '"end_turn"'),
    ],
)
def test_fault_uses_the_status_and_body_of_the_dialect(
    client, fake, route, fault_kind, expected_status, expected_marker
):
    fake.script(Fault(fault_kind))
    response = client.send_model_request(*route, stream=True)
    assert response.status == expected_status
    assert expected_marker in f"{response.headers} {response.text}"
    assert fake.rejections == []


def test_an_empty_reply_has_no_content(client, fake):
    fake.script(*[Fault("empty")] * 4)
    messages_body, responses_body, chat_body, gemini_body = (
        client.send_model_request(*route).json for route in PROTOCOLS
    )
    assert messages_body["content"] == []
    assert responses_body["output"] == []
    assert chat_body["choices"][0]["message"] == {"role": "assistant", "content": None}
    assert gemini_body["candidates"][0]["content"] == {"role": "model"}


@every_route
def test_cut_fault_streams_partial_reply_without_terminal_marker(client, fake, dialect, protocol):
    fake.script(LONG_REPLY, Fault("cut", after=LONG_REPLY), Fault("cut"))
    complete_response, truncated_response, empty_response = (
        client.send_model_request(dialect, protocol, stream=True) for _ in range(3)
    )
    assert any(marker in complete_response.text for marker in TERMINAL_MARKERS)
    assert not any(
        marker in truncated_response.text + empty_response.text for marker in TERMINAL_MARKERS
    )
    assert "Begin here" in truncated_response.text
    assert "OMEGA" in complete_response.text
    assert "OMEGA" not in truncated_response.text


def test_cut_fault_truncates_a_non_streamed_body(client, fake):
    fake.script(Fault("cut", after=LONG_REPLY))
    with pytest.raises(http.client.IncompleteRead):
        client.send_model_request("openai", "chat")


@every_route
def test_stream_error_fault_is_sent_with_status_200(client, fake, dialect, protocol):
    fake.script(*[Fault("stream_error", after=LONG_REPLY)] * 2)
    streamed_response, complete_response = (
        client.send_model_request(dialect, protocol, stream=True),
        client.send_model_request(dialect, protocol),
    )
    assert streamed_response.status == 200
    assert complete_response.status == 200
    assert "Begin here" in streamed_response.text
    for final_body in (streamed_response.events[-1], complete_response.json):
        if dialect == "mistral":
            assert final_body["choices"][0]["finish_reason"] == "error"
        else:
            assert (
                "overloaded" in final_body.get("response", final_body)["error"]["message"].lower()
            )


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("closing_side", ["client", "fake"])
def test_silence_fault_lasts_until_either_side_disconnects(create_client, stream, closing_side):
    with FakeProvider([Fault("silence", after=LONG_REPLY)]) as fake:
        client = create_client(fake)
        connection = client.open_connection()
        client.start_request(connection, *client.build_request("openai", "chat", stream=stream))
        received_bytes = b""
        while stream and b"Begin here" not in received_bytes:
            received_bytes += connection.sock.recv(65536)
        connection.sock.settimeout(0.05)
        with pytest.raises(TimeoutError):
            list(iter(lambda: connection.sock.recv(65536), b""))
        connection.sock.settimeout(10)
        if closing_side == "client":
            connection.sock.shutdown(socket.SHUT_WR)
            assert b"[DONE]" not in connection.sock.makefile("rb").read()
    assert b"[DONE]" not in connection.sock.makefile("rb").read()
    connection.close()


@pytest.mark.parametrize(
    ("dialect", "protocol", "expected_error"),
    [
        ("anthropic", "anthropic", "prompt is too long: 101 tokens > 100 maximum"),
        ("openai", "responses", "exceeds the context window"),
        ("azure", "chat", "maximum context length is 100 tokens"),
        ("google", "gemini", "input token count (101) exceeds the maximum number of tokens"),
        ("openrouter", "chat", "maximum context length is 100 tokens"),
        ("mistral", "chat", "too large for model with 100 maximum context length"),
        ("deepseek", "chat", "maximum context length is 100 tokens"),
        ("groq", "chat", "reduce the length of the messages"),
        ("llamacpp", "chat", "exceeds the available context size"),
        ("lmstudio", "chat", "greater than the context length"),
        ("vllm", "chat", "maximum context length is 100 tokens"),
    ],
)
def test_prompt_over_the_context_window_is_rejected(
    client, fake, dialect, protocol, expected_error
):
    fake.window = 100
    for size, expected in ((400, None), (401, expected_error)):
        text = "x" * size
        content = {"parts": [{"text": text}]} if protocol == "gemini" else {"content": text}
        client.assert_verdict(expected, dialect, protocol, [{"role": "user", **content}])


def test_ollama_silently_truncates_an_oversized_prompt(create_client):
    with FakeProvider(lambda _: Reply("12345678"), window=100) as fake:
        send_model_request = create_client(fake).send_model_request
        usages = [
            send_model_request("ollama", "chat", [{"role": "user", "content": "x" * size}]).json[
                "usage"
            ]
            for size in (40, 4000)
        ]
    assert [(u["prompt_tokens"], u["completion_tokens"]) for u in usages] == [(10, 2), (100, 2)]
    assert [request.truncated for request in fake.requests] == [False, True]


def test_ollama_reports_the_window_of_a_loaded_model(client, fake):
    assert client.send_request("/ollama/api/ps").json == {"models": []}
    assert (
        client.send_request("/ollama/api/generate", {"model": "qwen3"}).json["done_reason"]
        == "load"
    )
    loaded_model = {"name": "qwen3:latest", "model": "qwen3:latest", "context_length": 131072}
    assert client.send_request("/ollama/api/ps").json == {"models": [loaded_model]}
    fake.window = 4096
    assert client.send_request("/ollama/api/ps").json["models"][0]["context_length"] == 4096
    assert fake.requests == []


def test_model_lists_report_the_context_window(client, fake):
    fake.window, fake.models["groq"] = 9000, ["mine"]
    (model,) = client.send_request("/groq/openai/v1/models").json["data"]
    assert model["id"] == "mine"
    assert model["context_window"] == 9000
    assert client.send_request("/anthropic/v1/models").json["data"][0]["max_input_tokens"] == 9000
    assert client.send_request("/anthropic/v1/models?limit=1001").status == 400


def test_fake_provider_imports_only_the_standard_library():
    program = (
        "import sys; before = set(sys.modules); import segue.testing; "
        "print(*set(sys.modules) - before)"
    )
    loaded_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    non_stdlib_modules = {
        name for name in loaded_modules if name.partition(".")[0] not in sys.stdlib_module_names
    }
    other_modules = {name for name in non_stdlib_modules if not name.startswith("segue.testing")}
    assert other_modules == {"segue", "segue.version"}
