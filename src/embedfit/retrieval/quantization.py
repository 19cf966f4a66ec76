"""Compression of embeddings: int8 quantization, binary quantization with int8 rescoring, and PCA projection."""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedfit.config.arguments import Storage
from embedfit.metrics.ranking import Hits
from embedfit.retrieval.base import DEFAULT_CONSTRAINTS, Arrays, RetrievalResult, SearchConstraints
from embedfit.retrieval.dense import CorpusEmbeddings
from embedfit.utils.arrays import FloatArray, Indices, IntArray, normalize_rows

QUANTIZATION_ARRAYS = ("scales", "signs", "centre")
"""All keys that `build_quantization_arrays` can return. They are the names of stored files."""

_TIER_GAP = 1e-6
_EXCLUDED_DISTANCE = np.iinfo(np.uint16).max
_BLOCK_ROWS = 32_768  # one 64-bit word for each of these rows fits in the CPU cache


class Int8Matrix:
    """Unit-length embeddings as int8 codes with a scale for each row. Indexing dequantizes rows to float32."""

    def __init__(self, codes: IntArray, scales: FloatArray) -> None:
        self.codes = codes
        self.scales = scales
        self.shape = codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Indices) -> FloatArray:
        vectors = self.codes[rows].astype(np.float32)
        vectors *= self.scales[rows][..., None]
        return vectors


class _FileInt8Matrix(Int8Matrix):
    """Reads scattered rows with `pread`. With a memory map, readahead makes up to megabytes resident for each row."""

    def __init__(self, codes: IntArray, scales: FloatArray, path: Path) -> None:
        super().__init__(codes, scales)
        self._descriptor = os.open(path, os.O_RDONLY)
        self._header_size = os.fstat(self._descriptor).st_size - codes.nbytes
        weakref.finalize(self, os.close, self._descriptor)

    def __getitem__(self, rows: Indices) -> FloatArray:
        if not isinstance(rows, np.ndarray):
            return super().__getitem__(rows)
        dimension = self.shape[1]
        data = b"".join(
            [os.pread(self._descriptor, dimension, self._header_size + row * dimension) for row in rows.tolist()]
        )
        vectors: FloatArray = np.frombuffer(data, np.int8).reshape(-1, dimension) * self.scales[rows][:, None]
        return vectors


@dataclass(frozen=True)
class BinaryEmbeddings(CorpusEmbeddings):
    """Selects candidates by Hamming distance, and rescores them in int8. Only the sign bits need to stay in RAM."""

    signs: IntArray
    """A uint64 matrix with a row for each 64 dimensions and a column for each embedding."""
    center: FloatArray
    """The mean embedding, which is subtracted before the signs are taken."""
    rescore_count: int = 200
    """The size of the first tier of candidates. Documents that tie with its last one are included."""

    def search(
        self, queries: FloatArray, top_k: int, constraints: SearchConstraints = DEFAULT_CONSTRAINTS
    ) -> RetrievalResult:
        query_hits = []
        for row, query_signs in enumerate(_pack_signs(queries, self.center)):
            distances = self._compute_hamming_distances(query_signs)
            if constraints.exclusions is not None:
                distances[constraints.exclusions.get_block(slice(row, row + 1), slice(None))[0]] = _EXCLUDED_DISTANCE
            hits = self._rescore_tiers(queries, row, distances, top_k)
            query_hits.append(hits.sort(self.ids, constraints.ties, top_k))
        return RetrievalResult(Hits.concatenate(query_hits))

    def _rescore_tiers(self, queries: FloatArray, row: int, distances: IntArray, top_k: int) -> Hits:
        """Rescore the nearest candidates by Hamming distance, doubling their number until there are `top_k` of them.

        Each further tier's scores are shifted below the previous tier's, so the head does not depend on `top_k`.
        """
        tiers: list[Hits] = []
        candidate_count = self.rescore_count
        while True:
            last_rank = min(candidate_count, len(distances)) - 1
            max_distance = min(np.partition(distances, last_rank)[last_rank], _EXCLUDED_DISTANCE - 1)
            documents = np.flatnonzero(distances <= max_distance)
            distances[documents] = _EXCLUDED_DISTANCE
            rows = np.full(len(documents), row)
            scores = self.score(queries, rows, documents)
            if tiers and len(documents):
                scores -= max(float(scores.max() - tiers[-1].scores.min()) + _TIER_GAP, 0.0)
            tiers.append(Hits(rows, documents, scores))
            candidate_count = sum(len(tier.documents) for tier in tiers)
            if candidate_count >= top_k or not len(documents):
                return Hits.concatenate(tiers)

    def _compute_hamming_distances(self, query_signs: IntArray) -> IntArray:
        """Return the distance of each document, which for several chunks is the minimum."""
        distances = np.zeros(self.signs.shape[1], np.uint16)
        xor_buffer = np.empty(_BLOCK_ROWS, np.uint64)
        count_buffer = np.empty(_BLOCK_ROWS, np.uint8)
        for start in range(0, len(distances), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            block_distances = distances[block]
            block_size = len(block_distances)
            for corpus_words, query_word in zip(self.signs[:, block], query_signs, strict=True):
                np.bitwise_xor(corpus_words, query_word, out=xor_buffer[:block_size])
                block_distances += np.bitwise_count(xor_buffer[:block_size], out=count_buffer[:block_size])
        return np.minimum.reduceat(distances, self.bounds[:-1]) if len(distances) > len(self.ids) else distances


def to_int8(vectors: FloatArray) -> IntArray:
    """Quantize each row to the full int8 range. Quantizing a dequantized row gives the same codes."""
    max_magnitudes = np.maximum(abs(vectors).max(axis=1, keepdims=True), 1e-12)
    codes: IntArray = np.round(vectors * (127 / max_magnitudes)).astype(np.int8)
    return codes


def build_quantization_arrays(codes: IntArray, storage: Storage) -> Arrays:
    """Return the arrays that a search needs besides the int8 `codes`."""
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(codes), _BLOCK_ROWS)]
    norms = np.concatenate([np.linalg.norm(codes[block].astype(np.float32), axis=1) for block in blocks])
    matrix = Int8Matrix(codes, 1 / np.maximum(norms, 1))
    if storage == "int8":
        return {"scales": matrix.scales}
    block_sums = np.array([matrix[block].sum(axis=0, dtype=float) for block in blocks])
    center = (block_sums.sum(axis=0) / len(codes)).astype(np.float32)
    signs = np.concatenate([_pack_signs(matrix[block], center) for block in blocks])
    return {"scales": matrix.scales, "centre": center, "signs": np.ascontiguousarray(signs.T)}


def load_quantized_embeddings(ids: Sequence[str], arrays: Arrays, codes_path: Path | None = None) -> CorpusEmbeddings:
    """Wrap the arrays of an int8 or binary index. `codes_path` is the file of `arrays["vectors"]`."""
    matrix = Int8Matrix(arrays["vectors"], arrays["scales"])
    if "signs" not in arrays:
        return CorpusEmbeddings(ids, matrix, arrays["bounds"])
    if codes_path and hasattr(os, "pread"):
        matrix = _FileInt8Matrix(matrix.codes, matrix.scales, codes_path)
    return BinaryEmbeddings(ids, matrix, arrays["bounds"], arrays["signs"], arrays["centre"])


def quantize_embeddings(embeddings: CorpusEmbeddings, storage: Storage) -> CorpusEmbeddings:
    """Quantize float32 embeddings in RAM, as an index with this `storage` does on disk."""
    codes = to_int8(embeddings.vectors[:])
    arrays = {"vectors": codes, "bounds": embeddings.bounds, **build_quantization_arrays(codes, storage)}
    return load_quantized_embeddings(embeddings.ids, arrays)


def fit_projection(vectors: FloatArray, dimensions: int) -> FloatArray:
    """Return the top principal directions as rows. The vectors are not centered, to preserve their cosines."""
    blocks = (vectors[start : start + _BLOCK_ROWS].astype(float) for start in range(0, len(vectors), _BLOCK_ROWS))
    _, eigenvectors = np.linalg.eigh(sum(block.T @ block for block in blocks))
    return np.ascontiguousarray(eigenvectors[:, ::-1][:, :dimensions].T, np.float32)


def apply_projection(vectors: FloatArray, projection: FloatArray) -> FloatArray:
    return normalize_rows(vectors @ projection.T)


def _pack_signs(vectors: FloatArray, center: FloatArray) -> IntArray:
    """Return the signs of `vectors - center`, packed into uint64 words."""
    bits = np.pad(vectors > center, ((0, 0), (0, -len(center) % 64)))
    return np.packbits(bits, axis=1).view(np.uint64)
