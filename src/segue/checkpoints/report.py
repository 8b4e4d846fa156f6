"""The result of an undo or redo, and its text format."""

from typing import Literal

from msgspec import Struct

from segue.core.text import escape_control_characters, replace_surrogates, truncate_to_line

RestoreOutcome = Literal["restored", "removed", "left", "not covered"]

_DRY_RUN_VERBS = {"restored": "restore", "removed": "remove", "left": "leave"}


class FileRestoreReport(Struct, frozen=True):
    path: str  # Relative if inside the workspace. A directory ends in a slash.
    outcome: RestoreOutcome
    is_attributed_by_time: bool = False  # True if attributed to a command by timestamp.
    detail: str = ""


class RestoreReport(Struct, frozen=True, kw_only=True):
    verb: Literal["undo", "redo"]
    turn: int
    label: str
    is_dry_run: bool
    files: tuple[FileRestoreReport, ...]
    not_covered: tuple[str, ...]  # Coverage gaps in addition to those in `files`.
    problem: str = ""  # Why the operation is incomplete, if it is.

    def format_lines(self, max_files: int | None = None) -> list[str]:
        """Return the report as terminal-safe lines.

        If there are more than `max_files` files, those that were not restored are listed first.
        """
        verb = f"Would {self.verb}" if self.is_dry_run else f"{self.verb[:2].title()}did"
        files = list(self.files)
        if max_files and len(files) > max_files:
            files = sorted(files, key=lambda file: file.outcome in ("restored", "removed"))[
                :max_files
            ]
        lines = [f'{verb} the turn "{truncate_to_line(self.label, 60)}":']
        lines += [self._format_file(file) for file in files] or ["  no file to change"]
        if omitted_count := len(self.files) - len(files):
            lines.append(f"  and {omitted_count:,} more")
        lines += [f"Not covered: {text}." for text in self.not_covered]
        lines += filter(None, [self.problem])
        return [
            escape_control_characters(replace_surrogates(line).replace("\n", "\\n"))
            for line in lines
        ]

    def _format_file(self, file: FileRestoreReport) -> str:
        outcome = (
            _DRY_RUN_VERBS.get(file.outcome, file.outcome) if self.is_dry_run else file.outcome
        )
        notes = "; ".join(
            filter(None, ("by time" if file.is_attributed_by_time else "", file.detail))
        )
        return f"  {outcome:<11} {file.path}" + (f" ({notes})" if notes else "")
