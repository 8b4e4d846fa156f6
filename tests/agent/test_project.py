import contextlib
import sqlite3

import pytest

from segue.testing import Call, Reply


@pytest.fixture
def update_project_session(fake, segue, workspace, monkeypatch):
    """Create a session in a store inside the project; return a function that updates its row."""
    monkeypatch.setenv("SEGUE_SESSIONS_DIR", "kept")
    fake.script(Reply("One."))
    segue("ask", "First", "--id", "s")

    def update_column(column, value):
        with (
            contextlib.closing(sqlite3.connect(workspace / "kept/segue.db")) as connection,
            connection,
        ):
            connection.execute(f"UPDATE sessions SET {column} = ?", [str(value)])

    return update_column


@pytest.mark.slow
def test_resumed_session_uses_its_original_directory(fake, segue, workspace, home):
    (workspace / "here").touch()
    fake.script(Reply("One."), Reply(calls=[Call("list_dir")]), Reply("Two."))
    segue("ask", "First", "--id", "s")

    result = segue("continue", "s", "Second", cwd=home)

    assert f"Working in {workspace}" in result.stderr
    assert "here" in fake.requests[-1].results[0]


@pytest.mark.slow
def test_session_with_a_deleted_directory_requires_the_project_flag(fake, segue, tmp_path):
    (deleted_directory := tmp_path / "worktree").mkdir()
    fake.script(Reply("One."), Reply("Two."))
    segue("ask", "First", "--id", "s", cwd=deleted_directory)
    deleted_directory.rmdir()

    assert "--project" in segue("continue", "s", "Second", status=2).stderr
    segue("continue", "s", "Second", "--project", ".", "--on", "nowhere", status=2)
    assert "First" not in segue("list").stdout
    assert segue("continue", "s", "Second", "--project", ".").stdout == "Two.\n"
    assert "First" in segue("list").stdout


@pytest.mark.slow
def test_undo_of_a_relocated_session_applies_to_the_new_directory(fake, segue, tmp_path):
    (old_directory := tmp_path / "old").mkdir()
    (old_directory / "f").write_text("before")
    fake.script(Reply(calls=[Call("bash", {"command": "echo after > f"})]), Reply("One."))
    fake.script(Reply("Two."))
    segue("ask", "First", "--id", "s", "--yes", cwd=old_directory)
    new_directory = old_directory.rename(tmp_path / "new")

    segue("continue", "s", "Second", "--project", ".", cwd=new_directory)

    assert "--- a/f" in segue("diff", cwd=new_directory).stdout
    segue("undo", cwd=new_directory)
    assert (new_directory / "f").read_text() == "before"


@pytest.mark.slow
def test_project_store_cannot_select_a_directory_outside_the_project(
    update_project_session, fake, segue, home
):
    update_project_session("folder", home)
    fake.script(Reply("Two."))

    assert "Working in" not in segue("continue", "s", "Second").stderr


@pytest.mark.slow
def test_model_cannot_delete_the_project_store(update_project_session, fake, segue):
    fake.script(Reply(calls=[Call("delete_file", {"path": "kept/segue.db"})]), Reply("Two."))

    segue("continue", "s", "Second", "--yes", status=3)

    assert "credential" in fake.requests[-1].results[0]


@pytest.mark.slow
def test_session_key_containing_a_path_is_rejected(update_project_session, segue):
    update_project_session("key", "../../x")

    assert "not stored by segue" in segue("delete", "s", status=1).stderr
