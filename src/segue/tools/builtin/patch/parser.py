"""Parses the text of a patch into file operations. Performs no I/O."""

import os
import re
from typing import Literal

from msgspec import Struct, field

from segue.core.errors import ToolError

MAX_FILES = 200
MAX_HUNKS = 1000
_BEGIN, _END, _END_OF_FILE = "*** Begin Patch", "*** End Patch", "*** End of File"
_HEADER_PATTERN = r"\*\*\* (Add File|Delete File|Update File|Move to):(.*)"
_UNIFIED_RANGE = r"-\d+(?:,\d+)? \+\d+(?:,\d+)?(?: @@.*)?"

OperationKind = Literal["add", "delete", "update"]
_OPERATION_KINDS: dict[str, OperationKind] = {
    "Add File": "add",
    "Delete File": "delete",
    "Update File": "update",
}


class PatchHunk(Struct):
    anchors: list[str] = field(default_factory=list)  # the text after each `@@`, outermost first
    old_lines: list[str] = field(default_factory=list)
    new_lines: list[str] = field(default_factory=list)
    is_at_end: bool = False
    has_line_range: bool = False  # a unified diff's `@@ -1,2 +1,3 @@`, whose numbers are ignored


class PatchOperation(Struct):
    kind: OperationKind
    path: str
    content: str = ""  # for "add"
    hunks: list[PatchHunk] = field(default_factory=list)
    destination: str | None = None


def parse_patch(text: str) -> list[PatchOperation]:
    lines = text.strip().replace("\r\n", "\n").split("\n")
    if lines[0].rstrip() != _BEGIN:
        raise ToolError(
            f"The patch must start with the line '{_BEGIN}', followed by '*** Add File: PATH',"
            " '*** Update File: PATH' or '*** Delete File: PATH'."
        )
    if lines[-1] != _END:
        raise ToolError(
            f"The patch does not end with the line '{_END}', so it may be truncated. Nothing was"
            " changed. Send the complete patch, or several smaller ones."
        )
    sections: list[tuple[PatchOperation, list[tuple[int, str]]]] = []
    for line_number, line in enumerate(lines[1:-1], 2):
        header = re.fullmatch(_HEADER_PATTERN, line)
        if not header:
            if sections:
                sections[-1][1].append((line_number, line))
            elif line.strip():
                raise _create_line_error(
                    line_number, line, "a header such as '*** Update File: PATH'"
                )
        elif not (path := header[2].strip()):
            raise _create_line_error(line_number, line, "a path after the colon")
        elif header[1] in _OPERATION_KINDS:
            sections.append((PatchOperation(_OPERATION_KINDS[header[1]], path), []))
        elif sections and sections[-1][0].kind == "update" and not sections[-1][0].destination:
            sections[-1][0].destination = path
        else:
            raise _create_line_error(line_number, line, "'*** Update File: PATH' before it")
    if not 0 < len(sections) <= MAX_FILES:
        raise ToolError(
            f"A patch must have 1 to {MAX_FILES} files; this patch has {len(sections)}."
        )
    for operation, body in sections:
        _parse_body(operation, body)
    operations = [operation for operation, _ in sections]
    hunks = (hunk for operation in operations for hunk in operation.hunks)
    # Each hunk or anchor scans the file.
    if (hunk_count := sum(len(hunk.anchors) or 1 for hunk in hunks)) > MAX_HUNKS:
        raise ToolError(
            f"The patch has over {MAX_HUNKS:,} hunks or '@@' lines ({hunk_count:,})."
            " Send smaller patches."
        )
    return operations


def prefix_patch_paths(text: str, directory: str) -> str:
    """Return the patch `text` with `directory` prepended to each relative file path."""

    def prefix_path(header: re.Match[str]) -> str:
        path = header[2].strip()
        return f"*** {header[1]}: {os.path.join(directory, path)}" if path else header[0]

    return re.sub(f"(?m)^{_HEADER_PATTERN}", prefix_path, text)


def _parse_body(operation: PatchOperation, body: list[tuple[int, str]]) -> None:
    while body and not body[-1][1]:
        body.pop()
    if operation.kind == "update":
        operation.hunks = _parse_hunks(body)
        if not (operation.hunks or operation.destination):
            raise ToolError(f"'*** Update File: {operation.path}' has no hunk.")
    elif operation.kind == "add":
        if body and body[-1][1].rstrip() == _END_OF_FILE:
            body.pop()
        for line_number, line in body:
            if line[:1] not in ("+", ""):
                raise _create_line_error(line_number, line, "'+' before each line of an added file")
        operation.content = "".join(f"{line[1:]}\n" for _, line in body)
    elif body:
        raise _create_line_error(*body[0], "no lines after '*** Delete File'")


def _parse_hunks(body: list[tuple[int, str]]) -> list[PatchHunk]:
    hunks = [PatchHunk()]
    blank_line_count = 0  # lines without a prefix: empty context within a hunk, padding around it
    for line_number, line in body:
        hunk = hunks[-1]
        has_lines = bool(hunk.old_lines or hunk.new_lines)
        if not line:
            blank_line_count += has_lines
            continue
        if line.startswith("@@"):
            if has_lines:
                hunks.append(hunk := PatchHunk())
            anchor = line[2:].strip()
            if re.fullmatch(_UNIFIED_RANGE, anchor):
                hunk.has_line_range = True
            elif anchor := anchor.removesuffix("@@").strip():
                hunk.anchors.append(anchor)
        elif line.rstrip() == _END_OF_FILE:
            hunk.is_at_end = True
        elif line[0] in " +-" and not hunk.is_at_end:
            hunk.old_lines += [""] * blank_line_count + [line[1:]] * (line[0] != "+")
            hunk.new_lines += [""] * blank_line_count + [line[1:]] * (line[0] != "-")
        else:
            raise _create_line_error(
                line_number, line, "'@@', or ' ', '-' or '+' before a hunk's line"
            )
        blank_line_count = 0
    return [hunk for hunk in hunks if hunk.old_lines or hunk.new_lines]


def _create_line_error(line_number: int, line: str, expected_syntax: str) -> ToolError:
    return ToolError(
        f"Line {line_number} of the patch is {line[:100]!r}; expected {expected_syntax}."
    )
