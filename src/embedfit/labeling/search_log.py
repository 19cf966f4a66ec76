"""Read the distinct queries of a search log, in order of frequency."""

import re
from collections import Counter
from collections.abc import Sequence

from embedfit.config.options import DataSource
from embedfit.data.column_mapping import normalize_column_name
from embedfit.data.loading import DataReader, describe_source
from embedfit.data.types import Document, TextSelection
from embedfit.text.normalization import normalize_text
from embedfit.utils.console import format_count, logger
from embedfit.utils.errors import InputError

_LOG_LAYOUT = TextSelection(ids=False, queries=True, metadata=True, side="query")
# In order of preference. Columns such as `hits` and `result_count` count results, not searches, and do not match.
_COUNT_COLUMN_PATTERNS = (
    re.compile(
        "(total|numberof|num|n|nb)?(unique)?(search|query|event)?"
        "(counts?|cnt|searches|queries|frequency|freq|volume|occurrences)"
    ),
    re.compile("n|total|times|popularity|impressions|requests"),
    re.compile("(total|unique)?(sessions|visits|users|clicks)"),
)
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}([,.'’\s]\d{3})+")
_DECIMAL = re.compile(r"\d+(\.\d+)?([eE]\+?\d{1,2})?")


def read_queries(reader: DataReader, source: DataSource) -> list[str]:
    """Return each distinct query once, the most frequent first. A row counts once, or as its count column says."""
    if source is None:
        return []
    rows = [row for row in reader.read_texts(source, _LOG_LAYOUT).values() if row.text]
    if not rows:
        raise InputError(f"{describe_source(source)} contains no queries.")
    frequencies = Counter[str]()
    first_spellings: dict[str, str] = {}
    for row, frequency in zip(rows, _read_frequencies(rows), strict=True):
        query_key = normalize_text(row.text)
        first_spellings.setdefault(query_key, row.text)
        frequencies[query_key] += frequency
    return [first_spellings[query_key] for query_key, _ in frequencies.most_common()]


def _read_frequencies(rows: Sequence[Document]) -> list[int]:
    columns = dict.fromkeys(column for row in rows for column in row.metadata or ())
    matches = (
        column
        for pattern in _COUNT_COLUMN_PATTERNS
        for column in columns
        if pattern.fullmatch(normalize_column_name(column))
    )
    for column in matches:
        frequencies = [_parse_count((row.metadata or {}).get(column, "")) for row in rows]
        invalid_count = frequencies.count(None)
        if invalid_count == len(rows):
            continue
        logger.info(f"Query frequencies are read from the column {column!r}.")
        if invalid_count:
            logger.warning(
                "The column %r has no number in %s. Each counts as 1.", column, format_count(invalid_count, "row")
            )
        return [1 if frequency is None else frequency for frequency in frequencies]
    return [1] * len(rows)


def _parse_count(cell: str) -> int | None:
    if _GROUPED_INTEGER.fullmatch(cell):
        return int(re.sub(r"\D", "", cell))
    return round(float(cell)) if _DECIMAL.fullmatch(cell) else None
