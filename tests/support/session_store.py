"""Helpers that write sessions directly to a store, without running an agent."""

import contextlib
import zipfile

from segue.core.entries import MessageEntry
from segue.core.messages import ModelOrigin, TextPart, ToolCall, ToolResult
from segue.host.paths import get_segue_home
from segue.store.sessions import SessionStore

ORIGIN = ModelOrigin("anthropic", "anthropic", "claude-test")


def create_user_message(text, **fields):
    return MessageEntry("user", (TextPart(text),), **fields)


def create_reply(*parts, **fields):
    parts = tuple(TextPart(part) if isinstance(part, str) else part for part in parts)
    return MessageEntry("assistant", parts, **({"origin": ORIGIN, "stop": "end"} | fields))


def create_tool_call(call_id, name="read_file", **arguments):
    return ToolCall(call_id, name, arguments)


def create_tool_result(call_id, text, name="read_file", **fields):
    return MessageEntry("tool", (ToolResult(call_id, name, (TextPart(text),), **fields),))


def create_two_turns():
    """Return the entries of two turns, which contain messages 1 to 3 and messages 4 and 5."""
    return [
        create_user_message("Why does it fail?"),
        create_reply(
            "Looking.",
            create_tool_call("a", path="one.py"),
            create_tool_call("b", path="two.py"),
            cost_usd=0.25,
        ),
        create_tool_result("a", "first line\nsecond line"),
        create_tool_result("b", "No such file", is_error=True),
        create_reply("A typo.", cost_usd=0.25),
        create_user_message("Fix it."),
        create_reply("Mended.", cost_usd=0.25),
    ]


def open_home_store():
    return contextlib.closing(SessionStore(get_segue_home()))


def add_session(store, name, *entries, project="/project", **fields):
    session = store.create_session(
        project=str(project), directory=str(project), name=name, **fields
    )
    with contextlib.closing(session):
        session.append(*entries)
    return session.info


def append_entries(store, name, *entries):
    with contextlib.closing(store.open_session(store.find_session_by_name(name))) as session:
        session.append(*entries)
    return session.info


def read_entry_bodies(store, name):
    return [body for _, _, body in store.read_rows(store.find_session_by_name(name))]


def find_files_containing(directory, *substrings):
    """Return the names of files under `directory` that contain any of `substrings`, in any case.

    The members of zip files are searched too.
    """
    file_names = []
    for path in directory.rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        if content.startswith(b"PK"):
            with zipfile.ZipFile(path) as file:
                content += b"".join(map(file.read, file.namelist()))
        content = content.lower()
        if any(substring.lower().encode() in content for substring in substrings):
            file_names.append(path.name)
    return file_names
