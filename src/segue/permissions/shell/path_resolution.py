"""Resolution of a command's path operands to file system paths."""

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import islice

from segue.permissions.shell.syntax import PathOperand, get_absolute_path

_STREAMS = ("/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr")
_MAX_GLOBS, _MAX_WILDCARD_DEPTH, _MAX_MATCHES = 64, 3, 2000


def resolve_operands(operands: Iterable[PathOperand], *, must_exist: bool = False) -> list[str]:
    """Return the real paths of `operands`, without expanding globs."""
    return [
        os.path.realpath(path)
        for path in _get_absolute_paths(operands)
        if not must_exist or os.path.exists(path)
    ]


def resolve_globs(operands: Iterable[PathOperand]) -> Iterator[str]:
    """Return the real path of each glob in `operands` and of up to `_MAX_MATCHES` matches each."""
    return map(os.path.realpath, dict.fromkeys(_expand_globs(operands)))


def list_candidate_paths(operands: list[PathOperand]) -> list[str]:
    """Return the paths and glob matches of `operands`, without resolving symbolic links."""
    return list(dict.fromkeys([*_get_absolute_paths(operands), *_expand_globs(operands)]))


def _get_absolute_paths(operands: Iterable[PathOperand]) -> list[str]:
    paths = dict.fromkeys(
        get_absolute_path(word, directory) for word, directory in _iter_variants(operands)
    )
    return [path for path in paths if path and path not in _STREAMS]


def _expand_globs(operands: Iterable[PathOperand]) -> Iterator[str]:
    globs = dict.fromkeys(
        operand for operand in _iter_variants(operands) if operand[0].kind == "glob"
    )
    for index, (word, directory) in enumerate(globs):
        if pattern := get_absolute_path(word, directory):
            yield pattern
            wildcard_depth = sum(map(glob.has_magic, word.text.split("/")))
            if index < _MAX_GLOBS and wildcard_depth <= _MAX_WILDCARD_DEPTH:
                for name in islice(glob.iglob(word.text, root_dir=directory), _MAX_MATCHES):
                    yield os.path.join(directory or "", name)


def _iter_variants(operands: Iterable[PathOperand]) -> Iterator[PathOperand]:
    return ((variant, directory) for word, directory in operands for variant in word.variants)
