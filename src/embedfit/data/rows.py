"""The raw split stage: convert a table with column roles to raw splits or a corpus, and infer the dataset's task."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from operator import itemgetter
from typing import Any

from embedfit.config.arguments import DataArguments
from embedfit.data.clicks import aggregate_clicks, is_click_log
from embedfit.data.column_mapping import (
    TEXT_ROLES,
    Roles,
    format_names,
    get_aliases,
    get_assigned_indices,
    get_first_index,
    normalize_column_name,
)
from embedfit.data.delimited import Record, Table
from embedfit.data.labels import LabelContext, LabelScale, infer_label_scale, parse_grade, parse_label, parse_ticks
from embedfit.data.metadata import MetadataColumn, read_metadata
from embedfit.data.roles import get_normalized_name, is_review_sheet
from embedfit.data.tables import parse_class_names, parse_list, parse_text
from embedfit.data.tasks import Task
from embedfit.data.types import (
    SPLIT_NAMES,
    UNSPLIT,
    Corpus,
    Document,
    InputSummary,
    NumberedCorpus,
    RawSplit,
    Row,
    SyntheticOrigin,
    TextSelection,
    is_synthetic,
)
from embedfit.metrics.ranking import parse_number
from embedfit.text.normalization import normalize_class_name
from embedfit.utils.console import format_count, logger, truncate_text
from embedfit.utils.errors import InputError
from embedfit.utils.files import unescape_csv_formula

Cells = Sequence[Any]

_HOP_MARKER = re.compile(r"^<\d+-hop>\s*")
"""RAGAS puts it before each passage of a multi-hop question."""


class _RowParser:
    """Parses the cells of a row by their roles."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._indices = {role: [index for group in groups for index in group] for role, groups in roles.items()}

    def parse_text(self, cells: Cells, role: str, location: str) -> str:
        """Return the joined text of the role's columns, or "" if no column has the role."""
        indices = self._indices.get(role)
        if indices is None:
            return ""
        if len(indices) > 1:
            return _join_cells(cells, indices, location)
        cell = cells[indices[0]]
        return parse_label(cell, location) if role == "label" else parse_text(cell, location)

    def parse_split_name(self, cells: Cells, location: str) -> str:
        if "split" not in self._roles:
            return UNSPLIT
        name = self.parse_text(cells, "split", location)
        if name.lower() not in SPLIT_NAMES:
            raise InputError(f"{location}: the split is {name!r}. Write train, validation or test.")
        return SPLIT_NAMES[name.lower()]

    def parse_rows(self, cells: Cells, location: str, grades: Mapping[str, float]) -> list[Row]:
        """Return one row for each document and each negative id in `cells`, and at least one."""
        documents = self._parse_identified_documents(cells, location)
        origin = self._parse_synthetic_origin(cells, location) if "labelled_by" in self._roles else None
        grade: float | None = 1.0
        if "label" in self._roles and documents:
            label = self.parse_text(cells, "label", location)
            # A pair that the user appended to a table of synthetic rows is relevant even without a label.
            is_appended_pair = "labelled_by" in self._roles and not (origin or label)
            grade = grades.get(label, 1.0 if is_appended_pair else None)
        negatives = tuple([document.text for _, document in self._parse_documents(cells, "negative", location)])
        query = self.parse_text(cells, "query", location)
        query_id = self.parse_text(cells, "query_id", location) or None
        group = self.parse_text(cells, "group", location) or None
        class_names = self._parse_class_names(cells, location)
        if len(class_names) > 1:
            return [
                Row(location, query, query_id=query_id, group=group, synthetic=origin, conflicting_classes=class_names)
            ]
        rows = [
            Row(
                location,
                query,
                document,
                grade=grade or 0.0,
                query_id=query_id,
                document_id=document_id,
                negatives=negatives,
                class_name=class_names[0] if class_names else None,
                group=group,
                is_rated=grade is not None,
                synthetic=origin,
            )
            for document_id, document in documents or [(None, None)]
        ]
        for negative_id in self._parse_ids(cells, "negative_id", location):
            rows.append(
                Row(
                    location,
                    query,
                    grade=0.0,
                    query_id=query_id,
                    document_id=negative_id,
                    group=group,
                    synthetic=origin,
                )
            )
        return rows

    def _parse_identified_documents(self, cells: Cells, location: str) -> Sequence[tuple[str | None, Document | None]]:
        """Return pairs of an id and a document. Ids and texts are paired only if there are equally many."""
        documents = self._parse_documents(cells, "document", location, self.parse_text(cells, "title", location))
        document_ids = self._parse_ids(cells, "document_id", location)
        if not document_ids:
            return documents
        paired_documents = [document for _, document in documents] if len(documents) == len(document_ids) else []
        return list(zip_longest(document_ids, paired_documents))

    def _parse_documents(
        self, cells: Cells, role: str, location: str, title: str = ""
    ) -> list[tuple[str | None, Document]]:
        """Return the role's non-empty documents, each with its id if it is a record. A cell may hold a list."""
        if role not in self._roles:
            return []
        documents: list[tuple[str | None, Document]] = []
        for group in self._roles[role]:
            items = parse_list(cells[group[0]]) if len(group) == 1 else None
            if items is None:
                documents.append((None, Document(_join_cells(cells, group, location), title)))
            else:
                documents += [_parse_list_item(item, location, title) for item in items]
        return [(document_id, document) for document_id, document in documents if document.body]

    def _parse_ids(self, cells: Cells, role: str, location: str) -> list[str]:
        return [document.body for _, document in self._parse_documents(cells, role, location)]

    def _parse_class_names(self, cells: Cells, location: str) -> tuple[str, ...]:
        indices = self._indices.get("class", [])
        if len(indices) == 1:
            return tuple(parse_class_names(cells[indices[0]], location))
        class_name = self.parse_text(cells, "class", location)
        return (class_name,) if class_name else ()

    def _parse_synthetic_origin(self, cells: Cells, location: str) -> SyntheticOrigin | None:
        labeled_by = self.parse_text(cells, "labelled_by", location)
        teacher_score = self.parse_text(cells, "teacher_score", location)
        if not is_synthetic(labeled_by):
            return None
        target = parse_number(teacher_score)
        if teacher_score and (target is None or target < 0):
            raise InputError(f"{location}: the teacher_score is {teacher_score!r}, but must be a non-negative number.")
        return SyntheticOrigin(labeled_by, target, self.parse_text(cells, "taken_from", location) or None)


def build_raw_splits(table: Table, roles: Roles, arguments: DataArguments) -> tuple[dict[str, RawSplit], InputSummary]:
    """Return the table's rows by split name. Ids are not resolved yet; see `linking`."""
    if "labelled_by" in roles or is_review_sheet(table, roles):  # embedfit wrote the table, and escaped formulas
        records: list[Record] = [(line, list(map(unescape_csv_formula, cells))) for line, cells in table.records]
        table = replace(table, records=records)
    parser = _RowParser(roles)
    scale = _infer_table_label_scale(table, roles, parser, arguments)
    rows_by_split: dict[str, list[Row]] = defaultdict(list)
    implied_count = 0
    for line, cells in table.records:
        location = table.format_location(line)
        if "implied" in roles and parse_grade(parser.parse_text(cells, "implied", location)):
            implied_count += 1
        else:
            rows_by_split[parser.parse_split_name(cells, location)] += parser.parse_rows(cells, location, scale.grades)
    all_rows = [row for rows in rows_by_split.values() for row in rows]
    notes = [*table.notes, *_describe_labels(all_rows, scale, implied_count)]

    task = Task.ROUTE if "class" in roles else Task.SEARCH
    is_qrels = "query" not in roles and "label" in roles
    may_be_click_log = scale.grades and arguments.task in (None, Task.SEARCH) and not arguments.symmetric
    if scale.is_similarity:
        task = Task.SIMILARITY
    elif may_be_click_log and is_click_log(all_rows, table.columns[get_first_index(roles, "label")]):
        rows_by_split = {name: aggregate_clicks(rows) for name, rows in rows_by_split.items()}
        is_qrels = False  # unlike qrels, a log does not assert that a query without clicks has no relevant document
        pair_count = sum(map(len, rows_by_split.values()))
        notes.append(f"{format_count(pair_count, 'pair')}, graded 0 to 3 by smoothed click rate")

    first_row = next((rows[0] for rows in rows_by_split.values()), Row("", ""))
    example = summarize_row(first_row, has_grade="label" in roles)
    splits = {
        name: RawSplit(rows, task, by_class="class" in roles, is_qrels=is_qrels) for name, rows in rows_by_split.items()
    }
    return splits, _summarize_table(table, roles, len(table.records), example, notes)


def build_corpus(
    table: Table, roles: Roles, selection: TextSelection, metadata_columns: Sequence[MetadataColumn] = ()
) -> tuple[Corpus, InputSummary]:
    """Return the table's texts by id. Without an id column, the id is the row number from 1."""
    parser = _RowParser(roles)
    has_ids = selection.ids and "id" in roles
    records = table.records
    if table.blank_lines and not selection.ids:
        blank_records = [(line, [""] * len(table.columns)) for line in table.blank_lines]
        records = sorted([*records, *blank_records], key=itemgetter(0))
    corpus: Corpus = {} if has_ids else NumberedCorpus()
    for row_number, (line, cells) in enumerate(records, 1):
        location = table.format_location(line)
        document_id = parser.parse_text(cells, "id", location) if has_ids else str(row_number)
        if not document_id:
            raise InputError(f"{location}: the id is empty.")
        document = Document(
            parser.parse_text(cells, "text", location),
            parser.parse_text(cells, "title", location),
            (parser.parse_text(cells, "group", location) or None) if "group" in roles else None,
            read_metadata(cells, metadata_columns, location) if metadata_columns else None,
        )
        previous = corpus.setdefault(document_id, document)
        if previous is document or not document.text:  # a product's variant rows repeat its id without its text
            continue
        if not previous.text:
            corpus[document_id] = document
        elif previous._replace(metadata=None) != document._replace(metadata=None):
            raise InputError(
                f"{location}: the id {document_id} is used again, for another text. Give each text a unique id."
            )

    notes = list(table.notes)
    if repeat_count := len(records) - len(corpus):
        notes.append(f"{format_count(repeat_count, 'row')} with a repeated id and the same text or none, merged")
    if selection.metadata and selection.ids:
        if metadata_columns:
            notes.append("metadata: " + format_names([column.name for column in metadata_columns]))
        elif len(get_assigned_indices(roles)) < len(table.columns):
            notes.append("no metadata is kept; name columns to keep with --columns metadata=A+B")
    first_id, first_document = next(iter(corpus.items()))
    example = _format_example({"id": first_id if selection.ids else None, "text": first_document.text})
    return corpus, _summarize_table(table, roles, len(records), example, notes)


def summarize_row(row: Row, *, has_grade: bool) -> dict[str, str]:
    """Return the non-empty fields of `row`, for `InputSummary.example`."""
    return _format_example(
        {
            "query": row.query or row.query_id,
            "document": row.document.text if row.document else row.document_id,
            "class": row.class_name,
            "grade": f"{row.grade:g}" if has_grade and row.is_labeled else None,
        }
    )


def infer_task(splits: Mapping[str, RawSplit], arguments: DataArguments) -> Task:
    """Return the one task of all splits, from the options and from the task that each split's columns imply."""
    first_split = next(iter(splits.values()))
    if len({split.by_class for split in splits.values()}) > 1:
        raise InputError("One split has texts with a class, and another has pairs. Give them the same columns.")
    if arguments.symmetric and arguments.task in (Task.SEARCH, Task.ROUTE):
        raise InputError(f"--symmetric means --task paraphrase, not {arguments.task}. Pass only one of them.")

    task = Task(arguments.task or first_split.task)
    if any(split.task is Task.SIMILARITY for split in splits.values()):
        task = Task.SIMILARITY
    elif arguments.symmetric and task is not Task.SIMILARITY:
        task = Task.PARAPHRASE

    if first_split.by_class and task not in (Task.ROUTE, Task.PARAPHRASE):
        raise InputError(f"--task {task} needs pairs, but these are texts with a class. Use route or paraphrase.")
    if task is Task.ROUTE and (not first_split.by_class or first_split.corpus):
        raise InputError("--task route needs a text and a class in each row, and no --corpus.")
    if arguments.none is not None and task is not Task.ROUTE:
        raise InputError(f"--none names a class under --task route, but the task is {task}.")
    return task


def find_out_of_scope_classes(splits: Mapping[str, RawSplit], none_class: str | None) -> frozenset[str]:
    """Return the normalized names of `none_class` and of the held-out classes that have no training example."""
    classes_by_split = {
        name: {normalize_class_name(row.class_name): row.class_name for row in split.rows if row.class_name}
        for name, split in splits.items()
    }
    class_names = {key: name for classes in classes_by_split.values() for key, name in classes.items()}
    none_keys = set() if none_class is None else {normalize_class_name(none_class)}
    if not none_keys <= class_names.keys():
        raise InputError(
            f"--none: no row has the class {none_class!r}. The classes are: {format_names(list(class_names.values()))}."
        )
    untrained_keys = class_names.keys() - classes_by_split.get("train", class_names).keys() - none_keys
    if untrained_keys:
        untrained_names = format_names(sorted(class_names[key] for key in untrained_keys))
        logger.info(f"Out of scope, since no training example has that class: {untrained_names}.")
    return frozenset(none_keys | untrained_keys)


def _join_cells(cells: Cells, indices: Sequence[int], location: str) -> str:
    return " ".join(filter(None, [parse_text(cells[index], location) for index in indices]))


def _parse_list_item(item: Any, location: str, title: str) -> tuple[str | None, Document]:
    """Return the id and the document of a text, or of a record such as DPR's and Tevatron's."""
    if not isinstance(item, Mapping):
        return None, Document(_HOP_MARKER.sub("", parse_text(item, location)), title)
    fields = {normalize_column_name(name): value for name, value in item.items()}

    def get_field(role: str) -> Any:
        aliases = get_aliases(TEXT_ROLES, role)
        return next((value for name, value in fields.items() if name in aliases), None)

    body = get_field("text")
    if body is None:
        raise InputError(f"{location}: a record has no text. Its fields are: {format_names(list(map(str, item)))}.")
    document_id = parse_text(get_field("id"), location) or None
    return document_id, Document(parse_text(body, location), parse_text(fields.get("title"), location))


def _infer_table_label_scale(table: Table, roles: Roles, parser: _RowParser, arguments: DataArguments) -> LabelScale:
    if "label" not in roles or "class" in roles:
        return LabelScale({})
    labels = {parser.parse_text(cells, "label", table.name) for _, cells in table.records} - {""}
    if is_review_sheet(table, roles):
        return LabelScale(parse_ticks(labels, arguments.labels, table.name))
    query_role = "query" if "query" in roles else "query_id"
    queries = {parser.parse_text(cells, query_role, table.name) for _, cells in table.records}
    is_qrels = "query" not in roles and "rating" not in get_normalized_name(table, roles, "label")
    context = LabelContext(
        table_name=table.name,
        label_column=table.columns[get_first_index(roles, "label")],
        query_column=get_normalized_name(table, roles, "query"),
        document_column=get_normalized_name(table, roles, "document"),
        has_document_ids="document_id" in roles,
        integers_are_grades=is_qrels or "labelled_by" in roles,
        has_negatives="negative" in roles,
        has_multiple_rows_per_query=len(table.records) >= 2 * len(queries),
    )
    return infer_label_scale(labels, context, arguments)


def _describe_labels(rows: Sequence[Row], scale: LabelScale, implied_count: int) -> list[str]:
    """Return the summary's notes on synthetic rows, implied rows, and grades other than a plain 0 and 1."""
    notes = []
    if synthetic_count := sum(row.synthetic is not None for row in rows):
        notes.append(f"model-labelled: {format_count(synthetic_count, 'row')}")
    if implied_count:
        notes.append(
            f"{format_count(implied_count, 'row')} marked as implied will be derived again, not read as labels"
        )
    grades = scale.grades
    if not scale.is_similarity and any(parse_grade(label) != grade or grade > 1 for label, grade in grades.items()):
        notes.append(
            "grades: " + truncate_text(", ".join(f"{label} = {grades[label]:g}" for label in sorted(grades)), 200)
        )
    return notes


def _format_example(fields: Mapping[str, str | None]) -> dict[str, str]:
    return {role: truncate_text(value, 80) for role, value in fields.items() if value}


def _summarize_table(
    table: Table, roles: Roles, row_count: int, example: dict[str, str], notes: list[str]
) -> InputSummary:
    names = table.columns if table.has_header else [f"column {name}" for name in table.columns]
    assigned_indices = get_assigned_indices(roles)
    return InputSummary(
        name=re.split(r"[/\\]", table.name)[-1],
        rows=row_count,
        encoding=table.encoding,
        roles={
            role: ", ".join("+".join(names[index] for index in group) for group in groups)
            for role, groups in roles.items()
        },
        unread=[name for index, name in enumerate(names) if index not in assigned_indices],
        example=example,
        notes=notes,
    )
