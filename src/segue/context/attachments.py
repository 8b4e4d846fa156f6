"""Builds the parts of a prompt from its text, its `@path` mentions and piped input."""

import os
import re
from collections.abc import Callable
from typing import BinaryIO

from segue.core.errors import UsageError
from segue.core.messages import (
    MAX_IMAGE_BYTES,
    ImagePart,
    TextPart,
    create_image_part,
    detect_image_type,
)
from segue.core.text import format_count, replace_surrogates
from segue.host.lookalikes import match_lookalike_path
from segue.host.secrets import redact_secrets

MAX_TEXT_BYTES = 8 * 2**20

WarningCallback = Callable[[str], object]
PathAuthorizer = Callable[[str], object]  # Receives each file's path, and raises to deny it.

_MENTION = r"""(?<![^\s(\[])@(?:"([^"\n]+)"|(\S+))"""
_PUNCTUATION = ".,;:!?)]'\""


def build_prompt_parts(
    words: list[str], directory: str, warn: WarningCallback, authorize_path: PathAuthorizer
) -> list[TextPart | ImagePart]:
    """Return the text of `words`, followed by one part for each file mentioned as `@path`.

    A mention that matches no file in `directory`, such as `@property`, remains plain text.
    """
    names: list[str] = []
    for word in words:
        if word.startswith("@") and os.path.isfile(get_mention_path(word[1:], directory)):
            names.append(word[1:])
            continue
        for mention in (
            quoted_path or unquoted_path
            for quoted_path, unquoted_path in re.findall(_MENTION, word)
        ):
            candidates = _get_path_candidates(mention)
            if name := _find_existing_file(candidates, directory):
                names.append(name)
            elif re.search(r"/|\w\.\w", mention):
                error_message = _format_missing_file_error(candidates[1], directory)
                if len(words) > 1 and word == f"@{mention}":  # A separate argument is a path.
                    raise UsageError(error_message)
                warn(error_message)
    attachments = [
        read_attachment(name, directory, warn, authorize_path) for name in dict.fromkeys(names)
    ]
    return [TextPart(replace_surrogates(" ".join(words))), *attachments]


def extract_mentions(text: str) -> set[str]:
    """Return every string in `text` that `build_prompt_parts` could treat as a file name."""
    matches = re.findall(_MENTION, text)
    names = {text.removeprefix("@"), *(name for match_groups in matches for name in match_groups)}
    return {candidate for name in names for candidate in _get_path_candidates(name)}


def read_piped_input(
    stream: BinaryIO, warn: WarningCallback, *, is_only_input: bool
) -> list[TextPart | ImagePart]:
    content = _read_content(stream, "The piped input", warn)
    if isinstance(content, ImagePart):
        return [content]
    if not content.strip():
        return []
    if is_only_input:  # The input is the prompt itself.
        return [TextPart(content)]
    return [
        TextPart(f"\n\n<stdin>\n{_redact_attachment(content, 'The piped input', warn)}\n</stdin>")
    ]


def _redact_attachment(content: str, source: str, warn: WarningCallback) -> str:
    # The values of secret variables are masked later, together with the prompt.
    redacted_content = redact_secrets(content, ())
    if redacted_content != content:
        warn(f"{source} contains a token, password or private key, which is masked.")
    return redacted_content


def _find_existing_file(names: tuple[str, ...], directory: str) -> str | None:
    return next((name for name in names if os.path.isfile(get_mention_path(name, directory))), None)


def _format_missing_file_error(name: str, directory: str) -> str:
    if os.path.isdir(get_mention_path(name, directory)):
        return f"Cannot attach {name}: it is a directory. Mention it without `@` to have it listed."
    return f"Cannot attach {name}: there is no such file in {os.path.abspath(directory)}."


def get_mention_path(name: str, directory: str) -> str:
    return os.path.join(directory, os.path.expanduser(match_lookalike_path(directory, name)))


def _get_path_candidates(mention: str) -> tuple[str, ...]:
    """Return `mention` verbatim, without trailing punctuation, and without a line number."""
    stripped_mention = mention.rstrip(_PUNCTUATION)
    return mention, stripped_mention, re.sub(r":\d+([-:]\d+)?$", "", stripped_mention)


def read_attachment(
    name: str, directory: str, warn: WarningCallback, authorize_path: PathAuthorizer
) -> TextPart | ImagePart:
    authorize_path(path := get_mention_path(name, os.path.realpath(os.path.expanduser(directory))))
    try:
        with open(path, "rb") as file:
            content = _read_content(file, name, warn)
    except OSError as error:
        raise UsageError(f"Cannot attach {name}: {error.strerror}.") from None
    if isinstance(content, ImagePart):
        return content
    content = _redact_attachment(content, name, warn)
    return TextPart(replace_surrogates(f'\n\n<file path="{name}">\n{content}\n</file>'))


def _read_content(stream: BinaryIO, source: str, warn: WarningCallback) -> str | ImagePart:
    content = stream.read(MAX_IMAGE_BYTES + 1)
    if media_type := detect_image_type(content):
        if len(content) > MAX_IMAGE_BYTES:
            raise UsageError(f"{source} exceeds the image size limit of 32 MiB. Reduce its size.")
        return create_image_part(media_type, content)
    if len(content) > MAX_TEXT_BYTES:
        raise UsageError(
            f"{source} exceeds the text size limit of 8 MiB. "
            "Pass its path without `@`, so the model can read line ranges."
        )
    if b"\0" in content:
        raise UsageError(
            f"{source} is neither UTF-8 text nor a PNG, JPEG, GIF or WebP image. "
            "If it is UTF-16, convert it with `iconv -f utf-16 -t utf-8`."
        )
    text = content.decode("utf-8-sig", "replace")
    if invalid_sequence_count := text.count("\ufffd") - content.count("\ufffd".encode()):
        count_text = format_count(invalid_sequence_count, "invalid sequence")
        warn(f"{source} is not UTF-8: {count_text} replaced with U+FFFD.")
    return text
