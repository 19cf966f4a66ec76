"""Fit a hybrid's weights on validation queries, and keep only the signals that improve the validation metric."""

from collections.abc import Sequence
from functools import partial
from random import Random

import msgspec
import numpy as np
from scipy import optimize

from embedfit.config.arguments import EvaluationArguments
from embedfit.data_audit.cleaning import AuditedDataset
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.evaluation.contamination import find_seen_queries
from embedfit.evaluation.evaluator import Evaluator
from embedfit.metrics.measures import Measure
from embedfit.metrics.ranking import Hits
from embedfit.metrics.results import HYBRID, MODEL
from embedfit.models.files import ModelReference
from embedfit.retrieval.base import EncodedQueries, Rescorer, SearchConstraints
from embedfit.retrieval.dense import DenseRetriever
from embedfit.retrieval.fusion import RescoreFunction, RescoringStep
from embedfit.retrieval.pipeline import (
    DEFAULT_FUSION_WEIGHTS,
    SIGNALS,
    PipelineConfig,
    SearchPipeline,
    build_signal_arrays,
)
from embedfit.retrieval.query_knn import NO_TRAINING_QUERIES, QueryKnnRetriever, TrainingQueryIndex
from embedfit.retrieval.rescorers import Reranker
from embedfit.retrieval.teacher import build_teacher_config
from embedfit.training.trainer import PhaseStore
from embedfit.utils.arrays import BoolArray, FloatArray, IntArray
from embedfit.utils.console import logger

L2_PENALTY = 0.3  # relative to the loss summed over queries, so that few queries change the weights little
_PRIOR_SCALE = 8  # the sum of the initial weights, toward which the penalty pulls
_MAX_WEIGHT = 30
_MIN_LOSS_REDUCTION = 2  # in the summed loss: a likelihood-ratio test at about 5%
_MIN_FUSION_FRACTION = 0.05  # of the signals before a rescorer, which select the results that it scores


def fit_fusion_weights(validation: Evaluator, pipeline: SearchPipeline) -> dict[str, float]:
    """Return weights that sum to 1. Each step is kept only if it improves the primary measure."""
    measure = validation.protocol.measure[0]
    context = pipeline.context
    candidates = [
        signal for signal in SIGNALS.values() if signal.is_applicable(context) and signal.is_feasible(context)
    ]
    weights = {MODEL: 1.0}
    dense_score = validation.score_retriever(pipeline.dense)

    retriever_names = [MODEL, *(signal.name for signal in candidates if not issubclass(signal, Rescorer))]
    fusion_weights = _fit_retriever_weights(validation, pipeline, retriever_names)
    if len(fusion_weights) > 1:
        score = validation.score_retriever(pipeline.replace_config(weights=fusion_weights))
        logger.info(
            f"Hybrid of {', '.join(fusion_weights)}: validation {measure} {score:.4f}; model alone {dense_score:.4f}"
        )
        if score > dense_score:
            weights = fusion_weights

    for signal in candidates:
        if issubclass(signal, Rescorer):
            weights = _add_rescorer(validation, pipeline.replace_config(weights=weights), context.get_signal(signal))
    if len(weights) == 1:
        logger.info(
            f"Hybrid: no other signal improves validation {measure}, which is {dense_score:.4f} for the model alone"
        )
    return weights


def _fit_retriever_weights(validation: Evaluator, pipeline: SearchPipeline, names: list[str]) -> dict[str, float]:
    dataset = validation.dataset
    fusion = pipeline.replace_config(weights=dict.fromkeys(names, 1.0)).build_fusion()
    candidates = fusion.collect_candidates(
        dataset.query_texts, 0, SearchConstraints(validation.protocol.ties, dataset.exclusions)
    )
    is_relevant = _mark_relevant(candidates.queries, candidates.documents, dataset)
    return fit_weights(names, candidates.queries, candidates.scores, is_relevant)


def _add_rescorer(validation: Evaluator, pipeline: SearchPipeline, rescorer: Rescorer) -> dict[str, float]:
    """Return the pipeline's weights with the rescorer's added, if that improves the validation metric."""
    dataset = validation.dataset
    if rescorer.max_validation_queries and (excess := len(dataset.qrels) - rescorer.max_validation_queries) > 0:
        dataset = dataset.exclude_queries(set(Random(0).sample(dataset.query_ids, excess)))
        validation = Evaluator(dataset, EvaluationArguments.from_object(validation.protocol))
    weights = pipeline.config.weights
    constraints = SearchConstraints(validation.protocol.ties, dataset.exclusions)
    queries = pipeline.prepare_queries(dataset.query_texts)
    fusion = pipeline.build_fusion()
    hits = fusion.search(queries, rescorer.top_k, constraints).hits
    rescore = _cache_scores(rescorer)
    scores = np.stack([np.maximum(hits.scores, 0), rescore(queries, hits, constraints)], axis=1)
    is_relevant = _mark_relevant(hits.queries, hits.documents, dataset)
    fractions = fit_weights([HYBRID, rescorer.name], hits.queries, scores, is_relevant)
    if rescorer.name not in fractions:
        return weights

    fusion_fraction = max(fractions[HYBRID], _MIN_FUSION_FRACTION)
    score_before = validation.score_retriever(fusion)
    fusion.rescoring_steps.append(RescoringStep(rescore, rescorer.top_k, (1 - fusion_fraction) / fusion_fraction))
    score_after = validation.score_retriever(fusion)
    measure = validation.protocol.measure[0]
    logger.info(f"With the {rescorer.name}: validation {measure} {score_after:.4f}; without {score_before:.4f}")
    if score_after <= score_before:
        return weights
    scaled_weights = {name: round(weight * fusion_fraction, 4) for name, weight in weights.items()}
    return scaled_weights | {rescorer.name: round(1 - fusion_fraction, 4)}


def _cache_scores(rescorer: Rescorer) -> RescoreFunction:
    """Wrap `rescorer.rescore`, so that the same hits are scored only once."""
    cache: dict[bytes, FloatArray] = {}

    def rescore(queries: EncodedQueries, hits: Hits, constraints: SearchConstraints) -> FloatArray:
        cache_key = hits.documents.tobytes()
        if cache_key not in cache:
            cache[cache_key] = rescorer.rescore(queries, hits, constraints)
        return cache[cache_key]

    return rescore


def fit_weights(
    names: Sequence[str], queries: IntArray, scores: FloatArray, is_relevant: BoolArray
) -> dict[str, float]:
    """Fit a weight for each column of `scores`, and drop signals by backward elimination. The first one stays."""
    has_relevant = np.isin(queries, queries[is_relevant])
    if not has_relevant.any():
        return {names[0]: 1.0}
    loss = _SoftmaxLoss(queries[has_relevant], scores[has_relevant], is_relevant[has_relevant])
    prior = _PRIOR_SCALE * np.array(
        [DEFAULT_FUSION_WEIGHTS[MODEL], *(SIGNALS[name].prior_weight for name in names[1:])]
    )
    columns = list(range(len(names)))
    min_loss, weights = loss.optimize_weights(prior, columns)
    while len(columns) > 1:
        ablations = {
            dropped: loss.optimize_weights(prior, [column for column in columns if column != dropped])
            for dropped in columns[1:]
        }
        weakest = min(ablations, key=lambda column: ablations[column][0])
        if ablations[weakest][0] - min_loss >= _MIN_LOSS_REDUCTION:
            break
        columns.remove(weakest)
        min_loss, weights = ablations[weakest]
    fractions = weights / weights.sum() if len(columns) > 1 else [1.0]
    return {names[column]: round(float(fraction), 3) for column, fraction in zip(columns, fractions, strict=True)}


class _SoftmaxLoss:
    """The negative log of the softmax mass on each query's relevant candidates, summed over queries."""

    def __init__(self, queries: IntArray, scores: FloatArray, is_relevant: BoolArray) -> None:
        self.queries = np.unique(queries, return_inverse=True)[1]
        self.scores = scores
        self.is_relevant = is_relevant

    def optimize_weights(self, prior: FloatArray, columns: list[int]) -> tuple[float, FloatArray]:
        """Return the minimum loss with only these columns, and their weights."""
        scores = self.scores[:, columns]
        initial_weights = prior[columns]

        def compute_loss_and_gradient(weights: FloatArray) -> tuple[float, FloatArray]:
            mass = np.exp(scores @ weights)
            total_mass = np.bincount(self.queries, mass)
            relevant_mass = np.bincount(self.queries, mass * self.is_relevant)
            residuals = mass / total_mass[self.queries] - mass * self.is_relevant / relevant_mass[self.queries]
            loss = (
                np.log(total_mass / relevant_mass).sum() + L2_PENALTY / 2 * np.square(weights - initial_weights).sum()
            )
            return loss, residuals @ scores + L2_PENALTY * (weights - initial_weights)

        # With a negative weight, the kNN signal would learn that a document that is relevant to a training query is
        # not relevant to others. That holds in benchmarks, but not in production.
        bounds = [(0, _MAX_WEIGHT)] * len(columns)
        result = optimize.minimize(compute_loss_and_gradient, initial_weights, jac=True, bounds=bounds)
        return result.fun, result.x


def _mark_relevant(queries: IntArray, documents: IntArray, dataset: RetrievalDataset) -> BoolArray:
    """Return whether each pair is relevant. In routing, every example of the query's class is."""
    if dataset.example_classes:
        query_classes = np.array([next(iter(classes)) for classes in dataset.qrels.values()])
        is_same_class: BoolArray = np.array(list(dataset.example_classes.values()))[documents] == query_classes[queries]
        return is_same_class
    document_count = len(dataset.corpus)
    relevant_keys = [
        row * document_count + dataset.document_indices[document_id]
        for row, query_id in enumerate(dataset.query_ids)
        for document_id in dataset.get_positives(query_id)
    ]
    return np.isin(queries * document_count + documents, relevant_keys)


def supports_hybrid(test: Evaluator) -> bool:
    return test.dataset.task.supports_hybrid and Measure.parse(test.protocol.measure[0]).is_rank_based


def fit_hybrid(
    run: PhaseStore,
    pipeline: SearchPipeline,
    reranker: ModelReference | None,
    audited: AuditedDataset,
    validation: Evaluator,
    validation_retriever: DenseRetriever | None,
) -> SearchPipeline:
    """Return `pipeline` with fusion weights that are fitted on `validation`, unless its labels are synthetic."""
    encoder = pipeline.dense.query_encoder
    built_arrays = None
    if validation_retriever is None or validation.dataset.synthetic:
        logger.info(
            "Hybrid: the weights stay at their defaults, because model-labelled queries would favor their teacher."
        )
        weights = build_teacher_config(reranker).weights
    else:
        train = audited.splits["train"]
        has_seen_queries = find_seen_queries(validation.dataset, [train]).any()
        training_queries = (
            TrainingQueryIndex.from_datasets([train], encoder) if has_seen_queries else NO_TRAINING_QUERIES
        )
        candidate = SearchPipeline(validation_retriever, PipelineConfig(reranker=reranker), training_queries)
        weights = run.run_cached_phase("weights", dict[str, float], partial(fit_fusion_weights, validation, candidate))
        if candidate.documents == pipeline.documents:  # then the lexical indexes are built only once
            built_arrays = build_signal_arrays(candidate.context, weights)

    config = msgspec.structs.replace(
        pipeline.config, weights=weights, reranker=reranker if Reranker.name in weights else None
    )
    training_queries = NO_TRAINING_QUERIES
    if QueryKnnRetriever.name in weights:
        training_queries = TrainingQueryIndex.from_datasets(audited.supervised_splits, encoder)
    return SearchPipeline(pipeline.dense, config, training_queries, built_arrays)
