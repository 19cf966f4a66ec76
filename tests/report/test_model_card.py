"""The first snippet of a model card reproduces the scores behind the card's table."""

import re
from random import Random

import pytest
import tiny

import embedfit


@pytest.mark.parametrize(("method", "long"), [("query", "mean"), ("query", "chunks"), ("full", "mean")])
def test_first_snippet_reproduces_the_fitted_ranking(bert, tmp_path, method, long):
    rng = Random(0)
    corpus = {f"d{index}": tiny.text(45, index) for index in range(12)}
    queries = {
        f"q{index}": " ".join([tiny.WORDS[index % 6]] * 2 + rng.sample(tiny.WORDS[100:], 2)) for index in range(72)
    }
    qrels = [(f"q{index}", f"d{index % 6}", 1) for index in range(72)]
    data = tiny.write_beir(tmp_path / "data", corpus, queries, train=qrels[:48], dev=qrels[48:60], test=qrels[60:])
    run = tmp_path / "run"
    options = {"method": method, "long": long, "document_prompt": 'passage: "', "lr": 5e-3, "epochs": 3}
    results = embedfit.fit(data, run, model=bert, **options)
    assert results.choice.keeps_base_vectors == (method == "query")

    snippet = re.search(r"```python\n(.*?)```", (run / "model/README.md").read_text(), re.DOTALL)[1]
    snippet = snippet.replace("path/to/this/model", str(run / "model")).replace("path/to/base/model", bert)
    snippet = snippet.replace('["a question"]', repr(list(queries.values())))
    snippet = snippet.replace('["a document"]', repr(list(corpus.values())))
    namespace = {}
    exec(snippet, namespace)

    lines = (run / "rankings/fitted.trec").read_text().splitlines()
    assert len(lines) == 12 * 12
    for query_id, _, document_id, _, expected, _ in map(str.split, lines):
        actual = namespace["scores"][int(query_id[1:]), int(document_id[1:])]
        assert actual == pytest.approx(float(expected), abs=1e-5)
