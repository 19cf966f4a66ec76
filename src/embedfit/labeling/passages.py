"""Sample passages evenly from a corpus, and excerpts that serve as pseudo-queries."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from embedfit.data.types import Corpus, Document
from embedfit.text.normalization import find_sentence_ends, normalize_text, split_sentences, split_words

_MAX_PASSAGE_LENGTH = 1200
_MIN_PASSAGE_LENGTH = 20
_EXCERPT_WORD_COUNTS = range(4, 24)  # The audit would report the source of a longer held-out excerpt as a leak.
_MARKUP_PREFIX = re.compile(r"^[#>*\-\s]+")


class Query(NamedTuple):
    text: str
    source_id: str | None = None
    """The id of the document from which the query was generated or extracted."""


class Passage(NamedTuple):
    document_id: str
    text: str


def sample_passages(corpus: Corpus, max_count: int, seed: int) -> list[Passage]:
    """Sample round-robin over documents. The result for a smaller `max_count` is a prefix of that for a larger one."""
    return list(islice(_iter_round_robin(corpus, _split_passages, max_count, seed), max_count))


def sample_excerpts(corpus: Corpus, max_count: int, seed: int) -> list[Query]:
    """Sample distinct titles, headings and sentences."""
    queries: dict[str, Query] = {}
    for document_id, text in _iter_round_robin(corpus, _extract_excerpts, max_count, seed):
        queries.setdefault(normalize_text(text, "words"), Query(text, document_id))
        if len(queries) == max_count:
            break
    return list(queries.values())


def _iter_round_robin(
    corpus: Corpus, split_document: Callable[[Document], Iterable[str]], max_documents: int, seed: int
) -> Iterator[Passage]:
    def hash_text(text: str) -> bytes:
        return hashlib.blake2b(f"{seed} {text}".encode(), digest_size=8).digest()

    passages_by_document = (
        [Passage(document_id, text) for text in sorted(split_document(corpus[document_id]), key=hash_text)]
        for document_id in sorted(corpus, key=hash_text)
    )
    return filter(None, chain.from_iterable(zip_longest(*islice(filter(None, passages_by_document), max_documents))))


def _split_passages(document: Document) -> Iterator[str]:
    """Split at sentence boundaries, and prefix each passage with the title."""
    text = document.body
    boundaries = [0, *find_sentence_ends(text), len(text)]
    start = 0
    while start < len(text):
        end = boundaries[bisect_right(boundaries, start + _MAX_PASSAGE_LENGTH) - 1]
        end = end if end > start else start + _MAX_PASSAGE_LENGTH
        passage = f"{document.title}\n{text[start:end].strip()}".strip()
        if len(passage) >= _MIN_PASSAGE_LENGTH:
            yield passage
        start = end


def _extract_excerpts(document: Document) -> Iterator[str]:
    """Skip an excerpt that is more than half of its document, since it would be a near-duplicate of it."""
    for sentence in [document.title, *split_sentences(document.body)]:
        text = _MARKUP_PREFIX.sub("", " ".join(sentence.split()))
        is_prose = 2 * sum(map(str.isalpha, text)) > len(text)
        if (
            is_prose
            and len(split_words(normalize_text(text))) in _EXCERPT_WORD_COUNTS
            and 2 * len(text) <= len(document.text)
        ):
            yield text
