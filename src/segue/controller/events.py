"""The events that a controller emits in addition to the turn events of `segue.core.events`."""

from msgspec import Struct

from segue.core.actions import PermissionMode
from segue.core.events import Answer, CommandOutput, Event, Question


class ControllerEvent(Struct, frozen=True, tag_field="type"):
    """Base class of the events that are not part of a turn."""


class JobStarted(ControllerEvent, frozen=True, tag="job_started"):
    """The controller began an exclusive operation: a prompt, a command or a target switch."""


class JobEnded(ControllerEvent, frozen=True, tag="job_ended"):
    """The exclusive operation completed, failed or was interrupted."""


class InputFailed(ControllerEvent, frozen=True, tag="input_failed"):
    """A submitted line raised an error, which `message` describes."""

    message: str


class InputEchoed(ControllerEvent, frozen=True, tag="input_echoed"):
    """`text` was delivered to the model or run as a command, and belongs in the transcript."""

    text: str


class InputRecorded(ControllerEvent, frozen=True, tag="input_recorded"):
    """`text` is a submitted line with its secrets masked, for the input history."""

    text: str


class InputReturned(ControllerEvent, frozen=True, tag="input_returned"):
    """`text` was not delivered, or was rewound, and belongs in the input field again."""

    text: str


class OutputPrinted(ControllerEvent, frozen=True, tag="output"):
    """A command produced `output` for the user."""

    output: CommandOutput


class CommandFinished(ControllerEvent, frozen=True, tag="command_finished"):
    """The slash command `name` completed without an error."""

    name: str


class TextCopied(ControllerEvent, frozen=True, tag="text_copied"):
    """A command requested that `text` be copied to the clipboard."""

    text: str


class ModeChanged(ControllerEvent, frozen=True, tag="mode_changed"):
    """The permission mode is now `mode`."""

    mode: PermissionMode


class SessionChanged(ControllerEvent, frozen=True, tag="session_changed"):
    """The controller opened another session, or the history of the session was rewound."""


class QuestionAsked(ControllerEvent, frozen=True, tag="question"):
    """A request for an `Answer` to `question`."""

    id: str
    question: Question


class SelectionRequested(ControllerEvent, frozen=True, tag="selection_request"):
    """A request for the index of one of `options`."""

    id: str
    title: str
    options: tuple[str, ...]


class TextRequested(ControllerEvent, frozen=True, tag="text_request"):
    """A request for one line of text, which must not be displayed if `is_secret`."""

    id: str
    title: str
    is_secret: bool = False
    default: str = ""


class ProgramRequested(ControllerEvent, frozen=True, tag="program_request"):
    """A request to run `argv` in the user's terminal. The reply is its exit code."""

    id: str
    argv: tuple[str, ...]


class RequestClosed(ControllerEvent, frozen=True, tag="request_closed"):
    """The request `id` was answered or cancelled, and accepts no further reply."""

    id: str


UserRequest = QuestionAsked | SelectionRequested | TextRequested | ProgramRequested
UserReply = Answer | int | str | None  # None dismisses the request.

SessionEvent = (
    Event
    | UserRequest
    | RequestClosed
    | JobStarted
    | JobEnded
    | InputFailed
    | InputEchoed
    | InputRecorded
    | InputReturned
    | OutputPrinted
    | CommandFinished
    | TextCopied
    | ModeChanged
    | SessionChanged
)
