"""Normalization of tool names and arguments that have exactly one valid interpretation.

Normalization precedes hooks and the permission gate, so both check the call that is executed.
Ambiguous input is left unchanged, and validation then reports it to the model.
"""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from segue.core.arguments import MAX_ARGUMENT_DEPTH, decode_json_value
from segue.core.json_limits import exceeds_max_depth
from segue.core.messages import Json

# The keys of these tables are in `fold_name` form: lowercase, without underscores and hyphens.
# Tool names of other agents, which occur in training data and in imported sessions.
TOOL_ALIASES = {
    "read": "read_file", "write": "write_file", "edit": "edit_file", "multiedit": "edit_file",
    "strreplace": "edit_file", "shell": "bash", "shellcommand": "bash", "runshellcommand": "bash",
    "execcommand": "bash", "glob": "find_files", "grep": "search_files", "ls": "list_dir",
    "listdirectory": "list_dir", "webfetch": "fetch", "todowrite": "todo",
}  # fmt: skip
# An alias maps to the first of its parameters that the schema defines.
_ARGUMENT_ALIASES = {
    alias: parameters.split()
    for aliases, parameters in {
        "filepath filename file absolutepath targetfile": "path paths",
        "directory dir dirpath directorypath": "path",
        "path files": "paths",
        "oldstr oldtext old": "old_string",
        "newstr newtext new": "new_string",
        "contents filetext text": "content",
        "cmd": "command",
        "runinbackground": "background",
        "timeoutsecs timeoutsec": "timeout_seconds",
        "offset linestart": "start_line",
        "limit": "max_lines max_count",
        "regex": "pattern",
        "include": "glob",
        "caseinsensitive i": "ignore_case",
        "todos": "tasks",
        "content": "text",
        "patch": "input",
        "jobid id": "job",
        "a": "after",
        "b": "before",
        "c": "context",
    }.items()
    for alias in aliases.split()
}
_VALUE_ALIASES = {"completed": "done", "complete": "done", "notstarted": "pending"}
# These only annotate a call. Any other unknown argument could change its meaning.
_ANNOTATION_ARGUMENTS = (
    "description",
    "explanation",
    "justification",
    "reason",
    "activeform",
    "priority",
    "id",
)
_PARAMETERS_ALLOWING_EMPTY = frozenset(("new_string",))
_PARAMETERS_UNSET_BY_ZERO = frozenset(("timeout_seconds", "max_count", "job"))
_SHELL_OPERATOR = r"[|&;<>]+|\d>.*"


def fold_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def match_tool_name(name: str, tool_names: Iterable[str]) -> str | None:
    """Return the only member of `tool_names` that `name` matches, or None if not exactly one."""
    name = name.partition("<|")[0].strip().removesuffix("()")  # `<|` starts a leaked special token.
    folded_name = fold_name(re.sub(r"^(?:functions?|tools?|default_api)[.:]", "", name))
    candidates = list(tool_names)
    matches = [candidate for candidate in candidates if fold_name(candidate) == folded_name]
    matches = matches or [name for name in candidates if name == TOOL_ALIASES.get(folded_name)]
    return matches[0] if len(matches) == 1 else None


def decode_containers(arguments: Json, schema: Json) -> Json:
    """Parse the JSON strings in `arguments` where `schema` requires an array or an object.

    Custom tools get no other normalization, because their parameter semantics are unknown.
    """
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return arguments
    return {
        name: _decode_container(value, properties.get(name)) for name, value in arguments.items()
    }


def normalize_arguments(arguments: Json, schema: Json, workspace_directory: str) -> Json:
    """Return the `arguments` of a built-in tool with the names and types that `schema` defines."""
    properties = schema.get("properties", {})
    if len(arguments) == 1 and "arguments" not in properties:
        inner_arguments = _decode_container(arguments.get("arguments"), {"type": "object"})
        arguments = inner_arguments if isinstance(inner_arguments, dict) else arguments
    normalized_arguments = {name: value for name, value in arguments.items() if name in properties}
    unknown_arguments = {}
    for name, value in arguments.items():
        if name in properties or value is None:
            continue
        parameter = _find_parameter(name, properties)
        if parameter and _is_unset(parameter, normalized_arguments.get(parameter)):
            normalized_arguments[parameter] = value
        elif parameter:
            if normalized_arguments[parameter] != value:
                unknown_arguments[name] = value
        elif fold_name(name) not in _ANNOTATION_ARGUMENTS:
            unknown_arguments[name] = value
    for name, value in unknown_arguments.items():
        converter = _CONVERSIONS.get(fold_name(name))
        replacement = (
            converter(value, normalized_arguments, workspace_directory) if converter else None
        )
        if replacement is not None and all(
            key in properties and _is_unset(key, normalized_arguments.get(key))
            for key in replacement
        ):
            normalized_arguments |= replacement
        else:
            normalized_arguments[name] = value
    return {
        name: _normalize_value(
            name, value, properties.get(name, {}), normalized_arguments, workspace_directory
        )
        for name, value in normalized_arguments.items()
        if name in schema.get("required", ()) or not _is_unset(name, value)
    }


def _find_parameter(name: str, properties: Json) -> str | None:
    folded_name = fold_name(name)
    candidates = [parameter for parameter in properties if fold_name(parameter) == folded_name]
    candidates += _ARGUMENT_ALIASES.get(folded_name, ())
    return next((parameter for parameter in candidates if parameter in properties), None)


def _is_unset(name: str, value: Any) -> bool:
    if value == "":
        return name not in _PARAMETERS_ALLOWING_EMPTY
    return value is None or value == [] or (name in _PARAMETERS_UNSET_BY_ZERO and value in (0, "0"))


def _normalize_value(
    name: str, value: Any, schema: Json, arguments: Json, workspace_directory: str
) -> Any:
    value = _decode_container(value, schema)
    match schema.get("type"), value:
        case "object", dict():
            return normalize_arguments(value, schema, workspace_directory)
        case "array", list() | dict() | str():
            items = value if isinstance(value, list) else [value]
            if isinstance(value, str) and value.lstrip().startswith("["):
                return value  # Truncated JSON must not be wrapped as a single item.
            return [
                _normalize_value("", item, schema["items"], arguments, workspace_directory)
                for item in items
            ]
        case "string", str() if "enum" in schema:
            options = _VALUE_ALIASES | {fold_name(option): option for option in schema["enum"]}
            return options.get(fold_name(value), value)
        case "string", int() if not isinstance(value, bool):
            return str(value)
        case "string", list() if name == "command":
            return _join_command(value)
        case "string", dict() | list() if name == "content":
            # A list could also mean lines of text, unless the file is JSON.
            if isinstance(value, dict) or str(arguments.get("path")).lower().endswith(".json"):
                return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"
    return value


def _decode_container(value: Any, schema: Any) -> Any:
    """Return the array or object that the string `value` encodes, if `schema` requires one."""
    if not (isinstance(value, str) and isinstance(schema, dict)):
        return value
    if schema.get("type") not in ("array", "object") or value.lstrip()[:1] not in ("[", "{"):
        return value
    text = value.strip()
    try:
        decoded_value, end_index = decode_json_value(text)
    except ValueError:
        return value
    return (
        decoded_value
        if end_index == len(text) and not exceeds_max_depth(decoded_value, MAX_ARGUMENT_DEPTH)
        else value
    )


def _join_command(argv: list[Any]) -> str | list[Any]:
    """Join `argv` into a command line; return it unchanged if it may be a list of commands."""
    import shlex

    match argv:
        case [str(command)] | ["bash" | "/bin/bash" | "sh", "-c" | "-lc", str(command)]:
            return command
        case ["find", *words] if "-exec" in words and all(isinstance(word, str) for word in words):
            return shlex.join(argv)  # Here `;` is an argument of `find`, not an operator.
        case [str(program), *words] if not re.search(r"\s", program) and all(
            isinstance(word, str) and not re.fullmatch(_SHELL_OPERATOR, word) for word in words
        ):
            return shlex.join(argv)
    return argv


def _convert_end_line(value: Any, arguments: Json, workspace_directory: str) -> Json | None:
    try:
        line_range = (arguments.get("start_line") or 1, value)
        start_line, end_line = msgspec.convert(line_range, tuple[int, int], strict=False)
    except msgspec.ValidationError:
        return None
    return {"max_lines": end_line - start_line + 1} if end_line >= start_line else None


def _convert_milliseconds(value: Any, arguments: Json, workspace_directory: str) -> Json | None:
    return {"timeout_seconds": value / 1000} if type(value) is int and value < 2**53 else None


def _drop_default_directory(value: Any, arguments: Json, workspace_directory: str) -> Json | None:
    is_default = isinstance(value, str) and os.path.normpath(value) in (
        os.curdir,
        workspace_directory,
    )
    return {} if is_default else None


# Each function returns the arguments that replace an unknown one, or None if there are none.
# `timeout` is absent because its unit is seconds in some agents and milliseconds in others.
_CONVERSIONS: dict[str, Callable[[Any, Json, str], Json | None]] = {
    "endline": _convert_end_line,
    "lineend": _convert_end_line,
    "timeoutms": _convert_milliseconds,
    "workdir": _drop_default_directory,
    "cwd": _drop_default_directory,
    # Search results always have line numbers.
    "n": lambda value, *_: {} if value is True else None,
    "outputmode": lambda value, *_: {} if value == "content" else None,
}
