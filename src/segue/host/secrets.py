"""Detection of credentials in environment variables, and masking of their values in text."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from segue.host.secret_formats import (
    MAX_SECRET_LENGTH,
    Span,
    find_formatted_secrets,
    find_incomplete_secret,
    find_open_private_key,
    find_url_passwords,
)

MASK = "[secret hidden by segue]"

# Shorter values are placeholders such as "none"; masking them would corrupt ordinary text.
_MIN_SECRET_LENGTH = 12
_CONTEXT_LENGTH = 256  # covers a token's prefix, or a URL up to its password

# Whole words of a variable's name.
_SECRET_NAME_WORDS = (
    "TOKEN", "AUTHTOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "PGPASSWORD",
    "SSHPASS", "CREDENTIAL", "CREDENTIALS", "APIKEY", "API_KEY", "ACCESS_KEY", "PRIVATE_KEY",
)  # fmt: skip
_SECRET_NAME_SUFFIXES = ("_KEY", "_PASS", "_PWD", "_PAT", "_AUTH")
# A variable with such a suffix contains the location or identifier of a secret.
_REFERENCE_SUFFIXES = ("_FILE", "_PATH", "_DIR", "_URL", "_NAME", "_ID")


_ASSIGNMENT = r"""(?m)^[ \t]*+(?:export[ \t]+)?([\w.-]++)[ \t]*+=[ \t]*+(.*)"""
_URL_PASSWORD = r"://[^/:@\s]*+:([^/@\s]++)@"
_TOKEN = r"[A-Za-z0-9+/_-]{20,}+=*"


def redact_secrets(
    text: str, secret_values: Iterable[str], *, before: str = "", after: str = ""
) -> str:
    """Mask `secret_values` and every secret of a known format in `text`, preserving line breaks.

    If `text` is an excerpt, `before` and `after` are its context, so that a secret is recognized
    even where the excerpt contains only a part of it.
    """
    full_text = before + text + after
    spans = [*_find_values(full_text, secret_values), *find_formatted_secrets(full_text)]
    return _replace_spans(text, [(start - len(before), end - len(before)) for start, end in spans])


def mask_values(text: str, secret_values: Iterable[str]) -> str:
    """Mask only `secret_values` in `text`. For user input, whose other tokens may be intended."""
    return _replace_spans(text, list(_find_values(text, secret_values)))


class SecretMasker:
    """Masks the secrets that this process knows, and secrets of a recognizable format.

    The known secrets are the values of `key_variables` and of all variables whose name indicates
    a secret, the URL passwords in the environment, and `stored_keys`. The environment is scanned
    once, on first use. The caller may append to `stored_keys` at any time.
    """

    def __init__(
        self, key_variables: Collection[str] = (), stored_keys: Sequence[str] = ()
    ) -> None:
        self._key_variables, self._stored_keys = key_variables, stored_keys
        self._environment_values: list[str] | None = None

    @property
    def values(self) -> list[str]:
        """The known secrets, excluding those too short to mask."""
        if self._environment_values is None:
            self._environment_values = [
                *get_secret_values(self._key_variables),
                *_get_environment_url_passwords(),
            ]
        stored_keys = (key for key in self._stored_keys if len(key) >= _MIN_SECRET_LENGTH)
        return list(dict.fromkeys((*self._environment_values, *stored_keys)))

    def redact_text(self, text: str, *, before: str = "", after: str = "") -> str:
        """Apply `redact_secrets` to `text`, an excerpt between `before` and `after`."""
        return redact_secrets(text, self.values, before=before, after=after)

    def mask_text(self, text: str) -> str:
        """Mask only the known secrets in `text`, as `mask_values` does."""
        return mask_values(text, self.values)

    def create_stream_redactor(self, extra_values: Iterable[str] = ()) -> "StreamRedactor":
        """Return a redactor for one stream, which also masks `extra_values`."""
        return StreamRedactor([*self.values, *extra_values])


class StreamRedactor:
    """Applies `redact_secrets` to text that arrives in chunks, in bounded memory."""

    def __init__(self, secret_values: Iterable[str]) -> None:
        self._secret_values = list(secret_values)
        self._context = ""  # the unmasked end of the text that has been returned
        self._pending_text = ""  # buffered, because it may be the start of a secret

    def feed(self, chunk: str, *, is_final: bool = False) -> str:
        """Add `chunk`, and return the masked text that no later chunk can change."""
        full_text, start = self._context + self._pending_text + chunk, len(self._context)
        end = len(full_text)
        if not is_final:
            indexes = (_find_incomplete_value(full_text, value) for value in self._secret_values)
            end = max(start, min([find_incomplete_secret(full_text), *indexes]))
        spans = [*_find_values(full_text, self._secret_values), *find_formatted_secrets(full_text)]
        if not is_final:  # a secret that is split would be masked twice
            for span_start, span_end in sorted(spans, reverse=True):
                if start <= span_start < end < span_end and end - span_start < MAX_SECRET_LENGTH:
                    end = span_start
            end = max(
                end,
                len(full_text) - MAX_SECRET_LENGTH - max(map(len, self._secret_values), default=0),
            )
        key_start = find_open_private_key(full_text[:end])
        context_start = max(end - _CONTEXT_LENGTH, 0) if key_start is None else key_start
        self._context, self._pending_text = full_text[context_start:end], full_text[end:]
        text = _replace_spans(full_text[start:end], [(a - start, b - start) for a, b in spans])
        return _mask_truncated_values(text, self._secret_values)


def _find_values(text: str, values: Iterable[str]) -> Iterator[Span]:
    for value in values:
        end = 0
        while len(value) >= _MIN_SECRET_LENGTH and (start := text.find(value, end)) >= 0:
            end = start + len(value)
            yield start, end


def _find_incomplete_value(text: str, value: str) -> int:
    """Return the index of the longest suffix of `text` that is a proper prefix of `value`."""
    index = max(len(text) - len(value), -1)
    while (index := text.find(value[0], index + 1)) >= 0:
        if value.startswith(text[index:]):
            return index
    return len(text)


def _replace_spans(text: str, spans: list[Span]) -> str:
    """Replace each line of each span with `MASK`. Spans are merged, and clipped to `text`."""
    merged_spans: list[Span] = []
    for start, end in sorted(spans):
        if merged_spans and start < merged_spans[-1][1]:
            merged_spans[-1] = (merged_spans[-1][0], max(end, merged_spans[-1][1]))
        elif max(start, 0) < min(end, len(text)):
            merged_spans.append((max(start, 0), end))
    fragments: list[str] = []
    position = 0
    for start, end in merged_spans:
        fragments += text[position:start], "\n".join([MASK] * (text.count("\n", start, end) + 1))
        position = end
    return "".join([*fragments, text[position:]])


def _mask_truncated_values(text: str, values: Iterable[str]) -> str:
    """Mask each prefix of one of `values` in `text` that has at least half the value's length.

    Commands such as `head` and `cut` print such prefixes.
    """
    for value in values:
        min_length = max(len(value) // 2, _MIN_SECRET_LENGTH)
        if value[:min_length] in text:
            for end in range(len(value), min_length - 1, -1):
                text = text.replace(value[:end], MASK)
    return text


def is_secret_name(variable: str) -> bool:
    name = variable.upper()
    if name.endswith(_SECRET_NAME_SUFFIXES) and not name.endswith("PUBLIC_KEY"):
        return True
    return any(f"_{word}_" in f"_{name}_" for word in _SECRET_NAME_WORDS)


def get_secret_values(key_variables: Collection[str]) -> list[str]:
    """Return the values of `key_variables` and of all variables whose name indicates a secret."""
    values = (
        value.strip()
        for name, value in os.environ.items()
        if name in key_variables or (is_secret_name(name) and not _is_secret_reference(name, value))
    )
    return [value for value in dict.fromkeys(values) if len(value) >= _MIN_SECRET_LENGTH]


def _get_environment_url_passwords() -> list[str]:
    """Return the passwords in variables such as DATABASE_URL, which commands do inherit."""
    urls = (value for value in os.environ.values() if "://" in value)
    passwords = (url[start:end] for url in urls for start, end in find_url_passwords(url))
    return [password for password in passwords if len(password) >= _MIN_SECRET_LENGTH]


def extract_secrets(text: str) -> list[str]:
    """Return the secrets in the credential file `text`.

    Other values are excluded, because they may occur in ordinary output.
    """
    candidates = re.findall(_URL_PASSWORD, text)
    for name, value in re.findall(_ASSIGNMENT, text):
        quote_match = re.match(r"""(["'])(.*?)\1""", value)
        value = quote_match[2] if quote_match else value.partition(" #")[0].strip()
        candidates += [value] * (is_secret_name(name) and not _is_secret_reference(name, value))
    tokens = re.findall(_TOKEN, text)
    candidates += (
        token for token in tokens if re.search(r"\d[A-Za-z]", token) and not os.path.exists(token)
    )
    return [value for value in dict.fromkeys(candidates) if len(value) >= _MIN_SECRET_LENGTH]


def _is_secret_reference(variable: str, value: str) -> bool:
    # A base64 key can also begin with a slash, so only an existing path counts.
    has_reference_suffix = variable.upper().endswith(_REFERENCE_SUFFIXES)
    return has_reference_suffix or os.path.exists(os.path.expanduser(value))
