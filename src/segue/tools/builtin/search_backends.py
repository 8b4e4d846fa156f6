"""Runs ripgrep, or git as a fallback, with equivalent results. Imported lazily.

Both run without approval and outside the sandbox, so all their configuration is disabled.
"""

import asyncio
import io
import os
import signal
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from msgspec import Struct
from msgspec.structs import replace

from segue.core.byte_order import detect_encoding
from segue.core.errors import ToolError
from segue.host.files import open_regular_file
from segue.host.processes import find_program
from segue.host.supervisor import terminate_on_exit

_MAX_RECORD_BYTES = 2**20  # the remainder of a longer line is discarded
_ENVIRONMENT = {
    "LC_ALL": "C.UTF-8",
    "GIT_DIR": os.devnull,  # disables the repository's configuration
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
}


class SearchScope(Struct, frozen=True, kw_only=True):
    directory: str
    file_name: str  # empty: all files in the directory
    name_patterns: list[str]  # if not empty, files with other base names may be skipped
    max_depth: int
    is_sorted: bool
    project_root: str


class SearchQuery(Struct, frozen=True):
    pattern: str
    should_ignore_case: bool
    before_count: int
    after_count: int


class SearchResultLine(Struct, frozen=True):
    path: str  # relative to the scope's directory
    number: int
    column: int  # 1-based byte offset; 0 for a context line
    text: bytes


async def list_files(scope: SearchScope, on_path: Callable[[str], bool]) -> None:
    """Pass the relative path of each file in `scope` to `on_path`, which returns False to stop."""
    repository_root = await asyncio.to_thread(_find_repository_root, scope.directory)
    if ripgrep_path := find_program("rg", excluded_directory=scope.project_root):
        command = [
            ripgrep_path,
            *_get_ripgrep_scope_flags(scope, repository_root),
            "--files",
            "--null",
        ]
        await _run_search_process(command, scope.directory, b"\0", on_path)
        return
    stop_event = threading.Event()
    try:
        await asyncio.to_thread(_list_files_by_walking, scope, repository_root, on_path, stop_event)
    finally:
        stop_event.set()


async def search_text(
    scope: SearchScope,
    query: SearchQuery,
    on_line: Callable[[SearchResultLine], bool],
    is_included: Callable[[str], bool],
) -> None:
    """Pass each match of `query` and its context lines to `on_line`, which returns False to stop.

    A file is copied for transcoding only if `is_included` accepts its relative path.
    """
    repository_root = (
        None if scope.file_name else await asyncio.to_thread(_find_repository_root, scope.directory)
    )
    if ripgrep_path := find_program("rg", excluded_directory=scope.project_root):
        command = [
            ripgrep_path, *_get_ripgrep_scope_flags(scope, repository_root),
            *_get_query_flags(query),
            "--with-filename", "--no-heading", "--crlf", "--engine=auto",
            r"--field-match-separator=\x00", r"--field-context-separator=\x00",
            f"--regexp={query.pattern}", "--", f"./{scope.file_name}",
        ]  # fmt: skip
        await _run_search_process(
            command, scope.directory, b"\n", _GrepOutputParser("./", on_line).parse_record
        )
    elif git_path := find_program("git", excluded_directory=scope.project_root):
        if await _run_git_grep(git_path, scope, repository_root, query, on_line):
            await _grep_utf16_files(git_path, scope, repository_root, query, on_line, is_included)
    else:
        raise ToolError(
            f"Neither rg nor git is on PATH outside the project {scope.project_root}; "
            "the search requires one of them."
        )


def _get_query_flags(query: SearchQuery) -> list[str]:
    flags = ["--line-number", "--column", "--color=never"]
    flags += [f"--before-context={query.before_count}", f"--after-context={query.after_count}"]
    return flags + ["--ignore-case"] * query.should_ignore_case


async def _run_git_grep(
    git_path: str,
    scope: SearchScope,
    repository_root: str | None,
    query: SearchQuery,
    on_line: Callable[[SearchResultLine], bool],
) -> bool:
    """Search `scope` for `query` with `git grep`. Return False if `on_line` stopped the search."""
    pattern = query.pattern
    if pattern.startswith("^") and not pattern.startswith(("?", "*", "+", "{"), 1):
        pattern = r"^\x{FEFF}?" + pattern[1:]  # line 1 may begin with a byte-order mark
    directory = repository_root or scope.directory
    prefix = os.path.join(scope.directory, "").removeprefix(os.path.join(directory, ""))
    command = [
        git_path, "-c", f"core.excludesFile={_get_excludes_path(repository_root)}",
        "grep", "--no-index",
        *_get_query_flags(query), "-I", "--null", "--perl-regexp",
        "-e", f"(*ANYCRLF)(*UCP){pattern}", *_get_git_scope_arguments(scope, prefix),
    ]  # fmt: skip
    return await _run_search_process(
        command, directory, b"\n", _GrepOutputParser(prefix, on_line).parse_record
    )


async def _grep_utf16_files(
    git_path: str,
    scope: SearchScope,
    repository_root: str | None,
    query: SearchQuery,
    on_line: Callable[[SearchResultLine], bool],
    is_included: Callable[[str], bool],
) -> None:
    """Search UTF-8 copies of the UTF-16 files in `scope` for `query`, calling `on_line`.

    ripgrep transcodes such files, but git skips them.
    """
    source_paths: list[str] = []  # each copy is named after its index in this list
    stop_event = threading.Event()

    def copy_utf16_file(path: str) -> bool:
        with suppress(OSError), open_regular_file(os.path.join(scope.directory, path)) as file:
            encoding = detect_encoding(os.pread(file.fileno(), 4, 0))
            if encoding.startswith("utf-16") and is_included(path):
                source_paths.append(path)
                _transcode_file(
                    file, encoding, f"{directory}/{len(source_paths) - 1:09}", stop_event
                )
        return True

    def on_copied_line(line: SearchResultLine) -> bool:
        return on_line(replace(line, path=source_paths[int(line.path)]))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        try:
            if scope.file_name:
                await asyncio.to_thread(copy_utf16_file, scope.file_name)
            else:
                await asyncio.to_thread(
                    _list_files_by_walking, scope, repository_root, copy_utf16_file, stop_event
                )
        finally:
            stop_event.set()
        if source_paths:
            copy_scope = replace(scope, directory=directory, file_name="", name_patterns=[])
            await _run_git_grep(git_path, copy_scope, None, query, on_copied_line)


def _transcode_file(
    file: io.FileIO, encoding: str, target_path: str, stop_event: threading.Event
) -> None:
    with (
        io.TextIOWrapper(file, encoding, "replace", newline="") as reader,
        open(target_path, "w", encoding="utf-8", newline="") as writer,
    ):
        while not stop_event.is_set() and (text := reader.read(2**18)):
            writer.write(text)


class _GrepOutputParser:
    """Parses `path NUL number NUL [column NUL] text` records from ripgrep and git grep."""

    def __init__(self, prefix: str, on_line: Callable[[SearchResultLine], bool]) -> None:
        self._prefix, self._on_line = prefix, on_line
        self._partial_path = ""

    def parse_record(self, record: str) -> bool:
        path, *fields = record.split("\0", 3)
        if len(fields) < 2:
            # This is a group separator, a binary-file notice, or a path that contains a line break.
            is_diagnostic = record in ("--", "--\r") or '(found "\\0" byte' in record
            self._partial_path = "" if is_diagnostic else f"{self._partial_path}{record}\n"
            return True
        path = (self._partial_path + path).removeprefix(self._prefix)
        self._partial_path = ""
        column = int(fields[1]) if len(fields) == 3 and fields[1].isdecimal() else 0
        return self._on_line(
            SearchResultLine(path, int(fields[0]), column, os.fsencode(fields[-1]))
        )


def _get_ripgrep_scope_flags(scope: SearchScope, repository_root: str | None) -> list[str]:
    flags = ["--no-config", "--no-messages", "--no-ignore-messages", "--hidden", "--glob=!.git"]
    flags += ["--no-ignore-dot", "--no-ignore-global"]
    if not repository_root:
        flags += ["--no-require-git", "--no-ignore-parent"]
    if scope.name_patterns and not scope.file_name:  # --glob would override the ignore files
        flags += [
            *(f"--type-add=selected:{name}" for name in scope.name_patterns),
            "--type=selected",
        ]
    if scope.max_depth:
        flags.append(f"--max-depth={scope.max_depth}")
    return flags + ["--sort=path"] * scope.is_sorted


def _get_git_scope_arguments(scope: SearchScope, prefix: str) -> list[str]:
    if scope.file_name:
        return ["--", f":(literal){scope.file_name}"]
    escaped_prefix = "".join(f"\\{char}" if char in "*?[\\" else char for char in prefix)
    globs = [
        f":(glob){escaped_prefix}**/{name}" for name in scope.name_patterns or ["*"] * bool(prefix)
    ]
    return ["--exclude-standard", "--", *globs]


def _get_excludes_path(repository_root: str | None) -> str:
    path = os.path.join(repository_root, ".git", "info", "exclude") if repository_root else ""
    return path if os.path.isfile(path) else os.devnull


def _find_repository_root(directory: str) -> str | None:
    """Return the root of the repository whose ignore files apply to `directory`.

    Returns None if there is no repository, or if `directory` itself is ignored.
    """
    ancestors = [directory]
    while not os.path.exists(os.path.join(ancestors[-1], ".git")):
        if ancestors[-1] == os.sep:
            return None
        ancestors.append(os.path.dirname(ancestors[-1]))
    repository_root = ancestors.pop()
    is_unignored = all(
        Path(ancestor)
        in _walk_unignored_paths(os.path.dirname(ancestor), repository_root, max_depth=1)
        for ancestor in ancestors
    )
    return repository_root if is_unignored else None


def walk_directory(directory: str) -> Iterator[Path]:
    """Yield the files and directories below `directory` that git does not ignore."""
    return _walk_unignored_paths(directory, _find_repository_root(directory), max_depth=0)


def _walk_unignored_paths(
    directory: str, repository_root: str | None, *, max_depth: int
) -> Iterator[Path]:
    import rignore

    walker = rignore.walk(
        Path(directory),
        ignore_hidden=False,
        read_ignore_files=False,
        read_global_git_ignore=False,
        read_parents_ignores=bool(repository_root),
        require_git=bool(repository_root),
        overrides=["!.git"],
        max_depth=max_depth or None,
    )
    while True:
        # Resume after an unreadable directory, an invalid ignore rule or a non-UTF-8 name.
        with suppress(OSError, ValueError):
            yield from walker
            return


def _list_files_by_walking(
    scope: SearchScope,
    repository_root: str | None,
    on_path: Callable[[str], bool],
    stop_event: threading.Event,
) -> None:
    prefix_length = len(os.path.join(scope.directory, ""))
    suffixes = tuple(name.rpartition("*")[2] for name in scope.name_patterns or ["*"])
    for path in _walk_unignored_paths(scope.directory, repository_root, max_depth=scope.max_depth):
        if stop_event.is_set() or (
            path.name.endswith(suffixes) and not on_path(str(path)[prefix_length:])
        ):
            return


def is_regular_file(path: str) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except OSError:
        return False


async def _run_search_process(
    command: list[str], directory: str, separator: bytes, on_record: Callable[[str], bool]
) -> bool:
    """Run `command` and pass its records to `on_record`. Returns False if `on_record` does."""
    process = await asyncio.create_subprocess_exec(
        *command, cwd=directory, env=_ENVIRONMENT, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
    )
    assert process.stdout
    assert process.stderr
    stderr_task = asyncio.ensure_future(process.stderr.read())
    is_complete = False
    try:
        with terminate_on_exit(process.pid):
            is_complete = await _dispatch_records(process.stdout, separator, on_record)
    finally:
        if not is_complete and process.returncode is None:
            with suppress(ProcessLookupError):
                # `kill()` may reap the process before asyncio does
                os.kill(process.pid, signal.SIGKILL)
        await process.stdout.read()
        stderr_tail = (await stderr_task)[-1000:].decode(errors="replace").strip()
        exit_code = await process.wait()
    if is_complete and exit_code not in (0, 1) and (stderr_tail or exit_code < 0):
        cause = stderr_tail or f"signal {-exit_code}"
        raise ToolError(f"The search failed: {cause} ({os.path.basename(command[0])})")
    return is_complete


async def _dispatch_records(
    stream: asyncio.StreamReader, separator: bytes, on_record: Callable[[str], bool]
) -> bool:
    """Pass each `separator`-terminated record of `stream` to `on_record`.

    Stops and returns False as soon as `on_record` returns False.
    """
    partial_record = b""
    while chunk := await stream.read(2**18):
        complete_records, last_separator, remainder = chunk.rpartition(separator)
        if last_separator:
            records = os.fsdecode(partial_record + complete_records).split(separator.decode())
            if not all(map(on_record, records)):
                return False
            partial_record = b""
        if len(partial_record) < _MAX_RECORD_BYTES:
            partial_record += remainder
    return True
