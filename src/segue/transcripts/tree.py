"""Selects the active branch of a transcript whose records reference their parents."""

import contextlib
import itertools
from collections.abc import Iterator

from segue.core.messages import Json
from segue.store.database import Database
from segue.transcripts.jsonl_reader import JsonLinesReader, open_transcript

_SCHEMA_STATEMENTS = (
    "CREATE TABLE nodes"
    " (byte_offset INTEGER PRIMARY KEY, id TEXT UNIQUE, parent_id TEXT, group_id, rank)",
    "CREATE INDEX nodes_by_group ON nodes (group_id, rank, byte_offset)",
    "CREATE TABLE visited (byte_offset INTEGER PRIMARY KEY)",
    "CREATE TABLE branch (position INTEGER PRIMARY KEY, group_id UNIQUE)",
)


class RecordTree:
    """The parent links between records, keyed by file offset and stored in a temporary database.

    If one record of a `group_id` is on the branch, all of them are, ordered by `rank`.
    """

    def __init__(self, database: Database) -> None:
        self._sql = database.sql

    def add_record(
        self,
        offset: int,
        record_id: str,
        parent_id: object,
        group_id: int | None = None,
        rank: int = 0,
    ) -> bool:
        """Insert the record at `offset`. Returns False if `record_id` already exists."""
        row = (offset, record_id, parent_id if isinstance(parent_id, str) else None)
        values = (*row, offset if group_id is None else group_id, rank)
        statement = "INSERT OR IGNORE INTO nodes VALUES (?, ?, ?, ?, ?)"
        return bool(self._sql.execute(statement, values).rowcount)

    def select_branch(self, leaf_offset: int | None) -> None:
        """Mark the path from `leaf_offset` to the root as the branch.

        A missing or circular parent link is replaced by a link to the preceding record.
        """
        execute, node = self._sql.execute, self._find_node("byte_offset = ?", leaf_offset)
        min_offset = leaf_offset or 0
        for position in itertools.count(0, -1):
            if node is None:
                return
            offset, parent_id, group_id = node
            min_offset = min(min_offset, offset)
            execute("INSERT INTO visited VALUES (?)", (offset,))
            execute("INSERT OR IGNORE INTO branch VALUES (?, ?)", (position, group_id))
            if parent_id is None:
                return
            node = self._find_node(
                "id = ? AND byte_offset NOT IN visited", parent_id
            ) or self._find_node("byte_offset < ? ORDER BY byte_offset DESC", min_offset)

    def get_position(self, record_id: object) -> int | None:
        """Return the branch position of `record_id`, increasing from root to leaf, or None."""
        statement = "SELECT position FROM nodes JOIN branch USING (group_id) WHERE id = ?"
        row = (
            self._sql.execute(statement, (record_id,)).fetchone()
            if isinstance(record_id, str)
            else None
        )
        return row[0] if row else None

    def read_branch(self, reader: JsonLinesReader, path: str) -> Iterator[tuple[int, Json]]:
        """Yield `(position, record)` from root to leaf, reading each from `path` with `reader`."""
        with open_transcript(path) as file:
            for position, offset in self._sql.execute(
                "SELECT position, byte_offset FROM branch CROSS JOIN nodes USING (group_id)"
                " ORDER BY position, rank, byte_offset"
            ):
                yield position, reader.read_record_at(file, offset)

    def _find_node(self, condition: str, value: object) -> tuple[int, str | None, int] | None:
        statement = f"SELECT byte_offset, parent_id, group_id FROM nodes WHERE {condition} LIMIT 1"
        return next(self._sql.execute(statement, (value,)), None)


@contextlib.contextmanager
def open_record_tree() -> Iterator[RecordTree]:
    with (
        contextlib.closing(
            Database(None, [_SCHEMA_STATEMENTS], use_temporary_file=True)
        ) as database,
        database.begin_transaction(),
    ):
        yield RecordTree(database)
