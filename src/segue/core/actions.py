"""The declared effects of a tool call, the sandbox access it is granted, and its actual writes."""

from typing import Literal

from msgspec import Struct

from segue.core.messages import Json

PermissionMode = Literal["default", "yes", "no_edit", "plan"]


class ToolAction(Struct, frozen=True, kw_only=True):
    """The effects of a tool call, declared before it runs. All paths are canonical."""

    summary: str  # for display: the path, the pattern or the command
    read_paths: tuple[str, ...] = ()
    write_paths: tuple[str, ...] = ()
    command: str | None = None  # shell text; the path fields are then additional access
    needs_network: bool = False  # the command requests network access
    is_unsandboxed: bool = False  # an installed agent runs the command, outside segue's sandbox
    fetch_url: str | None = None
    has_side_effects: bool = True  # False only if the call is known to have none
    diff: str = ""
    subcalls: "tuple[ToolSubcall, ...]" = ()  # if present, they cover all read and write paths


class ToolSubcall(Struct, frozen=True):
    """A part of a call that is equivalent to a call of `tool`, whose rules and hooks apply."""

    tool: str
    arguments: Json
    action: ToolAction


class SandboxGrant(Struct, frozen=True, kw_only=True):
    """The sandbox access granted to the processes of a permitted tool call."""

    is_read_only: bool = False
    has_network: bool = False
    read_paths: tuple[str, ...] = ()  # hidden paths that are readable for this call
    write_paths: tuple[str, ...] = ()  # writable in addition to the workspace


class FileWrite(Struct, frozen=True):
    """The content of a file before and after a tool wrote it, and its resulting mode."""

    before: bytes | None
    after: bytes
    mode: int


class WriteLog:
    """Records the exact writes of the running tool call, for undo.

    Snapshots before and after the call are insufficient, because another process may write between
    a snapshot and the call.
    """

    def __init__(self) -> None:
        self.writes: dict[str, FileWrite | None] = {}  # None: the call did not modify the path

    def take_writes(self) -> dict[str, FileWrite | None]:
        writes, self.writes = self.writes, {}
        return writes
