"""The number of turns for which a session should have checkpoints.

The count is stored as the size of a file outside the database, so that lost checkpoints are
detectable.
"""

import os


def _get_counter_path(home_directory: str, session_key: str) -> str:
    return os.path.join(home_directory, "state", session_key, "undo.tally")


def read_count(home_directory: str, session_key: str) -> int | None:
    """Return the turn count of `session_key`, or None if no turn was ever tracked."""
    try:
        return os.path.getsize(_get_counter_path(home_directory, session_key))
    except FileNotFoundError:
        return None


def write_count(home_directory: str, session_key: str, turn_count: int) -> None:
    with open(
        os.open(_get_counter_path(home_directory, session_key), os.O_WRONLY | os.O_CREAT, 0o600),
        "wb",
    ) as file:
        file.truncate(turn_count)


def increment_count(home_directory: str, session_key: str, turn_count: int) -> None:
    write_count(
        home_directory, session_key, (read_count(home_directory, session_key) or 0) + turn_count
    )
