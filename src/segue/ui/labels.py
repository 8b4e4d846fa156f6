"""User-facing labels and messages that all terminal frontends share."""

from segue.core.errors import describe_stored_denial
from segue.core.events import Choice, Question, Result, ToolStarted, TurnStop
from segue.core.text import truncate_to_line

_STOP_MESSAGES: dict[TurnStop, str] = {
    "length": "The reply is incomplete. Ask the model to continue.",
    "refusal": "The model refused, or its provider blocked the reply.",
    "max_tool_calls": "The turn reached --max-tool-calls; the task may be incomplete.",
    "loop": "The turn was stopped: the model repeated a tool call with identical results.",
    "needs_approval": "Some actions needed approval and were not taken.",
    "cancelled": "Interrupted.",
}
KEY_HELP = (
    ("enter", "Send; during a turn, steer it"),
    ("alt+enter, ctrl+j", "New line"),
    ("tab", "Complete a command, its argument or a file"),
    ("up, down, ctrl+r", "Browse or search the input history"),
    ("ctrl+g", "Write the line in your editor"),
    ("shift+tab", "Next mode: ask first, plan, auto-approve"),
    ("ctrl+s, ctrl+t", "/switch, /status"),
    ("esc", "Close a list, or stop the turn"),
    ("ctrl+c", "Stop the turn; else clear the line; twice, quit"),
    ("ctrl+d", "Quit, on an empty line"),
    ("ctrl+p", "In the full-screen app: command palette"),
    ("@FILE", "Attach a file or an image"),
    ("!COMMAND", "Run a command yourself; the model sees its output"),
)


def describe_stop(result: Result) -> str | None:
    """Return the reason why the turn in `result` stopped early without an error, or None."""
    return result.error if result.stop == "max_cost" else _STOP_MESSAGES.get(result.stop)


def format_tool_call(call: ToolStarted) -> str:
    return truncate_to_line(f"{call.name} {call.summary}", 160)


def format_tool_error(result: str, max_length: int) -> str:
    """Shorten the error `result` to `max_length`, omitting a denial's instructions to the model."""
    if (reason := describe_stored_denial(result)) is not None:
        result = f"Refused: {reason}"
    return truncate_to_line(result, max_length)


def find_free_text_choice(question: Question) -> Choice | None:
    """Return the choice of `question` that free text selects, excluding the denial choice."""
    return next((c for c in question.choices if c.takes_text and c.key != "n"), None)
