"""Static analysis of the effect of git commands on the working tree."""

import os
import re

from segue.permissions.shell.syntax import (
    PathOperand,
    ShellWord,
    ShellWords,
    SimpleCommand,
    get_absolute_path,
    get_operands,
    has_option,
    split_git_options,
)

_TREE_CHANGING_COMMANDS = (
    "merge", "pull", "rebase", "cherry-pick", "revert", "am", "bisect", "sparse-checkout",
)  # fmt: skip
_STASH_ONLY_COMMANDS = ("list", "show", "drop", "clear", "create", "store")
_CREATE_BRANCH_OPTIONS = ("-b", "-B", "-c", "-C", "--create")
_IN_PROGRESS_REFS = {
    "merge": "MERGE_HEAD",
    "rebase": "ORIG_HEAD",
    "cherry-pick": "CHERRY_PICK_HEAD",
}


def can_change_whole_tree(command: SimpleCommand) -> bool:
    """Return whether `command` is a git command that can change any tracked file."""
    if command.program != "git" or not (words := split_git_options(command.words[1:])[1]):
        return False
    subcommand, *remainder = (word.text for word in words)
    has_pathspec = "--" in remainder[:-1] or "." in remainder
    if subcommand in ("checkout", "switch"):
        is_branch_creation = len(remainder) == 2 and remainder[0] in _CREATE_BRANCH_OPTIONS
        return not (has_pathspec or is_branch_creation)
    if subcommand == "stash":
        return not (has_pathspec or (remainder and remainder[0] in _STASH_ONLY_COMMANDS))
    if subcommand == "reset":
        return has_option(words, "--hard", "--merge", "--keep")
    return subcommand in _TREE_CHANGING_COMMANDS


def get_diff_arguments(command: SimpleCommand) -> list[tuple[str, ...]]:
    """Return the `git diff-tree` argument lists that show the files `command` can change."""
    subcommand, *remainder = split_git_options(command.words[1:])[1]
    words = _get_literal_texts(remainder)
    revisions = [
        "@{-1}" if word == "-" else word
        for word in words
        if word == "-" or not word.startswith("-")
    ]
    if has_option(tuple(remainder), "--continue", "--abort", "--skip"):
        return (
            [("HEAD", _IN_PROGRESS_REFS[subcommand.text])]
            if subcommand.text in _IN_PROGRESS_REFS
            else []
        )
    match subcommand.text:
        case "cherry-pick" | "revert":
            return [(commit,) for commit in revisions]
        case "merge":
            return [("--merge-base", "HEAD", commit) for commit in revisions or ["@{u}"]]
        case "pull":  # Approximated by the most recent fetch.
            commit = "/".join(revisions).removeprefix("./") if revisions[1:] else "@{u}"
            return [("--merge-base", "HEAD", commit)]
        case "rebase":
            return [("HEAD", commit) for commit in revisions or ["@{u}"]]
        case "checkout" if _get_paths_after_commit(tuple(remainder)):
            return []
        case "checkout" | "switch" | "reset":
            return [("HEAD", commit) for commit in revisions]
    return []


def get_source_commits(command: SimpleCommand) -> list[str]:
    """Return the commit that `command` restores paths from, or all candidates for it."""
    if command.program != "git" or not (overwritten_words := _get_overwritten_words(command)):
        return []
    subcommand, *remainder = split_git_options(command.words[1:])[1]
    commits = []
    if subcommand.text == "checkout":
        commits = [word for word in get_operands(tuple(remainder)) if word not in overwritten_words]
    elif subcommand.text == "restore":
        for word, next_word in zip(remainder, [*remainder[1:], ShellWord("")], strict=True):
            if option_match := re.match("--source=?|-s", word.text):
                commits = [
                    word.strip_prefix(option_match.end())
                    if word.text[option_match.end() :]
                    else next_word
                ]
    return _get_literal_texts(commits[:1])


def _get_literal_texts(words: list[ShellWord]) -> list[str]:
    return [
        variant.text for word in words for variant in word.variants if variant.kind == "literal"
    ]


def find_overwritten_operands(command: SimpleCommand) -> list[PathOperand]:
    """Return the paths that `command` overwrites or removes, with their base directory."""
    return [(word, get_working_directory(command)) for word in _get_overwritten_words(command)]


def _get_overwritten_words(command: SimpleCommand) -> list[ShellWord]:
    subcommand, *remainder = split_git_options(command.words[1:])[1] or [ShellWord("")]
    arguments, texts = tuple(remainder), [word.text for word in remainder]
    if subcommand.text == "checkout" and "--" in texts:
        return remainder[texts.index("--") + 1 :]
    if subcommand.text == "checkout":  # An operand that is not an existing path is a branch.
        candidates = (
            (word, get_absolute_path(word, get_working_directory(command)))
            for word in get_operands(arguments)
        )
        existing_operands = [word for word, path in candidates if path and os.path.lexists(path)]
        return existing_operands + _get_paths_after_commit(arguments)
    is_index_only = has_option(arguments, "--staged", "-S", "--cached") and not has_option(
        arguments, "--worktree", "-W"
    )
    can_modify_files = subcommand.text in ("restore", "rm", "mv", "clean") and not is_index_only
    return get_operands(arguments) if can_modify_files else []


def _get_paths_after_commit(arguments: ShellWords) -> list[ShellWord]:
    return [] if has_option(arguments, "-b", "-B", "--orphan") else get_operands(arguments)[1:]


def get_working_directory(command: SimpleCommand) -> str | None:
    """Return the working directory of `command` after git's `-C` options, or None if unknown."""
    directory = command.directory
    for option in split_git_options(command.words[1:])[0]:
        if option[0].text == "-C":
            directory = get_absolute_path(option[-1], directory)
    return directory
