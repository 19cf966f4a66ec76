"""Query-encoder fine-tuning, and the default schedule in which it precedes full fine-tuning."""

import json
import shutil

import numpy as np
import pytest
import tiny

import embedfit
from embedfit import EmbedfitError
from embedfit.training.stages import _has_significant_gain

QUERY_OPTIONS = {"method": "query", "lr": 5e-3, "long": "truncate"}


@pytest.fixture(scope="module")
def query_run(beir_data, bert):
    """The directory and the results of a run with `method="query"`."""
    run = beir_data.directory.parent / "query"
    return run, embedfit.fit(beir_data.directory, run, model=bert, **QUERY_OPTIONS)


@pytest.fixture(scope="module")
def two_stage_run(beir_data, bert):
    """The directory and the results of a run with the default stages."""
    run = beir_data.directory.parent / "two-stage"
    return run, embedfit.fit(beir_data.directory, run, model=bert, lr=3e-3)


def read_trec_scores(path):
    rows = map(str.split, path.read_text().splitlines())
    return {(query_id, document_id): float(score) for query_id, _, document_id, _, score, _ in rows}


def encode_by_id(model, texts_by_id, role):
    return dict(zip(texts_by_id, tiny.stock_vectors(model, list(texts_by_id.values()), role), strict=True))


def test_query_encoder_is_scored_against_base_document_embeddings(query_run, beir_data, bert):
    run, results = query_run
    assert results.compare("fitted", "base").interval[0] > 0.2
    documents = encode_by_id(bert, beir_data.corpus, "document")
    queries = encode_by_id(run / "model", beir_data.queries, "query")
    scores = read_trec_scores(run / "rankings/fitted.trec")
    expected = [queries[query_id] @ documents[document_id] for query_id, document_id in scores]
    assert list(scores.values()) == pytest.approx(expected, abs=1e-5)
    assert results.choice.keeps_base_vectors
    [stage] = results.choice.stages
    assert f"{stage.value:.3f}" in " ".join(results.verdict)  # the score if the model also encodes the documents
    assert embedfit.verify(run, rerun=True).ok


def test_drift_loss_keeps_document_embeddings_close_to_base(query_run, beir_data, bert, tmp_path, monkeypatch):
    monkeypatch.setattr("embedfit.training.objectives.DRIFT_LOSS_WEIGHT", 0)
    embedfit.fit(beir_data.directory, tmp_path, model=bert, **QUERY_OPTIONS)
    texts = list(beir_data.corpus.values())
    base_embeddings = tiny.stock_vectors(bert, texts)

    def compute_similarity_to_base(run):
        return (tiny.stock_vectors(run / "model", texts) * base_embeddings).sum(1).mean()

    assert compute_similarity_to_base(query_run[0]) > compute_similarity_to_base(tmp_path) + 0.05


def test_base_index_is_upgraded_to_query_run_without_reencoding(query_run, beir_data, bert, tmp_path):
    run, results = query_run
    data = beir_data.directory
    embedfit.index(data, tmp_path / "index", model=bert, long="truncate")
    assert embedfit.index(data, tmp_path / "index", model=run).encoded == 0
    added_text = tiny.text(9, 999)
    embedfit.index({"added": added_text}, tmp_path / "index", add=True)
    added_embedding = embedfit.Index(tmp_path / "index").stored.haystack.vectors[-1]
    assert added_embedding == pytest.approx(tiny.stock_vectors(bert, added_text), abs=1e-5)

    embedfit.index(data, tmp_path / "new-index", model=run)
    expected_scores = read_trec_scores(run / "rankings/hybrid.trec")
    queries = {query_id: beir_data.queries[query_id] for query_id, _ in expected_scores}
    ranking = embedfit.Index(tmp_path / "new-index").rank(queries)
    assert [row[3] for row in ranking] == pytest.approx(list(expected_scores.values()), abs=1e-4)

    evaluation = embedfit.evaluate(data, model=run, out=tmp_path / "evaluation")
    assert evaluation.systems[0].measures == pytest.approx(results["hybrid"].measures)
    assert embedfit.verify(tmp_path / "evaluation", rerun=True).ok


def test_query_run_rejects_modified_base_model(beir_data, bert, tmp_path):
    base_model = shutil.copytree(bert, tmp_path / "base")
    embedfit.fit(beir_data.directory, tmp_path / "run", model=base_model, method="query", lr=5e-3, epochs=3)
    tiny.edit_json(base_model / "config.json", layer_norm_eps=1e-3)
    with pytest.raises(EmbedfitError, match="has changed since"):
        embedfit.index(beir_data.directory, tmp_path / "index", model=tmp_path / "run")


def test_default_runs_query_stage_first_and_reports_saved_model(two_stage_run, beir_data):
    run, results = two_stage_run
    assert [stage.method for stage in results.choice.stages] == ["query", "full"]
    assert results.choice.value == max(stage.value for stage in results.choice.stages)
    steps = [json.loads(line)["step"] for line in (run / "history.jsonl").read_text().splitlines()]
    assert steps == list(range(1, results.choice.steps + 1))
    evaluation = embedfit.evaluate(beir_data.directory, model=run / "model")
    assert evaluation.systems[0].measures == pytest.approx(results["fitted"].measures, abs=1e-5)


def test_two_stage_run_resumes_to_identical_weights(two_stage_run, beir_data, bert, tmp_path):
    for epoch in (2, 1):  # pause in the first stage, and then in the second
        assert embedfit.fit(beir_data.directory, tmp_path, model=bert, lr=3e-3, stop_after_epoch=epoch) is None
    embedfit.fit(beir_data.directory, tmp_path, model=bert, lr=3e-3)
    np.testing.assert_equal(tiny.weights_of(tmp_path), tiny.weights_of(two_stage_run[0]))


def test_expensive_main_stage_is_skipped_if_gain_is_only_memorization(beir_data, bert, tmp_path, monkeypatch):
    monkeypatch.setattr("embedfit.training.plan._CHEAP_BUDGET_FRACTION", 0)
    results = embedfit.fit(beir_data.directory, tmp_path, model=bert, lr=3e-3)
    assert [stage.method for stage in results.choice.stages] == ["query"]
    assert not results.choice.keeps_base_vectors
    evaluation = embedfit.evaluate(beir_data.directory, model=tmp_path / "model")
    assert evaluation.systems[0].measures == pytest.approx(results["fitted"].measures, abs=1e-5)


def test_gain_is_significant_only_above_noise_and_with_enough_queries():
    noise = np.tile([0.3, -0.3], 50)
    assert _has_significant_gain(noise + 0.06)
    assert not _has_significant_gain(noise + 0.04)
    assert not _has_significant_gain(np.full(3, 0.5))
