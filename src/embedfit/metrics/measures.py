"""Relevance judgments and per-query retrieval measures, defined as in trec_eval and spelled as in ir_measures."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from embedfit.config.arguments import Gain
from embedfit.metrics.ranking import Ranking
from embedfit.utils.arrays import FloatArray, IntArray, compute_offsets
from embedfit.utils.errors import InputError

NLL_TEMPERATURE = 0.05
ROUTING_MEASURES = ("Accuracy", "Success@3", "RR@10")
RANKING_MEASURES = ("nDCG@10", "RR@10", "R@10", "R@100")
EPSILON = 1e-12
"""Two values of a measure that differ by no more than this are equal."""

_MIN_TOP_K = 100
_TREC_TOP_K = 1000
_DESCRIPTIONS = {
    "nDCG": "normalized discounted cumulative gain{scope}; 1 means that the relevant documents rank first",
    "RR": "reciprocal rank of the first relevant result{scope}; 1 is best",
    "R": "recall, the fraction of the relevant documents that are retrieved{scope}",
    "P": "precision, the fraction of relevant results{scope}",
    "AP": "average precision at the ranks of the relevant documents{scope}; 1 is best",
    "Success": "the fraction of queries with a relevant result{scope}",
    "Accuracy": "the fraction of messages whose predicted class is correct",
    "NLL": "negative log-likelihood of the relevant documents; lower is better",
    "Spearman": "rank correlation between the scores and the labels; 1 is best",
}
_CANONICAL_NAMES = {name.lower(): name for name in _DESCRIPTIONS}
_CANONICAL_NAMES |= {"mrr": "RR", "recall": "R", "precision": "P", "map": "AP"}
_MEASURE_PATTERN = re.compile(r"(?P<name>[a-z]+)(?:\(rel=(?P<min_grade>[1-9]\d{0,3})\))?(?:@(?P<cutoff>[1-9]\d{0,8}))?")


@dataclass(frozen=True)
class Qrels:
    """Relevance grades by query id and document id. Every query in `grades` is scored."""

    grades: dict[str, dict[str, float]]
    classes: dict[str, int] = field(default_factory=dict)
    """The paraphrase class of each text id. Texts of one class are relevant to each other with grade 1.

    A class is never expanded into pairs, whose number would be quadratic.
    """

    @cached_property
    def class_sizes(self) -> Counter[int]:
        return Counter(self.classes.values())

    def get_ideal_grades(self, query_id: str) -> FloatArray:
        """Return the grades of a query's relevant documents in descending order."""
        if query_id in self.classes:
            return np.ones(self.class_sizes[self.classes[query_id]] - 1)
        return np.array(sorted((grade for grade in self.grades[query_id].values() if grade > 0), reverse=True), float)

    def get_hit_grades(self, ranking: Ranking) -> FloatArray:
        """Return the grade of each hit, or 0 if it is not judged."""
        hits = ranking.hits
        # Look up only the hits whose document is judged for some query.
        judged_ids = {document_id for row in self.grades.values() for document_id in row}
        is_judged = np.fromiter(map(judged_ids.__contains__, ranking.documents), bool, len(ranking.documents))
        indices = np.flatnonzero(is_judged[hits.documents])
        query_grades = [self.grades.get(query_id, {}) for query_id in ranking.queries]
        pairs = zip(hits.queries[indices].tolist(), hits.documents[indices].tolist(), strict=True)
        hit_grades = np.zeros(len(hits.scores))
        hit_grades[indices] = [query_grades[query].get(ranking.documents[document], 0) for query, document in pairs]
        if self.classes:
            # The defaults differ, so that two texts without a class do not match.
            query_classes = np.array([self.classes.get(text_id, -1) for text_id in ranking.queries], np.int64)
            document_classes = np.array([self.classes.get(text_id, -2) for text_id in ranking.documents], np.int64)
            hit_grades[query_classes[hits.queries] == document_classes[hits.documents]] = 1
        return hit_grades


@dataclass(frozen=True)
class Measure:
    """A measure and its parameters. `str` gives the form that `parse` reads: `nDCG@10`, `AP`, `P(rel=2)@5`."""

    name: str
    cutoff: int | None = None
    min_grade: int | None = None
    """The lowest grade that counts as relevant. If None, every grade above 0 does."""

    @classmethod
    def parse(cls, text: str) -> "Measure":
        match = _MEASURE_PATTERN.fullmatch(text.strip().lower())
        if not match or match["name"] not in _CANONICAL_NAMES:
            raise InputError(
                f"Unknown measure {text!r}. Examples: nDCG@10, RR@10, R@100, P@5, AP, Success@1, NLL, Spearman."
            )
        name = _CANONICAL_NAMES[match["name"]]
        cutoff = int(match["cutoff"]) if match["cutoff"] else None
        min_grade = int(match["min_grade"]) if match["min_grade"] else None
        measure = cls(name, cutoff, min_grade)
        if name in ("R", "P", "Success") and cutoff is None:
            raise InputError(f"The measure {text} requires a cutoff, as in {name}@10.")
        if cutoff and not measure.is_rank_based:
            raise InputError(f"Invalid measure {text}: {name} does not take a cutoff.")
        if min_grade and name in ("nDCG", "NLL", "Spearman"):
            raise InputError(f"Invalid measure {text}: {name} does not take the parameter rel.")
        if name == "Accuracy" and (cutoff or min_grade):
            raise InputError(f"Invalid measure {text}: Accuracy equals Success@1 and takes no parameters.")
        return measure

    def __str__(self) -> str:
        parameters = f"(rel={self.min_grade})" if self.min_grade else ""
        cutoff = f"@{self.cutoff}" if self.cutoff else ""
        return self.name + parameters + cutoff

    @property
    def description(self) -> str:
        scope = f" in the top {self.cutoff:,}" if self.cutoff else ""
        if self.min_grade:
            scope += f", where relevant means grade {self.min_grade} or higher"
        return _DESCRIPTIONS[self.name].format(scope=scope)

    @property
    def is_rank_based(self) -> bool:
        """Whether the measure can be computed from a ranking alone."""
        return self.name not in ("NLL", "Spearman")

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is better."""
        return -1 if self.name == "NLL" else 1


def parse_measures(texts: Iterable[str]) -> list[Measure]:
    """Parse and deduplicate measures. Each text may hold several, separated by commas or spaces."""
    names = (name for text in texts for name in text.replace(",", " ").split())
    return list(dict.fromkeys(map(Measure.parse, names)))


def get_required_top_k(measures: Sequence[Measure]) -> int:
    """Return how many results to retrieve for each query. A measure without a cutoff uses 1,000, as at TREC."""
    cutoffs = [
        measure.cutoff or _TREC_TOP_K for measure in measures if measure.is_rank_based and measure.name != "Accuracy"
    ]
    return max([_MIN_TOP_K, *cutoffs])


class RelevantHits:
    """The query, rank and grade of each relevant hit in a ranking. Rank-based measures need nothing else."""

    def __init__(self, ranking: Ranking, qrels: Qrels, gain: Gain = "linear") -> None:
        self.qrels = qrels
        self.gain = gain
        self.query_count = len(qrels.grades)

        hits = ranking.hits
        hit_grades = qrels.get_hit_grades(ranking)
        relevant_indices = np.flatnonzero(hit_grades > 0)
        row_by_query = {query_id: row for row, query_id in enumerate(qrels.grades)}
        query_rows = np.array([row_by_query.get(query_id, -1) for query_id in ranking.queries], np.int64)
        query_starts = compute_offsets(np.bincount(hits.queries))[hits.queries[relevant_indices]]
        self.queries = query_rows[hits.queries[relevant_indices]]
        self.ranks = relevant_indices - query_starts + 1
        self.grades = hit_grades[relevant_indices]

        # A tie group is a query's consecutive hits with equal scores. Find each relevant hit's group and its ranks.
        is_boundary = (np.diff(hits.scores) != 0) | (np.diff(hits.queries) != 0)
        tie_offsets = np.concatenate([[0], np.flatnonzero(is_boundary) + 1, [len(hit_grades)]])
        self._tie_groups = np.searchsorted(tie_offsets, relevant_indices, side="right") - 1
        self._min_ranks = tie_offsets[self._tie_groups] - query_starts + 1
        self._max_ranks = tie_offsets[self._tie_groups + 1] - query_starts

    def compute_values(self, measure: Measure, ranks: IntArray | None = None) -> FloatArray:
        """Compute `measure` for each judged query; one without results scores 0. `ranks` overrides `self.ranks`."""
        if measure.name == "Accuracy":
            measure = Measure("Success", 1)
        ranks = self.ranks if ranks is None else ranks
        is_counted = (ranks <= (measure.cutoff or np.inf)) & (self.grades >= (measure.min_grade or 0))
        order = np.flatnonzero(is_counted)[np.lexsort((ranks[is_counted], self.queries[is_counted]))]
        queries = self.queries[order]
        ranks = ranks[order]
        hit_counts = np.bincount(queries, minlength=self.query_count)
        cumulative_counts = np.arange(len(queries)) - compute_offsets(hit_counts)[queries] + 1
        if measure.name == "Success":
            return (hit_counts > 0).astype(float)
        if measure.name == "P":
            return hit_counts / float(measure.cutoff or 1)
        if measure.name == "RR":
            return np.bincount(queries, (cumulative_counts == 1) / ranks, self.query_count).astype(float)

        # nDCG, AP and R sum a term for each hit, and divide by that sum for the ideal ranking.
        ideal_grades = map(self.qrels.get_ideal_grades, self.qrels.grades)
        if measure.name == "nDCG":
            top_grades = [grades[: measure.cutoff] for grades in ideal_grades]
            max_grades = np.array([grades.max(initial=0) for grades in top_grades])
            terms = self._compute_discounted_gains(self.grades[order], ranks, max_grades[queries])
            ideal_sums = [
                float(self._compute_discounted_gains(grades, np.arange(1, len(grades) + 1), max_grade).sum())
                for grades, max_grade in zip(top_grades, max_grades, strict=True)
            ]
        else:
            terms = cumulative_counts / ranks if measure.name == "AP" else np.ones(len(ranks))
            ideal_sums = [
                int(np.count_nonzero(grades >= measure.min_grade)) if measure.min_grade else len(grades)
                for grades in ideal_grades
            ]
        denominators = np.array(ideal_sums, float)
        return np.bincount(queries, terms, self.query_count) / np.where(denominators > 0, denominators, 1)

    def find_tie_sensitive(self, measures: Sequence[Measure]) -> IntArray:
        """Return the rows of the queries for which another order of tied scores would change one of `measures`."""
        is_sensitive = np.zeros(self.query_count, bool)
        if (self._min_ranks < self._max_ranks).any():
            # Number the relevant hits of each tie group from 0, in descending order of grade.
            order = np.lexsort((-self.grades, self._tie_groups))
            sorted_groups = self._tie_groups[order]
            positions = np.empty_like(order)
            positions[order] = np.arange(len(order)) - np.searchsorted(sorted_groups, sorted_groups)
            for measure in measures:
                best_case = self.compute_values(measure, self._min_ranks + positions)
                worst_case = self.compute_values(measure, self._max_ranks - positions)
                is_sensitive |= abs(best_case - worst_case) > EPSILON
        return np.flatnonzero(is_sensitive)

    def _compute_discounted_gains(self, grades: FloatArray, ranks: IntArray, max_grades: FloatArray) -> FloatArray:
        """Return discounted gains. To avoid overflow, exponential ones are divided by 2^max_grade, which cancels."""
        gains = np.exp2(grades - max_grades) - np.exp2(-max_grades) if self.gain == "exponential" else grades
        discounted_gains: FloatArray = gains / np.log2(ranks + 1)
        return discounted_gains
