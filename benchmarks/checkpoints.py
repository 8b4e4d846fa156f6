"""Time what checkpoints add to a turn of 30 calls.

Usage: PYTHONPATH=tests python benchmarks/checkpoints.py FILES
"""

import asyncio
import glob
import os
import statistics
import sys
import tempfile
import time

from segue.checkpoints import CheckpointManager
from segue.core.actions import SandboxGrant, ToolAction
from support.tools import create_tool_context

FILE_BYTES = 14_600


def create_project(directory, files):
    source = b""
    for path in sorted(glob.glob(os.path.join(os.path.dirname(os.__file__), "*.py"))):
        with open(path, "rb") as file:
            source += file.read()
    for number in range(files):
        parent = os.path.join(directory, str(number // 400), str(number // 20))
        os.makedirs(parent, exist_ok=True)
        start = number * 997 % (len(source) - FILE_BYTES)
        with open(os.path.join(parent, f"{number}.py"), "wb") as file:
            file.write(source[start : start + FILE_BYTES])
    os.sync()


async def time_turn(context, name, action, gap):
    checkpoints = CheckpointManager(
        context.workspace, context.session_key, context.frontend, context.write_log
    )
    calls = []
    checkpoints.begin_turn(1, name)
    for _ in range(30):
        await asyncio.sleep(gap)
        start = time.perf_counter()
        async with checkpoints.track_call(action, SandboxGrant()):
            pass
        calls.append(1000 * (time.perf_counter() - start))
    start = time.perf_counter()
    await checkpoints.end_turn()
    end, later = 1000 * (time.perf_counter() - start), statistics.mean(calls[1:])
    print(f"{name:<26} first {calls[0]:7.1f} ms  later {later:6.2f} ms  end {end:6.1f} ms")


def main(files):
    with tempfile.TemporaryDirectory() as scratch:
        directory, home = (
            os.path.join(os.path.realpath(scratch), name) for name in ("work", "home")
        )
        create_project(directory, files)
        os.environ["SEGUE_HOME"] = home
        context = create_tool_context(directory)
        command = ToolAction(summary="", command="echo")
        write = ToolAction(summary="", write_paths=(os.path.join(directory, "0", "0", "0.py"),))
        for case in (
            ("commands, empty store", command, 0.004),
            ("commands 4 ms apart", command, 0.004),
            ("commands 300 ms apart", command, 0.3),
            ("file tools", write, 0.004),
        ):
            asyncio.run(time_turn(context, *case))
        for notice in context.frontend.events:
            print(notice.text)


if __name__ == "__main__":
    main(int(sys.argv[1]))
