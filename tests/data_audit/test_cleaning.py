"""The findings and statistics of an audit."""

import pytest
import tiny

MRPC_FIELDS = "pairs texts classes contradictions linked_classes implied_positives implied_negatives"


def test_audit_reports_duplicates_missing_documents_and_contradictions(audit_data, tmp_path):
    corpus = {"a": "Same text", "b": "same  text", "c": "other", "e": ""}
    qrels = [("1", "a", 1), ("1", "absent", 1), ("2", "c", 1), ("3", "c", 1), ("4", "c", 0), ("5", "c", 1)]
    queries = {"1": "one", "2": "two", "3": "TWO", "4": "Two", "5": ""}
    audit = audit_data(tiny.write_beir(tmp_path, corpus, queries, train=qrels)).audit.splits["train"]
    assert (audit.pairs, audit.removed_pairs, audit.queries) == (4, 2, 2)
    assert [removal.kind for removal in audit.removals] == ["duplicate", "empty"]
    assert (audit.missing_answers, audit.twin_documents, audit.contradictions) == (1, 1, 1)
    assert [finding.other for finding in audit.findings if finding.kind == "missing answer"] == ["absent"]


def test_near_duplicate_query_is_reported_but_not_removed(audit_data):
    data = {"train": [("how do i reset my card pin", "a")], "test": [("how do i reset my pin", "a"), ("other", "b")]}
    splits = audit_data(data).audit.splits
    assert (splits["train"].pairs, splits["test"].pairs, splits["test"].near_twins) == (1, 2, 1)


def test_contradicted_class_reports_its_path_and_implies_no_pairs(audit_data):
    rows = [("a", "b", 1), ("b", "c", 1), ("c", "d", 1), ("a", "d", 0), ("x", "y", 1), ("y", "z", 1), ("x", "w", 0)]
    audit = audit_data(rows, symmetric=True).audit.splits["train"]
    assert (audit.classes, audit.contradictions, audit.implied_positives, audit.implied_negatives) == (2, 1, 1, 2)
    assert audit.findings[0].chain == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("split_name", "expected_counts"),
    [("train", [3668, 7052, 2338, 0, 1, 149, 72]), ("dev", [408, 807, 276, 0, 0, 3, 4])],
)
def test_mrpc_statistics(audit_data, public, split_name, expected_counts):
    audit = audit_data(public / "mrpc" / f"{split_name}.tsv", symmetric=True).audit.splits["train"]
    assert [getattr(audit, field) for field in MRPC_FIELDS.split()] == expected_counts
