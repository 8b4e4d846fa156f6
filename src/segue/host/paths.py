"""Path helpers, and the locations of SEGUE_HOME and the project root."""

import os

MAX_PATH = 4096  # No supported system opens a longer path, and resolution takes quadratic time.


def is_valid_path(text: str) -> bool:
    return len(text) <= MAX_PATH and "\0" not in text


def get_segue_home() -> str:
    return os.path.realpath(os.path.expanduser(os.environ.get("SEGUE_HOME") or "~/.segue"))


def create_private_directory(*parts: str) -> str:
    """Join `parts`, create each missing directory with mode 0o700, and return the path."""
    path = os.path.join(*parts)
    if not os.path.isdir(path):
        create_private_directory(os.path.dirname(os.path.abspath(path)))
        os.makedirs(path, mode=0o700, exist_ok=True)
    return path


def find_project_root(directory: str) -> str:
    """Return the nearest ancestor of `directory`, inclusive, that contains `.git` or `.segue`.

    The default is `directory`. The user's home directory, often a dotfiles repository, is excluded.
    """
    home = os.path.realpath(os.path.expanduser("~"))
    current_directory = directory
    while current_directory not in (home, os.sep):
        settings_directory = os.path.join(current_directory, ".segue")
        if os.path.exists(os.path.join(current_directory, ".git")) or (
            os.path.isdir(settings_directory) and settings_directory != get_segue_home()
        ):
            return current_directory
        current_directory = os.path.dirname(current_directory)
    return directory


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or below it. Both must be absolute and resolved."""
    return path == directory or path.startswith(directory.rstrip(os.sep) + os.sep)
