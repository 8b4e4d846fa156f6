import pytest

from segue.core.events import Answer
from segue.tools.builtin.ask_user import AskUserTool
from support.file_tools import call_tool
from support.tools import ScriptedFrontend, create_tool_context


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (Answer("2"), "The user answered: SQLite"),
        (Answer("o", "plain files"), "The user answered: plain files"),
        (Answer("o"), "The user gave no answer."),
        (None, "The user gave no answer."),
    ],
)
def test_answer_is_returned_as_tool_result(workspace, answer, expected):
    frontend = ScriptedFrontend(answer)
    tool = AskUserTool(create_tool_context(workspace, frontend=frontend))
    assert tool.get_unavailable_reason() is None
    assert call_tool(tool, question="Which store?", choices=["Postgres", "SQLite"]) == expected
    [question] = frontend.questions
    assert question.detail == "Which store?"
    assert [choice.label for choice in question.choices] == ["Postgres", "SQLite", "Something else"]


def test_tool_is_unavailable_without_interactive_frontend(workspace):
    assert "not interactive" in AskUserTool(create_tool_context(workspace)).get_unavailable_reason()
