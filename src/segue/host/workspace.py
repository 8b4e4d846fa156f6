"""The directories that an agent works in."""

import os

from msgspec import Struct

from segue.core.errors import ToolError
from segue.core.text import replace_surrogates
from segue.host.paths import MAX_PATH, is_valid_path, is_within


class Workspace(Struct, frozen=True):
    """The directories of one agent. Each is absolute, with symbolic links resolved."""

    directory: str  # The working directory.
    project_root: str  # The root of the repository that contains `directory`, or `directory`.
    home_directory: str  # SEGUE_HOME.

    def resolve_path(self, path: str) -> str:
        """Return the real absolute path for `path`, which may be relative or start with `~`."""
        if not (path and is_valid_path(path)):
            raise ToolError(
                f"{path[:200]!r} is not a path: expected 1 to {MAX_PATH} characters without NUL."
            )
        return os.path.realpath(os.path.join(self.directory, os.path.expanduser(path)))

    def format_path(self, path: str) -> str:
        """Return `path` relative to `directory` if within `directory`, and otherwise unchanged."""
        return os.path.relpath(path, self.directory) if is_within(path, self.directory) else path

    def abbreviate_path(self, path: str | os.PathLike[str]) -> str:
        """Return `path` relative to `directory` if within `project_root`, else abbreviated by `~`.

        Stored instruction entries contain the result, so a change makes sessions resend them.
        """
        path = os.fspath(path)
        if path.startswith(self.directory + os.sep):  # The common case, without `relpath`'s cost.
            path = path[len(self.directory) + 1 :]
        elif is_within(path, self.project_root):
            path = os.path.relpath(path, self.directory)
        elif is_within(path, user_home := os.path.expanduser("~")):
            path = "~" + path.removeprefix(user_home)
        return replace_surrogates(path)
