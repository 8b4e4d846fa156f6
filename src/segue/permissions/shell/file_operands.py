"""Extraction of the path operands that common programs read, list, write or remove."""

import re
from collections.abc import Iterator
from itertools import takewhile

from segue.permissions.shell import git_effects
from segue.permissions.shell.programs import METADATA_PROGRAMS, TEXT_PROGRAMS
from segue.permissions.shell.syntax import (
    PathOperand,
    ShellScript,
    ShellWord,
    ShellWords,
    SimpleCommand,
    get_operands,
    has_option,
    split_git_options,
)

_SEARCH_PROGRAMS = ("rg", "grep", "egrep", "fgrep")
_LIST_PROGRAMS = ("ls", "stat", "du", "tree", "find")
_WRITES_LAST_OPERAND = ("cp", "install")
_WRITES_ALL_OPERANDS = ("tee", "shred", "truncate")
_MODIFIES_ALL_OPERANDS = ("rm", "mv", "touch", "chmod", "chown", "unlink")

# Prefixes of a path within one word: `--file=`, `if=`, curl's `@`, `-f`. `cut -d/` has no path.
_PATH_PREFIX = r"([\w-]+=@?|@|-[a-zA-Z](?=[^=]*/))(?=.*\w)"
# The value of these options is a pattern or a message, even if it resembles a path.
_TEXT_OPTIONS = ("--exclude", "--exclude-dir", "--ignore", "--ignore-glob", "--grep", "--regexp")
_TEXT_OPTIONS_BY_PROGRAM = {
    "git commit": ("-m", "--message"),
    "git log": ("-S", "-G"),
    **dict.fromkeys(_SEARCH_PROGRAMS, ("-e",)),
}
# With one of these options, the first operand of a search program or jq is a path, not a pattern.
_PATTERN_OPTIONS = ("-e", "--regexp", "-f", "--file", "--files", "--from-file")

_GIT_METADATA_COMMANDS = ("check-ignore", "ls-files", "rm")
_GIT_NO_CONTENT_PATTERN = (
    r"(branch|tag|remote|rev-parse|describe|merge-base|show-ref|for-each-ref|config)( .*)?"
    r"|(stash|worktree) list|log( (--oneline|--graph|--decorate|--all|--stat|-n?\d*|\w\S*))*"
)


def get_path_candidates(command: SimpleCommand) -> list[ShellWord]:
    """Return every argument of `command` that can be a path."""
    return (
        []
        if command.is_wrapper or command.program in TEXT_PROGRAMS
        else _extract_path_words(command.words[1:])
    )


def find_read_operands(script: ShellScript) -> Iterator[PathOperand]:
    """Yield the operands of `script` whose file content is known to be read."""
    yield from script.inputs
    for command in script.commands:
        if not (get_path_candidates(command) and _can_read_content(command)):
            continue
        words, directory = _extract_path_words(_strip_text_arguments(command)), command.directory
        if command.program == "git":
            directory = git_effects.get_working_directory(command)
            # An operand such as `HEAD:path` names a file in a commit.
            words += [
                word.strip_prefix(word.text.index(":") + 1) for word in words if ":" in word.text
            ]
        yield from ((word, directory) for word in words)


def find_listed_operands(script: ShellScript) -> Iterator[PathOperand]:
    """Yield the operands of `script` whose entries or metadata are known to be listed."""
    for command in script.commands:
        if command.program in _LIST_PROGRAMS:
            arguments = command.words[1:]
            if command.program == "find":
                arguments = tuple(takewhile(lambda word: not word.text.startswith("-"), arguments))
            yield from ((word, command.directory) for word in get_operands(arguments))


def find_written_operands(
    script: ShellScript, *, is_content_only: bool = False
) -> Iterator[PathOperand]:
    """Yield the operands that `script` is known to modify; it may also modify other files.

    With `is_content_only`, omit operations that write no file content, such as `rm` and `chmod`.
    """
    yield from script.outputs
    for command in script.commands:
        program, arguments = command.program, command.words[1:]
        if program == "dd":
            words = [word.strip_prefix(3) for word in arguments if word.text.startswith("of=")]
        elif program in _WRITES_ALL_OPERANDS:
            words = get_operands(arguments)
        elif program in _WRITES_LAST_OPERAND or (program == "ln" and not is_content_only):
            words = get_operands(arguments)[-1:]
        elif is_content_only:
            continue
        elif program == "git":
            yield from git_effects.find_overwritten_operands(command)
            continue
        elif program in _MODIFIES_ALL_OPERANDS or (
            program == "sed" and has_option(arguments, "-i", "--in-place")
        ):
            words = get_operands(arguments)
        else:
            continue
        yield from ((word, command.directory) for word in words)


def find_removed_operands(script: ShellScript) -> Iterator[PathOperand]:
    """Yield the operands that `script` is known to remove or overwrite recursively."""
    for command in script.commands:
        words = get_operands(command.words[1:])
        if command.program == "git":
            yield from git_effects.find_overwritten_operands(command)
        elif command.program in ("rm", "mv"):
            yield from (
                (word, command.directory)
                for word in (words if command.program == "rm" else words[:-1])
            )


def can_read_unnamed_files(command: SimpleCommand) -> bool:
    """Return whether `command` can read files that are not among its arguments."""
    if not _can_read_content(command):
        return False
    if command.program == "git":
        return not re.fullmatch(
            _GIT_NO_CONTENT_PATTERN, " ".join(word.text for word in _get_git_subcommand(command))
        )
    has_glob = any(word.kind == "glob" for word in get_path_candidates(command))
    return (
        command.program in (*_SEARCH_PROGRAMS, "diff") or has_glob or _has_file_list_option(command)
    )


def _extract_path_words(arguments: ShellWords) -> list[ShellWord]:
    prefix_matches = (
        (word, re.match(_PATH_PREFIX, word.text)) for word in arguments if word.kind != "glob"
    )
    return get_operands(arguments) + [
        word.strip_prefix(prefix_match.end())
        for word, prefix_match in prefix_matches
        if prefix_match
    ]


def _strip_text_arguments(command: SimpleCommand) -> ShellWords:
    """Return the arguments of `command` without those known to be patterns or messages."""
    arguments, name = command.words[1:], command.program
    if name == "git":
        name = " ".join(["git", *(word.text for word in _get_git_subcommand(command)[:1])])
    options = (*_TEXT_OPTIONS, *_TEXT_OPTIONS_BY_PROGRAM.get(name, ()))
    retained_words, remaining_words = [], iter(arguments)
    for word in remaining_words:
        if word.text in options:
            next(remaining_words, None)
        elif word.text.partition("=")[0] not in options:
            retained_words.append(word)
    if name in (*_SEARCH_PROGRAMS, "jq") and not has_option(arguments, *_PATTERN_OPTIONS):
        for pattern in get_operands(tuple(retained_words))[:1]:
            if pattern.kind == "literal":
                retained_words.remove(pattern)
    return tuple(retained_words)


def _can_read_content(command: SimpleCommand) -> bool:
    if command.program != "git":
        return command.program not in METADATA_PROGRAMS or _has_file_list_option(command)
    subcommand = _get_git_subcommand(command)
    if subcommand and subcommand[0].text == "status":
        return has_option(subcommand, "-v", "--verbose")  # Verbose status prints a diff.
    return not subcommand or subcommand[0].text not in _GIT_METADATA_COMMANDS


def _has_file_list_option(command: SimpleCommand) -> bool:
    """Return whether `command` reads file names from a file, which its error messages expose."""
    return any(re.match("--?files0?-", word.text) for word in command.words[1:])


def _get_git_subcommand(command: SimpleCommand) -> ShellWords:
    return split_git_options(command.words[1:])[1]
