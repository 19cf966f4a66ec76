"""Datasets in directories and zips."""

import zipfile

import pytest
import tiny
from data_samples import read_splits, read_triples, write_file

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader


def test_beir_directory_and_zip_are_read_without_extraction(tmp_path):
    directory = tiny.write_beir(
        tmp_path / "set",
        {"d": {"title": "T", "text": "b"}},
        {"1": "x", "2": "y"},
        train=[(1, "d", 1)],
        dev=[(2, "d", 2)],
    )
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for path in directory.rglob("*.*"):
            archive.write(path, path.relative_to(tmp_path))
        archive.writestr("../escaped.txt", "x")
    existing_files = set(tmp_path.parent.rglob("escaped.txt"))
    for source in (directory, tmp_path / "set.zip"):
        [row] = read_splits(source)["validation"].rows
        assert (row.query, row.document.text, row.grade) == ("y", "T b", 2)
    assert set(tmp_path.parent.rglob("escaped.txt")) == existing_files


def test_trec_files_with_one_corpus_per_split(tmp_path):
    for split, name in (("train", "a"), ("test", "b")):
        (tmp_path / split).mkdir()
        (tmp_path / split / "collection.tsv").write_text(f"{name}1\tThe first text.\n{name}2\tThe other text.\n")
        (tmp_path / split / "queries.tsv").write_text("01\tWhich one is it?\n")
        (tmp_path / split / "qrels.txt").write_text(f"01 0 {name}2 1\n")
    splits = read_splits(tmp_path)
    assert [list(split.corpus) for split in splits.values()] == [["a1", "a2"], ["b1", "b2"]]
    assert splits["test"].rows[0].query_id == "01"


@pytest.mark.parametrize(
    "content",
    [
        "query-id\tcorpus-id\tscore\n1\t20\t2\n",
        "query_id\tscore\tdoc_id\n1\t2\t20\n",
        "query_id\tdoc_id\tscore\trank\n1\t20\t2\t1\n",
        "Judged in May\t\t\n\t\t\nquery_id\tdoc_id\tscore\n1\t20\t2\n",
    ],
)
def test_qrels_columns_are_read_by_name(tmp_path, content):
    path = write_file(tmp_path / "qrels.tsv", content)
    [row] = (
        DataReader(DataArguments())
        .read(path, queries={"1": "stool"}, corpus={"2": "Shelf", "20": "Stool"})["train"]
        .rows
    )
    assert (row.query, row.document_id, row.grade) == ("stool", "20", 2)


def test_public_datasets_have_all_their_rows(public):
    assert [len(split.rows) for split in read_splits(public / "mrpc").values()] == [3668, 408, 1725]
    assert [len(split.rows) for split in read_splits(public / "banking77").values()] == [10003, 3080]
    assert len(read_triples(public / "stsb" / "sts-test.csv", columns="query=6,document=7,label=5")) == 1379
    assert len(read_triples(public / "jsts" / "valid-v1.3.json")) == 1457
