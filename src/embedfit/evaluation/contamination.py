"""Contamination: which queries a model was trained on, and which relevant documents it has seen.

A run stores its training and validation queries as hashes. They are stored outside the model directory, so that
whoever receives the model cannot test whether a text was in its training data.
"""

import csv
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from embedfit.config.arguments import TextEquality
from embedfit.data.types import Row
from embedfit.data_audit.cleaning import AuditedDataset
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.models.files import ExportSource, ModelFiles, SavedSettings, read_saved_settings
from embedfit.text.normalization import normalize_punctuation, normalize_text
from embedfit.utils.arrays import BoolArray
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError
from embedfit.utils.files import escape_csv_formula, hash_file, resolve_stored_path, to_portable_path
from embedfit.utils.serialization import read_versioned_json, write_json

_USED_QUERIES_FILE = "used-queries.json"


class _UsedQueries(msgspec.Struct, kw_only=True):
    format: int = 1
    hashes: list[str]


@dataclass(frozen=True)
class TrainedQueries:
    """The queries that some models were trained or selected on, which must not be scored."""

    hashes: frozenset[str] = frozenset()

    @classmethod
    def from_models(cls, models: Iterable[ModelFiles]) -> Self:
        """Read the hashes from the runs that produced these models, and warn if a run cannot be found."""
        hashes: set[str] = set()
        for directory in (path.resolve() for model in models for path in (model.root, *model.adapters)):
            origins = _find_origins(directory)
            if origins is None:
                is_supervised = (read_saved_settings(directory) or SavedSettings()).supervised
                logger.warning(
                    "%s %s fine-tuned, but its run was not found, so its training queries cannot be excluded. "
                    "Evaluate it only on new queries.",
                    directory.name,
                    "was" if is_supervised else "may have been",
                )
            for origin in origins or ():
                hashes.update(read_versioned_json(origin.parent / _USED_QUERIES_FILE, _UsedQueries).hashes)
        return cls(frozenset(hashes))

    def add_datasets(self, datasets: Iterable[RetrievalDataset]) -> "TrainedQueries":
        """Return a copy that also contains all queries of `datasets`."""
        texts = (text for dataset in datasets for text in [*dataset.queries.values(), *dataset.out_of_scope])
        return TrainedQueries(self.hashes | set(map(_hash_query, texts)))

    def add_untested_queries(self, run_path: Path, dataset: RetrievalDataset) -> "TrainedQueries":
        """Return a copy that also contains the queries of `dataset` that the run was not tested on.

        This applies only to a fit of release 0.1.0, which stores no hashes of its training queries.
        """
        per_query_path = run_path / "per-query.csv"
        has_hashes = (run_path / _USED_QUERIES_FILE).exists()
        if has_hashes or not (run_path / "audit.json").exists() or not per_query_path.exists():
            return self
        logger.info(f"{run_path} does not record its training queries, so only those that it was tested on are scored.")
        with per_query_path.open(encoding="utf-8", newline="") as file:
            tested_texts = {row["query"] for row in csv.DictReader(file)}
        # `per-query.csv` truncates and escapes its query texts.
        untested = (text for text in dataset.queries.values() if escape_csv_formula(text[:500]) not in tested_texts)
        return TrainedQueries(self.hashes | set(map(_hash_query, untested)))

    def save(self, run_path: Path) -> None:
        write_json(run_path / _USED_QUERIES_FILE, _UsedQueries(hashes=sorted(self.hashes)))

    def __contains__(self, text: str) -> bool:
        return bool(self.hashes) and _hash_query(text) in self.hashes

    def find_query_ids(self, dataset: RetrievalDataset, split_name: str) -> set[str]:
        """Return the ids of the trained queries in `dataset`. Raise `InputError` if no other query remains."""
        query_ids = {query_id for query_id in dataset.labeled_query_ids if dataset.queries[query_id] in self}
        if query_ids and dataset.qrels.keys() <= query_ids:
            raise InputError(
                f"A model was trained or selected on every one of these {split_name} queries, so the score would be "
                "inflated. Pass new queries. To score them anyway, use embedfit evaluate --keep-trained."
            )
        return query_ids

    def exclude_from_split(self, audited: AuditedDataset, split_name: str) -> tuple[AuditedDataset, int]:
        """Return `audited` without the trained queries in the split `split_name`, and the number of those queries."""
        query_ids = self.find_query_ids(audited.splits[split_name], split_name)
        return (audited.exclude_queries(split_name, query_ids) if query_ids else audited), len(query_ids)

    def exclude_from_rows(self, rows: Iterable[Row]) -> list[Row]:
        return [row for row in rows if row.query not in self]


def find_seen_queries(
    dataset: RetrievalDataset, training_datasets: Sequence[RetrievalDataset], equality: TextEquality = "text"
) -> BoolArray:
    """Return, for each query, whether one of its relevant documents was a positive in training."""
    positives = set()
    for training_dataset in training_datasets:
        positive_ids = set(training_dataset.classes)
        for query_id in training_dataset.qrels:
            positive_ids.update(training_dataset.get_positives(query_id))
        positives |= {normalize_text(training_dataset.corpus[document_id], equality) for document_id in positive_ids}

    def contains_positive(document_ids: Iterable[str]) -> bool:
        return any(normalize_text(dataset.corpus[document_id], equality) in positives for document_id in document_ids)

    seen_classes = {
        label
        for label, members in dataset.class_members.items()
        if dataset.classes_are_relevant and contains_positive(members)
    }
    is_seen = (
        contains_positive(dataset.get_positives(query_id)) or dataset.classes.get(query_id) in seen_classes
        for query_id in dataset.qrels
    )
    return np.fromiter(is_seen, bool)


def build_slices(audited: AuditedDataset, split_name: str, equality: TextEquality) -> dict[str, list[str]]:
    """Return the query ids of the slices `seen`, `unseen` and `near_twins`, where they apply to the split."""
    dataset = audited.splits[split_name]
    if "train" not in audited.splits or split_name == "train" or dataset.task.scores_pairs:
        return {}
    near_duplicate_ids = audited.near_duplicates[split_name]
    near_duplicates = {"near_twins": near_duplicate_ids} if near_duplicate_ids else {}
    if dataset.task.predicts_classes:  # Every in-scope class occurs in training.
        return near_duplicates
    slices: dict[str, list[str]] = {"seen": [], "unseen": []}
    seen_mask = find_seen_queries(dataset, audited.supervised_splits, equality)
    for query_id, is_seen in zip(dataset.qrels, seen_mask, strict=True):
        slices["seen" if is_seen else "unseen"].append(query_id)
    return slices | near_duplicates


def find_export_sources(model: ModelFiles, export_directory: Path) -> tuple[ExportSource, ...]:
    """Return references to the run directories that `model` came from, or none if any of them cannot be found."""
    sources: list[ExportSource] = []
    for directory in (model.root, *model.adapters):
        origins = _find_origins(directory.resolve())
        if origins is None:
            return ()
        sources += [
            ExportSource(path=to_portable_path(path, export_directory), sha256=_hash_weights(path)) for path in origins
        ]
    return tuple(sources)


def _find_origins(directory: Path) -> list[Path] | None:
    """Return the model and adapter directories inside runs that `directory` is, or was exported from.

    The list is empty for a model that was not fine-tuned. None means that its run is missing or has changed.
    """
    if _is_in_run(directory):
        return [directory]
    settings = read_saved_settings(directory) or SavedSettings()
    if not settings.sources:
        return [] if settings.supervised is False else None
    origins = []
    for source in settings.sources:
        path = resolve_stored_path(directory, source.path)
        if not (path and _is_in_run(path) and _hash_weights(path) == source.sha256):
            return None
        origins.append(path)
    return origins


def _is_in_run(directory: Path) -> bool:
    return directory.name in ("model", "adapter") and (directory.parent / _USED_QUERIES_FILE).exists()


def _hash_weights(directory: Path) -> str:
    digests = [hash_file(path) for path in sorted(directory.glob("*.safetensors"))]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _hash_query(text: str) -> str:
    return hashlib.blake2b(normalize_punctuation(text).encode(), digest_size=8).hexdigest()
