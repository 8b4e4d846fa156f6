"""Parsing of programs that run another command: `env`, `sudo`, `xargs`, `sh -c`, `find -exec`."""

import re

from msgspec import Struct

from segue.permissions.shell.syntax import (
    ShellWord,
    ShellWords,
    get_operands,
    get_program_name,
    has_option,
    split_git_options,
)

SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "csh", "tcsh")
INTERPRETERS = r"(python|pypy|perl|ruby|node|php|lua)[\d.]*"
_STANDARD_INPUT = ("-", "/dev/stdin", "/dev/fd/0")
_NEUTRAL_VARIABLES = (
    r"(LANG|LC_[A-Z]+|TZ|TERM|COLUMNS|CI|(NO|FORCE)_COLOR|RUST_(LOG|BACKTRACE)"
    r"|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|HASHSEED))="
)


class _WrapperSyntax(Struct, frozen=True):
    flags: str = ""
    value_options: str = ""
    operand_count: int = 0  # The number of operands before the command.
    is_neutral: bool = True  # True if approving the command also approves it with this wrapper.


_WRAPPERS = {
    "builtin": _WrapperSyntax(),
    "busybox": _WrapperSyntax(is_neutral=False),
    "caffeinate": _WrapperSyntax("-d -i -m -s -u", "-t -w"),
    "command": _WrapperSyntax("-p"),
    "coproc": _WrapperSyntax(is_neutral=False),
    "doas": _WrapperSyntax("-n", "-u", is_neutral=False),
    "env": _WrapperSyntax("- -i --ignore-environment", "-u --unset"),
    "exec": _WrapperSyntax("-c -l", "-a"),
    "flock": _WrapperSyntax("-n -s -x -o", "-w -E", operand_count=1, is_neutral=False),
    "ionice": _WrapperSyntax("-t", "-c -n"),
    "nice": _WrapperSyntax("", "-n --adjustment"),
    "nohup": _WrapperSyntax(),
    "setsid": _WrapperSyntax("-f -w --fork --wait", is_neutral=False),
    "stdbuf": _WrapperSyntax("", "-i -o -e --input --output --error"),
    "sudo": _WrapperSyntax(
        "-E -H -n -S -k -b --preserve-env", "-u -g -p --user --group", is_neutral=False
    ),
    "time": _WrapperSyntax("-p -v", "-f --format"),
    "timeout": _WrapperSyntax(
        "-v --foreground --preserve-status", "-k -s --kill-after --signal", 1
    ),
    "xargs": _WrapperSyntax(
        "-0 -r -t -x --null --no-run-if-empty --verbose",
        "-I -L -n -P -d -s -E --max-args --max-procs --delimiter",
    ),
    "npx": _WrapperSyntax("-y --yes --no-install", "-p --package", is_neutral=False),
    "uvx": _WrapperSyntax("-q", "--from --with --python", is_neutral=False),
    "bundle exec": _WrapperSyntax(is_neutral=False),
    "pipenv run": _WrapperSyntax(is_neutral=False),
    "pnpm exec": _WrapperSyntax(is_neutral=False),
    "poetry run": _WrapperSyntax(is_neutral=False),
    "uv run": _WrapperSyntax(
        "-q --frozen --locked --no-sync --no-project --all-extras",
        "-p --python --with --extra --group --package",
        is_neutral=False,
    ),
}


class NestedExecution(Struct, frozen=True, kw_only=True):
    """The commands or code that a program's arguments make it execute."""

    commands: tuple[ShellWords, ...] = ()
    prefix: ShellWords = ()
    code: ShellWords = ()  # The words that contain the code or name its file.
    is_shell_code: bool = False  # True if `code`, or standard input, is a shell script.
    is_code_from_stdin: bool = False  # True if the code is read from standard input.
    is_pure_wrapper: bool = False
    is_ambiguous: bool = False


def filter_significant_assignments(assignments: ShellWords) -> ShellWords:
    return tuple(word for word in assignments if not re.match(_NEUTRAL_VARIABLES, word.text))


def find_nested_execution(words: ShellWords) -> NestedExecution | None:
    program, arguments = get_program_name(words[0]), words[1:]
    if program == "command" and arguments[:1] in ((ShellWord("-v"),), (ShellWord("-V"),)):
        return None
    if program in _WRAPPERS:
        return _parse_wrapper(words, 1, _WRAPPERS[program])
    if arguments and (runner := _WRAPPERS.get(f"{program} {arguments[0].text}")):
        return _parse_wrapper(words, 2, runner)
    if program in SHELLS:
        return _parse_shell_arguments(arguments)
    if program in ("source", "."):
        return _parse_script_operand(arguments, is_shell=True)
    if program == "eval":
        return NestedExecution(code=arguments, is_shell_code=True, is_pure_wrapper=True)
    if program in ("trap", "watch", "su"):
        return _parse_inline_script(program, arguments)
    if program == "find":
        return _parse_find_actions(arguments)
    if program == "git":
        options = [word for option in split_git_options(arguments)[0] for word in option]
        has_alias_definition = any("alias." in word.text.lower() for word in options)
        return NestedExecution(is_ambiguous=True) if has_alias_definition else None
    if program in ("alias", "hash", "enable"):
        return NestedExecution(is_ambiguous=bool(arguments))
    if re.fullmatch(INTERPRETERS, program):
        return _parse_interpreter_arguments(arguments)
    return None


def _parse_wrapper(
    words: ShellWords, start: int, wrapper: _WrapperSyntax
) -> NestedExecution | None:
    index, is_ambiguous = _skip_options(words, start, wrapper)
    index = assignments_start = index + wrapper.operand_count
    while index < len(words) and re.match(r"\w+=", words[index].text):
        index += 1
    command = words[index:]
    if not command:
        return NestedExecution(is_ambiguous=True) if is_ambiguous else None
    if get_program_name(words[0]) == "xargs":
        command = _add_xargs_input(command, words[1:assignments_start])
    return NestedExecution(
        commands=(command,),
        prefix=filter_significant_assignments(words[assignments_start:index])
        if wrapper.is_neutral
        else words[:index],
        is_pure_wrapper=True,
        is_ambiguous=is_ambiguous
        or any(word.kind != "literal" for word in words[:assignments_start]),
    )


def _skip_options(words: ShellWords, index: int, wrapper: _WrapperSyntax) -> tuple[int, bool]:
    """Return the index after the options in `words`, and whether any option is unrecognized."""
    flags, value_options, has_unknown_option = (
        wrapper.flags.split(),
        wrapper.value_options.split(),
        False,
    )
    while index < len(words) and (text := words[index].text).startswith("-"):
        index += 2 if text in value_options else 1
        if text == "--":
            break
        name = text.partition("=")[0] if text.startswith("--") else text[:2]
        has_unknown_option |= not (text in flags or name in value_options or text[1:].isdigit())
    return index, has_unknown_option


def _add_xargs_input(command: ShellWords, options: ShellWords) -> ShellWords:
    placeholders = re.findall(r"(?:^| )-I ?(\S+)", " ".join(word.text for word in options))
    return (
        _mark_placeholders(command, placeholders[-1])
        if placeholders
        else (*command, ShellWord("…", "computed"))
    )


def _mark_placeholders(command: ShellWords, placeholder: str) -> ShellWords:
    return tuple(
        ShellWord(word.text, "computed", word.has_download) if placeholder in word.text else word
        for word in command
    )


def _parse_shell_arguments(arguments: ShellWords) -> NestedExecution:
    index, short_options, is_pure_wrapper = 0, "", True
    while index < len(arguments) and re.match(r"[-+].", text := arguments[index].text):
        index += 2 if re.fullmatch(r"[-+]\w*[oO]|--rcfile|--init-file", text) else 1
        if text in ("--version", "--help"):
            return NestedExecution()
        if text == "--":
            break
        short_options += "" if text.startswith("--") else text
        is_pure_wrapper &= bool(
            re.fullmatch(r"-[ceuxo]+", text)
        )  # Other options load startup files.
    if "c" in short_options:
        return NestedExecution(
            code=arguments[index : index + 1], is_shell_code=True, is_pure_wrapper=is_pure_wrapper
        )
    return _parse_script_operand(() if "s" in short_options else arguments[index:], is_shell=True)


def _parse_script_operand(arguments: ShellWords, *, is_shell: bool) -> NestedExecution:
    if not arguments or arguments[0].text in _STANDARD_INPUT:
        return NestedExecution(is_code_from_stdin=True, is_shell_code=is_shell)
    return NestedExecution(
        code=arguments[:1], is_ambiguous=is_shell and arguments[0].kind == "computed"
    )


def _parse_interpreter_arguments(arguments: ShellWords) -> NestedExecution:
    for index, word in enumerate(arguments):
        if word.text == "-" or not word.text.startswith("-"):
            return _parse_script_operand(arguments[index:], is_shell=False)
        if re.match(r"-[mce]\S|--(eval|print)=", word.text):
            return NestedExecution(code=(word,))
    return NestedExecution(
        is_code_from_stdin=not has_option(arguments, "--version", "--help", "-V")
    )


def _parse_inline_script(program: str, arguments: ShellWords) -> NestedExecution:
    if program == "trap":
        code = tuple(get_operands(arguments)[:1])
    elif program == "watch":
        code = arguments[_skip_options(arguments, 0, _WrapperSyntax("", "-n --interval"))[0] :]
    else:
        option_indexes = [
            index for index, word in enumerate(arguments) if word.text in ("-c", "--command")
        ]
        code = arguments[option_indexes[0] + 1 :][:1] if option_indexes else ()
    return NestedExecution(
        code=code, is_shell_code=True, is_code_from_stdin=program == "su" and not code
    )


def _parse_find_actions(arguments: ShellWords) -> NestedExecution | None:
    commands: list[list[ShellWord]] = []
    is_in_action = False
    for word in arguments:
        if not is_in_action:
            if is_in_action := word.text in ("-exec", "-execdir", "-ok", "-okdir"):
                commands.append([])
        elif word.text == ";" or (word.text == "+" and commands[-1][-1:] == [ShellWord("{}")]):
            is_in_action = False
        else:
            commands[-1].append(word)
    actions = tuple(_mark_placeholders(tuple(command), "{}") for command in commands if command)
    return NestedExecution(commands=actions) if actions else None
