"""Glob matching on relative paths, with `*`, `?`, `[a-z]`, `{a,b}` and `**`."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice

from segue.core.errors import ToolError

_MAX_LENGTH = 1000
_MAX_ALTERNATIVES = 64


class Glob:
    """A compiled glob. A pattern without a slash matches the base name at any depth."""

    def __init__(self, pattern: str) -> None:
        if len(pattern) > _MAX_LENGTH:
            raise ToolError(
                f"The glob has {len(pattern):,} characters; the limit is {_MAX_LENGTH:,}."
            )
        expanded_patterns = list(islice(expand_braces(pattern or "*"), _MAX_ALTERNATIVES + 1))
        if len(expanded_patterns) > _MAX_ALTERNATIVES:
            raise ToolError(
                f"The glob {pattern!r} expands to over {_MAX_ALTERNATIVES} alternatives."
            )
        self._alternatives = list(map(_split_segments, expanded_patterns))

    @property
    def name_patterns(self) -> list[str]:
        """Base-name patterns that cover every match, or [] unless ripgrep and git agree on them."""
        names = [segments[-1] for segments in self._alternatives]
        is_portable = all(
            re.fullmatch(r"(?a)[\w*.-]+", name) and "**" not in name for name in names
        )
        return names if is_portable and "*" not in names else []

    def matches_path(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        for segments in self._alternatives:
            if _matches_segment(name, segments[-1]) and _matches_segments(
                segments, path.split("/")
            ):
                return True
        return False


def expand_braces(pattern: str) -> Iterator[str]:
    """Yield each brace expansion of `pattern`. The count can be exponential in `len(pattern)`."""
    pending_patterns = [pattern]
    while pending_patterns:
        candidate = pending_patterns.pop()
        if brace_match := re.search(r"\{([^{},]*,[^{}]*)\}", candidate):
            head, tail = candidate[: brace_match.start()], candidate[brace_match.end() :]
            pending_patterns += [
                head + alternative + tail for alternative in reversed(brace_match[1].split(","))
            ]
        else:
            yield candidate


def _split_segments(pattern: str) -> list[str]:
    if pattern.startswith(("/", "~/", "../")):
        raise ToolError(f"The glob {pattern!r} must be relative. Pass the directory as `path`.")
    if "/" not in pattern:
        return ["**", pattern]
    *directories, name = pattern.removeprefix("./").split("/")
    return [*directories, "**", "*"] if name in ("", "**") else [*directories, name]


def _matches_segment(name: str, segment: str) -> bool:
    """Return whether `name` matches `segment`. Brackets also match literally, as in `[id].tsx`."""
    return fnmatchcase(name, segment) or (
        "[" in segment and fnmatchcase(name, segment.replace("[", "[[]"))
    )


def _matches_segments(segments: list[str], names: list[str]) -> bool:
    consumed_counts = [0]  # possible numbers of names consumed by the preceding segments
    for segment in segments:
        if segment == "**":
            consumed_counts = list(range(consumed_counts[0], len(names)))
        else:
            consumed_counts = [
                n + 1
                for n in consumed_counts
                if n < len(names) and _matches_segment(names[n], segment)
            ]
        if not consumed_counts:
            return False
    return consumed_counts[-1] == len(names)
