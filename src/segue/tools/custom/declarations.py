"""Parsed declarations of YAML tool files and `.mcp.json`, which are cached between runs."""

import hashlib
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from segue.config.settings import ConfigSection
from segue.version import __version__

# Part of the cache key of `FileDeclarations`. Change it whenever a cached field changes, since
# an old entry would otherwise decode with defaults, such as unsafe quoting for a placeholder.
CACHE_FORMAT = b"declarations-2\0"

# The shell syntax that surrounds a placeholder. In "plain" and "integer" the value cannot be
# quoted, so it is restricted to safe characters and to digits respectively.
QuotingContext = Literal["bare", "double", "single", "ansi", "heredoc", "plain", "integer"]

ARGUMENT_TYPES: dict[str, Any] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "list": list[str],
}


class ArgumentDeclaration(ConfigSection, frozen=True):
    name: str
    type: Literal["str", "int", "float", "bool", "list"] = "str"
    description: str = ""
    required: bool = True
    default: Any = None
    to: str | None = None  # The flag that is passed if a bool argument is true.
    allow_dash: bool = False


class Placeholder(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    format: str  # A `str.format` template.
    quoting: QuotingContext = "bare"
    is_nested: bool = False  # Inside backticks or a similar construct with other quoting rules.


class CommandDeclaration(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    description: str
    source: str  # The command text as declared.
    shell: str | None
    words: list[list[str | Placeholder]]  # If `shell` is set, the only word is the script.
    arguments: list[ArgumentDeclaration]
    read_only: bool
    network: bool
    reparsed_arguments: tuple[str, ...] = ()  # Arguments that a nested shell parses as code.
    option_like_arguments: tuple[str, ...] = ()  # Arguments that could be parsed as an option.
    evaluates_arithmetic: bool = False  # The script may evaluate a variable as arithmetic.


class McpServerConfig(ConfigSection, frozen=True):
    name: Annotated[str, Meta(min_length=1)]
    type: Literal["stdio", "http", "sse"]
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    keepalive: Annotated[float, Meta(ge=0, le=1e9)] = 600.0
    pin: bool = False
    startup_timeout: Annotated[float, Meta(gt=0, le=1e9)] = 30.0
    read_only: bool | tuple[str, ...] = False  # True for all tools, or globs of tool names.

    @property
    def display_address(self) -> str:
        """The server's command, or its URL without the credentials, path and query."""
        if self.type == "stdio":
            return self.command
        scheme, separator, remainder = self.url.partition("?")[0].rpartition("://")
        return scheme + separator + remainder.partition("/")[0].rpartition("@")[2]


class FileDeclarations(Struct, forbid_unknown_fields=True):
    """The commands, MCP servers and diagnostics parsed from one tool file."""

    commands: list[CommandDeclaration] = []
    servers: list[McpServerConfig] = []
    diagnostics: list[tuple[int, str]] = []  # (line number, message)


def get_cache_name(identity: bytes) -> str:
    """Return the cache file name for `identity`, which is specific to segue's version."""
    return f"tools/{hashlib.sha256(__version__.encode() + identity).hexdigest()[:32]}.json"
