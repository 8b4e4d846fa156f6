"""Support for a store outside `SEGUE_HOME`: ignore rules for git, and relocation with a project."""

import os

from segue.core.text import replace_surrogates
from segue.host.paths import is_within
from segue.store.database import FILE_NAME, Database

LOCK_DIRECTORY_NAME = "sessions.locks"
ARCHIVE_DIRECTORY_NAME = "sessions.archive"


def register_store_location(database: Database, directory: str) -> None:
    current_location = replace_surrogates(os.path.realpath(directory))
    if database.get_metadata("folder") == current_location:
        return
    with database.begin_transaction():
        _update_gitignore(directory)
        if previous_location := database.get_metadata("folder"):
            _relocate_sessions(database, previous_location, current_location)
        database.set_metadata("folder", current_location)


def _update_gitignore(directory: str) -> None:
    """Add the store's files to `.gitignore` by name, since `directory` may contain user files."""
    # O_NOFOLLOW: in a cloned project, `.gitignore` may be a symlink to any file.
    flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    descriptor = os.open(os.path.join(directory, ".gitignore"), flags, 0o666)
    with open(descriptor, "a+", errors="surrogateescape") as file:
        file.seek(0)
        existing_lines = file.read().splitlines()
        required_lines = [
            f"/{FILE_NAME}*",
            f"/{LOCK_DIRECTORY_NAME}/",
            f"/{ARCHIVE_DIRECTORY_NAME}/",
        ]
        if missing_lines := [line for line in required_lines if line not in existing_lines]:
            file.write("\n".join(["" if existing_lines else "/.gitignore", *missing_lines, ""]))


def _relocate_sessions(database: Database, previous_location: str, current_location: str) -> None:
    for project, directory in database.run_query("SELECT DISTINCT project, folder FROM sessions"):
        relative_project_path = os.path.relpath(project, previous_location)
        new_project = os.path.normpath(os.path.join(current_location, relative_project_path))
        relative_store_path = os.path.relpath(previous_location, project)
        has_same_relative_path = (
            os.path.relpath(current_location, new_project) == relative_store_path
        )
        # A project that contains the store may have been copied. A sibling project counts as moved
        # only if its old path no longer exists.
        if has_same_relative_path and (
            is_within(previous_location, project)
            or (os.path.isdir(new_project) and not os.path.exists(project))
        ):
            database.run_query(
                "UPDATE sessions SET project = ?, folder = ? WHERE project = ? AND folder = ?",
                *(new_project, new_project + directory.removeprefix(project), project, directory),
            )
