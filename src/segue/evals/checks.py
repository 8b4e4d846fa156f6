"""The errors and assertions of evaluation tasks."""

from segue.core.errors import SegueError
from segue.core.text import truncate_to_line


class TaskFailedError(SegueError):
    """Raised when the target fails a check of the task."""


class TaskNotApplicableError(SegueError):
    """Raised when the task cannot run on the target."""


def require_condition(condition: object, failure_message: str) -> None:
    if not condition:
        raise TaskFailedError(failure_message)


def require_substring(text: str, expected: str, label: str = "answer") -> None:
    require_condition(
        expected.lower() in text.lower(),
        f"The {label} does not contain {expected}: {quote_excerpt(text)}",
    )


def quote_excerpt(text: str) -> str:
    return f'"{truncate_to_line(text, 80)}"'
