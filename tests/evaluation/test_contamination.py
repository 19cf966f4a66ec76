"""Trained queries, duplicates and partial runs do not inflate a score unnoticed."""

import pytest
import tiny

import embedfit
from embedfit.utils.errors import InputError


def write_trec_run(path, top_documents):
    lines = [f"{query_id} Q0 {document_id} 1 1.0 tag\n" for query_id, document_id in top_documents.items()]
    path.write_text("".join(lines))
    return path


def test_evaluate_excludes_trained_queries(fitted, bert, task):
    results = embedfit.evaluate(task, model=[bert, fitted / "model"])
    unfiltered = embedfit.evaluate(task, model=[bert, fitted / "model"], keep_trained=True)
    test_query_ids = {line.split()[0] for line in (fitted / "rankings/fitted.trec").read_text().splitlines()}
    assert results.queries == len(test_query_ids)
    assert results.left_out == unfiltered.queries - len(test_query_ids)
    assert any(f"{results.left_out} " in line for line in results.verdict)
    assert tiny.task_rows()[0]["query"] not in (fitted / "used-queries.json").read_text()


def test_evaluate_rejects_data_with_only_trained_queries(bert, tmp_path):
    rows = tiny.task_rows(8, 6)
    embedfit.fit(rows[::2], tmp_path / "run", test=rows[1::2], model=bert, epochs=1)
    reformatted_rows = [row | {"query": row["query"].upper() + "?"} for row in rows[::2]]
    with pytest.raises(InputError, match="--keep-trained"):
        embedfit.evaluate(reformatted_rows, model=tmp_path / "run/model")


def test_shared_queries_compares_runs_only_on_common_queries(tmp_path):
    qrels = tmp_path / "qrels.txt"
    qrels.write_text("".join(f"q{index} 0 d{index} 1\n" for index in range(20)))
    partial_run = write_trec_run(tmp_path / "partial.trec", {f"q{index}": f"d{index}" for index in range(5)})
    complete_run = write_trec_run(tmp_path / "complete.trec", {f"q{index}": f"d{index}" for index in range(20)})
    comparison = embedfit.score(qrels, [partial_run, complete_run], shared_queries=True).comparisons[0]
    assert (comparison.difference, comparison.tied) == (0, 5)
    with pytest.raises(InputError, match=r"No document of unjudged\.trec is judged"):
        embedfit.score(qrels, [write_trec_run(tmp_path / "unjudged.trec", {"q1": "17"})])


def test_audit_reports_duplicates_in_the_test_split(cli, tmp_path):
    rows = tiny.task_rows(4, 4)
    train_path = tiny.write_csv(tmp_path / "train.csv", rows[:8])
    test_path = tiny.write_csv(tmp_path / "test.csv", [*rows[8:], rows[9]])
    findings = embedfit.audit(train_path, test=test_path).splits["test"].findings
    assert [finding.text for finding in findings if finding.kind == "duplicate"] == [rows[9]["query"]]
    _, stdout, _ = cli("audit", train_path, "--test", test_path)
    assert "duplicate" in stdout.lower()
    assert rows[9]["query"] in stdout
