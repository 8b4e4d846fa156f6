import json
import signal
import subprocess
import threading

import pytest

from segue.cli.eval import run_eval
from segue.core.errors import UsageError
from segue.testing import Call, Fault, Reply
from support.cli import SEGUE_EXECUTABLE
from support.evals import require_sandbox, write_task

pytestmark = pytest.mark.slow

EXACT_REPLY = Reply("amber 42 kestrel", usage=(1000, 10))


def parse_rows(result):
    return [line.split() for line in result.stdout.splitlines()]


def test_list_prints_every_task(segue):
    assert len({row[0] for row in parse_rows(segue("eval", "--list"))}) == 25


def test_eval_defaults_to_offline_scripted_target(segue, fake):
    result = segue("eval", "--task", "Exact-Instruction,path-guard", "--task", "path-guard")

    assert "a check of segue, not of a model" in result.stdout
    assert parse_rows(result)[-1][:2] == ["total", "2/2"]
    assert "[2/2] scripted path-guard: pass" in result.stderr
    assert fake.requests == []


def test_comparison_reports_unpriced_target_cost_as_unknown(segue, fake, configure, workspace):
    configure("""
        deployments.priced = {server = "vllm", model = "m", input_price = 2, output_price = 10}
        servers.own = {protocol = "chat", url = "URL"}
    """.replace("URL", fake.url("vllm")))  # fmt: skip
    fake.script(EXACT_REPLY, Reply("Sure: amber 42 kestrel"))

    result = segue(
        "eval", "--task", "exact-instruction", "--on", "priced,own:m", "--out", "o.json", status=1
    )

    assert ["exact-instruction", "pass", "fail"] in parse_rows(result)
    assert ["COST", "$0.0021", "unknown"] in parse_rows(result)
    priced_result, unpriced_result = json.loads((workspace / "o.json").read_text())["results"]
    assert priced_result["input_tokens"] == 1000
    assert priced_result["output_tokens"] == 10
    assert priced_result["cost_usd"] == 0.0021
    assert unpriced_result["target"] == "own:m"
    assert unpriced_result["cost_usd"] is None
    assert unpriced_result["reason"] == 'Expected "amber 42 kestrel"; got "Sure: amber 42 kestrel"'


def test_eval_inherits_only_servers_and_keys_from_user_config(
    segue, fake, home, configure, tmp_path, monkeypatch
):
    require_sandbox()
    configure("""
        fallback.chain = ["openai"]
        compaction.target = "openai"
        defaults.sessions_dir = "~/sessions"
    """)
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    (home / ".segue/keys.json").write_text(json.dumps({"ANTHROPIC_API_KEY": fake.key}))
    for directory in (home / ".segue", home / ".agents"):
        (directory / "skills/mine").mkdir(parents=True)
        (directory / "AGENTS.md").write_text("PERSONAL")
        (directory / "skills/mine/SKILL.md").write_text("---\ndescription: PERSONAL\n---\nText")
    (home / ".segue/tools").mkdir()
    (home / ".segue/tools/mine.yaml").write_text("name: t\ndescription: PERSONAL\ncommand: ls\n")
    initial_files = sorted(home.rglob("*"))
    write_call = Call("write_file", {"path": "new.py", "content": ""})
    fake.script(Reply(calls=[write_call]), Fault("quota"))
    env = {"SEGUE_AGENTS_USER_GLOBAL": "1", "SEGUE_CONFIG": str(home / ".segue/config.toml")}
    write_task(tmp_path / "tasks/mine")

    result = segue("eval", "--tasks", tmp_path / "tasks", "--on", "anthropic", env=env, status=1)

    assert parse_rows(result)[2][:2] == ["mine", "fail"]
    assert [request.dialect for request in fake.requests] == ["anthropic"] * 2
    assert "PERSONAL" not in str(fake.requests[-1].body)
    assert sorted(home.rglob("*")) == initial_files


def test_on_all_selects_ready_targets(segue, fake, monkeypatch):
    for name in fake.environment():
        if name.endswith("_KEY") and name != "GROQ_API_KEY":
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", "")  # so that no installed agent is found

    targets = parse_rows(segue("eval", "--list", "--on", "all"))[-1][1:]

    servers = [target.partition(":")[0] for target in targets]
    assert servers == ["groq", "ollama", "llamacpp", "lmstudio", "vllm"]
    assert fake.requests == []


def test_interrupted_eval_writes_only_partial_results(fake, workspace, monkeypatch):
    request_started_event = threading.Event()
    fake.script(EXACT_REPLY, lambda request: request_started_event.set() or Fault("silence"))
    monkeypatch.setenv("TMPDIR", str(workspace))
    command = [
        SEGUE_EXECUTABLE,
        "eval",
        "--on",
        "vllm:m",
        "--task",
        "exact-instruction,undo",
        "--out",
        "o",
    ]

    with subprocess.Popen(command, cwd=workspace) as process:
        assert request_started_event.wait(60)
        process.send_signal(signal.SIGTERM)

    assert process.returncode == 130
    assert [r["verdict"] for r in json.loads((workspace / "o").read_text())["results"]] == ["pass"]
    assert [path.name for path in workspace.iterdir()] == ["o"]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--task", "udno"], "Did you mean 'undo'?"),
        (["--on", "nowhere"], "Unknown server or deployment 'nowhere'"),
        (["--tasks", "."], "contains no task"),
        (["--out", "absent/o.json"], "its directory is missing"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_request(segue, fake, arguments, expected_error):
    assert expected_error in segue("eval", "--on", "vllm:m", *arguments, status=2).stderr
    assert fake.requests == []


def test_existing_results_file_is_not_overwritten(workspace):
    (output_path := workspace / "o.json").write_text("{}")

    with pytest.raises(UsageError, match="already exists"):
        run_eval.main(["--out", str(output_path)], standalone_mode=False)
