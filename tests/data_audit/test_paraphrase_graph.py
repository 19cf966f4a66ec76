from hypothesis import given
from hypothesis import strategies as st

from embedfit.data_audit.paraphrase_graph import ParaphraseGraph

TEXT_IDS = st.sampled_from("abcdefg")


@given(st.lists(st.tuples(TEXT_IDS, TEXT_IDS, st.sampled_from([1, 1, 0])), max_size=9))
def test_implied_pair_counts_equal_enumerated_pairs(pairs):
    graph = ParaphraseGraph(pairs)
    implied_pairs = list(graph.iter_implied_pairs())
    assert len({frozenset((left, right)) for left, right, _ in implied_pairs}) == len(implied_pairs)
    grades = [grade for _, _, grade in implied_pairs]
    assert grades.count(1) == graph.count_implied_positives()
    assert grades.count(0) == graph.count_implied_negatives()
