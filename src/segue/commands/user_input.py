"""Prompts and argument parsers shared by slash commands."""

from collections.abc import Sequence
from typing import TypeVar

from segue.commands.base import Console
from segue.core.errors import UsageError
from segue.core.events import Choice, Question

T = TypeVar("T")


async def select_value(console: Console, title: str, options: Sequence[tuple[str, T]]) -> T | None:
    """Show the labels of the (label, value) `options` and return the selected value, if any."""
    index = await console.select_option(title, [label for label, _ in options])
    return None if index is None else options[index][1]


async def request_confirmation(console: Console, title: str, detail: str = "") -> bool:
    answer = await console.ask_question(
        Question(title, (Choice("y", "Yes"), Choice("n", "No")), detail)
    )
    return answer is not None and answer.key == "y"


def parse_integer(text: str, description: str) -> int:
    if not (text.isdecimal() and len(text) < 10):
        raise UsageError(f"Invalid argument '{text}': expected {description}.")
    return int(text)


def parse_flag(text: str, flag_name: str) -> bool:
    """Return whether `text` is the optional flag `flag_name`, with or without leading dashes."""
    if text and text.lower().lstrip("-") != flag_name:
        raise UsageError(f"Invalid argument '{text}': the only argument accepted is '{flag_name}'.")
    return bool(text)
