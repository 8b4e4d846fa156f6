"""The events and questions that a frontend receives. `--json` serializes the events unchanged."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from segue.core.handoff import Handoff
from segue.core.messages import Json, Usage

TurnStop = Literal[
    "end",
    "length",
    "refusal",
    "max_tool_calls",
    "max_cost",
    "loop",
    "needs_approval",
    "cancelled",
    "error",
]


class _BaseEvent(Struct, frozen=True, tag_field="type"):
    pass


class TurnStarted(_BaseEvent, frozen=True, tag="session"):
    session: str
    target: str


class HandedOff(_BaseEvent, frozen=True, tag="handoff"):
    handoff: Handoff


class TextDelta(_BaseEvent, frozen=True, tag="text"):
    text: str


class ReasoningDelta(_BaseEvent, frozen=True, tag="reasoning"):
    text: str


class ReplyEnded(_BaseEvent, frozen=True, tag="reply_end"):
    """Ends the deltas of one reply. If `kept` is False, the frontend must discard them."""

    kept: bool


class ToolStarted(_BaseEvent, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: Json
    summary: str


class ToolOutput(_BaseEvent, frozen=True, tag="tool_output"):
    """A chunk of a running command's output, for display only. The tool result repeats it."""

    text: str
    id: str = ""  # The `ToolStarted.id` of the call; empty for output outside a tool call.
    agent_id: str = ""  # The subagent that produced the output; empty for the main agent.


class ToolFinished(_BaseEvent, frozen=True, tag="tool_result"):
    id: str
    name: str
    text: str
    is_error: bool
    diff: str = ""
    exit_code: int | None = None  # of a command that has ended
    timed_out: bool = False
    truncated: bool = False  # `text` omits part of a command's output


class Notice(_BaseEvent, frozen=True, tag="notice"):
    text: str
    warning: bool = True  # False for an informational notice
    retry_seconds: float | None = None  # the delay until a failed request is retried
    agent_id: str = ""  # The subagent that emitted the notice; empty for the main agent.


class Result(_BaseEvent, frozen=True, tag="result"):
    """The last event of every turn, including a failed one."""

    session: str
    text: str
    stop: TurnStop
    usage: Usage
    cost_usd: float | None  # None: the price is unknown
    error: str | None = None


Event = (
    TurnStarted
    | HandedOff
    | TextDelta
    | ReasoningDelta
    | ReplyEnded
    | ToolStarted
    | ToolOutput
    | ToolFinished
    | Notice
    | Result
)


class Choice(Struct, frozen=True):
    key: str  # the shortcut that selects it
    label: str
    takes_text: bool = False  # accepts free text, such as the reason for a denial
    is_persistent: bool = False  # also covers later calls, so accidental selection is guarded


class Question(Struct, frozen=True):
    title: str
    choices: tuple[Choice, ...]
    detail: str = ""
    detail_kind: Literal["text", "diff", "command"] = "text"
    call_id: str = ""  # The `ToolStarted.id` of the call that raised the question, if any.
    agent_id: str = ""  # The subagent that raised the question; empty for the main agent.
    # The parts of an approval's `title`, for frontends that style them separately.
    short_title: str = ""  # Omits `reason`, and a command that `detail` repeats.
    reason: str = ""  # Why approval is required.


class Answer(Struct, frozen=True):
    key: str
    text: str = ""


class MarkdownOutput(Struct, frozen=True, tag="markdown"):
    text: str


class DiffOutput(Struct, frozen=True, tag="diff"):
    text: str


class TableOutput(Struct, frozen=True, tag="table"):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


# The output of a slash command or a report. The frontend escapes its control characters.
CommandOutput = str | MarkdownOutput | DiffOutput | TableOutput


class Frontend(Protocol):
    can_ask: bool

    def show_event(self, event: Event) -> None: ...

    async def ask_question(self, question: Question) -> Answer | None:
        """Return the answer to `question`, or None if it was dismissed or cannot be displayed."""


class NullFrontend:
    """A frontend that discards events and answers no questions, for unattended work."""

    can_ask = False

    def show_event(self, event: Event) -> None:
        pass

    async def ask_question(self, question: Question) -> Answer | None:
        return None
