"""Dense retrieval: exact top-k search by cosine similarity, computed in blocks of bounded size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from embedfit.config.arguments import TieBreaking
from embedfit.encoding.encoder import Embeddings, Encoder
from embedfit.metrics.measures import NLL_TEMPERATURE
from embedfit.metrics.ranking import Hits
from embedfit.metrics.results import LengthStatistics
from embedfit.retrieval.base import (
    DEFAULT_CONSTRAINTS,
    Documents,
    EncodedQueries,
    RetrievalResult,
    Retriever,
    SearchConstraints,
)
from embedfit.utils.arrays import FloatArray, Indices, IntArray, compute_offsets, concatenate_ranges, deduplicate

_QUERY_BATCH_SIZE = 1024
_MAX_BLOCK_CELLS = 4_000_000
_MAX_DEQUANTIZED_ROWS = 2048  # so that a block of dequantized embeddings fits in the CPU cache
_PAIR_BATCH_SIZE = 512
_SCORE_TOLERANCE = 2e-5  # above the float32 rounding error of an inner product of unit vectors


class EmbeddingMatrix(Protocol):
    """A float32 matrix, or a quantized one whose rows are float32 when they are indexed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Indices, /) -> FloatArray: ...


@dataclass(frozen=True)
class CorpusEmbeddings:
    """The unit-length embeddings of a corpus. A document with several chunks gets the maximum of their scores."""

    ids: Sequence[str]
    vectors: EmbeddingMatrix
    bounds: IntArray
    """Row offsets: document `i` has `vectors[bounds[i] : bounds[i + 1]]`."""

    @classmethod
    def from_chunks(cls, ids: Sequence[str], vectors: FloatArray, document_indices: IntArray) -> Self:
        """Group chunk embeddings by `document_indices`, which is sorted and has an entry for each chunk."""
        return cls(ids, vectors, compute_offsets(np.bincount(document_indices, minlength=len(ids))))

    def search(
        self, queries: FloatArray, top_k: int, constraints: SearchConstraints = DEFAULT_CONSTRAINTS
    ) -> RetrievalResult:
        """Return the `top_k` documents of each query embedding, in rank order."""
        ties, exclusions, positives = constraints
        masses = np.zeros((len(queries), 2))
        batch_hits = []
        for start in range(0, len(queries), _QUERY_BATCH_SIZE):
            rows = slice(start, start + _QUERY_BATCH_SIZE)
            collector = _TopKCollector(self, queries[rows], top_k, ties)
            for columns, scores in self._iter_score_blocks(queries[rows]):
                if exclusions is not None:
                    scores[exclusions.get_block(rows, columns)] = -np.inf
                collector.add_block(scores, columns.start)
                if positives is not None:
                    exponentials = np.exp((scores - 1) / np.float32(NLL_TEMPERATURE))  # the shift prevents overflow
                    masses[rows, 0] += (exponentials * positives.get_block(rows, columns)).sum(1)
                    masses[rows, 1] += exponentials.sum(1)
            hits = collector.compute_top_k()
            batch_hits.append(Hits(hits.queries + start, hits.documents, hits.scores))
        if positives is None:
            return RetrievalResult(Hits.concatenate(batch_hits))
        with np.errstate(divide="ignore"):
            log_masses = np.log(masses) + 1 / NLL_TEMPERATURE  # this reverses the shift
        return RetrievalResult(Hits.concatenate(batch_hits), log_masses)

    def score(self, queries: FloatArray, query_rows: IntArray, documents: IntArray) -> FloatArray:
        """Return the score of each pair of a query row and a document index.

        The rounding of a matrix multiplication depends on the block. These sums use float64, so equal embeddings get
        equal scores in any row.
        """
        starts = self.bounds[documents]
        ends = self.bounds[documents + 1]
        chunk_rows = concatenate_ranges(starts, ends)
        repeated_query_rows = np.repeat(query_rows, ends - starts)
        scores = np.empty(len(chunk_rows), np.float32)
        for start in range(0, len(chunk_rows), _PAIR_BATCH_SIZE):
            batch = slice(start, start + _PAIR_BATCH_SIZE)
            scores[batch] = np.einsum(
                "ij,ij->i", queries[repeated_query_rows[batch]], self.vectors[chunk_rows[batch]], dtype=np.float64
            )
        if len(chunk_rows) > len(query_rows):
            return np.maximum.reduceat(scores, compute_offsets(ends - starts)[:-1])
        return scores

    def _iter_score_blocks(self, queries: FloatArray) -> Iterator[tuple[slice, FloatArray]]:
        """Yield consecutive ranges of documents, each with its matrix of scores by query and document."""
        max_chunks = _MAX_BLOCK_CELLS // len(queries)
        if not isinstance(self.vectors, np.ndarray):
            max_chunks = min(max_chunks, _MAX_DEQUANTIZED_ROWS)
        start = 0
        while start < len(self.ids):
            first_chunk = self.bounds[start]
            end = max(int(np.searchsorted(self.bounds, first_chunk + max_chunks, side="right")) - 1, start + 1)
            scores = queries @ self.vectors[first_chunk : self.bounds[end]].T
            if scores.shape[1] > end - start:
                scores = np.maximum.reduceat(scores, self.bounds[start:end] - first_chunk, axis=1)
            yield slice(start, end), scores
            start = end


class _TopKCollector:
    """Collects, from blocks of float32 scores, the documents that can still be in each query's top k."""

    def __init__(self, corpus: CorpusEmbeddings, queries: FloatArray, top_k: int, ties: TieBreaking) -> None:
        self._corpus = corpus
        self._queries = queries
        self._top_k = top_k
        self._ties = ties
        self._min_scores: FloatArray = np.full(len(queries), -np.inf, np.float32)
        self._candidates: list[Hits] = []

    def add_block(self, scores: FloatArray, first_document: int) -> None:
        if not self._candidates and scores.shape[1] > self._top_k:
            cutoffs = np.partition(scores, -self._top_k, axis=1)[:, -self._top_k]
            self._min_scores = cutoffs - np.float32(_SCORE_TOLERANCE)
        rows, columns = np.divmod(np.flatnonzero(scores > self._min_scores[:, None]), scores.shape[1])
        self._candidates.append(Hits(rows, columns + first_document, scores[rows, columns]))
        capacity = 2 * self._top_k * len(self._queries)
        if sum(len(hits.scores) for hits in self._candidates) > capacity:
            hits = self._prune_candidates()
            if len(hits.scores) > capacity:  # many documents tie, so break the ties now to bound memory
                hits = self.compute_top_k()
            self._candidates = [hits]

    def compute_top_k(self) -> Hits:
        """Rescore the candidates in float64, and return each query's top k in rank order."""
        hits = self._prune_candidates()
        exact_scores = self._corpus.score(self._queries, hits.queries, hits.documents)
        return Hits(hits.queries, hits.documents, exact_scores).sort(self._corpus.ids, self._ties, self._top_k)

    def _prune_candidates(self) -> Hits:
        """Raise each query's minimum score to just below its k-th highest, and return the candidates above it."""
        hits = Hits.concatenate(self._candidates).sort(self._corpus.ids, "corpus")
        cutoff_hits = hits[hits.compute_ranks() == self._top_k - 1]
        self._min_scores[cutoff_hits.queries] = cutoff_hits.scores - np.float32(_SCORE_TOLERANCE)
        return hits[hits.scores > self._min_scores[hits.queries]]


@dataclass(eq=False)
class DenseRetriever(Retriever):
    """Searches corpus embeddings that are already computed, so later changes to the weights affect only queries."""

    query_encoder: Encoder
    documents: Documents
    embeddings: CorpusEmbeddings
    document_encoder: Encoder | None = None
    """None if the embeddings come from an index."""
    chunks: Embeddings | None = None
    """The document encoder's output, with character spans and token counts."""
    cached_queries: Sequence[str] = field(default=(), repr=False)
    cached_query_embeddings: Embeddings | None = None

    def cache_queries(self, queries: Sequence[str], query_encoder: Encoder | None = None) -> "DenseRetriever":
        """Return a copy that has encoded these queries, optionally with another query encoder."""
        encoder = query_encoder or self.query_encoder
        [embeddings] = encoder.embed(queries, "query", [encoder.strategy.to_single_vector()], "Encoding the queries")
        return replace(self, query_encoder=encoder, cached_queries=queries, cached_query_embeddings=embeddings)

    def select_documents(self, documents: Documents) -> "DenseRetriever":
        """Return a retriever over a subset of the corpus."""
        if documents == self.documents:
            return self
        assert self.chunks
        positions = {document_id: index for index, document_id in enumerate(self.documents.ids)}
        chunks = self.chunks.select(np.array([positions[document_id] for document_id in documents.ids]))
        embeddings = CorpusEmbeddings.from_chunks(documents.ids, chunks.vectors, chunks.owners)
        return replace(self, documents=documents, embeddings=embeddings, chunks=chunks)

    @cached_property
    def _query_rows(self) -> dict[str, int]:
        return {query: row for row, query in enumerate(self.cached_queries)}

    def prepare_queries(self, queries: Sequence[str]) -> EncodedQueries:
        if isinstance(queries, EncodedQueries):
            return queries
        if self.cached_query_embeddings is None or not all(query in self._query_rows for query in queries):
            return self.cache_queries(queries).prepare_queries(queries)
        rows = [self._query_rows[query] for query in queries]
        return EncodedQueries(queries, self.cached_query_embeddings.vectors[rows])

    def search(
        self, queries: Sequence[str], top_k: int, constraints: SearchConstraints = DEFAULT_CONSTRAINTS
    ) -> RetrievalResult:
        return self.embeddings.search(self.prepare_queries(queries).embeddings, top_k, constraints)

    def score_pairs(self, queries: Sequence[str], documents: IntArray) -> list[float]:
        texts, rows = deduplicate(queries)
        scores: list[float] = self.embeddings.score(self.prepare_queries(texts).embeddings, rows, documents).tolist()
        return scores

    def compute_length_statistics(self) -> LengthStatistics | None:
        chunks = self.chunks
        if chunks is None or self.cached_query_embeddings is None:
            return None
        return LengthStatistics(
            least=int(chunks.tokens.min()),
            mean=float(chunks.tokens.mean()),
            most=int(chunks.tokens.max()),
            window=self.query_encoder.strategy.max_seq_length,
            over_window=int(chunks.exceeds_max_seq_length.sum()),
            queries_over_window=int(self.cached_query_embeddings.exceeds_max_seq_length.sum()),
            long=self.query_encoder.strategy.long,
            vectors=len(chunks.vectors),
            token_ids_sha256=chunks.hashes[0],
            spans_sha256=chunks.hashes[1],
        )


def encode_corpus(
    encoder: Encoder, documents: Documents, queries: Sequence[str] = (), progress_label: str | None = None
) -> DenseRetriever:
    """Encode the documents, and any queries that will be searched more than once."""
    return encode_corpus_variants({"": encoder}, documents, queries, progress_label)[""]


def encode_corpus_variants(
    encoders: Mapping[str, Encoder], documents: Documents, queries: Sequence[str], progress_label: str | None
) -> dict[str, DenseRetriever]:
    """Call `encode_corpus` for encoders that differ only in their chunking strategy, with shared forward passes."""
    encoder = next(iter(encoders.values()))
    strategies = [variant.strategy for variant in encoders.values()]
    has_equal_prompts = encoder.prompts["query"] == encoder.prompts["document"]
    is_symmetric = has_equal_prompts and not any(strategy.is_multi_vector for strategy in strategies)
    if is_symmetric and not set(queries).isdisjoint(documents.texts):  # a text in both roles is encoded once
        outputs = encoder.embed([*documents.texts, *queries], "document", strategies, progress_label)
        document_rows, query_rows = np.split(np.arange(len(documents.ids) + len(queries)), [len(documents.ids)])
        corpus_outputs = [output.select(document_rows) for output in outputs]
        query_outputs = [output.select(query_rows) for output in outputs]
    else:
        corpus_outputs = encoder.embed(documents.texts, "document", strategies, progress_label)
        query_strategies = [strategy.to_single_vector() for strategy in strategies]
        query_outputs = encoder.embed(
            queries, "query", query_strategies, progress_label and f"{progress_label} (queries)"
        )
    return {
        name: DenseRetriever(
            query_encoder=variant,
            documents=documents,
            embeddings=CorpusEmbeddings.from_chunks(documents.ids, chunks.vectors, chunks.owners),
            document_encoder=variant,
            chunks=chunks,
            cached_queries=queries,
            cached_query_embeddings=query_output,
        )
        for (name, variant), chunks, query_output in zip(encoders.items(), corpus_outputs, query_outputs, strict=True)
    }
