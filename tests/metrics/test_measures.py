"""Retrieval measures, with trec_eval as the reference."""

import math

import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

import embedfit
from embedfit.metrics.measures import Measure
from embedfit.utils.errors import InputError

TREC_NAMES = {
    "nDCG@5": "ndcg_cut_5",
    "nDCG@10": "ndcg_cut_10",
    "nDCG": "ndcg",
    "RR": "recip_rank",
    "R@5": "recall_5",
    "P@5": "P_5",
    "P@20": "P_20",
    "AP": "map",
    "AP@5": "map_cut_5",
    "Success@1": "success_1",
    "Success@5": "success_5",
}
DOCUMENT_IDS = st.sampled_from([f"d{index}" for index in range(14)] + ["D", "é", "10", "9"])
SCORES = st.sampled_from([0.0, -0.0, 0.5, 0.5 + 1e-9, 1.0, -2.0]) | st.floats(-5, 5)
QUERY_GRADES = st.dictionaries(DOCUMENT_IDS, st.integers(-1, 3), min_size=1)
QUERY_SCORES = st.dictionaries(DOCUMENT_IDS, SCORES, min_size=1)


def score_run(qrels, run, measure, **options):
    return embedfit.score(qrels, run, measure=measure, **options).systems[0]


def add_min_grade(measure, min_grade):
    if min_grade is None or measure.startswith("nDCG"):
        return measure
    name, separator, cutoff = measure.partition("@")
    return f"{name}(rel={min_grade}){separator}{cutoff}"


@given(st.lists(st.tuples(QUERY_GRADES, QUERY_SCORES), min_size=1, max_size=8))
def test_measures_match_pytrec_eval(queries):
    qrels = {f"q{index}": {**grades, "unreturned": 0, "last": 0} for index, (grades, _) in enumerate(queries)}
    run = {f"q{index}": {**scores, "last": -1e30} for index, (_, scores) in enumerate(queries)}
    reference = pytrec_eval.RelevanceEvaluator(qrels, set(TREC_NAMES.values())).evaluate(run)
    actual = score_run(qrels, run, list(TREC_NAMES)).per_query
    assert actual.keys() == reference.keys()
    for query_id, values in reference.items():
        expected = {measure: values[trec_name] for measure, trec_name in TREC_NAMES.items()}
        assert actual[query_id] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("output_file", "qrels_file", "run_file", "min_grade"),
    [
        ("out.test.aq", "qrels.test", "results.test", None),
        ("out.test.aqc", "qrels.test", "results.trunc", None),
        ("out.test.aql", "qrels.rel_level", "results.test", 2),
    ],
)
def test_measures_match_trec_eval_test_files(public, output_file, qrels_file, run_file, min_grade):
    directory = public / "trec_eval"
    measures = {trec_name: add_min_grade(measure, min_grade) for measure, trec_name in TREC_NAMES.items()}
    system = score_run(directory / qrels_file, directory / run_file, list(measures.values()))
    rows = [line.split() for line in (directory / output_file).read_text().splitlines()]
    expected_rows = [row for row in rows if row[0] in measures]
    assert len(expected_rows) >= 3 * len(measures)
    for trec_name, query_id, expected in expected_rows:
        actual = system.measures if query_id == "all" else system.per_query[query_id]
        assert actual[measures[trec_name]] == pytest.approx(float(expected), abs=5.1e-5), (trec_name, query_id)


@pytest.mark.parametrize("scores", [{"a": 0.5, "b": 0.5}, {"b": 0.5, "a": 0.5}])
def test_all_measures_use_the_same_tie_order(scores):
    system = score_run({"q": {"a": 1}}, {"q": scores}, ["nDCG@10", "RR"])
    assert system.measures == pytest.approx({"nDCG@10": 0.6309, "RR": 0.5}, abs=1e-4)
    assert system.tied_queries == ["q"]


@pytest.mark.parametrize(("ties", "expected_rank"), [("descending", 3), ("ascending", 2), ("corpus", 1)])
def test_tie_breaking_rules(ties, expected_rank):
    run = {"q": {"b": 1, "c": 1, "a": 1, "d": 1}}
    assert score_run({"q": {"b": 1}}, run, "RR", ties=ties).measures["RR"] == 1 / expected_rank


def test_tie_between_equal_grades_is_not_reported():
    run = {"q": {"a": 1, "b": 1, "c": 0, "d": 0}}
    assert score_run({"q": {"a": 1, "b": 1}}, run, "nDCG@10").tied_queries == []


def test_unretrieved_positive_counts_in_the_ideal_ranking():
    system = score_run({"q": {"a": 1, "missing": 1}}, {"q": {"a": 1}}, "nDCG@10")
    assert system.measures["nDCG@10"] == pytest.approx(0.6131, 1e-4)


def test_query_without_results_scores_zero():
    qrels = {query_id: {"a": 1} for query_id in "123"}
    assert score_run(qrels, {"1": {"a": 1}, "3": {"a": 1}}, "nDCG@10").measures["nDCG@10"] == pytest.approx(2 / 3)


def test_linear_and_exponential_gain():
    qrels = {"q": {"a": 2, "b": 1}}
    run = {"q": {"b": 2, "a": 1}}
    assert score_run(qrels, run, "nDCG").measures["nDCG"] == pytest.approx(0.8597, 1e-4)
    expected = (1 + 3 / math.log2(3)) / (3 + 1 / math.log2(3))
    assert score_run(qrels, run, "nDCG", gain="exponential").measures["nDCG"] == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_exponential_gain_does_not_overflow_on_click_counts():
    qrels = {"large": {"a": 4, "b": 2000}, "small": {"a": 1, "b": 2}}
    run = {query_id: {"a": 2.0, "b": 1.0} for query_id in qrels}
    per_query = score_run(qrels, run, "nDCG@10", gain="exponential").per_query
    discount = 1 / math.log2(3)
    assert per_query["large"]["nDCG@10"] == pytest.approx(discount)
    assert per_query["small"]["nDCG@10"] == pytest.approx((1 + 3 * discount) / (3 + discount))


@pytest.mark.parametrize("text", ["nDCG@10", "AP", "P(rel=2)@5", "NLL", "Spearman"])
def test_measure_round_trips_through_text(text):
    assert str(Measure.parse(text)) == str(Measure.parse(text.upper())) == text


@pytest.mark.parametrize("text", ["nDCG@0", "P", "F1", "NLL@3", "nDCG(rel=2)", "Accuracy@1"])
def test_invalid_measure_is_rejected(text):
    with pytest.raises(InputError):
        Measure.parse(text)
