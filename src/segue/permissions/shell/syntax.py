"""Data types for a parsed shell command, and helpers for its arguments."""

import os
from typing import Literal

from msgspec import Struct

from segue.host.paths import MAX_PATH

_SYSTEM_DIRECTORIES = (
    "/bin",
    "/usr/bin",
    "/usr/local/bin",
    "/sbin",
    "/usr/sbin",
    "/opt/homebrew/bin",
)
_GIT_VALUE_OPTIONS = (
    "-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source",
    "--super-prefix", "--shallow-file",
)  # fmt: skip
_GIT_NEUTRAL_OPTIONS = ("-C", "-P", "--no-pager", "--no-optional-locks", "--literal-pathspecs")


class ShellWord(Struct, frozen=True):
    text: str  # Unquoted. Expansions are left as written.
    kind: Literal["literal", "glob", "computed"] = "literal"
    has_download: bool = False  # True if the word contains the output of a download.
    expansions: "ShellWords" = ()  # The likely values of a computed word.

    @property
    def variants(self) -> "ShellWords":
        return self.expansions or (self,)

    def strip_prefix(self, length: int) -> "ShellWord":
        """Return this word without its first `length` characters, such as `of=` before a path."""
        expansions = tuple(expansion.strip_prefix(length) for expansion in self.expansions)
        return ShellWord(self.text[length:], self.kind, expansions=expansions)


ShellWords = tuple[ShellWord, ...]
PathOperand = tuple[ShellWord, str | None]  # A path word and its base directory, if known.


class SimpleCommand(Struct, frozen=True, kw_only=True):
    """One program invocation within a shell command line."""

    words: ShellWords
    prefix: ShellWords = ()  # Preceding words that alter its behavior: `X=1`, `sudo`.
    directory: str | None = None  # None if an earlier `cd` has an unknown target.
    is_wrapper: bool = False  # True if it only runs other commands.
    is_download_execution: bool = False

    @property
    def program(self) -> str:
        return get_program_name(self.words[0])

    @property
    def canonical_words(self) -> ShellWords:
        """The words that approvals match, without system directories and neutral git options."""
        directory, name = os.path.split(self.words[0].text)
        program = ShellWord(name) if directory in _SYSTEM_DIRECTORIES else self.words[0]
        arguments = self.words[1:]
        if program.text == "git":
            options, command = split_git_options(arguments)
            if all(option[0].text in _GIT_NEUTRAL_OPTIONS for option in options):
                arguments = command
        return (*self.prefix, program, *arguments)


class ShellScript(Struct):
    commands: list[SimpleCommand] = []
    # The targets of redirections.
    inputs: list[PathOperand] = []
    outputs: list[PathOperand] = []
    uncertainty: str = ""  # Why the script may run programs that are not in `commands`.
    can_alter_shell_state: bool = (
        False  # True if it changes how later commands run, as `PATH=.` does.
    )
    has_fork_bomb: bool = False


def get_program_name(word: ShellWord) -> str:
    # Program lookup is case-insensitive on macOS.
    return word.text.rpartition("/")[2].lower()


def split_git_options(arguments: ShellWords) -> tuple[list[ShellWords], ShellWords]:
    """Split `arguments` into git's global options, with their values, and the subcommand words."""
    options, index = [], 0
    while index < len(arguments) and arguments[index].text.startswith("-"):
        word_count = 2 if arguments[index].text in _GIT_VALUE_OPTIONS else 1
        options.append(arguments[index : index + word_count])
        index += word_count
    return options, arguments[index:]


def get_operands(arguments: ShellWords) -> list[ShellWord]:
    texts = [word.text for word in arguments]
    end = texts.index("--") if "--" in texts else len(texts)
    return [word for word in arguments[:end] if not word.text.startswith("-")] + list(
        arguments[end + 1 :]
    )


def has_option(arguments: ShellWords, *options: str) -> bool:
    """Return whether `arguments` contain one of `options`, also combined or abbreviated.

    `-r` matches `-fr`, and `--recursive` matches `--recur` and `--recursive=x`.
    """
    for word in arguments:
        name = word.text.partition("=")[0]
        if name.startswith("--"):
            if len(name) > 2 and any(option.startswith(name) for option in options):
                return True
        elif name.startswith("-") and any(
            option[1] in name if len(option) == 2 else option == name for option in options
        ):
            return True
    return False


def get_absolute_path(word: ShellWord, directory: str | None) -> str | None:
    """Return the absolute path of `word` relative to `directory`, or None if not statically known.

    Symbolic links are not resolved.
    """
    if word.kind == "computed" or not 0 < len(word.text) < MAX_PATH:
        return None
    if word.text.startswith("/"):
        return word.text
    return None if directory is None else f"{directory}/{word.text}"
