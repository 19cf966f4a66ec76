"""Mine hard negatives from the base model's top results, and filter out likely false negatives."""

from dataclasses import dataclass
from itertools import chain

import msgspec
import numpy as np

from embedfit.config.arguments import TextEquality
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.metrics.ranking import Hits
from embedfit.retrieval.base import SearchConstraints
from embedfit.retrieval.dense import DenseRetriever
from embedfit.text.normalization import OVERLAP, link_matches
from embedfit.utils.arrays import BoolArray, FloatArray, Indices, IntArray, UnionFind, compute_offsets, normalize_rows

_TOP_RANK_COUNT = 3  # the ranks at which an unlabeled document that outranks all positives is a false negative
_MAX_COMPARED_POSITIVES = 64


class MinedNegatives(msgspec.Struct, frozen=True):
    """Document indices for each training query."""

    negatives: list[list[int]]
    false_negatives: list[list[int]] = msgspec.field(name="suspects")
    """Unlabeled documents that are probably relevant. The loss masks them, even as in-batch negatives."""


@dataclass(frozen=True)
class _MiningExclusions:
    """The positives and the excluded documents of the queries that this process mines."""

    dataset: RetrievalDataset
    query_indices: IntArray

    def get_block(self, queries: Indices, documents: Indices) -> BoolArray:
        rows = self.query_indices[queries]
        return self.dataset.positives.get_block(rows, documents) | self.dataset.exclusions.get_block(rows, documents)


def mine_hard_negatives(
    base_retriever: DenseRetriever, dataset: RetrievalDataset, top_k: int, text_equality: TextEquality
) -> MinedNegatives:
    """Divide each query's `top_k` results, other than its positives, into negatives and likely false negatives."""
    retriever = base_retriever.cache_queries(dataset.query_texts)
    hits = _search_distributed(retriever, dataset, top_k)
    offsets = compute_offsets(np.bincount(hits.queries, minlength=len(dataset.qrels)))

    positives_by_query = [
        [dataset.document_indices[document_id] for document_id in dataset.get_positives(query_id)]
        for query_id in dataset.qrels
    ]
    compared_documents = np.unique([*hits.documents, *chain.from_iterable(positives_by_query)])
    cluster_ids = _cluster_near_duplicates(dataset.document_texts, compared_documents, text_equality)
    is_labeled = _mark_labeled_documents(dataset)
    query_embeddings = retriever.prepare_queries(dataset.query_texts).embeddings
    document_embeddings = retriever.embeddings.vectors[:]
    if base_retriever.query_encoder.strategy.is_multi_vector:
        document_embeddings = normalize_rows(np.add.reduceat(document_embeddings, retriever.embeddings.bounds[:-1]))

    mined = MinedNegatives(negatives=[], false_negatives=[])
    for row, query_id in enumerate(dataset.qrels):
        positives = positives_by_query[row]
        candidates = hits.documents[offsets[row] : offsets[row + 1]]
        is_false_negative = np.isin(cluster_ids[candidates], cluster_ids[positives])
        if positives and len(candidates):
            is_false_negative |= _mark_false_negatives(
                query_embeddings[row],
                document_embeddings[positives[:_MAX_COMPARED_POSITIVES]],
                document_embeddings[candidates],
                is_labeled[candidates],
            )
        # If most candidates are flagged, the texts probably share a template, and only labels distinguish them.
        if is_false_negative.sum() > max(len(candidates) / 2, _TOP_RANK_COUNT):
            is_false_negative &= ~is_labeled[candidates]
        judgments = dataset.qrels[query_id]
        is_labeled_negative = np.array([dataset.document_ids[index] in judgments for index in candidates], bool)
        is_false_negative &= ~is_labeled_negative
        mined.negatives.append(candidates[~is_false_negative].tolist())
        mined.false_negatives.append(candidates[is_false_negative].tolist())
    return mined


def _search_distributed(retriever: DenseRetriever, dataset: RetrievalDataset, top_k: int) -> Hits:
    """Search for this process's shard of the queries, and return the hits of all processes, ordered by query."""
    processes = retriever.query_encoder.processes
    rows = np.arange(processes.rank, len(dataset.qrels), processes.size)
    constraints = SearchConstraints(exclusions=_MiningExclusions(dataset, rows))
    local_hits = retriever.search([dataset.query_texts[row] for row in rows], top_k, constraints).hits
    local_hits = Hits(rows[local_hits.queries], local_hits.documents, local_hits.scores)
    hits = Hits.concatenate(processes.all_gather(local_hits))
    return hits[np.argsort(hits.queries, kind="stable")]


def _cluster_near_duplicates(texts: list[str], compared_indices: IntArray, text_equality: TextEquality) -> IntArray:
    """Return a cluster id for each text. Near-duplicates among `compared_indices` get the same id."""
    indices = compared_indices.astype(np.int64)
    clusters = UnionFind(len(indices))
    link_matches([texts[index] for index in indices], OVERLAP, text_equality, clusters)
    cluster_ids = np.arange(len(texts))
    cluster_ids[indices] = indices[clusters.get_labels()]
    return cluster_ids


def _mark_labeled_documents(dataset: RetrievalDataset) -> BoolArray:
    """Return whether each document occurs in a labeled pair, as the document or as the query."""
    query_texts = set(dataset.queries.values())
    is_labeled = np.array([text in query_texts for text in dataset.document_texts])
    indices = dataset.document_indices
    is_labeled[[indices[document_id] for _, document_id, _ in dataset.pairs if document_id in indices]] = True
    return is_labeled


def _mark_false_negatives(
    query: FloatArray, positives: FloatArray, candidates: FloatArray, is_labeled: BoolArray
) -> BoolArray:
    """Return whether each of the ranked `candidates` is probably relevant to `query`. The arguments are embeddings.

    A candidate is flagged if its cosine distance to a positive is under half the distance from the query to its
    nearest document, or if it is unlabeled, ranks near the top and outranks every positive. Both tests are relative,
    so they do not depend on the scale of a model's scores.
    """
    scores = candidates @ query
    best_positive_score = (positives @ query).max()
    distance_to_positive = 1 - (candidates @ positives.T).max(1)
    paraphrases_positive = distance_to_positive < (1 - max(scores[0], best_positive_score)) / 2
    outranks_positives = (np.arange(len(scores)) < _TOP_RANK_COUNT) & (scores > best_positive_score) & ~is_labeled
    is_false_negative: BoolArray = paraphrases_positive | outranks_positives
    return is_false_negative
