import json

import pytest

from segue.commands.prompt import NEXT_PROMPT_PLACEHOLDER
from segue.testing import Call, Reply


@pytest.mark.parametrize("server", ["anthropic", "openai", "google", "mistral"])
def test_displayed_request_equals_sent_request(open_driver, fake, server):
    driver = open_driver(on=server)
    fake.script(Reply(reasoning="Hm.", calls=[Call("list_dir")]), Reply("Empty."), Reply("Yes."))
    driver("look")
    driver("/prompt set Be brief.")
    displayed_request = driver("/prompt request").removeprefix("```json").removesuffix("```")
    driver(NEXT_PROMPT_PLACEHOLDER)
    assert json.loads(displayed_request) == fake.requests[-1].body


def test_session_instructions_persist_until_reset(driver, fake):
    fake.script(*[Reply("Oui.")] * 4)
    driver("/prompt set Answer in French.")
    assert "Answer in French." in driver("/prompt")
    for line in ("/status", "/rewind 0", "/clear"):
        driver(line)
        driver("hi")
        assert "Answer in French." in "".join(fake.requests[-1].texts)
    assert fake.requests[-1].system in driver("/prompt")
    driver("/prompt reset")
    driver("hi")
    assert "withdrawn" in "".join(fake.requests[-1].texts)
    assert "no persistent instructions" in driver("/prompt save")


@pytest.mark.parametrize(
    ("initial_content", "expected_content"),
    [
        (None, b"Be brief.\n"),
        (b"Mine \xff", b"Mine \xff\n\nBe brief.\n"),
        (b"\xef\xbb\xbfMine\r\n", b"\xef\xbb\xbfMine\r\n\r\nBe brief.\r\n"),
        (b"Never: Be brief.\n", b"Never: Be brief.\n\nBe brief.\n"),
    ],
)
def test_prompt_save_appends_instructions_once(driver, home, initial_content, expected_content):
    path = home / ".segue" / "AGENTS.md"
    if initial_content:
        path.write_bytes(initial_content)
    driver("/prompt set Be brief.")
    driver("/prompt save")
    driver("/prompt save")
    assert path.read_bytes() == expected_content


def test_saved_instructions_apply_to_next_session(driver, fake):
    driver("/prompt set Be brief.")
    driver("/prompt save")
    driver("/new")
    fake.script(Reply("Hi."))
    driver("hi")
    assert "Be brief." in "".join(fake.requests[-1].texts)
