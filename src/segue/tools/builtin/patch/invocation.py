"""Recognizes a bash command that is exactly one `apply_patch` invocation. Performs no I/O."""

import re
from typing import NamedTuple

from segue.core.errors import ToolError
from segue.tools.builtin.patch.parser import prefix_patch_paths

# A shell word without expansions.
_WORD_PART = r"""'[^']*+'|"(?:[^"\\$`]|\\[\s\S])*+"|\\.|[\w./@%+=:,-]++"""
_WORD = f"(?:{_WORD_PART})++"
_COMMAND = rf"\s*+(?:cd[ \t]++(?P<directory>{_WORD})[ \t]*+&&\s*+)?apply_?patch"
_COMMAND_POSITION = r"(?m)(?:^|[;&|(])[ \t]*+apply_?patch(?:\s|<|$)"
_HERE_DOCUMENT = rf"[ \t]*+<<(?P<dash>-?+)[ \t]*+(?P<delimiter>{_WORD})[ \t]*+\n(?P<body>[\s\S]*)"
_ARGUMENT = rf"""[ \t]++(?=['"])(?P<argument>{_WORD})\s*+"""


class PatchInvocation(NamedTuple):
    patch: str
    directory: str | None  # the argument of a leading `cd`


def convert_patch_command(command: str) -> str | None:
    """Return the patch that `command` applies, or None if it does not invoke `apply_patch`.

    An invocation that cannot be converted raises `ToolError`: no `apply_patch` executable exists,
    and bash would execute the patch's substitutions before reporting the missing command.
    """
    if invocation := parse_patch_command(command):
        patch, directory = invocation
        return prefix_patch_paths(patch, directory) if directory else patch
    command_prefix, marker, _ = command.partition("*** Begin Patch")
    if marker and re.search(_COMMAND_POSITION, command_prefix):
        raise ToolError(
            "Not run: apply_patch must be the whole command, with a quoted here-document"
            " (apply_patch <<'EOF'). Send other commands in a separate call."
        )
    return None


def parse_patch_command(command: str) -> PatchInvocation | None:
    """Parse `command`, or return None if it runs other commands or bash would expand the patch."""
    match = re.fullmatch(f"{_COMMAND}(?:{_HERE_DOCUMENT}|{_ARGUMENT})", command)
    if not match:
        return None
    directory = match["directory"] and _unquote_word(match["directory"])
    if directory and (directory.startswith(("-", "~")) or not directory.isprintable()):
        return None
    patch = _unquote_word(match["argument"]) if match["argument"] else _read_here_document(match)
    return None if patch is None else PatchInvocation(patch, directory or None)


def _read_here_document(match: re.Match[str]) -> str | None:
    body = re.sub(r"(?m)^\t+", "", match["body"]) if match["dash"] else match["body"]
    delimiter = _unquote_word(match["delimiter"])
    # As in bash, the end of the command also ends the document.
    patch, _, remainder = f"\n{body}\n".partition(f"\n{delimiter}\n")
    is_expanded = delimiter == match["delimiter"] and re.search(r"[$`]|\\[\\\n]", patch)
    return None if is_expanded or remainder.strip() else patch[1:]


def _unquote_word(word: str) -> str:
    def unquote_part(match: re.Match[str]) -> str:
        part = match[0]
        if part[0] == '"':
            return re.sub(r'\\(?:([$`"\\])|\n)', r"\1", part[1:-1])
        return part[1:-1] if part[0] == "'" else part.removeprefix("\\")

    return re.sub(_WORD_PART, unquote_part, word)
