"""Detects syntax errors that a file change introduced, by parsing only. Imported lazily."""

import os
import re
import sys
import time
import warnings
from collections.abc import Callable

from msgspec import Struct

from segue.tools.builtin.file_changes import FileChange
from segue.tools.builtin.file_planning import decode_content_leniently
from segue.tools.builtin.text_replacement import quote_lines
from segue.tools.context import ToolContext
from segue.tools.output import sanitize_text

MAX_CHECKED_BYTES = 512 * 1024
_TIME_LIMIT_SECONDS = 1.0  # CPU time per call; a parse in progress may exceed this limit

# An unterminated string or comment matches to its end, which keeps the scans linear.
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_JSON_COMMENT = rf"({_JSON_STRING})|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)"
_JSON_TRAILING_COMMA = rf"({_JSON_STRING})|,(?=\s*+[\]}}])"
_STRICT_JSON_NAMES = ("package.json", "package-lock.json", "composer.json")
_JSONC_PATH = r"\.jsonc$|/(?:\.vscode/|\.zed/|[tj]sconfig|\.?devcontainer|\.eslintrc|deno\.)[^/]*$"
_QUOTED_OR_COMMENT = rf"{_JSON_STRING}|'[^'\n]*'|#.*"
_TEMPLATE_TAG = r"(?<!\$)\{\{[- ]{0,3}[\w.$#/(]|\{%|<%"
_VARIABLE_TAG = r"|\$\{?[A-Za-z_]|@\w+@"
# tomllib needs time and memory quadratic in the depth of a dotted key.
_DEEP_TOML_KEY = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){50}"""
_MAX_PYTHON_BRACES = 10_000  # bounds the number of fields in an f-string
_MAX_SHELL_SUBSTITUTIONS = 1000  # bash parses nested ones recursively
# Type parameters, nested quotes in f-strings, template strings, unparenthesized exception lists.
_NEWER_PYTHON_SYNTAX = (
    r"""^\s*+(?:type \w+ ?[=\[]|(?:async def|def|class) \w+\[|except\*? [\w.]+,|lazy \w+ )"""
    r"""|\b(?:t|rt|tr)["']|\b(?:f|rf|fr)(["'])(?:(?!\1).)*?\{(?:(?!\1)[^}])*+(?:\1.*\}|\\|$)"""
)


class SyntaxProblem(Struct, frozen=True):
    line: int
    message: str


class _InconclusiveCheckError(Exception):
    """The parser cannot determine whether the text is valid."""


_Checker = Callable[[str, str, float], SyntaxProblem | None]  # path, text, deadline


def describe_new_syntax_errors(context: ToolContext, changes: list[FileChange]) -> list[str]:
    deadline = time.thread_time() + _TIME_LIMIT_SECONDS
    messages = []
    for change in changes:
        old_content = change.before.content if change.before else change.moved_content
        if change.after is None or max(len(old_content), len(change.after)) > MAX_CHECKED_BYTES:
            continue
        old_text, new_text = (
            decode_content_leniently(content, change.encoding)
            .removeprefix("\ufeff")
            .replace("\r\n", "\n")
            for content in (old_content, change.after)
        )
        if problem := find_new_syntax_error(change.path, old_text, new_text, deadline):
            lines = new_text.removesuffix("\n").split("\n")
            index = min(max(problem.line, 1), len(lines)) - 1
            quoted_line = quote_lines(lines, [index], lambda text: sanitize_text(context, text))
            name = context.workspace.format_path(change.path)
            messages.append(
                f"Warning: {name} now has a syntax error at line {index + 1}:"
                f" {sanitize_text(context, problem.message)[:200]}\n{quoted_line}"
            )
    return messages


def find_new_syntax_error(
    path: str, old_text: str, new_text: str, deadline: float
) -> SyntaxProblem | None:
    """Return the first syntax error in `new_text`, unless `old_text` also has one.

    `deadline` is a `time.thread_time` value.
    """
    checker = _select_checker(path, new_text)
    if not checker or time.thread_time() > deadline:
        return None
    try:
        problem = checker(path, new_text, deadline) if new_text.strip() else None
        if not problem or (old_text.strip() and checker(path, old_text, deadline)):
            return None
    except (_InconclusiveCheckError, RecursionError, MemoryError, ValueError):
        return None
    tag_pattern = _TEMPLATE_TAG + _VARIABLE_TAG * (checker in (_check_json, _check_toml))
    old_tag_count, new_tag_count = (
        len(re.findall(tag_pattern, re.sub(_QUOTED_OR_COMMENT, "", text)))
        for text in (old_text, new_text)
    )
    return None if new_tag_count > old_tag_count else problem


def _select_checker(path: str, text: str) -> _Checker | None:
    extension = os.path.splitext(path)[1].lower()
    if extension in ("", ".sh", ".bash") and text.startswith("#!"):
        shebang = text[:200].partition("\n")[0]
        if re.search(r"\b(?:ba|da)?sh\b", shebang):
            return _check_shell
        return _check_python if re.search(r"\bpython(?!2)", shebang) else None
    return _CHECKERS.get(extension)


def _check_python(path: str, text: str, deadline: float) -> SyntaxProblem | None:
    import ast

    if text.count("{") > _MAX_PYTHON_BRACES:
        raise _InconclusiveCheckError
    try:
        with warnings.catch_warnings(action="ignore"):
            # Not `compile`: its code generation is exponential in the depth of `finally` blocks.
            pending_nodes: list[ast.AST] = [ast.parse(text)]
    except SyntaxError as error:
        if not error.lineno:
            raise _InconclusiveCheckError from None
        # The project may run on a newer Python than segue does.
        line = "".join(text.split("\n")[error.lineno - 1 : error.lineno])[:500].rstrip()
        is_legacy_fstring_error = sys.version_info < (3, 12) and error.msg.startswith("f-string")
        if is_legacy_fstring_error or re.search(_NEWER_PYTHON_SYNTAX, line):
            raise _InconclusiveCheckError from None
        return SyntaxProblem(error.lineno, error.msg)
    while pending_nodes:  # the parser accepts a `return` that was dedented out of its function
        node = pending_nodes.pop()
        if isinstance(node, ast.Return):
            return SyntaxProblem(node.lineno, "'return' outside function")
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            pending_nodes += reversed([*ast.iter_child_nodes(node)])
    return None


def _check_json(path: str, text: str, deadline: float) -> SyntaxProblem | None:
    import json

    def blank_non_string_match(match: re.Match[str]) -> str:
        return match[1] or " " + "\n" * match[0].count("\n")

    if os.path.basename(path) not in _STRICT_JSON_NAMES:
        uncommented_text = re.sub(_JSON_COMMENT, blank_non_string_match, text)
        if uncommented_text != text or re.search(_JSONC_PATH, path):
            text = (
                re.sub(_JSON_TRAILING_COMMA, blank_non_string_match, uncommented_text).rstrip()
                or "{}"
            )
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return SyntaxProblem(error.lineno, error.msg)
    return None


def _check_toml(path: str, text: str, deadline: float) -> SyntaxProblem | None:
    import tomllib

    if re.search(_DEEP_TOML_KEY, text):
        raise _InconclusiveCheckError
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message, _, position = str(error).rpartition(" (at ")
        line_match = re.match(r"line (\d+)", position)
        return SyntaxProblem(int(line_match[1]) if line_match else text.count("\n") + 1, message)
    return None


def _check_yaml(path: str, text: str, deadline: float) -> SyntaxProblem | None:
    import yaml

    try:
        # Events only: no tag is constructed and no alias is expanded.
        for _ in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if time.thread_time() > deadline:
                raise _InconclusiveCheckError
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        context_note = (
            error.context_mark and f", {error.context} at line {error.context_mark.line + 1}"
        )
        return SyntaxProblem(line_number, f"{error.problem}{context_note or ''}")
    except yaml.YAMLError:
        raise _InconclusiveCheckError from None
    return None


def _check_shell(path: str, text: str, deadline: float) -> SyntaxProblem | None:
    """Parse `text` with `bash -n`, because tree-sitter's grammar rejects many valid scripts."""
    import subprocess

    if len(re.findall(r"[$<>]\(", text)) > _MAX_SHELL_SUBSTITUTIONS:
        raise _InconclusiveCheckError
    try:
        result = subprocess.run(
            ["bash", "--norc", "-n", "-O", "extglob"],
            input=text.encode(),
            capture_output=True,
            cwd=os.sep,
            env={"PATH": os.defpath},
            timeout=_TIME_LIMIT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        raise _InconclusiveCheckError from None
    match = re.search(r"line (\d+): (?!warning)(.*)", result.stderr.decode(errors="replace"))
    if match:
        return SyntaxProblem(int(match[1]), match[2].removeprefix("syntax error: "))
    if result.returncode:
        raise _InconclusiveCheckError
    return None


_CHECKERS: dict[str, _Checker] = {
    ".py": _check_python, ".pyi": _check_python,
    ".json": _check_json, ".jsonc": _check_json,
    ".toml": _check_toml,
    ".yaml": _check_yaml, ".yml": _check_yaml,
    ".sh": _check_shell, ".bash": _check_shell,
}  # fmt: skip
