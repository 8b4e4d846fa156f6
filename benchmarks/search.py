"""Time find_files and search_files against the programs that they run.

    python benchmarks/search.py [--files 100000] [--runs 9]

Builds a tree in the temporary directory and deletes it afterwards. One file in 2,000 matches, so no
search stops early. Exits with 1 if a tool takes over 1.3 times as long as the bare program.
"""

import argparse
import asyncio
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import rignore

from segue.config.settings import Settings
from segue.core.actions import SandboxGrant
from segue.host.workspace import Workspace
from segue.store.sessions import SessionStore
from segue.tools.builtin.search import FindFilesTool, SearchFilesTool
from segue.tools.context import ToolContext
from segue.tools.output import render_output

MAX_RATIO = 1.3
MATCH_INTERVAL = 2000
SOURCE = "def handler(request):\n    return request.value + 1\n" * 15


def create_tree(tree, files):
    for number in range(files):
        directory = tree / f"p{number // 2500}" / f"m{number // 50 % 50}"
        if number % 50 == 0:
            directory.mkdir(parents=True)
        if number % MATCH_INTERVAL:
            (directory / f"f{number}.py").write_text(SOURCE)
        else:
            (directory / f"f{number}.rare").write_text(SOURCE + "needle\n")


def run_program(tree, *command):
    return subprocess.run(command, cwd=tree, capture_output=True, check=True).stdout.splitlines()


def walk_tree(tree):
    return [path for path in rignore.walk(tree) if path.name.endswith(".rare")]


def run_tool(runner, tool, pattern):
    args = tool.parse_arguments({"pattern": pattern})
    tool.create_action(args)
    return render_output(runner.run(tool.run(args, SandboxGrant())), tool).splitlines()


def measure_medians(candidates, runs, expected):
    """Return each candidate's median seconds. Runs are interleaved, and the first is discarded."""
    times = [[] for _ in candidates]
    for _ in range(runs + 1):
        for candidate, durations in zip(candidates, times, strict=True):
            start = time.perf_counter()
            results = candidate()
            durations.append(time.perf_counter() - start)
            if (file_count := sum(".rare" in str(line) for line in results)) != expected:
                sys.exit(f"{file_count} files were found, but {expected} were expected")
    return [statistics.median(durations[1:]) for durations in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    programs = {name: shutil.which(name) or sys.exit(f"Needs {name}.") for name in ("rg", "git")}
    worst = 0
    with tempfile.TemporaryDirectory() as temporary, asyncio.Runner() as runner:
        root = Path(temporary).resolve()
        tree = root / "tree"
        create_tree(tree, options.files)
        os.sync()
        for name, path in programs.items():
            (root / name).mkdir()
            (root / name / name).symlink_to(path)
        context = ToolContext(
            workspace=Workspace(str(tree), str(tree), str(root / "home")),
            session_key="benchmark",
            settings=Settings(),
            frontend=None,
            store=SessionStore(None),
        )
        find = partial(run_tool, runner, FindFilesTool(context), "*.rare")
        search = partial(run_tool, runner, SearchFilesTool(context), "needle")
        git_grep = ("git", "grep", "--no-index", "--exclude-standard", "-nP", "needle")
        for label, program, tool, baseline in (
            (
                "search_files, rg",
                "rg",
                search,
                partial(run_program, tree, "rg", "-n", "needle", "."),
            ),
            ("search_files, git grep", "git", search, partial(run_program, tree, *git_grep)),
            (
                "find_files, rg",
                "rg",
                find,
                partial(run_program, tree, "rg", "--files", "-g", "*.rare"),
            ),
            ("find_files, rignore", "git", find, partial(walk_tree, tree)),
        ):
            os.environ["PATH"] = str(root / program)
            tool_seconds, baseline_seconds = measure_medians(
                (tool, baseline), options.runs, -(-options.files // MATCH_INTERVAL)
            )
            worst = max(worst, tool_seconds / baseline_seconds)
            print(
                f"{label:24}{tool_seconds * 1e3:6.0f} ms, "
                f"bare {baseline_seconds * 1e3:5.0f} ms: {tool_seconds / baseline_seconds:.2f}"
            )
    return int(worst > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
