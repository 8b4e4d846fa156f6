"""Deterministic mapping of call ids and tool names to the formats that a target accepts."""

import hashlib
import re

_ALPHANUMERICS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"


def derive_short_id(seed: str | bytes) -> str:
    """Derive from `seed` an id of nine alphanumeric characters, which every protocol accepts."""
    digest = hashlib.sha256(seed.encode() if isinstance(seed, str) else seed).digest()
    return "".join(_ALPHANUMERICS[byte % 62] for byte in digest[:9])


def sanitize_tool_name(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name):
        return name
    safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", name).lstrip("0123456789-")
    return f"{safe_name[:54]}_{derive_short_id(name)}"


class CallIdAllocator:
    """Allocates unique call ids for one request, reusing an original id that matches `pattern`."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)
        self._allocated_ids: set[str] = set()

    def allocate_id(self, original_id: str) -> str:
        candidate = original_id
        while candidate in self._allocated_ids or not self._pattern.fullmatch(candidate):
            candidate = derive_short_id(f"{len(self._allocated_ids)}:{candidate}")
        self._allocated_ids.add(candidate)
        return candidate
