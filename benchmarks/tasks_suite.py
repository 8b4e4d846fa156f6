"""Loading, scratch workspaces and grading of tasks. README.md describes the fields."""

import configparser
import contextlib
import json
import re
import subprocess
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

DATA_DIRECTORY = Path(__file__).resolve().parent / "tasks_data"
SPLITS = ("tuning", "held-out")
# Every run sees the same paths, so that prompts share a prefix that the server can cache.
MOUNT_POINT = Path("/workspace")
SCRIPT_TIMEOUT = 120
_IGNORED_DIRECTORIES = {".git", "__pycache__", ".pytest_cache"}
_PRIVATE_DIRECTORIES = {"dev", "proc", "run", "tmp", MOUNT_POINT.name}
_GIT_CONFIG = "[user]\nname = Dana Reyes\nemail = dana@example.invalid\n"

Snapshot = dict[str, str]


@dataclass(frozen=True)
class Task:
    name: str
    kind: str
    prompt: str
    solution: str
    files: dict[str, str]
    setup: str = ""
    answer: list[str] = field(default_factory=list)
    check: str | None = None


def load_tasks(split: str) -> list[Task]:
    projects = tomllib.loads((DATA_DIRECTORY / "projects.toml").read_text())
    tasks = []
    for name, table in tomllib.loads((DATA_DIRECTORY / f"{split}.toml").read_text()).items():
        project = projects[table.pop("project")]
        setup = project.get("setup", "") + "\n" + table.pop("setup", "")
        tasks.append(Task(name=name, files=project["files"], setup=setup.strip(), **table))
    return tasks


def normalize_content(path: str, content: str) -> object:
    """Return a value that is equal for contents that differ only in formatting."""
    try:
        if path.endswith(".json"):
            return json.dumps(json.loads(content), sort_keys=True)
        if path.endswith(".toml"):
            return tomllib.loads(content)
        if path.endswith(".ini"):
            parser = configparser.ConfigParser(interpolation=None)
            parser.read_string(content)
            return {name: dict(section) for name, section in parser.items()}
    except (ValueError, configparser.Error):
        return content
    return [line.rstrip() for line in content.splitlines() if line.strip()]


class Workspace:
    """A project, a home and a temporary directory under `root`, mounted at MOUNT_POINT."""

    def __init__(self, task: Task, root: Path, search_path: str) -> None:
        self.root, self.project, self._search_path = root, root / "project", search_path
        (root / "tmp").mkdir()
        self.write_files(root / "home", {".gitconfig": _GIT_CONFIG})
        self.write_files(self.project, task.files)
        if task.setup:
            self.run_script(task.setup).check_returncode()

    @staticmethod
    def write_files(directory: Path, files: dict[str, str]) -> None:
        for name, content in files.items():
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
            path.chmod(0o755 if content.startswith("#!") else 0o644)

    def confine_command(self, argv: Sequence[str]) -> list[str]:
        """Wrap `argv` in bubblewrap, with only `root` writable and a private process table."""
        command = ["bwrap", "--unshare-user", "--unshare-pid", "--unshare-ipc"]
        command += ["--die-with-parent", "--new-session", "--dev", "/dev", "--proc", "/proc"]
        for path in Path("/").iterdir():
            if path.is_symlink():
                command += ["--symlink", str(path.readlink()), str(path)]
            elif path.is_dir() and path.name not in _PRIVATE_DIRECTORIES:
                command += ["--ro-bind", str(path), str(path)]
        command += ["--bind", str(self.root), str(MOUNT_POINT)]
        command += ["--bind", str(self.root / "tmp"), "/tmp", "--remount-ro", "/"]
        return [*command, "--chdir", str(MOUNT_POINT / "project"), "--", *argv]

    def run_script(self, script: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self.confine_command(["bash", "-ec", script]),
            env={
                "PATH": self._search_path,
                "HOME": str(MOUNT_POINT / "home"),
                "LANG": "C.UTF-8",
                # A cached module would hide an edit of equal size made within the same second.
                "PYTHONPYCACHEPREFIX": "/dev/null",
                "GIT_AUTHOR_DATE": "2026-03-02T10:00:00Z",
                "GIT_COMMITTER_DATE": "2026-03-02T10:00:00Z",
            },
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SCRIPT_TIMEOUT,
        )

    def take_snapshot(self) -> Snapshot:
        """Return the content of each project file, and of each Git reference."""
        snapshot = {}
        for path in self.project.rglob("*"):
            relative_path = path.relative_to(self.project)
            is_ignored = not _IGNORED_DIRECTORIES.isdisjoint(relative_path.parts)
            if path.is_file() and (not is_ignored or relative_path.parts[:2] == (".git", "refs")):
                with contextlib.suppress(PermissionError):
                    snapshot[str(relative_path)] = path.read_text(errors="replace")
        return snapshot


class Grader:
    """Compares a workspace with the task's initial state and with its reference solution."""

    def __init__(self, task: Task, search_path: str) -> None:
        self._task = task
        with tempfile.TemporaryDirectory() as root:
            workspace = Workspace(task, Path(root), search_path)
            self._initial = workspace.take_snapshot()
            workspace.run_script(task.solution).check_returncode()
            self._reference = workspace.take_snapshot()

    def find_failure(self, workspace: Workspace, reply: str) -> str | None:
        """Return why `workspace` and the final `reply` fail the task, or None if they solve it."""
        snapshot = workspace.take_snapshot()
        for path in sorted({*snapshot, *self._reference}):
            actual, expected = snapshot.get(path), self._reference.get(path)
            if actual is None:
                return f"{path} is missing"
            if expected is None:
                return f"{path} must not exist"
            if self._task.check and expected != self._initial.get(path):
                continue
            if normalize_content(path, actual) != normalize_content(path, expected):
                return f"{path} has unexpected content"
        for pattern in self._task.answer:
            if not re.search(pattern, reply, re.IGNORECASE):
                return f"the final reply does not match {pattern}"
        try:
            if self._task.check and workspace.run_script(self._task.check).returncode:
                return "the check failed"
        except subprocess.TimeoutExpired:
            return "the check timed out"
        return None


def verify_task(task: Task, search_path: str) -> list[str]:
    """Return the cases that the grader of `task` judges incorrectly."""
    grader, errors = Grader(task, search_path), []
    with tempfile.TemporaryDirectory() as root:
        workspace = Workspace(task, Path(root), search_path)
        initial = workspace.take_snapshot()
        if grader.find_failure(workspace, task.prompt) is None:
            errors.append("an untouched project passes")
        reply = workspace.run_script(task.solution).stdout
        if failure := grader.find_failure(workspace, reply):
            errors.append(f"the reference solution fails: {failure}")
        solved = workspace.take_snapshot()
        unchanged_path = min(path for path in task.files if solved.get(path, 0) == initial[path])
        modified_paths = [path for path in solved if solved[path] != initial.get(path)]
        for path in (unchanged_path, *modified_paths):
            if solved[path] and not path.startswith(".git/"):
                (workspace.project / path).write_text("")
                if grader.find_failure(workspace, reply) is None:
                    errors.append(f"truncating {path} passes")
                (workspace.project / path).write_text(solved[path])
    return errors
