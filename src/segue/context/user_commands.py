"""Loads user-defined slash commands from Markdown files."""

import os
import re
from collections.abc import Iterator

from msgspec import Struct

from segue.context.attachments import extract_mentions, get_mention_path
from segue.context.file_loader import ContextFileLoader
from segue.context.front_matter import FrontMatter
from segue.core.errors import UsageError
from segue.core.text import truncate_to_line
from segue.host.paths import is_within

_MAX_DEPTH = 2
# `$5.00` and `$10` are currency amounts, not placeholders. `\$1` is an escaped `$1`.
_PLACEHOLDER = r"(\\?)\$(ARGUMENTS\b|[1-9](?![.,]?\d))"


class UserCommand(Struct, frozen=True):
    name: str
    description: str
    argument_hint: str
    template: str
    path: str
    is_user_level: bool

    def render_prompt(self, arguments: str) -> str:
        """Substitute `arguments` into the template, and append those without a placeholder."""
        matches = re.findall(r"""\s*(?:"([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S+))""", arguments)
        words = ["".join(match_groups) for match_groups in matches]
        values = {"ARGUMENTS": arguments} | {
            str(position): word for position, word in enumerate(words, 1)
        }
        placeholders = {
            name for escape, name in re.findall(_PLACEHOLDER, self.template) if not escape
        }
        text = re.sub(
            _PLACEHOLDER,
            lambda match: match[0][1:] if match[1] else values.get(match[2], ""),
            self.template,
        )
        if "ARGUMENTS" in placeholders:
            return text
        unused_arguments = " ".join(words[int(max(placeholders)) :]) if placeholders else arguments
        return f"{text}\n\n{unused_arguments}".strip()


def discover_commands(file_loader: ContextFileLoader) -> list[UserCommand]:
    """Return the commands in the search roots of `file_loader`, sorted by name.

    Of duplicate names, the command nearest the working directory takes precedence.
    """
    commands: dict[str, UserCommand] = {}
    for root in file_loader.find_search_roots("commands"):
        for path in _walk_command_files(file_loader, root.path, root.is_user_level, 0):
            name = os.path.relpath(path, root.path)[:-3].replace(os.sep, ":")
            try:
                command = _read_command(
                    file_loader, path, re.sub(r"[ .]", "-", name.lower()), root.is_user_level
                )
            except UsageError as error:
                file_loader.report_problem_once(error)
            else:
                commands.setdefault(command.name, command)
    return [commands[name] for name in sorted(commands)]


def expand_command(file_loader: ContextFileLoader, command: UserCommand, arguments: str) -> str:
    """Return the prompt of `command` for `arguments`.

    Raise `UsageError` if a project's command would attach an outside file or a credential file.
    """
    prompt = command.render_prompt(arguments)
    if command.is_user_level:
        return prompt
    workspace = file_loader.workspace
    for name in extract_mentions(prompt) - extract_mentions(arguments):
        path = get_mention_path(name, workspace.directory)
        real_path = os.path.realpath(path) if os.path.isfile(path) else workspace.project_root
        is_outside = not is_within(real_path, workspace.project_root)
        if is_outside or file_loader.is_credential(real_path, is_user_level=False):
            raise UsageError(
                f"/{command.name} would attach {name}, which is outside the project or contains "
                f"credentials. Remove the mention from {workspace.abbreviate_path(command.path)}."
            )
    return prompt


def _walk_command_files(
    file_loader: ContextFileLoader, directory: str, is_user_level: bool, depth: int
) -> Iterator[str]:
    for entry in file_loader.list_directory(directory, is_user_level=is_user_level):
        path, name = os.path.join(directory, entry.name), entry.name.lower()
        if name.endswith(".md") and name != "readme.md":
            yield path
        elif depth < _MAX_DEPTH and os.path.isdir(entry) and not (depth and entry.is_symlink()):
            yield from _walk_command_files(file_loader, path, is_user_level, depth + 1)


def _read_command(
    file_loader: ContextFileLoader, path: str, name: str, is_user_level: bool
) -> UserCommand:
    front_matter = FrontMatter(
        file_loader.read_text(path, is_user_level=is_user_level),
        file_loader.workspace.abbreviate_path(path),
    )
    if not re.fullmatch(r"[\w:-]+", name):
        raise front_matter.create_error(
            "", f"a command's file name must be letters, digits or hyphens, not {name!r}."
        )
    if not (template := front_matter.body.strip()):
        raise front_matter.create_error("", "the command has no prompt. Write one in the file.")
    description = front_matter.get_text("description") or template.partition("\n")[0].lstrip("# ")
    hint = front_matter.get_text("argument-hint") or "[TEXT]"
    return UserCommand(
        name,
        truncate_to_line(description),
        truncate_to_line(hint, 40),
        template,
        path,
        is_user_level,
    )
