"""A terminal coding agent whose sessions move between model providers."""

from segue.version import __version__ as __version__

# Public names by module. They are imported lazily, because every start-up imports this file.
_PUBLIC_NAMES = {
    "segue.api": ("Session", "open_session"),
    "segue.core.errors": ("ProviderError", "SegueError", "UsageError"),
    "segue.core.events": (
        "Event", "HandedOff", "Notice", "Question", "ReasoningDelta", "ReplyEnded", "Result",
        "TextDelta", "ToolFinished", "ToolOutput", "ToolStarted", "TurnStarted",
    ),
    "segue.core.handoff": ("Handoff",),
    "segue.tools.custom.decorator": ("tool",),
}  # fmt: skip

TYPE_CHECKING = False  # Type checkers treat this as true; it avoids importing `typing`.
if TYPE_CHECKING:
    from segue.api import Session as Session
    from segue.api import open_session as open_session
    from segue.core.errors import ProviderError as ProviderError
    from segue.core.errors import SegueError as SegueError
    from segue.core.errors import UsageError as UsageError
    from segue.core.events import Event as Event
    from segue.core.events import HandedOff as HandedOff
    from segue.core.events import Notice as Notice
    from segue.core.events import Question as Question
    from segue.core.events import ReasoningDelta as ReasoningDelta
    from segue.core.events import ReplyEnded as ReplyEnded
    from segue.core.events import Result as Result
    from segue.core.events import TextDelta as TextDelta
    from segue.core.events import ToolFinished as ToolFinished
    from segue.core.events import ToolOutput as ToolOutput
    from segue.core.events import ToolStarted as ToolStarted
    from segue.core.events import TurnStarted as TurnStarted
    from segue.core.handoff import Handoff as Handoff
    from segue.tools.custom.decorator import tool as tool
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module_name, names in _PUBLIC_NAMES.items():
            if name in names:
                return getattr(import_module(module_name), name)
        raise AttributeError(f"module 'segue' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return ["__version__", *(name for names in _PUBLIC_NAMES.values() for name in names)]
