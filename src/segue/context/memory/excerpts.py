"""Selects the parts of a memory file to send: its head, and the chunks relevant to a prompt."""

import contextlib
import functools
import re
from collections.abc import Iterator

from segue.context.file_loader import truncate_to_bytes
from segue.context.memory.sections import parse_sections
from segue.core.text import format_count, truncate_to_line
from segue.store import tokenizer
from segue.store.database import CREATE_INDEX, Database

_MAX_CHUNK_BYTES = 1200
_PROMPT_CHARACTERS = 2000  # From each end of the prompt.
_MAX_WORDS = 128
_MIN_SCORE_RATIO = 0.25  # Relative to the best score.

_STOP_WORDS = """
a about again all also an and any are as at be been but by can could did do does for from had has
have how i if in is it its just me my no not now of ok okay on or our please should so than thanks
that the their them then there these they this to us was we were what when where which who why will
with would yes you your
"""


class MemoryIndex:
    """A memory file split into its `head`, which is always sent, and searchable `chunks`."""

    def __init__(self, text: str, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.chunks: list[str] = []
        self._chunk_bytes = max(100, min(_MAX_CHUNK_BYTES, max_bytes // 2))
        sections = [(section, section.is_in_head) for section in parse_sections(text)]
        head = "".join(section.text for section, is_in_head in sections if is_in_head)
        self.head = truncate_to_bytes(head, max_bytes)
        self.is_head_truncated = self.head != head
        sent_length = len(self.head)
        for section, is_in_head in sections:
            unsent_text = section.body
            if is_in_head:
                unsent_text = section.text[sent_length:]
                sent_length = max(0, sent_length - len(section.text))
            label = truncate_to_line(section.label or "Opening", 120)
            self.chunks += [f"[{label}]\n{chunk}" for chunk in self._split_into_chunks(unsent_text)]
        self.chunks = list(dict.fromkeys(self.chunks))

    def format_outline(self) -> str:
        labels = dict.fromkeys(chunk.partition("\n")[0] for chunk in self.chunks)
        label_list = truncate_to_line(" ".join(labels), min(600, self.max_bytes // 4))
        return f"{format_count(len(labels), 'section')} left out: {label_list}" if labels else ""

    def select_excerpts(self, prompt: str, sent_text: str) -> str | None:
        """Return the top-ranked chunks for `prompt` within `max_bytes`, in file order, except those
        in `sent_text`.
        """
        unsent_indices = {
            index for index, chunk in enumerate(self.chunks) if f"{chunk}\n\n" not in sent_text
        }
        selected_indices, remaining_bytes = [], self.max_bytes
        for chunk_index in self._rank_chunks(prompt) if unsent_indices else ():
            # Sent chunks count against the limit, or a repeated prompt would add worse matches.
            if (remaining_bytes := remaining_bytes - len(self.chunks[chunk_index].encode())) < 0:
                break
            selected_indices += [chunk_index] if chunk_index in unsent_indices else []
        if not selected_indices:
            return None
        text = "".join(
            f"{self.chunks[chunk_index]}\n\n" for chunk_index in sorted(selected_indices)
        )
        omitted_count = len(unsent_indices) - len(selected_indices)
        return f"{text}[{format_count(omitted_count, 'other part')} of the file left out.]"

    @functools.cached_property
    def _normalized_chunks(self) -> list[str]:
        return [tokenizer.normalize_for_index(chunk) for chunk in self.chunks]

    def _rank_chunks(self, prompt: str) -> list[int]:
        terms = map(tokenizer.build_match_expression, _extract_search_words(prompt))
        if not (query := " OR ".join(terms)):
            return []
        with contextlib.closing(Database(None, [[CREATE_INDEX]])) as database:
            rows = enumerate(self._normalized_chunks)
            database.sql.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", rows)
            hits = database.run_query("SELECT rowid, -rank FROM words(?) ORDER BY rank", query)
        # FTS5 scores a word near zero if half the chunks contain it, as is common in a short file.
        is_within_limit = sum(map(len, self.chunks)) <= self.max_bytes
        return [
            chunk_index
            for chunk_index, score in hits
            if is_within_limit or score >= hits[0][1] * _MIN_SCORE_RATIO
        ]

    def _split_into_chunks(self, text: str) -> Iterator[str]:
        """Split `text` at paragraphs or list items, or else at lines, sentences or words."""
        start = 0
        while start < len(text):
            chunk = (
                text[start : start + self._chunk_bytes]
                .encode()[: self._chunk_bytes]
                .decode(errors="ignore")
            )
            for boundary in (r"\n(?=\n|[-*] )", r"\n", r"[.!?] |。", " "):
                if start + len(chunk) == len(text):
                    break
                if match := re.match(rf"(?s).{{{len(chunk) // 3},}}(?:{boundary})", chunk):
                    chunk = match[0]
                    break
            start += len(chunk)
            if chunk.strip():
                yield chunk.strip()


@functools.lru_cache(maxsize=1)
def get_memory_index(text: str, max_bytes: int) -> MemoryIndex:
    """Return the `MemoryIndex` of `text`, cached since the file rarely changes."""
    return MemoryIndex(text, max_bytes)


def _extract_search_words(prompt: str) -> list[str]:
    """Return search words from both ends of `prompt`, whose middle is usually pasted text."""
    prompt_ends = f"{prompt[:_PROMPT_CHARACTERS]} {prompt[-_PROMPT_CHARACTERS:]}"
    stop_words = set(_STOP_WORDS.split())
    prompt_ends = re.sub(r"['\u2019]s\b", "", prompt_ends)
    # The patterns for other scripts take several milliseconds to compile.
    search_words = (
        prompt_ends.split()
        if prompt_ends.isascii()
        else tokenizer.expand_to_bigrams(tokenizer.split_query(prompt_ends))
    )
    search_words = [
        word
        for word in dict.fromkeys(search_words)
        if not stop_words.issuperset(tokenizer.split_word(word))
    ]
    words_per_end = _MAX_WORDS // 2
    return (
        search_words
        if len(search_words) <= _MAX_WORDS
        else search_words[:words_per_end] + search_words[-words_per_end:]
    )
