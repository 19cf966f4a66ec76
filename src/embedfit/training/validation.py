"""Validation pools: subsets of a large corpus that are cheap enough to encode at every validation.

A pool is used to select among checkpoints, and among several base models.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from random import Random

import msgspec
import numpy as np

from embedfit.config.arguments import EvaluationArguments
from embedfit.config.options import FitOptions
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.encoder import Encoder
from embedfit.evaluation.evaluator import Evaluator, get_documents
from embedfit.metrics.measures import Measure
from embedfit.models.files import ModelFiles
from embedfit.retrieval.base import Retriever, SearchConstraints
from embedfit.retrieval.lexical import Bm25Retriever
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError
from embedfit.utils.files import redact_path

_DOCUMENTS_PER_QUERY = 4
_MAX_POSITIVES_PER_QUERY = 10
_MAX_TRAINING_POSITIVE_FRACTION = 0.15
_BASE_MODEL_POOL_SIZE = 600


class ValidationPool(msgspec.Struct, frozen=True):
    query_ids: list[str] = msgspec.field(name="queries")
    document_ids: list[str] = msgspec.field(name="documents")


def is_retriever_required(dataset: RetrievalDataset, pool_size: int) -> bool:
    """Return whether `build_pool` searches the corpus."""
    return 0 < pool_size < len(dataset.corpus) and not dataset.task.scores_pairs


def build_pool(
    retriever: Retriever | None, dataset: RetrievalDataset, training_positives: Iterable[str], pool_size: int
) -> ValidationPool:
    """Sample queries, and about `pool_size` documents for them. A `pool_size` of 0 selects the whole dataset.

    The documents are the queries' positives, some of the texts in `training_positives`, which fine-tuning can turn
    into hubs that match every query, and the top results of `retriever`.
    """
    if not pool_size or pool_size >= len(dataset.corpus):
        return ValidationPool(dataset.query_ids, dataset.document_ids)
    rng = Random(0)
    if dataset.task.scores_pairs:
        query_ids = rng.sample(dataset.query_ids, min(pool_size, len(dataset.qrels)))
        paired_ids = dict.fromkeys(document_id for query_id in query_ids for document_id in dataset.qrels[query_id])
        return ValidationPool(query_ids, [document_id for document_id in paired_ids if document_id in dataset.corpus])

    query_count = min(max(pool_size // _DOCUMENTS_PER_QUERY, 1), len(dataset.qrels))
    query_ids = rng.sample(dataset.query_ids, query_count)
    selected_ids: dict[str, None] = {}  # an ordered set
    for query_id in query_ids:
        selected_ids |= dict.fromkeys(dataset.get_positives(query_id)[:_MAX_POSITIVES_PER_QUERY])
    if dataset.task.is_symmetric:
        selected_ids |= dict.fromkeys(query_ids)
    training_texts = set(training_positives)
    hub_ids = [document_id for document_id, text in dataset.corpus.items() if text in training_texts]
    hub_count = min(len(hub_ids), int(pool_size * _MAX_TRAINING_POSITIVE_FRACTION))
    selected_ids |= dict.fromkeys(rng.sample(hub_ids, hub_count))

    assert retriever
    subset = restrict_to_pool(dataset, ValidationPool(query_ids, dataset.document_ids))
    constraints = SearchConstraints(exclusions=subset.exclusions)
    hits = retriever.search(subset.query_texts, min(pool_size, 100), constraints).hits
    indices_by_rank = hits.documents[np.argsort(hits.compute_ranks(), stable=True)]
    ranked_ids = dict.fromkeys(dataset.document_ids[index] for index in indices_by_rank)
    negative_ids = (document_id for document_id in ranked_ids if document_id not in selected_ids)
    negative_count = max(pool_size - len(selected_ids), pool_size // 2)
    return ValidationPool(query_ids, [*selected_ids, *islice(negative_ids, negative_count)])


def restrict_to_pool(dataset: RetrievalDataset, pool: ValidationPool) -> RetrievalDataset:
    """Return `dataset` with only the queries and documents of `pool`."""
    if len(pool.query_ids) == len(dataset.qrels) and len(pool.document_ids) == len(dataset.corpus):
        return dataset
    qrels = {query_id: dataset.qrels[query_id] for query_id in pool.query_ids}
    corpus = {document_id: dataset.corpus[document_id] for document_id in pool.document_ids}
    return replace(
        dataset,
        corpus=corpus,
        qrels=qrels,
        pairs=[pair for pair in dataset.pairs if pair[0] in qrels],
        classes={text_id: class_id for text_id, class_id in dataset.classes.items() if text_id in corpus},
    )


def score_base_models(
    models: Sequence[ModelFiles], validation: RetrievalDataset, options: FitOptions, measure: str
) -> list[tuple[str, float]]:
    """Return each model's name and its validation score before fine-tuning.

    BM25 builds the pool, so that it favors no model, and no model has to encode the whole corpus.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError(
            "A distributed run accepts only one --model. Compare the models with --check in a single process, "
            "and launch the best one."
        )
    pool_size = _BASE_MODEL_POOL_SIZE if options.validation_pool is None else options.validation_pool
    if validation.task.predicts_classes:
        pool_size = 0
    pool = build_pool(Bm25Retriever(get_documents(validation)), validation, [], pool_size)
    evaluator = Evaluator(
        restrict_to_pool(validation, pool), EvaluationArguments.from_object(options, measure=[measure])
    )
    scores = []
    for model_files in models:
        encoder = Encoder.from_model_files(model_files, options)
        encoder.enable_cache()
        score = evaluator.score_encoder(encoder)
        logger.info(f"{model_files.name}, before fine-tuning: validation {measure} {score:.4f}")
        scores.append((model_files.get_reference(redact_path), score))
    return scores


def get_best_model(models: Sequence[ModelFiles], scores: Sequence[tuple[str, float]], measure: str) -> ModelFiles:
    """Return the model with the best score. The first one wins ties."""
    signed_scores = [score * Measure.parse(measure).sign for _, score in scores]
    return models[signed_scores.index(max(signed_scores))] if signed_scores else models[0]
