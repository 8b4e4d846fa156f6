import asyncio
import re
from pathlib import Path

import pytest

from segue.commands import registry
from segue.core.events import Answer
from segue.testing import Call, Reply
from support.controller import ControllerDriver


def test_manual_and_help_list_every_command(driver):
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    documented_names = set(re.findall(r"(?m)^\| `/([\w-]+)", manual))
    assert documented_names == {command.name for command in registry.list_builtin_commands()}
    assert set(re.findall(r"(?m)^/([\w-]+)", driver("/help"))) >= documented_names


def test_command_names_and_aliases_are_unique():
    names = [name for c in registry.list_builtin_commands() for name in (c.name, c.alias) if name]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("line", ["/usr/bin/x is broken", "/etc/hosts", "/notes.txt is new", "hi"])
def test_non_command_line_is_a_prompt(driver, line):
    assert driver.run_async(driver.controller.run_command(line)) == line


def test_invalid_command_prints_one_line_error(driver):
    assert driver("/swich") == "Unknown command /swich. Did you mean '/switch'?"
    assert driver("/zzzzzz") == "Unknown command /zzzzzz. /help lists the commands."
    assert driver("/quit now") == "/quit takes no arguments."
    assert driver("/trace many") == "Invalid argument 'many': expected a number of requests."
    assert not driver.controller.is_finished


@pytest.mark.parametrize("argument", ["-1", "9" * 5000, "a\0b", "\udcff", "x y\nz", "²"])
def test_no_command_raises_on_malformed_argument(driver, fake, argument):
    fake.script(Reply("Hello."))
    driver("hi")
    for command in registry.list_builtin_commands():
        driver.console.replies = ["n"]
        driver.run_async(driver.controller.run_command(f"/{command.name} {argument}"))
    assert "Mode" in driver("/status")


def test_command_names_are_case_insensitive(driver):
    assert driver("/STATUS ") == driver("/t")


def test_quit_finishes_the_session(driver):
    driver("/Quit")
    assert driver.controller.is_finished


def test_only_read_only_commands_run_during_turn(driver, fake):
    write_call = Call("write_file", {"path": "a", "content": ""})
    fake.script(Reply(calls=[write_call]), Reply("Done."))

    async def submit_lines_and_approve(question):
        for line in ("/new", "!true", "/status"):
            await driver.submit_line(line)
        return Answer("y")

    name, driver.console.ask_question = driver.session_name, submit_lines_and_approve
    driver("work")
    assert "unknown" not in fake.requests[-1].results[0]
    assert driver.output.count("while a turn is running") == 2
    assert f"Session | {name}" in driver.output
    assert driver.session_name == name


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("/re", ["/resume", "/rename", "/rewind", "/recall", "/redo"]),
        ("/s goo", ["google"]),
        ("/permissions ", ["ask-first", "auto-approve", "read-only", "plan", "revoke"]),
        ("/permissions yes ", []),
        ("/nothing a", []),
        ("/usr/b", []),
    ],
)
def test_completions_cover_command_name_and_first_argument(driver, line, expected):
    assert [text for text, _ in driver.controller.get_completions(line)] == expected


def test_completions_rank_exact_alias_first(driver):
    assert driver.controller.get_completions("/t")[0][0] == "/status"


def test_completions_include_listed_models(driver):
    driver("/models google")
    assert driver.controller.get_completions("/switch argon") == [("google:gemini-4-argon", "")]


def test_completions_include_other_sessions(driver, fake):
    fake.script(Reply("Hello."))
    driver("first prompt")
    previous_name = driver.session_name
    driver("/new")
    assert driver.controller.get_completions("/resume ") == [(previous_name, "first prompt")]


def test_user_commands_shadow_no_builtin_name_or_alias(driver, workspace):
    (commands_directory := workspace / ".agents/commands").mkdir(parents=True)
    for name in ("review", "quit", "t"):
        (commands_directory / f"{name}.md").write_text("Review $1.")
    assert driver.run_async(driver.controller.run_command("/review a.py")) == "Review a.py."
    assert "Session" in driver("/t")
    driver("/quit")
    assert driver.controller.is_finished


@pytest.mark.parametrize(("answer_key", "expected_mode"), [("y", "yes"), ("n", "default")])
def test_trust_prompt_appears_once_per_project(fake, workspace, answer_key, expected_mode):
    (workspace / ".segue").mkdir()
    (workspace / ".segue/config.toml").write_text("[defaults]\nyes = true")

    with asyncio.Runner() as runner:
        driver = ControllerDriver(runner, workspace, answer_key)
        driver("/new")
        assert driver.agent.mode == expected_mode
        assert len(driver.console.questions) == 1
        driver.run_async(driver.controller.close())


def test_model_completion_falls_back_to_catalog(driver):
    driver.run_async(driver.controller.load_model_catalog())
    assert any(
        model.startswith("claude-") for model, _ in driver.controller.get_completions("/model ")
    )
    assert driver.controller.get_completions("/switch google:gem")


def test_exit_is_an_alias_of_quit(driver):
    driver("/exit")
    assert driver.controller.is_finished


def test_memory_hint_names_slash_command(driver):
    assert "`/memory init`" in driver("/memory")


def test_history_includes_command_output(open_driver, fake):
    driver = open_driver(flags={"yes": True, "sandbox": False})
    fake.script(Reply(calls=[Call("bash", {"command": "echo hi; exit 3"})]), Reply("Done."))
    driver("run")
    assert "    ← bash exit 3: hi\n" in driver("/history")
