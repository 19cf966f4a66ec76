"""`evaluate --sizes`: retrieval with compressed embeddings, and measurement of encoding speed."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random
from statistics import median

from embedfit.config.arguments import Role, Storage
from embedfit.encoding.encoder import Encoder
from embedfit.retrieval.base import DEFAULT_CONSTRAINTS, RetrievalResult, Retriever, SearchConstraints
from embedfit.retrieval.dense import CorpusEmbeddings, DenseRetriever
from embedfit.retrieval.quantization import apply_projection, fit_projection, quantize_embeddings
from embedfit.text.tokens import split_blocks
from embedfit.utils.arrays import FloatArray, IntArray, deduplicate

_DIMENSION_DIVISORS = (2, 3, 6)
_MAX_SAMPLE_DOCUMENTS = 500
_MAX_SAMPLE_CHARACTERS = 40_000
_LATENCY_QUERY_COUNT = 9


class CompressedRetriever(Retriever):
    """A dense retriever whose embeddings are projected to `dimensions` and quantized to `storage`.

    The projection is fitted on the document embeddings.
    """

    def __init__(self, dense: DenseRetriever, dimensions: int | None, storage: Storage) -> None:
        self.dense = dense
        self.dimensions = dimensions
        self.storage = storage
        self.documents = dense.documents

    @property
    def label(self) -> str:
        return f"{self.dimensions} dimensions" if self.dimensions else self.storage

    @property
    def bytes_per_vector(self) -> int:
        """The number of bytes that a search scans for each vector."""
        dimensions = self.dimensions or self.dense.query_encoder.dimension
        sizes = {"float32": 4 * dimensions, "int8": dimensions + 4, "binary": 8 * math.ceil(dimensions / 64)}
        return sizes[self.storage]

    def search(
        self, queries: Sequence[str], top_k: int, constraints: SearchConstraints = DEFAULT_CONSTRAINTS
    ) -> RetrievalResult:
        return self._corpus_embeddings.search(self._encode_queries(queries), top_k, constraints)

    def score_pairs(self, queries: Sequence[str], documents: IntArray) -> list[float]:
        unique_queries, query_indices = deduplicate(queries)
        query_embeddings = self._encode_queries(unique_queries)
        scores: list[float] = self._corpus_embeddings.score(query_embeddings, query_indices, documents).tolist()
        return scores

    def _encode_queries(self, queries: Sequence[str]) -> FloatArray:
        return self._project(self.dense.prepare_queries(queries).embeddings)

    def _project(self, embeddings: FloatArray) -> FloatArray:
        return embeddings if self._projection is None else apply_projection(embeddings, self._projection)

    @cached_property
    def _projection(self) -> FloatArray | None:
        return fit_projection(self.dense.embeddings.vectors[:], self.dimensions) if self.dimensions else None

    @cached_property
    def _corpus_embeddings(self) -> CorpusEmbeddings:
        original = self.dense.embeddings
        projected = replace(original, vectors=self._project(original.vectors[:]))
        return projected if self.storage == "float32" else quantize_embeddings(projected, self.storage)


def iter_compressed_retrievers(dense: DenseRetriever) -> Iterator[CompressedRetriever]:
    """Yield the uncompressed baseline, then each projection that the corpus is large enough to fit, int8 and binary."""
    yield CompressedRetriever(dense, None, "float32")
    for divisor in _DIMENSION_DIVISORS:
        dimensions = dense.query_encoder.dimension // divisor
        if 0 < dimensions <= len(dense.embeddings.vectors):
            yield CompressedRetriever(dense, dimensions, "float32")
    yield CompressedRetriever(dense, None, "int8")
    yield CompressedRetriever(dense, None, "binary")


def measure_throughput(encoder: Encoder, texts: Sequence[str]) -> float:
    """Return the documents encoded per second, from the faster of two passes over a sample of `texts`."""
    shuffled = Random(0).sample(texts, min(len(texts), _MAX_SAMPLE_DOCUMENTS))
    sample = next(split_blocks(shuffled, _MAX_SAMPLE_CHARACTERS))
    return len(sample) / min(_measure_encoding_time(encoder, sample, "document") for _ in range(2))


def measure_query_latency(encoder: Encoder, texts: Sequence[str]) -> float:
    """Return the median time in milliseconds to encode a single query, over a sample of `texts`."""
    sample = Random(0).choices(texts, k=_LATENCY_QUERY_COUNT)
    return 1000 * median(_measure_encoding_time(encoder, [text], "query") for text in sample)


def _measure_encoding_time(encoder: Encoder, texts: list[str], role: Role) -> float:
    """Return the time in seconds to encode `texts` without any cache."""
    uncached_encoder = encoder.copy_with()
    uncached_encoder.caches = ()
    strategy = encoder.strategy if role == "document" else encoder.strategy.to_single_vector()
    start_time = time.perf_counter()
    uncached_encoder.embed(texts, role, [strategy])
    return time.perf_counter() - start_time
