import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

import support
from segue.core.errors import SegueError
from support.checkpoints import (
    CLOCK_TICK_SECONDS,
    CheckpointDriver,
    get_outcomes,
    read_directory_tree,
    run_shell,
)
from support.polling import wait_until

PROLOGUE = f"""
import asyncio, os, pathlib, sys
sys.path.insert(0, {os.path.dirname(support.__path__[0])!r})
from support.checkpoints import CheckpointDriver, run_shell
driver, workspace = CheckpointDriver("."), pathlib.Path.cwd()
def kill_process(): os.kill(os.getpid(), 9)
"""


def run_until_killed(workspace, code):
    result = subprocess.run([sys.executable, "-c", PROLOGUE + code], cwd=workspace, check=False)
    assert result.returncode == -9


def read_stored_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


@pytest.mark.parametrize("operation", ["undo", "redo"])
def test_empty_history_raises_error(workspace, operation):
    with pytest.raises(SegueError, match=f"nothing to {operation}"):
        getattr(CheckpointDriver(workspace), f"{operation}_turn")()


def test_undo_and_redo_traverse_turns_in_order(workspace):
    driver, path = CheckpointDriver(workspace), workspace / "f"
    driver.run_turn((path, "1"))
    driver.run_turn("true")
    driver.run_turn((path, "3"))
    assert driver.undo_turn().turn == 3
    assert path.read_text() == "1"
    assert driver.undo_turn().turn == 1
    assert not path.exists()
    assert driver.redo_turn().turn == 1
    assert driver.redo_turn().turn == 3
    assert path.read_text() == "3"
    with pytest.raises(SegueError, match="nothing to redo"):
        driver.redo_turn()


def test_list_turns_summarizes_turns_with_changes(workspace):
    driver, path = CheckpointDriver(workspace), workspace / "f"
    driver.run_turn((path, "1"))
    driver.run_turn("true")
    driver.run_turn((path, "3"))
    driver.undo_turn()
    summaries = [(t.turn, t.label, t.file_count, t.is_undone) for t in driver.history.list_turns()]
    assert summaries == [(1, "prompt 1", 1, False), (3, "prompt 3", 1, True)]


def test_undo_reverts_latest_redo_before_newer_turn(workspace):
    driver = CheckpointDriver(workspace)
    driver.run_turn("touch a")
    driver.undo_turn()
    driver.run_turn("touch b")
    assert driver.redo_turn().turn == 1
    assert driver.undo_turn().turn == 1
    assert os.listdir(workspace) == ["b"]


def test_redo_skips_file_changed_after_undo(workspace):
    driver = CheckpointDriver(workspace)
    driver.run_turn("touch a b")
    driver.undo_turn()
    (workspace / "a").write_text("mine")
    assert get_outcomes(driver.redo_turn()) == {"a": "left", "b": "restored"}
    assert (workspace / "a").read_text() == "mine"


def test_report_escapes_control_characters(workspace):
    driver = CheckpointDriver(workspace)
    driver.run_turn((workspace / "a\x1b[2J\n\udcff", "new"))
    assert driver.undo_turn().format_lines() == [
        'Undid the turn "prompt 1":',
        "  removed     a\\x1b[2J\\n\ufffd",
    ]


def test_diff_contains_only_agent_changes(workspace):
    run_shell("echo 1 | tee a b; touch run", workspace)
    (workspace / "run").chmod(0o644)
    driver = CheckpointDriver(workspace)
    driver.run_turn("echo 2 | tee -a a b", r"chmod 755 run; printf '\0' > bin; chmod 600 bin")
    run_shell("echo mine > b", workspace)
    driver.run_turn("printf 3 >> a; echo 3 >> b")
    driver.run_turn("rm a")
    driver.undo_turn()
    assert asyncio.run(driver.history.get_diff()).splitlines() == [
        *("--- a/a", "+++ b/a", "@@ -1 +1,3 @@", " 1", "+2", "+3", "\\ No newline at end of file"),
        *("--- a/b", "+++ b/b", "@@ -1 +1,2 @@", " 1", "+2"),
        *("--- a/b", "+++ b/b", "@@ -1 +1,2 @@", " mine", "+3"),
        *("bin: absent -> file 600", "bin: binary or large, 0 -> 1 bytes"),
        "run: file 644 -> file 755",
    ]


def test_prune_and_delete_erase_only_unreferenced_content(workspace, home):
    # Random bytes are stored uncompressed.
    first_content, second_content, shared_content = (os.urandom(200) for _ in range(3))
    for name, content in {
        "first": first_content,
        "second": second_content,
        "a": shared_content,
        "b": shared_content,
    }.items():
        (workspace / name).write_bytes(content)
    driver, other_driver = CheckpointDriver(workspace), CheckpointDriver(workspace, "other")
    driver.run_turn("rm first")
    driver.run_turn("rm second a")
    other_driver.run_turn("rm b")
    assert first_content in read_stored_bytes(home)
    assert asyncio.run(driver.history.prune_turns(1)) == 1
    assert first_content not in read_stored_bytes(home)
    assert second_content in read_stored_bytes(home)
    assert [turn.turn for turn in driver.history.list_turns()] == [2]
    asyncio.run(driver.history.delete_checkpoints())
    assert second_content not in read_stored_bytes(home)
    assert b"prompt 2" not in read_stored_bytes(home)
    other_driver.undo_turn()
    assert (workspace / "b").read_bytes() == shared_content


def test_deleting_checkpoints_retains_content_of_open_turn(workspace):
    (workspace / "a").write_text("old")
    time.sleep(CLOCK_TICK_SECONDS)
    deleted_session_driver, driver = (
        CheckpointDriver(workspace, "gone"),
        CheckpointDriver(workspace),
    )
    deleted_session_driver.run_turn("touch b")

    async def run_turn():
        async with driver.open_turn(), driver.track_command():
            await deleted_session_driver.history.delete_checkpoints()
            (workspace / "a").unlink()

    asyncio.run(run_turn())
    driver.undo_turn()
    assert (workspace / "a").read_text() == "old"


@pytest.mark.parametrize("statement", ["DELETE FROM contents", "UPDATE contents SET data = x'00'"])
def test_undo_skips_file_with_missing_or_corrupt_content(workspace, home, statement):
    (workspace / "a").write_text("old")
    driver = CheckpointDriver(workspace)
    driver.run_turn((workspace / "a", "new"))
    with closing(sqlite3.connect(home / ".segue" / "undo" / "checkpoints.db")) as db, db:
        db.execute(statement)
    assert (
        driver.undo_turn().format_lines()[1]
        == "  left        a (its checkpoint is missing or damaged)"
    )
    assert (workspace / "a").read_text() == "new"


@pytest.mark.parametrize(
    "tracking_expression", ["driver.track_command()", "driver.track_file_tool(workspace / 'b')"]
)
def test_undo_of_killed_turn_preserves_later_user_edits(workspace, tracking_expression):
    run_shell("echo old | tee a b c d", workspace)
    original_tree = read_directory_tree(workspace)
    run_until_killed(
        workspace,
        f"""
async def run_turn():
    async with driver.open_turn():
        await driver.run_command("echo new > a; touch made")
        async with {tracking_expression}:
            (workspace / "b").unlink()
            kill_process()
asyncio.run(run_turn())
""",
    )
    driver = CheckpointDriver(workspace)
    time.sleep(4 * CLOCK_TICK_SECONDS)
    run_shell("echo mine | tee c later", workspace)
    driver.undo_turn(dry_run=True)  # Blocks until the watchdog has finished the checkpoint.
    (workspace / "d").unlink()
    user_tree = read_directory_tree(workspace)
    driver.undo_turn()
    del original_tree["d"]
    assert read_directory_tree(workspace) == original_tree | {
        "c": user_tree["c"],
        "later": user_tree["later"],
    }


def test_watchdog_finishes_checkpoint_of_killed_turn(workspace):
    run_shell("echo old | tee a b", workspace)
    run_until_killed(
        workspace,
        """
async def run_turn():
    async with driver.open_turn(), driver.track_command():
        run_shell("rm a", workspace)
        kill_process()
asyncio.run(run_turn())
""",
    )
    driver = CheckpointDriver(workspace)
    wait_until(driver.history.list_turns)
    (workspace / "b").unlink()
    assert get_outcomes(driver.undo_turn()) == {"a": "restored"}


@pytest.mark.slow
@pytest.mark.parametrize("event", ["os.mkdir", "os.rmdir", "os.symlink", "os.chmod"])
@pytest.mark.parametrize("operation", ["undo", "redo"])
def test_interrupted_undo_can_be_completed_or_reversed(workspace, event, operation):
    run_shell("mkdir d; echo old | tee a d/f e z; ln -s a link", workspace)
    driver = CheckpointDriver(workspace)
    trees = {"undo": read_directory_tree(workspace)}
    driver.run_turn("rm -r d e link; mkdir e; echo new | tee a d e/f link z; chmod 400 a")
    trees["redo"] = read_directory_tree(workspace)
    hook_source = (
        f"lambda name, args: name == {event!r} and str(workspace) in repr(args) and kill_process()"
    )
    run_until_killed(workspace, f"sys.addaudithook({hook_source}); driver.undo_turn()")
    assert read_directory_tree(workspace) not in trees.values()
    getattr(driver, f"{operation}_turn")()
    assert read_directory_tree(workspace) == trees[operation]


def test_newer_schema_version_is_rejected(workspace, home):
    driver = CheckpointDriver(workspace)
    driver.run_turn((workspace / "a", "new"))
    with closing(sqlite3.connect(home / ".segue" / "undo" / "checkpoints.db")) as db:
        db.execute("PRAGMA user_version = 2")

    with pytest.raises(SegueError, match="newer segue"):
        driver.undo_turn()
    assert (workspace / "a").read_text() == "new"


def test_undo_can_be_retried_after_missing_workspace_is_restored(workspace, tmp_path):
    driver = CheckpointDriver(workspace)
    driver.run_turn("touch made")
    moved_directory = workspace.rename(tmp_path / "moved")
    with pytest.raises(SegueError, match="no longer exists"):
        driver.undo_turn()
    moved_directory.rename(workspace)
    driver.undo_turn()
    assert not (workspace / "made").exists()
