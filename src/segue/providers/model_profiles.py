"""Model capabilities and limits, selected by model name.

Older versions are listed explicitly and the last row of a family is its default, so a model that
is newer than this table gets the profile of the newest one in it.
"""

import re
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from segue.config.settings import Effort, ReasoningSetting

EFFORTS: tuple[Effort, ...] = get_args(Effort)
_BUDGETS = dict(zip(EFFORTS, (0, 1024, 2048, 8192, 16384, 24576, 32768), strict=True))
_STANDARD_EFFORTS: tuple[Effort, ...] = ("low", "medium", "high")


class ModelProfile(Struct, frozen=True):
    # The parameter that controls reasoning. With "unknown", only an explicit setting is sent.
    reasoning_control: Literal["unknown", "absent", "budget", "effort"] = "unknown"
    efforts: tuple[Effort, ...] = EFFORTS
    has_default_reasoning: bool = False
    max_output_tokens: int = 0  # 0: the server's default
    supports_images: bool = True
    disabled_thinking_type: str = "disabled"  # the `thinking.type` for the effort "none" on Claude

    def get_nearest_effort(self, setting: ReasoningSetting) -> Effort:
        """Return the supported effort nearest to `setting`, preferring the higher one in a tie."""
        if isinstance(setting, int):
            setting = next((e for e in EFFORTS if setting <= _BUDGETS[e]), "max")
        index = EFFORTS.index(setting)
        # "none" disables reasoning, so it never substitutes for another effort.
        candidates = [e for e in self.efforts if e != "none" or setting == "none"] or self.efforts
        return min(reversed(candidates), key=lambda e: abs(EFFORTS.index(e) - index))


def get_token_budget(setting: ReasoningSetting) -> int:
    return setting if isinstance(setting, int) else _BUDGETS[setting]


_LOW_TO_MAX: tuple[Effort, ...] = (*_STANDARD_EFFORTS, "xhigh", "max")
_LOW_HIGH_MAX: tuple[Effort, ...] = ("low", "high", "max")
_VERSION_END = r"(?![-.]\d\b|\d)"  # no minor version follows; a date may

_FAMILIES: dict[str, tuple[tuple[str, ModelProfile], ...]] = {
    "claude": (
        (r"claude-3-[a-z]", ModelProfile("absent", max_output_tokens=4096)),
        (r"claude-3[-.]5", ModelProfile("absent", max_output_tokens=8192)),
        (
            rf"claude-3|-4([-.][015])?{_VERSION_END}",
            ModelProfile("budget", max_output_tokens=32000),
        ),
        (r"-4[-.]6", ModelProfile("effort", ("none", *_STANDARD_EFFORTS, "max"), False, 64000)),
        (
            rf"-4[-.][78]|sonnet-5{_VERSION_END}",
            ModelProfile("effort", ("none", *_LOW_TO_MAX), False, 64000),
        ),
        (
            rf"opus-5{_VERSION_END}|haiku-5[-.]5",
            ModelProfile("effort", ("none", *_LOW_TO_MAX), True, 64000),
        ),
        (
            r"sonnet-5[-.]5",
            ModelProfile(
                "effort",
                ("none", *_LOW_TO_MAX),
                True,
                64000,
                disabled_thinking_type="between_tools",
            ),
        ),
        ("", ModelProfile("effort", _LOW_TO_MAX, True, 64000)),
    ),
    "gpt-oss": (("", ModelProfile("effort", _STANDARD_EFFORTS, supports_images=False)),),
    "gpt-": (
        (r"gpt-3|gpt-4($|-)", ModelProfile("absent", max_output_tokens=4096)),
        (r"gpt-4|-chat", ModelProfile("absent", max_output_tokens=16384)),
        (r"gpt-5-pro", ModelProfile("effort", ("high",), True, 64000)),
        (r"-pro", ModelProfile("effort", ("medium", "high", "xhigh"), True, 64000)),
        (r"gpt-5($|-)", ModelProfile("effort", ("minimal", *_STANDARD_EFFORTS), True, 64000)),
        (r"gpt-5\.1\b", ModelProfile("effort", ("none", *_STANDARD_EFFORTS), False, 64000)),
        (
            r"gpt-5\.[234]\b",
            ModelProfile("effort", ("none", *_STANDARD_EFFORTS, "xhigh"), False, 64000),
        ),
        (r"gpt-5\.5\b", ModelProfile("effort", ("none", *_STANDARD_EFFORTS, "xhigh"), True, 64000)),
        (r"-cyber", ModelProfile("effort", _LOW_TO_MAX, True, 64000)),
        (
            r"gpt-5|gpt-6-(sol|luna)|-terra",
            ModelProfile("effort", ("none", *_LOW_TO_MAX), True, 64000),
        ),
        ("", ModelProfile("effort", _LOW_TO_MAX, True, 64000)),
    ),
    "gemini": (
        (r"gemini-(1\.|2\.0)", ModelProfile("absent")),
        (r"gemini-2\.5-pro", ModelProfile("budget", EFFORTS[1:], True, 65536)),
        (r"gemini-2\.5", ModelProfile("budget", EFFORTS, True, 65536)),
        (r"gemini-3-pro", ModelProfile("effort", ("low", "high"), True, 65536)),
        (
            r"gemini-3(\.[0-6])?-flash",
            ModelProfile("effort", ("minimal", *_STANDARD_EFFORTS), True, 65536),
        ),
        (r"gemini-3|latest|argon|carbon", ModelProfile("effort", _STANDARD_EFFORTS, True, 65536)),
        ("", ModelProfile("effort", (*_STANDARD_EFFORTS, "xhigh"), True, 65536)),
    ),
    "gemma-4": ((r"^(models/)?gemma-4", ModelProfile(efforts=("minimal", "high"))),),
    "magistral": (("", ModelProfile("effort", ("none", "high"), True)),),
    "ministral": ((r"^(?!.*reasoning)", ModelProfile("absent")),),
    "mistral-large": (
        (r"large-(\d{4}|[23]\b)|large$", ModelProfile("absent")),
        ("", ModelProfile("effort", _STANDARD_EFFORTS)),
    ),
    "mistral-5": (("", ModelProfile("effort", _LOW_HIGH_MAX)),),
    "glm-5": ((r"glm-5[-.][3-9]\b", ModelProfile("effort", _LOW_HIGH_MAX)),),
    "qwen3.8": (("", ModelProfile(efforts=("none", *_STANDARD_EFFORTS))),),
    "codestral": (("", ModelProfile("absent", supports_images=False)),),
    "llama-3.3": (("", ModelProfile("absent", supports_images=False)),),
    "deepseek": (
        (r"deepseek-(flash|v4[-.]1-flash)|vision", ModelProfile(efforts=("none", *_LOW_HIGH_MAX))),
        ("", ModelProfile(supports_images=False)),
    ),
    "o": ((r"(^|/)o\d", ModelProfile("effort", _STANDARD_EFFORTS, True, 64000)),),
}
# The efforts of a model that has no profile row, by the server's `reasoning_knob`.
_DIALECT_EFFORTS: dict[str, tuple[Effort, ...]] = {
    "deepseek": ("none", "high", "max"),
    "mistral": ("none", "high"),
}


def get_model_profile(model: str, dialect: str = "effort") -> ModelProfile:
    name = model.lower()
    rows = (row for family, rows in _FAMILIES.items() if family in name for row in rows)
    profile = next(
        (profile for pattern, profile in rows if re.search(pattern, name)), ModelProfile()
    )
    if profile.efforts == EFFORTS:
        return replace(profile, efforts=_DIALECT_EFFORTS.get(dialect, EFFORTS))
    return profile
