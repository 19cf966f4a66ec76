"""Linking rows to queries and documents."""

import pytest
import tiny
from data_samples import read_splits

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import run_audit
from embedfit.utils.errors import InputError


def test_documents_are_linked_by_id_or_pasted_text():
    corpus = [{"id": f"0{n}", "title": f"Title {n}", "text": tiny.text(60, n)} for n in range(3)]
    pasted_texts = [corpus[0]["text"].upper(), "Title 1", " ".join(corpus[2]["text"].split()[10:25]), "nowhere at all"]
    rows = read_splits([{"query": "q", "document": text} for text in pasted_texts], corpus)["train"].rows
    assert [row.document_id for row in rows[:3]] == ["00", "01", "02"]
    assert [row.has_missing_document for row in rows] == [False, False, False, True]
    assert read_splits([{"query": "q", "document_id": "01"}], corpus)["train"].rows[0].document.title == "Title 1"
    with pytest.raises(InputError, match="no document named"):
        read_splits([{"query": "q", "document_id": "1"}], corpus)


def test_repeated_missing_document_counts_once():
    rows = [{"query": "oak shelf", "doc_id": "417"}] * 5 + [{"query": "stool", "doc_id": "512"}]
    splits = DataReader(DataArguments()).read(rows, corpus={"00417": "Oak shelf", "512": "Pine stool"}, unsplit="test")
    audit = run_audit(splits, DataArguments()).audit.splits["test"]
    assert audit.missing_answers == 1
    assert "00417" in next(finding.reason for finding in audit.findings if finding.kind == "missing answer")


def test_qrels_with_unknown_query_ids_are_rejected(tmp_path):
    with pytest.raises(InputError, match="line 2: the query id q1 matches no query"):
        read_splits(tiny.write_beir(tmp_path, {"d": "b"}, {"1": "x"}, test=[("q1", "d", 1)]))
