"""Reads instruction, skill, command and memory files, with symlink and credential checks."""

import os
from collections.abc import Callable

from msgspec import Struct

from segue.config.settings import Settings
from segue.core.errors import UsageError
from segue.core.text import replace_surrogates
from segue.host import protected_paths
from segue.host.files import open_regular_file
from segue.host.paths import is_within
from segue.host.workspace import Workspace

MAX_FILE_BYTES = 4 * 2**20

# A path, or an entry from `ContextFileLoader.list_directory`, which is much cheaper to resolve.
PathOrEntry = str | os.DirEntry[str]


class SearchRoot(Struct, frozen=True):
    """A directory that is searched for context files."""

    path: str
    is_user_level: bool  # If false, `path` and its symlinks must be inside the project.


class ContextFileLoader:
    """Reads the context files of `workspace`, and passes each problem to `notify` once."""

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        notify: Callable[[str], object] = lambda text: None,
    ) -> None:
        self.workspace, self.settings = workspace, settings
        self.agents_home = os.path.expanduser("~/.agents")
        self._notify = notify
        self._secret_masker = settings.create_secret_masker()
        self._reported_messages: set[str] = set()

    def report_problem_once(self, problem: object) -> None:
        """Notify the user of `problem` only once, although files are reloaded for every prompt."""
        if (text := replace_surrogates(str(problem))) not in self._reported_messages:
            self._reported_messages.add(text)
            self._notify(text)

    def list_directory_chain(self, directory: str) -> list[str]:
        """Return the directories from the project root down to `directory`, inclusive."""
        project_root = self.workspace.project_root
        if directory == project_root or not is_within(directory, project_root):
            return [project_root]
        return [*self.list_directory_chain(os.path.dirname(directory)), directory]

    def find_search_roots(self, name: str) -> list[SearchRoot]:
        """Return the existing `name` directories (skills or commands), highest precedence first."""
        user_paths = [
            os.path.join(base, name) for base in (self.workspace.home_directory, self.agents_home)
        ]
        project_paths = [
            os.path.join(base, ".agents", name)
            for base in self.list_directory_chain(self.workspace.directory)
        ]
        paths = dict.fromkeys([*reversed(project_paths), *user_paths])
        return [SearchRoot(path, path in user_paths) for path in paths if os.path.isdir(path)]

    def list_directory(
        self, directory: PathOrEntry, *, is_user_level: bool
    ) -> list[os.DirEntry[str]]:
        """Return the sorted non-hidden entries of `directory`, or [] after reporting an error."""
        try:
            real_path = self.resolve_readable_path(directory, is_user_level=is_user_level)
            with os.scandir(real_path) as entries:
                return sorted((e for e in entries if e.name[0] != "."), key=lambda e: e.name)
        except OSError as error:
            self.report_problem_once(
                f"Cannot read {self.workspace.abbreviate_path(directory)}: {error.strerror}."
            )
        except UsageError as error:
            self.report_problem_once(error)
        return []

    def resolve_readable_path(
        self, path_or_entry: PathOrEntry, *, is_user_level: bool = False
    ) -> str:
        """Return the real path of `path_or_entry`, or raise `UsageError` if reading is denied.

        This prevents a cloned project from sending outside files or credentials through a symlink.
        """
        if isinstance(path_or_entry, os.DirEntry) and not path_or_entry.is_symlink():
            return path_or_entry.path
        real_path = os.path.realpath(path := os.fspath(path_or_entry))
        if not is_user_level and not is_within(real_path, self.workspace.project_root):
            name = self.workspace.abbreviate_path(path)
            raise UsageError(f"{name} resolves outside the project, so it is not read.")
        if real_path != path and self.is_credential(real_path, is_user_level=is_user_level):
            name = self.workspace.abbreviate_path(path)
            raise UsageError(f"{name} resolves to a credential file, so it is not read.")
        return real_path

    def is_credential(self, real_path: str, *, is_user_level: bool) -> bool:
        project_root, home_directory = self.workspace.project_root, self.workspace.home_directory
        credential_paths = (
            [] if is_user_level else protected_paths.list_credential_paths(home_directory)
        )
        project_credential_paths = [
            path
            for path in credential_paths
            if path != project_root and is_within(path, project_root)
        ]
        components = real_path.removeprefix(project_root).lower().split("/")
        is_in_git_directory = ".git" in components  # CI systems store tokens in `.git`.
        return is_in_git_directory or protected_paths.is_credential(
            real_path, project_credential_paths
        )

    def read_bytes(self, path: PathOrEntry, *, is_user_level: bool = False) -> bytes:
        try:
            real_path = self.resolve_readable_path(path, is_user_level=is_user_level)
            with open_regular_file(real_path) as file:
                if os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES:
                    return file.readall()
        except OSError as error:
            raise UsageError(
                f"Cannot read {self.workspace.abbreviate_path(path)}: {error.strerror}."
            ) from None
        raise UsageError(
            f"{self.workspace.abbreviate_path(path)} is not read: it exceeds the limit of 4 MiB."
        )

    def read_text(self, path: PathOrEntry, *, is_user_level: bool = False) -> str:
        """Return the decoded text of the file at `path`, with secrets masked."""
        content = self.read_bytes(path, is_user_level=is_user_level)
        return self.mask_secrets(decode_text_file(content, self.workspace.abbreviate_path(path)))

    def mask_secrets(self, text: str) -> str:
        return self._secret_masker.mask_text(text)


def decode_text_file(content: bytes, name: str) -> str:
    """Decode `content` as UTF-8, removing the byte-order mark and normalizing line endings."""
    try:
        text = content.decode("utf-8-sig")
        invalid_offset = content.find(b"\0")
    except UnicodeDecodeError as error:
        invalid_offset = error.start + len(content) - len(error.object)
    if invalid_offset >= 0:
        line_number = content.count(b"\n", 0, invalid_offset) + 1
        raise UsageError(
            f"{name}:{line_number}: not UTF-8 text, so it is not read. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def truncate_to_bytes(text: str, max_bytes: int) -> str:
    """Truncate `text` to `max_bytes`, at a line break if one lies in the second half."""
    if len(content := text.encode()) <= max_bytes:
        return text
    end = content.rfind(b"\n", max_bytes // 2, max_bytes) + 1 or max_bytes
    return content[:end].decode(errors="ignore")
