"""Matching of file names that render identically but differ in code points."""

import os

from segue.host.paths import is_valid_path

_ASCII_EQUIVALENTS = {
    **dict.fromkeys((0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000), " "),
    **dict.fromkeys((0x2018, 0x2019, 0x02BC), "'"),
    **dict.fromkeys((0x201C, 0x201D), '"'),
    **dict.fromkeys((*range(0x2010, 0x2014), 0x2212), "-"),
    # Zero-width and bidirectional control characters.
    **dict.fromkeys((0xAD, 0x200B, 0x200E, 0x200F, *range(0x202A, 0x202F), 0x2060, 0xFEFF), ""),
}


def normalize_name(name: str) -> str:
    """Convert `name` to NFC, with ASCII spaces, quotes and hyphens. Case is preserved."""
    if name.isascii():
        return name
    from unicodedata import normalize

    return normalize("NFC", name.translate(_ASCII_EQUIVALENTS))


def match_lookalike_path(directory: str, path: str) -> str:
    """Replace each missing component of `path` with the one entry that normalizes to the same name.

    A relative `path` starts at `directory` and stays relative. Symbolic links are not resolved.
    """
    if not is_valid_path(path):
        return path
    components = path.split(os.sep)
    for index, name in enumerate(components):
        prefix = os.sep.join(components[: index + 1])
        candidate = os.path.join(directory, os.path.expanduser(prefix))
        if os.path.lexists(candidate):
            continue
        try:
            entries = os.listdir(os.path.dirname(candidate))
        except (OSError, UnicodeError):
            break
        normalized_name = normalize_name(name)
        matches = [entry for entry in entries if normalize_name(entry) == normalized_name]
        if len(matches) != 1:
            break
        components[index] = matches[0]
    return os.sep.join(components)
