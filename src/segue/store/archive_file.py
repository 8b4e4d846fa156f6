"""Archive files: one zip file per month, with one JSON Lines member per archived session.

A zip file is replaced atomically and never modified in place. Writers must hold the lock on the
archive directory; readers need no lock.
"""

import contextlib
import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import msgspec

from segue.core.errors import StoreError, UsageError
from segue.host.locks import lock_directory
from segue.host.paths import create_private_directory
from segue.store.damage import EntryBody, to_bytes
from segue.store.database import decode_text, get_error_hint
from segue.store.entry_writer import EntryRow, SessionInfo
from segue.store.project_store import ARCHIVE_DIRECTORY_NAME

_SUFFIX = ".jsonl"
_ROW_START = re.compile(rb"\[(\d{1,19}),(null|-?\d{1,19}),")


@contextlib.contextmanager
def lock_archive_directory(store_directory: str | None) -> Iterator[str]:
    """Create and lock the archive directory in `store_directory`, and yield its path."""
    if store_directory is None:
        raise UsageError("Cannot archive a session of an in-memory store: it has no directory.")
    directory = create_private_directory(store_directory, ARCHIVE_DIRECTORY_NAME)
    with lock_directory(directory):
        yield directory


def read_session_rows(store_directory: str, info: SessionInfo) -> Iterator[EntryRow]:
    path = os.path.join(store_directory, ARCHIVE_DIRECTORY_NAME, info.archive or "")
    with (
        _translate_errors(path),
        ZipFile(path) as file,
        file.open(info.key + _SUFFIX) as member_file,
    ):
        yield from map(_decode_row, member_file)


def add_sessions(path: str, sessions: Mapping[str, Iterable[EntryRow]]) -> None:
    """Add `sessions`, which maps session keys to entry rows, to the archive file at `path`."""
    remove_sessions(path, sessions)  # An interrupted move may have left outdated copies.
    with _translate_errors(path), _replace_atomically(path) as temporary_path:
        if os.path.exists(path):
            shutil.copyfile(path, temporary_path)
        with ZipFile(temporary_path, "a", ZIP_DEFLATED) as file:
            for key, rows in sessions.items():
                with file.open(key + _SUFFIX, "w", force_zip64=True) as member_file:
                    for row in rows:
                        member_file.write(_encode_row(*row))


def remove_sessions(path: str, keys: Collection[str]) -> None:
    with _translate_errors(path):
        with contextlib.suppress(FileNotFoundError):
            os.remove(_get_temporary_path(path))  # Left behind if a writer was killed.
        if not os.path.exists(path):
            return
        with ZipFile(path) as old_archive:
            retained_names = [
                name for name in old_archive.namelist() if name.removesuffix(_SUFFIX) not in keys
            ]
            if not retained_names:
                os.remove(path)
            elif len(retained_names) < len(old_archive.namelist()):
                with (
                    _replace_atomically(path) as temporary_path,
                    ZipFile(temporary_path, "w", ZIP_DEFLATED) as new_archive,
                ):
                    for name in retained_names:
                        with (
                            old_archive.open(name) as source,
                            new_archive.open(name, "w", force_zip64=True) as destination,
                        ):
                            shutil.copyfileobj(source, destination)


def list_archive_paths(directory: str) -> set[str]:
    """Return the archive paths in `directory`, including those that have only a temporary file."""
    names = (name.removesuffix(_get_temporary_path("")) for name in os.listdir(directory))
    return {os.path.join(directory, name) for name in names if name.endswith(".zip")}


def _encode_row(seq: int, number: int | None, body: EntryBody) -> bytes:
    """Encode a row as a JSON line. `body` becomes base64 unless it is a single-line object."""
    data = to_bytes(body)
    is_plain = data.startswith(b"{") and b"\n" not in data
    return msgspec.json.encode((seq, number, msgspec.Raw(data) if is_plain else data)) + b"\n"


def _decode_row(line: bytes) -> EntryRow:
    """Decode `line` without parsing its body, so that a corrupt body does not fail other rows."""
    if not (match := _ROW_START.match(line)):
        raise msgspec.DecodeError(f"a line of {len(line)} bytes does not start with `[seq,number,`")
    data = line[match.end() :].removesuffix(b"\n").removesuffix(b"]")
    if data.startswith(b'"'):
        with contextlib.suppress(msgspec.DecodeError):
            data = msgspec.json.decode(data, type=bytes)
    return int(match[1]), None if match[2] == b"null" else int(match[2]), decode_text(data)


def _get_temporary_path(path: str) -> str:
    return path + ".draft"


@contextlib.contextmanager
def _replace_atomically(path: str) -> Iterator[str]:
    temporary_path = _get_temporary_path(path)
    os.close(os.open(temporary_path, os.O_CREAT | os.O_EXCL, 0o600))
    try:
        yield temporary_path
        _sync_to_disk(temporary_path)
    except BaseException:
        os.remove(temporary_path)
        raise
    os.replace(temporary_path, path)
    _sync_to_disk(os.path.dirname(path))


def _sync_to_disk(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, KeyError):
        raise StoreError(
            f"The archive file {path} is missing or does not contain the session. "
            "Restore the file from a backup."
        ) from None
    except OSError as error:
        reason = error.strerror or str(error)
        raise StoreError(f"Cannot use {path}: {reason}. {get_error_hint(reason)}") from error
    except (BadZipFile, zlib.error, EOFError, msgspec.DecodeError) as error:
        raise StoreError(
            f"The archive file {path} is damaged: {error}. Restore it from a backup, or rename it."
        ) from error
