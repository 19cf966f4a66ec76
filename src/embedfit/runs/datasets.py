"""The datasets that a run stores: its test split and, until the run finishes, a snapshot of all audited splits."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from embedfit.data.tasks import Task
from embedfit.data_audit.cleaning import AuditedDataset
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.data_audit.findings import Audit
from embedfit.data_audit.paraphrase_graph import ParaphraseGraph
from embedfit.utils.errors import CorruptFileError, summarize_error
from embedfit.utils.files import write_atomically, write_lines
from embedfit.utils.serialization import read_versioned_json, write_json

_TEST_DIRECTORY = "test"
SNAPSHOT_FILE = "checkpoint/splits.msgpack"


class _StoredLabels(msgspec.Struct, kw_only=True):
    """A `RetrievalDataset` without its texts, as stored in `test/labels.json`."""

    format: int = 1
    task: Task
    qrels: dict[str, dict[str, float]] = msgspec.field(name="grades")
    pairs: list[tuple[str, str, float]]
    groups: dict[str, str]
    self_matches: dict[str, list[str]] = msgspec.field(name="selves")
    classes: dict[str, int]
    class_answers: bool
    by_class: bool
    routes: dict[str, str]
    out_of_scope: list[str]
    synthetic: dict[str, str] = msgspec.field(default_factory=dict, name="made")

    @classmethod
    def from_dataset(cls, dataset: RetrievalDataset) -> "_StoredLabels":
        return cls(
            task=dataset.task,
            qrels=dataset.qrels,
            pairs=dataset.pairs,
            groups=dataset.groups,
            self_matches=dataset.self_matches,
            classes=dataset.classes,
            class_answers=dataset.classes_are_relevant,
            by_class=dataset.by_class,
            routes=dataset.example_classes,
            out_of_scope=dataset.out_of_scope,
            synthetic=dataset.synthetic,
        )

    def to_dataset(self, corpus: dict[str, str], queries: dict[str, str]) -> RetrievalDataset:
        return RetrievalDataset(
            corpus=corpus,
            queries=queries,
            task=self.task,
            qrels=self.qrels,
            pairs=self.pairs,
            groups=self.groups,
            self_matches=self.self_matches,
            classes=self.classes,
            classes_are_relevant=self.class_answers,
            paraphrase_graph=ParaphraseGraph(self.pairs) if self.task.is_symmetric and not self.by_class else None,
            by_class=self.by_class,
            example_classes=self.routes,
            out_of_scope=self.out_of_scope,
            synthetic=self.synthetic,
        )


class _StoredText(msgspec.Struct):
    id: str
    text: str


class _StoredSplit(msgspec.Struct, kw_only=True):
    labels: _StoredLabels
    corpus_index: int
    queries: dict[str, str]
    title_fraction: float
    titles: dict[str, str]
    targets: dict[str, dict[str, float]]


class _Snapshot(msgspec.Struct, kw_only=True):
    format: int = 1
    corpora: list[dict[str, str]]
    """The distinct corpora. Splits often share a corpus, so each split refers to its corpus by index."""
    splits: dict[str, _StoredSplit]
    audit: Audit
    near_duplicates: dict[str, list[str]]


def save_snapshot(run_path: Path, audited: AuditedDataset) -> None:
    """Store the audited splits, so that resuming depends on neither the parser nor the audit."""
    corpora: list[dict[str, str]] = []
    splits = {}
    for name, dataset in audited.splits.items():
        items = list(dataset.corpus.items())  # Compared as lists, because document order matters.
        matches = (index for index, corpus in enumerate(corpora) if list(corpus.items()) == items)
        corpus_index = next(matches, len(corpora))
        if corpus_index == len(corpora):
            corpora.append(dataset.corpus)
        splits[name] = _StoredSplit(
            labels=_StoredLabels.from_dataset(dataset),
            corpus_index=corpus_index,
            queries=dataset.queries,
            title_fraction=dataset.title_fraction,
            titles=dataset.titles,
            targets=dataset.targets,
        )
    snapshot = _Snapshot(corpora=corpora, splits=splits, audit=audited.audit, near_duplicates=audited.near_duplicates)
    with write_atomically(run_path / SNAPSHOT_FILE) as temporary_path:
        temporary_path.write_bytes(msgspec.msgpack.encode(snapshot))


def load_snapshot(run_path: Path) -> AuditedDataset | None:
    """Return the stored splits, or None if the snapshot is missing or corrupted."""
    try:
        snapshot = msgspec.msgpack.decode((run_path / SNAPSHOT_FILE).read_bytes(), type=_Snapshot)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
        return None
    splits = {
        name: replace(
            stored.labels.to_dataset(snapshot.corpora[stored.corpus_index], stored.queries),
            title_fraction=stored.title_fraction,
            titles=stored.titles,
            targets=stored.targets,
        )
        for name, stored in snapshot.splits.items()
    }
    return AuditedDataset({}, splits, snapshot.audit, snapshot.near_duplicates)


def save_test_split(run_path: Path, dataset: RetrievalDataset) -> None:
    """Write `test/`, which `compare` and `verify --rerun` read."""
    labels = _StoredLabels.from_dataset(dataset)
    # A group's name may identify a customer, so only its number is stored.
    numbers = {group: str(number) for number, group in enumerate(dict.fromkeys(dataset.groups.values()))}
    labels.groups = {query_id: numbers[group] for query_id, group in dataset.groups.items()}
    write_json(run_path / _TEST_DIRECTORY / "labels.json", labels)
    _write_texts(run_path / _TEST_DIRECTORY / "queries.jsonl", dataset.queries)
    _write_texts(run_path / _TEST_DIRECTORY / "corpus.jsonl", dataset.corpus)


def load_test_split(run_path: Path) -> RetrievalDataset | None:
    """Return the stored test split, or None if the run stores none."""
    directory = run_path / _TEST_DIRECTORY
    if not (directory / "labels.json").exists():
        return None
    labels = read_versioned_json(directory / "labels.json", _StoredLabels)
    return labels.to_dataset(_read_texts(directory / "corpus.jsonl"), _read_texts(directory / "queries.jsonl"))


def _write_texts(path: Path, texts: Mapping[str, str]) -> None:
    write_lines(path, (msgspec.json.encode(_StoredText(text_id, text)).decode() for text_id, text in texts.items()))


def _read_texts(path: Path) -> dict[str, str]:
    try:
        return {row.id: row.text for row in msgspec.json.Decoder(_StoredText).decode_lines(path.read_bytes())}
    except (OSError, msgspec.DecodeError) as error:
        raise CorruptFileError(f"{path} is damaged: {summarize_error(error)}") from None
