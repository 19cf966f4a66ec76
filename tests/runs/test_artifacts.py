"""Any query or document id survives the TREC files of a run."""

import tiny
from hypothesis import example, given, settings
from hypothesis import strategies as st

import embedfit

ID_STRATEGY = st.text("#\"',;|% aé\t1", min_size=1, max_size=4).map(str.strip).filter(bool)


@settings(max_examples=15)
@example(["#1", "#", "# a"])
@given(st.lists(ID_STRATEGY, min_size=2, unique=True))
def test_rankings_round_trip_any_id(tmp_path_factory, ids):
    run_path = tmp_path_factory.mktemp("ids")
    rows = [
        {"query_id": text_id, "query": word, "document_id": text_id, "document": f"{word} text"}
        for text_id, word in zip(ids, tiny.WORDS, strict=False)
    ]
    assert embedfit.evaluate(rows, "bm25", out=run_path).systems[0].measures["nDCG@10"] == 1
    assert embedfit.verify(run_path).differences == []


def test_ids_starting_with_hash_sign_are_not_comments(tmp_path):
    (tmp_path / "qrels").write_text("# judged in 2024 by 3\n#1 0 a 1\nq 0 b 1\n")
    (tmp_path / "run").write_text("# a note\n#1 Q0 a 1 1 x\nq Q0 c 1 1 x\n")
    results = embedfit.score(tmp_path / "qrels", tmp_path / "run", measure="RR")
    assert results.systems[0].per_query == {"#1": {"RR": 1}, "q": {"RR": 0}}
