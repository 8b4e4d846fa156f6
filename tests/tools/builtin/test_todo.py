from segue.tools.builtin.todo import TodoTool
from support.file_tools import call_tool, prepare_call
from support.tools import create_tool_context

TASKS = [{"text": "a", "status": "done"}, {"text": "b\nc", "status": "in_progress"}, {"text": "d"}]


def test_task_list_is_not_truncated_by_max_lines(workspace):
    tool = TodoTool(create_tool_context(workspace, tools={"todo": {"max_lines": 1}}))
    assert call_tool(tool, tasks=TASKS) == "[x] a\n[>] b c\n[ ] d"


def test_action_is_read_only_progress_summary(workspace):
    action, _ = prepare_call(TodoTool(create_tool_context(workspace)), tasks=TASKS)
    assert action.summary == "1 of 3 done"
    assert not action.has_side_effects


def test_empty_task_list_returns_notice(workspace):
    assert call_tool(TodoTool(create_tool_context(workspace)), tasks=[]) == "The list is empty."
