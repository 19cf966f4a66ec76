"""Confidence intervals and significance tests, with SciPy as the reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import embedfit
from embedfit.metrics import assessment

VALUES = np.random.default_rng(0).normal(0.2, 1, 60)


def build_run(qrels, relevant_score):
    """Return a run in which each query has one irrelevant result with the score 1."""
    return {query_id: {"irrelevant": 1, **dict.fromkeys(row, relevant_score)} for query_id, row in qrels.items()}


def test_interval_matches_scipy_percentile_bootstrap():
    expected = stats.bootstrap([VALUES], np.mean, n_resamples=20_000, method="percentile", rng=1).confidence_interval
    actual = assessment.compute_interval(assessment.bootstrap_means(VALUES[:, None], np.arange(60), 0))
    assert actual == pytest.approx(tuple(expected), abs=0.012)


def test_sign_flip_p_matches_scipy_exact_permutation_test():
    expected = stats.permutation_test([VALUES[:12]], np.mean, permutation_type="samples").pvalue
    assert assessment.compute_sign_flip_p(VALUES[:12, None], np.arange(12), 0)[0] == pytest.approx(expected, abs=0.012)


def test_duplicate_queries_in_a_cluster_do_not_narrow_the_interval():
    original = assessment.bootstrap_means(VALUES[:, None], np.arange(60), 0)
    duplicated = assessment.bootstrap_means(np.repeat(VALUES, 9)[:, None], np.repeat(np.arange(60), 9), 0)
    assert assessment.compute_interval(duplicated) == pytest.approx(assessment.compute_interval(original))


def test_queries_with_the_same_single_positive_form_one_cluster():
    qrels = {f"q{index}": {f"d{index % 3}": 1} for index in range(90)}
    results = embedfit.score(qrels, build_run(qrels, 0), build_run(qrels, 2))
    [comparison, *_] = results.comparisons
    assert results.clusters == 3
    assert comparison.p == pytest.approx(0.25, abs=0.02)
    assert comparison.get_outcome() == 0
    assert results.headline[1] == "Keep run 1: run 2 is not significantly better."
    assert any(line.startswith("Too few test queries: 90, in 3 independent groups") for line in results.verdict)


def test_holm_correction():
    assert assessment.apply_holm_correction([0.01, 0.04, 0.03, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.9])


def test_comparisons_with_the_same_baseline_are_holm_adjusted():
    qrels = {f"q{index}": {f"d{index}": 1} for index in range(6)}
    baseline = build_run(qrels, 0)
    system = build_run(qrels, 2)
    unadjusted_p = embedfit.score(qrels, baseline, system).comparisons[0].p
    adjusted_p = embedfit.score(qrels, baseline, system, system).comparisons[0].p
    assert adjusted_p == pytest.approx(2 * unadjusted_p)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9), st.integers(1, 3)), max_size=20))
def test_weighted_spearman_matches_scipy_on_repeated_rows(rows):
    x, y, weights = np.array([*rows, (0, 1, 1), (4, 5, 2)]).T
    expected = stats.spearmanr(np.repeat(x, weights), np.repeat(y, weights)).statistic
    assert assessment.compute_spearman(x, y, weights[None].astype(float))[0] == pytest.approx(expected, abs=1e-12)
