import pytest

from segue.core.entries import CompactionEntry, ContextEntry
from segue.core.errors import UsageError
from segue.store.operations import fork_session, rename_session, rewind_session
from segue.store.sessions import SessionStore
from support.session_store import (
    add_session,
    append_entries,
    create_reply,
    create_tool_call,
    create_tool_result,
    create_two_turns,
    create_user_message,
    read_entry_bodies,
)


@pytest.fixture
def store():
    return SessionStore(None)


@pytest.mark.parametrize(
    ("last_message_number", "expected_entry_count"), [(1, 1), (2, 4), (3, 5), (5, 7), (None, 7)]
)
def test_fork_copies_tool_results_with_their_calls(
    store, last_message_number, expected_entry_count
):
    info = add_session(store, "one", *create_two_turns())
    original_bodies = read_entry_bodies(store, "one")
    forked_session = fork_session(store, info, last_message_number, "two")
    assert read_entry_bodies(store, "two") == original_bodies[:expected_entry_count]
    assert forked_session.messages == (last_message_number or 5)
    append_entries(store, "two", create_user_message("Something else."))
    assert store.find_session_by_name("one") == info
    assert read_entry_bodies(store, "one") == original_bodies


def test_fork_includes_results_stored_after_later_messages(store):
    overlapping_entries = [
        create_reply(create_tool_call("a")),
        create_reply(create_tool_call("b")),
        create_tool_result("a", "A"),
        create_tool_result("b", "B"),
    ]
    assert (
        fork_session(
            store,
            add_session(
                store,
                "one",
                create_user_message("Go."),
                *overlapping_entries,
                create_reply("Done."),
            ),
            2,
        ).last_seq
        == 5
    )


def test_call_without_result_does_not_extend_the_fork(store):
    info = add_session(
        store,
        "one",
        create_user_message("Go."),
        create_reply(create_tool_call("a")),
        create_user_message("Again."),
        create_reply("Done."),
    )
    assert [
        fork_session(store, info, last_message_number).messages for last_message_number in (2, 3)
    ] == [2, 3]


def test_rewind_removes_one_turn_at_a_time(store):
    steering_entries = [create_user_message("Also this.", steering=True), create_reply("Yes.")]
    session = store.open_session(add_session(store, "one", *create_two_turns(), *steering_entries))
    assert rewind_session(session) == 4
    assert session.info.messages == 3
    assert len(session.entries) == 5
    session.append(create_user_message("Try another way."))
    assert [number for number, _ in store.read_numbered_entries(session.info)] == [1, 2, 2, 2, 3, 4]
    assert rewind_session(session) == 1
    assert rewind_session(session) == 3
    assert session.info.cost_usd == 0.75
    assert store.list_recent_sessions("/project") == [session.info]
    with pytest.raises(UsageError, match="no turn"):
        rewind_session(session)


def test_rewound_prompt_is_removed_from_the_title(store):
    session = store.open_session(
        add_session(store, "one", create_user_message("A password."), create_reply("Oh."))
    )
    rewind_session(session)
    assert "password" not in session.info.title
    session.append(create_user_message("A question."))
    assert session.info.title == "A question."
    assert fork_session(store, session.info).title == "A question."


def test_rewind_before_compaction_restores_the_compacted_entries(store):
    session = store.open_session(
        add_session(store, "one", *create_two_turns(), CompactionEntry(6, "summary"))
    )
    assert rewind_session(session, 2) == 3
    assert session.info.live_from == 0
    assert len(session.entries) == 4


def test_rewind_to_or_beyond_the_last_message_changes_nothing(store):
    session = store.open_session(
        info := add_session(store, "one", *create_two_turns(), ContextEntry("undo", "Undone."))
    )
    assert rewind_session(session, 5) == 0
    with pytest.raises(UsageError, match=r"no message 6.*5 messages"):
        rewind_session(session, 6)
    assert store.find_session_by_name("one") == info


@pytest.mark.parametrize(
    ("name", "expected_error"), [("TWO", "exists"), ("../up", "cannot be"), ("", "cannot be")]
)
def test_rename_rejects_an_invalid_or_duplicate_id(store, name, expected_error):
    info = add_session(store, "one", create_user_message("hi"))
    add_session(store, "two", create_user_message("hi"))
    with pytest.raises(UsageError, match=expected_error):
        rename_session(store, info, name)


def test_rename_preserves_the_session_key(store):
    info = add_session(store, "one", create_user_message("hi"))
    assert rename_session(store, info, "One") == store.find_session_by_key(info.key)
    assert store.find_session_by_key(info.key).name == "One"
