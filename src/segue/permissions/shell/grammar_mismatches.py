"""Detection of input that tree-sitter and bash parse differently.

The grammar was designed for editors. Without reporting an error, it skips characters that are
significant to bash, continues words across newlines and misses some command substitutions.
"""

import re

from tree_sitter import Node

_QUOTED_NODES = ("raw_string", "ansi_c_string")
_INTERPOLATED_NODES = ("string", "heredoc_body")
_SINGLE_WORD_NODES = ("simple_expansion", "concatenation", "variable_assignment")
_SINGLE_LINE_NODES = (
    "command", "declaration_command", "unset_command", "file_redirect", "herestring_redirect",
)  # fmt: skip


def has_grammar_mismatch(root: Node, source: bytes) -> bool:
    unparsed_bytes = source[: root.start_byte] + source[root.end_byte :]
    if root.has_error or unparsed_bytes.strip(b" \t\n") or b"$\\\n" in source:
        return True
    pending_nodes = [root]
    while pending_nodes:
        node = pending_nodes.pop()
        children = node.children
        if _is_misparsed_node(node, children, source):
            return True
        if node.type == "heredoc_redirect" and is_quoted_heredoc(node):
            children = [child for child in children if child.type != "heredoc_body"]
        pending_nodes += children
    return False


def is_quoted_heredoc(redirect: Node) -> bool:
    delimiters = (child.text or b"" for child in redirect.children if child.type == "heredoc_start")
    return any(re.search(rb"['\"\\]", delimiter) for delimiter in delimiters)


def get_test_words(test_node: Node) -> list[Node]:
    """Return the word nodes of `test_node`, a `[ ... ]` expression that bash runs as a command."""
    words, pending_nodes = [], [test_node]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is test_node or node.type in ("unary_expression", "binary_expression"):
            pending_nodes += reversed(node.children)
        else:
            words.append(node)
    return words


def _is_misparsed_node(node: Node, children: list[Node], source: bytes) -> bool:
    node_type = node.type
    if node_type == "comment":
        return source[max(node.start_byte - 1, 0)] not in b"# \t\n;&|"
    if node_type in _QUOTED_NODES:  # Inside "${x:-'...'}", single quotes are literal characters.
        return bool(re.search(rb"[`(]", node.text or b"")) and _is_in_expansion(node)
    if (
        node_type == "variable_assignment"
        and source[node.start_byte : node.start_byte + 1].isdigit()
    ):
        return True
    if node_type == "test_command" and _is_misparsed_test(node):
        return True
    if node_type == "``" or (
        node_type == "command_substitution" and _has_ambiguous_backticks(node)
    ):
        return True
    if node_type == "heredoc_redirect" and _has_heredoc_end_mismatch(children, source):
        return True
    if not children:
        if node_type == "word" and re.search(rb"[ \t\n]", re.sub(rb"\\.", b"", node.text or b"")):
            return not _is_in_expansion(node) or _has_substitution(node.text)
        return node.is_named and _has_substitution(node.text)
    offsets = [
        node.start_byte,
        *(offset for child in children for offset in child.byte_range),
        node.end_byte,
    ]
    unparsed_segments = [
        source[start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True)
    ]
    if node_type in _INTERPOLATED_NODES:
        return any(map(_has_substitution, unparsed_segments))
    whitespace = (
        b""
        if node_type in _SINGLE_WORD_NODES
        else b" \t"
        if node_type in _SINGLE_LINE_NODES
        else b" \t\n"
    )
    return any(_has_skipped_text(segment, whitespace) for segment in unparsed_segments if segment)


def _has_skipped_text(segment: bytes, whitespace: bytes) -> bool:
    remainder = segment.replace(b"\\\n", b"")
    return not remainder or bool(remainder.strip(whitespace))


def _has_substitution(text: bytes | None) -> bool:
    if not text or (b"`" not in text and b"(" not in text):
        return False
    return bool(re.search(rb"`|\$\(", re.sub(rb"(?s)\\.", b"", text)))


def _is_in_expansion(node: Node) -> bool:
    parent = node.parent
    if parent and parent.type == "concatenation":
        parent = parent.parent
    return bool(parent and parent.type == "expansion")


def _is_misparsed_test(node: Node) -> bool:
    """Return whether bash parses `node` differently: in `[ ]`, `|` and `>` remain operators."""
    if re.match(rb"\[\[\s", text := node.text or b""):
        return False
    operators = "".join(word.type for word in get_test_words(node) if not word.is_named)
    return not text.startswith(b"[ ") or b"\n" in text or bool(re.search("[|&;<>]", operators))


def _has_ambiguous_backticks(node: Node) -> bool:
    text = node.text or b""
    return text.endswith(b"`") and (b"\\" in text or text.count(b"`") != 2 or text[:1] == b"$")


def _has_heredoc_end_mismatch(children: list[Node], source: bytes) -> bool:
    """Return whether the heredoc in `children` ends elsewhere than bash would end it in `source`.

    bash ends a heredoc at the first line that equals the delimiter.
    """
    nodes_by_type = {child.type: child for child in children}
    if "heredoc_start" not in nodes_by_type or "heredoc_end" not in nodes_by_type:
        return True
    start_node, end_node = nodes_by_type["heredoc_start"], nodes_by_type["heredoc_end"]
    delimiter = re.sub(rb"['\"\\]", b"", start_node.text or b"")
    line_pattern = (
        rb"\n" + (rb"\t*" if "<<-" in nodes_by_type else b"") + re.escape(delimiter) + rb"(?=\n|\Z)"
    )
    terminator = re.compile(line_pattern).search(source, start_node.end_byte)
    return (
        not terminator
        or terminator.end() != end_node.end_byte
        or bool(re.search(rb"[;&|<>()]", delimiter))
    )
