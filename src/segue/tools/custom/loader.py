"""Loading of the user's and the project's tool files, once per session."""

import asyncio
import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from segue.config.file_bundle import MCP_JSON, FileBundle, read_project_bundle, read_user_bundle
from segue.config.settings import Settings
from segue.config.trust import is_trusted
from segue.core.events import Frontend, Notice
from segue.host.cache import read_cache, write_cache
from segue.host.workspace import Workspace

if TYPE_CHECKING:
    from segue.tools.custom.declarations import (
        CommandDeclaration,
        FileDeclarations,
        McpServerConfig,
    )
    from segue.tools.custom.decorator import AnyToolDefinition
    from segue.tools.mcp.server import McpServerHandle
    from segue.tools.mcp.spec import McpServerOrigin


_PRECONNECT_DELAY_SECONDS = 0.25  # Delays connecting until the turn's first request is sent.


class CustomToolLoader:
    """Holds the custom tools and MCP servers. Project tools override user tools by name."""

    def __init__(self, workspace: Workspace, settings: Settings, frontend: Frontend) -> None:
        self.servers: dict[str, McpServerHandle] = {}
        self.is_complete = True  # False if a skipped file may define further tool names.
        # The result of each Python tool's load hooks: the reason it is unavailable, or None.
        self.load_results: dict[AnyToolDefinition, str | None] = {}
        self._workspace = workspace
        self._settings = settings
        self._frontend = frontend
        self.definitions: dict[str, CommandDeclaration | AnyToolDefinition] = {}
        self._exit_stack = contextlib.ExitStack()
        self._preconnect_timer: asyncio.TimerHandle | None = None
        if not settings.defaults.max_tool_calls:
            self.is_complete = False
            return
        self._load_bundle(read_user_bundle(workspace.home_directory))
        project_bundle = read_project_bundle(workspace.project_root)
        if not any(iter_tool_files(project_bundle)) or is_trusted(project_bundle):
            self._load_bundle(project_bundle)
        else:
            self._report_load_error(
                f"The tools and MCP servers of {workspace.project_root} are new or have changed, "
                "so they are not loaded. Run `segue trust` to review and allow them."
            )

    def add_server(self, declaration: "McpServerConfig", origin: "McpServerOrigin") -> None:
        from segue.tools.mcp.server import McpServerHandle
        from segue.tools.mcp.spec import McpServerSpec

        spec = McpServerSpec(declaration, origin, self._workspace, self._settings)
        self.servers[declaration.name] = McpServerHandle(spec, self._frontend)

    def schedule_preconnect(self) -> None:
        if self.servers and not self._preconnect_timer:
            self._preconnect_timer = asyncio.get_running_loop().call_later(
                _PRECONNECT_DELAY_SECONDS, self._preconnect_servers
            )

    async def aclose(self) -> None:
        if self._preconnect_timer:
            self._preconnect_timer.cancel()
        with self._exit_stack:
            await asyncio.gather(*(server.close() for server in self.servers.values()))

    def _preconnect_servers(self) -> None:
        for server in self.servers.values():
            server.preconnect_server()

    def _load_bundle(self, bundle: FileBundle) -> None:
        for error in bundle.errors:
            self._report_load_error(error)
        registered_declarations: dict[tuple[str, str], tuple[str, object]] = {}

        def register_name(kind: str, name: str, file: str, declaration: object) -> bool:
            first_file, first_declaration = registered_declarations.setdefault(
                (kind, name), (file, declaration)
            )
            if first_declaration is not declaration:
                location = f"{bundle.get_path(file)}: {bundle.get_path(first_file)}"
                self._report_load_error(
                    f"{location} already defines the {kind} '{name}'; skipped the duplicate."
                )
            return first_declaration is declaration

        for file, declarations in load_declarations(bundle).items():
            for line_number, message in declarations.diagnostics:
                self._report_load_error(f"{bundle.get_path(file)}:{line_number}: {message}")
            for command in declarations.commands:
                if register_name("tool", command.name, file, command):
                    self.definitions[command.name] = command
            for server in declarations.servers:
                if register_name("server", server.name, file, server):
                    self.add_server(server, "project" if bundle.is_project else "user")
        if files := [file for file in iter_tool_files(bundle) if file.endswith(".py")]:
            from segue.tools.custom.module_loader import BundleImporter

            # Python tools run in this process, and may read provider keys when they are imported.
            self._settings.credentials.export_saved_keys()
            importer = self._exit_stack.enter_context(contextlib.closing(BundleImporter(bundle)))
            for file in files:
                definitions = importer.import_tools(file, self._frontend)
                self.is_complete &= bool(definitions)
                for definition in definitions:
                    if register_name("tool", definition.name, file, definition):
                        self.definitions[definition.name] = definition

    def _report_load_error(self, text: str) -> None:
        self.is_complete = False
        self._frontend.show_event(Notice(text))


def iter_tool_files(bundle: FileBundle) -> Iterator[str]:
    """Yield the files of `bundle` that declare tools, skipping Python helpers and scripts."""
    for file, content in bundle.files.items():
        if file.endswith(".py"):
            if re.search(rb"\b(from|import)\s+(segue|cothis)\b|(@|segue\.)tool\b", content):
                yield file
        elif file == MCP_JSON or file.lower().endswith((".yaml", ".yml")):
            yield file


def load_declarations(bundle: FileBundle) -> "dict[str, FileDeclarations]":
    """Return the declarations of each YAML or JSON file in `bundle`, parsing only on cache miss."""
    files = [file for file in iter_tool_files(bundle) if not file.endswith(".py")]
    if not files:
        return {}
    from segue.tools.custom.declarations import CACHE_FORMAT, FileDeclarations, get_cache_name

    cache_name = get_cache_name(
        CACHE_FORMAT + os.fsencode(bundle.root) + bytes([bundle.is_project])
    )
    cached_declarations = read_cache(cache_name, dict[str, FileDeclarations]) or {}
    cache_keys = {file: f"{bundle.digests[file]} {file}" for file in files}
    if cached_declarations.keys() != set(cache_keys.values()):
        from segue.tools.custom.declaration_parser import parse_tool_file

        cached_declarations = {
            key: cached_declarations.get(key) or parse_tool_file(file, bundle.files[file])
            for file, key in cache_keys.items()
        }
        write_cache(cache_name, cached_declarations)
    return {file: cached_declarations[key] for file, key in cache_keys.items()}
