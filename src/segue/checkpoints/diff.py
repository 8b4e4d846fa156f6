"""Formatting of recorded file changes as a unified diff."""

from collections.abc import Callable, Iterator

from segue.checkpoints.changes import FileChange
from segue.checkpoints.file_state import ABSENT, MIB, FileState
from segue.core import diffs


def format_change(
    change: FileChange, name: str, read_content: Callable[[bytes], bytes | None]
) -> Iterator[str]:
    old_state, new_state = change.before, change.after
    if change.uncovered_reason:
        yield f"{name}: changed, but not covered ({change.uncovered_reason})\n"
        return
    if (old_state.kind, old_state.mode) != (new_state.kind, new_state.mode):
        yield f"{name}: {_format_state(old_state)} -> {_format_state(new_state)}\n"
    if old_state.digest == new_state.digest:
        return
    old_content, new_content = (
        read_content(state.digest) if state.digest else b"" for state in (old_state, new_state)
    )
    if old_content is None or new_content is None:
        yield f"{name}: its checkpoint is missing or damaged\n"
    elif any(b"\0" in data or len(data) > 2 * MIB for data in (old_content, new_content)):
        yield f"{name}: binary or large, {len(old_content):,} -> {len(new_content):,} bytes\n"
    else:
        file_versions = ((old_state, old_content), (new_state, new_content))
        texts = (
            None if state == ABSENT else data.decode(errors="replace")
            for state, data in file_versions
        )
        yield diffs.format_unified_diff(name.lstrip("/"), *texts)


def _format_state(state: FileState) -> str:
    if state.kind == "folder":
        return f"directory {state.mode:o}"
    return f"file {state.mode:o}" if state.kind == "file" else state.kind
