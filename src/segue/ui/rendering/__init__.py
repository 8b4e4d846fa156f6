"""Renders blocks as rows of styled text, with terminal control characters escaped."""

from segue.ui.rendering.blocks import (
    SPINNER_INTERVAL_SECONDS,
    render_block,
    render_block_as_ansi,
    render_choice_list,
    render_spinner,
)
from segue.ui.rendering.text import MARGIN, crop_text, encode_ansi, style_text

__all__ = [
    "MARGIN",
    "SPINNER_INTERVAL_SECONDS",
    "crop_text",
    "encode_ansi",
    "render_block",
    "render_block_as_ansi",
    "render_choice_list",
    "render_spinner",
    "style_text",
]
