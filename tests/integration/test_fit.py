"""The `fit` command."""

import json
import shutil
import tomllib

import filelock
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from tiny import TEXTS, stock_vectors, weights_of

import embedfit
from embedfit import EmbedfitError, Encoder
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.utils.errors import InputError
from embedfit.utils.files import hash_file


def read_results(run):
    return json.loads((run / "results.json").read_text())


def read_history(run):
    return [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]


def read_recipe(run):
    return tomllib.loads((run / "recipe.toml").read_text())


def hash_files(directory):
    return {path: hash_file(path) for path in directory.rglob("*") if path.is_file()}


def test_run_directory_contains_expected_files(fitted):
    assert {path.name for path in fitted.iterdir()} == {
        "audit.json",
        "checkpoint",
        "history.jsonl",
        "hybrid",
        "model",
        "per-query.csv",
        "qrels.tsv",
        "rankings",
        "receipt.json",
        "recipe.toml",
        "report.html",
        "results.json",
        "test",
        "used-queries.json",
    }


def test_results_report_improvement_over_base_model(fitted):
    results = read_results(fitted)
    assert [system["name"] for system in results["systems"]] == ["bm25", "base", "fitted", "hybrid"]
    comparison = results["comparisons"][0]
    assert (comparison["system"], comparison["baseline"], comparison["measure"]) == ("fitted", "base", "nDCG@10")
    assert comparison["interval"][0] > 0.1
    assert results["verdict"][1] == "Deploy the fine-tuned model: RUN/model"
    assert results["verdict"][2].startswith("The fine-tuned model is better than the base")
    assert f"Measured on {results['queries']} test queries over 16 documents." in results["verdict"]
    assert any(line.startswith("Too few test queries") for line in results["verdict"])


def test_history_records_every_step_with_warmup_and_linear_decay(fitted):
    history = read_history(fitted)
    assert [record["step"] for record in history] == list(range(1, 43))
    learning_rates = [record["lr"] for record in history]
    assert learning_rates[0] < learning_rates[4] == 5e-3 > learning_rates[20] > learning_rates[-1] > 0


def test_saved_model_loads_in_sentence_transformers_with_training_prompts(prompted, bert):
    encoder = Encoder(prompted / "model", long="truncate")
    assert encoder.prompts == {"query": "query: ", "document": "passage: "}
    for role in encoder.prompts:
        assert_allclose(encoder.encode(TEXTS, role), stock_vectors(prompted / "model", TEXTS, role), atol=1e-5)
    assert abs(encoder.encode(TEXTS) - Encoder(bert, document_prompt="passage: ").encode(TEXTS)).max() > 0.01
    assert "`task.csv`" in (prompted / "model" / "README.md").read_text()


def test_base_model_pooling_dense_layers_and_prompts_are_preserved(models, task, tmp_path):
    model = models("mpnet", pooling="cls", dense=True, prompts={"query": "bala: "})
    assert embedfit.fit(task, tmp_path, model=model, lr=3e-3, epochs=3).choice.step
    encoder = Encoder(tmp_path / "model", long="truncate")
    assert encoder.prompts == {"query": "bala: ", "document": ""}
    assert encoder.dimension == 24
    assert_allclose(encoder.encode(TEXTS, "query"), stock_vectors(tmp_path / "model", TEXTS, "query"), atol=1e-5)


def test_stored_recipe_reproduces_weights(fitted, task, tmp_path):
    assert {"batch_size", "negatives", "loss", "memory_tokens", "validation_pool", "long"} <= read_recipe(fitted).keys()
    embedfit.fit(task, tmp_path, recipe=fitted / "recipe.toml")
    np.testing.assert_equal(weights_of(tmp_path), weights_of(fitted))


def test_base_weights_are_kept_if_training_does_not_improve_validation(bert, tmp_path):
    rows = [(tiny.text(6, n), tiny.text(6, n) + " bala") for n in range(60)]
    results = embedfit.fit(rows, tmp_path, model=bert, epochs=1, lr=0.05)
    assert results.choice.step == 0
    assert results.compare("fitted", "base").difference == 0
    assert results.headline[1].startswith("Do not deploy: nothing beat the base")
    assert (Encoder(tmp_path / "model").encode(TEXTS) == Encoder(bert).encode(TEXTS)).all()


def test_corpus_is_encoded_twice_and_truncated_score_matches_evaluate(bert, tmp_path, monkeypatch):
    rows = [{**row, "document": f"{row['document']} {tiny.text(40)}"} for row in tiny.task_rows()]
    corpus = [*dict.fromkeys(row["document"] for row in rows), *(tiny.text(8, n) for n in range(3000))]
    test_rows = rows[::8]
    train_rows = [row for index, row in enumerate(rows) if index % 8]
    original_pool = TorchBackend.pool
    span_counts = []

    def pool(self, spans, advance):
        span_counts.append(len(spans))
        return original_pool(self, spans, advance)

    monkeypatch.setattr(TorchBackend, "pool", pool)
    results = embedfit.fit(train_rows, tmp_path, test=test_rows, corpus=corpus, model=bert, lr=3e-3, epochs=2)
    assert 2 * 3000 < sum(span_counts) < 2.5 * 3000
    expected = embedfit.evaluate(test_rows, tmp_path / "model", corpus=corpus, long="truncate").systems[0].measures
    assert results.truncated.measures == pytest.approx(expected, abs=1e-5)
    assert any("truncates" in line and f"nDCG@10 {expected['nDCG@10']:.3f}" in line for line in results.verdict)


@pytest.mark.parametrize("loss", ["cosent", "online-contrastive", "contrastive"])
def test_paraphrase_recipe_runs_with_each_loss(bert, tmp_path, loss):
    rows = [
        (f"{tiny.WORDS[n % 8]} {tiny.text(3, n)}", f"{tiny.WORDS[n % 16]} {tiny.text(3, -n - 500)}", int(n % 16 < 8))
        for n in range(160)
    ]
    results = embedfit.fit(rows, tmp_path, model=bert, recipe="paraphrase", loss=loss, validate_every=3, epochs=2)
    assert {3, 6} <= {record["step"] for record in read_history(tmp_path) if "validation" in record}
    assert results.choice.measure == "RR@10"
    assert results.protocol.measure[-1] == "Spearman"
    assert Encoder(tmp_path / "model").prompts["query"] == ""
    assert embedfit.verify(tmp_path).ok


@pytest.mark.parametrize(
    ("rows", "loss", "measure"),
    [
        (
            [(f"{tiny.WORDS[n % 4]} {tiny.text(2, n)}", f"dala {tiny.text(1, -n)}", n % 4 + 0.5) for n in range(200)],
            "cosent",
            "Spearman",
        ),
        (
            [{"text": f"{tiny.WORDS[n % 5]} {tiny.text(4, n)}", "intent": n % 5} for n in range(200)],
            "contrastive",
            "Accuracy",
        ),
    ],
    ids=["similarity", "route"],
)
def test_default_loss_and_measure_depend_on_task(bert, tmp_path, rows, loss, measure):
    results = embedfit.fit(rows, tmp_path, model=bert, lr=3e-3, validation_pool=20)
    assert read_recipe(tmp_path)["loss"] == loss
    assert results.compare("fitted", "base", measure).difference > 0.1


def test_counterargument_recipe_ends_by_early_stopping(bert, task, tmp_path):
    results = embedfit.fit(task, tmp_path, model=bert, recipe="counterargument", protect="queries", lr=0.3, patience=2)
    history = read_history(tmp_path)
    validation_scores = [record["validation"] for record in history if "validation" in record]
    assert {record["lr"] for record in history} == {0.3}
    assert results.choice.value == min(*validation_scores, results.choice.base_value)
    assert len(validation_scores) == max(10, results.choice.step // 2 + 2)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_training_improves_validation(bert, task, tmp_path, precision):
    results = embedfit.fit(task, tmp_path, model=bert, precision=precision, lr=5e-3, epochs=4)
    assert results.choice.value > results.choice.base_value + 0.1


def test_int8_embeddings_are_close_to_float32_and_independent_of_batch(bert):
    texts = [tiny.text(length, length) for length in range(1, 30)]
    encoder = Encoder(bert, precision="int8")
    embeddings = encoder.encode(texts)
    assert 0.995 < (stock_vectors(bert, texts) * embeddings).sum(1).min() < 1 - 1e-6
    assert encoder.encode(texts[5]) == pytest.approx(embeddings[5], abs=2e-3)


def test_int8_run_scores_trained_weights(task, bert, tmp_path):
    results = embedfit.fit(task, tmp_path, model=bert, precision="int8", lr=5e-3, epochs=6)
    assert results.compare("fitted", "base").interval[0] > 0
    assert embedfit.verify(tmp_path, rerun=True).ok


def test_check_prints_plan_and_writes_nothing(cli, bert, task, tmp_path):
    status, _, stderr = cli("fit", task, "--out", tmp_path / "run", "--model", bert, "--check")
    assert status == 0
    assert "estimated time" in stderr
    assert not list(tmp_path.iterdir())


def test_trial_runs_four_steps(cli, bert, task, tmp_path):
    status, stdout, _ = cli("fit", task, "--out", tmp_path, "--model", bert, "--trial")
    assert status == 0
    assert read_results(tmp_path)["choice"]["steps"] == 4
    assert "Do not decide on this: a trial" in stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{tmp}/missing.csv", "missing.csv"),
        ("{task} --model {tmp}/missing-model", "missing-model"),
        ("{task} --model {bert} --lr 0", "--lr"),
        ("{task} --model {bert} -m F1", "F1"),
        ("{task} --model {bert} --recipe missing-recipe", "missing-recipe"),
        ("{task} --model {bert} --epochs 0", "--patience"),
        ("{task} --model {bert} --select Spearman", "Spearman"),
        ("{task} --model {bert} --test {task}", "Too little"),
    ],
)
def test_invalid_input_is_reported_and_nothing_is_written(cli, bert, task, tmp_path, arguments, cause):
    words = arguments.format(tmp=tmp_path, task=task, bert=bert).split()
    status, stdout, stderr = cli("fit", *words, "--out", tmp_path / "run")
    assert status == 2
    assert stdout == ""
    assert cause in stderr.partition("error: ")[2]
    assert not list(tmp_path.iterdir())


def test_routing_data_with_several_classes_for_every_text_is_rejected(bert, tmp_path):
    rows = [{"text": tiny.text(5, n), "intent": [f"class{n % 5}", f"class{(n + 1) % 5}"]} for n in range(100)]
    with pytest.raises(InputError, match="multiple classes"):
        embedfit.fit(rows, tmp_path, model=bert)
    assert not list(tmp_path.iterdir())


def test_existing_directory_is_never_overwritten(fitted, bert, models, task, tmp_path):
    (tmp_path / "notes.txt").write_text("unrelated")
    with pytest.raises(EmbedfitError, match="never overwritten"):
        embedfit.fit(task, tmp_path, model=bert)
    run = shutil.copytree(fitted, tmp_path / "run")
    original_hashes = hash_files(tmp_path)
    options = {"data": task, "out": run, "model": bert, "lr": 5e-3, "epochs": 6}
    assert embedfit.fit(**options).to_dict() == read_results(fitted)
    changes_by_message = {
        r"lr.*0\.005.*0\.001": {"lr": 1e-3},
        "the train data changed": {"data": tiny.task_rows()[1:]},
        "the model changed": {"model": models("roberta")},
    }
    for message, change in changes_by_message.items():
        with pytest.raises(InputError, match=message):
            embedfit.fit(**options | change)
    assert hash_files(tmp_path) == original_hashes


def test_locked_run_directory_is_rejected(bert, task, tmp_path):
    assert embedfit.fit(task, tmp_path, model=bert, stop_after_epoch=1) is None
    with filelock.FileLock(tmp_path / "checkpoint" / "lock"), pytest.raises(EmbedfitError, match="in use"):
        embedfit.fit(task, tmp_path, model=bert)


@pytest.mark.parametrize("uses_default_model", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_demo_has_no_near_duplicates_in_test_split(bert, tmp_path, uses_default_model):
    options = {} if uses_default_model else {"model": bert, "long": "truncate"}
    results = embedfit.demo(tmp_path, trial=True, **options)
    assert results["base" if uses_default_model else "bm25"].measures["nDCG@10"] > 0.3
    assert "model-written" in (tmp_path / "model" / "README.md").read_text()
    assert json.loads((tmp_path / "audit.json").read_text())["splits"]["test"]["near_twins"] == 0
