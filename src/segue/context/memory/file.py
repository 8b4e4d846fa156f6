"""Reads the memory file and applies line edits that preserve all other bytes."""

import fnmatch
import os
import re

import msgspec

from segue.context.file_loader import ContextFileLoader, decode_text_file
from segue.context.memory.sections import MemorySection, normalize_title, parse_sections
from segue.core.errors import UsageError
from segue.core.text import replace_surrogates
from segue.host import protected_paths
from segue.host.files import write_atomically
from segue.host.locks import lock_directory

_TEMPLATE = """\
---
name: {name}
stack: [{stack}]
area: []
tags: []
---

## Snapshot

## Current work

### Now

### Blocked

### Next

## Architecture

## Decisions

## Known issues

## Recent changes
"""
_STACKS = {
    "pyproject.toml": "Python", "setup.py": "Python", "requirements.txt": "Python",
    "package.json": "Node", "tsconfig.json": "TypeScript", "Cargo.toml": "Rust", "go.mod": "Go",
    "Gemfile": "Ruby", "composer.json": "PHP", "pom.xml": "Java", "*.csproj": "C#",
    "mix.exs": "Elixir", "Package.swift": "Swift", "Dockerfile": "Docker",
}  # fmt: skip


class MemoryEdit(msgspec.Struct, frozen=True):
    section: str
    remove: list[str]  # Each item is one or more complete lines.
    add: list[str]


class MemoryFile:
    def __init__(self, file_loader: ContextFileLoader) -> None:
        if not file_loader.settings.memory.enabled:
            raise UsageError(
                "Memory is disabled (memory.enabled = false). Set enabled = true under [memory]."
            )
        self.file_loader = file_loader
        self.path = os.path.normpath(
            os.path.join(file_loader.workspace.project_root, file_loader.settings.memory.file)
        )
        self.name = file_loader.workspace.abbreviate_path(self.path)

    def read_bytes(self) -> bytes | None:
        return self.file_loader.read_bytes(self.path) if os.path.lexists(self.path) else None

    def read_text(self) -> str:
        if not os.path.lexists(self.path):
            raise UsageError(
                f"There is no {self.name}. Create it with `/memory init` or `segue memory init`."
            )
        return self.file_loader.read_text(self.path)

    def render_template(self) -> bytes:
        names = os.listdir(self.file_loader.workspace.project_root)
        stack = dict.fromkeys(
            stack for glob, stack in _STACKS.items() if fnmatch.filter(names, glob)
        )
        name = msgspec.json.encode(
            replace_surrogates(os.path.basename(self.file_loader.workspace.project_root))
        ).decode()
        return _TEMPLATE.format(name=name, stack=", ".join(stack)).encode()

    def resolve_writable_path(self) -> str:
        real_path = self.file_loader.resolve_readable_path(self.path)
        project_root = self.file_loader.workspace.project_root
        if real_path != self.path and protected_paths.is_protected(
            real_path, project_root, project_root
        ):
            raise UsageError(f"{self.name} resolves to a protected file, so it is not written.")
        return real_path

    def replace_content_if_unchanged(
        self, expected_content: bytes | None, new_content: bytes
    ) -> bool:
        """Write `new_content` to `path` if its current content equals `expected_content`.

        Return whether the file was written.
        """
        real_path = self.resolve_writable_path()
        os.makedirs(os.path.dirname(real_path), exist_ok=True)
        with lock_directory(os.path.dirname(real_path)):
            if is_unchanged := self.read_bytes() == expected_content:
                write_atomically(real_path, new_content)
        return is_unchanged

    def apply_edits(self, content: bytes, edits: list[MemoryEdit]) -> bytes:
        for edit in edits:
            content = _apply_edit(
                content, edit, parse_sections(decode_text_file(content, self.name))
            )
        return content


def _apply_edit(content: bytes, edit: MemoryEdit, sections: list[MemorySection]) -> bytes:
    """Return `content` with `edit` applied to one of its `sections`.

    Lines are inserted at the first removed line, or else after the section's text.
    """
    lines = content.splitlines(keepends=True)
    newline_match = re.search(rb"\r\n?|\n", content)
    newline = newline_match[0] if newline_match else b"\n"
    span = _find_section_lines(sections, edit.section)
    lines_to_remove = {
        line.strip().encode() for text in edit.remove for line in text.splitlines()
    } - {b""}
    removed_indices = [index for index in span or () if lines[index].strip() in lines_to_remove]
    retained_lines = {lines[index].strip() for index in span or () if index not in removed_indices}
    added_lines = [
        line
        for text in edit.add
        if text.encode() not in retained_lines
        for line in text.splitlines()
    ]
    if span is None:
        insert_index = len(lines)
        leading_lines = ["", f"## {' '.join(edit.section.strip('# ').split())}", ""]
    else:
        nonblank_indices = [index for index in span if lines[index].strip()]
        text_end_index = nonblank_indices[-1] + 1 if nonblank_indices else span.start
        insert_index = removed_indices[0] if removed_indices else text_end_index
        leading_lines = [] if nonblank_indices else [""]
    prefix = b"".join(lines[:insert_index])
    if added_lines:
        prefix += b"" if prefix.endswith((b"\n", b"\r")) or not prefix else newline
        prefix += b"".join(line.encode() + newline for line in [*leading_lines, *added_lines])
    return prefix + b"".join(
        line
        for index, line in enumerate(lines[insert_index:], insert_index)
        if index not in removed_indices
    )


def _find_section_lines(sections: list[MemorySection], title: str) -> range | None:
    """Return the line indices under heading `title`, which may include its parent headings."""
    spans, end = [], 0
    for section in sections:
        end += _count_lines(section.text)
        spans.append(range(end - _count_lines(section.body), end))
    for requested_title, title_slice in (
        (title, slice(None)),
        (title.rpartition(" > ")[2], slice(-1, None)),
    ):
        for section, span in zip(sections[1:], spans[1:], strict=True):
            if normalize_title(" ".join(section.titles[title_slice])) == normalize_title(
                requested_title
            ):
                return span
    return None


def _count_lines(text: str) -> int:
    return len(text.encode().splitlines())
