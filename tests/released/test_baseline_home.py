"""Tests that the current code can use a `SEGUE_HOME` that commit 375facf wrote.

Approvals and trust are keyed by absolute path, so the data cannot be checked in. Instead, the
source of that commit runs in a subprocess against the fake provider. It comes from `git archive`,
or from the `src` directory that `SEGUE_TEST_BASELINE_SOURCE` names.
"""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from segue.testing import Call, FakeProvider, Reply
from support import mcp_server
from support.cli import create_image, run_segue
from support.context_files import write_file

pytestmark = pytest.mark.slow

BASELINE_COMMIT = "375facf025126861f778d467f6743f40add731c1"
TIMEOUT_SECONDS = 120
PERMISSION_DENIED_STATUS = 3
SIGNING_TARGETS = {
    "anthropic": "anthropic:claude-sonnet-5-6",
    "responses": "openai:gpt-5.5",
    "gemini": "google:gemini-4-hydrogen",
}
PRICED_TARGET = "anthropic:claude-sonnet-4-6"
APPROVED_COMMAND = "touch approved.txt"
# Each placeholder is in a different quoting context, which the declaration cache records.
QUOTE_TOOL = """\
name: quote
description: Print a text three times.
read_only: true
command: printf '[%s]' {text} "{text}" '{text}'
args:
  - {name: text}
"""
QUOTE_CALL = Call("quote", {"text": "a  b *"})
QUOTE_OUTPUT = "[a  b *]" * 3
QUOTE_OPTIONS = ("--tools", "quote", "--no-sandbox")


class BaselineInstallation:
    """Runs the source of `BASELINE_COMMIT`, with its home and projects under `directory`."""

    def __init__(self, directory, provider):
        self.directory, self.provider = directory, provider
        self.segue_home = directory / "home" / ".segue"
        self.segue_home.mkdir(parents=True)
        self._environment = {
            "HOME": str(self.segue_home.parent),
            "LANG": "C.UTF-8",
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(directory / "src"),
            **provider.environment(),
        }

    def get_project(self, name):
        (project := self.directory / name).mkdir(exist_ok=True)
        return project

    def start_python(self, project_name, *arguments, stdin=subprocess.DEVNULL, stderr=None):
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.get_project(project_name),
            env=self._environment,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def run_command(self, project_name, *arguments):
        return read_output(self.start_python(project_name, "-m", "segue", *arguments))

    def run_command_and_approve(self, project_name, *arguments):
        """Run segue with `arguments` in `project_name` on a pseudo-terminal, and answer its
        approval question with "always".
        """
        master_fd, slave_fd = pty.openpty()
        with open(master_fd, "r+b", buffering=0) as terminal:
            process = self.start_python(
                project_name, "-m", "segue", *arguments, stdin=slave_fd, stderr=slave_fd
            )
            os.close(slave_fd)
            output = b""
            while not output.endswith(b"\n> "):  # Input before the prompt is discarded.
                chunk = terminal.read(4096)
                assert chunk, output
                output += chunk
            terminal.write(b"a\n")
            read_output(process)


def read_output(process):
    """Wait for `process` to exit successfully and return its stdout."""
    try:
        stdout, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert process.returncode == 0, process.args
    return stdout


def extract_baseline_source(directory):
    if source := os.environ.get("SEGUE_TEST_BASELINE_SOURCE"):
        shutil.copytree(source, directory / "src")
        return
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    archive = subprocess.run(
        ["git", "archive", BASELINE_COMMIT, "src"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    if archive.returncode:
        reason = archive.stderr.decode().partition("\n")[0]
        pytest.skip(f"git cannot read commit {BASELINE_COMMIT[:7]}: {reason}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)


def create_sessions(baseline):
    baseline.provider.script(Reply("A weir.", usage=(1000, 100)), Reply("A sluice."))
    baseline.run_command("sessions", "ask", "What dams it?", "--id=active", "--on", PRICED_TARGET)
    baseline.run_command("sessions", "ask", "What drains it?", "--id=archived", "--on=openai")
    baseline.run_command("sessions", "archive", "archived")


def create_checkpoints(baseline):
    """Have `baseline` edit the projects `applied` and `undone`, and undo the second's edits."""
    for name in ("applied", "undone"):
        write_file(baseline.get_project(name) / "edited.txt", "old\n")
        edit = Call("edit_file", {"path": "edited.txt", "old_string": "old", "new_string": "new"})
        command = Call("bash", {"command": "mkdir new && echo created > new/file.txt"})
        baseline.provider.script(Reply(calls=[edit, command]), Reply("Done."))
        baseline.run_command(name, "ask", "Edit.", "--id", name, "--yes", "--no-sandbox")
    baseline.run_command("undone", "undo", "undone")


def create_approvals(baseline):
    for call in (
        Call("bash", {"command": APPROVED_COMMAND}),
        Call("write_file", {"path": "first.txt", "content": "x"}),
    ):
        baseline.provider.script(Reply(calls=[call]), Reply("Done."))
        baseline.run_command_and_approve("approvals", "ask", "Go.", "--no-sandbox")
    (baseline.get_project("approvals") / "approved.txt").unlink()


def create_signed_sessions(baseline):
    """Have `baseline` trust a project and call its YAML tool in one session per protocol."""
    project = baseline.get_project("trusted")
    write_file(project / ".agents/tools/quote.yaml", QUOTE_TOOL)
    write_file(project / "image.png", create_image())
    baseline.run_command("trusted", "trust", "--yes")
    for protocol, target in SIGNING_TARGETS.items():
        baseline.provider.script(
            Reply("Calling.", "First thought.", [QUOTE_CALL]), Reply("Done.", "Second thought.")
        )
        options = ("--id", protocol, "--on", target, "--reasoning", "high", *QUOTE_OPTIONS)
        baseline.run_command("trusted", "ask", "Quote @image.png", *options)


def create_mcp_listing(baseline):
    server = {"command": sys.executable, "args": [mcp_server.__file__], "read_only": True}
    write_file(
        baseline.get_project("mcp") / ".mcp.json", json.dumps({"mcpServers": {"test": server}})
    )
    baseline.run_command("mcp", "trust", "--yes")
    baseline.run_command("mcp", "mcp")


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline").resolve()
    extract_baseline_source(directory)
    with FakeProvider() as provider:
        installation = BaselineInstallation(directory, provider)
        process = installation.start_python("sessions", "-c", "import segue; print(segue.__file__)")
        assert Path(read_output(process).strip()).is_relative_to(directory)
        create_sessions(installation)
        create_checkpoints(installation)
        create_approvals(installation)
        create_signed_sessions(installation)
        create_mcp_listing(installation)
        assert provider.rejections == []
        cache_directory = installation.segue_home / "cache"
        assert (cache_directory / "prices.json").is_file()
        assert (
            len(list(cache_directory.glob("tools/*.json"))) == 3
        )  # Two declaration caches, one listing.
        yield installation


@pytest.fixture
def fake(baseline, monkeypatch):
    """The provider that the baseline used, since reasoning is replayed only to the same URL."""
    provider = baseline.provider
    provider.requests.clear()
    provider.rejections.clear()
    for name, value in provider.environment().items():
        monkeypatch.setenv(name, value)
    yield provider
    assert provider.rejections == []


@pytest.fixture
def run_current(baseline, fake, home):
    """Return a function that runs the current code on this test's copy of the baseline home."""
    shutil.copytree(baseline.segue_home, home / ".segue")

    def run_command(project_name, *arguments, status=0):
        return run_segue(*arguments, cwd=baseline.get_project(project_name), status=status)

    return run_command


@pytest.fixture
def call_tool(run_current, fake):
    """Return a function that runs one tool call without `--yes` and returns its result text."""

    def run_tool_call(project_name, call):
        fake.script(Reply(calls=[call]), Reply("Done."))
        run_current(project_name, "ask", "Go.", "--no-sandbox")
        return fake.requests[-1].results[-1]

    return run_tool_call


def read_project_files(project):
    paths = (path for path in project.rglob("*") if path.is_file())
    return {str(path.relative_to(project)): path.read_text() for path in paths}


ORIGINAL_FILES = {"edited.txt": "old\n"}
EDITED_FILES = {"edited.txt": "new\n", "new/file.txt": "created\n"}


@pytest.mark.parametrize("name", ["active", "archived", *SIGNING_TARGETS])
def test_export_has_the_same_entries_as_under_the_baseline(baseline, run_current, name):
    expected = json.loads(baseline.run_command("sessions", "show", name, "--json"))

    assert run_current("sessions", "show", name, "--json").json == expected


@pytest.mark.parametrize(
    ("name", "expected_answer"), [("active", "A weir."), ("archived", "A sluice.")]
)
def test_resumed_session_sends_its_history(run_current, fake, name, expected_answer):
    fake.script(Reply("Yes."))

    run_current("sessions", "continue", name, "Really?")

    assert expected_answer in fake.requests[-1].texts


@pytest.mark.parametrize(("query", "expected_name"), [("weir", "active"), ("sluice", "archived")])
def test_search_finds_the_session(run_current, query, expected_name):
    assert expected_name in run_current("sessions", "search", query).stdout


def test_restore_moves_the_session_out_of_the_archive(run_current, home):
    expected = run_current("sessions", "show", "archived", "--json").json["entries"]

    run_current("sessions", "restore", "archived")

    assert list((home / ".segue/sessions.archive").glob("*.zip")) == []
    assert run_current("sessions", "show", "archived", "--json").json["entries"] == expected


def test_baseline_turn_can_be_undone_and_redone(baseline, run_current):
    project = baseline.get_project("applied")

    run_current("applied", "undo", "applied")
    assert read_project_files(project) == ORIGINAL_FILES

    run_current("applied", "redo", "applied")
    assert read_project_files(project) == EDITED_FILES


def test_turn_undone_by_the_baseline_can_be_redone(baseline, run_current):
    project = baseline.get_project("undone")
    assert read_project_files(project) == ORIGINAL_FILES

    run_current("undone", "redo", "undone")

    assert read_project_files(project) == EDITED_FILES


@pytest.mark.parametrize(
    ("call", "expected_file_name"),
    [
        (Call("bash", {"command": APPROVED_COMMAND}), "approved.txt"),
        (Call("write_file", {"path": "second.txt", "content": "x"}), "second.txt"),
    ],
)
def test_call_with_a_saved_approval_runs(baseline, call_tool, call, expected_file_name):
    call_tool("approvals", call)

    assert (baseline.get_project("approvals") / expected_file_name).exists()


def test_call_without_a_saved_approval_is_denied(baseline, run_current, fake):
    fake.script(Reply(calls=[Call("bash", {"command": "touch other.txt"})]), Reply("Done."))

    run_current("approvals", "ask", "Go.", "--no-sandbox", status=PERMISSION_DENIED_STATUS)

    assert not (baseline.get_project("approvals") / "other.txt").exists()


def test_trusted_project_still_provides_its_tools(run_current):
    assert "quote" in run_current("trusted", "tools").stdout


def test_cached_yaml_tool_quotes_its_arguments_correctly(call_tool):
    assert call_tool("trusted", QUOTE_CALL) == QUOTE_OUTPUT


def test_cached_mcp_listing_equals_a_fresh_listing(call_tool, home):
    call = Call("mcp_find", {"query": "echo"})
    cached_listing = call_tool("mcp", call)
    shutil.rmtree(home / ".segue/cache/tools")

    assert "test.echo" in cached_listing
    assert cached_listing == call_tool("mcp", call)


def test_cached_price_equals_a_fresh_price(run_current, fake, home):
    def measure_cost(name):
        fake.script(Reply("Done.", usage=(1000, 100)))
        run_current("sessions", "ask", "Go.", "--id", name, "--on", PRICED_TARGET)
        return run_current("sessions", "show", name, "--json").json["cost_usd"]

    cached_cost = measure_cost("cached")
    shutil.rmtree(home / ".segue/cache")

    assert cached_cost > 0
    assert cached_cost == measure_cost("fresh")


@pytest.mark.parametrize("protocol", SIGNING_TARGETS)
def test_signed_reasoning_is_replayed_with_an_unchanged_tool_set(run_current, fake, protocol):
    fake.script(Reply("Yes."))

    run_current("trusted", "continue", protocol, "Really?", "--reasoning", "high", *QUOTE_OPTIONS)

    [request] = fake.requests
    assert request.protocol == protocol
    assert request.reasoning == ["First thought.", "Second thought."]
