"""Raw splits and task inference."""

import pytest
from data_samples import read_rows, read_splits

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import run_audit


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"anchor": "a", "positive": "b", "negative_1": "c", "negative_2": "d"}, "search"),
        ({"query": "a", "pos": ["b"], "neg": ["c", "d"]}, "search"),
        ({"question": "a", "answer": "b", "category": "billing"}, "search"),
        ({"sentence1": "a", "sentence2": "b", "score": 3.5}, "similarity"),
        ({"text": "a", "label": 7}, "route"),
    ],
)
def test_task_is_inferred_from_columns(row, task):
    split = read_splits([row])["train"]
    assert split.task == task
    assert split.rows[0].negatives == (("c", "d") if "c" in str(list(row.values())) else ())


def test_rows_with_several_classes_are_reported():
    cells = ["refund", ["refund"], '{"choices": ["parcel"]}', "parcel", '{"choices": ["refund", "parcel"]}']
    rows = [{"text": f"message {n}", "intent": cell} for n, cell in enumerate(cells)]
    assert [row.class_name for row in read_rows(rows)] == ["refund", "refund", "parcel", "parcel", None]
    [finding] = run_audit(DataReader(DataArguments()).read(rows), DataArguments()).audit.splits["train"].removals
    assert (finding.kind, finding.other) == ("multiple classes", "refund, parcel")
