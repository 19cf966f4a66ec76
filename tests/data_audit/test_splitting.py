"""Leak removal and automatic splits."""

import pytest
import tiny

from embedfit import InputError
from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data_audit.splitting import split_dataset

JAPANESE_TEXT = "梅雨は北海道と小笠原諸島を除く日本や朝鮮半島南部など東アジアの広い範囲でみられる特有の気象現象である"
QUERIES = [tiny.text(10, number) for number in range(400)]
NEAR_DUPLICATES = [
    " ".join(query.split()[1:]) if number % 2 else f"also {query}" for number, query in enumerate(QUERIES[:100])
]


def get_queries(audited, split_name):
    return [row.query for row in audited.raw_splits[split_name].rows]


def assign_splits(queries, **options):
    """Return the name of each query's split."""
    arguments = DataArguments(**options)
    rows = [{"query": query, "document": f"document {number}"} for number, query in enumerate(queries)]
    raw_splits = split_dataset(DataReader(arguments).read(rows)["train"], ["validation", "test"], arguments)
    return {row.query: split_name for split_name, raw_split in raw_splits.items() for row in raw_split.rows}


@pytest.mark.parametrize(
    ("train_query", "test_query"),
    [
        pytest.param("Reset my PIN", "reset  my pin", id="case-and-spaces"),
        pytest.param("Reset my PIN!", "ｒｅｓｅｔ my pin", id="punctuation-and-width"),
        pytest.param(tiny.text(60) + " and more words", "Hello " + tiny.text(60), id="partial-overlap"),
        pytest.param(tiny.text(30), tiny.text(50, 1) + " " + tiny.text(30), id="train-inside-test"),
        pytest.param(tiny.text(50, 1) + " " + tiny.text(30), tiny.text(30), id="test-inside-train"),
        pytest.param(JAPANESE_TEXT + "とされる。", "まず、" + JAPANESE_TEXT, id="no-spaces"),
    ],
)
def test_leak_is_removed_from_training_and_reported(audit_data, train_query, test_query):
    audited = audit_data({"train": [(train_query, "a"), ("unrelated", "b")], "test": [(test_query, "c")]})
    assert get_queries(audited, "train") == ["unrelated"]
    [removal] = audited.audit.splits["train"].removals
    assert (removal.kind, removal.reason, removal.where) == ("leak", "overlaps test text", "the data, row 1")
    assert audited.audit.splits["test"].pairs == 1


def test_symbols_are_ignored_only_with_same_words(audit_data):
    data = {"train": [("learn C++", "a")], "test": [("learn C#", "b")]}
    assert get_queries(audit_data(data), "train") == ["learn C++"]
    assert get_queries(audit_data(data, same="words"), "train") == []


def test_shared_document_is_a_leak_only_with_protect_answers(audit_data):
    data = {"train": [("one", "shared")], "test": [("two", "shared")]}
    assert get_queries(audit_data(data), "train") == ["one"]
    assert get_queries(audit_data(data, protect="answers"), "train") == []


def test_leaks_remove_whole_groups_from_validation_before_training(audit_data):
    def build_rows(**group_by_query):
        return [{"query": query, "document": "d", "group": group} for query, group in group_by_query.items()]

    data = {
        "train": build_rows(x="g1", b="g2", y="g3", c="g3"),
        "validation": build_rows(a="v1", b="v1", c="v2"),
        "test": build_rows(a="t"),
    }
    audited = audit_data(data)
    assert get_queries(audited, "train") == ["x", "b"]
    assert get_queries(audited, "validation") == ["c"]
    assert get_queries(audited, "test") == ["a"]


def test_automatic_split_keeps_components_together_in_any_row_order(audit_data):
    # Near-duplicates connect every 2 rows and groups every 3, so each component has 6 rows.
    rows = [
        {"query": f"{tiny.text(9, index // 2)} v{index}", "document": f"d {index}", "group": f"g{index // 3}"}
        for index in range(600)
    ]
    audited = audit_data(rows, auto_split=True)
    split_by_document = {
        row.document.body: split_name for split_name, raw_split in audited.raw_splits.items() for row in raw_split.rows
    }
    for start in range(0, 600, 6):
        assert len({split_by_document[f"d {index}"] for index in range(start, start + 6)}) == 1
    assert [split.pairs for split in audited.audit.splits.values()] == pytest.approx([420, 90, 90], abs=45)
    reversed_audited = audit_data(rows[::-1], auto_split=True)
    assert set(get_queries(reversed_audited, "test")) == set(get_queries(audited, "test"))


def test_automatic_split_rejects_too_few_groups(audit_data):
    rows = [{"query": f"q {index}", "document": "d", "group": index % 2} for index in range(40)]
    with pytest.raises(InputError, match="only 2 independent groups"):
        audit_data(rows, auto_split=True)


def test_appended_near_duplicates_join_their_originals_and_move_no_query():
    before = assign_splits(QUERIES)
    after = assign_splits(QUERIES + NEAR_DUPLICATES)
    assert {query: after[query] for query in QUERIES} == before
    assert [after[query] for query in NEAR_DUPLICATES] == [before[query] for query in QUERIES[:100]]


def test_sorted_hash_uses_alphabetically_first_query_in_any_row_order():
    queries = QUERIES + NEAR_DUPLICATES
    splits = assign_splits(queries, carve="sorted-hash")
    assert splits == assign_splits(queries[::-1], carve="sorted-hash")
    expected = assign_splits([*map(min, QUERIES, NEAR_DUPLICATES), *QUERIES[100:]])
    assert {query: splits[query] for query in expected} == expected
