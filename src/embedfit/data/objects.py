"""Convert Python objects, JSON and Parquet to tables."""

import io
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedfit.data.column_mapping import PAIR_ROLES, TEXT_ROLES, get_aliases, normalize_column_name
from embedfit.data.delimited import MAX_DENSE_COLUMNS, Record, SparseCells, Table, resize_row
from embedfit.data.types import SPLIT_NAMES
from embedfit.utils.errors import InputError, require_extra, summarize_error
from embedfit.utils.serialization import Json


def convert_to_table(value: Any, name: str) -> Table:
    """Convert a list of dictionaries, tuples or strings, a dictionary of columns, a data frame or a dataset."""
    if hasattr(value, "columns"):
        value = list_frame_rows(value)
    elif isinstance(value, Mapping) and value and all(isinstance(item, Mapping) for item in value.values()):
        value = _list_indexed_rows(value)
    elif isinstance(value, Mapping) and {"columns", "data"} <= value.keys() <= {"columns", "index", "data"}:
        value = _list_split_orientation_rows(value, name)
    elif isinstance(value, Mapping):
        value = _transpose_columns(value, name)
    if not isinstance(value, Iterable):
        raise InputError(f"{name}: expected a path, a list of rows or a data frame, not {type(value).__name__}.")
    table = _build_object_table(enumerate(value, 1), name, "row")
    if not table.records:
        raise build_empty_table_error(name)
    return table


def build_empty_table_error(name: str) -> InputError:
    return InputError(f"{name} is empty: it has no rows of data.")


def list_frame_rows(frame: Any) -> Any:
    """Return the rows of a pandas, polars or Arrow table as dictionaries."""
    if hasattr(frame, "notna"):
        return frame.astype(object).where(frame.notna(), None).to_dict("records")
    return frame.to_dicts() if hasattr(frame, "to_dicts") else frame.to_pylist()


def iter_parquet_rows(file: Path | io.BytesIO, name: str) -> Iterator[Any]:
    require_extra("pyarrow", "parquet")
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a readable Parquet file: {summarize_error(error)}") from None


def detect_layout(value: Any) -> str | None:
    """Return "LlamaIndex" or "SQuAD" if `value` is a whole dataset in that nested layout."""
    if not isinstance(value, Mapping):
        return None
    if all(isinstance(value.get(key), Mapping) for key in ("queries", "corpus", "relevant_docs")):
        return "LlamaIndex"
    articles = value.get("data")
    if isinstance(articles, list) and articles and isinstance(articles[0], Mapping) and "paragraphs" in articles[0]:
        return "SQuAD"
    return None


def parse_json_lines(numbered_lines: Iterable[tuple[int, str]], name: str) -> Table:
    rows = ((line, _decode_json(text.rstrip(), name, line)) for line, text in numbered_lines if text.strip())
    return _build_object_table(rows, name, "line")


def parse_json(lines: list[str], name: str) -> Table | Json:
    """Parse a JSON file as a table. A dataset in a nested layout is returned as decoded."""
    filled_lines = [text for text in lines if text.strip()]
    if len(filled_lines) != 1 and all(text.startswith("{") for text in filled_lines):
        return parse_json_lines(enumerate(lines, 1), name)
    value = _decode_json("".join(lines), name, 1)
    if detect_layout(value):
        return dict(value)
    if isinstance(value, dict):
        if table := _join_splits(value, name):
            return table
        row_lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(row_lists) == 1:  # as in {"version": 1, "data": [rows]}
            value = row_lists[0]
    return convert_to_table(value, name)


def _decode_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(f"{name}, line {line}: not valid JSON ({getattr(error, 'msg', error)}).") from None


def _transpose_columns(columns: Mapping[Any, Any], name: str) -> list[dict[Any, Any]]:
    has_only_lists = all(isinstance(cells, Collection) and not isinstance(cells, str) for cells in columns.values())
    if not has_only_lists or len({len(cells) for cells in columns.values()}) > 1:
        raise InputError(f"{name}: expected a list of rows, or columns of equal length.")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _list_indexed_rows(mapping: Mapping[Any, Mapping[Any, Any]]) -> list[dict[Any, Any]]:
    """Return the rows of `{column: {index: cell}}` or `{index: {column: cell}}`, with the index as first column."""
    inner_keys = dict.fromkeys(key for item in mapping.values() for key in item)
    if _score_as_column_names(mapping) < _score_as_column_names(inner_keys):
        return [{"index": index, **row} for index, row in mapping.items()]
    return [{"index": index, **{name: cells.get(index) for name, cells in mapping.items()}} for index in inner_keys]


def _score_as_column_names(keys: Collection[Any]) -> tuple[bool, float, int]:
    """Score how much `keys` resemble column names: they are not numbers, have conventional names, and are few."""
    aliases = get_aliases(PAIR_ROLES) | get_aliases(TEXT_ROLES)
    alias_fraction = sum(normalize_column_name(key) in aliases for key in keys) / max(len(keys), 1)
    return not all(str(key).isdecimal() for key in keys), alias_fraction, -len(keys)


def _list_split_orientation_rows(value: Mapping[str, Any], name: str) -> list[dict[Any, Any]]:
    """Return the rows in the output of pandas' `to_json(orient="split")`."""
    try:
        rows = [dict(zip(value["columns"], cells, strict=True)) for cells in value["data"]]
        if "index" in value:
            rows = [{"index": index, **row} for index, row in zip(value["index"], rows, strict=True)]
    except (TypeError, ValueError):
        raise InputError(f"{name}: the lengths of `columns`, `index` and the rows of `data` disagree.") from None
    return rows


def _join_splits(value: Mapping[str, Any], name: str) -> Table | None:
    """Return one table with a `split` column, if `value` has lists of rows under split names, as CLINC150 does."""
    splits = {key.lower(): rows for key, rows in value.items() if isinstance(rows, list)}
    unknown_names = [key for key in splits if key.removeprefix("oos_") not in SPLIT_NAMES]
    if len(splits) - len(unknown_names) < 2:
        return None
    if nested_names := [key for key in unknown_names if any(isinstance(row, dict | list) for row in splits[key])]:
        raise InputError(f"{name}: {nested_names[0]!r} is not a split name. Use train, validation or test.")
    named_rows = [(key.removeprefix("oos_"), row) for key in splits if key not in unknown_names for row in splits[key]]
    table = convert_to_table([row for _, row in named_rows], name)
    if "split" in table.columns:
        return table
    records: list[Record] = [
        (line, [*cells, split_name]) for (line, cells), (split_name, _) in zip(table.records, named_rows, strict=True)
    ]
    return replace(table, columns=[*table.columns, "split"], records=records)


def _build_object_table(numbered_rows: Iterable[tuple[int, Any]], name: str, location_unit: str) -> Table:
    """Build a table whose columns are the union of the rows' keys, or their positions if the rows are sequences."""
    column_indices: dict[Any, int] = {}
    rows: list[tuple[int, Any]] = []
    has_header = None
    for line, row in numbered_rows:
        has_keys = isinstance(row, Mapping) or hasattr(row, "_asdict")
        if has_header is None:
            has_header = has_keys
        if has_keys != has_header or not isinstance(row, Iterable):
            raise InputError(f"{name}, {location_unit} {line}: expected a row like the others, but found {row!r:.60}.")
        if not has_keys:
            row = dict(enumerate([row] if isinstance(row, str) else row, 1))
        fields = row if isinstance(row, Mapping) else row._asdict()
        for key in fields:
            column_indices.setdefault(key, len(column_indices))
        if len(column_indices) - len(fields) <= MAX_DENSE_COLUMNS:
            rows.append((line, [fields.get(key) for key in column_indices]))
        else:
            rows.append((line, {column_indices[key]: value for key, value in fields.items()}))
    width = len(column_indices)
    records = [
        (line, SparseCells(cells, width) if isinstance(cells, dict) else resize_row(cells, width))
        for line, cells in rows
    ]
    return Table(name, [str(key) for key in column_indices], records, bool(has_header), location_unit)
