"""Rescorers of the top results: a classifier for routing, and a cross-encoder."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from embedfit.metrics.ranking import Hits
from embedfit.retrieval.base import Arrays, EncodedQueries, Rescorer, SearchConstraints, SignalContext
from embedfit.retrieval.dense import CorpusEmbeddings
from embedfit.retrieval.lexical import CharNgramRetriever, build_csr_matrix
from embedfit.retrieval.logistic_regression import ClassifierWeights, fit_logistic_regression, split_into_blocks
from embedfit.text.normalization import normalize_text
from embedfit.utils.arrays import BoolArray, FloatArray, IntArray, deduplicate

if TYPE_CHECKING:
    from embedfit.encoding.torch.cross_encoder import CrossEncoder

CLASSIFIER = "classifier"
_SPARSE_ARRAYS = ("classifier-ngram-weights", "classifier-ngram-classes", "classifier-ngram-offsets")
_MAX_LOGIT_CELLS = 10_000_000  # examples times classes
_MAX_DENSE_WEIGHTS = 2_000_000  # L-BFGS needs about 220 bytes for each weight
_FOLD_COUNT = 5
_NO_FOLD = -1


class Classifier(Rescorer):
    """Scores a routing example by the probability of its class.

    The model is a logistic regression on embeddings and character n-grams. It is fitted on the corpus, so it covers
    classes that were added after fine-tuning.
    """

    name = CLASSIFIER
    prior_weight = 0.3
    top_k = 200
    array_names = (CLASSIFIER, *_SPARSE_ARRAYS)

    def __init__(
        self, ngram_retriever: CharNgramRetriever, embeddings: CorpusEmbeddings, stored_arrays: Arrays | None = None
    ) -> None:
        self.ngram_retriever = ngram_retriever
        self.embeddings = embeddings
        self.class_names, self.labels = deduplicate(ngram_retriever.documents.classes)
        self._stored_arrays = stored_arrays or {}

    @classmethod
    def from_context(cls, context: SignalContext) -> Self:
        return cls(context.get_signal(CharNgramRetriever), context.embeddings, context.stored_arrays)

    @classmethod
    def is_applicable(cls, context: SignalContext) -> bool:
        return bool(context.documents.classes)

    @classmethod
    def is_feasible(cls, context: SignalContext) -> bool:
        classes = context.documents.classes
        return len(classes) * len(set(classes)) <= _MAX_LOGIT_CELLS and CharNgramRetriever.is_feasible(context)

    @property
    def is_sparse(self) -> bool:
        """Whether each n-gram has weights only for the classes in which it occurs."""
        return self.ngram_retriever.ngram_count * len(self.class_names) > _MAX_DENSE_WEIGHTS

    @cached_property
    def weights(self) -> ClassifierWeights:
        if CLASSIFIER not in self._stored_arrays:
            return self.fit(np.ones(len(self.labels), bool))
        dense_weights = self._stored_arrays[CLASSIFIER]
        if _SPARSE_ARRAYS[0] in self._stored_arrays:
            values, classes, row_offsets = (self._stored_arrays[name] for name in _SPARSE_ARRAYS)
            ngram_weights = build_csr_matrix(values, classes, row_offsets, len(self.class_names))
            return ClassifierWeights(dense_weights, ngram_weights)
        dimension = self.embeddings.vectors.shape[1]
        return ClassifierWeights(dense_weights[:dimension], dense_weights[dimension:])

    def to_arrays(self) -> Arrays:
        """Return the weights for an index to store. Dense n-gram weights follow the embedding's rows in one array."""
        embedding, ngram = self.weights
        if isinstance(ngram, np.ndarray):
            return {**self.ngram_retriever.to_arrays(), CLASSIFIER: np.concatenate([embedding, ngram])}
        return {
            **self.ngram_retriever.to_arrays(),
            CLASSIFIER: embedding,
            **dict(zip(_SPARSE_ARRAYS, (ngram.data, ngram.indices, ngram.indptr), strict=True)),
        }

    def fit(self, example_mask: BoolArray) -> ClassifierWeights:
        """Fit weights on the selected examples. An example with several chunks contributes its first embedding."""
        embeddings = self.embeddings.vectors[self.embeddings.bounds[:-1][example_mask]]
        ngrams = self.ngram_retriever.vectorize_documents()[example_mask]
        return fit_logistic_regression(
            embeddings, ngrams, self.labels[example_mask], len(self.class_names), use_sparse=self.is_sparse
        )

    def rescore(self, queries: EncodedQueries, hits: Hits, constraints: SearchConstraints) -> FloatArray:
        """Return class probabilities. They are out-of-fold for a query that is itself an excluded example."""
        ngrams = self.ngram_retriever.vectorize_queries(queries)
        folds = self._assign_folds(queries, constraints)
        scores = np.empty(len(hits.queries))
        for fold in np.unique(folds):
            is_training_example = np.arange(len(self.labels)) % _FOLD_COUNT != fold
            weights = self.weights if fold == _NO_FOLD else self.fit(is_training_example)
            fold_rows = np.flatnonzero(folds == fold)
            for block in split_into_blocks(len(fold_rows), len(self.class_names)):
                rows = fold_rows[block]
                probabilities = weights.predict_probabilities(queries.embeddings[rows], ngrams[rows])
                is_in_block = np.isin(hits.queries, rows)
                labels = self.labels[hits.documents[is_in_block]]
                scores[is_in_block] = probabilities[np.searchsorted(rows, hits.queries[is_in_block]), labels]
        return scores

    def _assign_folds(self, queries: Sequence[str], constraints: SearchConstraints) -> IntArray:
        """Return the fold of the example that each query equals and may not retrieve, or `_NO_FOLD`."""
        folds = np.full(len(queries), _NO_FOLD)
        exclusions = constraints.exclusions
        if exclusions is None:
            return folds
        index_by_text = {normalize_text(text): index for index, text in enumerate(self.ngram_retriever.documents.texts)}
        for row, query in enumerate(queries):
            index = index_by_text.get(normalize_text(query))
            if index is not None and exclusions.get_block(slice(row, row + 1), slice(index, index + 1)).any():
                folds[row] = index % _FOLD_COUNT
        return folds


class Reranker(Rescorer):
    """Min-max normalizes the cross-encoder's logits over each query's top results."""

    name = "reranker"
    prior_weight = 0.3
    top_k = 15
    max_validation_queries = 200

    def __init__(self, context: SignalContext) -> None:
        self._texts = context.documents.texts
        self._reference = context.reranker
        self._device = context.device

    @classmethod
    def from_context(cls, context: SignalContext) -> Self:
        return cls(context)

    @classmethod
    def is_applicable(cls, context: SignalContext) -> bool:
        return context.reranker is not None

    @cached_property
    def _model(self) -> "CrossEncoder":
        from embedfit.encoding.torch.cross_encoder import CrossEncoder

        assert self._reference
        return CrossEncoder(self._reference.open(), self._device)

    def rescore(self, queries: EncodedQueries, hits: Hits, constraints: SearchConstraints) -> FloatArray:
        pairs = zip(hits.queries.tolist(), hits.documents.tolist(), strict=True)
        logits = self._model.score([(queries[query], self._texts[document]) for query, document in pairs])
        minima = np.full(len(queries), np.inf)
        maxima = np.full(len(queries), -np.inf)
        np.minimum.at(minima, hits.queries, logits)
        np.maximum.at(maxima, hits.queries, logits)
        scores: FloatArray = (logits - minima[hits.queries]) / np.maximum(maxima - minima, 1e-6)[hits.queries]
        return scores
