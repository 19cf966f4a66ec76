"""Metrics for routing: the most frequent confusions, and the threshold that rejects out-of-scope queries."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from embedfit.metrics.measures import Qrels
from embedfit.metrics.ranking import Ranking
from embedfit.metrics.results import Confusion, Rejections

_MAX_CONFUSIONS = 20
_NO_CLASS = "(none)"
_ACCEPT_ALL_THRESHOLD = -1.0
_MAX_FALSE_REJECTION_RATE = 0.05
"""The limit on rejecting correctly routed queries when the data has no out-of-scope query."""


class Prediction(NamedTuple):
    class_name: str
    score: float


def get_predictions(ranking: Ranking) -> dict[str, Prediction]:
    """Return the top class of each query."""
    return {query_id: Prediction(class_name, score) for query_id, class_name, _, score in ranking.truncate(1)}


def count_confusions(ranking: Ranking, qrels: Qrels) -> list[Confusion]:
    """Return the most frequent pairs of a true class and a wrongly predicted class."""
    predictions = get_predictions(ranking)
    counts = Counter[tuple[str, str]]()
    for query_id, true_classes in qrels.grades.items():
        predicted_class = predictions[query_id].class_name if query_id in predictions else _NO_CLASS
        if predicted_class not in true_classes:
            counts[next(iter(true_classes)), predicted_class] += 1
    return [Confusion(*classes, count) for classes, count in counts.most_common(_MAX_CONFUSIONS)]


def count_rejections(ranking: Ranking, qrels: Qrels, out_of_scope_scores: list[float], threshold: float) -> Rejections:
    """Count the queries that score below `threshold`. `out_of_scope_scores` has each such query's top score."""
    accepted_count = sum(1 for prediction in get_predictions(ranking).values() if prediction.score >= threshold)
    return Rejections(
        threshold=threshold,
        out_of_scope=len(out_of_scope_scores),
        rightly=sum(1 for score in out_of_scope_scores if score < threshold),
        wrongly=len(qrels.grades) - accepted_count,
    )


def choose_threshold(ranking: Ranking, qrels: Qrels, out_of_scope_scores: list[float]) -> float:
    """Return the threshold with the best balanced accuracy on correctly routed and out-of-scope queries.

    Without `out_of_scope_scores`, each query's top score for a wrong class is used as a proxy. These proxies score
    higher than real out-of-scope queries, so the false rejection rate is capped at `_MAX_FALSE_REJECTION_RATE`.
    """
    correct_scores = np.sort(
        [score for query_id, (name, score) in get_predictions(ranking).items() if name in qrels.grades[query_id]]
    )
    top_wrong_scores: dict[str, float] = {}
    for query_id, class_name, _, score in ranking.truncate(2):
        if class_name not in qrels.grades[query_id]:
            top_wrong_scores.setdefault(query_id, score)
    negative_scores = np.sort(out_of_scope_scores or list(top_wrong_scores.values()))
    unique_scores = np.unique([*correct_scores, *negative_scores])
    if not len(correct_scores) or not len(negative_scores) or len(unique_scores) < 2:
        return _ACCEPT_ALL_THRESHOLD

    candidates = (unique_scores[:-1] + unique_scores[1:]) / 2
    true_rejection_rates = np.searchsorted(negative_scores, candidates) / len(negative_scores)
    false_rejection_rates = np.searchsorted(correct_scores, candidates) / len(correct_scores)
    is_allowed = false_rejection_rates <= (1 if out_of_scope_scores else _MAX_FALSE_REJECTION_RATE)
    if not is_allowed.any():
        return _ACCEPT_ALL_THRESHOLD
    best_index = np.argmax((true_rejection_rates - false_rejection_rates)[is_allowed])
    return float(candidates[is_allowed][best_index])
