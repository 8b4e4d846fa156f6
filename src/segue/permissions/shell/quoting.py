"""Quote removal for shell words."""

import os
import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from segue.permissions.shell.syntax import ShellWord

_HOME_EXPANSIONS = ("$HOME", "${HOME}", "${HOME:?}", "${HOME?}")
_UNQUOTED_NODES = (
    "word", "number", "variable_name", "test_operator", "=", "==", "!=", "=~", "+=", "!",
    "export", "declare", "local", "readonly", "typeset", "unset",
)  # fmt: skip
_C_ESCAPE = r"\\(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U000[0-9a-fA-F]{5}|[0-7]{1,3}|.)"
_C_LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_COMPUTED_MARKER = "\0"  # Safe as a marker, because commands that contain NUL are rejected.


def get_node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def unquote_word(nodes: Sequence[Node], *, has_download: bool) -> ShellWord:
    """Concatenate the adjacent `nodes` into one shell word and remove its quotes."""
    fragments = [fragment for node in nodes for fragment in _iter_fragments(node)]
    text = "".join(value for value, _ in fragments)
    expandable_text = "".join(unquoted_text for _, unquoted_text in fragments)
    if expandable_text.startswith("~"):
        text = os.path.expanduser(text)
    brace_content = expandable_text.partition("{")[2].rpartition("}")[0]
    if (
        _COMPUTED_MARKER in expandable_text
        or "," in brace_content
        or ".." in brace_content
        or text[:1] == expandable_text[:1] == "~"
    ):
        return ShellWord(text, "computed", has_download)
    return ShellWord(
        text,
        "glob"
        if "*" in expandable_text or "?" in expandable_text or "[" in expandable_text
        else "literal",
    )


def _iter_fragments(node: Node) -> Iterator[tuple[str, str]]:
    """Yield the value of each fragment of `node`, and its characters subject to expansion."""
    node_type, text = node.type, get_node_text(node)
    if node_type in ("concatenation", "command_name", "variable_assignment"):
        for child in node.children:
            yield from _iter_fragments(child)
    elif node_type in _UNQUOTED_NODES and not node.child_count:
        if "\\" in text:
            yield re.sub(r"(?s)\\\n|\\(.)", r"\1", text), re.sub(r"(?s)\\.", "_", text)
        else:
            yield text, text
    elif node_type in ("raw_string", "[", "]"):
        yield text.strip("'"), "_"
    elif node_type == "ansi_c_string":
        value = re.sub(_C_ESCAPE, _decode_c_escape, text[2:-1])
        yield value.partition("\0")[0], _COMPUTED_MARKER if "\\" in value else "_"
    elif node_type in ("string", "translated_string"):
        value = re.sub(r'\\\n|\\([$`"\\])', r"\1", text.removeprefix("$")[1:-1])
        expansions = [
            get_node_text(child) for child in node.named_children if child.type != "string_content"
        ]
        if (
            len(expansions) == 1
            and expansions[0] in _HOME_EXPANSIONS
            and text.startswith('"' + expansions[0])
        ):
            yield os.path.expanduser("~") + value.removeprefix(expansions[0]), "_"
        else:
            yield value, _COMPUTED_MARKER if expansions else "_"
    elif text in _HOME_EXPANSIONS:
        yield os.path.expanduser("~"), "_"
    else:
        yield text, _COMPUTED_MARKER


def _decode_c_escape(match: re.Match[str]) -> str:
    code = match[1]
    if code[0] in "xuU" and code[1:]:
        code_point = int(code[1:], 16)
        return chr(code_point) if code_point < 0xD800 else match[0]
    if code[0] in "01234567":
        return chr(int(code, 8) % 256)
    return _C_LETTERS.get(code, match[0])
