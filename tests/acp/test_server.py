"""Tests of `segue acp`, using the official SDK's client."""

import asyncio
import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import acp
from acp import schema
from segue.testing import Call, Fault, Reply
from support.agents import (
    BackendHarness,
    create_patch_call,
    list_processes_in_directory,
    restrict_network_to_loopback,
)
from support.cli import SEGUE_EXECUTABLE, create_image
from support.polling import async_wait_until


class AcpTestClient:
    def __init__(self):
        self.updates, self.requests = [], []
        self.answers = asyncio.Queue()  # Option kinds to select; None cancels the request.

    async def session_update(self, session_id, update, **_):
        self.updates.append((session_id, update))

    async def request_permission(self, session_id, tool_call, options, **_):
        self.requests.append(tool_call)
        if (kind := await self.answers.get()) is None:
            return {"outcome": {"outcome": "cancelled"}}
        selected_option = next(option for option in options if option.kind == kind)
        return {"outcome": {"outcome": "selected", "optionId": selected_option.option_id}}

    def get_updates(self, kind, session=None):
        return [u for s, u in self.updates if u.session_update == kind and session in (None, s)]

    def get_text(self, session=None, kind="agent_message_chunk"):
        return "".join(update.content.text for update in self.get_updates(kind, session))

    async def create_session(self, **extra_arguments):
        response = await self.agent.new_session(
            cwd=self.directory, **{"mcp_servers": []} | extra_arguments
        )
        return response.session_id

    async def send_prompt(self, session, *blocks):
        prompt = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
        return (await self.agent.prompt(session_id=session, prompt=prompt)).stop_reason


@pytest.fixture(autouse=True)
def restrict_network(request):
    if request.node.get_closest_marker("installed_agents"):
        restrict_network_to_loopback()


@pytest.fixture
def run_scenario(fake, workspace, caplog):
    """Return a function that runs a client scenario and checks that the server exits cleanly."""

    async def run_with_server(run_client, arguments):
        client = AcpTestClient()
        spawn_options = {
            "env": dict(os.environ),
            "cwd": "/",
            "transport_kwargs": {"stderr": subprocess.PIPE},
        }
        async with (
            asyncio.timeout(60),
            acp.spawn_agent_process(
                client, SEGUE_EXECUTABLE, "acp", *arguments, **spawn_options
            ) as connection_and_process,
        ):
            (client.agent, process), client.directory = connection_and_process, str(workspace)
            assert (await client.agent.initialize(protocol_version=1)).protocol_version == 1
            result = await run_client(client)
            process.stdin.close()
            assert await process.stderr.read() == b""
            assert await process.wait() == 0
        assert not caplog.records  # The SDK logs schema violations.
        assert list_processes_in_directory(workspace) == []
        return result

    return lambda run_client, *extra_arguments: asyncio.run(
        run_with_server(run_client, extra_arguments or ["--on", "anthropic"])
    )


@pytest.mark.slow
def test_tool_call_updates_track_approval_denial_and_cancellation(run_scenario, fake, workspace):
    (file := workspace / "a.txt").write_text("one\ntwo\n")
    tasks = [{"text": "Read", "status": "done"}, {"text": "Edit", "status": "in_progress"}]
    read_calls = [Call("todo", {"tasks": tasks}), Call("read_file", {"path": "a.txt"})]
    write_calls = [
        Call("write_file", {"path": "a.txt", "content": c}) for c in ("one\n2\n", "", "x")
    ]
    fake.script(Reply("Looking.", calls=read_calls), Reply(calls=write_calls[:2]), Reply("Edited."))
    fake.script(Reply(calls=write_calls[2:]), Reply("Still here."))

    async def run_client(client):
        session = await client.create_session()
        client.answers.put_nowait("allow_once")
        client.answers.put_nowait("reject_once")
        assert await client.send_prompt(session, "Edit it") == "end_turn"
        assert client.get_text() == "Looking.Edited."
        assert [entry.status for entry in client.get_updates("plan")[0].entries] == [
            "completed",
            "in_progress",
        ]
        tool_calls, (diff,) = client.get_updates("tool_call"), client.requests[0].content
        assert [call.kind for call in tool_calls] == ["think", "read", "edit", "edit"]
        assert [r.tool_call_id for r in client.requests] == [c.tool_call_id for c in tool_calls[2:]]
        assert diff.path == str(file)
        assert diff.old_text == "one\ntwo\n"
        assert diff.new_text == "one\n2\n"
        assert client.get_updates("usage_update")[-1].used > 0

        turn_task = asyncio.create_task(client.send_prompt(session, "Again"))
        await async_wait_until(lambda: len(client.requests) == 3)
        await client.agent.cancel(session_id=session)
        client.answers.put_nowait(None)
        assert await turn_task == "cancelled"
        final_statuses = {u.tool_call_id: u.status for u in client.get_updates("tool_call_update")}
        assert list(final_statuses.values()) == ["completed"] * 3 + ["failed"] * 2
        assert await client.send_prompt(session, "Hello?") == "end_turn"

    run_scenario(run_client)
    assert file.read_text() == "one\n2\n"


@pytest.mark.slow
def test_sessions_run_concurrently(run_scenario, fake, workspace):
    fake.script(
        Reply(calls=[Call("bash", {"command": "echo started; sleep 300"})]), Reply("Quick.")
    )

    async def run_client(client):
        blocked_session = await client.create_session()
        other_session = await client.create_session()
        turn_task = asyncio.create_task(client.send_prompt(blocked_session, "Wait"))
        turn_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        client.answers.put_nowait("allow_once")
        await async_wait_until(
            lambda: "started\\n```" in str(client.get_updates("tool_call_update"))
        )
        assert await client.send_prompt(other_session, "Hurry") == "end_turn"
        assert client.get_text(other_session) == "Quick."
        assert "Quick." not in client.get_text(blocked_session)
        with pytest.raises(acp.RequestError, match="is busy"):
            await client.send_prompt(blocked_session, "More")

    run_scenario(run_client)


@pytest.mark.slow
def test_loaded_session_replays_history(run_scenario, fake, workspace):
    fake.script(Reply("Looking.", calls=[Call("list_dir", {"path": "."})]), Reply("Empty."))
    fake.script(Reply("Yes."))

    async def create_and_close_session(client):
        await client.send_prompt(session := await client.create_session(), "What is here?")
        await client.send_prompt(session, "/rename other")
        await client.agent.close_session(session_id=session)
        return session

    async def list_and_load_session(client):
        (listed_session,) = (await client.agent.list_sessions(cwd=client.directory)).sessions
        assert listed_session.session_id == session
        assert listed_session.title == "What is here?"
        await client.agent.load_session(cwd=client.directory, session_id=session, mcp_servers=[])
        assert client.get_text(kind="user_message_chunk") == "What is here?"
        assert client.get_text() == "Looking.Empty."
        assert [update.status for update in client.get_updates("tool_call_update")] == ["completed"]
        await client.send_prompt(session, "Sure?")

    session = run_scenario(create_and_close_session)
    run_scenario(list_and_load_session, "--yes")
    assert "Empty." in fake.requests[-1].texts


@pytest.mark.installed_agents
@pytest.mark.parametrize("agent_name", ["claude-code", "codex"])
def test_installed_agent_edits_are_reported_as_diffs(agent_name, run_scenario, home, workspace):
    harness, path = BackendHarness(agent_name, home, workspace), str(workspace / "a")
    patch = "*** Begin Patch\n*** Update File: a\n@@\n-old\n+new\n*** End Patch\n"
    edit_call = Call("Edit", {"file_path": path, "old_string": "old", "new_string": "new"})
    edit_call = create_patch_call(patch) if agent_name == "codex" else edit_call
    harness.script(harness.create_write_call("a", "old\n"), edit_call, "Done.")

    async def run_client(client):
        await client.send_prompt(session := await client.create_session(), "Go.")
        diffs = [
            diff
            for update in client.get_updates("tool_call_update")
            for diff in update.content or ()
        ]
        assert [(diff.path, diff.old_text, diff.new_text) for diff in diffs] == [
            (path, None, "old\n"),
            (path, "old\n", "new\n"),
        ]
        await client.agent.load_session(cwd=client.directory, session_id=session, mcp_servers=[])
        calls = [
            (c.kind, c.title.split()[1:], c.locations[0].path)
            for c in client.get_updates("tool_call")
        ]
        assert calls == [("edit", ["a"], path)] * 4

    with contextlib.ExitStack() as stack:
        stack.callback(harness.server.stop_serving)
        run_scenario(run_client, "--on", agent_name, "--yes")


@pytest.mark.slow
def test_prompt_accepts_images_resources_and_links(run_scenario, fake):
    fake.script(Reply("Seen."))
    image_block = {
        "type": "image",
        "mimeType": "image/jpeg",
        "data": base64.b64encode(create_image()).decode(),
    }
    resource = {"type": "resource", "resource": {"uri": "file:///p/a.py", "text": "unsaved"}}
    secret_resource = {
        "type": "resource",
        "resource": {"uri": "file:///p/.env", "text": "PASSWORD=short"},
    }
    link = {"type": "resource_link", "name": "b", "uri": "file:///p/b%20c.py"}

    async def run_client(client):
        session = await client.create_session()
        await client.send_prompt(
            session, "Compare ", resource, " and ", link, image_block, secret_resource
        )
        for invalid_block in (" ", image_block | {"data": "AAAA"}, image_block | {"type": "audio"}):
            with pytest.raises(acp.RequestError) as exc_info:
                await client.send_prompt(session, invalid_block)
            assert exc_info.value.code == -32602

    run_scenario(run_client)
    text = "".join(fake.requests[0].texts)
    assert 'Compare </p/a.py> and </p/b c.py></p/.env>\n\n<file path="/p/a.py">\nunsaved\n' in text
    assert "PASSWORD" not in text
    assert fake.requests[0].images == 1


@pytest.mark.slow
def test_mode_and_model_changes_apply_to_next_turn(run_scenario, fake, workspace):
    fake.models["anthropic"] = ["claude-other"]
    fake.script(Reply(calls=[Call("write_file", {"path": "a", "content": "x"})]), Reply("Done."))
    fake.script(Reply("A plan."))

    def list_model_options(client):
        updates = client.get_updates("config_option_update")
        return [option.value for update in updates for option in update.config_options[1].options]

    async def run_client(client):
        session = await client.create_session()
        await async_wait_until(lambda: "anthropic:claude-other" in list_model_options(client))

        await client.agent.set_session_mode(session_id=session, mode_id="yes")
        await client.send_prompt(session, "Write")
        assert (workspace / "a").exists()
        assert client.requests == []
        option_arguments = {"session_id": session, "config_id": "model", "value": "openai:gpt-5.5"}
        response = await client.agent.set_config_option(**option_arguments)
        assert [option.current_value for option in response.config_options] == [
            "yes",
            "openai:gpt-5.5",
        ]
        assert "Handoff to openai:gpt-5.5" in client.get_text()

        await client.send_prompt(session, "/plan Think")
        assert client.get_updates("current_mode_update")[-1].current_mode_id == "plan"

    run_scenario(run_client)
    assert fake.requests[-1].dialect == "openai"
    assert fake.requests[-1].texts[-1] == "Think"


@pytest.mark.slow
def test_commands_that_need_a_terminal_are_unavailable(run_scenario):
    expected_by_line = {
        "/help": "| /undo",
        "/k openai": "/k is unavailable over ACP",
        "/nonsense": "Unknown command /nonsense",
    }

    async def run_client(client):
        session = await client.create_session()
        for line, expected_message in expected_by_line.items():
            assert await client.send_prompt(session, line) == "end_turn"
            assert expected_message in client.get_text()
        [update] = client.get_updates("available_commands_update")
        command_names = {command.name for command in update.available_commands}
        assert command_names & {"undo", "status", "quit", "key"} == {"undo", "status"}

    run_scenario(run_client)


@pytest.mark.slow
def test_parallel_subagent_output_is_reported_under_its_own_call(run_scenario, fake):
    def reply_by_prompt(request):
        prompt = request.texts[-1].split()[-1]
        if not request.results and prompt == "Delegate":
            return Reply(calls=[Call("task", {"prompt": name}) for name in ("left", "right")])
        if not request.results:
            return Reply(calls=[Call("file_info", {"path": f"{prompt}.txt"})])
        return Fault("silence", Reply("Keeps both subagents running."))

    fake.script(*[reply_by_prompt] * 5)

    def get_output_by_title(client):
        titles = {call.tool_call_id: call.title for call in client.get_updates("tool_call")}
        updates = (update for update in client.get_updates("tool_call_update") if update.content)
        return {titles[update.tool_call_id]: update.content[0].content.text for update in updates}

    async def run_client(client):
        session = await client.create_session()
        turn_task = asyncio.create_task(client.send_prompt(session, "Delegate"))
        await async_wait_until(lambda: len(get_output_by_title(client)) == 2)
        await async_wait_until(lambda: len(fake.requests) == 5)
        assert get_output_by_title(client) == {
            "task left": "```\nfile_info left.txt\n```",
            "task right": "```\nfile_info right.txt\n```",
        }
        await client.agent.cancel(session_id=session)
        await turn_task

    run_scenario(run_client)


@pytest.mark.slow
def test_client_mcp_server_is_started_and_terminated(run_scenario, fake, workspace):
    server_source = """
        import os
        from mcp.server import MCPServer
        server = MCPServer("zoo")
        @server.tool()
        def animal() -> str:
            return os.environ["ANIMAL"].upper()
        server.run()
    """
    variables = [schema.EnvVariable(name="ANIMAL", value="zebra")]
    arguments = ["-c", textwrap.dedent(server_source)]
    server = schema.McpServerStdio(
        name="zoo", command=sys.executable, args=arguments, env=variables
    )
    fake.script(
        Reply(calls=[Call("mcp_call", {"tool": "zoo.animal", "arguments": {}})]), Reply("Ok.")
    )

    async def run_client(client):
        client.answers.put_nowait("allow_once")
        await client.send_prompt(await client.create_session(mcp_servers=[server]), "Which animal?")
        assert client.requests[0].tool_call_id == client.get_updates("tool_call")[0].tool_call_id

    run_scenario(run_client)
    assert "ZEBRA" in fake.requests[-1].results[0]


@pytest.mark.slow
def test_request_errors_include_hint_and_keep_server_running(run_scenario, fake):
    fake.script(Fault("quota"))

    async def run_client(client):
        session, agent = await client.create_session(), client.agent
        client.answers.put_nowait("reject_once")  # Declines the failover offer.
        for expected_message, request in {
            "absolute path": agent.new_session(cwd="relative", mcp_servers=[]),
            "Start a new thread": agent.load_session(cwd="/", session_id="gone", mcp_servers=[]),
            "Load it first": client.send_prompt("gone", "Hello"),
            "Available modes: no_edit, plan": agent.set_session_mode(
                session_id=session, mode_id="yes"
            ),
            "Did you mean 'openai'": agent.set_config_option("model", session, "opnai"),
            "Unknown method": agent.ext_method("other", {}),
            "/switch": client.send_prompt(session, "Hello"),
        }.items():
            with pytest.raises(acp.RequestError, match=expected_message):
                await request

    run_scenario(run_client, "--on", "anthropic", "--no-edit")


@contextlib.contextmanager
def spawn_raw_server(workspace, *arguments):
    """Run `segue acp` with `arguments` in `workspace` and yield `(process, send_messages)`.

    `send_messages` writes its arguments to stdin and returns the next JSON-RPC response.
    """

    def send_messages(*messages):
        lines = (m if isinstance(m, str) else json.dumps(m) for m in messages)
        print(*lines, sep="\n", file=process.stdin, flush=True)
        return next(reply for reply in map(json.loads, process.stdout) if "id" in reply)

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [SEGUE_EXECUTABLE, "acp", *arguments], cwd=workspace, text=True, **pipes
    ) as process:
        yield process, send_messages


def test_stdout_contains_only_protocol_messages(fake, workspace, home):
    (tools_directory := home / ".segue" / "tools").mkdir(parents=True)
    (tools_directory / "loud.py").write_text("import segue, os\nos.system('echo noise')\n")
    with spawn_raw_server(workspace, "--on", "anthropic", "--debug") as (process, send_messages):
        assert send_messages("not json")["error"]["code"] == -32700
        new_session_params = {"cwd": str(workspace), "mcpServers": []}
        session_params = send_messages(
            {"id": 1, "method": "session/new", "params": new_session_params}
        )["result"]
        prompt_params = session_params | {"prompt": [{"type": "text", "text": "Never mind"}]}
        prompt_request = {"id": 2, "method": "session/prompt", "params": prompt_params}
        prompt_response = send_messages(
            prompt_request, {"method": "session/cancel", "params": session_params}
        )
        assert prompt_response["result"] == {"stopReason": "cancelled"}
        process.send_signal(signal.SIGTERM)
        assert all(json.loads(line)["jsonrpc"] for line in process.stdout)
        assert process.wait() == 0
        assert "noise" in process.stderr.read()


def test_missing_key_error_names_the_key_command(fake, workspace, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with spawn_raw_server(workspace, "--on", "anthropic") as (_, send_messages):
        new_session_params = {"cwd": str(workspace), "mcpServers": []}
        error_response = send_messages(
            {"id": 1, "method": "session/new", "params": new_session_params}
        )
    assert "segue key anthropic" in error_response["error"]["message"]


def test_server_rejects_stdin_that_is_not_a_pipe(workspace):
    process = subprocess.run(
        [SEGUE_EXECUTABLE, "acp"], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert process.returncode == 2
    assert "requires pipes or sockets" in process.stderr
