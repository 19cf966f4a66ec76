"""The table stage: read a file of any format as a `Table`, parse its cells, and profile its columns."""

import ast
import io
import json
import random
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from importlib.resources.abc import Traversable
from itertools import batched, chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from embedfit.data.column_mapping import normalize_column_name
from embedfit.data.delimited import MAX_DENSE_COLUMNS, Table, iter_delimited_tables
from embedfit.data.objects import (
    build_empty_table_error,
    convert_to_table,
    iter_parquet_rows,
    list_frame_rows,
    parse_json,
    parse_json_lines,
)
from embedfit.data.workbooks import read_workbook
from embedfit.metrics.ranking import parse_number
from embedfit.text.normalization import split_words
from embedfit.utils.errors import InputError
from embedfit.utils.files import check_text_length, decode_lines, detect_encoding, read_bytes, read_sample, stream_lines
from embedfit.utils.serialization import Json

TABLE_SUFFIXES = ("csv", "tsv", "tab", "txt", "jsonl", "ndjson", "json", "parquet", "xlsx")
BOOLEAN_GRADES = {
    **dict.fromkeys(("yes", "y", "true", "t", "relevant", "positive", "match", "duplicate", "ja", "oui", "wahr"), 1.0),
    **dict.fromkeys(("no", "n", "false", "f", "irrelevant", "not relevant", "negative", "nein", "non", "falsch"), 0.0),
}

_YAML_SUFFIXES = ("yml", "yaml")
"""Read only when the file is named explicitly. In a directory, YAML files are usually configuration."""
_JSON_LINES_SUFFIXES = ("jsonl", "ndjson")
_STREAMABLE_SUFFIXES = ("csv", "tsv", "tab", "parquet", *_JSON_LINES_SUFFIXES)
_JSON_ARRAY_START = re.compile(r"\s*\[\s*\{")
_BLOCK_ROWS = 2000

_LIST_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\d++"""
_LIST_LITERAL = re.compile(rf"\[\s*+(?:(?:{_LIST_ITEM})\s*+,?\s*+)*+\]", re.DOTALL)

_PROFILE_SAMPLE_SIZE = 2000
_MAX_CATEGORY_COUNT = 12
_MIN_PROSE_WORDS = 4
_CHECK_MARKS = {"x", "1", "*", "ok", "✓", "✔", *BOOLEAN_GRADES}
_MIN_CHECKED_FRACTION = 0.001
_MIN_MATCH_FRACTION = 0.9
_ID_NAME = re.compile(r"(^|[\W_])(id|key|code|sku|no|nr|number|slug|url|uuid|guid|path)$|[a-z]I[dD]$|^id[\W_A-Z]")
_CODE = re.compile(r"(?=\S*?(?:[\d/]|[_.-]\w))[\w.:/#?=&%-]{1,200}", re.ASCII)  # as in A7, a/b, my-page or a.md
_NUMBER_OR_HASH = re.compile(r"[\d.,:/ -]+|[\da-f-]{24,}", re.IGNORECASE)


class FileName(NamedTuple):
    stem: str
    suffix: str


def parse_file_name(file: Traversable) -> FileName:
    """Return the stem and suffix in lower case, ignoring `.gz`: `Train.CSV.gz` gives "train" and "csv"."""
    stem, dot, suffix = file.name.lower().removesuffix(".gz").rpartition(".")
    return FileName(stem, suffix) if dot else FileName(suffix, "")


def read_table(file: Traversable, header_names: Collection[str], encoding: str | None) -> Table | Json:
    """Read a whole file as one table. See `iter_tables`."""
    [table] = iter_tables(file, header_names, encoding, streaming=False)
    return table


def iter_tables(
    file: Traversable, header_names: Collection[str], encoding: str | None, *, streaming: bool
) -> Iterator[Table | Json]:
    """Yield the file as one table or, with `streaming`, in blocks of rows if its format allows that.

    `header_names` are the column names that identify a header. A JSON dataset in a nested layout is yielded as decoded.
    """
    name = str(file)
    suffix = parse_file_name(file).suffix
    if suffix not in (*TABLE_SUFFIXES, *_YAML_SUFFIXES):
        raise InputError(f"{name} has an unsupported file type. Use one of: {', '.join(TABLE_SUFFIXES)}, yml, zip.")
    streamed_path = file if streaming and isinstance(file, Path) and suffix in _STREAMABLE_SUFFIXES else None
    block_size = _BLOCK_ROWS if streamed_path else None
    tables: Iterable[Table | Json]
    if suffix == "parquet":
        rows = iter_parquet_rows(streamed_path or io.BytesIO(read_bytes(file)), name)
        tables = (convert_to_table(block, name) for block in _iter_blocks(rows, block_size))
        encoding = None
    elif suffix == "xlsx":
        tables = [read_workbook(read_bytes(file), name, header_names)]
        encoding = None
    else:
        data = read_sample(streamed_path) if streamed_path else read_bytes(file)
        encoding = encoding or detect_encoding(data)
        lines = stream_lines(streamed_path, encoding) if streamed_path else decode_lines(data, name, encoding)
        tables = _parse_lines(lines, name, suffix, header_names, block_size)
    for table in tables:
        if not isinstance(table, Table):
            yield table
        elif table.records:
            yield replace(table, encoding=encoding)
        elif not streamed_path:
            raise build_empty_table_error(name)


def iter_object_tables(rows: Any, name: str) -> Iterator[Table]:
    """Yield an iterable of rows, or a data frame, as tables of bounded size."""
    for block in _iter_blocks(list_frame_rows(rows) if hasattr(rows, "columns") else rows, _BLOCK_ROWS):
        yield convert_to_table(block, name)


def _parse_lines(
    lines: Iterator[str], name: str, suffix: str, header_names: Collection[str], block_size: int | None
) -> Iterable[Table | Json]:
    first_lines = list(islice(lines, 2))
    lines = chain(first_lines, lines)
    if suffix in _JSON_LINES_SUFFIXES and not _JSON_ARRAY_START.match("".join(first_lines)):
        return (parse_json_lines(block, name) for block in _iter_blocks(enumerate(lines, 1), block_size))
    if suffix in ("json", *_JSON_LINES_SUFFIXES):
        return [parse_json(list(lines), name)]
    if suffix in _YAML_SUFFIXES:
        from embedfit.data.rasa import read_rasa_table

        return [read_rasa_table("".join(lines), name)]
    return iter_delimited_tables(lines, name, header_names, prefer_tabs=suffix != "csv", block_size=block_size)


def _iter_blocks[T](items: Iterable[T], block_size: int | None) -> Iterable[Iterable[T]]:
    return batched(items, block_size) if block_size else [items]


def parse_text(cell: Any, location: str) -> str:
    """Return a scalar cell as stripped text. Integers lose the `.0` that spreadsheets give them."""
    if isinstance(cell, str):
        check_text_length(cell, location)
        if not cell.isascii():
            try:
                cell.encode()
            except UnicodeError:
                raise InputError(f"{location}: a text contains a lone surrogate, which is not valid Unicode.") from None
        return cell.strip()
    if cell is None or (isinstance(cell, float) and cell != cell):
        return ""
    if isinstance(cell, Collection):
        raise InputError(f"{location}: expected a text, but found a {type(cell).__name__}.")
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def parse_list(cell: Any) -> Sequence[Any] | None:
    """Return the items of a list, or of its Python, NumPy or JSON literal. Return None for any other cell."""
    if not isinstance(cell, str):
        return list(cell) if isinstance(cell, Collection) and not isinstance(cell, bytes | Mapping) else None
    if not (cell.startswith("[") and _LIST_LITERAL.fullmatch(cell.rstrip())):
        return None
    try:
        return list(json.loads(cell))
    except ValueError:
        # Items are evaluated separately: NumPy omits the commas, and Python would concatenate adjacent strings.
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_LIST_ITEM, cell)]
    return None


def parse_class_names(cell: Any, location: str) -> list[str]:
    """Return the distinct classes in a cell: one name, a list of names, or Label Studio's `{"choices": [...]}`."""
    if isinstance(cell, str) and cell.startswith("{") and '"choices"' in cell:
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, Mapping) and "choices" in cell:
        cell = cell["choices"]
    items = parse_list(cell)
    names = (parse_text(item, location) for item in ([cell] if items is None else items))
    return list(dict.fromkeys(filter(None, names)))


class ColumnProfile:
    """Statistics of one column, computed from a seeded random sample of the table's rows."""

    def __init__(self, table: Table, index: int) -> None:
        self.index = index
        self.name = table.columns[index]
        self.normalized_name = normalize_column_name(self.name)
        self._table = table
        self._records = [table.records[row_index] for row_index in _sample_row_indices(len(table.records))]
        self.cells = [cells[index] for _, cells in self._records]

    @cached_property
    def values(self) -> list[str]:
        """The non-empty scalar cells, as texts."""
        texts = (
            parse_text(cell, self._table.format_location(line))
            for (line, _), cell in zip(self._records, self.cells, strict=True)
            if isinstance(cell, str) or not isinstance(cell, Collection)
        )
        return [text for text in texts if text]

    @cached_property
    def distinct_values(self) -> set[str]:
        return {value.casefold() for value in self.values}

    @cached_property
    def numbers(self) -> list[float]:
        """The values as numbers. Empty unless every value is a number."""
        numbers = [number for value in self.values if (number := parse_number(value)) is not None]
        return numbers if len(numbers) == len(self.values) else []

    @cached_property
    def mean_length(self) -> float:
        return fmean([len(value) for value in self.values] or [0])

    @property
    def is_categorical(self) -> bool:
        """Whether a few short values repeat."""
        distinct_count = len(self.distinct_values)
        has_few_values = 2 <= distinct_count <= _MAX_CATEGORY_COUNT and distinct_count < len(self.values)
        return has_few_values and max(map(len, self.distinct_values)) <= 30

    @property
    def is_boolean(self) -> bool:
        """Whether the values are yes and no, 0 and 1, or one check mark in some of the rows."""
        if len(self.distinct_values) == 1:
            is_partly_filled = _MIN_CHECKED_FRACTION * len(self.cells) <= len(self.values) < len(self.cells)
            return is_partly_filled and self.distinct_values <= _CHECK_MARKS
        return len(self.distinct_values) > 1 and self.distinct_values <= {"0", "1", *BOOLEAN_GRADES}

    @property
    def is_unique(self) -> bool:
        return len(set(self.values)) == len(self.cells)

    @property
    def has_id_name(self) -> bool:
        return bool(_ID_NAME.search(self.name) or _ID_NAME.search(self.name.lower()))

    @property
    def has_codes(self) -> bool:
        """Whether the values are identifiers such as part numbers, slugs or URLs."""
        return self._match_values(_CODE)

    @property
    def has_no_words(self) -> bool:
        """Whether the values are numbers, UUIDs or hashes."""
        return self._match_values(_NUMBER_OR_HASH)

    @property
    def has_tags(self) -> bool:
        """Whether the values are short and repeat, as class names do."""
        has_repeats = 1 < len(self.distinct_values) <= len(self.values) / 2
        return has_repeats and _compute_mean_word_count(self.distinct_values) < _MIN_PROSE_WORDS

    @property
    def has_nested_records(self) -> bool:
        return any(isinstance(item, Mapping) for cell in self.cells for item in parse_list(cell) or [cell])

    @property
    def has_prose(self) -> bool:
        return self._has_varied_texts(min_mean_words=_MIN_PROSE_WORDS)

    @property
    def has_phrases(self) -> bool:
        """Whether the values are varied texts of two or more words, such as product names."""
        return self._has_varied_texts(min_mean_words=2) and not self.has_codes and not self.has_no_words

    @property
    def has_multiword_values(self) -> bool:
        return _compute_mean_word_count(self.values) >= 2 and not self.has_no_words

    @property
    def has_passage_lists(self) -> bool:
        """Whether the cells are lists of prose texts, or of records with such a `text` field."""
        items = (item for cell in self.cells for item in parse_list(cell) or ())
        texts = (item.get("text") if isinstance(item, Mapping) else item for item in items)
        return _compute_mean_word_count(texts) >= _MIN_PROSE_WORDS

    @property
    def has_nested_passage_lists(self) -> bool:
        """Whether the cells are records with a field that lists prose texts."""
        fields = (field for cell in self.cells if isinstance(cell, Mapping) for field in cell.values())
        texts = (item for field in fields for item in parse_list(field) or ())
        return _compute_mean_word_count(texts) >= _MIN_PROSE_WORDS

    def _has_varied_texts(self, min_mean_words: int) -> bool:
        is_varied = 2 * len(self.distinct_values) > min(len(self.values), _MAX_CATEGORY_COUNT)
        texts = (value for value in self.values if parse_list(value) is None)
        return is_varied and _compute_mean_word_count(texts) >= min_mean_words

    def _match_values(self, pattern: re.Pattern[str]) -> bool:
        """Return whether `pattern` matches at least `_MIN_MATCH_FRACTION` of the values."""
        return fmean([bool(pattern.fullmatch(value)) for value in self.values] or [0]) >= _MIN_MATCH_FRACTION


def profile_columns(table: Table, skipped_indices: Collection[int] = ()) -> Iterator[ColumnProfile]:
    """Yield the profiles of the first `MAX_DENSE_COLUMNS` columns. A table may have a new column in each row."""
    indices = range(min(len(table.columns), MAX_DENSE_COLUMNS))
    return (ColumnProfile(table, index) for index in indices if index not in skipped_indices)


@lru_cache(maxsize=4)
def _sample_row_indices(row_count: int) -> Sequence[int]:
    """Sample at random, because a fixed stride misses values that repeat with the same period."""
    if row_count <= _PROFILE_SAMPLE_SIZE:
        return range(row_count)
    return sorted(random.Random(0).sample(range(row_count), _PROFILE_SAMPLE_SIZE))


def _compute_mean_word_count(items: Iterable[object]) -> float:
    """Return the mean word count in the first 200 characters of those items that are strings."""
    return fmean([len(split_words(item[:200])) for item in items if isinstance(item, str)] or [0])
