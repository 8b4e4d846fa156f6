"""Extracts definitions and headings with their line numbers. Performs no I/O; imported lazily.

Each pattern is applied to one line of at most `_MAX_LINE_LENGTH` characters, so the time is linear.
A match ends after the defined name, and only the matched text is returned.
"""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from segue.core.text import format_count, truncate_to_line

_MAX_LINE_LENGTH = 200

_MODIFIERS = (
    r"(?:(?:export|default|declare|pub(?:\([\w ]++\))?|public|private|protected|internal|static"
    r"|final|abstract|sealed|open|override|async|unsafe|extern|inline|suspend|partial|data|case"
    r"|local|typedef|readonly|const(?= (?:fn|enum) )) ++)*+"
)
_DECLARATION = (
    _MODIFIERS + r"(?:class|interface|enum|struct|union|trait|object|record|namespace|module|mod"
    r"|protocol|extension|type|fn|fun|func|function\*?|def|defp|defmodule|sub|macro_rules!)"
    r" ++(?:\([^()]*+\) *+)?[\w$.:?!]*[\w$?!]"
)
_NOT_A_STATEMENT = (
    r"(?!(?:if|else|elif|for|foreach|while|do|switch|case|catch|try|return|throw|new|await|yield"
    r"|using|lock|with|function|synchronized|sizeof|delete|goto)\b)"
)
_JAVASCRIPT_PATTERNS = (
    _DECLARATION,
    # A function that is assigned to a variable or a property.
    _MODIFIERS + r"(?:(?:const|let|var) ++)?[\w$.#]++(?=(?:: [^=]++)? *+[=:] *+(?:async ++)?"
    r"(?:function\b|(?:\([^()]*+\)(?::[^=]++)?|[\w$]++) *+=>))",
    # A method. Its parameters can continue on the next line only after a modifier.
    _MODIFIERS + _NOT_A_STATEMENT + r"(?:[gs]et |\* ?)?[\w$#]++"
    r"(?=(?:<[^()]*>)? ?\([^()'\"`]*+\)(?::[^;]+)? *+\{$)",
    r"(?:(?:public|private|protected|static|async) ++)++[\w$#]++(?=[(<])",
    r"(?:describe|suite|test|it)(?:\.\w++)?\((?:'[^']*+'|\"[^\"]*+\"|`[^`]*+`)",
    r"(?<![ \t])(?:export ++)?(?:const|let|var) ++[\w$]++(?! = require\()",
)
_C_FAMILY_PATTERNS = (
    _DECLARATION + r"(?=[^;(]*+$|\([^;]*+$)",
    # A return type or a qualifier, then a name and a parameter list that is not a statement.
    _NOT_A_STATEMENT + r"\w[\w:<>,\[\]?.]*+(?:[ *&]++[\w:<>,\[\]?~]++)++(?=\([^;]*+$)",
    r"(?<![ \t])[\w:~]++(?=\([^;]*+$)",
)
_PATTERNS_BY_EXTENSIONS = {
    "py pyi pyx": (r"(?:async ++)?(?:def|class) ++\w++", r"(?<![ \t])[A-Z_][A-Z\d_]++(?= ?[:=])"),
    "js jsx mjs cjs ts tsx mts cts vue svelte": _JAVASCRIPT_PATTERNS,
    "c h cc cpp cxx hh hpp java cs dart": _C_FAMILY_PATTERNS,
    "go rb php kt kts swift scala lua ex exs pl pm zig": (_DECLARATION,),
    "rs": (_DECLARATION, r"(?:unsafe )?impl\b[^{]*+"),
    "sh bash zsh": (r"function ++[\w:.-]++", r"[\w:.-]++(?= ?\(\))"),
    "sql": (r"(?i:create|alter) [^(;]++",),
    "toml ini cfg": (r"(?<![ \t])\[.++",),
    "yaml yml": (r"(?<![ \t]{3})[\w./-]++:(?=$)",),
}
_MARKDOWN_EXTENSIONS = ("md", "mdx", "markdown")


class OutlineItem(NamedTuple):
    line_number: int
    depth: int  # indentation or heading level; comparable only within one text
    label: str


def find_outline_items(path: str, text: str) -> list[OutlineItem]:
    """Return the outline of `text`, or an empty list if the extension of `path` is unknown."""
    extension = os.path.splitext(path)[1][1:].lower()
    if extension in _MARKDOWN_EXTENSIONS:
        return list(find_markdown_headings(text))
    if extension == "rst":
        return list(_find_underlined_headings(text))
    for extensions, patterns in _PATTERNS_BY_EXTENSIONS.items():
        if extension in extensions.split():
            return list(_find_definitions(text, patterns))
    return []


def find_markdown_headings(text: str) -> Iterator[OutlineItem]:
    open_fence = ""
    for line_number, line in _enumerate_lines(text):
        if fence := re.match(r" {0,3}(`{3,}+(?!.*`)|~{3,})", line):
            if not open_fence:
                open_fence = fence[1]
            elif line.strip().startswith(open_fence):
                open_fence = ""
        elif not open_fence and (heading := re.match(r"(#{1,6}) ", line)):
            yield OutlineItem(line_number, len(heading[1]), truncate_to_line(line))


def format_outline(items: list[OutlineItem], max_bytes: int, max_lines: int) -> str:
    """Return `items` formatted as text, one row each.

    To fit `max_bytes` and `max_lines`, omit the deepest `items`, then sample evenly.
    """
    ranks = {depth: rank for rank, depth in enumerate(sorted({item.depth for item in items}))}
    rows = [(ranks[e.depth], f"{e.line_number} {' ' * ranks[e.depth]}{e.label}") for e in items]
    rows_by_priority = sorted(
        range(len(rows)),
        # Ordering by the reversed bits of the index spreads any prefix over the whole file.
        key=lambda index: (rows[index][0], f"{index:032b}"[::-1]),
    )
    selected_indexes: list[int] = []
    for index in rows_by_priority[:max_lines]:
        max_bytes -= len(rows[index][1].encode(errors="replace")) + 1
        if max_bytes < 0:
            break
        selected_indexes.append(index)
    lines = [rows[index][1] for index in sorted(selected_indexes)]
    if omitted_count := len(rows) - len(selected_indexes):
        lines.append(f"[{format_count(omitted_count, 'outline row')} omitted; use search_files.]")
    return "\n".join(lines)


def _find_definitions(text: str, patterns: tuple[str, ...]) -> Iterator[OutlineItem]:
    definition_pattern = re.compile(rf"([ \t]*+)({'|'.join(patterns)})")
    for line_number, line in _enumerate_lines(text):
        if match := definition_pattern.match(line):
            yield OutlineItem(line_number, len(match[1].expandtabs(4)), truncate_to_line(match[2]))


def _find_underlined_headings(text: str) -> Iterator[OutlineItem]:
    depths: dict[str, int] = {}
    for (line_number, title), (_, underline) in pairwise(_enumerate_lines(text)):
        is_long_enough = len(underline) >= max(len(title), 3)
        if title.strip() and is_long_enough and re.fullmatch(r"([=~^*#+\"-])\1++", underline):
            yield OutlineItem(
                line_number, depths.setdefault(underline[0], len(depths)), truncate_to_line(title)
            )


def _enumerate_lines(text: str) -> Iterator[tuple[int, str]]:
    return enumerate((line[:_MAX_LINE_LENGTH].rstrip() for line in text.split("\n")), 1)
