import os

import pytest

from segue.context.skills import discover_skills
from segue.core.entries import SetupEntry
from segue.core.errors import UsageError
from support.context_files import ContextRecorder, write_file, write_skill


@pytest.fixture
def skills_directory(workspace):
    return workspace / ".agents/skills"


def test_skill_list_uses_the_nearest_definition_of_each_name(home, workspace, skills_directory):
    for parent_directory, names in (
        (skills_directory, "a"),
        (home / ".segue/skills", "ab"),
        (home / ".agents/skills", "abc"),
    ):
        for name in names:
            write_skill(parent_directory, name, f"One of {len(names)}.", "BODY")
    recorder = ContextRecorder(workspace)
    lines = recorder.submit_prompt()["skills"].splitlines()[1:]
    assert lines == ["- a: One of 1.", "- b: One of 2.", "- c: One of 3."]
    assert recorder.submit_prompt() == {}
    assert recorder.notices == []


def test_skill_file_with_bom_crlf_and_lowercase_name_is_parsed(workspace, skills_directory):
    text = "\ufeff\r\n--- \r\nDescription: >\r\n  Use when:\r\n  asked.\r\n---\r\nStep.\r\n"
    write_file(skills_directory / "group/pdf/skill.md", text)
    [skill] = discover_skills(ContextRecorder(workspace).file_loader).values()
    assert skill.name == "pdf"
    assert skill.description == "Use when: asked."
    assert skill.body == "Step."


@pytest.mark.parametrize(
    ("text", "expected_notice"),
    [
        ("Just text.", ":1: SKILL.md must start with"),
        ("---\nname: bad\ndescription: x\n", ":1: SKILL.md must start with"),
        ("---\nname: bad\ndescription:\n---\n", ":3: `description:` is required"),
        ('---\ndescription: x\nname: a">b\n---\n', ":3: a skill's name"),
        ("---\nname: good\ndescription: x\n---\n", " has the same name as"),
    ],
)
def test_invalid_skill_file_is_reported_once(workspace, skills_directory, text, expected_notice):
    write_skill(skills_directory, "good")
    write_file(skills_directory / "worse/SKILL.md", text)
    recorder = ContextRecorder(workspace)
    assert recorder.submit_prompt()["skills"].endswith(":\n- good: For tests.")
    recorder.submit_prompt()
    [notice] = recorder.notices
    assert notice.startswith(f".agents/skills/worse/SKILL.md{expected_notice}")


def test_only_user_level_skills_may_link_outside_the_project(home, workspace, skills_directory):
    external_skill_path = write_skill(workspace.parent, "outside")
    (skills_directory / "pipe").mkdir(parents=True)
    os.mkfifo(skills_directory / "pipe/SKILL.md")
    (skills_directory / "out").symlink_to(external_skill_path.parent)
    (skills_directory / "ring").symlink_to(".")
    recorder = ContextRecorder(workspace)
    assert recorder.submit_prompt() == {}
    assert any("skills/out resolves outside the project" in notice for notice in recorder.notices)
    (home / ".agents/skills").mkdir(parents=True)
    (home / ".agents/skills/mine").symlink_to(external_skill_path.parent)
    assert "- outside:" in recorder.submit_prompt()["skills"]


def test_skill_list_is_omitted_without_the_load_skill_tool(workspace, skills_directory):
    write_skill(skills_directory, "a")
    assert ContextRecorder(workspace, entries=[SetupEntry("system")]).submit_prompt() == {}


def test_skill_list_is_withdrawn_after_the_last_skill_is_removed(workspace, skills_directory):
    path = write_skill(skills_directory, "a")
    recorder = ContextRecorder(workspace)
    recorder.submit_prompt()
    path.unlink()
    assert recorder.submit_prompt() == {"skills": "There are no skills to load any more."}


def test_small_window_truncates_descriptions_before_omitting_skills(workspace, skills_directory):
    for number in range(50):
        write_skill(skills_directory, f"s{number}", "Many words. " * 50)
    recorder = ContextRecorder(workspace, window=16_000)
    listing = recorder.submit_prompt()["skills"]
    assert listing.count("\n- ") == 50
    assert len(listing.encode()) < 4100
    assert recorder.notices == [
        "Skill descriptions are truncated to 60 characters to fit the context window."
    ]
    recorder.collector.context_window = 4000
    omitted_count = 50 - recorder.submit_prompt()["skills"].count("\n- ")
    assert f"omits {omitted_count} skills" in recorder.notices[1]


def test_user_can_invoke_a_skill_that_is_hidden_from_the_model(workspace, skills_directory):
    write_skill(skills_directory, "deploy", "x\ndisable-model-invocation: true", "Ship it.")
    write_skill(skills_directory, "huge", body="word " * 4000)
    recorder = ContextRecorder(workspace, window=16_000)
    assert "deploy" not in recorder.submit_prompt()["skills"]
    entry = recorder.collector.load_skill("Deploy")
    assert entry.topic == "skill: deploy"
    assert entry.is_persistent
    assert entry.text.endswith("Ship it.")
    with pytest.raises(UsageError, match=r"Did you mean 'deploy'\?"):
        recorder.collector.load_skill("deplyo")
    with pytest.raises(UsageError, match="exceeds a quarter of the context window"):
        recorder.collector.load_skill("huge")
