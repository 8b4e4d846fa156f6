from segue.core.events import HandedOff
from segue.testing import Reply


def test_lossless_switch_needs_no_confirmation(driver, fake):
    fake.script(Reply("One."), Reply("Two."))
    driver("hi")
    assert "Now on google:" in driver("/switch google")
    assert any(isinstance(event, HandedOff) for event in driver.console.events)
    driver("again")
    assert fake.requests[-1].dialect == "google"
    assert "One." in fake.requests[-1].texts


def test_lossy_switch_requires_confirmation(driver, fake):
    fake.script(Reply("One.", reasoning="Let me think."))
    driver("hi")
    last_seq = driver.agent.session.info.last_seq
    assert "degraded" in driver("/handoff deepseek")
    assert "Staying on anthropic:" in driver("/switch deepseek", "n")
    assert "reasoning block" in driver.output
    assert driver.agent.session.info.last_seq == last_seq
    assert "SHA-256" not in driver.output
    assert "lacks images" in driver("/switch deepseek", "y")
    assert "Lacks | images" in driver("/status")


def test_switch_exceeding_accept_loss_is_rejected(open_driver, fake):
    fake.script(Reply("One.", reasoning="Let me think."))
    driver = open_driver(flags={"accept_loss": "exact"})
    driver("hi")
    assert "--accept-loss degraded" in driver("/switch google")
    assert driver.agent.target.origin.server == "anthropic"


def test_target_selection_prompts_for_missing_key(driver, fake, monkeypatch):
    monkeypatch.delenv("GROQ_API_KEY")
    assert driver("/s", None) == ""
    menu = driver.console.menus[-1]
    assert "ollama:qwen3:latest" in menu
    assert menu[-2].endswith("(needs a key)")
    assert menu[-1] == "Add a server by its address"
    assert str(driver.agent.target) not in menu
    assert "Now on groq:" in driver("/s", "groq", fake.key)


def test_model_command_selects_from_live_list(driver):
    assert "Now on anthropic:claude-haiku-4-5." in driver("/m", "claude-haiku-4-5")
    assert driver("/model claude-haiku-4-5") == "Already on anthropic:claude-haiku-4-5."


def test_model_command_warns_of_unlisted_model(driver):
    driver("/models anthropic")
    assert "has not listed that model" in driver("/model claude-nonesuch")


def test_unknown_target_leaves_current_target_unchanged(driver):
    assert "Did you mean 'google'?" in driver("/switch gogle")
    assert driver.agent.target.origin.server == "anthropic"
