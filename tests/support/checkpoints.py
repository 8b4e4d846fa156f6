"""A driver that simulates an agent's tool calls for the checkpoint tests."""

import asyncio
import os
import stat
import subprocess
from contextlib import asynccontextmanager

from segue.checkpoints import CheckpointHistory, CheckpointManager
from segue.core.actions import SandboxGrant, ToolAction
from segue.core.events import Notice
from support.tools import create_tool_context

# Longer than one tick of the file timestamp clock.
CLOCK_TICK_SECONDS = 0.015


class CheckpointDriver:
    def __init__(self, directory, session="s1", project=None):
        self.context = create_tool_context(directory, session=session, project=project)
        self.checkpoints = CheckpointManager(
            self.context.workspace, session, self.context.frontend, self.context.write_log
        )
        self.history = CheckpointHistory(
            self.context.workspace.home_directory, session, self.context.workspace.directory
        )
        self.turn_count = 0

    @property
    def notices(self):
        return [notice.text for notice in self.context.frontend.get_events(Notice)]

    @asynccontextmanager
    async def open_turn(self):
        self.turn_count += 1
        self.checkpoints.begin_turn(self.turn_count, f"prompt {self.turn_count}")
        try:
            yield
        finally:
            await self.checkpoints.end_turn()

    def track_command(self):
        return self.checkpoints.track_call(ToolAction(summary="", command="true"), SandboxGrant())

    def track_file_tool(self, path):
        return self.checkpoints.track_call(
            ToolAction(summary="", write_paths=(str(path),)), SandboxGrant()
        )

    async def run_command(self, script):
        async with self.track_command():
            await asyncio.to_thread(run_shell, script, self.context.workspace.directory)

    async def write_file(self, path, text):
        async with self.track_file_tool(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def run_turn(self, *steps):
        """Run one turn of `steps`.

        Each is a shell command, a `(path, text)` write by a file tool, or a callable that
        simulates a user's edit.
        """

        async def run_steps():
            async with self.open_turn():
                for step in steps:
                    if isinstance(step, str):
                        await self.run_command(step)
                    elif isinstance(step, tuple):
                        await self.write_file(*step)
                    else:
                        await asyncio.sleep(4 * CLOCK_TICK_SECONDS)
                        step()
                        await asyncio.sleep(4 * CLOCK_TICK_SECONDS)

        asyncio.run(run_steps())

    def undo_turn(self, **options):
        return asyncio.run(self.history.undo_turn(**options))

    def redo_turn(self):
        return asyncio.run(self.history.redo_turn())


def run_shell(script, directory):
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True, capture_output=True)


def read_directory_tree(directory):
    """Map each relative path below `directory` to its mode and its content or link target."""
    entries = {}
    for parent, directories, files in os.walk(directory):
        for path in (os.path.join(parent, name) for name in directories + files):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            entries[os.path.relpath(path, directory)] = (oct(mode), content)
    return entries


def get_outcomes(report):
    return {file.path: file.outcome for file in report.files}
