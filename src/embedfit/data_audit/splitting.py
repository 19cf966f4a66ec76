"""Keep held-out splits independent of training: automatic splits, leak removal, and the handling of synthetic rows."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from embedfit.config.arguments import DataArguments, TextEquality
from embedfit.data.types import RawSplit, Row
from embedfit.data_audit.assembly import is_symmetric
from embedfit.data_audit.findings import Finding
from embedfit.text.normalization import NEAR_DUPLICATE, OVERLAP, TextHasher, find_matches, link_matches, normalize_text
from embedfit.utils.arrays import UnionFind, deduplicate
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError

_HOLDOUT_FRACTION = 0.15  # of the queries, for each held-out split
_MAX_QUERIES = {"test": 2000, "validation": 1000}
_MAX_SIZE_RATIO = 2.5  # between the actual and target sizes of a split by hash, in either direction


def _iter_protected_texts(row: Row, raw_split: RawSplit, arguments: DataArguments) -> Iterator[str]:
    """Yield the texts of a held-out row that must not occur in training. A paraphrase counts as a query."""
    yield row.query
    if row.document and row.grade > 0 and (arguments.protect == "answers" or is_symmetric(raw_split, arguments)):
        yield row.document.body


# Automatic splits


def split_dataset(raw_split: RawSplit, holdout_names: Sequence[str], arguments: DataArguments) -> dict[str, RawSplit]:
    """Divide the rows among "train" and `holdout_names`.

    Each connected component of related rows is assigned to one split, by the hash of its representative key.
    """
    rows = raw_split.rows
    component_ids = _find_components(raw_split, arguments)
    keys_by_component = defaultdict(set)
    queries_by_component = defaultdict(set)
    for component_id, row in zip(component_ids, rows, strict=True):
        query = normalize_text(row.query, arguments.same)
        keys_by_component[component_id].add(row.group or query)
        if row.is_labeled and (row.grade > 0 or raw_split.task.scores_pairs):
            queries_by_component[component_id].add(query)

    if arguments.carve == "hash":
        representatives = _select_oldest_keys(rows, component_ids, arguments.same)
    else:
        representatives = {component_id: min(keys) for component_id, keys in keys_by_component.items()}
    hashes = {component_id: _hash_to_unit_interval(key) for component_id, key in representatives.items()}
    query_counts = {
        component_id: len(queries_by_component[component_id]) for component_id in sorted(hashes, key=hashes.__getitem__)
    }
    assignments = None if arguments.carve == "count" else _assign_by_hash(hashes, query_counts, holdout_names)
    if assignments is None:
        assignments = _assign_by_count(query_counts, holdout_names)

    rows_by_split: dict[str, list[Row]] = {split_name: [] for split_name in ["train", *holdout_names]}
    for component_id, row in zip(component_ids, rows, strict=True):
        rows_by_split[assignments.get(component_id, "train")].append(row)
    return {split_name: raw_split.replace_rows(split_rows) for split_name, split_rows in rows_by_split.items()}


def _find_components(raw_split: RawSplit, arguments: DataArguments) -> list[int]:
    """Return each row's component id. Rows are connected by a group, or by overlapping or near-duplicate texts."""
    row_indices = []
    protected_texts = []
    for row_index, row in enumerate(raw_split.rows):
        for text in _iter_protected_texts(row, raw_split, arguments):
            row_indices.append(row_index)
            protected_texts.append(text)
    unique_texts, inverse_indices = deduplicate(protected_texts)
    text_components = UnionFind(len(unique_texts))
    link_matches(unique_texts, OVERLAP, arguments.same, text_components)
    link_matches(unique_texts, NEAR_DUPLICATE, arguments.same, text_components)

    row_components = UnionFind(len(raw_split.rows))
    row_components.union_by_key(zip(row_indices, text_components.get_labels()[inverse_indices].tolist(), strict=True))
    row_components.union_by_key(enumerate(row.group for row in raw_split.rows))
    component_ids: list[int] = row_components.get_labels().tolist()
    return component_ids


def _select_oldest_keys(rows: Sequence[Row], component_ids: Sequence[int], equality: TextEquality) -> dict[int, str]:
    """Return a key for each component that appending rows does not change.

    That is its lowest group id, with numeric ids in numeric order, or else the query of its first row.
    """
    oldest: dict[int, tuple[int, int, str]] = {}
    for row_index, (component_id, row) in enumerate(zip(component_ids, rows, strict=True)):
        sort_key = (0, len(row.group), row.group) if row.group else (1, row_index, normalize_text(row.query, equality))
        oldest[component_id] = min(oldest.get(component_id, sort_key), sort_key)
    return {component_id: key for component_id, (_, _, key) in oldest.items()}


def _hash_to_unit_interval(key: str) -> float:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) / 2**64


def _assign_by_hash(
    hashes: Mapping[int, float], query_counts: Mapping[int, int], holdout_names: Sequence[str]
) -> dict[int, str] | None:
    """Assign each component to the split whose hash interval contains its hash, so that it stays there as data grows.

    `query_counts` is in hash order. Once a split has `_MAX_QUERIES`, the rest of its interval is left to training.
    Return None if a split would be far from its target size.
    """
    total_count = sum(query_counts.values())
    assignments = {}
    for split_index, split_name in enumerate(sorted(holdout_names)):
        interval_start = split_index * _HOLDOUT_FRACTION
        interval_end = (split_index + 1) * _HOLDOUT_FRACTION
        split_size = 0
        for component_id, query_count in query_counts.items():
            if interval_start <= hashes[component_id] < interval_end and split_size < _MAX_QUERIES[split_name]:
                assignments[component_id] = split_name
                split_size += query_count
        target_size = min(_HOLDOUT_FRACTION * total_count, _MAX_QUERIES[split_name])
        if not target_size / _MAX_SIZE_RATIO <= split_size <= target_size * _MAX_SIZE_RATIO:
            logger.info(
                f"There are too few independent queries to split by hash, so the {split_name} split is filled by "
                "count. It may change when rows are added."
            )
            return None
    return assignments


def _assign_by_count(query_counts: Mapping[int, int], holdout_names: Sequence[str]) -> dict[int, str]:
    """Assign components in the order of `query_counts`, until each split has its target size."""
    total_count = sum(query_counts.values())
    assignments: dict[int, str] = {}
    for split_name in sorted(holdout_names):
        target_size = max(min(round(_HOLDOUT_FRACTION * total_count), _MAX_QUERIES[split_name]), 1)
        remaining = target_size
        for component_id, query_count in query_counts.items():
            if remaining > 0 and component_id not in assignments and query_count <= remaining + target_size // 2:
                assignments[component_id] = split_name
                remaining -= query_count
        if remaining == target_size:  # every component is too large, so use the smallest
            unassigned_ids = [
                component_id
                for component_id, query_count in query_counts.items()
                if query_count and component_id not in assignments
            ]
            if len(unassigned_ids) < 2:
                raise InputError(
                    f"Too little data to hold out a {split_name} split: the queries form only "
                    f"{sum(map(bool, query_counts.values()))} independent groups (duplicates, near-duplicates and the "
                    f"rows of one group stay together). Add data, use smaller groups, or pass --{split_name}."
                )
            assignments[min(unassigned_ids, key=query_counts.__getitem__)] = split_name
    return assignments


# Leaks


class _GroupKey(NamedTuple):
    """Identifies rows that are removed together: those of one group or, without a group, of one query."""

    is_named_group: bool
    value: str | None


def remove_leaks(
    raw_split: RawSplit, holdout_splits: Mapping[str, RawSplit], arguments: DataArguments, *, is_train: bool
) -> tuple[RawSplit, list[Finding]]:
    """Remove every group that overlaps a protected text of `holdout_splits`. Return the split and the removals.

    With `is_train`, corpus documents that overlap a protected text are removed too, even if they have no group.
    """
    split_name_by_protected_text = {
        text: split_name
        for split_name, holdout_split in holdout_splits.items()
        for row in holdout_split.rows
        if row.is_labeled
        for text in _iter_protected_texts(row, holdout_split, arguments)
    }
    protected_texts = list(split_name_by_protected_text)
    corpus = raw_split.corpus or {}
    texts = dict.fromkeys(text for row in raw_split.rows for text in _get_row_texts(row))
    texts |= dict.fromkeys(document.body for document in corpus.values() if is_train or document.group)
    matches = find_matches(list(texts), protected_texts, OVERLAP, arguments.same).tolist()
    leaks = {text: protected_texts[match] for text, match in zip(texts, matches, strict=True) if match >= 0}
    if not leaks:
        return raw_split, []

    def get_group_key(row: Row) -> _GroupKey:
        return _GroupKey(True, row.group) if row.group else _GroupKey(False, normalize_text(row.query, arguments.same))

    def find_leaked_text(row: Row) -> str | None:
        return next((text for text in _get_row_texts(row) if text in leaks), None)

    leaked_text_by_group = {
        _GroupKey(True, document.group): document.body
        for document in corpus.values()
        if document.group and document.body in leaks
    }
    for row in raw_split.rows:
        if (leaked_text := find_leaked_text(row)) is not None:
            leaked_text_by_group.setdefault(get_group_key(row), leaked_text)

    remaining_rows = []
    removals = []
    for row in raw_split.rows:
        if (group_leaked_text := leaked_text_by_group.get(get_group_key(row))) is None:
            remaining_rows.append(row)
        elif row.is_labeled:
            leaked_text = find_leaked_text(row)
            protected_text = leaks[leaked_text or group_leaked_text]
            split_name = split_name_by_protected_text[protected_text]
            reason = f"overlaps {split_name} text" if leaked_text else f"its group overlaps {split_name} text"
            removals.append(Finding.create("leak", row.location, leaked_text or row.query, protected_text, reason))
    remaining_corpus = {
        document_id: document
        for document_id, document in corpus.items()
        if _GroupKey(True, document.group) not in leaked_text_by_group and not (is_train and document.body in leaks)
    }
    cleaned_split = replace(
        raw_split, rows=remaining_rows, corpus=None if raw_split.corpus is None else remaining_corpus
    )
    return cleaned_split, removals


def _get_row_texts(row: Row) -> tuple[str, ...]:
    return (row.query, row.document.body, *row.negatives) if row.document else (row.query, *row.negatives)


# Synthetic rows. If a dataset has any real labels, only real rows are scored.


def drop_synthetic_labels(
    raw_split: RawSplit, hasher: TextHasher, *, is_holdout: bool
) -> tuple[RawSplit, list[Finding]]:
    """Remove the synthetic labels that real labels supersede. Return the split and the removals.

    A held-out split with real labels loses all synthetic ones. Training loses those whose query has a real label. The
    rows remain, unlabeled, so that their documents stay in the corpus.
    """
    if not _has_real_and_synthetic_rows(raw_split.rows):
        return raw_split, []
    real_query_hashes = {hasher(row.query) for row in raw_split.rows if row.is_labeled and not row.synthetic}
    reason = "only real rows are scored" if is_holdout else "this query has real labels too"
    rows = []
    removals = []
    for row in raw_split.rows:
        if row.synthetic and row.is_labeled and (is_holdout or hasher(row.query) in real_query_hashes):
            removals.append(Finding.create("model-labelled", row.location, row.query, "", reason))
            row = row._replace(is_rated=False, class_name=None)
        rows.append(row)
    return raw_split.replace_rows(rows), removals


def split_real_rows(raw_split: RawSplit, holdout_names: Sequence[str], arguments: DataArguments) -> dict[str, RawSplit]:
    """Apply `split_dataset`. If there are real rows to hold out, all synthetic rows are assigned to training."""
    if not _has_real_and_synthetic_rows(raw_split.rows):
        return split_dataset(raw_split, holdout_names, arguments)
    real_rows = [row for row in raw_split.rows if not row.synthetic]
    synthetic_rows = [row for row in raw_split.rows if row.synthetic]
    splits = split_dataset(raw_split.replace_rows(real_rows), holdout_names, arguments)
    splits["train"] = raw_split.replace_rows([*splits["train"].rows, *synthetic_rows])
    return splits


def _has_real_and_synthetic_rows(rows: list[Row]) -> bool:
    return any(row.synthetic for row in rows) and any(row.is_labeled and not row.synthetic for row in rows)
