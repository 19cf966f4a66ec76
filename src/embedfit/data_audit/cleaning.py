"""The audit: clean the rows, create missing splits, remove leaks, build the datasets, and report the findings.

`prepare_for_training` audits data for `fit`, and `prepare_for_scoring` for the commands that score it as it is.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil
from random import Random
from statistics import fmean
from typing import NamedTuple

import msgspec

from embedfit.config.arguments import DataArguments
from embedfit.config.options import DataSource
from embedfit.data.linking import find_similar_ids
from embedfit.data.loading import describe_source
from embedfit.data.types import SPLIT_NAMES, SPLITS, RawSplit, Row
from embedfit.data_audit.assembly import build_datasets, is_symmetric
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.data_audit.findings import MAX_EXAMPLE_CHARACTERS, Audit, Finding, SplitAudit
from embedfit.data_audit.paraphrase_graph import ParaphraseGraph
from embedfit.data_audit.splitting import drop_synthetic_labels, remove_leaks, split_real_rows
from embedfit.metrics.results import SyntheticLabels
from embedfit.text.normalization import NEAR_DUPLICATE, TextHasher, find_matches, normalize_class_name
from embedfit.utils.console import format_count, logger, truncate_text
from embedfit.utils.errors import InputError

_MIN_TRAINING_PAIRS = 4
_MIN_TRAINING_PAIRS_IF_MOSTLY_REMOVED = 10
_LENGTH_SAMPLE_SIZE = 5_000
_MAX_REPORTED_PATHS = 100
_MAX_REPORTED_LABELERS = 10

# A class is reported as too large if it has this many texts, and more than this fraction of the corpus.
_MIN_HUGE_CLASS_SIZE = 20
_HUGE_COMPONENT_FRACTION = 0.2  # lower, because one wrong positive pair merges two components
_HUGE_LABELED_CLASS_FRACTION = 0.5

# The sample for `--trial`. Held-out splits get half as many rows as training.
_TRIAL_CHARACTERS = 12_000
_TRIAL_MIN_ROWS = 24
_TRIAL_CLASSES = 4
_TRIAL_DISTRACTORS = 10


@dataclass(frozen=True)
class AuditedDataset:
    raw_splits: dict[str, RawSplit]
    """The cleaned rows. Empty if the data was loaded from a run's snapshot."""
    splits: dict[str, RetrievalDataset]
    audit: Audit
    near_duplicates: dict[str, list[str]]
    """For each split, the ids of the held-out queries that are near-duplicates of a training query."""

    @property
    def supervised_splits(self) -> list[RetrievalDataset]:
        """The splits that came from the training data. A hybrid stores them all, so their positives count as seen."""
        train_dataset = self.splits["train"]
        has_automatic_validation = "validation" in self.splits and self.audit.splits["validation"].carved
        if has_automatic_validation and not train_dataset.classes:
            return [train_dataset, self.splits["validation"]]
        return [train_dataset]

    def add_length_statistics(self, flag_long_texts: Callable[[list[str]], Sequence[bool]]) -> "AuditedDataset":
        """Return a copy with each split's fraction of texts over `max_seq_length`, from an evenly spaced sample."""
        split_audits = {}
        for split_name, dataset in self.splits.items():
            texts = list(dict.fromkeys([*dataset.queries.values(), *dataset.corpus.values()]))
            sample = texts[:: max(ceil(len(texts) / _LENGTH_SAMPLE_SIZE), 1)]
            long_fraction = sum(flag_long_texts(sample)) / max(len(sample), 1)
            split_audits[split_name] = msgspec.structs.replace(self.audit.splits[split_name], over_window=long_fraction)
        return replace(self, audit=msgspec.structs.replace(self.audit, splits=split_audits))

    def exclude_queries(self, split_name: str, query_ids: Collection[str]) -> "AuditedDataset":
        """Return a copy in which `query_ids` of one split are not scored."""
        near_duplicate_ids = [query_id for query_id in self.near_duplicates[split_name] if query_id not in query_ids]
        return replace(
            self,
            splits={**self.splits, split_name: self.splits[split_name].exclude_queries(query_ids)},
            near_duplicates={**self.near_duplicates, split_name: near_duplicate_ids},
        )


def run_audit(
    input_splits: Mapping[str, RawSplit], arguments: DataArguments, *, auto_split: bool = False, repair: bool = True
) -> AuditedDataset:
    """Audit the splits and build their datasets.

    With `carving`, missing held-out splits are taken from the training rows. Without `repair`, leaks and duplicate rows
    are kept. The test split always keeps them.
    """
    hasher = TextHasher(arguments.same)
    raw_splits = {}
    removals = defaultdict[str, list[Finding]](list)
    duplicates = defaultdict[str, list[Finding]](list)
    for split_name, raw_split in input_splits.items():
        cleaned = _clean_rows(raw_split, arguments, hasher, merge_duplicates=repair and split_name != "test")
        raw_splits[split_name], synthetic_removals = drop_synthetic_labels(
            cleaned.raw_split, hasher, is_holdout=split_name != "train"
        )
        removals[split_name] = [*cleaned.removals, *synthetic_removals]
        duplicates[split_name] = cleaned.unmerged_duplicates

    automatic_splits = [
        split_name for split_name in ("validation", "test") if auto_split and split_name not in raw_splits
    ]
    if automatic_splits:
        raw_splits |= split_real_rows(raw_splits["train"], automatic_splits, arguments)
    raw_splits = {split_name: raw_splits[split_name] for split_name in SPLITS if split_name in raw_splits}

    # Validation is cleaned first, so that training is not checked against the rows that validation loses.
    for split_name, holdout_names in (("validation", ["test"]), ("train", ["validation", "test"])):
        holdout_splits = {name: raw_splits[name] for name in holdout_names if name in raw_splits}
        if repair and split_name in raw_splits and holdout_splits:
            raw_splits[split_name], leaks = remove_leaks(
                raw_splits[split_name], holdout_splits, arguments, is_train=split_name == "train"
            )
            removals[split_name] += leaks

    datasets = build_datasets(raw_splits, arguments, hasher, for_training=repair)
    split_audits = {}
    near_duplicate_ids = {}
    for split_name, dataset in datasets.items():
        near_duplicates = {}
        if split_name != "train" and "train" in datasets:
            near_duplicates = _find_near_duplicates(dataset, datasets["train"], arguments)
        near_duplicate_ids[split_name] = list(near_duplicates)
        raw_split = raw_splits[split_name]
        findings = [*duplicates[split_name], *_iter_findings(raw_split, dataset, near_duplicates, hasher)]
        split_audits[split_name] = _summarize_split(
            raw_split, dataset, removals[split_name], findings, hasher, is_automatic=split_name in automatic_splits
        )
    first_split = next(iter(input_splits.values()))
    audit = Audit(task=first_split.task, read=first_split.read, splits=split_audits)
    return AuditedDataset(raw_splits, datasets, audit, near_duplicate_ids)


# Preparing data for a command


def prepare_for_training(
    raw_splits: Mapping[str, RawSplit], arguments: DataArguments, *, trial: bool
) -> AuditedDataset:
    """Return all three splits without leaks. Raise `InputError` if one is too small to use."""
    audited = run_audit(_sample_trial_rows(raw_splits) if trial else raw_splits, arguments, auto_split=True)
    for split_name, dataset in audited.splits.items():
        split_audit = audited.audit.splits[split_name]
        usable_query_count = sum(
            bool(dataset.get_positives(query_id) or query_id in dataset.classes or dataset.example_classes)
            for query_id in dataset.qrels
        )
        is_mostly_removed = split_audit.removed_pairs > split_audit.pairs
        min_pairs = _MIN_TRAINING_PAIRS_IF_MOSTLY_REMOVED if is_mostly_removed else _MIN_TRAINING_PAIRS
        if not usable_query_count or (split_name == "train" and split_audit.pairs < min_pairs):
            raise InputError(_describe_insufficient_data(split_name, split_audit, usable_query_count))
    return audited


def prepare_for_scoring(
    raw_splits: Mapping[str, RawSplit], arguments: DataArguments, requested_split: str | None, source: DataSource
) -> tuple[AuditedDataset, str]:
    """Return the data with its leaks kept, and the name of the split to score, which defaults to the last one."""
    if requested_split is None:
        split_name = list(raw_splits)[-1]
    else:
        split_name = SPLIT_NAMES.get(requested_split.lower(), requested_split)
    if split_name not in raw_splits:
        raise InputError(f"{describe_source(source)} has no split {requested_split}. It has: {', '.join(raw_splits)}.")
    audited = run_audit(raw_splits, arguments, repair=False)
    split_audit = audited.audit.splits[split_name]
    if split_audit.removals:
        example = split_audit.removals[0]
        row_count = format_count(split_audit.removed_pairs, "row")
        logger.info(f"Not scored: {row_count}, such as {example.where}: {example.reason}.")
    if split_audit.missing_answers:
        example = next(finding for finding in split_audit.findings if finding.kind == "missing answer")
        document_count = format_count(split_audit.missing_answers, "relevant document")
        logger.info(f"Counted as not found: {document_count} that the corpus lacks. embedfit audit lists them.")
        logger.info(f"  For example, {example.where}: {example.reason}.")
    return audited, split_name


def get_validation_split_name(raw_splits: Mapping[str, RawSplit]) -> str | None:
    """Return the split to use from the data of a `--validation` option. None selects the default split."""
    return "validation" if "validation" in raw_splits else None


def summarize_synthetic_labels(datasets: Mapping[str, RetrievalDataset]) -> SyntheticLabels | None:
    """Count each split's synthetic queries and list their labelers. Return None if there are none."""
    query_counts: Counter[str] = Counter()
    labelers = set()
    for split_name, dataset in datasets.items():
        for query_id, labeler in dataset.synthetic.items():
            if query_id in dataset.qrels:
                query_counts[split_name] += 1
                labelers.add(truncate_text(labeler, 200))
    if not query_counts:
        return None
    return SyntheticLabels(queries=dict(query_counts), by=sorted(labelers)[:_MAX_REPORTED_LABELERS])


def _sample_trial_rows(raw_splits: Mapping[str, RawSplit]) -> dict[str, RawSplit]:
    """Sample so few rows from each split that a run takes seconds."""
    sampled_splits = {}
    for split_name, raw_split in raw_splits.items():
        rows = Random(0).sample(raw_split.rows, len(raw_split.rows))
        if raw_split.by_class:  # use few classes, so that each has several texts
            class_names = set(islice(dict.fromkeys(row.class_name for row in rows), _TRIAL_CLASSES))
            rows = [row for row in rows if row.class_name in class_names]
        mean_length = fmean(len(row.query) + len(row.document.body if row.document else "") for row in rows[:50])
        row_count = max(int(_TRIAL_CHARACTERS / max(mean_length, 100)), _TRIAL_MIN_ROWS)
        rows = rows[: row_count if split_name == "train" else row_count // 2]
        corpus = raw_split.corpus
        if corpus is not None:
            document_ids = [*(row.document_id for row in rows), *islice(corpus, _TRIAL_DISTRACTORS)]
            corpus = {
                document_id: corpus[document_id]
                for document_id in document_ids
                if document_id is not None and document_id in corpus
            }
        sampled_splits[split_name] = replace(raw_split, rows=rows, corpus=corpus)
    return sampled_splits


def _describe_insufficient_data(split_name: str, split_audit: SplitAudit, usable_query_count: int) -> str:
    pair_count = format_count(split_audit.pairs, "pair")
    query_count = format_count(usable_query_count, "query", "queries")
    details = [f"{pair_count}, and {query_count} with a relevant document"]
    for kind, removal_count in Counter(finding.kind for finding in split_audit.removals).items():
        details.append(f"{removal_count:,} removed as {kind}{'s' if kind in ('leak', 'duplicate') else ''}")
    if split_audit.missing_answers:
        details.append(f"{split_audit.missing_answers:,} with a relevant document that the corpus lacks")
    remedy = "Add data."
    if leak := next((finding for finding in split_audit.removals if finding.kind == "leak"), None):
        remedy = f"For example, {leak.where}: {leak.reason}. Use separate splits, or smaller groups."
    return f"Too little {split_name} data is left: {'; '.join(details)}. {remedy}"


# Cleaning rows


class _CleanedRows(NamedTuple):
    raw_split: RawSplit
    removals: list[Finding]
    unmerged_duplicates: list[Finding]


def _clean_rows(
    raw_split: RawSplit, arguments: DataArguments, hasher: TextHasher, *, merge_duplicates: bool
) -> _CleanedRows:
    """Drop rows without a query and, with `merge_duplicates`, duplicate rows.

    A row without a usable label is reported as a removal but remains, because its text may belong in the corpus.
    """
    rows = []
    removals = []
    unmerged_duplicates = []
    first_row_by_hash: dict[int, Row] = {}
    is_unordered = is_symmetric(raw_split, arguments)
    for row in raw_split.rows:
        target = row.document.text if row.document else row.document_id or row.class_name or ""
        if not row.query:
            removals.append(Finding.create("empty", row.location, "", target, "the query is empty"))
            continue
        if not row.is_rated:
            removals.append(Finding.create("unrated", row.location, row.query, target, "the label is empty"))
        elif row.conflicting_classes:
            class_names = ", ".join(row.conflicting_classes)
            reason = "a row must have exactly one class"
            removals.append(Finding.create("multiple classes", row.location, row.query, class_names, reason))
        elif not row.is_labeled:
            reason = "the label is empty" if raw_split.by_class else "the document is empty"
            removals.append(Finding.create("empty", row.location, row.query, "", reason))
        else:
            text_hashes = [hasher(row.query), hasher(target)]
            if is_unordered and row.document:
                text_hashes.sort()
            row_hash = hash((*text_hashes, row.grade, row.negatives, not row.synthetic))
            first_row = first_row_by_hash.setdefault(row_hash, row)
            if first_row is not row:
                first_line = first_row.location.rpartition(", ")[2]
                reason = f"merged with {first_line}" if merge_duplicates else f"duplicates {first_line}; kept"
                finding = Finding.create("duplicate", row.location, row.query, first_row.query, reason)
                if merge_duplicates:
                    removals.append(finding)
                    continue
                unmerged_duplicates.append(finding)
        rows.append(row)
    return _CleanedRows(raw_split.replace_rows(rows), removals, unmerged_duplicates)


# Findings and statistics


def _summarize_split(
    raw_split: RawSplit,
    dataset: RetrievalDataset,
    removals: list[Finding],
    findings: list[Finding],
    hasher: TextHasher,
    *,
    is_automatic: bool,
) -> SplitAudit:
    finding_counts = Counter(finding.kind for finding in findings)
    text_hashes = {*map(hasher, dataset.corpus.values()), *(hasher(row.query) for row in raw_split.rows)}
    split_audit = SplitAudit(
        pairs=sum(row.is_labeled for row in raw_split.rows),
        queries=len(dataset.qrels),
        texts=len(text_hashes),
        documents=len(dataset.corpus),
        removed_pairs=len(removals),
        missing_answers=finding_counts["missing answer"],
        contradictions=finding_counts["contradiction"],
        twin_documents=finding_counts["twin documents"],
        near_twins=finding_counts["near twin"],
        carved=is_automatic,
        removals=removals,
        findings=findings,
    )
    if graph := dataset.paraphrase_graph:
        return msgspec.structs.replace(
            split_audit,
            classes=len(graph.classes),
            linked_classes=graph.count_class_links(),
            implied_positives=graph.count_implied_positives(),
            implied_negatives=graph.count_implied_negatives(),
        )
    if dataset.example_classes:
        return msgspec.structs.replace(split_audit, classes=len(set(dataset.example_classes.values())))
    if dataset.by_class:
        return msgspec.structs.replace(
            split_audit,
            classes=len(dataset.class_members),
            linked_classes=0,
            implied_positives=sum(len(members) * (len(members) - 1) // 2 for members in dataset.class_members.values()),
            implied_negatives=0,
        )
    return split_audit


def _find_near_duplicates(
    dataset: RetrievalDataset, train_dataset: RetrievalDataset, arguments: DataArguments
) -> dict[str, str]:
    """Map the id of each query that is a near-duplicate of a training query to the text of that training query."""
    train_queries = train_dataset.query_texts
    matches = find_matches(dataset.query_texts, train_queries, NEAR_DUPLICATE, arguments.same).tolist()
    return {
        query_id: train_queries[match] for query_id, match in zip(dataset.query_ids, matches, strict=True) if match >= 0
    }


def _iter_findings(
    raw_split: RawSplit, dataset: RetrievalDataset, near_duplicates: Mapping[str, str], hasher: TextHasher
) -> Iterator[Finding]:
    """Yield the problems of a split that remove no row."""
    yield from _find_missing_documents(raw_split, hasher)
    yield from _find_empty_documents(dataset)
    yield from _find_duplicate_documents(raw_split, hasher)
    if dataset.paraphrase_graph:
        yield from _find_paraphrase_contradictions(dataset, dataset.paraphrase_graph)
    elif raw_split.by_class:
        yield from _find_class_contradictions(raw_split, hasher)
    elif not raw_split.task.scores_pairs:
        yield from _find_relevance_contradictions(dataset)
    yield from _find_huge_classes(dataset)
    reason = "a near-duplicate of a training query; kept, and also scored as a slice"
    for query_id, train_query in near_duplicates.items():
        yield Finding.create("near twin", f"query {query_id}", dataset.queries[query_id], train_query, reason)


def _find_missing_documents(raw_split: RawSplit, hasher: TextHasher) -> Iterator[Finding]:
    """Yield one finding for each distinct pair whose relevant document is not in the corpus."""
    first_rows: dict[tuple[int, str], Row] = {}
    for row in raw_split.rows:
        if row.has_missing_document:
            first_rows.setdefault((hasher(row.query), str(row.document_id)), row)
    similar_ids = find_similar_ids({document_id for _, document_id in first_rows}, raw_split.corpus or {})
    for (_, document_id), row in first_rows.items():
        hint = f", but has the id {similar_ids[document_id]}" if document_id in similar_ids else ""
        reason = f"the corpus lacks {truncate_text(document_id)}{hint}; it counts as not found, and is not trained on"
        yield Finding.create("missing answer", row.location, row.query, document_id, reason)


def _find_empty_documents(dataset: RetrievalDataset) -> Iterator[Finding]:
    reason = "the document is empty; it stays in the corpus"
    for document_id, text in dataset.corpus.items():
        if not text:
            yield Finding.create("empty", f"document {document_id}", "", "", reason)


def _find_duplicate_documents(raw_split: RawSplit, hasher: TextHasher) -> Iterator[Finding]:
    """Yield a finding for each row whose document has a duplicate with a lower grade. No model can separate the two."""
    row_documents = {row.document_id: row.document for row in raw_split.rows if row.document and row.document_id}
    ids_by_hash = defaultdict(list)
    for document_id, document in (raw_split.corpus or row_documents).items():
        ids_by_hash[hasher(document.text)].append(document_id)
    duplicate_ids = {document_id: ids for ids in ids_by_hash.values() if len(ids) > 1 for document_id in ids}
    rows = [row for row in raw_split.rows if row.document and row.document_id in duplicate_ids]
    grades = {(row.query, row.document_id): row.grade for row in rows}
    for row in rows:
        lower_graded_ids = (
            document_id
            for document_id in duplicate_ids[str(row.document_id)]
            if grades.get((row.query, document_id), 0) < row.grade
        )
        if row.document and (duplicate_id := next(lower_graded_ids, None)):
            reason = f"{row.document_id} has a higher grade than its duplicate {duplicate_id}; training merges them"
            yield Finding.create("twin documents", row.location, row.query, row.document.text, reason)


def _find_paraphrase_contradictions(dataset: RetrievalDataset, graph: ParaphraseGraph) -> Iterator[Finding]:
    reason = "labeled as different, but connected by positive pairs; this class implies no pairs"
    texts = dataset.corpus
    for index, (left, right) in enumerate(graph.contradictions):
        path = graph.find_path(left, right) if index < _MAX_REPORTED_PATHS else []
        chain = [truncate_text(texts[text_id], MAX_EXAMPLE_CHARACTERS) for text_id in path]
        finding = Finding.create("contradiction", f"texts {left}, {right}", texts[left], texts[right], reason)
        yield msgspec.structs.replace(finding, chain=chain)


def _find_class_contradictions(raw_split: RawSplit, hasher: TextHasher) -> Iterator[Finding]:
    first_class_by_hash: dict[int, str] = {}
    for row in raw_split.rows:
        if not row.class_name:
            continue
        first_class = first_class_by_hash.setdefault(hasher(row.query), row.class_name)
        if normalize_class_name(first_class) != normalize_class_name(row.class_name):
            reason = f"labeled both {first_class} and {row.class_name}; the first class is kept"
            yield Finding.create("contradiction", row.location, row.query, row.class_name, reason)


def _find_relevance_contradictions(dataset: RetrievalDataset) -> Iterator[Finding]:
    reason = "labeled both relevant and not relevant; it is kept as relevant"
    negatives = dict.fromkeys((query_id, document_id) for query_id, document_id, grade in dataset.pairs if grade <= 0)
    for query_id, document_id in negatives:
        if dataset.qrels.get(query_id, {}).get(document_id, 0) > 0:
            document = dataset.corpus.get(document_id, document_id)
            yield Finding.create("contradiction", f"query {query_id}", dataset.queries[query_id], document, reason)


def _find_huge_classes(dataset: RetrievalDataset) -> Iterator[Finding]:
    graph = dataset.paraphrase_graph
    classes = graph.classes if graph else dataset.class_members
    max_fraction = _HUGE_COMPONENT_FRACTION if graph else _HUGE_LABELED_CLASS_FRACTION
    texts = dataset.corpus
    for members in classes.values():
        if len(members) >= _MIN_HUGE_CLASS_SIZE and len(members) > max_fraction * len(texts):
            reason = f"one class contains {len(members):,} of {len(texts):,} texts, probably by a labeling error; kept"
            location = f"texts {members[0]}, {members[-1]}"
            yield Finding.create("huge class", location, texts[members[0]], texts[members[-1]], reason)
