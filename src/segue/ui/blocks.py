"""Transcript block types. A block is immutable data, independent of width and theme."""

from typing import Literal

from msgspec import Struct

from segue.core.events import Question
from segue.core.handoff import Handoff
from segue.ui.markdown import MarkdownBlock


class UserMessageBlock(Struct, frozen=True):
    """A line submitted by the user."""

    text: str
    is_pending: bool = False  # submitted during a turn and not yet delivered


class ReasoningBlock(Struct, frozen=True):
    text: str
    is_collapsed: bool = True  # rendered as a single summary row


class ToolCallBlock(Struct, frozen=True):
    name: str
    summary: str
    state: Literal["running", "done", "failed", "stopped"] = "running"
    status_text: str = ""  # for example, a nonzero exit status
    output: str = ""  # truncated to its tail
    diff: str = ""
    is_diff_displayed: bool = False  # an approval question already displayed the diff


class ShellOutputBlock(Struct, frozen=True):
    """The tail of the output of a running `!command`."""

    text: str


class TodoListBlock(Struct, frozen=True):
    tasks: tuple[tuple[str, str], ...]  # (status, text) pairs


class DiffBlock(Struct, frozen=True):
    text: str  # a unified diff


class NoticeBlock(Struct, frozen=True):
    text: str
    level: Literal["plain", "title", "quiet", "warning", "error"] = "plain"


# A `Question` is rendered without its choices; each frontend renders those separately.
Block = (
    MarkdownBlock
    | UserMessageBlock
    | ReasoningBlock
    | ToolCallBlock
    | ShellOutputBlock
    | TodoListBlock
    | DiffBlock
    | NoticeBlock
    | Handoff
    | Question
)
