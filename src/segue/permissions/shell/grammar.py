"""Parsing with tree-sitter's bash grammar, under CPU time and memory limits."""

import time
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from segue.core.errors import PermissionDeniedError

# A pipeline that ends in a syntax error allocates quadratic memory in one uninterruptible step.
_MAX_PIPES = 2000
# Error recovery takes time quadratic in the source length.
_MAX_UNTIMED_BYTES = 1024
_MAX_CPU_SECONDS = 0.2


def parse_syntax_tree(source: bytes) -> Node:
    if len(source) > _MAX_UNTIMED_BYTES and not _can_parse_within_limits(source):
        raise PermissionDeniedError(
            f"The command exceeds the parser's limit of {_MAX_CPU_SECONDS} CPU seconds or "
            f"{_MAX_PIPES:,} `|` characters. Split it, and write long content with a file tool."
        )
    return Parser(_load_language()).parse(source).root_node


def _can_parse_within_limits(source: bytes) -> bool:
    """Return whether `source` has at most `_MAX_PIPES` pipes and parses within `_MAX_CPU_SECONDS`.

    The input is chunked, because tree-sitter cannot otherwise cancel a parse.
    """
    if source.count(b"|") > _MAX_PIPES:
        return False
    deadline = time.thread_time() + _MAX_CPU_SECONDS
    try:
        Parser(_load_language()).parse(
            lambda offset, _: source[offset : offset + 4096],
            progress_callback=lambda *_: time.thread_time() > deadline,
        )
    except ValueError:
        return False
    return True


@cache
def _load_language() -> Language:
    return Language(tree_sitter_bash.language())
