"""The headline, recommendation and caveats that each outcome produces."""

from typing import NamedTuple

import msgspec
import pytest

import embedfit
from embedfit.metrics.assessment import GroundTruth, SystemOutput, compute_results
from embedfit.metrics.measures import Qrels
from embedfit.metrics.results import ModelSelection, ScoringProtocol
from embedfit.pipelines.score import build_ranking
from embedfit.report.verdict import add_verdict

QUERY_IDS = [f"q{index}" for index in range(80)]
SLICES = {"seen": QUERY_IDS[:60], "unseen": QUERY_IDS[60:]}
QRELS = {query_id: {query_id: 1} for query_id in QUERY_IDS}


class Ranks(NamedTuple):
    """The rank, from 1 to 3, of the relevant document for the queries of each slice."""

    seen: int
    unseen: int


def build_run(ranks):
    return {
        query_id: {"x": 2.5, "y": 1.5, query_id: 4 - getattr(ranks, slice_name)}
        for slice_name, query_ids in SLICES.items()
        for query_id in query_ids
    }


def build_verdict(**system_ranks):
    outputs = [
        SystemOutput(name, build_ranking(build_run(ranks), "descending")) for name, ranks in system_ranks.items()
    ]
    truth = GroundTruth(Qrels(QRELS), slices=SLICES, documents=500)
    contrasts = [("fitted", "base"), ("fitted", "bm25")]
    results = compute_results(outputs, truth, ScoringProtocol(measure=("RR",)), contrasts)
    selection = ModelSelection(measure="RR", step=1, steps=1, blend=1, value=1, base_value=0)
    return add_verdict(msgspec.structs.replace(results, choice=selection)).verdict


@pytest.mark.parametrize(
    ("bm25", "fitted", "relation", "caveat"),
    [
        (Ranks(3, 3), Ranks(1, 1), "is better than", None),
        (Ranks(3, 3), Ranks(1, 2), "is better than", "improves only on seen documents"),
        (Ranks(3, 3), Ranks(1, 3), "is better than", "is worse on unseen documents"),
        (Ranks(3, 3), Ranks(3, 2), "is worse than", None),
        (Ranks(1, 1), Ranks(2, 2), "is not significantly different from", "BM25 scores higher"),
    ],
)
def test_details_state_the_comparison_and_its_caveats(bm25, fitted, relation, caveat):
    _, _, comparison, test_set, *caveats = build_verdict(bm25=bm25, base=Ranks(2, 2), fitted=fitted)
    assert comparison.startswith(f"The fine-tuned model {relation} the base model")
    assert "95% interval" in comparison
    assert test_set == "Measured on 80 test queries over 500 documents."
    assert len(caveats) == (1 if caveat else 0)
    assert all(caveat in line for line in caveats)


@pytest.mark.parametrize(
    ("bm25", "base", "fitted", "expected_summary", "expected_advice"),
    [
        (
            Ranks(3, 3),
            Ranks(2, 1),
            Ranks(1, 1),
            "80 of 80 queries, up from 20. On RR, 60 queries improved and 0 got worse.",
            "Deploy the fine-tuned model: ",
        ),
        (
            Ranks(3, 3),
            Ranks(2, 1),
            Ranks(1, 2),
            "60 of 80 queries, up from 20. On RR, 60 queries improved and 20 got worse.",
            "only if no new documents",
        ),
        (
            Ranks(1, 1),
            Ranks(3, 3),
            Ranks(1, 2),
            "60 of 80 queries, up from 0. On RR, 80 queries improved and 0 got worse.",
            "unless you can use BM25",
        ),
        (
            Ranks(3, 3),
            Ranks(1, 1),
            Ranks(2, 1),
            "20 of 80 queries, down from 80. On RR, 0 queries improved and 60 got worse.",
            "Do not deploy: ",
        ),
        (
            Ranks(3, 3),
            Ranks(1, 2),
            Ranks(1, 2),
            "60 of 80 queries, the same as before. On RR, 0 queries improved and 0 got worse.",
            "Do not deploy yet",
        ),
    ],
)
def test_headline_has_summary_and_recommendation(bm25, base, fitted, expected_summary, expected_advice):
    summary, advice, *_ = build_verdict(bm25=bm25, base=base, fitted=fitted)
    assert summary == f"The top result is relevant for {expected_summary}"
    assert expected_advice in advice


def test_headline_recommends_the_best_of_several_systems():
    runs = [build_run(Ranks(rank, rank)) for rank in (3, 1, 2)]
    assert embedfit.score(QRELS, *runs).headline == [
        "The top result is relevant for 80 of 80 queries with run 2, up from 0 with run 1. "
        "On nDCG@10, 80 queries improved and 0 got worse.",
        "Use run 2: it is significantly better than run 1.",
    ]
