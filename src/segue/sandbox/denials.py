"""Detection of diagnostics that report denied access, as opposed to text that mentions it."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

DenialKind = Literal["network", "read_only", "permission", "hidden"]

# Case-sensitive. Go and Node.js print the messages of strerror() in lower case.
_MESSAGES: dict[DenialKind, str] = {
    "network": (
        r"[Nn]etwork is unreachable|[Tt]emporary failure in name resolution|[Cc]onnection refused"
        r"|Name or service not known|nodename nor servname provided|Temporary failure resolving"
        r"|Could(?: not|n't) (?:resolve (?:host|hostname|proxy)|connect to)|Failed to connect to"
        r"|unable to resolve host address|failed to lookup address information|no such host"
    ),
    "read_only": r"[Rr]ead-only file system|(?:Device or r|device or r|R)esource busy",
    "permission": r"[Pp]ermission denied(?! \(publickey)|[Oo]peration not permitted",
    "hidden": r"No such file or directory|unsupported file type|can only add regular files",
}
_ERROR_CODES: dict[DenialKind, str] = {
    "network": "ENOTFOUND|EAI_AGAIN|ECONNREFUSED|ENETUNREACH",
    "read_only": "EROFS|EBUSY",
    "permission": "EACCES|EPERM",
    "hidden": "ENOENT",
}
# Prefixes of a message in a diagnostic: `cat: x: `, `[Errno 13] `, `curl: (6) `, `x (`.
_MESSAGE_PREFIX = r"(?:: |\d[\])] | \(|^(?=.*\(os error \d+\)))"
_CODE_PREFIX = r"(?:Error: |getaddrinfo |connect |(?:error|ERR!) code )"
# A comment, a line of a diff, a source line marked by a test runner, or numbered search output.
_SOURCE_LINE = (
    r"""(?:#|//|/?\*|[+>-]|\d+\s*[:|\t]|[^\s:]+\.\w+:\d*:?\s*(?:#|//)|[^\s:]+:\d+:(?! \w))"""
)
_STRING_OR_COMMENT_PATTERN = r""""[^"]*"|(?<!\w)[bfr]?'[^']*'|`[^`']*`|\s(?:#|//)\s.*"""
_LOG_PREFIXES = ("WARNING: ", "ERROR: ")  # pip quotes the repr() of the exception
_MAX_LINE_LENGTH = 1000


class DenialDiagnostic(NamedTuple):
    kind: DenialKind
    line: str


def find_denials(output: str) -> Iterator[DenialDiagnostic]:
    for line in output.split("\n"):
        line = line.strip()[:_MAX_LINE_LENGTH]
        if re.match(_SOURCE_LINE, line):
            continue
        unquoted_line = (
            line if line.startswith(_LOG_PREFIXES) else re.sub(_STRING_OR_COMMENT_PATTERN, "", line)
        )
        for kind, messages in _MESSAGES.items():
            pattern = (
                rf"(?:{_MESSAGE_PREFIX}(?:{messages})|{_CODE_PREFIX}(?:{_ERROR_CODES[kind]}))\b"
            )
            if re.search(pattern, unquoted_line):
                yield DenialDiagnostic(kind, line)


def extract_paths(line: str) -> list[str]:
    """Return the paths in `line`: its quoted strings, else the field before the error message."""
    quoted_paths = re.findall(r"""(?<!\w)['"‘]([^'"’]+)['"’]""", line)  # noqa: RUF001
    return quoted_paths or re.findall(
        r"(?<!\S)([^\s:]+)(?:: | \()(?:[Pp]ermission|[Oo]peration|[Rr]ead-)", line
    )
