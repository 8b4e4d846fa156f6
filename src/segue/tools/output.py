"""Conversion of a tool's return value to result text: masking, formatting and truncation."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from segue.core.errors import ToolError
from segue.core.messages import Json
from segue.core.text import format_count, replace_surrogates
from segue.tools.base import RawToolOutput, Tool
from segue.tools.context import ToolContext
from segue.tools.truncation import find_truncation_offset

# The model copies these results into edits, so paths in them must not be rewritten.
_VERBATIM_TOOLS = ("read_file", "search_files", "git_diff")


class CommandFailedError(ToolError):
    """A tool's command failed. `output` holds the exit status for the result event."""

    def __init__(self, output: RawToolOutput) -> None:
        super().__init__(output.value)
        self.output = output


def render_output(output: RawToolOutput, tool: Tool[Any]) -> str:
    """Return the result text for `output`: masked, serialized and within the limits of `tool`."""
    context = tool.context
    defaults = context.settings.defaults
    should_relativize_paths = defaults.reproducible_tools and tool.name not in _VERBATIM_TOOLS

    def clean_text(text: str) -> str:
        return sanitize_text(
            context,
            _relativize_paths(text, context.workspace.directory)
            if should_relativize_paths
            else text,
        )

    # Mask before serialization and truncation, either of which could hide a secret from the masker.
    value = _map_strings(output.value, clean_text)
    text = (
        value if isinstance(value, str) else _format_structured(value, defaults.tool_output_format)
    )
    return text if output.is_bounded else _truncate_output(text, tool)


def sanitize_text(context: ToolContext, text: str) -> str:
    """Mask secrets and replace unpaired surrogates in `text`. Call this before truncation."""
    return replace_surrogates(context.secret_masker.redact_text(text))


def _truncate_output(text: str, tool: Tool[Any]) -> str:
    content = text.encode()
    end_offset = find_truncation_offset(content, tool.limits)
    if end_offset == len(content):
        return text
    from segue.tools import scratch

    head = content[:end_offset].decode(errors="ignore")
    line_count = content.count(b"\n", end_offset, -1) + 1
    omitted_size = format_count(len(content) - end_offset, "more byte")
    omission_summary = f"{omitted_size} in {format_count(line_count, 'line')}"
    try:
        path = scratch.save_output(
            tool.context.scratch_directory, content, stem=re.sub(r"\W", "_", tool.name)
        )
    except OSError as error:
        hint = f"The full output could not be saved ({error.strerror}); request less output."
    else:
        next_line = head.count("\n") + 1
        position = f"start_line={next_line}" if head.endswith("\n") else f"start_byte={end_offset}"
        hint = f"Continue with read_file: path={path} {position}"
        if len(content) > scratch.MAX_FILE_BYTES:
            hint += f" (it contains the first {scratch.MAX_FILE_BYTES:,} bytes)"
    return head.removesuffix("\n") + f"\n[{omission_summary}. {hint}]"


def _relativize_paths(text: str, directory: str) -> str:
    if directory == os.sep:
        return text
    pattern = rf"(?<![\w./~-]){re.escape(directory)}(?:(/)(?=[\w.])|(?![\w-]|\.\w))"
    return re.sub(pattern, lambda match: "" if match[1] else ".", text)


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, dict):
        return {
            _map_strings(key, transform): _map_strings(item, transform)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_strings(item, transform) for item in value]
    return value


def _format_structured(value: Json | list[Any], output_format: str) -> str:
    if output_format == "yaml":
        import yaml

        return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=2**30).rstrip("\n")
    if output_format != "json" and (
        table := _format_table(value, "," if output_format == "csv" else "\t")
    ):
        return table
    if isinstance(value, list):  # One item per line, so truncation falls between items.
        return "[" + ",\n".join(map(_encode_json, value)) + "]"
    return _encode_json(value)


def _encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _format_table(value: Json | list[Any], delimiter: str) -> str | None:
    """Format `value` as delimited text, or return None unless `value` holds only flat records."""
    import csv
    import io

    rows = []
    for record in value if isinstance(value, list) else [value]:
        if not isinstance(record, dict):
            return None
        cells = list(_flatten_record(record))
        row = dict(cells)
        if not row or len(row) < len(cells) or any(isinstance(cell, list) for cell in row.values()):
            return None
        rows.append(
            {
                name: cell if isinstance(cell, str | None) else _encode_json(cell)
                for name, cell in row.items()
            }
        )
    if not rows:
        return None
    buffer = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(buffer, columns, delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().removesuffix("\n")


def _flatten_record(record: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from _flatten_record(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
