"""Labels as relevance grades."""

import json

import pytest
from data_samples import FAQ_PAIRS, NUMBERED_PAIRS, read_relevant_pairs, read_rows, write_file

from embedfit.utils.errors import InputError


def test_judgment_list_keeps_its_grades():
    rows = [
        {"query": question, "docid": f"p{n - rank}", "rating": 3 - 3 * rank}
        for n, (question, _) in NUMBERED_PAIRS[1:]
        for rank in (0, 1)
    ]
    assert read_relevant_pairs(rows, corpus={f"p{n}": answer for n, (_, answer) in NUMBERED_PAIRS}) == [
        pair for _, pair in NUMBERED_PAIRS[1:]
    ]


def test_nested_judgments_are_averaged(tmp_path):
    ratings = [[3, 3], [0, 1, 0], [2, 3, None], []]
    pairs = [
        {"query_text": "screen", "doc_id": f"d{n}", "judgements": [{"user": 7, "rating": rating} for rating in row]}
        for n, row in enumerate(ratings)
    ]
    path = write_file(tmp_path / "book.json", json.dumps({"name": "Book", "query_doc_pairs": pairs}))
    rows = read_rows(path, {f"d{n}": f"text {n}" for n in range(4)})
    assert [row.grade if row.is_rated else None for row in rows] == [3, 0, 3, None]


def test_nested_judgments_in_unknown_layout_are_rejected():
    rows = [{"query": query, "answer": answer, "judgements": [{"verdict": 0}]} for query, answer in FAQ_PAIRS]
    with pytest.raises(InputError, match="'judgements'"):
        read_rows(rows)
