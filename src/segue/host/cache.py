"""A JSON file cache. A missing or corrupt file is a cache miss, and write errors are ignored."""

import contextlib
import os
from typing import TypeVar

import msgspec

from segue.host.files import write_atomically
from segue.host.paths import create_private_directory, get_segue_home

T = TypeVar("T")


def read_cache(name: str, value_type: type[T]) -> T | None:
    try:
        with open(_get_cache_path(name), "rb") as file:
            return msgspec.json.decode(file.read(), type=value_type)
    except (OSError, ValueError):
        return None


def write_cache(name: str, value: object) -> None:
    with contextlib.suppress(OSError):
        create_private_directory(os.path.dirname(_get_cache_path(name)))
        write_atomically(_get_cache_path(name), msgspec.json.encode(value), mode=0o600)


def _get_cache_path(name: str) -> str:
    return os.path.join(get_segue_home(), "cache", name)
