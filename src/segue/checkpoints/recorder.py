"""Synchronous recording of one turn's changes. All state for crash recovery is persisted."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing

from msgspec import structs

from segue.checkpoints import session_lock, turn_counter
from segue.checkpoints.changes import UNFINISHED, ActivitySpan, FileChange, SnapshotComparison
from segue.checkpoints.database import CheckpointDatabase, TurnRecord
from segue.checkpoints.file_state import (
    ABSENT,
    MIB,
    FileState,
    SnapshotEntry,
    read_entry,
    read_file_clock,
    read_signature,
)
from segue.checkpoints.move_detection import MoveDetector
from segue.checkpoints.snapshot import (
    MAX_SNAPSHOT_BYTES,
    SnapshotLimitError,
    WorkspaceScanner,
    WorkspaceSnapshot,
    list_tracked_ignored_paths,
)
from segue.core.actions import FileWrite

_MAX_TURN_BYTES = 2 * MAX_SNAPSHOT_BYTES
_TURNS_BETWEEN_COLLECTIONS = 50


class TurnRecorder:
    def __init__(self, home_directory: str, database: CheckpointDatabase, turn: TurnRecord) -> None:
        self._home_directory = home_directory
        self._database = database
        self._turn = turn
        self.snapshot = database.load_snapshot(turn) if turn.scan_time else None
        self.has_unscanned_commands = turn.scan_time > 0

    def _store_content(self, content: bytes) -> bytes:
        return self._database.store_content(self._turn, content)

    def record_coverage_gap(self, coverage_gap: str) -> None:
        self._database.record_coverage_gap(self._turn, coverage_gap)

    def begin_command(self) -> None:
        self._database.open_span(self._turn.session, self._turn.directory, self._turn)
        self.has_unscanned_commands = True

    def end_command(self, end_time: int) -> None:
        self._database.close_spans(self._turn.session, end_time)

    def begin_writes(self, paths: Iterable[str]) -> list[FileChange]:
        """Save the current state of `paths` and record their missing parent directories."""
        entries: dict[str, SnapshotEntry] = {}
        for path in paths:
            entries[path] = read_entry(path, self._store_content)
            while not os.path.lexists(path := os.path.dirname(path)):
                entries[path] = SnapshotEntry(ABSENT)
        changes = [
            FileChange(os.fsencode(path), entry.state, UNFINISHED, "tool", entry.shared_inode)
            for path, entry in entries.items()
        ]
        with self._database.open_transaction():
            self._database.add_changes(self._turn, changes)
            for path in entries:
                self._database.open_span(self._turn.session, path)
        return changes

    def end_writes(self, end_time: int, writes: Mapping[str, FileWrite | None]) -> None:
        """Complete the pending changes from `writes`, reading unreported paths from disk."""
        finished_changes: dict[int, FileChange | None] = {}
        for row_id, change in self._database.load_changes(
            self._turn, should_skip_scanned=True
        ).items():
            if change.after == UNFINISHED and change.path in writes:
                write = writes[change.path]
                finished_changes[row_id] = self._apply_write(change, write) if write else None
            elif change.after == UNFINISHED:
                entry = read_entry(change.path, self._store_content)
                is_changed_after_call = (
                    entry.state.digest and entry.signature and entry.signature[3] > end_time
                )
                updated_change = structs.replace(
                    change, after=entry.state, author="other" if is_changed_after_call else "tool"
                )
                finished_changes[row_id] = (
                    updated_change
                    if updated_change.uncovered_reason or updated_change.before != entry.state
                    else None
                )
        with self._database.open_transaction():
            for row_id, finished_change in finished_changes.items():
                self._database.replace_change(row_id, finished_change)
            self._database.close_spans(self._turn.session, end_time)

    def _apply_write(self, change: FileChange, write: FileWrite) -> FileChange | None:
        old_state, new_state = (
            ABSENT
            if content is None
            else FileState("file", write.mode, self._store_content(content))
            for content in (write.before, write.after)
        )
        return (
            structs.replace(change, before=old_state, after=new_state)
            if old_state != new_state
            else None
        )

    def update_snapshot(self, check_cancellation: Callable[[], None] = lambda: None) -> None:
        """Rescan the workspace and record the changes of the commands since the last scan.

        `check_cancellation` is called for each entry, and can raise to abort the scan.
        """
        old_snapshot, self.snapshot = self.snapshot, None
        try:
            self.snapshot = (
                self._refresh_snapshot(old_snapshot, check_cancellation)
                if old_snapshot
                else self._take_initial_snapshot(check_cancellation)
            )
        except BaseException:
            self._database.drop_snapshot(self._turn.directory, self._turn)
            raise
        self.has_unscanned_commands = False

    def _take_initial_snapshot(self, check_cancellation: Callable[[], None]) -> WorkspaceSnapshot:
        tracked_paths = list_tracked_ignored_paths(self._turn.directory)
        new_snapshot = self._scan_workspace(
            self._database.copy_cached_snapshot(self._turn), tracked_paths, check_cancellation
        )
        self._save_snapshot(new_snapshot, [])
        return new_snapshot

    def _refresh_snapshot(
        self, old_snapshot: WorkspaceSnapshot, check_cancellation: Callable[[], None]
    ) -> WorkspaceSnapshot:
        for change in self._database.load_changes(self._turn, should_skip_scanned=True).values():
            old_snapshot.entries[change.path] = SnapshotEntry(
                change.after, old_snapshot.get_entry(change.path).signature
            )
        now = read_file_clock()
        if old_snapshot.is_current():
            old_snapshot.timestamp = now
            with self._database.open_transaction():
                self._database.mark_turn_scanned(self._turn, now)
            return old_snapshot
        initial_states = {
            change.path: change.before
            for change in reversed(self._database.load_changes(self._turn).values())
        }
        # A covered path stays covered for the whole turn, even if the ignore rules change.
        states = [
            *initial_states.items(),
            *((path, entry.state) for path, entry in old_snapshot.entries.items()),
        ]
        tracked_paths = {path for path, state in states if state.kind not in ("absent", "unknown")}
        new_snapshot = self._scan_workspace(old_snapshot, tracked_paths, check_cancellation)
        self._save_snapshot(
            new_snapshot, self._compare_snapshots(old_snapshot, new_snapshot, initial_states)
        )
        return new_snapshot

    def _compare_snapshots(
        self,
        old_snapshot: WorkspaceSnapshot,
        new_snapshot: WorkspaceSnapshot,
        initial_states: dict[str, FileState],
    ) -> list[FileChange]:
        if not (command_spans := self._database.list_unscanned_command_spans(self._turn)):
            return []
        comparison = SnapshotComparison(
            old_snapshot,
            new_snapshot,
            command_spans,
            self._list_foreign_spans(old_snapshot.timestamp),
        )
        return list(
            comparison.iter_changes(
                MoveDetector(
                    old_snapshot, new_snapshot, initial_states, self._turn.start_time
                ).get_initial_state
            )
        )

    def _scan_workspace(
        self,
        previous_snapshot: WorkspaceSnapshot | None,
        tracked_paths: set[str],
        check_cancellation: Callable[[], None],
    ) -> WorkspaceSnapshot:
        if self._database.stored_bytes > _MAX_TURN_BYTES:
            raise SnapshotLimitError(
                f"the checkpoints of this turn exceed {_MAX_TURN_BYTES // MIB:,} MiB"
            )
        scanner = WorkspaceScanner(
            self._turn.directory, self._turn.project, self._home_directory, check_cancellation
        )
        snapshot = scanner.take_snapshot(previous_snapshot, tracked_paths, self._store_content)
        # A file that a file tool wrote is tracked even if ignored or outside the workspace.
        for path in {
            change.path
            for change in self._database.load_changes(self._turn).values()
            if change.author == "tool"
        }:
            if snapshot.get_entry(path).state.kind == "unknown" and not os.path.isdir(path):
                entry = previous_snapshot.entries.get(path) if previous_snapshot else None
                if not (entry and entry.is_stable and entry.signature == read_signature(path)):
                    entry = read_entry(path, self._store_content)
                snapshot.entries[path] = entry
        return snapshot

    def _save_snapshot(self, snapshot: WorkspaceSnapshot, changes: list[FileChange]) -> None:
        with self._database.open_transaction():
            self._database.add_changes(self._turn, changes)
            self._database.save_snapshot(self._turn, snapshot)
            self._database.mark_turn_scanned(self._turn, snapshot.timestamp)

    def _list_foreign_spans(self, start_time: int) -> list[ActivitySpan]:
        spans = self._database.list_foreign_spans(self._turn.session, start_time)
        return [
            span
            for span in spans
            if span.end_time or session_lock.is_lock_held(self._home_directory, span.session)
        ]

    def close(self) -> None:
        turn_counter.increment_count(
            self._home_directory, self._turn.session, self._database.close_turn(self._turn)
        )
        if self._turn.id % _TURNS_BETWEEN_COLLECTIONS == 0:
            self._database.collect_garbage()


def finish_open_turns(home_directory: str, database: CheckpointDatabase, session_key: str) -> None:
    """Close the turns of `session_key` that a killed process left open in `database`.

    The caller must hold the `SessionLock`.
    """
    exit_time = session_lock.get_holder_exit_time(home_directory, session_key)
    database.close_spans(session_key, exit_time)
    for turn in database.list_turns(session_key):
        if turn.is_open:
            recorder = TurnRecorder(home_directory, database, turn)
            recorder.end_writes(exit_time, {})
            try:
                if recorder.snapshot:
                    recorder.update_snapshot()
            except SnapshotLimitError as error:
                recorder.record_coverage_gap(error.coverage_gap)
            recorder.close()


def recover_session(home_directory: str, session_key: str) -> None:
    """Finish the open turns of `session_key`. This is the entry point of the watchdog process."""
    with closing(CheckpointDatabase(home_directory)) as database:
        finish_open_turns(home_directory, database, session_key)
