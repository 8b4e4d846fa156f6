"""The information that is required to start or connect to an MCP server."""

from typing import Literal

from msgspec import Struct

from segue.config.settings import Settings
from segue.host.workspace import Workspace
from segue.tools.custom.declarations import McpServerConfig

McpServerOrigin = Literal["user", "project", "editor"]


class McpServerSpec(Struct, frozen=True):
    """A server's unexpanded `declaration`, its `origin`, and the session that it runs in."""

    declaration: McpServerConfig
    origin: McpServerOrigin
    workspace: Workspace
    settings: Settings

    @property
    def base_directory(self) -> str:
        """The directory against which the declaration's relative paths are resolved."""
        workspace = self.workspace
        return workspace.project_root if self.origin == "project" else workspace.directory
