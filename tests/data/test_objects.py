"""Python objects, JSON and Parquet."""

import json

import pytest
from data_samples import FAQ_PAIRS, OBJECTS, ROWS, read_pairs, read_texts, read_triples, write_file

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader


def test_frames_files_and_python_objects_give_the_same_rows(tmp_path):
    import datasets
    import pandas

    frame = pandas.DataFrame(OBJECTS)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", startrow=2, startcol=1)
    dataset = datasets.Dataset.from_list(OBJECTS)
    sources = [tmp_path / "t.parquet", tmp_path / "t.xlsx", frame, dataset, datasets.DatasetDict(train=dataset)]
    for source in [*sources, OBJECTS, ROWS, frame.to_dict("list")]:
        assert read_triples(source) == ROWS


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table", "values"])
def test_pandas_json_orientations(tmp_path, orient):
    import pandas

    pandas.DataFrame(FAQ_PAIRS, columns=["query", "answer"]).to_json(tmp_path / "pairs.json", orient=orient)
    assert read_pairs(tmp_path / "pairs.json") == FAQ_PAIRS


def test_corpus_as_mapping_of_records():
    corpus = {"d1": {"title": "Cards", "text": "By post"}, "d2": {"title": "PIN", "text": "In the app"}}
    assert read_texts(corpus) == {"d1": "Cards By post", "d2": "PIN In the app"}


def test_json_object_of_splits(tmp_path):
    content = {
        "train": [["a table for two", "book"], ["cancel my booking", "cancel"], ["reserve tonight", "book"]],
        "test": [["table at eight", "book"], ["cancel it", "cancel"]],
        "oos_test": [["tell a joke", "oos"]],
    }
    splits = DataReader(DataArguments()).read(write_file(tmp_path / "splits.json", json.dumps(content)))
    assert {name: [[row.query, row.class_name] for row in split.rows] for name, split in splits.items()} == {
        "train": content["train"],
        "test": content["test"] + content["oos_test"],
    }
