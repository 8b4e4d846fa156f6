import os

import msgspec

from segue.config.settings import Settings
from segue.host.paths import get_segue_home
from segue.host.workspace import Workspace
from segue.store.sessions import SessionStore
from segue.tools.context import ToolContext


class ScriptedFrontend:
    """A frontend that records events and questions, and returns `answers` in order."""

    def __init__(self, *answers):
        self.can_ask = bool(answers)
        self.answers = list(answers)
        self.events = []
        self.questions = []

    def show_event(self, event):
        self.events.append(event)

    async def ask_question(self, question):
        self.questions.append(question)
        return self.answers.pop(0) if self.answers else None

    def get_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]


def create_tool_context(
    directory, *, frontend=None, session="s1", project=None, parent=None, **tables
):
    """Return a `ToolContext` for `directory`. `tables` are config tables, such as `defaults`."""
    return ToolContext(
        workspace=Workspace(
            os.path.realpath(directory), os.path.realpath(project or directory), get_segue_home()
        ),
        session_key=session,
        parent=parent,
        store=SessionStore(None),
        settings=msgspec.convert(tables, Settings),
        frontend=frontend or ScriptedFrontend(),
    )
