import os
import tomllib

import pytest

from segue.agent.target_selection import NoTargetError
from segue.host.secrets import MASK
from segue.testing import Call, Reply
from support.credentials import read_saved_keys

INVALID_KEY = "wrong-key-0123456789"


def read_user_config(home):
    return tomllib.loads((home / ".segue" / "config.toml").read_text())


def test_initial_setup_recovers_from_invalid_key(no_provider, open_driver, fake, home):
    driver = open_driver(
        "openai", INVALID_KEY, None, "local server", "google", f" {fake.key}\n", on=None
    )
    fake.rejections.clear()
    assert "No local server is running" in driver.output
    assert fake.key not in driver.output
    assert INVALID_KEY not in str(driver.console.questions)
    assert all(is_secret for _, is_secret in driver.console.text_prompts)
    assert read_saved_keys() == {"GOOGLE_API_KEY": fake.key}
    assert read_user_config(home) == {"defaults": {"target": "google"}}
    fake.script(Reply("Hello."))
    driver("hi")
    assert driver.agent.last_result.text == "Hello."


def test_cancelled_initial_setup_writes_no_config(no_provider, open_driver, home):
    with pytest.raises(NoTargetError):
        open_driver("anthropic", None, None, on=None)
    assert not (home / ".segue" / "config.toml").exists()
    assert read_saved_keys() == {}


def test_initial_setup_adds_custom_server(no_provider, open_driver, fake, home):
    replies = ("Another", "corp", "Chat Completions", fake.url("groq"), "y", fake.key, "llama")
    driver = open_driver(*replies, on=None)
    assert str(driver.agent.target) == "corp:llama-3.3-70b-versatile"
    assert read_user_config(home)["servers"]["corp"]["credential_env"] == "SEGUE_CORP_API_KEY"
    assert str(open_driver(on=None).agent.target) == "corp:llama-3.3-70b-versatile"


def test_added_server_key_is_masked_in_running_session(driver, fake, workspace):
    key = "corp-secret-0123456789"
    (workspace / "a.txt").write_text(key)
    read_reply = Reply(calls=[Call("read_file", {"path": "a.txt"})])
    fake.script(read_reply, Reply("Read."), read_reply, Reply("Read."))
    driver("read it")
    driver("/providers add corp", "vLLM", fake.url("vllm"), "y", key, "Qwen")
    (workspace / "a.txt").write_text(f"{key}\nmore")
    driver("read it again")
    assert MASK in fake.requests[-1].results[-1]
    assert key not in driver("!env")
    assert "saved key" in driver("/providers")


def test_removing_unused_server_deletes_its_config_and_key(driver, fake, configure, home):
    configure("# mine\n")
    driver("/providers add corp", "vLLM", fake.url("vllm"), "y", "corp-secret-0123456789", "Qwen")
    driver("/switch corp")
    assert "used by this conversation" in driver("/providers remove corp")
    driver("/switch anthropic")
    assert driver("/providers remove CORP", "y") == "Removed corp."
    assert (home / ".segue" / "config.toml").read_text().strip() == "# mine"
    assert read_saved_keys() == {}
    assert "SEGUE_CORP_API_KEY" not in os.environ
    assert "Unknown server or deployment" in driver("/switch corp")


def test_invalid_server_change_writes_no_config(driver, home):
    assert "already in use" in driver("/providers add OpenAI")
    assert "letters, digits" in driver("/providers add a:b")
    assert "http(s) URL" in driver("/providers add corp", "Responses", "127.0.0.1")
    assert "does not set servers.groq" in driver("/providers remove groq", "y")
    assert not (home / ".segue" / "config.toml").exists()


def test_providers_default_saves_current_target(driver, home):
    driver("/providers default")
    assert read_user_config(home) == {"defaults": {"target": str(driver.agent.target)}}


def test_entered_key_applies_immediately_until_forgotten(open_driver, fake, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", INVALID_KEY)
    driver = open_driver()
    assert "ANTHROPIC_API_KEY is set as well" in driver("/key", "anthropic", fake.key)
    fake.script(Reply("Hello."))
    driver("hi")
    assert driver("/key anthropic --forget").endswith("key. ANTHROPIC_API_KEY is still set.")
    assert read_saved_keys() == {}


def test_rejected_key_does_not_replace_saved_key(driver, fake):
    driver("/key groq", fake.key)
    driver("/key groq", INVALID_KEY, None)
    fake.rejections.clear()
    assert read_saved_keys() == {"GROQ_API_KEY": fake.key}
    assert INVALID_KEY not in os.environ.values()


def test_key_prompt_stays_masked_after_rejection(driver, fake):
    driver("/key groq", INVALID_KEY, f'export GROQ_API_KEY="{fake.key}"')
    assert read_saved_keys() == {"GROQ_API_KEY": fake.key}
    driver("/key groq", INVALID_KEY, INVALID_KEY)
    assert read_saved_keys() == {"GROQ_API_KEY": INVALID_KEY}
    assert [is_secret for _, is_secret in driver.console.text_prompts] == [True] * 4
    assert driver.console.questions == []
    fake.rejections.clear()


def test_key_in_prompt_is_neither_sent_nor_stored(driver, fake):
    fake.script(Reply("Noted."))
    assert "masked" in driver(f"My key is {fake.key}")
    assert fake.requests[0].texts[-1].endswith(f"My key is {MASK}")
    assert fake.key not in repr((driver.agent.session.entries, driver.agent.session.info))


@pytest.mark.parametrize("line", [f"/key {INVALID_KEY}", f"/key groq {INVALID_KEY}"])
def test_key_as_command_argument_is_neither_saved_nor_echoed(driver, line):
    assert "Expected only a server name" in driver(line)
    assert INVALID_KEY not in driver.output
    assert read_saved_keys() == {}


def test_providers_list_omits_url_credentials(open_driver, fake, configure):
    url = fake.url("vllm").replace("//", "//me:hunter2@") + "?token=hunter3"
    configure(f'[servers.corp]\nprotocol = "chat"\nurl = "{url}"')
    assert f"corp | chat | {fake.url('vllm')} |" in open_driver()("/providers")


def test_agents_command_reports_missing_program(open_driver, configure, tmp_path):
    configure(f'[servers.mine]\nprotocol = "acp"\ncommand = ["{tmp_path}/absent"]')
    (row,) = [line for line in open_driver()("/a").splitlines() if line.startswith("mine")]
    assert "not installed" in row
