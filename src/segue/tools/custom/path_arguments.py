"""Heuristic detection of paths in the arguments of tools that do not declare their file access."""

import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

import msgspec

from segue.core.messages import Json
from segue.host.paths import MAX_PATH

_PATH_PARAMETER_NAME = (
    r"(?i)(path|file|(file|path|dir)(name|path)|dir|director(y|ie)|folder|cwd"
    r"|source|src|destination|dest|dst|target|out|output)s?"
)


def find_path_arguments(values: Json, directories: Iterable[str]) -> tuple[str, ...]:
    """Return the path-like strings in `values`, resolved against each of `directories`."""
    directories, paths = dict.fromkeys(directories), []
    for name, text in _iter_strings("", msgspec.to_builtins(values, str_keys=True, enc_hook=str)):
        if uri_match := re.match(r"(?i)file://[^/]*", text):
            name, text = "path", unquote(text[uri_match.end() :])
        if not 0 < len(text) <= MAX_PATH or re.search(r"^\w+://|[\0\ud800-\udfff]", text):
            continue
        has_path_name = any(
            re.fullmatch(_PATH_PARAMETER_NAME, word)
            for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)
        )
        text = os.path.expanduser(text)
        # A nonexistent file counts as a path if its directory exists.
        parent_path = os.path.dirname(text).rstrip("/") or text
        base_directories = (
            directory
            for directory in directories
            if has_path_name or os.path.lexists(os.path.join(directory, parent_path))
        )
        paths += [
            os.path.realpath(os.path.join(base_directory, text))
            for base_directory in base_directories
        ]
    return tuple(dict.fromkeys(paths))


def _iter_strings(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield each string in `value`, paired with its nearest enclosing key (initially `name`)."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield "", key
            yield from _iter_strings(key, item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_strings(name, item)
