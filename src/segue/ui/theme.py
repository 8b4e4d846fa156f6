"""Color themes as rich style strings. Only diff backgrounds go beyond the 256-color palette."""

import os

from msgspec import Struct
from msgspec.structs import replace


class Theme(Struct, frozen=True, kw_only=True):
    accent: str = "bold"
    muted: str = "dim"
    faint: str = "dim"  # borders and gutters
    success: str = ""
    error: str = "bold"
    warning: str = ""
    added: str = ""  # background style of a diff line
    removed: str = ""
    literal: str = "bold"  # inline code
    keyword: str = ""
    string: str = ""
    number: str = ""
    name: str = ""


def _build_color_styles(**color_codes: int) -> dict[str, str]:
    return {role: f"color({color_code})" for role, color_code in color_codes.items()}


_DARK_THEME = Theme(
    added="on color(22)",
    removed="on color(52)",
    **_build_color_styles(muted=246, faint=240, success=114, error=210, warning=179, literal=116),
    **_build_color_styles(keyword=176, string=150, number=216, name=111),
)
_LIGHT_THEME = Theme(
    added="on color(194)",
    removed="on color(224)",
    **_build_color_styles(muted=242, faint=248, success=28, error=160, warning=130, literal=24),
    **_build_color_styles(keyword=90, string=28, number=130, name=25),
)
_TRUE_COLOR_DIFF_STYLES = {
    "dark": {"added": "on #1b3626", "removed": "on #43232a"},
    "light": {"added": "on #e0f8e6", "removed": "on #ffe9e8"},
}
# Used if the background is unknown: the terminal's 16 ANSI colors match its own background.
_ANSI_THEME = Theme(
    **_build_color_styles(
        success=2, error=1, warning=3, literal=6, keyword=5, string=2, number=3, name=4
    )
)

# Values are (color on a dark background, color on a light background).
_ACCENTS = {
    "anthropic": (173, 166),
    "claude": (173, 166),
    "openai": (79, 29),
    "codex": (79, 29),
    "google": (75, 32),
    "gemini": (75, 32),
    "mistral": (214, 172),
    "deepseek": (105, 62),
    "openrouter": (141, 98),
    "groq": (209, 167),
    "azure": (39, 31),
}
_DEFAULT_ACCENT = (109, 66)


def get_theme(server: str, setting: str = "auto", background: str | None = None) -> Theme:
    """Return the theme for `server` and the `theme` option `setting`.

    `background` is "dark" or "light" if the terminal has reported its background color.
    """
    if os.environ.get("NO_COLOR"):
        return Theme()
    variant = setting if setting != "auto" else background or _get_environment_background()
    dark_accent, light_accent = _ACCENTS.get(server.partition("-")[0], _DEFAULT_ACCENT)
    base_theme = {"dark": _DARK_THEME, "light": _LIGHT_THEME}.get(variant, _ANSI_THEME)
    if variant in _TRUE_COLOR_DIFF_STYLES and has_true_color():
        base_theme = replace(base_theme, **_TRUE_COLOR_DIFF_STYLES[variant])
    return replace(
        base_theme, accent=f"color({dark_accent if variant == 'dark' else light_accent})"
    )


def has_true_color() -> bool:
    return os.environ.get("COLORTERM") in ("truecolor", "24bit")


def _get_environment_background() -> str:
    color_code = os.environ.get("COLORFGBG", "").rpartition(";")[2]
    return "" if not color_code.isdecimal() else "light" if color_code in ("7", "15") else "dark"
