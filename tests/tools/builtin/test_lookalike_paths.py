import os
from unicodedata import normalize

import pytest

from segue.context.attachments import build_prompt_parts
from support.custom_tools import ExecutorDriver, write_text_file

SCREENSHOT_NAME = "Screenshot 2027-01-05 at 9.41.07\u202fAM.txt"
LOOKALIKE_NAME_PAIRS = [
    (SCREENSHOT_NAME, SCREENSHOT_NAME.replace("\u202f", " ")),
    (normalize("NFD", "été/résumé.md"), "été/résumé.md"),
    ("d\u2019écran/a b", normalize("NFD", "d'écran/a\u00a0b")),
]


@pytest.mark.parametrize(("stored_name", "requested_name"), LOOKALIKE_NAME_PAIRS)
def test_file_tools_resolve_lookalike_name(workspace, stored_name, requested_name):
    write_text_file(workspace / stored_name, "one")
    with ExecutorDriver(workspace) as driver:
        assert "one" in driver.call_tool("read_file", path=requested_name).text
        assert "one" in driver.call_tool("search_files", path=requested_name, pattern="o").text
        assert not driver.call_tool("file_info", path=requested_name).is_error
        driver.call_tool("write_file", path=requested_name, content="two")
        driver.call_tool("edit_file", path=requested_name, old_string="two", new_string="three")
        assert (workspace / stored_name).read_text() == "three"
        driver.call_tool("delete_file", path=requested_name)
    assert [path for path in workspace.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(("stored_name", "requested_name"), LOOKALIKE_NAME_PAIRS)
def test_mention_resolves_lookalike_name(workspace, stored_name, requested_name):
    write_text_file(workspace / stored_name, "content")
    attached_paths = []
    parts = build_prompt_parts(
        [f'see @"{requested_name}"'], str(workspace), print, attached_paths.append
    )
    assert "content" in parts[1].text
    assert os.path.samefile(attached_paths[0], workspace / stored_name)


def test_new_file_is_created_in_existing_lookalike_directory(workspace):
    (workspace / "a\u00a0b").mkdir()
    with ExecutorDriver(workspace) as driver:
        driver.call_tool("write_file", path="a b/c/new", content="x")
    assert os.listdir(workspace) == ["a\u00a0b"]


def test_name_with_two_lookalikes_requires_exact_match(workspace):
    write_text_file(workspace / "a\u00a0b", "first")
    write_text_file(workspace / "a\u202fb", "second")
    with ExecutorDriver(workspace) as driver:
        assert "second" in driver.call_tool("read_file", path="a\u202fb").text
        assert driver.call_tool("read_file", path="a b").is_error


@pytest.mark.parametrize("pattern", ["a b", "a\u00a0b"])
def test_deny_rule_matches_lookalike_names(workspace, pattern):
    write_text_file(workspace / "a\u00a0b", "private")
    with ExecutorDriver(workspace, permissions={"deny": [f"read({pattern})"]}) as driver:
        assert "deny rule" in driver.call_tool("read_file", path="a b").text


def test_gate_checks_target_of_lookalike_symlink(workspace, tmp_path_factory):
    write_text_file(target := tmp_path_factory.mktemp("outside") / "file", "private")
    (workspace / "a\u00a0b").symlink_to(target)
    with ExecutorDriver(workspace) as driver:
        assert "outside the workspace" in driver.call_tool("read_file", path="a b").text
