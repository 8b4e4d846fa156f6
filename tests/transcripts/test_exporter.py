import asyncio
import json
import shlex

import pytest

from segue.config.loader import load_settings
from segue.core.entries import CompactionEntry
from segue.core.messages import TextPart
from segue.testing import Call, Reply
from segue.transcripts.claude import get_project_directory
from segue.transcripts.discovery import detect_transcript
from segue.transcripts.exporter import export_transcript
from support.agents import BackendHarness
from support.cli import run_prompts
from support.transcripts import format_entries, import_entries

EXPECTED_ENTRIES = [
    "user: What is in it?",
    "assistant: Reading. + read_file(call_1)",
    "tool: read_file(call_1) = ZEBRA",
    "assistant: A zebra.",
]


@pytest.fixture
def session_directory(fake, workspace):
    """A workspace whose name has shell metacharacters, with a session that made one tool call."""
    (directory := workspace / "it's $(here)").mkdir()
    (directory / "a.txt").write_text("ZEBRA")
    call = Call("read_file", {"path": "a.txt"}, "call_1")
    fake.script(Reply("Reading.", reasoning="Private.", calls=[call]), Reply("A zebra."))
    run_prompts(directory, "What is in it?", name="mine", on="anthropic")
    return directory


@pytest.mark.slow
def test_claude_code_export_creates_new_private_file(session_directory, segue, home):
    commands = [shlex.split(segue("export", "mine", "--to", "claude-code").stdout) for _ in "12"]
    files = sorted((home / ".claude").glob("projects/*/*"))
    assert sorted(commands) == [
        ["cd", str(session_directory), "&&", "claude", "--resume", file.stem] for file in files
    ]
    assert {path.stat().st_mode & 0o077 for path in (home / ".claude").rglob("*")} == {0}
    assert format_entries(import_entries(files[0])) == EXPECTED_ENTRIES
    assert "Private" not in files[0].read_text()


def test_codex_export_round_trips(session_directory, segue, home, workspace, request):
    request.addfinalizer(
        (harness := BackendHarness("fake-codex", home, workspace)).server.stop_serving
    )
    config_path = home / ".segue" / "config.toml"
    config_path.write_text(config_path.read_text().replace(harness.name, "codex"))
    result = segue("export", "mine", "--to", "codex", env={"MODEL_URL": harness.url})
    (file,) = (home / ".codex").glob("sessions/*/*/*/rollout-*")
    records = [json.loads(line) for line in file.read_text().splitlines()]
    assert result.stdout.split()[-2:] == ["resume", records[0]["payload"]["id"]]
    assert all(record["timestamp"] for record in records)
    assert format_entries(import_entries(file)) == EXPECTED_ENTRIES


def test_injected_context_is_exported_as_meta_record(workspace):
    entries, settings = (
        [CompactionEntry(1, "SUMMARY", (TextPart("Go."),))],
        load_settings(str(workspace)).settings,
    )
    path = asyncio.run(export_transcript("claude-code", entries, str(workspace), settings)).path
    with open(path) as file:
        assert [json.loads(line)["isMeta"] for line in file] == [True, False]
    assert "SUMMARY" in format_entries(import_entries(path))[0]
    assert detect_transcript(path).read_title() == "Go."
    assert detect_transcript(path).is_created_by_segue()


@pytest.mark.slow
def test_rejected_export_writes_no_file(session_directory, segue, home, configure):
    configure('[servers.codex]\ncommand = ["/absent/codex"]')
    assert "Install `codex`" in segue("export", "mine", "--to", "codex", status=2).stderr
    assert (
        "cannot be combined" in segue("export", "mine", "--to", "codex", "-o", "x", status=2).stderr
    )
    assert not (home / ".codex").exists()


def test_claude_project_directory_replaces_each_utf16_code_unit(home):
    assert get_project_directory("/a b/é😀") == f"{home}/.claude/projects/-a-b----"
