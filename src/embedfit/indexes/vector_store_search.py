"""Search an index through its vector database."""

import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from embedfit.indexes.reader import Destination, IndexReader, read_manifest
from embedfit.indexes.vector_store_sync import iterate_records, open_table
from embedfit.metrics.ranking import Hits
from embedfit.retrieval.base import DEFAULT_CONSTRAINTS, RetrievalResult, SearchConstraints
from embedfit.retrieval.dense import CorpusEmbeddings
from embedfit.utils.arrays import FloatArray
from embedfit.utils.console import logger
from embedfit.vector_stores.address import APPROVAL_VARIABLE, Address, is_database_approved
from embedfit.vector_stores.base import DatabaseError, VectorTable, compute_content_digest

_EXTRA_ROWS = 10
_SCORE_TOLERANCE = 1e-5


def open_vector_store(directory: Path, index: IndexReader, destination: Destination) -> CorpusEmbeddings:
    """Return the embeddings in the index's database if that is approved and up to date, and else the local ones."""
    local = index.haystack
    address = Address.parse(destination.url, strict=False)
    if not is_database_approved(address):
        logger.warning(
            "%s names the database %s, which is not approved, so its local embeddings are searched. "
            "To use the database, add its URL to %s.",
            directory,
            address,
            APPROVAL_VARIABLE,
        )
        return local
    if destination.generation != index.manifest.generation:
        logger.info(f"{address} is not up to date, so the index's local embeddings are searched.")
        return local
    logger.info(f"Searching through {address}")
    table = open_table(address)
    embeddings = VectorStoreEmbeddings(
        local.ids, local.vectors, local.bounds, table, address, destination.content_marker, directory.absolute(), index
    )
    weakref.finalize(embeddings, table.close)
    # Release 0.2.0 stored no content digest.
    expected_digest = destination.content_digest or compute_content_digest(
        (record.key, record.digest) for record in iterate_records(index)
    )
    if table.read_marker() != destination.content_marker or table.read_content_digest() != expected_digest:
        return embeddings.fall_back_after_update()
    return embeddings


@dataclass(frozen=True)
class VectorStoreEmbeddings(CorpusEmbeddings):
    """The database selects the candidates. They are rescored locally, so scores and ties equal the local ones."""

    table: VectorTable
    address: Address
    expected_marker: str
    directory: Path
    index: IndexReader

    def search(
        self, queries: FloatArray, top_k: int, constraints: SearchConstraints = DEFAULT_CONSTRAINTS
    ) -> RetrievalResult:
        try:
            candidates = [self._find_candidates(query, top_k) for query in queries]
            # A writer changes the marker before any row, so an unchanged marker validates the preceding queries.
            if self.table.read_marker() != self.expected_marker:
                raise _ContentMismatchError
        except _ContentMismatchError:
            return self.fall_back_after_update().search(queries, top_k, constraints)
        rows = np.repeat(np.arange(len(queries)), list(map(len, candidates)))
        documents = np.array([document for documents in candidates for document in documents], np.int64)
        hits = Hits(rows, documents, self.score(queries, rows, documents))
        return RetrievalResult(hits.sort(self.ids, constraints.ties, top_k))

    def fall_back_after_update(self) -> CorpusEmbeddings:
        """Return the local embeddings if an update of this index explains a mismatch, and else raise an error."""
        if read_manifest(self.directory).generation == self.index.manifest.generation:
            raise DatabaseError(
                f"{self.address} no longer holds the contents of {self.directory}. "
                "Run embedfit index to write them again, or with --detach to use no database."
            ) from None
        return self.index.haystack

    def _find_candidates(self, query: FloatArray, top_k: int) -> list[int]:
        """Request more rows until they cover `top_k` documents and all that tie with the last one."""
        row_count = len(self.vectors)
        limit = top_k + _EXTRA_ROWS
        while True:
            limit = min(limit, row_count)
            rows = self.table.find_nearest(query, limit)
            if len(rows) < limit or any(document_id not in self._index_by_id for document_id, _ in rows):
                raise _ContentMismatchError
            scores: dict[int, float] = {}
            for document_id, score in rows:
                scores.setdefault(self._index_by_id[document_id], score)
            covers_ties = len(scores) >= top_k and rows[-1][1] < list(scores.values())[top_k - 1] - _SCORE_TOLERANCE
            if covers_ties or limit == row_count:
                return list(scores)
            limit *= 4

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return {document_id: index for index, document_id in enumerate(self.ids)}


class _ContentMismatchError(Exception):
    """The table's rows or marker differ from those of the open index."""
