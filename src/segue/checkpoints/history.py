"""Operations on a session's checkpoints, for `segue undo`, `redo`, `diff` and `prune`."""

import asyncio
import os
import time
from collections.abc import Callable, Container, Iterator
from contextlib import closing, contextmanager
from typing import Literal, NamedTuple, TypeVar

from msgspec import DecodeError, structs

from segue.checkpoints import turn_counter
from segue.checkpoints.changes import FileChange, compute_net_changes, merge_consecutive_changes
from segue.checkpoints.database import (
    STORAGE_ERRORS,
    CheckpointDatabase,
    TurnRecord,
    get_database_path,
)
from segue.checkpoints.file_state import ABSENT, SECOND
from segue.checkpoints.recorder import finish_open_turns
from segue.checkpoints.report import FileRestoreReport, RestoreReport
from segue.checkpoints.session_lock import SessionLock, has_lock_file, is_lock_held
from segue.core.errors import SegueError, StoreError, UsageError
from segue.core.text import replace_surrogates
from segue.host.paths import is_within

T = TypeVar("T")
RestoreOperation = Literal["undo", "redo"]

_COMMAND_COVERAGE_GAP = (
    "anything that commands did to ignored or very large files, to git's own data"
    " or outside the workspace"
)


class NoTurnError(SegueError):
    """The session has no turn to undo or redo."""


class CheckpointSummary(NamedTuple):
    turn: int
    label: str
    time: float  # A Unix timestamp in seconds.
    file_count: int
    is_undone: bool


class CheckpointHistory:
    """Lists, reverts, reapplies and prunes the recorded turns of one session."""

    def __init__(self, home_directory: str, session_key: str, directory: str) -> None:
        self._home_directory = home_directory
        self._session_key = session_key
        self._directory = directory

    async def undo_turn(self, dry_run: bool = False) -> RestoreReport:
        """Revert the turn that was most recently run or redone. With `dry_run`, only report."""
        return await self._run_locked(
            lambda database: self._restore_turn(database, "undo", dry_run)
        )

    async def redo_turn(self) -> RestoreReport:
        """Reapply the turn that was most recently undone."""
        return await self._run_locked(lambda database: self._restore_turn(database, "redo", False))

    async def get_diff(self) -> str:
        """Return a unified diff of all turns that are not undone."""
        return await asyncio.to_thread(self._build_diff)

    def list_turns(self) -> list[CheckpointSummary]:
        """Return a summary of each turn that changed files, oldest first."""
        with _open_database(self._home_directory) as database:
            return [
                CheckpointSummary(
                    turn_record.number,
                    turn_record.label,
                    turn_record.start_time / SECOND,
                    _count_files(changes),
                    turn_record.is_undone,
                )
                for turn_record in sorted(
                    database.list_turns(self._session_key), key=lambda turn: turn.id
                )
                if (changes := _load_net_changes(database, turn_record)) or turn_record.coverage_gap
            ]

    async def prune_turns(self, keep_count: int) -> int:
        """Delete all but the last `keep_count` turns' checkpoints; return the deleted count."""
        if keep_count < 0:
            raise UsageError(f"keep_count must be at least 0, got {keep_count}.")
        return await self._run_locked(lambda database: self._delete_old_turns(database, keep_count))

    async def relocate_workspace(self, project_root: str, directory: str) -> None:
        """Rewrite recorded paths for a workspace that moved to `directory` in `project_root`."""
        if await asyncio.to_thread(self._has_stored_state):
            await self._run_locked(
                lambda database: self._relocate_turns(database, project_root, directory)
            )

    def _relocate_turns(
        self, database: CheckpointDatabase, project_root: str, directory: str
    ) -> None:
        with database.open_transaction():
            for turn in database.list_turns(self._session_key):
                if turn.directory != self._directory:
                    continue
                database.relocate_turn(turn, project_root, directory)
                for row_id, change in database.load_changes(turn).items():
                    if is_within(change.path, turn.directory):
                        path = os.fsencode(directory + change.path.removeprefix(turn.directory))
                        database.replace_change(row_id, structs.replace(change, raw_path=path))
            database.drop_snapshot(self._directory)

    def count_lost_turns(self) -> int | None:
        """Return the number of turns whose checkpoints are missing, or None if none was tracked."""
        if (
            expected_count := turn_counter.read_count(self._home_directory, self._session_key)
        ) is None:
            return None
        with _open_database(self._home_directory) as database:
            return max(0, expected_count - len(database.list_turns(self._session_key)))

    async def delete_checkpoints(self) -> None:
        if await asyncio.to_thread(self._has_stored_state):
            await self.prune_turns(0)

    def _has_stored_state(self) -> bool:
        if not os.path.exists(get_database_path(self._home_directory)):
            return False
        with _open_database(self._home_directory) as database:
            return bool(database.list_turns(self._session_key)) or has_lock_file(
                self._home_directory, self._session_key
            )

    async def _run_locked(self, callback: Callable[[CheckpointDatabase], T]) -> T:
        def invoke_callback() -> T:
            with (
                _open_database(self._home_directory) as database,
                closing(SessionLock(self._home_directory, self._session_key)),
            ):
                finish_open_turns(self._home_directory, database, self._session_key)
                return callback(database)

        return await asyncio.to_thread(invoke_callback)

    def _restore_turn(
        self, database: CheckpointDatabase, operation: RestoreOperation, dry_run: bool
    ) -> RestoreReport:
        from segue.checkpoints.restore import FileRestorer

        turn, changes = self._find_next_turn(database, operation)
        if not os.path.isdir(turn.directory) and all(
            change.path != turn.directory for change in changes
        ):
            raise SegueError(
                f"The turn's directory {turn.directory} no longer exists. Restore it, "
                "or move the session with `segue --resume ID --project DIR`."
            )
        if operation == "redo":
            changes = [
                structs.replace(change, before=change.after, after=change.before)
                for change in changes
            ]
        restorable_changes = [
            change for change in changes if change.author != "other" and not change.uncovered_reason
        ]
        restorer = FileRestorer(
            restorable_changes, database.read_content, is_resumed=turn.is_restoring
        )
        if not dry_run:
            database.begin_restore(turn)
            with database.open_transaction():
                for change in restorable_changes:
                    database.open_span(self._session_key, change.path)
            restorer.run()
            database.close_spans(self._session_key, time.time_ns())
            if not restorer.is_incomplete:
                database.end_restore(turn, is_undone=operation == "undo")
        coverage_gaps = (turn.coverage_gap, _COMMAND_COVERAGE_GAP if turn.has_run_commands else "")
        return RestoreReport(
            verb=operation,
            turn=turn.number,
            label=turn.label,
            is_dry_run=dry_run,
            files=tuple(
                self._build_file_report(change, restorer.skip_reasons.get(change.path, ""))
                for change in changes
            ),
            not_covered=tuple(filter(None, coverage_gaps)),
            problem=restorer.problem,
        )

    def _find_next_turn(
        self, database: CheckpointDatabase, operation: RestoreOperation
    ) -> tuple[TurnRecord, list[FileChange]]:
        for turn in reversed(database.list_turns(self._session_key)):
            if _can_restore(database, turn, operation):
                return turn, _load_net_changes(database, turn)
        raise NoTurnError(f"There is nothing to {operation} in this session.")

    def _build_file_report(self, change: FileChange, skip_reason: str) -> FileRestoreReport:
        name, is_time_attributed = self._format_path(change), change.author == "command"
        if change.author == "other":
            return FileRestoreReport(name, "left", detail="may be your change or another session's")
        if change.uncovered_reason:
            return FileRestoreReport(name, "not covered", detail=change.uncovered_reason)
        if skip_reason:
            return FileRestoreReport(name, "left", is_time_attributed, skip_reason)
        detail = "only back to another edit made during the turn" if change.is_partial else ""
        outcome: Literal["removed", "restored"] = (
            "removed" if change.before == ABSENT else "restored"
        )
        return FileRestoreReport(name, outcome, is_time_attributed, detail)

    def _format_path(self, change: FileChange) -> str:
        path = change.path
        name = os.path.relpath(path, self._directory) if is_within(path, self._directory) else path
        return name + "/" if _is_directory(change) else name

    def _build_diff(self) -> str:
        from segue.checkpoints.diff import format_change

        with _open_database(self._home_directory) as database:
            if not is_lock_held(self._home_directory, self._session_key):
                with closing(SessionLock(self._home_directory, self._session_key)):
                    finish_open_turns(self._home_directory, database, self._session_key)
            turns = [turn for turn in database.list_turns(self._session_key) if not turn.is_undone]
            lines = [
                f"Not covered: {gap}.\n"
                for gap in {turn.coverage_gap: None for turn in turns if turn.coverage_gap}
            ]
            for change in merge_consecutive_changes(
                change for turn in turns for change in database.load_changes(turn).values()
            ):
                name = self._format_path(change).replace("\n", "\\n")
                lines += format_change(change, name, database.read_content)
        return replace_surrogates("".join(lines))

    def _delete_old_turns(self, database: CheckpointDatabase, keep_count: int) -> int:
        turns = sorted(database.list_turns(self._session_key), key=lambda turn: turn.id)
        reportable_turns = [
            turn for turn in turns if turn.coverage_gap or _can_have_changes(database, turn)
        ]
        retained_turns = reportable_turns[-keep_count:] if keep_count else []
        database.drop_turns(turn for turn in turns if turn not in retained_turns)
        turn_counter.write_count(self._home_directory, self._session_key, len(retained_turns))
        if not keep_count:
            for directory in {self._directory, *(turn.directory for turn in turns)}:
                database.drop_snapshot(directory)
        database.collect_garbage()
        return len(reportable_turns) - len(retained_turns)


def find_next_session(
    home_directory: str, project_root: str, session_ids: Container[str], operation: RestoreOperation
) -> str | None:
    """Return the session in `session_ids` whose turn is next for `operation`, or None."""
    with _open_database(home_directory) as database:
        for turn in reversed(database.list_project_turns(project_root)):
            is_pending = turn.is_open and operation == "undo"  # Its changes may be unrecorded.
            if turn.session in session_ids and (
                is_pending or _can_restore(database, turn, operation)
            ):
                return turn.session
    return None


@contextmanager
def _open_database(home_directory: str) -> Iterator[CheckpointDatabase]:
    try:
        with closing(CheckpointDatabase(home_directory)) as database:
            yield database
    except STORAGE_ERRORS as error:
        raise StoreError(
            f"Cannot use checkpoint database {get_database_path(home_directory)}: {error}."
        ) from error


def _can_restore(
    database: CheckpointDatabase, turn: TurnRecord, operation: RestoreOperation
) -> bool:
    return (turn.is_restoring or turn.is_undone == (operation == "redo")) and bool(
        turn.coverage_gap or _load_net_changes(database, turn)
    )


def _load_net_changes(database: CheckpointDatabase, turn: TurnRecord) -> list[FileChange]:
    return compute_net_changes(database.load_changes(turn).values())


def _can_have_changes(database: CheckpointDatabase, turn: TurnRecord) -> bool:
    """Return whether `turn` has changes or a corrupt row, which pruning must also remove."""
    try:
        return bool(_load_net_changes(database, turn))
    except DecodeError:
        return True


def _is_directory(change: FileChange) -> bool:
    return {change.before.kind, change.after.kind} <= {"folder", "absent"}


def _count_files(changes: list[FileChange]) -> int:
    return sum(change.author != "other" and not _is_directory(change) for change in changes)
