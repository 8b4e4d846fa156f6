import asyncio
import contextlib
import json
import os
import shlex
import subprocess
import tomllib

import pytest

from segue.agent.project import open_project
from segue.core.entries import ContextEntry, get_active_entries
from segue.host.jsonrpc import JsonLineStream, JsonRpcConnection
from segue.testing import Call, Reply
from support.agent_models import ScriptedAgentModel
from support.agents import BackendHarness, restrict_network_to_loopback
from support.cli import run_prompts
from support.transcripts import format_entries, read_stored_entries

pytestmark = pytest.mark.installed_agents


@pytest.fixture(autouse=True)
def loopback_network():
    restrict_network_to_loopback()


@pytest.fixture
def start_agent(home, workspace, request, monkeypatch):
    """Return a function that configures an installed agent to use a scripted model."""

    def create_harness(name):
        request.addfinalizer((harness := BackendHarness(name, home, workspace)).server.stop_serving)
        settings = tomllib.loads((home / ".segue" / "config.toml").read_text())
        for key, value in settings["servers"][name]["env"].items():
            monkeypatch.setenv(key, value)
        return harness

    (workspace / "a.txt").write_text("ZEBRA")
    (workspace / "b.txt").write_text("OKAPI")
    return create_harness


def run_shell_command(command, cwd):
    arguments = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 90}
    process = subprocess.run(command, shell=True, cwd=cwd, **arguments)
    assert process.returncode == 0, process.stdout + process.stderr


def summarize_entries(entries):
    """Format `entries` without the call ids and result wrappers that differ between agents."""
    lines = format_entries(entries)
    markers_by_line = ([word for word in ("ZEBRA", "OKAPI") if word in line] for line in lines)
    return [
        markers[0] if markers else line.partition(" + ")[0]
        for line, markers in zip(lines, markers_by_line, strict=True)
    ]


def assert_both_files_read(entries):
    lines = summarize_entries(entries)
    assert lines[:2] + lines[4:5] == ["user: Read", "assistant: Both.", "assistant: Two animals."]
    assert len(entries[1].calls) == 2
    assert sorted(lines[2:4]) == ["OKAPI", "ZEBRA"]


def test_claude_code_transcript_is_imported(start_agent, segue, workspace):
    harness = start_agent("claude-code")
    harness.script(
        Reply(
            "Both.", calls=[harness.create_read_call("a.txt"), harness.create_read_call("b.txt")]
        ),
        "Two animals.",
    )
    run_shell_command("claude -p Read", workspace)
    assert_both_files_read(
        read_stored_entries(session_id := segue("import", "--from", "claude-code").stdout)
    )

    harness.script("<summary>Saw animals.</summary>", "Going on.", "In a fork.")
    run_shell_command("claude -p -c /compact && claude -p -c Next", workspace)
    assert segue("import", "--from", "claude-code").stdout == session_id
    assert_both_files_read(entries := read_stored_entries(session_id))
    assert "Saw animals." in get_active_entries(entries)[0].summary
    assert summarize_entries(entries)[5:] == ["compaction", "user: Next", "assistant: Going on."]

    run_shell_command("claude -p -c --fork-session Branch", workspace)
    fork_entries = read_stored_entries(segue("import", "--from", "claude-code").stdout)
    assert summarize_entries(get_active_entries(fork_entries)) == [
        *summarize_entries(get_active_entries(entries)),
        "user: Branch",
        "assistant: In a fork.",
    ]


async def run_codex_scenario(workspace):
    """Run a turn, a reverted turn, a compaction and a fork in `workspace`; return the fork's id."""
    pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "limit": 2**24}
    process = await asyncio.create_subprocess_exec(
        "codex", "app-server", cwd=workspace, **pipe_options
    )
    completed_turns = asyncio.Queue()

    def on_notification(method, params):
        if method == "turn/completed":
            completed_turns.put_nowait(params["turn"]["id"])

    connection = JsonRpcConnection(
        JsonLineStream(process.stdout, process.stdin), None, on_notification
    )
    serve_task = asyncio.create_task(connection.dispatch_messages())

    async def run_turn(thread, text):
        await connection.send_request(
            "turn/start", thread | {"input": [{"type": "text", "text": text}]}
        )
        return await completed_turns.get()

    async def open_thread(method, params):
        return {"threadId": (await connection.send_request(method, params))["thread"]["id"]}

    try:
        await connection.send_request(
            "initialize", {"clientInfo": {"name": "test", "version": "1"}}
        )
        thread = await open_thread("thread/start", {"sandbox": "danger-full-access"})
        await run_turn(thread, "Read")
        await connection.send_request(
            "thread/revert", thread | {"beforeTurnId": await run_turn(thread, "Oops")}
        )
        await connection.send_request("thread/compact/start", thread)
        await completed_turns.get()
        await run_turn(fork_thread := await open_thread("thread/fork", thread), "Next")
        return fork_thread["threadId"]
    finally:
        process.stdin.close()
        await asyncio.gather(serve_task, process.wait())


def test_codex_transcript_is_imported(start_agent, segue, workspace, home):
    harness = start_agent("codex")
    with open(home / ".codex" / "config.toml", "a") as file:
        file.write("[features]\nplugins = false\napps = false\n")
    harness.script(
        Reply(
            "Both.", calls=[harness.create_read_call("a.txt"), harness.create_read_call("b.txt")]
        ),
        "Two animals.",
    )
    harness.script("Taken back.", "Saw animals.", "Going on.")
    fork_id = asyncio.run(asyncio.wait_for(run_codex_scenario(workspace), 90))
    assert_both_files_read(
        entries := read_stored_entries(segue("import", "--from", "codex", fork_id).stdout)
    )
    assert "Saw animals." in get_active_entries(entries)[0].summary
    assert summarize_entries(entries)[5:] == ["compaction", "user: Next", "assistant: Going on."]


def test_pi_transcript_is_imported(start_agent, segue, workspace, home, request, monkeypatch):
    bin_directory = os.environ.get("SEGUE_TEST_AGENTS") or pytest.skip(
        "SEGUE_TEST_AGENTS is not set"
    )
    request.addfinalizer((model := ScriptedAgentModel()).server.stop_serving)
    monkeypatch.setenv("PATH", f"{os.path.abspath(bin_directory)}:/usr/bin:/bin")
    provider = {"baseUrl": f"{model.url}/v1", "api": "openai-completions", "apiKey": "dummy"}
    (directory := home / ".pi" / "agent").mkdir(parents=True)
    settings = {"providers": {"mock": provider | {"models": [{"id": "m1"}]}}}
    (directory / "models.json").write_text(json.dumps(settings))
    calls = [Call("read", {"path": name}) for name in ("a.txt", "b.txt")]
    model.script(Reply("Both.", calls=calls), "Two animals.")
    offline_variables = "PI_OFFLINE=1 PI_TELEMETRY=0 PI_SKIP_VERSION_CHECK=1"
    run_shell_command(f"{offline_variables} pi --provider mock --model m1 -p Read", workspace)
    assert_both_files_read(read_stored_entries(segue("import", "--from", "pi").stdout))


@pytest.mark.parametrize(
    ("agent", "directory_name"),
    [("claude-code", "it's é😀"), ("claude-code", "long" * 50), ("codex", "it's é😀")],
)
def test_exported_session_resumes_with_tool_calls(
    agent, directory_name, start_agent, fake, segue, workspace
):
    (directory := workspace / directory_name).mkdir()
    (directory / "a.txt").write_text("ZEBRA")
    call = Call("read_file", {"path": "a.txt"}, "call_1")
    fake.script(Reply("Reading.", reasoning="Private.", calls=[call]), Reply("A zebra."))
    run_prompts(directory, "What is in it?", name="mine", on="anthropic")

    harness = start_agent(agent)
    harness.script("Resumed.")
    *command_prefix, resume_argument, name = shlex.split(
        segue("export", "mine", "--to", agent).stdout
    )
    headless_flags = ["-p"] if agent == "claude-code" else ["exec", "--skip-git-repo-check"]
    run_shell_command(
        shlex.join([*command_prefix[3:], *headless_flags, resume_argument, name, "And now?"]),
        command_prefix[1],
    )

    body = harness.requests[-1]
    blocks = body.get("input") or [b for m in body["messages"] for b in m["content"] if "type" in b]
    call_block, result_block = (block for block in blocks if "call_1" in json.dumps(block))
    assert (call_block["type"], result_block["type"]) in [
        ("tool_use", "tool_result"),
        ("function_call", "function_call_output"),
    ]
    assert call_block["name"] == "read_file"
    assert "ZEBRA" in json.dumps(result_block)
    assert harness.count_in_last_request("What is in it?", "A zebra.", "And now?", "Private.") == [
        1,
        1,
        1,
        0,
    ]
    reimported_entries = read_stored_entries(
        segue("import", "--from", agent, "--project", str(directory)).stdout
    )
    assert summarize_entries(reimported_entries)[-4:] == [
        "ZEBRA",
        "assistant: A zebra.",
        "user: And now?",
        "assistant: Resumed.",
    ]


@pytest.mark.parametrize("agent", ["claude-code", "codex"])
def test_transcript_created_by_segue_is_labelled_and_never_default(
    agent, start_agent, segue, workspace
):
    harness = start_agent(agent)
    harness.script("One.", "Two.", "Three.")
    program = "claude -p" if agent == "claude-code" else "codex exec --skip-git-repo-check"
    run_shell_command(f"{program} Theirs", workspace)
    run_prompts(workspace, "Ours", on=agent, name="mine")
    with (
        open_project(str(workspace)) as project,
        contextlib.closing(project.store.open_session(project.find_session("mine"))) as session,
    ):
        session.append(ContextEntry("undo", "A-NOTE"))
    *_, resume_argument, name = shlex.split(segue("export", "mine", "--to", agent).stdout)
    titles = [line.rpartition("  ")[2] for line in segue("import", "--list").stdout.splitlines()]
    assert titles == ["(made by segue) Ours"] * 2 + ["Theirs"]
    assert (
        format_entries(read_stored_entries(segue("import", "--from", agent).stdout))[0]
        == "user: Theirs"
    )
    run_shell_command(f"{program} {resume_argument} {name} Next", workspace)
    assert harness.count_in_last_request("A-NOTE") == [1]
