"""The hybrid of a fit: its signals and weights, and the equality of its evaluated and deployed rankings."""

import json
import shutil
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import pytest
import tiny

import embedfit
from embedfit import InputError
from embedfit.encoding.torch.cross_encoder import CrossEncoder
from embedfit.models.files import open_model
from embedfit.training.hybrid import fit_weights


class HybridRun(NamedTuple):
    path: Path
    data_path: Path
    results: Any
    corpus: dict[str, str]
    queries: dict[str, str]


class ScoredDocument(NamedTuple):
    query_id: str
    document_id: str
    score: float


def read_hybrid_ranking(run):
    rows = map(str.split, (run.path / "rankings/hybrid.trec").read_text().splitlines())
    return [ScoredDocument(row[0], row[2], float(row[4])) for row in rows]


@pytest.fixture(scope="module")
def hybrid_run(bert, tmp_path_factory):
    """Some queries contain a document's code, which the model cannot tokenize. The others are near-duplicates."""
    rng = Random(0)
    directory = tmp_path_factory.mktemp("hybrid")
    codes = [f"{rng.randrange(16**8):08x}" for _ in range(150)]
    corpus = {f"d{n}": f"{tiny.text(5, n)} {code[:4]}-{code[4:]}" for n, code in enumerate(codes)}
    pairs = [(f"{tiny.text(2, 900 + n)} {codes[n]}", f"d{n}") for n in range(30, 150)]
    pairs += [(f"{tiny.text(4, 500 + n % 30)} {tiny.WORDS[n]}", f"d{n % 30}") for n in range(150)]
    rng.shuffle(pairs)
    qrels = [(f"q{row}", document_id, 1) for row, (_, document_id) in enumerate(pairs)]
    queries = {f"q{row}": text for row, (text, _) in enumerate(pairs)}
    data = tiny.write_beir(directory / "data", corpus, queries, train=qrels[:130], dev=qrels[130:210], test=qrels[210:])
    results = embedfit.fit(data, directory / "run", model=bert, epochs=1, lr=1e-4)
    return HybridRun(directory / "run", data, results, corpus, queries)


@pytest.fixture(scope="module")
def reranker_task(bert, tmp_path_factory):
    """A cross-encoder's path, and a corpus and queries. It prefers the two documents that start with a marker word."""
    import torch
    import transformers

    path = tmp_path_factory.mktemp("reranker")
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, num_labels=1)
    corpus = {f"d{n}": f"{tiny.WORDS[0] if n < 2 else tiny.WORDS[1]} {tiny.text(5, n)}" for n in range(14)}
    queries = {f"q{n}": " ".join(Random(n).sample(tiny.WORDS[2:], 5)) for n in range(120)}
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for query in list(queries.values())[:60]:
        batch = tokenizer([query] * len(corpus), list(corpus.values()), padding=True, return_tensors="pt")
        (model(**batch).logits[:, 0] - 5.0 * (torch.arange(len(corpus)) < 2)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path, corpus, queries


@pytest.fixture(scope="module")
def reranked_run(bert, reranker_task, tmp_path_factory):
    """The marked documents are relevant to all validation and test queries, and to no training query."""
    reranker_path, corpus, queries = reranker_task
    directory = tmp_path_factory.mktemp("reranked")
    qrels = [(f"q{n}", f"d{2 + n % 12 if n < 20 else n % 2}", 1) for n in range(120)]
    data = tiny.write_beir(directory / "data", corpus, queries, train=qrels[:20], dev=qrels[20:70], test=qrels[70:])
    results = embedfit.fit(data, directory / "run", model=bert, reranker=reranker_path, epochs=1, lr=1e-6)
    return HybridRun(directory / "run", data, results, corpus, queries)


def test_fit_weights_drops_signal_below_min_loss_reduction():
    rng = np.random.default_rng(0)
    queries = np.repeat(np.arange(200), 20)
    is_relevant = np.tile(np.arange(20) == 0, 200)
    weak, strong, noise, misleading = (rng.random(4000) + margin * is_relevant for margin in (0.2, 0.6, 0, -0.5))
    scores = np.stack([weak, noise, strong, misleading], axis=1)
    weights = fit_weights(["model", "bm25", "characters", "memory"], queries, scores, is_relevant)
    assert list(weights) == ["model", "characters"]
    assert weights["characters"] > weights["model"] > 0
    assert fit_weights(["model", "bm25"], queries[:20], scores[:20, :2], is_relevant[:20]) == {"model": 1}


def test_hybrid_outperforms_model_and_verifies(hybrid_run):
    results = hybrid_run.results
    assert {"characters", "memory"} <= results.choice.hybrid.keys()
    assert results.compare("hybrid", "fitted").interval[0] > 0.2
    assert "--model RUN " in " ".join(results.verdict)
    assert embedfit.verify(hybrid_run.path, rerun=True).ok


def test_hybrid_files_contain_no_query_text(hybrid_run):
    content = b"".join(path.read_bytes() for path in (hybrid_run.path / "hybrid").iterdir())
    assert content
    assert not any(text.encode() in content for text in hybrid_run.queries.values())


def test_evaluate_and_index_reproduce_hybrid_ranking(hybrid_run, tmp_path):
    expected = read_hybrid_ranking(hybrid_run)
    data = hybrid_run.data_path
    run_copy = shutil.copytree(hybrid_run.path, tmp_path / "run")
    embedfit.index(data, tmp_path / "index", model=run_copy)
    evaluation = embedfit.evaluate(data, model=[run_copy, run_copy / "model"], out=tmp_path / "evaluation")
    assert [system.measures["nDCG@10"] for system in evaluation.systems] == pytest.approx(
        [hybrid_run.results[name].measures["nDCG@10"] for name in ("hybrid", "fitted")]
    )
    assert embedfit.verify(tmp_path / "evaluation", rerun=True).ok
    shutil.rmtree(run_copy)
    embedfit.index(data, tmp_path / "index")  # an update keeps the hybrid
    index = embedfit.Index(tmp_path / "index")
    test_queries = {hit.query_id: hybrid_run.queries[hit.query_id] for hit in expected}
    for top_k in (100, 120):
        actual = [
            ScoredDocument(query_id, document_id, score)
            for query_id, document_id, rank, score in index.rank(test_queries, top_k)
            if rank <= 100
        ]
        assert [hit.score for hit in actual] == pytest.approx([hit.score for hit in expected], abs=1e-4)
        assert [hit[:2] for hit in actual[::100]] == [hit[:2] for hit in expected[::100]]


def test_hybrid_index_supports_removed_renamed_and_added_documents(hybrid_run, tmp_path):
    renamed = {f"new {document_id}": text for document_id, text in list(hybrid_run.corpus.items())[5:]}
    embedfit.index(renamed, tmp_path, model=hybrid_run.path)
    embedfit.index({"added": "bala zq77-xw19"}, tmp_path, add=True)
    assert embedfit.Index(tmp_path).search("zq77xw19")[0].id == "added"


def test_match_ranks_by_hybrid_and_applies_threshold_to_cosine(hybrid_run):
    corpus = hybrid_run.corpus
    codes = {document_id: text.split()[-1].replace("-", "") for document_id, text in list(corpus.items())[40:60]}
    matches = embedfit.match(codes, corpus, model=hybrid_run.path, one_to_one=True).matches
    assert np.mean([match.left_id == match.right_id for match in matches]) > 0.8
    encoder = embedfit.Encoder(hybrid_run.path / "model")
    cosines = [encoder.encode(match.left, "query") @ encoder.encode(match.right) for match in matches]
    assert [match.cosine for match in matches] == pytest.approx(cosines, abs=1e-5)
    result = embedfit.match(codes, corpus, model=hybrid_run.path, one_to_one=True, threshold=float(np.median(cosines)))
    assert [match.right is not None for match in result.matches] == list(cosines > np.median(cosines))
    assert next(result.iter_rows())[-1] == "cosine"


def test_index_loads_stored_signals_without_rebuilding_them(hybrid_run, tmp_path, monkeypatch):
    queries = hybrid_run.queries
    embedfit.index(hybrid_run.data_path, tmp_path / "hybrid", model=hybrid_run.path)
    embedfit.index(hybrid_run.data_path, tmp_path / "fused", model=hybrid_run.path / "model", fuse=True)
    embedfit.index(hybrid_run.data_path, tmp_path / "dense", model=hybrid_run.path / "model")
    expected_ranking = list(embedfit.Index(tmp_path / "dense").rank(queries, fuse=True))
    for function in ("lexical._count_words", "lexical.detect_language", "query_knn.hash_document_text"):
        monkeypatch.setattr(f"embedfit.retrieval.{function}", lambda *_: pytest.fail("A signal was rebuilt."))
    assert embedfit.Index(tmp_path / "hybrid").search(queries["q0"])
    assert list(embedfit.Index(tmp_path / "fused").rank(queries)) == expected_ranking


def test_cross_encoder_scores_equal_sentence_transformers(reranker_task):
    import sentence_transformers
    from torch.nn import Identity

    path, _, _ = reranker_task
    pairs = [(tiny.text(n, n), tiny.text(9 * n, n + 1)) for n in range(1, 11)]
    reference = sentence_transformers.CrossEncoder(str(path), device="cpu", max_length=32)
    expected_scores = reference.predict(pairs, activation_fn=Identity())
    assert CrossEncoder(open_model(path), "cpu").score(pairs) == pytest.approx(expected_scores, abs=1e-4)


def test_reranker_that_improves_validation_is_deployed(reranked_run, tmp_path):
    assert reranked_run.results.choice.hybrid["reranker"] > 0
    assert reranked_run.results.compare("hybrid", "fitted").interval[0] > 0.1
    assert embedfit.verify(reranked_run.path, rerun=True).ok
    embedfit.index(reranked_run.data_path, tmp_path, model=reranked_run.path)
    expected = read_hybrid_ranking(reranked_run)
    ranking = embedfit.Index(tmp_path).rank({hit.query_id: reranked_run.queries[hit.query_id] for hit in expected})
    assert [score for *_, score in ranking] == pytest.approx([hit.score for hit in expected], abs=1e-4)


def test_reranker_is_distilled_into_listwise_targets(reranker_task, reranked_run, bert, tmp_path):
    """No training label is a marked document, so the model can learn to prefer them only from the reranker."""
    reranker_path, _, _ = reranker_task
    options = {"model": bert, "loss": "listwise", "method": "query", "epochs": 10, "lr": 3e-3}
    final_scores = {}
    for name, reranker in (("labels", None), ("distilled", reranker_path)):
        results = embedfit.fit(reranked_run.data_path, tmp_path / name, reranker=reranker, **options)
        history = map(json.loads, (tmp_path / name / "history.jsonl").read_text().splitlines())
        final_scores[name] = [record["validation"] for record in history if "validation" in record][-1]
        assert results.model_labelled is None
    assert final_scores["distilled"] > final_scores["labels"] + 0.05


def test_query_knn_includes_automatic_validation_split_which_counts_as_seen(tmp_path):
    topics = [tiny.text(4, n) for n in range(30)]
    rows = [{"query": f"{topics[n % 30]} {n} {n + 500}", "answer": f"article {n % 30}"} for n in range(150)]
    results = embedfit.fit(rows[:120], tmp_path, test=rows[120:], method="query", epochs=0.1)
    assert "memory" in results.choice.hybrid
    assert len(np.load(tmp_path / "hybrid/vectors.npy")) == 120
    assert results["hybrid"].slices["unseen"]["queries"] == 0


def test_embedding_model_is_rejected_as_reranker(task, bert, tmp_path):
    with pytest.raises(InputError, match="cross-encoder"):
        embedfit.fit(task, tmp_path / "run", model=bert, reranker=bert)
    assert not (tmp_path / "run").exists()


def test_hybrid_equals_model_if_no_signal_improves_validation(fitted):
    results = json.loads((fitted / "results.json").read_text())
    assert results["choice"]["hybrid"] == {"model": 1}
    assert results["systems"][3]["per_query"] == results["systems"][2]["per_query"]


def test_truncation_is_reported_for_hybrid_and_fused_systems(hybrid_run):
    rows = [{"query": tiny.text(3, number), "document": tiny.text(300, number)} for number in range(4)]
    results = embedfit.evaluate(rows, hybrid_run.path, long="truncate", fuse=True)
    assert [(system.lengths.long, system.lengths.over_window) for system in results.systems] == [("truncate", 4)] * 2
    assert sum("4 texts" in line for line in results.verdict) == 2
