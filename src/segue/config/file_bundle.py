"""In-memory snapshots of the files that define tools.

Each file is read once, so the bytes that are checked for trust are the bytes that run.
"""

import errno
import functools
import hashlib
import os

from segue.core.text import replace_surrogates
from segue.host.files import open_regular_file
from segue.host.paths import get_segue_home, is_within

PROJECT_CONFIG_PATH = ".segue/config.toml"
MCP_JSON = ".mcp.json"

MAX_ENTRIES = 2000
MAX_BYTES = 16 * 2**20

_SKIPPED_DIRECTORIES = ("__pycache__", "node_modules")


class FileBundle:
    def __init__(self, root: str, names: tuple[str, ...], *, is_project: bool) -> None:
        """Read the paths `names`, relative to `root`. Directories are read recursively."""
        self.root, self.is_project = root, is_project
        self.files: dict[str, bytes] = {}  # keyed by the path relative to `root`
        self.errors: list[str] = []
        self._remaining_bytes, self._remaining_entries = MAX_BYTES, MAX_ENTRIES
        self._visited_directories: set[str] = set()
        for name in names:
            if os.path.lexists(path := os.path.join(root, name)):
                self._add_path(name, os.path.realpath(path))

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}

    def get_path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def _add_path(self, name: str, real_path: str) -> None:
        try:
            if self.is_project and not is_within(real_path, self.root):
                raise OSError(errno.EXDEV, "The symlink points outside the project")
            if name != replace_surrogates(name):
                raise OSError(errno.EILSEQ, "The file name is not UTF-8")
            if os.path.isdir(real_path):
                self._add_directory(name, real_path)
            else:
                self._add_file(name, real_path)
        except OSError as error:
            self.errors.append(f"{self.get_path(name)} was not read: {error.strerror}.")

    def _add_directory(self, name: str, real_path: str) -> None:
        if real_path in self._visited_directories:  # a symlink cycle
            return
        self._visited_directories.add(real_path)
        with os.scandir(real_path) as listing:
            entries = [
                e for e in listing if e.name[0] != "." and e.name not in _SKIPPED_DIRECTORIES
            ]
        if len(entries) > self._remaining_entries or name.count("/") > 16:
            raise OSError(
                errno.EFBIG, f"Tool files exceed the limit of {MAX_ENTRIES:,} files or 16 levels"
            )
        self._remaining_entries -= len(entries)
        for entry in sorted(entries, key=lambda entry: entry.name):
            target_path = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            self._add_path(f"{name}/{entry.name}", target_path)

    def _add_file(self, name: str, real_path: str) -> None:
        with open_regular_file(real_path) as file:
            if (size := os.fstat(file.fileno()).st_size) > self._remaining_bytes:
                raise OSError(
                    errno.EFBIG, f"Tool files exceed the total limit of {MAX_BYTES // 2**20} MiB"
                )
            self._remaining_bytes -= size
            self.files[name] = file.read(size)


def read_project_bundle(project_root: str) -> FileBundle:
    """Read the files in `project_root` that project trust covers."""
    is_segue_home = os.path.join(project_root, ".segue") == get_segue_home()
    names = (MCP_JSON, ".agents/tools")
    return FileBundle(
        project_root, names if is_segue_home else (PROJECT_CONFIG_PATH, *names), is_project=True
    )


def read_user_bundle(home_directory: str) -> FileBundle:
    return FileBundle(home_directory, (MCP_JSON, "tools"), is_project=False)
