"""`Index`: an open index with its query encoder, and the results of its searches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, overload

import msgspec
import numpy as np

from embedfit.config.arguments import EncoderArguments, Role
from embedfit.config.options import OpenIndexOptions
from embedfit.config.parsing import bind_method_options, get_explicit_options
from embedfit.encoding.encoder import Embeddings, Encoder, to_text_list
from embedfit.encoding.quick_start import load_low_latency_encoder
from embedfit.indexes.reader import Manifest, open_query_model, read_index
from embedfit.metrics.ranking import Hits, Ranking
from embedfit.models.files import ModelFiles, open_model
from embedfit.retrieval.base import EncodedQueries
from embedfit.retrieval.pipeline import DEFAULT_FUSION_WEIGHTS, SearchPipeline
from embedfit.utils.arrays import FloatArray, IntArray
from embedfit.utils.errors import InputError
from embedfit.utils.files import resolve_reference, resolve_stored_path
from embedfit.utils.serialization import to_data_frame

if TYPE_CHECKING:
    import pandas

_RUNTIME_SETTINGS = ("device", "precision", "deterministic", "revision")
"""The encoder settings that may differ from those that built an index."""


class SearchHit(msgspec.Struct, frozen=True):
    id: str
    """The document's id, or the class if the index routes."""
    score: float
    passage: str
    """The chunk with the highest score. It is the whole text if the document has one embedding."""
    span: tuple[int, int]
    """The character offsets of `passage` in the document."""
    metadata: dict[str, str] = {}


class SearchResults(list[SearchHit]):
    """The hits of one query, in rank order."""

    def to_pandas(self) -> "pandas.DataFrame":
        rows = [_to_table_row(rank, hit) for rank, hit in enumerate(self, 1)]
        return to_data_frame(rows, ["rank", "id", "score", "passage"])


class Index:
    """An index and its model, kept open for many searches."""

    @bind_method_options(OpenIndexOptions)
    def __init__(self, options: OpenIndexOptions) -> None:
        self._open(options, None)

    def reopen(self) -> "Index":
        """Open the current contents of the index directory. The model is loaded again only if it has changed."""
        index = Index.__new__(Index)
        index._open(self.options, self)
        return index

    def _open(self, options: OpenIndexOptions, previous_index: "Index | None") -> None:
        directory = Path(options.folder)
        self.options = options
        self.stored = read_index(directory)
        manifest = self.stored.manifest
        if previous_index and _get_encoder_key(previous_index.stored.manifest) == _get_encoder_key(manifest):
            self.encoder: Encoder = previous_index.encoder
        else:
            self.encoder = self._load_encoder("query")
        embeddings = self.stored.haystack
        if manifest.database:
            from embedfit.indexes.vector_store_search import open_vector_store

            embeddings = open_vector_store(directory, self.stored, manifest.database)
        self.pipeline = SearchPipeline.from_index(self.stored, embeddings, self.encoder)
        if options.threshold is not None:
            if manifest.routing is None:
                raise InputError(f"--threshold requires a routing index, but {directory} is a search index.")
            routing = msgspec.structs.replace(manifest.routing, threshold=options.threshold)
            self.pipeline = self.pipeline.replace_config(routing=routing)
        self.threshold = self.pipeline.threshold
        self._result_ids = self.pipeline.router.classes if self.pipeline.router else embeddings.ids

    @cached_property
    def document_encoder(self) -> Encoder:
        """The same as `encoder`, unless the index's run fine-tuned only the query encoder."""
        return self._load_encoder("document") if self.stored.manifest.query_model else self.encoder

    def _load_encoder(self, role: Role) -> Encoder:
        options = self.options
        directory = Path(options.folder)
        manifest = self.stored.manifest
        arguments = resolve_encoder_arguments(directory, manifest, EncoderArguments.from_object(options))
        model = open_query_model(directory, manifest) if role == "query" else None
        if model is None:
            revision = options.revision or manifest.settings.revision
            requested_model = None if options.model is None else open_model(options.model, revision)
            model = open_index_model(directory, manifest, requested_model)
        return load_low_latency_encoder(model, arguments)

    @overload
    def search(self, query: str, top: int = 10, *, fuse: bool = False) -> SearchResults: ...  # type: ignore[overload-overlap]

    @overload
    def search(self, query: Iterable[str], top: int = 10, *, fuse: bool = False) -> list[SearchResults]: ...

    def search(
        self, query: str | Iterable[str], top: int = 10, *, fuse: bool = False
    ) -> SearchResults | list[SearchResults]:
        """Return the `top` documents for a query, or for each of several queries.

        With `fuse`, the scores of the model and BM25 are combined with fixed weights. A routing index returns classes,
        each with its nearest example, and an empty list for a query that its threshold rejects.
        """
        queries = _validate_queries(query, top)
        results = self._build_results(self.pipeline.prepare_queries(queries), top, fuse=fuse) if queries else []
        return results[0] if isinstance(query, str) else results

    def search_encoded(self, query: str, embeddings: Embeddings, top: int) -> SearchResults:
        """Search for a query that `encoder` has already encoded."""
        queries = EncodedQueries(_validate_queries(query, top), embeddings.vectors)
        return self._build_results(queries, top, fuse=False)[0]

    def rank(self, queries: Mapping[str, str], top: int = 100, *, fuse: bool = False) -> Ranking:
        """Search for query texts, keyed by id. The ranking yields (query id, document id, rank, score)."""
        hits, _ = self._retrieve(_validate_queries(queries.values(), top), top, fuse=fuse)
        return Ranking(list(queries), self._result_ids, hits)

    def _build_results(self, queries: EncodedQueries, top: int, *, fuse: bool) -> list[SearchResults]:
        hits, documents = self._retrieve(queries, top, fuse=fuse)
        results = [SearchResults() for _ in queries.texts]
        columns = hits.queries.tolist(), hits.documents.tolist(), hits.scores.tolist(), documents.tolist()
        for row, result_index, score, document in zip(*columns, strict=True):
            start, end = self._find_best_span(document, queries.embeddings[row])
            passage = self.stored.texts[document][start:end]
            metadata = self.stored.get_metadata(document)
            results[row].append(SearchHit(self._result_ids[result_index], score, passage, (start, end), metadata))
        return results

    def _find_best_span(self, document: int, query_embedding: FloatArray) -> tuple[int, int]:
        """Return the character offsets of the document's chunk that is most similar to the query."""
        embeddings = self.stored.haystack
        first_chunk, end_chunk = embeddings.bounds[document : document + 2]
        best_chunk = first_chunk
        if end_chunk > first_chunk + 1:
            best_chunk += np.argmax(embeddings.vectors[first_chunk:end_chunk] @ query_embedding)
        start, end = self.stored.spans[best_chunk].tolist()
        return start, end

    def _retrieve(self, queries: Sequence[str], top: int, *, fuse: bool) -> tuple[Hits, IntArray]:
        """Return the hits, and the index of each hit's stored document."""
        pipeline = self.pipeline.replace_config(weights=DEFAULT_FUSION_WEIGHTS) if fuse else self.pipeline
        return pipeline.predict(queries, top)


def resolve_encoder_arguments(directory: Path, manifest: Manifest, requested: EncoderArguments) -> EncoderArguments:
    """Return the index's encoder settings with the requested runtime settings.

    Any other difference is an error, because the new embeddings would not be comparable with the stored ones.
    """
    for name, requested_value in get_explicit_options(requested).items():
        if name not in _RUNTIME_SETTINGS and requested_value != (stored_value := getattr(manifest.settings, name)):
            raise InputError(
                f"{directory} was built with --{name.replace('_', '-')} {stored_value}, not {requested_value}. "
                "Build a new index to change this setting."
            )
    return replace(manifest.settings, **{name: getattr(requested, name) for name in _RUNTIME_SETTINGS})


def open_index_model(directory: Path, manifest: Manifest, requested_model: ModelFiles | None) -> ModelFiles:
    """Return the model that encoded the index's documents. `requested_model` must have that model's digest."""
    if requested_model is not None:
        model = requested_model
    elif (
        manifest.model_revision
        or resolve_stored_path(directory, manifest.model.partition("+")[0])
        or resolve_stored_path(directory, manifest.model)
    ):
        model = open_model(resolve_reference(directory, manifest.model), manifest.model_revision)
    else:
        raise InputError(f"The model of {directory}, {manifest.model}, does not exist. Pass its new path in --model.")
    if model.digest != manifest.model_sha256:
        raise InputError(
            f"{model.name} differs from the version of {manifest.model} that built {directory}. "
            "Pass that version in --model, or build a new index."
        )
    return replace(model, skip_usage_checks=True)  # the index was built with it


def _validate_queries(queries: str | Iterable[str], top: int) -> list[str]:
    """Return the query texts as a list, after checking them and `top`."""
    texts = to_text_list(queries)
    if top < 1:
        raise InputError(f"`top` must be at least 1, but it is {top}.")
    if not all(text.strip() for text in texts):
        raise InputError("A query must not be empty.")
    return texts


def _get_encoder_key(manifest: Manifest) -> tuple[object, ...]:
    """Return the fields that determine the query encoder."""
    return manifest.model_sha256, manifest.query_model, manifest.settings


def _to_table_row(rank: int, hit: SearchHit) -> dict[str, object]:
    """Flatten a hit. A metadata column gets a prefix if its name is that of a fixed column."""
    row = {"rank": rank, "id": hit.id, "score": hit.score, "passage": hit.passage}
    return row | {f"metadata_{name}" if name in row else name: value for name, value in hit.metadata.items()}
