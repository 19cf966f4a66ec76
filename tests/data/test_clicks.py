"""Click logs become graded pairs. The data is model-written."""

from hypothesis import given
from hypothesis import strategies as st

import embedfit
from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader

CORPUS = {"p0": "Tablet computer", "p1": "Screen cloth", "p2": "Garden hose", "p3": "Desk lamp"}


def build_log(counts, column="clicked", no_click=0):
    """`counts` has the number of clicks and of impressions of each document."""
    return [
        {"query": "tablet", "doc_id": f"p{index}", column: 1 if impression < click_count else no_click}
        for index, (click_count, impression_count) in enumerate(counts)
        for impression in range(impression_count)
    ]


def read_grades(log, column="clicked"):
    return [
        row.grade for row in DataReader(DataArguments(columns=f"label={column}")).read(log, corpus=CORPUS)["train"].rows
    ]


def test_grades_follow_click_rate():
    # The mean rate is 46/160, so the smoothed rates are 0.658, 0.358 and 0.078.
    assert read_grades(build_log([(30, 40), (15, 40), (1, 40), (0, 40)])) == [3, 2, 0, 0]


def test_single_impression_is_smoothed():
    assert read_grades(build_log([(60, 100), (1, 1), (0, 400)])) == [3, 1, 0]


def test_empty_cell_is_no_click_in_log_without_zeros():
    assert read_grades(build_log([(30, 40), (1, 40)], no_click="")) == [3, 0]


def test_log_is_detected_under_any_column_name():
    assert read_grades(build_log([(30, 40), (1, 40), (1, 40)], "geklickt"), "geklickt") == [3, 0, 0]


def test_judgments_with_a_duplicate_row_are_not_aggregated():
    assert read_grades(build_log([(1, 2), (1, 1), (0, 1)], "label"), "label") == [1, 0, 1, 0]


def test_query_ids_of_single_searches_are_merged():
    log = [row | {"query_id": f"s{index}"} for index, row in enumerate(build_log([(30, 40), (1, 40), (1, 40)]))]
    split = DataReader(DataArguments(columns="label=clicked")).read(log, corpus=CORPUS)["train"]
    assert {(row.query_id, row.document_id): row.grade for row in split.rows} == {
        ("s0", "p0"): 3,
        ("s0", "p1"): 0,
        ("s0", "p2"): 0,
    }


def test_audit_output_keeps_the_grades(tmp_path):
    embedfit.audit(build_log([(30, 40), (15, 40), (1, 40)]), corpus=CORPUS, columns="label=clicked", out=tmp_path)
    assert [row.grade for row in DataReader(DataArguments()).read(tmp_path)["train"].rows] == [3, 2, 0]


@given(st.lists(st.integers(0, 10), min_size=2, max_size=4).filter(any))
def test_grades_are_monotonic_in_clicks(click_counts):
    grades = read_grades(build_log([(click_count, 10) for click_count in click_counts]))
    assert [grade for _, grade in sorted(zip(click_counts, grades, strict=True))] == sorted(grades)
    assert max(grades) == 3
