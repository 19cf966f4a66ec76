"""`label` without a language model, and fine-tuning on its output."""

import json
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from labeling.support import DOCUMENTS, LOG, read_rows

import embedfit
from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import run_audit
from embedfit.training import objectives

REAL_PAIRS = [
    {"query": " ".join(text.replace(".", "").split()[3::4]), "document_id": name} for name, text in DOCUMENTS.items()
]


@pytest.fixture(scope="module")
def table(bert, tmp_path_factory):
    out = tmp_path_factory.mktemp("label") / "pairs.csv"
    embedfit.label(DOCUMENTS, out, queries=[*LOG, LOG[0].upper(), ""], model=bert)
    return out


def test_search_log_becomes_graded_lists(table):
    rows = read_rows(table)
    assert Counter(row["query"] for row in rows) == dict.fromkeys(LOG, 10)
    assert all(row["labelled_by"].startswith("model-labelled") for row in rows)
    positives = {row["query"]: row["document_id"] for row in rows if row["label"] == "1"}
    assert np.mean([positives[query] == f"'-d{n // 3}" for n, query in enumerate(LOG)]) > 0.6
    assert sum(float(row["teacher_score"]) for row in rows[:10]) == pytest.approx(1, abs=0.01)


def test_synthetic_data_is_split_by_document_and_disclosed_in_verdict(table, bert, tmp_path):
    results = embedfit.fit(table, tmp_path, corpus=DOCUMENTS, model=bert, lr=3e-3, epochs=2)
    assert "no evidence about real ones" in results.verdict[0]
    assert str(results).startswith(results.verdict[0])
    assert not any(line.startswith("Deploy") for line in results.verdict)
    assert sum(results.model_labelled.queries.values()) == len(LOG)
    assert results["fitted"].slices["seen"]["queries"] == 0
    assert 'loss = "listwise"' in (tmp_path / "recipe.toml").read_text()
    for name in ("model/README.md", "receipt.json", "report.html"):
        assert "model-labelled: graded by a hybrid" in (tmp_path / name).read_text()
    assert embedfit.verify(tmp_path).ok
    assert "no evidence" in embedfit.evaluate(table, "bm25").verdict[0]


@pytest.mark.parametrize("method", ["query", "full"])
def test_listwise_loss_decreases_on_teacher_targets(table, bert, tmp_path, method):
    options = {"model": bert, "method": method, "lr": 3e-3, "epochs": 10, "validation": REAL_PAIRS[::4]}
    results = embedfit.fit(
        table, tmp_path, corpus=DOCUMENTS, test=[row for row in REAL_PAIRS if row not in REAL_PAIRS[::4]], **options
    )
    step_losses = [json.loads(line)["loss"] for line in (tmp_path / "history.jsonl").open()]
    assert np.mean(step_losses[-4:]) < 0.8 * np.mean(step_losses[:4])
    assert list(results.model_labelled.queries) == ["train"]
    assert f"Trained on {len(LOG)} model-labelled queries, and tested only on real ones." in results.verdict


def test_mixed_table_is_evaluated_only_on_real_rows(table, bert, tmp_path):
    mixed = tiny.write_csv(tmp_path / "mixed.csv", [*read_rows(table), *REAL_PAIRS])
    results = embedfit.fit(mixed, tmp_path / "run", corpus=DOCUMENTS, model=bert, epochs=1)
    assert list(results.model_labelled.queries) == ["train"]
    assert {row["query"] for row in read_rows(tmp_path / "run/per-query.csv")} < {row["query"] for row in REAL_PAIRS}
    evaluation = embedfit.evaluate(mixed, "bm25", corpus=DOCUMENTS)
    assert (evaluation.queries, evaluation.model_labelled) == (len(REAL_PAIRS), None)


def test_human_credit_does_not_mark_rows_as_synthetic():
    rows = [{"query": f"q {n}", "answer": f"a {n}", "label": 1, "labelled_by": "support"} for n in range(5)]
    assert embedfit.evaluate(rows, "bm25").model_labelled is None


def test_excerpt_excludes_its_source_document(bert, tmp_path):
    (tmp_path / "docs.txt").write_text("\n".join(DOCUMENTS.values()))
    for documents, out in ((DOCUMENTS, "pairs.csv"), (tmp_path / "docs.txt", "pairs.jsonl")):
        assert embedfit.label(documents, tmp_path / out, model=bert, count=60).queries == 60
        raw_splits = DataReader(DataArguments()).read(tmp_path / out, corpus=documents)
        split = run_audit(raw_splits, DataArguments(), auto_split=True).splits["train"]
        for query, text in zip(split.query_ids, split.query_texts, strict=True):
            [source] = split.self_matches[query]
            assert text in split.corpus[source]
            assert source not in split.get_target_distribution(query)


@pytest.mark.parametrize("long", [False, True])
def test_annotated_review_sheet_is_a_test_set(bert, tmp_path, long):
    documents = {**DOCUMENTS, "long": tiny.text(2000 if long else 5)}
    sheet = tmp_path / "review.csv"
    options = {"queries": [f"={query}" for query in LOG], "model": bert, "review": 12}
    embedfit.label(documents, sheet, **options)
    embedfit.label(documents, sheet, **options)
    rows = read_rows(sheet)
    assert len(rows) == 120
    assert all(row["query"].startswith("'=") and not row["tick"] for row in rows)
    for row, mark in zip(rows[::10], ["x", "X", "✓", "1", "yes", "TRUE", "✔️"], strict=False):
        row["tick"] = mark
    tiny.write_csv(sheet, rows, delimiter=";")
    results = embedfit.evaluate(sheet, "bm25", corpus=documents, measure="R@100")
    assert (results.queries, results.model_labelled) == (7, None)
    [first, *_] = DataReader(DataArguments()).read(sheet, corpus=documents)["train"].rows
    assert (first.query, first.document_id, first.grade) == (
        rows[0]["query"][1:],
        rows[0]["document_id"].lstrip("'"),
        1,
    )
    with pytest.raises(embedfit.InputError, match="never overwritten"):
        embedfit.label(documents, sheet, **options)
    rows[1]["tick"] = "maybe"
    with pytest.raises(embedfit.InputError, match="no clear tick"):
        embedfit.evaluate(tiny.write_csv(sheet, rows), "bm25", corpus=documents)


def test_listwise_loss_matches_torch_cross_entropy():
    logits, targets = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.cross_entropy(logits, targets.softmax(1))
    assert objectives.compute_listwise_loss(logits, targets.softmax(1)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["docs", "docs/a.md", "docs.csv", "docs.txt"])
def test_fit_on_unlabeled_corpus_suggests_label_command(cli, tmp_path, name):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.md").write_text("# Cards\n\nThey arrive by post.")
    (tmp_path / "docs.txt").write_text("\n".join(DOCUMENTS.values()))
    tiny.write_csv(tmp_path / "docs.csv", [{"id": name, "text": text} for name, text in DOCUMENTS.items()])
    status, _, error = cli("fit", tmp_path / name, "--out", tmp_path / "run")
    assert status == 2
    assert f"embedfit label {tmp_path / name} --queries LOG" in error


def test_search_log_with_two_header_rows(bert, tmp_path):
    lines = ["Details,,Values", "date,query,hits", *(f"2026-01-0{n + 1},{query},3" for n, query in enumerate(LOG[:3]))]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    embedfit.label(DOCUMENTS, tmp_path / "pairs.csv", queries=tmp_path / "log.csv", model=bert)
    assert {row["query"] for row in read_rows(tmp_path / "pairs.csv")} == set(LOG[:3])


def test_count_selects_log_queries_by_frequency(bert, tmp_path):
    rows = [{"query": query, "count": frequency} for query, frequency in zip(LOG, [3, 1, 800, 70], strict=False)]
    log = tiny.write_csv(tmp_path / "log.csv", rows)
    embedfit.label(DOCUMENTS, tmp_path / "pairs.csv", queries=log, count=2, model=bert)
    assert list(dict.fromkeys(row["query"] for row in read_rows(tmp_path / "pairs.csv"))) == LOG[2:4]
