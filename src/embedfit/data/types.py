"""The results of data loading: documents, rows, raw splits with their fingerprints, and input summaries."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from embedfit.data.tasks import Task
from embedfit.utils.console import format_count, truncate_text

if TYPE_CHECKING:
    from embedfit.data.delimited import Table

SPLITS = ("train", "validation", "test")
UNSPLIT = ""
"""The split name of rows that are not assigned to a split."""
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "development"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""Maps each accepted spelling to its name in `SPLITS`."""

SYNTHETIC_PREFIX = "model-"
"""The prefix of `labelled_by` in synthetic rows."""
TICK_COLUMN = "tick"
"""The name of the label column in the review sheets that `label` writes."""

_MAX_LISTED_NAMES = 20


class InputSummary(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one file, directory or Python object was parsed. It is logged, and stored in `audit.json`."""

    name: str
    rows: int | None
    """The number of rows or documents. None for a streamed file."""
    encoding: str | None = None
    roles: dict[str, str] = {}
    """The column names of each role."""
    unread: list[str] = []
    """The columns of a table, or the files of a directory, that were not read."""
    example: dict[str, str] = {}
    """The parsed fields of the first row."""
    notes: list[str] = []

    def format_lines(self) -> list[str]:
        size = "streamed" if self.rows is None else format_count(self.rows, "entry", "entries")
        details = f"{size}, {self.encoding}" if self.encoding else size
        roles = "; ".join(f"{role} = {columns}" for role, columns in self.roles.items())
        lines = [f"Read {self.name} ({details}){': ' if roles else ''}{truncate_text(roles, 300)}"]
        if self.unread:
            names = ", ".join(truncate_text(name, 150) for name in self.unread[:_MAX_LISTED_NAMES])
            omitted_count = len(self.unread) - _MAX_LISTED_NAMES
            lines.append(f"  not read: {names}" + (f", and {omitted_count:,} more" if omitted_count > 0 else ""))
        if self.example:
            lines.append("  first: " + "; ".join(f"{role} {text!r}" for role, text in self.example.items()))
        return [*lines, *(f"  {note}" for note in self.notes)]


class Document(NamedTuple):
    body: str
    title: str = ""
    group: str | None = None
    metadata: dict[str, str] | None = None
    """The other columns of the row, if `TextSelection.metadata` requests them."""

    @property
    def text(self) -> str:
        return f"{self.title} {self.body}".strip() if self.title else self.body.strip()


Corpus = dict[str, Document]
"""Documents by id."""


class NumberedCorpus(Corpus):
    """A corpus without an id column. Its ids are line or row numbers from 1."""

    table_sample: "Table | None" = None
    """The first rows of the source table, in which error messages look for the missing id column."""


class FileCorpus(Corpus):
    """The documents of a directory. Its ids are relative paths."""

    unreadable: frozenset[str] = frozenset()
    """Ids of files that could not be read, or only in part. An id that ends in "/" is a directory."""


class TextSelection(NamedTuple):
    """Options for reading unlabeled texts."""

    ids: bool = True
    """Whether texts are keyed by their id column. Otherwise every row is a text, even an empty or repeated one."""
    queries: bool = False
    """Whether to read the queries of a dataset or of a table of pairs, instead of the documents."""
    metadata: bool = False
    """Whether to fill `Document.metadata`."""
    side: str = "document"
    """The role in `--columns` that may name the text column: "query" or "document"."""


DOCUMENTS = TextSelection()
ALL_ROWS = TextSelection(ids=False)
QUERIES = TextSelection(queries=True, side="query")


class SyntheticOrigin(NamedTuple):
    """The provenance of a model-labeled row."""

    by: str
    """The value of the `labelled_by` column."""
    target: float | None = None
    """The teacher's probability for this document, among the query's candidates."""
    taken_from: str | None = None
    """The id of the document that the query is an excerpt of. It is excluded from the query's results."""


class Row(NamedTuple):
    """A query with a document, a text with its class, or a query without a relevant document."""

    location: str
    """The file and line, for messages."""
    query: str
    document: Document | None = None
    """None if the row has no document, or if the corpus lacks it."""
    grade: float = 1.0
    query_id: str | None = None
    document_id: str | None = None
    negatives: tuple[str, ...] = ()
    class_name: str | None = None
    group: str | None = None
    is_rated: bool = True
    """False if the label cell is empty."""
    synthetic: SyntheticOrigin | None = None
    conflicting_classes: tuple[str, ...] = ()
    """The classes of a row that has several. Its `class_name` is None."""

    @property
    def is_labeled(self) -> bool:
        return self.is_rated and (
            self.document is not None or self.document_id is not None or self.class_name is not None
        )

    @property
    def has_missing_document(self) -> bool:
        """Whether the row refers to a relevant document that the corpus lacks."""
        return self.document is None and self.document_id is not None and self.grade > 0


@dataclass(frozen=True)
class RawSplit:
    """The rows of one split before the audit, and the corpus that came with them, if any."""

    rows: list[Row]
    task: Task
    corpus: Corpus | None = None
    by_class: bool = False
    """Whether the rows are texts with a class, instead of pairs."""
    is_qrels: bool = False
    """Whether the rows are TREC qrels, in which a query without a relevant document is still scored."""
    out_of_scope: frozenset[str] = frozenset()
    """For routing, the normalized names of the classes whose queries should be rejected."""
    read: tuple[InputSummary, ...] = ()
    """The summaries of all inputs of the dataset."""

    def replace_rows(self, rows: list[Row]) -> "RawSplit":
        return replace(self, rows=rows)


def resolve_id(text_id: str, corpus: Corpus) -> str:
    """Return `text_id` as `corpus` spells it. pandas saves 12 as 12.0 in a column that has missing values."""
    integer_id = text_id.removesuffix(".0")
    return integer_id if text_id not in corpus and integer_id in corpus else text_id


def is_synthetic(labeled_by: str) -> bool:
    """Return whether this value of `labelled_by` marks a synthetic row."""
    return labeled_by.strip().lower().startswith(SYNTHETIC_PREFIX)


def compute_fingerprints(splits: Mapping[str, RawSplit]) -> dict[str, str]:
    """Return a hash of each split's content, which is independent of the file format and location."""
    return {name: _compute_fingerprint(split) for name, split in splits.items()}


def _compute_fingerprint(split: RawSplit) -> str:
    # Runs store the hash, so the hashed text is a stored format. It must not follow changes to the classes.
    digest = hashlib.sha256()
    for row in split.rows:
        fields = (row.grade, row.query_id, row.document_id, row.negatives, row.class_name, row.group)
        digest.update(f"({row.query!r}, {_serialize_document(row.document)}, {repr(fields)[1:]}".encode())
        if origin := row.synthetic:
            digest.update(repr((origin.by, origin.target, origin.taken_from)).encode())
    for document_id, document in (split.corpus or {}).items():
        digest.update(f"({document_id!r}, {_serialize_document(document)})".encode())
    return digest.hexdigest()


def _serialize_document(document: Document | None) -> str:
    if document is None:
        return "None"
    return f"Document(body={document.body!r}, title={document.title!r}, group={document.group!r})"
