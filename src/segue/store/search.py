"""Full-text message search with BM25 ranking, at a cost nearly independent of the store's size."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from segue.core.entries import MessageEntry
from segue.store import search_index, tokenizer
from segue.store.sessions import SessionInfo, SessionStore

_MAX_QUERY_CHARACTERS = 4000
_MAX_WORDS = 24
_MAX_RANKED_MATCHES = 3000  # If there are more matches, only the newest are ranked.
# BM25 counts every match of a term, so a term with more matches than this is not scored.
_COMMON_TERM_MATCH_COUNT = 20_000

RowIdRange = tuple[int, int]  # Inclusive.
_ALL_ROW_IDS = (0, 2**63 - 1)


class SearchHit(Struct, frozen=True):
    session: SessionInfo
    number: int  # The message number, as `segue show` prints it.
    role: str
    time: float
    excerpt: str

    def __str__(self) -> str:
        return f"[message {self.number}, {self.role}] {self.excerpt}"


def search_messages(
    store: SessionStore,
    query: str,
    *,
    session_filter: SessionInfo | None = None,
    limit: int | None = 10,
    excerpt_width: int = 160,
) -> list[SearchHit]:
    """Return up to `limit` messages that match all words of `query`, else any, ordered by rank.

    If `session_filter` is a compacted session, only its compacted entries are searched.
    """
    hits = _find_hits(store, query, session_filter, limit, excerpt_width)
    if not hits and search_index.rebuild_index_if_inconsistent(store):
        return _find_hits(store, query, session_filter, limit, excerpt_width)
    return hits


def _find_hits(
    store: SessionStore,
    query: str,
    session_filter: SessionInfo | None,
    limit: int | None,
    excerpt_width: int,
) -> list[SearchHit]:
    search_index.update_index(store, session_filter)
    scope = get_compacted_range(session_filter) if session_filter else _ALL_ROW_IDS
    query_words = tokenizer.split_query(query[:_MAX_QUERY_CHARACTERS])[:_MAX_WORDS]
    attempts = [(query_words, " AND ")] if query_words else []
    if len(relaxed_words := tokenizer.expand_to_bigrams(query_words)[:_MAX_WORDS]) > 1:
        attempts.append((relaxed_words, " OR "))
    for search_words, operator in attempts:
        terms = [tokenizer.build_match_expression(word) for word in search_words]
        row_ids = _rank_matches(store, terms, operator, scope)
        if hits := list(islice(load_hits(store, row_ids, search_words, excerpt_width), limit)):
            return hits
    return []


def get_compacted_range(info: SessionInfo) -> RowIdRange:
    """Return the row id range of session `info` before `live_from`, or all of it if that is 0."""
    end_seq = info.live_from or search_index.ROW_IDS_PER_SESSION
    return search_index.get_row_id(info, 0), search_index.get_row_id(info, end_seq - 1)


def find_matching_row_ids(
    store: SessionStore, expression: str, scope: RowIdRange, limit: int
) -> list[int]:
    """Return up to `limit` row ids in `scope` that match the FTS5 `expression`, newest first."""
    rows = _query_scope(
        store,
        scope,
        "SELECT rowid FROM words(?) WHERE rowid BETWEEN ? AND ? ORDER BY rowid DESC LIMIT ?",
        *(expression, *scope, limit),
    )
    return [row[0] for row in rows]


def load_hits(
    store: SessionStore, row_ids: Iterable[int], search_words: list[str], excerpt_width: int
) -> Iterator[SearchHit]:
    """Yield a `SearchHit` for each message in `row_ids`, skipping rewound messages."""
    for session_id, seq in (divmod(row_id, search_index.ROW_IDS_PER_SESSION) for row_id in row_ids):
        for info in store.select_sessions("WHERE id = ?", session_id):
            with search_index.skip_unavailable_session(store, info):
                for number, entry in store.read_numbered_entries(info, seq, seq):
                    if isinstance(entry, MessageEntry):
                        excerpt = tokenizer.extract_excerpt(
                            tokenizer.extract_searchable_text(entry), search_words, excerpt_width
                        )
                        yield SearchHit(info, number, entry.role, entry.time, excerpt)


def _rank_matches(
    store: SessionStore, terms: list[str], operator: str, scope: RowIdRange
) -> list[int]:
    selective_terms = [term for term in terms if not _is_common_term(store, term, scope)]
    required_terms = terms
    if operator == " OR " and find_matching_row_ids(
        store, " OR ".join(selective_terms or terms), scope, 1
    ):
        required_terms = selective_terms or terms
    expression = operator.join(required_terms)
    if not (candidates := find_matching_row_ids(store, expression, scope, _MAX_RANKED_MATCHES)):
        return []
    scored_expression = operator.join(selective_terms or terms[:1])
    # The unary plus prevents SQLite from running the full-text query once per candidate.
    rows = _query_scope(
        store,
        scope,
        "SELECT rowid, bm25(words) FROM words(?) WHERE rowid BETWEEN ? AND ?"
        " AND +rowid IN (SELECT value FROM json_each(?))",
        *(scored_expression, candidates[-1], candidates[0], str(candidates)),
    )
    scores = dict(rows)
    return sorted(candidates, key=lambda row_id: scores.get(row_id) or 0)


def _is_common_term(store: SessionStore, term: str, scope: RowIdRange) -> bool:
    statement = "SELECT 1 FROM words(?) LIMIT 1 OFFSET ?"
    return bool(_query_scope(store, scope, statement, term, _COMMON_TERM_MATCH_COUNT))


def _query_scope(
    store: SessionStore, scope: RowIdRange, statement: str, *values: object
) -> list[Any]:
    return search_index.query_index(
        store, scope[0] // search_index.ROW_IDS_PER_SESSION or None, statement, *values
    )
