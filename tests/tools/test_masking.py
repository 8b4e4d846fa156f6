"""Tests that secrets of known formats are masked in results, events and scratch files."""

from pathlib import Path

import pytest

from segue.context.attachments import build_prompt_parts
from segue.host.secrets import MASK
from support.custom_tools import ExecutorDriver, write_user_tool
from support.shell import repo, run_git

__all__ = ["repo"]

TOKEN = "ghp_" + "A1b2" * 9
PASSWORD = "A1b2-database-A1b2"
SETTINGS_TEXT = f"token = {TOKEN}\nurl = postgres://app:{PASSWORD}@db/app\ndebug = 0\n"


def assert_masked(driver, result):
    assert MASK in result.text
    saved_outputs = [
        path.read_text() for path in Path(driver.context.scratch_directory).glob("*.txt")
    ]
    assert "A1b2" not in repr([result, driver.frontend.events, saved_outputs])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("bash", {"command": "git remote -v"}),
        ("bash", {"command": "head -c 20 settings; sleep 0.05; tail -c +21 settings"}),
        ("bash", {"command": "for n in $(seq 1500); do echo $(<settings); done"}),
        ("bash", {"command": "grep --color=always -e ghp_ -e app: settings"}),
        ("bash", {"command": r"printf 'ghp_\e['; sleep 0.05; printf m; tail -c +13 settings"}),
        ("read_file", {"path": ".git/config"}),
        ("read_file", {"path": "settings"}),
        ("search_files", {"pattern": "="}),
        ("git_diff", {}),
        ("edit_file", {"path": "settings", "old_string": "token = a", "new_string": "b"}),
        ("show", {}),
        ("fail", {}),
    ],
)
def test_tool_result_is_masked(repo, name, arguments):
    run_git(repo, "remote", "add", "origin", f"https://{TOKEN}@example.invalid/a.git")
    (repo / "settings").write_text(SETTINGS_TEXT)
    run_git(repo, "add", "-N", "settings")
    write_user_tool("show.yaml", "{name: show, description: d, command: [cat, settings]}")
    write_user_tool(
        "fail.py",
        f'''
        from segue import tool

        @tool
        def fail() -> str:
            """Fail."""
            raise ValueError({SETTINGS_TEXT!r})
        ''',
    )
    with ExecutorDriver(repo) as driver:
        assert_masked(driver, driver.call_tool(name, **arguments))


def test_environment_url_password_is_masked_outside_its_url(workspace, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", f"postgres://app:{PASSWORD}@db/app")
    with ExecutorDriver(workspace) as driver:
        result = driver.call_tool(
            "bash", command="env | grep DATABASE_URL; echo ${DATABASE_URL##*:}"
        )
    assert result.text == f"DATABASE_URL=postgres://app:{MASK}@db/app\n{MASK}@db/app"


def test_hook_note_is_masked(workspace):
    hook = {"tools": ["bash"], "command": f"echo {TOKEN}; false"}
    with ExecutorDriver(workspace, hooks={"after_tool": [hook]}) as driver:
        assert_masked(driver, driver.call_tool("bash", command="true"))


def test_edit_adjacent_to_masked_value_preserves_secret(workspace):
    (workspace / "settings").write_text(SETTINGS_TEXT)
    with ExecutorDriver(workspace) as driver:
        result = driver.call_tool(
            "edit_file", path="settings", old_string="@db/", new_string="@other/"
        )
        assert not result.is_error
        assert "A1b2" not in repr(driver.frontend.events)
    assert (workspace / "settings").read_text() == SETTINGS_TEXT.replace("@db/", "@other/")


def test_attachment_is_masked_with_warning(workspace):
    (workspace / "settings").write_text(SETTINGS_TEXT)
    warnings = []
    _, part = build_prompt_parts(["@settings"], str(workspace), warnings.append, lambda path: None)
    assert SETTINGS_TEXT.replace(TOKEN, MASK).replace(PASSWORD, MASK) in part.text
    assert len(warnings) == 1
