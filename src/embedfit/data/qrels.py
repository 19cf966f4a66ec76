"""Read a file of TREC or BEIR qrels as rows."""

import re
from importlib.resources.abc import Traversable
from itertools import islice

from embedfit.config.arguments import DataArguments
from embedfit.data.column_mapping import PAIR_ROLES, get_aliases, normalize_column_name
from embedfit.data.labels import apply_labels_option
from embedfit.data.tables import TABLE_SUFFIXES, parse_file_name
from embedfit.data.types import Row
from embedfit.metrics.ranking import read_qrels
from embedfit.utils.files import decode_lines, read_bytes

_MAX_HEADER_LINE = 30


def has_named_columns(file: Traversable, encoding: str | None) -> bool:
    """Return whether the file must be read as a table, by column name, instead of by TREC's and BEIR's positions."""
    suffix = parse_file_name(file).suffix
    if suffix in ("parquet", "jsonl", "json", "xlsx"):
        return True
    return suffix in TABLE_SUFFIXES and _has_custom_header(file, encoding)


def read_qrels_rows(file: Traversable, arguments: DataArguments) -> list[Row]:
    """Return one row for each judgment, with ids but without texts."""
    rows = [
        Row(f"{file}, line {line}", "", grade=grade, query_id=query_id, document_id=document_id)
        for query_id, document_id, grade, line in read_qrels(file, arguments.encoding)
    ]
    if not arguments.labels:
        return rows
    grades = apply_labels_option({f"{row.grade:g}" for row in rows}, arguments.labels, str(file))
    return [row._replace(grade=grades[f"{row.grade:g}"]) for row in rows]


def _has_custom_header(file: Traversable, encoding: str | None) -> bool:
    """Return whether the file has a header other than BEIR's three columns on the first line."""
    lines = decode_lines(read_bytes(file), str(file), encoding)
    for line_index, line in enumerate(islice(lines, _MAX_HEADER_LINE)):
        names = [normalize_column_name(cell) for cell in re.split(r"[\t,;|]", line.strip())]
        query_index = _find_role_index(names, "query_id")
        label_index = _find_role_index(names, "label")
        if query_index is not None and label_index is not None and not line.startswith("#"):
            return (line_index, query_index, label_index, len(names)) != (0, 0, 2, 3)
    return False


def _find_role_index(names: list[str], role: str) -> int | None:
    aliases = get_aliases(PAIR_ROLES, role)
    return next((index for index, name in enumerate(names) if name in aliases), None)
