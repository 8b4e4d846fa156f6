"""The `read_file`, `list_dir` and `file_info` tools."""

import asyncio
import os
import stat
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from io import FileIO
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from segue.config.settings import ToolLimits
from segue.core.actions import SandboxGrant
from segue.core.byte_order import detect_encoding
from segue.core.errors import ToolError
from segue.core.messages import MAX_IMAGE_BYTES, Json, create_image_part, detect_image_type
from segue.core.text import format_count
from segue.host.files import get_file_type, open_regular_file
from segue.host.lookalikes import normalize_name
from segue.tools.base import RawToolOutput, Tool
from segue.tools.builtin.file_ranges import FileExcerpt, FileRangeReader, LineOutOfRangeError
from segue.tools.builtin.path_suggestions import require_existing_path
from segue.tools.builtin.path_tool import (
    PathArguments,
    PathTool,
    resolve_parent_only,
    validate_encoding,
)
from segue.tools.file_versions import HASHED_BYTES, compute_version
from segue.tools.output import sanitize_text

if TYPE_CHECKING:
    from segue.tools.builtin.outline import OutlineItem

_Index = Annotated[int, Meta(ge=0, lt=2**62)]

# A read without a range returns the complete file if its size is at most this limit.
_MAX_WHOLE_FILE_BYTES = 12 * 1024
_FIRST_PAGE_BYTES = 2 * 1024  # for a larger file that has an outline
_MAX_OUTLINE_BYTES = 8 * 1024
_MAX_OUTLINED_FILE_BYTES = 2 * 2**20
_MIN_OUTLINE_ENTRIES = 3
_LAST_PAGE_LINES = 40  # returned for a start_line past the end


class ReadFileArguments(PathArguments, frozen=True):
    start_line: _Index | None = None
    max_lines: _Index | None = None
    line_numbers: bool = False
    start_byte: _Index | None = None
    max_bytes: _Index | None = None
    encoding: str = "utf-8"

    def is_byte_range(self) -> bool:
        """Return whether only a byte range is requested; some models also set a line range."""
        if self.start_line or (self.max_lines and (self.start_byte or 0) <= 1):
            return False
        return self.start_byte is not None or bool(self.max_bytes)


class ReadFileTool(PathTool[ReadFileArguments]):
    name = "read_file"
    description = "Read a file or an image, or list a directory."
    arguments = ReadFileArguments

    def route_call(self, arguments: Json) -> tuple[Tool[Any], Json]:
        """Return `(tool, arguments)`, routed to `list_dir` if `arguments` name a directory.

        The permission rules for `list_dir` then apply to the call.
        """
        if os.path.isfile(
            os.path.join(self.context.workspace.directory, str(arguments.get("path")))
        ):
            return self, arguments  # The common case needs no path resolution.
        list_dir_tool = ListDirTool(self.context)
        if list_dir_tool.is_selected() and os.path.isdir(self.parse_arguments(arguments).path):
            return list_dir_tool, {"path": arguments["path"]}
        return self, arguments

    async def run(self, args: ReadFileArguments, grant: SandboxGrant) -> RawToolOutput:
        path = await require_existing_path(self, args)
        validate_encoding(args.encoding)
        with open_regular_file(path) as file:
            stat_result = os.fstat(file.fileno())
            head = os.pread(file.fileno(), HASHED_BYTES, 0)
            args = replace(args, encoding=detect_encoding(head, args.encoding))
            try:
                output, page = await self._read_content(args, file, head, stat_result.st_size)
            except UnicodeError as error:
                raise ToolError(
                    f"The file is not {args.encoding} text: {error}. Set encoding."
                ) from None
        self.context.file_versions.record_read(
            path,
            compute_version(stat_result, head),
            args.encoding,
            page.start_offset,
            page.end_offset,
        )
        return output

    async def _read_content(
        self, args: ReadFileArguments, file: FileIO, head: bytes, size: int
    ) -> tuple[RawToolOutput, FileExcerpt]:
        """Return the tool output for `file`, and an excerpt with the byte range that was read."""
        full_excerpt = FileExcerpt("")
        if media_type := detect_image_type(head):
            if size > MAX_IMAGE_BYTES:
                name = self.context.workspace.format_path(args.path)
                raise ToolError(
                    f"The image {name} has {size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}."
                )
            image = create_image_part(media_type, await asyncio.to_thread(file.readall))
            return RawToolOutput(
                f"[{media_type}, {format_count(size, 'byte')}]", images=(image,)
            ), full_excerpt
        if b"\0" in head and "\0" in head.decode(args.encoding, "replace"):
            name = self.context.workspace.format_path(args.path)
            notice = (
                f"[{name} is a binary file of {format_count(size, 'byte')}."
                " If it is text, set encoding, such as utf-16-le.]"
            )
            return RawToolOutput(notice), full_excerpt
        page = await self._read_text(args, file, size)
        return RawToolOutput(page.text, is_bounded=True), page

    async def _read_text(self, args: ReadFileArguments, file: FileIO, size: int) -> FileExcerpt:
        limits = self.limits
        if args.is_byte_range():
            reader = self._create_range_reader(args, file, limits)
            return reader.read_bytes(args.start_byte or 0, args.max_bytes)
        has_range = args.start_line or args.max_lines
        if not has_range and 0 < min(limits.max_bytes, _MAX_WHOLE_FILE_BYTES) < size:
            return await self._read_overview(args, file, size)
        try:
            page = await self._read_page(args, file, limits)
        except LineOutOfRangeError as error:
            page = await self._read_last_page(args, file, error.line_count)
        if (args.start_byte or 0) > 1:
            notice = "[start_byte was ignored, because start_line is set.]"
            return page._replace(text=f"{page.text}\n{notice}")
        return page

    async def _read_overview(self, args: ReadFileArguments, file: FileIO, size: int) -> FileExcerpt:
        """Return the first page of `file`, and an outline of the remainder if one can be built."""
        from segue.tools.builtin.outline import find_outline_items, format_outline

        def read_outline_items() -> "list[OutlineItem]":
            content = os.pread(file.fileno(), _MAX_OUTLINED_FILE_BYTES, 0)
            # Masking comes first, because a secret in a truncated label would not be detected.
            text = sanitize_text(self.context, content.decode(args.encoding, "replace"))
            return find_outline_items(args.path, text)

        limits = self.limits
        items = await asyncio.to_thread(read_outline_items)
        if len(items) >= _MIN_OUTLINE_ENTRIES:
            # The page, the outline and the notices share `limits`.
            page_limits = ToolLimits(
                max_bytes=min(_FIRST_PAGE_BYTES, limits.max_bytes // 4 + 1),
                max_lines=(limits.max_lines + 1) // 2,
            )
            page = await self._read_page(args, file, page_limits)
            if items := [item for item in items if item.line_number >= (page.next_line or 2)]:
                max_bytes = min(_MAX_OUTLINE_BYTES, limits.max_bytes // 2)
                outline = format_outline(items, max_bytes, page_limits.max_lines or len(items))
                outline_scope = "the rest"
                if size > _MAX_OUTLINED_FILE_BYTES:
                    outline_scope = f"the first {format_count(_MAX_OUTLINED_FILE_BYTES, 'byte')}"
                heading = (
                    f"[Outline of {outline_scope}. Read a part with start_line and max_lines.]"
                )
                return page._replace(text=f"{page.text}\n{heading}\n{outline}")
        page_limits = replace(limits, max_bytes=min(limits.max_bytes, _MAX_WHOLE_FILE_BYTES))
        return await self._read_page(args, file, page_limits)

    async def _read_last_page(
        self, args: ReadFileArguments, file: FileIO, line_count: int
    ) -> FileExcerpt:
        page_line_count = min(args.max_lines or _LAST_PAGE_LINES, _LAST_PAGE_LINES)
        first_line_number = max(1, line_count - page_line_count + 1)
        page = await self._read_page(replace(args, start_line=first_line_number), file, self.limits)
        body = page.text.removesuffix("\n")
        return page._replace(
            text=f"{body}\n[start_line={args.start_line} is past the end: the file has"
            f" {format_count(line_count, 'line')}. Shown from line {first_line_number}.]"
        )

    async def _read_page(
        self, args: ReadFileArguments, file: FileIO, limits: ToolLimits
    ) -> FileExcerpt:
        reader = self._create_range_reader(args, file, limits)
        first_line_number = args.start_line or 1
        return await reader.read_lines(
            first_line_number, args.max_lines, has_line_numbers=args.line_numbers
        )

    def _create_range_reader(
        self, args: ReadFileArguments, file: FileIO, limits: ToolLimits
    ) -> FileRangeReader:
        return FileRangeReader(file, args.encoding, limits, self.context.secret_masker.values)


class ListDirArguments(PathArguments, frozen=True):
    path: str = "."
    pattern: Annotated[str, Meta(description="Glob on names")] = ""
    show_hidden: bool = False


class ListDirTool(PathTool[ListDirArguments]):
    name = "list_dir"
    description = "List a directory."
    arguments = ListDirArguments

    async def run(self, args: ListDirArguments, grant: SandboxGrant) -> RawToolOutput:
        directory = await require_existing_path(self, args)
        return RawToolOutput(await asyncio.to_thread(_list_entries, directory, args))


def _list_entries(directory: str, args: ListDirArguments) -> list[Json] | str:
    """Return the entries of `directory` that match `args`, or a notice if there are none."""
    names = sorted(os.listdir(directory))
    pattern = normalize_name(args.pattern or "*")
    matching_names = [name for name in names if fnmatchcase(normalize_name(name), pattern)]
    should_include_hidden = args.show_hidden or args.pattern.startswith(".")
    entries = []
    for name in matching_names:
        if should_include_hidden or not name.startswith("."):
            path = os.path.join(directory, name)
            with suppress(FileNotFoundError):
                entries.append({"name": name} | _get_path_metadata(path, os.lstat(path)))
    if entries:
        return entries
    if not names:
        return "[The directory is empty.]"
    summary = f"0 of {len(names):,} {'entry' if len(names) == 1 else 'entries'} match"
    if matching_names:
        return f"[{summary}: {len(matching_names):,} hidden. Set show_hidden to list them.]"
    return f"[{summary} pattern={args.pattern!r}. Omit pattern to list them.]"


def _get_path_metadata(path: str, stat_result: os.stat_result) -> Json:
    file_type = get_file_type(stat_result)
    if file_type == "link":
        return {"kind": file_type, "target": os.readlink(path)}
    return (
        {"kind": file_type, "size": stat_result.st_size}
        if file_type == "file"
        else {"kind": file_type}
    )


class FileInfoTool(PathTool[PathArguments]):
    name = "file_info"
    description = "The kind, size, permissions and times of a path."
    arguments = PathArguments

    def resolve_path(self, path: str) -> str:
        return resolve_parent_only(self.context, path)

    async def run(self, args: PathArguments, grant: SandboxGrant) -> RawToolOutput:
        path = await require_existing_path(self, args)
        stat_result = os.lstat(path)
        metadata = {"path": self.context.workspace.format_path(path)} | _get_path_metadata(
            path, stat_result
        )
        metadata["permissions"] = stat.filemode(stat_result.st_mode)[1:]
        if not self.context.settings.defaults.reproducible_tools:
            for name, timestamp in (
                ("modified", stat_result.st_mtime),
                ("accessed", stat_result.st_atime),
            ):
                metadata[name] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp))
        return RawToolOutput(metadata)
