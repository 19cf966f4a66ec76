"""Read the table in an XLSX workbook."""

import io
import re
import zipfile
from collections.abc import Collection
from typing import Any

from embedfit.data.delimited import Record, Table, build_table, find_header
from embedfit.utils.errors import InputError, require_extra, summarize_error
from embedfit.utils.files import open_zip, read_bytes

# A sheet's bounding rectangle may have this many cells, or this many per filled cell if that is more.
_MIN_CELL_LIMIT = 2_000_000
_MAX_CELLS_PER_FILLED_CELL = 20
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^<>]*?\br=["\']([A-Z]{1,3})(\d+)["\'][^<>]*(?<!/)>(?!</)')


def read_workbook(data: bytes, name: str, header_names: Collection[str]) -> Table:
    """Return the only sheet that has a recognized header, or else the only sheet that has data."""
    require_extra("python_calamine", "spreadsheets")
    import python_calamine

    archive = open_zip(io.BytesIO(data), name).root
    for member in archive.namelist():
        if member.endswith(".xml"):
            _check_sheet_extent(read_bytes(zipfile.Path(archive, member)), name)
    try:
        workbook = python_calamine.load_workbook(io.BytesIO(data))
        sheets = {
            title: _read_rows(workbook.get_sheet_by_name(title, load_merged_cells=True))
            for title in workbook.sheet_names
        }
    except python_calamine.CalamineError as error:
        raise InputError(f"{name} is not a readable workbook: {summarize_error(error)}") from None
    grids: dict[str, list[Record]] = {
        title: list(enumerate(map(list, rows), 1)) for title, rows in sheets.items() if rows
    }
    candidates = {title: grid for title, grid in grids.items() if find_header(grid, header_names) is not None} or grids
    if len(candidates) > 1:
        raise InputError(
            f"{name} has data on several sheets ({', '.join(candidates)}). Save the sheet to read as a separate file."
        )
    return build_table(next(iter(candidates.values()), []), name, header_names, location_unit="row")


def _read_rows(sheet: Any) -> list[list[Any]]:
    """Return the rows, with the value of a merged cell repeated in each row that it spans."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges:
        for row in rows[first_row + 1 : last_row + 1]:
            if column < len(row):
                row[column] = rows[first_row][column]
    return rows


def _check_sheet_extent(sheet_xml: bytes, name: str) -> None:
    """Raise if a sheet is too sparse, because calamine allocates the whole bounding rectangle of its cells."""
    filled_count = 0
    last_row = 0
    last_column = b""
    bottom_cell = b""
    rightmost_cell = b""
    for cell in _FILLED_CELL.finditer(sheet_xml):
        filled_count += 1
        column, row = cell.groups()
        if int(row) > last_row:
            last_row = int(row)
            bottom_cell = column + row
        if (len(column), column) > (len(last_column), last_column):
            last_column = column
            rightmost_cell = column + row
    column_count = 0
    for letter in last_column:
        column_count = 26 * column_count + letter - ord("A") + 1
    if last_row * column_count > max(_MIN_CELL_LIMIT, _MAX_CELLS_PER_FILLED_CELL * filled_count):
        outlying_cells = b" and ".join(dict.fromkeys([bottom_cell, rightmost_cell])).decode()
        raise InputError(
            f"{name}: a sheet has only {filled_count:,} filled cells, but extends to {outlying_cells}. "
            "Delete the outlying cells, and save it again."
        )
