"""Detection of secrets by format: tokens, passwords in URLs and private keys.

Each search takes linear time, and compiles its pattern only if the text contains its prefix.
"""

import re
from collections.abc import Iterator

Span = tuple[int, int]

MAX_SECRET_LENGTH = 16 * 1024  # covers an 8,192-bit RSA key with indentation

# The literal prefix of each format, and the pattern of the remainder.
_TOKEN_FORMATS = {
    "sk-": r"(?=[\w-]{0,80}\d)(?=[\w-]{0,80}(?:[A-Z]|[a-z0-9]{16}))[\w-]{20,}",
    "sk_live_": r"\w{20,}",
    "rk_live_": r"\w{20,}",
    "AIza": r"[\w-]{35}",
    "ya29.": r"[\w.-]{29,}\w",
    "GOCSPX-": r"[\w-]{28}",
    "gh": r"[pousr]_[A-Za-z0-9]{30,}",
    "github_pat_": r"\w{30,}",
    "glpat-": r"[\w-]{20,}(?:\.\w\w\.\w{9}\b)?",
    "gsk_": r"[A-Za-z0-9]{30,}",
    "hf_": r"[A-Za-z0-9]{30,}",
    "npm_": r"[A-Za-z0-9]{36,}",
    "pypi-AgE": r"[\w-]{50,}",
    "xai-": r"[A-Za-z0-9]{40,}",
    "xox": r"[abprs]-[\w-]{20,}",
    "AKIA": r"[A-Z0-9]{16}(?![\w+/])",
    "ASIA": r"[A-Z0-9]{16}(?![\w+/])",
    "eyJ": r"[\w-]{10,}+\.eyJ[\w-]{10,}+\.[\w-]{10,}",
}
# The last alternative is the payload of the sample JWT, whose subject is 1234567890.
_EXAMPLE_TOKEN = r"(?i:example|placeholder|your[_-]|x{8})|0{16}|\.eyJzdWIiOiIxMjM0NTY3ODkwI"

# JSON may escape the slashes. A password may contain a slash, unless it begins like a port
# or, having no digit, resembles a path.
_URL_CREDENTIALS = (
    r""":(?://|\\/\\/)([^\s/:"'`<>]{0,128}+):"""
    r"""([^\s/"'`<>]{1,2048}|(?=[\w+/=.-]{0,127}\d)[A-Za-z][\w+.-]{0,63}+/[\w+/=.-]{0,63}\w)@(?!sha\d+:)"""
)
_PLACEHOLDER_PASSWORD = r"""(?x)
    .{1,3} | [*xX.#…]+ | \d+[?#,;].*                    # too short, elided, or a port
  | [$#%]?[{(\[].*[})\]]s? | .*\$[{(].* | .*\{\w*\}.*   # a template
  | \\?\$(?:[A-Z_][A-Z\d_]*|[a-z][A-Za-z_]*) | %\w+%    # a variable
  | (?i: (?:(?:my|your|the|some|an?|db|user|test|proxy|api|access|auth|app|secret|super)[_-]?){0,3}
         (?:pass(?:w(?:or)?d|phrase)?|pwd|secret|token|key)(?:[_-]?here)?
       | change[_-]?me
       | (?:foo|bar|baz|[:@])+ | example | placeholder | redacted | test | x-oauth-basic )
  | [A-Z_]*(?:PASS|PASSWORD|SECRET|TOKEN|KEY)[A-Z_]*
"""

_KEY_HEADER = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_KEY_FOOTER = "-----END"
# In a string literal `\n` ends a line, perhaps followed by a closing quote and a real line break.
_KEY_LINE = r"(.*?)(?:\\n[^\w\n\\]*\n|\\n|\n|\Z)"
_KEY_DATA = r"[A-Za-z0-9/][A-Za-z0-9+/]{39,}+=*"  # a leading + may be the marker of a diff
_KEY_LAST_DATA = r"(?<![\w+/\\])\+*+([A-Za-z0-9+/]++=*+)(?:\\r)?[^\w/]*+\Z"
_MAX_KEY_PREAMBLE_LINES = 5  # the rest of the header's line, fields such as Proc-Type, a blank


def find_formatted_secrets(text: str) -> Iterator[Span]:
    """Yield the span of each secret in `text`. The spans are unordered and may overlap."""
    yield from _find_tokens(text)
    yield from find_url_passwords(text)
    yield from _find_private_keys(text)


def find_url_passwords(text: str) -> Iterator[Span]:
    if "@" in text and ("://" in text or ":\\/" in text):
        for match in re.finditer(_URL_CREDENTIALS, text):
            user, password = match.groups()
            if password != user and not re.fullmatch(_PLACEHOLDER_PASSWORD, password):
                yield match.span(2)


def find_incomplete_secret(text: str) -> int:
    """Return the start index of a possibly incomplete secret that ends `text`, or `len(text)`."""
    window = text[-MAX_SECRET_LENGTH:]
    offset = len(text) - len(window)
    if find_open_private_key(window) is not None:
        # The line before the footer is recognized only once the footer has arrived.
        return offset + window.rfind("\n", 0, max(window.rfind("\n"), 0)) + 1
    if not window or window[-1].isspace():
        return len(text)
    word = window.rsplit(None, 1)[-1]
    indexes = [word.find(prefix) for prefix in _TOKEN_FORMATS if prefix in word]
    scheme_end = max(word.rfind("://"), word.rfind(":\\/\\/"))
    if scheme_end >= 0 and (colon_index := word.find(":", scheme_end + 1)) >= 0:
        indexes.append(colon_index + 1)
    return len(text) - len(word) + min(indexes, default=len(word))


def find_open_private_key(text: str) -> int | None:
    """Return the index of the header of a private key whose lines may continue after `text`."""
    start = text.rfind("-----BEGIN ", -MAX_SECRET_LENGTH)
    if start < 0 or _KEY_FOOTER in text[start:] or not re.match(_KEY_HEADER, text[start:]):
        return None
    last_end = max((end for _, end in _find_private_keys(text[start:])), default=0)
    return start if text.count("\n", start + last_end) <= _MAX_KEY_PREAMBLE_LINES else None


def _find_tokens(text: str) -> Iterator[Span]:
    for prefix, remainder in _TOKEN_FORMATS.items():
        if prefix not in text:
            continue
        escaped_prefix = re.escape(prefix)
        # A token begins a word, or follows an escape: `\n`, `%3D` or a terminal's color code.
        boundary = (
            rf"(?<![A-Za-z0-9]{escaped_prefix})|(?<=(?:.\\[nrt]|%..|.[\d\[][mK]){escaped_prefix})"
        )
        boundary += rf"|(?<=^\\[nrt]{escaped_prefix})"
        # The last alternative consumes a non-token word, so that it is scanned only once.
        for match in re.finditer(
            rf"(?as){escaped_prefix}(?:{boundary})(?:({remainder})|[\w-]*+)", text
        ):
            if match[1] and not re.search(_EXAMPLE_TOKEN, match[0]):
                yield match.span()


def _find_private_keys(text: str) -> Iterator[Span]:
    """Yield the spans of base64 key data in `text`, excluding line numbers and diff markers."""
    if "PRIVATE KEY" not in text:
        return
    starts = [match.end() for match in re.finditer(_KEY_HEADER, text)]
    for start, limit in zip(starts, [*starts[1:], len(text)], strict=False):
        footer_index = text.find(_KEY_FOOTER, start, limit)
        has_data = False
        lines = re.compile(_KEY_LINE).finditer(
            text, start, limit if footer_index < 0 else footer_index
        )
        for index, line in enumerate(lines):
            spans = [match.span() for match in re.compile(_KEY_DATA).finditer(text, *line.span(1))]
            yield from spans
            if has_data and not spans:
                # The footer line may begin with a line number, which is not key data.
                is_last = (
                    line.end(1) < footer_index and text.count("\n", line.end(), footer_index) <= 1
                )
                if is_last and (match := re.search(_KEY_LAST_DATA, line[1])):
                    yield line.start() + match.start(1), line.start() + match.end(1)
                break
            has_data = bool(spans)
            if not has_data and index >= _MAX_KEY_PREAMBLE_LINES:
                break
