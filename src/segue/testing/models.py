"""Derives the parameters that a model supports from its name.

A later version is treated like the newest known one. No model-specific rule applies to an
unrecognized name, such as "model" or an Azure deployment name.
"""

import re
from typing import NamedTuple

from segue.testing.dialects import OPENAI_DIALECTS
from segue.testing.errors import reject_unless
from segue.testing.script import Request

Version = tuple[int, int]
CLAUDE_EFFORTS = ("low", "medium", "high", "xhigh", "max")
GPT_EFFORTS = ("none", "minimal", *CLAUDE_EFFORTS)
MAX_OUTPUT_TOKENS = (
    ("gpt-4o|qwen/qwen3", 16_384),
    ("openai/gpt-oss", 65_536),
    ("gpt-[5-9]", 128_000),
)


class ClaudeCapabilities(NamedTuple):
    version: Version
    thinking_types: tuple[str, ...]
    efforts: tuple[str, ...]
    has_thinking_binding: bool
    can_force_tools: bool


def _parse_version(pattern: str, name: str) -> Version | None:
    match = re.match(pattern + r"(\d+)(?:[-.](\d\d?)(?![\db]))?", name)
    return (int(match[1]), int(match[2] or 0)) if match else None


def get_claude_capabilities(name: str) -> ClaudeCapabilities | None:
    version = _parse_version(r"claude-(?:[a-z]+-)?", name)
    if version is None:
        return None
    family = name.split("-")[1]
    is_frontier = family in ("fable", "mythos")
    thinking_types: tuple[str, ...] = ("adaptive",)
    efforts: tuple[str, ...] = CLAUDE_EFFORTS
    if version < (4, 6):
        thinking_types = ("enabled", "disabled")
        efforts = CLAUDE_EFFORTS[:3] if (family, version) == ("opus", (4, 5)) else ()
    elif version == (4, 6):
        thinking_types, efforts = (
            ("adaptive", "enabled", "disabled"),
            ("low", "medium", "high", "max"),
        )
    elif (family, version) == ("sonnet", (5, 5)):
        thinking_types = ("adaptive", "between_tools")
    elif (version < (5, 5) and not is_frontier) or (family, version) == ("haiku", (5, 5)):
        thinking_types = ("adaptive", "disabled")
    has_thinking_binding = version >= ((5, 1) if is_frontier else (5, 5))
    can_force_tools = not is_frontier and (version < (5, 5) or family == "haiku")
    return ClaudeCapabilities(
        version, thinking_types, efforts, has_thinking_binding, can_force_tools
    )


def get_gemini_version(name: str) -> Version | None:
    return (4, 0) if re.fullmatch(r"gemini-\D+-latest", name) else _parse_version("gemini-", name)


def get_gpt_version(name: str) -> Version | None:
    return _parse_version("gpt-", name)


def get_gpt_efforts(name: str) -> tuple[str, ...] | None:
    """Return the efforts that model `name` accepts: empty without reasoning, `None` if unknown."""
    version = get_gpt_version(name)
    if re.match(r"o\d", name):
        return ("low", "medium", "high")
    if version is None:
        return None
    if version < (5, 0):
        return ()
    if "-pro" in name:
        return ("high",) if version == (5, 0) else ("medium", "high", "xhigh")
    if version == (5, 0):
        return ("minimal", "low", "medium", "high")
    if version < (5, 6):
        return GPT_EFFORTS[:-1]
    if version < (6, 0) or name.startswith(("gpt-6-sol", "gpt-6-luna")) or "-terra" in name:
        return ("none", *CLAUDE_EFFORTS)
    return CLAUDE_EFFORTS


def get_max_output_tokens(request: Request) -> int | None:
    limits = (limit for pattern, limit in MAX_OUTPUT_TOKENS if re.match(pattern, request.model))
    return next(limits, None) if request.dialect in (*OPENAI_DIALECTS, "groq") else None


def is_mistral(request: Request) -> bool:
    """Return whether `request` is for a Mistral model, whose template rules apply on any host."""
    family_match = re.search(
        r"(mis|mix|magis|minis|codes|devs|pix)tral", request.model, re.IGNORECASE
    )
    return request.dialect == "mistral" or family_match is not None


def check_gpt_settings(request: Request, effort: str | None, field: str) -> None:
    """Validate `effort` and the sampling parameters for an OpenAI model, on Responses or Chat."""
    efforts = get_gpt_efforts(request.model)
    if request.dialect not in OPENAI_DIALECTS or efforts is None:
        return
    if effort is not None:
        reject_parameter(not efforts, field)
        reject_unless(
            effort in efforts,
            f"Unsupported value: '{effort}' is not supported with the '{request.model}' model. "
            f"Supported values are: {', '.join(map(repr, efforts))}.",
            code="unsupported_value",
            param=field,
        )
    is_disabled_by_default = (5, 1) <= (get_gpt_version(request.model) or (0, 0)) <= (5, 4)
    is_reasoning_enabled = bool(efforts) and (
        effort != "none" if effort else not is_disabled_by_default
    )
    for name in ("temperature", "top_p"):
        reject_parameter(is_reasoning_enabled and name in request.body, name)


def reject_parameter(condition: object, name: str, hint: str = "") -> None:
    reject_unless(
        not condition,
        f"Unsupported parameter: '{name}' is not supported with this model.{hint}",
        code="unsupported_parameter",
        param=name,
    )
