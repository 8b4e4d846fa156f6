import pytest

from segue.context.memory.file import MemoryEdit, MemoryFile
from segue.core.errors import UsageError
from support.context_files import ContextRecorder, write_file

ORIGINAL_TEXT = "## Work\n\n### Now\n\n- a\n- b\n\n### Next\n\n## Decisions\n- a"


@pytest.fixture
def memory_file(workspace):
    return MemoryFile(ContextRecorder(workspace).file_loader)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (MemoryEdit("Work > Now", ["- a"], ["- c"]), ORIGINAL_TEXT.replace("- a\n", "- c\n")),
        (
            MemoryEdit("### now", [], ["- c\n- d"]),
            ORIGINAL_TEXT.replace("- b\n", "- b\n- c\n- d\n"),
        ),
        (MemoryEdit("Next", [], ["- c"]), ORIGINAL_TEXT.replace("Next\n", "Next\n\n- c\n")),
        (MemoryEdit("Decisions", [], ["- c"]), ORIGINAL_TEXT + "\n- c\n"),
        (MemoryEdit("Decisions", ["- a"], []), ORIGINAL_TEXT.removesuffix("- a")),
        (MemoryEdit("Risks", ["- a"], ["- c"]), ORIGINAL_TEXT + "\n\n## Risks\n\n- c\n"),
        (MemoryEdit("Now", ["", "- z", "### Now"], ["- b"]), ORIGINAL_TEXT),
    ],
)
def test_edit_preserves_all_other_bytes(memory_file, edit, expected, newline):
    def encode_with_bom(text):
        return ("\ufeff" + text.replace("\n", newline)).encode()

    assert memory_file.apply_edits(encode_with_bom(ORIGINAL_TEXT), [edit]) == encode_with_bom(
        expected
    )


def test_concurrently_modified_file_is_not_replaced(memory_file, workspace):
    path = write_file(workspace / "context.md", "mine")
    assert not memory_file.replace_content_if_unchanged(None, b"new")
    assert not memory_file.replace_content_if_unchanged(b"older", b"new")
    assert path.read_text() == "mine"


@pytest.mark.parametrize("target", ["../outside.md", ".mcp.json", ".git/hooks/pre-commit"])
def test_write_through_unsafe_symlink_is_rejected(memory_file, workspace, target):
    (workspace / "context.md").symlink_to(path := write_file(workspace / target, "old"))
    with pytest.raises(UsageError, match=r"context\.md resolves"):
        memory_file.replace_content_if_unchanged(b"old", b"new")
    assert path.read_text() == "old"
