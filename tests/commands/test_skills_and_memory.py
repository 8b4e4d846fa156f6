import json

import pytest

from segue.core.entries import ChargeEntry
from segue.testing import Reply
from support.context_files import write_file, write_skill
from support.file_tools import DUMMY_KEY

MEMORY = "## Snapshot\nA shop.\n\n## Decisions\n- Use MySQL.\n"
UPDATED_MEMORY = MEMORY.replace("MySQL", "SQLite")


def create_proposal_reply(added_line="- Use SQLite."):
    edit = {"section": "Decisions", "remove": ["- Use MySQL."], "add": [added_line]}
    return Reply(json.dumps({"edits": [edit]}))


@pytest.fixture
def memory_file(workspace, configure):
    configure('[memory]\nvault = ""')
    return write_file(workspace / "context.md", MEMORY)


@pytest.fixture
def driver_with_history(memory_file, open_driver, fake):
    driver = open_driver()
    fake.script(Reply("Noted."), Reply("Fine."))
    driver("We are moving to SQLite.")
    driver("Remember that.")
    return driver


def test_skills_command_lists_and_loads_skills(open_driver, fake, workspace):
    write_skill(workspace / ".agents/skills", "pdf", body="Use qpdf.")
    driver = open_driver()
    assert "pdf | For tests. | .agents/skills/pdf" in driver("/skills")
    assert driver.controller.get_completions("/skills p") == [("pdf", "For tests.")]
    assert "Did you mean 'pdf'?" in driver("/skills pfd")
    fake.script(Reply("Done."))
    driver("/skills pdf Merge these.")
    request_text = "\n".join(fake.requests[0].texts)
    assert "Use qpdf." in request_text
    assert request_text.endswith("Merge these.")


def test_user_command_is_added_without_shadowing_builtin(driver, fake, workspace):
    write_file(workspace / ".agents/commands/fix.md", "Fix issue $1.")
    write_file(workspace / ".agents/commands/help.md", "Something else.")
    listing = driver("/help")
    assert "/fix [TEXT]" in listing
    assert "help.md: /help is built in" in listing
    fake.script(Reply("Done."))
    driver("/fix 12")
    assert fake.requests[0].texts[-1].endswith("Fix issue 12.")


def test_line_starting_with_existing_path_is_a_prompt(driver, fake):
    fake.script(Reply("So it is."))
    driver("/usr is full")
    assert fake.requests[0].texts[-1].endswith("/usr is full")
    assert "Unknown command /usrs" in driver("/usrs is full")


def test_confirmed_memory_update_is_saved_and_charged(driver_with_history, fake, memory_file):
    fake.script(create_proposal_reply())
    assert driver_with_history("/memory update", "y") == "Updated context.md."
    request = fake.requests[-1]
    assert not request.tools
    assert "moving to SQLite" in request.texts[-1]
    assert MEMORY in request.texts[-1]
    assert "-- Use MySQL.\n+- Use SQLite.\n" in driver_with_history.console.questions[-1].detail
    assert memory_file.read_text() == UPDATED_MEMORY
    [charge] = [
        entry
        for entry in driver_with_history.agent.session.entries
        if isinstance(entry, ChargeEntry)
    ]
    assert charge.purpose == "memory"
    assert charge.cost_usd > 0
    driver_with_history("/quit")  # No further update is offered.


def test_rejected_or_invalid_memory_update_leaves_file_unchanged(
    driver_with_history, fake, memory_file
):
    fake.script(create_proposal_reply(), *[Reply("Sure!")] * 3)
    assert "left as it was" in driver_with_history("/memory update", "n")
    assert "does not match the schema" in driver_with_history("/memory update")
    assert memory_file.read_text() == MEMORY


def test_memory_update_preserves_concurrent_edit(driver_with_history, fake, memory_file):
    original_ask = driver_with_history.console.ask_question

    async def edit_file_and_answer(question):
        write_file(memory_file, "Mine.\n" + MEMORY)
        return await original_ask(question)

    driver_with_history.console.ask_question = edit_file_and_answer
    fake.script(create_proposal_reply())
    assert "modified concurrently" in driver_with_history("/memory update", "y", "y")
    assert memory_file.read_text() == "Mine.\n" + UPDATED_MEMORY


def test_memory_update_masks_keys_without_removing_them_from_file(
    driver_with_history, fake, memory_file
):
    write_file(memory_file, f"{fake.key}\n{MEMORY}")
    fake.script(create_proposal_reply(f"- Use {DUMMY_KEY}"))
    driver_with_history("/memory update", "y")
    assert fake.key not in fake.requests[-1].texts[-1]
    assert fake.key in memory_file.read_text()
    assert DUMMY_KEY not in memory_file.read_text()


@pytest.mark.slow
def test_large_memory_file_is_truncated_only_in_the_request(driver_with_history, fake, memory_file):
    log_section = "## Log\n" + "".join(f"- Build {n} went out.\n" for n in range(20_000))
    write_file(memory_file, log_section + MEMORY)
    fake.script(create_proposal_reply())
    driver_with_history("/memory update", "y")
    assert fake.requests[-1].size < 130_000
    assert memory_file.read_text() == log_section + UPDATED_MEMORY


def test_quit_offers_memory_update_once(driver_with_history, open_driver, fake, memory_file):
    driver_with_history("/quit", "n")
    driver_with_history("/quit")
    fake.script(Reply("a"), Reply("b"), create_proposal_reply())
    driver_with_history("One more.")
    driver_with_history("/quit")
    driver_with_history("And another.")
    driver_with_history("/quit", "y", "y")
    assert memory_file.read_text() == UPDATED_MEMORY


@pytest.mark.parametrize(
    "setting",
    [
        "[memory]\nenabled = false",
        "[memory]\noffer_update_on_quit = false",
        "[defaults]\nedit = false",
    ],
)
def test_quit_skips_memory_update_when_disabled(open_driver, fake, configure, setting):
    configure(setting)
    driver = open_driver()
    fake.script(Reply("a"), Reply("b"))
    for line in ("One", "Two", "/quit"):
        driver(line)
    assert driver.console.questions == []


def test_vault_prompt_appears_only_on_first_use(driver, open_driver, home):
    assert driver("/memory init", "n") == "Created context.md."
    assert "There is no vault." in open_driver()("/memory sync")
    (vault_directory := home / "Brain").mkdir()
    obsidian_config = {"vaults": {"a": {"path": str(vault_directory)}}}
    write_file(home / ".config/obsidian/obsidian.json", json.dumps(obsidian_config))
    assert driver("/memory vault", "1") == f"The vault is {vault_directory}."
    assert driver("/memory sync") == f"Filed 1 project in {vault_directory}/Projects."
    assert driver("/memory vault", "f", "~/New") == f"The vault is {home}/New."


def test_invalid_memory_arguments_print_usage(driver):
    assert "/memory takes show" in driver("/memory sync some")
