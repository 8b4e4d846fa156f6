import os

import pytest

from segue.sandbox.registry import GUARANTEES
from segue.testing import Call, Fault, Reply

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_installed_agents(fake, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)


def get_findings(result, state):
    return {f["subject"]: f["detail"] for f in result.json["findings"] if f["state"] == state}


def test_models_lists_every_ready_server(segue, fake, monkeypatch):
    monkeypatch.delenv("MISTRAL_API_KEY")
    fake.models["groq"].append("nonesuch")
    fake.models["vllm"] = []
    listings = segue("models", "--json").json
    assert {listing["source"] for listing in listings} == {"live"}
    models_by_server = {
        entry["server"]: {m["id"]: m for m in entry["models"]} for entry in listings
    }
    assert not {"mistral", "vllm"} & models_by_server.keys()
    assert "whisper-1" not in models_by_server["openai"]
    haiku_model = models_by_server["anthropic"]["claude-haiku-4-5"]
    assert haiku_model["context_window"] == 200_000
    assert haiku_model["input_price"] == 1
    assert haiku_model["output_price"] == 5
    assert models_by_server["groq"]["nonesuch"]["input_price"] is None
    assert models_by_server["ollama"]["qwen3:latest"]["input_price"] == 0


def test_offline_model_list_names_its_source(segue, fake):
    empty_key_env = {"GROQ_API_KEY": ""}
    assert "offline: the bundled catalog" in segue("models", "groq", env=empty_key_env).stdout
    fake.models["groq"] = ["nonesuch"]
    segue("models", "groq")
    output = segue("models", "groq", env={"GROQ_API_KEY": "wrong-key-0123456789"}).stdout
    fake.rejections.clear()
    assert "Cannot fetch the model list of groq" in output
    assert "offline: its last live list" in output
    assert output.split()[-4] == "nonesuch"
    assert output.split()[-2:] == ["unknown", "unknown"]


def test_tools_output_matches_request_declarations(segue, fake):
    fake.script(Reply("Hello."))
    segue("ask", "hi", "--no-edit")
    tools = segue("tools", "--no-edit", "--json", env={"ANTHROPIC_API_KEY": ""}).json
    declared_tools = [tool["name"] for tool in tools if tool["offered"] and not tool["deferred"]]
    assert [*declared_tools, "call_tool"] == fake.requests[0].tools
    assert next(tool for tool in tools if tool["name"] == "write_file")["why_not"] == "--no-edit"
    assert "not named by --tools" in segue("tools", "--tools", "bash").stdout


def test_trace_reports_metrics_without_message_text(segue, fake):
    assert segue("trace").stdout == "No request has been made yet.\n"
    tool_reply = Reply(calls=[Call("list_dir")], usage=(100, 10))
    fake.script(Fault("rate_limit"), tool_reply, Reply("Private words.", usage=(200, 20)))
    segue("ask", "hi", "--on", "anthropic:claude-haiku-4-5")
    result = segue("trace", 2, "--json")
    assert [trace["tool_calls"] for trace in result.json["recent"]] == [1, 0]
    (day,) = result.json["days"]
    assert day["requests"] == 3
    assert day["errors"] == 1
    assert day["usage"]["input_tokens"] == 300
    assert day["cost_usd"] == pytest.approx(450e-6)
    assert "Private" not in result.stdout


def test_doctor_reports_config_targets_and_sandbox_guarantees(segue, fake, workspace, configure):
    configure('[fallback]\nchain = ["groq"]')
    (workspace / ".segue").mkdir()
    (workspace / ".segue" / "config.toml").write_text("[defaults]\nyes = true")
    result = segue("doctor", "--json", env={"GROQ_API_KEY": ""}, status=1)
    assert get_findings(result, "ok")["configuration"].count("config.toml") == 2
    assert get_findings(result, "ok")["default target"].startswith("anthropic:")
    assert "defaults.yes" in get_findings(result, "note")["project"]
    assert "segue key groq" in get_findings(result, "problem")["standby"]
    assert result.json["guarantees"].keys() == GUARANTEES.keys()
    assert fake.key not in result.stdout
    assert fake.requests == []


def test_doctor_continues_after_failed_checks(segue, fake, home, configure):
    configure(f'[defaults]\ntheme = "{fake.key}"')
    (home / ".segue" / "segue.db").write_text("no database" * 100)
    output = segue("doctor", status=1).stdout
    assert "To fix: configuration, store" in output
    assert "defaults.theme cannot be" in output
    assert "No network unless granted" in output
    assert fake.key not in output
