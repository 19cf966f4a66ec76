"""Update an index: merge the new documents with the stored ones, and encode only the texts that it lacks."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from embedfit.config.options import IndexOptions
from embedfit.data.column_mapping import IGNORE, ColumnMapping
from embedfit.data.types import Corpus, FileCorpus, NumberedCorpus
from embedfit.encoding.encoder import Encoder
from embedfit.indexes.reader import (
    CLASS_KEY,
    CorruptIndexError,
    Destination,
    IndexReader,
    Manifest,
    list_generations,
    read_index,
)
from embedfit.indexes.writer import Entry, copy_model, find_next_generation, write_index
from embedfit.models.files import ModelFiles, RoutingConfig
from embedfit.retrieval.dense import EmbeddingMatrix
from embedfit.retrieval.pipeline import PipelineConfig
from embedfit.retrieval.query_knn import TrainingQueryIndex
from embedfit.text.normalization import normalize_class_name
from embedfit.utils.arrays import FloatArray, IntArray, compute_offsets, concatenate_ranges
from embedfit.utils.console import format_count, logger, truncate_text
from embedfit.utils.errors import CorruptFileError, InputError

Entries = dict[str, Entry]

_BLOCK_ROWS = 16_384


class Changes(msgspec.Struct, frozen=True):
    """The result of `index`: the number of documents in the index, and of those that the update affected."""

    documents: int
    added: int
    changed: int
    removed: int
    encoded: int


class IndexConfig(NamedTuple):
    """The values that an update stores besides the documents and their embeddings."""

    pipeline: PipelineConfig | None
    """None keeps the index's weights, reranker and training queries."""
    training_queries: TrainingQueryIndex
    query_model: ModelFiles | None
    routing: RoutingConfig | None
    database: Destination | None
    source_roots: list[str]


def update_index(
    options: IndexOptions, manifest: Manifest | None, corpus: Corpus, document_encoder: Encoder, config: IndexConfig
) -> Changes:
    """Write the next generation of the index at `options.out`, whose current manifest is `manifest`."""
    directory = Path(options.out)
    old_index = _read_previous_index(options) if manifest else None
    if config.pipeline is None and old_index is None and manifest and len(manifest.weights) > 1:
        raise CorruptFileError(
            f"The index {directory} is damaged, and its hybrid cannot be recovered. Pass --model RUN or --fuse."
        )
    pipeline = config.pipeline or (old_index.config if old_index else PipelineConfig())
    training_queries = old_index.training_queries if old_index and not config.pipeline else config.training_queries
    storage = options.vectors or (manifest.storage if manifest else "float32")
    old_entries = _read_entries(old_index) if old_index else {}
    entries = merge_entries(old_entries, corpus, config.routing, options)
    was_numbered = bool(manifest and manifest.numbered)
    is_numbered = isinstance(corpus, NumberedCorpus) or (options.add and was_numbered)
    if not options.replace:
        check_removals(old_entries, entries, options, is_numbered=is_numbered or was_numbered)

    # Indices run over the stored documents first, and then over the newly encoded ones.
    index_by_text = {entry.text: index for index, entry in enumerate(old_entries.values())}
    if old_index and storage == "float32" != old_index.manifest.storage:  # quantized embeddings cannot be restored
        index_by_text = {}
    texts = [entry.text for entry in entries.values()]
    new_texts = list(dict.fromkeys(text for text in texts if text not in index_by_text))
    index_by_text |= {text: index for index, text in enumerate(new_texts, len(old_entries))}
    [new_chunks] = document_encoder.embed(new_texts, "document", [document_encoder.strategy], "Encoding")
    old_chunk_counts = np.diff(old_index.haystack.bounds) if old_index else np.zeros(0, int)
    chunk_counts = np.concatenate([old_chunk_counts, np.bincount(new_chunks.owners)])
    order = np.array([index_by_text[text] for text in texts])
    bounds = compute_offsets(chunk_counts)
    rows = concatenate_ranges(bounds[order], bounds[order + 1])
    spans = np.concatenate([old_index.spans, new_chunks.spans]) if old_index else new_chunks.spans

    model = copy_model(directory, document_encoder.backend.model_files)
    retired = [*manifest.retired, manifest.generation] if manifest else list_generations(directory)
    manifest = Manifest(
        generation=find_next_generation(directory, max(retired, default=0)),
        model=model.name,
        model_revision=model.revision,
        model_sha256=model.sha256,
        settings=document_encoder.get_arguments(),
        documents=len(texts),
        vectors=len(rows),
        dimension=document_encoder.dimension,
        storage=storage,
        database=config.database,
        numbered=is_numbered,
        source_roots=config.source_roots,
        routing=config.routing,
        weights=pipeline.weights,
        reranker=pipeline.reranker and copy_model(directory, pipeline.reranker.open()),
        query_model=copy_model(directory, config.query_model) if config.query_model else None,
        retired=retired,
    )
    old_vectors = old_index.haystack.vectors if old_index else new_chunks.vectors[:0]
    blocks = _gather_rows(old_vectors, new_chunks.vectors, rows)
    write_index(directory, manifest, entries, chunk_counts[order], spans[rows], blocks, training_queries)
    return Changes(
        documents=len(texts),
        added=len(entries.keys() - old_entries),
        changed=sum(old_entries.get(document_id, entry) != entry for document_id, entry in entries.items()),
        removed=len(old_entries.keys() - entries),
        encoded=len(new_texts),
    )


def _read_previous_index(options: IndexOptions) -> IndexReader | None:
    """Return None for a damaged index that `--replace` rebuilds."""
    try:
        return read_index(Path(options.out))
    except CorruptIndexError:
        if options.add or not options.replace:
            raise
        return None


def _read_entries(index: IndexReader) -> Entries:
    return dict(zip(index.haystack.ids, map(Entry, index.texts, index.metadata), strict=True))


def _gather_rows(old_vectors: EmbeddingMatrix, new_vectors: FloatArray, rows: IntArray) -> Iterator[FloatArray]:
    """Yield the selected `rows` in blocks. Their indices run over `old_vectors` and then over `new_vectors`."""
    for start in range(0, len(rows), _BLOCK_ROWS):
        block_rows = rows[start : start + _BLOCK_ROWS]
        is_old = block_rows < len(old_vectors)
        block = np.empty((len(block_rows), new_vectors.shape[1]), np.float32)
        block[is_old] = old_vectors[block_rows[is_old]]
        block[~is_old] = new_vectors[block_rows[~is_old] - len(old_vectors)]
        yield block


def merge_entries(
    old_entries: Entries, corpus: Corpus, routing: RoutingConfig | None, options: IndexOptions
) -> Entries:
    """Combine the index's `old_entries` with `corpus`."""
    entries = {
        document_id: Entry(document.text, _encode_metadata(document.metadata))
        for document_id, document in corpus.items()
    }
    if isinstance(corpus, FileCorpus):
        entries |= _select_unreadable(old_entries, entries, corpus.unreadable)
    if options.add:
        retained = _drop_ignored_columns(old_entries, ColumnMapping(options.columns), is_routing=routing is not None)
        if isinstance(corpus, NumberedCorpus):
            entries = _assign_next_numbers(retained, entries, is_routing=routing is not None)
        entries = retained | entries
    return entries if routing is None else _normalize_classes(entries, routing)


def check_removals(old_entries: Entries, entries: Entries, options: IndexOptions, *, is_numbered: bool) -> None:
    """Reject an update that removes unexpectedly many documents.

    A new text under an id is an edit, but under an automatic row number it replaces an unrelated document.
    """
    texts = {entry.text for entry in entries.values()}
    row_numbers = {document_id for document_id in old_entries if is_numbered and document_id.isdecimal()}
    removed_ids = [
        document_id
        for document_id, entry in old_entries.items()
        if (entry.text not in texts if document_id in row_numbers else document_id not in entries)
    ]
    if options.add and (overwritten_ids := [document_id for document_id in removed_ids if document_id in entries]):
        raise InputError(
            f"{options.out} has automatically numbered documents, so the id {overwritten_ids[0]} would replace an "
            "unrelated document. Use other ids, or pass --replace."
        )
    if 2 * len(removed_ids) > len(old_entries):
        raise InputError(
            f"This update would remove {len(removed_ids):,} of the {format_count(len(old_entries), 'document')} "
            f"in {options.out}. Pass --add to keep them, or --replace to remove them."
        )


def _select_unreadable(old_entries: Entries, entries: Entries, unreadable_ids: frozenset[str]) -> Entries:
    """Return the previous entries of files that could not be read completely, or whose directory cannot be listed."""
    directories = tuple(document_id for document_id in unreadable_ids if document_id.endswith("/"))
    retained = {
        document_id: entry
        for document_id, entry in old_entries.items()
        if (document_id in unreadable_ids or (document_id.startswith(directories) and document_id not in entries))
        and entries.get(document_id) != entry
    }
    if retained:
        logger.info(
            f"Kept the indexed version of {format_count(len(retained), 'file')} that could not be read completely: "
            f"{truncate_text(', '.join(retained), 1000)}"
        )
    return retained


def _drop_ignored_columns(entries: Entries, columns: ColumnMapping, *, is_routing: bool) -> Entries:
    """Remove the columns that `ignore=` names from retained entries. Numbers and `*` refer to the new table only."""
    if not columns.has_role(IGNORE):
        return entries
    filtered = {}
    ignored_by_names: dict[tuple[str, ...], set[str]] = {}
    for document_id, entry in entries.items():
        metadata = _decode_metadata(entry)
        names = tuple(name for name in metadata if not (is_routing and name == CLASS_KEY))
        if names not in ignored_by_names:
            indices = columns.find_columns(IGNORE, names, by_number=False)
            ignored_by_names[names] = {names[index] for index in indices}
        metadata = {name: value for name, value in metadata.items() if name not in ignored_by_names[names]}
        filtered[document_id] = Entry(entry.text, _encode_metadata(metadata))
    return filtered


def _assign_next_numbers(old_entries: Entries, entries: Entries, *, is_routing: bool) -> Entries:
    """Give texts without ids the next free numbers, and skip those that the index already holds."""

    def get_comparison_key(entry: Entry) -> Entry:
        if not is_routing:
            return entry
        return _replace_class(entry, normalize_class_name(_decode_metadata(entry)[CLASS_KEY]))

    existing_keys = set(map(get_comparison_key, old_entries.values()))
    first_number = max((int(document_id) for document_id in old_entries if document_id.isdecimal()), default=0) + 1
    new_entries = [entry for entry in entries.values() if get_comparison_key(entry) not in existing_keys]
    if new_entries:
        logger.info(f"These documents have no ids, so they are numbered from {first_number}.")
    return {str(number): entry for number, entry in enumerate(new_entries, first_number)}


def _normalize_classes(entries: Entries, routing: RoutingConfig) -> Entries:
    """Give each class its first spelling, and drop retained examples of the out-of-scope class."""
    normalized = {}
    spellings: dict[str, str] = {}
    for document_id, entry in entries.items():
        class_name = _decode_metadata(entry)[CLASS_KEY]
        normalized_name = normalize_class_name(class_name)
        if normalized_name != normalize_class_name(routing.none or ""):
            normalized[document_id] = _replace_class(entry, spellings.setdefault(normalized_name, class_name))
    return normalized


def _replace_class(entry: Entry, class_name: str) -> Entry:
    return Entry(entry.text, _encode_metadata({**_decode_metadata(entry), CLASS_KEY: class_name}))


def _encode_metadata(metadata: Mapping[str, str] | None) -> str:
    return msgspec.json.encode(metadata).decode() if metadata else ""


def _decode_metadata(entry: Entry) -> dict[str, str]:
    return msgspec.json.decode(entry.metadata or "{}", type=dict[str, str])
