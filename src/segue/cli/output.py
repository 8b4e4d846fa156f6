"""Functions that write a subcommand's output to stdout and stderr."""

import os
import sys
from collections.abc import Iterable, Sequence

from segue.core.text import escape_control_characters, format_table, replace_surrogates


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        sys.stdout.write(escape_control_characters(replace_surrogates(line)) + "\n")
    sys.stdout.flush()


def print_notice(line: str) -> None:
    print(escape_control_characters(replace_surrogates(line)), file=sys.stderr)


def print_json(value: object) -> None:
    import msgspec

    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    sys.stdout.flush()


def format_stdout_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return `headers` and `rows` as aligned lines. Cells wrap only if stdout is a terminal."""
    max_width = (os.get_terminal_size().columns or 80) if sys.stdout.isatty() else None
    return format_table([[name.upper() for name in headers], *rows], max_width)
