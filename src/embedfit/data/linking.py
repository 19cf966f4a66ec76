"""Link rows to the queries and documents that they refer to, by id or by pasted text."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from embedfit.config.arguments import TextEquality
from embedfit.data.ambiguities import build_column_error, format_options
from embedfit.data.column_mapping import ROW_NUMBERS, ColumnMapping
from embedfit.data.delimited import Table
from embedfit.data.tables import parse_text, profile_columns
from embedfit.data.types import Corpus, Document, NumberedCorpus, RawSplit, Row, resolve_id
from embedfit.metrics.ranking import parse_number
from embedfit.text.normalization import EXCERPT, find_matches, normalize_punctuation, normalize_text
from embedfit.utils.console import truncate_text
from embedfit.utils.errors import InputError


def link_documents(split: RawSplit, fallback_corpus: Corpus | None, equality: TextEquality) -> RawSplit:
    """Return `split` with the id and the corpus document of each row.

    `fallback_corpus` is another split's corpus. It is used if `split` has none, and some row has only a document id.
    """
    corpus = split.corpus
    if corpus is None:
        inline_documents = {row.document_id: row.document for row in split.rows if row.document and row.document_id}
        unresolved_row = _find_first_unresolved(split.rows, inline_documents)
        if unresolved_row is None or (inline_documents and not fallback_corpus):
            return split.replace_rows(
                [
                    row._replace(document=row.document or inline_documents.get(row.document_id or ""))
                    for row in split.rows
                ]
            )
        if fallback_corpus is None:
            raise InputError(
                f"{unresolved_row.location}: a document has only an id and no text. Pass the documents with --corpus."
            )
        corpus = fallback_corpus

    pasted_texts = list(dict.fromkeys(row.document.text for row in split.rows if row.document and not row.document_id))
    ids_by_text = dict(zip(pasted_texts, find_document_ids(pasted_texts, corpus, equality), strict=True))
    rows = []
    for row in split.rows:
        document_id = row.document_id and resolve_id(row.document_id, corpus)
        if document_id is None and row.document:
            # The placeholder id is part of the split's fingerprint, so its wording is a stored format.
            placeholder_id = f"not in the corpus: {truncate_text(row.document.text, 120)}"
            document_id = ids_by_text[row.document.text] or placeholder_id
        rows.append(row._replace(document=corpus.get(document_id), document_id=document_id) if document_id else row)
    if rows and not split.by_class and not any(row.document for row in rows):
        first_id = str(rows[0].document_id)
        example_id = find_similar_ids([first_id], corpus).get(first_id, next(iter(corpus)))
        raise InputError(
            f"{rows[0].location}: no document named in this data is in the corpus. The first is "
            f"{rows[0].document_id!r}; the corpus's ids look like {example_id!r}."
        )
    return replace(split, rows=rows, corpus=corpus)


def link_queries(rows: list[Row], queries: Corpus) -> list[Row]:
    """Return `rows` with the text and the group of the query that each `query_id` refers to."""
    rows = [row._replace(query_id=resolve_id(row.query_id, queries)) if row.query_id else row for row in rows]
    if unresolved_row := next((row for row in rows if row.query_id and row.query_id not in queries), None):
        has_matches = any(row.query_id in queries for row in rows)
        problem = "is not among the queries" if has_matches else "matches no query, nor does any other judgment"
        raise InputError(
            f"{unresolved_row.location}: the query id {unresolved_row.query_id} {problem}. "
            f"The queries' ids look like {next(iter(queries))}."
        )
    linked_rows = []
    for row in rows:
        query = queries[row.query_id] if row.query_id else Document("")
        linked_rows.append(row._replace(query=query.text, group=row.group or query.group))
    return linked_rows


def check_has_id_column(
    corpus: Corpus | None, rows: Sequence[Row], side: str, mapping: ColumnMapping, *, has_query_table: bool
) -> None:
    """Raise if `rows` refer to `corpus` by id, but its ids are only row numbers. `side` is "query" or "document"."""
    if not isinstance(corpus, NumberedCorpus) or mapping.has_row_number_ids(side):
        return
    referenced_ids = {text_id for row in rows if (text_id := row.query_id if side == "query" else row.document_id)}
    table = corpus.table_sample
    role = f"{side}_id" if has_query_table and (table is None or table.has_header) else "id"
    columns = profile_columns(table) if table else ()
    options = format_options(
        mapping, role, [column.name for column in columns if not referenced_ids.isdisjoint(column.values)]
    )
    if any(resolve_id(referenced_id, corpus) in corpus for referenced_id in referenced_ids):
        options.append(f"If the ids count its rows from 1, pass {mapping.format_option(f'{role}={ROW_NUMBERS}')}")
    options = options or [f"Name the id column with --columns {role}=NAME."]
    problem = f"no column is known to hold ids, but {rows[0].location} refers to each {side} by id."
    raise build_column_error(table, problem, options) if table else InputError("\n".join([problem, *options]))


def detect_id_table_header(table: Table, references: Mapping[str, Corpus]) -> Table:
    """Return a table of ids with its first row as the header, if the second row has ids and the first has none."""
    if table.has_header or len(table.records) < 2:
        return table

    def has_ids(cells: list[str]) -> bool:
        return any(resolve_id(cell, corpus) in corpus for cell in cells for corpus in references.values())

    first_cells, second_cells = ([parse_text(cell, table.name) for cell in cells] for _, cells in table.records[:2])
    if has_ids(first_cells) or not has_ids(second_cells) or any(parse_number(cell) is not None for cell in first_cells):
        return table
    return replace(table, columns=first_cells, records=table.records[1:], has_header=True)


def find_similar_ids(missing_ids: Collection[str], corpus: Corpus) -> dict[str, str]:
    """Map each id to a corpus id that differs only in case, leading zeros or a trailing `.0`, if there is one."""

    def normalize_id(document_id: str) -> str:
        return document_id.casefold().removesuffix(".0").lstrip("0")

    corpus_ids = {normalize_id(document_id): document_id for document_id in corpus} if missing_ids else {}
    return {name: corpus_ids[normalize_id(name)] for name in missing_ids if normalize_id(name) in corpus_ids}


def find_document_ids(texts: Sequence[str], corpus: Corpus, equality: TextEquality) -> list[str | None]:
    """Return the id of the corpus document that matches each text, or None.

    An exact match has priority over a normalized one, then over a text that is an id, then over an excerpt.
    """
    ids_by_text: dict[str, str] = {}
    for normalize in (str, partial(normalize_text, same=equality), partial(normalize_punctuation, same=equality)):
        if unmatched_texts := [text for text in texts if text not in ids_by_text]:
            ids_by_key = _index_documents(corpus, normalize)
            for text in unmatched_texts:
                if document_id := ids_by_key.get(normalize(text)):
                    ids_by_text[text] = document_id
    ids_by_text |= {text: text for text in texts if text not in ids_by_text and text in corpus}
    if unmatched_texts := [text for text in texts if text not in ids_by_text]:
        document_ids = list(corpus)
        document_texts = [document.text for document in corpus.values()]
        match_indices = find_matches(unmatched_texts, document_texts, EXCERPT, equality).tolist()
        for text, index in zip(unmatched_texts, match_indices, strict=True):
            if index >= 0 and _is_valid_excerpt(text, document_texts[index]):
                ids_by_text[text] = document_ids[index]
    return [ids_by_text.get(text) for text in texts]


def _find_first_unresolved(rows: Sequence[Row], corpus: Corpus) -> Row | None:
    return next((row for row in rows if row.document_id and row.document_id not in corpus), None)


def _index_documents(corpus: Corpus, normalize: Callable[[str], str]) -> dict[str, str | None]:
    """Map normalized texts to ids. A full text has priority over a body, and a body over a unique title."""
    ids_by_key: dict[str, str | None] = {}
    for document_id, document in corpus.items():
        if document.title:
            title = normalize(document.title)
            ids_by_key[title] = None if title in ids_by_key else document_id
    # In reverse order, the first of several equal documents is kept.
    for document_id, document in reversed(corpus.items()):
        if document.title:
            ids_by_key[normalize(document.body)] = document_id
    for document_id, document in reversed(corpus.items()):
        ids_by_key[normalize(document.text)] = document_id
    return ids_by_key


def _is_valid_excerpt(text: str, document_text: str) -> bool:
    """An excerpt may differ in a few words, but not in a number: another dose or price makes another document."""
    return len(document_text) >= len(text) / 2 and _extract_numbers(text) <= _extract_numbers(document_text)


def _extract_numbers(text: str) -> set[str]:
    return set(re.findall(r"\d+(?:[.,:]\d+)*", normalize_text(text)))
