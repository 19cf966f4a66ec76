"""The output of `label`: a training table of graded candidates, or a review sheet for manual annotation."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from embedfit.data.column_mapping import PAIR_ROLES, get_aliases
from embedfit.data.delimited import Table
from embedfit.data.tables import read_table
from embedfit.data.types import SYNTHETIC_PREFIX, TICK_COLUMN, Corpus, NumberedCorpus, is_synthetic
from embedfit.labeling.passages import Query
from embedfit.runs.outputs import check_output_path
from embedfit.utils.errors import EmbedfitError, InputError
from embedfit.utils.files import write_csv, write_lines

_MAX_INLINE_LENGTH = 5000  # If any document has more characters, the table has only ids.
_SUFFIXES = (".csv", ".jsonl")
OutputRow = dict[str, object]


class GradedList(NamedTuple):
    query: str
    labels: dict[str, int]
    """By document id. A label above 0 marks a relevant document."""
    probabilities: dict[str, float]
    """The target distribution over the candidates, by document id."""
    group: str
    """A document id. Queries with the same group are assigned to the same split."""
    taken_from: str | None = None


def validate_output_path(output_path: Path, input_paths: Iterable[Path]) -> None:
    """Allow an earlier output to be replaced, unless it contains manual labels."""
    if output_path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--out must name a {' or '.join(_SUFFIXES)} file, not {output_path.name}.")
    check_output_path(output_path, input_paths)
    if output_path.is_file() and output_path.stat().st_size and not _is_fully_synthetic(output_path):
        raise InputError(
            f"{output_path} contains ticks or rows that are not model-labelled, so it is never overwritten. "
            "Choose another --out."
        )


def _is_fully_synthetic(path: Path) -> bool:
    try:
        table = read_table(path, get_aliases(PAIR_ROLES), None)
    except EmbedfitError:
        return False
    if not isinstance(table, Table):
        return False
    rows = (dict(zip(table.columns, cells, strict=False)) for _, cells in table.records)
    return all(
        not row[TICK_COLUMN] if TICK_COLUMN in row else is_synthetic(str(row.get("labelled_by"))) for row in rows
    )


def should_include_text(corpus: Corpus) -> bool:
    """A corpus without ids always needs the `document` column, since only the text identifies a document."""
    return isinstance(corpus, NumberedCorpus) or all(
        len(document.body) <= _MAX_INLINE_LENGTH for document in corpus.values()
    )


def build_training_rows(graded_lists: Sequence[GradedList], corpus: Corpus, labeler: str) -> list[OutputRow]:
    include_text = should_include_text(corpus)
    return [
        {
            "query": graded_list.query,
            **_build_document_cells(document_id, corpus, include_text=include_text),
            "label": graded_list.labels.get(document_id, 0),
            "teacher_score": float(f"{probability:.3g}"),
            "group": graded_list.group,
            **({"taken_from": graded_list.taken_from} if graded_list.taken_from else {}),
            "labelled_by": f"{SYNTHETIC_PREFIX}labelled: {labeler}",
        }
        for graded_list in graded_lists
        for document_id, probability in graded_list.probabilities.items()
    ]


def iter_review_rows(
    query: Query, passages: Mapping[str, str], corpus: Corpus, *, include_text: bool
) -> Iterator[OutputRow]:
    """Shuffle the candidates to hide the teacher's ranking. A generated query is marked as synthetic."""
    for document_id in Random(query.text).sample(list(passages), len(passages)):
        row: OutputRow = {"query": query.text, TICK_COLUMN: ""}
        row |= _build_document_cells(document_id, corpus, include_text=include_text)
        if not include_text:
            row["excerpt"] = passages[document_id]
        yield row | ({"labelled_by": f"{SYNTHETIC_PREFIX}written query"} if query.source_id else {})


def _build_document_cells(document_id: str, corpus: Corpus, *, include_text: bool) -> OutputRow:
    cells: OutputRow = {} if isinstance(corpus, NumberedCorpus) else {"document_id": document_id}
    return cells | ({"document": corpus[document_id].text} if include_text else {})


def write_table(output_path: Path, rows: Sequence[OutputRow]) -> None:
    if output_path.suffix.lower() == ".jsonl":
        write_lines(output_path, (json.dumps(row, ensure_ascii=False) for row in rows))
    else:
        write_csv(output_path, [list(rows[0]), *(list(row.values()) for row in rows)], encoding="utf-8-sig")
