"""The configuration schema. docs/configuration.md explains each key."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from segue.config.credentials import CredentialStore
from segue.core.errors import UsageError
from segue.core.handoff import Grade
from segue.host.secrets import SecretMasker

Count = Annotated[int, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(gt=0)]
Percent = Annotated[int, Meta(gt=0, le=100)]
Dollars = Annotated[float, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=10**7)]
_Path = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
_Name = Annotated[str, Meta(pattern=r"^[^\x00]+$")]
# The pattern rejects an API key pasted as the variable name, so that no message echoes it.
_VariableName = Annotated[str, Meta(pattern=r"^\w{0,47}$")]

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ReasoningSetting = Effort | PositiveInt  # an effort or a token budget
Retention = Literal["all", "completed_turns", "none"]
InstructionLayer = Literal["user-agents", "user-segue", "project"]
INSTRUCTION_LAYERS: tuple[InstructionLayer, ...] = ("user-agents", "user-segue", "project")


class ConfigSection(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base class of configuration tables. Decoding rejects unknown keys."""


class ServerConfig(ConfigSection, frozen=True):
    """The endpoint, credentials and dialect of one server. presets.toml uses the same schema."""

    protocol: Literal["anthropic", "responses", "chat", "gemini", "claude-code", "codex", "acp"]
    url: str = ""
    url_env: str = ""  # the official SDK's variable for the URL
    url_env_path: str = ""  # the path that the SDK appends to the variable's value
    default_model: str = ""  # empty: selected from the server's model list
    local: bool = False

    credential_env: _VariableName | tuple[_VariableName, ...] = ()  # the first that is set
    credential_header: str = ""  # empty: the protocol's default header
    bearer_env: str = ""  # a token to send as `Authorization: Bearer` if no key is set
    headers: dict[str, str] = {}
    header_env: dict[str, str] = {}  # header name to variable name
    headers_env: str = ""  # a variable with one `Name: value` header on each line

    azure: bool = False
    api_version: str = ""
    api_version_env: str = ""

    stream: bool = True
    stream_usage: bool = True
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    prompt_cache_key: bool = False
    cache_markers: bool = False
    cache_ttl: Literal["5m", "1h"] = "5m"
    eager_tool_streaming: bool = False  # applies at `url` only; an overridden URL disables it
    reasoning_knob: Literal["effort", "openrouter", "deepseek", "groq", "mistral", "template"] = (
        "effort"
    )
    reasoning_field: Literal[
        "", "reasoning", "reasoning_content", "reasoning_details", "content"
    ] = ""
    reasoning_on_calls: bool = False
    mistral_rules: bool = False
    structured_output: Literal["always", "without_tools", "never"] = "always"
    images: bool = True
    text_tool_calls: bool = True
    ollama_api: bool = False
    prices: str = ""  # the provider's id in genai-prices

    # An installed agent; see docs/installed-agents.md.
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}  # added to its environment
    pass_env: tuple[str, ...] = ()  # variables that it inherits although they contain a secret
    project_settings: tuple[str, ...] = ()  # project files that it executes unconditionally
    asking_mode: str = "default"  # this field and the next two apply only to "acp"
    read_only_mode: str = "plan"
    needs_sign_in: bool = True  # False: opening a session does not prove authentication

    @property
    def is_agent(self) -> bool:
        return self.protocol in ("claude-code", "codex", "acp")

    @property
    def key_variables(self) -> tuple[str, ...]:
        names = self.credential_env
        return tuple(
            filter(None, (*((names,) if isinstance(names, str) else names), self.bearer_env))
        )

    @property
    def header_variables(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.header_env.values(), self.headers_env)))


class DeploymentConfig(ConfigSection, frozen=True):
    server: str
    model: str = ""
    reasoning: ReasoningSetting | None = None  # None: the provider's default
    reasoning_retention: Retention = "all"
    max_tokens: PositiveInt | None = None
    context_window: PositiveInt | None = None
    images: bool | None = None
    input_price: Dollars | None = None  # per million tokens, for a model that has no known price
    output_price: Dollars | None = None


class DefaultsConfig(ConfigSection, frozen=True):
    """The `[defaults]` table. Each key has a command-line flag of the same name."""

    target: str = ""
    reasoning: ReasoningSetting | None = None
    max_tokens: PositiveInt | None = None
    accept_loss: Grade = "degraded"
    retries: Count | None = None  # None: 3, or ten minutes during an outage with no fallback
    idle_timeout_seconds: Seconds = 300

    max_cost: Dollars | None = None
    auto_switch: bool = False
    quota_warn_percent: Percent = 85

    compact_at_percent: Percent = 65
    keep_recent_messages: Count = 4
    assumed_context_tokens: PositiveInt = 200_000
    auto_save: bool = True
    sessions_dir: str = ""  # relative to the project root; empty: SEGUE_HOME

    stream: bool | None = None  # None: only to a terminal
    show_reasoning: bool = False
    theme: Literal["auto", "dark", "light"] = "auto"
    interface: Literal["chat", "tui"] = "chat"  # what `segue` starts without a subcommand

    max_tool_calls: Count = 200
    tools: tuple[str, ...] | None = None  # None: all
    tool_output_format: Literal["json", "csv", "tsv", "yaml"] = "json"
    reproducible_tools: bool = False

    yes: bool = False
    edit: bool = True
    web: bool = False
    sandbox: bool = True
    allow_network: bool = False
    allow_read_paths: tuple[str, ...] = ()
    allow_write_paths: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()


class ToolLimits(ConfigSection, frozen=True):
    """One `[tools.NAME]` table. A limit of 0 means unlimited."""

    max_bytes: Count = 64 * 1024
    max_lines: Count = 2000
    max_results: Count = 200
    max_depth: Count = 0
    timeout_seconds: Seconds = 60
    allowed_hosts: tuple[str, ...] = ()
    denied_hosts: tuple[str, ...] = ()


class PermissionsConfig(ConfigSection, frozen=True):
    """The `[permissions]` table of `tool` or `tool(pattern)` rules, merged across all files."""

    allow: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()


class FallbackConfig(ConfigSection, frozen=True):
    chain: tuple[str, ...] = ()


class CompactionConfig(ConfigSection, frozen=True):
    target: str = ""


class SubagentsConfig(ConfigSection, frozen=True):
    targets: tuple[str, ...] = ()  # permitted for a task, in addition to the session's target
    edit: bool = False


class InstructionsConfig(ConfigSection, frozen=True):
    files: tuple[_Name, ...] = ("AGENTS.md", "CLAUDE.md")  # per directory, the first that exists
    order: tuple[InstructionLayer, ...] = INSTRUCTION_LAYERS
    user_wide: bool = True


class MemoryConfig(ConfigSection, frozen=True):
    enabled: bool = True
    file: _Name = "context.md"  # relative to the project root
    budget_bytes: PositiveInt = 8000  # applies separately to the head and each prompt's excerpts
    offer_update_on_quit: bool = True
    vault: _Path | None = None  # None: not configured yet; empty: disabled
    cards_dir: _Name = "Projects"
    scan: tuple[_Name, ...] = ()  # directories whose subdirectories are projects


def _reject_no_break_space(command: str) -> None:
    if "\xa0" in command:  # common in text copied from the web; a shell does not split at it
        raise ValueError("command contains a no-break space (U+00A0). Use an ASCII space")


class HookConfig(ConfigSection, frozen=True):
    command: Annotated[str, Meta(min_length=1)]
    timeout_seconds: Seconds = 60
    sandbox: bool = True

    def __post_init__(self) -> None:
        _reject_no_break_space(self.command)


class ToolHookConfig(HookConfig, frozen=True):
    tools: tuple[str, ...] = ("*",)


def matches_tool_name(glob: str, tool_name: str) -> bool:
    return fnmatchcase(tool_name.lower(), glob.lower())


class HooksConfig(ConfigSection, frozen=True):
    """The `[hooks]` table. The lists of all configuration files are concatenated."""

    before_tool: tuple[ToolHookConfig, ...] = ()
    after_tool: tuple[ToolHookConfig, ...] = ()
    turn_end: tuple[HookConfig, ...] = ()
    check: str = ""

    def __post_init__(self) -> None:
        _reject_no_break_space(self.check)


class Settings(ConfigSection, frozen=True):
    """The merged configuration. Each field except `credentials` is a top-level TOML table."""

    hooks: HooksConfig = HooksConfig()
    servers: dict[str, ServerConfig] = {}
    deployments: dict[str, DeploymentConfig] = {}
    defaults: DefaultsConfig = DefaultsConfig()
    tools: dict[str, ToolLimits] = {}
    permissions: PermissionsConfig = PermissionsConfig()
    fallback: FallbackConfig = FallbackConfig()
    compaction: CompactionConfig = CompactionConfig()
    subagents: SubagentsConfig = SubagentsConfig()
    instructions: InstructionsConfig = InstructionsConfig()
    memory: MemoryConfig = MemoryConfig()
    credentials: CredentialStore = field(default_factory=CredentialStore)  # set by the loader

    def get_tool_limits(self, tool: str) -> ToolLimits:
        return self.tools.get(tool) or ToolLimits()

    @property
    def secret_variables(self) -> frozenset[str]:
        """The names of the variables that contain a provider's credentials."""
        return self.credentials.variables.union(
            name
            for server in self.servers.values()
            for name in (*server.key_variables, *server.header_variables)
        )

    def create_secret_masker(self) -> SecretMasker:
        """Return a masker for the environment's secrets and all current and future saved keys."""
        return SecretMasker(self.secret_variables, self.credentials.secret_values)

    def get_key_variable(self, server_name: str) -> str:
        """Return the variable under which the key of `server_name` is saved.

        The `UsageError` for an unknown `server_name` omits the value, which may be a pasted key.
        """
        servers = {name: server for name, server in self.servers.items() if server.key_variables}
        for name, server in servers.items():
            if name.lower() == server_name.lower():
                return server.key_variables[0]
        raise UsageError(
            "Expected only a server name; the key is entered at the next prompt. "
            f"Servers that use a key: {', '.join(servers)}."
        )
