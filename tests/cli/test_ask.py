import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from segue.testing import Call, Fault, Reply
from support.cli import SEGUE_EXECUTABLE, create_image

USAGE_FIELDS = [
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
]


@pytest.mark.slow
def test_stdout_contains_only_the_final_answer(fake, segue):
    tool_reply = Reply("Let me look.", "Private thought.", [Call("list_dir")])
    fake.script(
        tool_reply, Fault("cut", Reply("An answer that breaks off.")), Reply("The **answer**.")
    )

    result = segue("ask", "What", "is", "here?", "--id", "one", "--show-reasoning")

    assert result.stdout == "The **answer**.\n"
    assert result.stderr.startswith("session one · anthropic:claude-sonnet-5-6\n")
    for expected_text in ("Let me look.", "Private thought.", "list_dir", "Trying again"):
        assert expected_text in result.stderr
    assert fake.requests[0].texts[-1] == "What is here?"


@pytest.mark.slow
def test_continued_session_keeps_its_new_target(fake, segue, workspace):
    fake.script(Reply("One.", "signed"), Reply("Two."), Reply("Three."))
    (workspace / ".git").mkdir()
    (workspace / "sub").mkdir()
    segue("ask", "First", "--id", "amber-heron")

    handoff_run = segue("continue", "amb", "Second", "--on", "google")
    followup_run = segue(
        "ask", "--continue", "Third", cwd=workspace / "sub", env={"SEGUE_PROVIDER": "groq"}
    )

    assert (
        "handoff: 2 messages and 0 tool calls carried; 1 reasoning block stays with anthropic"
        in handoff_run.stderr
    )
    assert "handoff" not in followup_run.stderr
    assert [request.dialect for request in fake.requests] == ["anthropic", "google", "google"]


@pytest.mark.slow
def test_handoff_preview_needs_no_key_or_request(fake, segue, monkeypatch):
    fake.script(Reply("", "signed", [Call("list_dir")]), Reply("One."))
    segue("ask", "First", "--id", "s")
    for name in fake.environment():
        monkeypatch.delenv(name)

    google_report, mistral_report = (
        segue("handoff", "s", "--on", on, "--json").json for on in ("google", "mistral")
    )
    strict_result = segue("handoff", "s", "--on", "deepseek", "--accept-loss", "exact", status=1)

    assert google_report["text_sha256"] == mistral_report["text_sha256"]
    assert {item["grade"] for item in google_report["items"]} == {
        "exact",
        "restructured",
        "compensated",
        "degraded",
    }
    assert google_report["context_window"] > google_report["estimated_tokens"] > 500
    assert "Capabilities lost: images" in strict_result.stdout
    assert len(fake.requests) == 2


def test_json_output_is_one_event_per_line_ending_with_result(fake, segue):
    fake.script(Reply(calls=[Call("list_dir")], usage=(10, 2)), Reply("Done.", usage=(20, 3)))

    *events, result = segue("ask", "Go", "--json", "--id", "s").events

    assert {"session", "tool_call", "tool_result", "text"} <= {event["type"] for event in events}
    assert result["type"] == "result"
    assert result["session"] == "s"
    assert result["text"] == "Done."
    assert result["stop"] == "end"
    assert list(result["usage"]) == USAGE_FIELDS
    assert result["usage"]["input_tokens"] == 30
    assert result["cost_usd"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_reason"),
    [
        (".env", "may hold credentials"),
        ("~/.aws/credentials", "may hold credentials"),
        ("link-to-env", "may hold credentials"),
        (".env.link", "may hold credentials"),
        ("data/a.csv", "deny rule `read(data/**)` covers data/a.csv"),
    ],
)
def test_protected_file_is_not_attached(
    fake, segue, workspace, home, configure, name, expected_reason
):
    configure('[permissions]\ndeny = ["read(data/**)"]')
    for path in (".env", "plain", "data/a.csv", home / ".aws/credentials"):
        (workspace / path).parent.mkdir(exist_ok=True)
        (workspace / path).write_text("PASSWORD=short\n")
    (workspace / "link-to-env").symlink_to(".env")
    (workspace / ".env.link").symlink_to("plain")

    assert expected_reason in segue("ask", f"See @{name}", status=2).stderr
    assert fake.requests == []
    assert "See" not in segue("list").stdout


def test_directory_mention_is_reported_as_directory(fake, segue, workspace):
    (workspace / "src").mkdir()
    fake.script(Reply("Seen."))
    assert "src/: it is a directory" in segue("ask", "See @src/").stderr


def test_dash_reads_prompt_from_stdin(fake, segue):
    fake.script(Reply("Seen."))
    segue("ask", "-", stdin="All of it.")
    assert fake.requests[0].texts[-1] == "All of it."


def test_continue_rejects_prompt_as_session_id(fake, segue):
    assert "id before the prompt" in segue("continue", "fix it", status=2).stderr


@pytest.mark.slow
def test_prompt_includes_stdin_and_attachments(fake, segue, workspace):
    (workspace / "my notes.txt").write_bytes(b"\xef\xbb\xbfnoted\r\n")
    (workspace / "shot.png").write_bytes(create_image())
    (workspace / "private").write_text("unmentioned")
    fake.script(Reply("Seen."))

    segue("ask", "Use @property, see @shot.png.", "@my notes.txt", stdin="piped @private")

    prompt_text = "".join(fake.requests[0].texts)
    for expected_text in ("Use @property", ">\nnoted", "piped @private"):
        assert expected_text in prompt_text
    assert "unmentioned" not in prompt_text
    assert fake.requests[0].images == 1


@pytest.mark.slow
def test_schema_option_validates_json_answer(fake, segue, workspace):
    (workspace / "s.json").write_text('\ufeff{"type": "object", "required": ["n"]}')
    fake.script(Reply("{}"), Reply('{"n": 1}'))

    assert segue("ask", "Count", "--schema", "s.json", "--stream").json == {"n": 1}


@pytest.mark.parametrize(
    ("script", "arguments", "expected_status", "expected_text"),
    [
        ([Fault("quota")], [], 1, "Error: anthropic:claude-sonnet-5-6:"),
        ([Fault("silence")], ["--retries", 0, "--idle-timeout-seconds", 0.2], 1, "no data from"),
        ([Reply("Half", stop="length")], [], 3, "token limit"),
        ([Reply("No.", stop="refusal")], [], 3, "refused"),
        (
            [Reply(calls=[Call("write_file", {"path": "a", "content": ""})]), Reply("Hm.")],
            [],
            3,
            "--yes",
        ),
        (
            [Reply(calls=[Call("read_file", {"path": "../x"})]), Reply("Hm.")],
            ["--yes"],
            3,
            "--allow-read-path",
        ),
        ([], ["--on", "gogle"], 2, "Did you mean 'google'?"),
        ([], ["--on", "azure"], 2, "azure:NAME"),
        ([], ["--tools", "reed_file"], 2, "Did you mean 'read_file'?"),
        ([], ["--reasoning", "hard"], 2, "Use one of: none, minimal"),
        ([], ["--continue"], 2, "no session"),
        ([], ["--id", "../x"], 2, "cannot be a session id"),
        ([], ["@missing/file.txt"], 2, "no such file"),
        ([], ["--schema", "missing.json"], 2, "Cannot read the --schema file"),
        ([], ["--idle-timeout-seconds", "inf"], 2, "idle_timeout_seconds"),
        ([], ["--frobnicate"], 2, "segue ask --help"),
    ],
)
def test_exit_status_matches_stop_reason(
    fake, segue, script, arguments, expected_status, expected_text
):
    fake.script(*script)

    result = segue("ask", "Go", *arguments, status=expected_status)

    assert expected_text in result.stderr
    if expected_status != 3:
        assert result.stdout == ""
        assert result.stderr.count("Error: ") == 1


@pytest.mark.slow
def test_session_is_locked_until_sigint_ends_the_turn(fake, segue, workspace):
    fake.script(Fault("silence", Reply("A long and unfinished answer.")), Reply("Back."))
    command = [SEGUE_EXECUTABLE, "ask", "Go", "--id", "s", "--stream"]

    with subprocess.Popen(
        command, cwd=workspace, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as first_process:
        assert first_process.stdout.read(1) == b"A"
        assert "in use by another segue" in segue("continue", "s", "Me too", status=1).stderr
        first_process.send_signal(signal.SIGINT)
        assert first_process.wait(30) == 130

    assert segue("continue", "s", "More").stdout == "Back.\n"


def test_missing_target_error_lists_checked_sources(segue):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        local_urls = {
            f"SEGUE_{name}_BASE_URL": url for name in ("OLLAMA", "LLAMACPP", "LMSTUDIO", "VLLM")
        }

        result = segue("ask", "Go", env=local_urls | {"PATH": ""}, status=2)

    for expected_text in ("ANTHROPIC_API_KEY", "ollama", "segue demo"):
        assert expected_text in result.stderr


@pytest.mark.slow
def test_target_selection_follows_precedence_order(fake, segue, configure, monkeypatch):
    fake.script(*[Reply("Hi.")] * 5)
    configure("[defaults]\ntarget = 'fast'\n[deployments.fast]\nserver = 'groq'\nmodel = 'quick'")
    target_env = {"SEGUE_PROVIDER": "mistral", "SEGUE_MODEL": "small"}

    segue("ask", "Go", "-p", "openai", "-m", "gpt-4.1", env=target_env)
    segue("ask", "Go", env=target_env)
    segue("ask", "Go")
    configure("")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    segue("ask", "Go")
    empty_key_env = {name: "" for name in fake.environment() if name.endswith("_KEY")}
    segue("ask", "Go", env=empty_key_env | {"PATH": ""})

    assert [r.dialect for r in fake.requests] == ["openai", "mistral", "groq", "openai", "ollama"]
    assert [r.model for r in fake.requests[:3]] == ["gpt-4.1", "small", "quick"]


def test_debug_output_masks_api_key(fake, segue, workspace):
    (workspace / "leak").write_text(fake.key)
    fake.script(Reply(calls=[Call("read_file", {"path": "leak"})]), Fault("quota"))

    result = segue("--debug", "ask", "Go", status=1)

    for expected_text in ("read_file", "/v1/messages", "Traceback"):
        assert expected_text in result.stderr
    assert fake.key not in result.stderr + json.dumps(fake.requests[1].body)


@pytest.mark.slow
def test_model_output_is_escaped_on_stderr(fake, segue):
    fake.script(
        Reply("\x1b]0;title\x07", calls=[Call("read_file", {"path": "\x1b[2J"})]), Reply("Done.")
    )

    assert "\x1b" not in segue("ask", "Go", "-v").stderr


def test_invalid_utf8_in_prompt_is_replaced(fake, segue):
    fake.script(Reply("Fine."))

    segue("ask", os.fsdecode(b"caf\xe9"))

    assert fake.requests[0].texts[-1] == "caf\ufffd"


@pytest.mark.slow
def test_first_request_stays_within_size_budget(fake, segue, workspace):
    (workspace / ".git").mkdir()
    fake.script(Reply("Hi."))

    segue("ask", "Go", "--on", "azure:gpt-5.5")

    assert fake.requests[0].size < 3600


# Modules that `ask` may import before its first request, in addition to their own imports.
ALLOWED_IMPORTS = "asyncio, click, fnmatch, hashlib, msgspec, pyreqwest.client, sqlite3"
# Packages that `ask` must not import before its first request.
DEFERRED_PACKAGES = (
    "segue.checkpoints",
    "segue.commands",
    "segue.permissions.shell.parser",
    "segue.sandbox",
    "segue.testing",
    "segue.tools.mcp",
    "segue.ui.chat",
    "segue.ui.rendering",
    "segue.ui.tui",
)
LIST_MODULES_SCRIPT = f"""
import os, sys, {ALLOWED_IMPORTS}
allowed_modules = set(sys.modules)
from segue.providers.http import ConnectionPool
def print_modules_and_exit(*arguments, **keywords):
    added = sorted(set(sys.modules) - allowed_modules)
    external = [name for name in added if not name.startswith(("segue", "pyreqwest"))]
    print(*external, "|", *(name for name in added if name.startswith("segue")), flush=True)
    os._exit(0)
ConnectionPool.send_request = print_modules_and_exit
from segue.cli import main
main()
"""


@pytest.mark.parametrize("name", DEFERRED_PACKAGES)
def test_deferred_package_exists(name):
    """A prefix that matches no module would make the import test pass vacuously."""
    assert importlib.util.find_spec(name) is not None


def test_ask_imports_only_allowed_modules_before_first_request(fake, workspace):
    command = [sys.executable, "-c", LIST_MODULES_SCRIPT, "ask", "Go", "--yes"]

    result = subprocess.run(
        command, cwd=workspace, input="", capture_output=True, text=True, check=True
    )

    external_modules, segue_modules = (part.split() for part in result.stdout.split("|"))
    assert set(external_modules) <= {"gc", "locale", "_locale"}
    assert "segue.cli.ask" in segue_modules
    assert [name for name in segue_modules if name.startswith(DEFERRED_PACKAGES)] == []


@pytest.mark.slow
def test_demo_runs_without_key_or_side_effects(segue, home, workspace):
    result = segue("demo")

    for expected_text in ("scripted", "handoff: ", "edit_file duration.py"):
        assert expected_text in result.stderr
    assert "the test passes" in result.stdout
    assert [*home.iterdir(), *workspace.iterdir()] == []


def test_attachment_problems_are_reported(fake, segue, workspace):
    (workspace / "old.txt").write_bytes("héllo".encode("cp1252"))
    (workspace / "bad.png").write_bytes(create_image()[:40])
    fake.script(Reply("Seen."))

    result = segue("ask", "See @typo.txt, @old.txt:12 and @bad.png with @property")

    for expected_text in ("attach typo.txt", "1 invalid sequence", "image is corrupt"):
        assert expected_text in result.stderr
    assert "property" not in result.stderr


@pytest.mark.parametrize(
    ("config", "expected_status", "expected_text"),
    [
        ("[compaction]\ntarget = 'nope'", 2, "config.toml: compaction.target: Unknown server"),
        (
            "defaults.target = 's:m'\nservers.s = {protocol = 'chat', url = 'http://h:99999'}",
            2,
            "not an http(s) URL",
        ),
        (
            "defaults.target = 's:m'\nservers.s = {protocol = 'chat', url = 'URL/wrong'}",
            1,
            "often ends in /v1",
        ),
    ],
)
def test_invalid_target_config_is_reported(
    fake, segue, configure, config, expected_status, expected_text
):
    configure(config.replace("URL", fake.url("vllm")))

    assert expected_text in segue("ask", "Go", status=expected_status).stderr
    fake.rejections.clear()


@pytest.mark.parametrize(
    ("redirection", "expected_status"), [(">&-", 0), ("2>&-", 0), ("<&-", 0), (">/dev/full", 1)]
)
def test_closed_or_full_stream_causes_no_internal_error(
    fake, workspace, redirection, expected_status
):
    fake.script(Reply("Fine."))
    command = ["sh", "-c", f'"$0" ask Go {redirection}', SEGUE_EXECUTABLE]

    result = subprocess.run(command, cwd=workspace, input="", capture_output=True, text=True)

    assert result.returncode == expected_status
    assert "bug" not in result.stdout + result.stderr
    assert "Exception" not in result.stderr
