"""The teacher: a hybrid retriever with fixed weights, whose scores are the targets of a listwise loss."""

from collections.abc import Mapping, Sequence

import numpy as np

from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.metrics.results import BM25, MODEL
from embedfit.models.files import ModelReference
from embedfit.retrieval.base import SearchConstraints
from embedfit.retrieval.dense import DenseRetriever
from embedfit.retrieval.pipeline import PipelineConfig, SearchPipeline
from embedfit.retrieval.rescorers import Reranker
from embedfit.utils.arrays import Mask

_DEFAULT_TOP_K = 10
_FUSION_WEIGHTS = {MODEL: 0.55, BM25: 0.45}
_RERANKER_WEIGHT = 0.3
_INVERSE_TEMPERATURE = 8
_LABEL_WEIGHT = 0.5  # The fraction of a query's target distribution that comes from its labels.


def build_teacher_config(reranker: ModelReference | None) -> PipelineConfig:
    """Return the hybrid with default weights, for use when no real queries are available to fit them."""
    weights = dict(_FUSION_WEIGHTS)
    if reranker:
        weights = {name: round((1 - _RERANKER_WEIGHT) * weight, 4) for name, weight in weights.items()}
        weights[Reranker.name] = _RERANKER_WEIGHT
    return PipelineConfig(weights=weights, reranker=reranker)


def compute_teacher_probabilities(
    dense: DenseRetriever,
    reranker: ModelReference | None,
    queries: Sequence[str],
    top_k: int = _DEFAULT_TOP_K,
    exclusions: Mask | None = None,
) -> list[dict[str, float]]:
    """Return the softmax of the teacher's scores for each query, by document id in rank order."""
    teacher = SearchPipeline(dense, build_teacher_config(reranker))
    hits = teacher.search(queries, top_k, SearchConstraints(exclusions=exclusions)).hits
    exponentials = np.exp(_INVERSE_TEMPERATURE * hits.scores.astype(float))
    probabilities = exponentials / np.bincount(hits.queries, exponentials)[hits.queries]
    distributions: list[dict[str, float]] = [{} for _ in queries]
    entries = zip(hits.queries.tolist(), hits.documents.tolist(), probabilities.tolist(), strict=True)
    for query_index, document_index, probability in entries:
        distributions[query_index][dense.documents.ids[document_index]] = probability
    return distributions


def mix_with_labels(teacher: Mapping[str, float], labels: Mapping[str, float]) -> dict[str, float]:
    """Return the weighted mean of two distributions over document ids."""
    return {
        document_id: _LABEL_WEIGHT * labels.get(document_id, 0) + (1 - _LABEL_WEIGHT) * teacher.get(document_id, 0)
        for document_id in {**labels, **teacher}
    }


def compute_distillation_targets(
    dataset: RetrievalDataset, base_retriever: DenseRetriever, reranker: ModelReference
) -> dict[str, dict[str, float]]:
    """Return the distillation target of each labeled query: its labels mixed with the teacher's probabilities."""
    dense = base_retriever.cache_queries(dataset.query_texts)
    distributions = compute_teacher_probabilities(dense, reranker, dataset.query_texts, exclusions=dataset.exclusions)
    return {
        query_id: mix_with_labels(distribution, dataset.get_target_distribution(query_id))
        for query_id, distribution in zip(dataset.qrels, distributions, strict=True)
        if dataset.get_positives(query_id)
    }
