"""XLSX workbooks."""

import pytest
from data_samples import FAQ_PAIRS, read_pairs, read_splits

from embedfit.utils.errors import InputError


def test_merged_cells_fill_the_rows_that_they_span(tmp_path):
    import openpyxl

    workbook = openpyxl.Workbook()
    for row in [["Help center"], ["Question", "Answer"], FAQ_PAIRS[0], ["forgot my PIN"], FAQ_PAIRS[1], ["unanswered"]]:
        workbook.active.append(row)
    workbook.active.merge_cells("A1:B1")
    workbook.active.merge_cells("B3:B4")
    workbook.save(tmp_path / "faq.xlsx")
    assert read_pairs(tmp_path / "faq.xlsx") == [
        FAQ_PAIRS[0],
        ("forgot my PIN", FAQ_PAIRS[0][1]),
        FAQ_PAIRS[1],
        ("unanswered", None),
    ]


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576"])
def test_outlying_cell_is_named_in_the_error(tmp_path, cell):
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active.append(["query", "document"])
    workbook.active.append(["a", "b"])
    workbook.active[cell].number_format = "0.00"
    workbook.save(tmp_path / "pairs.xlsx")
    assert len(read_splits(tmp_path / "pairs.xlsx")["train"].rows) == 1
    workbook.active[cell] = "x"
    workbook.save(tmp_path / "pairs.xlsx")
    with pytest.raises(InputError, match=f"extends to {cell}"):
        read_splits(tmp_path / "pairs.xlsx")
