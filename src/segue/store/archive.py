"""Moves sessions to monthly archive files. `SessionStore.restore_sessions` moves them back.

A move writes the new copy, commits the `sessions.archive` column that selects it, and then removes
the old copy. The selected copy is therefore complete wherever the move is interrupted.
"""

import os
import time
from collections import defaultdict
from collections.abc import Sequence

from segue.store import archive_file, search_index
from segue.store.project_store import ARCHIVE_DIRECTORY_NAME
from segue.store.sessions import SessionInfo, SessionStore


def archive_sessions(store: SessionStore, infos: Sequence[SessionInfo]) -> None:
    """Move each session in `infos` to the archive file for the month of its last update.

    The caller must hold the locks of the sessions.
    """
    infos_by_file_name = defaultdict(list)
    for info in infos:
        if not info.archive:
            search_index.update_index(store, info)  # Archived sessions stay searchable.
            infos_by_file_name[time.strftime("%Y-%m.zip", time.gmtime(info.updated))].append(info)
    with archive_file.lock_archive_directory(store.directory) as directory:
        for name, month_infos in infos_by_file_name.items():
            archive_file.add_sessions(
                os.path.join(directory, name),
                {info.key: store.read_rows(info) for info in month_infos},
            )
            with store.database.begin_transaction() as sql:
                for info in month_infos:
                    sql.execute("UPDATE sessions SET archive = ? WHERE id = ?", (name, info.id))
                    # A row with a damaged `seq` is not in the archive, so it stays.
                    sql.execute(
                        "DELETE FROM entries WHERE session = ? AND typeof(seq) = 'integer'"
                        " AND seq BETWEEN 1 AND ?",
                        (info.id, info.last_seq),
                    )


def reclaim_space(store: SessionStore) -> None:
    """Vacuum the database of `store` if more than a quarter of its pages are free."""
    [(free_page_count, page_count)] = store.database.run_query(
        "SELECT * FROM pragma_freelist_count, pragma_page_count"
    )
    if free_page_count > page_count / 4:
        store.database.purge_deleted_data()


def remove_from_archives(store: SessionStore, infos: Sequence[SessionInfo]) -> None:
    """Remove the sessions in `infos` from all archive files.

    Every file is checked, because an interrupted move can leave a copy in any of them.
    """
    if store.directory and os.path.isdir(os.path.join(store.directory, ARCHIVE_DIRECTORY_NAME)):
        with archive_file.lock_archive_directory(store.directory) as directory:
            for path in archive_file.list_archive_paths(directory):
                archive_file.remove_sessions(path, {info.key for info in infos})
