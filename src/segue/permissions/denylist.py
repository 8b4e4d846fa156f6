"""Commands that are denied regardless of mode, rules and approvals."""

import os
import re
from fnmatch import fnmatchcase

from segue.host.paths import is_within
from segue.host.protected_paths import is_device
from segue.permissions.shell import file_operands
from segue.permissions.shell.syntax import (
    ShellScript,
    ShellWord,
    SimpleCommand,
    get_absolute_path,
    get_operands,
    get_program_name,
    has_option,
)

_SYSTEM_DIRECTORIES = (
    "/bin", "/boot", "/dev", "/etc", "/home", "/lib", "/lib64", "/sbin", "/usr", "/var",
    "/Applications", "/Library", "/System", "/Users",
)  # fmt: skip
_FORMATTERS = r"mkfs(\..+)?|mke2fs|mkdosfs|mkswap|newfs(_.+)?|wipefs|blkdiscard"
_PARTITIONERS = ("fdisk", "sfdisk", "cfdisk", "gdisk", "sgdisk", "parted")
_FIND_FILTERS = r"-i?(name|path|wholename|regex|lname)|-(newer.*|[acm](time|min)|size|empty)"


def find_forbidden_effect(script: ShellScript) -> str | None:
    """Return a description of the first denylisted effect of `script`, or None."""
    if script.has_fork_bomb:
        return "is a fork bomb"
    for command in script.commands:
        if command.is_download_execution:
            return "executes downloaded code without review"
        for word in _get_recursive_delete_targets(command):
            if any(_is_critical_path(variant, command.directory) for variant in word.variants):
                return f"recursively deletes {word.text}"
        if _is_device_format_command(command):
            return "formats a device"
    for word, directory in file_operands.find_written_operands(script, is_content_only=True):
        paths = (get_absolute_path(variant, directory) for variant in word.variants)
        if any(path and _is_device_path(path) for path in paths):
            return f"writes to the device {word.text}"
    return None


def _get_recursive_delete_targets(command: SimpleCommand) -> list[ShellWord]:
    program, arguments = command.program, command.words[1:]
    if program == "rm" and has_option(arguments, "-r", "-R", "--recursive"):
        return get_operands(arguments)
    if program == "rsync" and any(word.text.startswith("--del") for word in arguments):
        return get_operands(arguments)[-1:]
    if program != "find" or any(re.fullmatch(_FIND_FILTERS, word.text) for word in arguments):
        return []
    if not any(get_program_name(word) in ("-delete", "rm", "shred") for word in arguments):
        return []
    start_paths = []
    for word in arguments:
        if not word.text.startswith("-"):
            start_paths.append(word)
        elif word.text not in ("-H", "-L", "-P"):
            break
    return start_paths or [ShellWord(".")]


def _is_critical_path(word: ShellWord, directory: str | None) -> bool:
    if not (path := get_absolute_path(word, directory)):
        return False
    if word.kind == "glob":
        # A trailing `/*` is equivalent to the directory.
        path = re.sub(r"(/\.?\*+)+/*$", "/", path)
    targets = {os.path.realpath(path), "/" + os.path.normpath(path).lstrip("/")}
    critical_paths = (os.path.realpath(os.path.expanduser("~")), *_SYSTEM_DIRECTORIES)
    return any(
        _covers_path(target, critical_path, word)
        for target in targets
        for critical_path in critical_paths
    )


def _covers_path(target: str, critical_path: str, word: ShellWord) -> bool:
    if word.kind != "glob":
        return is_within(critical_path, target)
    names, globs = critical_path.split("/"), target.rstrip("/").split("/")
    return len(globs) <= len(names) and all(map(fnmatchcase, names, globs))


def _is_device_format_command(command: SimpleCommand) -> bool:
    program, arguments = command.program, command.words[1:]
    if program == "diskutil":
        return any(
            re.search("(?i)erase|zerodisk|partitiondisk", word.text) for word in arguments[:2]
        )
    if program in _PARTITIONERS:
        if any(word.text in ("-l", "--list", "--dump", "--print", "print") for word in arguments):
            return False
    elif not re.fullmatch(_FORMATTERS, program):
        return False
    paths = (
        get_absolute_path(variant, command.directory)
        for word in get_operands(arguments)
        for variant in word.variants
    )
    return any(path and _is_device_path(path) for path in paths)


def _is_device_path(path: str) -> bool:
    normalized_path = "/" + os.path.normpath(path).lstrip("/")
    # Do not resolve /dev/stdout: in this process it is segue's terminal, not the command's pipe.
    return is_device(
        normalized_path if normalized_path.startswith("/dev/") else os.path.realpath(path)
    )
