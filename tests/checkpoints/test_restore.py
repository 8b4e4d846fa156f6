import asyncio
import os
import random
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import CheckpointDriver, get_outcomes, read_directory_tree, run_shell

NAMES = st.sampled_from(["a", "b", "-c d\n", "\udcffé"])
PATHS = st.lists(NAMES, min_size=1, max_size=2).map("/".join)
CONTENTS = st.sampled_from([b"", b"x\r\ny\n", b"y\r\nx\n"]) | st.binary(max_size=20)
STEPS = st.one_of(
    st.tuples(st.sampled_from(["write", "tool"]), PATHS, CONTENTS),
    st.tuples(st.just("chmod"), PATHS, st.sampled_from([0o700, 0o755, 0o711, 0o2770])),
    st.tuples(st.sampled_from(["link", "hard link", "rename"]), PATHS, PATHS),
    st.tuples(st.sampled_from(["remove", "mkdir"]), PATHS, st.none()),
)


def apply_operation(root, operation, name, value):
    path = root / name
    # An invalid step, such as a write to a directory, simulates a failed call.
    with suppress(OSError):
        if operation in ("remove", "link"):
            shutil.rmtree(path, ignore_errors=True)
            path.unlink(missing_ok=True)
        if operation in ("write", "tool", "mkdir"):
            path.parent.mkdir(exist_ok=True)
            path.mkdir() if operation == "mkdir" else path.write_bytes(value)
        elif operation == "chmod":
            path.chmod(value)
        elif operation == "link":
            path.symlink_to(root / value)
        elif operation == "hard link":
            os.link(path, root / value, follow_symlinks=False)
        elif operation == "rename":
            path.rename(root / value)


def has_hard_links(path):
    """Return whether `path` has other hard links, which a file tool's checkpoint does not cover."""
    return os.path.isfile(path) and os.stat(path).st_nlink > 1


async def run_turn(driver, root, steps):
    async with driver.open_turn():
        for operation, name, value in steps:
            real_path = driver.context.workspace.resolve_path(name)
            is_file_tool = operation == "tool" and not has_hard_links(real_path)
            async with (
                driver.track_file_tool(real_path) if is_file_tool else driver.track_command()
            ):
                apply_operation(root, operation, real_path if is_file_tool else name, value)


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("SEGUE_TEST_EXAMPLES", "40")))
@given(
    initial_steps=st.lists(STEPS, max_size=8),
    turns=st.lists(st.lists(STEPS, min_size=1, max_size=6), min_size=1, max_size=3),
    extra_file_count=st.sampled_from([0, 60]),  # A larger tree is scanned less often.
)
def test_undo_and_redo_restore_every_turn_exactly(tmp_path, initial_steps, turns, extra_file_count):
    root = Path(tempfile.mkdtemp(dir=tmp_path)).resolve()
    run_shell("mkdir a; echo 1 > a/a; echo 2 > a/b; echo 3 > b", root)
    for index in range(extra_file_count):
        (root / str(index)).touch()
    for step in initial_steps:
        apply_operation(root, *step)
    driver = CheckpointDriver(root, session=root.name)
    trees = [read_directory_tree(root)]
    for steps in turns:
        asyncio.run(run_turn(driver, root, steps))
        if read_directory_tree(root) != trees[-1]:
            trees.append(read_directory_tree(root))
    assert driver.notices == []
    assert len(driver.history.list_turns()) == len(trees) - 1
    for expected in reversed(trees[:-1]):
        report = driver.undo_turn()
        assert read_directory_tree(root) == expected, report.format_lines()
    for expected in trees[1:]:
        report = driver.redo_turn()
        assert read_directory_tree(root) == expected, report.format_lines()


@pytest.mark.parametrize(
    "script",
    [
        "rm -r src",
        "mv src lib",
        "mv src/private src/public; chmod 644 src/public",
        "chmod 666 src/private; echo more >> src/private",
        "rm -r src; echo file > src",
        "rm top; mkdir -p top/deep; echo x > top/deep/f",
        "mkdir -p new/deep; echo x > new/deep/f; chmod 400 new/deep/f; chmod 500 new/deep new",
        "chmod 500 src",
        "rm -r src; ln -s src src",
        "ln -f src/private top",
        "cp -p top /tmp/$$.t; echo pot > top; touch -r /tmp/$$.t top; rm /tmp/$$.t",
        'rm -r "$PWD"',
    ],
)
def test_undo_and_redo_restore_tree_around_command(workspace, script):
    run_shell(
        "mkdir -p src/empty; echo s > src/private; chmod 600 src/private; echo top > top", workspace
    )
    original_tree = read_directory_tree(workspace)
    driver = CheckpointDriver(workspace)
    driver.run_turn(script.replace("/tmp", str(workspace.parent)))
    modified_tree = read_directory_tree(workspace)
    report = driver.undo_turn()
    assert modified_tree != original_tree
    assert read_directory_tree(workspace) == original_tree
    assert all(file.is_attributed_by_time for file in report.files)
    driver.redo_turn()
    assert read_directory_tree(workspace) == modified_tree


def test_incompressible_content_is_restored(workspace):
    random_bytes = random.Random(0).randbytes(100_000)
    (workspace / "photo").write_bytes(random_bytes)
    driver = CheckpointDriver(workspace)
    driver.run_turn("rm photo")
    driver.undo_turn()
    assert (workspace / "photo").read_bytes() == random_bytes


def test_undo_preserves_hard_links(workspace):
    run_shell("echo old > a; ln a b", workspace)
    driver = CheckpointDriver(workspace)
    driver.run_turn((workspace / "a", "new"))
    driver.undo_turn()
    assert (workspace / "b").read_text() == "old\n"
    assert (workspace / "a").samefile(workspace / "b")


@pytest.mark.parametrize("is_agent_change", [True, False])
def test_undo_never_writes_through_symlink(workspace, tmp_path, is_agent_change):
    external_directory = tmp_path / "outside"
    external_directory.mkdir()
    run_shell("echo new > edited; echo new > made; echo theirs > target", external_directory)
    run_shell("mkdir d; echo old > d/edited; echo old > d/deleted; echo old > f", workspace)
    original_tree, external_tree = (
        read_directory_tree(workspace),
        read_directory_tree(external_directory),
    )
    replace_command = (
        f"rm -r d f; ln -s {external_directory} d; ln -s {external_directory}/target f"
    )
    driver = CheckpointDriver(workspace)
    edit_command = "echo new | tee d/edited d/made f; rm d/deleted"
    driver.run_turn(
        edit_command,
        replace_command if is_agent_change else lambda: run_shell(replace_command, workspace),
    )
    report = driver.undo_turn()
    assert read_directory_tree(external_directory) == external_tree
    if is_agent_change:
        assert read_directory_tree(workspace) == original_tree
    else:
        assert get_outcomes(report)["d/deleted"] == "left"
        assert get_outcomes(report)["f"] == "left"


def test_dry_run_reports_outcomes_without_changing_files(workspace):
    run_shell("echo old > a; echo old > b", workspace)
    driver = CheckpointDriver(workspace)
    driver.run_turn("echo new | tee a b; mkdir d e; touch d/f e/f")
    run_shell("echo mine > b; touch e/mine", workspace)
    original_tree = read_directory_tree(workspace)
    dry_run_report = driver.undo_turn(dry_run=True)
    assert read_directory_tree(workspace) == original_tree
    assert dry_run_report.format_lines()[:2] == [
        'Would undo the turn "prompt 1":',
        "  restore     a (by time)",
    ]
    assert driver.undo_turn().files == dry_run_report.files
    assert get_outcomes(dry_run_report) == {
        "a": "restored",
        "b": "left",
        "d/": "removed",
        "d/f": "removed",
        "e/": "left",
        "e/f": "removed",
    }
