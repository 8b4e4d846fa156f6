"""Parsing and matching of the allow, ask and deny rules in the configuration."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from segue.config.settings import Settings
from segue.core.actions import ToolAction
from segue.core.errors import ToolError, UsageError
from segue.core.globs import Glob
from segue.core.text import suggest_closest_match
from segue.host.lookalikes import normalize_name
from segue.host.paths import is_within
from segue.host.workspace import Workspace
from segue.permissions.shell.syntax import (
    ShellWord,
    ShellWords,
    SimpleCommand,
    has_option,
    split_git_options,
)

RuleEffect = Literal["deny", "ask", "allow"]
RuleMatch = Literal["yes", "maybe", "no"]

_PATH_TOOLS = (
    "read", "write", "read_file", "write_file", "edit_file", "delete_file", "file_info",
    "list_dir", "find_files", "search_files",
)  # fmt: skip
_COMMAND_TOOLS = (
    "bash", "git_add", "git_commit", "git_create_branch", "git_checkout", "git_restore",
)  # fmt: skip


class PermissionRule(Struct, frozen=True, kw_only=True):
    """A parsed rule. Without `words`, `base_paths` and `host`, it matches every call of `tool`."""

    effect: RuleEffect
    text: str
    tool: str
    words: tuple[str, ...] = ()
    base_paths: tuple[str, ...] = ()  # The path pattern up to its first wildcard, made absolute.
    relative_glob: Glob | None = None  # The remainder of the path pattern.
    host: str = ""
    is_relative: bool = False  # True if the path pattern is relative to the workspace.

    def __str__(self) -> str:
        return f"{self.effect} rule `{self.text}`"

    def matches_tool(self, tool: str) -> bool:
        is_tool_rule = not (self.words or self.base_paths or self.host)
        return is_tool_rule and fnmatchcase(tool.lower(), self.tool)

    def matches_host(self, host: str) -> bool:
        return bool(self.host) and (fnmatchcase(host, self.host) or host.endswith("." + self.host))

    def matches_path(self, tool: str, path: str, *, is_write: bool) -> bool:
        if not self._is_file_rule(tool, is_write=is_write):
            return False
        path = _normalize_path(self.effect, path)
        for base_path in (_normalize_path(self.effect, base_path) for base_path in self.base_paths):
            if is_within(path, base_path):
                components = path.removeprefix(base_path).strip("/").split("/")
                # A rule that matches a directory also matches its descendants.
                ancestors = accumulate(components, os.path.join)
                if not self.relative_glob or any(
                    map(self.relative_glob.matches_path, filter(None, ancestors))
                ):
                    return True
        return False

    def can_match_within(self, tool: str, directory: str, *, is_write: bool) -> bool:
        """Return whether `directory` can contain a file that this rule matches."""
        return self._is_file_rule(tool, is_write=is_write) and any(
            (is_within(base_path, directory) and os.path.lexists(base_path))
            or (self.relative_glob and is_within(directory, base_path))
            for base_path in self.base_paths
        )

    def has_target_within(self, tool: str, directory: str) -> bool:
        """Return whether `directory` contains an existing base path of this rule."""
        return self._is_file_rule(tool, is_write=True) and any(
            base_path != directory
            and is_within(base_path, directory)
            and os.path.lexists(base_path)
            for base_path in self.base_paths
        )

    def _is_file_rule(self, tool: str, *, is_write: bool) -> bool:
        if self.tool == "read":  # A read restriction also applies to edits, which expose content.
            return not is_write or self.effect != "allow"
        if self.tool == "write":
            return is_write or self.effect == "allow"
        return self.tool == tool

    def is_command_rule(self, tool: str) -> bool:
        return bool(self.words) and self.tool in ("bash", tool)

    def matches_prefix(self, command: SimpleCommand) -> bool:
        words = command.canonical_words
        patterns = self.words[:-1] if self.words[-1] == "*" else self.words
        return len(words) >= len(patterns) and all(
            word.kind != "computed" and _matches_pattern(word.text, pattern)
            for word, pattern in zip(words, patterns, strict=False)
        )

    def match_command(self, command: SimpleCommand) -> RuleMatch:
        """Match `command` conservatively, allowing options anywhere and intervening arguments."""
        program, patterns = self.words[0], [word for word in self.words[1:] if word != "*"]
        name, arguments = command.program, command.words[1:]
        if name.startswith("git-"):
            name, arguments = "git", (ShellWord(name[4:]), *arguments)
        if not _matches_pattern(name, program.rpartition("/")[2].lower()):
            return "no"
        if name == "git" and patterns and not patterns[0].startswith("-"):
            options, arguments = split_git_options(arguments)
            if any(
                word.kind != "literal"
                for word in (*(option[0] for option in options), *arguments[:1])
            ):
                return "maybe"
            if not arguments or not _matches_pattern(arguments[0].text, patterns[0]):
                return "no"
        if _matches_arguments(arguments, patterns):
            return "yes"
        return "maybe" if any(_can_expand_to(word, patterns) for word in arguments) else "no"


def _matches_pattern(text: str, pattern: str) -> bool:
    # Other agents write `git push:*` for a prefix match.
    return fnmatchcase(text, pattern) or text == pattern.removesuffix(":*")


def _can_expand_to(word: ShellWord, patterns: list[str]) -> bool:
    if word.kind == "glob":
        return any(fnmatchcase(pattern, word.text) for pattern in patterns)
    return word.kind == "computed"


def _matches_arguments(arguments: ShellWords, patterns: list[str]) -> bool:
    remaining_arguments = iter(arguments)
    for pattern in patterns:
        if re.fullmatch(r"-[A-Za-z]+", pattern):
            is_match = all(has_option(arguments, f"-{letter}") for letter in pattern[1:])
        elif pattern.startswith("-"):
            is_match = has_option(arguments, pattern) or any(
                _matches_pattern(word.text, pattern) for word in arguments
            )
        else:
            is_match = any(_matches_pattern(word.text, pattern) for word in remaining_arguments)
        if not is_match:
            return False
    return True


class FilteredReadAction(ToolAction, frozen=True):
    """An action that reads a directory and omits the files that `ReadDenyFilter` denies."""


class UndeclaredPathAction(ToolAction, frozen=True):
    """An action with undeclared effects whose arguments contain `paths`."""

    paths: tuple[str, ...] = ()


class ReadDenyFilter:
    """Matches the files that deny rules prevent a tool from reading."""

    def __init__(self, rules: Iterable[PermissionRule], tool: str) -> None:
        self._tool = tool
        self._rules = [rule for rule in rules if rule.effect == "deny"]

    def is_denied(self, path: str) -> bool:
        return any(rule.matches_path(self._tool, path, is_write=False) for rule in self._rules)

    def can_match_within(self, directory: str) -> bool:
        return any(
            rule.can_match_within(self._tool, directory, is_write=False) for rule in self._rules
        )


def parse_rules(settings: Settings, workspace: Workspace) -> list[PermissionRule]:
    """Parse the rules in `settings`, resolving relative path patterns against `workspace`.

    Call this once per session, so that a later symbolic link cannot redirect a rule.
    """
    effects: tuple[RuleEffect, ...] = ("deny", "ask", "allow")
    return [
        _parse_rule(effect, text, workspace)
        for effect in effects
        for text in getattr(settings.permissions, effect)
    ]


def rebase_rules(rules: Iterable[PermissionRule], workspace: Workspace) -> list[PermissionRule]:
    """Return `rules` with their relative path patterns resolved against another `workspace`.

    A deny or ask rule also keeps its original paths; an allow rule does not.
    """
    return [_rebase_rule(rule, workspace) if rule.is_relative else rule for rule in rules]


def _rebase_rule(rule: PermissionRule, workspace: Workspace) -> PermissionRule:
    rebased_rule = _parse_rule(rule.effect, rule.text, workspace)
    if rule.effect == "allow":
        return rebased_rule
    return replace(rule, base_paths=tuple({*rule.base_paths, *rebased_rule.base_paths}))


def _parse_rule(effect: RuleEffect, text: str, workspace: Workspace) -> PermissionRule:
    roots = (workspace.directory, workspace.project_root)
    try:
        return _parse_rule_text(effect, text.strip(), roots)
    except (ValueError, ToolError) as error:
        raise UsageError(f"Invalid rule {text!r} in permissions.{effect}: {error}") from None


def _parse_rule_text(effect: RuleEffect, text: str, roots: tuple[str, ...]) -> PermissionRule:
    match = re.fullmatch(r"([\w*.-]+)\s*(?:\(([^\0]+)\))?", text)
    if not match or (match[2] and match[2].isspace()):
        raise ValueError("expected `tool` or `tool(pattern)`, such as `bash(git push)`.")
    tool, pattern = match[1].lower(), (match[2] or "").strip()
    if not pattern and tool in ("read", "write"):
        pattern = "**" if effect == "allow" else "/**"
    if not pattern:
        return PermissionRule(effect=effect, text=text, tool=tool)
    if tool in _PATH_TOOLS:
        base_paths, relative_glob = _parse_path_pattern(effect, pattern, roots)
        return PermissionRule(
            effect=effect,
            text=text,
            tool=tool,
            base_paths=base_paths,
            relative_glob=relative_glob,
            is_relative=not os.path.isabs(os.path.expanduser(pattern)),
        )
    if tool in _COMMAND_TOOLS:
        return PermissionRule(
            effect=effect, text=text, tool=tool, words=_parse_command_pattern(effect, pattern)
        )
    if tool == "fetch":
        if not re.fullmatch(r"[a-zA-Z0-9*._-]+", pattern):
            raise ValueError(f"{pattern!r} is not an ASCII host name, as in `fetch(example.com)`.")
        return PermissionRule(effect=effect, text=text, tool=tool, host=pattern.lower().strip("."))
    hint = suggest_closest_match(tool, [*_COMMAND_TOOLS, *_PATH_TOOLS, "fetch"])
    raise ValueError(f"tool '{tool}' does not accept a pattern. {hint}")


def _parse_command_pattern(effect: RuleEffect, pattern: str) -> tuple[str, ...]:
    import shlex

    lexer = shlex.shlex(pattern, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = tuple(lexer)
    if not words or any(not word.strip("();<>|&") for word in words):
        raise ValueError(f"{pattern!r} is not one simple command. Write one rule per command.")
    if effect != "allow" and "=" in words[0]:
        raise ValueError(f"remove the assignment {words[0]!r}; a rule matches any environment.")
    return words


def _parse_path_pattern(
    effect: RuleEffect, pattern: str, roots: tuple[str, ...]
) -> tuple[tuple[str, ...], Glob | None]:
    if pattern[0] in "\"'" or ", " in pattern:
        raise ValueError(f"{pattern!r} is not one path without quotes. Use {{a,b}} for several.")
    pattern = os.path.expanduser(pattern)
    if "/" not in pattern.rstrip("/") and pattern.rstrip("/") not in ("**", ".", ".."):
        pattern = f"**/{pattern}"
    components = f"/{os.path.normpath(pattern)}".removesuffix("/**").split("/")[1:]
    wildcard_index = next(
        (index for index, name in enumerate(components) if set(name) & set("*?[{")), len(components)
    )
    base_path = "".join(f"{name}/" for name in components[:wildcard_index])
    base_paths = {os.path.normpath(os.path.join(root, base_path)) for root in roots}
    # A symbolic link in a repository must not redirect a relative allow rule.
    if effect != "allow" or os.path.isabs(pattern):
        base_paths |= {os.path.realpath(base_path) for base_path in base_paths}
    remainder = _normalize_path(effect, "/".join(components[wildcard_index:]))
    return tuple(base_paths), Glob(f"./{remainder}") if remainder else None


def _normalize_path(effect: RuleEffect, path: str) -> str:
    """Normalize the case and Unicode form of `path`, unless `effect` is "allow".

    A file system may be case-insensitive, and the file tools match look-alike names.
    """
    return path if effect == "allow" else normalize_name(path).lower()
