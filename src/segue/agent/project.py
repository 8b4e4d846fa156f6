"""A working directory with its project root, settings and session store."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from segue.config.loader import get_project_config_path, load_settings
from segue.core.errors import UsageError
from segue.core.text import escape_control_characters
from segue.host.paths import find_project_root, get_segue_home, is_within
from segue.host.workspace import Workspace
from segue.providers.targets import resolve_target
from segue.store.database import Database
from segue.store.sessions import SessionInfo, SessionStore


def create_workspace(directory: str | None) -> Workspace:
    """Return the workspace of `directory`, which defaults to the current directory."""
    try:
        path = os.path.realpath(os.path.expanduser(directory or os.getcwd()))
    except FileNotFoundError:
        raise UsageError(
            "The current directory no longer exists. Change to an existing directory."
        ) from None
    if not os.path.isdir(path):
        raise UsageError(f"The project path {directory} is not a directory.")
    return Workspace(path, find_project_root(path), get_segue_home())


class ProjectContext:
    """A workspace with its settings, and with databases that are opened on first use."""

    def __init__(
        self, directory: str | None, flags: Mapping[str, Any], stack: contextlib.ExitStack
    ) -> None:
        """`flags` override the configured settings, and `stack` closes the databases."""
        self.workspace = create_workspace(directory)
        self.directory, self.project_root = self.workspace.directory, self.workspace.project_root
        self.loaded_config = load_settings(self.project_root, flags)
        self.settings = self.loaded_config.settings
        self._stack = stack

    @functools.cached_property
    def store(self) -> SessionStore:
        sessions_directory = os.path.expanduser(self.settings.defaults.sessions_dir)
        directory = (
            os.path.realpath(os.path.join(self.project_root, sessions_directory))
            if sessions_directory
            else get_segue_home()
        )
        store = self._stack.enter_context(contextlib.closing(SessionStore(directory)))
        store.on_damage = lambda message: print(escape_control_characters(message), file=sys.stderr)
        return store

    @functools.cached_property
    def metrics_database(self) -> Database:
        """The database of traces and rate limits, stored in SEGUE_HOME as both are per account."""
        if self.store.directory == get_segue_home():
            return self.store.database
        return self._stack.enter_context(contextlib.closing(Database(get_segue_home())))

    def find_session(self, name: str | None) -> SessionInfo:
        """Return the session whose id starts with `name`; if `name` is None, the latest session."""
        return (
            self.store.find_latest_session(self.project_root)
            if name is None
            else self.store.find_session_by_name(name)
        )

    def get_session_directory(self, info: SessionInfo) -> str:
        """Return the working directory in which to resume the session `info`.

        The result is `info.directory`, because the paths in the history are relative to that
        directory. A store inside the project may come from a clone, so such a store cannot select a
        directory outside the project.
        """
        directory = os.path.realpath(info.directory)
        is_trusted_store = (
            not is_within(self.store.directory or "", self.project_root)
            or self.store.directory == get_segue_home()
        )
        if os.path.isdir(directory):
            return (
                directory
                if is_trusted_store or is_within(directory, self.project_root)
                else self.directory
            )
        if is_trusted_store:
            raise UsageError(
                f"The directory of session '{info.name}', {directory}, no longer exists. "
                "Resume or continue it with --project DIR to move it there."
            )
        return self.directory

    def validate_targets(self) -> None:
        """Raise `UsageError` if the settings name an unknown target, so the error appears early."""
        settings = self.settings
        names_by_key = {
            ("defaults", "target"): [settings.defaults.target],
            ("fallback", "chain"): settings.fallback.chain,
            ("compaction", "target"): [settings.compaction.target],
            ("subagents", "targets"): settings.subagents.targets,
        }
        for (table, key), names in names_by_key.items():
            for name in filter(None, names):
                try:
                    resolve_target(settings, name)
                except UsageError as error:
                    raise UsageError(
                        f"{self.loaded_config.find_source(table, key, name)}: {error}"
                    ) from None

    @property
    def trust_warning(self) -> str | None:
        if not (untrusted_keys := self.loaded_config.untrusted_keys):
            return None
        return (
            f"{get_project_config_path(self.project_root)} is not trusted, so it does not set "
            f"{', '.join(untrusted_keys)}. Run `segue trust` to review and allow that."
        )


@contextlib.contextmanager
def open_project(
    directory: str | None = None, flags: Mapping[str, Any] | None = None
) -> Iterator[ProjectContext]:
    with contextlib.ExitStack() as stack:
        yield ProjectContext(directory, flags or {}, stack)
