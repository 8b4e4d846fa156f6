import msgspec

from segue.core.entries import CompactionEntry
from segue.tools.builtin.search_history import SearchHistoryTool
from support import session_store
from support.file_tools import call_tool
from support.session_store import add_session, create_reply, create_tool_result, create_user_message
from support.tools import create_tool_context


def create_history_tool(directory, *entries):
    context = create_tool_context(directory)
    add_session(context.store, "other", create_user_message("The port is 1111."))
    context.session_key = add_session(context.store, "one", *entries).key
    return SearchHistoryTool(context)


def test_search_finds_compacted_messages_of_current_session(workspace):
    entries = [
        create_user_message("The port is 8443."),
        create_reply("Noted."),
        create_user_message("Which port?"),
        CompactionEntry(3, ""),
    ]
    tool = create_history_tool(workspace, *entries)
    assert call_tool(tool, query="which port") == "[message 1, user] The port is 8443."
    assert call_tool(tool, query='"(*').startswith("No earlier message")


def test_search_excludes_search_history_calls(workspace):
    call_message = create_reply(session_store.create_tool_call("a", "search_history", query="port"))
    tool = create_history_tool(
        workspace, call_message, create_tool_result("a", "port", "search_history")
    )
    assert call_tool(tool, query="port").startswith("No earlier message")


def test_tool_spec_is_within_size_limit(workspace):
    assert len(msgspec.json.encode(create_history_tool(workspace).spec)) < 350


def test_action_declares_no_side_effects(workspace):
    tool = create_history_tool(workspace)
    assert not tool.create_action(tool.parse_arguments({"query": "x"})).has_side_effects


def test_results_fit_max_result_bytes(workspace):
    tool = create_history_tool(workspace, *[create_user_message("port " * 5000)] * 20)
    tool.context.max_result_bytes = 2000
    text = call_tool(tool, query="port")
    assert text.count("[message") == 5
    assert len(text.encode()) <= 2000
