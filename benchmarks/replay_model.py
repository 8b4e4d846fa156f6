"""The scripted model: it takes a fix's steps, and reads again where a result lacks needed lines."""

import re
from collections.abc import Generator, Sequence
from pathlib import Path

from replay_calls import CallFactory
from replay_fixes import Fix, Hunk, LineRange, apply_hunks, derive_hunks, merge_ranges, read_lines
from replay_prompts import extract_segments
from wire import Call, Json, Reply

# Yields the calls of one reply, and receives their results.
Rounds = Generator[list[Call], list[str], None]


class ReplayError(Exception):
    """The agent did not do the work, so the run has no token count."""


class ScriptedModel:
    def __init__(self, fix: Fix, cache: Path, calls: CallFactory, *, ranged_only: bool) -> None:
        self.extra_read_count = 0
        self.error: ReplayError | None = None
        self.finished = False
        self._fix, self._cache, self._calls, self._ranged_only = fix, cache, calls, ranged_only
        self._results: list[str] = []
        self._edit_steps = {step["edit"]: step for step in fix.steps if "edit" in step}
        self._rounds = self._take_steps()

    def create_reply(self, body: bytes) -> Reply:
        results = [segment.text for segment in extract_segments(body) if segment.kind == "result"]
        new_results, self._results = results[len(self._results) :], results
        try:
            first, *others = self._rounds.send(new_results) if results else next(self._rounds)
        except StopIteration:
            self.finished = not self.error
        except ReplayError as error:
            self.error = error
        else:
            return Reply(call=first, parallel_calls=tuple(others))
        return Reply(("Done.",))

    def get_expected_files(self) -> dict[str, str]:
        """Return the text that upstream gives each edited file."""
        expected = {}
        for path, step in self._edit_steps.items():
            if "lines" in step:  # the release has other fixes in this file
                lines = apply_hunks(self._read_release(0, path), self._derive_hunks(path))
            else:
                lines = self._read_release(1, path)
            expected[path] = "\n".join(lines) + "\n"
        return expected

    def _take_steps(self) -> Rounds:
        for step in self._fix.steps:
            if "search" in step:
                [result] = yield [self._calls.search_files(step)]
                self._require_match(r"(?m)(^|:)\d+:", result, step)
            elif "read" in step:
                yield from self._read_file(step)
            elif "edit" in step:
                hunks = self._derive_hunks(step["edit"])
                yield from self._read_missing_lines(step["edit"], [h.line_range for h in hunks], "")
                yield self._calls.edit_file(step["edit"], hunks)
            else:
                [result] = yield [self._calls.run_command(step["run"])]
                self._require_match(step["expect"], result + "\n", step)

    def _read_file(self, step: Json) -> Rounds:
        path = step["read"]
        if "lines" in step:
            needed = [tuple(step["lines"])]
            [result] = yield [self._calls.read_file(path, needed[0])]
        else:
            needed = [tuple(line_range) for line_range in step["needs"]]
            if path in self._edit_steps:
                needed += [hunk.line_range for hunk in self._derive_hunks(path)]
            ranges = merge_ranges(needed) if self._ranged_only else [None]
            result, *_ = yield [self._calls.read_file(path, line_range) for line_range in ranges]
        yield from self._read_missing_lines(path, needed, result)

    def _read_missing_lines(self, path: str, needed: Sequence[LineRange], result: str) -> Rounds:
        """Read, in one more round, the `needed` ranges that no result has shown in full."""
        lines = self._read_release(0, path)
        if missing := self._find_missing_ranges(lines, needed):
            ranges = merge_ranges([widen_to_outline(r, result, len(lines)) for r in missing])
            self.extra_read_count += len(ranges)
            yield [self._calls.read_file(path, line_range) for line_range in ranges]
        if missing := self._find_missing_ranges(lines, needed):
            raise ReplayError(f"lines {missing} of {path} did not reach the model")

    def _find_missing_ranges(
        self, lines: list[str], needed: Sequence[LineRange]
    ) -> list[LineRange]:
        return [
            (first, last)
            for first, last in needed
            if not any(contains_lines(result, lines[first - 1 : last]) for result in self._results)
        ]

    def _derive_hunks(self, path: str) -> list[Hunk]:
        old, new = self._read_release(0, path), self._read_release(1, path)
        return derive_hunks(old, new, self._edit_steps[path].get("lines"))

    def _read_release(self, index: int, path: str) -> list[str]:
        return read_lines(self._fix.get_release_directory(self._cache, index) / path)

    def _require_match(self, pattern: str, result: str, step: Json) -> None:
        if not re.search(pattern, result):
            raise ReplayError(f"the result of {step} does not match {pattern!r}: {result[-600:]}")


def contains_lines(result: str, lines: Sequence[str]) -> bool:
    """Whether `result` has `lines` consecutively, with or without line-number prefixes."""
    expected = "\n".join(lines).strip("\n")
    return expected in result or expected in re.sub(r"(?m)^ *\d+[\t:-]", "", result)


def widen_to_outline(line_range: LineRange, result: str, line_count: int) -> LineRange:
    """A model that has only an outline must read from one of its rows to another.

    Without an outline the range is unchanged, which favours an agent that truncates.
    """
    outline = result.partition("\n[Outline of ")[2]
    rows = [int(number) for number in re.findall(r"(?m)^(\d+) ", outline)]
    if not rows:
        return line_range
    first = max((row for row in rows if row <= line_range[0]), default=1)
    last = min((row - 1 for row in rows if row > line_range[1]), default=line_count)
    return first, last
