"""Truncation of UTF-8 output to byte and line limits."""

from segue.config.settings import ToolLimits


def find_truncation_offset(content: bytes, limits: ToolLimits) -> int:
    """Return the length of the longest prefix of UTF-8 `content` that satisfies `limits`.

    The prefix ends at a line break if one lies in the second half of `limits.max_bytes`.
    """
    end = len(content)
    if 0 < limits.max_bytes < end:
        end = content.rfind(b"\n", limits.max_bytes // 2, limits.max_bytes) + 1 or limits.max_bytes
        for _ in range(3):
            end -= end > 1 and content[end] & 0xC0 == 0x80  # Skip back over continuation bytes.
    if 0 < limits.max_lines <= content.count(b"\n", 0, end):
        end -= len(content[:end].split(b"\n", limits.max_lines)[-1])
    return end


def extract_tail(content: bytes, limits: ToolLimits) -> bytes:
    """Return the longest suffix of `content` that satisfies `limits`.

    The suffix starts after a line break if one lies in the first half of `limits.max_bytes`.
    """
    if 0 < limits.max_bytes < len(content):
        content = content[-limits.max_bytes :]
        content = content[content.find(b"\n", 0, limits.max_bytes // 2) + 1 :]
    if 0 < limits.max_lines <= content.count(b"\n", 0, -1):
        content = content[len(content[:-1].rsplit(b"\n", limits.max_lines)[0]) + 1 :]
    return content
