"""Lexical retrievers: BM25 and character n-grams, both on an inverted index of plain arrays."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from embedfit.metrics.results import BM25
from embedfit.retrieval.base import Arrays, Documents, SignalContext, SparseRetriever
from embedfit.text.normalization import (
    ENGLISH,
    detect_language,
    get_term_pattern,
    insert_word_spaces,
    normalize_text,
    split_words,
)
from embedfit.utils.arrays import FloatArray, IntArray, compute_offsets
from embedfit.utils.console import logger

CHARACTERS = "characters"

_POSTINGS_SUFFIXES = ("hashes", "rows", "bounds", "documents", "weights")
_LANGUAGE_ARRAY = f"{BM25}-language"
_IDF_ARRAY = f"{CHARACTERS}-rarity"
_NGRAM_SIZES = (3, 4)
_INNER_PUNCTUATION = re.compile(r"(?<=\w)[-/.](?=\w)")  # removed, so that KX-TG93 equals KXTG93
_MAX_CORPUS_CHARACTERS = 100_000_000  # all n-grams of the corpus are in RAM at once


class Postings:
    """An inverted index. Terms are looked up by hash, so it can be memory-mapped without building a dictionary."""

    def __init__(self, term_hashes: IntArray, term_rows: IntArray, weights: sparse.csr_array) -> None:
        self.term_hashes = term_hashes
        """In ascending order."""
        self.term_rows = term_rows
        """For each hash, its term's row of `weights`."""
        self.weights = weights
        """A matrix of terms by documents."""

    @classmethod
    def from_vocabulary(cls, vocabulary: Mapping[str, int], weights: sparse.csr_array) -> Self:
        """Index `weights` by `vocabulary`, which maps each term to its row."""
        term_hashes = _hash_terms(vocabulary)
        term_rows = np.fromiter(vocabulary.values(), np.int64, len(vocabulary))
        order = np.argsort(term_hashes)
        return cls(term_hashes[order], term_rows[order], weights)

    @classmethod
    def from_arrays(cls, arrays: Arrays, prefix: str, document_count: int) -> Self:
        term_hashes, term_rows, row_offsets, columns, values = (
            arrays[f"{prefix}-{suffix}"] for suffix in _POSTINGS_SUFFIXES
        )
        weights = sparse.csr_array((values, columns, row_offsets), (len(row_offsets) - 1, document_count))
        return cls(term_hashes, term_rows, weights)

    def to_arrays(self, prefix: str) -> Arrays:
        arrays = self.term_hashes, self.term_rows, self.weights.indptr, self.weights.indices, self.weights.data
        return {f"{prefix}-{suffix}": array for suffix, array in zip(_POSTINGS_SUFFIXES, arrays, strict=True)}

    def find_rows(self, terms: Iterable[str]) -> IntArray:
        """Return the row of each term. Terms that occur in no document are skipped."""
        if not len(self.term_hashes):
            return self.term_rows
        query_hashes = _hash_terms(terms)
        indices = np.minimum(np.searchsorted(self.term_hashes, query_hashes), len(self.term_hashes) - 1)
        rows: IntArray = self.term_rows[indices[self.term_hashes[indices] == query_hashes]]
        return rows

    def score_terms(self, rows: IntArray, query_weights: FloatArray) -> FloatArray:
        """Return the inner product of every document with a sparse query vector."""
        scores: FloatArray = self.weights[rows].T @ query_weights
        return scores


class Bm25Retriever(SparseRetriever):
    """BM25 from bm25s. For English it equals MTEB's baseline, including the stemming and the stop words.

    It returns only the documents that share a term with the query. The inverted index is built on first use.
    """

    name = BM25
    prior_weight = 0.3
    array_names = (_LANGUAGE_ARRAY, *[f"{BM25}-{suffix}" for suffix in _POSTINGS_SUFFIXES])

    def __init__(self, documents: Documents, stored_arrays: Arrays | None = None) -> None:
        self.documents = documents
        if stored_arrays and _LANGUAGE_ARRAY in stored_arrays:
            self.language = str(stored_arrays[_LANGUAGE_ARRAY][0])
            self._postings = Postings.from_arrays(stored_arrays, BM25, len(documents.ids))

    @classmethod
    def from_context(cls, context: SignalContext) -> Self:
        return cls(context.documents, context.stored_arrays)

    def to_arrays(self) -> Arrays:
        return {_LANGUAGE_ARRAY: np.array([self.language]), **self._postings.to_arrays(BM25)}

    @cached_property
    def language(self) -> str:
        return detect_language(list(map(_to_nfc, self.documents.texts)))

    @cached_property
    def _postings(self) -> Postings:
        import bm25s

        if self.language != ENGLISH:
            logger.info(f"BM25 detected the document language {self.language!r}.")
        tokens = self._tokenize(self.documents.texts, return_ids=True)
        document_count = len(self.documents.ids)
        if not any(tokens.vocab):
            return Postings.from_vocabulary({}, sparse.csr_array((1, document_count), dtype=np.float32))
        index = bm25s.BM25()
        index.index(tokens, show_progress=False)
        matrix = build_csr_matrix(index.scores["data"], index.scores["indices"], index.scores["indptr"], document_count)
        return Postings.from_vocabulary({term: row for term, row in index.vocab_dict.items() if term}, matrix)

    def compute_scores(self, queries: Sequence[str]) -> FloatArray:
        return np.stack(list(self._iter_scores(queries)))

    def score_pairs(self, queries: Sequence[str], documents: IntArray) -> list[float]:
        return [float(scores[index]) for scores, index in zip(self._iter_scores(queries), documents, strict=True)]

    def _iter_scores(self, queries: Sequence[str]) -> Iterator[FloatArray]:
        for tokens in self._tokenize(queries, return_ids=False):
            # A repeated term is weighted by its frequency, so that its postings are copied only once.
            frequencies = Counter(self._postings.find_rows(tokens).tolist())
            rows = np.fromiter(frequencies, np.int64)
            yield self._postings.score_terms(rows, np.fromiter(frequencies.values(), np.float32))

    def _tokenize(self, texts: Sequence[str], *, return_ids: bool) -> Any:
        import bm25s
        import Stemmer

        try:
            stemmer = Stemmer.Stemmer(self.language)
        except KeyError:  # Snowball has no stemmer for this language, but its texts may contain English words
            stemmer = Stemmer.Stemmer(ENGLISH)
        return bm25s.tokenize(
            [insert_word_spaces(_to_nfc(text)) for text in texts],
            token_pattern=get_term_pattern(),
            stopwords=ENGLISH if self.language == ENGLISH else None,
            stemmer=stemmer,
            return_ids=return_ids,
            show_progress=False,
        )


class _NgramIndex(NamedTuple):
    postings: Postings
    idf: FloatArray
    """The inverse document frequency of each n-gram."""


class CharNgramRetriever(SparseRetriever):
    """The cosine similarity of TF-IDF vectors over the character n-grams inside words, with sublinear frequencies.

    It matches part numbers, compounds and misspellings. The inverted index is built on first use.
    """

    name = CHARACTERS
    array_names = (_IDF_ARRAY, *[f"{CHARACTERS}-{suffix}" for suffix in _POSTINGS_SUFFIXES])

    def __init__(self, documents: Documents, stored_arrays: Arrays | None = None) -> None:
        self.documents = documents
        if stored_arrays and _IDF_ARRAY in stored_arrays:
            postings = Postings.from_arrays(stored_arrays, CHARACTERS, len(documents.ids))
            self._index = _NgramIndex(postings, stored_arrays[_IDF_ARRAY])

    @classmethod
    def from_context(cls, context: SignalContext) -> Self:
        return cls(context.documents, context.stored_arrays)

    @classmethod
    def is_feasible(cls, context: SignalContext) -> bool:
        return sum(map(len, context.documents.texts)) <= _MAX_CORPUS_CHARACTERS

    def to_arrays(self) -> Arrays:
        return {_IDF_ARRAY: self._index.idf, **self._index.postings.to_arrays(CHARACTERS)}

    @property
    def ngram_count(self) -> int:
        return len(self._index.idf)

    def compute_scores(self, queries: Sequence[str]) -> FloatArray:
        return np.stack([self._index.postings.score_terms(*self._vectorize_query(query)) for query in queries])

    def vectorize_queries(self, queries: Sequence[str]) -> sparse.csr_array:
        """Return the TF-IDF matrix of queries by n-grams."""
        columns, values = zip(*map(self._vectorize_query, queries), strict=True)
        row_offsets = compute_offsets(list(map(len, columns)))
        return build_csr_matrix(np.concatenate(values), np.concatenate(columns), row_offsets, self.ngram_count)

    def vectorize_documents(self) -> sparse.csr_array:
        """Return the TF-IDF matrix of documents by n-grams."""
        return self._index.postings.weights.T.tocsr()

    def _vectorize_query(self, query: str) -> tuple[IntArray, FloatArray]:
        """Return the indices of a query's n-grams, and their L2-normalized TF-IDF weights."""
        ngrams = (ngram for word in _extract_words(query) for ngram in _extract_ngrams(word))
        rows, frequencies = np.unique(self._index.postings.find_rows(ngrams), return_counts=True)
        weights = _compute_tf_idf(frequencies.astype(np.float32), self._index.idf[rows])
        return rows, weights / np.linalg.norm(weights)

    @cached_property
    def _index(self) -> _NgramIndex:
        # Multiplying documents-by-words with words-by-n-grams splits each distinct word only once.
        matrix, words = _count_words(self.documents.texts)
        vocabulary = defaultdict[str, int](count().__next__)
        word_ngrams = [[vocabulary[ngram] for ngram in _extract_ngrams(word)] for word in words]
        matrix = matrix @ _build_count_matrix(word_ngrams, len(vocabulary))
        document_frequencies = np.bincount(matrix.indices, minlength=len(vocabulary))
        idf = (1 + np.log((1 + matrix.shape[0]) / (1 + document_frequencies))).astype(np.float32)
        matrix.data = _compute_tf_idf(matrix.data, idf[matrix.indices])
        matrix.data /= np.repeat(np.sqrt(matrix.power(2).sum(axis=1)), np.diff(matrix.indptr))
        return _NgramIndex(Postings.from_vocabulary(vocabulary, matrix.T.tocsr()), idf)


def build_csr_matrix(
    values: FloatArray, columns: IntArray, row_offsets: IntArray, column_count: int
) -> sparse.csr_array:
    """Build a CSR matrix, with 32-bit indices if they suffice."""
    index_dtype = np.int32 if max(len(values), column_count) < 2**31 else np.int64
    arrays = values, columns.astype(index_dtype, copy=False), row_offsets.astype(index_dtype, copy=False)
    return sparse.csr_array(arrays, (len(row_offsets) - 1, column_count))


def hash_text(text: str) -> int:
    """Return a signed 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def _hash_terms(terms: Iterable[str]) -> IntArray:
    return np.fromiter(map(hash_text, terms), np.int64)


def _to_nfc(text: str) -> str:
    """Compose characters before the script is detected: decomposed Hangul would not be split into bigrams."""
    return unicodedata.normalize("NFC", text)


def _extract_words(text: str) -> list[str]:
    return split_words(_INNER_PUNCTUATION.sub("", normalize_text(text)))


def _extract_ngrams(word: str) -> list[str]:
    padded = f" {word} "
    return [padded[start : start + size] for size in _NGRAM_SIZES for start in range(len(padded) - size + 1)]


def _count_words(texts: Sequence[str]) -> tuple[sparse.csr_array, list[str]]:
    """Return the count matrix of texts by words, and the word of each column."""
    vocabulary = defaultdict[str, int](count().__next__)
    word_indices = [np.array([vocabulary[word] for word in _extract_words(text)], np.int32) for text in texts]
    return _build_count_matrix(word_indices, len(vocabulary)), list(vocabulary)


def _build_count_matrix(columns_by_row: Iterable[Iterable[int]], column_count: int) -> sparse.csr_array:
    """Return a matrix that counts how often each row lists each column index."""
    arrays = [np.asarray(columns, np.int32) for columns in columns_by_row]
    columns = np.concatenate([np.zeros(0, np.int32), *arrays])
    row_offsets = compute_offsets([len(array) for array in arrays])
    return build_csr_matrix(np.ones(len(columns), np.float32), columns, row_offsets, column_count)


def _compute_tf_idf(frequencies: FloatArray, idf: FloatArray) -> FloatArray:
    weights: FloatArray = (1 + np.log(frequencies)) * idf
    return weights
