"""Column roles, from names, numbers and `--columns`."""

import pytest
from data_samples import read_splits, read_triples

from embedfit.utils.errors import InputError


def test_columns_by_name_and_number(tmp_path):
    (tmp_path / "t.csv").write_text("a,Foo Bar,c\n3.5,What is this?,A thing.\n")
    assert read_triples(tmp_path / "t.csv", columns="query=foo bar,document=3,label=a") == [
        ("What is this?", "A thing.", 3.5)
    ]
    with pytest.raises(InputError, match="no column 'z'"):
        read_splits(tmp_path / "t.csv", columns="query=z")


def test_query_title_is_not_prepended_to_the_document():
    rows = [{"title": "Lost PIN", "question": "I lost my PIN", "text": "Open the app."}]
    assert read_splits(rows)["train"].rows[0].document.text == "Open the app."
    assert read_splits(rows, columns="title=title")["train"].rows[0].document.text == "Lost PIN Open the app."


def test_one_mapping_applies_to_pairs_and_corpus():
    rows, corpus = [{"ask": "q", "ref": "7", "ticket": "t"}], [{"ref": "7", "Head": "T", "words": "b", "views": 3}]
    [row] = read_splits(rows, corpus, columns="query=ask,document_id=ref,group=ticket,title=head,text=words")[
        "train"
    ].rows
    assert (row.document.text, row.group) == ("T b", "t")
