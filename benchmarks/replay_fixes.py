"""Upstream fixes: their definitions, their cached releases, and the edits derived from those."""

import difflib
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from wire import Json

LineRange = tuple[int, int]  # from 1, inclusive

PYTHON_DEPENDENCY_DIRECTORY = ".dependencies"
_CONTEXT_LINES = 2
_PIP = (sys.executable, "-m", "pip", "--quiet")


@dataclass(frozen=True)
class Fix:
    """One table of replay_fixes.toml, which describes the fields."""

    name: str
    registry: str
    package: str
    versions: list[str]
    prompt: str
    steps: list[Json]
    dependencies: list[str] = field(default_factory=list)
    held_out: bool = False

    def get_release_directory(self, cache: Path, index: int) -> Path:
        return cache / f"{self.package}-{self.versions[index]}"

    def get_dependency_directory(self, cache: Path) -> Path:
        """The directory whose content is copied into the project."""
        return cache / "+".join([self.registry, *self.dependencies])


@dataclass(frozen=True)
class Hunk:
    """A replacement whose `old_lines` occur once in the file."""

    line_range: LineRange
    old_lines: list[str]
    new_lines: list[str]


def load_fixes(path: Path) -> dict[str, Fix]:
    tables = tomllib.loads(path.read_text())
    return {name: Fix(name=name, **table) for name, table in tables.items()}


@contextmanager
def stage_directory(target: Path) -> Iterator[Path]:
    """Yield a directory that becomes `target` on success, so no partial download is cached."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as temporary:
        staged = Path(temporary, "content")
        staged.mkdir()
        yield staged
        staged.rename(target)


def install_python_packages(target: Path, *arguments: str) -> None:
    subprocess.run([*_PIP, "install", "--target", target, *arguments], check=True)


def download_fix(fix: Fix, cache: Path) -> None:
    """Download the releases and dependencies that `cache` lacks."""
    for index, version in enumerate(fix.versions):
        if not (target := fix.get_release_directory(cache, index)).exists():
            with stage_directory(target) as staged:
                _download_release(fix, version, staged)
    if not (target := fix.get_dependency_directory(cache)).exists():
        with stage_directory(target) as staged:
            if fix.dependencies and fix.registry == "pypi":
                install_python_packages(staged / PYTHON_DEPENDENCY_DIRECTORY, *fix.dependencies)
            elif fix.dependencies:
                command = ["npm", "install", "--silent", "--ignore-scripts", "--no-save"]
                subprocess.run([*command, "--prefix", staged, *fix.dependencies], check=True)


def _download_release(fix: Fix, version: str, target: Path) -> None:
    if fix.registry == "pypi":
        requirement = f"{fix.package}=={version}"
        command = [*_PIP, "download", "--no-deps", "--no-binary", fix.package, requirement]
    else:
        command = ["npm", "pack", "--silent", f"{fix.package}@{version}"]
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        [archive_path] = Path(directory).iterdir()
        # `tarfile` has no safe extraction before Python 3.11.4.
        subprocess.run(["tar", "-xf", archive_path, "--no-same-owner"], cwd=directory, check=True)
        [root] = (path for path in Path(directory).iterdir() if path.is_dir())
        shutil.copytree(root, target, dirs_exist_ok=True)


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def derive_hunks(old: list[str], new: list[str], within: Sequence[int] | None) -> list[Hunk]:
    """Return the differences, with context. If `within` is a line range, only those in it."""
    changes = [
        (old_start, old_end, new[new_start:new_end])
        for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(
            None, old, new, autojunk=False
        ).get_opcodes()
        if tag != "equal" and (not within or within[0] <= old_start + 1 <= within[1])
    ]
    old_text = "\n".join(old)
    ranges = []
    for start, end, _ in changes:
        start, end = max(0, start - _CONTEXT_LINES), min(len(old), end + _CONTEXT_LINES)
        while old_text.count("\n".join(old[start:end])) > 1:
            start, end = max(0, start - 1), min(len(old), end + 1)
        ranges.append((start + 1, end))
    hunks = []
    for first, last in merge_ranges(ranges):
        new_lines = old[first - 1 : last]
        for start, end, replacement in reversed(changes):
            if first - 1 <= start and end <= last:
                new_lines[start - first + 1 : end - first + 1] = replacement
        hunks.append(Hunk((first, last), old[first - 1 : last], new_lines))
    return hunks


def apply_hunks(old: list[str], hunks: Sequence[Hunk]) -> list[str]:
    lines = list(old)
    for hunk in reversed(hunks):
        lines[hunk.line_range[0] - 1 : hunk.line_range[1]] = hunk.new_lines
    return lines


def merge_ranges(ranges: Sequence[LineRange]) -> list[LineRange]:
    """Sort `ranges`, and join those that overlap or are adjacent."""
    merged: list[LineRange] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return merged
