import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from segue.host.jsonrpc import DisconnectedError, JsonLineStream, JsonRpcConnection, RpcError


async def open_stream_pair(limit=2**20):
    return [
        await asyncio.open_connection(sock=endpoint_socket, limit=limit)
        for endpoint_socket in socket.socketpair()
    ]


@asynccontextmanager
async def connect_client():
    """Yield a client of a test server, and the list of notifications that it receives."""
    client_streams, server_streams = await open_stream_pair()
    received_messages = []

    async def handle_server_request(method, params):
        if method == "reject":
            raise RpcError(429, "rate limited", {"retry_after": 1})
        if method == "crash":
            raise KeyError("x")
        if method == "disconnect":
            server_streams[1].close()
            await asyncio.Event().wait()
        server.send_notification("progress", params)
        return await server.send_request("double", params)

    async def handle_client_request(method, params):
        return params["n"] * 2

    server = JsonRpcConnection(JsonLineStream(*server_streams), handle_server_request, print)
    client = JsonRpcConnection(
        JsonLineStream(*client_streams),
        handle_client_request,
        lambda *notification: received_messages.append(notification),
    )
    server_tasks = asyncio.gather(server.dispatch_messages(), client.dispatch_messages())
    yield client, received_messages
    server_streams[1].close()
    await server_tasks


def send_server_request(method, params):
    async def run_scenario():
        async with connect_client() as (client, received_messages):
            return await client.send_request(method, params), received_messages

    return asyncio.run(run_scenario())


def test_receive_skips_lines_that_are_not_valid_objects():
    async def run_scenario():
        (reader, writer), (_, remote_writer) = await open_stream_pair()
        nested_json = b'{"a":' + b"[" * 100 + b"]" * 100 + b"}\n"
        remote_writer.write(b"Welcome!\n\n[1]\n\xff\n" + nested_json + b'{"a": 1}\r\n')
        assert await JsonLineStream(reader, writer).receive_message() == {"a": 1}

    asyncio.run(run_scenario())


def test_receive_rejects_line_over_limit():
    async def run_scenario():
        (reader, writer), (_, remote_writer) = await open_stream_pair(limit=1000)
        remote_writer.write(b"x" * 2000)
        with pytest.raises(DisconnectedError, match="too long"):
            await JsonLineStream(reader, writer).receive_message()

    asyncio.run(run_scenario())


def test_both_peers_can_use_same_request_id():
    result, _ = send_server_request("call_back", {"n": 21})
    assert result == 42


def test_notification_reaches_handler():
    _, notifications = send_server_request("call_back", {"n": 21})
    assert notifications == [("progress", {"n": 21})]


def test_rpc_error_preserves_code_and_data():
    with pytest.raises(RpcError, match="rate limited") as error:
        send_server_request("reject", {})
    assert error.value.code == 429
    assert error.value.data == {"retry_after": 1}


def test_handler_exception_becomes_rpc_error():
    with pytest.raises(RpcError, match="KeyError"):
        send_server_request("crash", {})


def test_pending_and_later_requests_fail_after_disconnect():
    async def run_scenario():
        async with connect_client() as (client, _):
            for _ in range(2):
                with pytest.raises(DisconnectedError):
                    await client.send_request("disconnect", {})

    asyncio.run(run_scenario())


def test_reply_is_delivered_before_following_notification():
    async def run_scenario():
        client_streams, (reader, writer) = await open_stream_pair()
        received_messages = []
        peer = JsonRpcConnection(
            JsonLineStream(*client_streams),
            None,
            lambda method, _: received_messages.append(method),
        )

        async def send_request():
            received_messages.append(await peer.send_request("start", {}))

        tasks = asyncio.gather(peer.dispatch_messages(), send_request())
        await reader.readline()
        writer.write(b'{"id": 1, "result": "reply"}\n{"method": "progress"}\n')
        writer.close()
        await tasks
        assert received_messages == ["reply", "progress"]

    asyncio.run(run_scenario())
