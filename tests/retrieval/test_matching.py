import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from embedfit import InputError
from embedfit.metrics.ranking import Hits
from embedfit.retrieval.base import Documents, SparseRetriever
from embedfit.retrieval.matching import NO_MATCH, NO_THRESHOLD, assign_one_to_one, calibrate_threshold, solve_assignment


class MatrixRetriever(SparseRetriever):
    """A query is the index of a row of `matrix`."""

    def __init__(self, matrix):
        self.matrix = matrix
        self.documents = Documents(*[list(map(str, range(matrix.shape[1])))] * 2)
        self.query_count = 0

    @classmethod
    def from_context(cls, context):
        raise NotImplementedError

    def compute_scores(self, queries):
        self.query_count += len(queries)
        return self.matrix[list(map(int, queries))]


@pytest.mark.parametrize("is_self_match", [False, True])
def test_equal_texts_are_searched_once_with_linear_candidates(is_self_match):
    retriever = MatrixRetriever(np.ones((1, 3000)))
    self_indices = np.arange(3000) if is_self_match else np.full(3000, NO_MATCH)
    hits, matches = assign_one_to_one(retriever, ["0"] * 3000, NO_THRESHOLD, self_indices)
    assert sorted(matches) == list(range(3000))
    assert not (matches == self_indices).any()
    assert retriever.query_count == 1
    assert len(hits.scores) < 60 * 3000


@given(st.integers(0, 1000), st.integers(1, 60), st.integers(1, 50))
def test_assignment_with_duplicates_is_optimal(seed, left_count, right_count):
    rng = np.random.default_rng(seed)
    columns = rng.integers(0, 20, right_count)
    matrix = rng.uniform(0.1, 1, (4, 20))[:, columns]
    retriever = MatrixRetriever(matrix)
    retriever.documents = retriever.documents._replace(texts=list(map(str, columns)))
    rows = rng.integers(0, 4, left_count)
    _, matches = assign_one_to_one(retriever, list(map(str, rows)), 0, np.full(left_count, NO_MATCH))
    scores = matrix[rows]
    expected = scores[linear_sum_assignment(scores, maximize=True)].sum()
    assert scores[matches >= 0, matches[matches >= 0]].sum() == pytest.approx(expected)


def test_groups_of_duplicates_that_share_candidates_use_all_right_items():
    retriever = MatrixRetriever(np.tile(np.linspace(1, 0.5, 160), (2, 1)))
    _, matches = assign_one_to_one(retriever, ["0", "1"] * 100, NO_THRESHOLD, np.full(200, NO_MATCH))
    assert sorted(matches[matches != NO_MATCH]) == list(range(160))


def test_equal_right_items_go_to_best_left_items_in_one_search():
    scores = np.random.default_rng(0).uniform(0.1, 1, (600, 1))
    retriever = MatrixRetriever(np.tile(scores, 400))
    retriever.documents = retriever.documents._replace(texts=["equal"] * 400)
    _, matches = assign_one_to_one(retriever, list(map(str, range(600))), NO_THRESHOLD, np.full(600, NO_MATCH))
    assert sorted(matches[np.argsort(-scores[:, 0])[:400]]) == list(range(400))
    assert retriever.query_count == 600


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 6), st.sampled_from([NO_THRESHOLD, 0.5]))
def test_solve_assignment_equals_scipy_optimum(seed, left_count, right_count, threshold):
    scores = np.random.default_rng(seed).random((left_count, right_count))
    hits = Hits(*np.indices(scores.shape).reshape(2, -1), scores.ravel())
    matches = solve_assignment(hits, left_count, right_count, threshold)
    gains = np.maximum(scores - threshold, 0)
    is_matched = matches != NO_MATCH
    assert gains[is_matched, matches[is_matched]].sum() == pytest.approx(gains[linear_sum_assignment(-gains)].sum())


def sample_pairs(seed, pair_count):
    rng = np.random.default_rng(seed)
    is_match = rng.random(pair_count) < 0.5
    return rng.normal(is_match * 2.0), is_match


def test_calibrated_threshold_reaches_target_precision_on_new_pairs():
    scores, is_match = sample_pairs(0, 50_000)
    thresholds = [calibrate_threshold(*sample_pairs(seed, 500), 0.9) for seed in range(1, 41)]
    precisions = np.array([is_match[scores >= threshold].mean() for threshold in thresholds])
    assert np.mean(precisions >= 0.9) > 0.7
    assert precisions.mean() < 0.94


def test_unreachable_target_precision_is_rejected():
    with pytest.raises(InputError, match="No threshold"):
        calibrate_threshold(*sample_pairs(0, 10), 0.99)
