"""Tokenizes text identically for the search index and for queries. Performs no I/O."""

import re
import unicodedata
from collections.abc import Iterator

from segue.core.entries import Entry, MessageEntry
from segue.core.messages import TextPart, ToolCall, ToolResult

# Increment this when the output of `normalize_for_index` or `extract_searchable_text` changes, so
# that the index is rebuilt.
VERSION = f"1 {unicodedata.unidata_version}"

# Scripts without spaces between words: Thai, Lao, Burmese, Khmer, kana, Han and Hangul. Each
# character is indexed as a token, and a phrase query matches any sequence of them.
_UNSPACED_SCRIPT_CHARACTER = (
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff"
    "\uac00-\ud7af\U00020000-\U000323af]"
)
_CAMEL_CASE_BOUNDARY = r"(?=[A-Z])(?:(?<=[a-z0-9])|(?<=[A-Z])(?=.[a-z]{2}))"
_MAX_OCCURRENCES = 200  # Per word, when an excerpt is selected.


def extract_searchable_text(entry: Entry) -> str:
    """Return the text, tool arguments and tool results of `entry`, excluding reasoning."""
    return "\n".join(_extract_message_texts(entry)) if isinstance(entry, MessageEntry) else ""


def normalize_for_index(text: str) -> str:
    """Return `text` case-folded, with camelCase words split (`parseConfig` to `parse config`).

    The unsplit words are appended at the end, so that they do not interrupt phrases.
    """
    text = _normalize_unicode(text)
    split_text, boundary_count = re.subn(_CAMEL_CASE_BOUNDARY, " ", text)
    unsplit_words = (
        dict.fromkeys(re.findall(r"\b\w+?[A-Z]\w*", text.replace("_", " ")))
        if boundary_count
        else {}
    )
    return " ".join(
        [split_text, *(word for word in unsplit_words if re.search(_CAMEL_CASE_BOUNDARY, word))]
    ).casefold()


def split_word(word: str) -> list[str]:
    """Return the index tokens that `word` consists of."""
    return re.findall(
        r"[^\W_]+", re.sub(_CAMEL_CASE_BOUNDARY, " ", _normalize_unicode(word)).casefold()
    )


def build_match_expression(word: str) -> str:
    """Return an FTS5 expression that matches `word` in camelCase, snake_case or spaced form.

    Only letters and digits are retained, and they are quoted, so `word` cannot inject an operator.
    """
    spellings = dict.fromkeys(" ".join(split_word(spelling)) for spelling in (word, word.lower()))
    return "(" + " OR ".join(f'"{spelling}"' for spelling in spellings) + ")"


def split_query(query: str) -> list[str]:
    """Split `query` into unique words, at whitespace and at the boundaries of unspaced scripts."""
    runs = re.split(rf"\s+|({_UNSPACED_SCRIPT_CHARACTER}+)", unicodedata.normalize("NFKC", query))
    return list(
        {tuple(tokens): run for run in runs if run and (tokens := split_word(run))}.values()
    )


def expand_to_bigrams(words: list[str]) -> list[str]:
    """Replace each of `words` in an unspaced script, which may be a sentence, by its bigrams."""
    bigram_lists = (
        [word[index : index + 2] for index in range(len(word) - 1)]
        if is_unspaced_script(word) and word[1:]
        else [word]
        for word in words
    )
    return list(
        dict.fromkeys(
            bigram for bigrams in bigram_lists for bigram in bigrams if split_word(bigram)
        )
    )


def is_unspaced_script(word: str) -> bool:
    return re.match(_UNSPACED_SCRIPT_CHARACTER, word) is not None


def extract_excerpt(text: str, words: list[str], width: int) -> str:
    """Return the `width` characters of `text` that contain the most of `words`, on one line."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if len(text) <= width:
        return text
    folded_text = text.translate(
        {
            ord(character): (_normalize_unicode(character).strip() or character).casefold()[0]
            for character in set(text)
        }
    )
    occurrences = sorted(
        (offset, word) for word in words for offset in _find_offsets(folded_text, word)
    )
    best_offset, best_weight = 0, 0
    for index, (offset, _) in enumerate(occurrences):
        nearby_words = {
            word
            for other_offset, word in occurrences[index : index + 50]
            if other_offset < offset + width // 2
        }
        if (weight := sum(map(len, nearby_words))) > best_weight:
            best_offset, best_weight = offset, weight
    start = max(0, min(best_offset - width // 4, len(text) - width))
    if start:
        start = text.find(" ", start - 1, min(best_offset, start + 20)) + 1 or start
    return "…" * bool(start) + text[start : start + width] + "…" * (start + width < len(text))


def _find_offsets(folded_text: str, word: str) -> list[int]:
    full_pattern = r"[\W_]{0,3}".join(map(re.escape, tokens := split_word(word)))
    # The index is stemmed, so the word may occur with a different English suffix.
    stem_pattern = re.escape(tokens[0][: max(4, len(tokens[0]) - 3)])
    for pattern in (full_pattern, stem_pattern):
        matches = zip(range(_MAX_OCCURRENCES), re.finditer(pattern, folded_text), strict=False)
        if offsets := [match.start() for _, match in matches]:
            return offsets
    return []


def _normalize_unicode(text: str) -> str:
    """Strip accents from `text` and convert separators to ASCII, because SQLite splits tokens only
    at ASCII separators.
    """
    if text.isascii():
        return text
    unaccented_text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    spaced_text = re.sub(
        _UNSPACED_SCRIPT_CHARACTER, r" \g<0> ", unicodedata.normalize("NFC", unaccented_text)
    )
    return re.sub(r"[^\w\0-\x7f]", " ", spaced_text)


def _extract_message_texts(message: MessageEntry) -> Iterator[str]:
    for part in message.parts:
        match part:
            case (
                ToolCall(name="search_history")
                | ToolCall(name="call_tool", arguments={"name": "search_history"})
                | ToolResult(name="search_history")
            ):
                pass  # Otherwise a search would match itself and earlier search results.
            case TextPart() | ToolResult():
                yield part.text
            case ToolCall():
                yield " ".join([part.name, *_flatten_values(part.arguments), part.malformed or ""])


def _flatten_values(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _flatten_values(item)
    else:
        yield str(value)
