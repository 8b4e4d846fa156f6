"""Computes the result of a write, edit or deletion without side effects. Imported lazily."""

import codecs
import errno
import os
import re
from collections import Counter

from segue.core.byte_order import detect_encoding
from segue.core.diffs import format_unified_diff
from segue.core.errors import ToolError
from segue.host.secrets import MASK
from segue.tools.builtin.file_changes import MAX_FILE_BYTES, FileChange, read_snapshot
from segue.tools.builtin.path_suggestions import describe_missing_path
from segue.tools.builtin.path_tool import validate_encoding
from segue.tools.builtin.read import ReadFileTool
from segue.tools.context import ToolContext
from segue.tools.output import sanitize_text

_UNDECODED_BYTE_PATTERN = "[\udc80-\udcff]"
_DECODED_NON_ASCII_PATTERN = "[^\0-\x7f\udc80-\udcff]"


class FilePlanner:
    """Reads the file at the resolved `path` and creates validated `FileChange` objects."""

    def __init__(self, context: ToolContext, path: str, encoding: str | None = None) -> None:
        self._context, self._file_versions = context, context.file_versions
        self.path, self.name = path, context.workspace.format_path(path)
        self.snapshot = read_snapshot(path)
        self._content = self.snapshot.content if self.snapshot else b""
        self._is_stale = bool(
            self.snapshot and self._file_versions.is_stale(path, self.snapshot.version)
        )
        self._is_content_known = not self._content or (
            path in self._file_versions and not self._is_stale
        )
        self._is_encoding_explicit = bool(encoding)
        if encoding:
            validate_encoding(encoding)
        self.encoding = encoding or self._infer_encoding()

    def read_text(self) -> str:
        """Return the decoded content.

        Raises `ToolError` if the content is binary or does not round-trip through `encoding`.
        """
        self._require_size_within_limit()
        try:
            text = self._content.decode(self.encoding, "surrogateescape")
            is_lossless = not text or text.encode(self.encoding, "surrogateescape") == self._content
        except UnicodeError:
            is_lossless = False
        if not is_lossless or "\0" in text:
            raise ToolError(
                f"{self.name} is not {self.encoding} text. If it is text, set its exact encoding,"
                " such as utf-16-le or utf-16-be."
            )
        return text

    def require_existing_file(self, hint: str = "") -> None:
        if not self.snapshot:
            raise ToolError(describe_missing_path(self._context, self.path) + hint)

    def plan_write(self, text: str, *, require_read: bool = True) -> FileChange:
        """Return the change that creates `path` or replaces its content with `text`."""
        if not self.snapshot:
            return self._plan_content(text, f"Created {self.name}.", is_partial=False)
        self._require_size_within_limit()
        self._require_current_version()
        # read_file returns neither line endings nor the BOM, so the model cannot reproduce them.
        old_text, report = self._content.decode(self.encoding, "replace"), f"Replaced {self.name}."
        if 0 < old_text.count("\n") < 2 * old_text.count("\r\n"):
            text = _convert_to_crlf(text)
            report += " It keeps its CRLF line endings."
        if old_text.startswith("\ufeff"):
            text = "\ufeff" + text.removeprefix("\ufeff")
        if self.encoding != "utf-8" and not self._is_encoding_explicit:
            report += f" It keeps its encoding, {self.encoding}."
        # Without read_file the requirement could never be met.
        if (
            require_read
            and self._content
            and text != old_text
            and ReadFileTool(self._context).is_selected()
        ):
            self._require_complete_read(self.snapshot.version)
        return self._plan_content(text, report, is_partial=False)

    def plan_append(self, text: str) -> FileChange:
        old_text = self.read_text()
        if old_text.endswith("\r", 0, old_text.rfind("\n")):
            text = _convert_to_crlf(text)
        verb = "Appended to" if self.snapshot else "Created"
        return self.plan_edit(old_text + text, f"{verb} {self.name}.")

    def plan_edit(self, text: str, report: str) -> FileChange:
        """Return the change that sets the content to `text`, an edited result of `read_text`."""
        if self._is_stale:
            report += " Other parts of the file have changed since you read it."
        return self._plan_content(text, report, is_partial=True)

    def plan_unchanged_content(self) -> FileChange:
        """Return a change that retains the content, which may be binary, for use in a move."""
        self._require_size_within_limit()
        return FileChange(
            path=self.path,
            before=self.snapshot,
            after=self._content,
            diff="",
            report="",
            encoding=self.encoding,
            is_content_known=self._is_content_known,
        )

    def plan_delete(self) -> FileChange:
        self.require_existing_file()
        old_text = self._content.decode(errors="replace")
        if self.snapshot and self.snapshot.is_link:
            old_text = f"[a link to {old_text}]\n"
        else:
            self._require_current_version()
            if len(self._content) > MAX_FILE_BYTES:
                old_text = f"[over {MAX_FILE_BYTES:,} bytes]\n"
        diff, report = self._format_diff(old_text, None), f"Deleted {self.name}."
        return FileChange(
            path=self.path, before=self.snapshot, after=None, diff=diff, report=report
        )

    def _plan_content(self, new_text: str, report: str, *, is_partial: bool) -> FileChange:
        encoding = self.encoding
        old_text = decode_content_leniently(self._content, encoding)
        if self.snapshot and not os.access(self.path, os.W_OK):  # os.replace would ignore the mode
            raise PermissionError(errno.EACCES, "The file is read-only", self.path)
        if new_text.count(MASK) > old_text.count(MASK):
            raise ToolError(
                f"{MASK} is a masked secret; writing it would overwrite the secret."
                " Use edit_file on the text around it."
            )
        if new_text.count("\ufffd") > old_text.count("\ufffd") and re.search(
            _UNDECODED_BYTE_PATTERN, old_text
        ):
            raise ToolError(
                f"\ufffd represents bytes that are not valid {encoding}; writing it would overwrite"
                " them. Read and write the file in its actual encoding, such as latin-1."
            )
        try:
            content = new_text.encode(encoding, "surrogateescape")
        except UnicodeError as error:
            hint = "" if is_partial else " To convert the file, set encoding=utf-8."
            raise ToolError(f"The text cannot be written as {encoding}: {error}.{hint}") from None
        if is_partial or not self._is_encoding_explicit:
            self._require_single_encoding(new_text, content, is_partial=is_partial)
        return FileChange(
            path=self.path,
            before=self.snapshot,
            after=content,
            diff=self._format_diff(old_text if self.snapshot else None, new_text),
            report=report,
            encoding=encoding,
            is_partial=is_partial,
            is_content_known=self._is_content_known or not is_partial,
        )

    def _infer_encoding(self) -> str:
        encoding = detect_encoding(self._content)
        if not self.snapshot or self._content.startswith("\ufeff".encode(encoding)):
            return encoding
        return self._file_versions.get_encoding(self.path, self.snapshot.version)

    def _require_single_encoding(self, new_text: str, content: bytes, *, is_partial: bool) -> None:
        """Raise `ToolError` if writing `new_text` would mix two encodings in `path`."""
        if self._content.isascii() or new_text.isascii():
            return
        if not _is_decodable(self._content, self.encoding):
            retained_text = (
                decode_content_leniently(self._content, self.encoding) if is_partial else ""
            )
            if _count_non_ascii_characters(new_text) - _count_non_ascii_characters(retained_text):
                raise ToolError(
                    f"{self.name} is not valid {self.encoding}, so non-ASCII text would be written"
                    " in a different encoding than the file's. Call read_file with the file's"
                    " encoding, such as encoding=cp1252 or shift_jis, then repeat the change."
                )
        elif _is_decodable(self._content, "utf-8") and not _is_decodable(content, "utf-8"):
            raise ToolError(
                f"{self.name} is UTF-8, and {self.encoding} text would corrupt it. Call read_file"
                " without encoding, then repeat the change without it."
            )

    def _require_complete_read(self, current_version: str) -> None:
        if not self._is_content_known:
            raise ToolError(
                f"{self.name} already exists and you have not read it, so its content would be"
                " lost. Call read_file first, or use edit_file, or write_file with append=true."
            )
        offset = self._file_versions.get_unread_offset(self.path, current_version)
        if offset is not None:
            read_text = self._content[:offset].decode(self.encoding, "replace")
            line_number = read_text.count("\n") + 1
            is_line_start = not read_text or read_text.endswith("\n")
            argument = f"start_line={line_number}" if is_line_start else f"start_byte={offset}"
            raise ToolError(
                f"You have read only part of {self.name}, so the rest would be lost. Call"
                f" read_file with {argument} first, or use edit_file."
            )

    def _require_size_within_limit(self) -> None:
        if len(self._content) > MAX_FILE_BYTES:
            raise ToolError(
                f"{self.name} exceeds the limit of {MAX_FILE_BYTES:,} bytes. Modify it with bash."
            )

    def _require_current_version(self) -> None:
        if self._is_stale:
            raise ToolError(
                f"{self.name} has changed since you read it, and those changes would be lost."
                " Call read_file first."
            )

    def _format_diff(self, old_text: str | None, new_text: str | None) -> str:
        if old_text and "\0" in old_text:
            old_text = "[binary content]\n"
        return sanitize_text(self._context, format_unified_diff(self.name, old_text, new_text))


def decode_content_leniently(content: bytes, encoding: str) -> str:
    is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    return content.decode(encoding, "surrogateescape" if is_utf8 else "replace")


def _is_decodable(content: bytes, encoding: str) -> bool:
    try:
        content.decode(encoding)
    except UnicodeError:
        return False
    return True


def _count_non_ascii_characters(text: str) -> Counter[str]:
    return Counter(match[0] for match in re.finditer(_DECODED_NON_ASCII_PATTERN, text))


def _convert_to_crlf(text: str) -> str:
    return re.sub("\r?\n", "\r\n", text)
