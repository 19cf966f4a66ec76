"""Build a `RetrievalDataset` from each raw split: merge equal texts, assign ids, and determine the corpus."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from embedfit.config.arguments import DataArguments
from embedfit.data.linking import find_document_ids
from embedfit.data.tasks import Task
from embedfit.data.types import Corpus, RawSplit, Row, SyntheticOrigin
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.data_audit.paraphrase_graph import ParaphraseGraph
from embedfit.text.normalization import TextHasher, normalize_class_name
from embedfit.utils.errors import InputError


def is_symmetric(raw_split: RawSplit, arguments: DataArguments) -> bool:
    return arguments.symmetric or raw_split.task.is_symmetric


def build_datasets(
    raw_splits: Mapping[str, RawSplit], arguments: DataArguments, hasher: TextHasher, *, for_training: bool
) -> dict[str, RetrievalDataset]:
    """Build the dataset of each split. `raw_splits` must be in the order train, validation, test.

    A split without a corpus searches its documents and those of the earlier splits. So test queries search every
    document, and training never sees a document that occurs only in held-out rows.

    If the last split's queries are documents of its corpus, each other split imitates that instead: its corpus is its
    documents and its queries.
    """
    queries_in_corpus = _has_queries_in_corpus(list(raw_splits.values())[-1], hasher)
    datasets = {}
    earlier_rows: list[Row] = []
    for split_name, raw_split in raw_splits.items():
        is_train = split_name == "train"
        if raw_split.task.predicts_classes and is_train and for_training:
            # Routing is trained as paraphrase retrieval, in which the texts of a class are each other's positives.
            in_scope_split = raw_split.replace_rows(_select_in_scope_rows(raw_split.rows, raw_split))
            dataset = _build_paraphrase_dataset(in_scope_split, arguments, hasher)
        elif raw_split.task.predicts_classes:
            dataset = _build_routing_dataset(raw_split, earlier_rows, hasher)
        elif is_symmetric(raw_split, arguments) and not raw_split.task.scores_pairs:
            dataset = _build_paraphrase_dataset(raw_split, arguments, hasher)
        else:
            extra_rows = [] if queries_in_corpus or raw_split.task.scores_pairs else earlier_rows
            dataset = _build_pair_dataset(
                raw_split, arguments, hasher, extra_rows, is_train=is_train, queries_in_corpus=queries_in_corpus
            )
        datasets[split_name] = dataset
        if raw_split.corpus is None:
            earlier_rows = earlier_rows + raw_split.rows
    return datasets


class _TextRegistry:
    """Assigns ids to texts. A text without an id gets the id of an equal text, or else a generated id.

    With `merge_duplicates`, a text that has an id is also merged with an earlier equal text.
    """

    def __init__(self, id_prefix: str, hash_text: Callable[[str], int], *, merge_duplicates: bool) -> None:
        self.hash_text = hash_text
        self.texts: dict[str, str] = {}
        self.reserved_ids: set[str] = set()
        """The ids that occur in the input, and must not be generated."""
        self._merge_duplicates = merge_duplicates
        self._id_by_hash: dict[int, str] = {}
        self._canonical_ids: dict[str, str] = {}  # for the id of each merged text, the id that it was merged into
        self._generated_ids = (f"{id_prefix}{number}" for number in itertools.count(1))

    def add_corpus(self, corpus: Corpus) -> None:
        for document_id, document in corpus.items():
            self.add(document.text, document_id)

    def get_canonical_id(self, text_id: str) -> str | None:
        """Return the key in `texts` of the text that was added with `text_id`, or None if there is none."""
        return text_id if text_id in self.texts else self._canonical_ids.get(text_id)

    def contains_text(self, text: str) -> bool:
        return self.hash_text(text) in self._id_by_hash

    def add(self, text: str, text_id: str | None = None, location: str = "") -> str:
        """Register `text` and return its canonical id. `location` is used in error messages."""
        if text_id is not None and (text_id in self.texts or text_id in self._canonical_ids):
            canonical_id = self._canonical_ids.get(text_id, text_id)
            registered_text = self.texts[canonical_id]
            if text != registered_text and self.hash_text(text) != self.hash_text(registered_text):
                raise InputError(
                    f"{location}: the id {canonical_id} is used again for a different text. Give each text a unique id."
                )
            return canonical_id
        text_hash = self.hash_text(text)
        duplicate_id = self._id_by_hash.get(text_hash)
        if duplicate_id is not None and (text_id is None or self._merge_duplicates):
            if text_id is not None:
                self._canonical_ids[text_id] = duplicate_id
            return duplicate_id
        if text_id is None:
            text_id = next(
                candidate
                for candidate in self._generated_ids
                if self.get_canonical_id(candidate) is None and candidate not in self.reserved_ids
            )
        self._id_by_hash.setdefault(text_hash, text_id)
        self.texts[text_id] = text
        return text_id


def _build_qrels(labeled_pairs: Iterable[tuple[str, str, float]]) -> dict[str, dict[str, float]]:
    """Group grades by query. The highest of conflicting grades is kept, so that a positive is never a negative."""
    qrels: dict[str, dict[str, float]] = {}
    for query_id, document_id, grade in labeled_pairs:
        grades = qrels.setdefault(query_id, {})
        grades[document_id] = max(grade, grades.get(document_id, grade))
    return qrels


def _drop_queries_without_positives(qrels: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return {query_id: grades for query_id, grades in qrels.items() if max(grades.values()) > 0}


# Search and similarity


class _SyntheticPair(NamedTuple):
    query_id: str
    document_id: str
    origin: SyntheticOrigin


def _has_queries_in_corpus(raw_split: RawSplit, hasher: TextHasher) -> bool:
    """Return whether more than half of the queries are also documents of the split's corpus."""
    if not raw_split.corpus:
        return False
    body_hashes = {hasher(document.body) for document in raw_split.corpus.values()}
    queries = {row.query for row in raw_split.rows}
    return 2 * sum(hasher(query) in body_hashes for query in queries) > len(queries)


def _build_pair_dataset(
    raw_split: RawSplit,
    arguments: DataArguments,
    hasher: TextHasher,
    extra_rows: list[Row],
    *,
    is_train: bool,
    queries_in_corpus: bool,
) -> RetrievalDataset:
    """Build a search or similarity dataset. Without a corpus, the documents of `extra_rows` are searched too.

    Training merges equal texts. A held-out split keeps equal texts with different ids apart, as published scores do.
    """
    rows = raw_split.rows
    corpus = raw_split.corpus
    hash_text: Callable[[str], int] = hash if raw_split.task.scores_pairs else hasher  # similarity may depend on case
    queries = _TextRegistry("q", hash_text, merge_duplicates=is_train)
    queries.reserved_ids = {row.query_id for row in rows if row.query_id}
    documents = _TextRegistry("d", hash_text, merge_duplicates=is_train)
    documents.add_corpus(corpus or {})
    if corpus is None:
        documents.reserved_ids = {row.document_id for row in [*rows, *extra_rows] if row.document_id}
    negatives = list(dict.fromkeys(text for row in rows for text in row.negatives))
    negative_ids = (
        dict(zip(negatives, find_document_ids(negatives, corpus, arguments.same), strict=True)) if corpus else {}
    )

    labeled_pairs = []
    groups = {}
    synthetic_pairs = []
    for row in rows:
        if not row.is_labeled:
            continue
        query_id = queries.add(row.query, row.query_id, row.location)
        if row.document:
            document_id = documents.add(row.document.text, row.document_id, row.location)
        else:  # the document is missing from the corpus
            document_id = str(row.document_id)
        labeled_pairs.append((query_id, document_id, row.grade))
        for negative in row.negatives:
            if (negative_id := negative_ids.get(negative)) and corpus:
                labeled_pairs.append((query_id, documents.add(corpus[negative_id].text, negative_id), 0.0))
            elif is_train or corpus is None:
                labeled_pairs.append((query_id, documents.add(negative), 0.0))
        if row.group:
            groups[query_id] = row.group
        if row.synthetic:
            synthetic_pairs.append(_SyntheticPair(query_id, document_id, row.synthetic))
    if corpus is None:
        _add_unjudged_documents(documents, [*extra_rows, *(row for row in rows if not row.is_rated)])
        if queries_in_corpus:
            _add_queries_as_documents(documents, rows)

    qrels = _build_qrels(labeled_pairs)
    if raw_split.task.has_document_corpus and not raw_split.is_qrels:  # TREC qrels keep such queries, which score 0
        qrels = _drop_queries_without_positives(qrels)
    input_documents = list(corpus.values()) if corpus else [row.document for row in rows if row.document]
    titles = {document_id: document.title for document_id, document in (corpus or {}).items() if document.title}
    titles |= {row.document_id: row.document.title for row in rows if row.document_id and row.document}
    dataset = RetrievalDataset(
        corpus=documents.texts,
        queries=queries.texts,
        qrels=qrels,
        pairs=labeled_pairs,
        task=raw_split.task,
        groups=groups,
        self_matches=_find_self_matches(corpus or {}, queries, documents, qrels, match_ids=not is_train),
        title_fraction=sum(bool(document.title) for document in input_documents) / max(len(input_documents), 1),
        titles=titles,
    )
    return _add_synthetic_labels(dataset, synthetic_pairs, documents)


def _add_unjudged_documents(documents: _TextRegistry, rows: list[Row]) -> None:
    """Add the documents and negatives of `rows`. A document whose id is already in use gets a generated id."""
    for row in rows:
        if row.document and not documents.contains_text(row.document.text):
            documents.add(row.document.text, None if row.document_id in documents.texts else row.document_id)
        for negative in row.negatives:
            documents.add(negative)


def _add_queries_as_documents(documents: _TextRegistry, rows: list[Row]) -> None:
    """Add the query of each row to the corpus, unless the row's group has no labeled pair left."""
    labeled_groups = {None, *(row.group for row in rows if row.is_labeled)}
    for row in rows:
        if row.group in labeled_groups:
            documents.add(row.query)


def _find_self_matches(
    corpus: Corpus,
    queries: _TextRegistry,
    documents: _TextRegistry,
    qrels: dict[str, dict[str, float]],
    *,
    match_ids: bool,
) -> dict[str, list[str]]:
    """Return, for each query, the documents whose body equals it and that are not labeled relevant.

    With `match_ids`, if the input has ids for both queries and documents, the ids must be equal too.
    """
    hash_text = queries.hash_text
    bodies = {
        document_id: corpus[document_id].body if document_id in corpus else text
        for document_id, text in documents.texts.items()
    }
    matches: dict[str, list[str]] = {}
    if match_ids and corpus and queries.reserved_ids:
        for query_id in qrels:
            if query_id in bodies and hash_text(bodies[query_id]) == hash_text(queries.texts[query_id]):
                matches[query_id] = [query_id]
    else:
        query_ids_by_hash: dict[int, list[str]] = {}
        for query_id in qrels:
            query_ids_by_hash.setdefault(hash_text(queries.texts[query_id]), []).append(query_id)
        for document_id, body in bodies.items():
            for query_id in query_ids_by_hash.get(hash_text(body), ()):
                matches.setdefault(query_id, []).append(document_id)

    self_matches = {}
    for query_id, document_ids in matches.items():
        if nonrelevant_ids := [document_id for document_id in document_ids if qrels[query_id].get(document_id, 0) <= 0]:
            self_matches[query_id] = nonrelevant_ids
    return self_matches


def _add_synthetic_labels(
    dataset: RetrievalDataset, synthetic_pairs: list[_SyntheticPair], documents: _TextRegistry
) -> RetrievalDataset:
    """Record the labeler and the teacher's probabilities of each synthetic query.

    The document that a query is an excerpt of becomes a self-match, so it is neither retrieved nor a negative.
    """
    labelers = {}
    targets = defaultdict[str, dict[str, float]](dict)
    self_matches = dict(dataset.self_matches)
    for query_id, document_id, origin in synthetic_pairs:
        if query_id not in dataset.qrels:
            continue
        labelers[query_id] = origin.by
        if origin.target is not None:
            targets[query_id][document_id] = targets[query_id].get(document_id, 0) + origin.target
        if origin.taken_from and (source_id := documents.get_canonical_id(origin.taken_from)):
            self_matches[query_id] = list(dict.fromkeys([*self_matches.get(query_id, []), source_id]))
    return replace(dataset, synthetic=labelers, targets=dict(targets), self_matches=self_matches)


# Paraphrases


def _build_paraphrase_dataset(raw_split: RawSplit, arguments: DataArguments, hasher: TextHasher) -> RetrievalDataset:
    """Build a dataset in which every text is a document, and each member of a class is also a query with that id."""
    registry = _TextRegistry("t", hasher, merge_duplicates=True)
    registry.add_corpus(raw_split.corpus or {})
    labeled_pairs = []
    groups: dict[str, str] = {}
    class_names: dict[str, str] = {}
    for row in raw_split.rows:
        query_id = registry.add(row.query)
        judgments = [(registry.add(negative), 0.0) for negative in row.negatives]
        if row.document:
            document_id = registry.add(row.document.text)
            if row.is_rated:
                judgments.insert(0, (document_id, row.grade))
        labeled_pairs += [(query_id, text_id, grade) for text_id, grade in judgments if text_id != query_id]
        if row.class_name is not None:
            class_names.setdefault(query_id, normalize_class_name(row.class_name))
        if row.group:
            groups |= dict.fromkeys([query_id, *(text_id for text_id, _ in judgments)], row.group)

    reversed_pairs = [(right, left, grade) for left, right, grade in labeled_pairs]
    symmetric_qrels = _build_qrels([*labeled_pairs, *reversed_pairs])
    if raw_split.by_class:
        graph = None
        class_sizes = Counter(class_names.values())
        class_ids = {class_name: class_id for class_id, class_name in enumerate(class_sizes)}
        classes = {text_id: class_ids[name] for text_id, name in class_names.items() if class_sizes[name] > 1}
        qrels = {text_id: symmetric_qrels.get(text_id, {}) for text_id in classes}
    else:
        graph = ParaphraseGraph(labeled_pairs)
        classes = {text_id: class_id for class_id, members in graph.consistent_classes.items() for text_id in members}
        qrels = _drop_queries_without_positives(symmetric_qrels)
    return RetrievalDataset(
        corpus=registry.texts,
        queries=registry.texts,
        qrels=qrels,
        pairs=labeled_pairs,
        task=Task.PARAPHRASE,
        groups=groups,
        self_matches={text_id: [text_id] for text_id in qrels},
        classes=classes,
        classes_are_relevant=raw_split.by_class or arguments.equivalents == "answer",
        paraphrase_graph=graph,
        by_class=raw_split.by_class,
        synthetic={registry.add(row.query): row.synthetic.by for row in raw_split.rows if row.synthetic},
    )


# Routing


def _select_in_scope_rows(rows: list[Row], raw_split: RawSplit) -> list[Row]:
    """Return the rows that have a class which is not in `raw_split.out_of_scope`."""
    out_of_scope = raw_split.out_of_scope
    return [row for row in rows if row.class_name and normalize_class_name(row.class_name) not in out_of_scope]


def _build_routing_dataset(raw_split: RawSplit, earlier_rows: list[Row], hasher: TextHasher) -> RetrievalDataset:
    """Build a dataset whose corpus is the examples of the earlier splits. The first split is scored leave-one-out."""
    first_spellings: dict[str, str] = {}

    def get_class_name(row: Row) -> str:
        return first_spellings.setdefault(normalize_class_name(str(row.class_name)), str(row.class_name))

    examples = _TextRegistry("e", hasher, merge_duplicates=True)
    routes: dict[str, str] = {}
    for row in _select_in_scope_rows(earlier_rows or raw_split.rows, raw_split):
        routes.setdefault(examples.add(row.query), get_class_name(row))
    query_rows = {f"q{number}": row for number, row in enumerate(_select_in_scope_rows(raw_split.rows, raw_split), 1)}
    self_matches = {} if earlier_rows else {query_id: [examples.add(row.query)] for query_id, row in query_rows.items()}
    return RetrievalDataset(
        corpus=examples.texts,
        queries={query_id: row.query for query_id, row in query_rows.items()},
        qrels={query_id: {get_class_name(row): 1.0} for query_id, row in query_rows.items()},
        pairs=[],
        task=Task.ROUTE,
        groups={query_id: row.group for query_id, row in query_rows.items() if row.group},
        self_matches=self_matches,
        by_class=True,
        example_classes=routes,
        out_of_scope=[
            row.query for row in raw_split.rows if normalize_class_name(row.class_name or "") in raw_split.out_of_scope
        ],
        synthetic={query_id: row.synthetic.by for query_id, row in query_rows.items() if row.synthetic},
    )
