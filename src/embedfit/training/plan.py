"""Plan a fit: resolve every unset option from the data, the model and the device's compute budget.

Nothing here depends on a timing, so the same data, model and device type always get the same number of steps.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple

import torch

from embedfit.config.arguments import (
    EvaluationArguments,
    FitConfig,
    Method,
    OptimizerArguments,
    Role,
    SamplingConfig,
    TextEquality,
)
from embedfit.config.options import FitOptions
from embedfit.config.parsing import flatten_settings
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.encoder import Encoder
from embedfit.encoding.torch import matmul
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.encoding.torch.devices import get_free_memory
from embedfit.evaluation.contamination import find_seen_queries
from embedfit.evaluation.evaluator import Evaluator
from embedfit.text.spans import count_tokens
from embedfit.training.mining import MinedNegatives
from embedfit.training.model import TrainableModel
from embedfit.training.objectives import (
    LENGTH_SAMPLE_SIZE,
    Objective,
    create_objective,
    estimate_mean_tokens,
    estimate_query_step_size,
    find_queries_with_positives,
    has_distinct_labels,
    should_mine_negatives,
)
from embedfit.training.step import MAX_PARTIAL_RECOMPUTE_RATIO
from embedfit.training.validation import is_retriever_required
from embedfit.utils.console import format_count
from embedfit.utils.errors import InputError
from embedfit.utils.process import ProcessGroup, get_total_ram


class MethodProfile(NamedTuple):
    """The constants of one value of `--method`."""

    description: str
    step_cost: float
    """The cost of a training step, in forward passes."""
    learning_rate: float
    """The default at MiniLM's hidden size."""
    learning_rate_exponent: float
    """The default learning rate falls with the hidden size raised to this power."""
    activation_factor: float
    """Activation memory relative to full fine-tuning. Frozen projections keep no inputs, unless they have LoRA."""


METHOD_PROFILES: dict[str, MethodProfile] = {
    "full": MethodProfile("full fine-tuning", 3.0, 1e-4, 1.5, 1.0),
    "lora": MethodProfile("LoRA fine-tuning", 2.6, 1e-3, 1.0, 1.2),
    "affine": MethodProfile("affine-adapter fine-tuning", 2.1, 2e-3, 1.0, 0.65),
    "query": MethodProfile("query-encoder fine-tuning", 3.0, 1e-4, 1.5, 1.0),
}


@dataclass(frozen=True, kw_only=True)
class DeviceBudget:
    compute: float
    """Training tokens times non-embedding parameters."""
    max_epochs: int
    max_steps: int
    """No further epoch is added beyond this many steps."""
    max_steps_if_unseen: int
    """Replaces `max_steps` if most validation positives are unseen in training, where more epochs only memorize."""
    negative_count: int
    batch_size: int


GPU_BUDGET = DeviceBudget(
    compute=2e16, max_epochs=4, max_steps=10_000, max_steps_if_unseen=2000, negative_count=4, batch_size=64
)
_DEVICE_BUDGETS = {
    "cpu": DeviceBudget(
        compute=1.7e13, max_epochs=3, max_steps=300, max_steps_if_unseen=80, negative_count=2, batch_size=32
    ),
    "mps": DeviceBudget(
        compute=2e14, max_epochs=3, max_steps=2000, max_steps_if_unseen=250, negative_count=2, batch_size=32
    ),
}

# Training length.
_MIN_STEPS = 40  # a small dataset gets more epochs to reach this, up to _MAX_EPOCHS
_MAX_EPOCHS = 10
_FIRST_EPOCH_BUDGET_FACTOR = 4  # to finish one epoch, training may use this multiple of the compute budget
_MIN_PARTIAL_EPOCH_STEPS = 100
_MIN_STEPS_PER_EPOCH = 8  # with fewer, the default batch size is halved
_TRIAL_STEPS = 4
_DEFAULT_PATIENCE = 1

# Stages.
_CHEAP_BUDGET_FRACTION = 1 / 3  # a main stage within this fraction of the compute budget always runs
_MAX_QUERY_STAGE_FRACTION = 1 / 3  # of the main stage's tokens
_QUERY_STAGE_BATCH_SIZE = 32

# Other defaults.
MIN_POOL_SIZE = 200
_POOL_TOKEN_FRACTION = 1 / 8  # the validation pool's tokens, relative to the training tokens
_ROLE_PROMPTS: dict[Role, str] = {"query": "query: ", "document": "passage: "}
_MIN_TITLED_TEST_FRACTION = 0.1  # the fraction of test documents with a title from which stand-in titles are used
_STAND_IN_TITLE_PROBABILITY = 0.5
_MIN_LORA_PARAMETERS = 1e9
_MINILM_HIDDEN_SIZE = 384
_MIN_BFLOAT16_HIDDEN_SIZE = 256

# Activation memory.
_CPU_ACTIVATION_BYTES_PER_PARAMETER = 40
_MIN_CPU_ACTIVATION_BYTES = 1.8e9
_MAX_CPU_ACTIVATION_BYTES = 4e9
_SPARE_RAM_THRESHOLD_BYTES = 15 * 2**30
_OPTIMIZER_BYTES_PER_PARAMETER = 16  # the gradient, AdamW's two moments and a temporary
_FLOAT_BYTES = 4
_MIN_MEMORY_TOKENS = 256
_DROPOUT_ACTIVATION_FACTOR = 0.5  # for the dropout masks


@dataclass(frozen=True)
class Stage:
    """One training run from the base weights."""

    settings: FitConfig
    steps_per_epoch: int
    tokens_per_step: float

    @property
    def max_steps(self) -> int | None:
        """None if only early stopping ends the stage."""
        steps = math.ceil(round(self.settings.epochs * self.steps_per_epoch, 6)) or None
        return min(steps or _TRIAL_STEPS, _TRIAL_STEPS) if self.settings.trial else steps

    @property
    def token_count(self) -> float:
        return self.tokens_per_step * (self.max_steps or self.steps_per_epoch)

    def replace_settings(self, **changes: Any) -> "Stage":
        return replace(self, settings=replace(self.settings, **changes))


@dataclass(frozen=True, kw_only=True)
class Plan:
    main_stage: Stage
    query_stage: Stage | None
    """Query-encoder fine-tuning, if it runs before the main stage."""
    is_main_stage_cheap: bool
    """If False, the main stage runs only if `query_stage` improves on validation queries with unseen positives."""
    text_equality: TextEquality
    selection_arguments: EvaluationArguments
    """Has the single measure that is used for model selection."""
    prompts: dict[Role, str]
    """The prompts that the model is trained with."""
    uses_distillation: bool
    """Whether the reranker scores the training queries' candidates."""
    splits_to_encode: tuple[str, ...]
    """The splits for which training needs the base model's corpus embeddings."""

    @property
    def settings(self) -> FitConfig:
        query_epochs = self.query_stage.settings.epochs if self.query_stage else 0.0
        return replace(self.main_stage.settings, query_epochs=query_epochs)


def plan_fit(
    splits: Mapping[str, RetrievalDataset], model: TrainableModel, options: FitOptions, primary_measure: str
) -> Plan:
    """Resolve the unset options, and check that all options suit the data."""
    train = splits["train"]
    validation = splits["validation"]
    backend = model.backend
    budget = get_device_budget(backend)
    # The teacher includes the base model, so a rank-based measure on its labels favors the base, and NLL is used.
    # Training on excerpts (queries that were cut from the documents) is held to the stricter, rank-based measure.
    default_measure = "NLL" if validation.targets and not validation.self_matches else primary_measure
    selection_arguments = EvaluationArguments.from_object(options, measure=[options.select or default_measure])
    selection_measure = Evaluator(validation, selection_arguments).protocol.measure[0]
    method = options.method or _choose_method(backend)
    role_prompts = options.role_prompts
    if role_prompts is None:  # a text needs two embeddings only if it is both a query and a document
        self_match_count = len(validation.self_matches.keys() - validation.synthetic.keys())
        role_prompts = 2 * self_match_count > len(validation.qrels) and not (method == "query" or options.query_epochs)
    adds_prompts = role_prompts and train.task.has_document_corpus and not any(model.encoder.prompts.values())
    encoder = model.encoder.copy_with(prompts=_ROLE_PROMPTS) if adds_prompts else model.encoder

    sampling = _resolve_sampling_config(splits, options, budget.negative_count)
    query_conflict = _find_query_encoder_conflict(train, sampling, selection_measure, adds_prompts=adds_prompts)
    _check_options(options, method, query_conflict)
    is_default_schedule = options.method is None and options.epochs is None
    settings = FitConfig.from_object(
        options,
        **flatten_settings(sampling),
        method=method,
        lr=options.lr or compute_default_learning_rate(method, backend.hidden_size),
        batch_size=options.batch_size or budget.batch_size,
        memory_tokens=options.memory_tokens or compute_memory_tokens(backend, method, options, model.processes),
        bfloat16_steps=should_use_bfloat16(
            backend, options.bfloat16_steps, deterministic=options.deterministic, process_count=model.processes.size
        ),
        patience=options.patience
        or (_DEFAULT_PATIENCE if is_default_schedule and not options.validate_every else None),
        epochs=0.0,
        query_epochs=0.0,
        role_prompts=role_prompts,
        select=selection_measure,
        validation_pool=0,
    )
    main_stage = _plan_main_stage(splits, model, encoder, settings, options)

    query_stage = None
    if options.query_epochs:
        query_stage = _plan_query_stage(train, model, encoder, main_stage, options.query_epochs)
    elif is_default_schedule and options.query_epochs is None and method == "full" and not query_conflict:
        query_stage = _plan_default_query_stage(train, model, encoder, main_stage)

    has_frozen_corpus = query_stage is not None or method == "query"
    uses_distillation = _should_distill(options, train)
    splits_to_encode = []
    if has_frozen_corpus or uses_distillation or should_mine_negatives(train, main_stage.settings):
        splits_to_encode.append("train")
    if has_frozen_corpus or is_retriever_required(validation, main_stage.settings.validation_pool):
        splits_to_encode.append("validation")
    main_stage_compute = main_stage.token_count * backend.model.non_embedding_parameter_count
    return Plan(
        main_stage=main_stage,
        query_stage=query_stage,
        is_main_stage_cheap=main_stage_compute <= _CHEAP_BUDGET_FRACTION * budget.compute,
        text_equality=options.same,
        selection_arguments=replace(selection_arguments, measure=[selection_measure]),
        prompts=encoder.prompts,
        uses_distillation=uses_distillation,
        splits_to_encode=tuple(splits_to_encode),
    )


def _resolve_sampling_config(
    splits: Mapping[str, RetrievalDataset], options: FitOptions, default_negative_count: int
) -> SamplingConfig:
    train = splits["train"]
    title_probability = options.stand_in_titles
    if title_probability is None:
        has_title_mismatch = splits["test"].title_fraction >= _MIN_TITLED_TEST_FRACTION and not train.title_fraction
        title_probability = _STAND_IN_TITLE_PROBABILITY if has_title_mismatch else 0.0
    loss = options.loss or ("cosent" if train.task.scores_pairs else "listwise" if train.targets else "contrastive")
    negative_count = default_negative_count if options.negatives is None else options.negatives
    if train.task.scores_pairs and loss != "cosent":
        raise InputError(f"--loss {loss} needs relevant documents or 0/1 labels, but these are graded. Use cosent.")
    config = SamplingConfig.from_object(options, loss=loss, negatives=negative_count, stand_in_titles=title_probability)
    if not (config.ranks_documents or has_distinct_labels(train) or negative_count):
        raise InputError(f"--loss {loss} needs negatives, and the data has none. Remove --negatives 0.")
    return config


def _find_query_encoder_conflict(
    train: RetrievalDataset, sampling: SamplingConfig, selection_measure: str, *, adds_prompts: bool
) -> str | None:
    """Describe the setting that rules out query-encoder fine-tuning, if there is one."""
    if train.task.scores_pairs or not sampling.ranks_documents:
        return f"the {sampling.loss} loss"
    if selection_measure == "Spearman":
        return "model selection by Spearman"
    if adds_prompts:
        return "--role-prompts, which changes the document embeddings"
    return None


def _check_options(options: FitOptions, method: Method, query_conflict: str | None) -> None:
    if options.query_epochs and method != "full":
        raise InputError(
            "--query-epochs requires --method full. To fine-tune only the query encoder, set the length with --epochs."
        )
    if query_conflict and (method == "query" or options.query_epochs):
        raise InputError(f"Query-encoder fine-tuning does not support {query_conflict}. Choose another --method.")
    if options.epochs == 0 and not (options.patience and options.schedule == "constant"):
        raise InputError("--epochs 0 sets no epoch limit, so it needs --patience and --schedule constant.")


def _should_distill(options: FitOptions, train: RetrievalDataset) -> bool:
    """Return whether the reranker scores the training queries' candidates. Existing teacher scores take precedence."""
    return (
        options.loss == "listwise"
        and options.reranker is not None
        and train.task.has_document_corpus
        and not train.targets
    )


def _plan_main_stage(
    splits: Mapping[str, RetrievalDataset],
    model: TrainableModel,
    encoder: Encoder,
    settings: FitConfig,
    options: FitOptions,
) -> Stage:
    """Resolve the batch size, the number of epochs and the size of the validation pool."""
    train = splits["train"]
    backend = model.backend
    stage = _measure_stage(train, encoder, settings)
    exceeds_memory = stage.tokens_per_step > MAX_PARTIAL_RECOMPUTE_RATIO * settings.memory_tokens
    if options.batch_size is None and (exceeds_memory or stage.steps_per_epoch < _MIN_STEPS_PER_EPOCH):
        stage = _measure_stage(train, encoder, replace(settings, batch_size=settings.batch_size // 2))

    epochs = options.epochs
    if epochs is None and options.time is not None:  # the time limit replaces the compute budget
        epochs = _compute_max_epochs(backend, stage)
    elif epochs is None:
        is_mostly_unseen = (
            settings.method == "full"
            and train.task.has_document_corpus
            and bool(find_seen_queries(splits["validation"], [train]).mean() < 0.5)
        )
        epochs = _choose_epochs(backend, stage, is_mostly_unseen=is_mostly_unseen)
    stage = stage.replace_settings(epochs=float(epochs))
    stage = stage.replace_settings(validation_pool=_choose_pool_size(stage, splits, encoder, options.validation_pool))
    if options.memory_tokens is None and has_spare_ram(backend, model.processes):
        stage = stage.replace_settings(memory_tokens=int(MAX_PARTIAL_RECOMPUTE_RATIO * settings.memory_tokens))
    return stage


def _plan_query_stage(
    train: RetrievalDataset, model: TrainableModel, encoder: Encoder, main_stage: Stage, epochs: float | None
) -> Stage:
    settings = replace(
        main_stage.settings,
        method="query",
        batch_size=_QUERY_STAGE_BATCH_SIZE,
        patience=_DEFAULT_PATIENCE,
        validate_every=None,
    )
    stage = _measure_stage(train, encoder, settings)
    return stage.replace_settings(epochs=float(epochs or _choose_epochs(model.backend, stage)))


def _plan_default_query_stage(
    train: RetrievalDataset, model: TrainableModel, encoder: Encoder, main_stage: Stage
) -> Stage | None:
    """Return a query stage if it suits the data, and is much cheaper than `main_stage`."""
    excerpt_count = len(train.self_matches.keys() & train.synthetic.keys())
    if not train.task.has_document_corpus or 2 * excerpt_count > len(train.qrels):
        return None  # excerpts of the documents do not improve the query encoder
    stage = _plan_query_stage(train, model, encoder, main_stage, epochs=None)
    return None if stage.token_count > _MAX_QUERY_STAGE_FRACTION * main_stage.token_count else stage


def _measure_stage(dataset: RetrievalDataset, encoder: Encoder, settings: FitConfig) -> Stage:
    """Count the steps per epoch, and estimate the tokens per step."""
    if settings.method == "query":
        example_count = len(find_queries_with_positives(dataset))
        step_size = estimate_query_step_size(dataset, encoder, settings.batch_size)
        return Stage(settings, math.ceil(example_count / settings.batch_size), step_size.token_count)
    objective = _create_unmined_objective(dataset, encoder, settings)
    step_count = min(objective.steps_per_epoch, math.ceil(LENGTH_SAMPLE_SIZE / settings.batch_size))
    token_count = sum(count_tokens(objective.get_batch(step).spans) for step in range(step_count))
    return Stage(settings, objective.steps_per_epoch, token_count / step_count)


def _create_unmined_objective(dataset: RetrievalDataset, encoder: Encoder, settings: FitConfig) -> Objective[Any]:
    """Create an objective for measuring batch sizes, with random documents in place of mined negatives."""
    mined = None
    if should_mine_negatives(dataset, settings):
        rng = Random(0)
        corpus_size = len(dataset.corpus)
        negatives = [rng.sample(range(corpus_size), min(corpus_size, settings.negatives)) for _ in dataset.qrels]
        mined = MinedNegatives(negatives, false_negatives=[[] for _ in dataset.qrels])
    return create_objective(dataset, encoder, mined, settings, settings.batch_size, temperature=1.0, seed=0)


def get_device_budget(backend: TorchBackend) -> DeviceBudget:
    return _DEVICE_BUDGETS.get(backend.model.device.type, GPU_BUDGET)


def _choose_method(backend: TorchBackend) -> Method:
    return "full" if backend.model.non_embedding_parameter_count < _MIN_LORA_PARAMETERS else "lora"


def compute_default_learning_rate(method: Method, hidden_size: int) -> float:
    """Return a lower rate for a wider model. The hidden size counts as at least a quarter of MiniLM's."""
    profile = METHOD_PROFILES[method]
    scale = min(_MINILM_HIDDEN_SIZE / hidden_size, 4) ** profile.learning_rate_exponent
    return _round_to_two_digits(profile.learning_rate * scale)


def _compute_max_epochs(backend: TorchBackend, stage: Stage) -> int:
    """Return the number of epochs that `stage` would get with unlimited compute."""
    default_epochs = get_device_budget(backend).max_epochs * (2 if stage.settings.method == "affine" else 1)
    return min(max(default_epochs, math.ceil(_MIN_STEPS / stage.steps_per_epoch)), _MAX_EPOCHS)


def _choose_epochs(backend: TorchBackend, stage: Stage, *, is_mostly_unseen: bool = False) -> float:
    """Return the number of epochs within the device's budget.

    `is_mostly_unseen` means that most validation queries have no positive in common with the training data.
    """
    budget = get_device_budget(backend)
    steps_per_epoch = stage.steps_per_epoch
    max_epochs = _compute_max_epochs(backend, stage)
    if max_epochs * steps_per_epoch <= _MIN_STEPS:
        return max_epochs
    compute = budget.compute * METHOD_PROFILES["full"].step_cost / METHOD_PROFILES[stage.settings.method].step_cost
    token_budget = compute / backend.model.non_embedding_parameter_count
    epochs_in_budget = token_budget / (stage.tokens_per_step * steps_per_epoch)
    if is_mostly_unseen:
        epochs_in_step_limit = 2 * budget.max_steps_if_unseen // steps_per_epoch / 2  # rounded down to half an epoch
    else:
        epochs_in_step_limit = budget.max_steps // steps_per_epoch
    epochs = max(min(max_epochs, epochs_in_step_limit, round(2 * epochs_in_budget) / 2), 1)
    partial_epoch_limit = max(
        _round_to_two_digits(_FIRST_EPOCH_BUDGET_FACTOR * epochs_in_budget), _MIN_PARTIAL_EPOCH_STEPS / steps_per_epoch
    )
    return min(epochs, partial_epoch_limit)


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _choose_pool_size(
    stage: Stage, splits: Mapping[str, RetrievalDataset], encoder: Encoder, requested_size: int | None
) -> int:
    if splits["validation"].task.predicts_classes:  # the corpus holds the labeled examples, which are all needed
        return 0
    if requested_size is not None:
        return requested_size
    pool_tokens = _POOL_TOKEN_FRACTION * stage.tokens_per_step * stage.steps_per_epoch * (stage.settings.epochs or 1)
    return max(int(pool_tokens / estimate_mean_tokens(encoder, splits["train"].document_texts)), MIN_POOL_SIZE)


def should_use_bfloat16(
    backend: TorchBackend, requested: bool | None, *, deterministic: bool, process_count: int
) -> bool:
    """Return whether training steps on a CPU multiply matrices in bfloat16. Weights and scores stay in float32."""
    if backend.model.device.type != "cpu" or backend.model.compute_dtype != torch.float32:
        return False
    if requested is not None:
        return requested
    is_faster = matmul.has_native_bfloat16() and backend.hidden_size >= _MIN_BFLOAT16_HIDDEN_SIZE
    return is_faster and not deterministic and process_count == 1


def compute_memory_tokens(
    backend: TorchBackend, method: Method, settings: OptimizerArguments, processes: ProcessGroup
) -> int:
    """Return the number of tokens whose activations fit in memory. It is the minimum over all processes."""
    model = backend.model
    hidden_size = backend.hidden_size
    parameter_count = model.non_embedding_parameter_count
    layer_count = getattr(model.transformer.config, "num_hidden_layers", 12)
    intermediate_size = getattr(model.transformer.config, "intermediate_size", None) or 4 * hidden_size
    # A gated feed-forward block has three matrices instead of two, and twice the intermediate activations.
    is_gated = parameter_count / layer_count > 2.5 * hidden_size * intermediate_size + 2 * hidden_size**2 + 2e5
    activation_factor = METHOD_PROFILES[method].activation_factor
    if settings.dropout or settings.lora_dropout:
        activation_factor += _DROPOUT_ACTIVATION_FACTOR
    floats_per_layer = (8 * hidden_size + (4 if is_gated else 2) * intermediate_size) * activation_factor
    if settings.activation_checkpointing:
        floats_per_token = layer_count * hidden_size + floats_per_layer
    else:
        floats_per_token = layer_count * floats_per_layer

    if model.device.type == "cuda":
        trainable_count = sum(weight.numel() for weight in model.parameters()) if method in ("full", "query") else 0
        available_bytes = (get_free_memory(model.device) - _OPTIMIZER_BYTES_PER_PARAMETER * trainable_count) / 2
    else:
        available_bytes = max(_CPU_ACTIVATION_BYTES_PER_PARAMETER * parameter_count, _MIN_CPU_ACTIVATION_BYTES)
        available_bytes = min(available_bytes, _MAX_CPU_ACTIVATION_BYTES)
    token_count = max(int(available_bytes / (_FLOAT_BYTES * floats_per_token)), _MIN_MEMORY_TOKENS)
    return min(processes.all_gather(token_count))


def has_spare_ram(backend: TorchBackend, processes: ProcessGroup) -> bool:
    """Return whether a CPU run can keep more activations. That saves time, and does not change the batch size."""
    return backend.model.device.type == "cpu" and processes.size == 1 and get_total_ram() >= _SPARE_RAM_THRESHOLD_BYTES


def describe_plan(plan: Plan, splits: Mapping[str, RetrievalDataset], encoder: Encoder, time_estimate: str) -> str:
    settings = plan.settings
    backend = encoder.backend
    details = [f"{settings.loss} loss", f"learning rate {settings.lr:g}"]
    if settings.method == "query":
        details.append("documents keep the base model's embeddings")
    else:
        if should_mine_negatives(splits["train"], settings):
            details.append(format_count(settings.negatives, "hard negative"))
        if settings.stand_in_titles:
            details.append("stand-in titles")
    if settings.bfloat16_steps:
        details.append("steps in bfloat16")
    details += [f"{role} prompt {prompt!r}" for role, prompt in plan.prompts.items() if prompt]

    device = backend.device
    if encoder.processes.size > 1:
        device += f", in {encoder.processes.size} processes"
    lines = [f"Plan: {METHOD_PROFILES[settings.method].description} of {backend.model_files.name} on {device}"]
    if plan.query_stage:
        condition = "" if plan.is_main_stage_cheap else ", if that improves queries with unseen relevant documents"
        lines.append(f"  first query-encoder fine-tuning: {_describe_length(plan.query_stage)}; then{condition}:")
    lines.append(f"  {_describe_length(plan.main_stage)}, batch size {settings.batch_size}; {', '.join(details)}")
    document_count = len(splits["validation"].corpus)
    if settings.method != "query" and settings.validation_pool:
        document_count = min(settings.validation_pool, document_count)
    lines.append(f"  model selection by validation {settings.select}, over {format_count(document_count, 'document')}")
    lines.append(f"  estimated time: {time_estimate}\n")
    return "\n".join(lines)


def _describe_length(stage: Stage) -> str:
    if not stage.max_steps:
        return "until early stopping"
    epochs = round(stage.max_steps / stage.steps_per_epoch, 2)
    length = f"{format_count(stage.max_steps, 'step')}, {format_count(epochs, 'epoch')}"
    return f"up to {length}" if stage.settings.patience else length
