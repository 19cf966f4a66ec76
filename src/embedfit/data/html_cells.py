"""Replace the HTML in a table's text columns with its text."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from embedfit.data.column_mapping import RAW, ColumnMapping, Roles, get_assigned_indices
from embedfit.data.delimited import Table
from embedfit.data.html_text import extract_html_text
from embedfit.data.tables import ColumnProfile, parse_list

HTML_ROLES = ("query", "document", "negative", "text")
"""The roles whose cells may be HTML."""

_BLOCK_TAGS = "html|body|div|p|h[1-6]|ul|ol|li|table|blockquote|pre|section|article"
_TAGS = f"{_BLOCK_TAGS}|a|b|i|u|em|strong|span|font|code"
_MARKUP = re.compile(rf"</(?:{_TAGS})>|<br ?/?>|<p>", re.IGNORECASE)
_ENTITY = re.compile(r"&(?:[A-Za-z]\w{1,30}|#x?[\dA-Fa-f]{1,7});")
_DOCUMENT_START = re.compile(rf"\s*<(?:!doctype|meta|{_BLOCK_TAGS})[\s>]", re.IGNORECASE)


def convert_html_cells(table: Table, roles: Roles, mapping: ColumnMapping) -> Table:
    """Return `table` with the HTML in its text columns converted to text, except in the columns that `raw=` names.

    A column is HTML if its name says so or at least half of its values have tags. In other columns only cells that
    are HTML from start to end are converted, so a question about `</div>` stays as it is.
    """
    indices = get_assigned_indices({role: roles[role] for role in HTML_ROLES if role in roles})
    records = list(table.records)
    converted_columns = []
    for index in sorted(indices - mapping.find_columns(RAW, table.columns)):
        is_html = _has_markup if _is_html_column(ColumnProfile(table, index)) else _is_html_document
        converted_count = 0
        for row_index, (line, cells) in enumerate(records):
            if (converted_cell := _convert_cell(cells[index], is_html)) is not None:
                converted_cells = list(cells)
                converted_cells[index] = converted_cell
                records[row_index] = (line, converted_cells)
                converted_count += 1
        if converted_count:
            converted_columns.append(table.columns[index])
    notes = [
        f"HTML in {name!r} is read as text; to keep the tags, pass --columns {RAW}=NAME" for name in converted_columns
    ]
    return replace(table, records=records, notes=[*table.notes, *notes])


def _convert_cell(cell: Any, is_html: Callable[[str], bool]) -> str | list[Any] | None:
    """Return the converted cell, or None if it has no HTML. The items of a list are converted separately."""
    items = parse_list(cell)
    if items is None:
        return extract_html_text(cell) if isinstance(cell, str) and is_html(cell) else None
    converted_items = [extract_html_text(item) if isinstance(item, str) and is_html(item) else item for item in items]
    return converted_items if any(new is not old for new, old in zip(converted_items, items, strict=True)) else None


def _is_html_column(column: ColumnProfile) -> bool:
    texts = [item for cell in column.cells for item in parse_list(cell) or [cell] if isinstance(item, str) and item]
    markup_count = sum("<" in text and _MARKUP.search(text) is not None for text in texts)
    return "html" in column.normalized_name or 2 * markup_count >= max(len(texts), 3)


def _has_markup(text: str) -> bool:
    return bool(_MARKUP.search(text) or _ENTITY.search(text) or _DOCUMENT_START.match(text))


def _is_html_document(text: str) -> bool:
    return bool(_DOCUMENT_START.match(text) and text.rstrip().endswith(">") and _MARKUP.search(text))
