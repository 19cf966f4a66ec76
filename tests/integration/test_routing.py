"""`--task route`: a message gets the class of its nearest training example, or is rejected as out of scope."""

import json
from random import Random

import numpy as np
import pytest
import tiny
from sentence_transformers import SentenceTransformer

import embedfit
from embedfit import InputError
from embedfit.metrics.measures import Qrels
from embedfit.metrics.ranking import Hits, Ranking
from embedfit.metrics.routing import choose_threshold


def make_messages(seed, count_per_class):
    rng = Random(seed)
    return [
        {"text": " ".join([tiny.WORDS[label]] * 2 + rng.sample(tiny.WORDS[100:], 4)), "intent": f"intent {label}"}
        for label in range(6)
        for _ in range(count_per_class)
    ]


TRAIN = make_messages(0, 20)
TEST = make_messages(1, 8)
OUT_OF_SCOPE = [{"text": " ".join(Random(seed).sample(tiny.WORDS[50:], 6)), "intent": "other"} for seed in range(10)]


def predict_with_sentence_transformers(model_path, messages):
    """Return the class and the cosine similarity of each message's nearest training example."""
    model = SentenceTransformer(str(model_path), device="cpu")
    message_embeddings = model.encode([row["text"] for row in messages], normalize_embeddings=True)
    example_embeddings = model.encode([row["text"] for row in TRAIN], normalize_embeddings=True)
    cosines = message_embeddings @ example_embeddings.T
    return [TRAIN[index]["intent"] for index in cosines.argmax(1)], cosines.max(1)


def compute_test_accuracy(predictions):
    return np.mean([prediction == row["intent"] for prediction, row in zip(predictions, TEST, strict=True)])


@pytest.fixture(scope="module")
def base_accuracy(bert):
    predictions, _ = predict_with_sentence_transformers(bert, TEST)
    return compute_test_accuracy(predictions)


@pytest.fixture(scope="module")
def routing_run(bert, tmp_path_factory):
    """A run's path and results."""
    directory = tmp_path_factory.mktemp("routing")
    train_path = tiny.write_csv(directory / "0.csv", TRAIN)
    test_path = tiny.write_csv(directory / "1.csv", TEST + OUT_OF_SCOPE)
    results = embedfit.fit(train_path, directory / "run", test=test_path, none="other", model=bert, lr=5e-3, epochs=4)
    return directory / "run", results


def test_accuracy_equals_nearest_neighbor_accuracy(bert, base_accuracy, tmp_path):
    [system] = embedfit.evaluate(TRAIN, test=TEST + OUT_OF_SCOPE, model=bert, out=tmp_path).systems
    assert next(iter(system.measures.items())) == ("Accuracy", pytest.approx(base_accuracy))
    error_count = round((1 - base_accuracy) * len(TEST))
    assert 0 < sum(confusion.messages for confusion in system.confusions) <= error_count
    assert "true class" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("respell", [str.upper, "{}.".format])
def test_spelling_variants_are_one_class(bert, base_accuracy, respell, tmp_path):
    def apply_variant(rows):
        return [{**row, "intent": respell(row["intent"])} if number % 2 else row for number, row in enumerate(rows)]

    [system] = embedfit.evaluate(apply_variant(TRAIN), test=apply_variant(TEST), model=bert).systems
    assert system.measures["Accuracy"] == pytest.approx(base_accuracy)
    embedfit.index(tiny.write_csv(tmp_path / "intents.csv", apply_variant(TRAIN)), tmp_path / "index", model=bert)
    hits = embedfit.search(tmp_path / "index", TEST[0]["text"], top=20)
    assert sorted(hit.id for hit in hits) == [f"intent {label}" for label in range(6)]


def test_fit_reports_true_and_false_rejections(routing_run, bert, base_accuracy):
    run_path, results = routing_run
    assert results["base"].measures["Accuracy"] == pytest.approx(base_accuracy)
    predictions, cosines = predict_with_sentence_transformers(run_path / "model", TEST + OUT_OF_SCOPE)
    assert results["fitted"].measures["Accuracy"] == pytest.approx(compute_test_accuracy(predictions[: len(TEST)]))
    rejections = results["fitted"].refusals
    is_rejected = cosines < rejections.threshold
    assert rejections.wrongly == is_rejected[: len(TEST)].sum()
    assert rejections.rightly == is_rejected[len(TEST) :].sum()
    assert rejections.rightly / rejections.out_of_scope > rejections.wrongly / len(TEST)
    assert json.loads((run_path / "model/embedfit.json").read_text())["routes"]["threshold"] == rejections.threshold
    assert embedfit.verify(run_path, rerun=True, model=bert).ok


def test_threshold_does_not_depend_on_test_split(routing_run, bert, tmp_path):
    _, expected_results = routing_run
    results = embedfit.fit(TRAIN, tmp_path / "run", test=make_messages(2, 3), model=bert, lr=5e-3, epochs=4)
    assert results["fitted"].refusals.threshold == pytest.approx(expected_results["fitted"].refusals.threshold)


def test_false_rejection_limit_applies_only_without_real_out_of_scope_messages():
    top_scores = np.linspace(0.5, 0.99, 200)
    rows = np.arange(len(top_scores))
    hits = Hits(rows.repeat(2), np.tile([0, 1], len(rows)), np.stack([top_scores, top_scores - 0.2], 1).ravel())
    ranking = Ranking([str(row) for row in rows], ["correct", "incorrect"], hits)
    qrels = Qrels({str(row): {"correct": 1} for row in rows})
    assert 0.49 < choose_threshold(ranking, qrels, []) <= top_scores[10]
    assert choose_threshold(ranking, qrels, [0.7] * 20) == pytest.approx(0.7, abs=0.005)


def test_search_returns_class_or_rejects_message(routing_run, cli, tmp_path):
    run_path, results = routing_run
    embedfit.index(TRAIN + OUT_OF_SCOPE[:2], tmp_path / "index", model=run_path / "model")
    index = embedfit.Index(tmp_path / "index")
    messages = TEST + OUT_OF_SCOPE
    predictions, cosines = predict_with_sentence_transformers(run_path / "model", messages)
    threshold = results["fitted"].refusals.threshold
    expected_ids = [[name] if cosine >= threshold else [] for name, cosine in zip(predictions, cosines, strict=True)]
    assert [[hit.id for hit in index.search(row["text"], top=1)] for row in messages] == expected_ids
    rejected_text = messages[expected_ids.index([])]["text"]
    assert "no answer" in cli("search", tmp_path / "index", rejected_text)[1]


def test_symmetric_evaluation_uses_messages_as_corpus():
    results = embedfit.evaluate(TEST, model="bm25", symmetric=True)
    assert results.documents == len(TEST)
    assert results.protocol.measure[0] == "nDCG@10"


def test_unknown_out_of_scope_class_is_rejected():
    with pytest.raises(InputError, match="'oos'"):
        embedfit.evaluate(TRAIN, test=TEST, none="oos", model="bm25")


def test_routing_without_class_column_is_rejected(task):
    with pytest.raises(InputError, match="class"):
        embedfit.evaluate(task, task="route", model="bm25")


def test_index_reproduces_ranking_of_routing_hybrid(bert, tmp_path):
    """Only the characters of a code, which the model cannot tokenize, determine the class."""

    def make_coded_messages(seed, count_per_class):
        rng = Random(seed)
        return [
            {"text": f"{tiny.text(4, rng.random())} ßø{letter * 3}{rng.randrange(999)}", "intent": letter}
            for letter in "αβγδ"
            for _ in range(count_per_class)
        ]

    train = make_coded_messages(0, 15)
    validation = make_coded_messages(1, 15)
    test = make_coded_messages(2, 10)
    results = embedfit.fit(train, tmp_path / "run", validation=validation, test=test, model=bert, epochs=1)
    assert results["hybrid"].measures["Accuracy"] > 0.9
    assert results["fitted"].measures["Accuracy"] < 0.6
    embedfit.index(train + validation, tmp_path / "index", model=tmp_path / "run")
    index = embedfit.Index(tmp_path / "index", threshold=-1)
    expected_rows = [line.split() for line in (tmp_path / "run/rankings/hybrid.trec").read_text("utf-8").splitlines()]
    rows = list(index.rank({f"q{number}": message["text"] for number, message in enumerate(test, 1)}))
    assert [row[1] for row in rows] == [row[2] for row in expected_rows]
    assert [row[3] for row in rows] == pytest.approx([float(row[4]) for row in expected_rows], abs=1e-3)
