import asyncio
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from segue.agent import undo
from segue.agent.factory import AgentOptions, open_agent
from segue.core.messages import TextPart
from segue.testing import Call, Reply
from support.cli import SEGUE_EXECUTABLE
from support.tools import ScriptedFrontend

pytestmark = pytest.mark.slow


@pytest.fixture
def run_session(fake, segue):
    """Return a function that runs a session with one tool call; a string is a bash command."""

    def run_single_call(name, call):
        call = Call("bash", {"command": call}) if isinstance(call, str) else call
        fake.script(Reply(calls=[call]), Reply("Done."))
        segue("ask", "Go", "--yes", "--no-sandbox", "--id", name)

    return run_single_call


def test_undo_and_redo_round_trip(fake, segue, workspace):
    (workspace / "a").write_text("old\n")
    edit_call = Call("edit_file", {"path": "a", "old_string": "old", "new_string": "new"})
    fake.script(
        Reply(calls=[edit_call, Call("bash", {"command": "echo made > b"})]),
        Reply("Done."),
        Reply("I see."),
    )
    segue("ask", "Change", "--yes", "--no-sandbox", "--id", "s")

    def read_files():
        return {path.name: path.read_text() for path in workspace.iterdir()}

    patch = segue("diff").stdout
    for line in ("-old", "+new", "+made"):
        assert line in patch
    assert "Would undo" in segue("undo", "--dry-run").stdout
    assert read_files() == {"a": "new\n", "b": "made\n"}
    assert "by time" in segue("undo").stdout
    assert read_files() == {"a": "old\n"}
    segue("redo", "s")
    assert read_files() == {"a": "new\n", "b": "made\n"}

    segue("continue", "s", "And?")
    assert "The user ran undo" in "".join(fake.requests[-1].texts)


def test_prune_deletes_undoable_turns(run_session, segue):
    run_session("s", "echo 1 > a")
    assert "1 turn" in segue("prune", "s", "--keep", 0).stdout
    assert "nothing to undo" in segue("undo", status=1).stderr


def test_default_session_is_the_one_with_latest_changes(run_session, segue, workspace):
    run_session("first", "echo 1 > a")
    run_session("second", "echo 2 > b")
    run_session("reader", Call("read_file", {"path": "a"}))

    diff_run = segue("diff")
    assert diff_run.stderr == "Session 'second':\n"
    assert "+2" in diff_run.stdout
    session_names = [
        segue(subcommand).stderr.split("'")[1] for subcommand in ("undo", "undo", "redo")
    ]
    assert session_names == ["second", "first", "first"]
    assert os.listdir(workspace) == ["a"]
    assert "nothing to undo" in segue("undo", "reader", status=1).stderr


def test_missing_checkpoints_are_reported_as_error(run_session, segue, workspace, home):
    run_session("changer", "echo 1 > a")
    run_session("idle", "python3 -c 0")
    shutil.rmtree(home / ".segue" / "undo")

    for subcommand in ("undo", "redo", "diff"):
        assert "'changer' changed files, but its checkpoints" in segue(subcommand, status=1).stderr
    assert "nothing to undo" in segue("undo", "idle", status=1).stderr
    assert os.listdir(workspace) == ["a"]


def test_missing_checkpoints_are_detected_from_session_log(run_session, segue, home):
    run_session("s", Call("write_file", {"path": "a", "content": "1"}))
    for directory in ("undo", "state"):
        shutil.rmtree(home / ".segue" / directory)

    assert "are missing" in segue("undo", status=1).stderr


@pytest.mark.parametrize("mode", [0o555, 0o000], ids=["read-only", "no-access"])
def test_failed_undo_can_be_retried(run_session, segue, workspace, mode):
    setpriv_prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (
        os.getuid() == 0
    )
    if setpriv_prefix and not shutil.which("setpriv"):
        pytest.skip("setpriv is required to drop root's permission override")
    (directory := workspace / "d").mkdir()
    (directory / "f").write_text("old\n")
    run_session("s", "echo new | tee d/f made")
    directory.chmod(mode)

    failed_result = subprocess.run(
        [*setpriv_prefix, SEGUE_EXECUTABLE, "undo"],
        cwd=workspace,
        capture_output=True,
        text=True,
        check=False,
    )
    directory.chmod(0o755)

    assert failed_result.returncode == 1
    assert "rerun the command" in failed_result.stdout
    assert os.listdir(workspace) == ["d"]
    assert (directory / "f").read_text() == "new\n"
    segue("undo")
    assert (directory / "f").read_text() == "old\n"
    assert "nothing to undo" in segue("undo", status=1).stderr


def test_undo_notice_is_truncated_with_skipped_files_first(run_session, fake, segue, workspace):
    run_session("s", "touch z; for n in $(seq 300); do touch $(printf %0250d $n); done")
    (workspace / "z").write_text("mine")
    assert len(segue("undo").stdout.splitlines()) > 300

    fake.script(Reply("I see."))
    segue("continue", "s", "And?")

    (notice,) = (text for text in fake.requests[-1].texts if "The user ran undo" in text)
    assert len(notice) < 9000
    assert "z (by time; changed since)" in notice
    assert "and 261 more" in notice


def test_undo_in_unsaved_session_leaves_no_state_files(fake, workspace, home):
    secret = os.urandom(200)  # random bytes are stored uncompressed, so a search finds them
    (workspace / "private-name").write_bytes(secret)
    write_call = Call("write_file", {"path": "b", "content": "new"})
    remove_call = Call("bash", {"command": "rm private-name; seq 100000"})
    child_replies = [Reply(calls=[Call("read_file", {"path": "b"})]), Reply("Read.")]
    fake.script(
        Reply(calls=[write_call, remove_call, Call("task", {"prompt": "b"})]),
        *child_replies,
        Reply("Done."),
    )

    def list_state_paths():
        return [*home.glob(".segue/state/*"), *home.glob(".segue/scratch/*")]

    async def run_unsaved_session():
        options = AgentOptions(directory=str(workspace), flags={"auto_save": False, "yes": True})
        async with open_agent(options, ScriptedFrontend()) as agent:
            await agent.send([TextPart("Unsaved prompt")])
            await undo.undo_turn(agent.session)
            assert len(list_state_paths()) == 3

    asyncio.run(run_unsaved_session())

    assert [path.read_bytes() for path in workspace.iterdir()] == [secret]
    stored_bytes = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert [text for text in (secret, b"Unsaved", b"private-name") if text in stored_bytes] == []
    assert list_state_paths() == []


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="there is no /proc")
def test_checkpoint_watchdog_exits_before_segue(fake, segue, home):
    watchdog_proc_paths = []

    def create_reply(request):
        if not request.results:
            return Reply(calls=[Call("write_file", {"path": "a", "content": "1"})])
        for proc_path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                command_line = (proc_path / "cmdline").read_bytes()
                if b"segue-undo" in command_line and bytes(home) in command_line:
                    watchdog_proc_paths.append(proc_path)
        return Reply("Done.")

    fake.script(create_reply, create_reply)
    segue("ask", "Go", "--yes")

    assert [proc_path.exists() for proc_path in watchdog_proc_paths] == [False]
