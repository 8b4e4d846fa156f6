"""Forks, rewinds and renames sessions.

Message numbers are those of `SessionStore.read_numbered_entries`.
"""

import time

from msgspec.structs import replace

from segue.core.entries import MessageEntry, RewindEntry
from segue.core.errors import UsageError
from segue.core.messages import ToolResult
from segue.core.text import format_count
from segue.store import session_names
from segue.store.entry_writer import FORK_SOURCE_PREFIX
from segue.store.sessions import SessionInfo, SessionLog, SessionStore
from segue.store.staging import stage_entries


def fork_session(
    store: SessionStore,
    info: SessionInfo,
    last_message_number: int | None = None,
    name: str | None = None,
) -> SessionInfo:
    """Create an independent copy of session `info`, up to `last_message_number` if that is set."""
    end_seq = None
    if last_message_number is not None:
        end_seq = _find_message_end_seq(store, info, last_message_number)
    with stage_entries(store.read_json(info, end_seq)) as staged_session:
        return staged_session.save_to_store(
            store,
            project=info.project,
            directory=info.directory,
            name=name,
            source=f"{FORK_SOURCE_PREFIX}{info.name} at message {staged_session.info.messages}",
            updated=time.time(),
        )


def rewind_session(session: SessionLog, last_message_number: int | None = None) -> int:
    """Rewind `session` to `last_message_number`, or by one turn if that is `None`.

    Return the number of messages that were rewound.
    """
    store, info = session.store, session.info
    if last_message_number is None:
        last_message_number = _find_message_before_last_turn(store, info)
    end_seq = _find_message_end_seq(store, info, last_message_number)
    if any(
        isinstance(entry, MessageEntry)
        for _, entry in store.read_numbered_entries(info, end_seq + 1)
    ):
        session.append(RewindEntry(end_seq))
    return info.messages - session.info.messages


def rename_session(store: SessionStore, info: SessionInfo, name: str) -> SessionInfo:
    """Rename session `info` to `name` and return the updated `SessionInfo`.

    The caller must hold the session's lock. If the session is open, the caller must also assign the
    result to `SessionLog.info`.
    """
    with store.database.begin_transaction() as sql:
        if store.select_sessions(
            "WHERE name = ? AND id != ?", session_names.validate_name(name), info.id
        ):
            raise UsageError(f"Session '{name}' exists. Choose a different id.")
        sql.execute("UPDATE sessions SET name = ? WHERE id = ?", (name, info.id))
    return replace(info, name=name)


def _find_message_end_seq(store: SessionStore, info: SessionInfo, message_number: int) -> int:
    """Return the `seq` at which `message_number` ends, including all pending tool results."""
    if not 0 <= message_number <= info.messages:
        message_count_text = format_count(info.messages, "message")
        raise UsageError(
            f"There is no message {message_number}: session '{info.name}' has {message_count_text}."
        )
    end_seq, pending_call_ids = 0, set[str]()
    for number, entry in store.read_numbered_entries(info):
        if not isinstance(entry, MessageEntry):
            continue
        # A call that has no result when a new turn starts never gets one.
        if entry.role == "user" and not entry.steering:
            pending_call_ids.clear()
        if number > message_number and not pending_call_ids:
            break
        pending_call_ids |= {call.id for call in entry.calls}
        pending_call_ids -= {part.call_id for part in entry.parts if isinstance(part, ToolResult)}
        if number <= message_number or not pending_call_ids:
            end_seq = entry.seq
    return end_seq


def _find_message_before_last_turn(store: SessionStore, info: SessionInfo) -> int:
    prompt_numbers = (
        number
        for number, entry in store.read_numbered_entries(info)
        if isinstance(entry, MessageEntry) and entry.role == "user" and not entry.steering
    )
    if not (last_prompt_number := max(prompt_numbers, default=0)):
        raise UsageError(f"Session '{info.name}' has no turn to rewind.")
    return min(last_prompt_number - 1, info.messages)
