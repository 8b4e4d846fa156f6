"""Persistent history of input lines, stored as JSON Lines in the segue home directory."""

import contextlib
import os
from collections.abc import Collection

import msgspec

from segue.core.text import replace_surrogates
from segue.host.files import write_atomically
from segue.host.locks import lock_directory
from segue.host.paths import create_private_directory, get_segue_home

_MAX_FILE_BYTES = 2**20
_MAX_LINE_LENGTH = 2**15
_MAX_LOADED_LINES = 2000


def _get_history_path() -> str:
    return os.path.join(get_segue_home(), "input-history.jsonl")


def load_history() -> list[str]:
    """Return the stored lines, oldest first, or an empty list if the file is unreadable."""
    lines = []
    with contextlib.suppress(OSError), open(_get_history_path(), "rb") as file:
        for record in file.read(2 * _MAX_FILE_BYTES).splitlines():
            with contextlib.suppress(ValueError):
                lines.append(msgspec.json.decode(record, type=str))
    return lines[-_MAX_LOADED_LINES:]


def append_to_history(line: str) -> None:
    if len(line) > _MAX_LINE_LENGTH:
        return
    with contextlib.suppress(OSError), lock_directory(create_private_directory(get_segue_home())):
        with open(
            os.open(_get_history_path(), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "a+b"
        ) as file:
            file.write(msgspec.json.encode(replace_surrogates(line)) + b"\n")
            if file.tell() <= _MAX_FILE_BYTES:
                return
            file.seek(-_MAX_FILE_BYTES // 2, os.SEEK_END)
            newest_records = file.read().partition(b"\n")[2]
        write_atomically(_get_history_path(), newest_records, mode=0o600)


def remove_from_history(lines: Collection[str]) -> None:
    if os.path.exists(_get_history_path()):
        with lock_directory(get_segue_home()):
            retained_records = (
                msgspec.json.encode(line) + b"\n" for line in load_history() if line not in lines
            )
            write_atomically(_get_history_path(), b"".join(retained_records), mode=0o600)
