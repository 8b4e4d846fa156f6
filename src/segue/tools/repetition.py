"""Detection of tool call loops: repeated calls with identical results."""

import hashlib
import re
from collections import Counter

import msgspec

from segue.core.events import ToolStarted
from segue.core.messages import ToolResult

WARNING_COUNT = 3
STOP_COUNT = 5

_DURATION_PATTERN = r"(?<![\d.])\d++(?:\.\d++)? ?(?:ms|s|secs?|seconds)\b"
_TAIL_LENGTH = 2000  # Test runners print their duration within this many final characters.


class RepetitionDetector:
    """Counts identical (call, result) pairs since the most recent new pair of the turn.

    A new pair resets the counts. Rerunning a failing test after each of several edits is therefore
    not a repetition, while a cycle of any length is.
    """

    def __init__(self) -> None:
        self._turn_digests: set[bytes] = set()
        self._counts: Counter[bytes] = Counter()
        self._round_digests: set[bytes] = set()
        self._round_has_progress = False
        self.is_looping = False

    def begin_round(self) -> None:
        self._round_digests, self._round_has_progress, self.is_looping = set(), False, False

    def record_progress(self) -> None:
        self._counts.clear()
        self._round_has_progress, self.is_looping = True, False

    def record_call(self, call: ToolStarted, result: ToolResult) -> str | None:
        """Count `call` with `result`, and return a warning if the count reaches `WARNING_COUNT`."""
        digest = _compute_digest(call, result)
        if digest not in self._turn_digests:
            self._turn_digests.add(digest)
            self.record_progress()
        if (
            digest in self._round_digests
        ):  # Duplicates within one reply were issued before any result.
            return None
        self._round_digests.add(digest)
        self._counts[digest] += 1
        count = self._counts[digest]
        self.is_looping = not self._round_has_progress and (self.is_looping or count >= STOP_COUNT)
        if count < WARNING_COUNT:
            return None
        return (
            f"[You made this call {count} times with the same result. Do not repeat it: "
            "try something else, or answer the user.]"
        )


def _compute_digest(call: ToolStarted, result: ToolResult) -> bytes:
    text = result.text
    text = text[:-_TAIL_LENGTH] + re.sub(_DURATION_PATTERN, "", text[-_TAIL_LENGTH:])
    fields = [call.name, call.arguments, text, result.images]
    return hashlib.sha1(msgspec.json.encode(fields, order="sorted"), usedforsecurity=False).digest()
