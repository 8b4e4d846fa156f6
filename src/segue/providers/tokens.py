"""Token count estimates that need no tokenizer."""

import re

IMAGE_TOKENS = 1600

# Approximates one token of the least efficient tokenizers.
_TOKEN_PATTERN = rb"[A-Z]?[a-z]{1,7}|[A-Z]{1,2}|\d| {2,}|[\x80-\xff]{1,2}|[!-/:-@\[-`{-~]{1,3}"


def estimate_tokens(text: bytes) -> int:
    return len(text) // 4


def estimate_tokens_conservatively(text: bytes) -> int:
    """Return a high estimate of the token count of `text`, also for digits and non-Latin scripts.

    This is slower than `estimate_tokens`, and is used for servers that silently truncate prompts.
    """
    return re.subn(_TOKEN_PATTERN, b"", text)[1]
