"""Lookup, execution and completion of slash commands and `!` shell commands."""

import asyncio
import contextlib
import re
from collections.abc import Iterator

from segue.commands.base import Completion, SlashCommand
from segue.commands.parsing import create_unknown_command_error, parse_command, starts_with_path
from segue.controller.active_session import ActiveSession
from segue.controller.channel import EventChannel
from segue.controller.events import CommandFinished
from segue.core.errors import SegueError, UsageError
from segue.core.events import Notice
from segue.providers.model_catalog import list_priced_models


class CommandDispatcher:
    """Runs commands on `session` and reports their errors as notices."""

    def __init__(self, session: ActiveSession, channel: EventChannel) -> None:
        self._session, self._channel = session, channel

    def list_commands(self) -> list[SlashCommand]:
        # Deferred, so that the chat accepts input before the command modules are imported.
        from segue.commands.registry import list_commands

        return list_commands(self._session)

    def find_command(self, name: str) -> SlashCommand | None:
        """Return the command whose name or alias is `name`."""
        commands = self.list_commands() if name else ()
        return next((c for c in commands if name in (c.name, c.alias)), None)

    async def run_command(self, line: str) -> str | None:
        """Run the slash command in `line` and return the prompt that it produces, if any.

        A `line` that is not a command is returned unchanged.
        """
        if (parsed_command := parse_command(line)) is None:
            return line
        name, arguments = parsed_command
        with self._report_errors(f"/{name}"):
            if (command := self.find_command(name or "help")) is None:
                if starts_with_path(line):
                    return line
                names = (candidate.name for candidate in self.list_commands())
                raise create_unknown_command_error(name, names, "/help lists the commands.")
            if arguments and not command.usage:
                raise UsageError(f"/{command.name} takes no arguments.")
            if not command.is_read_only:
                self._require_idle_agent(f"/{command.name}")
            prompt = await command.run(self._session, arguments)
            self._channel.emit(CommandFinished(command.name))
            return prompt
        return None

    async def run_shell_command(self, command: str) -> None:
        """Run the user's shell `command` and add its output to the session."""
        from segue.commands.shell import run_user_shell_command

        with self._report_errors("the shell command"):
            self._require_idle_agent("a shell command")
            await run_user_shell_command(self._session, command)

    async def load_model_catalog(self) -> None:
        catalog = self._session.model_catalog
        providers = {server.prices for server in self._session.agent.settings.servers.values()}
        for provider in filter(None, providers - catalog.keys()):
            # In a thread, because the catalog is slow to import.
            catalog[provider] = await asyncio.to_thread(list_priced_models, provider)

    def get_completions(self, line: str) -> list[Completion]:
        if not (match := re.fullmatch(r"/([\w:-]*)(?: +(\S*))?", line.lower())):
            return []
        name, argument = match.groups()
        with contextlib.suppress(SegueError):
            if argument is None:
                return self._complete_name(name)
            if (command := self.find_command(name)) and command.complete:
                candidates = command.complete(self._session)
                matches = (item for item in candidates if argument in item[0].lower())
                return sorted(matches, key=lambda item: not item[0].lower().startswith(argument))
        return []

    def _complete_name(self, prefix: str) -> list[Completion]:
        """Return the commands that start with `prefix`, with an exact name or alias first."""
        matches = [
            c for c in self.list_commands() if c.name.startswith(prefix) or c.alias == prefix
        ]
        matches.sort(key=lambda c: not prefix or prefix not in (c.name, c.alias))
        return [(f"/{command.name}", command.help) for command in matches]

    def _require_idle_agent(self, operation: str) -> None:
        if self._session.agent.is_busy:
            raise UsageError(
                f"Cannot run {operation} while a turn is running. Wait, or interrupt the turn."
            )

    @contextlib.contextmanager
    def _report_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except SegueError as error:
            self._channel.show_event(Notice(str(error)))
        except OSError as error:
            path_suffix = f": {error.filename}" if error.filename else ""
            reason = f"{error.strerror or error}{path_suffix}"
            self._channel.show_event(Notice(f"Cannot run {operation}: {reason}."))
