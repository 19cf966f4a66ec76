"""The interfaces of retrievers, and of the signals that a hybrid combines."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast, overload

import numpy as np

from embedfit.config.arguments import TieBreaking
from embedfit.metrics.ranking import Hits
from embedfit.metrics.results import LengthStatistics
from embedfit.utils.arrays import FloatArray, IntArray, Mask, compute_offsets

if TYPE_CHECKING:
    from embedfit.models.files import ModelReference
    from embedfit.retrieval.dense import CorpusEmbeddings
    from embedfit.retrieval.query_knn import TrainingQueryIndex

NORMALIZATION_DEPTH = 100
"""Each signal is normalized over this many of a query's top results."""

_MAX_SCORE_CELLS = 4_000_000

Arrays = Mapping[str, Any]
"""NumPy arrays by name. An index stores each one as a file."""


class Documents(NamedTuple):
    ids: Sequence[str]
    texts: Sequence[str]
    classes: Sequence[str] = ()
    """The class of each document, if the documents are routing examples."""


@dataclass(frozen=True)
class EncodedQueries(Sequence[str]):
    """Query texts with their embeddings, so that all signals of a search share one encoding pass."""

    texts: Sequence[str]
    embeddings: FloatArray

    def __len__(self) -> int:
        return len(self.texts)

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> "EncodedQueries": ...

    def __getitem__(self, index: int | slice) -> "str | EncodedQueries":
        if isinstance(index, slice):
            return EncodedQueries(self.texts[index], self.embeddings[index])
        return self.texts[index]


class SearchConstraints(NamedTuple):
    ties: TieBreaking = "descending"
    exclusions: Mask | None = None
    """The documents that each query may not retrieve."""
    positives: Mask | None = None
    """The relevant documents. If they are set, a dense retriever also returns the softmax masses."""


DEFAULT_CONSTRAINTS = SearchConstraints()


class RetrievalResult(NamedTuple):
    hits: Hits
    masses: FloatArray | None = None
    """For NLL: the log of each query's softmax mass on its relevant documents, and on all that are not excluded."""


class Retriever(ABC):
    """Ranks the documents of one corpus."""

    documents: Documents

    @abstractmethod
    def search(
        self, queries: Sequence[str], top_k: int, constraints: SearchConstraints = DEFAULT_CONSTRAINTS
    ) -> RetrievalResult:
        """Return the `top_k` documents of each query, in rank order."""

    def prepare_queries(self, queries: Sequence[str]) -> Sequence[str]:
        """Return the queries in the form that `search` handles fastest."""
        return queries

    def score_pairs(self, queries: Sequence[str], documents: IntArray) -> list[float] | None:
        """Score each query against one document. Return None if scores are only meaningful within a ranking."""
        return None

    def compute_length_statistics(self) -> LengthStatistics | None:
        """Return the token statistics of the corpus and the queries, or None if there is no model."""
        return None

    def normalize_scores(self, hits: Hits) -> FloatArray:
        """Min-max normalize each query's top 100 scores. Results below the top 100 become negative."""
        maxima, minima = self.find_score_ranges(hits)
        normalized: FloatArray = (hits.scores - minima) / np.maximum(maxima - minima, 1e-6)
        return normalized

    def find_score_ranges(self, hits: Hits) -> tuple[FloatArray, FloatArray]:
        """Return, for each hit, the highest and the lowest score among its query's top 100."""
        hit_counts = np.bincount(hits.queries)
        first_rows = compute_offsets(hit_counts)[hits.queries]
        last_rows = first_rows + np.minimum(hit_counts[hits.queries], NORMALIZATION_DEPTH) - 1
        scores = hits.scores.astype(float)
        return scores[first_rows], scores[last_rows]


@dataclass(frozen=True)
class SignalContext:
    """The inputs from which signals are built for one corpus. Each signal is built once, on first use."""

    documents: Documents
    embeddings: "CorpusEmbeddings"
    training_queries: "TrainingQueryIndex"
    reranker: "ModelReference | None" = None
    device: str | None = None
    stored_arrays: Arrays = field(default_factory=dict)
    """The results of `Signal.to_arrays`, which a signal loads instead of computing them again."""
    _signals: dict[str, "Signal"] = field(default_factory=dict, init=False)

    def get_signal[S: Signal](self, signal_class: type[S]) -> S:
        if signal_class.name not in self._signals:
            self._signals[signal_class.name] = signal_class.from_context(self)
        return cast(S, self._signals[signal_class.name])


class Signal(ABC):
    """A component of a hybrid besides the model. To add one, subclass this and list it in `pipeline.SIGNALS`."""

    name: ClassVar[str]
    """Its key among the fusion weights."""
    prior_weight: ClassVar[float] = 0.0
    """The weight toward which weight fitting is regularized, next to the model's 0.7."""
    array_names: ClassVar[tuple[str, ...]] = ()
    """All keys that `to_arrays` can return."""

    @classmethod
    @abstractmethod
    def from_context(cls, context: SignalContext) -> Self: ...

    @classmethod
    def is_applicable(cls, context: SignalContext) -> bool:
        """Return whether `context` has the inputs that this signal needs."""
        return True

    @classmethod
    def is_feasible(cls, context: SignalContext) -> bool:
        """Return whether the corpus is small enough for a fit to try this signal."""
        return True

    def to_arrays(self) -> Arrays:
        """Return the state that an index stores, and that `from_context` finds in `stored_arrays`."""
        return {}


class Rescorer(Signal):
    """A signal that retrieves nothing, and scores the top results of the other signals."""

    top_k: ClassVar[int]
    max_validation_queries: ClassVar[int | None] = None
    """The limit on the queries that its weight is fitted on, if it is expensive."""

    @abstractmethod
    def rescore(self, queries: EncodedQueries, hits: Hits, constraints: SearchConstraints) -> FloatArray:
        """Return a score from 0 to 1 for each hit."""


class SparseRetriever(Retriever, Signal):
    """A retriever under which most documents score 0. It does not return those documents."""

    @abstractmethod
    def compute_scores(self, queries: Sequence[str]) -> FloatArray:
        """Return a matrix with a row for each query and a column for each document."""

    @property
    def query_batch_size(self) -> int:
        return max(_MAX_SCORE_CELLS // len(self.documents.ids), 1)

    def search(
        self, queries: Sequence[str], top_k: int, constraints: SearchConstraints = DEFAULT_CONSTRAINTS
    ) -> RetrievalResult:
        ids = self.documents.ids
        cutoff_column = max(len(ids) - top_k, 0)
        batches = []
        for start in range(0, len(queries), self.query_batch_size):
            batch = slice(start, start + self.query_batch_size)
            scores = self.compute_scores(queries[batch])
            if constraints.exclusions is not None:
                scores[constraints.exclusions.get_block(batch, slice(None))] = 0
            cutoffs = np.sort(scores, axis=1)[:, cutoff_column, None]
            rows, columns = np.nonzero((scores >= cutoffs) & (scores > 0))
            batches.append(Hits(rows + start, columns, scores[rows, columns]).sort(ids, constraints.ties, top_k))
        return RetrievalResult(Hits.concatenate(batches))

    def find_score_ranges(self, hits: Hits) -> tuple[FloatArray, FloatArray]:
        """Use the minimum 0 for a query with fewer than 100 results, because every other document scores 0."""
        maxima, minima = super().find_score_ranges(hits)
        minima[np.bincount(hits.queries)[hits.queries] < NORMALIZATION_DEPTH] = 0
        return maxima, minima
