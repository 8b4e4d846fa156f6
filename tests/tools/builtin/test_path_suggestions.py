import pytest

from segue.core.errors import ToolError
from segue.tools.builtin import path_suggestions
from segue.tools.builtin.read import FileInfoTool, ListDirTool, ReadFileTool
from segue.tools.builtin.search import SearchFilesTool
from support.file_tools import call_tool
from support.tools import create_tool_context


def create_files(directory, *paths):
    for path in paths:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).touch()


def describe_path(workspace, path, **config_tables):
    return path_suggestions.describe_missing_path(
        create_tool_context(workspace, **config_tables), str(workspace / path)
    )


@pytest.mark.parametrize("tool_class", [ReadFileTool, FileInfoTool, ListDirTool, SearchFilesTool])
def test_missing_path_suggests_same_base_name(workspace, tool_class):
    create_files(workspace, "src/utils/a.py")
    arguments = {"pattern": "x"} if tool_class is SearchFilesTool else {}
    with pytest.raises(ToolError, match=r"No such file.*: utils\. .* at: src/utils$"):
        call_tool(tool_class(create_tool_context(workspace)), path="utils", **arguments)


def test_suggestions_are_the_five_longest_common_suffixes(workspace):
    create_files(workspace, "z/lib/a.py", *(f"{index}/A.py" for index in range(6)))
    assert describe_path(workspace, "lib/a.py").endswith(
        "at: z/lib/a.py, 0/A.py, 1/A.py, 2/A.py, 3/A.py and others"
    )


@pytest.mark.parametrize("rule", ["read(private/**)", "list_dir(private)", "find_files"])
def test_denied_path_is_not_suggested(workspace, rule):
    create_files(workspace, "private/a.py")
    assert "private" not in describe_path(workspace, "a.py", permissions={"deny": [rule]})


def test_credential_and_ignored_paths_are_not_suggested(workspace):
    create_files(workspace, "deploy/.env", "build/a.py")
    (workspace / ".gitignore").write_text("build/\n")
    for name in (".env", "a.py"):
        assert describe_path(workspace, name) == f"No such file or directory: {name}"


def test_directory_walk_stops_at_timeout(workspace, monkeypatch):
    create_files(workspace, "src/a.py")
    monkeypatch.setattr(path_suggestions, "_TIMEOUT_SECONDS", -1)
    assert describe_path(workspace, "a.py") == "No such file or directory: a.py"
