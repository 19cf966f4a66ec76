"""Retrieve and score each query's candidates with the teacher."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from embedfit.data_audit.dataset import Relation
from embedfit.labeling.passages import Query
from embedfit.labeling.table import GradedList
from embedfit.models.files import ModelReference
from embedfit.retrieval.dense import DenseRetriever
from embedfit.retrieval.teacher import compute_teacher_probabilities, mix_with_labels

_MAX_PASSAGE_LENGTH = 2000


class CandidatePool:
    def __init__(
        self,
        dense: DenseRetriever,
        reranker: ModelReference | None,
        queries: Sequence[Query],
        top_k: int,
        *,
        exclude_sources: bool,
    ) -> None:
        """`exclude_sources` hides each query's source document, which an excerpt would match verbatim."""
        self.queries = queries
        self._dense = dense
        self._exclude_sources = exclude_sources
        self._document_indices = {document_id: index for index, document_id in enumerate(dense.documents.ids)}
        exclusions = self._build_source_mask() if exclude_sources else None
        query_texts = [query.text for query in queries]
        self.probabilities = compute_teacher_probabilities(dense, reranker, query_texts, top_k, exclusions)

    def _build_source_mask(self) -> Relation:
        columns = [self._document_indices[str(query.source_id)] for query in self.queries]
        entries = np.ones(len(columns), bool), (np.arange(len(columns)), columns)
        return Relation(sparse.csr_array(entries, (len(columns), len(self._document_indices))))

    def iter_graded_lists(self) -> Iterator[GradedList]:
        """The positive of a generated query is its source. That of any other query is the teacher's top result."""
        for query, probabilities in zip(self.queries, self.probabilities, strict=True):
            top_id = next(iter(probabilities))
            source_id = query.source_id
            if source_id is None:
                yield GradedList(query.text, {top_id: 1}, probabilities, top_id)
            elif self._exclude_sources:
                yield GradedList(query.text, {top_id: 1}, probabilities, source_id, taken_from=source_id)
            else:
                yield GradedList(query.text, {source_id: 1}, mix_with_labels(probabilities, {source_id: 1}), source_id)

    def get_passages(self, query_index: int) -> dict[str, str]:
        """Return the text to grade for each candidate id: its best-matching chunk, or else its beginning."""
        embeddings = self._dense.embeddings
        assert self._dense.chunks
        [query_embedding] = self._dense.prepare_queries([self.queries[query_index].text]).embeddings
        passages = {}
        for document_id in self.probabilities[query_index]:
            index = self._document_indices[document_id]
            first_chunk, end_chunk = embeddings.bounds[index : index + 2]
            best_chunk = first_chunk + np.argmax(embeddings.vectors[first_chunk:end_chunk] @ query_embedding)
            start, end = self._dense.chunks.spans[best_chunk]
            passages[document_id] = self._dense.documents.texts[index][start : min(end, start + _MAX_PASSAGE_LENGTH)]
        return passages
