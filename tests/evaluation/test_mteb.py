"""`mteb` runs every task type, and agrees with `evaluate` and with MTEB's own model wrapper."""

import json
import shutil

import pytest
import tiny

import embedfit

TEXTS = [f"{tiny.WORDS[index % 3]} {tiny.WORDS[index % 3]} {tiny.text(1, index)}" for index in range(30)]
LABELS = [index % 3 for index in range(30)]


def create_mteb_task(name, rows):
    """Return the MTEB task `name` with `rows` as its data, so that nothing is downloaded."""
    import datasets
    import mteb

    task = mteb.get_task(name)
    task.filter_eval_splits(task.eval_splits[:1])
    task.hf_subsets = task.hf_subsets[:1]
    table = rows if "corpus" in rows else datasets.Dataset.from_dict(rows)
    splits = {"train": table, task.eval_splits[0]: table}
    task.dataset = {task.hf_subsets[0]: splits}
    task.data_loaded = True
    return task


@pytest.mark.slow
def test_all_seven_task_types_run_on_local_rows(bert):
    import datasets

    texts = datasets.Dataset.from_dict({"id": list(map(str, range(30))), "text": TEXTS})
    retrieval_rows = {
        "corpus": texts,
        "queries": texts,
        "relevant_docs": {str(index): {str(index): 1} for index in range(30)},
    }
    pair_rows = {"sentence1": TEXTS, "sentence2": TEXTS[:15] + TEXTS[14:29]}
    rows_by_task = {
        "Banking77Classification": {"text": TEXTS, "label": LABELS},
        "TwentyNewsgroupsClustering.v2": {"sentences": TEXTS, "labels": LABELS},
        "TwitterSemEval2015": {**pair_rows, "labels": [1] * 15 + [0] * 15},
        "AskUbuntuDupQuestions": {
            **retrieval_rows,
            "top_ranked": {str(index): [str(index), str((index + 1) % 30)] for index in range(30)},
        },
        "BornholmBitextMining": {"sentence1": TEXTS, "sentence2": TEXTS},
        "SciFact": {**retrieval_rows, "top_ranked": None},
        "STSBenchmark": {**pair_rows, "score": [5.0] * 15 + [1.0] * 15},
    }
    tasks = [create_mteb_task(name, rows) for name, rows in rows_by_task.items()]
    clustering_task = tasks[1]
    clustering_task.max_fraction_of_documents_to_embed = None
    clustering_task.max_documents_per_cluster = 60
    scores = embedfit.mteb(bert, tasks)
    assert len(scores.types) == 7
    assert min(scores.types.values()) > 0.3, scores.types


def test_retrieval_matches_evaluate_and_replaced_model_is_rescored(cli, bert, fitted, task, tmp_path):
    scores = []
    for source in (bert, fitted / "model"):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        shutil.copytree(source, tmp_path / "model")
        output = cli("mteb", tmp_path / "model", "--data", task, "--keep-trained", "--json")[1]
        scores.append(json.loads(output)["types"]["Retrieval"])
        expected = embedfit.evaluate(task, source, keep_trained=True).systems[0].measures["nDCG@10"]
        assert scores[-1] == pytest.approx(expected, abs=1e-4)
    assert scores[1] > scores[0] + 0.1


def test_texts_with_classes_become_a_classification_task(bert):
    rows = [{"text": text, "intent": label} for text, label in zip(TEXTS, LABELS, strict=True)]
    assert embedfit.mteb(bert, data=[{"train": rows, "test": rows}]).types["Classification"] > 0.5


def test_unknown_task_name_is_an_input_error(cli, bert):
    assert cli("mteb", bert, "--task", "NoSuchTask")[0] == 2


@pytest.mark.slow
def test_minilm_matches_published_score_on_sts_benchmark(public):
    scores = embedfit.mteb(tiny.MINILM, data=[public / "stsb" / "sts-test.csv"], columns="query=6,document=7,label=5")
    assert scores.types["STS"] == pytest.approx(0.8203, abs=5e-5)


def test_local_data_excludes_trained_queries(fitted, task):
    expected = embedfit.evaluate(task, fitted / "model")
    assert expected.left_out > 0
    assert embedfit.mteb(fitted / "model", data=[task]).mean == pytest.approx(
        expected.systems[0].measures["nDCG@10"], abs=1e-4
    )


@pytest.mark.parametrize("prompts", [{"query": "bala ", "document": "kemo "}, {"document": "kemo ", "STS": "bala "}])
def test_prompts_and_truncation_match_mteb_with_sentence_transformers(models, prompts):
    import mteb
    from sentence_transformers import SentenceTransformer

    model = models("bert", prompts=prompts)
    rows = {
        "sentence1": [tiny.text(3 + 7 * number, number) for number in range(30)],
        "sentence2": [tiny.text(4, 100 + number) for number in range(30)],
        "score": [number * 7 % 30 / 6 for number in range(30)],
    }
    reference = mteb.evaluate(
        SentenceTransformer(model), create_mteb_task("STSBenchmark", rows), cache=None, co2_tracker=False
    )
    expected = reference.task_results[0].get_score()
    assert embedfit.mteb(model, create_mteb_task("STSBenchmark", rows)).mean == pytest.approx(expected, abs=1e-6)
    assert embedfit.mteb(model, create_mteb_task("STSBenchmark", rows), long="mean").mean != pytest.approx(
        expected, abs=1e-6
    )


def test_named_task_is_scored_on_one_split():
    import mteb

    from embedfit.evaluation.mteb import get_named_tasks, select_test_split

    assert list(mteb.get_task("MassiveIntentClassification").eval_splits) == ["validation", "test"]
    assert get_named_tasks("MassiveIntentClassification")[0].eval_splits == ["test"]
    assert get_named_tasks("MSMARCO")[0].eval_splits == ["dev"]
    filtered = mteb.get_task("MassiveIntentClassification", eval_splits=["validation"])
    assert list(select_test_split(filtered).eval_splits) == ["validation"]
