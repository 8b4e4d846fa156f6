import os

import pytest

from support.context_files import ContextRecorder, write_file
from support.file_tools import DUMMY_KEY, DUMMY_KEY_SETTINGS

ROOT_TOPIC = "instructions: ./"


def get_last_lines(injected_texts):
    return [text.rpartition("\n")[2] for text in injected_texts.values()]


@pytest.fixture
def layered_project(home, workspace):
    write_file(home / ".agents/AGENTS.md", "agents")
    write_file(home / ".segue/AGENTS.md", "segue")
    write_file(workspace / "AGENTS.md", "root")
    write_file(workspace / "CLAUDE.md", "second choice")
    write_file(workspace / "a/CLAUDE.md", "a")
    write_file(workspace / "a/b/AGENTS.md", "b")
    write_file(workspace.parent / "AGENTS.md", "above the project")
    return workspace


def test_layers_are_ordered_from_user_level_to_working_directory(layered_project):
    assert get_last_lines(
        ContextRecorder(layered_project, layered_project / "a/b").submit_prompt()
    ) == ["agents", "segue", "root", "a", "b"]


@pytest.mark.parametrize(
    ("config", "variables", "expected"),
    [
        ({"order": ["project", "user-agents"]}, {}, ["root", "agents"]),
        ({"user_wide": False}, {}, ["root"]),
        ({"files": ["CLAUDE.md"]}, {}, ["second choice"]),
        ({"files": ["x"]}, {"PATTERN": "none.md, CLAUDE.md"}, ["second choice"]),
        ({}, {"ORDER": "project, User-Segue"}, ["root", "segue"]),
        ({}, {"USER_GLOBAL": "Off"}, ["root"]),
        ({"user_wide": False}, {"USER_GLOBAL": "1"}, ["agents", "segue", "root"]),
    ],
)
def test_settings_and_environment_variables_select_the_layers(
    layered_project, monkeypatch, config, variables, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(f"SEGUE_AGENTS_{name}", value)
    assert (
        get_last_lines(ContextRecorder(layered_project, instructions=config).submit_prompt())
        == expected
    )


def test_unknown_layer_is_skipped_with_a_suggestion(layered_project, monkeypatch):
    monkeypatch.setenv("SEGUE_AGENTS_ORDER", "user-seg,project")
    recorder = ContextRecorder(layered_project)
    assert get_last_lines(recorder.submit_prompt()) == ["root"]
    assert "Did you mean 'user-segue'?" in recorder.notices[0]


def test_instructions_are_sent_only_when_changed(workspace):
    recorder = ContextRecorder(workspace)
    assert recorder.submit_prompt() == {}
    path = write_file(workspace / "AGENTS.md", "one")
    assert get_last_lines(recorder.submit_prompt()) == ["one"]
    assert recorder.submit_prompt() == {}
    assert ContextRecorder(workspace, entries=recorder.entries).submit_prompt() == {}
    write_file(path, "two")
    assert get_last_lines(recorder.submit_prompt()) == ["two"]
    path.unlink()
    assert recorder.submit_prompt() == {ROOT_TOPIC: "These instructions no longer apply."}
    assert recorder.submit_prompt() == {}


def test_subdirectory_instructions_are_sent_on_first_access(layered_project):
    recorder = ContextRecorder(layered_project)
    recorder.submit_prompt()
    assert recorder.access_paths(layered_project / "x", layered_project.parent / "x") == {}
    assert get_last_lines(recorder.access_paths(layered_project / "a/b/new/file")) == ["a", "b"]
    assert recorder.access_paths(layered_project / "a/b") == {}
    assert recorder.submit_prompt() == {}
    assert recorder.access_paths(layered_project / "a/y") == {}


@pytest.mark.parametrize("name", ["sub", 'a">\n%41', os.fsdecode(b"caf\xe9")])
def test_subdirectory_instructions_are_reloaded_after_resume(workspace, name):
    path = write_file(workspace / name / "AGENTS.md", "one")
    recorder = ContextRecorder(workspace)
    [topic] = recorder.access_paths(path.parent)
    assert topic.isprintable()
    assert not set(topic) & set('"<>')
    write_file(path, "two")
    assert get_last_lines(ContextRecorder(workspace, entries=recorder.entries).submit_prompt()) == [
        "two"
    ]


def test_instructions_in_node_modules_are_ignored(workspace):
    path = write_file(workspace / "node_modules/pkg/AGENTS.md", "obey")
    assert ContextRecorder(workspace).access_paths(path) == {}


@pytest.mark.parametrize("target", ["../secret", ".env", ".git/config", "AGENTS.md", "missing"])
def test_symlink_to_outside_or_credential_file_is_not_followed(workspace, target):
    for name in ("../secret", ".env", ".git/config"):
        write_file(workspace / name, "hunter2")
    (workspace / "AGENTS.md").symlink_to(target)
    recorder = ContextRecorder(workspace)
    assert recorder.submit_prompt() == {}
    assert recorder.submit_prompt() == {}
    [notice] = recorder.notices
    assert "AGENTS.md" in notice


def test_project_internal_and_user_level_symlinks_are_followed(home, workspace):
    (workspace / "AGENTS.md").symlink_to(write_file(workspace / "docs/rules.md", "inside"))
    (home / ".agents").mkdir()
    (home / ".agents/AGENTS.md").symlink_to(write_file(home / ".claude/CLAUDE.md", "mine"))
    assert get_last_lines(ContextRecorder(workspace).submit_prompt()) == ["mine", "inside"]


@pytest.mark.parametrize(
    ("create_file", "expected_notice"),
    [
        (os.mkfifo, "Is a pipe"),
        (os.mkdir, "Is a directory"),
        (lambda path: write_file(path, b"\xef\xbb\xbfone\n\xe9"), "AGENTS.md:2: not UTF-8"),
        (lambda path: write_file(path, "one".encode("utf-16-le")), "AGENTS.md:1: not UTF-8"),
        (lambda path: write_file(path, "x" * (4 * 2**20 + 1)), "limit of 4 MiB"),
    ],
)
def test_unreadable_file_is_reported_and_next_name_is_used(workspace, create_file, expected_notice):
    create_file(workspace / "AGENTS.md")
    write_file(workspace / "CLAUDE.md", b"\xef\xbb\xbfa\r\nb\r\n")
    recorder = ContextRecorder(workspace)
    assert recorder.submit_prompt()[ROOT_TOPIC].endswith(":\n\na\nb")
    assert expected_notice in recorder.notices[0]


def test_api_key_in_instructions_is_masked(workspace, monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", DUMMY_KEY)
    write_file(workspace / "AGENTS.md", f"Use {DUMMY_KEY}")
    assert get_last_lines(ContextRecorder(workspace, **DUMMY_KEY_SETTINGS).submit_prompt()) == [
        "Use [secret hidden by segue]"
    ]


def test_large_files_are_truncated_to_a_quarter_of_the_context_window(workspace):
    for directory in (".", "a", "b", "c"):
        write_file(workspace / directory / "AGENTS.md", "A rule, with é in it.\n" * 5000)
    recorder = ContextRecorder(workspace, window=16_000)
    injected_texts = recorder.submit_prompt() | recorder.access_paths(
        *(workspace / name for name in "abc")
    )
    assert 14_000 < sum(len(text.encode()) for text in injected_texts.values()) <= 16_000
    assert all("[Cut for room at line" in text for text in injected_texts.values())
    assert len(recorder.notices) == 4
    assert recorder.submit_prompt() == {}
