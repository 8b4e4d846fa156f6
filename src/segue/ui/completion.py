"""Input completion for `/commands` and `@file` mentions."""

import contextlib
import heapq
import os
import re
import time

from msgspec import Struct

from segue.controller import SessionController

_MAX_FILES = 20_000
_MAX_CANDIDATES = 50
_FILE_CACHE_TTL_SECONDS = 10


class CompletionCandidate(Struct, frozen=True):
    text: str
    replace_length: int  # number of characters before the cursor that `text` replaces
    help: str = ""


class InputCompleter:
    def __init__(self, controller: SessionController) -> None:
        self._controller = controller
        self._file_cache = (0.0, "", list[str]())  # (monotonic time, directory, file paths)

    async def get_candidates(self, text_before_cursor: str) -> list[CompletionCandidate]:
        if mention := re.search(r"(?<!\S)@(\S*)\Z", text_before_cursor[-500:]):
            paths = await self._complete_path(mention[1])
            quoted_mentions = (f'@"{path}"' if " " in path else f"@{path}" for path in paths)
            return [CompletionCandidate(text, len(mention[0])) for text in quoted_mentions]
        if text_before_cursor.startswith("/") and "\n" not in text_before_cursor:
            word = text_before_cursor.rpartition(" ")[2]
            if word != text_before_cursor:
                await self._controller.load_model_catalog()
            completions = self._controller.get_completions(text_before_cursor)
            return [
                CompletionCandidate(text, len(word), description)
                for text, description in completions
            ]
        return []

    async def _complete_path(self, query: str) -> list[str]:
        directory = self._controller.workspace.directory
        if query.startswith(("/", "~", "../", "./")):
            return _complete_explicit_path(directory, query)
        cached_at, cached_directory, file_paths = self._file_cache
        if cached_directory != directory or time.monotonic() - cached_at > _FILE_CACHE_TTL_SECONDS:
            file_paths = await self._controller.tools.list_files(_MAX_FILES)
            self._file_cache = (time.monotonic(), directory, file_paths)
        return _filter_paths(file_paths, query.lower())


def _filter_paths(file_paths: list[str], query: str) -> list[str]:
    """Return the `file_paths` that contain `query`, ordered by base name match, then depth."""

    def get_sort_key(path: str) -> tuple[bool, int, str]:
        return not os.path.basename(path).lower().startswith(query), path.count(os.sep), path

    return heapq.nsmallest(
        _MAX_CANDIDATES, (p for p in file_paths if query in p.lower()), key=get_sort_key
    )


def _complete_explicit_path(directory: str, query: str) -> list[str]:
    parent_directory, name_prefix = os.path.split(query)
    search_directory = os.path.join(directory, os.path.expanduser(parent_directory))
    with contextlib.suppress(OSError, ValueError), os.scandir(search_directory) as entries:
        names = (e.name + os.sep * e.is_dir() for e in entries if e.name.startswith(name_prefix))
        return [
            os.path.join(parent_directory, name) for name in heapq.nsmallest(_MAX_CANDIDATES, names)
        ]
    return []
