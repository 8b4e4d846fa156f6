import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from segue.core.entries import CompactionEntry, RewindEntry
from segue.core.messages import ReasoningPart
from segue.store import search_index
from segue.store.search import search_messages
from segue.store.sessions import SessionStore
from support.session_store import (
    add_session,
    append_entries,
    create_reply,
    create_tool_call,
    create_tool_result,
    create_user_message,
    open_home_store,
)

TEXTS = {
    "snake": "Call load_user_profile() before it.",
    "camel": "The HTTPServer uses parseConfigFile twice.",
    "path": "See src/billing/invoiceTotals.test.ts:42",
    "accents": "Un résumé naïf à Zürich, Straße",
    "greek": "Η Αθήνα είναι μεγάλη",  # noqa: RUF001
    "chinese": "我们的数据库连接超时了",
    "japanese": "設定ファイルをredisで読み込みます",
    "korean": "데이터베이스를 고쳤습니다",
    "english": "We were deploying the workers",
}


@pytest.fixture(scope="module")
def multilingual_store():
    store = SessionStore(None)
    for name, text in TEXTS.items():
        add_session(store, name, create_user_message(text))
    return store


@pytest.mark.parametrize(
    ("expected_name", "queries"),
    {
        "snake": ["load_user_profile", "user_profile", "profile", "loadUserProfile", "LOAD_USER"],
        "camel": ["parseConfigFile", "parseconfigfile", "config", "parse_config", "http", "server"],
        "path": ["src/billing/invoiceTotals.test.ts", "billing", "totals", "invoiceTotals.test"],
        "accents": ["résumé", "resume", "re\u0301sume\u0301", "ZURICH", "strasse"],
        "greek": ["αθηνα"],
        "chinese": ["数据库", "超时", "库", "为什么连接超时"],
        "japanese": ["ファイル", "ﾌｧｲﾙ", "設定", "redis", "redisで"],
        "korean": ["데이터베이스"],
        "english": ["deploy", "worker deployed", '"workers" AND (NOT', "workers* unheard"],
    }.items(),
)
def test_query_variants_match_the_expected_session(multilingual_store, expected_name, queries):
    for query in queries:
        assert [hit.session.name for hit in search_messages(multilingual_store, query)] == [
            expected_name
        ], query


@pytest.mark.parametrize(
    "query", ["", " ", "*", '"', "user_load", "据数", "absent", "\0", "\udc80"]
)
def test_empty_or_unrelated_query_matches_nothing(multilingual_store, query):
    assert search_messages(multilingual_store, query) == []


@pytest.mark.slow
@given(st.text(st.one_of(st.sampled_from("\"'*^:-+(){} aAー数_\u0301\u0e31"), st.characters())))
@example("NEAR(a b) text:x {text}: OR")
@example("a_" * 5000)
def test_arbitrary_text_is_a_valid_query_that_matches_itself(text):
    store = SessionStore(None)
    add_session(
        store,
        "one",
        create_user_message(stored_text := text.encode(errors="replace").decode() + " marker"),
    )
    search_messages(store, text, excerpt_width=5)
    assert len(search_messages(store, f"marker {stored_text[:500]}", excerpt_width=5)) == 1


def test_hits_with_all_words_are_ranked_by_term_density():
    store = SessionStore(None)
    add_session(store, "dense", create_user_message("cache eviction, cache eviction"))
    add_session(store, "thin", create_user_message("cache " + "and so on " * 50 + "eviction"))
    add_session(store, "half", create_user_message("cache"), *[create_reply("unrelated")] * 10)
    assert [hit.session.name for hit in search_messages(store, "eviction cache")] == [
        "dense",
        "thin",
    ]
    assert len(search_messages(store, "eviction cache absent")) == 3


def test_hit_identifies_the_message_and_the_matching_text():
    store, filler = SessionStore(None), "lorem ipsum café " * 200
    long_text = f"{filler}the Café closes\nat noon {filler}"
    add_session(
        store,
        "one",
        create_user_message("Go."),
        create_reply(create_tool_call("a", path="menu.txt")),
        create_tool_result("a", long_text),
    )
    [hit] = search_messages(store, "cafe closed noon", excerpt_width=60)
    assert hit.number == 2
    assert hit.role == "tool"
    assert len(hit.excerpt) == 62
    assert "the Café closes at noon" in hit.excerpt
    assert [(hit.number, hit.role) for hit in search_messages(store, "menu.txt")] == [
        (2, "assistant")
    ]


def test_search_excludes_rewound_entries_and_reasoning():
    store = SessionStore(None)
    add_session(
        store, "one", create_user_message("apple"), create_reply(ReasoningPart("cherry"), "banana")
    )
    assert len(search_messages(store, "banana")) == 1
    append_entries(store, "one", RewindEntry(1), create_reply("damson", ReasoningPart("cherry")))
    assert search_messages(store, "banana cherry") == []
    assert [hit.number for hit in search_messages(store, "damson")] == [2]


def test_session_filter_searches_only_compacted_entries():
    store = SessionStore(None)
    add_session(store, "before", create_user_message("apple"))
    info = add_session(
        store,
        "one",
        create_user_message("apple pie"),
        create_user_message("apple tart"),
        CompactionEntry(2, "apple"),
    )
    add_session(store, "after", create_user_message("apple"))
    assert [hit.excerpt for hit in search_messages(store, "apple", session_filter=info)] == [
        "apple pie"
    ]


@pytest.mark.slow
def test_very_common_term_does_not_distort_ranking():
    store = SessionStore(None)
    add_session(store, "old", create_user_message("the zebra"))
    add_session(
        store,
        "new",
        *[create_user_message("the rest")] * 20_100,
        create_user_message("the the the"),
        create_user_message("the end"),
    )
    for query in ("the zebra", "the zebra absent"):
        assert [hit.session.name for hit in search_messages(store, query)] == ["old"]
    assert search_messages(store, "the")[0].excerpt == "the the the"


def test_unindexed_entry_count_excludes_indexed_entries():
    with open_home_store() as store:
        add_session(store, "one", *[create_user_message("hi")] * 10)
        search_index.update_index(store)
        append_entries(store, "one", *[create_user_message("hi")] * 6)
        assert search_index.count_unindexed_entries(store) == 6


def test_index_with_outdated_version_is_rebuilt():
    store = SessionStore(None)
    add_session(store, "one", create_user_message("apple"))
    search_index.update_index(store)
    store.database.run_query(
        "INSERT INTO words (rowid, text) VALUES (?, 'stale')", search_index.ROW_IDS_PER_SESSION + 1
    )
    store.database.set_metadata("index", "0")
    assert search_messages(store, "stale") == []
    assert len(search_messages(store, "apple")) == 1
