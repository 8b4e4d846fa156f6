"""Removal of omitted optional arguments from a command template."""

import re
from collections.abc import Collection

from msgspec.structs import replace

from segue.core.errors import ToolError
from segue.core.messages import Json
from segue.tools.custom.declarations import CommandDeclaration, Placeholder

TemplateWord = list[str | Placeholder]


def remove_omitted_arguments(command: CommandDeclaration, values: Json) -> CommandDeclaration:
    """Return `command` without the placeholders of arguments that `values` omits.

    Raises `ToolError` if removing a placeholder could change the meaning of the remaining words.
    """
    omitted_names = {
        argument.name
        for argument in command.arguments
        if not (argument.type == "bool" and argument.to is not None)  # Rendering handles flags.
        and argument.default is None
        and values.get(argument.name) in ((None, []) if argument.required else (None, [], ""))
    }
    if command.shell:
        return replace(
            command, words=[_remove_script_placeholders(command.words[0], omitted_names)]
        )
    words: list[TemplateWord] = []
    for previous_word, word in zip([[], *command.words], command.words, strict=False):
        names = [fragment.name for fragment in word if isinstance(fragment, Placeholder)]
        if not (omitted_name := next((name for name in names if name in omitted_names), None)):
            words.append(word)
        elif not omitted_names.issuperset(names):
            raise _create_required_error(
                omitted_name, "its placeholder shares a word with another one"
            )
        elif not _format_template(word).startswith("-") and _is_option_for_argument(
            _format_template(previous_word), omitted_name
        ):
            words.pop()
    return replace(command, words=words)


def _remove_script_placeholders(
    fragments: TemplateWord, omitted_names: Collection[str]
) -> TemplateWord:
    retained_fragments: TemplateWord = []
    for index, fragment in enumerate(fragments):
        if isinstance(fragment, str) or fragment.name not in omitted_names:
            retained_fragments.append(fragment)
            continue
        previous_word_match = re.search(
            r"(?<!\S)(\S*[^\s<>\\])(?:[ \t]|\\\n)+\Z", _format_template(fragments[:index])
        )
        is_word_end = re.match(r"[\s;|&)]|\Z", _format_template(fragments[index + 1 :]))
        if not (previous_word_match and is_word_end and fragment.quoting == "bare"):
            raise _create_required_error(
                fragment.name, "its placeholder is not a separate word in the script"
            )
        if _is_option_for_argument(previous_word_match[1], fragment.name):
            retained_fragments[-1] = _format_template(retained_fragments[-1:]).removesuffix(
                previous_word_match[0]
            )
    return retained_fragments


def _is_option_for_argument(word: str, name: str) -> bool:
    """Return whether `word` is the option for the argument `name`, as in `-n {n}`.

    Raises `ToolError` for any other option, as in `-l {path}`, which may require a value.
    """
    if word == "--" or not re.fullmatch(r"-[\w-]+", word):
        return False
    if word.lstrip("-").replace("-", "_") != name.replace("-", "_"):
        raise _create_required_error(name, f"{word} may require a value")
    return True


def _format_template(fragments: TemplateWord) -> str:
    return "".join(fragment if isinstance(fragment, str) else "{}" for fragment in fragments)


def _create_required_error(name: str, reason: str) -> ToolError:
    return ToolError(
        f"`{name}` cannot be omitted, because {reason}. "
        "Provide it, or set `default` in the tool file."
    )
