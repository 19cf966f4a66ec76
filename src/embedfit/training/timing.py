"""Estimate the duration of a plan, and shorten the plan to meet `--time`."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from embedfit.config.arguments import Role
from embedfit.config.options import FitOptions
from embedfit.config.parsing import parse_seconds
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.encoder import Encoder, hash_spans, open_shared_caches
from embedfit.retrieval.rescorers import Reranker
from embedfit.text.spans import Span, count_tokens
from embedfit.training.model import TrainableModel
from embedfit.training.objectives import LENGTH_SAMPLE_SIZE, Batch, estimate_mean_tokens, sample_spans
from embedfit.training.plan import METHOD_PROFILES, MIN_POOL_SIZE, Plan, Stage, describe_plan, plan_fit
from embedfit.training.step import GradCacheStep
from embedfit.utils.console import discard_progress, format_duration, logger
from embedfit.utils.process import ProcessGroup

_CPU_BENCHMARK_TOKENS = 4000
_GPU_BENCHMARK_TOKENS = 100_000
_TIME_LIMIT_SAMPLE_FACTOR = 4  # under `--time`, the benchmark runs this many times as many tokens
_BENCHMARK_STEPS = 2
_BFLOAT16_STEP_FACTOR = 0.7  # the duration of a step, relative to float32
_REPORTING_SECONDS = 5  # confidence intervals, the report and saving
_SECONDS_PER_CHARACTER = 1.2e-6  # tokenization, BM25 and character n-grams
_MIN_STEPS = 10
# A stage that is cut below this fraction of its steps stays close to the base weights, so it is not interpolated.
_MIN_INTERPOLATION_STEP_FRACTION = 1 / 3
_UNLIMITED_EPOCHS = 1000  # replaces `--epochs 0`


@dataclass(frozen=True, kw_only=True)
class TimeEstimator:
    """Estimates durations in seconds, from token counts and the throughput on a sample."""

    splits: Mapping[str, RetrievalDataset]
    base_prompts: Mapping[Role, str]
    tokens_per_document: float
    tokens_per_query: float
    cache_miss_rate: float
    """The fraction of documents whose base embeddings are not in the shared cache."""
    forward_seconds_per_token: float
    step_seconds_per_token: float | None
    """For full fine-tuning, if a step was benchmarked."""
    reranked_query_count: int

    def estimate_total_seconds(self, plan: Plan) -> float:
        stages = [stage for stage in (plan.query_stage, plan.main_stage) if stage]
        training_seconds = sum(map(self._estimate_stage_seconds, stages))
        return self.estimate_fixed_seconds() + self._estimate_reencoding_seconds(plan) + training_seconds

    def estimate_fixed_seconds(self) -> float:
        """Estimate the cost that does not depend on the plan: base encoding, reranking and reporting."""
        documents = {text for dataset in self.splits.values() for text in dataset.document_texts}
        query_count = sum(len(dataset.qrels) for dataset in self.splits.values())
        tokens = self.cache_miss_rate * len(documents) * self.tokens_per_document
        tokens += 2 * query_count * self.tokens_per_query
        tokens += self.reranked_query_count * Reranker.top_k * (self.tokens_per_document + self.tokens_per_query)
        text_processing_seconds = _SECONDS_PER_CHARACTER * sum(map(len, documents))
        return tokens * self.forward_seconds_per_token + text_processing_seconds + _REPORTING_SECONDS

    def _estimate_reencoding_seconds(self, plan: Plan) -> float:
        """Estimate the cost of encoding the validation and test corpora with the fine-tuned model."""
        if plan.settings.method == "query":
            return 0
        test = self.splits["test"]
        document_count = len({*test.document_texts, *self.splits["validation"].document_texts})
        if plan.prompts != self.base_prompts:  # the model is also scored without its prompts
            document_count += len(test.corpus)
        return document_count * self.tokens_per_document * self.forward_seconds_per_token

    def _estimate_stage_seconds(self, stage: Stage) -> float:
        settings = stage.settings
        validation = self.splits["validation"]
        steps = stage.max_steps or max(settings.min_epochs, settings.patience or 0) * stage.steps_per_epoch
        validation_interval = min(stage.steps_per_epoch, settings.validate_every or steps)
        validation_count = math.ceil(steps / validation_interval) + 0.75 * len(settings.blend)
        pool_size = min(settings.validation_pool or len(validation.corpus), len(validation.corpus))
        pool_encoding_count = 1 if settings.method == "query" else validation_count
        validation_tokens = pool_encoding_count * pool_size * self.tokens_per_document
        validation_tokens += validation_count * min(len(validation.qrels), pool_size) * self.tokens_per_query

        full_step_cost = METHOD_PROFILES["full"].step_cost
        precision_factor = _BFLOAT16_STEP_FACTOR if settings.bfloat16_steps else 1
        seconds_per_token = (
            self.step_seconds_per_token or self.forward_seconds_per_token * full_step_cost * precision_factor
        )
        method_factor = METHOD_PROFILES[settings.method].step_cost / full_step_cost
        training_seconds = steps * stage.tokens_per_step * seconds_per_token * method_factor
        return validation_tokens * self.forward_seconds_per_token + training_seconds

    def format_estimate(self, plan: Plan) -> str:
        total_seconds = self.estimate_total_seconds(plan)
        total = format_duration(total_seconds)
        if plan.query_stage and not plan.is_main_stage_cheap:
            without_main_stage = format_duration(total_seconds - self._estimate_stage_seconds(plan.main_stage))
            return f"about {without_main_stage}, or {total} with full fine-tuning"
        return f"about {total}" if plan.main_stage.max_steps else f"at least {total}"


def create_plan(
    splits: Mapping[str, RetrievalDataset],
    model: TrainableModel,
    options: FitOptions,
    primary_measure: str,
    start_time: float,
) -> tuple[Plan, str]:
    """Return the plan and its description. `--time` counts from `start_time`, a value of `time.monotonic`."""
    plan = plan_fit(splits, model, options, primary_measure)
    estimator = _create_estimator(plan, splits, model, options)
    if options.time is not None:
        candidate_plans = [plan]
        if plan.query_stage and not options.query_epochs:  # `--method query` saves a second pass over the corpus
            candidate_plans.append(plan_fit(splits, model, replace(options, method="query"), primary_measure))
        elapsed_seconds = max(model.processes.all_gather(time.monotonic() - start_time))
        plan = _apply_time_limit(candidate_plans, estimator, parse_seconds(options.time), elapsed_seconds)
    return plan, describe_plan(plan, splits, model.encoder, estimator.format_estimate(plan))


def _create_estimator(
    plan: Plan, splits: Mapping[str, RetrievalDataset], model: TrainableModel, options: FitOptions
) -> TimeEstimator:
    """Benchmark the model. All processes use the slowest one's figures, so that they derive the same plan."""
    encoder = model.encoder
    processes = model.processes
    test = splits["test"]
    has_time_limit = options.time is not None
    sample_factor = _TIME_LIMIT_SAMPLE_FACTOR if has_time_limit else 1
    forward_seconds_per_token = benchmark_forward(encoder, test.document_texts, sample_factor)
    step_seconds_per_token = None
    if has_time_limit and processes.size == 1:
        step_seconds_per_token = _benchmark_step(plan, model, splits["train"])
    return TimeEstimator(
        splits=splits,
        base_prompts=encoder.prompts,
        tokens_per_document=estimate_mean_tokens(encoder, test.document_texts),
        tokens_per_query=estimate_mean_tokens(encoder, test.query_texts),
        cache_miss_rate=max(processes.all_gather(_estimate_cache_miss_rate(encoder, test.document_texts))),
        forward_seconds_per_token=max(processes.all_gather(forward_seconds_per_token)) / processes.size,
        step_seconds_per_token=step_seconds_per_token,
        reranked_query_count=0 if options.reranker is None else _count_reranked_queries(plan, splits),
    )


def _apply_time_limit(
    plans: Sequence[Plan], estimator: TimeEstimator, limit_seconds: float, elapsed_seconds: float
) -> Plan:
    """Return the first of `plans` that can be shortened to fit, or else the shortest version of the last one."""
    for plan in plans:
        if shortened_plan := _shorten_plan(plan, estimator, limit_seconds - elapsed_seconds):
            return shortened_plan
    stage = plans[-1].main_stage
    stage = stage.replace_settings(
        epochs=min(stage.max_steps or _MIN_STEPS, _MIN_STEPS) / stage.steps_per_epoch,
        validation_pool=min(stage.settings.validation_pool, MIN_POOL_SIZE),
    )
    shortest_plan = replace(plans[-1], main_stage=stage, query_stage=None)
    logger.warning(
        "--time is too short: the corpus alone needs about %s. Running the shortest plan, which needs about %s.",
        format_duration(elapsed_seconds + estimator.estimate_fixed_seconds()),
        format_duration(elapsed_seconds + estimator.estimate_total_seconds(shortest_plan)),
    )
    return shortest_plan


def _shorten_plan(plan: Plan, estimator: TimeEstimator, available_seconds: float) -> Plan | None:
    """Reduce the main stage's steps until the plan fits. Return None if that leaves fewer than `_MIN_STEPS`."""
    stage = plan.main_stage.replace_settings(epochs=plan.main_stage.settings.epochs or _UNLIMITED_EPOCHS)
    planned_steps = stage.max_steps or 1
    pool_size = stage.settings.validation_pool
    for steps in _iter_step_counts(planned_steps):
        changes = {
            "validation_pool": min(max(pool_size * steps // planned_steps, MIN_POOL_SIZE), pool_size),
            "blend": stage.settings.blend if steps >= _MIN_INTERPOLATION_STEP_FRACTION * planned_steps else (),
        }
        shortened_plan = replace(
            plan,
            main_stage=stage.replace_settings(epochs=steps / stage.steps_per_epoch, **changes),
            query_stage=plan.query_stage and plan.query_stage.replace_settings(**changes),
        )
        if estimator.estimate_total_seconds(shortened_plan) <= available_seconds:
            return shortened_plan
    return None


def _iter_step_counts(steps: int) -> Iterator[int]:
    """Yield `steps`, and then 3% fewer each time, down to `_MIN_STEPS`."""
    yield steps
    while (steps := int(0.97 * steps)) >= _MIN_STEPS:
        yield steps


def benchmark_forward(encoder: Encoder, texts: Sequence[str], sample_factor: int = 1) -> float:
    """Return the seconds per token of a forward pass, on a sample of `texts`."""
    spans = _sample_benchmark_spans(encoder, texts, sample_factor)
    encoder.backend.pool(spans[: len(spans) // 4 + 1], discard_progress)  # warm-up
    start_time = time.perf_counter()
    encoder.backend.pool(spans, discard_progress)
    return (time.perf_counter() - start_time) / count_tokens(spans)


def _benchmark_step(plan: Plan, model: TrainableModel, train: RetrievalDataset) -> float | None:
    """Return the seconds per token of a training step. A learning rate of 0 leaves the weights unchanged.

    The result is None for adapters, which are not attached yet, and under activation checkpointing.
    """
    if plan.settings.method not in ("full", "query") or plan.settings.activation_checkpointing:
        return None
    training_step = GradCacheStep(model.backend, plan.settings, ProcessGroup())
    spans = _sample_benchmark_spans(model.encoder, train.document_texts, sample_factor=1)
    batch = Batch(spans, lambda pooled: pooled.square().mean())

    def run_step(step: int) -> None:
        training_step.accumulate(batch, step)
        training_step.strategy.update(0.0)

    run_step(0)  # warm-up, which also allocates the optimizer state
    start_time = time.perf_counter()
    for step in range(1, _BENCHMARK_STEPS + 1):
        run_step(step)
    seconds_per_step = (time.perf_counter() - start_time) / _BENCHMARK_STEPS
    training_step.release()
    return seconds_per_step / count_tokens(spans)


def _sample_benchmark_spans(encoder: Encoder, texts: Sequence[str], sample_factor: int) -> list[Span]:
    max_tokens = sample_factor * (_CPU_BENCHMARK_TOKENS if encoder.backend.device == "cpu" else _GPU_BENCHMARK_TOKENS)
    spans = []
    token_count = 0
    for span in sample_spans(encoder, texts, sample_factor * LENGTH_SAMPLE_SIZE):
        if token_count >= max_tokens:
            break
        spans.append(span)
        token_count += span.end
    return spans


def _estimate_cache_miss_rate(encoder: Encoder, texts: Sequence[str]) -> float:
    caches = [] if encoder.deterministic else [cache for cache in open_shared_caches() if cache.path.exists()]
    if not caches:
        return 1.0
    spans = sample_spans(encoder, texts, LENGTH_SAMPLE_SIZE)
    cache_keys = list(set(hash_spans(encoder.backend.compute_fingerprint(), spans)))
    return 1 - len(caches[0].get(cache_keys)) / len(cache_keys)


def _count_reranked_queries(plan: Plan, splits: Mapping[str, RetrievalDataset]) -> int:
    train_count = len(splits["train"].qrels) if plan.uses_distillation else 0
    validation_count = min(len(splits["validation"].qrels), Reranker.max_validation_queries or 0)
    return train_count + validation_count + len(splits["test"].qrels)
