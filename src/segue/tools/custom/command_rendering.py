"""Substitution of argument values into a command. A shell receives text in variables only."""

import os
import re
import shlex
from collections.abc import Callable

from segue.core.errors import ToolError
from segue.core.messages import Json
from segue.tools.custom.declarations import ArgumentDeclaration, CommandDeclaration, Placeholder

TEXT_TYPES = ("str", "list")

_POSIX_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "mksh", "zsh")
# The delimiters that close and reopen each quoting context.
_QUOTE_DELIMITERS = {"single": ("'", "'"), "ansi": ("'", "$'"), "double": ('"', '"')}


def get_shell_dialect(command: CommandDeclaration) -> str:
    name = os.path.basename(command.shell or "").lower().removesuffix(".exe")
    return "posix" if name in _POSIX_SHELLS else "pwsh" if name in ("pwsh", "powershell") else ""


def validate_values(command: CommandDeclaration, values: Json) -> None:
    """Raise `ToolError` if one of `values` could be parsed as code or an option in `command`."""
    arguments = {argument.name: argument for argument in command.arguments}
    for placeholder in (
        fragment for word in command.words for fragment in word if isinstance(fragment, Placeholder)
    ):
        if arguments[placeholder.name].type in TEXT_TYPES:
            for text in _format_words(arguments[placeholder.name], placeholder, values):
                if error := _find_value_error(command, placeholder, text):
                    raise ToolError(f"The value of `{placeholder.name}` {error}.")


def render_for_execution(
    command: CommandDeclaration, values: Json
) -> tuple[list[str], dict[str, str]]:
    """Return the argv for `command` with `values`, and the environment variables it references."""
    env: dict[str, str] = {}

    def bind_variable(placeholder: Placeholder, text: str) -> str:
        env[name := f"SEGUE_VALUE_{len(env)}"] = text
        return _format_variable_reference(
            placeholder, f"env:{name}" if get_shell_dialect(command) == "pwsh" else name
        )

    return _build_argv(command, values, bind_variable), env


def render_for_review(command: CommandDeclaration, values: Json) -> str:
    """Return equivalent shell text with `values` inlined, for the gate and approval prompts."""
    assignments: list[str] = []

    def quote_value(placeholder: Placeholder, text: str) -> str:
        quoted_text = "'" + text.replace("'", "'\"'\"'") + "'"
        if placeholder.is_nested:
            assignments.append(f"{(name := f'value{len(assignments)}')}={quoted_text}\n")
            return _format_variable_reference(placeholder, name)
        closing_quote, opening_quote = _QUOTE_DELIMITERS.get(placeholder.quoting, ("", ""))
        return closing_quote + quoted_text + opening_quote

    argv = _build_argv(command, values, quote_value)
    return (
        "".join(assignments) + argv[-1]
        if get_shell_dialect(command) == "posix"
        else shlex.join(argv)
    )


def _find_value_error(
    command: CommandDeclaration, placeholder: Placeholder, text: str
) -> str | None:
    if "\0" in text:
        return "must not contain a NUL character"
    if placeholder.quoting == "integer":
        return None if re.fullmatch(r"-?[0-9]+", text) else f"must be an integer, not {text[:50]!r}"
    is_code = placeholder.quoting == "plain" or placeholder.name in command.reparsed_arguments
    if is_code and not re.fullmatch(r"[\w@%+=:,./-]+", text):
        return "is parsed by a shell, so it may contain only letters, digits and @%+=:,./_-"
    if command.evaluates_arithmetic and re.search(r"[$`]|[<>]\(", text.partition("[")[2]):
        return "must not contain $ or ` after a [, because the shell might execute it"
    if placeholder.name in command.option_like_arguments and text.startswith("-"):
        return "cannot begin with -, which would make it an option. For a file, write ./-name"
    return None


def _build_argv(
    command: CommandDeclaration, values: Json, escape_value: Callable[[Placeholder, str], str]
) -> list[str]:
    arguments = {argument.name: argument for argument in command.arguments}

    def render_fragment(fragment: str | Placeholder) -> str:
        if isinstance(fragment, str):
            return fragment
        argument = arguments[fragment.name]
        texts = _format_words(argument, fragment, values)
        if (
            command.shell
            and argument.type in TEXT_TYPES
            and fragment.quoting not in ("plain", "integer")
        ):
            texts = [escape_value(fragment, text) for text in texts]
        return " ".join(texts)

    if command.shell:
        options = ["-NoProfile", "-Command"] if get_shell_dialect(command) == "pwsh" else ["-c"]
        return [command.shell, *options, "".join(map(render_fragment, command.words[0]))]
    argv: list[str] = []
    for word in command.words:
        if len(word) == 1 and isinstance(placeholder := word[0], Placeholder):
            argv += _format_words(arguments[placeholder.name], placeholder, values)
        else:
            argv.append("".join(map(render_fragment, word)))
    return argv


def _format_words(
    argument: ArgumentDeclaration, placeholder: Placeholder, values: Json
) -> list[str]:
    """Return the words for `argument`: none if it is omitted, and one per item for a list."""
    value = values.get(argument.name)
    if value is None or (value == "" and not argument.required):
        return []
    if argument.to is not None and argument.type == "bool":
        return [argument.to] if value else []
    return [
        placeholder.format.format(item) for item in (value if isinstance(value, list) else [value])
    ]


def _format_variable_reference(placeholder: Placeholder, variable: str) -> str:
    if placeholder.quoting in ("double", "heredoc"):
        return f"${{{variable}}}"
    closing_quote, opening_quote = _QUOTE_DELIMITERS.get(placeholder.quoting, ("", ""))
    return f'{closing_quote}"${{{variable}}}"{opening_quote}'
