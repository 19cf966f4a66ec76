"""One split in the form that training and evaluation use: texts by id, qrels and exclusions."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from embedfit.data.tasks import Task
from embedfit.data_audit.paraphrase_graph import ParaphraseGraph
from embedfit.metrics.measures import Qrels
from embedfit.utils.arrays import BoolArray, FloatArray, Indices, IntArray

_MAX_GAIN_GRADE = 10  # higher grades get the same exponential gain


@dataclass(frozen=True)
class Relation:
    """A set of (query index, document index) pairs: `explicit_pairs`, and the pairs within each class."""

    explicit_pairs: sparse.csr_array
    classes: tuple[IntArray, IntArray] | None = None
    """The class id of each query and of each document. A text without a class has an id that matches nothing."""
    class_exceptions: sparse.csr_array | None = None
    """The pairs that are not included although they share a class."""

    def get_block(self, query_indices: Indices, document_indices: Indices) -> BoolArray:
        """Return the dense mask of the pairs among these queries and documents."""
        mask: BoolArray = self.explicit_pairs[query_indices][:, document_indices].toarray()
        if self.classes is not None and self.class_exceptions is not None:
            query_classes, document_classes = self.classes
            is_same_class = query_classes[query_indices, None] == document_classes[document_indices]
            mask |= is_same_class & ~self.class_exceptions[query_indices][:, document_indices].toarray()
        return mask


@dataclass(frozen=True)
class RetrievalDataset:
    """One audited split. Matrices have a row for each query of `qrels` and a column for each document of `corpus`."""

    corpus: dict[str, str]
    """The text of each document id."""
    queries: dict[str, str]
    """The text of each query id. Only the queries in `qrels` are scored."""
    qrels: dict[str, dict[str, float]]
    """For each query id, the grade of each judged document id."""
    pairs: list[tuple[str, str, float]]
    """The query id, document id and grade of each labeled pair, before conflicting labels are resolved."""
    task: Task = Task.SEARCH
    groups: dict[str, str] = field(default_factory=dict)
    """The group of each query that has one."""
    self_matches: dict[str, list[str]] = field(default_factory=dict)
    """For each query, the documents that are the query itself, or that it is an excerpt of."""
    classes: dict[str, int] = field(default_factory=dict)
    """The class id of each text that has paraphrases."""
    classes_are_relevant: bool = False
    """Whether all texts of a class are relevant to each other. Otherwise only labeled pairs are."""
    paraphrase_graph: ParaphraseGraph | None = None
    title_fraction: float = 0
    """The fraction of the input documents that have a title."""
    by_class: bool = False
    """Whether the input rows were texts with class labels instead of pairs."""
    example_classes: dict[str, str] = field(default_factory=dict)
    """In routing, the class name of each example. `corpus` contains the examples, and `qrels` has class names."""
    out_of_scope: list[str] = field(default_factory=list)
    """In routing, the texts of the queries that should be rejected."""
    titles: dict[str, str] = field(default_factory=dict)
    """The title of each document whose text starts with one."""
    synthetic: dict[str, str] = field(default_factory=dict)
    """For each synthetic query, the name of the model or method that labeled it."""
    targets: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each query that a teacher model scored, the probability of each candidate document."""

    def exclude_queries(self, query_ids: Collection[str]) -> "RetrievalDataset":
        """Return a copy without the labels of `query_ids`."""
        qrels = {query_id: grades for query_id, grades in self.qrels.items() if query_id not in query_ids}
        return replace(self, qrels=qrels, pairs=[pair for pair in self.pairs if pair[0] not in query_ids])

    @property
    def labeled_query_ids(self) -> set[str]:
        """The queries that are scored or that occur in a labeled pair."""
        return {*self.qrels, *(query_id for query_id, _, _ in self.pairs)}

    @cached_property
    def query_ids(self) -> list[str]:
        return list(self.qrels)

    @cached_property
    def query_texts(self) -> list[str]:
        return [self.queries[query_id] for query_id in self.qrels]

    @cached_property
    def document_ids(self) -> list[str]:
        return list(self.corpus)

    @cached_property
    def document_texts(self) -> list[str]:
        return list(self.corpus.values())

    @cached_property
    def document_indices(self) -> dict[str, int]:
        """The index of each document id in `document_ids`."""
        return {document_id: index for index, document_id in enumerate(self.corpus)}

    @cached_property
    def class_members(self) -> dict[int, list[str]]:
        """The text ids of each class."""
        members: dict[int, list[str]] = {}
        for text_id, class_id in self.classes.items():
            members.setdefault(class_id, []).append(text_id)
        return members

    @cached_property
    def qrels_with_classes(self) -> Qrels:
        return Qrels(self.qrels, self.classes if self.classes_are_relevant else {})

    def get_positives(self, query_id: str) -> list[str]:
        """Return the ids of the documents that are labeled relevant and are in the corpus."""
        grades = self.qrels[query_id]
        return [document_id for document_id, grade in grades.items() if grade > 0 and document_id in self.corpus]

    def get_target_distribution(self, query_id: str) -> dict[str, float]:
        """Return the target of a listwise loss: the teacher's probabilities, or else the grades' gains, normalized."""
        weights = {
            document_id: probability
            for document_id, probability in self.targets.get(query_id, {}).items()
            if document_id in self.corpus and probability
        }
        if not weights:
            weights = {
                document_id: 2 ** min(self.qrels[query_id][document_id], _MAX_GAIN_GRADE) - 1
                for document_id in self.get_positives(query_id)
            }
        total = sum(weights.values())
        return {document_id: weight / total for document_id, weight in weights.items()}

    def build_target_block(self, query_indices: IntArray, document_indices: IntArray, *, graded: bool) -> FloatArray:
        """Return each query's target distribution over these documents.

        Without `graded`, it is uniform over the query's positives.
        """
        weights = self.positives.get_block(query_indices, document_indices).astype(np.float32)
        if graded:
            probabilities = self._target_matrix[query_indices][:, document_indices].toarray()
            weights = np.where(probabilities.any(1, keepdims=True), probabilities, weights)
        targets: FloatArray = weights / np.maximum(weights.sum(1, keepdims=True), 1e-12)
        return targets

    @cached_property
    def relevant(self) -> Relation:
        """The pairs that evaluation counts as relevant."""
        return self.positives if self.classes_are_relevant else Relation(self._relevance_matrix)

    @cached_property
    def positives(self) -> Relation:
        """The pairs that training must not use as negatives: those that are labeled relevant or share a class."""
        return Relation(self._relevance_matrix, self._class_arrays, self._build_matrix(self.self_matches))

    @cached_property
    def exclusions(self) -> Relation:
        """The documents that each query must not retrieve. A document that is labeled relevant is never excluded."""
        excluded_classes = None if self.classes_are_relevant else self._class_arrays
        return Relation(self._build_matrix(self.self_matches), excluded_classes, self._relevance_matrix)

    @cached_property
    def _relevance_matrix(self) -> sparse.csr_array:
        return self._build_matrix({query_id: self.get_positives(query_id) for query_id in self.qrels})

    @cached_property
    def _target_matrix(self) -> sparse.csr_array:
        """The target distributions. A query with a class has an empty row, because its positives are not enumerated."""
        distributions = {
            query_id: self.get_target_distribution(query_id) for query_id in self.qrels if query_id not in self.classes
        }
        values = [probability for distribution in distributions.values() for probability in distribution.values()]
        return self._build_matrix(distributions, np.array(values, np.float32))

    @cached_property
    def _class_arrays(self) -> tuple[IntArray, IntArray] | None:
        if not self.classes:
            return None
        # The defaults differ, so that texts without a class never match.
        query_classes = np.array([self.classes.get(query_id, -1) for query_id in self.qrels], np.int64)
        document_classes = np.array([self.classes.get(document_id, -2) for document_id in self.corpus], np.int64)
        return query_classes, document_classes

    def _build_matrix(
        self, documents_by_query: Mapping[str, Iterable[str]], values: FloatArray | None = None
    ) -> sparse.csr_array:
        """Build a query-by-document matrix that has `values`, or else True, at these pairs of ids."""
        coordinates = [
            (query_index, self.document_indices[document_id])
            for query_index, query_id in enumerate(self.qrels)
            for document_id in documents_by_query.get(query_id, ())
            if document_id in self.document_indices
        ]
        rows, columns = np.array(coordinates, np.int64).reshape(-1, 2).T
        data = np.ones(len(coordinates), bool) if values is None else values
        return sparse.csr_array((data, (rows, columns)), (len(self.qrels), len(self.corpus)))
