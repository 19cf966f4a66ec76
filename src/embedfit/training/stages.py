"""Run the stages of a plan, the cheaper one first, and select the weights that score best on validation.

After each stage, its best checkpoint is interpolated with the base weights. That often keeps the gain and reduces
catastrophic forgetting. Phase names are the names of stored files, so they must not change.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from embedfit.config.arguments import RuntimeArguments
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.torch.adapters import FullFineTuning, make_trainable
from embedfit.evaluation.contamination import find_seen_queries
from embedfit.evaluation.evaluator import Evaluator
from embedfit.metrics.measures import Measure
from embedfit.metrics.results import ModelSelection, StageResult
from embedfit.models.files import ModelReference
from embedfit.retrieval.dense import DenseRetriever
from embedfit.retrieval.teacher import compute_distillation_targets
from embedfit.training.mining import MinedNegatives, mine_hard_negatives
from embedfit.training.model import TrainableModel
from embedfit.training.objectives import (
    Objective,
    QueryEncoderObjective,
    create_objective,
    estimate_query_step_size,
    freeze_corpus,
    should_mine_negatives,
)
from embedfit.training.plan import METHOD_PROFILES, Plan, Stage
from embedfit.training.step import GradCacheStep
from embedfit.training.trainer import (
    MetricsLogger,
    PhaseStore,
    Trainer,
    TrainerState,
    Validator,
    Weights,
    copy_weights_to_cpu,
)
from embedfit.training.validation import ValidationPool, build_pool, restrict_to_pool
from embedfit.utils.arrays import FloatArray
from embedfit.utils.console import format_count, logger

Z_CRITICAL = 1.65  # one-sided, at the 5% level
_MIN_UNSEEN_QUERIES = 10
_SYNTHETIC_LABEL_MEASURE = Measure("nDCG", 10)  # against a teacher's labels, calibration alone would improve NLL


def train(
    run: PhaseStore,
    plan: Plan,
    model: TrainableModel,
    splits: Mapping[str, RetrievalDataset],
    base_retrievers: Mapping[str, DenseRetriever],
    reranker: ModelReference | None,
    runtime: RuntimeArguments,
) -> tuple[FullFineTuning, ModelSelection]:
    """Fine-tune `model`, and leave the best weights in it: trained, interpolated or the base weights.

    `base_retrievers` has the base model's corpus embeddings for each of `plan.splits_to_encode`.
    """
    if reranker and plan.uses_distillation:
        distill = partial(compute_distillation_targets, splits["train"], base_retrievers["train"], reranker)
        targets = run.run_cached_phase("distilling", dict[str, dict[str, float]], distill)
        splits = {**splits, "train": replace(splits["train"], targets=targets)}
    with closing(MetricsLogger(run.path, runtime.log_to)) as metrics_logger:
        return _StageRunner(run, plan, model, splits, base_retrievers, runtime, metrics_logger).run_stages()


@dataclass(frozen=True)
class _TrainedStage:
    adapter: FullFineTuning
    selection: ModelSelection
    interpolate: Callable[[float], None]
    """Sets the model's weights between the base weights (0) and the stage's best checkpoint (1)."""


@dataclass
class _StageRunner:
    run: PhaseStore
    plan: Plan
    model: TrainableModel
    splits: Mapping[str, RetrievalDataset]
    base_retrievers: Mapping[str, DenseRetriever]
    runtime: RuntimeArguments
    metrics_logger: MetricsLogger

    def __post_init__(self) -> None:
        self.encoder = self.model.encoder.copy_with(prompts=self.plan.prompts)
        self.encoder.caches = ()  # the weights change with every step
        self.measure = Measure.parse(self.plan.settings.select)
        self.pool_evaluator = self._create_pool_evaluator()
        self.corpus_evaluator = Evaluator(self.splits["validation"], self.plan.selection_arguments)

    def run_stages(self) -> tuple[FullFineTuning, ModelSelection]:
        """Train each stage from the base weights, and keep the best."""
        plan = self.plan
        if plan.main_stage.settings.method == "query":
            return self._run_query_method()
        score_base = partial(self.pool_evaluator.score_encoder, self.model.encoder)
        base_score = self.run.run_cached_phase("validation", float, score_base)
        logger.info(f"Base model: validation {self.measure} {base_score:.4f}")

        trained_stages = []
        results = []
        runs_main_stage = True
        if plan.query_stage:
            base_unseen_scores = self._score_unseen_queries("unseen, untrained")
            trained = self._train_query_stage(plan.query_stage)
            trained.adapter.merge_adapter()
            gains = self._score_unseen_queries("unseen, query side") - base_unseen_scores
            trained_stages.append(trained)
            results.append(self._score_query_stage(trained.selection))
            trained.interpolate(0)
            runs_main_stage = plan.is_main_stage_cheap or _has_significant_gain(gains)
        if runs_main_stage:
            trained = self._train_main_stage(plan.main_stage, base_score)
            trained_stages.append(trained)
            results.append(
                StageResult(method=plan.settings.method, steps=trained.selection.steps, value=trained.selection.value)
            )
            trained.interpolate(0)
        return trained_stages[-1].adapter, self._select_best_stage(trained_stages, results, base_score)

    def _run_query_method(self) -> tuple[FullFineTuning, ModelSelection]:
        """Run `--method query`, after which the documents keep the base model's embeddings."""
        trained = self._train_query_stage(self.plan.main_stage)
        selection = trained.selection
        if selection.step:
            results = [self._score_query_stage(selection)]
            selection = msgspec.structs.replace(selection, stages=results, keeps_base_vectors=True)
        return trained.adapter, selection

    def _select_best_stage(
        self, trained_stages: list[_TrainedStage], results: list[StageResult], base_score: float
    ) -> ModelSelection:
        """Load the best stage's weights. Stages are compared as they are saved: one model for queries and documents."""
        selection = ModelSelection(
            measure=str(self.measure), step=0, steps=0, blend=0.0, value=base_score, base_value=base_score
        )
        best_stage = None
        total_steps = 0
        for trained, result in zip(trained_stages, results, strict=True):
            if trained.selection.step and (result.value - selection.value) * self.measure.sign > 0:
                best_stage = trained
                best_step = total_steps + trained.selection.step
                selection = msgspec.structs.replace(
                    selection, step=best_step, blend=trained.selection.blend, value=result.value
                )
            total_steps += result.steps
        if best_stage:
            best_stage.interpolate(selection.blend)
        return msgspec.structs.replace(selection, steps=total_steps, stages=results)

    def _create_pool_evaluator(self) -> Evaluator:
        train = self.splits["train"]
        validation = self.splits["validation"]
        training_positives = (
            train.corpus[document_id] for query_id in train.qrels for document_id in train.get_positives(query_id)
        )
        retriever = self.base_retrievers.get("validation")
        build = partial(build_pool, retriever, validation, training_positives, self.plan.settings.validation_pool)
        pool = self.run.run_cached_phase("pool", ValidationPool, build)
        return Evaluator(restrict_to_pool(validation, pool), self.plan.selection_arguments)

    def _build_frozen_retriever(self, evaluator: Evaluator) -> DenseRetriever:
        """Return a retriever with the current weights' query embeddings and the base model's document embeddings."""
        retriever = self.base_retrievers["validation"].select_documents(evaluator.documents)
        return retriever.cache_queries(evaluator.queries, self.encoder)

    def _train_query_stage(self, stage: Stage) -> _TrainedStage:
        """Fine-tune the query encoder. Validation encodes no documents, so it uses the whole corpus."""
        dataset = self.splits["train"]
        settings = stage.settings
        step_size = estimate_query_step_size(dataset, self.encoder, settings.batch_size)
        drift_document_count = step_size.drift_document_count * (stage.max_steps or stage.steps_per_epoch * 10)
        corpus = freeze_corpus(self.base_retrievers["train"], dataset, drift_document_count, settings.seed)
        objective = QueryEncoderObjective(dataset, self.encoder, corpus, settings, graded=settings.loss == "listwise")

        def compute_score() -> float:
            return self.corpus_evaluator.score_retriever(self._build_frozen_retriever(self.corpus_evaluator))

        base_score = self.run.run_cached_phase("query validation", float, compute_score)
        logger.info(f"Base model, over the whole corpus: validation {self.measure} {base_score:.4f}")
        validator = Validator(compute_score, self.measure, base_score, settings)
        return self._train_stage(stage, objective, validator, phase_prefix="query ")

    def _score_query_stage(self, selection: ModelSelection) -> StageResult:
        """Score the current weights on the pool, with the base model's document embeddings and with their own."""
        evaluator = self.pool_evaluator
        frozen_score = evaluator.score_retriever(self._build_frozen_retriever(evaluator))
        score = self.run.run_cached_phase("encoding again", float, partial(evaluator.score_encoder, self.encoder))
        logger.info(
            f"Query encoder, on the pool: validation {self.measure} {frozen_score:.4f}; "
            f"with re-encoded documents {score:.4f}"
        )
        return StageResult(method="query", steps=selection.steps, value=score, with_base_vectors=frozen_score)

    def _score_unseen_queries(self, phase_name: str) -> FloatArray:
        """Score each validation query that has no positive in common with the training data. Higher is better."""
        dataset = self.corpus_evaluator.dataset
        measure = _SYNTHETIC_LABEL_MEASURE if dataset.synthetic else self.measure
        evaluator = Evaluator(dataset, replace(self.plan.selection_arguments, measure=[str(measure)]))

        def compute_scores() -> list[float]:
            is_unseen = ~find_seen_queries(dataset, [self.splits["train"]])
            scores = evaluator.compute_scores(self._build_frozen_retriever(evaluator)).values[measure] * measure.sign
            return list(map(float, scores[is_unseen & np.isfinite(scores)]))

        return np.array(self.run.run_cached_phase(phase_name, list[float], compute_scores))

    def _train_main_stage(self, stage: Stage, base_score: float) -> _TrainedStage:
        dataset = self.splits["train"]
        settings = stage.settings
        mined = None
        if should_mine_negatives(dataset, settings):
            retriever = self.base_retrievers["train"]
            mine = partial(mine_hard_negatives, retriever, dataset, settings.mining_depth, self.plan.text_equality)
            mined = self.run.run_cached_phase("mining", MinedNegatives, mine)
        objective = create_objective(
            dataset, self.encoder, mined, settings, settings.batch_size, settings.temperature, settings.seed
        )
        compute_score = partial(self.pool_evaluator.score_encoder, self.encoder)
        validator = Validator(compute_score, self.measure, base_score, settings)
        return self._train_stage(stage, objective, validator, phase_prefix="")

    def _train_stage(
        self, stage: Stage, objective: Objective[Any], validator: Validator, phase_prefix: str
    ) -> _TrainedStage:
        """Train and interpolate. `phase_prefix` separates the cached phases and checkpoints of different stages."""
        settings = stage.settings
        adapter = make_trainable(self.model.backend.model, settings)
        training_step = GradCacheStep(self.model.backend, settings, self.model.processes)
        parameters = training_step.strategy.weights
        initial_weights = copy_weights_to_cpu(parameters)
        parameter_count = format_count(sum(weight.numel() for weight in initial_weights.values()), "parameter")
        logger.info(f"Starting {METHOD_PROFILES[settings.method].description}: {parameter_count}.")
        trainer = Trainer(
            objective=objective,
            training_step=training_step,
            settings=settings,
            max_steps=stage.max_steps,
            checkpoint_directory=self.run.checkpoint_directory / f"{phase_prefix}training",
            metrics_logger=self.metrics_logger,
            validator=validator,
            stop_after_epoch=self.runtime.stop_after_epoch,
        )
        with self.run.record_phase(f"{phase_prefix}training"):
            state, best_weights = trainer.train()
        self.metrics_logger.step_offset += state.step
        interpolate = partial(_interpolate_weights, parameters, initial_weights, best_weights)
        select = partial(_select_interpolation, interpolate, settings.blend, state, validator)
        selection = self.run.run_cached_phase(f"{phase_prefix}blending", ModelSelection, select)
        interpolate(selection.blend)
        return _TrainedStage(adapter, selection, interpolate)


@torch.no_grad()
def _interpolate_weights(
    parameters: dict[str, torch.nn.Parameter], initial_weights: Weights, trained_weights: Weights, coefficient: float
) -> None:
    """Set `parameters` to initial + coefficient * (trained - initial). Of LoRA's product BA, only B is scaled."""
    for name, parameter in parameters.items():
        weight = 1.0 if ".lora_A." in name else coefficient
        parameter.copy_(torch.lerp(initial_weights[name], trained_weights[name], weight))


def _select_interpolation(
    interpolate: Callable[[float], None], coefficients: Sequence[float], state: TrainerState, validator: Validator
) -> ModelSelection:
    """Try decreasing `coefficients` while the validation score improves. The base model wins ties."""
    best_coefficient = 1.0
    best_score = validator.base_score if state.best_score is None else state.best_score
    for coefficient in sorted(set(coefficients) - {0, 1}, reverse=True):
        interpolate(coefficient)
        score = validator.compute_score()
        logger.info(
            f"Interpolated with the base weights at {coefficient:g}: validation {validator.measure} {score:.4f}"
        )
        if not validator.is_better(score, best_score):
            break
        best_coefficient = coefficient
        best_score = score
    is_improved = validator.is_better(best_score, validator.base_score)
    return ModelSelection(
        measure=str(validator.measure),
        step=state.best_step if is_improved else 0,
        steps=state.step,
        blend=best_coefficient if is_improved else 0.0,
        value=best_score if is_improved else validator.base_score,
        base_value=validator.base_score,
    )


def _has_significant_gain(gains: FloatArray) -> bool:
    """Test whether the mean of `gains`, which are of queries with unseen positives, is above zero. Log the outcome.

    A gain only on seen positives is memorization, which the query encoder and the hybrid provide at a far lower cost
    than full fine-tuning.
    """
    is_significant = len(gains) >= _MIN_UNSEEN_QUERIES and bool(
        gains.mean() > Z_CRITICAL * gains.std(ddof=1) / math.sqrt(len(gains))
    )
    summary = f"{gains.mean():+.4f} over {len(gains):,} queries" if len(gains) else "no such queries"
    if is_significant:
        outcome = "is significant, so full fine-tuning runs next"
    else:
        outcome = "is not significant, so full fine-tuning is skipped"
    logger.info(f"The query encoder's gain on queries with unseen relevant documents ({summary}) {outcome}.")
    return is_significant
