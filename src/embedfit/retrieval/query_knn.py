"""The training-query kNN signal: training queries that resemble a new query vote for their relevant documents."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from scipy import sparse

from embedfit.encoding.encoder import Encoder
from embedfit.metrics.ranking import Hits
from embedfit.retrieval.base import Arrays, EncodedQueries, SignalContext, SparseRetriever
from embedfit.retrieval.lexical import hash_text
from embedfit.text.normalization import normalize_text
from embedfit.utils.arrays import FloatArray, IntArray

if TYPE_CHECKING:
    from embedfit.data_audit.dataset import RetrievalDataset

KERNEL_BANDWIDTH = 0.08  # a vote falls by a factor of e for each such decrease in cosine similarity
_VOTE_SCALE = 100
_MAX_COSINE_CELLS = 16_000_000
_TEXT_HASH_ARRAY = "text-hashes"


class TrainingQueryIndex(NamedTuple):
    """The training queries as embeddings and their relevant documents as hashes. No text is stored.

    The field names are the names of the stored files.
    """

    vectors: FloatArray
    answers: IntArray
    """Rows of a query's index and the hash of a relevant document's text, which identifies it under any id."""

    @classmethod
    def from_datasets(cls, datasets: Sequence["RetrievalDataset"], encoder: Encoder) -> "TrainingQueryIndex":
        queries = [(dataset, query_id) for dataset in datasets for query_id in dataset.query_ids]
        texts = [dataset.queries[query_id] for dataset, query_id in queries]
        [embeddings] = encoder.embed(
            texts, "query", [encoder.strategy.to_single_vector()], "Encoding the training queries"
        )
        pairs = [
            (row, hash_document_text(dataset.corpus[document_id]))
            for row, (dataset, query_id) in enumerate(queries)
            for document_id in dataset.get_positives(query_id)
        ]
        return cls(embeddings.vectors, np.array(pairs, np.int64).reshape(-1, 2))

    def build_relevance_matrix(self, document_hashes: IntArray) -> sparse.csr_array:
        """Return a matrix of queries by documents. Relevant documents that the corpus lacks are ignored."""
        query_rows, relevant_hashes = self.answers.T
        hashes, codes = np.unique(np.concatenate([relevant_hashes, document_hashes]), return_inverse=True)
        relevant_codes, document_codes = np.split(codes, [len(relevant_hashes)])
        document_count = len(document_hashes)
        query_to_text = _build_binary_matrix(query_rows, relevant_codes, (len(self.vectors), len(hashes)))
        text_to_document = _build_binary_matrix(
            document_codes, np.arange(document_count), (len(hashes), document_count)
        )
        return query_to_text @ text_to_document


NO_TRAINING_QUERIES = TrainingQueryIndex(np.zeros((0, 0), np.float32), np.zeros((0, 2), np.int64))


class QueryKnnRetriever(SparseRetriever):
    """Scores a document as log(1 + 100 x the votes of the training queries to which it is relevant)."""

    name = "memory"
    array_names = (_TEXT_HASH_ARRAY,)

    def __init__(self, context: SignalContext) -> None:
        self.documents = context.documents
        self._training_queries = context.training_queries
        if _TEXT_HASH_ARRAY in context.stored_arrays:
            self._document_hashes = context.stored_arrays[_TEXT_HASH_ARRAY]

    @classmethod
    def from_context(cls, context: SignalContext) -> Self:
        return cls(context)

    @classmethod
    def is_applicable(cls, context: SignalContext) -> bool:
        return len(context.training_queries.vectors) > 0

    def to_arrays(self) -> Arrays:
        return {_TEXT_HASH_ARRAY: self._document_hashes}

    @cached_property
    def _document_hashes(self) -> IntArray:
        return np.fromiter(map(hash_document_text, self.documents.texts), np.int64)

    @cached_property
    def _relevance_matrix(self) -> sparse.csr_array:
        return self._training_queries.build_relevance_matrix(self._document_hashes)

    @property
    def query_batch_size(self) -> int:
        return min(super().query_batch_size, _MAX_COSINE_CELLS // len(self._training_queries.vectors) + 1)

    def compute_scores(self, queries: Sequence[str]) -> FloatArray:
        assert isinstance(queries, EncodedQueries)
        cosines = queries.embeddings @ self._training_queries.vectors.T
        scores: FloatArray = np.log1p(_VOTE_SCALE * (np.exp((cosines - 1) / KERNEL_BANDWIDTH) @ self._relevance_matrix))
        return scores

    def normalize_scores(self, hits: Hits) -> FloatArray:
        """Shift the scores without scaling them, because their magnitude is a confidence."""
        shifted: FloatArray = hits.scores - self.find_score_ranges(hits)[1]
        return shifted


def hash_document_text(text: str) -> int:
    return hash_text(normalize_text(text))


def _build_binary_matrix(rows: IntArray, columns: IntArray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)
