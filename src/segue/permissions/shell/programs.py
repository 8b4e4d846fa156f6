"""Classification of common programs: which are read-only, and their approval prefixes."""

import re

from segue.permissions.shell.syntax import ShellWords, SimpleCommand, has_option
from segue.permissions.shell.wrappers import INTERPRETERS, SHELLS

# Programs whose arguments are not paths.
TEXT_PROGRAMS = (
    "echo", "printf", "true", "false", ":", "pwd", "whoami", "id", "uname", "nproc", "basename",
    "dirname", "seq", "sleep", "tr", "which", "type", "command", "exit", "date",
)  # fmt: skip
# Programs that read file names and metadata, but not content.
METADATA_PROGRAMS = (
    "ls", "stat", "du", "df", "test", "[", "realpath", "readlink", "cd", "find", "tree", "fd",
)  # fmt: skip
_READ_ONLY_PROGRAMS = (
    "cat", "head", "tail", "wc", "nl", "tac", "rev", "cut", "paste", "comm", "cmp", "diff", "od",
    "grep", "egrep", "fgrep", "rg", "sort", "uniq", "column", "fold", "jq", "file", "strings",
    "md5sum", "sha1sum", "sha256sum", "shasum", "cksum", "sed",
)  # fmt: skip
# Options with which a read-only program writes files or executes other programs.
_UNSAFE_OPTIONS = {
    "[": ("-v", "-R"),
    "test": ("-v", "-R"),
    "printf": ("-v",),
    "date": ("-s", "--set", "-f", "--file"),
    "fd": ("-x", "-X", "--exec", "--exec-batch"),
    "file": ("-C", "--compile"),
    "find": ("-delete", "-fls", "-fprint", "-fprint0", "-fprintf"),
    "git": ("--output", "--ext-diff", "--open-files-in-pager", "-O"),
    "rg": ("--pre", "--hostname-bin"),
    "sort": ("-o", "--output", "--compress-program"),
    "tree": ("-o", "-R"),
}
_GIT_READ_ONLY_COMMANDS = (
    "status", "diff", "log", "show", "blame", "grep", "shortlog", "describe", "rev-parse",
    "rev-list", "ls-files", "ls-tree", "cat-file", "merge-base", "show-ref", "for-each-ref",
    "check-ignore", "stash list", "stash show", "worktree list", "config --get", "config --list",
)  # fmt: skip
_GIT_LIST_COMMANDS = ("branch", "tag", "remote", "reflog")  # Read-only unless given a name.
_GIT_LIST_OPTIONS = ("-a", "-r", "-v", "-vv", "-l", "--all", "--list", "--show-current")

# Programs by approval prefix length. Any other program is approved as an exact command.
_ONE_WORD_PREFIXES = (
    "pytest", "mypy", "pyright", "flake8", "pylint", "black", "isort", "tsc", "eslint", "prettier",
    "jest", "vitest", "mocha", "rspec", "rubocop", "phpunit", "ctest", "gofmt", "rustfmt",
    "shellcheck", "mkdir",
)  # fmt: skip
_TWO_WORD_PREFIXES = (
    "git", "npm", "pnpm", "yarn", "bun", "deno", "cargo", "go", "make", "just", "pip", "pip3",
    "uv", "poetry", "ruff", "mvn", "gradle", "gradlew", "dotnet", "swift", "mix", "bundle", "rake",
    "composer", "docker", "gh",
)  # fmt: skip
_THREE_WORD_PREFIXES = (
    r"(npm|pnpm|yarn|bun) run|uv pip|gh \w+|docker compose|git (stash|remote|worktree)"
)
# Subcommands that execute arbitrary code from their remaining arguments.
_ARBITRARY_CODE_SUBCOMMANDS = (
    "run", "exec", "x", "dlx", "eval", "tool", "shell", "config", "submodule", "bisect", "rebase",
    "api", "container", "node",
)  # fmt: skip


def is_read_only(command: SimpleCommand) -> bool:
    program, *remainder = command.canonical_words
    name, arguments = program.text, tuple(remainder)
    if command.prefix or has_option(arguments, *_UNSAFE_OPTIONS.get(name, ())):
        return False
    has_computed_word = any(word.kind == "computed" for word in arguments)
    if name in TEXT_PROGRAMS:
        return not (has_computed_word and name in _UNSAFE_OPTIONS)
    if has_computed_word or command.directory is None:
        return False
    texts = [word.text for word in arguments]
    if name == "git":
        return _is_read_only_git_command(texts)
    if name == "sed":  # A sed script can write and execute, so allow only printing a line range.
        print_match = texts[:1] == ["-n"] and re.fullmatch(r"\d+(,(\d+|\$))?p", "".join(texts[1:2]))
        return bool(print_match) and not any(text.startswith("-") for text in texts[2:])
    if name == "uniq":  # uniq writes to its second operand.
        return all(re.fullmatch(r"-\w+", text) for text in texts[:-1]) and all(
            word.kind == "literal" for word in arguments
        )
    return name in METADATA_PROGRAMS or name in _READ_ONLY_PROGRAMS


def _is_read_only_git_command(texts: list[str]) -> bool:
    if texts and texts[0] in _GIT_LIST_COMMANDS:
        return all(text in _GIT_LIST_OPTIONS for text in texts[1:])
    return (
        " ".join(texts[:1]) in _GIT_READ_ONLY_COMMANDS
        or " ".join(texts[:2]) in _GIT_READ_ONLY_COMMANDS
    )


def get_approval_prefix(command: SimpleCommand) -> tuple[str, ...] | None:
    """Return the leading words of `command` to approve as a prefix, or None if none is safe."""
    words = command.canonical_words
    prefix_length = _get_prefix_length(command.program, words[len(command.prefix) + 1 :])
    prefix_words = words[: len(command.prefix) + prefix_length]
    if not prefix_length or any(word.kind != "literal" for word in prefix_words):
        return None
    return tuple(word.text for word in prefix_words)


def _get_prefix_length(program: str, arguments: ShellWords) -> int:
    first_argument, second_argument = [*(word.text for word in arguments[:2]), "", ""][:2]
    if program in _ONE_WORD_PREFIXES:
        return 1
    if program in SHELLS or re.fullmatch(INTERPRETERS, program):
        if first_argument == "-m" and second_argument in (*_ONE_WORD_PREFIXES, "unittest"):
            return 3
        return 2 if re.fullmatch(r"[\w.][\w./-]*\.\w+", first_argument) else 0
    if (
        re.fullmatch(_THREE_WORD_PREFIXES, f"{program} {first_argument}")
        and first_argument != "api"
    ):
        return 3 if _is_subcommand(second_argument) else 0
    return 2 if program in _TWO_WORD_PREFIXES and _is_subcommand(first_argument) else 0


def _is_subcommand(text: str) -> bool:
    return bool(re.fullmatch(r"[a-z][\w:-]*", text)) and text not in _ARBITRARY_CODE_SUBCOMMANDS
