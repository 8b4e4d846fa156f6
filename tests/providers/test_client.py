"""Transport behavior of the provider client: disconnects, redirects, proxies, TLS and timeouts."""

import asyncio
import contextlib
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time

import pytest

from segue.agent.factory import AgentOptions, open_agent
from segue.config.credentials import CredentialStore
from segue.core.errors import ProviderError
from segue.core.events import NullFrontend, TextDelta
from segue.core.messages import TextPart
from segue.providers.client import ProviderClient
from segue.testing import Reply
from support.cli import run_prompts
from support.wire import build_view, create_target, create_user_message, encode_sse

COMPLETE_STREAM = encode_sse(
    {"choices": [{"delta": {"content": "Whole."}, "finish_reason": "stop"}]}, "[DONE]"
)
CHUNKED_RESPONSE = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (
    len(COMPLETE_STREAM),
    COMPLETE_STREAM,
)


@contextlib.contextmanager
def serve_response(response, *, should_disconnect, repeated_chunk=b"", tls_context=None):
    """Serve `response` to one request; yield the server's URL and the list of client sockets."""
    clients = []

    def handle_connection():
        with contextlib.suppress(OSError), listener.accept()[0] as client:
            clients.append(client)
            while not client.recv(2**20).endswith(b"]}"):
                pass
            client.sendall(response)
            while repeated_chunk:
                client.sendall(repeated_chunk)
                time.sleep(0.002)
            should_disconnect or client.recv(1)

    tcp_listener = socket.create_server(("127.0.0.1", 0))
    with (
        tls_context.wrap_socket(tcp_listener, server_side=True)
        if tls_context
        else tcp_listener as listener
    ):
        threading.Thread(target=handle_connection, daemon=True).start()
        yield f"http{'s' if tls_context else ''}://127.0.0.1:{listener.getsockname()[1]}", clients


def run_prompt(workspace, monkeypatch, url, **flags):
    monkeypatch.setenv("SEGUE_VLLM_BASE_URL", url)
    return run_prompts(workspace, "Go", on="vllm:m", flags={"retries": 0, **flags})


@pytest.mark.slow
@pytest.mark.parametrize("should_disconnect", [True, False])
def test_complete_reply_is_accepted_without_final_http_chunk(
    workspace, monkeypatch, should_disconnect
):
    with serve_response(CHUNKED_RESPONSE, should_disconnect=should_disconnect) as (url, _):
        assert run_prompt(workspace, monkeypatch, url).text == "Whole."


def test_redirect_is_not_followed(workspace, monkeypatch):
    with serve_response(CHUNKED_RESPONSE, should_disconnect=True) as (redirect_url, connections):
        redirect_response = (
            f"HTTP/1.1 307 Moved\r\nLocation: {redirect_url}\r\nContent-Length: 0\r\n\r\n".encode()
        )
        with (
            serve_response(redirect_response, should_disconnect=True) as (url, _),
            pytest.raises(ProviderError, match="307"),
        ):
            run_prompt(workspace, monkeypatch, url)
    assert connections == []


def test_proxy_is_bypassed_for_loopback(workspace, monkeypatch):
    with (
        serve_response(b"", should_disconnect=True) as (proxy_url, connections),
        serve_response(CHUNKED_RESPONSE, should_disconnect=True) as (url, _),
    ):
        monkeypatch.setenv("HTTP_PROXY", proxy_url)
        assert run_prompt(workspace, monkeypatch, url).text == "Whole."
    assert connections == []


def create_tls_context(directory, *, is_ca):
    """Return a server TLS context and the path of its self-signed certificate in `directory`."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key_path, certificate_path = directory / "key", directory / "certificate"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    command += f" -addext basicConstraints=CA:{str(is_ca).upper()}"
    subprocess.run(
        [*command.split(), "-keyout", key_path, "-out", certificate_path],
        check=True,
        capture_output=True,
    )
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate_path, key_path)
    return tls_context, certificate_path


@pytest.mark.slow
def test_untrusted_certificate_fails_until_ssl_cert_file_is_set(workspace, monkeypatch, tmp_path):
    tls_context, certificate_path = create_tls_context(tmp_path, is_ca=False)

    with (
        serve_response(CHUNKED_RESPONSE, should_disconnect=True, tls_context=tls_context) as (
            url,
            _,
        ),
        pytest.raises(ProviderError, match=r"certificate.*Set SSL_CERT_FILE[^`]*$"),
    ):
        run_prompt(workspace, monkeypatch, url, retries=3)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    with serve_response(CHUNKED_RESPONSE, should_disconnect=False, tls_context=tls_context) as (
        url,
        _,
    ):
        assert run_prompt(workspace, monkeypatch, url).text == "Whole."


def test_ca_certificate_as_server_certificate_reports_reissue_hint(
    workspace, monkeypatch, tmp_path
):
    tls_context, certificate_path = create_tls_context(tmp_path, is_ca=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))

    with (
        serve_response(CHUNKED_RESPONSE, should_disconnect=True, tls_context=tls_context) as (
            url,
            _,
        ),
        pytest.raises(ProviderError, match="basicConstraints=CA:FALSE"),
    ):
        run_prompt(workspace, monkeypatch, url)


@pytest.mark.skipif(sys.platform != "linux", reason="the CA store is a file only on Linux")
def test_only_https_requires_ca_store(workspace, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with serve_response(CHUNKED_RESPONSE, should_disconnect=True) as (url, _):
        remote_url = url.replace("//", "//user@")  # this form is not recognized as loopback
        with pytest.raises(ProviderError, match="Set SSL_CERT_FILE"):
            run_prompt(workspace, monkeypatch, remote_url.replace("http", "https"))
        assert run_prompt(workspace, monkeypatch, remote_url).text == "Whole."


FORBIDDEN_PAGE = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\n<title>Blocked</title>"


def test_html_403_response_fails_over(fake, workspace, monkeypatch):
    fake.script(Reply("Fallback."))

    with serve_response(FORBIDDEN_PAGE, should_disconnect=True) as (url, _):
        assert run_prompt(workspace, monkeypatch, url, fallback=["google"]).text == "Fallback."


def test_html_403_response_reports_proxy_hint(fake, workspace, monkeypatch):
    with (
        serve_response(FORBIDDEN_PAGE, should_disconnect=True) as (url, _),
        pytest.raises(ProviderError, match="HTTPS_PROXY"),
    ):
        run_prompt(workspace, monkeypatch, url)


def test_http_413_does_not_reduce_context_window(workspace, monkeypatch):
    async def get_window_after_failure():
        async with open_agent(
            AgentOptions(directory=str(workspace), on="vllm:m"), NullFrontend()
        ) as agent:
            with pytest.raises(ProviderError, match="413"):
                await agent.send([TextPart("Go")])
            return agent.target_manager.backend.context_window

    with serve_response(
        b"HTTP/1.1 413 Large\r\nContent-Length: 0\r\n\r\n", should_disconnect=True
    ) as (url, _):
        monkeypatch.setenv("SEGUE_VLLM_BASE_URL", url)
        assert asyncio.run(get_window_after_failure()) is None


def test_http_500_from_local_server_is_not_an_outage(workspace, monkeypatch):
    response = b"HTTP/1.1 500 Error\r\nContent-Length: 0\r\n\r\n"

    async def get_failure(url):
        monkeypatch.setenv("SEGUE_VLLM_BASE_URL", url)
        client = ProviderClient(create_target("vllm:m"), CredentialStore(), 5)
        with pytest.raises(ProviderError) as exception_info:
            await client.request_reply(
                build_view([create_user_message("Go")], client.target), print
            )
        await client.close()
        return exception_info.value

    with serve_response(response, should_disconnect=True) as (url, _):
        error = asyncio.run(get_failure(url))
    assert error.is_retryable
    assert not error.is_outage


@pytest.mark.slow
@pytest.mark.parametrize("keep_alive", [b": busy\n\n", b'data: {"type": "ping"}\n\n', b" "])
def test_stream_of_only_keep_alives_times_out(workspace, monkeypatch, keep_alive):
    with (
        serve_response(
            b"HTTP/1.1 200 OK\r\n\r\n", should_disconnect=True, repeated_chunk=keep_alive
        ) as (
            url,
            _,
        ),
        pytest.raises(ProviderError, match="only keep-alives for 6 s"),
    ):
        run_prompt(workspace, monkeypatch, url, idle_timeout_seconds=0.5)


def test_burst_of_chunks_is_decoded_in_order(workspace, monkeypatch):
    fragments = [f"{number} " for number in range(3000)]
    events = [encode_sse({"choices": [{"delta": {"content": fragment}}]}) for fragment in fragments]
    response_head, _, final_chunk = CHUNKED_RESPONSE.partition(b"\r\n\r\n")
    body = b"".join(b"%x\r\n%s\r\n" % (len(event), event) for event in events)
    with serve_response(
        b"%s\r\n\r\n%s%s" % (response_head, body, final_chunk), should_disconnect=True
    ) as (url, _):
        assert run_prompt(workspace, monkeypatch, url).text == "".join(fragments) + "Whole."


def test_interrupt_concurrent_with_chunk_cancels_turn(workspace, monkeypatch):
    chunk = encode_sse({"choices": [{"delta": {"content": "More."}}]})

    def send_chunk_and_interrupt():
        clients[0].sendall(chunk)
        time.sleep(0.05)  # the chunk arrives while the event loop is blocked
        frontend.agent.interrupt_turn()

    class InterruptingFrontend(NullFrontend):
        def show_event(self, event):
            if isinstance(event, TextDelta) and len(clients) == 1:
                clients.append(None)
                asyncio.get_running_loop().call_later(0.05, send_chunk_and_interrupt)

    async def run_turn():
        flags = {"idle_timeout_seconds": 3, "retries": 0}
        async with open_agent(
            AgentOptions(directory=str(workspace), on="vllm:m", flags=flags), frontend
        ) as frontend.agent:
            return await frontend.agent.send([TextPart("Go")])

    frontend = InterruptingFrontend()
    with serve_response(b"HTTP/1.1 200 OK\r\n\r\n" + chunk, should_disconnect=False) as (
        url,
        clients,
    ):
        monkeypatch.setenv("SEGUE_VLLM_BASE_URL", url)
        assert asyncio.run(run_turn()).stop == "cancelled"
