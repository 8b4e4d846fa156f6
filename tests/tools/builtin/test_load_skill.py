import os

import pytest

from segue.core.errors import ToolError
from segue.testing import Call, Reply
from segue.tools.builtin.load_skill import LoadSkillTool
from support.cli import run_prompts
from support.context_files import write_file, write_skill
from support.file_tools import call_tool
from support.tools import create_tool_context


@pytest.fixture
def tool(home, workspace):
    directory = write_skill(home / ".segue/skills", "pdf", body="Read forms.md.").parent
    write_file(directory / "ref/forms.md", "Fill each field.")
    write_file(directory / "token.key", "hunter2")
    (directory / "out").symlink_to(write_file(home / ".segue/keys.json", "{}"))
    os.mkfifo(directory / "pipe")
    return LoadSkillTool(create_tool_context(workspace))


def test_tool_is_unavailable_without_skills(workspace):
    assert (
        LoadSkillTool(create_tool_context(workspace)).get_unavailable_reason()
        == "there are no skills"
    )


def test_instructions_list_readable_bundled_files(tool):
    assert tool.get_unavailable_reason() is None
    text = call_tool(tool, name="pdf")
    assert text.startswith("Read forms.md.")
    assert "ref/forms.md" in text
    assert call_tool(tool, name="pdf", file="ref/forms.md") == "Fill each field."


@pytest.mark.parametrize(
    "name", ["../../keys.json", "/etc/passwd", "out", "token.key", "pipe", "ref", "none", "a\0"]
)
def test_path_that_is_not_bundled_file_is_rejected(tool, name):
    with pytest.raises(ToolError):
        call_tool(tool, name="pdf", file=name)


def test_misspelled_skill_name_gets_suggestion(tool):
    with pytest.raises(ToolError, match="Did you mean 'pdf'"):
        call_tool(tool, name="pfd")


def test_user_only_skill_is_rejected(tool, home):
    write_skill(home / ".agents/skills", "deploy", "x\ndisable-model-invocation: true")
    with pytest.raises(ToolError, match="only the user"):
        call_tool(tool, name="deploy")


def test_skill_file_is_allowed_unless_rule_denies_it(tool, fake, workspace, configure):
    configure('[permissions]\ndeny = ["read(**/private.md)"]')
    write_file(write_skill(workspace / ".agents/skills", "own").parent / "private.md", "hunter2")
    file_by_skill = {"pdf": "ref/forms.md", "own": "private.md"}
    calls = [
        Call("load_skill", {"name": name, "file": file}) for name, file in file_by_skill.items()
    ]
    fake.script(Reply(calls=calls), Reply("Done."))
    run_prompts(workspace, "Go", on="anthropic")
    allowed_result, denied_result = fake.requests[-1].results
    assert allowed_result == "Fill each field."
    assert "hunter2" not in denied_result
