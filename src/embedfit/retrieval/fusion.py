"""Fusion: a weighted sum of normalized scores, followed by rescoring of the top results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from embedfit.metrics.ranking import Hits
from embedfit.retrieval.base import (
    DEFAULT_CONSTRAINTS,
    NORMALIZATION_DEPTH,
    EncodedQueries,
    RetrievalResult,
    Retriever,
    SearchConstraints,
)
from embedfit.retrieval.dense import DenseRetriever
from embedfit.utils.arrays import BoolArray, FloatArray, IntArray

_TAIL_SCALE = 1e-3  # small enough that a rescorer's score outweighs the order of the tail

RescoreFunction = Callable[[EncodedQueries, Hits, SearchConstraints], FloatArray]


class RescoringStep(NamedTuple):
    """Adds `weight` times the result of `rescore` to the scores of each query's `top_k` results."""

    rescore: RescoreFunction
    top_k: int
    weight: float


class Candidates(NamedTuple):
    """The (query, document) pairs that any retriever returned, sorted by query and document."""

    queries: IntArray
    documents: IntArray
    scores: FloatArray
    """Normalized, in a column for each retriever: negative below its top 100, and 0 if it did not return the pair."""
    is_retrieved: BoolArray
    """Whether each retriever returned the pair."""


class FusedRetriever(Retriever):
    """`weights` has the dense retriever's weight first, and then one for each of `retrievers`."""

    def __init__(
        self,
        dense: DenseRetriever,
        retrievers: Sequence[Retriever],
        weights: Sequence[float],
        rescoring_steps: Sequence[RescoringStep] = (),
    ) -> None:
        self.documents = dense.documents
        self.rescoring_steps = list(rescoring_steps)
        self._dense = dense
        self._retrievers = [dense, *retrievers]
        self._weights = np.array(weights)
        # The primary retriever orders the tail: the candidates whose weighted sum is 0.
        self._primary_index = int(np.argmax(self._weights > 0))

    def search(
        self, queries: Sequence[str], top_k: int, constraints: SearchConstraints = DEFAULT_CONSTRAINTS
    ) -> RetrievalResult:
        encoded_queries = self._dense.prepare_queries(queries)
        ids = self.documents.ids
        fused_top_k = max([top_k, *(step.top_k for step in self.rescoring_steps)])
        candidates = self.collect_candidates(encoded_queries, fused_top_k, constraints)
        hits = Hits(candidates.queries, candidates.documents, self._fuse_scores(candidates))
        hits = hits.sort(ids, constraints.ties, fused_top_k)
        for step in self.rescoring_steps:
            is_rescored = hits.compute_ranks() < step.top_k
            scores = hits.scores.astype(float)
            scores[is_rescored] += step.weight * step.rescore(encoded_queries, hits[is_rescored], constraints)
            hits = Hits(hits.queries, hits.documents, scores).sort(ids, constraints.ties)
        return RetrievalResult(hits[hits.compute_ranks() < top_k] if fused_top_k > top_k else hits)

    def collect_candidates(self, queries: Sequence[str], top_k: int, constraints: SearchConstraints) -> Candidates:
        """Take each retriever's top 100. The dense and the primary retriever contribute up to `top_k`."""
        queries = self._dense.prepare_queries(queries)
        document_count = len(self.documents.ids)
        rankings = []
        for index, retriever in enumerate(self._retrievers):
            limit = max(top_k, NORMALIZATION_DEPTH) if index in (0, self._primary_index) else NORMALIZATION_DEPTH
            rankings.append(retriever.search(queries, limit, constraints._replace(positives=None)).hits)
        pair_keys = [hits.queries * document_count + hits.documents for hits in rankings]
        unique_keys = np.unique(np.concatenate(pair_keys))
        scores = np.zeros((len(unique_keys), len(self._retrievers)))
        is_retrieved = np.zeros(scores.shape, bool)
        for column, (retriever, hits, keys) in enumerate(zip(self._retrievers, rankings, pair_keys, strict=True)):
            rows = np.searchsorted(unique_keys, keys)
            scores[rows, column] = retriever.normalize_scores(hits)
            is_retrieved[rows, column] = True
        return Candidates(unique_keys // document_count, unique_keys % document_count, scores, is_retrieved)

    def _fuse_scores(self, candidates: Candidates) -> FloatArray:
        """Return the weighted sums. The tail scores at most 0, so the head does not depend on `top_k`."""
        totals = np.maximum(candidates.scores, 0) @ self._weights
        tail = np.tanh(candidates.scores[:, 0])
        if self._primary_index:
            # The model has weight 0, so it orders only the documents that no weighted retriever returned.
            primary = candidates.scores[:, self._primary_index]
            is_match = candidates.is_retrieved[:, self._weights > 0].any(axis=1)
            tail = _TAIL_SCALE * np.where(is_match, primary / (1 + abs(primary)), tail - 2)
        return np.where(totals > 0, totals, tail)
