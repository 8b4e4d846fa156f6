import pytest

from segue.core.entries import BindingEntry
from segue.core.errors import ProviderError
from segue.testing import Call, Fault, Reply

PRICED_DEPLOYMENT = """
[deployments.priced]
server = "groq"
input_price = 2
output_price = 10
"""


def test_unknown_price_is_not_reported_as_zero(open_driver, fake, configure):
    configure(PRICED_DEPLOYMENT)
    driver = open_driver(on="groq:nonesuch")
    fake.script(Reply("One.", usage=(1000, 10)), Reply("Two.", usage=(100_000, 30_000)))
    driver("hi")
    assert "This session: unknown (1 request with no known price)." in driver("/cost")
    assert "$0" not in driver("/status") + driver("/trace") + driver("/sessions")
    driver("/switch priced")
    driver("hi")
    driver("/rewind 0")
    assert "| 1 | 100,000 | 0% | 30,000 | $0.50" in driver("/cost")
    assert "This session: $0.50+" in driver.output
    assert driver("/trace 1").endswith("| 101,000 | 0% | 30,010 | $0.50+")
    assert "nonesuch" not in driver.output


def test_rate_limit_is_visible_in_other_sessions(open_driver, fake):
    first_driver = open_driver(on="groq:llama-3.3-70b-versatile")
    assert "has reported no rate limits" in first_driver("/limits")
    fake.script(Fault("rate_limit", retry_after=3600))
    with pytest.raises(ProviderError):
        first_driver("hi", "n")
    assert "Rate limited\ngroq:llama-3.3-70b-versatile | " in open_driver()("/limits")


def test_status_shows_native_session_id(driver):
    driver.agent.session.append(BindingEntry("codex", "thread-7", driver.agent.session.info.key))
    assert "Id in codex | thread-7" in driver("/status")


def test_plan_mode_denies_writes(driver, fake, workspace):
    fake.script(Reply(calls=[Call("write_file", {"path": "a", "content": ""})]), Reply("A plan."))
    driver("/plan add a file")
    assert "add a file" in "".join(fake.requests[0].texts)
    assert not (workspace / "a").exists()
    assert driver("/plan").startswith("Mode ask first")


def test_commands_cannot_override_no_edit(open_driver):
    driver = open_driver(flags={"edit": False})
    assert "editing is disabled" in driver("/permissions yes")
    driver("/plan")
    driver("/plan")
    assert driver.agent.mode == "no_edit"
    assert "write_file | --no-edit" in driver("/tools")


def test_permissions_lists_rules_and_grants(open_driver, fake, configure):
    configure('[permissions]\ndeny = ["bash(git push)"]')
    driver = open_driver()
    fake.script(Reply(calls=[Call("write_file", {"path": "a", "content": ""})]), Reply("Done."))
    driver("write", "a")
    assert "deny | bash(git push)\nalways | write_file in" in driver("/permissions")


def test_unknown_mode_error_suggests_closest_name(driver):
    assert "Did you mean 'ask-first'?" in driver("/permissions askfirst")


def test_revoked_approval_applies_to_every_open_session(open_driver, fake):
    def request_write(driver, name, *answers):
        fake.script(Reply(calls=[Call("write_file", {"path": name, "content": ""})]), Reply("."))
        return driver("write", *answers)

    driver = open_driver()
    assert "Allowed from now on in this project: write_file in" in request_write(driver, "a", "a")
    request_write(other_driver := open_driver(), "b")
    assert "Revoked: write_file in" in driver("/permissions revoke", "always")
    request_write(other_driver, "c", "y")
    assert "Allowed for this session" in request_write(driver, "d", "s")
    driver("/permissions revoke", "session")
    assert driver("/permissions revoke") == "There are no session or saved grants."
