import asyncio
import os
import shutil
import stat
import subprocess

import pytest

from segue.core.errors import SegueError
from support.checkpoints import (
    CLOCK_TICK_SECONDS,
    CheckpointDriver,
    get_outcomes,
    read_directory_tree,
    run_shell,
)

pytestmark = pytest.mark.slow

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


@pytest.fixture(params=[0, 100], ids=["small", "large"])
def project(request, workspace):
    """A small workspace, scanned around every call, or a large one, scanned after idle time."""
    for index in range(request.param):
        (workspace / f"unrelated{index}").touch()
    run_shell("echo old | tee a b c", workspace)
    return workspace


def create_sparse_file(path, mebibytes):
    with open(path, "wb") as file:
        file.truncate(mebibytes * 2**20)


def test_turn_without_calls_creates_no_files(workspace, home):
    driver = CheckpointDriver(workspace)
    driver.run_turn()
    assert list(home.iterdir()) == []


def test_undo_reverts_only_changes_of_its_session(project):
    driver_a, driver_b = CheckpointDriver(project, "one"), CheckpointDriver(project, "two")

    async def run_turns():
        async with driver_a.open_turn(), driver_b.open_turn():
            async with driver_a.track_command():
                run_shell("echo one > a", project)
                await asyncio.sleep(CLOCK_TICK_SECONDS)
                await driver_b.write_file(project / "b", "two")
                await driver_b.write_file(project / "new" / "f", "two")
                async with driver_b.track_file_tool(project / "c"):
                    (project / "c").unlink()
                await asyncio.sleep(CLOCK_TICK_SECONDS)
                run_shell("touch made", project)
            await asyncio.sleep(CLOCK_TICK_SECONDS)
            await driver_b.run_command("echo two > d")

    original_tree = read_directory_tree(project)
    asyncio.run(run_turns())
    modified_tree = read_directory_tree(project)
    driver_a.undo_turn()
    del modified_tree["made"]
    assert read_directory_tree(project) == modified_tree | {"a": original_tree["a"]}
    driver_b.undo_turn()
    assert read_directory_tree(project) == original_tree


def test_undo_skips_file_that_another_session_wrote_first(project):
    driver_a, driver_b = CheckpointDriver(project, "one"), CheckpointDriver(project, "two")

    async def run_turns():
        async with driver_a.open_turn(), driver_b.open_turn(), driver_a.track_command():
            await driver_b.write_file(project / "a", "two\n")
            await asyncio.sleep(CLOCK_TICK_SECONDS)
            run_shell("echo one >> a; mv b renamed", project)

    asyncio.run(run_turns())
    assert get_outcomes(driver_a.undo_turn()) == {
        "a": "left",
        "b": "restored",
        "renamed": "removed",
    }
    assert (project / "a").read_text() == "two\none\n"


def test_undo_skips_changes_during_overlapping_commands(project):
    driver_a, driver_b = CheckpointDriver(project, "one"), CheckpointDriver(project, "two")

    async def run_turns():
        async with driver_a.open_turn(), driver_b.open_turn(), driver_a.track_command():
            await driver_b.run_command("echo two > a; rm b")

    asyncio.run(run_turns())
    assert get_outcomes(driver_a.undo_turn()) == {"a": "left", "b": "left"}
    assert (project / "a").read_text() == "two\n"


def test_undo_preserves_user_edits_between_and_after_calls(project):
    driver = CheckpointDriver(project)
    driver.run_turn(
        "echo agent > a; touch made",
        lambda: run_shell("echo mine | tee b during; rm c", project),
        "touch more",
    )
    run_shell("echo mine | tee a later", project)
    expected = read_directory_tree(project)
    report = driver.undo_turn()
    del expected["made"], expected["more"]
    assert read_directory_tree(project) == expected
    assert get_outcomes(report) == {"a": "left", "made": "removed", "more": "removed"}
    assert "  left        a (by time; changed since)" in report.format_lines()


@pytest.mark.parametrize("first_step", ["tool", "command", "other file"])
@pytest.mark.parametrize("last_step", ["tool", "command"])
def test_undo_restores_user_edit_that_agent_overwrote(project, first_step, last_step):
    path = project / "a"
    steps = {"tool": (path, "agent\n"), "command": "echo agent > a", "other file": "touch made"}
    driver = CheckpointDriver(project)
    driver.run_turn(steps[first_step], lambda: path.write_text("mine"), steps[last_step])
    report = driver.undo_turn()
    assert path.read_text() == "mine"
    assert ("only back to" in report.files[0].detail) == (first_step != "other file")


def test_undo_restores_deletion_despite_user_write_in_same_directory(project):
    driver = CheckpointDriver(project)
    driver.run_turn("mv a renamed", lambda: run_shell("touch mine", project))
    assert get_outcomes(driver.undo_turn()) == {"a": "restored", "renamed": "removed"}
    assert (project / "mine").exists()


def test_undo_tracks_written_file_through_directory_rename(project):
    original_tree = read_directory_tree(project)
    driver = CheckpointDriver(project)

    async def run_turns():
        async with driver.open_turn():
            await driver.run_command("true")
            await driver.write_file(project / "d" / "f", "new")
            await asyncio.sleep(CLOCK_TICK_SECONDS)
            await driver.run_command("mv d e")

    asyncio.run(run_turns())
    driver.undo_turn()
    assert read_directory_tree(project) == original_tree


def test_undo_covers_file_tool_writes_to_ignored_and_external_paths(project, tmp_path):
    run_shell("echo 'build/\n*.log' > .gitignore; echo old > x.log; echo old > ../outside", project)
    original_tree = read_directory_tree(tmp_path)
    driver = CheckpointDriver(project)
    driver.run_turn(
        "true",
        (project / "x.log", "new"),
        (project / "build" / "deep" / "f", "new"),
        (project.parent / "outside", "new"),
        (project.parent / "elsewhere" / "f", "new"),
        "echo more | tee -a x.log build/deep/f",
    )
    report = driver.undo_turn()
    assert read_directory_tree(tmp_path) == original_tree
    assert set(get_outcomes(report).values()) == {"restored", "removed"}


def test_checkpoint_failure_warns_once_and_calls_still_run(workspace, home):
    (home / ".segue").mkdir()
    (home / ".segue" / "undo").write_text("not a directory")
    driver = CheckpointDriver(workspace)
    driver.run_turn("touch a", (workspace / "b", "new"))
    assert sorted(os.listdir(workspace)) == ["a", "b"]
    assert len(driver.notices) == 1
    assert "A checkpoint failed" in driver.notices[0]
    with pytest.raises(SegueError, match="Cannot use"):
        driver.undo_turn()


@pytest.mark.parametrize(
    ("script", "expected_uncovered_paths"),
    [
        (": > .gitignore", {}),
        (": > .gitignore; echo new | tee x.log build/f", {"x.log", "build/f"}),
        ("echo 'a\nsrc/' >> .gitignore", {}),
        ("echo small > big", {"big"}),
        ("cat big >> a", {"a"}),
        ("mv x.log x.txt", {"x.log", "x.txt"}),
        ("mv build dist", {"build", "dist", "dist/f"}),
        ("rm x.log; mkfifo pipe", {"x.log", "pipe"}),
    ],
)
def test_undo_reports_and_preserves_uncovered_paths(workspace, script, expected_uncovered_paths):
    run_shell("echo 'build/\n*.log' > .gitignore; mkdir build src", workspace)
    run_shell("echo old | tee a x.log build/f src/f", workspace)
    create_sparse_file(workspace / "big", 11)
    original_gitignore = read_directory_tree(workspace)[".gitignore"]
    driver = CheckpointDriver(workspace)
    driver.run_turn(lambda: None, script)
    modified_tree = read_directory_tree(workspace)
    report = driver.undo_turn()
    assert read_directory_tree(workspace) == modified_tree | {".gitignore": original_gitignore}
    assert {f.path for f in report.files if f.outcome == "not covered"} == set(
        expected_uncovered_paths
    )


@pytest.mark.parametrize(
    "steps",
    [
        ["echo a >> .gitignore", "rm a"],
        ["echo 'a\nsrc/' >> .gitignore; echo new | tee a src/f"],
        ["echo '*' > .gitignore", "rm -r a src", "mkdir src; echo new | tee a src/f"],
    ],
)
def test_path_stays_covered_when_turn_adds_it_to_gitignore(project, steps):
    run_shell("mkdir src; echo old > src/f; touch .gitignore", project)
    original_tree = read_directory_tree(project)
    driver = CheckpointDriver(project)
    driver.run_turn(*(action for step in steps for action in (step, lambda: None)))
    modified_tree = read_directory_tree(project)
    driver.undo_turn()
    assert read_directory_tree(project) == original_tree
    driver.redo_turn()
    assert read_directory_tree(project) == modified_tree


@needs_git
def test_ignored_file_tracked_by_git_is_covered(workspace, home):
    run_shell("git init -q; echo 'build/\n*.log' > .gitignore; mkdir -p build/d", workspace)
    run_shell(
        "echo old | tee t.log u.log build/d/t build/d/u; git add -f t.log build/d/t", workspace
    )
    run_shell(f"git config core.fsmonitor 'touch {home}/ran'", workspace)
    original_tree = read_directory_tree(workspace)
    driver = CheckpointDriver(workspace)
    driver.run_turn("rm build/d/t", "echo new | tee t.log u.log")
    actual = get_outcomes(driver.undo_turn())
    assert actual == {"t.log": "restored", "build/d/t": "restored", "u.log": "not covered"}
    assert read_directory_tree(workspace) == original_tree | {
        "u.log": read_directory_tree(workspace)["u.log"]
    }
    assert not (home / "ran").exists()


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        (["mv build/r r"], "r"),
        (["mv ../outside r"], "r"),
        (["mkdir new; mv build/r new"], "new/r"),
        (["mv build/r r", "mv r s"], "s"),
        (["mv build/r r", "cp r s; rm r"], "s"),
        (["cp build/r copy", "mv build/r r"], "r"),
        (["cp -p build/r r; rm build/r"], "r"),  # Equivalent to a move across file systems.
        (["mv build/r r; echo more >> r"], "r"),
        (["mv build/r a"], "a"),
    ],
)
def test_undo_preserves_only_copy_of_moved_in_file(project, steps, name):
    run_shell("echo build/ > .gitignore; mkdir build; echo only | tee build/r ../outside", project)
    birth_time = subprocess.run(
        ["stat", "-c", "%W", project], capture_output=True, check=False
    ).stdout
    if birth_time.strip() == b"0" and steps[0].endswith((">> r", " a")):
        pytest.skip("the file system does not record birth times")
    driver = CheckpointDriver(project)
    driver.run_turn(*(action for step in steps for action in (lambda: None, step)))
    assert get_outcomes(driver.undo_turn())[name] == "not covered"
    assert (project / name).read_text().startswith("only")


@pytest.mark.parametrize(
    "script",
    [
        "mv a r; echo more >> r",
        "cp -p a copy",
        "cp -p build/r a",
        "cp build/r r",
        "echo new > build/new; mv build/new r",
    ],
)
def test_undo_reverts_copy_that_resembles_move(project, script):
    run_shell("echo build/ > .gitignore; mkdir build; echo only > build/r", project)
    original_tree = read_directory_tree(project)
    driver = CheckpointDriver(project)
    driver.run_turn(lambda: None, script)
    driver.undo_turn()
    assert read_directory_tree(project) == original_tree


def test_fifo_gitignore_fails_checkpoint(workspace):
    driver = CheckpointDriver(workspace)
    driver.run_turn("mkdir d; touch d/f; mkfifo d/.gitignore")
    assert "d/.gitignore is not a regular file" in driver.notices[0]
    assert "a checkpoint failed" in driver.undo_turn().not_covered[0]
    assert (workspace / "d" / "f").exists()


def test_oversized_workspace_covers_file_tools_but_not_commands(workspace, home):
    for index in range(60):
        create_sparse_file(workspace / f"data{index}", 9)
    driver = CheckpointDriver(workspace)
    driver.run_turn("touch first")
    driver.run_turn("touch second", (workspace / "f", "new"))
    (notice,) = driver.notices
    assert "does not cover commands" in notice
    report = driver.undo_turn()
    assert get_outcomes(report) == {"f": "removed"}
    assert "over 512 MiB" in "\n".join(report.format_lines())
    assert "over 512 MiB" in "\n".join(driver.undo_turn().format_lines())
    assert sum(path.stat().st_size for path in home.rglob("*")) < 2**20


def test_write_to_oversized_file_is_reported_as_not_covered(workspace):
    create_sparse_file(workspace / "huge", 101)
    driver = CheckpointDriver(workspace)
    driver.run_turn((workspace / "huge", "new"))
    assert driver.notices == ["Undo cannot cover huge: over 100 MiB."]
    assert get_outcomes(driver.undo_turn()) == {"huge": "not covered"}
    assert (workspace / "huge").read_text() == "new"


def test_file_tool_checkpoint_omits_unrelated_files(workspace, home):
    unrelated_content = os.urandom(200)  # Random bytes are stored uncompressed.
    (workspace / "unrelated").write_bytes(unrelated_content)
    CheckpointDriver(workspace).run_turn((workspace / "f", "new"))
    assert unrelated_content not in (home / ".segue" / "undo" / "checkpoints.db").read_bytes()


def test_segue_home_in_workspace_is_excluded_from_snapshots(workspace, monkeypatch):
    segue_home = workspace / "my [segue] home"
    monkeypatch.setenv("SEGUE_HOME", str(segue_home))
    driver = CheckpointDriver(workspace)
    driver.run_turn("touch a", "touch b")
    assert get_outcomes(driver.undo_turn()) == {"a": "removed", "b": "removed"}


def test_checkpoint_files_are_private(workspace, home):
    driver, segue_home = CheckpointDriver(workspace), home / ".segue"
    driver.run_turn("touch a", "touch b")
    driver.undo_turn()
    assert all(
        stat.S_IMODE(p.stat().st_mode) & 0o077 == 0 for p in [segue_home, *segue_home.rglob("*")]
    )


@needs_git
def test_checkpoints_ignore_git_configuration(workspace, home):
    (home / ".gitconfig").write_text(
        f"[core]\nautocrlf = true\nfsmonitor = touch {home}/ran\nexcludesFile = {home}/all\n"
    )
    (home / "all").write_text("*\n")
    run_shell("git init -q; git init -q nested; echo '* text eol=lf' > .gitattributes", workspace)
    run_shell(r"printf 'x\r\n' | tee a nested/a", workspace)
    (home / "ran").unlink(missing_ok=True)
    original_tree = read_directory_tree(workspace)
    driver = CheckpointDriver(workspace)
    driver.run_turn("rm a; echo new > nested/a")
    driver.undo_turn()
    assert read_directory_tree(workspace) == original_tree
    assert not (home / "ran").exists()


def test_deleted_git_directory_is_reported_as_not_covered(workspace):
    run_shell("mkdir -p nested/.git; echo old | tee nested/a nested/.git/HEAD", workspace)
    driver = CheckpointDriver(workspace)
    driver.run_turn("rm -r nested")
    assert get_outcomes(driver.undo_turn()) == {
        "nested/": "restored",
        "nested/.git": "not covered",
        "nested/a": "restored",
    }


def test_gitignore_files_apply_only_up_to_repository_root(workspace):
    run_shell("echo '*' > ../.gitignore; mkdir .git part; echo '*.log' > .gitignore", workspace)
    driver = CheckpointDriver(workspace / "part", project=workspace)
    driver.run_turn("touch a x.log")
    assert get_outcomes(driver.undo_turn()) == {"a": "removed", "x.log": "not covered"}


@pytest.mark.parametrize(
    "delay_seconds", [0, 0.002, None], ids=["immediate", "delayed", "during_call"]
)
def test_cancelled_call_is_recorded(workspace, delay_seconds):
    driver = CheckpointDriver(workspace)

    async def run_turns():
        call_started_event = asyncio.Event()

        async def run_call():
            async with driver.track_command():
                run_shell("touch made", workspace)
                call_started_event.set()
                await asyncio.Event().wait()

        async with driver.open_turn():
            await driver.write_file(workspace / "first", "new")
            task = asyncio.create_task(run_call())
            await (
                call_started_event.wait() if delay_seconds is None else asyncio.sleep(delay_seconds)
            )
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()

    asyncio.run(run_turns())
    driver.undo_turn()
    assert os.listdir(workspace) == []
    assert driver.notices == []
