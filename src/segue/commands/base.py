"""The definition of a slash command, and the interfaces that it may use."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from segue.core.actions import PermissionMode
from segue.core.events import CommandOutput, Frontend

if TYPE_CHECKING:  # Subcommands that only print a report import this module without the agent.
    from segue.agent.agent import Agent
    from segue.agent.factory import AgentOptions
    from segue.agent.project import ProjectContext

Completion = tuple[str, str]  # The text to insert, and its description.


class Prompter(Frontend, Protocol):
    """A frontend that can also show selection lists and text prompts, and run programs."""

    async def select_option(self, title: str, options: Sequence[str]) -> int | None:
        """Return the index that the user selects from `options`, or None if cancelled."""

    async def read_text(
        self, title: str, *, is_secret: bool = False, default: str = ""
    ) -> str | None:
        """Prompt with `title` and return one line (masked if `is_secret`), or None if cancelled."""

    async def run_program(self, argv: Sequence[str]) -> int:
        """Run `argv` attached to the terminal and return its exit code."""


class Console(Prompter, Protocol):
    """The complete user interface of slash commands."""

    def print_output(self, output: CommandOutput) -> None: ...

    def copy_text(self, text: str) -> None: ...

    def on_session_changed(self) -> None:
        """Called after another session was opened or the history was rewound."""

    def set_input(self, text: str) -> None: ...


class CommandContext(Protocol):
    """The state and operations of a session that slash commands may use."""

    agent: "Agent"
    is_finished: bool  # Set by /quit.
    model_catalog: dict[str, list[str]]  # Model ids by provider; empty until it is loaded.

    @property
    def console(self) -> Console: ...

    @property
    def project(self) -> "ProjectContext": ...

    @property
    def new_session_options(self) -> "AgentOptions":
        """The options of a new session with the same directory and target."""

    @property
    def available_modes(self) -> tuple[PermissionMode, ...]:
        """The modes that the settings permit. Leaving plan mode selects the first element."""

    def set_mode(self, mode: PermissionMode) -> None: ...

    async def reopen_session(self, options: "AgentOptions") -> None:
        """Open the session that `options` describe. On failure, the current session stays open."""

    def print_output(self, *outputs: CommandOutput) -> None: ...


class SlashCommand(Struct, frozen=True):
    """A command that is entered as `/name arguments`."""

    name: str
    usage: str  # The syntax of the arguments; empty if the command takes none.
    help: str
    # Receives the text after the name. A returned string is sent as a prompt.
    run: Callable[[CommandContext, str], Awaitable[str | None]]
    alias: str = ""
    # Called on each keystroke, so it must not use the network.
    complete: Callable[[CommandContext], Iterable[Completion]] | None = None
    is_read_only: bool = False  # A read-only command may run during a turn.
