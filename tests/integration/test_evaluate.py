"""`evaluate` agrees with reference implementations and published scores."""

import json
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
import tiny
from scipy import stats
from scipy.special import softmax

import embedfit
from embedfit import Encoder


def test_query_does_not_retrieve_itself(tmp_path):
    corpus = {"x": {"title": "Cars", "text": "ban cars"}, "y": "keep cars"}
    data = tiny.write_beir(tmp_path, corpus, {"x": "ban cars"}, test=[("x", "y", 1)])
    results = embedfit.evaluate(data, [tiny.MINILM, "bm25"], measure="nDCG@1")
    assert [system.measures["nDCG@1"] for system in results.systems] == [1, 1]


@pytest.mark.parametrize("query", ["keep cars", "ban cars"], ids=["different text", "same text"])
def test_relevant_document_with_the_query_id_is_not_excluded(tmp_path, query):
    data = tiny.write_beir(tmp_path, {"x": "ban cars", "y": "other"}, {"x": query}, test=[("x", "x", 1)])
    assert embedfit.evaluate(data, "bm25", measure="RR").systems[0].measures["RR"] == 1


def test_self_match_is_detected_by_text_without_ids(bert):
    data = [("ban cars", "keep cars"), ("Keep  cars", "ban cars")]
    assert embedfit.evaluate(data, bert, measure="RR").systems[0].measures["RR"] == 1


@pytest.mark.parametrize(
    ("question", "expects_warning"), [("梅雨はどの季節に来ますか", True), ("When does the rain come?", False)]
)
def test_unknown_tokens_log_a_warning(caplog, question, expects_warning):
    embedfit.evaluate([(question, "In June."), ("Why?", "Because.")], tiny.MINILM)
    assert ("Choose a --model for its language" in caplog.text) == expects_warning


def test_identical_documents_tie_exactly(bert, tmp_path):
    corpus = {f"d{index:03}": tiny.text(9, index % 150) for index in range(300)}
    data = tiny.write_beir(tmp_path, corpus, {"q": tiny.text(9, 7)}, test=[("q", "d007", 1)])
    system = embedfit.evaluate(data, bert, measure="RR").systems[0]
    assert (system.measures["RR"], system.tied_queries) == (0.5, ["q"])


def test_nll_matches_softmax_and_missing_document_scores_zero(bert, tmp_path):
    corpus = {f"d{index}": tiny.text(6, index) for index in range(9)}
    queries = {"q": tiny.text(3, 20), "r": "bala"}
    data = tiny.write_beir(tmp_path, corpus, queries, test=[("q", "d1", 1), ("q", "d2", 2), ("r", "missing", 1)])
    system = embedfit.evaluate(data, bert).systems[0]
    encoder = Encoder(bert)
    probabilities = softmax(encoder.encode(corpus.values()) @ encoder.encode(queries["q"]) / 0.05)
    assert system.measures["NLL"] == pytest.approx(-np.log(probabilities[1:3].sum()), abs=1e-4)
    assert system.per_query["r"] == {"nDCG@10": 0, "RR@10": 0, "R@10": 0, "R@100": 0}


def test_spearman_on_graded_pairs_matches_scipy(bert):
    rows = [(tiny.text(5, index % 25), tiny.text(5, 100 + index), index % 7 / 2) for index in range(40)]
    results = embedfit.evaluate(rows, ["bm25", bert])
    encoder = Encoder(bert)
    queries, documents, labels = zip(*rows, strict=True)
    expected = stats.spearmanr((encoder.encode(queries) * encoder.encode(documents)).sum(1), labels).statistic
    assert results[bert].measures == {"Spearman": pytest.approx(expected, abs=1e-9)}
    [comparison] = results.comparisons
    assert comparison.interval[0] < comparison.difference < comparison.interval[1]


@pytest.mark.parametrize("layout", ["table", "classes"])
def test_saved_rankings_score_the_same_in_pytrec_eval(cli, bert, task, tmp_path, layout):
    if layout == "classes":
        task = tiny.write_csv(
            tmp_path / "t.csv", [{"text": tiny.text(4, index), "intent": index % 5} for index in range(40)]
        )
    flags = ["--model", bert, "--model", "bm25", "-m", "nDCG@10"]
    status, stdout, _ = cli("evaluate", task, *flags, "--out", tmp_path / "run", "--json")
    results = json.loads(stdout)
    assert status == 0
    assert results == json.loads((tmp_path / "run" / "results.json").read_text())
    assert [system["name"] for system in results["systems"]] == [Path(bert).name, "bm25"]
    qrels = {}
    for line in (tmp_path / "run" / "qrels.tsv").read_text().splitlines()[1:]:
        query_id, document_id, grade = line.split("\t")
        qrels.setdefault(query_id, {})[document_id] = int(grade)
    [path] = (tmp_path / "run" / "rankings").glob("bert*.trec")
    with path.open() as file:
        expected = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut_10"}).evaluate(pytrec_eval.parse_run(file))
    actual = {query_id: scores["nDCG@10"] for query_id, scores in results["systems"][0]["per_query"].items()}
    assert actual == pytest.approx({query_id: scores["ndcg_cut_10"] for query_id, scores in expected.items()}, abs=1e-9)


@pytest.mark.parametrize(
    "pairs",
    [
        {"किताब": "यह किताब नई है", "कातिब": "वह कातिब पुराना है"},
        {"학교": "학교에서 공부합니다", "병원": "병원은 멉니다"},
        {"茶": "我每天喝茶", "猫": "他家有一只猫"},
        {"ข้าว": "ฉันชอบกินข้าวผัด", "แมว": "เขาเลี้ยงแมวสองตัว"},
        {"Haus": "Die Häuser in der Stadt sind alt", "Kind": "Wir spielen mit den Kindern und der Katze"},
        {"книга": "Он читал эти книги и не спал", "город": "Мы были в городах и на море"},
    ],
    ids=["hindi", "korean", "chinese", "thai", "german", "russian"],
)
def test_bm25_matches_inflected_and_unsegmented_words(pairs):
    results = embedfit.evaluate([{"query": query, "document": text} for query, text in pairs.items()], model="bm25")
    assert results["bm25"].measures["nDCG@10"] == 1
    assert not results["bm25"].tied_queries


def test_bm25_matches_published_score_on_scifact(public):
    system = embedfit.evaluate(public / "scifact.zip", "bm25").systems[0]
    assert system.measures["nDCG@10"] == pytest.approx(0.68736, abs=0.002)
    assert (system.slices["seen"]["queries"], system.slices["unseen"]["queries"]) == (196, 104)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "long", "expected"),
    [
        ("scifact", "truncate", {"nDCG@10": 0.64508}),
        ("arguana", "truncate", {"nDCG@10": 0.50167}),
        ("arguana", "mean", {"nDCG@10": 0.4911, "NLL": 3.1172}),
    ],
)
def test_minilm_matches_published_scores(public, name, long, expected):
    measures = embedfit.evaluate(public / f"{name}.zip", long=long, measure=list(expected)).systems[0].measures
    assert measures == pytest.approx(expected, abs=5e-5)
