"""Select and read the columns of a corpus that are stored and returned as metadata."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from embedfit.data.column_mapping import (
    ALL_COLUMNS,
    IGNORE,
    METADATA,
    PAIR_ROLES,
    TEXT_ROLES,
    ColumnMapping,
    Roles,
    get_aliases,
    get_assigned_indices,
    normalize_column_name,
)
from embedfit.data.delimited import MAX_DENSE_COLUMNS, Table
from embedfit.data.tables import parse_class_names, parse_text, profile_columns

_QUERY_NAMES = get_aliases(PAIR_ROLES, "query") - {"text", "sentence", "left"}
_RESPONSE_NAMES = ("answer", "response", "reply", "resolution", "solution", "positive")
_CLASS_NAMES = ("class", "intent", "label", "labeltext")


class MetadataColumn(NamedTuple):
    name: str
    column_index: int
    has_classes: bool


def select_metadata_columns(
    table: Table, roles: Roles, mapping: ColumnMapping, *, is_stored: bool
) -> list[MetadataColumn]:
    """Return the metadata columns. An ignored column is never among them.

    By default these are all columns without a role. With `metadata=` or `ignore=*`, and in a table of pairs, whose
    other columns describe the person who asked, they are only the columns that `--columns` names. Those limits
    apply only if `is_stored`. Otherwise the caller just inspects the columns, such as the counts of a search log.
    """
    class_indices = mapping.find_columns("class", table.columns)
    indices = (
        class_indices | mapping.find_columns(METADATA, table.columns) | mapping.find_columns("group", table.columns)
    )
    is_opt_in = is_stored and (
        mapping.has_role(METADATA) or (IGNORE, ALL_COLUMNS) in mapping.items or _is_pair_table(table, roles, mapping)
    )
    if not is_opt_in or (METADATA, ALL_COLUMNS) in mapping.items:
        metadata_roles = ("group",) if is_stored else ("group", "id")  # a unique count may have been taken for the id
        content_indices = get_assigned_indices(
            {role: groups for role, groups in roles.items() if role not in metadata_roles}
        )
        indices |= set(range(min(len(table.columns), MAX_DENSE_COLUMNS))) - content_indices
    indices -= mapping.find_columns(IGNORE, table.columns)
    names = table.columns
    return [
        MetadataColumn(
            names[index], index, index in class_indices or normalize_column_name(names[index]) in _CLASS_NAMES
        )
        for index in sorted(indices)
    ]


def read_metadata(cells: Sequence[Any], columns: Sequence[MetadataColumn], location: str) -> dict[str, str]:
    """Return the non-empty cells as strings. A list or a record is serialized as JSON."""
    metadata = {}
    for column in columns:
        cell = cells[column.column_index]
        if isinstance(cell, Collection) and not isinstance(cell, str):
            cell = json.dumps(cell, ensure_ascii=False, default=str) if len(cell) else ""
        if column.has_classes:  # a row with several classes has no class to route to
            class_names = parse_class_names(cell, location)
            cell = class_names[0] if len(class_names) == 1 else ""
        if text := parse_text(cell, location):
            metadata[column.name] = text
    return metadata


def _is_pair_table(table: Table, roles: Roles, mapping: ColumnMapping) -> bool:
    """Return whether the table has a column of queries beside the documents that are read from it."""
    text_indices = get_assigned_indices({"text": roles["text"]})
    query_indices = mapping.find_columns("query", table.columns, by_number=False)
    query_indices |= {index for index, name in enumerate(table.columns) if normalize_column_name(name) in _QUERY_NAMES}
    if query_indices - text_indices:
        return True
    if not any(
        name in normalize_column_name(table.columns[index]) for index in text_indices for name in _RESPONSE_NAMES
    ):
        return False
    other_columns = profile_columns(table, text_indices)
    return any(
        column.has_phrases and column.normalized_name not in get_aliases(TEXT_ROLES, "title")
        for column in other_columns
    )
