import pytest

from segue.context.retrieval import retrieve_compacted_messages
from segue.core.entries import CompactionEntry, RewindEntry
from segue.store.sessions import SessionStore
from support.session_store import add_session, append_entries, create_reply, create_user_message

MESSAGES = [
    "The staging password hint is blue-giraffe; please fix it later.",
    "We chose a backoff of 7 seconds in retry_policy.py because the gateway drops bursts.",
    "数据库的端口是五四三三",
    "The codeword is heliotrope.",
]


@pytest.fixture
def store():
    store = SessionStore(None)
    add_session(store, "other", create_user_message("Kubernetes staging password"))
    filler_replies = [
        create_reply(f"Ran the tests of module {n}, and the parser passes.") for n in range(40)
    ]
    entries = [
        *map(create_user_message, MESSAGES),
        create_user_message("Mauve elephants."),
        RewindEntry(4),
        *filler_replies,
        create_user_message("Live lemurs."),
    ]
    add_session(store, "one", *entries, CompactionEntry(len(entries), "Summary."))
    return store


@pytest.mark.parametrize(
    ("prompt", "expected_index"),
    [
        ("What was the staging password?", 0),
        ("Why did we pick that backoff?", 1),
        ("Port retry_policy.py to asyncio, with logging, metrics, types and docstrings.", 1),
        ("数据库端口是多少", 2),
        ("Remind me of the codeword I gave you at the very start.", 3),
    ],
)
def test_only_the_relevant_compacted_message_is_retrieved(store, prompt, expected_index):
    entry = retrieve_compacted_messages(store, store.find_session_by_name("one"), prompt, 2000)
    assert entry.text.splitlines()[1:] == [
        f"[message {expected_index + 1}, user] {MESSAGES[expected_index]}"
    ]
    assert not entry.is_persistent


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "the",
        "Fix it, please.",
        "Does the parser of that module pass?",  # in most messages
        "Draw a blue logo with round corners for our landing page.",
        "Mauve elephants?",
        "Live lemurs?",
        "Kubernetes?",
    ],
)
def test_unrelated_prompt_retrieves_nothing(store, prompt):
    assert (
        retrieve_compacted_messages(store, store.find_session_by_name("one"), prompt, 2000) is None
    )


def test_previously_retrieved_excerpt_is_not_repeated(store):
    retrieved_entry = retrieve_compacted_messages(
        store, store.find_session_by_name("one"), "The codeword?", 2000
    )
    assert (
        retrieve_compacted_messages(
            store, append_entries(store, "one", retrieved_entry), "The codeword?", 2000
        )
        is None
    )


def test_retrieved_text_respects_max_bytes():
    store = SessionStore(None)
    session_info = add_session(
        store,
        "one",
        *[create_user_message("heliotrope " + "é長 " * 900)] * 3,
        CompactionEntry(4, ""),
    )
    for max_bytes in (500, 1000, 4000):
        assert (
            max_bytes / 2
            < len(
                retrieve_compacted_messages(
                    store, session_info, "heliotrope", max_bytes
                ).text.encode()
            )
            <= max_bytes
        )
    assert retrieve_compacted_messages(store, session_info, "heliotrope", 50) is None
