"""The `find_files` and `search_files` tools."""

import asyncio
import os
from collections.abc import Awaitable
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta
from msgspec.structs import replace

from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import ToolError
from segue.core.globs import Glob
from segue.core.text import format_count, truncate_to_line
from segue.host.files import get_file_type
from segue.host.lookalikes import normalize_name
from segue.host.paths import is_within
from segue.host.protected_paths import is_credential, list_credential_paths
from segue.permissions.rules import FilteredReadAction, ReadDenyFilter
from segue.tools.base import RawToolOutput
from segue.tools.builtin.path_suggestions import require_existing_path
from segue.tools.builtin.path_tool import P, PathArguments, PathTool
from segue.tools.output import sanitize_text

if TYPE_CHECKING:
    from segue.tools.builtin.search_backends import SearchResultLine, SearchScope

_MAX_LINE_WIDTH = 400
_COUNT_TIMEOUT_SECONDS = 2
_SKIPPED_NOTICE = "Ignored and credential files were skipped."

_ContextLines = Annotated[int, Meta(ge=0, le=100)]


class _FileFilter:
    """Selects the reportable files in `scope`. The backends' filters are only an optimization."""

    def __init__(
        self, scope: "SearchScope", glob: Glob, home_directory: str, deny_filter: ReadDenyFilter
    ) -> None:
        self.scope, self._glob, self.deny_filter = scope, glob, deny_filter
        # The gate approved the search root, so a credential path that contains it is searched.
        self._credential_paths = [
            path
            for path in list_credential_paths(home_directory)
            if not is_within(scope.directory, path)
        ]

    def is_included(self, path: str) -> bool:
        return bool(self.scope.file_name) or (self._matches_glob(path) and self._is_visible(path))

    async def count_files(self) -> tuple[int, int] | None:
        """Return `(matching_count, total_count)` of the visible files, or None on a timeout."""
        from segue.tools.builtin.search_backends import is_regular_file, list_files

        matching_count = total_count = 0

        def count_file(path: str) -> bool:
            nonlocal matching_count, total_count
            if self._is_visible(path) and is_regular_file(os.path.join(self.scope.directory, path)):
                matching_count += self._matches_glob(path)
                total_count += 1
            return True

        try:
            async with asyncio.timeout(_COUNT_TIMEOUT_SECONDS):
                await list_files(replace(self.scope, name_patterns=[]), count_file)
        except TimeoutError:
            return None
        return matching_count, total_count

    def _matches_glob(self, path: str) -> bool:
        return self._glob.matches_path(normalize_name(path))

    def _is_visible(self, path: str) -> bool:
        absolute_path = os.path.join(self.scope.directory, path)
        return not (
            0 < self.scope.max_depth <= path.count("/")
            or is_credential(absolute_path, self._credential_paths)
            or self.deny_filter.is_denied(absolute_path)
        )


class _SearchTool(PathTool[P]):
    async def create_file_filter(self, args: P, pattern: str) -> _FileFilter:
        from segue.tools.builtin.search_backends import SearchScope

        path = await require_existing_path(self, args)
        file_type, name = get_file_type(os.stat(path)), self.context.workspace.format_path(path)
        if file_type != "file" and not os.path.isdir(path):
            raise ToolError(f"{name} is a {file_type}; path must be a file or directory.")
        if not os.access(path, os.R_OK):
            raise ToolError(f"Permission denied: {name}")
        if pattern.startswith("!"):
            raise ToolError(
                f"The glob {pattern!r} is negated, which is unsupported. List files to include."
            )
        directory, file_name = os.path.split(path) if file_type == "file" else (path, "")
        glob = Glob(normalize_name(pattern.removeprefix(os.path.join(directory, ""))))
        scope = SearchScope(
            directory=directory,
            file_name=file_name,
            name_patterns=glob.name_patterns,
            max_depth=self.limits.max_depth,
            is_sorted=self.context.settings.defaults.reproducible_tools,
            project_root=self.context.workspace.project_root,
        )
        return _FileFilter(
            scope,
            glob,
            self.context.workspace.home_directory,
            ReadDenyFilter(self.context.permission_rules, self.name),
        )

    def exceeds_max_results(self, result_count: int) -> bool:
        return 0 < self.limits.max_results < result_count

    async def run_with_timeout(self, search: Awaitable[None]) -> bool:
        """Await `search`, and return False if it exceeded `timeout_seconds`."""
        try:
            await asyncio.wait_for(search, self.limits.timeout_seconds)
        except TimeoutError:
            return False
        return True

    def format_results(
        self, file_filter: _FileFilter, lines: list[str], result_count: int, is_complete: bool
    ) -> RawToolOutput:
        hint = "Narrow the path or the pattern."
        if self.exceeds_max_results(result_count):
            lines.append(
                f"[Stopped at {format_count(result_count - 1, 'result')}; there are more. {hint}]"
            )
        elif not is_complete:
            lines.append(f"[Stopped after {self.limits.timeout_seconds:g} seconds. {hint}]")
        # The notice is independent of matches in denied files, which would disclose their content.
        if not file_filter.scope.file_name and file_filter.deny_filter.can_match_within(
            file_filter.scope.directory
        ):
            lines.append("[Files that the user's rules deny were skipped.]")
        if self.limits.max_depth:
            lines.append(f"[Searched to max_depth={self.limits.max_depth}.]")
        return RawToolOutput("\n".join(lines))

    def get_glob_hint(self, pattern: str, path: str) -> str:
        """Return a hint if the glob `pattern` is probably malformed for `path`."""
        if "," in pattern and "{" not in pattern:
            return " Several globs are written {a,b}."
        if path != self.context.workspace.directory and pattern.startswith(
            f"{self.context.workspace.format_path(path)}/"
        ):
            return " The glob is relative to `path`, so omit that prefix."
        if pattern.isidentifier():
            return (
                f" The glob must match a file's whole name; for a directory, use **/{pattern}/**."
            )
        return ""

    def create_search_action(self, pattern: str, path: str) -> ToolAction:
        workspace = self.context.workspace
        location = "" if path == workspace.directory else f" in {workspace.format_path(path)}"
        return FilteredReadAction(
            summary=truncate_to_line(pattern) + location, read_paths=(path,), has_side_effects=False
        )


class FindFilesArguments(PathArguments, frozen=True, kw_only=True):
    pattern: str
    path: str = "."


class FindFilesTool(_SearchTool[FindFilesArguments]):
    name = "find_files"
    description = "Find files by a glob, such as *.py or src/**/*.{ts,tsx}. Skips ignored files."
    arguments = FindFilesArguments

    def create_action(self, args: FindFilesArguments) -> ToolAction:
        return self.create_search_action(args.pattern, args.path)

    async def run(self, args: FindFilesArguments, grant: SandboxGrant) -> RawToolOutput:
        from segue.tools.builtin.search_backends import is_regular_file, list_files

        file_filter = await self.create_file_filter(args, args.pattern)
        if file_filter.scope.file_name:
            name = self.context.workspace.format_path(args.path)
            raise ToolError(f"{name} is a file; path must be a directory.")
        matched_paths: list[str] = []

        def collect_path(path: str) -> bool:
            if file_filter.is_included(path) and is_regular_file(
                absolute_path := os.path.join(args.path, path)
            ):
                matched_paths.append(absolute_path)
                return not self.exceeds_max_results(len(matched_paths))
            return True

        is_complete = await self.run_with_timeout(list_files(file_filter.scope, collect_path))
        reported_paths = sorted(matched_paths[: self.limits.max_results or None])
        lines = [*map(self.context.workspace.format_path, reported_paths)]
        if is_complete and not lines:
            file_counts = await file_filter.count_files()
            subject = f"0 of {format_count(file_counts[1], 'file')}" if file_counts else "No files"
            hint = self.get_glob_hint(args.pattern, args.path)
            lines = [f"[{subject} match pattern={args.pattern!r}. {_SKIPPED_NOTICE}{hint}]"]
        return self.format_results(file_filter, lines, len(matched_paths), is_complete)


class SearchFilesArguments(PathArguments, frozen=True, kw_only=True):
    pattern: str
    path: str = "."
    glob: str = ""
    context: Annotated[_ContextLines, Meta(description="Lines around each match")] = 0
    before: _ContextLines = 0  # if non-zero, `before` and `after` override `context`
    after: _ContextLines = 0
    ignore_case: bool = False


class SearchFilesTool(_SearchTool[SearchFilesArguments]):
    name = "search_files"
    description = "Search all files for a regex. before and after add context lines."
    arguments = SearchFilesArguments

    def create_action(self, args: SearchFilesArguments) -> ToolAction:
        return self.create_search_action(args.pattern, args.path)

    async def run(self, args: SearchFilesArguments, grant: SandboxGrant) -> RawToolOutput:
        from segue.tools.builtin.search_backends import SearchQuery, search_text

        if not args.pattern or "\n" in args.pattern or "\0" in args.pattern:
            raise ToolError(
                f"pattern={args.pattern[:100]!r} must be one line, not empty and without NUL."
            )
        file_filter = await self.create_file_filter(args, args.glob)
        before_count, after_count = args.before or args.context, args.after or args.context
        rows: list[tuple[str, int, str]] = []
        match_count = 0
        # The path and line number at which the context of the last accepted match ends.
        last_context_line = ("", 0)

        def collect_line(line: "SearchResultLine") -> bool:
            nonlocal match_count, last_context_line
            if not file_filter.is_included(line.path):
                return True
            match_count += bool(line.column)
            if self.exceeds_max_results(match_count):
                while rows[-1][0] != last_context_line[0] or rows[-1][1] > last_context_line[1]:
                    rows.pop()
                return False
            if line.column:
                last_context_line = (line.path, line.number + after_count)
            rows.append((line.path, line.number, self._format_line(line)))
            return True

        query = SearchQuery(args.pattern, args.ignore_case, before_count, after_count)
        is_complete = await self.run_with_timeout(
            search_text(file_filter.scope, query, collect_line, file_filter.is_included)
        )
        lines: list[str] = []
        for path, file_rows in groupby(sorted(rows), key=lambda row: row[0]):
            heading = self.context.workspace.format_path(
                os.path.join(file_filter.scope.directory, path)
            )
            lines += [f"\n{heading}" if lines else heading, *(row[2] for row in file_rows)]
        if is_complete and not lines:
            lines = [await self._explain_no_matches(file_filter, args)]
        return self.format_results(file_filter, lines, match_count, is_complete)

    async def _explain_no_matches(
        self, file_filter: _FileFilter, args: SearchFilesArguments
    ) -> str:
        """Return a notice that names the arguments in `args` that restricted the search."""
        message = "No matches"
        if args.path != self.context.workspace.directory:
            message += f" in {self.context.workspace.format_path(args.path)}"
        if not file_filter.scope.file_name:
            if args.glob:
                file_counts = await file_filter.count_files()
                selection = (
                    f"{file_counts[0]:,} of {format_count(file_counts[1], 'file')}"
                    if file_counts
                    else "the files"
                )
                message += f"; glob={args.glob!r} selected {selection}"
            message += f". {_SKIPPED_NOTICE}{self.get_glob_hint(args.glob, args.path)}"
        else:
            message += "."
        if r"\n" in args.pattern:
            message += " A match cannot span lines."
        return f"[{message}]"

    def _format_line(self, line: "SearchResultLine") -> str:
        text = line.text.decode(errors="replace").removeprefix("\ufeff").removesuffix("\r")
        if len(text) > _MAX_LINE_WIDTH:
            text = sanitize_text(self.context, text)
            match_offset = len(line.text[: line.column].decode(errors="replace"))
            start = max(0, min(match_offset - _MAX_LINE_WIDTH // 4, len(text) - _MAX_LINE_WIDTH))
            end = start + _MAX_LINE_WIDTH
            text = "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
        return f"{line.number}{':' if line.column else '-'}{text}"
