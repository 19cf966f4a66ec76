"""`SearchPipeline`: the object through which every command turns a query into a ranking and a decision."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np

from embedfit.encoding.encoder import Encoder
from embedfit.metrics.ranking import Hits
from embedfit.metrics.results import BM25, HYBRID, MODEL, LengthStatistics
from embedfit.models.files import ModelFiles, ModelReference, RoutingConfig
from embedfit.retrieval.base import (
    DEFAULT_CONSTRAINTS,
    Arrays,
    Documents,
    EncodedQueries,
    Rescorer,
    RetrievalResult,
    Retriever,
    SearchConstraints,
    Signal,
    SignalContext,
)
from embedfit.retrieval.dense import CorpusEmbeddings, DenseRetriever, encode_corpus_variants
from embedfit.retrieval.fusion import FusedRetriever, RescoringStep
from embedfit.retrieval.lexical import Bm25Retriever, CharNgramRetriever
from embedfit.retrieval.query_knn import NO_TRAINING_QUERIES, QueryKnnRetriever, TrainingQueryIndex
from embedfit.retrieval.rescorers import Classifier, Reranker
from embedfit.utils.arrays import IntArray, deduplicate
from embedfit.utils.errors import CorruptFileError, summarize_error
from embedfit.utils.files import to_relative_path, write_atomically
from embedfit.utils.serialization import read_versioned_json, write_json

if TYPE_CHECKING:
    from embedfit.indexes.reader import IndexReader

SIGNALS: dict[str, type[Signal]] = {
    signal_class.name: signal_class
    for signal_class in (Bm25Retriever, CharNgramRetriever, QueryKnnRetriever, Classifier, Reranker)
}
"""Every signal besides the model. Rescorers are applied in this order."""

DEFAULT_FUSION_WEIGHTS = {MODEL: 0.7, BM25: 0.3}
"""The weights of `--fuse`, which lose little where BM25 is weak."""

_CONFIG_FILE = "weights.json"
_ROUTING_TOP_K = 200  # a class without an example among this many top results is not ranked


class PipelineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A pipeline's stored form, in a run's `hybrid/weights.json` and in an index's `index.json`."""

    format: int = 1
    weights: dict[str, float] = msgspec.field(default_factory=lambda: {MODEL: 1.0})
    """By signal name, with the model's first."""
    query_model: ModelReference | None = None
    """The query encoder, if it is not the run's or index's primary model."""
    document_model: ModelReference | None = None
    """The document encoder, if it is not the primary model. After `--method query`, a run names its base here."""
    reranker: ModelReference | None = None
    routing: RoutingConfig | None = msgspec.field(default=None, name="routes")
    """The decision threshold, for a pipeline that routes."""

    def resolve_references(self, directory: Path) -> "PipelineConfig":
        """Return the config with its model references resolved against the directory that stores it."""
        return PipelineConfig(
            weights=self.weights,
            query_model=self.query_model and self.query_model.resolve(directory),
            document_model=self.document_model and self.document_model.resolve(directory),
            reranker=self.reranker and self.reranker.resolve(directory),
            routing=self.routing,
        )


class SearchPipeline(Retriever):
    """A query encoder, a document encoder, retrievers, fusion weights, rescorers and a threshold, over one corpus."""

    def __init__(
        self,
        dense: DenseRetriever,
        config: PipelineConfig | None = None,
        training_queries: TrainingQueryIndex = NO_TRAINING_QUERIES,
        stored_arrays: Arrays | None = None,
    ) -> None:
        self.dense = dense
        self.documents = dense.documents
        self.config = config or PipelineConfig()
        self.context = SignalContext(
            documents=dense.documents,
            embeddings=dense.embeddings,
            training_queries=training_queries,
            reranker=self.config.reranker,
            device=dense.query_encoder.backend.device,
            stored_arrays=stored_arrays or {},
        )
        self.router = Router(dense.documents.classes) if dense.documents.classes else None

    @classmethod
    def from_model(cls, encoder: Encoder, documents: Documents, queries: Sequence[str] = ()) -> Self:
        """Encode the corpus, and return the pipeline that `--model` denotes: a run's, or the model alone."""
        return cls.from_model_variants({"": encoder}, documents, queries)[""]

    @classmethod
    def from_model_variants(
        cls, encoders: Mapping[str, Encoder], documents: Documents, queries: Sequence[str]
    ) -> dict[str, Self]:
        """Call `from_model` for one model under several chunking strategies, which share their forward passes."""
        encoder = next(iter(encoders.values()))
        model = encoder.backend.model_files
        document_model = open_document_model(model)
        if document_model is model:
            retrievers = encode_corpus_variants(encoders, documents, queries, "Encoding")
        else:
            base_encoder = Encoder.from_model_files(
                document_model, replace(encoder.get_arguments(), device=encoder.backend.device)
            )
            base_encoder.caches = encoder.caches
            variants = {name: base_encoder.copy_with(strategy=variant.strategy) for name, variant in encoders.items()}
            retrievers = {
                name: dense.cache_queries(queries, encoders[name])
                for name, dense in encode_corpus_variants(variants, documents, (), "Encoding").items()
            }
        return {name: cls.from_run(model.run, dense) for name, dense in retrievers.items()}

    @classmethod
    def from_run(cls, run_path: Path | None, dense: DenseRetriever) -> Self:
        """Combine an encoded corpus with a run's hybrid. Without a run, the model searches alone."""
        routing = dense.query_encoder.backend.model_files.saved.routes
        config = msgspec.structs.replace(read_run_config(run_path), routing=routing)
        return cls(dense, config, read_training_queries(run_path))

    @classmethod
    def from_index(cls, index: "IndexReader", embeddings: CorpusEmbeddings, query_encoder: Encoder) -> Self:
        """Open the pipeline that an index stores. `embeddings` are the index's, or their copy in a vector database."""
        dense = DenseRetriever(query_encoder, index.documents, embeddings)
        return cls(dense, index.config, index.training_queries, index.arrays)

    def replace_config(self, **changes: object) -> Self:
        """Return a pipeline with other weights or another threshold, which shares the signals built so far."""
        pipeline = copy.copy(self)
        pipeline.config = msgspec.structs.replace(self.config, **changes)
        return pipeline

    @property
    def is_hybrid(self) -> bool:
        return len(self.config.weights) > 1

    @property
    def threshold(self) -> float | None:
        """The lowest cosine similarity at which a routed query is accepted."""
        return self.config.routing.threshold if self.config.routing else None

    def build_fusion(self) -> FusedRetriever:
        weights = self.config.weights
        signals = _get_weighted_signals(self.context, weights)
        retrievers = {signal.name: signal for signal in signals if isinstance(signal, Retriever)}
        rescorers = [signal for signal in signals if isinstance(signal, Rescorer)]
        steps = [RescoringStep(rescorer.rescore, rescorer.top_k, weights[rescorer.name]) for rescorer in rescorers]
        fusion_weights = [weights[name] for name in (MODEL, *retrievers)]
        return FusedRetriever(self.dense, list(retrievers.values()), fusion_weights, steps)

    def prepare_queries(self, queries: Sequence[str]) -> EncodedQueries:
        return self.dense.prepare_queries(queries)

    def search(
        self, queries: Sequence[str], top_k: int, constraints: SearchConstraints = DEFAULT_CONSTRAINTS
    ) -> RetrievalResult:
        retriever = self.build_fusion() if self.is_hybrid else self.dense
        return retriever.search(queries, top_k, constraints)

    def score_pairs(self, queries: Sequence[str], documents: IntArray) -> list[float] | None:
        return None if self.is_hybrid else self.dense.score_pairs(queries, documents)

    def compute_length_statistics(self) -> LengthStatistics | None:
        return self.dense.compute_length_statistics()

    def predict(self, queries: Sequence[str], top_k: int) -> tuple[Hits, IntArray]:
        """Return the deployed results, and the index of the document behind each.

        A routing pipeline ranks classes, and returns nothing for a query that its threshold rejects.
        """
        queries = self.prepare_queries(queries)
        if self.router is None:
            hits = self.search(queries, top_k).hits
            return hits, hits.documents
        hits, examples = self.router.route(self, queries, top_k, DEFAULT_CONSTRAINTS)
        if self.threshold is None:
            return hits, examples
        # Hybrid scores are normalized per query, so the threshold applies to the cosine similarity.
        top_hits = self.dense.search(queries, 1).hits if self.is_hybrid else hits[hits.compute_ranks() == 0]
        is_accepted = np.isin(hits.queries, top_hits.queries[top_hits.scores.astype(float) >= self.threshold])
        return hits[is_accepted], examples[is_accepted]


class Router:
    """Converts any retriever's ranking of examples to a ranking of their classes."""

    def __init__(self, example_classes: Sequence[str]) -> None:
        self._example_classes = example_classes
        self.classes, self._class_indices = deduplicate(example_classes)

    def route(
        self, retriever: Retriever, queries: Sequence[str], top_k: int, constraints: SearchConstraints
    ) -> tuple[Hits, IntArray]:
        """Return each query's top classes, each scored by its best example, and the indices of those examples."""
        hits = retriever.search(queries, _ROUTING_TOP_K, constraints._replace(positives=None)).hits
        pair_keys = hits.queries * len(self.classes) + self._class_indices[hits.documents]
        class_hits = hits[np.unique(pair_keys, return_index=True)[1]]
        class_hits = class_hits.sort(self._example_classes, constraints.ties, top_k)  # ties are broken by class name
        examples = class_hits.documents
        return Hits(class_hits.queries, self._class_indices[examples], class_hits.scores), examples


def _get_weighted_signals(context: SignalContext, weights: Mapping[str, float]) -> list[Signal]:
    return [
        context.get_signal(signal)
        for name, signal in SIGNALS.items()
        if name in weights and signal.is_applicable(context)
    ]


def build_signal_arrays(context: SignalContext, weights: Mapping[str, float]) -> Arrays:
    """Build the signals that have a weight, and return the arrays from which they load."""
    signals = _get_weighted_signals(context, weights)
    return {name: array for signal in signals for name, array in signal.to_arrays().items()}


def open_document_model(model: ModelFiles) -> ModelFiles:
    """Return the model that encodes documents: `model` itself or, for a run with `--method query`, its base."""
    reference = read_run_config(model.run).document_model
    if reference is None:
        return model
    return replace(reference.open(), saved=model.saved).replace_config(prompts=model.config.prompts)


def save_run_config(run_path: Path, config: PipelineConfig, training_queries: TrainingQueryIndex) -> None:
    """Write what `SearchPipeline.from_run` reads. The threshold is saved with the model."""

    def make_relative(model: ModelReference | None) -> ModelReference | None:
        return model and ModelReference.from_model_files(model.open(), partial(to_relative_path, start=run_path))

    stored_config = PipelineConfig(
        weights=config.weights,
        document_model=make_relative(config.document_model),
        reranker=make_relative(config.reranker),
    )
    write_json(run_path / HYBRID / _CONFIG_FILE, stored_config)
    for name, array in training_queries._asdict().items():
        with write_atomically(run_path / HYBRID / f"{name}.npy") as temporary_path, temporary_path.open("wb") as file:
            np.save(file, array)


def read_run_config(run_path: Path | None) -> PipelineConfig:
    """Read a run's hybrid. `--model RUN/model` has no `run_path`, and so gets the config of the model alone."""
    if run_path is None or not (run_path / HYBRID).exists():
        return PipelineConfig()
    return read_versioned_json(run_path / HYBRID / _CONFIG_FILE, PipelineConfig).resolve_references(run_path)


def read_training_queries(run_path: Path | None) -> TrainingQueryIndex:
    if run_path is None or not (run_path / HYBRID).exists():
        return NO_TRAINING_QUERIES
    try:
        return TrainingQueryIndex(*(np.load(run_path / HYBRID / f"{name}.npy") for name in TrainingQueryIndex._fields))
    except (OSError, ValueError, EOFError) as error:
        raise CorruptFileError(f"{run_path / HYBRID} is damaged: {summarize_error(error)}") from None
