import json

import pytest

from segue.testing import Call, Reply


@pytest.fixture
def driver_with_history(driver, fake):
    for word in ("apples", "pears", "plums"):
        fake.script(Reply(f"Noted {word}."))
        driver(f"I like {word}")
    return driver


def get_next_request_text(driver, fake):
    fake.script(Reply("Fine."))
    driver("go on")
    return "\n".join(fake.requests[-1].texts)


def test_new_session_inherits_target_and_mode_without_history(driver_with_history, fake):
    previous_name = driver_with_history.session_name
    driver_with_history("/switch google")
    driver_with_history("/plan")
    assert f"/resume {previous_name} goes back" in driver_with_history("/new fresh")
    assert driver_with_history.session_name == "fresh"
    assert driver_with_history.agent.mode == "plan"
    assert driver_with_history.console.session_change_count == 1
    assert "apples" not in get_next_request_text(driver_with_history, fake)
    assert fake.requests[-1].dialect == "google"
    driver_with_history("/resume", "I like apples")
    assert len(driver_with_history.console.menus[-1]) == 1
    assert "apples" in get_next_request_text(driver_with_history, fake)
    assert fake.requests[-1].dialect == "google"  # The switch persists without a subsequent reply.


def test_failed_session_change_keeps_current_session(driver_with_history, open_driver, fake):
    other_driver = open_driver()
    assert "in use by another" in other_driver(f"/resume {driver_with_history.session_name}")
    assert "exists" in other_driver(f"/new {driver_with_history.session_name}")
    assert "no session 'nope'" in other_driver("/resume nope")
    assert "already" in other_driver(f"/resume {other_driver.session_name}")
    assert "is not a directory" in other_driver("/project nowhere")
    assert other_driver.console.session_change_count == 0
    assert "go on" in get_next_request_text(other_driver, fake)


def test_resume_without_id_prompts_for_session(driver_with_history, open_driver):
    name = driver_with_history.session_name
    driver_with_history("/new")
    assert open_driver(None, resume="").session_name != name
    assert open_driver("apples", resume="").session_name == name


def test_resume_without_stored_sessions_creates_one(open_driver):
    assert "no session to resume" in open_driver(resume="").output


def test_fork_leaves_original_session_unchanged(driver_with_history, fake):
    original_name = driver_with_history.session_name
    driver_with_history("/fork", "pears")
    assert driver_with_history.console.input == "I like pears"
    text = get_next_request_text(driver_with_history, fake)
    assert "Noted apples" in text
    assert "pears" not in text
    driver_with_history(f"/resume {original_name}")
    driver_with_history("/fork", "all of it")
    assert driver_with_history.session_name != original_name
    assert "Noted plums" in get_next_request_text(driver_with_history, fake)


def test_rewind_removes_later_messages(driver_with_history, fake):
    assert "no message 9" in driver_with_history("/rewind 9")
    assert "Removed 2 messages" in driver_with_history("/rewind 4")
    assert "Removed 4 messages" in driver_with_history("/rewind", "apples")
    assert driver_with_history.console.input == "I like apples"
    assert driver_with_history.console.session_change_count == 2
    assert "has no messages" in driver_with_history("/rewind")
    assert "apples" not in get_next_request_text(driver_with_history, fake)


def test_fork_of_unsaved_session_is_rejected(open_driver, fake):
    driver = open_driver(flags={"auto_save": False})
    get_next_request_text(driver, fake)
    assert "cannot be forked" in driver("/fork")
    assert "Fine." in driver("/history")


def test_history_numbers_messages(driver_with_history):
    assert "[3] " in driver_with_history("/history")


def test_recall_searches_session(driver_with_history):
    assert "[message 3, user] I like pears" in driver_with_history("/recall like pears")
    assert "No matches" in driver_with_history("/recall quinces")


def test_copy_writes_message_to_clipboard(driver_with_history):
    driver_with_history("/copy")
    assert driver_with_history.console.clipboard == "Noted plums."
    driver_with_history("/copy 2")
    assert driver_with_history.console.clipboard == "Noted apples."
    assert driver_with_history("/copy 70") == "Message 70 has no text."


def test_recall_searches_compacted_messages(driver_with_history, fake):
    summary = {"context": "Fruit.", "decisions": [], "done": [], "open_tasks": [], "files": []}
    fake.script(Reply(json.dumps(summary)))
    assert "Compacted" in driver_with_history("/compact")
    assert "apples" in driver_with_history("/recall apples")
    assert "[summary]" in driver_with_history("/prompt")
    assert "(summary) | 1 |" in driver_with_history("/cost")


def test_sessions_lists_renamed_session(driver_with_history):
    driver_with_history("/rename", "fruit")
    assert "fruit (this one) |" in driver_with_history("/sessions")
    assert "project |" in driver_with_history("/sessions --all")


def test_export_writes_to_workspace_without_overwriting(driver_with_history, workspace):
    driver_with_history("/export")
    assert "Noted plums" in (workspace / f"{driver_with_history.session_name}.md").read_text()
    driver_with_history("/export 'my talk.json'")
    assert json.loads((workspace / "my talk.json").read_text())["entries"]
    (workspace / "README.md").write_text("mine")
    assert "exists" in driver_with_history("/export README.md")
    assert (workspace / "README.md").read_text() == "mine"


def test_project_command_applies_new_project_settings(driver, workspace, fake):
    other_project = workspace.parent / "other"
    (other_project / ".segue").mkdir(parents=True)
    (other_project / ".segue" / "config.toml").write_text("[defaults]\nedit = false")
    driver("/switch google")
    driver("/permissions yes")
    driver("/project ../other")
    assert driver.agent.mode == "no_edit"
    assert driver("!pwd") == str(other_project)
    assert str(other_project) in get_next_request_text(driver, fake)
    assert fake.requests[-1].dialect == "google"


@pytest.mark.slow
def test_project_command_uses_new_project_default_target(driver, workspace, segue):
    other_project = workspace.parent / "other"
    (other_project / ".segue").mkdir(parents=True)
    (other_project / ".segue" / "config.toml").write_text('[defaults]\ntarget = "ollama"')
    segue("trust", "--yes", "--project", other_project)
    assert "on ollama:" in driver(f"/project {other_project}")


def test_undo_and_redo_revert_and_reapply_file_change(driver, fake, workspace):
    assert "changed no file" in driver("/diff")
    write_call = Call("write_file", {"path": "a.txt", "content": "new\n"})
    fake.script(Reply(calls=[write_call]), Reply("Done."))
    driver("write it", "y")
    assert "+new" in driver("/diff")
    assert "Would undo" in driver("/undo --dry-run")
    assert "only argument" in driver("/undo dry")
    assert (workspace / "a.txt").exists()
    driver("/undo")
    assert not (workspace / "a.txt").exists()
    driver("/redo")
    assert (workspace / "a.txt").read_text() == "new\n"
