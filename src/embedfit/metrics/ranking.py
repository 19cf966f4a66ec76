"""Ranked search results with one tie-breaking rule for all measures, and the file formats of runs and qrels."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from itertools import chain, count, pairwise
from typing import TYPE_CHECKING, NamedTuple, NoReturn
from urllib.parse import quote

import numpy as np

from embedfit.config.arguments import TieBreaking
from embedfit.utils.arrays import BoolArray, FloatArray, IntArray, compute_offsets, deduplicate
from embedfit.utils.console import truncate_text
from embedfit.utils.errors import EmbedfitError, InputError
from embedfit.utils.files import decode_lines, read_bytes
from embedfit.utils.serialization import to_data_frame

if TYPE_CHECKING:
    import pandas

_WHITESPACE = re.compile(r"\s")
_RUN_FORMAT = "`query Q0 document rank score tag`"
_RUN_DTYPE = np.dtype([("query", np.int64), ("document", object), ("score", np.float64)])
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MAX_HEADER_LINE = 5
_HEADER_PATTERN = re.compile(r"score|rel|grade|label|judg", re.IGNORECASE)
_COLUMN_NAME_PATTERN = re.compile(
    r"(?P<query>(q|query|topic|question)(id|no)?)"
    r"|(?P<document>(d|doc|document|corpus|p|passage)(id|no)?)"
    r"|(?P<grade>score|rel|relevance|grade|label|judge?ment)"
    r"|(?P<rank>rank)"
)
"""Matches a lowercase column name without punctuation. The name of the matching group is the column's role."""


@dataclass(frozen=True)
class Hits:
    """Parallel arrays of query indices, document indices and scores."""

    queries: IntArray
    documents: IntArray
    scores: FloatArray

    def __getitem__(self, selection: IntArray | BoolArray | slice) -> "Hits":
        return Hits(self.queries[selection], self.documents[selection], self.scores[selection])

    @staticmethod
    def concatenate(batches: Sequence["Hits"]) -> "Hits":
        batches = batches or [Hits(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))]
        return Hits(
            np.concatenate([batch.queries for batch in batches]),
            np.concatenate([batch.documents for batch in batches]),
            np.concatenate([batch.scores for batch in batches]),
        )

    def compute_ranks(self) -> IntArray:
        """Return each hit's zero-based rank within its query. The hits must be sorted."""
        ranks: IntArray = np.arange(len(self.queries)) - compute_offsets(np.bincount(self.queries))[self.queries]
        return ranks

    def sort(self, document_ids: Sequence[str], ties: TieBreaking, top_k: int | None = None) -> "Hits":
        """Sort by query, descending float32 score and the rule `ties`, and then keep the `top_k` of each query.

        The rule `corpus` breaks ties by document index, and the other rules by document id.
        """
        scores = self.scores.astype(np.float32) + np.float32(0)  # turns -0.0 into 0.0
        # One sort of 64-bit keys is much faster than a sort by two columns. The upper 32 bits hold the query.
        keys = self.queries.astype(np.uint64) << np.uint64(32) | _to_descending_keys(scores)
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        equals_previous = np.concatenate([[False], keys[1:] == keys[:-1], [False]])
        tied = np.flatnonzero(equals_previous[1:] | equals_previous[:-1])
        if len(tied):
            tie_keys = self.documents[order[tied]]
            if ties != "corpus":  # only the ids of tied documents are looked up
                unique_ids, id_indices = deduplicate([document_ids[index] for index in tie_keys.tolist()])
                id_order = sorted(range(len(unique_ids)), key=unique_ids.__getitem__, reverse=ties == "descending")
                tie_keys = np.argsort(id_order)[id_indices]
            order[tied] = order[tied][np.lexsort((tie_keys, keys[tied]))]
        sorted_hits = Hits(self.queries[order], self.documents[order], scores[order])
        return sorted_hits if top_k is None else sorted_hits[sorted_hits.compute_ranks() < top_k]


def _to_descending_keys(scores: FloatArray) -> IntArray:
    """Map float32 scores to unsigned integers whose ascending order is the scores' descending order.

    A float's bit pattern increases with its magnitude, and a negative float has the top bit set. Negative scores
    therefore already sort last and in the right order. The other scores need their lower 31 bits inverted.
    """
    bits = scores.view(np.uint32)
    return np.where(scores < 0, bits, ~bits & np.uint32(0x7FFFFFFF))


@dataclass(frozen=True)
class Ranking:
    """Sorted hits, with the query ids and document ids that they index. `documents` may repeat an id."""

    queries: Sequence[str]
    documents: Sequence[str]
    hits: Hits

    def truncate(self, top_k: int) -> "Ranking":
        return Ranking(self.queries, self.documents, self.hits[self.hits.compute_ranks() < top_k])

    def select_queries(self, query_ids: Collection[str]) -> "Ranking":
        """Return a ranking with only the hits of `query_ids`."""
        is_selected = np.array([query_id in query_ids for query_id in self.queries], bool)
        return Ranking(self.queries, self.documents, self.hits[is_selected[self.hits.queries]])

    def rename_ids(self, new_ids: Mapping[str, str]) -> "Ranking":
        queries = [new_ids.get(query_id, query_id) for query_id in self.queries]
        documents = [new_ids.get(document_id, document_id) for document_id in self.documents]
        return Ranking(queries, documents, self.hits)

    def to_pandas(self) -> "pandas.DataFrame":
        columns = ["query", "id", "rank", "score"]
        return to_data_frame((dict(zip(columns, hit, strict=True)) for hit in self), columns)

    def __iter__(self) -> Iterator[tuple[str, str, int, float]]:
        """Yield the query id, document id, one-based rank and score of each hit."""
        hits = self.hits
        columns = hits.queries.tolist(), hits.documents.tolist(), hits.compute_ranks().tolist(), hits.scores.tolist()
        for query_index, document_index, rank, score in zip(*columns, strict=True):
            yield self.queries[query_index], self.documents[document_index], rank + 1, score


def escape_trec_id(identifier: str) -> str:
    """Percent-encode whitespace, which separates the columns of TREC files."""
    return _WHITESPACE.sub(lambda match: quote(match[0]), identifier)


def parse_number(text: str) -> float | None:
    """Parse a finite number with a decimal point or a decimal comma. Return None for anything else."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


# Qrels files


class _QrelsColumns(NamedTuple):
    """The index of each column. The defaults fit both `query 0 document grade` and `query document grade`."""

    query: int = 0
    document: int = -2
    grade: int = -1


def read_qrels(source: Traversable, encoding: str | None = None) -> Iterator[tuple[str, str, float, int]]:
    """Yield the query id, document id, grade and line number of each judgment.

    The columns are `query 0 document grade` or `query document grade`, unless a header names another order.
    """
    grades: dict[tuple[str, str], float] = {}
    columns = _QrelsColumns()
    column_counts = {3, 4}  # narrowed by the header or by the first judgment
    for line_number, line in _iter_data_lines(decode_lines(read_bytes(source), str(source), encoding)):
        if not (cells := _split_qrels_line(line)):
            continue
        grade = parse_number(cells[columns.grade]) if len(cells) in column_counts and all(cells) else None
        if grade is None:
            location = f"{source}, line {line_number}"
            is_header = _HEADER_PATTERN.search(line) or len(cells) == 1
            if not is_header or grades or line_number > _MAX_HEADER_LINE:
                raise InputError(
                    f"{location}: expected a query id, a document id and a grade, but found {truncate_text(line)!r}."
                )
            roles = _parse_column_roles(line)
            if custom_columns := _find_custom_columns(roles, f"{location}: the header {truncate_text(line)!r}"):
                columns = custom_columns
                column_counts = {len(roles)}
            continue
        query_id = cells[columns.query]
        document_id = cells[columns.document]
        column_counts = {len(cells)}
        if grades.setdefault((query_id, document_id), grade) != grade:
            raise InputError(
                f"{source}, line {line_number}: {document_id} has two grades for query {query_id}. Remove one."
            )
        yield query_id, document_id, grade, line_number
    if not grades:
        raise InputError(f"{source} contains no judgments.")


def format_qrels(judgments: Iterable[tuple[str, str, float]]) -> Iterator[str]:
    """Yield the lines of a qrels file in BEIR's format."""
    yield "query-id\tcorpus-id\tscore"
    for query_id, document_id, grade in judgments:
        number = int(grade) if grade == int(grade) else grade
        yield f"{escape_trec_id(query_id)}\t{escape_trec_id(document_id)}\t{number}"


def _parse_column_roles(header: str) -> list[str | None]:
    """Return the role of each column in `header`, or None for a column with an unknown name."""
    header = re.sub(r" +id\b", "id", header.lower())
    names = re.split(r"[\t;,|]", header) if re.search(r"[\t;,|]", header) else header.split()
    matches = [_COLUMN_NAME_PATTERN.fullmatch(re.sub(r"[\W_]", "", name)) for name in names if name.strip()]
    return [match.lastgroup if match else None for match in matches]


def _find_custom_columns(roles: Sequence[str | None], header_description: str) -> _QrelsColumns | None:
    """Return the columns that a header names, or None if it agrees with the default order or is only a title."""
    if len(roles) < 3 or len(set(roles) - {None}) < 2:
        return None
    has_default_order = all(
        roles[index] == role or (role not in roles and roles[index] != "rank")
        for role, index in _QrelsColumns()._asdict().items()
    )
    if has_default_order:
        return None
    unresolved_roles = [role for role in _QrelsColumns._fields if roles.count(role) != 1]
    if not unresolved_roles:
        return _QrelsColumns(*map(roles.index, _QrelsColumns._fields))
    if len(roles) > 4:  # a title; judgments with this many columns are rejected on their first line
        return None
    raise InputError(
        f"{header_description} has a nonstandard column order, and does not name exactly one {unresolved_roles[0]} "
        "column. Name the columns query_id, doc_id and score, and remove any other with such a meaning."
    )


def _split_qrels_line(line: str) -> list[str]:
    """Split a line into cells. Tabs are tried first, so that the ids in a TSV file may contain spaces."""
    has_quotes = '"' in line
    cells = line.split("\t")
    if len(cells) == 3 and not has_quotes and len(cells[2].split()) == 1:
        return [cell.strip() for cell in cells]
    cells = line.split()
    if len(cells) in (3, 4) and not has_quotes and not cells[0].endswith((",", ";")):
        return cells
    for delimiter in "\t;,|":
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if len(row) >= 3:
            return [cell.strip() for cell in row if cell.strip()]
    return cells


# Run files


def read_run(source: Traversable, ties: TieBreaking = "descending") -> Ranking:
    """Read a TREC run file. As in trec_eval, results are sorted by score, and the rank column is ignored."""
    data = read_bytes(source)
    lines = decode_lines(data, str(source))
    if b"#" in data:
        lines = (line for line in lines if not _is_comment(line))
    first_line = next(filter(str.strip, lines), None)
    if first_line is None:
        return Ranking([], [], Hits.concatenate([]))

    # Queries are numbered in order of appearance. Document ids are not deduplicated, because there may be millions.
    index_by_query: dict[str, int] = defaultdict(count().__next__)
    try:
        table = np.loadtxt(
            chain([first_line], lines),
            _RUN_DTYPE,
            comments=None,
            converters={0: index_by_query.__getitem__},
            usecols=(0, 2, 4),
            ndmin=1,
        )
    except EmbedfitError:  # a decoding error, which is a ValueError too
        raise
    except ValueError:
        _raise_invalid_run(source, data)
    queries = table["query"].copy()
    document_ids = table["document"].tolist()
    if not (abs(table["score"]) <= _MAX_FLOAT32).all() or _has_duplicate_results(queries, document_ids):
        _raise_invalid_run(source, data)
    hits = Hits(queries, np.arange(len(table)), table["score"])
    return Ranking(list(index_by_query), document_ids, hits.sort(document_ids, ties))


def format_run(ranking: Ranking, tag: str) -> Iterator[str]:
    """Yield the lines of a TREC run file. Nine significant digits reproduce every float32 score exactly."""
    query_ids = list(map(escape_trec_id, ranking.queries))
    document_ids = list(map(escape_trec_id, ranking.documents))
    tag = escape_trec_id(tag)
    return (
        f"{query_id} Q0 {document_id} {rank} {score:.9g} {tag}"
        for query_id, document_id, rank, score in Ranking(query_ids, document_ids, ranking.hits)
    )


def _has_duplicate_results(queries: IntArray, document_ids: list[str]) -> bool:
    """Return whether some query lists a document twice."""
    is_sorted = (queries[1:] >= queries[:-1]).all()
    if not is_sorted:
        document_ids = np.array(document_ids, object)[np.argsort(queries)].tolist()
    query_ranges = pairwise(compute_offsets(np.bincount(queries)).tolist())
    return any(len(set(document_ids[start:end])) < end - start for start, end in query_ranges)


def _raise_invalid_run(source: Traversable, data: bytes) -> NoReturn:
    """Parse an invalid run again, line by line, and raise an error that names the first invalid line."""
    seen_pairs = set()
    for line_number, line in _iter_data_lines(decode_lines(data, str(source))):
        location = f"{source}, line {line_number}"
        cells = line.split()
        if len(cells) < 5:
            raise InputError(f"{location}: expected {_RUN_FORMAT}, but found {truncate_text(line)!r}.")
        query_id, _, document_id, _, score_text = cells[:5]
        score = parse_number(score_text)
        if "," in score_text or score is None or abs(score) > _MAX_FLOAT32:
            raise InputError(f"{location}: the score {score_text!r} is not a finite number with a decimal point.")
        if (query_id, document_id) in seen_pairs:
            raise InputError(f"{location}: document {document_id} is listed twice for query {query_id}. Remove one.")
        seen_pairs.add((query_id, document_id))
    raise InputError(f"{source} is not a TREC run file. Each line must have the form {_RUN_FORMAT}.")


def _iter_data_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the one-based number and stripped text of each line that is neither blank nor a comment."""
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip() and not _is_comment(line))


def _is_comment(line: str) -> bool:
    """Return whether `line` starts with # and is not a result or judgment for a query id such as `#1`."""
    if line[0] != "#":
        return False
    cells = line.split()
    is_result = len(cells) in (5, 6) and cells[1].upper() in ("Q0", "0") and parse_number(cells[4]) is not None
    if is_result:
        return False
    cells = _split_qrels_line(line.strip())
    is_judgment = len(cells) in (3, 4) and parse_number(cells[-1]) is not None
    return not (is_judgment and ("\t" in line or not line.startswith("# ")))
