"""Parse delimited text into a `Table`, detecting the delimiter, quoting and header. No line is dropped silently."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec, module_from_spec
from itertools import chain, islice
from statistics import mode
from typing import Any

from embedfit.data.column_mapping import NUMBERED_COLUMN_MARKER, normalize_column_name
from embedfit.metrics.ranking import parse_number
from embedfit.utils.console import logger, truncate_text
from embedfit.utils.errors import InputError

Record = tuple[int, Sequence[Any]]
"""A line number, and the cells of the row that starts there."""

MAX_DENSE_COLUMNS = 100
"""A row that needs more padding cells than this is stored sparsely, and only this many columns are profiled."""

_DELIMITERS = ",\t;|"
_SAMPLE_ROW_COUNT = 30
_SAMPLE_LINE_COUNT = 20 * _SAMPLE_ROW_COUNT
_HEADER_CELL = re.compile(r"[^\W\d][\w#/-]*( [\w#/-]+){0,2}|")
_BACKSLASH_ESCAPE = re.compile(r'\\(["\\])')


@dataclass(frozen=True)
class Table:
    """Rows of equal width. Without a header, the columns are named 1, 2, ..."""

    name: str
    columns: list[str]
    records: list[Record]
    has_header: bool = True
    location_unit: str = "line"
    """What the numbers in `records` count: "line" or "row"."""
    header_cells: Sequence[Any] | None = None
    """The header as the file has it, by which a repeated header is recognized."""
    encoding: str | None = None
    blank_lines: Sequence[int] = ()
    """The line numbers of empty rows. They are not in `records`, but `encode` writes a vector for each."""
    notes: Sequence[str] = ()
    """The conversions that were applied to the rows, for the input summary."""

    def format_location(self, line: int) -> str:
        return f"{self.name}, {self.location_unit} {line}"


class SparseCells(Sequence[Any]):
    """A row of a very wide table, which stores only the cells that are present."""

    def __init__(self, cells_by_index: dict[int, Any], width: int) -> None:
        self._cells_by_index = cells_by_index
        self._width = width

    def __len__(self) -> int:
        return self._width

    def __getitem__(self, index: Any) -> Any:
        if index >= self._width:
            raise IndexError(index)
        return self._cells_by_index.get(index, "")


def iter_delimited_tables(
    lines: Iterator[str], name: str, header_names: Collection[str], *, prefer_tabs: bool, block_size: int | None
) -> Iterator[Table]:
    """Yield tables of `block_size` rows, or one table if it is None. The first block determines the header."""
    sample = list(islice(lines, _SAMPLE_LINE_COUNT if block_size else None))
    if not block_size or len(sample) < _SAMPLE_LINE_COUNT:
        sample = _strip_code_fence(sample)
    delimiter = _detect_delimiter(sample, header_names, prefer_tabs)
    allow_extra_cells = delimiter == "\t"
    blocks = _split_into_blocks(chain(sample, lines), delimiter, block_size) if block_size else [sample]
    first_line = 1
    table = None
    for block in blocks:
        records = _parse_block(block, delimiter, name, header_names, first_line)
        if table is None:
            table = build_table(records, name, header_names, allow_extra_cells=allow_extra_cells)
        else:
            records = [record for record in records if _count_filled(record[1])]
            table = _replace_records(table, records, allow_extra_cells=allow_extra_cells)
        yield table
        first_line += len(block)


def build_table(
    records: list[Record],
    name: str,
    header_names: Collection[str],
    *,
    location_unit: str = "line",
    allow_extra_cells: bool = False,
) -> Table:
    """Build a table from a grid of cells, which may have title rows, a header and empty rows.

    With `allow_extra_cells`, the rows of a table without a header may be wider than the table.
    """
    blank_lines = {line for line, cells in records if _is_blank(cells)}
    is_single_column = all(len(cells) <= 1 for _, cells in records)  # then an empty cell is saved as an empty line
    blank_rows = [line for line, cells in records if (cells or is_single_column) and line in blank_lines]
    if blank_lines:
        records = [record for record in records if record[0] not in blank_lines]
    if not records:
        raise InputError(f"{name} is empty.")

    start, has_header = _find_table_start(records, name, header_names)
    for line, cells in records[:start]:
        title = truncate_text(" ".join(map(str, cells)))
        logger.info(f"{name}, {location_unit} {line}: skipped as a title row: {title}")
    start_line, start_cells = records[start]
    if has_header:
        columns = [str(cell).strip() or str(index + 1) for index, cell in enumerate(start_cells)]
    else:
        width = mode(len(cells) for _, cells in records[start:])
        columns = [str(index + 1) for index in range(width)]
    table = Table(
        name,
        columns,
        records=[],
        has_header=has_header,
        location_unit=location_unit,
        header_cells=start_cells if has_header else None,
        blank_lines=[line for line in blank_rows if start_line < line < records[-1][0]],
    )
    return _replace_records(table, records[start + 1 if has_header else start :], allow_extra_cells=allow_extra_cells)


def find_header(records: list[Record], header_names: Collection[str]) -> int | None:
    """Return the index of the first row that has two of `header_names`.

    One name is enough in a table of one column, or below a row that only groups the columns.
    """
    for index, (_, cells) in enumerate(records[:_SAMPLE_ROW_COUNT]):
        if _count_header_names(cells, header_names) >= 2:
            return index
    if not records:
        return None
    first_cells = records[0][1]
    if _count_header_names(first_cells, header_names):
        is_single_column = all(_count_filled(cells) == 1 for _, cells in records[:2])
        return 0 if is_single_column else None
    if len(records) > 2:
        second_cells = records[1][1]
        is_grouping_row = 1 < _count_filled(first_cells) < _count_filled(second_cells)
        if is_grouping_row and _count_header_names(second_cells, header_names) and _has_only_short_names(second_cells):
            return 1
    return None


def resize_row(cells: Sequence[Any], width: int) -> Sequence[Any]:
    """Truncate or pad `cells` to `width`."""
    if len(cells) == width:
        return cells
    if width - len(cells) > MAX_DENSE_COLUMNS:
        return SparseCells(dict(enumerate(cells)), width)
    return [*cells[:width], *[""] * (width - len(cells))]


@cache
def _load_private_csv_module() -> Any:
    """Return a separate instance of `_csv`, because its field size limit is global to the module."""
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)  # `check_text_length` limits each text instead
    return module


def _iter_records(lines: Iterable[str], delimiter: str, *, strict: bool, first_line: int = 1) -> Iterator[Record]:
    reader = _load_private_csv_module().reader(
        lines, delimiter=delimiter, strict=strict, skipinitialspace=delimiter != "\t"
    )
    line = first_line
    for cells in reader:
        yield line, cells
        line = reader.line_num + first_line


def _strip_code_fence(lines: list[str]) -> list[str]:
    """Remove a Markdown code fence that was copied with the table. Line numbers do not change."""
    filled_indices = [index for index, line in enumerate(lines) if line.strip()]
    if filled_indices and lines[filled_indices[0]].startswith("```") and lines[filled_indices[-1]].strip() == "```":
        lines = lines[: filled_indices[-1]]
        lines[filled_indices[0]] = "\n"
    return lines


def _detect_delimiter(lines: list[str], header_names: Collection[str], prefer_tabs: bool) -> str:
    candidates = sorted(_DELIMITERS, key=lambda delimiter: prefer_tabs and delimiter != "\t")
    return max(candidates, key=lambda delimiter: _score_delimiter(lines, delimiter, header_names))


def _score_delimiter(lines: list[str], delimiter: str, header_names: Collection[str]) -> tuple[int, float]:
    """Score `delimiter` by the header names that it reveals, then by the fraction of rows of equal width."""
    records = _iter_records(lines[:_SAMPLE_LINE_COUNT], delimiter, strict=False)
    sample = list(islice((record for record in records if _count_filled(record[1])), _SAMPLE_ROW_COUNT))
    header_index = find_header(sample, header_names)
    if header_index is not None:
        return _count_header_names(sample[header_index][1], header_names), 0
    width_counts = Counter(len(cells) for _, cells in sample)
    row_count, width = max(((count, width) for width, count in width_counts.items()), default=(0, 0))
    return 0, row_count / len(sample) if width > 1 else 0


def _split_into_blocks(lines: Iterable[str], delimiter: str, block_size: int) -> Iterator[list[str]]:
    """Yield the lines of each `block_size` rows. A block never ends inside a quoted cell."""
    consumed_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            consumed_lines.append(line)
            yield line

    records = _iter_records(record_lines(), delimiter, strict=False)
    while list(islice(records, block_size)):
        yield consumed_lines.copy()
        consumed_lines.clear()


def _parse_block(
    lines: list[str], delimiter: str, name: str, header_names: Collection[str], first_line: int
) -> list[Record]:
    """Parse `lines` with standard quoting, backslash escapes or no quoting, whichever gives regular rows."""
    records, error = _parse_until_error(lines, delimiter, first_line)
    if any('\\"' in line for line in lines) and (error or _count_irregular_rows(records)):
        escaped_records, escaped_error = _parse_until_error(map(_convert_escapes, lines), delimiter, first_line)
        if not escaped_error and (error or _count_irregular_rows(escaped_records) < _count_irregular_rows(records)):
            records = escaped_records
            error = None
    if delimiter == "\t":
        # Spreadsheets quote tab-separated cells. Most other programs do not, so their quotes may be unbalanced.
        unquoted_records: list[Record] = [
            (line, text.rstrip("\r\n").split("\t")) for line, text in enumerate(lines, first_line)
        ]
        if error or (len(records) != len(unquoted_records) and _has_only_full_rows(unquoted_records, header_names)):
            return unquoted_records
    if error:
        line = records[-1][0] + 1 if records else first_line
        raise InputError(
            f"{name}, line {line}: a quoted cell is not closed properly ({error}). "
            'Put the whole cell in quotes, and double each quote inside it: "say ""hi"" twice".'
        )
    return records


def _parse_until_error(lines: Iterable[str], delimiter: str, first_line: int) -> tuple[list[Record], Exception | None]:
    records: list[Record] = []
    try:
        records.extend(_iter_records(lines, delimiter, strict=True, first_line=first_line))
    except _load_private_csv_module().Error as error:
        return records, error
    return records, None


def _convert_escapes(line: str) -> str:
    """Rewrite Spark's and MySQL's escapes. Other backslashes stay, which csv's `escapechar` would drop."""
    return _BACKSLASH_ESCAPE.sub(lambda match: '""' if match[1] == '"' else match[1], line)


def _count_irregular_rows(records: list[Record]) -> int:
    width_counts = Counter(len(cells) for _, cells in records if cells)
    return width_counts.total() - max(width_counts.values(), default=0)


def _has_only_full_rows(unquoted_records: list[Record], header_names: Collection[str]) -> bool:
    """Return whether every line is a complete row, which is not the case if a quoted cell spans several lines."""
    records = [record for record in unquoted_records if _count_filled(record[1])]
    widths = [len(cells) for _, cells in records[find_header(records, header_names) or 0 :]]
    return bool(widths) and min(widths) >= max(mode(widths), 2)


def _find_table_start(records: list[Record], name: str, header_names: Collection[str]) -> tuple[int, bool]:
    """Return the index of the first row below any title rows, and whether that row is a header."""
    header_index = find_header(records, header_names)
    if header_index is not None:
        return header_index, True
    typical_count = mode(_count_filled(cells) for _, cells in records[:_SAMPLE_ROW_COUNT])
    start = next(index for index, (_, cells) in enumerate(records) if _count_filled(cells) >= min(typical_count, 2))
    has_header = _is_likely_header(records[start:], header_names)
    if has_header and typical_count == 1 and not _count_header_names(records[start][1], header_names):
        has_header = _has_single_column_header(records[start:], name, header_names)
    return start, has_header


def _is_likely_header(records: list[Record], header_names: Collection[str]) -> bool:
    """Return whether the first row has short names that neither recur below nor resemble the rows below."""
    first_cells = records[0][1]
    long_cell_count = sum(len(str(cell)) >= 40 for cell in first_cells)
    has_numbers = any(parse_number(str(cell)) is not None for cell in first_cells)
    is_wide_header = 5 * long_cell_count <= len(first_cells) and not has_numbers
    if _count_header_names(first_cells, header_names) and (not long_cell_count or is_wide_header):
        return True
    rows = [cells for _, cells in records[1:_SAMPLE_ROW_COUNT]]
    is_repeated = any(cell and cell == name for cells in rows for cell, name in zip(cells, first_cells, strict=False))
    similar_row_count = sum(map(_has_only_short_names, rows))
    return _has_only_short_names(first_cells) and not is_repeated and similar_row_count <= len(rows) // 10


def _has_single_column_header(records: list[Record], name: str, header_names: Collection[str]) -> bool:
    """Return whether a short first line of an unknown name is a header. Raise if it is a capitalized word."""
    first_text = " ".join(str(cell).strip() for cell in records[0][1]).strip()
    if " " in first_text or NUMBERED_COLUMN_MARKER in header_names or len(records) == 1:
        return False
    if first_text.islower() or "_" in first_text:
        return True
    raise InputError(
        f"{name}: is {first_text!r} a header, or the first text? "
        f"If it is a header, pass --columns text={first_text}\nIf it is a text, pass --columns text=1"
    )


def _replace_records(table: Table, records: list[Record], *, allow_extra_cells: bool) -> Table:
    """Return a copy of `table` with `records`, resized to its width and without repeated headers."""
    width = len(table.columns)
    resized_records: list[Record] = []
    truncated_count = 0
    for line, cells in records:
        if cells == table.header_cells:
            logger.info(f"{table.format_location(line)}: skipped as a repeated header.")
            continue
        if len(cells) > width and (row_width := _measure_filled_width(cells)) > width:
            if table.has_header or not allow_extra_cells:
                raise InputError(
                    f"{table.format_location(line)}: {row_width} cells, but the table has {width} columns. "
                    "Put quotes around a text that contains the delimiter."
                )
            truncated_count += 1
        resized_records.append((line, resize_row(cells, width)))
    if truncated_count:
        logger.info(f"{table.name}: {truncated_count:,} lines have cells past column {width}, which are not read.")
    return replace(table, records=resized_records)


def _has_only_short_names(cells: Sequence[Any]) -> bool:
    return all(len(str(cell)) < 30 and _HEADER_CELL.fullmatch(str(cell).strip()) for cell in cells)


def _count_header_names(cells: Sequence[Any], header_names: Collection[str]) -> int:
    return len({normalize_column_name(cell) for cell in cells if len(str(cell)) < 80}.intersection(header_names))


def _count_filled(cells: Sequence[Any]) -> int:
    return sum(1 for cell in cells if cell != "" and not (isinstance(cell, str) and cell.isspace()))


def _is_blank(cells: Sequence[Any]) -> bool:
    return not (cells and str(cells[0]).strip()) and not _count_filled(cells)


def _measure_filled_width(cells: Sequence[Any]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if str(cell).strip()), default=0)
