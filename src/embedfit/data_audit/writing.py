"""Write audited splits as a directory of JSON Lines files, which both embedfit and `datasets` can read."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from embedfit.data.types import Corpus, Document, RawSplit, Row
from embedfit.data_audit.cleaning import AuditedDataset
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.utils.files import write_lines
from embedfit.utils.serialization import write_json

_Record = dict[str, str | float | bool | None]

_COLUMN_DEFAULTS: _Record = {"label": 0.0, "implied": False, "teacher_score": None}  # other columns default to ""


def write_audited_dataset(directory: Path, audited: AuditedDataset) -> None:
    records_by_split = {
        split_name: list(_iter_pair_records(raw_split, audited.splits[split_name]))
        for split_name, raw_split in audited.raw_splits.items()
    }
    _write_splits(directory, records_by_split)
    _write_corpora(directory, audited.raw_splits)

    class_records: list[_Record] = []
    exclusion_records: list[_Record] = []
    for split_name, dataset in audited.splits.items():
        class_records += _iter_class_records(split_name, dataset)
        exclusion_records += _iter_exclusion_records(split_name, dataset)
    if class_records:
        _write_jsonl(directory / "classes.jsonl", class_records)
    if exclusion_records:
        _write_jsonl(directory / "exclusions.jsonl", exclusion_records)

    write_json(directory / "audit.json", audited.audit)
    _write_dataset_card(directory, [split_name for split_name, records in records_by_split.items() if records])


def _write_splits(directory: Path, records_by_split: Mapping[str, list[_Record]]) -> None:
    """Write every split with the same columns, as `datasets` requires. Columns without information are omitted."""
    all_records = [record for records in records_by_split.values() for record in records]
    columns = dict.fromkeys(
        column for record in all_records for column, value in record.items() if value or column == "label"
    )
    defaults: _Record = {column: _COLUMN_DEFAULTS.get(column, "") for column in columns}
    if all(record.get("label", 1) == 1 for record in all_records):
        defaults.pop("label", None)
    for split_name, records in records_by_split.items():
        _write_jsonl(
            directory / f"{split_name}.jsonl",
            ({column: record.get(column, default) for column, default in defaults.items()} for record in records),
        )


def _write_corpora(directory: Path, raw_splits: Mapping[str, RawSplit]) -> None:
    """Write `corpus.jsonl` if all splits have the same corpus, and otherwise one file per split."""
    corpora = {f"{split_name}.corpus.jsonl": raw_split.corpus for split_name, raw_split in raw_splits.items()}
    first_corpus = next(iter(corpora.values()))
    if all(corpus == first_corpus for corpus in corpora.values()):
        corpora = {"corpus.jsonl": first_corpus}
    for file_name, corpus in corpora.items():
        if corpus:
            _write_jsonl(directory / file_name, _iter_corpus_records(corpus))


def _write_dataset_card(directory: Path, split_names: list[str]) -> None:
    """Write the README.md whose front matter tells `datasets` which files are splits."""
    data_files = [f"  - {{split: {split_name}, path: {split_name}.jsonl}}" for split_name in split_names]
    front_matter = ["---", "configs:", "- config_name: default", "  data_files:", *data_files, "---"]
    note = "Data cleaned by `embedfit audit`; audit.json lists what changed. Use it with the options of that audit."
    write_lines(directory / "README.md", [*front_matter, note])


def _write_jsonl(path: Path, records: Iterable[_Record]) -> None:
    write_lines(path, (json.dumps(record, ensure_ascii=False) for record in records))


def _iter_pair_records(raw_split: RawSplit, dataset: RetrievalDataset) -> Iterator[_Record]:
    """Yield the split's rows, and then the pairs that its paraphrase labels imply."""
    yield from map(_to_record, raw_split.rows)
    if dataset.paraphrase_graph:
        for left, right, grade in dataset.paraphrase_graph.iter_implied_pairs():
            yield {"query": dataset.corpus[left], "document": dataset.corpus[right], "label": grade, "implied": True}


def _to_record(row: Row) -> _Record:
    record: _Record = {"query": row.query, "query_id": row.query_id or "", "group": row.group or ""}
    if origin := row.synthetic:
        record |= {"labelled_by": origin.by, "teacher_score": origin.target, "taken_from": origin.taken_from or ""}
    if row.class_name is not None:
        return record | {"class": row.class_name}
    document = row.document or Document("")
    record |= {"document": document.body, "title": document.title} if row.document_id else {"document": document.text}
    record |= {"document_id": row.document_id or "", "label": row.grade if row.is_rated else None}
    return record | {f"negative_{number}": text for number, text in enumerate(row.negatives, 1)}


def _iter_corpus_records(corpus: Corpus) -> Iterator[_Record]:
    for document_id, document in corpus.items():
        yield {"id": document_id, "title": document.title, "text": document.body, "group": document.group or ""}


def _iter_class_records(split_name: str, dataset: RetrievalDataset) -> Iterator[_Record]:
    for text_id, class_id in dataset.classes.items():
        yield {"split": split_name, "class": class_id, "text": dataset.corpus[text_id]}


def _iter_exclusion_records(split_name: str, dataset: RetrievalDataset) -> Iterator[_Record]:
    """Yield the documents that each query must not retrieve. The self-matches of paraphrases are implicit."""
    excluded_pairs = []
    if dataset.paraphrase_graph and not dataset.classes_are_relevant:
        positives = [(left, right) for left, right, grade in dataset.paraphrase_graph.iter_implied_pairs() if grade > 0]
        excluded_pairs = [*positives, *((right, left) for left, right in positives)]
    elif not dataset.classes:
        excluded_pairs = [
            (query_id, document_id)
            for query_id, document_ids in dataset.self_matches.items()
            for document_id in document_ids
        ]
    for query_id, document_id in excluded_pairs:
        yield {"split": split_name, "query": dataset.queries[query_id], "document": dataset.corpus[document_id]}
